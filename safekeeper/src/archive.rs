//! WAL in the object store.
//!
//! ```text
//! v1/wal/BRANCH/segments/NAME         a whole segment
//! v1/wal/BRANCH/tails/EPOCH-END-REST  all that a group needs to continue the branch from END
//! v1/wal/BRANCH/stems/END             the whole megabytes of the segment in which a tail ends
//! ```
//!
//! Each object is a head followed by pieces of WAL. Every piece is compressed and checked by
//! itself, so a reader fetches only the range that it needs.
//!
//! An object's name fixes its WAL, so any number of members can upload at once. A tail is
//! written after all the segments before its own, and deleted only for a later tail.
//!
//! A tail holds only the WAL after its stem, which is written before it. The tails of a branch that
//! writes slowly share a stem, so each costs under a megabyte however full the segment is.

use std::ops::Range;

use anyhow::{Context, ensure};
use bytes::Bytes;
use flint_objects::Objects;
use flint_objects::stamp::{Format, Upgrade, convert};
use flint_pg::Lsn;
use flint_pg::wal::{SEGMENT_SIZE, parse_segment_file_name, segment_file_name};
use flint_proto::BranchId;
use flint_proto::safekeeper_api::{KeptWal, Tail};
use serde::{Deserialize, Serialize};

use crate::branch::WalOrigin;
use crate::checksums::{CHUNK_BYTES, chunk_start};

/// A segment's head has its branch, its start, its pieces, and the length to which it is padded.
const SEGMENT: Format = Format::new("offloaded segment", *b"FLWS").with_upgrades(&[PLAIN_SEGMENT]);
/// A tail's head has the origin of a branch that would begin where it ends, and its pieces.
/// From version 3, the pieces may begin where a stem ends. A stem has the format of a segment.
const TAIL: Format =
    Format::new("offloaded tail", *b"FLWT").with_upgrades(&[PLAIN_TAIL, |body| Ok(body.to_vec())]);
/// In version 1, a segment's chunks follow a head of 512 bytes, and are not compressed.
const PLAIN_SEGMENT: Upgrade = |body| {
    convert(body, |(branch, start, sums): (BranchId, Lsn, Vec<u32>)| {
        let pieces = sums.into_iter().map(|sum| Piece::plain(CHUNK_BYTES, sum));
        (branch, start, Vec::from_iter(pieces), 512usize)
    })
};
/// In version 1, a tail is one piece that is not compressed.
const PLAIN_TAIL: Upgrade = |body| {
    convert(body, |it: WalOrigin| {
        (it, vec![Piece::plain(it.start - it.prefix, it.prefix_checksum)])
    })
};
const STEM_STEP_BYTES: u64 = 1 << 20;
const HEAD_BYTES_MAX: u64 = 1024;
const READ_PIECES_MAX: usize = 4;
const ZSTD_LEVEL: i32 = 1;

#[derive(Serialize, Deserialize)]
struct Piece {
    wal_bytes: u64,
    /// This equals `wal_bytes` if the piece is not compressed.
    stored_bytes: u64,
    /// The checksum of the WAL, before compression.
    checksum: u32,
}

impl Piece {
    fn plain(bytes: u64, checksum: u32) -> Piece {
        Piece { wal_bytes: bytes, stored_bytes: bytes, checksum }
    }

    fn unpack(&self, mut stored: Bytes) -> anyhow::Result<Bytes> {
        if self.stored_bytes != self.wal_bytes {
            let wal = zstd::bulk::decompress(&stored, CHUNK_BYTES as usize);
            stored = wal.context("it is damaged")?.into();
        }
        let found = (stored.len() as u64, crc32c::crc32c(&stored));
        ensure!(found == (self.wal_bytes, self.checksum), "it is damaged: a checksum is wrong");
        Ok(stored)
    }
}

/// What an object's head says. A reader keeps it for its next read.
pub struct Head {
    path: String,
    wal: Range<Lsn>,
    /// Where the first piece begins in the object.
    offset: u64,
    pieces: Vec<Piece>,
}

