//! Emptying a node. A drain is recorded first, so a loop finishes one that was interrupted.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use flint_control::api::Drain;
use flint_control::events::EventKind;
use flint_proto::agent_api::{ComputeKey, Name, PORT_TAKEN};
use flint_proto::node_api::NodeKind;
use flint_service::{ApiError, ApiResult};

use super::{endpoints, placement};
use crate::actuate::locks::Lock;
use crate::actuate::{Fleet, computes, groups, routing, stored_branches, warming};
use crate::model::{BranchRow, EndpointRow, NodeRow, NodeState, Stage};

/// A request gives up after failing for this long, and a loop goes on.
const PATIENCE: Duration = Duration::from_secs(30);
const RETRY_PAUSE: Duration = Duration::from_millis(200);

/// Returns once the node holds nothing. It need not answer.
pub async fn drain(fleet: &Fleet, node: &NodeRow) -> ApiResult<()> {
    let (name, role) = (&node.name, node.kind.role());
    let lock = fleet.locks.lock(Lock::Nodes).await?;
    let is_heir =
        |it: &NodeRow| it.name != *name && it.kind.role() == role && it.state == NodeState::Active;
    let is_needed = !node.is_agent() || !fleet.store.endpoints_at(name)?.is_empty();
    if node.state == NodeState::Active && is_needed && !fleet.layout().nodes.values().any(is_heir) {
        let message = format!("\"{name}\" is the last {role}; add another first");
        return Err(ApiError::conflict(message));
    }
    fleet.update_node(name, |row| {
        let active = row.as_mut().filter(|it| it.state == NodeState::Active);
        active.map(|it| it.state = NodeState::Draining)
    })?;
    drop(lock);
    let mut failing_since = None;
    while let Err(error) = finish(fleet, name).await {
        let since = *failing_since.get_or_insert_with(Instant::now);
        if error.status.is_client_error() || since.elapsed() > PATIENCE {
            return Err(error.context(format!("\"{name}\" will be drained once it can")));
        }
        tokio::time::sleep(RETRY_PAUSE).await;
    }
    Ok(())
}

/// Makes one attempt at a recorded drain.
pub async fn finish(fleet: &Fleet, name: &Name) -> ApiResult<()> {
    let _lock = fleet.locks.lock(Lock::Drain(name.clone())).await?;
    let row = fleet.layout().nodes.get(name).filter(|it| it.state == NodeState::Draining).cloned();
    match row.map(|it| it.kind) {
        None => return Ok(()),
        Some(NodeKind::Agent) => empty_agent(fleet, name).await?,
        Some(NodeKind::Pageserver { .. }) => empty_pageserver(fleet, name).await?,
        Some(NodeKind::Safekeeper { group, .. }) => empty_safekeeper(fleet, name, &group).await?,
    }
    Ok(fleet.note_drained(name)?)
}

/// A loop moves many tenants at a time. This takes the last in its order, and so meets any error.
async fn empty_pageserver(fleet: &Fleet, name: &Name) -> ApiResult<()> {
    let is_there = |id| fleet.layout().placement(id).attached().any(|it| it == name);
    for tenant in fleet.store.active()?.0.values().rev() {
        if is_there(tenant.row.id) {
            placement::repair(fleet, &tenant.row).await?;
        }
    }
    if fleet.layout().placements.values().flat_map(|it| it.attached()).any(|it| it == name) {
        return Err(ApiError::unavailable(
            "a tenant is being made or deleted there, or no other page server that answers can take it",
        ));
    }
    detach_all(fleet, name).await
}

/// Does nothing if the page server is away.
pub async fn detach_all(fleet: &Fleet, name: &Name) -> ApiResult<()> {
    let Some(server) = fleet.storage.pageserver(name) else { return Ok(()) };
    let Ok(known) = server.branches().timeout(Duration::from_secs(2)).await else { return Ok(()) };
    stored_branches::remove_strays(fleet, (name, &server), &known).await
}

