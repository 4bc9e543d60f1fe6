//! A service's side of [`flint_proto::node_api`].

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::Context;
use flint_proto::agent_api::Name;
use flint_proto::base_backup;
use flint_proto::credential::Credential;
use flint_proto::node_api::{NodeKind, Registration, STORAGE_NAME};
use flint_service::{RepeatedErrorLog, Token, tls};
use reqwest::Method;

use crate::call::{Call, Client, Server};
use crate::controllers::parse_origin;

/// The controllers that this service has learnt of.
const CONTROLLERS_FILE: &str = "controllers.json";
const RETRY_PAUSE_MIN: Duration = Duration::from_millis(20);
/// A controller that has lost a registration gets it again within this time.
const INTERVAL: Duration = Duration::from_secs(5);
/// Services start in any order, so a controller that is away is reported only after this long.
const QUIET_TIME: Duration = Duration::from_secs(60);

#[derive(Debug, clap::Args)]
pub struct RegistrationSettings {
    /// The origin of each controller, such as http://127.0.0.1:7400; with one, this service registers itself
    #[arg(long, value_name = "URL", value_parser = parse_origin)]
    controller: Vec<String>,
    /// The authority that signed the controllers' certificate [default: the machine's]
    #[arg(long, value_name = "FILE")]
    ca_file: Option<String>,
    /// Its name among the nodes [default: ROLE-ID, or for an agent the host's name]
    #[arg(long)]
    name: Option<Name>,
    /// The rack or availability zone that it is in
    #[arg(long)]
    zone: Option<Name>,
    /// The host name or IP address at which the others reach it [default: the one it listens on, or else the host's name]
    #[arg(long, value_name = "HOST")]
    advertise_host: Option<String>,
}

#[derive(Clone)]
pub struct ControllerAccess {
    client: Client,
    origins: Vec<String>,
    file: PathBuf,
}

impl ControllerAccess {
    fn with_token(&self, token: Token) -> Server {
        self.client.with_token(token).any_of(&self.origins).remembering(self.file.clone())
    }

    /// The answer is for [`Call::download`].
    pub fn base_backup(&self, password: &Credential, request: &base_backup::Request) -> Call<()> {
        self.with_token(password.into()).call(Method::GET, base_backup::PATH).query(request)
    }
}

impl RegistrationSettings {
    /// The address at which the others reach a port that listens on `local`.
    pub fn address(&self, local: SocketAddr) -> anyhow::Result<String> {
        let host = match self.advertise_host.clone() {
            Some(host) if host.contains(':') && !host.starts_with('[') => format!("[{host}]"),
            Some(host) => host,
            None if local.ip().is_unspecified() => dns_lookup::get_hostname()?,
            None => return Ok(local.to_string()),
        };
        Ok(format!("{host}:{}", local.port()))
    }

    /// Returns a way to call the controllers with any token, if there are any. It has connections
    /// of its own, which run on the runtime of their first call.
    pub fn controllers(&self, dir: &Path) -> anyhow::Result<Option<ControllerAccess>> {
        let Some(first) = self.controller.first() else {
            return Ok(None);
        };
        let client = Client::for_api(first, Token::random(), tls::chosen(&self.ca_file))?;
        let (origins, file) = (self.controller.clone(), dir.join(CONTROLLERS_FILE));
        Ok(Some(ControllerAccess { client, origins, file }))
    }

    /// Keeps the service registered for as long as it runs, if there is a controller to tell.
    /// `node` is given without its zone.
    pub fn start(self, dir: &Path, token_file: PathBuf, node: Registration) -> anyhow::Result<()> {
        let Some(controllers) = self.controllers(dir)? else {
            return Ok(());
        };
        let default = match node.kind.id() {
            Some(id) => format!("{}-{id}", node.kind.role()),
            None => dns_lookup::get_hostname()?.split('.').take(1).collect(),
        };
        let name = self.name.map_or_else(|| default.parse(), Ok).context("give it a --name")?;
        let (path, node) = (format!("/node/{name}"), Registration { zone: self.zone, ..node });
        tokio::spawn(async move {
            let (mut error_log, started) = (RepeatedErrorLog::new("register"), Instant::now());
            // An agent can be given its token after it has started.
            let token = loop {
                match Token::load(&token_file) {
                    Ok(own) if node.kind == NodeKind::Agent => break own,
                    Ok(storage) => break storage.for_agent(STORAGE_NAME),
                    Err(_) => tokio::time::sleep(INTERVAL / 10).await,
                }
            };
            let (controller, mut is_known) = (controllers.with_token(token), false);
            loop {
                match controller.call(Method::PUT, &path).json(&node).timeout(INTERVAL).await {
                    // Nothing depends on a repetition.
                    Err(error)
                        if error.is_transient() && (is_known || started.elapsed() < QUIET_TIME) => {
                    }
                    outcome => is_known = error_log.note(outcome).is_some(),
                }
                let pause = (started.elapsed() / 8).clamp(RETRY_PAUSE_MIN, INTERVAL);
                tokio::time::sleep(if is_known { INTERVAL } else { pause }).await;
            }
        });
        Ok(())
    }
}
