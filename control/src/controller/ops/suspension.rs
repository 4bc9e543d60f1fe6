//! Suspending an idle branch, and waking it.
//!
//! A compute may refuse a suspension, so unlike a stop it is recorded after it has succeeded. After
//! a crash in between, a loop starts the compute again.

use flint_control::api::StartEndpoint;
use flint_control::events::EventKind;
use flint_proto::BranchId;
use flint_proto::agent_api::{ComputeKey, PORT_TAKEN, Role, StopQuery};
use flint_proto::router_api::LEASE;
use flint_service::{ApiError, ApiResult};
use futures_util::future::join_all;

use super::endpoints::{self, Owner};
use crate::actuate::locks::{Guard, Lock};
use crate::actuate::{Fleet, computes, routing};
use crate::model::{ADMIN, Access, BranchRow, EndpointRow, branch_is_gone};

/// What a branch is woken for, as the end of its event's sentence.
pub const FOR_A_CLIENT: &str = "a client connected";
const FOR_A_REQUEST: &str = "a request to the API needed it";

fn in_use() -> ApiError {
    ApiError::conflict("it is in use")
}

/// If only some endpoints are suspended, a loop wakes them. The caller holds [`Lock::Replicas`].
pub async fn suspend(fleet: &Fleet, id: BranchId) -> ApiResult<()> {
    let all = fleet.store.endpoints_on(id)?;
    let rows = Vec::from_iter(all.iter().filter(|row| row.should_run && row.role != Role::Reader));
    let _withdrawal = routing::withdraw(fleet, &rows)?;
    if !routing::drain(fleet, &rows, LEASE).await {
        return Err(in_use());
    }
    for role in [Role::Replica, Role::Primary] {
        let each = rows.iter().filter(|row| row.role == role).map(|row| suspend_one(fleet, row));
        join_all(each).await.into_iter().collect::<ApiResult<()>>()?;
    }
    if let Some(EndpointRow { branch, .. }) = rows.first() {
        let (name, seconds) = (&branch.name, branch.suspend_after_seconds.unwrap_or_default());
        let message = format!("Branch \"{name}\" was suspended after being idle for {seconds} s.");
        fleet.record_event(branch, EventKind::Suspension, &message);
    }
    Ok(())
}

async fn suspend_one(fleet: &Fleet, seen: &EndpointRow) -> ApiResult<()> {
    let _lock = fleet.locks.try_lock(Lock::Endpoint(seen.key())).ok_or_else(in_use)?;
    let row = fleet.store.find_endpoint(&seen.key())?;
    let is_same = row.runs_as(seen.role) && row.branch.id == seen.branch.id;
    let seconds = row.branch.suspend_after_seconds.filter(|_| is_same).ok_or_else(in_use)?;
    endpoints::count_last_usage(fleet, &row).await?;
    if row.role == Role::Primary {
        computes::with_latest_settings(fleet, row.branch.clone()).await?;
    }
    computes::stop(
        fleet,
        &row,
        StopQuery { if_idle_seconds: Some(seconds), ..StopQuery::default() },
    )
    .await?;
    tracing::info!("{} is suspended", row.key());
    Ok(fleet.store.save_endpoint(&EndpointRow { should_run: false, is_suspended: true, ..row })?)
}

/// The caller holds [`Lock::Replicas`].
pub async fn resume_all(fleet: &Fleet, id: BranchId) -> ApiResult<()> {
    let primary = resume(fleet, id, Role::Primary, FOR_A_REQUEST).await;
    resume(fleet, id, Role::Replica, FOR_A_REQUEST).await.and(primary).map(drop)
}

/// Starts the suspended endpoints that have this role, and returns whether there were any.
async fn resume(fleet: &Fleet, id: BranchId, role: Role, cause: &str) -> ApiResult<bool> {
    let mut rows = fleet.store.endpoints_on(id)?;
    let was_asleep = !rows.iter().any(|row| row.should_run && row.role != Role::Reader);
    rows.retain(|row| row.is_suspended && row.role == role);
    let mut outcome = Ok(!rows.is_empty());
    for key in rows.iter().map(EndpointRow::key) {
        let resumed = resume_one(fleet, &key).await;
        fleet.retries.note(&key, &resumed);
        outcome = resumed.and(outcome);
    }
    if let Some(row) = rows.first().filter(|_| was_asleep) {
        note_wake(fleet, &row.branch, cause);
    }
    outcome
}

