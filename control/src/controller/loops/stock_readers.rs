//! Remembering which branches have their WAL streamed by stock tools.
//!
//! Flint needs no full-page writes, but stock Postgres that replays the WAL does. A standby that is
//! away needs them in the WAL that is written meanwhile too. So they stay on for as long as it
//! could come back and find that WAL, which is the tenant's history window, or while it has a slot.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use flint_proto::BranchId;
use flint_service::RepeatedErrorLog;

use crate::actuate::Fleet;

const INTERVAL: Duration = Duration::from_secs(1);
/// Each change of the database is backed up, so a reader is noted only so often in each window.
const NOTES_PER_WINDOW: i64 = 100;
const NOTE_SECONDS_MIN: i64 = 5;

pub async fn forever(fleet: Arc<Fleet>) {
    let mut error_log = RepeatedErrorLog::new("note the readers of the WAL");
    loop {
        tokio::time::sleep(INTERVAL).await;
        if let Some(seen) =
            fleet.storage.ask_groups(|it| it.stock_readers().timeout(INTERVAL)).await
        {
            error_log.note(record(&fleet, &seen).await);
        }
    }
}

async fn record(fleet: &Fleet, seen: &HashSet<BranchId>) -> anyhow::Result<()> {
    let (store, now) = (&fleet.store, chrono::Utc::now().timestamp());
    let active = store.active()?;
    for branch in Vec::from_iter(active.awake()) {
        let window = i64::from(active.0[&branch.tenant].row.policy.history_seconds);
        let interval = (window / NOTES_PER_WINDOW).max(NOTE_SECONDS_MIN);
        let age = branch.stock_reader_seen.map(|time| now - time);
        match seen.contains(&branch.id) {
            true if age.is_none_or(|age| age > interval) => {
                store.set_stock_reader_seen(branch.id, Some(now))?
            }
            false if age > Some(interval + window) => {
                if let Ok(slots) = fleet.storage.physical_slots(branch).await {
                    store.set_stock_reader_seen(branch.id, (!slots.is_empty()).then_some(now))?;
                }
            }
            _ => {}
        }
    }
    Ok(())
}
