//! Giving a branch's running computes the programs that their hosts have now.
//!
//! A primary may refuse a switchover as it stops, because of its unlogged data. So unlike a
//! promotion, a switchover is recorded only after that stop. After a crash in between, a loop
//! starts the primary again.

use std::future::ready;
use std::time::{Duration, Instant};

use flint_control::events::EventKind;
use flint_proto::BranchId;
use flint_proto::agent_api::{HAS_UNLOGGED, Role, StopQuery};
use flint_service::{ApiError, ApiResult};
use futures_util::future::join_all;

use super::endpoints;
use crate::actuate::locks::{Guard, Lock};
use crate::actuate::{Fleet, computes, routing, warming};
use crate::model::EndpointRow;
use crate::plan::upgrade::{Step, is_heir, next_step};

/// How long the others wait for an endpoint to serve, and a primary for a replica to catch up.
const PATIENCE: Duration = Duration::from_secs(10);
const POLL_INTERVAL: Duration = Duration::from_millis(50);
const NO_HEIR: &str = "no replica was fit to take over";
const UNLOGGED: &str = "a switchover would have emptied its unlogged tables";

/// Upgrades one endpoint, and returns the event's message. It is `None` if none is outdated.
pub async fn step(fleet: &Fleet, branch: BranchId) -> ApiResult<Option<String>> {
    let _lock = fleet.locks.lock(Lock::Rollout(branch)).await?;
    let started = Instant::now();
    loop {
        let mut rows = fleet.store.endpoints_on(branch)?;
        rows.retain(|row| row.should_run);
        let answers = join_all(rows.iter().map(|row| fleet.agents.status(row))).await;
        let computes = answers.iter().map(|it| it.as_ref().ok().map(Option::as_ref));
        let is_patient = started.elapsed() < PATIENCE;
        let outcome = match next_step(&Vec::from_iter(rows.iter().zip(computes))) {
            None => return Ok(None),
            Some(Step::Await(row)) if !is_patient => return Err(held_up(fleet, row)),
            Some(Step::Await(_) | Step::AwaitHeir(_)) if is_patient => None,
            Some(Step::SwitchOver { primary, heir }) => switch_over(fleet, primary, heir).await?,
            Some(Step::Restart(row) | Step::AwaitHeir(row) | Step::Await(row)) => {
                restart(fleet, row).await?
            }
        };
        match outcome {
            Some(message) => return Ok(Some(message)),
            None if is_patient => tokio::time::sleep(POLL_INTERVAL).await,
            None => return Err(ApiError::conflict("the branch's endpoints keep changing")),
        }
    }
}

fn held_up(fleet: &Fleet, row: &EndpointRow) -> ApiError {
    let EndpointRow { name, agent, .. } = row;
    let cause = match fleet.agents.is_away(agent) {
        true => format!("its agent {agent} does not answer"),
        false => "`flint status` says why it does not".into(),
    };
    ApiError::unavailable(format!("the upgrade waits until endpoint \"{name}\" serves; {cause}"))
}

/// Returns the row as it is now, unless it has changed in a way that needs a new decision.
async fn lock<'a>(
    fleet: &'a Fleet,
    seen: &EndpointRow,
) -> ApiResult<Option<(Guard<'a>, EndpointRow)>> {
    let lock = fleet.locks.lock(Lock::Endpoint(seen.key())).await?;
    let is_same = |row: &EndpointRow| row.runs_as(seen.role) && row.branch.id == seen.branch.id;
    Ok(fleet.store.endpoint(&seen.key())?.filter(is_same).map(|row| (lock, row)))
}

/// Restarts an endpoint where it is. Pooled clients finish their transactions and are held.
async fn restart(fleet: &Fleet, seen: &EndpointRow) -> ApiResult<Option<String>> {
    let Some((lock, row)) = lock(fleet, seen).await? else { return Ok(None) };
    let primary_lock = endpoints::lock_if_primary(fleet, &row).await?;
    let pages = warming::list(fleet, &row).await;
    let withdrawal = routing::withdraw(fleet, &[&row])?;
    routing::drain(fleet, &[&row], routing::DRAIN_WAIT).await;
    endpoints::count_last_usage(fleet, &row).await?;
    let message = run(fleet, &row, NO_HEIR).await?;
    // Nothing else is restarted until it is warm, but a failover need not wait for that.
    drop((withdrawal, primary_lock, lock));
    warming::give_and_wait(fleet, &row, ready(pages)).await;
    Ok(Some(message))
}

