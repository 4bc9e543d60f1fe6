//! Starting, stopping and deleting endpoints.
//!
//! A start is recorded after it has succeeded, and a stop before it is tried. So after a failure or
//! a crash, going back to what is recorded is always right.

use std::collections::HashSet;

use flint_control::api::{Drain, StartEndpoint};
use flint_control::branch_name::BranchName;
use flint_proto::BranchId;
use flint_proto::agent_api::{APPLY_DELAY, ComputeKey, Name, Role, StartOutcome, StopQuery};
use flint_proto::pageserver_api::Position;
use flint_proto::settings::SettingChanges;
use flint_service::{ApiError, ApiResult};

use super::{following, points, quotas};
use crate::actuate::locks::{Guard, Lock};
use crate::actuate::{Fleet, computes, rollout, routing, stored_branches, warming};
use crate::clients::Storage;
use crate::model::settings::{self, Change};
use crate::model::{ADMIN, Access, BranchRow, EndpointRow, main_branch};
use crate::plan::endpoint::with_password_seen;
use crate::plan::usage;
use crate::store::Window;

const DRAIN_SECONDS_DEFAULT: u32 = 5;
const DRAIN_SECONDS_MAX: u32 = 240;

/// If a user starts or stops a managed replica, the controller stops managing it.
#[derive(Clone, Copy)]
pub enum Owner<'a> {
    User(&'a Access),
    Controller,
    /// The endpoint goes with this branch.
    Branch(BranchId),
}

impl<'a> Owner<'a> {
    fn check(self, row: EndpointRow) -> ApiResult<EndpointRow> {
        let taken = format!("endpoint \"{}\" has just been taken over", row.name);
        let is_ours = match self {
            Owner::User(access) => return access.endpoint(row),
            Owner::Controller => row.managed,
            Owner::Branch(id) => row.branch.id == id,
        };
        is_ours.then_some(row).ok_or(ApiError::conflict(taken))
    }

    fn access(self) -> &'a Access {
        if let Owner::User(access) = self { access } else { &ADMIN }
    }
}

pub async fn start(
    fleet: &Fleet,
    key: &ComputeKey,
    request: StartEndpoint,
    owner: Owner<'_>,
) -> ApiResult<(EndpointRow, StartOutcome)> {
    let (Fleet { store, storage, .. }, access) = (fleet, owner.access());
    let lock = fleet.locks.lock(Lock::Endpoint(key.clone())).await?;
    let pin = fleet.pins.pin(&key.tenant, access)?;
    let old = store.endpoint(key)?;
    let mut row = match &old {
        Some(old) => owner.check(old.clone())?,
        None => new_row(fleet, access, key, request.branch.clone()).await?,
    };
    // The controller replaces a managed replica that a user takes over.
    let is_one_more = old.as_ref().is_none_or(|old| old.managed);
    let _room = quotas::reserve_endpoints(fleet, access, &key.tenant, is_one_more.into())?;
    let warm_from =
        request.warm_from.clone().map(|endpoint| ComputeKey { endpoint, ..key.clone() });
    let warm_from =
        warm_from.map(|other| access.endpoint(store.find_endpoint(&other)?)).transpose()?;
    let for_branch = apply(fleet, &mut row, request).await?;
    quotas::check_settings(fleet, access, &key.tenant, &for_branch)?;
    row.managed = matches!(owner, Owner::Controller);
    // An endpoint that is recorded as stopped can still be running, and be behind.
    if let Some(newer) = with_password_seen(&row, None)
        && (old.is_none()
            || with_password_seen(&row, fleet.agents.status(&row).await?.as_ref()).is_some())
    {
        row = newer;
    }

    let primary_lock = lock_if_primary(fleet, &row).await?;
    if row.role == Role::Primary {
        keep_if_backup(fleet, &row.branch)?;
    }
    if row.role != Role::Reader {
        stored_branches::wake(fleet, &row.branch).await?;
    }
    let change = settings_change(storage, &row.branch, for_branch).await?;
    let outcome = run_or_go_back(fleet, old.as_ref(), &mut row, change.as_ref()).await?;
    if let Some(source) = warm_from {
        warming::give(fleet, &row, warming::list(fleet, &source));
    }

    drop((primary_lock, pin, lock));
    if change.is_some()
        && let Err(error) = rollout::now(fleet, row.branch.id).await
    {
        tracing::info!("{error}");
    }
    Ok((row, outcome))
}

/// Call this before the branch gets a primary, because what that writes must not expire.
pub fn keep_if_backup(fleet: &Fleet, branch: &BranchRow) -> anyhow::Result<()> {
    if branch.is_backup() { fleet.store.save_lifetime(&branch.clone().kept()) } else { Ok(()) }
}

