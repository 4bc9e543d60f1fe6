//! Keeps the Raft log bounded in bytes, by taking snapshots and purging what they cover.

use std::sync::Arc;
use std::time::{Duration, Instant};

use openraft::async_runtime::WatchReceiver;
use openraft::errors::Fatal;
use tokio::sync::Notify;
use tokio::task::spawn_blocking;

use crate::deferred::Deferred;
use crate::disk;
use crate::machine::{Raft, StateMachine};
use crate::raft::Types;
use crate::snapshot::SnapshotStore;

/// A slow log gets a snapshot this often, so that a restart has little to replay.
const SNAPSHOT_INTERVAL: Duration = Duration::from_secs(30);
/// openraft ignores a request for a snapshot while it builds one.
const REQUEST_INTERVAL: Duration = Duration::from_secs(1);
const POLL_INTERVAL: Duration = Duration::from_millis(5);
/// Deferred WAL may hold this many times `log_bytes`. With the defaults, that covers the WAL which
/// is kept anyway, and what a page server may be behind.
const DEFERRED_LOGS_MAX: usize = 5;

pub struct Compaction {
    deferred: Deferred,
    snapshots: Arc<SnapshotStore>,
    due: Arc<Notify>,
    log_bytes: usize,
}

impl Compaction {
    pub fn new(machine: &StateMachine, log_bytes: usize) -> Compaction {
        let (deferred, due) = (machine.segments.deferred.clone(), machine.snapshot_due.clone());
        Compaction { deferred, snapshots: machine.snapshots.clone(), due, log_bytes }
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
            let copied = self.copy_out(&raft, applied.index, expired).await?;
            // The metrics do not show a second snapshot at the same entry.
            let is_stored = || {
                metrics.borrow_watched().snapshot >= Some(applied)
                    && self.snapshots.first_entry_needed().is_none_or(|it| Some(it) > copied)
            };
            while !is_stored() {
                raft.trigger().snapshot().await?;
                let asked = Instant::now();
                while !is_stored() && asked.elapsed() < REQUEST_INTERVAL {
                    tokio::time::sleep(POLL_INTERVAL).await;
                }
            }
            raft.with_state_machine(|own| Box::pin(async { own.remove_emptied_files() })).await?;
            // Some of the log before the snapshot stays, for members that are a little behind.
            let is_alone = metrics.borrow_watched().membership_config.nodes().count() == 1;
            let keep_bytes = if is_alone { 0 } else { self.log_bytes };
            if let Some(last) = log.purge_point(applied.index, keep_bytes).max(expired) {
                let needed = self.snapshots.first_entry_needed().unwrap_or(u64::MAX);
                raft.trigger().purge_log(last.min(needed - 1)).await?;
            }
        }
    }

    /// Copies the deferred WAL that holds too much of the log to the segment files, a piece at a time
    /// so that commits go on. The disk has it twice until the purge, so a round copies only part of a
    /// large amount. Returns the last entry that was copied.
    async fn copy_out(
        &self,
        raft: &Raft,
        applied: u64,
        expired: Option<u64>,
    ) -> Result<Option<u64>, Fatal<Types>> {
        // A little WAL must not keep a lot of log that has been trimmed.
        let held_max = (self.deferred.bytes() as usize + self.log_bytes)
            .min(DEFERRED_LOGS_MAX * self.log_bytes);
        let last = self.deferred.log.purge_point(applied, held_max).max(expired);
        let (mut bytes, mut copied) = (0, None);
        for piece in self.deferred.all().into_iter().take_while(|piece| Some(piece.index) <= last) {
            if bytes > 2 * self.log_bytes {
                self.due.notify_one();
                break;
            }
            let (deferred, length) = (self.deferred.clone(), (piece.end - piece.start) as usize);
            let wal = spawn_blocking(move || deferred.load(piece)).await.or(Err(Fatal::Stopped))?;
            let copy = raft.with_state_machine(move |own| {
                if own.failure.is_none() {
                    own.failure = disk::run_sized(length, || own.copy_out(piece, wal)).err();
                }
                Box::pin(async {})
            });
            copy.await?;
            (bytes, copied) = (bytes + length, Some(piece.index));
        }
        Ok(copied)
    }
}
