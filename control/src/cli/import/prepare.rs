//! Making a copy of a cluster into a first state: recovered, checked, with checksums, on
//! timeline 1, and with a superuser whose password we know.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::Stdio;

use anyhow::{Context, ensure};
use flint_control::data_dir::{self, CONTROL_FILE};
use flint_host::PgInstall;
use flint_host::process::die_with_parent;
use flint_pg::CheckPoint;
use flint_pg::wal::TIMELINE;
use flint_proto::agent_api::Settings;
use flint_service::Token;
use tokio::io::AsyncWriteExt;

use super::needs::{Inventory, LOCALE_ADVICE};
use super::password;
use crate::output::progress;

/// It is in every cluster, and nobody has changed it.
const FIRST_DATABASE: &[u8] = b"template0";
/// All but those whose `DROP DATABASE` was interrupted.
const DATABASES: &str = "select datname from pg_database where datconnlimit <> -2";
/// These override the source's, which are for its users.
const OWN_SETTINGS: [&str; 8] = [
    "allow_in_place_tablespaces=on",
    "default_transaction_read_only=off",
    "exit_on_error=on",
    "fsync=off",
    "log_line_prefix=",
    "search_path=pg_catalog",
    "standard_conforming_strings=on",
    "statement_timeout=0",
];

pub struct Copy<'a> {
    pub postgres: &'a PgInstall,
    pub data: &'a Path,
    pub settings: &'a Settings,
}

impl Copy<'_> {
    /// Recovers the copy and checks each database. Returns what they need of a host.
    pub async fn recover(&self) -> anyhow::Result<Inventory> {
        // Not as arguments, which every user can read.
        fs::write(
            self.data.join("postgresql.conf"),
            flint_proto::setting_rules::render(self.settings),
        )?;
        self.postgres.hand_over(self.data)?;

        progress("recovering and checking the copy");
        let mut inventory = Inventory::default();
        self.settings.iter().for_each(|(name, value)| inventory.add(name, value));
        let check = format!("{}\n{}", include_str!("check.sql"), in_hex(include_str!("needs.sql")));
        for database in self.select(DATABASES).await? {
            let name = String::from_utf8_lossy(&database);
            let output = self.sql(&database, &check).await;
            for row in from_hex(&output.with_context(|| format!("database \"{name}\""))?)? {
                if let Some((name, value)) = String::from_utf8_lossy(&row).split_once('=') {
                    inventory.add(name, value);
                }
            }
        }
        Ok(inventory)
    }

    /// Returns what the user must be told.
    ///
    /// The source may still be running, and a subscription that ran here too would take rows from it.
    pub async fn disable_subscriptions(&self) -> anyhow::Result<Vec<String>> {
        let notices = in_hex(include_str!("subscriptions.sql"));
        let disable = "update pg_subscription set subenabled = false where subenabled;";
        let notices = from_hex(&self.sql(FIRST_DATABASE, &format!("{notices}{disable}")).await?)?;
        Ok(notices.iter().map(|notice| String::from_utf8_lossy(notice).into_owned()).collect())
    }

    /// Makes the recovered copy a first state. Returns the password of the role `postgres`.
    pub async fn prepare(&self, offered: Option<&str>) -> anyhow::Result<String> {
        let mut control = data_dir::read_control_file(self.data)?;
        if control.checkpoint().timeline != TIMELINE {
            // pg_resetwal keeps the timeline that it finds, and writes a checkpoint on it.
            let (timeline, previous_timeline) = (TIMELINE, TIMELINE);
            control.set_checkpoint(&CheckPoint {
                timeline,
                previous_timeline,
                ..control.checkpoint()
            });
            fs::write(self.data.join(CONTROL_FILE), control.encode())?;
            self.run("pg_resetwal", &[self.data.as_ref()], "").await?;
        }
        if !control.has_checksums() {
            progress("turning on data checksums in the copy");
            self.run("pg_checksums", &["--enable".as_ref(), "--no-sync".as_ref()], "").await?;
        }

        let (password, mut statements) = self.superuser(offered).await?;
        if !self.select(DATABASES).await?.iter().any(|name| name == b"postgres") {
            progress("the source has no database \"postgres\", so Flint has made one");
            statements += "create database postgres template template0;\n\n";
        }
        // Even with nothing to run, this puts back the settings that pg_resetwal forgets.
        self.sql(FIRST_DATABASE, &statements).await?;
        Ok(password)
    }

    /// Returns the password, and the statements that make it so.
    async fn superuser(&self, offered: Option<&str>) -> anyhow::Result<(String, String)> {
        let usable =
            "rolsuper and rolcanlogin and coalesce(rolvaliduntil, 'infinity') = 'infinity'";
        let stored = format!(
            "select coalesce(case when {usable} then rolpassword end, '') \
             from pg_authid where rolname = 'postgres'"
        );
        let stored = self.select(&stored).await?.pop();
        if let (Some(stored), Some(offered)) = (&stored, offered)
            && password::matches(&String::from_utf8_lossy(stored), "postgres", offered)
        {
            return Ok((offered.to_owned(), String::new()));
        }
        progress(
            "Flint has set a new password for the superuser \"postgres\"; \
             it is in the URL of each endpoint",
        );
        let password = Token::random().expose().to_owned();
        let verifier = postgres_protocol::password::scram_sha_256(password.as_bytes());
        let verb = if stored.is_some() { "alter" } else { "create" };
        let options = format!("superuser login password '{verifier}' valid until 'infinity'");
        Ok((password, format!("{verb} role postgres {options};\n\n")))
    }

    /// The bytes of each row of a query on shared catalogs, which has one column.
    async fn select(&self, query: &str) -> anyhow::Result<Vec<Vec<u8>>> {
        from_hex(&self.sql(FIRST_DATABASE, &in_hex(query)).await?)
    }

    /// Single-user mode listens nowhere, and starts none of the cluster's background work.
    /// A statement ends with a semicolon and an empty line.
    async fn sql(&self, database: &[u8], statements: &str) -> anyhow::Result<String> {
        let mut arguments = vec![OsStr::new("--single"), "-j".as_ref()];
        arguments.extend(OWN_SETTINGS.iter().flat_map(|it| ["-c".as_ref(), OsStr::new(it)]));
        arguments.extend(["--".as_ref(), OsStr::from_bytes(database)]);
        self.run("postgres", &arguments, statements).await
    }

    /// Runs a program on the copy, passes on its warnings, and returns its output.
    async fn run(
        &self,
        program: &str,
        arguments: &[&OsStr],
        input: &str,
    ) -> anyhow::Result<String> {
        let mut command = self.postgres.command(program);
        command.args(arguments).env("PGDATA", self.data);
        // A library that links libpq gets ours, as it does on a compute.
        command.env("LD_LIBRARY_PATH", self.postgres.dir().join("lib"));
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        die_with_parent(&mut command);
        let child = tokio::process::Command::from(command).kill_on_drop(true).spawn();
        let mut child = child.with_context(|| format!("cannot run {program}"))?;
        // It fits in the pipe. If the program has failed already, its own words say more.
        child.stdin.take().expect("it is piped").write_all(input.as_bytes()).await.ok();
        let output = child.wait_with_output().await?;

        let log = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "{}", explain(&log));
        let warnings = ["WARNING:  database", "WARNING:  collation"];
        log.lines().filter(|line| starts_with_any(line, &warnings)).for_each(progress);
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }
}

