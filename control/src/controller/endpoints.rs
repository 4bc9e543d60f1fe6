//! Starting, stopping and deleting endpoints.
//!
//! A start is recorded after it has succeeded, and a stop before it is tried. So
//! after a failure or a crash, going back to what is recorded is always right.

use flint_control::api::{Drain, Endpoint, StartEndpoint};
use flint_control::ports;
use flint_proto::BranchId;
use flint_proto::agent_api::{
    APPLY_DELAY, ComputeKey, ComputeSpec, Name, PORT_TAKEN, Role, Settings, StartOutcome,
    StartQuery, StopQuery,
};
use flint_proto::settings::SettingChanges;
use flint_service::ApiError;

use crate::claims::Claim;
use crate::settings::{self, Change};
use crate::store::EndpointRow;
use crate::{Controller, branches, describe, points, reconcile, storage, tenants};

pub const FENCED: &str = "another primary took the branch, and fenced this one";
const PORT_ATTEMPTS_MAX: usize = 20;
const DRAIN_SECONDS_DEFAULT: u32 = 5;
const DRAIN_SECONDS_MAX: u32 = 240;

/// An endpoint that a user starts or stops becomes theirs, and the controller then leaves it alone.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Owner {
    User,
    Controller,
}

impl Owner {
    fn check(self, row: &EndpointRow) -> Result<(), ApiError> {
        match self == Owner::User || row.managed {
            true => Ok(()),
            false => Err(ApiError::conflict(format!(
                "endpoint \"{}\" has just been taken over",
                row.name
            ))),
        }
    }
}

pub fn find(controller: &Controller, key: &ComputeKey) -> Result<EndpointRow, ApiError> {
    let ComputeKey { tenant, endpoint } = key;
    tenants::find(controller, tenant)?;
    controller.store.endpoint(key)?.ok_or_else(|| {
        ApiError::not_found(format!("there is no endpoint \"{endpoint}\" in tenant \"{tenant}\""))
    })
}

pub fn spec(controller: &Controller, row: &EndpointRow) -> ComputeSpec {
    ComputeSpec {
        tenant: row.tenant.id,
        branch: row.at.map_or(row.branch.id, |lsn| row.branch.stored_at(lsn)),
        role: row.role,
        port: row.port,
        at: row.at,
        settings: if row.role == Role::Primary { Settings::new() } else { row.settings.clone() },
        branch_settings: row.branch.settings.clone(),
        host_rules: row.tenant.policy.host_rules.clone(),
        storage: controller.storage.clone().try_into().expect("each server has every address"),
        has_parent: row.branch.parent.is_some(),
        port_is_reused: row.port_is_reused,
        has_stock_readers: row.role != Role::Reader && row.branch.stock_reader_seen.is_some(),
        delayed_from: row.delayed_from.filter(|_| row.role == Role::Replica),
    }
}

pub async fn start(
    controller: &Controller,
    key: &ComputeKey,
    request: StartEndpoint,
    owner: Owner,
) -> Result<Endpoint, ApiError> {
    let (endpoint, changed_branch) = start_alone(controller, key, request, owner).await?;
    if let Some(branch) = changed_branch
        && let Err(error) = settings::spread(controller, branch).await
    {
        tracing::info!("{error}");
    }
    Ok(endpoint)
}

