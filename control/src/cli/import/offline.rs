//! Running Postgres's programs, and SQL in single-user mode, on a data directory that has no
//! server.

use std::ffi::OsStr;
use std::fs::DirBuilder;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, ensure};
use flint_host::PgInstall;
use flint_host::files::write_durably;
use flint_host::process::die_with_parent;
use flint_proto::agent_api::Settings;
use flint_proto::setting_rules::render;
use percent_encoding::{NON_ALPHANUMERIC, percent_encode};
use tokio::io::AsyncWriteExt;

use super::needs::LOCALE_ADVICE;
use crate::output::progress;

/// This database is in every cluster, and nobody has changed it.
pub const FIRST_DATABASE: &[u8] = b"template0";
/// These override the source's settings, which were chosen for its users and not for an import.
const OWN_SETTINGS: [&str; 10] = [
    "allow_in_place_tablespaces=on",
    "default_transaction_read_only=off",
    "exit_on_error=on",
    "fsync=off",
    "log_line_prefix=",
    // Each has to be at least two of the source's WAL segments.
    "max_wal_size=2GB",
    "min_wal_size=2GB",
    "search_path=pg_catalog",
    "standard_conforming_strings=on",
    "statement_timeout=0",
];

/// These also override what a role or a database has. The standby replays no further, so a lock
/// that it holds would never be released.
const STANDBY_SESSION: &str = "-c search_path=pg_catalog -c event_triggers=off -c role=none \
    -c session_preload_libraries= -c local_preload_libraries= -c statement_timeout=0 \
    -c lock_timeout=1s -c default_transaction_isolation=read\\ committed \
    -c standard_conforming_strings=on -c client_min_messages=error";

pub struct OfflineCluster {
    pub postgres: PgInstall,
    pub data: PathBuf,
    /// The folder of a socket, while the cluster runs as a standby. SQL then goes there.
    pub standby: Option<String>,
}

impl OfflineCluster {
    pub fn new(postgres: PgInstall, data: PathBuf) -> OfflineCluster {
        OfflineCluster { postgres, data, standby: None }
    }

    /// Makes an empty cluster in `data`, which must not exist.
    pub async fn initdb(&self, options: &[&OsStr]) -> anyhow::Result<()> {
        DirBuilder::new().mode(0o700).create(&self.data)?;
        self.postgres.hand_over(&self.data)?;
        self.run("initdb", &[&["--no-sync".as_ref()], options].concat(), "").await.map(drop)
    }

    /// Writes a file for Postgres to read. A link that its user has put there is not followed.
    pub fn write(&self, file: &str, bytes: impl AsRef<[u8]>) -> anyhow::Result<()> {
        write_durably(&self.data.join(file), bytes.as_ref())?;
        Ok(self.postgres.hand_over(&self.data.join(file))?)
    }

    /// Gives Flint's Postgres these settings, and this machine's folders of extensions.
    pub fn configure(&self, mut settings: Settings) -> anyhow::Result<()> {
        settings.extend(self.postgres.extensions().settings());
        self.write("postgresql.conf", render(&settings))
    }

    /// Runs a query with one column on the shared catalogs, and returns the bytes of each row.
    pub async fn select(&self, query: &str) -> anyhow::Result<Vec<Vec<u8>>> {
        self.sql(FIRST_DATABASE, &in_hex(query)).await
    }

    /// Single-user mode listens nowhere, and starts none of the cluster's background work.
    /// A statement ends with a semicolon and an empty line. Returns the rows of [`in_hex`] queries.
    pub async fn sql(&self, database: &[u8], statements: &str) -> anyhow::Result<Vec<Vec<u8>>> {
        if let Some(socket) = &self.standby {
            return self.sql_on_standby(socket, database, statements).await;
        }
        let mut arguments = vec![OsStr::new("--single"), "-j".as_ref()];
        arguments.extend(OWN_SETTINGS.iter().flat_map(|it| ["-c".as_ref(), OsStr::new(it)]));
        arguments.extend(["--".as_ref(), OsStr::from_bytes(database)]);
        let output = self.run("postgres", &arguments, statements).await?;
        let values = output.split("found = \"").skip(1).filter_map(|rest| rest.split('"').next());
        Ok(values.map(hex::decode).collect::<Result<_, _>>()?)
    }

    async fn sql_on_standby(
        &self,
        socket: &str,
        database: &[u8],
        statements: &str,
    ) -> anyhow::Result<Vec<Vec<u8>>> {
        // Only single-user mode can enter the first database.
        let database = if database == FIRST_DATABASE { b"postgres" } else { database };
        let [database, socket, options] = [database, socket.as_bytes(), STANDBY_SESSION.as_bytes()]
            .map(|it| percent_encode(it, NON_ALPHANUMERIC));
        let url = format!("postgresql://postgres@{socket}:5432/{database}?options={options}");
        let output =
            self.run("psql", &["-XAt", "-d", &url, "-c", statements].map(OsStr::new), "").await?;
        Ok(output.lines().map(hex::decode).collect::<Result<_, _>>()?)
    }

    /// A command for one of Postgres's programs, which finds this cluster by itself.
    pub fn command(&self, program: &str) -> Command {
        let mut command = self.postgres.command(program);
        command.env("PGDATA", &self.data);
        // Without TZ, initdb reads every time zone file to guess the machine's zone.
        command.env("TZ", "UTC");
        // A library that links libpq gets ours, as it does on a compute.
        command.env("LD_LIBRARY_PATH", self.postgres.dir().join("lib"));
        command
    }

    /// Runs a program on the copy, passes on its warnings, and returns its output.
    pub async fn run(&self, program: &str, args: &[&OsStr], input: &str) -> anyhow::Result<String> {
        let mut command = self.command(program);
        command.args(args).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        die_with_parent(&mut command);
        let child = tokio::process::Command::from(command).kill_on_drop(true).spawn();
        let mut child = child.with_context(|| format!("cannot run {program}"))?;
        // The input fits in the pipe. If the program has failed already, its log explains more than
        // an error from this write would.
        child.stdin.take().expect("it is piped").write_all(input.as_bytes()).await.ok();
        let output = child.wait_with_output().await?;

        let log = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "{}", explain(&log));
        let warnings = ["WARNING:  database", "WARNING:  collation"];
        log.lines().filter(|line| starts_with_any(line, &warnings)).for_each(progress);
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }
}

/// Makes a statement of a query with one column, whose rows `sql` can find in the output.
pub fn in_hex(query: &str) -> String {
    format!("select encode(textsend(it::text), 'hex') as found from ({query}) as query (it);\n\n")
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
