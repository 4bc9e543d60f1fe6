//! `flint-router`: the one address of every branch. The README has the rules that it keeps.

mod cancel;
mod dial;
mod fence;
mod follow;
mod front;
mod login;
mod peer;
mod pool;
mod quota;
mod relay;
mod search;
mod server;
mod session;
mod shared;
mod sharing;
mod startup;
mod statements;
mod table;
mod wire;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use flint_client::{Client, Controller, parse_origin};
use flint_host::{DirLock, descriptors};
use flint_proto::agent_api::Name;
use flint_service::accept::Acceptor;
use flint_service::{Shutdown, Token, tls};
use tokio::net::{TcpSocket, UdpSocket};
use tokio::sync::watch;

use crate::dial::Dialer;
use crate::quota::Quota;
use crate::shared::Router;
use crate::table::Table;
use crate::wire::sqlstate::{OVER_LIMIT, TOO_MANY_CONNECTIONS};

const ROUTES_FILE: &str = "routes.json";
const CONTROLLERS_FILE: &str = "controllers.json";
const BACKLOG: u32 = 4096;
/// Room for clients that have not named a branch, so that one past a limit can be told which.
const STRANGERS_MIN: u32 = 256;
const MEMORY_KILOBYTES_MAX: usize = 2 << 20;

/// Takes SQL connections for every branch, and passes each to a server that can serve it.
#[derive(Debug, clap::Parser)]
#[command(name = "flint-router", version)]
struct Settings {
    /// Where the router keeps a copy of its routes, to start while the controller is down
    #[arg(long)]
    dir: PathBuf,
    /// The token that `flint token router` prints
    #[arg(long)]
    token_file: PathBuf,
    /// The origin of a controller, such as http://127.0.0.1:7400; it learns of the others
    #[arg(long, required = true, value_name = "URL", value_delimiter = ',', value_parser = parse_origin)]
    controller: Vec<String>,
    /// The authority that signed the controller's certificate [default: the machine's]
    #[arg(long, value_name = "FILE")]
    ca_file: Option<String>,
    /// The address for SQL connections
    #[arg(long, default_value = "127.0.0.1:5432")]
    listen_sql: SocketAddr,
    /// Let other routers of this user listen there too; the kernel spreads the clients
    #[arg(long)]
    share_port: bool,
    /// The address of the HTTP API, which the other routers must reach
    #[arg(long, default_value = "127.0.0.1:7440")]
    listen_http: String,
    /// Its name among the nodes [default: router-HOSTNAME]
    #[arg(long)]
    name: Option<Name>,
    /// Makes SQL connections use TLS, from clients and to computes: a folder with tls.crt and tls.key
    #[arg(long, value_name = "FOLDER")]
    sql_tls: Option<String>,
    /// How many clients it takes in all, if the limit on open files allows
    #[arg(long, default_value_t = 50_000, value_parser = clap::value_parser!(u32).range(1..=1 << 24))]
    router_connections: u32,
    /// How many clients it takes for one tenant
    #[arg(long, default_value_t = 10_000)]
    router_tenant_connections: u32,
}

fn main() -> ExitCode {
    flint_service::main(run)
}

