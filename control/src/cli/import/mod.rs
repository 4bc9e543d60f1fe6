//! `flint import`
//!
//! The source is copied to a scratch folder, and only read. Our Postgres recovers the copy and
//! checks it, and the result goes to the controller as the new tenant's data.

mod conf;
mod directory;
mod needs;
mod offline;
mod password;
mod prepare;
mod scratch;
mod source;

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, ensure};
use flint_control::api::Import;
use flint_control::{data_dir, portable};
use flint_host::PgInstall;
use flint_proto::agent_api::{Name, Settings};
use flint_service::{Shutdown, tar};
use futures_util::{StreamExt, TryStreamExt};

use self::offline::OfflineCluster;
use self::scratch::Scratch;
use self::source::{Copied, Copier, Source};
use crate::client::Api;
use crate::local::Install;
use crate::output::{Meter, progress};
use crate::tenant;

#[derive(clap::Args)]
pub struct Arguments {
    /// The new tenant
    #[arg(value_name = "TENANT")]
    name: Name,
    /// A running server's URL, for a role that may replicate, or the folder of a stopped server,
    /// a base backup or an export
    #[arg(long, value_name = "URL|DIR")]
    from: String,
    /// A folder with room for a copy of the source
    #[arg(long, value_name = "DIR", default_value = "/var/tmp", env = "TMPDIR")]
    scratch: PathBuf,
}

pub async fn run(api: &Api, arguments: Arguments) -> anyhow::Result<()> {
    let name = &arguments.name;
    let exists = api.tenants().await?.iter().any(|tenant| tenant.name == *name);
    ensure!(!exists, "tenant \"{name}\" exists already; an import makes a new one");

    let interrupted = flint_service::shutdown_signal()?;
    match import(api, &arguments, &interrupted).await {
        Err(_) if interrupted.is_cancelled() => anyhow::bail!("the import was interrupted"),
        outcome => outcome.with_context(|| format!("cannot import tenant \"{name}\""))?,
    }
    tenant::announce(&api.tenant(name).describe().await?)
}

async fn import(api: &Api, arguments: &Arguments, interrupted: &Shutdown) -> anyhow::Result<()> {
    let source = Source::parse(&arguments.from)?;
    let postgres = PgInstall::open(Install::find()?.pg_dir)?;
    let scratch = Scratch::new(&arguments.scratch)?;
    let open = |name| OfflineCluster { postgres: postgres.clone(), data: scratch.path.join(name) };
    let (copy, parser) = (open(scratch::DATA), open(scratch::PARSER));
    let copier = Copier { data: &copy.data, parser, interrupted };
    let Copied { settings: found, primary } = copier.copy(&source).await?;

    let rest = async {
        let (kept, left): (Settings, Settings) =
            found.into_iter().partition(|(name, _)| portable::is_portable(name));
        let control = data_dir::read_control_file(&copy.data)?;
        // Recovery needs the limits that the primary had at either end of the WAL.
        let settings = flint_proto::setting_rules::with_minimums(&kept, &control.settings());
        let settings = portable::with_primarys(&settings, &primary.unwrap_or(control.settings()));
        let left: Vec<_> = left.into_keys().filter(|name| !settings.contains_key(name)).collect();

        prepare::recover(&copy, &settings).await?.check_hosts(api, &postgres).await?;
        let notices = prepare::disable_subscriptions(&copy).await?;
        let password = prepare::finish(&copy, source.superuser_password()).await?;
        upload(api, &arguments.name, Import { password, settings }, copy.data.clone()).await?;
        if !left.is_empty() {
            progress(format_args!("these settings were not kept: {}", left.join(", ")));
        }
        notices.into_iter().for_each(progress);
        Ok(())
    };
    interrupted.run_until_cancelled(rest).await.context("interrupted")?
}

async fn upload(api: &Api, name: &Name, import: Import, data: PathBuf) -> anyhow::Result<()> {
    let body = tar::written_by(move |out| {
        writeln!(out, "{}", serde_json::to_string(&import)?)?;
        data_dir::write_tar(&data, out)
    });
    progress("sending the copy to storage");
    let mut meter = Meter::new("sent");
    let body = body.inspect_ok(move |chunk| meter.add(chunk.len())).boxed();
    Ok(api.tenant(name).import(body).await?)
}
