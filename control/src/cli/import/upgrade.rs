//! Upgrading the copy of an older cluster with pg_upgrade.
//!
//! The copy has none of the source's configuration. So the servers that pg_upgrade starts archive
//! nothing and follow nothing, and they get no background workers. They listen only on a socket in
//! a private folder.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use flint_control::data_dir;
use flint_host::PgInstall;
use flint_host::files::{create_private_dir, if_found};
use flint_pg::files::tablespace_version;
use flint_proto::agent_api::Settings;
use flint_proto::setting_rules::render;

use super::files::names_in;
use super::offline::{FIRST_DATABASE, OfflineCluster, in_hex};
use super::{prepare, supervised, tablespaces};
use crate::meter::Meter;

const REPORTS: &str = "pg_upgrade_output.d";
const REPORT_LINES_MAX: usize = 50;
/// A socket's path must be short, and the scratch folder's may not be. So pg_upgrade's working
/// folder and both data directories have a link with this name, which leads to the first.
const SOCKETS: &str = "flint_sockets";
/// These override what the source has set for a role or a database.
const SESSION_OPTIONS: &str = "-c session_preload_libraries= -c local_preload_libraries= \
    -c statement_timeout=0 -c lock_timeout=0 -c idle_session_timeout=0 -c role=none";
const STATISTICS: &str = "pg_upgrade has kept the planner's statistics, except for extended ones, \
    and has reset the counters that autovacuum goes by.\n  \
    Once the primary runs, give its URL to: vacuumdb --all --analyze-only --maintenance-db URL";

pub struct Upgrade<'a> {
    /// The programs of the source's version.
    pub old: PgInstall,
    pub major: u32,
    /// What `version()` returns on the source, if that is known.
    pub platform: Option<&'a str>,
    /// The settings that the tenant gets.
    pub settings: &'a Settings,
    /// A folder to work in, which does not exist yet.
    pub work: PathBuf,
}

impl Upgrade<'_> {
    /// Replaces the data directory of `new` with an upgraded one. Returns notices for the user.
    pub async fn run(self, new: &OfflineCluster) -> anyhow::Result<Vec<String>> {
        let (major, work) = (self.major, &self.work);
        let meter = Meter::start(format!("recovering the copy with PostgreSQL {major}"));
        create_private_dir(work)?;
        let old = OfflineCluster::new(self.old.clone(), work.join("old"));
        fs::rename(&new.data, &old.data)?;
        old.write("postgresql.conf", render(&old_settings(self.settings, major)))?;
        old.write("pg_hba.conf", "local all all trust\n")?;
        old.postgres.hand_over(work)?;

        let mut notices = prepare::disable_subscriptions(&old).await?;
        if major < 17 && !notices.is_empty() {
            notices.push(format!(
                "pg_upgrade does not keep the tables or the position of a subscription of \
                 PostgreSQL {major}.\n  After ENABLE, run REFRESH PUBLICATION WITH (copy_data = false)."
            ));
        }
        let removed = old
            .sql(FIRST_DATABASE, &in_hex_of_change(include_str!("removed_settings.sql")))
            .await?;
        notices.extend(removed.iter().map(|it| String::from_utf8_lossy(it).into_owned()));
        let facts = old.select(include_str!("old_cluster.sql")).await?;
        let [superuser, encoding, has_postgres] = &facts[..] else {
            anyhow::bail!("pg_upgrade needs the database \"template1\", which the source lacks");
        };
        let (superuser, encoding) = (OsStr::from_bytes(superuser), OsStr::from_bytes(encoding));
        prepare::normalise_wal(&old).await?;
        let control = data_dir::read_source_control_file(&old.data)?;

        meter.next("upgrading the copy with pg_upgrade");
        // pg_upgrade sets the locale itself, but restores roles' names in this encoding.
        let checksums =
            if control.has_checksums() { "--data-checksums" } else { "--no-data-checksums" };
        let (user, locale) = ("--username".as_ref(), "--locale=C".as_ref());
        new.initdb(&[user, superuser, "--encoding".as_ref(), encoding, locale, checksums.as_ref()])
            .await?;
        new.configure(new_settings(self.settings))?;
        // pg_upgrade cannot handle tablespaces that are in place.
        let (old_links, new_links) =
            (old.data.join(tablespaces::FOLDER), new.data.join(tablespaces::FOLDER));
        let tablespaces = names_in(&old_links)?;
        for name in &tablespaces {
            fs::rename(old_links.join(name), work.join(name))?;
            symlink(work.join(name), old_links.join(name))?;
        }
        notices.extend(self.pg_upgrade(&old, new, superuser, &meter).await?);
        for name in names_in(&new_links)? {
            fs::remove_file(new_links.join(&name))?;
            create_private_dir(&new_links.join(&name))?;
            let folder = Path::new(&name).join(tablespace_version());
            fs::rename(work.join(&folder), new_links.join(&folder))?;
        }
        fs::remove_dir_all(work)?;
        fs::remove_dir_all(new.data.join(REPORTS))?;
        fs::remove_file(new.data.join(SOCKETS))?;
        new.postgres.hand_over(&new.data)?;
        prepare::set_unlogged_lsn(new, &control)?;
        if has_postgres == b"false" {
            // This one is initdb's, and lacks the source's locale.
            new.sql(FIRST_DATABASE, "drop database postgres;").await?;
        }
        meter.finish();
        Ok(notices)
    }

    async fn pg_upgrade(
        &self,
        old: &OfflineCluster,
        new: &OfflineCluster,
        superuser: &OsStr,
        meter: &Meter,
    ) -> anyhow::Result<Vec<String>> {
        for folder in [&self.work, &old.data, &new.data] {
            symlink(&self.work, folder.join(SOCKETS))?;
        }
        let mut command = new.command("pg_upgrade");
        command.current_dir(&self.work).env("PGOPTIONS", SESSION_OPTIONS);
        command.args(["--link", "--no-sync", "--retain", "--username"]).arg(superuser);
        command.arg("--old-bindir").arg(old.postgres.dir().join("bin"));
        command.arg("--old-datadir").arg(&old.data).arg("--new-datadir").arg(&new.data);
        command.arg(format!("--socketdir=/proc/self/cwd/{SOCKETS}"));
        command.arg(format!("--jobs={}", std::thread::available_parallelism()?.get().min(8)));
        command.args([
            "-o",
            "-c max_worker_processes=0 -c fsync=off",
            "-O",
            "-c max_worker_processes=0",
        ]);
        command.args(self.platform.map(|it| format!("--set-char-signedness={}", signedness(it))));
        let (succeeded, output) =
            supervised::run(&command, Some(new.postgres.ids()), meter).await?;

        let mut reports = Vec::new();
        if new.data.join(REPORTS).exists() {
            for (path, _) in data_dir::walk(&new.data, REPORTS.as_ref())? {
                let path = new.data.join(path);
                if path.is_file() && output.contains(&*path.to_string_lossy()) {
                    let text = String::from_utf8_lossy(&fs::read(&path)?).into_owned();
                    reports.push((path, text));
                }
            }
        }
        let messages = messages(&output, &reports);
        ensure!(succeeded, "pg_upgrade cannot upgrade it:\n{}", messages.last().unwrap_or(&output));
        let mut notices: Vec<_> =
            messages.into_iter().filter(|it| it.contains("  warning\n")).collect();
        let updates = if_found(fs::read(self.work.join("update_extensions.sql")));
        if let Some(script) = updates.context("cannot read the list of extensions to update")? {
            let script = indented(String::from_utf8_lossy(&script).lines());
            notices.push(format!(
                "some extensions have newer versions. To update them, run in psql:\n{script}"
            ));
        }
        notices.push(STATISTICS.into());
        Ok(notices)
    }
}

