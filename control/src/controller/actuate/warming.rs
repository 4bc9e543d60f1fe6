//! Taking one compute's list of cached pages to another. Nothing depends on its success.

use std::time::Duration;

use bytes::Bytes;
use flint_client::Agent;
use tokio::sync::OwnedSemaphorePermit;

use super::Fleet;
use crate::model::EndpointRow;

/// A promotion or an upgrade waits this long for its replica's caches, which then go on filling.
const WARMING_WAIT: Duration = Duration::from_secs(10);
const POLL_INTERVAL: Duration = Duration::from_millis(10);

pub struct Pages {
    list: Bytes,
    _permit: OwnedSemaphorePermit,
}

fn agent_of(Fleet { agents, .. }: &Fleet, row: &EndpointRow) -> Agent {
    agents.at(&row.agent, &agents.address(&row.agent).unwrap_or_default())
}

/// The work can outlive its request, so the limit on requests does not bound these lists.
pub fn list(fleet: &Fleet, from: &EndpointRow) -> impl Future<Output = Option<Pages>> + use<> {
    let (key, agent) = (from.key(), agent_of(fleet, from));
    let permit = fleet.page_lists.of(&key.tenant).try_acquire_owned();
    async move {
        let list = async {
            let _permit =
                permit.map_err(|_| anyhow::anyhow!("too many of its tenant's are in use"))?;
            anyhow::Ok(Pages { list: agent.cached_pages(&key).await?, _permit })
        };
        list.await
            .inspect_err(|error| tracing::info!("{key} gives no list of its pages: {error}"))
            .ok()
    }
}

/// The task ends when the compute has the list.
pub fn give(
    fleet: &Fleet,
    to: &EndpointRow,
    pages: impl Future<Output = Option<Pages>> + Send + 'static,
) -> tokio::task::JoinHandle<()> {
    let (key, agent) = (to.key(), agent_of(fleet, to));
    tokio::spawn(async move {
        if let Some(pages) = pages.await
            && let Err(error) = agent.warm(&key, pages.list.clone()).await
        {
            tracing::info!("{key} is not warmed: {error}");
        }
    })
}

pub async fn give_and_wait(
    fleet: &Fleet,
    to: &EndpointRow,
    pages: impl Future<Output = Option<Pages>> + Send + 'static,
) {
    let warm = async {
        give(fleet, to, pages).await.ok();
        let is_warming =
            async || fleet.agents.status(to).await.ok()??.report.filter(|it| it.warming);
        while is_warming().await.is_some() {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    };
    tokio::time::timeout(WARMING_WAIT, warm).await.ok();
}
