//! The parts of the management API that let a client in: URLs, roles, databases and passwords.
//! Their comments become `/openapi.json`.

use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize, ToSchema, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum UrlFormat {
    /// A `postgresql://` URL
    #[default]
    Uri,
    /// A URL for pgJDBC
    Jdbc,
    /// libpq's environment variables, one on each line
    Env,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct UrlQuery {
    /// Clients share sessions, one transaction at a time
    #[param(required = false)]
    pub pooled: bool,
    /// Each statement sees every commit that was acknowledged before it began
    #[param(required = false)]
    pub fresh: bool,
    /// The default is `postgres`. The URL has a password if that was set through this API.
    pub role: Option<String>,
    /// The default is `postgres`
    pub database: Option<String>,
    #[param(required = false, inline)]
    pub format: UrlFormat,
    /// The client's file with the authority of the routers' certificate, if they use TLS
    pub sslrootcert: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct BranchUrls {
    /// The URL for stock tools that stream WAL. Its password reads this branch's WAL and takes its base
    /// backups, and does nothing else.
    pub wal: String,
    /// The URL of the primary. It is null if the controller has no `--router-address`.
    pub write: Option<String>,
    /// The URL of any replica, or of the primary if none is ready
    pub read: Option<String>,
}

#[derive(Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Password {
    /// The default role is `postgres`
    pub role: Option<String>,
    /// The default is a random password
    pub password: Option<String>,
}

#[derive(Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct CreateRole {
    pub name: String,
    /// Without this, a new role gets a random password, and one that exists keeps its own
    pub password: Option<String>,
}

#[derive(Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct CreateDatabase {
    pub name: String,
    /// The default is `postgres`
    pub owner: Option<String>,
}

/// A way into a branch.
#[derive(Clone, Serialize, Deserialize, ToSchema)]
pub struct Login {
    pub role: String,
    pub database: String,
    /// It is null unless it was set through this API
    pub password: Option<String>,
    /// The URL of the primary
    pub url: Option<String>,
    /// Whether this call made the role or the database. One that exists keeps its owner.
    pub is_new: bool,
}
