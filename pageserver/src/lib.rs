//! The page server: turns WAL into pages. `README.md` has the design.

mod access;
mod attachments;
mod branch;
mod branches;
mod bundle;
mod connections;
mod disk;
mod error;
mod export;
mod fair_cache;
mod fairness;
mod first_state;
mod health;
mod heap_hints;
mod http;
mod ingest;
mod kept;
mod migration;
mod page_service;
mod pages;
mod panics;
mod position;
pub mod redo;
mod scrub;
mod server;
mod slru;
mod state;
mod store;
mod stored_branch;
mod table;
mod upload;
mod upload_state;
mod warm;

use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::Context;
use flint_client::RegistrationSettings;
use flint_host::{DirLock, PgSettings, SpaceSettings};
use flint_objects::{ObjectSettings, Objects};
use flint_proto::node_api::{NodeKind, Registration};
use flint_service::{RepeatedErrorLog, Shutdown, Token, bind};

use crate::attachments::Attachments;
use crate::branches::Branches;
use crate::connections::Connections;
use crate::disk::DiskWatch;
use crate::fairness::Tenants;
use crate::first_state::FirstStates;
use crate::health::Health;
use crate::ingest::Ingest;
use crate::page_service::PageService;
use crate::pages::Pages;
use crate::redo::RedoPool;
use crate::scrub::Scrubber;
use crate::server::Server;
use crate::store::Stores;
use crate::upload::Uploader;

/// Turns WAL into pages, and serves them to computes.
#[derive(Debug, clap::Parser)]
#[command(name = "flint-pageserver", version)]
pub struct Settings {
    /// The folder for this server's data
    #[arg(long)]
    dir: PathBuf,
    /// The file with the storage token; it is generated if missing
    #[arg(long)]
    token_file: PathBuf,
    /// The address of the HTTP API
    #[arg(long, default_value = "127.0.0.1:7420")]
    listen_http: String,
    /// The address that computes read pages from
    #[arg(long, default_value = "127.0.0.1:7421")]
    listen_pages: String,
    #[command(flatten)]
    postgres: PgSettings,
    /// This server's number among those that share the object store
    #[arg(long, default_value_t = 1)]
    id: u32,
    #[command(flatten)]
    objects: ObjectSettings,
    /// The longest time for which a tenant's changes stay on this server alone
    #[arg(long, default_value_t = 60, value_parser = clap::value_parser!(u32).range(1..))]
    upload_seconds: u32,
    /// The time between the scrubber's passes
    #[arg(long, default_value_t = 86_400, value_parser = clap::value_parser!(u32).range(1..))]
    scrub_seconds: u32,
    /// The disk space for recent changes and for the cache of the object store [default: what is free]
    #[arg(long, value_parser = clap::value_parser!(u32).range(8..))]
    disk_megabytes: Option<u32>,
    #[command(flatten)]
    space: SpaceSettings,
    /// The memory to stay within, in megabytes
    #[arg(long, default_value_t = 1024, value_parser = clap::value_parser!(u32).range(64..))]
    memory_mb: u32,
    /// The most connections on the page port; each Postgres process has one
    #[arg(long, default_value_t = 2048, value_parser = clap::value_parser!(u32).range(1..=1 << 20))]
    connections_max: u32,
    /// The most redo processes at a time [default: the number of CPUs]
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..))]
    redo_processes_max: Option<u16>,
    #[command(flatten)]
    registration: RegistrationSettings,
}

pub async fn run(settings: Settings, shutdown: Shutdown) -> anyhow::Result<()> {
    panics::install_hook();
    // The path is looked up now, before an upgrade can replace the file.
    let program = std::env::current_exe()?;
    if serve(settings, shutdown.child_token()).await? == End::Stopped || shutdown.is_cancelled() {
        return Ok(());
    }
    let error = Command::new(&program).args(std::env::args_os().skip(1)).exec();
    Err(error).with_context(|| format!("cannot run {} again", program.display()))
}

#[derive(PartialEq, Eq)]
enum End {
    Stopped,
    StoreFailed,
}

