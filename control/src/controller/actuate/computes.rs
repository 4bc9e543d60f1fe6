//! Running, stopping and promoting one compute. Whoever runs one must hold its endpoint's lock.

use std::time::Duration;

use flint_control::ports;
use flint_proto::BranchId;
use flint_proto::agent_api::{
    ComputeKey, ComputeSpec, ComputeStatus, NEEDS_RESTART, Name, PORT_TAKEN, Restart, Role,
    StartOutcome, StartQuery, StopQuery,
};
use flint_proto::credential::{self, Claims};
use flint_service::{ApiError, ApiResult};

use super::locks::Lock;
use super::{Fleet, own_password, routing, succession, warming};
use crate::model::settings::Change;
use crate::model::{BranchRow, EndpointRow, FENCED, branch_is_gone};
use crate::plan::endpoint::{
    Action, awaits_rollout, needs_credential, next_action, with_password_seen,
};
use crate::plan::placement;
use crate::store::Store;

/// The code of an error that says that no host could start the endpoint now.
pub const BRANCH_LOST: &str = "branch_lost";
const PORT_ATTEMPTS_MAX: usize = 20;
const LOST_CHECK_WAIT: Duration = Duration::from_secs(1);

/// Chooses an agent for an endpoint of the branch.
pub fn place(fleet: &Fleet, branch: BranchId, not: Option<&Name>) -> ApiResult<Name> {
    let mut hosts = fleet.hosts();
    hosts.retain(|it| Some(&it.name) != not);
    placement::choose(&hosts, &*fleet.store.active()?, branch)
        .ok_or_else(|| ApiError::conflict("there is no agent to run it on; add a node first"))
}

/// Brings one compute on one agent in line with its row. With `verify`, a compute that seems right
/// must also show that it takes connections.
pub async fn settle(fleet: &Fleet, agent: &Name, key: &ComputeKey, verify: bool) -> ApiResult<()> {
    let row = fleet.store.endpoint(key)?.filter(|row| row.agent == *agent);
    let how = StopQuery { forget: row.is_none(), ..StopQuery::default() };
    let stop = || fleet.agents.order(agent, |it| it.stop(key, how));
    // A start may be on its way to the agent, so the stop is sent whatever the agent shows.
    let row = row.filter(|row| row.should_run && !row.tenant.is_deleted());
    let Some(mut row) = row else { return stop().await };
    let compute = fleet.agents.status(&row).await?;
    if let Some(newer) = with_password_seen(&row, compute.as_ref()) {
        fleet.store.save_endpoint(&newer)?;
        row = newer;
    }
    let renews = compute
        .as_ref()
        .is_some_and(|it| needs_credential(&row, it, &fleet.storage_token, credential::now()));
    let action = next_action(&row, compute.as_ref(), &fleet.layout());
    match action {
        None if !verify && !renews => Ok(()),
        Some(Action::FinishPromotion) => finish_promotion(fleet, &row).await.map(drop),
        Some(Action::RecordFenced) => {
            tracing::info!("{key} was fenced, so it is stopped until it is started again");
            let stop_cause = Some(FENCED.to_owned());
            fleet.store.save_endpoint(&EndpointRow { should_run: false, stop_cause, ..row })?;
            stop().await
        }
        // An error here makes the loop back off. It is no reason to fail a check of the endpoint,
        // or to hold a new credential back.
        Some(Action::StorePassword) if !verify && !renews => {
            own_password::store(fleet, &mut row).await?;
            run(fleet, &row, false).await.map(drop)
        }
        None | Some(Action::Run | Action::StorePassword | Action::RecordPasswordSeen) => {
            if compute.is_none() {
                refuse_if_lost(fleet, row.stored_branch()).await?;
            } else if let Some(it) = compute.filter(|it| awaits_rollout(&row, it)) {
                row.branch.settings = it.spec.branch_settings;
            }
            run(fleet, &row, false).await.map(drop)
        }
    }
}

/// A start on a lost branch would occupy its agent while it waits for WAL, and a restore waits for
/// that agent. Safekeepers that cannot answer stop no start, since a reader does not need them.
async fn refuse_if_lost(fleet: &Fleet, branch: BranchId) -> ApiResult<()> {
    match tokio::time::timeout(LOST_CHECK_WAIT, fleet.storage.branch_status(branch)).await {
        Ok(Ok(None)) => Err(ApiError::unavailable(
            "the safekeepers have lost the branch, and it is not back from the object store",
        )
        .with_code(BRANCH_LOST)),
        _ => Ok(()),
    }
}

