//! Putting a branch's own superuser password into its catalog, and after a restore also the
//! other roles' passwords that were set through the API.
//!
//! Until that is recorded, every compute of the branch checks logins against the password's hash,
//! whatever the catalog has. So after a failure or a crash at any step, the inherited password
//! stays shut out, and the steps can be repeated.

use axum::http::StatusCode;
use flint_proto::agent_api::SetPassword;
use flint_service::ApiResult;

use super::Fleet;
use super::locks::Lock;
use crate::model::{EndpointRow, OwnPassword, SUPERUSER, branch_is_gone};

/// Has the running `primary` store the password unless that is done, and updates its row.
pub async fn store(fleet: &Fleet, primary: &mut EndpointRow) -> ApiResult<()> {
    let (branch, key) = (primary.branch.id, primary.key());
    let _lock = fleet.locks.lock(Lock::Password(branch)).await?;
    let mut own = fleet.store.branch_by_id(branch)?.ok_or_else(branch_is_gone)?.own_password;
    if let Some(own) = own.as_mut().filter(|own| own.stored_at.is_none()) {
        for (role, password) in fleet.store.unstored_role_passwords(branch)? {
            let order = SetPassword { role, verifier: OwnPassword::new(&password).verifier };
            match fleet.agents.order(&primary.agent, |it| it.set_password(&key, &order)).await {
                // The role did not exist at that point.
                Err(error) if error.status == StatusCode::NOT_FOUND => {}
                outcome => drop(outcome?),
            }
        }
        let order = SetPassword { role: SUPERUSER.into(), verifier: own.verifier.clone() };
        fleet.agents.order(&primary.agent, |it| it.set_password(&key, &order)).await?;
        // The order's answer is from before its commit, and the branch's end is after that.
        let end = fleet.storage.known_status(branch).await?.end_lsn;
        fleet.store.note_role_passwords_stored(branch, end)?;
        own.stored_at = Some(end);
        fleet.store.set_own_password(branch, own)?;
    }
    primary.branch.own_password = own;
    Ok(())
}
