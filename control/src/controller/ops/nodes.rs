//! The services as the controller sees them, and adding and removing them.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use axum::http::StatusCode;
use flint_client::Agent;
use flint_control::api::{DrainState, Node};
use flint_proto::agent_api::Name;
use flint_proto::host_needs::{HostCheck, NEEDS_MAX, Needs};
use flint_proto::node_api::{NodeKind, Registration};
use flint_service::{ApiError, ApiResult};
use futures_util::future::join_all;

use super::{controllers, drain};
use crate::actuate::Fleet;
use crate::actuate::locks::Lock;
use crate::clients::Agents;
use crate::model::{NodeRow, NodeState, Placement, check_address};
use crate::plan::nodes::{Listed, registered, with_settings};

const HEALTH_TIMEOUT: Duration = Duration::from_secs(2);
const NODES_MAX: usize = 10_000;
const HOST_CHECK_TIMEOUT: Duration = Duration::from_secs(60);

/// The nodes and routers whose names are `wanted`.
pub async fn list(fleet: &Fleet, wanted: impl Fn(&Name) -> bool) -> ApiResult<Vec<Node>> {
    let agents = &fleet.agents;
    let mut nodes = Vec::new();
    {
        let (layout, mut tenants) = (fleet.layout(), HashMap::new());
        let copies = layout.placements.values().flat_map(|it| it.attached());
        copies.for_each(|name| *tenants.entry(name).or_insert(0) += 1);
        let mut rows = Vec::from_iter(layout.nodes.values());
        rows.sort_by_key(|it| (it.is_agent(), it.is_pageserver()));
        nodes.extend(rows.into_iter().map(|row| {
            let tenants = row.is_pageserver().then(|| tenants.get(&row.name).copied().unwrap_or(0));
            (Node { tenants, ..view(row) }, server_of(fleet, row))
        }));
    }
    nodes.extend(fleet.store.controllers()?.into_iter().map(|row| {
        let (server, zone) = (fleet.controllers.at(&row.address), row.zone.parse().ok());
        (Node { zone, leads: row.leads, ..Node::new("controller", row.name, row.address) }, server)
    }));
    let routers = fleet.routers.all().into_iter();
    nodes.extend(
        routers
            .map(|(name, at)| (Node::new("router", name, at.clone()), agents.without_token(&at))),
    );
    nodes.retain(|(node, _)| wanted(&node.name));
    let nodes = nodes.into_iter().map(|(node, server)| async move {
        match node.drain {
            Some(DrainState::Drained) => node,
            _ => node.with_health(server.health().timeout(HEALTH_TIMEOUT).await),
        }
    });
    Ok(join_all(nodes).await)
}

/// For the node's open routes.
fn server_of(fleet: &Fleet, row: &NodeRow) -> flint_client::Server {
    match row.is_agent() {
        true => fleet.agents.without_token(&row.http),
        false => fleet.storage.client.server(&row.http),
    }
}

fn view(row: &NodeRow) -> Node {
    let drain = match row.state {
        NodeState::Active => None,
        NodeState::Draining => Some(DrainState::Draining),
        NodeState::Drained => Some(DrainState::Drained),
    };
    let (zone, group) = (row.zone.clone(), row.kind.group().cloned());
    Node { zone, group, drain, ..Node::new(row.kind.role(), row.name.clone(), row.http.clone()) }
}

pub fn find(fleet: &Fleet, name: &Name) -> ApiResult<NodeRow> {
    let absent = || match fleet.routers.all().iter().any(|it| it.0 == *name) {
        true => {
            ApiError::conflict(format!("\"{name}\" is a router, which holds nothing; just stop it"))
        }
        false => missing(name),
    };
    fleet.layout().nodes.get(name).cloned().ok_or_else(absent)
}

pub fn missing(name: &Name) -> ApiError {
    ApiError::not_found(format!("there is no node \"{name}\""))
}

/// Every agent is asked, because an endpoint can be placed on any of them.
pub async fn check_hosts(agents: &Agents, needs: &Needs) -> ApiResult<Vec<HostCheck>> {
    if needs.needs.len() > NEEDS_MAX {
        return Err(ApiError::bad_request(format!("a check has up to {NEEDS_MAX} needs")));
    }
    let checks = agents.all().into_iter().map(|(agent, client)| async move {
        match client.unmet_needs(needs).timeout(HOST_CHECK_TIMEOUT).await {
            Ok(unmet) => HostCheck { agent, unmet, error: None },
            Err(error) => HostCheck { agent, unmet: Vec::new(), error: Some(error.to_string()) },
        }
    });
    Ok(join_all(checks).await)
}

