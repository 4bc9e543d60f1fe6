//! The page server: turns WAL into pages. `README.md` has the design.

mod access;
mod backup;
mod branch;
mod branches;
mod bundle;
mod changes;
mod collect;
mod connections;
mod disk;
mod error;
mod export;
mod fairness;
mod first_state;
mod health;
mod heap_hints;
mod http;
mod ingest;
mod kept;
mod page_service;
mod pages;
mod panics;
mod position;
pub mod redo;
mod server;
mod slru;
mod state;
mod store;
mod stored_bytes;
mod table;

use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use flint_host::{DirLock, PgSettings, SpaceSettings};
use flint_objects::{ObjectSettings, Objects};
use flint_service::{Shutdown, Token, bind};

use crate::backup::Uploader;
use crate::branches::Branches;
use crate::collect::Collector;
use crate::connections::Connections;
use crate::disk::DiskWatch;
use crate::fairness::Tenants;
use crate::first_state::FirstStates;
use crate::health::Health;
use crate::ingest::Ingest;
use crate::page_service::PageService;
use crate::pages::Pages;
use crate::redo::RedoPool;
use crate::server::Server;
use crate::store::Store;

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
    /// The time between uploads to the object store
    #[arg(long, default_value_t = 60, value_parser = clap::value_parser!(u32).range(1..))]
    upload_seconds: u32,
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
    let token = Token::load_or_create(&settings.token_file)?;
    let http_listener = bind(&settings.listen_http).await?;
    let page_listener = bind(&settings.listen_pages).await?;

    // `fairness` shares out the rest of the memory.
    let memory_bytes = (settings.memory_mb as usize) << 20;
    let (store_bytes, cache_bytes) = (memory_bytes / 4, memory_bytes / 16 * 7);
    let path = settings.dir.join("store");
    let id = settings.id;
    let objects = Objects::open(&settings.objects.object_store, !path.exists())?;
    let restore = shutdown.run_until_cancelled(backup::restore_if_empty(&objects, id, &path));
    let Some(()) = restore.await.transpose()? else { return Ok(End::Stopped) };
    let store = Store::open(&path, store_bytes)
        .with_context(|| format!("cannot open {}", path.display()))?;
    // RocksDB syncs what is in its folder, but not the folder's own name.
    for folder in [&settings.dir, &settings.dir.join("..")] {
        std::fs::File::open(folder)?.sync_all()?;
    }
    backup::drop_deleted_branches(&objects, &store, &path).await?;
    let store = Arc::new(store);

    let cpus = std::thread::available_parallelism().map_or(1, usize::from);
    let install = Arc::new(settings.postgres.open(&settings.dir)?);
    let redo = RedoPool::new(install, settings.redo_processes_max.map_or(cpus, usize::from));
    let pages = Arc::new(Pages::new(store.clone(), redo, cache_bytes));
    let health = Arc::new(Health::default());
    let branches = Arc::new(Branches::default());
    let tenants = Arc::new(Tenants::new(memory_bytes, cpus));

    let ingest = Arc::new(Ingest {
        server_id: id,
        token: token.clone(),
        store: store.clone(),
        pages: pages.clone(),
        shutdown: shutdown.clone(),
    });
    let collector = Collector {
        store: store.clone(),
        pages: pages.clone(),
        branches: branches.clone(),
        shutdown: shutdown.clone(),
    };
    let disk = DiskWatch {
        dir: settings.dir.clone(),
        reserve_bytes: settings.space.reserve_bytes(),
        store: store.clone(),
        branches: branches.clone(),
        tenants: tenants.clone(),
        health: health.clone(),
    };
    let page_service = Arc::new(PageService {
        token: token.clone(),
        pages: pages.clone(),
        branches: branches.clone(),
        health: health.clone(),
        connections: Connections::new(settings.connections_max),
        heap_hints: Default::default(),
    });
    let uploader = Uploader::new(store.clone(), branches.clone(), objects.clone(), id, &path);
    let server = Arc::new(Server {
        token,
        store: store.clone(),
        pages,
        branches,
        tenants,
        health: health.clone(),
        ingest,
        uploader: Arc::new(uploader.into()),
        first_states: FirstStates::new(objects, memory_bytes / 8, health.clone(), shutdown.clone()),
        tasks: Default::default(),
    });
    server.resume_all()?;
    let (tasks, interval) = (&server.tasks, Duration::from_secs(settings.upload_seconds.into()));
    tasks.spawn(collect::regularly(collector));
    tasks.spawn(server.clone().flush_regularly(shutdown.clone()));
    tasks.spawn(shutdown.clone().run_until_cancelled_owned(disk.run()));
    let uploads = backup::upload_regularly(server.uploader.clone(), interval);
    tasks.spawn(shutdown.clone().run_until_cancelled_owned(uploads));

    tracing::info!("serving pages on {}", page_listener.local_addr()?);
    let routes = http::routes(server.clone());
    let api = flint_service::http::serve(http_listener, routes, server.clone(), shutdown.clone());
    let (store_failure, served, ()) = tokio::join!(
        async {
            let _stop_the_rest = shutdown.drop_guard_ref();
            let watch = health.clone().watch(store, settings.dir.clone());
            tokio::spawn(shutdown.clone().run_until_cancelled_owned(watch)).await.ok().flatten()
        },
        async {
            let _stop_the_rest = shutdown.drop_guard_ref();
            api.await
        },
        page_service.serve(page_listener, &shutdown),
    );
    if store_failure.is_some() {
        // A task can be stuck in a write that RocksDB will never take.
        return Ok(End::StoreFailed);
    }
    server.stop().await.context("cannot flush the page store")?;
    served.map(|()| End::Stopped)
}
