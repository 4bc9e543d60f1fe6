//! Making sure that no router shows a branch's last primary once the next can commit.

use flint_proto::BranchId;
use flint_proto::agent_api::{ComputeKey, ComputeState, Name};
use flint_proto::router_api::LEASE;
use flint_service::ApiResult;

use super::{Fleet, routing};
use crate::model::{BranchRow, EndpointRow, Writer, branch_is_gone};

/// Records the endpoint as its branch's writer, before it is ordered to be the primary.
pub async fn prepare(fleet: &Fleet, row: &EndpointRow) -> ApiResult<()> {
    let (store, branch) = (&fleet.store, row.branch.id);
    let address = fleet.agents.address(&row.agent);
    let mut new = Writer {
        agent: row.agent.clone(),
        endpoint: row.name.clone(),
        address,
        fence: 0,
        is_replaced: false,
    };
    if let Some(old) = store.branch_by_id(branch)?.ok_or_else(branch_is_gone)?.writer {
        new.fence = old.fence;
        // An agent ends a compute's last run before it begins the next.
        if new == old {
            return Ok(());
        }
        let is_same = new == Writer { is_replaced: false, ..old.clone() };
        if !is_same && may_be_running(fleet, &row.tenant.name, &old).await {
            new.fence = fence_and_wait(fleet, branch, old).await?;
        }
    }
    Ok(store.set_writer(branch, &new)?)
}

/// Ends the epoch of a branch that a restore replaces, and returns the next.
pub async fn retire(fleet: &Fleet, branch: &BranchRow) -> ApiResult<u64> {
    if let Some(writer) = branch.writer.clone()
        && may_be_running(fleet, &branch.tenant, &writer).await
    {
        let writer = Writer { is_replaced: true, ..writer };
        fleet.store.set_writer(branch.id, &writer)?;
        return fence_and_wait(fleet, branch.id, writer).await;
    }
    // An order to start a primary may still be on its way.
    fleet.storage.fence(branch.id, fleet.storage.known_status(branch.id).await?.epoch).await
}

async fn fence_and_wait(fleet: &Fleet, branch: BranchId, writer: Writer) -> ApiResult<u64> {
    let fence =
        fleet.storage.fence(branch, fleet.storage.known_status(branch).await?.epoch).await?;
    fleet.store.set_writer(branch, &Writer { fence, ..writer })?;
    routing::publish(fleet)?;
    // A router that has heard neither us nor the safekeepers since has no lease after this.
    // The rest is for clocks that run at different rates.
    tokio::time::sleep(LEASE + LEASE / 50).await;
    Ok(fence)
}

async fn may_be_running(fleet: &Fleet, tenant: &Name, writer: &Writer) -> bool {
    let key = ComputeKey { tenant: tenant.clone(), endpoint: writer.endpoint.clone() };
    let status = fleet.agents.ask(&writer.agent, |it| it.status(&key).timeout(LEASE));
    fleet.agents.is_away(&writer.agent)
        || writer.address.is_some() && writer.address != fleet.agents.address(&writer.agent)
        || !status.await.is_ok_and(|it| it.is_none_or(|it| it.state == ComputeState::Fenced))
}
