//! Giving a branch's settings to its running replicas and readers, one after the other.

use flint_proto::BranchId;
use flint_proto::agent_api::{ComputeKey, ComputeState, Role};
use flint_service::{ApiError, ApiResult};

use super::locks::Lock;
use super::{Fleet, computes};
use crate::model::EndpointRow;
use crate::plan::endpoint::awaits_rollout;

pub async fn now(fleet: &Fleet, branch: BranchId) -> ApiResult<()> {
    let _lock = fleet.locks.lock(Lock::Rollout(branch)).await?;
    roll_out(fleet, branch, |_| true).await
}

/// Does nothing while another rollout runs. An endpoint that fails is logged with its back-off.
pub async fn in_background(fleet: &Fleet, branch: BranchId) {
    if let Some(_lock) = fleet.locks.try_lock(Lock::Rollout(branch)) {
        roll_out(fleet, branch, |key| fleet.retries.is_due(key)).await.ok();
    }
}

async fn roll_out(
    fleet: &Fleet,
    branch: BranchId,
    is_due: impl Fn(&ComputeKey) -> bool,
) -> ApiResult<()> {
    let Fleet { agents, store, retries, locks, .. } = fleet;
    let mut rows = store.endpoints_on(branch)?;
    rows.retain(|row| row.should_run && row.role != Role::Primary && !agents.is_away(&row.agent));
    let held_up = |row: &EndpointRow, cause: &str| {
        ApiError::unavailable(format!(
            "the branch has the settings, and its other endpoints wait until \"{}\" runs with them: \
             {cause}",
            row.name
        ))
    };
    // If one endpoint is down, the new settings may be the cause, so no other is restarted.
    for key in rows.iter().map(EndpointRow::key) {
        let _lock = locks.lock(Lock::Endpoint(key.clone())).await?;
        if let Some(row) = store.endpoint(&key)?.filter(|row| row.should_run)
            && agents.status(&row).await?.is_none_or(|it| it.state != ComputeState::Running)
        {
            let cause = retries.last_error(&key);
            return Err(held_up(&row, cause.as_deref().unwrap_or("it is not running")));
        }
    }
    for key in rows.iter().map(EndpointRow::key).filter(is_due) {
        let _lock = locks.lock(Lock::Endpoint(key.clone())).await?;
        if let Some(row) = store.endpoint(&key)?
            && agents.status(&row).await?.is_some_and(|it| awaits_rollout(&row, &it))
        {
            let outcome = computes::run(fleet, &row, false).await.map(drop);
            retries.note(&key, &outcome);
            outcome.map_err(|error| held_up(&row, &error.message))?;
        }
    }
    Ok(())
}
