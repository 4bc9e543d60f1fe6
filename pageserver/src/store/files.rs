//! Getting at extents: in memory, in the disk cache, or else by range from the object store.
//!
//! No read waits here. One that needs a chunk starts its fetch and fails with
//! [`StoreError::Fetching`], so that its caller can let go of what it holds before it waits.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::num::NonZeroUsize;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use bytes::Bytes;
use flint_objects::Objects;
use flint_proto::TenantId;
use lru::LruCache;
use parking_lot::{Condvar, Mutex};
use tokio::runtime::Handle;
use tokio::task::{JoinHandle, block_in_place};

use super::disk_cache::{CHUNK_BYTES, DiskCache};
use super::error::{Chunk, Result, StoreError};
use super::extent::{Block, BlockRef, Extent, decode_index};
use super::manifest::Manifest;
use crate::fair_cache::{AttachmentId, FairCache};
use crate::panics::SharedMutex;

/// A tenant's first fetch always starts. Its others start only within these bounds.
const TENANT_FETCHES_MAX: usize = 24;
const FETCHES_MAX: usize = 64;
const OUTCOMES_MAX: NonZeroUsize = NonZeroUsize::new(32).expect("it is not zero");
/// Reads of a chunk whose fetch has failed fail too for this long.
const FAILURE_TIME: Duration = Duration::from_millis(200);
const LOOK_INTERVAL: Duration = Duration::from_millis(250);
const WAIT_MAX: Duration = Duration::from_secs(10);

#[derive(Clone)]
enum Decoded {
    Index(Arc<[BlockRef]>),
    Block(Arc<Block>),
}

#[derive(Clone)]
enum Outcome {
    /// The disk could not take the chunk.
    InMemory(Bytes),
    Failed(Instant, String),
    Lost(Instant),
}

struct Fetches {
    running: HashMap<Chunk, TenantId>,
    outcomes: LruCache<Chunk, Outcome>,
}

/// What all tenants' extents share.
pub struct SharedFiles {
    pub objects: Objects,
    pub runtime: Handle,
    pub disk: DiskCache,
    pub extent_bytes_max: usize,
    pub fetched_bytes: AtomicU64,
    pub uploaded_bytes: AtomicU64,
    /// Indexes and blocks, by their extent's id and their offset in it.
    decoded: FairCache<(u64, u64), Decoded>,
    fetches: SharedMutex<Fetches>,
    fetch_ended: Condvar,
}

/// One tenant's access to extents.
#[derive(Clone)]
pub struct Files {
    pub shared: Arc<SharedFiles>,
    pub owner: AttachmentId,
    /// An extent has turned out to be gone, because another server has published a later manifest.
    pub is_stale: Arc<AtomicBool>,
    /// The extents that a rewrite could not read since the last scrub. Rewrites leave them out.
    pub damaged: Arc<Mutex<HashSet<u64>>>,
}

/// The chunk that a reader has used last, which it probably needs again.
pub type OpenChunk = Option<(Chunk, File)>;

impl SharedFiles {
    pub fn new(objects: Objects, disk: DiskCache, memory_bytes: usize) -> SharedFiles {
        let weigh = |it: &Decoded| match it {
            Decoded::Index(index) => size_of_val(&**index),
            Decoded::Block(block) => block.memory_bytes(),
        };
        let fetches = Fetches { running: HashMap::new(), outcomes: LruCache::new(OUTCOMES_MAX) };
        SharedFiles {
            objects,
            runtime: Handle::current(),
            disk,
            extent_bytes_max: (memory_bytes / 64).min(16 << 20),
            fetched_bytes: 0.into(),
            uploaded_bytes: 0.into(),
            decoded: FairCache::new(memory_bytes / 8, weigh),
            fetches: SharedMutex::new(fetches),
            fetch_ended: Condvar::new(),
        }
    }

    /// Repeats `work` for as long as it needs chunks that are on their way, within a bound.
    pub fn patiently<T, E>(
        &self,
        awaited: impl Fn(&E) -> Option<Chunk>,
        mut work: impl FnMut() -> Result<T, E>,
    ) -> Result<T, E> {
        let mut deadline = None;
        loop {
            let outcome = work();
            let Some(chunk) = outcome.as_ref().err().and_then(&awaited) else { return outcome };
            let deadline = *deadline.get_or_insert_with(|| Instant::now() + WAIT_MAX);
            if Instant::now() > deadline {
                return outcome;
            }
            let (mut fetches, look_at) = (self.fetches.lock(), Instant::now() + LOOK_INTERVAL);
            // A fetch that could not start waits for any other to end.
            let has_ended = self.disk.contains(chunk) || fetches.outcomes.contains(&chunk);
            if !has_ended && !fetches.running.is_empty() {
                fetches.wait_for(&self.fetch_ended, LOOK_INTERVAL);
            }
            while fetches.running.contains_key(&chunk) && Instant::now() < look_at {
                fetches.wait_for(&self.fetch_ended, LOOK_INTERVAL);
            }
        }
    }
}

