//! Keeps the Raft log bounded in bytes, by taking snapshots and purging what they cover.

use std::sync::Arc;
use std::time::{Duration, Instant};

use openraft::async_runtime::WatchReceiver;
use tokio::sync::Notify;

use crate::log::LogReader;
use crate::machine::Raft;

/// A slow log gets a snapshot this often, so that a restart has little to replay.
const SNAPSHOT_INTERVAL: Duration = Duration::from_secs(30);
/// openraft ignores a request for a snapshot while it builds one.
const REQUEST_INTERVAL: Duration = Duration::from_secs(1);

/// `keep_bytes` of the log before the snapshot stay for one or two [`SNAPSHOT_INTERVAL`]s, for
/// members that are a little behind. Returns when Raft has stopped.
pub async fn run(raft: Raft, log: LogReader, due: Arc<Notify>, keep_bytes: usize) {
    let metrics = raft.metrics();
    let mut earlier = (Instant::now(), None);
    loop {
        tokio::time::timeout(SNAPSHOT_INTERVAL, due.notified()).await.ok();
        // The metrics would not do here, as they do not show a batch that is still being applied.
        let applied = raft.with_state_machine(|own| Box::pin(async { own.state.meta.last_log_id }));
        let Ok(applied) = applied.await else { return };
        while metrics.borrow_watched().snapshot < applied {
            if raft.trigger().snapshot().await.is_err() {
                return;
            }
            let wait = raft.wait(Some(REQUEST_INTERVAL));
            wait.metrics(|now| now.snapshot >= applied, "a snapshot").await.ok();
        }
        raft.with_state_machine(|own| Box::pin(async { own.remove_emptied_files() })).await.ok();
        let snapshot = metrics.borrow_watched().snapshot.map(|last| last.index);
        let mut purged = snapshot.and_then(|last| log.purge_point(last, keep_bytes));
        if earlier.0.elapsed() >= SNAPSHOT_INTERVAL {
            let (_, old) = std::mem::replace(&mut earlier, (Instant::now(), snapshot));
            purged = purged.max(old.and_then(|last| log.purge_point(last, 0)));
        }
        if let Some(last) = purged
            && raft.trigger().purge_log(last).await.is_err()
        {
            return;
        }
    }
}
