//! `flint-controller`: keeps what should be running, and has the agents make it so.
//!
//! The README describes its layers.

mod actuate;
mod api;
mod clients;
mod loops;
mod model;
mod ops;
mod plan;
mod store;

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use flint_client::Client;
use flint_control::backups::Shape;
use flint_host::{DirLock, PgSettings};
use flint_objects::{ObjectSettings, Objects};
use flint_proto::agent_api::Name;
use flint_proto::storage_nodes::AddressLists;
use flint_service::{Shutdown, Token, tls};
use futures_util::FutureExt;

use crate::actuate::Fleet;
use crate::api::Api;
use crate::clients::{AgentTokens, Agents, Initdb, Storage};
use crate::loops::reconcile;
use crate::model::urls::Front;
use crate::ops::nodes::check_address as address;
use crate::store::{Keys, Store, backup};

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
    /// The token of the safekeepers and page servers; generated if the file is missing
    #[arg(long)]
    storage_token_file: PathBuf,
    /// The key that encrypts the stored passwords; generated if the file is missing
    /// [default: password-key, beside the storage token's file]
    #[arg(long)]
    password_key_file: Option<PathBuf>,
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

async fn run(settings: Settings, shutdown: Shutdown) -> anyhow::Result<()> {
    let lists = AddressLists {
        safekeeper_http: settings.safekeeper_http,
        safekeeper_push: settings.safekeeper_push,
        safekeeper_replication: settings.safekeeper_replication,
        pageserver_http: settings.pageserver_http,
        pageserver_pages: settings.pageserver_pages,
    };
    let nodes: flint_proto::agent_api::Storage = lists.try_into().map_err(anyhow::Error::msg)?;
    let _lock = DirLock::acquire(&settings.dir)?;
    Token::load_or_create(&settings.token_file)?;
    let identity = tls::chosen(&settings.api_tls).map(tls::Identity::load).transpose()?;
    let storage_token = Token::load_or_create(&settings.storage_token_file)?;
    let keys = Keys::load(settings.password_key_file.as_deref(), &settings.storage_token_file)?;
    let client = Client::new(storage_token.clone());
    // Each call to an agent carries that agent's own token.
    let agent_client = Client::for_agents(Token::random())?;
    let shared = (!settings.find_agents.is_empty()).then(|| storage_token.for_agent("*"));
    if let Some((token, file)) = shared.as_ref().zip(settings.agent_token_file) {
        token.save(&file)?;
    }
    settings.router_token_file.map(|file| storage_token.for_routers().save(&file)).transpose()?;
    let tokens = AgentTokens { storage_token: storage_token.clone(), shared };
    let listener = flint_service::bind(&settings.listen_http).await?;
    let database = settings.dir.join("controller.db");
    let objects = Objects::open(&settings.objects.object_store, !database.exists())?;
    let agents: Vec<_> = settings.agent.iter().map(|(name, _)| name.clone()).collect();
    let shape = Shape {
        safekeepers: nodes.safekeepers.len(),
        pageservers: nodes.pageservers.len(),
        agents: agents.len(),
        service_tls: tls::services().is_some(),
        api_tls: identity.is_some(),
    };
    let prepare = backup::prepare(&objects, (&database, &keys), &agents, shape);
    let Some(()) = shutdown.run_until_cancelled(prepare).await.transpose()? else { return Ok(()) };
    let store = Store::open(&database, &keys)?;
    let agents_expected = agents.len() + settings.find_agents.len();
    let fleet = Arc::new(Fleet {
        agents: Agents::new(agent_client, tokens, settings.agent, store.nodes()?),
        storage: Storage::new(&client, nodes, objects),
        routers: Default::default(),
        initdb: Initdb::new(settings.postgres.open(&settings.dir)?, &settings.dir)?,
        store,
        storage_token,
        credential_life: Duration::from_secs(settings.credential_seconds.into()),
        endpoint_ports: settings.endpoint_ports.unwrap_or(flint_control::ports::ENDPOINT_PORTS),
        locks: Default::default(),
        pins: Default::default(),
        retries: Default::default(),
        meter: Default::default(),
        route_sources: Default::default(),
        new_endpoints: Default::default(),
        page_lists: Default::default(),
    });
    // A router takes its first answer for all the routes that there are.
    actuate::routing::publish(&fleet)?;
    let sslmode = settings.router_sslmode.filter(|mode| !mode.is_empty());
    let api = Arc::new(Api {
        fleet: fleet.clone(),
        holds: Arc::default(),
        token_file: settings.token_file,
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
    spawn(loops::replicas::forever(fleet.clone()).boxed());
    spawn(loops::routes::forever(fleet.clone()).boxed());
    spawn(loops::scaling::forever(fleet.clone(), settings.scale_down_seconds).boxed());
    spawn(loops::suspension::forever(fleet.clone()).boxed());
    spawn(loops::stock_readers::forever(fleet.clone()).boxed());
    spawn(loops::usage::forever(fleet.clone()).boxed());
    for server in &fleet.storage.pageservers {
        spawn(reconcile::keep_attached(fleet.clone(), server.clone()).boxed());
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
    let stopped = Shutdown::new();
    let serve = async {
        let _at_the_end = stopped.drop_guard_ref();
        flint_service::http::serve(listener, api::router(api.clone()), api, shutdown).await
    };
    let back_up = backup::follow_changes(&fleet.store, &fleet.storage.objects, shape, &stopped);
    tokio::join!(serve, back_up).0
}

fn main() -> std::process::ExitCode {
    flint_service::main(run)
}
