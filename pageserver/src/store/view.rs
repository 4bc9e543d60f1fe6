//! Reading one branch as of one LSN.

use std::ops::RangeInclusive;

use bytes::{Bytes, BytesMut};
use flint_pg::Lsn;
use flint_proto::BranchId;
use rocksdb::{DBRawIterator, ReadOptions};
use serde::de::DeserializeOwned;

use super::key::{Key, Layer};
use super::version::{StoredVersion, Version};
use super::{Result, Store, StoreError, decode};

const KEYS_PER_STEP: usize = 1024;

/// A key's value: a base and the changes to apply to it.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Chain {
    pub base: Option<Bytes>,
    /// The changes with their LSNs, oldest first.
    pub changes: Vec<(Lsn, Bytes)>,
    /// The LSN of the newest version in the chain.
    pub newest: Lsn,
    /// How many runs the changes came from. Each costs a step in the store.
    pub runs: usize,
    /// Whether the base is the value that the caller already knew.
    pub from_known: bool,
    /// The newest version shares its run with later ones, or is an ancestor's. An
    /// image of this chain could then hide later versions from later readers.
    pub inside_run: bool,
    /// The newest changes did not fit, so this is the key's value as of `newest`.
    pub is_partial: bool,
    /// The memory that `changes` takes.
    bytes: usize,
}

impl Chain {
    /// Adds a change that is older than the others, which are newest first so far. Newer ones make
    /// room for it.
    fn push_older(&mut self, change: (Lsn, Bytes), bytes_max: usize) {
        let size = |change: &(Lsn, Bytes)| size_of_val(change) + change.1.len();
        self.bytes += size(&change);
        self.changes.push(change);
        if self.bytes > bytes_max && self.changes.len() > 1 {
            let mut dropped = 0;
            while self.bytes > bytes_max / 2 && dropped + 1 < self.changes.len() {
                self.bytes -= size(&self.changes[dropped]);
                dropped += 1;
            }
            self.changes.drain(..dropped);
            (self.newest, self.is_partial, self.inside_run) = (self.changes[0].0, true, true);
        }
    }
}

/// A branch as of an LSN, with what it has from its ancestors. Nothing that is written or
/// removed later shows in it.
pub struct StoreView<'a> {
    store: &'a Store,
    iterator: DBRawIterator<'a>,
    branch: BranchId,
    lsn: Lsn,
    /// Small changes are copied into this buffer, so that they share allocations.
    changes: BytesMut,
}

impl Store {
    /// Opens a view of a branch. The batch that has `lsn` must have been written.
    pub fn view(&self, branch: BranchId, lsn: Lsn) -> StoreView<'_> {
        let mut options = ReadOptions::default();
        options.set_prefix_same_as_start(true);
        let iterator = self.db.raw_iterator_opt(options);
        StoreView { store: self, iterator, branch, lsn, changes: BytesMut::new() }
    }
}

impl<'a> StoreView<'a> {
    pub fn lsn(&self) -> Lsn {
        self.lsn
    }

    /// Looks at another LSN, in the store as it was when the view was made.
    pub fn move_to(&mut self, lsn: Lsn) -> &mut Self {
        self.lsn = lsn;
        self
    }

    /// Collects a key's versions back to the newest base. `known` is the key's
    /// value as of some LSN, and serves as the base if none is newer.
    pub fn chain(&mut self, key: Key, known: Option<(Lsn, &Bytes)>) -> Result<Chain> {
        self.chain_within(key, known, usize::MAX)
    }