pub async fn stop(fleet: &Fleet, row: &EndpointRow, how: StopQuery) -> ApiResult<()> {
    fleet.agents.order(&row.agent, |agent| agent.stop(&row.key(), how)).await
}

/// Has the agent run the endpoint as `row` says, and returns when it takes queries.
pub async fn run(
    fleet: &Fleet,
    row: &EndpointRow,
    check_branch_settings: bool,
) -> ApiResult<StartOutcome> {
    match order_start(fleet, row, check_branch_settings, Restart::Refuse).await {
        Err(error) if error.code == NEEDS_RESTART => {}
        outcome => return outcome,
    }
    // Pooled clients finish their transactions and are held, and the new run gets the old one's pages.
    let pages = warming::list(fleet, row).await;
    let _withdrawal = routing::withdraw(fleet, &[row])?;
    routing::drain(fleet, &[row], routing::DRAIN_WAIT).await;
    let outcome = order_start(fleet, row, check_branch_settings, Restart::Now).await?;
    warming::give(fleet, row, std::future::ready(pages));
    Ok(outcome)
}

/// Does the same without regard for the clients of a compute that has to be restarted.
pub async fn run_at_once(fleet: &Fleet, row: &EndpointRow) -> ApiResult<StartOutcome> {
    order_start(fleet, row, false, Restart::IfNeeded).await
}

/// Does the same, and also restarts a compute that is outdated.
pub async fn run_upgraded(fleet: &Fleet, row: &EndpointRow) -> ApiResult<StartOutcome> {
    order_start(fleet, row, false, Restart::IfOutdated).await
}

async fn order_start(
    fleet: &Fleet,
    row: &EndpointRow,
    check_branch_settings: bool,
    restart: Restart,
) -> ApiResult<StartOutcome> {
    if row.tenant.is_deleted() {
        return Err(branch_is_gone());
    }
    if row.role == Role::Primary {
        succession::prepare(fleet, row).await?;
    }
    let how = StartQuery { check_branch_settings, restart, ..start_query(fleet, row).await? };
    let spec = spec_with_credential(fleet, row);
    let outcome = fleet.agents.order(&row.agent, |it| it.start(&row.key(), &spec, how)).await?;
    learn(&fleet.store, &outcome.status)?;
    Ok(with_password_stored(fleet, row, outcome).await)
}

/// Has a primary store its branch's own password, and then check logins against its catalog. If
/// that fails, the primary still takes only that password, and a loop tries again.
async fn with_password_stored(
    fleet: &Fleet,
    row: &EndpointRow,
    outcome: StartOutcome,
) -> StartOutcome {
    if row.role != Role::Primary || outcome.status.spec.own_password.is_none() {
        return outcome;
    }
    let stored = async {
        let mut row = row.clone();
        own_password::store(fleet, &mut row).await?;
        let (how, spec) = (start_query(fleet, &row).await?, spec_with_credential(fleet, &row));
        // If another primary has started since, this order must not fence it.
        let how = StartQuery { epoch: outcome.status.epoch, ..how };
        fleet.agents.order(&row.agent, |it| it.start(&row.key(), &spec, how)).await
    };
    match stored.await {
        Ok(StartOutcome { status, .. }) => StartOutcome { status, ..outcome },
        Err(error) => {
            tracing::info!("{} has yet to store its branch's password: {error}", row.key());
            outcome
        }
    }
}

/// Carries out a promotion that is recorded.
pub async fn finish_promotion(fleet: &Fleet, row: &EndpointRow) -> ApiResult<StartOutcome> {
    let (key, handing_over) =
        (row.key(), StopQuery { has_successor: true, ..StopQuery::default() });
    // A clean stop keeps asynchronous commits. Without one, the new epoch still fences the old.
    for old in fleet.store.endpoints_on(row.branch.id)? {
        if old.role == Role::Primary
            && !old.should_run
            && let Err(error) = stop(fleet, &old, handing_over).await
        {
            tracing::info!("promoting {key} although {} has not stopped: {error}", old.key());
        }
    }
    succession::prepare(fleet, row).await?;
    let (how, spec) = (start_query(fleet, row).await?, spec_with_credential(fleet, row));
    // The replica may have the branch's own password still to replay.
    let spec = ComputeSpec { own_password: row.own_password_as(Role::Replica).cloned(), ..spec };
    let outcome = fleet.agents.order(&row.agent, |agent| agent.promote(&key, &spec, how)).await?;
    learn(&fleet.store, &outcome.status)?;
    Ok(with_password_stored(fleet, row, outcome).await)
}

