//! Making the copy of a cluster fit to become a tenant: recovered, checked, with checksums, on
//! timeline 1, and with a superuser whose password we know.

use std::fs;

use anyhow::Context;
use flint_control::data_dir::{self, CONTROL_FILE};
use flint_pg::CheckPoint;
use flint_pg::wal::TIMELINE;
use flint_proto::agent_api::Settings;
use flint_service::Token;

use super::needs::Inventory;
use super::offline::{FIRST_DATABASE, OfflineCluster, in_hex};
use super::password;
use crate::output::progress;

/// This lists every database but those whose `DROP DATABASE` was interrupted.
const DATABASES: &str = "select datname from pg_database where datconnlimit <> -2";

/// Recovers the copy and checks each database. Returns what they need of a host.
pub async fn recover(copy: &OfflineCluster, settings: &Settings) -> anyhow::Result<Inventory> {
    // The settings go in a file, because every user can read a program's arguments.
    copy.write("postgresql.conf", &flint_proto::setting_rules::render(settings))?;
    copy.postgres.hand_over(&copy.data)?;

    progress("recovering and checking the copy");
    let mut inventory = Inventory::default();
    settings.iter().for_each(|(name, value)| inventory.add(name, value));
    let check = format!("{}\n{}", include_str!("check.sql"), in_hex(include_str!("needs.sql")));
    for database in copy.select(DATABASES).await? {
        let name = String::from_utf8_lossy(&database);
        let rows = copy.sql(&database, &check).await;
        for row in rows.with_context(|| format!("database \"{name}\""))? {
            if let Some((name, value)) = String::from_utf8_lossy(&row).split_once('=') {
                inventory.add(name, value);
            }
        }
    }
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

/// Gives the recovered copy what a tenant must have. Returns the password of the role `postgres`.
pub async fn finish(copy: &OfflineCluster, offered: Option<&str>) -> anyhow::Result<String> {
    let mut control = data_dir::read_control_file(&copy.data)?;
    if control.checkpoint().timeline != TIMELINE {
        // pg_resetwal keeps the timeline that it finds, and writes a checkpoint on it.
        let (timeline, previous_timeline) = (TIMELINE, TIMELINE);
        control.set_checkpoint(&CheckPoint { timeline, previous_timeline, ..control.checkpoint() });
        fs::write(copy.data.join(CONTROL_FILE), control.encode())?;
        copy.run("pg_resetwal", &[copy.data.as_ref()], "").await?;
    }
    if !control.has_checksums() {
        progress("turning on data checksums in the copy");
        copy.run("pg_checksums", &["--enable".as_ref(), "--no-sync".as_ref()], "").await?;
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
    progress(
        "Flint has set a new password for the superuser \"postgres\"; \
         it is in the URL of each endpoint",
    );
    let password = Token::random().expose();
    let verifier = postgres_protocol::password::scram_sha_256(password.as_bytes());
    let verb = if stored.is_some() { "alter" } else { "create" };
    let options = format!("superuser login password '{verifier}' valid until 'infinity'");
    Ok((password, format!("{verb} role postgres {options};\n\n")))
}
