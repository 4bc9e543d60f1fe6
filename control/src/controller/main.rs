//! `flint-controller`: keeps what should be running, and has the agents make it so.
//!
//! The README describes its layers.

mod actuate;
mod api;
mod clients;
mod lead;
mod loops;
mod model;
mod ops;
mod plan;
mod store;

use std::path::PathBuf;

use flint_host::DirLock;
use flint_objects::{ObjectSettings, Objects};
use flint_service::{Shutdown, Token, tls};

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
    #[command(flatten)]
    objects: ObjectSettings,
    #[command(flatten)]
    lead: lead::Settings,
}

async fn run(settings: Settings, shutdown: Shutdown) -> anyhow::Result<()> {
    let _lock = DirLock::acquire(&settings.dir)?;
    Token::load_or_create(&settings.token_file)?;
    let identity = tls::chosen(&settings.api_tls).map(tls::Identity::load).transpose()?;
    let storage_token = Token::load_or_create(&settings.storage_token_file)?;
    let keys = Keys::load(settings.password_key_file.as_deref(), &settings.storage_token_file)?;
    let listener = flint_service::bind(&settings.listen_http).await?;
    let database = settings.dir.join("controller.db");
    let objects = Objects::open(&settings.objects.object_store, !database.exists())?;
    let (agents, shape) = (settings.lead.agents(), settings.lead.shape(identity.is_some()));
    let prepare = backup::prepare(&objects, (&database, &keys), &agents, shape);
    let Some(()) = shutdown.run_until_cancelled(prepare).await.transpose()? else { return Ok(()) };
    let store = Store::open(&database, &keys)?;
    let own =
        lead::Own { dir: settings.dir, token_file: settings.token_file, identity, storage_token };
    let api = lead::start(settings.lead, own, store, objects, &shutdown)?;
    let fleet = api.fleet.clone();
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
