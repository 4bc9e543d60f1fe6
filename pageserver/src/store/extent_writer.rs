//! Cutting a stream of versions into extents, and uploading those.
//!
//! A segment that has enough data gets extents of its own, so that a bulk load is written once and
//! a merge stays within 128 MB of pages. Everything else goes into mixed extents.

use std::ops::Range;

use bytes::{BufMut, Bytes};
use flint_pg::Lsn;
use tokio::task::JoinHandle;

use super::batch::Batch;
use super::columns;
use super::error::{Result, StoreError};
use super::extent::{BlockRef, Codec, Extent, INDEX};
use super::files::Files;
use super::key::{self, ID_BYTES, KeyId};
use super::version::{HEADER_BYTES, Version};

const BLOCK_BYTES: usize = 32 << 10;
/// History is seldom read, and compresses better in larger blocks.
const HISTORY_BLOCK_BYTES: usize = 128 << 10;
const ZSTD_LEVEL: i32 = 3;
/// Whole values that are smaller than this compress like changes.
const LARGE_VALUE_BYTES: usize = 1 << 10;
/// A segment gets an extent of its own for this share of the largest size.
const SEGMENT_SHARE: usize = 16;

/// An extent that is being filled.
#[derive(Default)]
struct Draft {
    data: Vec<u8>,
    index: Vec<BlockRef>,
    newest: Lsn,
}

impl Draft {
    fn append(&mut self, other: Draft) {
        let shift = self.data.len() as u64;
        let moved = |it: BlockRef| BlockRef {
            stored: it.stored.start + shift..it.stored.end + shift,
            ..it
        };
        self.index.extend(other.index.into_iter().map(moved));
        self.data.extend(other.data);
        self.newest = self.newest.max(other.newest);
    }
}

/// A block that is being filled.
#[derive(Default)]
struct OpenBlock {
    raw: Vec<u8>,
    /// The lengths of the keys' headers and of the versions, in the order that `raw` has them.
    pieces: Vec<usize>,
    last: Option<(KeyId, Lsn)>,
    /// Where the last key's run begins.
    run_at: usize,
    whole_bytes: usize,
    newest: Lsn,
}

pub struct ExtentWriter<'a> {
    files: &'a Files,
    number: u64,
    visible: Range<Lsn>,
    block: OpenBlock,
    zstd: zstd::bulk::Compressor<'static>,
    mixed: Draft,
    segment: Option<(KeyId, Draft)>,
    upload: Option<JoinHandle<anyhow::Result<()>>>,
    written: Vec<Extent>,
}

