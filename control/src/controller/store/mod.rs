//! The controller's database: what exists, and what should be running.

mod access;
mod accounts;
mod active;
mod audit;
mod branches;
mod controllers;
mod deleted_tenants;
mod endpoints;
mod events;
mod journal;
mod layout;
mod lines;
mod passwords;
mod replica;
mod restore;
mod role_passwords;
mod seal;
mod sources;
mod tenants;

use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::str::FromStr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result, ensure};
use flint_proto::TenantId;
use flint_proto::agent_api::Name;
use flint_service::BadToken;
use parking_lot::Mutex;
use rusqlite::{Connection, Params, Row, Transaction};
use tokio::sync::watch;

pub use self::journal::Taken;
pub use self::lines::Swap;
pub use self::replica::Replica;
pub use self::seal::Keys;
use crate::model::{Access, Active};

/// The schema's version is the number of these that have run. Only ever add to the list.
const MIGRATIONS: [&str; 9] = [
    include_str!("schema.sql"),
    include_str!("schema-2.sql"),
    include_str!("schema-3.sql"),
    include_str!("schema-4.sql"),
    include_str!("schema-5.sql"),
    include_str!("schema-6.sql"),
    include_str!("schema-7.sql"),
    include_str!("schema-8.sql"),
    include_str!("schema-9.sql"),
];

tokio::task_local! {
    /// The tenant whose token has made this task's request. Requests find rows by the tenant's name,
    /// which can pass to another tenant while they wait. From then on the store refuses them.
    pub static TOKEN_TENANT: (Name, TenantId);
}

type Read<T> = fn(&Row) -> Result<T>;

/// Up to `count` rows, whose names follow `after`.
pub struct Window<'a> {
    pub after: &'a str,
    pub count: u32,
    /// A pattern for `GLOB`, which a branch or an endpoint's branch must match.
    pub branches: &'a str,
}

impl<'a> Window<'a> {
    pub const ALL: Window<'static> = Window { after: "", count: u32::MAX, branches: "*" };

    pub fn seen_by(self, access: &'a Access) -> Window<'a> {
        Window { branches: access.branches.as_ref().map_or("*", |it| it.as_str()), ..self }
    }
}

/// When a change goes to the object store.
enum Backup {
    Now,
    /// With the next other change, or after some minutes. This is for what changes all the time.
    Later,
}

/// Every change is on disk when its method returns.
pub struct Store {
    db: Mutex<Connection>,
    keys: Keys,
    changes: watch::Sender<u64>,
    was_migrated: bool,
    has_deferred_changes: AtomicBool,
    active: Mutex<Arc<Active>>,
}

impl Store {
    pub fn open(path: &Path, keys: &Keys) -> Result<Store> {
        Store::open_with(path, keys, false)
    }

    /// A backup must be of use without any key, so passwords that none opens are replaced.
    pub fn open_restored(path: &Path, keys: &Keys) -> Result<Store> {
        Store::open_with(path, keys, true)
    }

    fn open_with(path: &Path, keys: &Keys, may_replace_passwords: bool) -> Result<Store> {
        let open = || {
            // SQLite gives its other files the mode of this one.
            std::fs::File::options().append(true).create(true).mode(0o600).open(path)?;
            let mut db = Connection::open(path)?;
            let found = version(&db)?;
            db.execute_batch(
                "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON",
            )?;
            for (done, migration) in MIGRATIONS.iter().enumerate().skip(found) {
                let transaction = db.transaction()?;
                transaction.execute_batch(migration)?;
                transaction.pragma_update(None, "user_version", done + 1)?;
                transaction.commit()?;
            }
            queue_changes(&db)?;
            queue_unlogged_rows(&db)?;
            let store = Store {
                db: db.into(),
                keys: keys.clone(),
                // Opening counts as a change, so nothing rests on it before it is in the log.
                changes: watch::Sender::new(1),
                was_migrated: found < MIGRATIONS.len(),
                has_deferred_changes: false.into(),
                active: Mutex::default(),
            };
            store.reseal_passwords(may_replace_passwords)?;
            store.wipe_clear_passwords()?;
            store.reseal_role_passwords().map(|()| store)
        };
        open().with_context(|| format!("cannot open {}", path.display()))
    }

    #[cfg(test)]
    fn for_test(dir: &Path) -> Store {
        let keys = Keys::new(&[&flint_service::Token::new("key").unwrap()]);
        Store::open(&dir.join("controller.db"), &keys).unwrap()
    }

    /// A number that rises with every change that must go to the log at once.
    pub fn changes(&self) -> watch::Receiver<u64> {
        self.changes.subscribe()
    }

    /// Whether a step that is taken only once has been taken.
    pub fn is_done(&self, step: &str) -> Result<bool> {
        self.exists("SELECT 1 FROM done WHERE deed = ?", [step])
    }

    pub fn note_done(&self, step: &str) -> Result<()> {
        self.change("INSERT OR IGNORE INTO done VALUES (?)", [step])
    }

    fn transaction<T>(&self, work: impl FnOnce(&Transaction) -> Result<T>) -> Result<T> {
        self.with(|db| {
            let transaction = db.transaction()?;
            let outcome = work(&transaction)?;
            transaction.commit()?;
            Ok(outcome)
        })
    }

    fn change(&self, statement: &str, values: impl Params) -> Result<()> {
        self.changes_a_row(statement, values).map(drop)
    }

    fn changes_a_row(&self, statement: &str, values: impl Params) -> Result<bool> {
        self.with(|db| Ok(db.execute(statement, values)? > 0))
    }

    fn exists(&self, query: &str, values: impl Params) -> Result<bool> {
        self.with(|db| Ok(db.prepare_cached(query)?.exists(values)?))
    }

