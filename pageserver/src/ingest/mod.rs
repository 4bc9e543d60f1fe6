//! Following a branch's WAL.

mod apply;
mod kept;
mod orphans;
mod relations;
mod replication;
mod transactions;
mod upkeep;
mod writer;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use flint_pg::{BlockTag, WalDecoder};
use flint_proto::pageserver_api::Retention;
use flint_service::{RepeatedErrorLog, Shutdown, Token};
use futures_util::FutureExt;
use tokio::sync::{Semaphore, mpsc};
use tokio::task::block_in_place;
use tokio_util::task::TaskTracker;

use self::replication::{Event, Replication, Status};
use self::writer::Writer;
use crate::branch::Branch;
use crate::error::{IngestError, IngestResult, ReadError};
use crate::fairness::{MemoryLease, Shortage};
use crate::pages::Pages;

const RECONNECT_PAUSE_MIN: Duration = Duration::from_millis(10);
const RECONNECT_PAUSE_MAX: Duration = Duration::from_millis(250);
/// Ingest pauses for this long after a failure of this server, such as a full disk.
const FAULT_PAUSE: Duration = Duration::from_secs(1);
/// While ingest gets no WAL, the server looks this often for a later manifest to go on from.
const MANIFEST_INTERVAL: Duration = Duration::from_secs(10);
/// The safekeepers hear of our progress after this much, and at each of their keepalives.
const REPORT_BYTES: u64 = 1 << 20;
/// After a small batch, ingest waits this long, or for a reader. A batch for each commit
/// would cost a wake-up and a version of every key each.
const LINGER: Duration = Duration::from_millis(20);
const LINGER_BYTES_MAX: usize = 128 << 10;

/// An idle branch disconnects once it has received this many keepalives and nothing else.
const QUIET_KEEPALIVES: u32 = 3;
/// After a start, idle branches that had not come to rest catch up a few at a time, to leave the others their connections.
static IDLE_STARTS: Semaphore = Semaphore::const_new(32);
const IDLE_START_TIME: Duration = Duration::from_secs(QUIET_KEEPALIVES as u64);

/// Each branch queues this many pages whose chains of records have probably grown long. A request
/// that does not fit is dropped: a busy page soon makes another.
const IMAGES_WANTED_MAX: usize = 1024;

/// What the ingest tasks of all branches share.
pub struct Ingest {
    pub server_id: u32,
    pub token: Token,
    pub pages: Arc<Pages>,
    pub shutdown: Shutdown,
}

impl Ingest {
    /// Runs the branch's ingest and its upkeep until shutdown or its removal.
    pub fn start(self: &Arc<Self>, branch: &Arc<Branch>, tasks: &TaskTracker) {
        let (images_wanted, image_queue) = mpsc::channel(IMAGES_WANTED_MAX);
        let ingest = self.clone().follow(branch.clone(), images_wanted).boxed();
        let upkeep = self.clone().keep_up(branch.clone(), image_queue).boxed();
        for work in [ingest, upkeep] {
            // Ingest can only be dropped between batches, since nothing in a batch awaits.
            let work = branch.removed.clone().run_until_cancelled_owned(work);
            let work = self.shutdown.clone().run_until_cancelled_owned(work);
            tasks.spawn(branch.tasks.track_future(work));
        }
    }

    /// Ingests until it meets WAL that this build cannot use.
    async fn follow(self: Arc<Self>, branch: Arc<Branch>, images: mpsc::Sender<BlockTag>) {
        let mut error_log = RepeatedErrorLog::new("ingest");
        if branch.is_resting() {
            branch.rest().await;
        }
        tokio::select! {
            biased;
            () = branch.awaited() => {}
            turn = IDLE_STARTS.acquire() => drop(tokio::spawn(async move {
                tokio::time::sleep(IDLE_START_TIME).await;
                drop(turn);
            })),
        }
        let mut memory_wanted = None;
        while !branch.retention().has_only_points() {
            let mut memory = branch.tenant.memory.lease();
            if let Some(bytes) = memory_wanted.take() {
                memory.wait_for(bytes).await;
            }
            let Err(error) = Box::pin(self.follow_any(&branch, memory, &images)).await else {
                tracing::info!(branch = %branch.id, "rests until more of its WAL is wanted");
                // The safekeepers soon keep none of an idle branch's WAL on their disks.
                // The store must also be open for the branch's summary to be saved.
                let store = &branch.tenant.store;
                error_log.note(block_in_place(|| store.snapshot().and_then(|_| store.flush())));
                branch.rest().await;
                continue;
            };
            let halt = |cause: String| {
                tracing::error!(branch = %branch.id, "ingest has halted: {cause}");
                branch.halt(cause)
            };
            match error {
                IngestError::Overtaken => continue,
                IngestError::Wal(error) => return halt(error.to_string()),
                IngestError::Memory(Shortage::InUse(bytes)) => {
                    tracing::info!(branch = %branch.id, "ingest pauses: {error}");
                    memory_wanted = Some(bytes);
                    continue;
                }
                IngestError::Memory(_) | IngestError::Fault(ReadError::Panicked(_)) => {
                    return halt(format!("cannot apply the WAL at {}: {error}", branch.ingested()));
                }
                _ if branch.check_open().is_err() || self.shutdown.is_cancelled() => return,
                error => error_log.failed(format_args!("branch {}: {error}", branch.id)),
            }
            branch.note_ingest(false);
            tokio::time::sleep(FAULT_PAUSE).await;
        }
    }

