//! Running a relay for each branch that follows a stock primary.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use flint_control::events::EventKind;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use crate::actuate::{Fleet, relay};
use crate::model::{BranchRow, slot_name};

const INTERVAL: Duration = Duration::from_millis(200);
const PAUSE_MIN: Duration = Duration::from_millis(50);
const PAUSE_MAX: Duration = Duration::from_secs(2);
/// An outage that is shorter than this, such as an election, is no event.
const QUIET_TIME: Duration = Duration::from_secs(10);

pub async fn forever(fleet: Arc<Fleet>) {
    let mut relays = HashMap::new();
    loop {
        if let Ok(active) = fleet.store.active() {
            let mut before = std::mem::take(&mut relays);
            for row in active.awake().filter(|it| it.source.is_some()) {
                let start =
                    || AbortOnDropHandle::new(tokio::spawn(keep(fleet.clone(), row.clone())));
                relays.insert(row.id, before.remove(&row.id).unwrap_or_else(start));
            }
            fleet.relays.lock().retain(|id, _| relays.contains_key(id) || !before.contains_key(id));
        }
        sleep(INTERVAL).await;
    }
}

async fn keep(fleet: Arc<Fleet>, row: BranchRow) {
    let (slot, mut pause) = (slot_name(row.tenant_id), PAUSE_MIN);
    let mut unreported_since = Some(Instant::now());
    loop {
        let relayed = async {
            relay::run(&fleet, row.ids(), &fleet.store.source_login(row.id)?, Some(&slot)).await
        };
        let Err(error) = relayed.await;
        let cause = format!("{error:#}");
        if let Some(Ok(_)) = fleet.relays.lock().insert(row.id, Err(cause.clone())) {
            (pause, unreported_since) = (PAUSE_MIN, Some(Instant::now()));
        }
        if unreported_since.take_if(|since| since.elapsed() > QUIET_TIME).is_some() {
            tracing::info!("tenant {} gets no WAL from its source: {cause}", row.tenant);
            let message =
                format!("The branch gets no WAL from the primary that it follows: {cause}.");
            fleet.record_event(&row, EventKind::Source, &message);
        }
        sleep(pause).await;
        pause = PAUSE_MAX.min(2 * pause);
    }
}