/// Like [`in_hex`], for a statement that changes rows and returns one column.
fn in_hex_of_change(statement: &str) -> String {
    format!("with change as ({statement}) {}", in_hex("table change"))
}

/// The old version gets only what recovery needs, since it may lack the source's libraries.
fn old_settings(settings: &Settings, major: u32) -> Settings {
    let mut all = settings.clone();
    all.retain(|name, _| name.starts_with("max_") && name != "max_active_replication_origins");
    if major >= 17 {
        all.insert("event_triggers".into(), "off".into());
    }
    all
}

fn new_settings(settings: &Settings) -> Settings {
    let mut all = settings.clone();
    all.retain(|name, _| {
        name.starts_with("max_") || name.contains('.') || name == "shared_preload_libraries"
    });
    all.insert("event_triggers".into(), "off".into());
    all
}

/// Before version 18, the order in some indexes depended on whether the platform's `char` is signed.
fn signedness(version: &str) -> &'static str {
    let platform = version.split_once(" on ").and_then(|(_, rest)| rest.split(',').next());
    let is_unsigned = platform.is_some_and(|platform| {
        ["aarch64", "arm", "powerpc", "riscv", "s390"].iter().any(|it| platform.starts_with(it))
            && !["darwin", "windows"].iter().any(|it| platform.contains(it))
    });
    if is_unsigned { "unsigned" } else { "signed" }
}

/// Returns what pg_upgrade has printed between its steps that succeeded. The files that it refers
/// to are about to be removed, so each message gets their contents.
fn messages(output: &str, reports: &[(PathBuf, String)]) -> Vec<String> {
    let lines: Vec<_> = output.lines().filter(|line| !line.trim().is_empty()).collect();
    let is_cause = |line: &&str| {
        ["ERROR:", "FATAL:", "PANIC:", "error:", "DETAIL:", "HINT:", "from TOC entry"]
            .iter()
            .any(|it| line.contains(it))
    };
    let message = |lines: &[&str]| {
        let mut message = lines.join("\n");
        for (path, text) in reports {
            let (full, name) = (path.to_string_lossy(), path.file_name().unwrap_or_default());
            if message.contains(&*full) {
                // The other lines of a log have statements, which can have passwords.
                let is_log = path.extension() == Some("log".as_ref());
                let contents = indented(text.lines().filter(|line| !is_log || is_cause(line)));
                let name = name.to_string_lossy();
                message = format!("{}\n{name}:\n{contents}", message.replace(&*full, &name));
            }
        }
        message
    };
    lines.split(|line| line.ends_with("  ok")).filter(|it| !it.is_empty()).map(message).collect()
}

fn indented<'a>(lines: impl Iterator<Item = &'a str>) -> String {
    let mut lines: Vec<_> = lines.map(|line| format!("  {line}")).collect();
    if lines.len() > REPORT_LINES_MAX {
        let more = lines.split_off(REPORT_LINES_MAX).len();
        lines.push(format!("  and {more} more lines"));
    }
    lines.join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_platform_says_whether_char_is_signed() {
        let of = |platform| signedness(&format!("PostgreSQL 16.4 on {platform}, compiled by gcc"));
        assert_eq!(of("x86_64-pc-linux-gnu"), "signed");
        assert_eq!(of("aarch64-unknown-linux-gnu"), "unsigned");
        assert_eq!(of("aarch64-apple-darwin23.4.0"), "signed");
    }
}
