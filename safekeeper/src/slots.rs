//! Physical replication slots, for stock standbys and `pg_receivewal`.
//!
//! A slot is the object `v1/wal/BRANCH/slots/NAME`, so every member has it and a restore keeps it.
//! It holds WAL back because the controller asks for the slots before it lets any go. A position
//! that is stored late only holds back more.

use std::collections::BTreeMap;

use anyhow::Context;
use flint_objects::Objects;
use flint_objects::stamp::Format;
use flint_pg::Lsn;
use flint_proto::BranchId;
use serde::{Deserialize, Serialize};

const FORMAT: Format = Format::new("replication slot", *b"FLWR");

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Slot {
    /// The oldest LSN that the slot holds, or `None` until it has reserved WAL.
    pub restart_lsn: Option<Lsn>,
}

/// The slots of one branch. Every name must be one that Postgres would take.
pub struct Slots<'a> {
    objects: &'a Objects,
    folder: String,
}

impl<'a> Slots<'a> {
    pub fn of(objects: &'a Objects, branch: BranchId) -> Slots<'a> {
        Slots { objects, folder: format!("v1/wal/{branch}/slots") }
    }

    fn path(&self, name: &str) -> String {
        format!("{}/{name}", self.folder)
    }

    pub async fn names(&self) -> anyhow::Result<Vec<String>> {
        self.objects.list(&self.folder).await
    }

    pub async fn get(&self, name: &str) -> anyhow::Result<Option<Slot>> {
        let Some(object) = self.objects.get(&self.path(name)).await? else { return Ok(None) };
        Ok(Some(FORMAT.decode(&object).with_context(|| self.path(name))?.0))
    }

    /// Creates a slot, or returns false if it exists.
    pub async fn create(&self, name: &str, slot: Slot) -> anyhow::Result<bool> {
        self.objects.create(&self.path(name), FORMAT.encode(&slot)).await
    }

    pub async fn put(&self, name: &str, slot: Slot) -> anyhow::Result<()> {
        self.objects.put(&self.path(name), FORMAT.encode(&slot)).await
    }

    pub async fn delete(&self, name: &str) -> anyhow::Result<()> {
        self.objects.delete(&self.path(name)).await
    }

    pub async fn restart_lsns(&self) -> anyhow::Result<BTreeMap<String, Lsn>> {
        let mut all = BTreeMap::new();
        for name in self.names().await? {
            let lsn = self.get(&name).await?.and_then(|slot| slot.restart_lsn);
            all.extend(lsn.map(|lsn| (name, lsn)));
        }
        Ok(all)
    }
}
