//! The values that describe a cluster at an LSN, pages aside. They are stored
//! with postcard, so changing one changes the store's format.

use std::ops::RangeInclusive;

use bytes::Bytes;
use flint_pg::control::Settings;
use flint_pg::{BlockNumber, CheckPoint, Fork, FullXid, Lsn, Oid, PAGE_SIZE, RelFileLocator};
use flint_proto::pageserver_api::Micros;
use serde::{Deserialize, Serialize};

use crate::store::{Key, Result, StoreView, TableId};
use crate::table::Table;

pub fn zero_page() -> Bytes {
    static ZEROS: [u8; PAGE_SIZE] = [0; PAGE_SIZE];
    Bytes::from_static(&ZEROS)
}

/// The ingest position, and the counters that change with nearly every record.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct IngestProgress {
    /// The end of the last record.
    pub end: Lsn,
    /// The start of the last record.
    pub last_record: Lsn,
    pub next_xid: FullXid,
    /// The lowest xid that has neither ended nor been retired, or else `next_xid`.
    pub oldest_running_xid: FullXid,
}

/// The counters, limits and settings that few records change.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cluster {
    /// The cluster's counters. They are kept current, except those that [`IngestProgress`] has.
    pub counters: CheckPoint,
    pub settings: Settings,
    /// Below this only prepared transactions can be running. The others that
    /// have no commit or abort record went down with their primary.
    pub retired_below: FullXid,
    /// The start of the last checkpoint record, and its contents. An export starts from it.
    pub last_checkpoint: (Lsn, CheckPoint),
    /// The redo point of the last online checkpoint to have begun.
    pub checkpoint_began: Lsn,
}

/// The LSN and the time of the last commit or abort.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Clock {
    pub lsn: Lsn,
    /// The latest time so far, since commit records are not quite in the order of their times.
    pub time: Micros,
}

/// A relation's forks. One that was dropped, or never made, has none.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Relation {
    /// The size of each fork, by fork number.
    pub sizes: [Option<BlockNumber>; 4],
    /// The most blocks that each fork has ever had, under this or an earlier use of
    /// the relfilenumber. Blocks from the size up to here may have old versions.
    pub high_water: [BlockNumber; 4],
    /// Whether a heap record has changed the relation, in this use of the relfilenumber.
    pub has_heap_records: bool,
}

impl Relation {
    pub fn load(view: &mut StoreView<'_>, rel: RelFileLocator) -> Result<Relation> {
        Ok(view.get(Key::Relation(rel))?.unwrap_or_default())
    }

    pub fn exists(&self) -> bool {
        self.sizes.iter().any(Option::is_some)
    }

    /// Whether the relation is a heap. Its pages cannot tell, as an extension's can look the same.
    pub fn is_heap(&self) -> bool {
        self.has_heap_records || self.size(Fork::Vm).is_some()
    }

    pub fn size(&self, fork: Fork) -> Option<BlockNumber> {
        self.sizes[usize::from(fork.number())]
    }

    pub fn dropped(&self) -> Relation {
        Relation { high_water: self.high_water, ..Relation::default() }
    }

    /// The size of all forks together.
    pub fn blocks(&self) -> i64 {
        self.sizes.into_iter().flatten().map(i64::from).sum()
    }

    pub fn high_water(&self, fork: Fork) -> BlockNumber {
        self.high_water[usize::from(fork.number())]
    }

    pub fn resize(&mut self, fork: Fork, blocks: BlockNumber) {
        let index = usize::from(fork.number());
        self.sizes[index] = Some(blocks);
        self.high_water[index] = self.high_water[index].max(blocks);
    }
}

/// A range with the keys of the relations in a database and a tablespace. `None` stands for all.
pub fn relation_keys(database: Option<Oid>, tablespace: Option<Oid>) -> RangeInclusive<Key> {
    let bound = |end: u32| {
        let or_end = |oid: Option<Oid>| oid.map_or(end, Oid::get);
        Key::Relation(RelFileLocator::new(or_end(tablespace), or_end(database), end))
    };
    bound(0)..=bound(u32::MAX)
}

/// The relations that exist in a database and a tablespace. `None` stands for all.
pub fn relations_in(
    mut view: StoreView<'_>,
    database: Option<Oid>,
    tablespace: Option<Oid>,
) -> impl Iterator<Item = Result<(RelFileLocator, Relation)>> {
    let keys = view.keys(relation_keys(database, tablespace));
    let mut load = move |key: Result<Key>| match key? {
        Key::Relation(rel) if tablespace.is_none_or(|it| it == rel.tablespace) => {
            let relation = Relation::load(&mut view, rel)?;
            Ok(relation.exists().then_some((rel, relation)))
        }
        _ => Ok(None),
    };
    keys.filter_map(move |key| load(key).transpose())
}

/// A database's folder in one tablespace. `global` is database 0's.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Folder {
    pub tablespace: Oid,
    pub database: Oid,
}

impl Folder {
    pub fn of(rel: RelFileLocator) -> Folder {
        Folder { tablespace: rel.tablespace, database: rel.database }
    }
}

/// The small files of a database's folder in its default tablespace. In another tablespace they
/// would keep Postgres from dropping that or moving the database in.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct FolderFiles {
    pub has_version: bool,
    pub relation_map: Option<Bytes>,
}

/// An access exclusive lock. It sorts by xid, so a transaction's locks are one range.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Lock {
    pub xid: FullXid,
    pub database: Oid,
    pub relation: Oid,
}

pub struct Tables {
    /// The tablespaces other than the two that are built in.
    pub tablespaces: Table<Oid, ()>,
    pub folders: Table<Folder, FolderFiles>,
    /// The exclusive locks. Those of a prepared transaction are all under its top-level xid.
    pub locks: Table<Lock, ()>,
    /// The state in each prepared transaction's prepare record.
    pub prepared: Table<FullXid, Bytes>,
    /// Each replication origin's remote LSN.
    pub origins: Table<u16, Lsn>,
}

impl Tables {
    pub fn empty() -> Tables {
        Tables {
            tablespaces: Table::new(TableId::Tablespaces),
            folders: Table::new(TableId::Folders),
            locks: Table::new(TableId::Locks),
            prepared: Table::new(TableId::Prepared),
            origins: Table::new(TableId::Origins),
        }
    }

    pub fn memory_bytes(&self) -> usize {
        self.tablespaces.memory_bytes()
            + self.folders.memory_bytes()
            + self.locks.memory_bytes()
            + self.prepared.memory_bytes()
            + self.origins.memory_bytes()
    }

    pub fn load(view: &mut StoreView<'_>) -> Result<Tables> {
        Ok(Tables {
            tablespaces: Table::load(view, TableId::Tablespaces)?,
            folders: Table::load(view, TableId::Folders)?,
            locks: Table::load(view, TableId::Locks)?,
            prepared: Table::load(view, TableId::Prepared)?,
            origins: Table::load(view, TableId::Origins)?,
        })
    }
}
