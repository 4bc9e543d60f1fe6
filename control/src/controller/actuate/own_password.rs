//! Putting a branch's own superuser password into its catalog.
//!
//! Until that is recorded, every compute of the branch checks logins against the password's hash,
//! whatever the catalog has. So after a failure or a crash at any step, the inherited password
//! stays shut out, and the steps can be repeated.

use flint_proto::agent_api::SetPassword;
use flint_service::ApiResult;

use super::Fleet;
use super::locks::Lock;
use crate::model::{EndpointRow, SUPERUSER, branch_is_gone};

/// Has the running `primary` store the password unless that is done, and updates its row.
pub async fn store(fleet: &Fleet, primary: &mut EndpointRow) -> ApiResult<()> {
    let (branch, key) = (primary.branch.id, primary.key());
    let _lock = fleet.locks.lock(Lock::Password(branch)).await?;
    let mut own = fleet.store.branch_by_id(branch)?.ok_or_else(branch_is_gone)?.own_password;
    if let Some(own) = own.as_mut().filter(|own| own.stored_at.is_none()) {
        let order = SetPassword { role: SUPERUSER.into(), verifier: own.verifier.clone() };
        fleet.agents.order(&primary.agent, |it| it.set_password(&key, &order)).await?;
        // The order's answer is from before its commit, and the branch's end is after that.
        own.stored_at = Some(fleet.storage.known_status(branch).await?.end_lsn);
        fleet.store.set_own_password(branch, own)?;
    }
    primary.branch.own_password = own;
    Ok(())
}
