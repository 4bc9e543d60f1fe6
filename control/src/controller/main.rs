//! `flint-controller`: keeps what should be running, and has the agents make it so.

mod access;
mod agents;
mod backup;
mod branches;
mod claims;
mod describe;
mod endpoints;
mod export;
mod failover;
mod first_state;
mod first_tenant;
mod host_check;
mod initdb;
mod nodes;
mod passwords;
mod points;
mod promotion;
mod reconcile;
mod replicas;
mod restore;
mod retention;
mod routes;
mod settings;
mod stock_readers;
mod storage;
mod store;
mod tenants;

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use flint_client::Client;
use flint_control::backups::Shape;
use flint_host::{DirLock, PgSettings};
use flint_objects::{ObjectSettings, Objects};
use flint_proto::agent_api::{ComputeKey, Name};
use flint_proto::storage_nodes::AddressLists as Storage;
use flint_proto::{BranchId, TenantId};
use flint_service::{Shutdown, Token, tls};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;

use crate::access::FileToken;
use crate::agents::Agents;
use crate::claims::Claims;
use crate::initdb::Initdb;
use crate::nodes::check_address as address;
use crate::reconcile::Retries;
use crate::retention::{Holds, Pins};
use crate::store::Store;

/// Keeps tenants, branches and endpoints, and serves the management API.
#[derive(Debug, clap::Parser)]
#[command(name = "flint-controller", version)]
struct Settings {
    /// Where the controller keeps its database
    #[arg(long)]
    dir: PathBuf,
    /// An admin token of the API; generated if the file is missing, and read for each request
    #[arg(long)]
    token_file: PathBuf,
    /// The token of the safekeepers, page servers and agents; generated if the file is missing
    #[arg(long)]
    storage_token_file: PathBuf,
    /// The address of the management API
    #[arg(long, default_value = "127.0.0.1:7400")]
    listen_http: String,
    /// Makes the API use TLS: a folder with tls.crt and tls.key
    #[arg(long, value_name = "FOLDER")]
    api_tls: Option<String>,
    /// Each safekeeper's HTTP address
    #[arg(long, required = true, value_name = "HOST:PORT", value_parser = address)]
    safekeeper_http: Vec<String>,
    /// Each safekeeper's push address
    #[arg(long, required = true, value_name = "HOST:PORT", value_parser = address)]
    safekeeper_push: Vec<String>,
    /// Each safekeeper's replication address
    #[arg(long, required = true, value_name = "HOST:PORT", value_parser = address)]
    safekeeper_replication: Vec<String>,
    /// Each page server's HTTP address
    #[arg(long, required = true, value_name = "HOST:PORT", value_parser = address)]
    pageserver_http: Vec<String>,
    /// Each page server's page address
    #[arg(long, required = true, value_name = "HOST:PORT", value_parser = address)]
    pageserver_pages: Vec<String>,
    /// Each agent's name and HTTP address; its endpoints' URLs have the same host
    #[arg(long, value_name = "NAME=HOST:PORT", value_parser = agent)]
    agent: Vec<(Name, String)>,
    /// A DNS name with the addresses of agents, each of which becomes a node
    #[arg(long, value_name = "HOST:PORT", value_parser = address)]
    find_agents: Vec<String>,
    /// The first time, make tenant "default" with a primary and a replica
    #[arg(long)]
    first_tenant: bool,
    /// The ports for new endpoints [default: 20000-32767]
    #[arg(long, value_name = "FIRST-LAST", value_parser = port_range)]
    endpoint_ports: Option<RangeInclusive<u16>>,
    /// Replace a primary that has been missing for this long; 0 for never
    #[arg(long, default_value_t = 5)]
    failover_seconds: u32,
    #[command(flatten)]
    objects: ObjectSettings,
    #[command(flatten)]
    postgres: PgSettings,
}

fn agent(text: &str) -> anyhow::Result<(Name, String)> {
    let (name, rest) = text.split_once('=').context("write it as NAME=HOST:PORT")?;
    Ok((name.parse()?, address(rest)?))
}

fn port_range(text: &str) -> anyhow::Result<RangeInclusive<u16>> {
    let (first, last) = text.split_once('-').context("write it as FIRST-LAST")?;
    let range = first.parse()?..=last.parse()?;
    ensure!(!range.is_empty() && *range.start() > 0, "it has no usable port");
    Ok(range)
}

