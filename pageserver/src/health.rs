//! Tracks whether this server can serve, and opens its store again when that has failed.
//!
//! After most failures of a flush or a compaction, RocksDB refuses writes until it is opened again.
//! Every task holds the store, so the whole program is run again, in the same process. That loses
//! only what was not flushed, and ingest gets that from the safekeepers once more.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use flint_host::{DiskUsage, Space};
use flint_proto::pageserver_api::{ReadPoint, Readable};
use parking_lot::Mutex;
use tokio::task::{block_in_place, spawn_blocking};

use crate::branches::Branches;
use crate::store::Store;

const LOOK_INTERVAL: Duration = Duration::from_millis(200);
/// RocksDB recovers from a full disk by itself if there is plenty of space, and looks every 5 s.
const FAILURE_WAIT: Duration = Duration::from_secs(7);
/// Ingest counts as stalled after this, which outlasts an election or a safekeeper's restart.
const STALL_WAIT: Duration = Duration::from_secs(5);
/// The probe is bounded because it flushes, and so waits for compactions that may never succeed.
const PROBE_WAIT: Duration = Duration::from_secs(2);
/// With less free space the store might not open again, while the open one can still be read.
const REOPEN_BYTES_MIN: u64 = 16 << 20;
/// A refused connection counts as an outage for this long, in which its client retries often.
const REFUSAL_MEMORY: Duration = Duration::from_secs(1);

pub struct Health {
    space: Space,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    store_failure: Option<(Instant, String)>,
    refusal: Option<(Instant, String)>,
    disk_user: Arc<str>,
}

impl Health {
    pub fn new(space: Space) -> Health {
        Health { space, state: Mutex::default() }
    }

    pub fn is_disk_full(&self) -> bool {
        *self.space.borrow()
    }

    pub fn note_refusal(&self, cause: &str) {
        self.state.lock().refusal = Some((Instant::now(), cause.to_owned()));
    }

    pub fn outage(&self) -> Option<String> {
        let state = self.state.lock();
        let refusal = state.refusal.as_ref().filter(|(at, _)| at.elapsed() < REFUSAL_MEMORY);
        state.store_failure.as_ref().or(refusal).map(|(_, cause)| cause.clone())
    }

    /// A sentence that says who uses most of the disk, while that is full.
    pub fn disk_user(&self) -> Arc<str> {
        self.state.lock().disk_user.clone()
    }

    pub fn readable(&self, branches: &Branches, ReadPoint { branch, lsn }: ReadPoint) -> Readable {
        let Some(branch) = branches.get(branch) else {
            return Readable::Unavailable("the branch is not attached".into());
        };
        let status = branch.status();
        match (lsn, status.halted, self.outage()) {
            (Some(lsn), ..) if branch.check_retained(lsn).is_err() => Readable::Expired,
            (.., Some(cause)) => Readable::Unavailable(cause),
            (_, Some(cause), _) => Readable::Halted(cause),
            _ => Readable::Yes {
                ingested_lsn: status.ingested_lsn,
                is_stalled: branch.failing_for() > STALL_WAIT,
            },
        }
    }

    /// Returns when the store must be opened again.
    pub async fn watch(self: Arc<Self>, store: Arc<Store>, branches: Arc<Branches>, dir: PathBuf) {
        let (mut failures_seen, mut probe) = (0, None);
        loop {
            tokio::time::sleep(LOOK_INTERVAL).await;
            let Some(disk) = DiskUsage::of(&dir) else { continue };
            let failures = store.background_failures();
            let mut failure = None;
            if std::mem::replace(&mut failures_seen, failures) < failures
                || self.state.lock().store_failure.is_some()
            {
                let store = store.clone();
                let running =
                    probe.get_or_insert_with(|| spawn_blocking(move || store.check_writable()));
                failure = Some("RocksDB has failed, and does not finish a flush".to_owned());
                if let Ok(Ok(outcome)) = tokio::time::timeout(PROBE_WAIT, running).await {
                    (failure, probe) = (outcome.err().map(|error| error.to_string()), None);
                }
            }
            let largest = || block_in_place(|| largest_user(&store, &branches, disk));
            let disk_user = self.is_disk_full().then(largest).flatten();

            let mut state = self.state.lock();
            state.disk_user = disk_user.unwrap_or_default().into();
            let since = state.store_failure.take().map_or_else(Instant::now, |(since, _)| since);
            let Some(failure) = failure else { continue };
            state.store_failure = Some((since, failure.clone()));
            if since.elapsed() > FAILURE_WAIT && disk.free_bytes >= REOPEN_BYTES_MIN {
                return tracing::warn!("starting again, to open the page store anew: {failure}");
            }
        }
    }
}

fn largest_user(store: &Store, branches: &Branches, disk: DiskUsage) -> Option<String> {
    let mut tenants = HashMap::<_, u64>::new();
    for branch in branches.all() {
        let name = branch.attachment().tenant_name;
        let name = name.map_or_else(|| branch.origin.tenant.to_string(), |it| format!("\"{it}\""));
        *tenants.entry(name).or_default() += store.branch_bytes(branch.id);
    }
    let (name, bytes) = tenants.into_iter().max_by_key(|(_, bytes)| *bytes)?;
    Some(disk.blame(format_args!("tenant {name}"), bytes) + " of pages and their history.")
}