    fn count(&self, query: &str, values: impl Params) -> Result<u32> {
        self.with(|db| Ok(db.prepare_cached(query)?.query_row(values, |row| row.get(0))?))
    }

    fn select<T>(&self, query: &str, values: impl Params, read: Read<T>) -> Result<Vec<T>> {
        self.with(|db| select(db, query, values, read))
    }

    /// Commits without waiting for the disk. Any later change that waits makes this durable too, so
    /// a note is as safe as the change that follows it.
    fn without_sync<T>(&self, work: impl FnOnce(&Connection) -> Result<T>) -> Result<T> {
        self.with_backup(Backup::Later, |db| {
            db.pragma_update(None, "synchronous", "NORMAL")?;
            let outcome = work(db);
            db.pragma_update(None, "synchronous", "FULL")?;
            outcome
        })
    }

    fn with<T>(&self, work: impl FnOnce(&mut Connection) -> Result<T>) -> Result<T> {
        self.with_backup(Backup::Now, work)
    }

    fn with_backup<T>(
        &self,
        backup: Backup,
        work: impl FnOnce(&mut Connection) -> Result<T>,
    ) -> Result<T> {
        tokio::task::block_in_place(|| {
            let mut db = self.db.lock();
            if let Ok((name, id)) = TOKEN_TENANT.try_get() {
                let mut query =
                    db.prepare_cached("SELECT 1 FROM tenants WHERE name = ? AND id = ?")?;
                ensure!(query.exists([name.as_str(), &id.to_string()])?, BadToken::Wrong);
            }
            let (before, outcome) = (db.total_changes(), work(&mut db));
            match backup {
                _ if db.total_changes() == before => {}
                Backup::Now => self.changes.send_modify(|count| *count += 1),
                Backup::Later => self.has_deferred_changes.store(true, Ordering::SeqCst),
            }
            outcome
        })
        .context("the controller's database failed")
    }
}

/// Refuses a database that a later build has written.
fn version(db: &Connection) -> Result<usize> {
    let found: usize = db.pragma_query_value(None, "user_version", |row| row.get(0))?;
    let known = MIGRATIONS.len();
    ensure!(found <= known, "it has version {found}, and this build reads version {known}");
    Ok(found)
}

/// Sets up the queue of changed tenants, which exists only in this connection's memory.
fn queue_changes(db: &Connection) -> rusqlite::Result<()> {
    db.execute_batch(
        "PRAGMA temp_store = MEMORY; CREATE TEMP TABLE changed (tenant TEXT PRIMARY KEY);
         INSERT INTO changed SELECT name FROM tenants",
    )?;
    for (table, tenant) in [("tenants", "name"), ("branches", "tenant"), ("endpoints", "tenant")] {
        for (event, row) in [("INSERT", "new"), ("UPDATE", "new"), ("DELETE", "old")] {
            db.execute_batch(&format!(
                "CREATE TEMP TRIGGER {table}_{event} AFTER {event} ON {table}
                 BEGIN INSERT INTO changed VALUES ({row}.{tenant}) ON CONFLICT DO NOTHING; END"
            ))?;
        }
    }
    Ok(())
}

/// Sets up the list of rows that `journal` has yet to give to the log.
fn queue_unlogged_rows(db: &Connection) -> Result<()> {
    // Without recursive triggers, none would fire for a row that REPLACE deletes.
    db.execute_batch(
        "PRAGMA recursive_triggers = ON;
         CREATE TEMP TABLE unlogged (name TEXT, id INTEGER, PRIMARY KEY (name, id)) WITHOUT ROWID",
    )?;
    let tables =
        "SELECT name FROM main.sqlite_schema WHERE type = 'table' AND name NOT GLOB 'sqlite_*'";
    for table in select(db, tables, [], |row| Ok(row.get::<_, String>(0)?))? {
        let [old, new] = ["old", "new"].map(|row| format!("('{table}', {row}.rowid)"));
        for (event, rows) in [("UPDATE", format!("{old}, {new}")), ("INSERT", new), ("DELETE", old)]
        {
            db.execute_batch(&format!(
                "CREATE TEMP TRIGGER log_{table}_{event} AFTER {event} ON {table}
                 BEGIN INSERT INTO unlogged VALUES {rows} ON CONFLICT DO NOTHING; END"
            ))?;
        }
    }
    Ok(())
}

fn select<T>(db: &Connection, query: &str, values: impl Params, read: Read<T>) -> Result<Vec<T>> {
    db.prepare_cached(query)?.query_and_then(values, read)?.collect()
}

fn parsed<T: FromStr<Err: Into<anyhow::Error>>>(row: &Row, column: usize) -> Result<T> {
    row.get_ref(column)?.as_str()?.parse().map_err(Into::into)
}

fn optional<T: FromStr<Err: Into<anyhow::Error>>>(row: &Row, column: usize) -> Result<Option<T>> {
    row.get_ref(column)?.as_str_or_null()?.map(|_| parsed(row, column)).transpose()
}

/// An SQL null is read as a JSON null.
fn json<T: serde::de::DeserializeOwned>(row: &Row, column: usize) -> Result<T> {
    Ok(serde_json::from_str(row.get_ref(column)?.as_str_or_null()?.unwrap_or("null"))?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn newer_schema_is_refused() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("controller.db");
        Store::for_test(dir.path()).db.lock().pragma_update(None, "user_version", 99).unwrap();
        let error = format!("{:#}", Store::open(&path, &Keys::new(&[])).err().unwrap());
        assert!(error.contains("has version 99, and this build reads version 9"), "{error}");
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
        let [first, second, third, ..] = MIGRATIONS;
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
