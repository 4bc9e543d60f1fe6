//! Reading one branch as of one LSN.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use flint_pg::Lsn;
use flint_proto::BranchId;
use serde::de::DeserializeOwned;

use super::chain::{Chain, Search, Source};
use super::disk_cache::CHUNK_BYTES;
use super::error::{Result, StoreError};
use super::extent::{self, Codec, Extent};
use super::files::{Files, OpenChunk, chunks_of};
use super::key::{self, Key, KeyId, Layer, PREFIX_BYTES};
use super::recent::Generation;
use super::snapshot::{BranchFiles, Snapshot};
use super::version::decode;

const KEYS_PER_STEP: usize = 1024;
const SHARED_BLOCK_BYTES_MAX: usize = 48 << 10;
/// Reading ahead takes at most this many chunks, and an eighth of the disk cache.
const AHEAD_CHUNKS_MAX: u64 = 32;

/// A key to read, with its value as of some LSN if the caller knows that.
pub type Wanted<'a> = (Key, Option<(Lsn, &'a Bytes)>);

/// A branch as of an LSN, with what it has from its ancestors. Nothing that is removed later is
/// missing from it.
#[derive(Clone)]
pub struct StoreView<'a> {
    files: &'a Files,
    snapshot: Arc<Snapshot>,
    branch: BranchId,
    lsn: Lsn,
    /// Whether a read waits for the object store, or fails with [`StoreError::Fetching`].
    pub waits: bool,
}

impl<'a> StoreView<'a> {
    pub fn new(files: &'a Files, snapshot: Arc<Snapshot>, branch: BranchId, lsn: Lsn) -> Self {
        StoreView { files, snapshot, branch, lsn, waits: true }
    }

    pub fn lsn(&self) -> Lsn {
        self.lsn
    }

    /// Looks at another LSN, in the store as it was when the view was made.
    pub fn move_to(&mut self, lsn: Lsn) -> &mut Self {
        self.lsn = lsn;
        self
    }

    /// Whether a page or a relation is certainly the same here as at another ingested LSN.
    pub fn is_same_at(&self, key: Key, other: Lsn) -> bool {
        let newest =
            || self.snapshot.branches.get(&self.branch).map(|it| it.changes.newest_of(key));
        other == self.lsn || newest().is_some_and(|newest| newest <= other.min(self.lsn))
    }

    /// Stores the value of a chain that `ends_run`, so that later reads stop there. It changes no
    /// read's result, so it needs no order with ingest. Returns whether the store took it.
    pub fn offer_image(&self, key: Key, newest: Lsn, image: Bytes) -> bool {
        let generation = self.snapshot.generations.last().filter(|it| !it.is_in_catalog());
        generation.is_some_and(|it| it.write_image(self.branch, key, newest, image).is_ok())
    }

    /// Collects a key's versions back to the newest base.
    pub fn chain(&mut self, key: Key) -> Result<Chain> {
        self.chain_within((key, None), usize::MAX)
    }

    /// Works like [`chain`](Self::chain), but keeps only the oldest changes that fit in
    /// `bytes_max`. The key must have at most one change at each LSN.
    pub fn chain_within(&mut self, wanted: Wanted<'_>, bytes_max: usize) -> Result<Chain> {
        let chain = self.attempt(|| self.search(&[wanted], bytes_max, true))?.remove(0);
        Ok(chain.expect("its oldest changes are kept"))
    }

