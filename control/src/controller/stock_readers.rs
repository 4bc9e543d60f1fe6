//! Remembering which branches have their WAL streamed by stock tools.
//!
//! Flint needs no full-page writes, but stock Postgres that replays the WAL does. A standby that is
//! away needs them in the WAL that is written meanwhile too. So they stay on for as long as it
//! could come back and find that WAL, which is the tenant's history window, or while it has a slot.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use flint_client::untyped::first_by_address as first_answer;
use flint_proto::BranchId;
use flint_service::RepeatedErrorLog;

use crate::{Controller, storage};

const INTERVAL: Duration = Duration::from_secs(1);
/// Each change of the database is backed up, so a reader is noted only so often in each window.
const NOTES_PER_WINDOW: i64 = 100;
const NOTE_SECONDS_MIN: i64 = 5;

pub async fn forever(controller: Arc<Controller>) {
    let mut error_log = RepeatedErrorLog::new("note the readers of the WAL");
    loop {
        tokio::time::sleep(INTERVAL).await;
        let ask =
            |server| controller.client.get(server, "/v1/stock-readers").timeout(INTERVAL).fetch();
        if let Ok(seen) = first_answer(&controller.storage.safekeeper_http, ask).await {
            error_log.note(record(&controller, &seen).await);
        }
    }
}

async fn record(controller: &Controller, seen: &HashSet<BranchId>) -> anyhow::Result<()> {
    let (store, now) = (&controller.store, chrono::Utc::now().timestamp());
    let mut new = seen.clone();
    for branch in store.branches_with_stock_readers()? {
        let Some(tenant) = store.tenant(&branch.tenant)? else { continue };
        let window = i64::from(tenant.policy.history_seconds);
        let interval = (window / NOTES_PER_WINDOW).max(NOTE_SECONDS_MIN);
        let age = now - branch.stock_reader_seen.unwrap_or_default();
        match new.remove(&branch.id) {
            true if age > interval => store.set_stock_reader_seen(branch.id, Some(now))?,
            false if age > interval + window => {
                if let Ok(slots) = storage::physical_slots(controller, &branch).await {
                    store.set_stock_reader_seen(branch.id, (!slots.is_empty()).then_some(now))?;
                }
            }
            _ => {}
        }
    }
    new.into_iter().try_for_each(|branch| store.set_stock_reader_seen(branch, Some(now)))
}
