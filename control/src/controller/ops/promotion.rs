//! Giving a branch another primary.
//!
//! Unlike a start, a promotion is recorded before it is tried, because it cannot be taken back
//! without ending the replica's sessions. After a crash, a loop finishes it.

use flint_control::api::Promotion;
use flint_control::events::EventKind;
use flint_proto::agent_api::{ComputeKey, ComputeState, PORT_TAKEN, Role, StartOutcome, StopQuery};
use flint_service::{ApiError, ApiResult};

use super::{endpoints, following, quotas, suspension};
use crate::actuate::locks::{Guard, Lock};
use crate::actuate::{Fleet, computes, routing, warming};
use crate::model::{Access, EndpointRow};

/// The branch's primary is stopped, unless it is `lost`, in which case it comes back as a replica.
/// That has its key, and the cause for the event. A branch that follows a stock primary is cut over.
pub async fn promote(
    fleet: &Fleet,
    access: &Access,
    key: &ComputeKey,
    lost: Option<(&ComputeKey, &str)>,
    how: Promotion,
) -> ApiResult<(EndpointRow, StartOutcome)> {
    let (Fleet { store, locks, .. }, name) = (fleet, &key.endpoint);
    let (lost, cause) = lost.unzip();
    let seen = access.endpoint(store.find_endpoint(key)?)?;
    if seen.is_suspended {
        let _lock = locks.lock(Lock::Replicas(seen.branch.id)).await?;
        suspension::resume_all(fleet, seen.branch.id).await?;
    }
    let _lock = locks.lock(Lock::Endpoint(key.clone())).await?;
    let mut row = access.endpoint(store.find_endpoint(key)?)?;
    let _room = quotas::reserve_endpoints(fleet, access, &key.tenant, row.managed.into())?;
    if row.role == Role::Reader {
        let advice = "to write from its LSN, make a branch there";
        return Err(ApiError::conflict(format!("endpoint \"{name}\" is a reader; {advice}")));
    }
    // The replica and the safekeepers are both checked before the old primary is touched.
    let compute = fleet.agents.status(&row).await?;
    let not_running =
        || ApiError::conflict(format!("endpoint \"{name}\" is not running; start it first"));
    let compute = compute
        .filter(|it| row.should_run && it.state == ComputeState::Running)
        .ok_or_else(not_running)?;
    fleet.storage.known_status(row.branch.id).await?;
    if row.branch.source.is_some() {
        following::cut_over(fleet, row.branch.id, how).await?;
    }

    let primary = || store.primary_of(row.branch.id).map(|old| old.filter(|it| it.name != *name));
    let old_key = primary()?.map(|old| old.key());
    let _old_lock = match &old_key {
        Some(old) if lost.is_some() => Some(lock_at_once(fleet, old)?),
        Some(old) => Some(locks.lock(Lock::Endpoint(old.clone())).await?),
        None => None,
    };
    let _primary_lock = locks.lock(Lock::Primary(row.branch.id)).await?;
    let old = primary()?;
    if store
        .endpoints_on(row.branch.id)?
        .iter()
        .any(|it| it.role == Role::Primary && it.is_suspended)
    {
        return Err(ApiError::conflict("the branch is being woken; try again"));
    }
    if old.as_ref().map(EndpointRow::key) != old_key || lost.is_some() && lost != old_key.as_ref() {
        return Err(ApiError::conflict("the branch's primary has just changed"));
    }
    let planned = old.as_ref().filter(|old| lost.is_none() && !fleet.agents.is_away(&old.agent));
    if let Some(old) = planned {
        warming::give_and_wait(fleet, &row, warming::list(fleet, old)).await;
    }
    // Clients are held from here on. A replica with settings of its own may have to be restarted.
    let mut leaving =
        Vec::from_iter(old.iter().chain([&row]).filter(|_| row.role != Role::Primary));
    let _withdrawal = routing::withdraw(fleet, &leaving)?;
    leaving.retain(|it| it.name != row.name || !row.settings.is_empty());
    if planned.is_some() {
        routing::drain(fleet, &leaving, routing::DRAIN_WAIT).await;
        // That may have taken long.
        let now = fleet.agents.status(&row).await?;
        now.filter(|it| it.state == ComputeState::Running).ok_or_else(not_running)?;
    }
    let old = old.map(|old| match lost {
        Some(_) => EndpointRow { role: Role::Replica, ..old },
        None => EndpointRow { should_run: false, stop_cause: None, ..old },
    });
    let in_place_of = old.as_ref().map(|old| format!(" in place of \"{}\"", old.name));
    let news = format!("Replica \"{name}\" became the primary{}", in_place_of.unwrap_or_default());
    let event = (row.role != Role::Primary).then(|| match cause {
        Some(cause) => (EventKind::Failover, format!("{news}, because {cause}.")),
        None => (EventKind::Promotion, format!("{news}, on request.")),
    });
    // The branch's settings can have changed while we waited for the old primary.
    (row.branch, row.role, row.managed) = (store.find_endpoint(key)?.branch, Role::Primary, false);
    endpoints::keep_if_backup(fleet, &row.branch)?;
    store.save_endpoints(&Vec::from_iter(old.into_iter().chain([row.clone()])))?;
    if let Some((kind, message)) = event {
        fleet.record_event(&row, kind, &message);
    }

    // Promotion waits for replay, which a query can block. So in a failover a lagging replica is
    // restarted instead, and loses its sessions.
    let is_current = compute.report.and_then(|it| it.lag).is_some_and(|lag| lag.bytes == 0);
    let outcome = match lost.is_some() && !is_current {
        true => computes::run_at_once(fleet, &row).await,
        false => computes::finish_promotion(fleet, &row).await,
    };
    let later = format!("endpoint \"{name}\" will be promoted once it can");
    Ok((row, outcome.map_err(|error| error.context(later))?))
}

