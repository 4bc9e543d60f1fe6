//! Tracks which relations would be left without an owner if the primary died now.
//!
//! The next primary drops them. That cannot be undone, so a relation stays on the list only
//! while every record agrees that it lives and dies with one transaction.

use std::collections::HashMap;

use flint_pg::{FullXid, Lsn, Oid, RelFileLocator, Xid};

use crate::kept::Uncommitted;
use crate::state::Folder;
use crate::store::{Batch, Result, StoreView, TableId};

pub struct Orphans {
    table: Uncommitted,
    /// Each listed relation's creator. Invariant: this map has exactly the table's keys.
    creators: HashMap<RelFileLocator, FullXid>,
}

/// The key under which a new database's folder is listed.
pub fn of_folder(Folder { tablespace, database }: Folder) -> RelFileLocator {
    RelFileLocator { tablespace, database, relation: Oid::INVALID }
}

impl Orphans {
    pub fn load(view: &mut StoreView<'_>) -> Result<Orphans> {
        let table = Uncommitted::load(view, TableId::Uncommitted)?;
        let creators = table.rows().keys().map(|(xid, rel)| (*rel, *xid)).collect();
        Ok(Orphans { table, creators })
    }

    pub fn memory_bytes(&self) -> usize {
        2 * self.table.memory_bytes()
    }

    /// Lists a new relation under its creating record's `xid`. A record that finds the relation
    /// there already may be taking over what a failed transaction left.
    pub fn note_creation(
        &mut self,
        batch: &mut Batch,
        lsn: Lsn,
        (xid, rel): (Option<FullXid>, RelFileLocator),
        is_new: bool,
    ) {
        if self.creators.get(&rel) != xid.as_ref() {
            self.forget(batch, lsn, rel);
        }
        if let Some(xid) = xid.filter(|_| is_new) {
            self.creators.insert(rel, xid);
            self.table.insert(batch, lsn, (xid, rel), ());
        }
    }

    pub fn forget(&mut self, batch: &mut Batch, lsn: Lsn, rel: RelFileLocator) {
        if let Some(xid) = self.creators.remove(&rel) {
            self.table.remove(batch, lsn, &(xid, rel));
        }
    }

    /// Takes these transactions' relations off the list: they stay, or a later record drops them.
    pub fn adopt(&mut self, batch: &mut Batch, lsn: Lsn, next_xid: FullXid, xids: &[Xid]) {
        let first = |xid: FullXid| (xid, RelFileLocator::new(0, 0, 0));
        for xid in xids.iter().map(|xid| next_xid.widen(*xid)) {
            let made = self.table.rows().range(first(xid)..first(xid.next()));
            for rel in made.map(|((_, rel), ())| *rel).collect::<Vec<_>>() {
                self.forget(batch, lsn, rel);
            }
        }
    }
}
