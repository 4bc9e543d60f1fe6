//! `flint import`
//!
//! The source is copied to a scratch folder, and only read. A copy of an older version is upgraded
//! there. Our Postgres recovers the copy and checks it, and the result goes to the controller as the
//! new tenant's data.

mod conf;
mod directory;
mod files;
mod follow;
mod hba;
mod host_rules;
mod needs;
mod offline;
mod old_postgres;
mod password;
mod prepare;
mod scratch;
mod server;
mod source;
pub mod supervised;
mod tablespaces;
mod upgrade;

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, ensure};
use bytes::Bytes;
use flint_control::api::Import;
use flint_control::{data_dir, portable};
use flint_host::PgInstall;
use flint_pg::control::{self, DbState};
use flint_proto::agent_api::{Name, Settings};
use flint_service::{Shutdown, tar};
use futures_util::{StreamExt, TryStreamExt, stream};

use self::offline::OfflineCluster;
use self::scratch::Scratch;
use self::source::{Copied, Copier, Source};
use self::upgrade::Upgrade;
use crate::client::Api;
use crate::local::Install;
use crate::meter::Meter;
use crate::output::progress;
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
    /// Keep the tenant following the source, a PostgreSQL 18 primary, until a replica is promoted
    #[arg(long)]
    follow: bool,
    /// A folder with room for a copy of the source
    #[arg(long, value_name = "DIR", default_value = "/var/tmp", env = "TMPDIR")]
    scratch: PathBuf,
    /// For a source older than 18, the folder with that version's programs [default: the usual
    /// places of packages, and PATH]
    #[arg(long, value_name = "DIR", env = "PGBINOLD")]
    old_bindir: Option<PathBuf>,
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
    let followed = match arguments.follow {
        true => Some(follow::Followed::begin(&arguments.from).await?),
        false => None,
    };
    let major = interrupted.run_until_cancelled(source.major_version(&postgres)).await;
    let major = major.context("interrupted")??;
    let old = old_postgres::find(major, arguments.old_bindir.as_deref())?;
    let scratch = Scratch::new(&arguments.scratch)?;
    let open = |name| OfflineCluster::new(postgres.clone(), scratch.path.join(name));
    let (copy, parser) = (open(scratch::DATA), open(scratch::PARSER));
    let copier = Copier { data: &copy.data, parser, interrupted };
    let Copied { settings: found, primary, hba, platform } = copier.copy(&source).await?;

    let rest = async {
        let control = data_dir::read_source_control_file(&copy.data)?;
        let limits = [control.settings(), primary.unwrap_or(control.settings())];
        let (settings, mut notices) = kept_settings(&found, major, limits);
        if let Some(old) = old {
            let (platform, work) = (platform.as_deref(), scratch.path.join(scratch::UPGRADE));
            notices.extend(
                Upgrade { old, major, platform, settings: &settings, work }.run(&copy).await?,
            );
        }
        let translate =
            async |it: &_| host_rules::translate(hba, (major, &found), it, &arguments.name).await;
        let (password, (host_rules, remarks)) = if let Some(followed) = &followed {
            followed.request_checkpoint().await?;
            let inspect = async |standby: &OfflineCluster| {
                follow::check(standby, &settings).await?.check_hosts(api, &postgres).await?;
                translate(standby).await
            };
            let rules =
                follow::prepare(&copy, &settings, followed.follow.timeline, inspect).await?;
            // Whoever gets a replica's URL must not have the source's password with it.
            (prepare::new_password(), rules)
        } else {
            let has_unlogged_rows = control.state() == DbState::ShutDown;
            let needs = prepare::recover(&copy, &settings, has_unlogged_rows).await?;
            needs.check_hosts(api, &postgres).await?;
            notices.extend(prepare::disable_subscriptions(&copy).await?);
            (prepare::finish(&copy, source.superuser_password()).await?, translate(&copy).await?)
        };
        let follow = followed.as_ref().map(|it| it.follow.clone());
        let import = Import { password, settings, host_rules, follow };
        upload(api, &arguments.name, import, copy.data.clone()).await?;
        if let Some(followed) = followed {
            followed.end().await;
        }
        notices.into_iter().chain(remarks).for_each(progress);
        Ok(())
    };
    interrupted.run_until_cancelled(rest).await.context("interrupted")?
}

/// Returns the settings of the new branch, and a notice about the others. Recovery needs the
/// `limits` that the primary had at either end of the WAL.
fn kept_settings(
    found: &Settings,
    major: u32,
    limits: [control::Settings; 2],
) -> (Settings, Vec<String>) {
    let mut kept = found.clone();
    kept.retain(|name, _| portable::is_portable(name));
    // Before version 18, the one setting limited both slots and origins.
    if let Some(slots) = found.get("max_replication_slots").filter(|_| major < 18) {
        kept.insert("max_active_replication_origins".into(), slots.clone());
    }
    let kept = flint_proto::setting_rules::with_minimums(&kept, &limits[0]);
    let kept = portable::with_primarys(&kept, &limits[1]);
    let is_left = |name: &&str| !kept.contains_key(*name) && *name != conf::HBA_FILE;
    let left = Vec::from_iter(found.keys().map(String::as_str).filter(is_left)).join(", ");
    let notice = (!left.is_empty()).then(|| format!("these settings were not kept: {left}"));
    (kept, notice.into_iter().collect())
}

async fn upload(api: &Api, name: &Name, import: Import, data: PathBuf) -> anyhow::Result<()> {
    let meter = Meter::start("sending the copy to storage");
    meter.expect(data_dir::tar_bytes(&data)?);
    let body = tar::written_by(move |out| {
        writeln!(out, "{}", serde_json::to_string(&import)?)?;
        data_dir::write_tar(&data, out)
    });
    let (sending, sent) = (meter.clone(), meter.clone());
    let end = stream::once(async move {
        sent.next("waiting for storage to load the copy");
        Ok(Bytes::new())
    });
    let body = body.inspect_ok(move |chunk| sending.add(chunk.len())).chain(end);
    api.tenant(name).import(body.boxed()).await?;
    meter.finish();
    Ok(())
}
