//! Purging the deleted tenants whose time is over, and reminding the safekeepers of what is revoked.

use std::sync::Arc;
use std::time::Duration;

use flint_service::{ApiResult, RepeatedErrorLog};

use crate::actuate::locks::Lock;
use crate::actuate::{Fleet, revocations};
use crate::ops::tenant_deletion;

const INTERVAL: Duration = Duration::from_secs(2);

pub async fn forever(fleet: Arc<Fleet>) {
    let mut error_log = RepeatedErrorLog::new("look after the deleted tenants");
    loop {
        error_log.note(round(&fleet).await);
        tokio::time::sleep(INTERVAL).await;
    }
}

async fn round(fleet: &Fleet) -> ApiResult<()> {
    revocations::publish(fleet).await?;
    let now = chrono::Utc::now().timestamp_micros();
    for tenant in fleet.store.active()?.0.values() {
        if let Some(due) = tenant.row.deletion.as_ref().filter(|it| it.until <= now)
            && let Some(_lock) = fleet.locks.try_lock(Lock::Tenant(due.name.clone()))
        {
            tenant_deletion::remove(fleet, tenant.row.id, due, "the time to undelete it was over")?;
        }
    }
    Ok(())
}
