//! Where a replica with `recovery_min_apply_delay` starts.
//!
//! Such a replica is kept in order to show an earlier state, so it must not start at the branch's
//! end. Nothing remembers how far it had replayed, but the delay says how far it may have.

use std::time::UNIX_EPOCH;

use anyhow::Context;
use flint_pg::Lsn;
use flint_proto::agent_api::{APPLY_DELAY, ComputeSpec, Role};
use flint_proto::pageserver_api::PositionQuery;
use flint_service::ApiResult;

use crate::host::Host;
use crate::settings_check;

/// Returns `None` for a compute that has no delay. `end` is the end of the branch.
pub async fn start_lsn(host: &Host, spec: &ComputeSpec, end: Lsn) -> ApiResult<Option<Lsn>> {
    if spec.role != Role::Replica || !spec.settings.contains_key(APPLY_DELAY) {
        return Ok(None);
    }
    let millis = settings_check::read(host, &spec.settings, APPLY_DELAY).await?;
    let millis: i64 = millis.trim().parse().context("Postgres's delay is not a number")?;
    if millis == 0 {
        return Ok(None);
    }
    let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as i64;
    let query = PositionQuery { lsn: end, time: Some(now - millis * 1000) };
    let due = host.storage(spec).position(query).await?.lsn;
    // A restore may have cut the branch back to before `delayed_from`.
    Ok(Some(due.max(spec.delayed_from.unwrap_or_default().min(end))))
}