/// `cause` says why the endpoint is not switched over from, in case it is a primary.
async fn run(fleet: &Fleet, row: &EndpointRow, cause: &str) -> ApiResult<String> {
    let name = &row.name;
    let outcome = computes::run_upgraded(fleet, row).await;
    outcome.map_err(|error| error.context(format!("cannot upgrade endpoint \"{name}\"")))?;
    let message = match row.role {
        Role::Primary => {
            format!("Primary \"{name}\" was restarted on the installed programs, because {cause}.")
        }
        _ => format!("Endpoint \"{name}\" was restarted to run the installed programs."),
    };
    fleet.record_event(row, EventKind::Upgrade, &message);
    // Otherwise an upgrade might never end.
    match fleet.agents.status(row).await?.is_some_and(|it| it.is_outdated) {
        true => {
            Err(ApiError::conflict(format!("the programs on {} have changed again", row.agent)))
        }
        false => Ok(message),
    }
}

/// Has the two swap their roles, or restarts the primary if it has unlogged data.
async fn switch_over(
    fleet: &Fleet,
    primary: &EndpointRow,
    heir: &EndpointRow,
) -> ApiResult<Option<String>> {
    warming::give_and_wait(fleet, heir, warming::list(fleet, primary)).await;
    // A promotion locks the two in this order.
    let Some((_heir_lock, heir)) = lock(fleet, heir).await? else { return Ok(None) };
    let Some((_old_lock, old)) = lock(fleet, primary).await? else { return Ok(None) };
    let primary_lock = endpoints::lock_if_primary(fleet, &old).await?;
    fleet.storage.known_status(old.branch.id).await?;
    let pages = warming::list(fleet, &old).await;

    // A replica with settings of its own may have to be restarted.
    let leaving = if heir.settings.is_empty() { vec![&old] } else { vec![&old, &heir] };
    let withdrawal = routing::withdraw(fleet, &[&old, &heir])?;
    routing::drain(fleet, &leaving, routing::DRAIN_WAIT).await;
    if !fleet.agents.status(&heir).await?.is_some_and(|it| is_heir(&heir, &it)) {
        return Ok(None);
    }
    endpoints::count_last_usage(fleet, &old).await?;
    let branch = computes::with_latest_settings(fleet, old.branch.clone()).await?;
    let how = StopQuery { unless_unlogged: true, ..StopQuery::default() };
    match computes::stop(fleet, &old, how).await {
        Err(error) if error.code == HAS_UNLOGGED => {
            let message = run(fleet, &old, UNLOGGED).await?;
            warming::give(fleet, &old, ready(pages));
            return Ok(Some(message));
        }
        outcome => outcome?,
    }

    let old = EndpointRow { role: Role::Replica, branch: branch.clone(), ..old };
    let new = EndpointRow { role: Role::Primary, branch, managed: false, ..heir };
    fleet.store.save_endpoints(&[old.clone(), new.clone()])?;
    let message = format!(
        "Replica \"{}\" became the primary, so that \"{}\" could be restarted on the installed \
         programs as a replica.",
        new.name, old.name
    );
    fleet.record_event(&new, EventKind::Upgrade, &message);
    let later =
        |row: &EndpointRow| format!("endpoint \"{}\" will take its new role once it can", row.name);
    computes::finish_promotion(fleet, &new).await.map_err(|error| error.context(later(&new)))?;
    drop((withdrawal, primary_lock));
    computes::run(fleet, &old, false).await.map_err(|error| error.context(later(&old)))?;
    warming::give(fleet, &old, ready(pages));
    Ok(Some(message))
}
