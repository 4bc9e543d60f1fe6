//! Making API tokens, and changing the passwords of Postgres roles.

use flint_control::api::{ApiToken, CreateToken, Password};
use flint_proto::agent_api::{Name, SetPassword};
use flint_service::{ApiError, ApiResult, Token};
use sha2::{Digest, Sha256};

use super::{endpoints, quotas};
use crate::actuate::Fleet;
use crate::actuate::locks::Lock;
use crate::model::{Access, BranchRow, SUPERUSER};

const ROLE_BYTES_MAX: usize = 63;
const PASSWORD_BYTES_MAX: usize = 1000;

/// If a token has that name, it gets a new secret, and its old one stops working at once.
pub async fn create_token(fleet: &Fleet, name: Name, scope: CreateToken) -> ApiResult<ApiToken> {
    let CreateToken { tenant, branches, read_only } = scope;
    let _lock;
    if let Some(tenant) = &tenant {
        _lock = fleet.locks.lock(Lock::Tenant(tenant.clone())).await?;
        fleet.store.find_tenant(tenant)?;
    } else if branches.is_some() {
        return Err(ApiError::bad_request("only a tenant's token can be limited to branches"));
    }
    let taken = ApiError::conflict(format!("token \"{name}\" exists with another scope"));
    let secret = Token::random().expose().to_owned();
    let hash = Sha256::digest(&secret);
    let token = ApiToken { name, tenant, branches, read_only, secret: Some(secret) };
    fleet.store.save_token(&token, &hash)?.then_some(token).ok_or(taken)
}

/// Only the hash leaves the controller. If it dies half way, repeating the call mends the URLs.
pub async fn set_password(
    fleet: &Fleet,
    access: &Access,
    branch: &BranchRow,
    request: Password,
) -> ApiResult<Password> {
    let role = request.role.unwrap_or(SUPERUSER.into());
    let password = request.password.unwrap_or_else(|| Token::random().expose().into());
    let limits = [("role", &role, ROLE_BYTES_MAX), ("password", &password, PASSWORD_BYTES_MAX)];
    for (what, text, bytes_max) in limits {
        if !(1..=bytes_max).contains(&text.len()) || text.contains(char::is_control) {
            let message = format!("a {what} has 1 to {bytes_max} bytes, and no control character");
            return Err(ApiError::bad_request(message));
        }
    }

    let lock = fleet.locks.lock(Lock::Password(branch.id)).await?;
    if role == SUPERUSER {
        quotas::check_new_password(fleet, access, branch)?;
    }
    let primary = fleet.store.primary_of(branch.id)?.ok_or_else(|| {
        ApiError::conflict(format!("branch \"{}\" has no primary; start one first", branch.name))
    })?;
    let verifier = postgres_protocol::password::scram_sha_256(password.as_bytes());
    let (key, order) = (primary.key(), SetPassword { role: role.clone(), verifier });
    let before_commit =
        fleet.agents.order(&primary.agent, |it| it.set_password(&key, &order)).await?;
    if role == SUPERUSER {
        fleet.store.add_password(branch.id, before_commit + 1, &password, order.verifier)?;
        drop(lock);
        // These endpoints do not take the password from the catalog.
        let mut rows = fleet.store.endpoints_on(branch.id)?;
        rows.retain(|row| row.own_password_as(row.role).is_some());
        if let Err(error) = endpoints::update_running(fleet, &rows, "password").await {
            tracing::info!("{error}");
        }
    }
    Ok(Password { role: Some(role), password: Some(password) })
}