    /// Works like [`chain`](Self::chain), but keeps only the oldest changes that fit in `bytes_max`,
    /// and at least one. The key must have at most one change at each LSN.
    pub fn chain_within(
        &mut self,
        key: Key,
        known: Option<(Lsn, &Bytes)>,
        bytes_max: usize,
    ) -> Result<Chain> {
        let known = known.filter(|(lsn, _)| *lsn <= self.lsn);
        let (mut chain, mut branch, mut lsn) = (Chain::default(), self.branch, self.lsn);
        while !self.extend(&mut chain, key.at(branch, lsn, Layer::Image), lsn, known, bytes_max)?
            && let Some(parent) = self.store.parent(branch)
        {
            chain.inside_run |= chain.changes.is_empty();
            (branch, lsn) = (parent.branch, lsn.min(parent.lsn));
        }
        chain.changes.reverse();
        Ok(chain)
    }

    /// Adds one branch's versions, newest first. Returns whether they came to a base.
    fn extend(
        &mut self,
        chain: &mut Chain,
        from: impl AsRef<[u8]>,
        lsn: Lsn,
        known: Option<(Lsn, &Bytes)>,
        bytes_max: usize,
    ) -> Result<bool> {
        self.iterator.seek(from);
        while let Some(mut run) = self.iterator.value() {
            while !run.is_empty() {
                let stored = StoredVersion::take(&mut run)?;
                if stored.lsn > lsn {
                    chain.inside_run |= chain.changes.is_empty();
                    continue;
                }
                chain.newest = chain.newest.max(stored.lsn);
                if let Some((_, value)) = known.filter(|(lsn, _)| stored.lsn <= *lsn) {
                    (chain.base, chain.from_known) = (Some(value.clone()), true);
                    return Ok(true);
                }
                match stored.to_version(&mut self.changes)? {
                    Version::Change(change) => chain.push_older((stored.lsn, change), bytes_max),
                    Version::Absent => return Ok(true),
                    Version::Whole(value) => {
                        chain.base = Some(value);
                        return Ok(true);
                    }
                }
            }
            chain.runs += 1;
            self.iterator.next();
        }
        self.iterator.status()?;
        Ok(false)
    }

    /// Reads a key whose versions are always whole.
    pub fn get<T: DeserializeOwned>(&mut self, key: Key) -> Result<Option<T>> {
        let chain = self.chain(key, None)?;
        if !chain.changes.is_empty() {
            return Err(StoreError::Damaged(format!("{key:?} has a change for a version")));
        }
        chain.base.map(|value| decode(&value)).transpose()
    }

    /// Reads a key that every branch has from its first state on.
    pub fn require<T: DeserializeOwned>(&mut self, key: Key) -> Result<T> {
        self.get(key)?.ok_or_else(|| StoreError::Damaged(format!("{key:?} is missing")))
    }

    /// Lists the keys in a range that have a version at any LSN, at the cost of
    /// one seek each. Some may be absent in this view. It holds only a few at a time.
    pub fn keys(&self, range: RangeInclusive<Key>) -> impl Iterator<Item = Result<Key>> + use<'a> {
        let (store, branch, (first, last)) = (self.store, self.branch, range.into_inner());
        let mut next = Some(first);
        let steps = std::iter::from_fn(move || {
            let step = store.inherited_keys(branch, next.take()?..=last, KEYS_PER_STEP + 1);
            Some(step.map(|mut keys| {
                next = if keys.len() > KEYS_PER_STEP { keys.pop() } else { None };
                keys
            }))
        });
        steps.flat_map(|step| match step {
            Ok(keys) => keys.into_iter().map(Ok).collect(),
            Err(error) => vec![Err(error)],
        })
    }
}

impl Store {
    /// The first keys in a range of which the branch or an ancestor has a version.
    fn inherited_keys(
        &self,
        branch: BranchId,
        range: RangeInclusive<Key>,
        count_max: usize,
    ) -> Result<Vec<Key>> {
        let parent = |branch: &BranchId| self.parent(*branch).map(|parent| parent.branch);
        let mut keys = Vec::new();
        for owner in std::iter::successors(Some(branch), parent) {
            keys.extend(self.own_keys(owner, range.clone(), count_max)?);
            keys.sort_by_cached_key(|key| key.past(branch));
            keys.dedup();
            keys.truncate(count_max);
        }
        Ok(keys)
    }
}
