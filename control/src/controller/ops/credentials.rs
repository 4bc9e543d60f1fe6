//! Making API tokens.

use flint_control::api::{ApiToken, CreateToken};
use flint_proto::agent_api::Name;
use flint_service::{ApiError, ApiResult, Token};
use sha2::{Digest, Sha256};

use crate::actuate::Fleet;
use crate::actuate::locks::Lock;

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