fn refuse_fixed(fleet: &Fleet, name: &Name) -> ApiResult<()> {
    if find(fleet, name).is_ok_and(|it| it.in_settings) {
        let message = format!("\"{name}\" is for the controller's settings to add or remove");
        return Err(ApiError::conflict(message));
    }
    Ok(())
}

/// Takes in a node that has shown its token, or notes its new addresses or zone.
pub async fn register(fleet: &Fleet, name: &Name, node: Registration) -> ApiResult<()> {
    let mut addresses = vec![&node.http];
    match &node.kind {
        NodeKind::Safekeeper { push, replication, .. } => addresses.extend([push, replication]),
        NodeKind::Pageserver { pages, .. } => addresses.push(pages),
        NodeKind::Agent => {}
    }
    let wrong = |it: anyhow::Error| ApiError::bad_request(it.context("an address is wrong"));
    addresses.into_iter().try_for_each(|it| check_address(it).map(drop)).map_err(wrong)?;
    let decide = || registered(&fleet.layout(), name, node.clone()).map_err(ApiError::conflict);
    let row = decide()?;
    fleet.registered.lock().extend(find(fleet, name).map(|it| it.name));
    if row.is_pageserver() && row.state == NodeState::Drained && row.http == node.http {
        // It may have been away when it was drained.
        return drain::detach_all(fleet, name).await;
    }
    if Some(row) == find(fleet, name).ok() {
        return Ok(());
    }
    let _lock = fleet.locks.lock(Lock::Nodes).await?;
    let (row, old) = (decide()?, find(fleet, name).ok());
    if old.is_none() && fleet.layout().nodes.len() >= NODES_MAX {
        return Err(ApiError::conflict(format!("a fleet has a limit of {NODES_MAX} nodes")));
    }
    let moved_from = old.as_ref().filter(|it| it.http != row.http);
    if row.is_agent() && (old.is_none() || moved_from.is_some()) {
        check_agent(&fleet.agents, name, &row.http).await?;
    }
    // Two that were given one name would otherwise take turns.
    if let Some(old @ NodeRow { http, .. }) = moved_from
        && server_of(fleet, old).health().timeout(HEALTH_TIMEOUT).await.is_ok()
    {
        return Err(ApiError::conflict(format!("the node at {http} has that name, and answers")));
    }
    fleet.registered.lock().insert(name.clone());
    save(fleet, row)
}

fn save(fleet: &Fleet, row: NodeRow) -> ApiResult<()> {
    let name = row.name.clone();
    tracing::info!("{} {name} is at {}", row.kind.role(), row.http);
    fleet.agents.note_answer(&name, Ok(()));
    fleet.storage.silent.lock().remove(&name);
    // A loop may have finished its drain meanwhile.
    Ok(fleet.update_node(&name, |old| {
        let state = old
            .as_ref()
            .filter(|_| row.state == NodeState::Draining)
            .map_or(row.state, |it| it.state);
        *old = Some(NodeRow { state, ..row })
    })?)
}

/// Adds an agent, changes its address, or puts a drained one back to work.
pub async fn add(fleet: &Fleet, name: &Name, address: &str) -> ApiResult<Node> {
    refuse_fixed(fleet, name)?;
    check_address(address)
        .map_err(|it| ApiError::bad_request(it.context("the address is wrong")))?;
    let _lock = fleet.locks.lock(Lock::Nodes).await?;
    let old = find(fleet, name).ok();
    if let Some(other) = old.as_ref().filter(|it| !it.is_agent()) {
        return Err(ApiError::conflict(format!("\"{name}\" is a {}", other.kind.role())));
    }
    check_agent(&fleet.agents, name, address).await?;
    let row = NodeRow::new(name.clone(), address.into(), NodeKind::Agent);
    let row = NodeRow { zone: old.and_then(|it| it.zone), ..row };
    save(fleet, row.clone()).map(|()| view(&row).with_health(Ok(())))
}

async fn check_agent(agents: &Agents, name: &Name, address: &str) -> ApiResult<()> {
    let identify = |agent: Agent| agent.identity().timeout(HEALTH_TIMEOUT);
    let identity =
        (identify(agents.at(name, address)).await).map_err(|error| match error.status() {
            Some(StatusCode::UNAUTHORIZED) => ApiError::conflict(format!(
                "the agent at {address} lacks the token that `flint node token {name}` prints"
            )),
            _ => ApiError::conflict(format!("no agent is at {address}: {error}")),
        })?;
    // An agent with two names would have the computes of each stopped as orphans of the other.
    let others = agents.all().into_iter().filter(|(other, _)| other != name);
    let others = others
        .map(|(other, it)| async move { (identify(it).await.ok()? == identity).then_some(other) });
    if let Some(other) = join_all(others).await.into_iter().flatten().next() {
        return Err(ApiError::conflict(format!("that agent is the node \"{other}\" already")));
    }
    Ok(())
}