async fn new_row(
    fleet: &Fleet,
    access: &Access,
    key: &ComputeKey,
    branch: Option<BranchName>,
) -> ApiResult<EndpointRow> {
    let (branch, ComputeKey { tenant, endpoint }) = (branch.unwrap_or_else(main_branch), key);
    access.require_branch(Some(&branch))?;
    let branch = fleet.store.find_branch(tenant, &branch)?;
    let agent = computes::place(fleet, branch.id, None)?;
    let row = EndpointRow::new(fleet.store.find_tenant(tenant)?, branch, endpoint.clone(), agent);
    if access.branches.is_some() {
        // An agent that was away when another branch's endpoint of this name was deleted still has
        // its log.
        computes::stop(fleet, &row, StopQuery { forget: true, ..StopQuery::default() }).await?;
    }
    Ok(row)
}

/// Changes the row as the request says, and returns the settings that are for the branch.
async fn apply(
    fleet: &Fleet,
    row: &mut EndpointRow,
    request: StartEndpoint,
) -> ApiResult<SettingChanges> {
    if let Some(other) = request.branch.filter(|branch| *branch != row.branch.name) {
        return Err(ApiError::conflict(format!(
            "endpoint \"{}\" is on branch \"{}\", not \"{other}\"; delete it to use its name there",
            row.name, row.branch.name
        )));
    }
    let is_delayed =
        |row: &EndpointRow| row.role == Role::Replica && row.settings.contains_key(APPLY_DELAY);
    let was_delayed = is_delayed(row);
    row.role = request.role.or(request.at.as_ref().map(|_| Role::Reader)).unwrap_or(row.role);
    let (for_branch, own): (SettingChanges, _) = settings::in_lower_case(request.settings)
        .partition(|(name, _)| row.role == Role::Primary && name != APPLY_DELAY);
    for (name, value) in own {
        match value {
            Some(value) => row.settings.insert(name, value),
            None => row.settings.remove(&name),
        };
    }
    settings::check_size(&row.settings)?;
    match (row.role, request.at.as_deref(), row.at) {
        (Role::Reader, None, Some(_)) => {}
        (Role::Reader, at, _) => {
            let (holder, Position { lsn, .. }) = points::locate(fleet, &row.branch, at).await?;
            let stored_in = (holder.id != row.branch.id).then(|| holder.stored_at(lsn));
            (row.at, row.stored_in, row.password_seen) = (Some(lsn), stored_in, None);
        }
        (_, None, None) => {}
        (_, None, Some(_)) => (row.at, row.stored_in, row.password_seen) = (None, None, None),
        (_, Some(_), _) => return Err(ApiError::bad_request("only a reader stays at one point")),
    }
    if !is_delayed(row) {
        row.delayed_from = None;
    } else if !was_delayed {
        row.delayed_from = Some(points::locate(fleet, &row.branch, None).await?.1.lsn);
    }
    (row.should_run, row.is_suspended, row.stop_cause) = (true, false, None);
    Ok(for_branch)
}

/// `None` if there is nothing to change.
pub async fn settings_change(
    storage: &Storage,
    branch: &BranchRow,
    changes: SettingChanges,
) -> ApiResult<Option<Change>> {
    if changes.is_empty() {
        return Ok(None);
    }
    Change::new(&branch.settings, changes, points::end(storage, branch, None).await?).map(Some)
}

/// Records a change of the branch's settings, if this endpoint runs with it.
pub async fn try_change(fleet: &Fleet, seen: &EndpointRow, change: &Change) -> ApiResult<()> {
    let _lock = fleet.locks.lock(Lock::Endpoint(seen.key())).await?;
    let old = fleet.store.find_endpoint(&seen.key())?;
    if !old.should_run || old.branch.id != seen.branch.id {
        return Err(ApiError::conflict(format!("endpoint \"{}\" has just been stopped", old.name)));
    }
    let _primary_lock = lock_if_primary(fleet, &old).await?;
    run_or_go_back(fleet, Some(&old), &mut old.clone(), Some(change)).await.map(drop)
}

/// Gives a recorded `change` to those of the endpoints that should run, without waiting for a loop.
pub async fn update_running(fleet: &Fleet, rows: &[EndpointRow], change: &str) -> ApiResult<()> {
    let mut outcome = Ok(());
    for row in rows.iter().filter(|row| row.should_run) {
        let _lock = fleet.locks.lock(Lock::Endpoint(row.key())).await?;
        if let Err(error) = computes::settle(fleet, &row.agent, &row.key(), false).await {
            let later = format!("endpoint \"{}\" will get the {change} once it can", row.name);
            outcome = Err(error.context(later));
        }
    }
    outcome
}

/// `old` is the row as it is recorded, unless the endpoint is new.
async fn run_or_go_back(
    fleet: &Fleet,
    old: Option<&EndpointRow>,
    row: &mut EndpointRow,
    change: Option<&Change>,
) -> ApiResult<StartOutcome> {
    if let Some(change) = change {
        row.branch.settings = change.applied_to(row.branch.settings.clone());
    }
    let mut outcome = match old {
        Some(_) => computes::run_and_record(fleet, row, change).await,
        None => computes::run_on_a_free_port(fleet, row, change).await,
    };
    let running = old.filter(|old| old.should_run);
    // With the same spec there is nothing to go back to, and a loop tries again.
    if let Err(error) = &mut outcome
        && running.is_none_or(|old| old.spec(&fleet.layout()) != row.spec(&fleet.layout()))
        && let Err(also) = computes::settle(fleet, &row.agent, &row.key(), false).await
        && running.is_some()
    {
        error.message += &format!("\nGoing back to its earlier settings failed too: {also}");
    }
    outcome
}

