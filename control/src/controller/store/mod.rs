//! The controller's database: what exists, and what should be running.

mod access;
mod branches;
mod endpoints;
mod tenants;

use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::str::FromStr;

use anyhow::{Context, ensure};
use flint_proto::agent_api::Name;
use parking_lot::Mutex;
use rusqlite::{Connection, Params, Row, Transaction};
use tokio::sync::watch;

pub use self::branches::{BranchRow, Discarded, Stage};
pub use self::endpoints::EndpointRow;
pub use self::tenants::{Policy, TenantRow};

/// The schema's version is the number of these that have run. Only ever add to the list.
const MIGRATIONS: [&str; 3] =
    [include_str!("schema.sql"), include_str!("schema-2.sql"), include_str!("schema-3.sql")];

/// Up to `count` rows, whose names follow `after`.
pub struct Window<'a> {
    pub after: &'a str,
    pub count: u32,
}

impl Window<'_> {
    pub const ALL: Window<'static> = Window { after: "", count: u32::MAX };
}

/// Every change is on disk when its method returns.
pub struct Store {
    db: Mutex<Connection>,
    changes: watch::Sender<u64>,
}

impl Store {
    pub fn open(path: &Path) -> anyhow::Result<Store> {
        let open = || {
            // It holds passwords. SQLite gives its other files the mode of this one.
            std::fs::File::options().append(true).create(true).mode(0o600).open(path)?;
            let mut db = Connection::open(path)?;
            let version: usize = db.pragma_query_value(None, "user_version", |row| row.get(0))?;
            let known = MIGRATIONS.len();
            ensure!(
                version <= known,
                "it has version {version}, and this build reads version {known}"
            );
            db.execute_batch(
                "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON",
            )?;
            for (done, migration) in MIGRATIONS.iter().enumerate().skip(version) {
                let transaction = db.transaction()?;
                transaction.execute_batch(migration)?;
                transaction.pragma_update(None, "user_version", done + 1)?;
                transaction.commit()?;
            }
            Ok(Store { db: Mutex::new(db), changes: watch::Sender::new(0) })
        };
        open().with_context(|| format!("cannot open {}", path.display()))
    }

    /// A number that rises with every change.
    pub fn changes(&self) -> watch::Receiver<u64> {
        self.changes.subscribe()
    }

    /// The bytes of a file that opens as the database is now.
    pub fn serialize(&self) -> anyhow::Result<Vec<u8>> {
        self.with(|db| Ok(db.serialize(rusqlite::MAIN_DB)?.to_vec()))
    }

    /// Makes a database that came from a backup fit for use with the agents in the settings.
    pub fn adapt_backup(&self, agents: &[Name]) -> anyhow::Result<()> {
        // A tenant that was being made may have been finished since, and must not be purged.
        self.change("DELETE FROM discarded", [])?;
        let (mut rows, nodes) = (self.endpoints(None)?, self.nodes()?);
        rows.retain(|row| !agents.contains(&row.agent) && nodes.iter().all(|it| it.0 != row.agent));
        let moved = rows.into_iter().zip(agents.iter().cycle().cloned());
        self.save_endpoints(
            &moved.map(|(row, agent)| EndpointRow { agent, ..row }).collect::<Vec<_>>(),
        )
    }

    pub fn is_done(&self, deed: &str) -> anyhow::Result<bool> {
        Ok(!self.select("SELECT 1 FROM done WHERE deed = ?", [deed], |_| Ok(()))?.is_empty())
    }

    pub fn note_done(&self, deed: &str) -> anyhow::Result<()> {
        self.change("INSERT OR IGNORE INTO done VALUES (?)", [deed])
    }

    fn transaction<T>(
        &self,
        work: impl FnOnce(&Transaction) -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        self.with(|db| {
            let transaction = db.transaction()?;
            let outcome = work(&transaction)?;
            transaction.commit()?;
            Ok(outcome)
        })
    }