async fn serve(settings: Settings, shutdown: Shutdown) -> anyhow::Result<End> {
    let _lock = DirLock::acquire(&settings.dir)?;
    flint_service::term::keep_in(&settings.dir)?;
    let token = Token::load_or_create(&settings.token_file)?;
    let http_listener = bind(&settings.listen_http).await?;
    let page_listener = bind(&settings.listen_pages).await?;
    let address =
        |port: &tokio::net::TcpListener| settings.registration.address(port.local_addr()?);
    let kind =
        NodeKind::Pageserver { id: Some(settings.id.into()), pages: address(&page_listener)? };
    let node = Registration::new(address(&http_listener)?, kind);

    // `fairness` shares out the rest of the memory.
    let memory_bytes = (settings.memory_mb as usize) << 20;
    let limit_bytes = settings.disk_megabytes.map_or(u64::MAX, |it| u64::from(it) << 20);
    let (path, id) = (settings.dir.join("store"), settings.id);
    let objects = Objects::open(&settings.objects.object_store, !path.exists())?;
    let restore = shutdown.run_until_cancelled(migration::restore_if_empty(&objects, id, &path));
    let Some(()) = restore.await.transpose()? else { return Ok(End::Stopped) };
    let stores = Stores::open(&settings.dir, objects.clone(), memory_bytes, limit_bytes);
    let stores = Arc::new(stores.with_context(|| format!("cannot open {}", path.display()))?);
    migration::drop_deleted_branches(&objects, &stores.catalog, &path).await?;

    let cpus = std::thread::available_parallelism().map_or(1, usize::from);
    let install = Arc::new(settings.postgres.open(&settings.dir)?);
    let redo = RedoPool::new(install, settings.redo_processes_max.map_or(cpus, usize::from));
    let pages = Arc::new(Pages::new(redo, memory_bytes / 4));
    let health = Arc::new(Health::default());
    let branches = Arc::new(Branches::default());
    let tenants = Arc::new(Tenants::new(stores.clone(), memory_bytes, cpus));

    let ingest = Ingest {
        server_id: id,
        token: token.clone(),
        pages: pages.clone(),
        shutdown: shutdown.clone(),
    };
    let attachments = Arc::new(Attachments {
        branches: branches.clone(),
        tenants: tenants.clone(),
        ingest: ingest.into(),
        tasks: Default::default(),
    });
    let uploader = Arc::new(Uploader {
        server_id: id,
        interval: Duration::from_secs(settings.upload_seconds.into()),
        attachments: attachments.clone(),
        pages: pages.clone(),
        health: health.clone(),
        shutdown: shutdown.clone(),
        error_log: RepeatedErrorLog::new("upload pages").into(),
    });
    let first_states = Arc::new(FirstStates::new(objects, memory_bytes / 8, shutdown.clone()));
    let scrubber = Arc::new(Scrubber {
        uploader: uploader.clone(),
        first_states: first_states.clone(),
        repaired: 0.into(),
        lost: 0.into(),
    });
    let disk = DiskWatch {
        dir: settings.dir.clone(),
        reserve_bytes: settings.space.reserve_bytes(),
        limit_bytes,
        branches: branches.clone(),
        tenants: tenants.clone(),
        health: health.clone(),
    };
    let server = Arc::new(Server {
        token,
        pages,
        branches,
        tenants: tenants.clone(),
        health: health.clone(),
        uploader: uploader.clone(),
        scrubber: scrubber.clone(),
        first_states,
        connections: Connections::new(settings.connections_max),
    });
    let page_service = Arc::new(PageService { server: server.clone() });

    let (files, started) = (stores.files.clone(), SystemTime::now());
    tokio::task::spawn_blocking(move || files.disk.take_stock(started, |_| true));
    attachments.resume_all()?;
    let (tasks, scrub_interval) =
        (&attachments.tasks, Duration::from_secs(settings.scrub_seconds.into()));
    tasks.spawn(uploader.clone().run());
    tasks.spawn(uploader.clone().flush_regularly());
    tasks.spawn(shutdown.clone().run_until_cancelled_owned(disk.run()));
    tasks.spawn(shutdown.clone().run_until_cancelled_owned(scrubber.run(scrub_interval)));
    tasks.spawn(shutdown.clone().run_until_cancelled_owned(migration::finish(tenants, id)));

    tracing::info!("serving pages on {}", page_listener.local_addr()?);
    settings.registration.start(&settings.dir, settings.token_file, node)?;
    let routes = http::routes(server.clone());
    let api = flint_service::http::serve(http_listener, routes, server.clone(), shutdown.clone());
    let (store_failure, served, ()) = tokio::join!(
        async {
            let _stop_the_rest = shutdown.drop_guard_ref();
            let watch = health.clone().watch(stores.catalog.clone(), settings.dir.clone());
            tokio::spawn(shutdown.clone().run_until_cancelled_owned(watch)).await.ok().flatten()
        },
        async {
            let _stop_the_rest = shutdown.drop_guard_ref();
            api.await
        },
        page_service.serve(page_listener, &shutdown),
    );
    if store_failure.is_some() {
        return Ok(End::StoreFailed);
    }
    tasks.close();
    tasks.wait().await;
    // Nothing is lost by a failure, and RocksDB remembers a full disk after the space is back.
    if let Err(error) = uploader.flush_all(Duration::ZERO) {
        tracing::warn!("the next start will ingest some WAL anew: {error:#}");
    }
    served.map(|()| End::Stopped)
}
