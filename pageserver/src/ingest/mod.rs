//! Following a branch's WAL.

mod apply;
mod kept;
mod orphans;
mod relations;
mod replication;
mod transactions;
mod writer;

use std::sync::Arc;
use std::time::Duration;

use flint_pg::{BlockTag, WalDecoder};
use flint_service::{RepeatedErrorLog, Shutdown, Token};
use tokio::sync::{Semaphore, mpsc};
use tokio::task::block_in_place;

use self::replication::{Event, Replication, Status};
use self::writer::Writer;
use crate::branch::Branch;
use crate::error::IngestError;
use crate::health::Health;
use crate::pages::Pages;
use crate::store::Store;

const RECONNECT_PAUSE_MIN: Duration = Duration::from_millis(10);
const RECONNECT_PAUSE_MAX: Duration = Duration::from_millis(250);
/// Ingest pauses for this long after a failure of this server, such as a full disk.
const FAULT_PAUSE: Duration = Duration::from_secs(1);
/// The safekeepers hear of our progress after this much, and at each of their keepalives.
const REPORT_BYTES: u64 = 1 << 20;
/// After a small batch, ingest waits this long, or for a reader. A batch for each commit
/// would cost a wake-up and a version of every key each.
const LINGER: Duration = Duration::from_millis(20);
const LINGER_BYTES_MAX: usize = 128 << 10;

/// An idle branch disconnects once it has received this many keepalives and nothing else.
const QUIET_KEEPALIVES: u32 = 3;
/// After a start, idle branches catch up a few at a time, to leave the others their connections.
static IDLE_STARTS: Semaphore = Semaphore::const_new(32);
const IDLE_START_TIME: Duration = Duration::from_secs(QUIET_KEEPALIVES as u64);

pub const IMAGES_WANTED_MAX: usize = 1024;

/// A page whose chain of records has probably grown long.
pub type ImageWanted = (Arc<Branch>, BlockTag);

/// What the ingest tasks of all branches share.
pub struct Ingest {
    pub server_id: u32,
    pub token: Token,
    pub store: Arc<Store>,
    pub pages: Arc<Pages>,
    pub health: Arc<Health>,
    /// A request that does not fit in this queue is dropped: a busy page soon makes another.
    pub images_wanted: mpsc::Sender<ImageWanted>,
    pub shutdown: Shutdown,
}

impl Ingest {
    /// Ingests until shutdown or deletion, or until it meets WAL that this build cannot use.
    pub async fn follow(self: Arc<Self>, branch: Arc<Branch>) {
        let mut error_log = RepeatedErrorLog::new("ingest");
        let work = async {
            tokio::select! {
                biased;
                () = branch.rest() => {}
                turn = IDLE_STARTS.acquire() => drop(tokio::spawn(async move {
                    tokio::time::sleep(IDLE_START_TIME).await;
                    drop(turn);
                })),
            }
            loop {
                let Err(error) = self.follow_any(&branch).await else {
                    tracing::info!(branch = %branch.id, "rests until more of its WAL is wanted");
                    branch.rest().await;
                    continue;
                };
                match error {
                    IngestError::Wal(error) => {
                        tracing::error!(branch = %branch.id, "ingest has halted: {error}");
                        return branch.halt(error.to_string());
                    }
                    _ if self.shutdown.is_cancelled() => return,
                    error => error_log.failed(format_args!("branch {}: {error}", branch.id)),
                }
                branch.note_ingest(false);
                tokio::time::sleep(FAULT_PAUSE).await;
            }
        };
        // The work can only be dropped between batches, since nothing in a batch awaits.
        self.shutdown.run_until_cancelled(branch.deleted.run_until_cancelled(work)).await;
    }

