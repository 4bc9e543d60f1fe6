//! Keeps the Raft log bounded in bytes, by taking snapshots and purging what they cover.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use openraft::RaftSnapshotBuilder;
use openraft::async_runtime::WatchReceiver;
use openraft::errors::Fatal;
use openraft::storage::RaftStateMachine;
use tokio::sync::Notify;
use tokio::task::spawn_blocking;

use crate::deferred::Deferred;
use crate::machine::{Raft, StateMachine};
use crate::raft::Types;
use crate::snapshot::SnapshotStore;

/// A slow log gets a snapshot this often, so that a restart has little to replay.
const SNAPSHOT_INTERVAL: Duration = Duration::from_secs(30);
/// openraft ignores a request for a snapshot while it builds one.
const REQUEST_INTERVAL: Duration = Duration::from_secs(1);
/// Deferred WAL may hold this many times `log_bytes`. With the defaults, that covers the WAL which
/// is kept anyway, and what a page server may be behind.
const DEFERRED_LOGS_MAX: usize = 5;

pub struct Compaction {
    deferred: Deferred,
    snapshots: Arc<SnapshotStore>,
    due: Arc<Notify>,
    log_bytes: usize,
    /// This much of the log before the snapshot stays, for members that are a little behind.
    keep_bytes: usize,
}

impl Compaction {
    pub fn new(machine: &StateMachine, log_bytes: usize, keep_bytes: usize) -> Compaction {
        let (deferred, due) = (machine.segments.deferred.clone(), machine.snapshot_due.clone());
        Compaction { deferred, snapshots: machine.snapshots.clone(), due, log_bytes, keep_bytes }
    }

    /// No entry is kept for more than one or two [`SNAPSHOT_INTERVAL`]s. Returns when Raft has stopped.
    pub async fn run(self, raft: Raft) -> Result<(), Fatal<Types>> {
        let (metrics, log) = (raft.metrics(), &self.deferred.log);
        let (mut earlier, mut expired) = ((Instant::now(), None), None);
        loop {
            tokio::time::timeout(SNAPSHOT_INTERVAL, self.due.notified()).await.ok();
            // The metrics would not do here, as they do not show a batch that is still being applied.
            let applied =
                raft.with_state_machine(|own| Box::pin(async { own.state.meta.last_log_id }));
            let Some(applied) = applied.await? else { continue };
            if earlier.0.elapsed() >= SNAPSHOT_INTERVAL {
                (_, expired) =
                    std::mem::replace(&mut earlier, (Instant::now(), Some(applied.index)));
            }
            if self.deferred.bytes() > 0 {
                let too_much = log.purge_point(applied.index, DEFERRED_LOGS_MAX * self.log_bytes);
                let has_copied = self.copy_out(&raft, expired.max(too_much)).await?;
                if has_copied && metrics.borrow_watched().snapshot >= Some(applied) {
                    store_snapshot_again(&raft).await?;
                }
            }
            while metrics.borrow_watched().snapshot < Some(applied) {
                raft.trigger().snapshot().await?;
                let wait = raft.wait(Some(REQUEST_INTERVAL));
                wait.metrics(|now| now.snapshot >= Some(applied), "a snapshot").await.ok();
            }
            raft.with_state_machine(|own| Box::pin(async { own.remove_emptied_files() })).await?;
            if let Some(last) = log.purge_point(applied.index, self.keep_bytes).max(expired) {
                let needed = self.snapshots.first_entry_needed().unwrap_or(u64::MAX);
                raft.trigger().purge_log(last.min(needed - 1)).await?;
            }
        }
    }

    /// Copies the deferred WAL up to an entry to the segment files, a piece at a time so that commits
    /// go on. The disk has it twice until the purge, so a round copies only part of a large amount.
    /// Returns whether there was any.
    async fn copy_out(&self, raft: &Raft, last: Option<u64>) -> Result<bool, Fatal<Types>> {
        let mut bytes = 0;
        for piece in self.deferred.all().into_iter().take_while(|piece| Some(piece.index) <= last) {
            if bytes > 2 * self.log_bytes {
                self.due.notify_one();
                break;
            }
            bytes += (piece.end - piece.start) as usize;
            let deferred = self.deferred.clone();
            let wal = spawn_blocking(move || deferred.load(piece)).await.or(Err(Fatal::Stopped))?;
            let copied = raft.with_state_machine(move |own| {
                let copied = tokio::task::block_in_place(|| own.copy_out(piece, wal));
                own.failure = own.failure.take().or(copied.err());
                Box::pin(std::future::ready(own.failure.is_none()))
            });
            if !copied.await? {
                break;
            }
        }
        Ok(bytes > 0)
    }
}

/// openraft takes no new snapshot of a quiet log, but the stored one lists pieces that were copied.
async fn store_snapshot_again(raft: &Raft) -> Result<(), Fatal<Types>> {
    let mut builder = raft.with_state_machine(|own| own.get_snapshot_builder().boxed()).await?;
    let Err(error) = builder.build_snapshot().await else { return Ok(()) };
    raft.with_state_machine(|own| Box::pin(async { own.failure = Some(error) })).await?;
    raft.trigger().snapshot().await
}
