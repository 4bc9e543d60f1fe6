//! `flint-controller`: keeps what should be running, and has the agents make it so.
//!
//! The README describes its layers.

mod actuate;
mod api;
mod clients;
mod election;
mod lead;
mod loops;
mod model;
mod ops;
mod plan;
mod store;

use std::net::SocketAddr;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use anyhow::Context;
use flint_host::DirLock;
use flint_objects::ObjectSettings;
use flint_proto::agent_api::Name;
use flint_service::{Shutdown, Token, tls};

use crate::clients::Controllers;
use crate::election::{End, Setup};
use crate::model::ControllerRow;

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
    /// Its name among the controllers; one with a new name becomes a standby
    #[arg(long, default_value = model::DEFAULT_NAME)]
    name: Name,
    /// What fails together with it, such as a rack or an availability zone
    #[arg(long, default_value = "", hide_default_value = true)]
    zone: String,
    /// Where the other controllers and the services reach its API [default: --listen-http, with the
    /// host's name for a wildcard]
    #[arg(long, value_name = "HOST:PORT", value_parser = model::check_address)]
    advertise_http: Option<String>,
    /// The authority that signed the other controllers' certificates [default: ca.crt in the folder
    /// of --api-tls, or else the machine's]
    #[arg(long, value_name = "FILE")]
    ca_file: Option<String>,
    /// With an empty folder, replace the controllers that the object store names, if none is running
    #[arg(long)]
    restore: bool,
    #[command(flatten)]
    objects: ObjectSettings,
    #[command(flatten)]
    lead: lead::Settings,
}

/// The others cannot call a wildcard, so that stands for the host's name.
fn own_address(listening: SocketAddr) -> anyhow::Result<String> {
    Ok(match listening.ip().is_unspecified() {
        true => format!("{}:{}", dns_lookup::get_hostname()?, listening.port()),
        false => listening.to_string(),
    })
}

async fn serve(settings: Settings, shutdown: &Shutdown) -> anyhow::Result<End> {
    let Settings { dir, token_file, storage_token_file, password_key_file, .. } = settings;
    let _lock = DirLock::acquire(&dir)?;
    Token::load_or_create(&token_file)?;
    let api_tls = tls::chosen(&settings.api_tls);
    let identity = api_tls.map(tls::Identity::load).transpose()?;
    let storage_token = Token::load_or_create(&storage_token_file)?;
    let beside = api_tls.map(|it| it.join(tls::AUTHORITY)).filter(|it| it.exists());
    let authority = tls::chosen(&settings.ca_file).map(PathBuf::from).or(beside);
    let controllers = Controllers::new(&storage_token, identity.is_some(), authority)?;
    let listener = flint_service::bind(&settings.listen_http).await?;
    let listening = listener.local_addr()?;
    let address = settings.advertise_http.map_or_else(|| own_address(listening), Ok)?;
    let setup = Setup {
        row: ControllerRow { name: settings.name, address, zone: settings.zone, leads: false },
        own: lead::Own { dir, token_file, identity, storage_token, controllers },
        settings: settings.lead,
        restore: settings.restore,
        object_store: settings.objects.object_store,
        password_key_file,
        storage_token_file,
    };
    election::run(setup, listener, shutdown).await
}

async fn run(settings: Settings, shutdown: Shutdown) -> anyhow::Result<()> {
    // The path is looked up now, before an upgrade can replace the file.
    let program = std::env::current_exe()?;
    let mark = settings.dir.join(flint_proto::node_api::REMOVED_FILE);
    match serve(settings, &shutdown).await? {
        End::Removed => {
            flint_host::files::write_durably(&mark, b"")?;
            tracing::info!("this controller has been removed; with an empty folder it joins again")
        }
        End::Deposed if !shutdown.is_cancelled() => {
            tracing::warn!("this controller has lost its lease, and starts again as a standby");
            let error = Command::new(&program).args(std::env::args_os().skip(1)).exec();
            return Err(error).with_context(|| format!("cannot run {} again", program.display()));
        }
        _ => {}
    }
    Ok(())
}

fn main() -> std::process::ExitCode {
    flint_service::main(run)
}
