//! Deleting the branches that have expired, and the hidden ones that nothing needs.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use flint_proto::TenantId;
use flint_service::RepeatedErrorLog;
use tokio::task::JoinHandle;

use crate::actuate::Fleet;
use crate::model::BranchRow;
use crate::ops::deletion;

const INTERVAL: Duration = Duration::from_secs(1);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(5);

/// Each tenant gets a task, so that one slow stop holds up no other tenant.
pub async fn forever(fleet: Arc<Fleet>) {
    let mut error_log = RepeatedErrorLog::new("look for expired branches");
    let mut tasks = HashMap::<TenantId, JoinHandle<()>>::new();
    loop {
        tokio::time::sleep(INTERVAL).await;
        tasks.retain(|_, task| !task.is_finished());
        let expired = error_log.note(fleet.store.expired_branches(chrono::Utc::now()));
        let mut by_tenant = HashMap::<_, Vec<_>>::new();
        for branch in expired.into_iter().flatten() {
            by_tenant.entry(branch.tenant_id).or_default().push(branch);
        }
        for (tenant, branches) in by_tenant {
            tasks.entry(tenant).or_insert_with(|| tokio::spawn(delete(fleet.clone(), branches)));
        }
    }
}

async fn delete(fleet: Arc<Fleet>, branches: Vec<BranchRow>) {
    for branch in branches {
        if let Err(error) = deletion::expire(&fleet, &branch).await {
            tracing::info!("branch {} has expired, and stays for now: {error}", branch.id);
            tokio::time::sleep(PAUSE_AFTER_FAILURE).await;
        }
    }
}
