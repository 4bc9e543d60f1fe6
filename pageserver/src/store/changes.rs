//! Tracks when each page or relation of a branch may last have changed, so that a read need not
//! look for later versions than it has.

use std::hash::BuildHasher;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use flint_pg::{BlockTag, Lsn};
use foldhash::fast::FixedState;

use super::key::Key;

/// This many entries take 512 kB, for each branch that takes writes.
const ENTRIES: usize = 1 << 16;

/// Keys share entries, and an entry only rises. So a collision costs a look in the store.
#[derive(Default)]
pub struct ChangeTracker {
    /// Changes from before this LSN have not been noted.
    floor: AtomicU64,
    newest: AtomicU64,
    /// All changes up to this LSN have been noted, or are below the floor.
    whole: AtomicU64,
    entries: OnceLock<Box<[AtomicU64]>>,
}

impl ChangeTracker {
    /// Notes that any key may have changed up to `lsn`.
    pub fn note_all(&self, lsn: Lsn) {
        self.floor.fetch_max(lsn.get(), Relaxed);
        self.newest.fetch_max(lsn.get(), Relaxed);
    }

    /// Notes that the branch goes on at `lsn`, although its ingest may not have got there.
    pub fn note_skip(&self, lsn: Lsn) {
        if lsn.get() > self.whole.load(Relaxed) {
            self.note_all(lsn);
        }
    }

    /// Notes a change. Call it before readers learn of `lsn`; the branch's lock orders the two.
    pub fn note(&self, key: Key, lsn: Lsn) {
        self.newest.fetch_max(lsn.get(), Relaxed);
        if key == Key::Progress {
            self.whole.fetch_max(lsn.get(), Relaxed);
        } else if let Some(index) = index_of(key) {
            let entries = self.entries.get_or_init(|| (0..ENTRIES).map(|_| 0.into()).collect());
            entries[index].fetch_max(lsn.get(), Relaxed);
        }
    }

    /// No key has a version after this LSN.
    pub fn newest(&self) -> Lsn {
        Lsn::new(self.newest.load(Relaxed))
    }

    /// The key has no version after this LSN.
    pub fn newest_of(&self, key: Key) -> Lsn {
        let noted = |index: usize| self.entries.get().map_or(0, |it| it[index].load(Relaxed));
        index_of(key).map_or(self.newest(), |at| Lsn::new(noted(at).max(self.floor.load(Relaxed))))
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