    /// Goes round the safekeepers, pausing after each round in which none gave any WAL.
    /// Returns when the branch may rest.
    async fn follow_any<'a>(
        &'a self,
        branch: &'a Branch,
        memory: MemoryLease<'a>,
        images: &mpsc::Sender<BlockTag>,
    ) -> IngestResult<()> {
        let load = || {
            let mut writer = Writer::load(&self.pages, branch, memory)?;
            writer.end_turn().map(|()| writer)
        };
        let mut writer = in_turn(branch, || branch.contain("load", load)).await?;
        let mut pause = RECONNECT_PAUSE_MIN;
        let (mut quiet, mut looked_at) = (false, Instant::now());
        loop {
            let before = branch.ingested();
            for address in branch.attachment().safekeepers {
                let from = branch.ingested();
                let error = tokio::select! {
                    biased;
                    () = branch.left(&address) => {
                        IngestError::Connection(anyhow::anyhow!("it no longer has the branch"))
                    }
                    outcome = self.follow_one(branch, &mut writer, &address, images) => {
                        let Err(error) = outcome else { return Ok(()) };
                        error
                    }
                };
                let IngestError::Connection(_) = error else { return Err(error) };
                branch.note_ingest(false);
                writer.record_bytes = 0;
                writer.end_turn()?;
                if !quiet || branch.ingested() > from {
                    tracing::info!(branch = %branch.id, "no WAL from {address} for now: {error}");
                }
            }
            quiet = branch.ingested() == before;
            // The WAL may be gone, if this server was away while another went on uploading.
            if quiet && looked_at.elapsed() > MANIFEST_INTERVAL {
                looked_at = Instant::now();
                branch.tenant.store.files.is_stale.store(true, Relaxed);
                block_in_place(|| branch.tenant.store.snapshot())?;
            }
            pause = if quiet { (2 * pause).min(RECONNECT_PAUSE_MAX) } else { RECONNECT_PAUSE_MIN };
            tokio::time::sleep(pause).await;
        }
    }

    async fn follow_one(
        &self,
        branch: &Branch,
        writer: &mut Writer<'_>,
        address: &str,
        images: &mpsc::Sender<BlockTag>,
    ) -> IngestResult<()> {
        let from = writer.progress;
        let mut decoder =
            WalDecoder::new(from.end, Some(from.last_record), Some(branch.origin.system_id))
                .shortening();
        let (user, password) = (branch.id.to_string(), &self.token.expose().into_bytes());
        let status = || Status {
            server: self.server_id,
            ingested: branch.ingested(),
            durable: branch.status().durable_lsn,
            history_start: branch.retention().from,
            full_disk: branch.tenant.pace.stop_cause(),
        };
        if branch.ingested() != from.end {
            return Err(IngestError::Overtaken);
        }
        let connected = Replication::start(address, &user, password, status()).await;
        let mut replication = connected.map_err(IngestError::Connection)?;
        tracing::info!(branch = %branch.id, "following {address} from {}", from.end);
        let mut quiet_keepalives = 0;
        while quiet_keepalives < QUIET_KEEPALIVES || !branch.may_rest() {
            let events = replication.next().await.map_err(IngestError::Connection)?;
            if events.iter().any(|event| !matches!(event, Event::Keepalive)) {
                in_turn(branch, || self.apply(writer, &mut decoder, &events)).await?;
            }
            writer.end_turn()?;
            for tag in writer.images_wanted.drain(..) {
                images.try_send(tag).ok();
            }
            if events.iter().any(|event| !matches!(event, Event::Epoch(_))) {
                branch.note_ingest(true);
            }
            let wal_bytes =
                events.iter().map(|it| if let Event::Wal(wal) = it { wal.len() } else { 0 });
            let wal_bytes: usize = wal_bytes.sum();
            branch.tenant.ingested_bytes.fetch_add(wal_bytes as u64, Relaxed);
            if (1..LINGER_BYTES_MAX).contains(&wal_bytes) {
                branch.linger(LINGER).await;
            }
            if branch.ingested() - replication.reported.ingested >= REPORT_BYTES
                || events.iter().any(|event| matches!(event, Event::Keepalive))
            {
                replication.report(status()).await.map_err(IngestError::Connection)?;
            } else if wal_bytes > 0 {
                // Any report asks for more WAL, and one without news wakes nobody else.
                replication.send_status(false).await.map_err(IngestError::Connection)?;
            }
            let is_quiet = events.iter().all(|event| matches!(event, Event::Keepalive));
            quiet_keepalives = if is_quiet { quiet_keepalives.saturating_add(1) } else { 0 };
        }
        Ok(())
    }

    fn apply(
        &self,
        writer: &mut Writer<'_>,
        decoder: &mut WalDecoder,
        events: &[Event],
    ) -> IngestResult<()> {
        let branch = writer.branch;
        let applied = branch.contain("ingest", || {
            for event in events {
                match event {
                    Event::Epoch(epoch) => branch.take_over(*epoch, &Retention::default())?,
                    Event::Keepalive => {}
                    Event::Wal(wal) => {
                        let mut wal = &wal[..];
                        while let Some(record) = decoder.next_record(&mut wal)? {
                            writer.apply(&record)?;
                        }
                    }
                }
            }
            writer.record_bytes = decoder.record_bytes();
            writer.commit()
        });
        if applied.is_err() {
            writer.salvage()?;
        }
        applied
    }
}

/// Runs work that blocks, once the branch's tenant has a thread to spare.
async fn in_turn<T>(branch: &Branch, work: impl FnOnce() -> T) -> T {
    let _turn = branch.tenant.ingest_turns.acquire().await;
    let _counted = branch.tenant.batches.add(1);
    block_in_place(work)
}