    /// Collects the chains of one or more keys, which must ascend. Those with more than `bytes_max`
    /// of changes are left out.
    pub fn chains(
        &mut self,
        wanted: &[Wanted<'_>],
        bytes_max: usize,
    ) -> Result<Vec<Option<Chain>>> {
        self.attempt(|| self.search(wanted, bytes_max, false))
    }

    fn attempt<T>(&self, mut work: impl FnMut() -> Result<T>) -> Result<T> {
        if self.waits { self.files.patiently(work) } else { work() }
    }

    fn search(
        &self,
        wanted: &[Wanted<'_>],
        bytes_max: usize,
        keeps_oldest: bool,
    ) -> Result<Vec<Option<Chain>>> {
        let begin = |&(key, known): &Wanted| Search::new(key, known.filter(|it| it.0 <= self.lsn));
        let mut searches = Vec::from_iter(wanted.iter().map(begin));
        let keys = searches[0].id..=searches[searches.len() - 1].id;
        let (buffer, mut open, mut missing) = (&mut BytesMut::new(), None, None);
        let (after, lsn, is_own_generation) = Default::default();
        let mut source =
            Source { number: 0, after, lsn, is_own_generation, bytes_max, keeps_oldest, buffer };
        for (branch, files, lsn) in self.snapshot.lineage(self.branch, self.lsn) {
            (source.lsn, source.after) = (lsn, files.sealed);
            source.is_own_generation = branch == self.branch;
            if Some(lsn.min(files.changes.newest())) > files.sealed {
                for generation in self.snapshot.generations.iter().rev() {
                    source.number += 1;
                    search_generation(generation, (branch, files), &mut source, &mut searches)?;
                }
            }
            (source.after, source.is_own_generation) = (None, false);
            for extent in files.extents_at(lsn, &keys) {
                source.number += 1;
                // The search goes on after a miss, so that all the fetches run at the same time.
                match self.search_extent(extent, &mut open, &mut source, &mut searches) {
                    Err(error) if error.is_transient() => missing = missing.or(Some(error)),
                    outcome => outcome?,
                }
            }
            let older = files.parent.map_or(Lsn::ZERO, |parent| parent.lsn);
            if !searches.iter().any(|it| it.needs(0, older)) {
                break;
            }
        }
        missing.map_or_else(|| Ok(searches.into_iter().map(Search::finish).collect()), Err)
    }

    fn search_extent(
        &self,
        extent: &Extent,
        open: &mut OpenChunk,
        source: &mut Source<'_>,
        mut rest: &mut [Search],
    ) -> Result<()> {
        let (number, newest, is_scan) =
            (source.number, extent.newest.min(source.lsn), rest.len() > 1);
        let needs = |search: &Search| search.needs(number, newest);
        let (mut index, mut next) = (None, 0);
        while let Some(first) = rest.iter().position(needs) {
            rest = &mut rest[first..];
            let index = match &mut index {
                Some(index) => index,
                none => none.insert(self.files.index(extent)?),
            };
            next += extent::seek(&index[next..], &rest[0].id, source.lsn);
            let Some(place) = index.get(next) else { break };
            let before = rest.partition_point(|it| it.id < place.first);
            if before > 0 {
                rest = &mut rest[before..];
                continue;
            }
            // A scan passes each block of pages once, unless the block goes on past this read.
            let is_used_up =
                is_scan && place.codec == Codec::Lz4 && place.last <= rest[rest.len() - 1].id;
            let block = self.files.block(extent, place, open, !is_used_up)?;
            // A base keeps its block in memory, so only one of the usual size is shared.
            let shared = Some(&block.raw).filter(|raw| raw.len() <= SHARED_BLOCK_BYTES_MAX);
            let first = rest[0].id;
            for (id, run) in block.runs_from(&first) {
                let before = rest.iter().take_while(|it| it.id < *id).count();
                rest = &mut rest[before..];
                let Some(search) = rest.first_mut() else { break };
                if search.id == *id && needs(search) {
                    search.add(source, run, shared)?;
                }
            }
            next += 1;
        }
        Ok(())
    }

    /// Starts to fetch the first of what a read of these keys would need from the object store.
    pub fn read_ahead(&self, keys: RangeInclusive<Key>) {
        let (keys, disk) = (keys.start().id()..=keys.end().id(), &self.files.shared.disk);
        let mut wanted = Vec::new();
        for (_, files, lsn) in self.snapshot.lineage(self.branch, self.lsn) {
            for extent in files.extents_at(lsn, &keys) {
                let Ok(index) = self.files.index(extent) else { continue };
                let blocks = &index[extent::seek(&index, keys.start(), lsn)..];
                let mut last = None;
                for block in blocks.iter().take_while(|it| it.first <= *keys.end()) {
                    let chunks = chunks_of(extent, block.stored.clone());
                    let new = chunks.filter(|chunk| last.replace(*chunk) != Some(*chunk));
                    wanted.extend(new.map(|chunk| (block.first, chunk, extent)));
                }
            }
        }
        wanted.sort_by_key(|(first, ..)| *first);
        wanted.truncate(AHEAD_CHUNKS_MAX.min(disk.capacity() / 8 / CHUNK_BYTES) as usize);
        for (_, chunk, extent) in wanted.into_iter().filter(|it| !disk.contains(it.1)) {
            self.files.fetch(extent, chunk).ok();
        }
    }

    /// Reads a key whose versions are always whole.
    pub fn get<T: DeserializeOwned>(&mut self, key: Key) -> Result<Option<T>> {
        let chain = self.chain(key)?;
        if !chain.changes.is_empty() {
            return Err(StoreError::Damaged(format!("{key:?} has a change for a version")));
        }
        chain.base.map(|value| decode(&value)).transpose()
    }

    /// Reads a key that every branch has from its first state on.
    pub fn require<T: DeserializeOwned>(&mut self, key: Key) -> Result<T> {
        self.get(key)?.ok_or_else(|| StoreError::Damaged(format!("{key:?} is missing")))
    }

    /// Lists the keys in a range that have a version in this view, and maybe some that have not.
    /// It holds only a few at a time.
    pub fn keys(&self, range: RangeInclusive<Key>) -> impl Iterator<Item = Result<Key>> + use<'a> {
        let (view, mut next, last) = (self.clone(), Some(*range.start()), *range.end());
        let steps = std::iter::from_fn(move || {
            let step = view.first_keys(next.take()?..=last);
            Some(step.map(|(keys, rest)| (keys, next = rest).0))
        });
        steps.flat_map(|step| match step {
            Ok(keys) => keys.into_iter().map(Ok).collect(),
            Err(error) => vec![Err(error)],
        })
    }

    /// Returns the first of the [`keys`](Self::keys), and the next one if there are more.
    pub fn first_keys(&self, range: RangeInclusive<Key>) -> Result<(Vec<Key>, Option<Key>)> {
        let range = range.start().id()..=range.end().id();
        let ids = self.attempt(|| self.first_ids(&range, KEYS_PER_STEP + 1))?;
        let mut keys = ids.iter().map(Key::parse).collect::<Result<Vec<_>>>()?;
        let next = if keys.len() > KEYS_PER_STEP { keys.pop() } else { None };
        Ok((keys, next))
    }

    fn first_ids(
        &self,
        range: &RangeInclusive<KeyId>,
        count_max: usize,
    ) -> Result<BTreeSet<KeyId>> {
        let mut found = BTreeSet::new();
        // Returns whether the key is among the first so far.
        let mut add = |id: KeyId| {
            found.insert(id);
            found.len() <= count_max || found.pop_last() != Some(id)
        };
        for (branch, files, lsn) in self.snapshot.lineage(self.branch, self.lsn) {
            for generation in &self.snapshot.generations {
                generation.keys(branch, range, count_max)?.into_iter().all(&mut add);
            }
            for extent in files.extents_at(lsn, range) {
                let index = self.files.index(extent)?;
                let blocks = index[extent::seek(&index, range.start(), Lsn::MAX)..].iter();
                for place in blocks.take_while(|it| range.contains(&it.first.max(*range.start()))) {
                    if place.first == place.last && add(place.first) {
                        continue;
                    }
                    let block = self.files.block(extent, place, &mut None, true)?;
                    let mut ids = block.runs_from(range.start()).map(|(id, _)| *id);
                    if !ids.all(|id| id <= *range.end() && add(id)) {
                        break;
                    }
                }
            }
        }
        Ok(found)
    }
}

fn search_generation(
    generation: &Generation,
    (branch, files): (BranchId, &BranchFiles),
    source: &mut Source<'_>,
    searches: &mut [Search],
) -> Result<()> {
    let mut iterator = None;
    for search in searches {
        let newest = source.lsn.min(files.changes.newest_of(search.key));
        if Some(newest) <= files.sealed || !search.needs(source.number, newest) {
            continue;
        }
        let has_moved = iterator.is_some();
        let iterator = iterator.get_or_insert_with(|| generation.iterator(branch, true));
        let from = key::at(branch, &search.id, source.lsn, Layer::Image);
        // The keys ascend, so one seek often shows that the next few have nothing here.
        if !has_moved || iterator.key().is_some_and(|at| at < &from[..]) {
            iterator.seek(from);
        }
        while let Some((_, run)) =
            iterator.item().filter(|it| it.0.starts_with(&from[..PREFIX_BYTES]))
        {
            search.add(source, run, None)?;
            if !search.needs(source.number, newest) {
                break;
            }
            iterator.next();
        }
        iterator.status()?;
    }
    Ok(())
}