pub fn chunks_of(extent: &Extent, bytes: Range<u64>) -> impl Iterator<Item = Chunk> + use<> {
    let id = extent.id;
    (bytes.start / CHUNK_BYTES..bytes.end.div_ceil(CHUNK_BYTES)).map(move |number| (id, number))
}

pub fn range_of(extent: &Extent, (_, number): Chunk) -> Range<u64> {
    number * CHUNK_BYTES..extent.bytes.min((number + 1) * CHUNK_BYTES)
}

impl Files {
    pub fn patiently<T>(&self, work: impl FnMut() -> Result<T>) -> Result<T> {
        let awaited =
            |it: &_| if let StoreError::Fetching(chunk) = it { Some(*chunk) } else { None };
        self.shared.patiently(awaited, work)
    }

    pub fn index(&self, extent: &Extent) -> Result<Arc<[BlockRef]>> {
        let (decoded, key) = (&self.shared.decoded, (extent.id, extent.index_at));
        if let Some(Decoded::Index(index)) = decoded.get(self.owner, key) {
            return Ok(index);
        }
        let decode = |stored: &[u8]| decode_index(extent, stored);
        let index = self.read(extent, extent.index_at..extent.bytes, &mut None, decode)?;
        let index = Arc::<[_]>::from(index);
        decoded.put(self.owner, key, Decoded::Index(index.clone()), |_| true);
        Ok(index)
    }

    /// `keeps` says whether the block is worth a place in memory.
    pub fn block(
        &self,
        extent: &Extent,
        place: &BlockRef,
        open: &mut OpenChunk,
        keeps: bool,
    ) -> Result<Arc<Block>> {
        let (decoded, key) = (&self.shared.decoded, (extent.id, place.stored.start));
        if let Some(Decoded::Block(block)) = decoded.get(self.owner, key) {
            return Ok(block);
        }
        let flaw = || extent.damaged(format_args!("the block at {} fails its checksum", key.1));
        let decode = |stored: &[u8]| Block::decode(place, stored).ok_or_else(flaw);
        let block = Arc::new(self.read(extent, place.stored.clone(), open, decode)?);
        if keeps {
            decoded.put(self.owner, key, Decoded::Block(block.clone()), |_| true);
        }
        Ok(block)
    }

    fn read<T>(
        &self,
        extent: &Extent,
        range: Range<u64>,
        open: &mut OpenChunk,
        decode: impl Fn(&[u8]) -> Result<T>,
    ) -> Result<T> {
        let SharedFiles { objects, runtime, disk, .. } = &*self.shared;
        let mut bytes = vec![0; (range.end - range.start) as usize];
        for chunk in chunks_of(extent, range.clone()) {
            let Range { start, end } = range_of(extent, chunk);
            let (from, to) = (range.start.max(start), range.end.min(end));
            let part = &mut bytes[(from - range.start) as usize..(to - range.start) as usize];
            if open.as_ref().is_none_or(|(last, _)| *last != chunk) {
                *open = disk.get(chunk, true).map(|file| (chunk, file));
            }
            if open.as_ref().is_none_or(|(_, it)| it.read_exact_at(part, from - start).is_err()) {
                *open = None;
                disk.remove(chunk);
                let whole = self.fetch(extent, chunk)?;
                part.copy_from_slice(&whole[(from - start) as usize..][..part.len()]);
            }
        }
        decode(&bytes).or_else(|_| {
            // Only the object store's own copy can show that the data is lost.
            *open = None;
            chunks_of(extent, range.clone()).for_each(|chunk| disk.remove(chunk));
            // In a task, no thread of tokio's can inherit the low priority of a seal.
            let (objects, path) = (objects.clone(), extent.path());
            let again = runtime.spawn(async move { objects.get_range(&path, range).await });
            let again = runtime.block_on(again).map_err(StoreError::unavailable)?;
            let again = again.map_err(StoreError::unavailable)?;
            let value =
                decode(&again.ok_or_else(|| StoreError::unavailable("an extent is gone"))?)?;
            tracing::warn!("the disk cache had a damaged copy of {}", extent.path());
            Ok(value)
        })
    }