/// What the routes and the background loop share.
///
/// Claims are taken in the order of these fields.
pub struct Controller {
    store: Store,
    objects: Objects,
    storage: Storage,
    token: FileToken,
    api_identity: Option<tls::Identity>,
    makes_first_tenant: bool,
    storage_token: Token,
    /// Has the storage token.
    client: Client,
    agents: Agents,
    initdb: Initdb,
    retries: Retries,
    endpoint_ports: RangeInclusive<u16>,
    pins: Pins,
    holds: Holds,
    changing_nodes: tokio::sync::Mutex<()>,
    changing_tenant: Claims<Name>,
    changing_replicas: Claims<BranchId>,
    changing_password: Claims<BranchId>,
    /// Held while a branch's replicas and readers get its settings, one after the other.
    spreading_settings: Claims<BranchId>,
    /// Held from reading an endpoint's row until its agent and the row agree again.
    changing_endpoint: Claims<ComputeKey>,
    /// Held from checking that a branch has no primary until the new one is recorded.
    starting_primary: Claims<BranchId>,
    /// Held while a tenant or a branch is put into storage, or purged from it.
    filling_storage: Claims<TenantId>,
    /// Shared from checking that a branch exists until a page server has attached it.
    attaching: tokio::sync::RwLock<()>,
    /// The ports of new endpoints that are not recorded yet.
    new_ports: Claims<u16>,
}

async fn run(settings: Settings, shutdown: Shutdown) -> anyhow::Result<()> {
    let _lock = DirLock::acquire(&settings.dir)?;
    Token::load_or_create(&settings.token_file)?;
    let api_identity = tls::chosen(&settings.api_tls).map(tls::Identity::load).transpose()?;
    let storage_token = Token::load_or_create(&settings.storage_token_file)?;
    let client = Client::new(storage_token.clone());
    let listener = flint_service::bind(&settings.listen_http).await?;
    let database = settings.dir.join("controller.db");
    let objects = Objects::open(&settings.objects.object_store, !database.exists())?;
    let agents: Vec<_> = settings.agent.iter().map(|(name, _)| name.clone()).collect();
    let shape = Shape {
        safekeepers: settings.safekeeper_http.len(),
        pageservers: settings.pageserver_http.len(),
        agents: agents.len(),
        service_tls: tls::services().is_some(),
        api_tls: api_identity.is_some(),
    };
    let prepare = backup::prepare(&objects, &database, &agents, shape);
    let Some(()) = shutdown.run_until_cancelled(prepare).await.transpose()? else { return Ok(()) };
    let store = Store::open(&database)?;
    let agents_expected = agents.len() + settings.find_agents.len();
    let controller = Arc::new(Controller {
        agents: Agents::new(client.clone(), settings.agent, store.nodes()?),
        store,
        objects,
        storage: Storage {
            safekeeper_http: settings.safekeeper_http,
            safekeeper_push: settings.safekeeper_push,
            safekeeper_replication: settings.safekeeper_replication,
            pageserver_http: settings.pageserver_http,
            pageserver_pages: settings.pageserver_pages,
        },
        token: FileToken(settings.token_file),
        api_identity,
        makes_first_tenant: settings.first_tenant,
        storage_token,
        client,
        initdb: Initdb::new(settings.postgres.open(&settings.dir)?, &settings.dir)?,
        retries: Retries::default(),
        endpoint_ports: settings.endpoint_ports.unwrap_or(flint_control::ports::ENDPOINT_PORTS),
        pins: Pins::default(),
        holds: Holds::default(),
        changing_nodes: Default::default(),
        changing_tenant: Claims::default(),
        changing_replicas: Claims::default(),
        changing_password: Claims::default(),
        attaching: Default::default(),
        filling_storage: Claims::default(),
        spreading_settings: Claims::default(),
        changing_endpoint: Claims::default(),
        starting_primary: Claims::default(),
        new_ports: Claims::default(),
    });
    let spawn = |work: BoxFuture<'static, ()>| {
        tokio::spawn(shutdown.clone().run_until_cancelled_owned(work))
    };
    spawn(reconcile::forever(controller.clone()).boxed());
    spawn(retention::forever(controller.clone()).boxed());
    spawn(replicas::forever(controller.clone()).boxed());
    spawn(stock_readers::forever(controller.clone()).boxed());
    if settings.failover_seconds > 0 {
        let patience = Duration::from_secs(settings.failover_seconds.into());
        spawn(failover::forever(controller.clone(), patience).boxed());
    }
    for service in settings.find_agents {
        spawn(nodes::keep_finding(controller.clone(), service).boxed());
    }
    if settings.first_tenant {
        spawn(first_tenant::make(controller.clone(), agents_expected).boxed());
    }
    let (routes, stopped) = (routes::router(controller.clone()), Shutdown::new());
    let serve = async {
        let _at_the_end = stopped.drop_guard_ref();
        flint_service::http::serve(listener, routes, controller.clone(), shutdown).await
    };
    tokio::join!(serve, backup::follow_changes(&controller, shape, &stopped)).0
}

fn main() -> std::process::ExitCode {
    flint_service::main(run)
}
