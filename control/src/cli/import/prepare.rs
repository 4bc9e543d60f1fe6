//! Making the copy of a cluster fit to become a tenant: recovered, checked, with checksums, on
//! timeline 1, and with a superuser whose password we know.

use std::fs;

use anyhow::{Context, ensure};
use flint_control::data_dir::{self, CONTROL_FILE};
use flint_pg::wal::{SEGMENT_SIZE, TIMELINE};
use flint_pg::{CheckPoint, ControlFile};
use flint_proto::agent_api::Settings;
use flint_service::Token;

use super::needs::Inventory;
use super::offline::{FIRST_DATABASE, OfflineCluster, in_hex};
use super::{password, supervised};
use crate::meter::Meter;
use crate::output::progress;

/// This lists every database but those whose `DROP DATABASE` was interrupted.
const DATABASES: &str = "select datname from pg_database where datconnlimit <> -2";
const UNLOGGED_WARNING: &str =
    "do $$ begin if exists (select from pg_class where relpersistence = 'u') then
    raise warning 'database \"%\" has unlogged tables, whose rows are not imported; \
    only the data directory of a cleanly stopped primary has them', current_database();
    end if; end $$;\n\n";

/// Recovers the copy and checks each database. Returns what they need of a host.
pub async fn recover(
    copy: &OfflineCluster,
    settings: &Settings,
    has_unlogged_rows: bool,
) -> anyhow::Result<Inventory> {
    // The settings go in a file, because every user can read a program's arguments.
    copy.configure(settings.clone())?;
    copy.postgres.hand_over(&copy.data)?;

    let meter = Meter::start("recovering and checking the copy");
    let mut inventory = Inventory::default();
    settings.iter().for_each(|(name, value)| inventory.add(name, value));
    let warning = if has_unlogged_rows { "" } else { UNLOGGED_WARNING };
    let check =
        format!("{}\n{warning}{}", include_str!("check.sql"), in_hex(include_str!("needs.sql")));
    for database in copy.select(DATABASES).await? {
        let name = String::from_utf8_lossy(&database);
        let rows = copy.sql(&database, &check).await;
        for row in rows.with_context(|| format!("database \"{name}\""))? {
            if let Some((name, value)) = String::from_utf8_lossy(&row).split_once('=') {
                inventory.add(name, value);
            }
        }
    }
    meter.finish();
    Ok(inventory)
}

/// Disables every subscription, and returns a notice about each for the user.
///
/// The source may still be running, and a subscription that ran here too would take rows from it.
pub async fn disable_subscriptions(copy: &OfflineCluster) -> anyhow::Result<Vec<String>> {
    let notices = in_hex(include_str!("subscriptions.sql"));
    let disable = "update pg_subscription set subenabled = false where subenabled;";
    let notices = copy.sql(FIRST_DATABASE, &format!("{notices}{disable}")).await?;
    Ok(notices.iter().map(|notice| String::from_utf8_lossy(notice).into_owned()).collect())
}

/// Moves a recovered cluster to timeline 1, and to WAL segments of our size.
pub async fn normalise_wal(cluster: &OfflineCluster) -> anyhow::Result<()> {
    let mut control = data_dir::read_source_control_file(&cluster.data)?;
    if control.checkpoint().timeline == TIMELINE && control.segment_size() as usize == SEGMENT_SIZE
    {
        return Ok(());
    }
    // pg_resetwal keeps the timeline that it finds, and writes a checkpoint on it.
    let (timeline, previous_timeline) = (TIMELINE, TIMELINE);
    control.set_checkpoint(&CheckPoint { timeline, previous_timeline, ..control.checkpoint() });
    fs::write(cluster.data.join(CONTROL_FILE), control.encode())?;
    let size = format!("--wal-segsize={}", SEGMENT_SIZE >> 20);
    cluster.run("pg_resetwal", &[size.as_ref(), cluster.data.as_ref()], "").await?;
    set_unlogged_lsn(cluster, &control)
}

/// pg_resetwal restarts the counter from which unlogged GiST indexes take their pages' LSNs. A scan
/// would then take old splits for concurrent ones, and return rows twice.
pub fn set_unlogged_lsn(cluster: &OfflineCluster, before: &ControlFile) -> anyhow::Result<()> {
    let mut control = data_dir::read_source_control_file(&cluster.data)?;
    control.set_unlogged_lsn(before.unlogged_lsn());
    Ok(fs::write(cluster.data.join(CONTROL_FILE), control.encode())?)
}

/// Gives the recovered copy what a tenant must have. Returns the password of the role `postgres`.
pub async fn finish(copy: &OfflineCluster, offered: Option<&str>) -> anyhow::Result<String> {
    normalise_wal(copy).await?;
    if !data_dir::read_control_file(&copy.data)?.has_checksums() {
        let (meter, mut command) =
            (Meter::start("turning on data checksums"), copy.command("pg_checksums"));
        command.args(["--enable", "--no-sync", "--progress"]);
        let (succeeded, output) =
            supervised::run(&command, Some(copy.postgres.ids()), &meter).await?;
        ensure!(succeeded, "{output}");
        meter.finish();
    }

    let (password, mut statements) = superuser(copy, offered).await?;
    if !copy.select(DATABASES).await?.iter().any(|name| name == b"postgres") {
        progress("the source has no database \"postgres\", so Flint has made one");
        statements += "create database postgres template template0;\n\n";
    }
    // Even with nothing to run, this puts back the settings that pg_resetwal forgets.
    copy.sql(FIRST_DATABASE, &statements).await?;
    Ok(password)
}

/// Returns the superuser's password, and the statements that set it if it is new.
async fn superuser(
    copy: &OfflineCluster,
    offered: Option<&str>,
) -> anyhow::Result<(String, String)> {
    let usable = "rolsuper and rolcanlogin and coalesce(rolvaliduntil, 'infinity') = 'infinity'";
    let stored = format!(
        "select coalesce(case when {usable} then rolpassword end, '') \
         from pg_authid where rolname = 'postgres'"
    );
    let stored = copy.select(&stored).await?.pop();
    if let (Some(stored), Some(offered)) = (&stored, offered)
        && password::matches(&String::from_utf8_lossy(stored), "postgres", offered)
    {
        return Ok((offered.to_owned(), String::new()));
    }
    let password = new_password();
    let verifier = postgres_protocol::password::scram_sha_256(password.as_bytes());
    let verb = if stored.is_some() { "alter" } else { "create" };
    let options = format!("superuser login password '{verifier}' valid until 'infinity'");
    Ok((password, format!("{verb} role postgres {options};\n\n")))
}

pub fn new_password() -> String {
    progress(
        "Flint has set a new password for the superuser \"postgres\"; \
         it is in the URL of each endpoint",
    );
    Token::random().expose()
}