fn is_controller(fleet: &Fleet, name: &Name) -> ApiResult<bool> {
    Ok(fleet.store.controllers()?.iter().any(|it| it.name == *name))
}

/// A controller is forgotten at once, since its own folder keeps it from coming back.
pub async fn drain(fleet: &Fleet, name: &Name) -> ApiResult<()> {
    match is_controller(fleet, name)? {
        true => controllers::remove(fleet, name).await,
        false => drain::drain(fleet, &find(fleet, name)?).await,
    }
}

/// Forgets a drained node, which then registers as a new one if it runs. A host that is still being
/// drained goes back to work, because it may be the only one left.
pub async fn end_drain(fleet: &Fleet, name: &Name) -> ApiResult<()> {
    refuse_fixed(fleet, name)?;
    let _lock = fleet.locks.lock(Lock::Nodes).await?;
    fleet.update_node(name, |row| {
        row.take_if(|it| it.state == NodeState::Drained);
        match row.as_mut().filter(|it| it.state == NodeState::Draining) {
            Some(host) if host.is_agent() => host.state = NodeState::Active,
            Some(_) => return Err(ApiError::unavailable(format!("\"{name}\" is being drained"))),
            None => {}
        }
        Ok(())
    })?
}

/// Drains a node and forgets it, so that its name can register again.
pub async fn remove(fleet: &Fleet, name: &Name) -> ApiResult<()> {
    refuse_fixed(fleet, name)?;
    // An earlier release kept no row of an agent that was in the settings.
    if find(fleet, name).is_err() && !fleet.store.endpoints_at(name)?.is_empty() {
        return drain::empty_agent(fleet, name).await;
    }
    drain(fleet, name).await?;
    // An agent may have been added by hand, but storage that is not in the settings registers.
    if let Ok(row) = find(fleet, name)
        && (!row.is_agent() || fleet.registered.lock().contains(name))
    {
        let health = server_of(fleet, &row).health().timeout(HEALTH_TIMEOUT).await;
        let is_reused = fleet.layout().in_use().any(|it| it.http == row.http);
        if !is_reused && health.err().is_none_or(|it| it.status().is_some()) {
            return Err(ApiError::conflict(format!(
                "\"{name}\" is drained, but it still runs and would register again; stop it first"
            )));
        }
    }
    fleet.registered.lock().remove(name);
    fleet.update_node(name, |row| row.take_if(|it| it.state == NodeState::Drained))?;
    tracing::info!("removed node {name}");
    Ok(())
}

/// Makes the database agree with the settings, before any loop runs.
pub fn apply_settings(fleet: &Fleet, listed: Vec<Listed>) -> anyhow::Result<()> {
    let old = fleet.layout().nodes.clone();
    let mut new = with_settings(&old, listed);
    // Its endpoints can still be moved away, by draining it.
    for row in old.values().filter(|it| it.is_agent()) {
        if !fleet.store.endpoints_at(&row.name)?.is_empty() {
            new.entry(row.name.clone()).or_insert(NodeRow { in_settings: false, ..row.clone() });
        }
    }
    for name in old.keys().chain(new.keys()) {
        fleet.update_node(name, |row| *row = new.get(name).cloned())?;
    }
    let (active, discarded) = (fleet.store.active()?, fleet.store.discarded()?);
    let servers = new.values().filter(|it| it.is_pageserver() && it.state == NodeState::Active);
    let serving = Vec::from_iter(servers.map(|it| it.name.clone()));
    let tenants = active.0.values().map(|it| it.row.id).chain(discarded.iter().map(|it| it.tenant));
    let (tenants, placed) =
        (BTreeSet::from_iter(tenants), Vec::from_iter(fleet.layout().placements.keys().copied()));
    for tenant in tenants.iter().chain(&placed) {
        fleet.update_placement(*tenant, |it| {
            let mut placement = it.take().unwrap_or_default();
            // Its computes could not wait for a repair. It is from before tenants were placed, or
            // the settings have replaced all its servers.
            if placement.serving.iter().all(|name| !new.contains_key(name)) {
                placement = Placement { serving: serving.clone(), ..Placement::default() };
            }
            *it = tenants.contains(tenant).then_some(placement);
        })?;
    }
    Ok(())
}
