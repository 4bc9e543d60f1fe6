//! The whole keyspace. Integers are big-endian, so that keys sort as numbers do.
//!
//! ```text
//! 0                                           the format version
//! 1 branch[16]                                what is known of a branch
//! 2 branch[16] kind id[17] !lsn[8] layer      versions of one key, newest first
//! ```

use bytes::{Buf, BufMut};
use flint_pg::{BlockTag, Fork, Lsn, RelFileLocator};
use flint_proto::BranchId;
use flint_proto::page::SlruKind;

use super::{Result, StoreError};

pub const FORMAT: &[u8] = &[0];
const SPACE_BRANCH: u8 = 1;
const SPACE_VERSIONS: u8 = 2;

/// All of one key's versions share this much, which is what the Bloom filters see.
pub const PREFIX_BYTES: usize = 1 + 16 + 1 + 17;
pub const KEY_BYTES: usize = PREFIX_BYTES + 8 + 1;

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
    pub const FIRST: Key = Key::Progress;
    pub const LAST: Key = Key::Ahead;

    /// Seeking here lands on the newest image or run that begins at or before `lsn`.
    pub(super) fn at(&self, branch: BranchId, lsn: Lsn, layer: Layer) -> [u8; KEY_BYTES] {
        let mut key = [0; KEY_BYTES];
        let (mut prefix, mut suffix) = key.split_at_mut(PREFIX_BYTES);
        prefix.put_u8(SPACE_VERSIONS);
        prefix.put_slice(branch.as_bytes());
        match *self {
            Key::Progress => prefix.put_u8(0),
            Key::Cluster => prefix.put_u8(1),
            Key::Table(table) => prefix.put_slice(&[2, table as u8]),
            Key::Slru(kind, page) => {
                prefix.put_slice(&[3, kind as u8]);
                prefix.put_u64(page);
            }
            Key::Relation(rel) => put_relation(&mut prefix, 4, rel),
            Key::Page(tag) => put_tag(&mut prefix, 5, tag),
            Key::Clock => prefix.put_u8(6),
            Key::Statistics => prefix.put_u8(7),
            Key::CleanStop => prefix.put_u8(8),
            Key::Unlogged(tag) => put_tag(&mut prefix, 9, tag),
            Key::Ahead => prefix.put_u8(10),
        }
        suffix.put_u64(!lsn.get());
        suffix.put_u8(layer as u8);
        key
    }

    /// A key that sorts after all of this key's versions, and before the next key's.
    pub(super) fn past(&self, branch: BranchId) -> [u8; KEY_BYTES] {
        let mut key = self.at(branch, Lsn::ZERO, Layer::Run);
        key[KEY_BYTES - 1] = u8::MAX;
        key
    }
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

pub(super) fn parse(stored: &[u8]) -> Result<Key> {
    let key = || {
        let id = &mut stored.get(1 + 16..PREFIX_BYTES)?;
        match id.get_u8() {
            0 => Some(Key::Progress),
            1 => Some(Key::Cluster),
            2 => TABLES.get(usize::from(id.get_u8())).copied().map(Key::Table),
            3 => Some(Key::Slru(SlruKind::from_number(id.get_u8())?, id.get_u64())),
            4 => Some(Key::Relation(get_relation(id))),
            5 => get_tag(id).map(Key::Page),
            6 => Some(Key::Clock),
            7 => Some(Key::Statistics),
            8 => Some(Key::CleanStop),
            9 => get_tag(id).map(Key::Unlogged),
            10 => Some(Key::Ahead),
            _ => None,
        }
    };
    key().ok_or_else(|| StoreError::Damaged(format!("unexpected key {stored:02x?}")))
}

pub(super) fn branch(branch: BranchId) -> Vec<u8> {
    [&[SPACE_BRANCH][..], branch.as_bytes()].concat()
}

/// The bounds of all of a branch's versions. No key has the kind 255.
pub(super) fn versions_of(branch: BranchId) -> (Vec<u8>, Vec<u8>) {
    let first = [&[SPACE_VERSIONS][..], branch.as_bytes()].concat();
    let end = [&first[..], &[u8::MAX]].concat();
    (first, end)
}

pub(super) fn parse_branch(stored: &[u8]) -> Option<BranchId> {
    Some(BranchId::from_bytes(stored.strip_prefix(&[SPACE_BRANCH])?.try_into().ok()?))
}