fn spec_with_credential(fleet: &Fleet, row: &EndpointRow) -> ComputeSpec {
    let (spec, issued) = (row.spec(&fleet.layout()), credential::now());
    let expires = issued + fleet.credential_life.as_secs();
    let claims =
        Claims { tenant: spec.tenant, branch: spec.branch, grant: spec.grant(), issued, expires };
    let token = fleet.storage_token.frozen();
    let router_keys = token.for_routers().router_keys(row.branch.id);
    ComputeSpec { credential: token.issue(claims), router_keys, ..spec }
}

async fn start_query(fleet: &Fleet, row: &EndpointRow) -> ApiResult<StartQuery> {
    if row.role != Role::Primary {
        return Ok(StartQuery::default());
    }
    let epoch = fleet.storage.known_status(row.branch.id).await?.epoch;
    // The row may have been read before another primary started.
    let branch = fleet.store.branch_by_id(row.branch.id)?.ok_or_else(branch_is_gone)?;
    let disable_subscriptions = branch.must_disable_subscriptions();
    Ok(StartQuery { epoch: Some(epoch), disable_subscriptions, ..StartQuery::default() })
}

/// Records a compute's epoch, and what it knows of `ALTER SYSTEM`.
pub fn learn(store: &Store, compute: &ComputeStatus) -> anyhow::Result<()> {
    store.note_epoch(compute.spec.branch, compute.epoch)?;
    // A reader may be reading another branch than its own.
    if compute.spec.role == Role::Reader || compute.altered.0.is_empty() {
        return Ok(());
    }
    store.update_settings(compute.spec.branch, |known| known.merged(&compute.altered))
}

/// The branch with every `ALTER SYSTEM` so far, if its primary's agent answers. It needs no lock.
pub async fn with_latest_settings(fleet: &Fleet, branch: BranchRow) -> ApiResult<BranchRow> {
    if let Some(row) = fleet.store.primary_of(branch.id)?
        && !fleet.agents.is_away(&row.agent)
        && let Ok(Some(compute)) = fleet.agents.status(&row).await
    {
        learn(&fleet.store, &compute)?;
    }
    Ok(fleet.store.branch_by_id(branch.id)?.unwrap_or(branch))
}

/// Runs the endpoint and then saves its row. `change` is already applied to the row's branch.
pub async fn run_and_record(
    fleet: &Fleet,
    row: &EndpointRow,
    change: Option<&Change>,
) -> ApiResult<StartOutcome> {
    let outcome = run(fleet, row, change.is_some()).await?;
    if let Some(change) = change {
        fleet.store.update_settings(row.branch.id, |old| change.applied_to(old))?;
    }
    if let Err(error) = fleet.store.save_endpoint(row) {
        fleet.store.current_branch(&row.branch)?;
        return Err(error.into());
    }
    fleet.retries.forget(&row.key());
    Ok(outcome)
}

/// Does the same on a new port. Only the agent can tell whether a port is free on its host.
///
/// A branch has its parent's roles, and its readers can have its superuser's password, so a deleted
/// endpoint's URL could work on the next one with its port. So a port that was never used comes
/// first, and then one that only this branch has had.
pub async fn run_on_a_free_port(
    fleet: &Fleet,
    row: &mut EndpointRow,
    change: Option<&Change>,
) -> ApiResult<StartOutcome> {
    let (first, last) = fleet.endpoint_ports.clone().into_inner();
    let mut failure =
        ApiError::conflict(format!("every port from {first} to {last} belongs to an endpoint"));
    let (mut attempts, used, own) =
        (0, fleet.store.used_ports(first..=last)?, row.followed_branch());
    let is_foreign = |branch: &Option<BranchId>| own.is_none() || *branch != own;
    let mut candidates: Vec<_> = ports::candidates(first..=last).collect();
    candidates.sort_by_key(|port| used.get(port).map(is_foreign));
    for port in candidates {
        let Some(_lock) = fleet.locks.try_lock(Lock::Port(port)) else { continue };
        if fleet.store.port_is_assigned(port)? {
            continue;
        }
        // Another endpoint can have had the port since the list was read.
        row.port_is_reused = fleet.store.used_ports(port..=port)?.values().any(is_foreign);
        (row.port, row.url_branch) = (port, None);
        match run_and_record(fleet, row, change).await {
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