impl<'a> ExtentWriter<'a> {
    /// Writes extents for the manifest with this number, to be read at the `visible` LSNs.
    pub fn new(files: &'a Files, number: u64, visible: Range<Lsn>) -> Result<ExtentWriter<'a>> {
        let zstd = zstd::bulk::Compressor::new(ZSTD_LEVEL)?;
        let (block, mixed, segment, upload, written) = Default::default();
        Ok(ExtentWriter { files, number, visible, block, zstd, mixed, segment, upload, written })
    }

    /// Keys must ascend, and each key's versions come newest first.
    pub fn push(&mut self, id: KeyId, lsn: Lsn, version: &Version) -> Result<()> {
        let full = if self.visible.end == Lsn::MAX { BLOCK_BYTES } else { HISTORY_BLOCK_BYTES };
        if self.block.raw.len() >= full && self.block.last != Some((id, lsn)) {
            self.end_block()?;
        }
        let block = &mut self.block;
        if block.last.replace((id, lsn)).is_none_or(|(last, _)| last != id) {
            block.raw.put_slice(&id);
            block.raw.put_u32_le(0);
            block.run_at = block.raw.len();
            block.pieces.push(ID_BYTES + size_of::<u32>());
        }
        version.put(lsn, &mut block.raw);
        block.pieces.push(HEADER_BYTES + version.payload().len());
        let length = (block.raw.len() - block.run_at) as u32;
        block.raw[block.run_at - 4..block.run_at].copy_from_slice(&length.to_le_bytes());
        if version.is_base() && version.payload().len() >= LARGE_VALUE_BYTES {
            block.whole_bytes += version.payload().len();
        }
        block.newest = block.newest.max(lsn);
        Ok(())
    }

    pub fn push_batch(&mut self, batch: &Batch) -> Result<()> {
        for (id, run) in batch.sorted_runs() {
            run.iter().rev().try_for_each(|(lsn, version)| self.push(id, *lsn, version))?;
        }
        Ok(())
    }

    /// After this call the keys can start again, in a range that no earlier block spans.
    pub fn end_block(&mut self) -> Result<()> {
        let OpenBlock { mut raw, pieces, last, whole_bytes, newest, .. } =
            std::mem::take(&mut self.block);
        let Some(((last, last_lsn), &first)) = last.zip(raw.first_chunk::<ID_BYTES>()) else {
            return Ok(());
        };
        let is_current = self.visible.end == Lsn::MAX;
        let (codec, data) = if !is_current {
            raw = columns::encode(&raw, &pieces);
            (Codec::Columns, self.zstd.compress(&raw)?)
        } else if whole_bytes > raw.len() / 2 {
            (Codec::Lz4, lz4::block::compress(&raw, None, false)?)
        } else {
            (Codec::Zstd, self.zstd.compress(&raw)?)
        };
        let (stored, crc, raw_bytes) = (0..data.len() as u64, crc32c::crc32c(&data), raw.len());
        let index = vec![BlockRef { first, last, last_lsn, stored, crc, raw_bytes, codec }];
        self.block.raw = raw;
        self.block.raw.clear();

        // History is not merged, so it stays in as few extents as it can.
        let segment =
            key::segment_of(first).filter(|it| is_current && key::segment_of(last) == Some(*it));
        let bytes_max = self.files.shared.extent_bytes_max;
        let ends = |(open, it): &(_, Draft)| Some(*open) != segment || it.data.len() >= bytes_max;
        if self.segment.as_ref().is_some_and(ends) {
            self.end_segment()?;
        }
        if self.mixed.data.len() >= bytes_max {
            self.end_mixed()?;
        }
        let draft = match segment {
            Some(segment) => &mut self.segment.get_or_insert((segment, Draft::default())).1,
            None => &mut self.mixed,
        };
        draft.append(Draft { data, index, newest });
        Ok(())
    }

    fn end_segment(&mut self) -> Result<()> {
        let Some((segment, draft)) = self.segment.take() else { return Ok(()) };
        if draft.data.len() >= self.files.shared.extent_bytes_max / SEGMENT_SHARE {
            return self.store(draft, Some(segment));
        }
        self.mixed.append(draft);
        Ok(())
    }

    fn end_mixed(&mut self) -> Result<()> {
        let draft = std::mem::take(&mut self.mixed);
        self.store(draft, None)
    }

    /// The upload runs while the next extent is filled.
    fn store(&mut self, draft: Draft, segment: Option<KeyId>) -> Result<()> {
        let Draft { mut data, mut index, newest } = draft;
        index.sort_by_key(|block| block.first);
        let Some((first, last)) = index.first().zip(index.last()) else { return Ok(()) };
        if index.windows(2).any(|pair| pair[0].last > pair[1].first) {
            return Err(StoreError::Damaged("a range of keys was written twice".into()));
        }
        let (id, index_at) = (flint_host::random_number(), data.len() as u64);
        data.extend(INDEX.encode(&(id, &index)));
        let extent = Extent {
            owner: self.files.owner.tenant,
            number: self.number,
            id,
            bytes: data.len() as u64,
            crc: crc32c::crc32c(&data),
            index_at,
            first: first.first,
            last: last.last,
            segment,
            newest,
            from: self.visible.start,
            until: self.visible.end,
            dropped_bytes: 0,
            trimmed_for: Default::default(),
        };
        self.await_upload()?;
        self.upload = Some(self.files.upload(&extent, Bytes::from(data)));
        self.written.push(extent);
        Ok(())
    }

    fn await_upload(&mut self) -> Result<()> {
        let Some(upload) = self.upload.take() else { return Ok(()) };
        let ended = self.files.shared.runtime.block_on(upload);
        ended.map_err(StoreError::unavailable)?.map_err(StoreError::unavailable)
    }

    /// Returns the extents once the object store has them all.
    pub fn finish(mut self) -> Result<Vec<Extent>> {
        self.end_block()?;
        self.end_segment()?;
        self.end_mixed()?;
        self.await_upload()?;
        Ok(std::mem::take(&mut self.written))
    }
}

impl Drop for ExtentWriter<'_> {
    fn drop(&mut self) {
        self.await_upload().ok();
        self.files.discard(std::mem::take(&mut self.written));
    }
}
