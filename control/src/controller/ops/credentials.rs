//! Making API tokens, and telling how far a change of the other secrets has got.

use flint_control::api::{ApiToken, CreateToken};
use flint_proto::agent_api::Name;
use flint_service::metrics::Scrape;
use flint_service::{ApiError, ApiResult, Token};
use sha2::{Digest, Sha256};

use crate::actuate::Fleet;
use crate::actuate::locks::Lock;
use crate::plan::endpoint::has_secrets_from;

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
    let secret = Token::random().expose();
    let hash = Sha256::digest(&secret);
    let token = ApiToken { name, tenant, branches, read_only, secret: Some(secret) };
    fleet.store.save_token(&token, &hash)?.then_some(token).ok_or(taken)
}

pub fn measure(fleet: &Fleet, scrape: &mut Scrape) -> anyhow::Result<()> {
    fleet.store.measure_keys(scrape);
    let (survey, token) = (fleet.agents.last_survey(), fleet.storage_token.frozen());
    for row in fleet.store.active()?.running() {
        let key = row.key();
        // An order with the old secrets may be on its way, unless the endpoint fails to start.
        let fails = survey.has_answer_from(&row.agent) && fleet.retries.last_error(&key).is_some();
        if !survey.compute_of(row).map_or(fails, |it| has_secrets_from(row, it, &token)) {
            scrape.pending(format_args!("the credential of {key}"));
        }
    }
    Ok(())
}
