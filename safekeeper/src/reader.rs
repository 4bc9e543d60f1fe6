//! Reads settled WAL from whichever copy has it, and checks it. All WAL leaves a member this way.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use anyhow::bail;
use bytes::Bytes;
use flint_objects::Objects;
use flint_pg::Lsn;
use flint_proto::BranchId;
use tokio::task::block_in_place;
use tokio::time::timeout;

use crate::archive::{Archive, Head};
use crate::checksums::PartialChecksum;
use crate::disk;
use crate::handle::{BranchHandle, BranchHandles};
use crate::peer::{Peers, Request};
use crate::segments::{SegmentReader, Segments};

const PEER_WAIT: Duration = Duration::from_secs(2);

/// Every place that may have a copy of the WAL, and the handles with which to check a copy.
#[derive(Clone)]
pub struct WalSources {
    pub segments: Segments,
    pub peers: Arc<Peers>,
    pub objects: Objects,
    pub handles: BranchHandles,
}

pub struct WalReader {
    sources: WalSources,
    branch: BranchId,
    handle: Arc<BranchHandle>,
    files: SegmentReader,
    /// Where the last read ended. A read that goes on from there need not read its chunk again.
    checked: PartialChecksum,
    archived_head: Option<Head>,
}

impl WalSources {
    pub fn archive(&self, branch: BranchId) -> Archive<'_> {
        Archive { objects: &self.objects, branch }
    }

    pub fn reader(&self, branch: BranchId, handle: Arc<BranchHandle>) -> WalReader {
        let (sources, files) = (self.clone(), self.segments.reader(branch));
        WalReader { sources, branch, handle, files, checked: (Lsn::ZERO, 0), archived_head: None }
    }
}

impl WalReader {
    /// Reads from `start` to a chunk's end or the branch's. That may be further than the caller has
    /// seen the branch go, and in a later epoch.
    pub async fn read(&mut self, start: Lsn) -> anyhow::Result<Bytes> {
        let covering = self.handle.sums.lock().covering(start);
        let Some((chunk, sum)) = covering else { return self.read_trimmed(start).await };
        let (from, seed) = match self.checked {
            (at, seed) if at == start && start > chunk.start => (start, seed),
            _ => (chunk.start, 0),
        };
        let length = (chunk.end - from) as usize;
        // A reader that is far behind takes whole chunks, which may have to wait for the disk.
        let read = disk::run_sized(length, || {
            let mut wal = vec![0; length];
            self.files.read(from, &mut wal).map_err(|error| error.to_string())?;
            let sound = crc32c::crc32c_append(seed, &wal) == sum;
            if sound { Ok(Bytes::from(wal)) } else { Err("its checksum is wrong".to_owned()) }
        });
        let wal = match read {
            Ok(wal) => wal,
            Err(_) if start < self.handle.sums.lock().first() => {
                return self.read_trimmed(start).await;
            }
            Err(cause) => self.repair(chunk.clone(), sum, &cause).await?,
        };
        self.checked = (chunk.end, sum);
        Ok(wal.slice(wal.len() - (chunk.end - start) as usize..))
    }

    pub async fn read_all(&mut self, range: Range<Lsn>) -> anyhow::Result<Bytes> {
        let length = (range.end - range.start) as usize;
        let mut all = Vec::with_capacity(length);
        while all.len() < length {
            let wal = self.read(range.start + all.len() as u64).await?;
            all.extend_from_slice(&wal[..wal.len().min(length - all.len())]);
        }
        Ok(all.into())
    }

    async fn read_trimmed(&mut self, start: Lsn) -> anyhow::Result<Bytes> {
        let (archive, first) = (self.sources.archive(self.branch), self.handle.sums.lock().first());
        let (is_whole, head) = (start < first.segment_start(), &mut self.archived_head);
        let wal = match archive.read(start, is_whole, head).await {
            Ok(wal) => wal,
            // The object may just have been replaced, as a tail is by the next one.
            Err(_) => archive.read(start, is_whole, head).await?,
        };
        // The object store may be ahead of this member, even by an epoch.
        Ok(wal.slice(..wal.len().min((first - start) as usize)))
    }

    async fn repair(&mut self, chunk: Range<Lsn>, sum: u32, cause: &str) -> anyhow::Result<Bytes> {
        let (branch, length) = (self.branch, (chunk.end - chunk.start) as usize);
        let damage = format!("the WAL of branch {branch} at {} is damaged ({cause})", chunk.start);
        let sound = |wal: Bytes| {
            let wal = wal.slice(..length.min(wal.len()));
            (wal.len() == length && crc32c::crc32c(&wal) == sum).then_some(wal)
        };
        let mut found = None;
        for peer in self.sources.peers.others() {
            let copy = peer.request::<Option<Bytes>>(Request::Chunk(branch, chunk.clone()));
            if found.is_none()
                && let Ok(Ok(copy)) = timeout(PEER_WAIT, copy).await
            {
                found = copy.and_then(sound);
            }
        }
        for is_whole in [true, false] {
            if found.is_none() {
                let archive = self.sources.archive(branch);
                found = archive.read(chunk.start, is_whole, &mut None).await.ok().and_then(sound);
            }
        }
        let Some(wal) = found else {
            bail!("{damage}, and no other member, nor the object store, has a sound copy");
        };
        let segments = &self.sources.segments;
        match block_in_place(|| {
            segments.writer().write(branch, chunk.start, &wal)?;
            segments.sync(branch, chunk.clone())
        }) {
            Ok(()) => tracing::warn!("{damage}; repaired it from another copy"),
            Err(error) => tracing::warn!("{damage}; serving another copy: {error}"),
        }
        self.files = segments.reader(branch);
        Ok(wal)
    }
}
