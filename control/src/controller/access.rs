//! Who may call the API.

use std::path::PathBuf;

use axum::http::{Method, StatusCode};
use flint_control::api::ApiToken;
use flint_proto::agent_api::Name;
use flint_service::http::Caller;
use flint_service::{ApiError, Token};
use sha2::{Digest, Sha256};

use crate::{Controller, tenants};

/// The admin token that is in a file. It is read for each request, so it can be replaced.
pub struct FileToken(pub PathBuf);

pub fn authenticate(controller: &Controller, offered: &str) -> Result<Caller, ApiError> {
    if Token::load(&controller.token.0).is_ok_and(|admin| admin.matches(offered.as_bytes())) {
        return Ok(Caller::Operator);
    }
    let token =
        controller.store.token_with(&Sha256::digest(offered))?.ok_or_else(ApiError::wrong_token)?;
    Ok(token.tenant.map_or(Caller::Operator, Caller::Tenant))
}

pub fn admit(caller: &Caller, method: &Method, path: &str) -> Result<(), ApiError> {
    let Caller::Tenant(tenant) = caller else { return Ok(()) };
    let is_allowed = match path.strip_prefix(&format!("/v1/tenants/{tenant}")) {
        Some("") => matches!(*method, Method::GET | Method::PATCH),
        Some(rest) => rest.starts_with('/') && rest != "/import",
        None => false,
    };
    let message = || {
        format!(
            "this token is only for the branches, endpoints and settings of tenant \"{tenant}\""
        )
    };
    is_allowed.then_some(()).ok_or_else(|| ApiError::new(StatusCode::FORBIDDEN, message()))
}

/// A token of that name gets a new secret, and its old one ends at once.
pub async fn create_token(
    controller: &Controller,
    name: Name,
    tenant: Option<Name>,
) -> Result<ApiToken, ApiError> {
    let _claim = match &tenant {
        Some(tenant) => Some((
            controller.changing_tenant.claim(tenant).await?,
            tenants::find(controller, tenant)?,
        )),
        None => None,
    };
    let secret = Token::random().expose().to_owned();
    let (hash, token) = (Sha256::digest(&secret), ApiToken { name, tenant, secret: Some(secret) });
    if !controller.store.save_token(&token, &hash)? {
        return Err(ApiError::conflict(format!(
            "token \"{}\" exists with another scope",
            token.name
        )));
    }
    Ok(token)
}
