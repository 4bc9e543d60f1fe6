//! What all the computes of an agent share.

use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::OnceLock;

use flint_client::Client;
use flint_host::PgInstall;
use flint_service::{Token, tls};

use crate::layout::Layout;
use crate::limits::Limiter;
use crate::reach::Reach;
use crate::sandbox::Sandbox;

pub struct Host {
    pub layout: Layout,
    /// The folder that has the data directories.
    pub data_root: PathBuf,
    pub postgres: PgInstall,
    pub client: Client,
    /// The file with the token that the controller shows to this agent.
    pub token_file: PathBuf,
    /// An agent can start before that file exists.
    pub token: OnceLock<Token>,
    pub sandbox: Sandbox,
    pub reach: Reach,
    pub limiter: Limiter,
    pub listen_sql: IpAddr,
    /// The certificate and key for SQL connections, if they use TLS.
    pub sql_tls: Option<tls::Identity>,
}
