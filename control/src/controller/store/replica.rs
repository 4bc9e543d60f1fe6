//! A standby's copy of the database. It is made anew at each start, so it is synced only when it
//! becomes the database.

use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::{fs, iter};

use anyhow::{Context, Result};
use flint_host::files::missing_is_fine;
use flint_service::metrics::Scrape;
use rusqlite::types::Value;
use rusqlite::{Connection, params_from_iter};

use super::journal::{ChangedRow, Changes};
use super::{Keys, version};

pub struct Replica {
    path: PathBuf,
    db: Connection,
}

fn remove(database: &Path) -> Result<()> {
    for suffix in ["", "-wal", "-shm"] {
        missing_is_fine(fs::remove_file(format!("{}{suffix}", database.display())))?;
    }
    Ok(())
}

impl Replica {
    /// An empty `file` is a database without tables.
    pub fn new(path: PathBuf, file: &[u8]) -> Result<Replica> {
        remove(&path)?;
        fs::File::options()
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(&path)?
            .write_all(file)?;
        let db = Connection::open(&path)?;
        version(&db).context("cannot use the database in the object store")?;
        // The log has the rows that a cascade deleted too. No password that an old key opens may
        // stay in a free part of the file.
        db.execute_batch(
            "PRAGMA synchronous = OFF; PRAGMA journal_mode = MEMORY;
             PRAGMA foreign_keys = OFF; PRAGMA secure_delete = ON",
        )?;
        Ok(Replica { path, db })
    }

    pub fn apply(mut self, changes: Changes) -> Result<Replica> {
        let rows = match changes {
            Changes::Rows(rows) => rows,
            Changes::Whole(file) => {
                drop(self.db);
                return Replica::new(self.path, &file);
            }
        };
        let db = self.db.transaction()?;
        // With all old versions gone first, no unique value is there twice on the way.
        for ChangedRow { table, rowid, .. } in &rows {
            db.prepare_cached(&format!("DELETE FROM {table} WHERE rowid = ?"))?.execute([rowid])?;
        }
        for ChangedRow { table, rowid, values } in rows {
            let Some(values) = values else { continue };
            let all = db.prepare_cached(&format!("SELECT * FROM {table}"))?;
            let (names, marks) = (all.column_names().join("\", \""), ", ?".repeat(values.len()));
            let insert = format!("INSERT INTO {table} (rowid, \"{names}\") VALUES (?{marks})");
            let values = iter::once(Value::Integer(rowid)).chain(values.into_iter().map(|it| it.0));
            db.prepare_cached(&insert)?.execute(params_from_iter(values))?;
        }
        db.commit()?;
        Ok(self)
    }

    /// Puts the copy in the place of `database`.
    pub fn install(self, database: &Path) -> Result<()> {
        drop(self.db);
        fs::File::open(&self.path)?.sync_all()?;
        remove(database)?;
        fs::rename(&self.path, database)?;
        Ok(fs::File::open(database.parent().context("it has no folder")?)?.sync_all()?)
    }
}

impl Keys {
    /// A standby has nothing to encrypt anew, since the leader does that.
    pub fn measure_on_standby(&self, scrape: &mut Scrape) {
        self.follow();
        self.forget_former();
        self.measure(scrape);
    }
}

#[cfg(test)]
mod tests {
    use flint_pg::Lsn;
    use rusqlite::Row;

    use super::super::{Store, select};
    use super::*;
    use crate::model::samples::{endpoint, root_branch, tenant};

    fn dump(db: &Connection) -> Vec<(String, Vec<Vec<Value>>)> {
        let tables = "SELECT name FROM main.sqlite_schema WHERE type = 'table' ORDER BY name";
        let cells =
            |row: &Row| (0..row.as_ref().column_count()).map(|it| Ok(row.get(it)?)).collect();
        let rows = |table: String| {
            let query = format!("SELECT rowid, * FROM {table} ORDER BY rowid");
            (table, select(db, &query, [], cells).unwrap())
        };
        select(db, tables, [], |row| Ok(row.get(0)?)).unwrap().into_iter().map(rows).collect()
    }

    #[test]
    fn a_copy_has_the_same_rows_with_the_same_rowids() {
        let dir = tempfile::tempdir().unwrap();
        let (store, row) = (Store::for_test(dir.path()), endpoint("e", root_branch(), "a"));
        let sql = |text: &str| store.with(|db| Ok(db.execute_batch(text)?)).unwrap();
        let steps: [&dyn Fn(); 7] = [
            &|| {},
            &|| {
                store.add_tenant(&tenant(), &row.branch, "password").unwrap();
                store.save_endpoint(&row).unwrap();
                sql("INSERT INTO tokens (name, hash) VALUES ('a', x'01'), ('b', x'02');
                     INSERT INTO audit (time, method, path) VALUES (1, 'PUT', '/')");
                for role in ["x", "y"] {
                    store.set_role_password(row.branch.id, role, "1", Lsn::ZERO).unwrap();
                }
            },
            &|| store.set_role_password(row.branch.id, "x", "2", Lsn::ZERO).unwrap(),
            // Two rows swap a unique value, and one gets another rowid.
            &|| {
                sql("UPDATE tokens SET hash = x'' WHERE name = 'a';
                     UPDATE tokens SET hash = x'01' WHERE name = 'b';
                     UPDATE tokens SET hash = x'02' WHERE name = 'a'; UPDATE audit SET id = 0")
            },
            &|| sql("BEGIN; DELETE FROM audit; ROLLBACK; DELETE FROM tokens"),
            &|| store.remove_endpoint(&row.key()).unwrap(),
            &|| store.remove_tenant(&row.tenant.name).unwrap(),
        ];
        let mut copy = Replica::new(dir.path().join("copy.db"), &[]).unwrap();
        for (number, step) in steps.into_iter().enumerate() {
            step();
            let taken = store.take_changes(number == 0, false).unwrap().unwrap();
            copy = copy.apply(taken.changes).unwrap();
            assert_eq!(dump(&copy.db), dump(&store.db.lock()), "after step {number}");
        }
    }
}