pub async fn lock_if_primary<'a>(
    fleet: &'a Fleet,
    row: &EndpointRow,
) -> ApiResult<Option<Guard<'a>>> {
    if row.role != Role::Primary {
        return Ok(None);
    }
    following::refuse_if_following(&row.branch, "have a primary")?;
    let lock = fleet.locks.lock(Lock::Primary(row.branch.id)).await?;
    fleet.store.current_branch(&row.branch)?;
    let mut all = fleet.store.endpoints_on(row.branch.id)?.into_iter();
    match all
        .find(|it| it.role == Role::Primary && (it.should_run || it.is_suspended))
        .map(|it| it.name)
    {
        Some(first) if first != row.name => Err(ApiError::conflict(format!(
            "branch \"{}\" already has the primary \"{first}\"; stop that one first, or start this one as a replica",
            row.branch.name
        ))),
        _ => Ok(Some(lock)),
    }
}

/// The first of `names` that no endpoint of the tenant has.
pub fn free_name(
    fleet: &Fleet,
    tenant: &Name,
    mut names: impl Iterator<Item = String>,
) -> anyhow::Result<Name> {
    let rows = fleet.store.endpoints(tenant, Window::ALL)?;
    let taken: HashSet<_> = rows.iter().map(|row| row.name.as_str()).collect();
    Ok(names.find(|it| !taken.contains(&**it)).expect("the names outlast the endpoints").parse()?)
}

pub fn stop_query(row: &EndpointRow, drain: Drain, forget: bool) -> ApiResult<StopQuery> {
    let default = if row.role == Role::Primary { 0 } else { DRAIN_SECONDS_DEFAULT };
    match drain.drain_seconds.unwrap_or(default) {
        seconds @ ..=DRAIN_SECONDS_MAX => {
            Ok(StopQuery { forget, drain_millis: seconds * 1000, ..StopQuery::default() })
        }
        _ => Err(ApiError::bad_request(format!("a drain takes up to {DRAIN_SECONDS_MAX} seconds"))),
    }
}

pub async fn stop(
    fleet: &Fleet,
    access: &Access,
    key: &ComputeKey,
    drain: Drain,
) -> ApiResult<EndpointRow> {
    let _lock = fleet.locks.lock(Lock::Endpoint(key.clone())).await?;
    let row = access.endpoint(fleet.store.find_endpoint(key)?)?;
    let _room = quotas::reserve_endpoints(fleet, access, &key.tenant, row.managed.into())?;
    let row = EndpointRow { managed: false, ..row };
    end(fleet, &row, stop_query(&row, drain, false)?).await
}

/// An agent that is away stops the compute when it is back.
pub async fn delete(
    fleet: &Fleet,
    key: &ComputeKey,
    drain: Drain,
    owner: Owner<'_>,
) -> ApiResult<()> {
    let _lock = fleet.locks.lock(Lock::Endpoint(key.clone())).await?;
    let row = owner.check(fleet.store.find_endpoint(key)?)?;
    end(fleet, &row, stop_query(&row, drain, true)?).await?;
    Ok(fleet.store.remove_endpoint(key)?)
}

/// Without this, a run that is shorter than the interval of the measuring loop would be free.
pub async fn count_last_usage(fleet: &Fleet, row: &EndpointRow) -> anyhow::Result<()> {
    if !fleet.agents.is_away(&row.agent)
        && let Ok(Some(compute)) = fleet.agents.status(row).await
    {
        let (branch, now) =
            ((&row.tenant.name, row.branch.id), chrono::Utc::now().timestamp_micros());
        fleet.store.update_accounts([branch], |_, _, it| usage::note_compute(it, &compute, now))?;
    }
    Ok(())
}

async fn end(fleet: &Fleet, row: &EndpointRow, query: StopQuery) -> ApiResult<EndpointRow> {
    let row =
        EndpointRow { should_run: false, is_suspended: false, stop_cause: None, ..row.clone() };
    let _primary_lock;
    if row.role == Role::Primary {
        // A successor that started now would cut this primary's shutdown short.
        _primary_lock = fleet.locks.lock(Lock::Primary(row.branch.id)).await?;
        computes::with_latest_settings(fleet, row.branch.clone()).await?;
    }
    fleet.store.save_endpoint(&row)?;
    if query.drain_millis > 0 {
        // The pools would go on beginning transactions there.
        routing::synchronize(fleet).await?;
    }
    count_last_usage(fleet, &row).await?;
    fleet.retries.forget(&row.key());
    if let Err(error) = computes::stop(fleet, &row, query).await {
        let error =
            error.context(format!("endpoint \"{}\" will stop once its agent can", row.name));
        if !query.forget || !fleet.agents.is_away(&row.agent) {
            return Err(error);
        }
        tracing::info!("{error}");
    }
    Ok(row)
}