    /// Starts to fetch a chunk. It returns the chunk only if that has arrived and is not on disk.
    pub fn fetch(&self, extent: &Extent, chunk: Chunk) -> Result<Bytes> {
        let (mut fetches, tenant) = (self.shared.fetches.lock(), self.owner.tenant);
        match fetches.outcomes.get(&chunk).cloned() {
            Some(Outcome::InMemory(bytes)) => return Ok(bytes),
            Some(Outcome::Failed(at, cause)) if at.elapsed() < FAILURE_TIME => {
                return Err(StoreError::Unavailable(cause));
            }
            Some(Outcome::Lost(at)) if at.elapsed() < FAILURE_TIME => {
                return Err(extent.damaged("it is missing or cut short"));
            }
            _ => drop(fetches.outcomes.pop(&chunk)),
        }
        let own = fetches.running.values().filter(|it| **it == tenant).count();
        let has_room = own == 0 || own < TENANT_FETCHES_MAX && fetches.running.len() < FETCHES_MAX;
        if has_room && fetches.running.insert(chunk, tenant).is_none() {
            let (files, extent) = (self.clone(), *extent);
            self.shared.runtime.spawn(async move {
                let outcome = files.download(&extent, chunk).await.unwrap_or_else(|error| {
                    Some(Outcome::Failed(Instant::now(), format!("{error:#}")))
                });
                let mut fetches = files.shared.fetches.lock();
                fetches.running.remove(&chunk);
                outcome.and_then(|outcome| fetches.outcomes.put(chunk, outcome));
                files.shared.fetch_ended.notify_all();
            });
        }
        Err(StoreError::Fetching(chunk))
    }

    /// Returns `None` once the chunk is on disk.
    async fn download(&self, extent: &Extent, chunk: Chunk) -> anyhow::Result<Option<Outcome>> {
        let SharedFiles { objects, disk, fetched_bytes, .. } = &*self.shared;
        let range = range_of(extent, chunk);
        let found = objects.get_range(&extent.path(), range.clone()).await?;
        let Some(bytes) = found.filter(|it| it.len() as u64 == range.end - range.start) else {
            let newest = Manifest::newest(objects, self.owner.tenant, 0).await?;
            if newest.is_some_and(|it| it.extents().any(|named| named.id == extent.id)) {
                return Ok(Some(Outcome::Lost(Instant::now())));
            }
            self.is_stale.store(true, Relaxed);
            anyhow::bail!("{} has been replaced", extent.path());
        };
        fetched_bytes.fetch_add(bytes.len() as u64, Relaxed);
        let written = block_in_place(|| disk.put(chunk, &bytes, true));
        Ok(written.is_err().then_some(Outcome::InMemory(bytes)))
    }

    /// Uploads a new extent, and caches it.
    pub fn upload(&self, extent: &Extent, data: Bytes) -> JoinHandle<anyhow::Result<()>> {
        let (shared, extent) = (self.shared.clone(), *extent);
        self.shared.runtime.spawn(async move {
            shared.objects.put(&extent.path(), data.clone()).await?;
            shared.uploaded_bytes.fetch_add(extent.bytes, Relaxed);
            let mut chunks =
                chunks_of(&extent, 0..extent.bytes).zip(data.chunks(CHUNK_BYTES as usize));
            let put = |(chunk, bytes)| shared.disk.put(chunk, bytes, extent.is_current());
            block_in_place(|| chunks.try_for_each(put).ok());
            Ok(())
        })
    }

    /// Frees what is cached of the tenant. A template's extents stay for its other tenants.
    pub fn forget<'a>(&self, extents: impl Iterator<Item = &'a Extent>) {
        let own = extents.filter(|extent| extent.owner == self.owner.tenant);
        let chunks = own.flat_map(|extent| chunks_of(extent, 0..extent.bytes));
        chunks.for_each(|chunk| self.shared.disk.remove(chunk));
        self.shared.decoded.forget(self.owner.tenant);
    }

    /// Removes extents that no manifest will name. What a failure leaves is the scrubber's.
    pub fn discard(&self, extents: Vec<Extent>) -> JoinHandle<()> {
        let shared = self.shared.clone();
        self.shared.runtime.spawn(async move {
            let chunks = extents.iter().flat_map(|extent| chunks_of(extent, 0..extent.bytes));
            block_in_place(|| chunks.for_each(|chunk| shared.disk.remove(chunk)));
            shared.objects.delete_all(extents.iter().map(Extent::path).collect()).await.ok();
        })
    }
}