fn note_wake(fleet: &Fleet, branch: &BranchRow, cause: &str) {
    let message = format!("Branch \"{}\" was woken, because {cause}.", branch.name);
    fleet.record_event(branch, EventKind::Wake, &message);
}

async fn resume_one(fleet: &Fleet, key: &ComputeKey) -> ApiResult<()> {
    let _lock = fleet.locks.lock(Lock::Endpoint(key.clone())).await?;
    let Some(old) = fleet.store.endpoint(key)?.filter(|row| row.is_suspended) else {
        return Ok(());
    };
    let _pin = fleet.pins.pin(&key.tenant, &ADMIN)?;
    let mut row = EndpointRow { should_run: true, is_suspended: false, ..old };
    let _primary_lock = endpoints::lock_if_primary(fleet, &row).await?;
    if fleet.agents.is_away(&row.agent) {
        row.agent = computes::place(fleet, row.branch.id, None)?;
    }
    let mut outcome = computes::run_and_record(fleet, &row, None).await;
    if outcome.as_ref().is_err_and(|error| error.code == PORT_TAKEN) {
        outcome = computes::run_on_a_free_port(fleet, &mut row.clone(), None).await;
    }
    if outcome.is_err() {
        // From here on it is like any endpoint that does not start, which can fail over.
        fleet.store.save_endpoint(&row)?;
    }
    routing::publish(fleet)?;
    outcome.map(drop)
}

/// Wakes a branch that can be suspended, and keeps it so for as long as the result lives.
pub async fn keep_awake<'a>(fleet: &'a Fleet, branch: &BranchRow) -> ApiResult<Option<Guard<'a>>> {
    match branch.suspend_after_seconds {
        Some(_) => wake(fleet, branch.id, FOR_A_REQUEST).await.map(Some),
        None => Ok(None),
    }
}

/// Returns when the branch has a server for a client that is waiting. A loop starts the others.
pub async fn wake<'a>(fleet: &'a Fleet, id: BranchId, cause: &str) -> ApiResult<Guard<'a>> {
    let lock = fleet.locks.lock(Lock::Replicas(id)).await?;
    if resume(fleet, id, Role::Primary, cause).await? || fleet.store.primary_of(id)?.is_some() {
        return Ok(lock);
    }
    let branch = fleet.store.branch_by_id(id)?.ok_or_else(branch_is_gone)?;
    let has_primary = fleet.store.endpoints_on(id)?.iter().any(|row| row.role == Role::Primary);
    if !resume(fleet, id, Role::Replica, cause).await?
        && !has_primary
        && branch.suspend_after_seconds.is_some()
    {
        start_first_primary(fleet, &branch).await?;
        note_wake(fleet, &branch, cause);
    }
    routing::publish(fleet)?;
    Ok(lock)
}

/// It counts against the tenant's limit on endpoints.
async fn start_first_primary(fleet: &Fleet, branch: &BranchRow) -> ApiResult<()> {
    let stem = format!("{}-primary", branch.endpoint_stem());
    let names = [stem.clone()].into_iter().chain((2..).map(|number| format!("{stem}-{number}")));
    let key = ComputeKey {
        tenant: branch.tenant.clone(),
        endpoint: endpoints::free_name(fleet, &branch.tenant, names)?,
    };
    let request = StartEndpoint {
        branch: Some(branch.name.clone()),
        role: Some(Role::Primary),
        ..Default::default()
    };
    let access = Access { tenant: Some(branch.tenant.clone()), ..ADMIN.clone() };
    let started = endpoints::start(fleet, &key, request, Owner::User(&access)).await;
    started.map(drop).inspect_err(|error| tracing::info!("cannot start {key} ({})", error.code))
}

/// Returns when a branch that may no longer be suspended is awake.
pub async fn set_idle_time(
    fleet: &Fleet,
    branch: &BranchRow,
    seconds: Option<u32>,
) -> ApiResult<()> {
    let _lock = fleet.locks.lock(Lock::Replicas(branch.id)).await?;
    let id = fleet.store.current_branch(branch)?.id;
    fleet.store.set_suspend_after(id, seconds)?;
    if seconds.is_none() { resume_all(fleet, id).await } else { Ok(()) }
}
