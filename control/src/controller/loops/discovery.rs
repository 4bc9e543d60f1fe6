//! Finding agents in DNS.

use std::sync::Arc;
use std::time::Duration;

use flint_proto::agent_api::Name;

use crate::actuate::Fleet;
use crate::ops::nodes;

const INTERVAL: Duration = Duration::from_secs(1);

/// Adds the agents that a DNS name lists, each under the name that its address has.
pub async fn forever(fleet: Arc<Fleet>, service: String) {
    loop {
        for found in tokio::net::lookup_host(&service).await.into_iter().flatten() {
            let host = tokio::task::block_in_place(|| dns_lookup::lookup_addr(&found.ip()));
            let Ok(host) = host else { continue };
            let Some(Ok(name)) = host.split('.').next().map(str::parse::<Name>) else { continue };
            let address = format!("{host}:{}", found.port());
            // One that is drained keeps its row, and so stays out.
            if nodes::find(&fleet, &name).map_or(true, |it| it.http != address)
                && let Err(error) = nodes::add(&fleet, &name, &address).await
            {
                tracing::debug!("not adding {name}: {error}");
            }
        }
        tokio::time::sleep(INTERVAL).await;
    }
}
