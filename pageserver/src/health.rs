//! Tracks whether this server can serve, and opens its catalog again when that has failed.
//!
//! After most failures RocksDB refuses writes until it is opened again. Every task holds the
//! catalog, so the whole program is run again, in the same process. That loses only what was not
//! flushed, and ingest gets that from the safekeepers once more.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use flint_host::DiskUsage;
use flint_proto::TenantId;
use flint_proto::pageserver_api::{ReadPoint, Readable};
use parking_lot::Mutex;
use tokio::task::block_in_place;

use crate::branches::Branches;
use crate::store::Catalog;

const LOOK_INTERVAL: Duration = Duration::from_millis(200);
/// RocksDB recovers from a full disk by itself if there is plenty of space, and looks every 5 s.
const FAILURE_WAIT: Duration = Duration::from_secs(7);
/// Ingest counts as stalled after this, which outlasts an election or a safekeeper's restart.
const STALL_WAIT: Duration = Duration::from_secs(5);
/// With less free space the catalog might not open again, while the open one can still be read.
const REOPEN_BYTES_MIN: u64 = 16 << 20;
/// A refused connection counts as an outage for this long, in which its client retries often.
const REFUSAL_MEMORY: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Health {
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    store_failure: Option<(Instant, String)>,
    /// The last refused connection of each tenant. `None` stands for one that any tenant could get.
    refusals: HashMap<Option<TenantId>, (Instant, String)>,
    disk_is_full: bool,
    restart_cause: Option<String>,
}

impl Health {
    pub fn is_disk_full(&self) -> bool {
        self.state.lock().disk_is_full
    }

    /// Returns whether the disk was full before.
    pub fn note_disk(&self, is_full: bool) -> bool {
        std::mem::replace(&mut self.state.lock().disk_is_full, is_full)
    }

    pub fn ask_for_restart(&self, cause: String) {
        self.state.lock().restart_cause = Some(cause);
    }

    pub fn note_refusal(&self, tenant: Option<TenantId>, cause: &str) {
        let refusals = &mut self.state.lock().refusals;
        refusals.retain(|_, (at, _)| at.elapsed() < REFUSAL_MEMORY);
        refusals.insert(tenant, (Instant::now(), cause.to_owned()));
    }

    /// Why the server cannot serve anybody, or cannot serve `tenant`.
    pub fn outage(&self, tenant: Option<TenantId>) -> Option<String> {
        let state = self.state.lock();
        let refusal =
            |whose| state.refusals.get(&whose).filter(|it| it.0.elapsed() < REFUSAL_MEMORY);
        let refusal = refusal(None).or(refusal(tenant));
        state.store_failure.as_ref().or(refusal).map(|(_, cause)| cause.clone())
    }

    pub fn readable(&self, branches: &Branches, ReadPoint { branch, lsn }: ReadPoint) -> Readable {
        let Some(branch) = branches.get(branch) else {
            return Readable::Unavailable("the branch is not attached".into());
        };
        let status = branch.status();
        match (lsn, status.halted, self.outage(Some(branch.origin.tenant))) {
            (Some(lsn), ..) if branch.check_retained(lsn).is_err() => Readable::Expired,
            (.., Some(cause)) => Readable::Unavailable(cause),
            (_, Some(cause), _) => Readable::Halted(cause),
            _ => Readable::Yes {
                ingested_lsn: status.ingested_lsn,
                is_stalled: branch.failing_for() > STALL_WAIT,
            },
        }
    }

    /// Returns when the server must start again: its catalog has failed, or a generation is damaged.
    pub async fn watch(self: Arc<Self>, catalog: Arc<Catalog>, dir: PathBuf) {
        loop {
            tokio::time::sleep(LOOK_INTERVAL).await;
            let Some(disk) = DiskUsage::of(&dir) else { continue };
            let failure =
                block_in_place(|| catalog.check_writable()).err().map(|it| it.to_string());
            let mut state = self.state.lock();
            if let Some(cause) = &state.restart_cause {
                return tracing::warn!("starting again, to ingest some WAL anew: {cause}");
            }
            let since = state.store_failure.take().map_or_else(Instant::now, |(since, _)| since);
            let Some(failure) = failure else { continue };
            state.store_failure = Some((since, failure.clone()));
            if since.elapsed() > FAILURE_WAIT && disk.free_bytes >= REOPEN_BYTES_MIN {
                return tracing::warn!("starting again, to open the page store anew: {failure}");
            }
        }
    }
}
