//! Changing a role's password on a branch.

use flint_control::api::Password;
use flint_proto::agent_api::{ComputeKey, SetPassword};
use flint_service::{ApiError, Token};

use crate::Controller;
use crate::store::BranchRow;

const SUPERUSER: &str = "postgres";
const ROLE_BYTES_MAX: usize = 63;
const PASSWORD_BYTES_MAX: usize = 1000;

/// Only the hash leaves the controller. If it dies half way, repeating the call mends the URLs.
pub async fn set(
    controller: &Controller,
    branch: &BranchRow,
    request: Password,
) -> Result<Password, ApiError> {
    let role = request.role.unwrap_or(SUPERUSER.into());
    let password = request.password.unwrap_or_else(|| Token::random().expose().into());
    for (what, text, bytes_max) in
        [("role", &role, ROLE_BYTES_MAX), ("password", &password, PASSWORD_BYTES_MAX)]
    {
        if !(1..=bytes_max).contains(&text.len()) || text.contains(char::is_control) {
            let message = format!("a {what} has 1 to {bytes_max} bytes, and no control character");
            return Err(ApiError::bad_request(message));
        }
    }

    let _claim = controller.changing_password.claim(&branch.id).await?;
    let none = || {
        ApiError::conflict(format!("branch \"{}\" has no primary; start one first", branch.name))
    };
    let endpoint = controller.store.primary_of(branch.id)?.ok_or_else(none)?;
    let key = ComputeKey { tenant: branch.tenant.clone(), endpoint };
    let primary = controller.store.endpoint(&key)?.ok_or_else(none)?;
    let verifier = postgres_protocol::password::scram_sha_256(password.as_bytes());
    let order = SetPassword { role: role.clone(), verifier };
    let before_commit = controller.agents.set_password(&primary.agent, &key, &order).await?;
    if role == SUPERUSER {
        controller.store.add_password(branch.id, before_commit + 1, &password)?;
    }
    Ok(Password { role: Some(role), password: Some(password) })
}
