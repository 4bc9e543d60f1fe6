//! Tracks when each page or relation of a branch may last have changed, so that a read of a cached
//! one need not ask the store.

use std::hash::BuildHasher;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

use flint_pg::{BlockTag, Lsn};
use foldhash::fast::FixedState;

use crate::store::Key;

/// This many entries take 512 kB, for each branch that takes writes.
const ENTRIES: usize = 1 << 16;

/// Keys share entries, and an entry only rises. So a collision costs a look in the store.
pub struct ChangeTracker {
    /// Changes from before this LSN have not been noted.
    floor: Lsn,
    entries: OnceLock<Box<[AtomicU64]>>,
}

impl ChangeTracker {
    pub fn new(floor: Lsn) -> ChangeTracker {
        ChangeTracker { floor, entries: OnceLock::new() }
    }

    /// Notes a change. Call it before readers learn of `lsn`; the branch's lock orders the two.
    pub fn note(&self, key: Key, lsn: Lsn) {
        if let Some(index) = index_of(key) {
            let entries = self.entries.get_or_init(|| (0..ENTRIES).map(|_| 0.into()).collect());
            entries[index].fetch_max(lsn.get(), Ordering::Relaxed);
        }
    }

    /// Whether the key is certainly the same at two LSNs that have been ingested.
    pub fn is_same(&self, key: Key, one: Lsn, other: Lsn) -> bool {
        let noted =
            |index: usize| self.entries.get().map_or(0, |it| it[index].load(Ordering::Relaxed));
        let latest = index_of(key).map_or(Lsn::MAX, |index| Lsn::new(noted(index)));
        one == other || latest.max(self.floor) <= one.min(other)
    }
}

/// Neighbouring blocks get neighbouring entries, which suits a scan.
fn index_of(key: Key) -> Option<usize> {
    let hash = match key {
        Key::Relation(rel) => FixedState::default().hash_one(rel),
        Key::Page(BlockTag { rel, fork, block }) => {
            FixedState::default().hash_one((rel, fork)).wrapping_add(block.into())
        }
        _ => return None,
    };
    Some(hash as usize % ENTRIES)
}
