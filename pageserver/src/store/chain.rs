//! Putting one key's value together from runs that are found in any order.

use bytes::{Bytes, BytesMut};
use flint_pg::Lsn;

use super::error::Result;
use super::key::{Key, KeyId};
use super::version::{StoredVersion, Version};

/// A key's value: a base and the changes to apply to it.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Chain {
    pub base: Option<Bytes>,
    /// The LSN of the base, even if that says "absent".
    pub base_lsn: Option<Lsn>,
    /// The changes with their LSNs, oldest first.
    pub changes: Vec<(Lsn, Bytes)>,
    /// The LSN of the newest version in the chain.
    pub newest: Lsn,
    /// How many runs the changes came from. Each costs a step in the store.
    pub runs: usize,
    /// Whether the base is the value that the caller already knew.
    pub from_known: bool,
    /// The newest version ends one of the branch's own runs in RocksDB. Only then can an image of
    /// the chain be stored, since it would otherwise hide later versions from later readers.
    pub ends_run: bool,
    /// The newest changes did not fit, so this is the key's value as of `newest`.
    pub is_partial: bool,
}

/// A generation or an extent that is being searched.
pub struct Source<'a> {
    pub number: u32,
    /// Only the versions after the first LSN and up to the second count.
    pub after: Option<Lsn>,
    pub lsn: Lsn,
    pub is_own_generation: bool,
    pub bytes_max: usize,
    /// Whether a chain that exceeds `bytes_max` keeps its oldest changes, or is given up.
    pub keeps_oldest: bool,
    /// Small changes are copied into this buffer, so that they share allocations.
    pub buffer: &'a mut BytesMut,
}

/// A chain that is being collected.
pub struct Search {
    pub key: Key,
    pub id: KeyId,
    chain: Chain,
    /// The changes after the base with their sources' numbers, newest first for each source.
    changes: Vec<(Lsn, u32, Bytes)>,
    bytes: usize,
    /// Changes after this LSN have been left out for their size.
    ceiling: Lsn,
    run_end: Option<Lsn>,
    /// The last source in which nothing older is needed.
    exhausted: Option<u32>,
}

fn size_of_change(change: &(Lsn, u32, Bytes)) -> usize {
    size_of_val(change) + change.2.len()
}

impl Search {
    /// `known` is the key's value as of some LSN, and serves as the base if none is newer.
    pub fn new(key: Key, known: Option<(Lsn, &Bytes)>) -> Search {
        let (base_lsn, base) = known.map(|(lsn, value)| (lsn, value.clone())).unzip();
        let chain = Chain { base, base_lsn, from_known: known.is_some(), ..Chain::default() };
        let (changes, bytes, run_end, exhausted) = Default::default();
        Search { key, id: key.id(), chain, changes, bytes, ceiling: Lsn::MAX, run_end, exhausted }
    }

    /// Whether a source with no version after `newest` can add to the chain.
    pub fn needs(&self, source: u32, newest: Lsn) -> bool {
        self.exhausted != Some(source) && self.chain.base_lsn < Some(newest)
    }

    /// Adds a run, which may be a part of `owner`. One source's runs must come newest first.
    pub fn add(
        &mut self,
        source: &mut Source<'_>,
        mut run: &[u8],
        owner: Option<&Bytes>,
    ) -> Result<()> {
        let (mut is_first, mut previous) = (true, None);
        while !run.is_empty() {
            let stored = StoredVersion::take(&mut run)?;
            let (lsn, is_end) = (stored.lsn, std::mem::take(&mut is_first));
            if lsn > source.lsn {
                continue;
            }
            if Some(lsn) <= self.chain.base_lsn.max(source.after) {
                self.exhausted = Some(source.number);
                return Ok(());
            }
            if is_end && source.is_own_generation {
                self.run_end = self.run_end.max(Some(lsn));
            }
            let base = match stored.to_version_in(owner, source.buffer)? {
                Version::Change(change) => {
                    if !source.keeps_oldest && self.bytes + change.len() > source.bytes_max {
                        (self.chain.base_lsn, self.changes) = (Some(Lsn::MAX), Vec::new());
                        return Ok(());
                    }
                    self.add_change((lsn, source.number, change), source.bytes_max);
                    previous = Some(stored);
                    continue;
                }
                Version::Absent => None,
                Version::Whole(value) => Some(value),
            };
            // A change at the base's own LSN follows it only if the two were stored together.
            self.changes.retain(|(at, from, _)| *at > lsn || *from == source.number);
            if lsn > self.ceiling {
                // The base's own record may have been left out, and is all that fits after it.
                if let Some(own) = previous.filter(|it| it.lsn == lsn)
                    && let Version::Change(change) = own.to_version(source.buffer)?
                {
                    self.changes.push((lsn, source.number, change));
                }
                self.ceiling = lsn;
            }
            self.bytes = self.changes.iter().map(size_of_change).sum();
            (self.chain.base, self.chain.base_lsn) = (base, Some(lsn));
            (self.chain.from_known, self.exhausted) = (false, Some(source.number));
            return Ok(());
        }
        self.chain.runs += 1;
        Ok(())
    }

    /// Newer changes make room for older ones.
    fn add_change(&mut self, change: (Lsn, u32, Bytes), bytes_max: usize) {
        if change.0 > self.ceiling {
            return;
        }
        self.bytes += size_of_change(&change);
        self.changes.push(change);
        if self.bytes > bytes_max && self.changes.len() > 1 {
            self.changes.sort_by_key(|(lsn, ..)| std::cmp::Reverse(*lsn));
            let mut dropped = 0;
            while self.bytes > bytes_max / 2 && dropped + 1 < self.changes.len() {
                self.bytes -= size_of_change(&self.changes[dropped]);
                dropped += 1;
            }
            self.changes.drain(..dropped);
            self.ceiling = self.changes[0].0;
        }
    }

    /// Returns `None` if the chain was given up.
    pub fn finish(mut self) -> Option<Chain> {
        self.changes.reverse();
        self.changes.sort_by_key(|(lsn, ..)| *lsn);
        // A version that was written ahead of its batch can be in two sources.
        self.changes.dedup_by(|later, earlier| later.0 == earlier.0 && later.1 != earlier.1);
        let changes = Vec::from_iter(self.changes.into_iter().map(|(lsn, _, it)| (lsn, it)));
        let newest = changes.last().map(|(lsn, _)| *lsn).or(self.chain.base_lsn);
        let is_partial = self.ceiling != Lsn::MAX;
        let ends_run = !is_partial && newest.is_some() && newest == self.run_end;
        let (newest, is_whole) =
            (newest.unwrap_or_default(), self.chain.base_lsn != Some(Lsn::MAX));
        is_whole.then_some(Chain { changes, newest, is_partial, ends_run, ..self.chain })
    }
}
