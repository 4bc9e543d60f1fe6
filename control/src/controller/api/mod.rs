//! The management API: its routes, who may call each, and how rows are shown.

mod admin;
mod branches;
mod endpoints;
mod extract;
mod router;
mod scope;
mod service;
mod tenants;
mod views;

use std::path::PathBuf;
use std::sync::Arc;

use flint_service::tls;

pub use self::router::router;
use crate::actuate::Fleet;
use crate::clients::Initdb;
use crate::loops::retention::Holds;

/// What the routes share.
pub struct Api {
    pub fleet: Arc<Fleet>,
    pub holds: Arc<Holds>,
    pub initdb: Initdb,
    /// The file with the admin token. It is read for each request, so the token can be replaced.
    pub token_file: PathBuf,
    pub identity: Option<tls::Identity>,
    pub makes_first_tenant: bool,
}