/// Makes a statement of a query with one column, whose rows `from_hex` can find in the output.
fn in_hex(query: &str) -> String {
    format!("select encode(textsend(it::text), 'hex') as found from ({query}) as query (it);\n\n")
}

fn from_hex(output: &str) -> anyhow::Result<Vec<Vec<u8>>> {
    let values = output.split("found = \"").skip(1).filter_map(|rest| rest.split('"').next());
    Ok(values.map(hex::decode).collect::<Result<_, _>>()?)
}

fn starts_with_any(line: &str, starts: &[&str]) -> bool {
    starts.iter().any(|start| line.starts_with(start))
}

/// Picks the cause of a failure from a program's log.
fn explain(log: &str) -> String {
    // Postgres gives a wrong setting as a LOG line, and then blames a file that the user never saw.
    let causes = ["FATAL", "PANIC", "DETAIL", "HINT", "LOG:  invalid value for parameter"];
    let noise = ["FATAL:  configuration file", "HINT:  Recreate the database with another locale"];
    let lines =
        log.lines().filter(|it| starts_with_any(it, &causes) && !starts_with_any(it, &noise));
    let mut lines: Vec<_> = lines.map(|line| line.trim_start_matches("LOG:  ")).collect();
    let missing_locale = ["parameter \"lc_", "recognized by setlocale", "could not create locale"];
    if missing_locale.iter().any(|sign| log.contains(sign)) {
        lines.push(LOCALE_ADVICE);
    }
    if lines.is_empty() { log.trim().into() } else { lines.join("\n") }
}
