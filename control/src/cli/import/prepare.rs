//! Making a copy of a cluster into a first state: recovered, checked, with checksums, on
//! timeline 1, and with a superuser whose password we know.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::Stdio;

use anyhow::{Context, ensure};
use flint_control::data_dir::{self, CONTROL_FILE};
use flint_pg::CheckPoint;
use flint_pg::wal::TIMELINE;
use flint_proto::agent_api::Settings;
use flint_service::process::die_with_parent;
use flint_service::{PgInstall, Token};
use tokio::io::AsyncWriteExt;

use super::password;
use crate::output::progress;

/// It is in every cluster, and nobody has changed it.
const FIRST_DATABASE: &[u8] = b"template0";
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
    /// Returns the password of the role `postgres`.
    pub async fn prepare(&self, offered: Option<&str>) -> anyhow::Result<String> {
        // Not as arguments, which every user can read.
        fs::write(self.data.join("postgresql.conf"), flint_agent::render(self.settings))?;
        self.postgres.hand_over(self.data)?;

        progress("recovering and checking the copy");
        let databases = self.select("datname", "pg_database where datconnlimit <> -2").await?;
        for database in &databases {
            let name = String::from_utf8_lossy(database);
            let checked = self.sql(database, include_str!("check.sql")).await;
            checked.with_context(|| format!("database \"{name}\""))?;
        }
        for name in self.select("subname", "pg_subscription where subenabled").await? {
            let name = String::from_utf8_lossy(&name);
            progress(format_args!("subscription \"{name}\" will run on the tenant's primary too"));
        }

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
        if !databases.iter().any(|name| name == b"postgres") {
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
        let stored = format!("coalesce(case when {usable} then rolpassword end, '')");
        let stored = self.select(&stored, "pg_authid where rolname = 'postgres'").await?.pop();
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

    /// The bytes of one value from each row of a shared catalog.
    async fn select(&self, value: &str, from: &str) -> anyhow::Result<Vec<Vec<u8>>> {
        let query =
            format!("select encode(textsend(({value})::text), 'hex') as found from {from};");
        let output = self.sql(FIRST_DATABASE, &query).await?;
        let values = output.split("found = \"").skip(1).filter_map(|rest| rest.split('"').next());
        Ok(values.map(hex::decode).collect::<Result<_, _>>()?)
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
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        die_with_parent(&mut command);
        let child = tokio::process::Command::from(command).kill_on_drop(true).spawn();
        let mut child = child.with_context(|| format!("cannot run {program}"))?;
        // It fits in the pipe. If the program has failed already, its own words say more.
        child.stdin.take().expect("it is piped").write_all(input.as_bytes()).await.ok();
        let output = child.wait_with_output().await?;

        let log = String::from_utf8_lossy(&output.stderr);
        let lines = |starts: &'static [&str]| {
            log.lines().filter(move |line| starts.iter().any(|start| line.starts_with(start)))
        };
        let causes: Vec<_> = lines(&["FATAL", "PANIC", "DETAIL", "HINT"]).collect();
        ensure!(
            output.status.success(),
            "{}",
            if causes.is_empty() { log.trim().into() } else { causes.join("\n") }
        );
        lines(&["WARNING:  database", "WARNING:  collation"]).for_each(progress);
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }
}
