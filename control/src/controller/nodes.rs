//! The services as the controller sees them, and adding and removing agents.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use flint_control::api::{Drain, Node};
use flint_proto::agent_api::Name;
use flint_service::ApiError;
use futures_util::future::join_all;

use crate::store::EndpointRow;
use crate::{Controller, endpoints, reconcile};

const HEALTH_TIMEOUT: Duration = Duration::from_secs(2);
const FIND_INTERVAL: Duration = Duration::from_secs(1);

pub fn check_address(text: &str) -> anyhow::Result<String> {
    let (host, port) = text.rsplit_once(':').context("write it as HOST:PORT")?;
    let plain = host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_:[]".contains(&byte));
    let fits = (1..=255).contains(&host.len()) && port.parse::<u16>().is_ok();
    ensure!(plain && fits, "write it as HOST:PORT");
    Ok(text.to_owned())
}

/// Those of which `wanted` holds: the safekeepers, the page servers, and the agents.
pub async fn list(controller: &Controller, wanted: impl Fn(&Name) -> bool) -> Vec<Node> {
    let numbered = |role: &'static str, addresses: &[String]| -> Vec<(_, Name, _)> {
        let name = |number| format!("{role}-{number}").parse().expect("a valid name");
        (1..)
            .zip(addresses)
            .map(|(number, address)| (role, name(number), address.clone()))
            .collect()
    };
    let mut nodes = numbered("safekeeper", &controller.storage.safekeeper_http);
    nodes.extend(numbered("pageserver", &controller.storage.pageserver_http));
    nodes.extend(
        controller.agents.addresses().into_iter().map(|(name, address)| ("agent", name, address)),
    );
    nodes.retain(|(_, name, _)| wanted(name));
    let nodes = nodes.into_iter().map(|(role, name, address)| async move {
        let health = controller.client.get(&address, "/health").timeout(HEALTH_TIMEOUT).send();
        Node::new(role, name, address, health.await.map(drop))
    });
    join_all(nodes).await
}

pub async fn find(controller: &Controller, name: &Name) -> Result<Node, ApiError> {
    list(controller, |other| other == name).await.pop().ok_or_else(|| missing(name))
}

fn missing(name: &Name) -> ApiError {
    ApiError::not_found(format!("there is no node \"{name}\""))
}

fn refuse_fixed(controller: &Controller, name: &Name) -> Result<(), ApiError> {
    let is_storage =
        ["safekeeper-", "pageserver-"].iter().any(|role| name.as_str().starts_with(role));
    if is_storage || controller.agents.is_in_settings(name) {
        let message = format!("\"{name}\" is for the controller's settings to add or remove");
        return Err(ApiError::conflict(message));
    }
    Ok(())
}

/// Adds an agent, or changes its address.
pub async fn add(controller: &Controller, name: &Name, address: &str) -> Result<Node, ApiError> {
    refuse_fixed(controller, name)?;
    check_address(address)
        .map_err(|error| ApiError::bad_request(error.context("the address is wrong")))?;
    let _turn = controller.changing_nodes.lock().await;
    let identify = async |address: &str| {
        controller.client.get(address, "/v1/identity").timeout(HEALTH_TIMEOUT).fetch::<u64>().await
    };
    let identity = identify(address).await;
    let identity = identity
        .map_err(|error| ApiError::conflict(format!("no agent is at {address}: {error}")))?;
    // Under two names, each would have the other's computes stopped as orphans.
    let others = controller.agents.addresses().into_iter().filter(|(other, _)| other != name);
    let others = others
        .map(async |(other, at)| (identify(&at).await.ok() == Some(identity)).then_some(other));
    if let Some(other) = join_all(others).await.into_iter().flatten().next() {
        return Err(ApiError::conflict(format!("that agent is the node \"{other}\" already")));
    }
    controller.store.save_node(name, address)?;
    controller.agents.set_address(name, Some(address));
    tracing::info!("agent {name} is at {address}");
    Ok(Node::new("agent", name.clone(), address.into(), Ok(())))
}

/// Moves an agent's endpoints to the others, and forgets it. It need not answer.
pub async fn remove(controller: &Controller, name: &Name) -> Result<(), ApiError> {
    refuse_fixed(controller, name)?;
    let Controller { agents, store, .. } = controller;
    let _turn = controller.changing_nodes.lock().await;
    let next = || anyhow::Ok(store.endpoints(None)?.into_iter().find(|row| row.agent == *name));
    if agents.address(name).is_err() && next()?.is_none() {
        return Err(missing(name));
    }
    while let Some(key) = next()?.map(|row| row.key()) {
        let _claim = controller.changing_endpoint.claim(&key).await?;
        let Some(row) = store.endpoint(&key)?.filter(|row| row.agent == *name) else { continue };
        let agent = endpoints::place(controller, row.branch.id, Some(name))?;
        if agents.is_away(&agent) {
            return Err(ApiError::conflict("no other agent answers, so its endpoints stay"));
        }
        if !agents.is_away(name) {
            // If it fails, a primary is fenced by its successor, and a replica is harmless.
            agents
                .stop(name, &key, endpoints::stop_query(&row, Drain::default(), true)?)
                .await
                .ok();
        }
        store.save_endpoint(&EndpointRow { agent: agent.clone(), ..row.clone() })?;
        if let Err(error) = reconcile::settle(controller, &agent, &key, false).await {
            // The background loop starts it where it was.
            store.save_endpoint(&row)?;
            return Err(ApiError {
                message: format!("cannot move {key} to {agent}: {error}"),
                ..error
            });
        }
    }
    store.remove_node(name)?;
    agents.set_address(name, None);
    tracing::info!("removed agent {name}");
    Ok(())
}

/// Adds the agents that a DNS name lists, each under the name that its address has.
pub async fn keep_finding(controller: Arc<Controller>, service: String) {
    loop {
        for found in tokio::net::lookup_host(&service).await.into_iter().flatten() {
            let host = tokio::task::block_in_place(|| dns_lookup::lookup_addr(&found.ip()));
            let Ok(host) = host else { continue };
            let Some(Ok(name)) = host.split('.').next().map(str::parse::<Name>) else { continue };
            let address = format!("{host}:{}", found.port());
            if controller.agents.address(&name).ok().as_ref() != Some(&address)
                && let Err(error) = add(&controller, &name, &address).await
            {
                tracing::debug!("not adding {name}: {error}");
            }
        }
        tokio::time::sleep(FIND_INTERVAL).await;
    }
}
