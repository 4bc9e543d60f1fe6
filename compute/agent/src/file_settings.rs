//! Asking a running compute, through `pg_file_settings`, what it makes of its configuration files.
//!
//! This is the agent's only SQL session. Users can keep it out, by taking every connection or by
//! changing roles and databases, so each caller has a course for when there is no verdict.

use std::collections::BTreeSet;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::time::Duration;

use anyhow::Context;
use futures_util::future::poll_fn;
use nix::libc;
use tokio::net::UnixStream;
use tokio_postgres::error::{DbError, SqlState};
use tokio_postgres::types::Type;
use tokio_postgres::{AsyncMessage, Client, NoTls};

use crate::run::{Run, bounded};

const VERDICT_WAIT: Duration = Duration::from_secs(10);
/// Any database will do, and either of these may be gone or closed.
const DATABASES: [&str; 2] = ["postgres", "template1"];
const NOTICES_MAX: usize = 1000;

/// These override whatever the server, the role or the database has, so that no user's code runs
/// in the session and no user's limit ends it. Postgres explains a refused value only at `debug3`.
const SESSION_OPTIONS: &str = "-c search_path=pg_catalog -c role=none -c event_triggers=off \
    -c local_preload_libraries= -c session_preload_libraries= -c post_auth_delay=0 \
    -c default_transaction_read_only=on -c default_transaction_isolation=read\\ committed \
    -c statement_timeout=10s -c transaction_timeout=0 -c lock_timeout=0 -c idle_session_timeout=0 \
    -c idle_in_transaction_session_timeout=0 -c debug_parallel_query=off -c jit=off \
    -c flint.fresh_reads=off -c client_min_messages=debug3";

/// Reading the view also sets `pending_restart` in the session, so this query comes first.
const NOT_APPLIED: &str = "select array(select lower(name) from pg_file_settings \
    where error is not null and lower(name) = any($1))";
/// Postgres leaves the flag on for a setting that was added to a file and removed again. So the
/// flag counts only if the setting is in a file now (`$2`), or the running value came from one.
const PENDING_RESTART: &str = "select array(select lower(name) from pg_settings \
    where pending_restart and lower(name) = any($1) \
    and (lower(name) = any($2) or source = 'configuration file'))";

pub enum Verdict {
    InEffect,
    NeedsRestart,
    /// A value is invalid. The text is Postgres's explanation.
    Refused(String),
}

/// Judges the settings with these names, as the files have them now. The postmaster handles a
/// SIGHUP before it accepts another connection, so a verdict also shows that a reload has ended.
pub async fn verdict(run: &Run, names: &BTreeSet<String>) -> Option<Verdict> {
    let (key, names) = (&run.key, Vec::from_iter(names.iter().cloned()));
    for database in DATABASES {
        let answer = tokio::time::timeout(VERDICT_WAIT, ask(run, database, &names)).await;
        match answer.context("it does not answer").and_then(|answer| answer) {
            Ok(verdict) => return Some(verdict),
            Err(error) => {
                tracing::info!("cannot ask {key} in {database} about its settings: {error:#}")
            }
        }
    }
    None
}

async fn ask(run: &Run, database: &str, names: &[String]) -> anyhow::Result<Verdict> {
    let mut login = tokio_postgres::Config::new();
    login.user("postgres").dbname(database).application_name("flint-agent");
    let socket = open_socket(run).await.context("cannot connect to its socket")?;
    let (client, mut connection) =
        login.options(SESSION_OPTIONS).connect_raw(bounded(socket), NoTls).await?;

    // Once the queries have dropped the client, the connection says goodbye and ends.
    let collect_notices = async {
        let mut notices = Vec::new();
        while let Some(Ok(message)) = poll_fn(|context| connection.poll_message(context)).await {
            if let AsyncMessage::Notice(notice) = message
                && is_refusal(&notice)
                && notices.len() < NOTICES_MAX
            {
                notices.push(notice);
            }
        }
        // This fails any query that still waits.
        drop(connection);
        notices
    };
    let (found, notices) = tokio::join!(find_not_applied(client, names), collect_notices);
    let [not_applied, pending] = found?;
    Ok(match not_applied.iter().find(|name| !pending.contains(name)) {
        Some(name) => Verdict::Refused(explain(name, &notices)),
        None if pending.is_empty() => Verdict::InEffect,
        None => Verdict::NeedsRestart,
    })
}

/// Connects through a descriptor of the socket's file. Its path may be too long for a socket
/// address, and a link that the Postgres user has put in its place must not be followed.
async fn open_socket(run: &Run) -> std::io::Result<UnixStream> {
    let path = run.data_dir.join(format!(".s.PGSQL.{}", run.address.port()));
    let file =
        File::options().read(true).custom_flags(libc::O_PATH | libc::O_NOFOLLOW).open(path)?;
    UnixStream::connect(format!("/proc/self/fd/{}", file.as_raw_fd())).await
}

/// Returns the settings whose values in the files cannot be applied, and those that a restart
/// would change.
async fn find_not_applied(client: Client, names: &[String]) -> anyhow::Result<[Vec<String>; 2]> {
    // A prepared statement would be closed as the session ends, and Postgres would log a lost client.
    let names = (&names as _, Type::TEXT_ARRAY);
    let not_applied: Vec<String> =
        client.query_typed_one(NOT_APPLIED, std::slice::from_ref(&names)).await?.try_get(0)?;
    let both = [names, (&not_applied as _, Type::TEXT_ARRAY)];
    let pending = client.query_typed_one(PENDING_RESTART, &both).await?.try_get(0)?;
    Ok([not_applied, pending])
}

fn is_refusal(notice: &DbError) -> bool {
    ![SqlState::SUCCESSFUL_COMPLETION, SqlState::CANT_CHANGE_RUNTIME_PARAM].contains(notice.code())
}

fn explain(name: &str, notices: &[DbError]) -> String {
    let Some(notice) = notices.iter().find(|notice| notice.message().contains(name)) else {
        return format!("invalid value for parameter \"{name}\"");
    };
    format!("{} {}", notice.message(), notice.detail().unwrap_or_default()).trim_end().to_owned()
}
