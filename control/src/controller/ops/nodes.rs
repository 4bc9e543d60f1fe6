//! The services as the controller sees them, and adding and removing agents.

use std::time::Duration;

use anyhow::{Context, ensure};
use axum::http::StatusCode;
use flint_client::{Agent, Server};
use flint_control::api::{Drain, Node};
use flint_proto::agent_api::Name;
use flint_proto::host_needs::{HostCheck, NEEDS_MAX, Needs};
use flint_service::{ApiError, ApiResult};
use futures_util::future::join_all;

use super::endpoints;
use crate::actuate::locks::Lock;
use crate::actuate::{Fleet, computes, routing};
use crate::clients::Agents;
use crate::model::EndpointRow;

const HEALTH_TIMEOUT: Duration = Duration::from_secs(2);
const HOST_CHECK_TIMEOUT: Duration = Duration::from_secs(60);

pub fn check_address(text: &str) -> anyhow::Result<String> {
    let (host, port) = text.rsplit_once(':').context("write it as HOST:PORT")?;
    let plain = host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_:[]".contains(&byte));
    let fits = (1..=255).contains(&host.len()) && port.parse::<u16>().is_ok();
    ensure!(plain && fits, "write it as HOST:PORT");
    Ok(text.to_owned())
}

/// The safekeepers, page servers, agents and routers whose names are `wanted`.
pub async fn list(fleet: &Fleet, wanted: impl Fn(&Name) -> bool) -> Vec<Node> {
    let Fleet { storage, agents, .. } = fleet;
    let numbered = |role: &'static str, number: u32, server: &Server| {
        (role, format!("{role}-{number}").parse().expect("a valid name"), server.clone())
    };
    let mut nodes = Vec::new();
    nodes.extend((1..).zip(&storage.safekeepers).map(|(n, it)| numbered("safekeeper", n, &it.0)));
    nodes.extend((1..).zip(&storage.pageservers).map(|(n, it)| numbered("pageserver", n, &it.0)));
    nodes.extend(agents.all().into_iter().map(|(name, agent)| ("agent", name, agent.0)));
    nodes.extend(
        fleet
            .routers
            .all()
            .into_iter()
            .map(|(name, at)| ("router", name, agents.without_token(&at))),
    );
    nodes.retain(|(_, name, _)| wanted(name));
    let nodes = nodes.into_iter().map(|(role, name, server)| async move {
        Node::new(role, name, server.address.clone(), server.health().timeout(HEALTH_TIMEOUT).await)
    });
    join_all(nodes).await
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

fn refuse_fixed(agents: &Agents, name: &Name) -> ApiResult<()> {
    let is_storage = ["safekeeper-", "pageserver-"].iter().any(|it| name.as_str().starts_with(it));
    if is_storage || agents.is_in_settings(name) {
        let message = format!("\"{name}\" is for the controller's settings to add or remove");
        return Err(ApiError::conflict(message));
    }
    Ok(())
}

/// Adds an agent, or changes its address.
pub async fn add(fleet: &Fleet, name: &Name, address: &str) -> ApiResult<Node> {
    let Fleet { agents, store, .. } = fleet;
    refuse_fixed(agents, name)?;
    check_address(address)
        .map_err(|it| ApiError::bad_request(it.context("the address is wrong")))?;
    let _lock = fleet.locks.lock(Lock::Nodes).await?;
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
    store.save_node(name, address)?;
    agents.set_address(name, Some(address));
    tracing::info!("agent {name} is at {address}");
    Ok(Node::new("agent", name.clone(), address.into(), Ok(())))
}

/// Moves an agent's endpoints to the others, and forgets it. The agent need not answer.
pub async fn remove(fleet: &Fleet, name: &Name) -> ApiResult<()> {
    let Fleet { agents, store, locks, .. } = fleet;
    refuse_fixed(agents, name)?;
    let _lock = locks.lock(Lock::Nodes).await?;
    if agents.address(name).is_none() && store.any_endpoint_at(name)?.is_none() {
        return Err(missing(name));
    }
    while let Some(key) = store.any_endpoint_at(name)?.map(|row| row.key()) {
        let _lock = locks.lock(Lock::Endpoint(key.clone())).await?;
        let Some(row) = store.endpoint(&key)?.filter(|row| row.agent == *name) else { continue };
        let agent = computes::place(fleet, row.branch.id, Some(name))?;
        if agents.is_away(&agent) {
            return Err(ApiError::conflict("no other agent answers, so its endpoints stay"));
        }
        let _withdrawal = routing::withdraw(fleet, &[&row])?;
        if !agents.is_away(name) {
            routing::drain(fleet, &[&row], routing::DRAIN_WAIT).await;
            // If the stop fails, a primary is fenced by its successor, and a replica is harmless.
            let how = endpoints::stop_query(&row, Drain::default(), true)?;
            computes::stop(fleet, &row, how).await.ok();
        }
        store.save_endpoint(&EndpointRow { agent: agent.clone(), ..row.clone() })?;
        if let Err(error) = computes::settle(fleet, &agent, &key, false).await {
            // A loop starts the endpoint again where it was.
            store.save_endpoint(&row)?;
            return Err(error.context(format!("cannot move {key} to {agent}")));
        }
    }
    store.remove_node(name)?;
    agents.set_address(name, None);
    tracing::info!("removed agent {name}");
    Ok(())
}
