//! Keeping each branch at its number of replicas.

use std::sync::Arc;
use std::time::Duration;

use flint_proto::BranchId;
use flint_service::{ApiError, RepeatedErrorLog};

use crate::actuate::Fleet;
use crate::actuate::locks::Lock;
use crate::ops::replicas;
use crate::plan::placement::next_step;

const INTERVAL: Duration = Duration::from_secs(1);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(5);

/// Each branch that needs a change gets a task, so that one slow start holds up no other.
pub async fn forever(fleet: Arc<Fleet>) {
    let mut error_log = RepeatedErrorLog::new("count the replicas");
    loop {
        tokio::time::sleep(INTERVAL).await;
        let Some(active) = error_log.note(fleet.store.active()) else { continue };
        let (survey, away_for) = (fleet.agents.last_survey(), |it: &_| fleet.agents.away_for(it));
        for branch in active.0.values().flat_map(|tenant| &tenant.branches) {
            let Some(wanted) = &branch.replicas else { continue };
            let rows = active.endpoints_of(&branch.tenant);
            if next_step((branch.id, wanted), rows, &survey, away_for).is_some() {
                tokio::spawn(mend(fleet.clone(), branch.id));
            }
        }
    }
}

async fn mend(fleet: Arc<Fleet>, id: BranchId) {
    let Some(_lock) = fleet.locks.try_lock(Lock::Replicas(id)) else { return };
    let outcome = async {
        let Some(branch) = fleet.store.branch_by_id(id)? else { return Ok(()) };
        let Some(wanted) = &branch.replicas else { return Ok(()) };
        replicas::reach(
            &fleet,
            &branch,
            wanted,
            "the branch did not have its number of working replicas",
        )
        .await
    };
    if let Err(ApiError { code, .. }) = outcome.await {
        tracing::info!("branch {id} lacks replicas for now ({code})");
        tokio::time::sleep(PAUSE_AFTER_FAILURE).await;
    }
}
