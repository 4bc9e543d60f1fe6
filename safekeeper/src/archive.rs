//! WAL in the object store.
//!
//! ```text
//! v1/wal/BRANCH/segments/NAME         a whole segment, after the checksums of its chunks
//! v1/wal/BRANCH/tails/EPOCH-END-REST  all that a group needs to continue the branch from END
//! ```
//!
//! An object's name fixes its contents, so any number of members can upload at once. A tail is
//! written after all the segments before its own, and deleted only for a later tail.

use std::ops::Range;

use anyhow::{Context, ensure};
use bytes::Bytes;
use flint_objects::Objects;
use flint_objects::stamp::Format;
use flint_pg::Lsn;
use flint_pg::wal::{SEGMENT_SIZE, parse_segment_file_name, segment_file_name};
use flint_proto::BranchId;
use flint_proto::safekeeper_api::{KeptWal, Tail};

use crate::branch::WalOrigin;
use crate::checksums::{CHUNK_BYTES, chunk_start};

const SEGMENT: Format = Format::new("offloaded segment", *b"FLWS");
const TAIL: Format = Format::new("offloaded tail", *b"FLWT");
const HEAD_BYTES: u64 = 512;
const READ_BYTES_MAX: u64 = 4 * CHUNK_BYTES;

/// A segment's head: its branch, its start, and the checksum of each of its chunks.
pub type SegmentHead = (BranchId, Lsn, Vec<u32>);

/// What the object store has of one branch.
pub struct Archive<'a> {
    pub objects: &'a Objects,
    pub branch: BranchId,
}

#[derive(Debug, thiserror::Error)]
#[error("the object store does not have it; WAL from before a tenant's history is removed")]
pub struct Removed;

fn joined(head: Vec<u8>, wal: Bytes) -> object_store::PutPayload {
    [head.into(), wal].into_iter().collect()
}

pub async fn branches(objects: &Objects) -> anyhow::Result<Vec<BranchId>> {
    Ok(objects.list("v1/wal").await?.iter().filter_map(|name| name.parse().ok()).collect())
}

impl Archive<'_> {
    fn segment_path(&self, lsn: Lsn) -> String {
        format!("v1/wal/{}/segments/{}", self.branch, segment_file_name(lsn.segment_number()))
    }

    fn tail_path(&self, tail: Tail) -> String {
        format!("{}/{}", Tail::folder(self.branch), tail.name())
    }

    pub async fn delete(&self) -> anyhow::Result<()> {
        self.objects.delete_folder(&format!("v1/wal/{}", self.branch)).await
    }

    /// Deletes the segments that are not kept. Returns how many bytes from `first`, where the
    /// branch's WAL begins, have been deleted so far. The default for `kept` deletes nothing.
    pub async fn expire(&self, first: Lsn, kept: &KeptWal) -> anyhow::Result<u64> {
        // The tail is read first, so that the listing misses no segment that was uploaded before it.
        let tail_segment = self.newest_tail().await?.map_or(0, |tail| tail.end.segment_number());
        let folder = format!("v1/wal/{}/segments", self.branch);
        let (mut uploaded_end, mut remaining) = (tail_segment, 0);
        for name in self.objects.list(&folder).await? {
            let Some(number) = parse_segment_file_name(&name) else { continue };
            uploaded_end = uploaded_end.max(number + 1);
            if number < kept.from && !kept.earlier.contains(&number) {
                self.objects.delete(&format!("{folder}/{name}")).await?;
            } else {
                remaining += 1;
            }
        }
        Ok(uploaded_end.saturating_sub(first.segment_number() + remaining) * SEGMENT_SIZE as u64)
    }

    pub async fn put_segment(&self, start: Lsn, wal: Bytes) -> anyhow::Result<()> {
        assert_eq!((start.segment_offset(), wal.len()), (0, SEGMENT_SIZE));
        let sums = || wal.chunks(CHUNK_BYTES as usize).map(crc32c::crc32c).collect::<Vec<_>>();
        let mut head = SEGMENT.encode(&(self.branch, start, tokio::task::block_in_place(sums)));
        assert!(head.len() <= HEAD_BYTES as usize);
        head.resize(HEAD_BYTES as usize, 0);
        self.objects.put(&self.segment_path(start), joined(head, wal)).await
    }

    /// Reads checked WAL from `start` to some chunk's end. `head` caches a segment's checksums.
    pub async fn read(&self, start: Lsn, head: &mut Option<SegmentHead>) -> anyhow::Result<Bytes> {
        let (path, segment) = (self.segment_path(start), start.segment_start());
        let get = async |range: Range<u64>| {
            anyhow::Ok(self.objects.get_range(&path, range).await?.ok_or(Removed)?)
        };
        let read = async {
            head.take_if(|(of, at, _)| (*of, *at) != (self.branch, segment));
            let (of, at, sums) = match head {
                Some(known) => known,
                None => head.insert(SEGMENT.decode(&get(0..HEAD_BYTES).await?)?.0),
            };
            ensure!((*of, *at) == (self.branch, segment), "it has {at} of branch {of}");
            let offset = chunk_start(start) - segment;
            let end = (offset + READ_BYTES_MAX).min(SEGMENT_SIZE as u64);
            let wal = get(HEAD_BYTES + offset..HEAD_BYTES + end).await?;
            let found = wal.chunks(CHUNK_BYTES as usize).map(crc32c::crc32c).collect::<Vec<_>>();
            let expected = sums.get((offset / CHUNK_BYTES) as usize..(end / CHUNK_BYTES) as usize);
            ensure!(expected == Some(&found), "it is damaged: a checksum is wrong");
            Ok(wal.slice((start - chunk_start(start)) as usize..))
        };
        read.await.with_context(|| format!("cannot read {path}"))
    }

    pub async fn newest_tail(&self) -> anyhow::Result<Option<Tail>> {
        Ok(Tail::newest(&self.objects.list(&Tail::folder(self.branch)).await?))
    }

    /// Uploads a tail. `origin` describes a branch that would begin where this one ends.
    pub async fn put_tail(&self, tail: Tail, origin: WalOrigin, wal: Bytes) -> anyhow::Result<()> {
        self.objects.put(&self.tail_path(tail), joined(TAIL.encode(&origin), wal)).await
    }

    pub async fn delete_tails_before(&self, tail: Tail) -> anyhow::Result<()> {
        let names = self.objects.list(&Tail::folder(self.branch)).await?;
        for older in names.iter().filter_map(|name| Tail::parse(name)).filter(|old| *old < tail) {
            self.objects.delete(&self.tail_path(older)).await?;
        }
        Ok(())
    }

    pub async fn get_tail(&self, tail: Tail) -> anyhow::Result<(WalOrigin, Bytes)> {
        let path = self.tail_path(tail);
        let read = async {
            let object =
                self.objects.get(&path).await?.context("the object store does not have it")?;
            let (origin, length): (WalOrigin, _) = TAIL.decode(&object)?;
            let prefix = object.slice(length..);
            let sound = crc32c::crc32c(&prefix) == origin.prefix_checksum
                && origin.prefix + prefix.len() as u64 == origin.start;
            ensure!(sound, "it is damaged: its checksum is wrong");
            Ok((origin, prefix))
        };
        read.await.with_context(|| format!("cannot read {path}"))
    }
}
