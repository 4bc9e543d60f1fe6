//! Suspending idle branches, and waking the rest of those that have woken.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use flint_proto::BranchId;
use flint_service::RepeatedErrorLog;
use tokio::task::JoinHandle;

use crate::actuate::Fleet;
use crate::actuate::locks::Lock;
use crate::ops::suspension;
use crate::plan::suspension::{Step, next_step};

const INTERVAL: Duration = Duration::from_millis(500);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(2);

pub async fn forever(fleet: Arc<Fleet>) {
    let mut error_log = RepeatedErrorLog::new("look for idle branches");
    let mut tasks: HashMap<BranchId, JoinHandle<()>> = HashMap::new();
    loop {
        tokio::time::sleep(INTERVAL).await;
        tasks.retain(|_, task| !task.is_finished());
        let Some(active) = error_log.note(fleet.store.active()) else { continue };
        let survey = fleet.agents.last_survey();
        for (branch, rows) in active.0.values().flat_map(|tenant| tenant.by_branch()) {
            if let Some(step) = next_step(branch, &rows, &survey) {
                tasks
                    .entry(branch.id)
                    .or_insert_with(|| tokio::spawn(take(fleet.clone(), branch.id, step)));
            }
        }
    }
}

async fn take(fleet: Arc<Fleet>, id: BranchId, seen: Step) {
    let outcome = async {
        let Some(_lock) = fleet.locks.try_lock(Lock::Replicas(id)) else { return Ok(()) };
        // The branch may have been seen half way through a suspension.
        let mut rows = fleet.store.endpoints_on(id)?;
        rows.retain(|row| row.followed_branch().is_some());
        let (rows, survey) = (Vec::from_iter(&rows), fleet.agents.last_survey());
        match rows.first().and_then(|row| next_step(&row.branch, &rows, &survey)) {
            Some(Step::Suspend) => suspension::suspend(&fleet, id).await,
            Some(Step::Wake) => suspension::resume_all(&fleet, id).await,
            None => Ok(()),
        }
    };
    if let Err(error) = outcome.await {
        tracing::debug!("{seen:?} of branch {id} is put off ({})", error.code);
        tokio::time::sleep(PAUSE_AFTER_FAILURE).await;
    }
}
