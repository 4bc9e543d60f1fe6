//! Extents: immutable files of one branch's versions, sorted by key and then newest first.
//!
//! ```text
//! extent:  block... index         each block is compressed by itself, and the index has its CRC
//! block:   (key length run)...    a key's versions can go on in the next block
//! ```

use std::cmp::Reverse;
use std::ops::{Range, RangeInclusive};

use bytes::{Buf, Bytes};
use flint_objects::stamp::Format;
use flint_pg::Lsn;
use flint_proto::TenantId;
use serde::{Deserialize, Serialize};

use super::columns;
use super::error::{Result, StoreError};
use super::key::{self, KeyId};

pub const INDEX: Format = Format::new("extent's index", *b"FLPE");

/// What a manifest says of an extent.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Extent {
    /// The tenant whose folder has the object. That is a template, for initdb's pages.
    pub owner: TenantId,
    /// The manifest that it was written for. No later one can add it.
    pub number: u64,
    pub id: u64,
    pub bytes: u64,
    pub crc: u32,
    pub index_at: u64,
    pub first: KeyId,
    pub last: KeyId,
    /// The segment that all its keys are in, or `None` if it is among the branch's mixed extents.
    pub segment: Option<KeyId>,
    /// The LSN of its newest version.
    pub newest: Lsn,
    /// Reads at these LSNs look in it. The range ends at `Lsn::MAX` while the extent is current.
    pub from: Lsn,
    pub until: Lsn,
    /// An estimate of what it has of pages that have since been dropped.
    pub dropped_bytes: u64,
    /// The cutoff and the number of points for which it was last trimmed.
    pub trimmed_for: (Lsn, usize),
}

impl Extent {
    pub fn folder(tenant: TenantId) -> String {
        format!("v1/tenants/{tenant}/extents")
    }

    pub fn name(&self) -> String {
        format!("{:016X}-{:016X}", self.number, self.id)
    }

    pub fn path(&self) -> String {
        format!("{}/{}", Extent::folder(self.owner), self.name())
    }

    pub fn is_current(&self) -> bool {
        self.until == Lsn::MAX
    }

    pub fn overlaps(&self, keys: &RangeInclusive<KeyId>) -> bool {
        self.first <= *keys.end() && *keys.start() <= self.last
    }

    pub fn damaged(&self, flaw: impl std::fmt::Display) -> StoreError {
        StoreError::Damaged(format!("{} in the object store: {flaw}", self.path()))
    }
}

/// An entry of an extent's index.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct BlockRef {
    pub first: KeyId,
    pub last: KeyId,
    /// The LSN of its last version. The versions of one key at one LSN are in one block.
    pub last_lsn: Lsn,
    pub stored: Range<u64>,
    pub crc: u32,
    /// Its length once it is decompressed.
    pub raw_bytes: usize,
    pub codec: Codec,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Codec {
    /// This is for the records that current reads need.
    Zstd,
    /// This is for current pages, since a scan can keep up with it.
    Lz4,
    /// This is zstd after [`columns::encode`]. It is the smallest and slowest, and is for history.
    Columns,
}

/// The first block that can have the key's newest version up to `lsn`, or any later key.
pub fn seek(index: &[BlockRef], id: &KeyId, lsn: Lsn) -> usize {
    index.partition_point(|block| (&block.last, Reverse(block.last_lsn)) < (id, Reverse(lsn)))
}

pub struct Block {
    pub raw: Bytes,
    /// Each key, and where its run is.
    keys: Vec<(KeyId, Range<usize>)>,
}

impl Block {
    /// Returns `None` if the block is damaged.
    pub fn decode(place: &BlockRef, stored: &[u8]) -> Option<Block> {
        if crc32c::crc32c(stored) != place.crc {
            return None;
        }
        let length = place.raw_bytes;
        let raw = match place.codec {
            Codec::Zstd => zstd::bulk::decompress(stored, length).ok()?,
            Codec::Lz4 => lz4::block::decompress(stored, Some(length.try_into().ok()?)).ok()?,
            Codec::Columns => columns::decode(&zstd::bulk::decompress(stored, length).ok()?)?,
        };
        let (mut rest, mut keys) = (&raw[..], Vec::new());
        while !rest.is_empty() {
            let mut id = key::FIRST;
            rest.try_copy_to_slice(&mut id).ok()?;
            let length = rest.try_get_u32_le().ok()? as usize;
            let start = raw.len() - rest.len();
            rest = rest.get(length..)?;
            keys.push((id, start..start + length));
        }
        Some(Block { raw: raw.into(), keys })
    }

    pub fn memory_bytes(&self) -> usize {
        self.raw.len() + self.keys.capacity() * size_of::<(KeyId, Range<usize>)>()
    }

    /// Lists the keys from `first` on, each with its run.
    pub fn runs_from(&self, first: &KeyId) -> impl Iterator<Item = (&KeyId, &[u8])> {
        let keys = &self.keys[self.keys.partition_point(|(id, _)| id < first)..];
        keys.iter().map(|(id, run)| (id, &self.raw[run.clone()]))
    }
}

pub fn decode_index(extent: &Extent, stored: &[u8]) -> Result<Vec<BlockRef>> {
    match INDEX.decode::<(u64, Vec<BlockRef>)>(stored).map_err(|flaw| extent.damaged(flaw))? {
        ((id, index), _) if id == extent.id => Ok(index),
        _ => Err(extent.damaged("it has another extent's index")),
    }
}
