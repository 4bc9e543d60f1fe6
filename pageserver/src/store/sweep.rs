//! Removing the versions that no retained LSN needs.
//!
//! A run or an image goes whole or stays whole, and what stays is each retained LSN's chain back
//! to its base. An absent base stays too: it hides an ancestor's versions, and any older image
//! that a slow reader may yet store.

use flint_pg::Lsn;
use flint_proto::BranchId;
use rocksdb::{DB, DBRawIterator, ReadOptions, WriteBatch};

use super::key::{KEY_BYTES, Key, Layer};
use super::version::StoredVersion;
use super::{Result, Store};

const WRITE_BYTES_MAX: usize = 1 << 20;

/// The bytes kept and removed, of the runs and images that begin at or before the cutoff.
#[derive(Debug, Clone, Copy, Default)]
pub struct SweptBytes {
    pub kept: u64,
    pub removed: u64,
}

impl std::ops::AddAssign for SweptBytes {
    fn add_assign(&mut self, other: SweptBytes) {
        (self.kept, self.removed) = (self.kept + other.kept, self.removed + other.removed);
    }
}

/// The part of the cutoff's chain that an image could replace.
pub struct Foldable {
    /// The LSN that the image would have.
    pub lsn: Lsn,
    /// The size of that part, without its base.
    pub extra_bytes: usize,
}

pub struct Sweep<'a> {
    db: &'a DB,
    iterator: DBRawIterator<'a>,
    branch: BranchId,
    cutoff: Lsn,
    removals: WriteBatch,
    tally: SweptBytes,
}

/// The range of LSNs that one stored run or image covers.
struct RunSpan {
    oldest: Lsn,
    newest: Lsn,
    oldest_base: Option<Lsn>,
    base_bytes: usize,
}

impl RunSpan {
    fn of(mut run: &[u8]) -> Result<RunSpan> {
        let mut span =
            RunSpan { oldest: Lsn::MAX, newest: Lsn::ZERO, oldest_base: None, base_bytes: 0 };
        while !run.is_empty() {
            let stored = StoredVersion::take(&mut run)?;
            (span.oldest, span.newest) = (stored.lsn, span.newest.max(stored.lsn));
            if let Some(bytes) = stored.base_bytes() {
                (span.oldest_base, span.base_bytes) = (Some(stored.lsn), bytes);
            }
        }
        Ok(span)
    }
}

impl Store {
    pub fn sweep(&self, branch: BranchId, cutoff: Lsn) -> Sweep<'_> {
        let mut options = ReadOptions::default();
        options.set_prefix_same_as_start(true);
        options.fill_cache(false);
        let (iterator, removals) = (self.db.raw_iterator_opt(options), WriteBatch::default());
        Sweep { db: &self.db, iterator, branch, cutoff, removals, tally: SweptBytes::default() }
    }
}

impl Sweep<'_> {
    /// Keeps all that is after the cutoff, and what is needed at `points`, which descend from it.
    pub fn key(&mut self, key: Key, points: impl Iterator<Item = Lsn>) -> Result<Option<Foldable>> {
        // The first of these is the newest point whose chain has not come to its base.
        let (mut points, mut foldable) = (points.peekable(), None);
        self.iterator.seek(key.at(self.branch, self.cutoff, Layer::Image));
        while let Some((stored, run)) = self.iterator.item() {
            let (span, bytes) = (RunSpan::of(run)?, KEY_BYTES + run.len());
            if points.peek() == Some(&self.cutoff) && span.newest <= self.cutoff {
                let part = foldable.get_or_insert(Foldable { lsn: span.newest, extra_bytes: 0 });
                part.extra_bytes += bytes - span.base_bytes;
            }
            if span.newest > self.cutoff || points.peek().is_some_and(|at| span.oldest <= *at) {
                self.tally.kept += bytes as u64;
            } else {
                self.tally.removed += bytes as u64;
                self.removals.delete(stored);
            }
            while points.next_if(|at| span.oldest_base.is_some_and(|base| base <= *at)).is_some() {}
            if self.removals.size_in_bytes() > WRITE_BYTES_MAX {
                self.db.write_without_wal(std::mem::take(&mut self.removals))?;
            }
            self.iterator.next();
        }
        self.iterator.status()?;
        Ok(foldable)
    }

    pub fn finish(self) -> Result<SweptBytes> {
        if !self.removals.is_empty() {
            self.db.write_without_wal(self.removals)?;
        }
        Ok(self.tally)
    }
}
