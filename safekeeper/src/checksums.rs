//! Checksums of a branch's WAL. They are part of the replicated state, so a member can check any
//! copy of any chunk: its own, another member's or the object store's. Nothing here does I/O.

use std::ops::Range;

use flint_pg::Lsn;
use serde::{Deserialize, Serialize};

/// Chunks begin at multiples of this, and where the kept WAL begins.
pub const CHUNK_BYTES: u64 = 256 << 10;

pub fn chunk_start(lsn: Lsn) -> Lsn {
    Lsn::new(lsn.get() / CHUNK_BYTES * CHUNK_BYTES)
}

/// A position, and the checksum of its chunk up to there.
pub type PartialChecksum = (Lsn, u32);

/// Invariant: `first <= settled.0 <= added.0`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Checksums {
    first: Lsn,
    /// The checksum of each chunk that ends at or before `added`.
    whole: Vec<u32>,
    /// The bytes before this never change.
    settled: PartialChecksum,
    added: PartialChecksum,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Verdict {
    Sound,
    Damaged,
    /// The WAL differs only after the settled bytes, where a later epoch may have overwritten it.
    Changed,
}

impl Checksums {
    pub fn new(first: Lsn) -> Checksums {
        Checksums { first, whole: Vec::new(), settled: (first, 0), added: (first, 0) }
    }

    /// Where the WAL that the members keep begins.
    pub fn first(&self) -> Lsn {
        self.first
    }

    fn index(&self, lsn: Lsn) -> usize {
        ((chunk_start(lsn) - chunk_start(self.first)) / CHUNK_BYTES) as usize
    }

    pub fn add(&mut self, mut wal: &[u8]) {
        while !wal.is_empty() {
            let (position, sum) = self.added;
            let room = (chunk_start(position) + CHUNK_BYTES - position) as usize;
            let piece = wal.split_off(..room.min(wal.len())).expect("it is that long");
            self.added = (position + piece.len() as u64, crc32c::crc32c_append(sum, piece));
            if piece.len() == room {
                self.whole.push(std::mem::take(&mut self.added.1));
            }
        }
    }

    pub fn settle(&mut self) {
        self.settled = self.added;
    }

    /// Forgets what was added and not settled.
    pub fn rewind(&mut self) {
        self.whole.truncate(self.index(self.settled.0));
        self.added = self.settled;
    }

    /// Forgets the checksums before `first`, which must be a chunk's start, or not before
    /// the end of the settled bytes.
    pub fn trim(&mut self, first: Lsn) {
        if first > self.first {
            self.whole.drain(..self.index(first).min(self.whole.len()));
            self.first = first;
        }
    }

    /// Makes this a copy of the settled part of `later`, copying only what has been added since.
    pub fn follow(&mut self, later: &Checksums) {
        self.trim(later.first);
        self.whole.extend(&later.whole[self.whole.len()..later.index(later.settled.0)]);
        (self.settled, self.added) = (later.settled, later.settled);
    }

    /// The settled bytes of the chunk that has `lsn`, and their checksum. `None` if it is trimmed.
    pub fn covering(&self, lsn: Lsn) -> Option<(Range<Lsn>, u32)> {
        assert!(lsn < self.settled.0, "readers stay below the branch's end");
        let (start, end) = (chunk_start(lsn).max(self.first), chunk_start(lsn) + CHUNK_BYTES);
        (lsn >= self.first).then(|| match end <= self.settled.0 {
            true => (start..end, self.whole[self.index(lsn)]),
            false => (start..self.settled.0, self.settled.1),
        })
    }

    /// Checks `wal`, which must be all that was added of the chunk from `start`.
    pub fn verify(&self, start: Lsn, wal: &[u8]) -> Verdict {
        let expected = self.whole.get(self.index(start)).copied().unwrap_or(self.added.1);
        let end = self.added.0.min(chunk_start(start) + CHUNK_BYTES);
        if start + wal.len() as u64 != end {
            return Verdict::Damaged;
        }
        let settled_is_sound = || {
            let (range, sum) = self.covering(start).expect("it is not trimmed");
            crc32c::crc32c(&wal[..(range.end - start) as usize]) == sum
        };
        match crc32c::crc32c(wal) == expected {
            true => Verdict::Sound,
            false if start >= self.settled.0 || settled_is_sound() => Verdict::Changed,
            false => Verdict::Damaged,
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::repeatable(32))]

        #[test]
        fn every_settled_byte_is_covered_and_any_change_is_seen(
            steps in prop::collection::vec((0..5u8, prop_oneof![1..6usize, 1..2usize]), 1..40),
        ) {
            const UNIT: usize = CHUNK_BYTES as usize / 4;
            let (mut sums, mut copy) = (Checksums::new(Lsn::ZERO), Checksums::new(Lsn::ZERO));
            let (mut wal, mut settled) = (Vec::new(), 0);
            for (number, (step, units)) in steps.into_iter().enumerate() {
                match step {
                    0 => (sums.rewind(), wal.truncate(settled)).0,
                    1 => (sums.settle(), settled = wal.len()).0,
                    2 => sums.trim(chunk_start(Lsn::new((settled / units) as u64))),
                    _ => {
                        let piece = vec![number as u8; units * UNIT];
                        sums.add(&piece);
                        wal.extend(piece);
                    }
                }
                if units == 1 {
                    copy.follow(&sums);
                }
            }
            copy.follow(&sums);
            for start in (sums.first().get() as usize..wal.len()).step_by(CHUNK_BYTES as usize) {
                let (lsn, end) = (Lsn::new(start as u64), wal.len().min(start + 4 * UNIT));
                if start < settled {
                    let sound = &wal[start..end.min(settled)];
                    let expected = (lsn..lsn + sound.len() as u64, crc32c::crc32c(sound));
                    assert_eq!(copy.covering(lsn + 1), Some(expected));
                }
                let mut chunk = wal[start..end].to_vec();
                assert_eq!(sums.verify(lsn, &chunk), Verdict::Sound);
                *chunk.last_mut().unwrap() ^= 1;
                let expected = if end <= settled { Verdict::Damaged } else { Verdict::Changed };
                assert_eq!(sums.verify(lsn, &chunk), expected);
            }
        }
    }
}