/// Also returns its branch, if that has new settings.
async fn start_alone(
    controller: &Controller,
    key: &ComputeKey,
    request: StartEndpoint,
    owner: Owner,
) -> Result<(Endpoint, Option<BranchId>), ApiError> {
    let _claim = controller.changing_endpoint.claim(key).await?;
    let _pin = controller.pins.pin(&key.tenant);
    let old = controller.store.endpoint(key)?;
    let mut row = match &old {
        Some(old) => owner.check(old).map(|()| old.clone())?,
        None => draft(controller, key, request.branch.clone())?,
    };
    let warm_from =
        request.warm_from.clone().map(|endpoint| ComputeKey { endpoint, ..key.clone() });
    let warm_from = warm_from.map(|other| find(controller, &other)).transpose()?;
    let for_branch = apply(controller, &mut row, request).await?;
    row.managed = owner == Owner::Controller;

    let _primary_claim = match row.role {
        Role::Primary => Some(claim_as_primary(controller, &row).await?),
        Role::Replica | Role::Reader => None,
    };
    if row.role != Role::Reader {
        branches::wake(controller, &row.branch).await?;
    }

    let change = Change::new(controller, &row.branch, for_branch).await?;
    change.iter().for_each(|change| change.apply(&mut row.branch));
    let outcome = match old {
        Some(_) => start_and_record(controller, &row, change.as_ref()).await,
        None => start_on_a_free_port(controller, &mut row, change.as_ref()).await,
    };
    match outcome {
        Ok(outcome) => {
            if let Some(source) = warm_from {
                tokio::spawn(
                    controller
                        .agents
                        .warm((&source.agent, source.key()), (&row.agent, key.clone())),
                );
            }
            Ok((describe::started(controller, &row, outcome)?, change.map(|_| row.branch.id)))
        }
        Err(error) => Err(go_back(controller, old.as_ref(), &row, error).await),
    }
}

/// Records a change of the branch's settings, if this endpoint runs with it.
pub async fn try_change(
    controller: &Controller,
    key: &ComputeKey,
    change: &Change,
) -> Result<(), ApiError> {
    let _claim = controller.changing_endpoint.claim(key).await?;
    let old = find(controller, key)?;
    if !old.should_run {
        return Err(ApiError::conflict(format!("endpoint \"{}\" has just been stopped", old.name)));
    }
    let _primary_claim = match old.role {
        Role::Primary => Some(claim_as_primary(controller, &old).await?),
        Role::Replica | Role::Reader => None,
    };
    let mut row = old.clone();
    change.apply(&mut row.branch);
    match start_and_record(controller, &row, Some(change)).await {
        Ok(_) => Ok(()),
        Err(error) => Err(go_back(controller, Some(&old), &row, error).await),
    }
}

/// After a start as `row` has failed.
async fn go_back(
    controller: &Controller,
    old: Option<&EndpointRow>,
    row: &EndpointRow,
    mut error: ApiError,
) -> ApiError {
    let running = old.filter(|old| old.should_run);
    // With the same spec there is nothing to go back to, and the background loop retries.
    if running.is_none_or(|old| spec(controller, old) != spec(controller, row))
        && let Err(also) = reconcile::settle(controller, &row.agent, &row.key(), false).await
        && running.is_some()
    {
        error.message += &format!("\nGoing back to its earlier settings failed too: {also}");
    }
    error
}

async fn claim_as_primary<'a>(
    controller: &'a Controller,
    row: &EndpointRow,
) -> Result<Claim<'a, BranchId>, ApiError> {
    let claim = controller.starting_primary.claim(&row.branch.id).await?;
    match controller.store.primary_of(row.branch.id)? {
        Some(first) if first != row.name => Err(ApiError::conflict(format!(
            "branch \"{}\" already has the primary \"{first}\"; stop that one first, or start this one as a replica",
            row.branch.name
        ))),
        _ => Ok(claim),
    }
}

/// Has the agent run the endpoint as `row` says, and returns when it takes queries.
pub async fn run(controller: &Controller, row: &EndpointRow) -> Result<StartOutcome, ApiError> {
    order_start(controller, row, start_query(controller, row).await?).await
}

async fn order_start(
    controller: &Controller,
    row: &EndpointRow,
    how: StartQuery,
) -> Result<StartOutcome, ApiError> {
    let outcome =
        controller.agents.start(&row.agent, &row.key(), &spec(controller, row), how).await?;
    note_outcome(controller, row, &outcome)?;
    Ok(outcome)
}

pub fn note_outcome(
    controller: &Controller,
    row: &EndpointRow,
    outcome: &StartOutcome,
) -> anyhow::Result<()> {
    controller.store.note_epoch(row.branch.id, outcome.status.epoch)?;
    settings::learn(controller, &outcome.status)
}

pub async fn start_query(
    controller: &Controller,
    row: &EndpointRow,
) -> Result<StartQuery, ApiError> {
    if row.role != Role::Primary {
        return Ok(StartQuery::default());
    }
    let epoch = storage::epoch(controller, row.branch.id).await?;
    // The row may have been read before another primary started.
    let branch = controller.store.branch_by_id(row.branch.id)?.ok_or_else(branches::gone)?;
    let disable_subscriptions = branch.parent.is_some() && branch.epoch == 0;
    Ok(StartQuery { epoch: Some(epoch), disable_subscriptions, ..StartQuery::default() })
}

