//! `flint import --follow`: what it needs of the source, and the slot that holds its WAL meanwhile.

mod first_state;
mod login;

use anyhow::{Context, ensure};
use flint_control::api::Follow;
use flint_control::upstream::{Connection, DATABASES};
use flint_proto::agent_api::Settings;
use flint_service::{Token, certificate};

pub use self::first_state::prepare;
use super::needs::Inventory;
use super::offline::{OfflineCluster, in_hex};
use crate::output::progress;

const COLLATION_ADVICE: &str = "Run Flint on the same release of the operating system as the source. \
    Or import without --follow, and then rebuild the indexes on text.";

/// A primary that is being copied.
pub struct Followed {
    pub follow: Follow,
    /// The slot is this session's, so it is gone however the command ends.
    holder: Connection,
}

impl Followed {
    pub async fn begin(url: &str) -> anyhow::Result<Followed> {
        let read = |file: &str| Ok(certificate::to_pem(&certificate::read_all(file.as_ref())?));
        let login = login::parse(url, |name| std::env::var(name).ok(), read)?;
        let (sender, identity) = login.replicate().await?;
        sender.close().await;
        let mut holder = login.connect(&login.database, false).await?;
        let refusals = holder.column(include_str!("refusals.sql")).await?;
        ensure!(refusals.is_empty(), "Flint cannot follow the source:\n{}", refusals.join("\n"));

        let slot = format!("flint_import_{}", &Token::random().expose()[..16]);
        let create = format!(
            "select floor(extract(epoch from now())) \
             from pg_create_physical_replication_slot('{slot}', true, true)"
        );
        let [now] = holder.row(&create).await.context("cannot make a slot on the source")?;
        let follow = Follow { login, timeline: identity.timeline, slot, copied_at: now.parse()? };
        Ok(Followed { follow, holder })
    }

    /// The tenant's history begins at the first checkpoint after the copy.
    pub async fn request_checkpoint(&self) -> anyhow::Result<()> {
        let login = &self.follow.login;
        let mut session = login.connect(&login.database, false).await?;
        if session.column("select pg_has_role('pg_checkpoint', 'usage')").await? == ["t"] {
            session.query("checkpoint").await?;
        } else {
            progress(
                "the import will wait for the source's next checkpoint; CHECKPOINT there makes one",
            );
        }
        session.close().await;
        Ok(())
    }

    pub async fn end(self) {
        self.holder.close().await;
    }
}

/// Checks each database of the copy. Returns what they need of a host.
pub async fn check(standby: &OfflineCluster, settings: &Settings) -> anyhow::Result<Inventory> {
    let (mut inventory, mut refusals) = (Inventory::default(), String::new());
    settings.iter().for_each(|(name, value)| inventory.add(name, value));
    let queries = [include_str!("../needs.sql"), include_str!("findings.sql")].map(in_hex).concat();
    for database in standby.select(DATABASES).await? {
        let rows = standby.sql(&database, &queries).await;
        for row in
            rows.with_context(|| format!("database \"{}\"", String::from_utf8_lossy(&database)))?
        {
            match String::from_utf8_lossy(&row).split_once('=').unwrap_or_default() {
                ("notice", text) => progress(text),
                ("refusal", text) => refusals += &format!("{text}\n"),
                (name, value) => inventory.add(name, value),
            }
        }
    }
    ensure!(refusals.is_empty(), "Flint cannot follow the source:\n{refusals}{COLLATION_ADVICE}");
    Ok(inventory)
}
