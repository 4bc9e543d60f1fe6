//! The changes that are not in the log yet.
//!
//! Triggers note the rowid of every row that changes. An entry of the log then has those rows as
//! they are now, so a copy gets the same rowids, by which some queries order.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use anyhow::{Context, Result};
use rusqlite::types::Value;
use rusqlite::{Connection, OptionalExtension, Row};
use serde::{Deserialize, Serialize};

use super::passwords::CLEAR_BACKUPS;
use super::{Store, controllers, select};
use crate::model::ControllerRow;

/// A long transaction must not hold up the heartbeats, which can go without its changes.
const LOCK_WAIT: Duration = Duration::from_millis(200);

/// This is part of the log's format.
#[derive(Serialize, Deserialize)]
pub enum Changes {
    Rows(Vec<ChangedRow>),
    /// The database's file.
    Whole(bytes::Bytes),
}

impl Changes {
    pub fn is_empty(&self) -> bool {
        matches!(self, Changes::Rows(rows) if rows.is_empty())
    }
}

#[derive(Serialize, Deserialize)]
pub struct ChangedRow {
    pub(super) table: String,
    pub(super) rowid: i64,
    /// A row that is gone has none.
    pub(super) values: Option<Vec<Cell>>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Cell(#[serde(with = "StoredValue")] pub Value);

#[derive(Serialize, Deserialize)]
#[serde(remote = "Value")]
enum StoredValue {
    Null,
    Integer(i64),
    Real(f64),
    Text(String),
    Blob(Vec<u8>),
}

/// The database at one moment between two transactions.
pub struct Taken {
    /// The value of [`Store::changes`] at that moment.
    pub count: u64,
    pub changes: Changes,
    pub controllers: Vec<ControllerRow>,
    pub snapshot: Option<bytes::Bytes>,
}

fn changed_rows(db: &Connection) -> Result<Vec<ChangedRow>> {
    let noted = select(db, "SELECT name, id FROM unlogged", [], |row| Ok(row.try_into()?))?;
    let cells =
        |row: &Row| (0..row.as_ref().column_count()).map(|it| row.get(it).map(Cell)).collect();
    let read = |(table, rowid): (String, i64)| {
        let mut query = db.prepare_cached(&format!("SELECT * FROM {table} WHERE rowid = ?"))?;
        Ok(ChangedRow { values: query.query_row([rowid], cells).optional()?, table, rowid })
    };
    noted.into_iter().map(read).collect()
}

impl Store {
    pub fn has_deferred_changes(&self) -> bool {
        self.has_deferred_changes.load(SeqCst)
    }

    /// Whether opening has changed more than the triggers see.
    pub fn was_rewritten(&self) -> Result<bool> {
        Ok(self.was_migrated || self.has_clear_backups()?)
    }

    /// Whether an older backup may have passwords in the clear.
    pub fn has_clear_backups(&self) -> Result<bool> {
        self.is_done(CLEAR_BACKUPS)
    }

    pub fn note_no_clear_backups(&self) -> Result<()> {
        self.change("DELETE FROM done WHERE deed = ?", [CLEAR_BACKUPS])
    }

    /// Takes the changes since the last call, unless the database is busy.
    pub fn take_changes(&self, whole: bool, with_snapshot: bool) -> Result<Option<Taken>> {
        // This bypasses `with`, because emptying the queue is no change.
        let take = || {
            let Some(db) = self.db.try_lock_for(LOCK_WAIT) else { return Ok(None) };
            let file = (whole || with_snapshot).then(|| db.serialize(rusqlite::MAIN_DB));
            let snapshot = file.transpose()?.map(|it| bytes::Bytes::copy_from_slice(&it));
            let changes = match snapshot.clone().filter(|_| whole) {
                Some(file) => Changes::Whole(file),
                None => Changes::Rows(changed_rows(&db)?),
            };
            let (count, controllers) = (*self.changes.borrow(), controllers::load(&db)?);
            db.execute("DELETE FROM unlogged", [])?;
            self.has_deferred_changes.store(false, SeqCst);
            anyhow::Ok(Some(Taken { count, changes, controllers, snapshot }))
        };
        tokio::task::block_in_place(take).context("the controller's database failed")
    }
}