/// A new endpoint, without its port.
fn draft(
    controller: &Controller,
    key: &ComputeKey,
    branch: Option<Name>,
) -> Result<EndpointRow, ApiError> {
    let tenant = tenants::find(controller, &key.tenant)?;
    let branch =
        branches::find(controller, &tenant.name, &branch.unwrap_or_else(branches::main_name))?;
    Ok(EndpointRow {
        settings: Settings::new(),
        agent: place(controller, branch.id, None)?,
        tenant,
        branch,
        name: key.endpoint.clone(),
        role: Role::Replica,
        port: 0,
        should_run: true,
        stop_cause: None,
        at: None,
        managed: false,
        delayed_from: None,
        port_is_reused: false,
    })
}

/// An agent away from the branch's other endpoints, so that one can take over when a host is lost.
pub fn place(
    controller: &Controller,
    branch: BranchId,
    not: Option<&Name>,
) -> Result<Name, ApiError> {
    let rows = controller.store.endpoints(None)?;
    let agents = controller.agents.addresses().into_keys().filter(|agent| Some(agent) != not);
    let agent = agents.min_by_key(|agent| {
        let there = rows.iter().filter(|row| row.should_run && row.agent == *agent);
        let siblings = there.clone().filter(|row| row.branch.id == branch).count();
        (controller.agents.is_away(agent), siblings, there.count())
    });
    agent.ok_or_else(|| ApiError::conflict("there is no agent to run it on; add a node first"))
}

/// Returns the settings that are for the branch.
async fn apply(
    controller: &Controller,
    row: &mut EndpointRow,
    request: StartEndpoint,
) -> Result<SettingChanges, ApiError> {
    if let Some(other) = request.branch.filter(|branch| *branch != row.branch.name) {
        return Err(ApiError::conflict(format!(
            "endpoint \"{}\" is on branch \"{}\", not \"{other}\"; delete it to use its name there",
            row.name, row.branch.name
        )));
    }
    let was_delayed =
        row.port != 0 && row.role == Role::Replica && row.settings.contains_key(APPLY_DELAY);
    row.role = request.role.or(request.at.as_ref().map(|_| Role::Reader)).unwrap_or(row.role);
    let (for_branch, own): (SettingChanges, SettingChanges) =
        settings::in_lower_case(request.settings)
            .into_iter()
            .partition(|(name, _)| row.role == Role::Primary && name != APPLY_DELAY);
    for (name, value) in own {
        match value {
            Some(value) => row.settings.insert(name, value),
            None => row.settings.remove(&name),
        };
    }
    settings::check_size(&row.settings)?;
    row.at = match (row.role, request.at.as_deref(), row.at) {
        (Role::Reader, None, Some(lsn)) => Some(lsn),
        (Role::Reader, at, _) => Some(points::resolve(controller, &row.branch, at).await?.lsn),
        (_, None, _) => None,
        (_, Some(_), _) => return Err(ApiError::bad_request("only a reader stays at one point")),
    };
    if row.role != Role::Replica || !row.settings.contains_key(APPLY_DELAY) {
        row.delayed_from = None;
    } else if !was_delayed {
        row.delayed_from = Some(points::resolve(controller, &row.branch, None).await?.lsn);
    }
    (row.should_run, row.stop_cause) = (true, None);
    Ok(for_branch)
}

