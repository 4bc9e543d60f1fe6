//! The keys that have versions. Integers are big-endian, so that keys sort as numbers do.
//!
//! ```text
//! kind id[17]                                 a key, as an extent has it
//! 2 branch[16] kind id[17] !lsn[8] layer      its versions in RocksDB, newest first
//! ```

use bytes::{Buf, BufMut};
use flint_pg::{BlockTag, Fork, Lsn, RelFileLocator};
use flint_proto::BranchId;
use flint_proto::page::SlruKind;

use super::error::{Result, StoreError};

pub const SPACE_VERSIONS: u8 = 2;
pub const ID_BYTES: usize = size_of::<KeyId>();
/// All of one key's versions in RocksDB share this much.
pub const PREFIX_BYTES: usize = 1 + 16 + ID_BYTES;
pub const KEY_BYTES: usize = PREFIX_BYTES + 8 + 1;
/// A segment is this many neighbouring pages, which is 128 MB.
const SEGMENT_PAGES: u16 = 1 << 14;

/// A key in the form that sorts.
pub type KeyId = [u8; 18];
pub const FIRST: KeyId = [0; ID_BYTES];

/// Something on a branch that has versions.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Key {
    /// This key has a version for every record, so it is also the ingest position.
    Progress,
    Cluster,
    Table(TableId),
    Slru(SlruKind, u64),
    /// These keys sort by database first, so that a database's relations are one range.
    Relation(RelFileLocator),
    Page(BlockTag),
    /// This key has a version for every end of a transaction.
    Clock,
    /// The cumulative statistics, and their changes since.
    Statistics,
    /// What the last primary to stop cleanly left for the next.
    CleanStop,
    /// A chunk of an unlogged relation. The tag's block is the chunk's number.
    Unlogged(BlockTag),
    /// The end of the last record that has had versions written ahead of its batch.
    Ahead,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[repr(u8)]
pub enum TableId {
    Tablespaces = 0,
    Folders = 1,
    Locks = 2,
    Prepared = 3,
    Origins = 4,
    Slots = 5,
    Rewrites = 6,
    Settings = 7,
    Uncommitted = 8,
    Chunks = 9,
}

const TABLES: [TableId; 10] = {
    use TableId::*;
    [Tablespaces, Folders, Locks, Prepared, Origins, Slots, Rewrites, Settings, Uncommitted, Chunks]
};

/// At one LSN an image sorts first, so a reader finds it before the run that it sums up.
#[derive(Clone, Copy)]
#[repr(u8)]
pub enum Layer {
    /// A value that a reader worked out, keyed by the LSN of its newest version.
    Image = 0,
    /// One batch's versions, keyed by the LSN of the oldest.
    Run = 1,
}

impl Key {
    pub fn id(&self) -> KeyId {
        let mut id = FIRST;
        let mut out = &mut id[..];
        match *self {
            Key::Progress => out.put_u8(0),
            Key::Cluster => out.put_u8(1),
            Key::Table(table) => out.put_slice(&[2, table as u8]),
            Key::Slru(kind, page) => {
                out.put_slice(&[3, kind as u8]);
                out.put_u64(page);
            }
            Key::Relation(rel) => put_relation(&mut out, 4, rel),
            Key::Page(tag) => put_tag(&mut out, 5, tag),
            Key::Clock => out.put_u8(6),
            Key::Statistics => out.put_u8(7),
            Key::CleanStop => out.put_u8(8),
            Key::Unlogged(tag) => put_tag(&mut out, 9, tag),
            Key::Ahead => out.put_u8(10),
        }
        id
    }

    pub fn parse(id: &KeyId) -> Result<Key> {
        let rest = &mut &id[..];
        let mut key = || match rest.get_u8() {
            0 => Some(Key::Progress),
            1 => Some(Key::Cluster),
            2 => TABLES.get(usize::from(rest.get_u8())).copied().map(Key::Table),
            3 => Some(Key::Slru(SlruKind::from_number(rest.get_u8())?, rest.get_u64())),
            4 => Some(Key::Relation(get_relation(rest))),
            5 => get_tag(rest).map(Key::Page),
            6 => Some(Key::Clock),
            7 => Some(Key::Statistics),
            8 => Some(Key::CleanStop),
            9 => get_tag(rest).map(Key::Unlogged),
            10 => Some(Key::Ahead),
            _ => None,
        };
        key().ok_or_else(|| StoreError::Damaged(format!("unexpected key {id:02x?}")))
    }
}

/// The first key of the segment that a key is in. Only pages and chunks are in segments.
pub fn segment_of(mut id: KeyId) -> Option<KeyId> {
    let number_end = match id[0] {
        3 => 10,
        5 | 9 => ID_BYTES,
        _ => return None,
    };
    let low = id[..number_end].last_chunk_mut()?;
    *low = (u16::from_be_bytes(*low) / SEGMENT_PAGES * SEGMENT_PAGES).to_be_bytes();
    Some(id)
}

/// Seeking here lands on the newest image or run that begins at or before `lsn`.
pub fn at(branch: BranchId, id: &KeyId, lsn: Lsn, layer: Layer) -> [u8; KEY_BYTES] {
    let mut key = [0; KEY_BYTES];
    let mut out = &mut key[..];
    out.put_u8(SPACE_VERSIONS);
    out.put_slice(branch.as_bytes());
    out.put_slice(id);
    out.put_u64(!lsn.get());
    out.put_u8(layer as u8);
    key
}

/// A key of RocksDB's that sorts after all of this key's versions, and before the next key's.
pub fn past(branch: BranchId, id: &KeyId) -> [u8; KEY_BYTES] {
    let mut key = at(branch, id, Lsn::ZERO, Layer::Run);
    key[KEY_BYTES - 1] = u8::MAX;
    key
}

pub fn id_in(stored: &[u8]) -> Result<KeyId> {
    let id = stored.get(..PREFIX_BYTES).and_then(<[u8]>::last_chunk);
    id.copied().ok_or_else(|| StoreError::Damaged(format!("unexpected key {stored:02x?}")))
}

fn put_relation(out: &mut &mut [u8], kind: u8, rel: RelFileLocator) {
    out.put_u8(kind);
    for oid in [rel.database, rel.tablespace, rel.relation] {
        out.put_u32(oid.get());
    }
}

fn get_relation(id: &mut &[u8]) -> RelFileLocator {
    let (database, tablespace) = (id.get_u32(), id.get_u32());
    RelFileLocator::new(tablespace, database, id.get_u32())
}

fn put_tag(out: &mut &mut [u8], kind: u8, BlockTag { rel, fork, block }: BlockTag) {
    put_relation(out, kind, rel);
    out.put_u8(fork.number());
    out.put_u32(block);
}

fn get_tag(id: &mut &[u8]) -> Option<BlockTag> {
    let (rel, fork) = (get_relation(id), Fork::from_number(id.get_u8())?);
    Some(BlockTag { rel, fork, block: id.get_u32() })
}

/// The bounds of all of a branch's versions. No key has the kind 255.
pub fn versions_of(branch: BranchId) -> (Vec<u8>, Vec<u8>) {
    let first = [&[SPACE_VERSIONS][..], branch.as_bytes()].concat();
    let end = [&first[..], &[u8::MAX]].concat();
    (first, end)
}
