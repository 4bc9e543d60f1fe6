//! What the leading controller runs: the fleet, its loops and the API.

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use flint_client::Client;
use flint_control::backups::Shape;
use flint_control::limits::COPIES_MAX;
use flint_host::PgSettings;
use flint_objects::Objects;
use flint_proto::agent_api::Name;
use flint_proto::node_api::NodeKind;
use flint_service::{Shutdown, Token, tls};
use futures_util::FutureExt;
use parking_lot::RwLock;

use crate::actuate::{self, Fleet};
use crate::api::Api;
use crate::clients::{AgentTokens, Agents, Controllers, Initdb, Storage};
use crate::loops::{self, reconcile};
use crate::model::urls::Front;
use crate::model::{UNDELETE_SECONDS_DEFAULT, check_address as address, default_group};
use crate::ops::nodes;
use crate::plan::nodes::Listed;
use crate::store::Store;

#[derive(Debug, clap::Args)]
#[group(id = "lead")]
pub struct Settings {
    /// The HTTP address of each safekeeper of the default group that does not register itself
    #[arg(long, value_name = "[NAME=]HOST:PORT", value_parser = node)]
    safekeeper_http: Vec<(Option<Name>, String)>,
    /// Each safekeeper's push address
    #[arg(long, value_name = "HOST:PORT", value_parser = address)]
    safekeeper_push: Vec<String>,
    /// Each safekeeper's replication address
    #[arg(long, value_name = "HOST:PORT", value_parser = address)]
    safekeeper_replication: Vec<String>,
    /// The HTTP address of each page server that does not register itself
    #[arg(long, value_name = "[NAME=]HOST:PORT", value_parser = node)]
    pageserver_http: Vec<(Option<Name>, String)>,
    /// Each page server's page address
    #[arg(long, value_name = "HOST:PORT", value_parser = address)]
    pageserver_pages: Vec<String>,
    /// Each agent's name and HTTP address; its endpoints' URLs have the same host
    #[arg(long, value_name = "NAME=HOST:PORT", value_parser = agent)]
    agent: Vec<(Name, String)>,
    /// A DNS name with the addresses of agents, each of which becomes a node
    #[arg(long, value_name = "HOST:PORT", value_parser = address)]
    find_agents: Vec<String>,
    /// Where to write the token that the agents of --find-agents share
    #[arg(long)]
    agent_token_file: Option<PathBuf>,
    /// Where clients reach the routers, which is the address in every branch's URL
    #[arg(long, value_name = "HOST:PORT", value_parser = address)]
    router_address: Option<String>,
    /// The sslmode in those URLs, if the routers use TLS
    #[arg(long, value_name = "MODE", value_parser = ["", "require", "verify-ca", "verify-full"])]
    router_sslmode: Option<String>,
    /// Where to write the token that the routers share
    #[arg(long)]
    router_token_file: Option<PathBuf>,
    /// How long a branch's load must have been low before it loses a replica
    #[arg(long, default_value_t = 30, value_parser = clap::value_parser!(u32).range(1..=86_400))]
    scale_down_seconds: u32,
    /// How long a compute's credential for storage lasts; it is renewed after an eighth of that
    #[arg(long, default_value_t = 8 * 24 * 3600, value_parser = clap::value_parser!(u32).range(8..))]
    credential_seconds: u32,
    /// The first time, make tenant "default" with a primary and a replica
    #[arg(long)]
    first_tenant: bool,
    /// The ports for new endpoints [default: 20000-32767]
    #[arg(long, value_name = "FIRST-LAST", value_parser = port_range)]
    endpoint_ports: Option<RangeInclusive<u16>>,
    /// Replace a primary that has been missing for this long; 0 for never
    #[arg(long, default_value_t = 5)]
    failover_seconds: u32,
    /// On how many page servers a tenant is, unless it sets that itself
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u32).range(1..=i64::from(COPIES_MAX)))]
    tenant_copies: u32,
    /// Give a page server's tenants to others once it has been silent for this long
    #[arg(long, default_value_t = 15, value_parser = clap::value_parser!(u32).range(1..))]
    lost_seconds: u32,
    /// The time between rounds of balancing tenants and managed replicas; 0 for never
    #[arg(long, default_value_t = 60)]
    balance_seconds: u32,
    /// How long a deleted tenant can be undeleted, before its data is removed
    #[arg(long, default_value_t = UNDELETE_SECONDS_DEFAULT)]
    undelete_seconds: u32,
    #[command(flatten)]
    postgres: PgSettings,
}

