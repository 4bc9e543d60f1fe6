//! The management API: its routes, who may call each, and how rows are shown.

mod admin;
mod audit;
mod base_backup;
mod branches;
mod console;
mod endpoints;
mod events;
mod extract;
mod logins;
mod registration;
mod restores;
mod router;
mod routers;
mod scope;
mod service;
mod tenants;
mod usage;
mod views;

use std::path::PathBuf;
use std::sync::Arc;

use flint_control::api::ApiToken;
use flint_service::{ApiError, ApiResult, Token, tls};
use sha2::{Digest, Sha256};

pub use self::router::router;
use crate::actuate::Fleet;
use crate::actuate::shares::Shares;
use crate::loops::retention::Holds;
use crate::model::urls::Front;
use crate::model::{ADMIN, Access};

/// The tokens of one tenant can have this many requests in progress.
const REQUESTS_MAX: usize = 64;

/// What the routes share.
pub struct Api {
    pub fleet: Arc<Fleet>,
    pub holds: Arc<Holds>,
    /// The file with the admin token. It is read for each request, so the token can be replaced.
    pub token_file: PathBuf,
    pub identity: Option<tls::Identity>,
    pub front: Option<Front>,
    pub makes_first_tenant: bool,
    pub requests: Shares<REQUESTS_MAX>,
}

impl Api {
    fn access(&self, token: &str) -> ApiResult<Access> {
        if Token::load(&self.token_file).is_ok_and(|admin| admin.matches(token.as_bytes())) {
            return Ok(ADMIN.clone());
        }
        let known = self.fleet.store.token_with(&Sha256::digest(token))?;
        let ApiToken { name, tenant, branches, read_only, .. } =
            known.ok_or_else(ApiError::wrong_token)?;
        Ok(Access { token: Some(name), tenant, branches, read_only })
    }
}