/// Only the agent can tell whether a port is free on its host.
///
/// Branches share passwords, so a deleted endpoint's URL would work on the next one with its port.
/// So a port that was never used comes first, and then one that only this branch has had.
pub async fn start_on_a_free_port(
    controller: &Controller,
    row: &mut EndpointRow,
    change: Option<&Change>,
) -> Result<StartOutcome, ApiError> {
    let range = controller.endpoint_ports.clone();
    let mut failure = ApiError::conflict(format!(
        "every port from {} to {} belongs to an endpoint",
        range.start(),
        range.end()
    ));
    let (mut attempts, used, own) = (0, controller.store.used_ports()?, row.followed_branch());
    let is_foreign = |branch: &Option<BranchId>| own.is_none() || *branch != own;
    let mut candidates: Vec<_> = ports::candidates(range).collect();
    candidates.sort_by_key(|port| used.get(port).map(is_foreign));
    for port in candidates {
        let Some(_claim) = controller.new_ports.try_claim(&port) else { continue };
        if controller.store.port_is_assigned(port)? {
            continue;
        }
        // It can have come and gone since.
        let last_user = controller.store.used_ports()?.remove(&port);
        (row.port, row.port_is_reused) = (port, last_user.as_ref().is_some_and(is_foreign));
        match start_and_record(controller, row, change).await {
            Err(error) if error.code == PORT_TAKEN => failure = error,
            outcome => return outcome,
        }
        attempts += 1;
        if attempts == PORT_ATTEMPTS_MAX {
            break;
        }
    }
    Err(failure)
}

/// The row's branch has the change already.
async fn start_and_record(
    controller: &Controller,
    row: &EndpointRow,
    change: Option<&Change>,
) -> Result<StartOutcome, ApiError> {
    let check_branch_settings = change.is_some();
    let how = StartQuery { check_branch_settings, ..start_query(controller, row).await? };
    let outcome = order_start(controller, row, how).await?;
    change.map(|change| change.record(controller, row.branch.id)).transpose()?;
    if let Err(error) = controller.store.save_endpoint(row) {
        let is_gone = controller.store.branch_by_id(row.branch.id)?.is_none();
        return Err(if is_gone { branches::gone() } else { error.into() });
    }
    controller.retries.forget(&row.key());
    Ok(outcome)
}

pub fn stop_query(row: &EndpointRow, drain: Drain, forget: bool) -> Result<StopQuery, ApiError> {
    let default = if row.role == Role::Primary { 0 } else { DRAIN_SECONDS_DEFAULT };
    match drain.drain_seconds.unwrap_or(default) {
        seconds @ ..=DRAIN_SECONDS_MAX => {
            Ok(StopQuery { forget, drain_millis: seconds * 1000, ..StopQuery::default() })
        }
        _ => Err(ApiError::bad_request(format!("a drain takes up to {DRAIN_SECONDS_MAX} seconds"))),
    }
}

pub async fn stop(
    controller: &Controller,
    key: &ComputeKey,
    drain: Drain,
) -> Result<Endpoint, ApiError> {
    let _claim = controller.changing_endpoint.claim(key).await?;
    let row = EndpointRow { managed: false, ..find(controller, key)? };
    describe::one(controller, &end(controller, row, drain, false).await?, Some(None))
}

/// An agent that is away stops it when it is back.
pub async fn delete(
    controller: &Controller,
    key: &ComputeKey,
    drain: Drain,
    owner: Owner,
) -> Result<(), ApiError> {
    let _claim = controller.changing_endpoint.claim(key).await?;
    let row = find(controller, key)?;
    owner.check(&row)?;
    end(controller, row, drain, true).await?;
    Ok(controller.store.remove_endpoint(key)?)
}

async fn end(
    controller: &Controller,
    row: EndpointRow,
    drain: Drain,
    forget: bool,
) -> Result<EndpointRow, ApiError> {
    let query = stop_query(&row, drain, forget)?;
    let row = EndpointRow { should_run: false, stop_cause: None, ..row };
    // A successor that started now would cut this primary's shutdown short.
    let _primary_claim = match row.role {
        Role::Primary => Some(controller.starting_primary.claim(&row.branch.id).await?),
        Role::Replica | Role::Reader => None,
    };
    if row.role == Role::Primary {
        settings::current(controller, row.branch.clone()).await?;
    }
    controller.store.save_endpoint(&row)?;
    controller.retries.forget(&row.key());
    if let Err(error) = controller.agents.stop(&row.agent, &row.key(), query).await {
        let message = format!("endpoint \"{}\" will stop once its agent can: {error}", row.name);
        if !forget || !controller.agents.is_away(&row.agent) {
            return Err(ApiError { message, ..error });
        }
        tracing::info!("{message}");
    }
    Ok(row)
}
