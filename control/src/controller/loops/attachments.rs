//! Keeping each page server at the tenants that are placed on it, and noting which are silent.
//!
//! A page server may come back with an empty disk, or with an old copy of it.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use flint_proto::agent_api::Name;
use flint_service::{ApiResult, RepeatedErrorLog};
use tokio::task::JoinHandle;

use crate::actuate::{Fleet, stored_branches};
use crate::model::{Active, ActiveTenant};

const INTERVAL: Duration = Duration::from_secs(1);
const CALL_WAIT: Duration = Duration::from_secs(2);
/// A server with more tenants than this is compared in full less often, in proportion. In between,
/// it hears only of those whose rows have changed.
const TENANTS_PER_ROUND: usize = 200;

/// Each server has tasks of its own, so that one that hangs holds up no other.
pub async fn forever(fleet: Arc<Fleet>) {
    let mut error_log = RepeatedErrorLog::new("compare the page servers with the database");
    // Each server's last task, and the rows that it went by.
    let mut last = HashMap::<Name, (JoinHandle<()>, Arc<Active>)>::new();
    for round in 0usize.. {
        let Some(active) = error_log.note(fleet.store.active()) else {
            tokio::time::sleep(INTERVAL).await;
            continue;
        };
        let servers = stored_branches::by_server(&fleet, &active);
        last.retain(|name, _| servers.contains_key(name));
        for (number, (name, mut tenants)) in servers.into_iter().enumerate() {
            tokio::spawn(note_reach(fleet.clone(), name.clone()));
            if last.get(&name).is_some_and(|(task, _)| !task.is_finished()) {
                continue;
            }
            let is_due = (round + number).is_multiple_of(1 + tenants.len() / TENANTS_PER_ROUND)
                || fleet.storage.silent_for(&name).is_some();
            let before = last.remove(&name).filter(|_| !is_due).map(|(_, rows)| rows);
            let is_old = |it: &Arc<ActiveTenant>| {
                let old = before.as_ref().and_then(|rows| rows.0.get(&it.row.name));
                old.is_some_and(|old| Arc::ptr_eq(old, it))
            };
            tenants.retain(|it| !is_old(it));
            let (fleet, server) = (fleet.clone(), name.clone());
            let task = tokio::spawn(async move {
                if let Err(error) = mend(&fleet, &server, &tenants, before.is_none()).await {
                    tracing::info!("{server} differs from the database for now: {error}");
                }
            });
            last.insert(name, (task, active.clone()));
        }
        tokio::time::sleep(INTERVAL).await;
    }
}

/// A server that says it is not ready gets no more tenants, but is never taken for lost.
async fn note_reach(fleet: Arc<Fleet>, name: Name) {
    let Some(server) = fleet.storage.pageserver(&name) else { return };
    let health = server.0.health().timeout(CALL_WAIT).await;
    let mut silent = fleet.storage.silent.lock();
    match health.map_err(|error| error.status()) {
        Ok(()) => drop(silent.remove(&name)),
        Err(Some(_)) => drop(silent.insert(name, Instant::now())),
        Err(None) => drop(silent.entry(name).or_insert_with(Instant::now)),
    }
}

async fn mend(
    fleet: &Fleet,
    name: &Name,
    tenants: &[Arc<ActiveTenant>],
    is_full: bool,
) -> ApiResult<()> {
    let Some(server) = fleet.storage.pageserver(name) else { return Ok(()) };
    let known =
        if is_full { server.branches().timeout(CALL_WAIT).await } else { Ok(HashMap::new()) };
    let Ok(known) = known else { return Ok(()) };
    let failures = stored_branches::attach_all(fleet, &server, tenants, &known).await?;
    failures.iter().for_each(|error| tracing::info!("{error}"));
    stored_branches::remove_strays(fleet, (name, &server), &known).await
}