fn agent(text: &str) -> anyhow::Result<(Name, String)> {
    let (name, rest) = text.split_once('=').context("write it as NAME=HOST:PORT")?;
    Ok((name.parse()?, address(rest)?))
}

fn node(text: &str) -> anyhow::Result<(Option<Name>, String)> {
    match text.contains('=') {
        true => agent(text).map(|(name, address)| (Some(name), address)),
        false => Ok((None, address(text)?)),
    }
}

fn port_range(text: &str) -> anyhow::Result<RangeInclusive<u16>> {
    let (first, last) = text.split_once('-').context("write it as FIRST-LAST")?;
    let range = first.parse()?..=last.parse()?;
    ensure!(!range.is_empty() && *range.start() > 0, "it has no usable port");
    Ok(range)
}

impl Settings {
    fn nodes(&self) -> anyhow::Result<Vec<Listed>> {
        let (count, ports) =
            (self.safekeeper_http.len(), [&self.safekeeper_push, &self.safekeeper_replication]);
        ensure!(
            ports.iter().all(|it| it.len() == count),
            "each safekeeper needs an HTTP, a push and a replication address"
        );
        ensure!(
            self.pageserver_http.len() == self.pageserver_pages.len(),
            "each page server needs an HTTP address and a page address"
        );
        let safekeepers =
            ports[0].iter().cloned().zip(ports[1].clone()).map(|(push, replication)| {
                NodeKind::Safekeeper { id: None, group: default_group(), push, replication }
            });
        let pageservers = self
            .pageserver_pages
            .iter()
            .cloned()
            .map(|pages| NodeKind::Pageserver { id: None, pages });
        let addresses = self.safekeeper_http.iter().chain(&self.pageserver_http).cloned();
        let storage = addresses
            .zip(safekeepers.chain(pageservers))
            .map(|((name, http), kind)| (name, http, kind));
        let agents =
            self.agent.iter().cloned().map(|(name, http)| (Some(name), http, NodeKind::Agent));
        Ok(storage.chain(agents).collect())
    }

    pub fn agents(&self) -> Vec<Name> {
        self.agent.iter().map(|(name, _)| name.clone()).collect()
    }
}

/// The services that `flint up` would bring back. The caller counts the controllers.
pub fn shape(api: &Api) -> Shape {
    let count = |role| api.fleet.layout().in_use().filter(|it| it.kind.role() == role).count();
    Shape {
        safekeepers: count("safekeeper"),
        pageservers: count("pageserver"),
        agents: count("agent"),
        service_tls: tls::services().is_some(),
        api_tls: api.identity.is_some(),
        controllers: 1,
    }
}

/// What a controller has whether it leads or not.
pub struct Own {
    pub dir: PathBuf,
    pub token_file: PathBuf,
    pub identity: Option<tls::Identity>,
    pub storage_token: Token,
    pub controllers: Controllers,
}

