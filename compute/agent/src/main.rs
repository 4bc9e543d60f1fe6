//! `flint-agent` runs the Postgres servers of one host. The README has the rules that it keeps.

mod access;
mod altered;
mod build;
mod compute;
mod config;
mod data_dir;
mod delay;
mod disk_users;
mod epochs;
mod file_settings;
mod health;
mod history;
mod host;
mod launch;
mod layout;
mod leftovers;
mod limits;
mod log;
mod node_map;
mod offline;
mod orders;
mod outage;
mod page_servers;
mod reach;
mod registry;
mod reload;
mod report;
mod routes;
mod run;
mod sandbox;
mod settings_check;
mod storage;
mod unlogged;
mod warm;
mod watch;

use std::net::{IpAddr, Ipv4Addr};
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;

use flint_client::{Client, RegistrationSettings};
use flint_host::{DirLock, ExtensionPaths, PgSettings};
use flint_proto::agent_api::{ComputeStatus, StopQuery};
use flint_proto::node_api::{NodeKind, Registration};
use flint_service::{Shutdown, Token, tls};
use futures_util::future::join_all;

use crate::host::Host;
use crate::layout::Layout;
use crate::limits::{LimitSettings, Limiter};
use crate::registry::Registry;
use crate::run::Run;
use crate::sandbox::{Sandbox, SandboxSettings};

/// Runs the Postgres servers of one host. They keep running when the agent stops.
#[derive(Debug, clap::Parser)]
#[command(name = "flint-agent", version)]
struct Settings {
    /// Where the agent keeps its computes and their logs
    #[arg(long)]
    dir: PathBuf,
    /// The token that `flint node token` prints for this agent
    #[arg(long)]
    token_file: PathBuf,
    /// The address of the HTTP API
    #[arg(long, default_value = "127.0.0.1:7430")]
    listen_http: String,
    /// The IP address on which computes take SQL connections
    #[arg(long, default_value_t = Ipv4Addr::LOCALHOST.into())]
    listen_sql: IpAddr,
    /// Makes SQL connections use TLS: a folder with tls.crt and tls.key
    #[arg(long, value_name = "FOLDER")]
    sql_tls: Option<String>,
    /// Stop the computes with the agent, as a container needs
    #[arg(long)]
    stop_computes: bool,
    #[command(flatten)]
    sandbox: SandboxSettings,
    #[command(flatten)]
    limits: LimitSettings,
    #[command(flatten)]
    postgres: PgSettings,
    #[command(flatten)]
    extensions: ExtensionPaths,
    #[command(flatten)]
    registration: RegistrationSettings,
}

fn main() -> ExitCode {
    match std::env::args_os().nth(1).unwrap_or_default().to_str() {
        Some("offline") => offline::main(),
        Some(access::signer::SUBCOMMAND) => access::signer::main(),
        _ => flint_service::main(serve),
    }
}

async fn serve(settings: Settings, shutdown: Shutdown) -> anyhow::Result<()> {
    let _lock = DirLock::acquire(&settings.dir)?;
    flint_service::term::keep_in(&settings.dir)?;
    let listener = flint_service::bind(&settings.listen_http).await?;
    let postgres = settings.postgres.open(&settings.dir)?.with_extensions(settings.extensions)?;
    let sql_tls = tls::chosen(&settings.sql_tls);
    let identity = sql_tls.map(tls::Identity::load).transpose()?;
    let data_root = postgres.work_dir(&settings.dir, layout::DATA)?;
    let private = [&*data_root, &settings.dir, &settings.token_file];
    let tls_folders = sql_tls.into_iter().chain(tls::services().map(|it| &*it.folder));
    let keys = Vec::from_iter(tls_folders.map(|folder| folder.join(tls::KEY)));
    let sandbox = Sandbox::open(settings.sandbox, &postgres, private, &keys).await?;
    let host = Arc::new(Host {
        layout: Layout(settings.dir.clone()),
        data_root,
        sandbox,
        reach: Default::default(),
        postgres,
        // Each call to storage carries the credential of the compute that it is for.
        client: Client::new(Token::random()),
        token_file: settings.token_file.clone(),
        token: Default::default(),
        limiter: Limiter::open(settings.limits, &settings.dir)?,
        listen_sql: settings.listen_sql,
        sql_tls: identity,
    });

    let survivors = Run::load_survivors(&host.layout, host.postgres.dir()).await?;
    let in_use = Vec::from_iter(survivors.iter().filter_map(|run| run.status().dir));
    leftovers::clear_strays(host.postgres.dir(), &host.data_root, &in_use).await;
    survivors.iter().for_each(|run| limits::resume(run.postmaster));
    access::certificates::adopt(&host, &survivors);
    let registry = Registry::new(host, survivors);
    watch::start(&registry);
    let node =
        Registration::new(settings.registration.address(listener.local_addr()?)?, NodeKind::Agent);
    settings.registration.start(&settings.dir, settings.token_file, node)?;
    let routes = routes::router(registry.clone());
    flint_service::http::serve(listener, routes, Arc::new(registry.clone()), shutdown).await?;
    limits::end_pauses();
    if settings.stop_computes {
        let stop = |status: ComputeStatus| registry.stop(status.key, StopQuery::default());
        let outcomes = join_all(registry.list().into_iter().map(stop)).await;
        outcomes.into_iter().collect::<Result<(), _>>()?;
    }
    Ok(())
}