/// Stops a primary by force and starts it again, on another host if it `moves`.
pub async fn restart_primary(
    fleet: &Fleet,
    seen: &EndpointRow,
    moves: bool,
    cause: &str,
) -> ApiResult<EndpointRow> {
    let _lock = lock_at_once(fleet, &seen.key())?;
    let _primary_lock = fleet.locks.lock(Lock::Primary(seen.branch.id)).await?;
    let row = fleet.store.primary_of(seen.branch.id)?;
    let mut row =
        row.filter(|it| it.name == seen.name && it.agent == seen.agent).ok_or_else(busy)?;
    if !fleet.agents.is_away(&row.agent) {
        computes::stop(fleet, &row, StopQuery { force: true, ..StopQuery::default() }).await?;
    }
    if moves {
        // The move is recorded first, so that the old host's compute is stopped when that is back.
        row.agent = computes::place(fleet, row.branch.id, Some(&row.agent))?;
        fleet.store.save_endpoint(&row)?;
    }
    let EndpointRow { name, agent, .. } = &row;
    let message = format!("Primary \"{name}\" was restarted on {agent}, because {cause}.");
    fleet.record_event(&row, EventKind::Failover, &message);
    fleet.retries.forget(&row.key());
    match computes::run(fleet, &row, false).await {
        Err(error) if error.code == PORT_TAKEN && moves => {
            computes::run_on_a_free_port(fleet, &mut row, None).await
        }
        outcome => outcome,
    }?;
    Ok(row)
}

/// The verdict that a primary is lost would be out of date after a wait.
fn lock_at_once<'a>(fleet: &'a Fleet, key: &ComputeKey) -> ApiResult<Guard<'a>> {
    fleet.locks.try_lock(Lock::Endpoint(key.clone())).ok_or_else(busy)
}

fn busy() -> ApiError {
    ApiError::conflict("it is being changed")
}
