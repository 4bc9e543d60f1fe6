//! The versions that ingest collects in memory, to write them at once.

use flint_pg::Lsn;
use serde::Serialize;

use super::key::{self, Key, KeyId};
use super::version::{self, Version, encode};

/// What a batch takes in memory for each key and each version, besides their stored bytes.
const RUN_OVERHEAD_BYTES: usize = 256;
const VERSION_OVERHEAD_BYTES: usize = 64;

/// New versions that are written together or not at all.
#[derive(Default)]
pub struct Batch {
    runs: foldhash::HashMap<Key, Vec<(Lsn, Version)>>,
    bytes: usize,
    versions: usize,
}

impl Batch {
    /// Adds a version. One key's versions must come in order, and all that a
    /// record does to a key must be in one batch.
    pub fn push(&mut self, key: Key, lsn: Lsn, version: Version) {
        let run = self.runs.entry(key).or_default();
        assert!(run.last().is_none_or(|(last, _)| *last <= lsn), "{key:?} goes back to {lsn}");
        self.bytes += version::HEADER_BYTES + version.payload().len();
        if run.is_empty() {
            self.bytes += key::KEY_BYTES;
        }
        self.versions += 1;
        run.push((lsn, version));
    }

    pub fn put<T: Serialize>(&mut self, key: Key, lsn: Lsn, value: &T) {
        self.push(key, lsn, Version::Whole(encode(value)));
    }

    /// Lists each key, with the LSN of its newest version.
    pub fn newest(&self) -> impl Iterator<Item = (Key, Lsn)> {
        self.runs.iter().filter_map(|(key, run)| Some((*key, run.last()?.0)))
    }

    /// Lists each key's versions, oldest first, in the order of the keys.
    pub(super) fn sorted_runs(&self) -> Vec<(KeyId, &[(Lsn, Version)])> {
        let mut runs = Vec::from_iter(self.runs.iter().map(|(key, run)| (key.id(), &run[..])));
        runs.sort_unstable_by_key(|(id, _)| *id);
        runs
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The memory that the batch takes while it is written, which copies its bytes twice.
    pub fn memory_bytes(&self) -> usize {
        let overhead =
            self.runs.len() * RUN_OVERHEAD_BYTES + self.versions * VERSION_OVERHEAD_BYTES;
        3 * self.bytes + overhead
    }

    pub fn newest_of(&self, key: Key) -> Option<Lsn> {
        Some(self.runs.get(&key)?.last()?.0)
    }

    /// Returns the batch without its versions after `lsn`.
    pub fn up_to(self, lsn: Lsn) -> Batch {
        let mut kept = Batch::default();
        for (key, run) in self.runs {
            let early = run.into_iter().take_while(|(at, _)| *at <= lsn);
            early.for_each(|(at, version)| kept.push(key, at, version));
        }
        kept
    }
}
