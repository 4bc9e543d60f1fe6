//! Making sure that no router shows a branch's last primary once the next can commit.

use flint_proto::agent_api::{ComputeKey, ComputeState, Name};
use flint_proto::router_api::LEASE;
use flint_service::ApiResult;

use super::{Fleet, routing};
use crate::model::{EndpointRow, Writer, branch_is_gone};

/// Records the endpoint as its branch's writer, before it is ordered to be the primary.
pub async fn prepare(fleet: &Fleet, row: &EndpointRow) -> ApiResult<()> {
    let (Fleet { store, storage, .. }, branch) = (fleet, row.branch.id);
    let address = fleet.agents.address(&row.agent);
    let mut new =
        Writer { agent: row.agent.clone(), endpoint: row.name.clone(), address, fence: 0 };
    if let Some(old) = store.branch_by_id(branch)?.ok_or_else(branch_is_gone)?.writer {
        new.fence = old.fence;
        // An agent ends a compute's last run before it begins the next.
        if new == old {
            return Ok(());
        }
        if may_be_running(fleet, &row.tenant.name, &old).await {
            new.fence = storage.fence(branch, storage.known_status(branch).await?.epoch).await?;
            store.set_writer(branch, &Writer { fence: new.fence, ..old })?;
            routing::publish(fleet)?;
            // A router that has heard neither us nor the safekeepers since has no lease after this.
            // The rest is for clocks that run at different rates.
            tokio::time::sleep(LEASE + LEASE / 50).await;
        }
    }
    Ok(store.set_writer(branch, &new)?)
}

async fn may_be_running(fleet: &Fleet, tenant: &Name, writer: &Writer) -> bool {
    let key = ComputeKey { tenant: tenant.clone(), endpoint: writer.endpoint.clone() };
    let status = fleet.agents.ask(&writer.agent, |it| it.status(&key).timeout(LEASE));
    fleet.agents.is_away(&writer.agent)
        || writer.address.is_some() && writer.address != fleet.agents.address(&writer.agent)
        || !status.await.is_ok_and(|it| it.is_none_or(|it| it.state == ComputeState::Fenced))
}
