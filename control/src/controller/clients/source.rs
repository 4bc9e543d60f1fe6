//! What the controller asks of a stock primary that a tenant follows.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use flint_control::upstream::{Connection, DATABASES, Login};
use flint_pg::Lsn;
use postgres_protocol::escape::escape_literal;

use crate::model::{Source, SourceLogin};

/// No session can write by default. One that insists waits at its commit for a standby that does
/// not exist, so it is not told that it has committed.
const CLOSED: [(&str, &str); 3] = [
    ("default_transaction_read_only", "on"),
    ("synchronous_commit", "on"),
    ("synchronous_standby_names", "moved_to_flint"),
];
const POLL: Duration = Duration::from_millis(5);
const OTHER_SESSIONS: &str = "from pg_stat_activity \
    where backend_type = 'client backend' and pid != pg_backend_pid()";
const MAY_WRITE: &str = "set default_transaction_read_only = off; set synchronous_commit = local";
/// Stock logs the next 32 values at once, and none at all for a sequence that it has just copied.
/// This goes by OIDs, because a name could pass to a view with its owner's code meanwhile.
const LOG_SEQUENCES: &str = "do $$ declare it regclass; begin
    for it in select oid from pg_class where relkind = 'S' and relpersistence = 'p' loop
        perform setval(it, last_value, is_called) from pg_get_sequence_data(it);
        commit;
    end loop; end $$";

/// Connects for replication, and returns the end of the source's WAL too.
pub async fn replicate(source: &SourceLogin, system_id: u64) -> Result<(Connection, Lsn)> {
    let (connection, found) = source.login.replicate().await?;
    ensure!(found.system_id == system_id, "another cluster has the source's address now");
    ensure!(
        found.timeline == source.timeline,
        "the source has had a failover or a restore, and is on timeline {} in place of {}",
        found.timeline,
        source.timeline
    );
    Ok((connection, found.end))
}

/// Runs one statement in a session of its own.
pub async fn run(login: &Login, statement: &str) -> Result<()> {
    let mut session = login.connect(&login.database, false).await?;
    session.query(statement).await?;
    session.close().await;
    Ok(())
}

/// Waits for the slot's sender to end, and does nothing if the slot is gone.
pub async fn drop_slot(login: &Login, slot: &str) -> Result<()> {
    let rows = format!("from pg_replication_slots where slot_name = '{slot}'");
    let mut session = login.connect(&login.database, false).await?;
    while session.column(&format!("select active {rows}")).await? == ["t"] {
        tokio::time::sleep(10 * POLL).await;
    }
    session.query(&format!("select pg_drop_replication_slot(slot_name) {rows}")).await?;
    session.close().await;
    Ok(())
}

/// Returns a sentence for each thing that the source has and its WAL does not carry over.
pub async fn losses(login: &Login, source: &Source) -> Result<Vec<String>> {
    let query = include_str!("losses.sql").replace(":copied_at", &source.copied_at.to_string());
    in_each_database(login, &query).await
}

async fn in_each_database(login: &Login, statement: &str) -> Result<Vec<String>> {
    let (mut first, mut rows) = (login.connect(&login.database, true).await?, Vec::new());
    for database in first.column(DATABASES).await? {
        let mut session = login.connect(&database, true).await?;
        session.query(MAY_WRITE).await?;
        let found = session.column(statement).await;
        rows.extend(found.with_context(|| format!("database \"{database}\""))?);
        session.close().await;
    }
    first.close().await;
    Ok(rows)
}

/// Returns the statements that put the settings which [`close`] changes back as they are now.
pub async fn reopening(login: &Login) -> Result<Vec<String>> {
    let (mut session, mut statements) = (login.connect(&login.database, true).await?, Vec::new());
    for (name, _) in CLOSED {
        let query = format!(
            "select setting from pg_file_settings \
             where name = '{name}' and sourcefile like '%/postgresql.auto.conf'"
        );
        statements.push(match session.column(&query).await?.pop() {
            Some(value) => format!("alter system set {name} = {}", escape_literal(&value)),
            None => format!("alter system reset {name}"),
        });
    }
    session.close().await;
    Ok(statements)
}

pub async fn configure(login: &Login, statements: &[String]) -> Result<()> {
    let mut session = login.connect(&login.database, true).await?;
    for statement in statements {
        session.query(statement).await?;
    }
    session.query("select pg_reload_conf()").await?;
    session.close().await;
    Ok(())
}

/// Ends all writing on the source, and returns the end of its WAL. The caller bounds the wait.
pub async fn close(login: &Login) -> Result<Lsn> {
    configure(login, &CLOSED.map(|(name, value)| format!("alter system set {name} = {value}")))
        .await?;
    // The postmaster reloads before it takes this connection, so later sessions have the settings.
    let mut session = login.connect(&login.database, true).await?;
    for (name, value) in CLOSED {
        let is_set = session.column(&format!("show {name}")).await? == [value];
        ensure!(
            is_set,
            "its command line, or a setting of the role or the database, overrides {name}"
        );
    }
    await_hanging_commits(login, &mut session).await?;
    // A transaction that began before the reload can still write.
    let end =
        format!("select case when pg_terminate_backend(pid) then pid else 0 end {OTHER_SESSIONS}");
    let ended = session.column(&end);
    let left =
        format!("select pid {OTHER_SESSIONS} and pid = any('{{{}}}')", ended.await?.join(","));
    while !session.column(&left).await?.is_empty() {
        tokio::time::sleep(POLL).await;
    }
    in_each_database(login, LOG_SEQUENCES).await?;
    // The switch also flushes the commits that were asynchronous.
    let [end] = session.row("select pg_switch_wal()").await?;
    session.close().await;
    Ok(end.parse::<Lsn>()?.canonical())
}

/// Commits wait for a standby only once the checkpointer has reloaded, which it may put off.
async fn await_hanging_commits(login: &Login, watcher: &mut Connection) -> Result<()> {
    let mut probe = login.connect(&login.database, true).await?;
    let [pid] = probe.row("select pg_backend_pid()").await?;
    let commit = async {
        loop {
            probe.query("select pg_current_xact_id(), pg_log_standby_snapshot()").await?;
            tokio::time::sleep(POLL).await;
        }
    };
    let hangs = format!(
        "select pid {OTHER_SESSIONS} and pid = {} and wait_event = 'SyncRep'",
        pid.parse::<u32>()?
    );
    let watch = async {
        while watcher.column(&hangs).await?.is_empty() {
            tokio::time::sleep(POLL).await;
        }
        Ok(())
    };
    tokio::select! { outcome = commit => outcome, outcome = watch => outcome }
}