/// What the object store has of one branch.
pub struct Archive<'a> {
    pub objects: &'a Objects,
    pub branch: BranchId,
}

#[derive(Debug, thiserror::Error)]
#[error("the object store does not have it; WAL from before a tenant's history is removed")]
pub struct Removed;

/// Where the stem of a tail that ends at `end` ends. At a segment's start, the tail has no stem.
pub fn stem_end(end: Lsn) -> Lsn {
    Lsn::new(end.get() / STEM_STEP_BYTES * STEM_STEP_BYTES)
}

pub async fn branches(objects: &Objects) -> anyhow::Result<Vec<BranchId>> {
    Ok(objects.list("v1/wal").await?.iter().filter_map(|name| name.parse().ok()).collect())
}

impl Archive<'_> {
    fn segment_folder(&self) -> String {
        format!("v1/wal/{}/segments", self.branch)
    }

    fn segment_path(&self, lsn: Lsn) -> String {
        format!("{}/{}", self.segment_folder(), segment_file_name(lsn.segment_number()))
    }

    /// The numbers of the segments that the object store has.
    pub async fn segments(&self) -> anyhow::Result<Vec<u64>> {
        let names = self.objects.list(&self.segment_folder()).await?;
        Ok(names.iter().filter_map(|name| parse_segment_file_name(name)).collect())
    }

    fn tail_path(&self, tail: Tail) -> String {
        format!("{}/{}", Tail::folder(self.branch), tail.name())
    }

    fn stem_folder(&self) -> String {
        format!("v1/wal/{}/stems", self.branch)
    }

    fn stem_path(&self, end: Lsn) -> String {
        format!("{}/{:016X}", self.stem_folder(), end.get())
    }

    pub async fn delete(&self) -> anyhow::Result<()> {
        self.objects.delete_folder(&format!("v1/wal/{}", self.branch)).await
    }

    /// Deletes the segments that are not kept. Returns how many bytes from `first`, where the
    /// branch's WAL begins, have been deleted so far. The default for `kept` deletes nothing.
    pub async fn expire(&self, first: Lsn, kept: &KeptWal) -> anyhow::Result<u64> {
        // The tail is read first, so that the listing misses no segment that was uploaded before it.
        let tail_segment = self.newest_tail().await?.map_or(0, |tail| tail.end.segment_number());
        let (mut uploaded_end, mut remaining) = (tail_segment, 0);
        for number in self.segments().await? {
            uploaded_end = uploaded_end.max(number + 1);
            if number < kept.from && !kept.earlier.contains(&number) {
                self.objects.delete(&self.segment_path(Lsn::of_segment(number))).await?;
            } else {
                remaining += 1;
            }
        }
        Ok(uploaded_end.saturating_sub(first.segment_number() + remaining) * SEGMENT_SIZE as u64)
    }

    /// `head` encodes the object's head, given its pieces.
    async fn put(
        &self,
        path: &str,
        wal: Bytes,
        head: impl FnOnce(Vec<Piece>) -> Vec<u8>,
    ) -> anyhow::Result<()> {
        let pack = move || {
            let mut compressor = zstd::bulk::Compressor::new(ZSTD_LEVEL)?;
            let (mut pieces, mut body) = (Vec::new(), Vec::new());
            for chunk in wal.chunks(CHUNK_BYTES as usize) {
                let packed = compressor.compress(chunk)?;
                let stored = if packed.len() < chunk.len() { &packed } else { chunk };
                let plain = Piece::plain(chunk.len() as u64, crc32c::crc32c(chunk));
                pieces.push(Piece { stored_bytes: stored.len() as u64, ..plain });
                body.extend_from_slice(stored);
            }
            anyhow::Ok((pieces, body))
        };
        let (pieces, body) = tokio::task::spawn_blocking(pack).await??;
        let head = head(pieces);
        assert!(head.len() as u64 <= HEAD_BYTES_MAX);
        let object = object_store::PutPayload::from_iter([head, body].map(Bytes::from));
        self.objects.put(path, object).await
    }

    /// Uploads a whole segment, or a stem.
    pub async fn put_segment(&self, start: Lsn, wal: Bytes) -> anyhow::Result<()> {
        let end = start + wal.len() as u64;
        assert_eq!((start.segment_offset(), stem_end(end)), (0, end));
        let path =
            if wal.len() == SEGMENT_SIZE { self.segment_path(start) } else { self.stem_path(end) };
        self.put(&path, wal, |pieces| SEGMENT.encode(&(self.branch, start, pieces, 0usize))).await
    }

    async fn get(&self, path: &str, range: Range<u64>) -> anyhow::Result<Bytes> {
        Ok(self.objects.get_range(path, range).await?.ok_or(Removed)?)
    }

    async fn segment_head(&self, lsn: Lsn) -> anyhow::Result<Head> {
        let start = lsn.segment_start();
        self.head_of(self.segment_path(lsn), start..start + SEGMENT_SIZE as u64).await
    }

    async fn stem_head(&self, end: Lsn) -> anyhow::Result<Head> {
        self.head_of(self.stem_path(end), end.segment_start()..end).await
    }

    async fn head_of(&self, path: String, wal: Range<Lsn>) -> anyhow::Result<Head> {
        let read = async { SEGMENT.decode(&self.get(&path, 0..HEAD_BYTES_MAX).await?) };
        let ((of, at, pieces, padded), length): ((BranchId, Lsn, _, usize), _) =
            read.await.with_context(|| format!("cannot read {path}"))?;
        ensure!((of, at) == (self.branch, wal.start), "{path} has {at} of branch {of}");
        Ok(Head { path, wal, offset: length.max(padded) as u64, pieces })
    }

    async fn tail_head(&self, tail: Tail) -> anyhow::Result<(WalOrigin, Head)> {
        let path = self.tail_path(tail);
        let read = async { TAIL.decode(&self.get(&path, 0..HEAD_BYTES_MAX).await?) };
        let ((origin, pieces), length): ((WalOrigin, Vec<Piece>), _) =
            read.await.with_context(|| format!("cannot read {path}"))?;
        let bytes = pieces.iter().map(|piece| piece.wal_bytes).sum();
        let wal = Lsn::new(origin.start.get().saturating_sub(bytes))..origin.start;
        let starts = [tail.end.segment_start(), stem_end(tail.end)];
        ensure!(starts.contains(&wal.start) && wal.end == tail.end, "{path} has {wal:?}");
        Ok((origin, Head { path, wal, offset: length as u64, pieces }))
    }

    /// Finds the object that has `lsn`. The newest tail decides, because a segment at or after it
    /// may be left from a history that a restore gave up.
    async fn find(&self, lsn: Lsn) -> anyhow::Result<Head> {
        let failed = || format!("cannot read {}", Tail::folder(self.branch));
        let tail = self.newest_tail().await.with_context(failed)?.filter(|tail| lsn < tail.end);
        match tail.with_context(|| format!("no tail of branch {} reaches {lsn}", self.branch))? {
            tail if lsn < tail.end.segment_start() => self.segment_head(lsn).await,
            tail => match self.tail_head(tail).await?.1 {
                head if lsn < head.wal.start => self.stem_head(head.wal.start).await,
                head => Ok(head),
            },
        }
    }

    /// Reads a few pieces, and returns their checked WAL from `start`.
    async fn read_pieces(&self, head: &Head, start: Lsn) -> anyhow::Result<Bytes> {
        let (mut rest, mut at, mut offset) = (&head.pieces[..], head.wal.start, head.offset);
        while let Some(piece) = rest.first().filter(|piece| at + piece.wal_bytes <= start) {
            (rest, at, offset) = (&rest[1..], at + piece.wal_bytes, offset + piece.stored_bytes);
        }
        let pieces = &rest[..rest.len().min(READ_PIECES_MAX)];
        let length: u64 = pieces.iter().map(|piece| piece.stored_bytes).sum();
        let read = async {
            let (mut stored, mut wal) =
                (self.get(&head.path, offset..offset + length).await?, vec![]);
            ensure!(length > 0 && stored.len() as u64 == length, "it is damaged: it is too short");
            for piece in pieces {
                let unpack = || piece.unpack(stored.split_to(piece.stored_bytes as usize));
                wal.extend_from_slice(&tokio::task::block_in_place(unpack)?);
            }
            // The one piece of a version 1 tail can be longer than a reader's message should be.
            wal.truncate(
                (chunk_start(start) - at) as usize + READ_PIECES_MAX * CHUNK_BYTES as usize,
            );
            Ok(Bytes::from(wal).slice((start - at) as usize..))
        };
        read.await.with_context(|| format!("cannot read {}", head.path))
    }

    /// Reads checked WAL from `start` to some chunk's end or a tail's. `is_whole` says that the
    /// segment is known to have been uploaded, and `known` keeps the head of the last object read.
    pub async fn read(
        &self,
        start: Lsn,
        is_whole: bool,
        known: &mut Option<Head>,
    ) -> anyhow::Result<Bytes> {
        let head = match known.take().filter(|head| head.wal.contains(&start)) {
            Some(head) => head,
            None if is_whole => self.segment_head(start).await?,
            None => self.find(start).await?,
        };
        self.read_pieces(&head, start).await.inspect(|_| *known = Some(head))
    }

    async fn read_whole(&self, head: Head) -> anyhow::Result<Bytes> {
        let mut wal = Vec::new();
        while head.wal.contains(&(head.wal.start + wal.len() as u64)) {
            wal.extend_from_slice(
                &self.read_pieces(&head, head.wal.start + wal.len() as u64).await?,
            );
        }
        Ok(wal.into())
    }

    pub async fn get_segment(&self, start: Lsn) -> anyhow::Result<Bytes> {
        self.read_whole(self.segment_head(start).await?).await
    }

    pub async fn newest_tail(&self) -> anyhow::Result<Option<Tail>> {
        Ok(Tail::newest(&self.objects.list(&Tail::folder(self.branch)).await?))
    }

    /// Whether this tail is stored, and has the stem that a tail up to `end` needs.
    pub async fn shares_stem(&self, tail: Tail, end: Lsn) -> bool {
        stem_end(tail.end) == stem_end(end)
            && self.tail_head(tail).await.is_ok_and(|(_, head)| head.wal.start == stem_end(end))
    }

    /// Uploads a tail, after its stem. `origin` describes a branch that would begin where this one ends.
    pub async fn put_tail(&self, tail: Tail, origin: WalOrigin, wal: Bytes) -> anyhow::Result<()> {
        self.put(&self.tail_path(tail), wal, |pieces| TAIL.encode(&(origin, pieces))).await
    }

    pub async fn delete_tails_before(&self, tail: Tail) -> anyhow::Result<()> {
        let names = self.objects.list(&Tail::folder(self.branch)).await?;
        let older = names.iter().filter_map(|name| Tail::parse(name)).filter(|old| *old < tail);
        if older.clone().any(|old| stem_end(old.end) < stem_end(tail.end)) {
            for name in self.objects.list(&self.stem_folder()).await? {
                let end = u64::from_str_radix(&name, 16).ok().map(Lsn::new);
                if let Some(end) = end.filter(|end| *end < stem_end(tail.end)) {
                    self.objects.delete(&self.stem_path(end)).await?;
                }
            }
        }
        for old in older {
            self.objects.delete(&self.tail_path(old)).await?;
        }
        Ok(())
    }

    /// Returns the WAL from the start of the tail's segment.
    pub async fn get_tail(&self, tail: Tail) -> anyhow::Result<(WalOrigin, Bytes)> {
        let (origin, head) = self.tail_head(tail).await?;
        let mut wal = match head.wal.start > origin.prefix {
            true => Vec::from(self.read_whole(self.stem_head(head.wal.start).await?).await?),
            false => Vec::new(),
        };
        wal.extend_from_slice(&self.read_whole(head).await?);
        let prefix_checksum = tokio::task::block_in_place(|| crc32c::crc32c(&wal));
        Ok((WalOrigin { prefix_checksum, ..origin }, wal.into()))
    }
}