    /// Goes round the safekeepers, pausing after each round in which none gave any WAL.
    /// Returns when the branch may rest.
    async fn follow_any(&self, branch: &Arc<Branch>) -> Result<(), IngestError> {
        let mut writer =
            block_in_place(|| Writer::load(&self.store, &self.pages, &self.shutdown, branch))?;
        let mut pause = RECONNECT_PAUSE_MIN;
        let mut quiet = false;
        loop {
            let before = branch.ingested();
            for address in branch.attachment().safekeepers {
                let from = branch.ingested();
                let Err(error) = self.follow_one(branch, &mut writer, &address).await else {
                    return Ok(());
                };
                branch.note_ingest(false);
                let IngestError::Connection(_) = error else { return Err(error) };
                if !quiet || branch.ingested() > from {
                    tracing::info!(branch = %branch.id, "no WAL from {address} for now: {error}");
                }
            }
            quiet = branch.ingested() == before;
            pause = if quiet { (2 * pause).min(RECONNECT_PAUSE_MAX) } else { RECONNECT_PAUSE_MIN };
            tokio::time::sleep(pause).await;
        }
    }

    async fn follow_one(
        &self,
        branch: &Arc<Branch>,
        writer: &mut Writer<'_>,
        address: &str,
    ) -> Result<(), IngestError> {
        let from = writer.progress;
        let mut decoder =
            WalDecoder::new(from.end, Some(from.last_record), Some(branch.origin.system_id));
        let (user, password) = (branch.id.to_string(), self.token.expose().as_bytes());
        let status = || Status {
            server: self.server_id,
            ingested: branch.ingested(),
            durable: branch.status().durable_lsn,
            history_start: branch.retention().from,
            disk_is_full: self.health.is_disk_full(),
            disk_user: self.health.disk_user(),
        };
        assert_eq!(branch.ingested(), from.end, "the writer has no batch between connections");
        let connected = Replication::start(address, &user, password, status()).await;
        let mut replication = connected.map_err(IngestError::Connection)?;
        tracing::info!(branch = %branch.id, "following {address} from {}", from.end);
        let mut quiet_keepalives = 0;
        while quiet_keepalives < QUIET_KEEPALIVES || !branch.may_rest() {
            let events = replication.next().await.map_err(IngestError::Connection)?;
            block_in_place(|| {
                let applied = events.iter().try_for_each(|event| match event {
                    Event::Epoch(epoch) => Ok(branch.raise_epoch(&self.store, *epoch)?),
                    Event::Keepalive => Ok(()),
                    Event::Wal(wal) => {
                        let mut wal = &wal[..];
                        while let Some(record) = decoder.next_record(&mut wal)? {
                            writer.apply(&record)?;
                        }
                        Ok(())
                    }
                });
                // A fault can leave half a record in the batch. Bad WAL is refused before
                // it changes anything, so the records before it are kept.
                if !matches!(applied, Err(IngestError::Fault(_))) {
                    writer.commit()?;
                }
                applied
            })?;
            for tag in writer.images_wanted.drain(..) {
                self.images_wanted.try_send((branch.clone(), tag)).ok();
            }
            if events.iter().any(|event| !matches!(event, Event::Epoch(_))) {
                branch.note_ingest(true);
            }
            let wal_bytes =
                events.iter().map(|it| if let Event::Wal(wal) = it { wal.len() } else { 0 });
            if (1..LINGER_BYTES_MAX).contains(&wal_bytes.sum()) {
                branch.linger(LINGER).await;
            }
            if branch.ingested() - replication.reported.ingested >= REPORT_BYTES
                || events.iter().any(|event| matches!(event, Event::Keepalive))
            {
                replication.report(status()).await.map_err(IngestError::Connection)?;
            }
            let is_quiet = events.iter().all(|event| matches!(event, Event::Keepalive));
            quiet_keepalives = if is_quiet { quiet_keepalives.saturating_add(1) } else { 0 };
        }
        Ok(())
    }

    /// Reads the pages that ingest picks, which leaves an image where the chain was long.
    pub async fn make_images(self: Arc<Self>, mut wanted: mpsc::Receiver<ImageWanted>) {
        while let Some(Some((branch, tag))) = self.shutdown.run_until_cancelled(wanted.recv()).await
        {
            let BlockTag { rel, fork, block } = tag;
            let reader = || self.pages.reader_at(&branch, branch.ingested());
            let read = block_in_place(|| reader()?.read(rel, fork, block..block + 1));
            // The relation may be gone. Any other failure is reported to whoever needs the page.
            if let Err(error) = read {
                tracing::debug!(branch = %branch.id, "made no image of {tag}: {error}");
            }
        }
    }
}