/// Starts the loops, which run until `shutdown`.
pub fn start(
    settings: Settings,
    Own { dir, token_file, identity, storage_token, controllers }: Own,
    store: Store,
    objects: Objects,
    shutdown: &Shutdown,
) -> anyhow::Result<Arc<Api>> {
    let (listed, layout) = (settings.nodes()?, Arc::new(RwLock::new(store.layout()?)));
    let client = Client::new(storage_token.clone());
    // Each call to an agent carries that agent's own token.
    let agent_client = Client::for_agents(Token::random())?;
    let shared = (!settings.find_agents.is_empty()).then(|| storage_token.for_agent("*"));
    let for_routers = Some(storage_token.for_routers()).zip(settings.router_token_file);
    let for_agents = shared.clone().zip(settings.agent_token_file);
    let token_files = Vec::from_iter(for_agents.into_iter().chain(for_routers));
    token_files.iter().try_for_each(|(token, file)| token.save(file))?;
    let tokens = AgentTokens { storage_token: storage_token.clone(), shared };
    let agents_expected = settings.agent.len() + settings.find_agents.len();
    let fleet = Arc::new(Fleet {
        agents: Agents::new(agent_client, tokens, layout.clone()),
        storage: Storage { client, layout, objects, silent: Default::default() },
        controllers,
        routers: Default::default(),
        initdb: Initdb::new(settings.postgres.open(&dir)?, &dir)?,
        store,
        storage_token,
        credential_life: Duration::from_secs(settings.credential_seconds.into()),
        endpoint_ports: settings.endpoint_ports.unwrap_or(flint_control::ports::ENDPOINT_PORTS),
        default_copies: settings.tenant_copies,
        lost_after: Duration::from_secs(settings.lost_seconds.into()),
        undelete_seconds: settings.undelete_seconds,
        weights: Default::default(),
        registered: Default::default(),
        locks: Default::default(),
        pins: Default::default(),
        retries: Default::default(),
        meter: Default::default(),
        relays: Default::default(),
        route_sources: Default::default(),
        new_endpoints: Default::default(),
        page_lists: Default::default(),
        backups: Default::default(),
    });
    nodes::apply_settings(&fleet, listed)?;
    // A router takes its first answer for all the routes that there are.
    actuate::routing::publish(&fleet)?;
    let sslmode = settings.router_sslmode.filter(|mode| !mode.is_empty());
    let api = Arc::new(Api {
        fleet: fleet.clone(),
        holds: Arc::default(),
        token_file,
        identity,
        front: settings.router_address.map(|address| Front { address, sslmode }),
        makes_first_tenant: settings.first_tenant,
        requests: Default::default(),
    });

    let spawn = |work| tokio::spawn(shutdown.clone().run_until_cancelled_owned(work));
    spawn(reconcile::keep_computes(fleet.clone()).boxed());
    spawn(reconcile::keep_purging(fleet.clone()).boxed());
    spawn(reconcile::keep_restoring(fleet.clone()).boxed());
    spawn(loops::retention::forever(fleet.clone(), api.holds.clone()).boxed());
    spawn(loops::deleted_tenants::forever(fleet.clone()).boxed());
    spawn(loops::events::forever(fleet.clone()).boxed());
    spawn(loops::expiry::forever(fleet.clone()).boxed());
    spawn(loops::following::forever(fleet.clone()).boxed());
    spawn(loops::replicas::forever(fleet.clone()).boxed());
    spawn(loops::routes::forever(fleet.clone()).boxed());
    spawn(loops::scaling::forever(fleet.clone(), settings.scale_down_seconds).boxed());
    spawn(loops::secrets::forever(fleet.clone(), token_files).boxed());
    spawn(loops::suspension::forever(fleet.clone()).boxed());
    spawn(loops::stock_readers::forever(fleet.clone()).boxed());
    spawn(loops::usage::forever(fleet.clone()).boxed());
    spawn(loops::attachments::forever(fleet.clone()).boxed());
    spawn(loops::nodes::forever(fleet.clone()).boxed());
    spawn(loops::placement::keep_repairing(fleet.clone()).boxed());
    if settings.balance_seconds > 0 {
        let interval = Duration::from_secs(settings.balance_seconds.into());
        spawn(loops::placement::keep_balancing(fleet.clone(), interval).boxed());
    }
    if settings.failover_seconds > 0 {
        let patience = Duration::from_secs(settings.failover_seconds.into());
        spawn(loops::failover::forever(fleet.clone(), patience).boxed());
    }
    for service in settings.find_agents {
        spawn(loops::discovery::forever(fleet.clone(), service).boxed());
    }
    if settings.first_tenant {
        spawn(loops::first_tenant::make(fleet.clone(), agents_expected).boxed());
    }
    Ok(api)
}