async fn run(settings: Settings, shutdown: Shutdown) -> anyhow::Result<()> {
    let _lock = DirLock::acquire(&settings.dir)?;
    let http = flint_service::bind(&settings.listen_http).await?;
    let sql =
        bind(&settings).with_context(|| format!("cannot listen on {}", settings.listen_sql))?;
    let token = Token::load(&settings.token_file)?;
    let (origin, sql_tls) = (&settings.controller[0], tls::chosen(&settings.sql_tls));
    let controller = Client::for_api(origin, token.clone(), tls::chosen(&settings.ca_file))?;

    let for_clients = descriptors::share("clients", settings.router_connections + STRANGERS_MIN, 5);
    let clients = for_clients
        .saturating_sub(STRANGERS_MIN)
        .max(for_clients / 2)
        .min(settings.router_connections);
    let servers = descriptors::share("connections to computes", for_clients, 2) as usize;
    let sockets = Quota::new("connections to computes", TOO_MANY_CONNECTIONS, servers, servers / 2);
    let tenant_clients = settings.router_tenant_connections as usize;
    let (file, mut table) = (settings.dir.join(ROUTES_FILE), Table::default());
    follow::load(&file)?.map(|saved| table.apply(saved));
    let router = Arc::new(Router {
        address: reachable(http.local_addr()?, &table, origin).await?.to_string(),
        controller: Controller(
            controller
                .any_of(&settings.controller)
                .remembering(settings.dir.join(CONTROLLERS_FILE)),
        ),
        peers: Client::for_agents(token.clone())?,
        identity: sql_tls.map(|it| tls::Identity::load_for(it, dial::ALPN)).transpose()?,
        dialer: Dialer::new(token.clone(), sql_tls.is_some(), sockets)?,
        token,
        table: table.into(),
        current_until: watch::Sender::new(Instant::now()),
        is_listening: false.into(),
        cancels: Default::default(),
        connections: Quota::new(
            "connections",
            TOO_MANY_CONNECTIONS,
            clients as usize,
            tenant_clients,
        ),
        memory: Quota::new(
            "kB of statements",
            OVER_LIMIT,
            MEMORY_KILOBYTES_MAX,
            MEMORY_KILOBYTES_MAX / 4,
        ),
    });

    let name = settings.name.map_or_else(name_from_host, Ok)?;
    tokio::spawn(follow::follow_controller(router.clone(), name));
    tokio::spawn(follow::follow_safekeepers(router.clone()));
    tokio::spawn(follow::keep_saving(router.clone(), file));
    tokio::spawn(follow::keep_sweeping(router.clone()));
    let serve_sql = async {
        // Until then, clients go to the other routers, and none is told that its branch is unknown.
        while router.table.lock().version.run == 0 {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        // With one thread for all connections, no message waits for a second thread to wake. To
        // use more cores, run more routers.
        let thread = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let listener = {
            let _there = thread.enter();
            sql.listen(BACKLOG).context("cannot listen for SQL")?
        };
        let serve = front::listen(
            router.clone(),
            listener,
            Acceptor::new("SQL", for_clients, 5),
            shutdown.clone(),
        );
        std::thread::Builder::new().name("sql".into()).spawn(move || thread.block_on(serve))?;
        router.is_listening.store(true, std::sync::atomic::Ordering::SeqCst);
        tracing::info!("serving SQL on {}", settings.listen_sql);
        anyhow::Ok(())
    };
    let serve_sql = async { shutdown.run_until_cancelled(serve_sql).await.unwrap_or(Ok(())) };
    let serve_http = flint_service::http::serve(
        http,
        shared::routes(router.clone()),
        router.clone(),
        shutdown.clone(),
    );
    tokio::try_join!(serve_sql, serve_http).map(drop)
}

fn bind(settings: &Settings) -> std::io::Result<TcpSocket> {
    let address = settings.listen_sql;
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.set_reuseport(settings.share_port)?;
    socket.bind(address).map(|()| socket)
}

fn name_from_host() -> anyhow::Result<Name> {
    let host = dns_lookup::get_hostname()?;
    format!("router-{:.56}", host.replace('.', "-")).parse().context("give the router a --name")
}

/// For a wildcard, this is the address from which the host would reach the other services.
async fn reachable(own: SocketAddr, table: &Table, controller: &str) -> anyhow::Result<SocketAddr> {
    if !own.ip().is_unspecified() {
        return Ok(own);
    }
    let origin: axum::http::Uri = controller.parse()?;
    let controller = format!("{}:1", origin.host().unwrap_or_default());
    // This sends nothing. A controller that is down may have no name in DNS.
    let socket = UdpSocket::bind((own.ip(), 0)).await?;
    for other in [&controller].into_iter().chain(table.groups.iter().flatten()) {
        if socket.connect(other).await.is_ok() {
            return Ok((socket.local_addr()?.ip(), own.port()).into());
        }
    }
    anyhow::bail!("cannot find a route to the controller at {origin}")
}
