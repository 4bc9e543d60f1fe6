//! Telling the safekeepers which `--wal` URLs to refuse, since they check the passwords by themselves.

use std::time::Duration;

use flint_client::Safekeeper;
use flint_proto::safekeeper_api::Revocations;
use flint_service::ApiResult;
use futures_util::future::join_all;

use super::Fleet;
use super::locks::Lock;

const CALL_WAIT: Duration = Duration::from_secs(1);

/// A safekeeper that misses this gets it from a loop.
pub async fn publish(fleet: &Fleet) -> ApiResult<()> {
    let _lock = fleet.locks.lock(Lock::Revocations).await?;
    let active = fleet.store.active()?;
    let deleted = active.0.values().filter(|it| it.row.is_deleted()).map(|it| it.row.id);
    let serials = active.awake().map(|it| (it.id, it.wal_url_serial())).filter(|it| it.1 > 0);
    let all = Revocations { deleted_tenants: deleted.collect(), serials: serials.collect() };
    let send = |it: &Safekeeper| it.revoke(&all).timeout(CALL_WAIT).into_future();
    join_all(fleet.storage.groups().values().flatten().map(send)).await;
    Ok(())
}