    fn change(&self, statement: &str, values: impl Params) -> anyhow::Result<()> {
        self.with(|db| Ok(db.execute(statement, values).map(drop)?))
    }

    fn select<T>(
        &self,
        query: &str,
        values: impl Params,
        read: impl Fn(&Row) -> anyhow::Result<T>,
    ) -> anyhow::Result<Vec<T>> {
        self.with(|db| db.prepare_cached(query)?.query_and_then(values, read)?.collect())
    }

    fn with<T>(
        &self,
        work: impl FnOnce(&mut Connection) -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        tokio::task::block_in_place(|| {
            let mut db = self.db.lock();
            let (outcome, now) = (work(&mut db), db.total_changes());
            self.changes.send_if_modified(|before| std::mem::replace(before, now) != now);
            outcome
        })
        .context("the controller's database failed")
    }
}

fn parsed<T: FromStr<Err: Into<anyhow::Error>>>(row: &Row, column: usize) -> anyhow::Result<T> {
    row.get_ref(column)?.as_str()?.parse().map_err(Into::into)
}

fn optional<T: FromStr<Err: Into<anyhow::Error>>>(
    row: &Row,
    column: usize,
) -> anyhow::Result<Option<T>> {
    row.get_ref(column)?.as_str_or_null()?.map(|_| parsed(row, column)).transpose()
}

/// A null reads as JSON's.
fn json<T: serde::de::DeserializeOwned>(row: &Row, column: usize) -> anyhow::Result<T> {
    Ok(serde_json::from_str(row.get_ref(column)?.as_str_or_null()?.unwrap_or("null"))?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn newer_schema_is_refused() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("controller.db");
        Store::open(&path).unwrap().db.lock().pragma_update(None, "user_version", 99).unwrap();
        let error = format!("{:#}", Store::open(&path).err().unwrap());
        assert!(error.contains("has version 99, and this build reads version 3"), "{error}");
    }

    #[test]
    fn settings_of_primaries_and_tenants_become_their_branches() {
        let db = Connection::open_in_memory().unwrap();
        let rows = r#"
            INSERT INTO tenants VALUES ('t', '1', '{"timezone": "CET", "jit": "off"}', '');
            INSERT INTO branches (id, tenant, name, stage, origin, start)
                VALUES ('main', 't', 'main', 2, '', ''), ('bare', 't', 'bare', 0, '', '');
            INSERT INTO endpoints (tenant, name, branch, role, agent, port, settings, should_run, managed) VALUES
                ('t', 'a', 'main', 'primary', 'x', 1, '{"work_mem": "1MB"}', 0, 0),
                ('t', 'b', 'main', 'primary', 'x', 2, '{"timezone": "EST", "recovery_min_apply_delay": "1h"}', 1, 0),
                ('t', 'c', 'main', 'replica', 'x', 3, '{"timezone": "CET", "work_mem": "2MB"}', 1, 0);"#;
        let [first, second, third] = MIGRATIONS;
        db.execute_batch(&[first, second, rows, third].concat()).unwrap();

        let settings = |table: &str, name: &str| -> String {
            let query = format!("SELECT settings FROM {table} WHERE name = ?");
            db.query_row(&query, [name], |row| row.get(0)).unwrap()
        };
        let of_branch = |name| {
            let all: flint_proto::settings::BranchSettings =
                serde_json::from_str(&settings("branches", name)).unwrap();
            serde_json::to_string(&all.values()).unwrap()
        };
        assert_eq!(of_branch("main"), r#"{"timezone":"EST"}"#);
        assert_eq!(of_branch("bare"), r#"{"jit":"off","timezone":"CET"}"#);
        assert_eq!(settings("endpoints", "a"), r#"{"work_mem":"1MB"}"#);
        assert_eq!(settings("endpoints", "b"), r#"{"recovery_min_apply_delay":"1h"}"#);
        assert_eq!(settings("endpoints", "c"), r#"{"work_mem":"2MB"}"#);
    }
}