async fn empty_safekeeper(fleet: &Fleet, name: &Name, group: &Name) -> ApiResult<()> {
    if fleet.layout().takes_branches(group) {
        groups::settle(fleet, group).await?;
        let is_member = fleet.layout().members(group).any(|it| it.name == *name);
        let stays = || ApiError::unavailable("no other member of its group can take its place");
        return if is_member { Err(stays()) } else { Ok(()) };
    }
    // It is the group's last, so the group goes.
    let is_there = |id| fleet.layout().home(id).groups().any(|it| it == group);
    let mut branches = BTreeSet::from_iter(fleet.store.active()?.awake().map(|it| it.id));
    branches.extend(fleet.layout().homes.keys());
    for id in branches {
        if is_there(id)
            && let Some(branch) = fleet.store.branch_by_id(id)?
        {
            // Its waking may have been interrupted.
            stored_branches::wake(fleet, &branch).await?;
            let to = placement::least_loaded_group(fleet).await?;
            placement::move_branch(fleet, &BranchRow { stage: Stage::Awake, ..branch }, &to)
                .await?;
        }
    }
    if fleet.layout().homes.values().flat_map(|it| it.groups()).any(|it| it == group) {
        return Err(ApiError::unavailable("a branch is being made or deleted in its group"));
    }
    Ok(())
}

/// Restarts each endpoint on another host. One that cannot move holds up no other.
pub async fn empty_agent(fleet: &Fleet, name: &Name) -> ApiResult<()> {
    loop {
        let (rows, mut outcome) = (fleet.store.endpoints_at(name)?, Ok(()));
        for row in &rows {
            outcome = outcome.and(move_away(fleet, &row.key(), name).await);
        }
        if rows.is_empty() || outcome.is_err() {
            return outcome;
        }
    }
}

/// Takes one endpoint off the host `name`. Pooled clients only pause.
async fn move_away(fleet: &Fleet, key: &ComputeKey, name: &Name) -> ApiResult<()> {
    let Fleet { agents, store, locks, .. } = fleet;
    let _lock = locks.lock(Lock::Endpoint(key.clone())).await?;
    let Some(row) = store.endpoint(key)?.filter(|row| row.agent == *name) else { return Ok(()) };
    let agent = computes::place(fleet, row.branch.id, Some(name))?;
    if agents.is_away(&agent) {
        return Err(ApiError::conflict("no other agent answers, so its endpoints stay"));
    }
    let is_running = row.should_run && !agents.is_away(name);
    let pages = if is_running { warming::list(fleet, &row).await } else { None };
    let _withdrawal = routing::withdraw(fleet, &[&row])?;
    if !agents.is_away(name) {
        routing::drain(fleet, &[&row], routing::DRAIN_WAIT).await;
        // If the stop fails, a primary is fenced by its successor, and a replica is harmless.
        let how = endpoints::stop_query(&row, Drain::default(), true)?;
        computes::stop(fleet, &row, how).await.ok();
    }
    let mut moved = EndpointRow { agent: agent.clone(), ..row.clone() };
    store.save_endpoint(&moved)?;
    let outcome = match computes::settle(fleet, &agent, key, false).await {
        Err(error) if error.code == PORT_TAKEN => {
            computes::run_on_a_free_port(fleet, &mut moved, None).await.map(drop)
        }
        // It starts on its new host once the branch has been restored.
        Err(error) if error.code == computes::BRANCH_LOST => Ok(()),
        outcome => outcome,
    };
    if let Err(error) = outcome {
        // A loop starts the endpoint again where it was.
        store.save_endpoint(&row)?;
        return Err(ApiError::conflict(format!("cannot move {key} to {agent}: {error}")));
    }
    let message =
        format!("Endpoint \"{}\" moved to {agent}, because {name} was drained.", row.name);
    fleet.record_event(&moved, EventKind::Move, &message);
    warming::give(fleet, &moved, std::future::ready(pages));
    Ok(())
}
