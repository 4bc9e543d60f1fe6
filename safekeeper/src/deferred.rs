//! Applied WAL that is not copied to the segment files, because the Raft log has it.
//!
//! Bulk WAL is offloaded and trimmed within seconds, so a copy of it would be a second write that
//! nobody needs. It stays in its log entries, and the segment files have holes there. Snapshots list
//! these pieces, and the log is not purged past one that the stored snapshot lists.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use flint_pg::Lsn;
use flint_proto::BranchId;
use openraft::EntryPayload;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::branch::{Action, Command};
use crate::log::LogReader;

/// The part of an append that has been neither trimmed nor cut off.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Piece {
    /// The index of the append's log entry.
    pub index: u64,
    pub branch: BranchId,
    pub start: Lsn,
    pub end: Lsn,
}

/// Only the state machine changes the pieces.
#[derive(Clone, Default)]
pub struct Deferred {
    pub log: LogReader,
    /// Invariant: a branch's pieces are in order, and none is empty or overlaps another.
    pieces: Arc<Mutex<BTreeMap<BranchId, VecDeque<Piece>>>>,
}

impl Deferred {
    pub fn new(log: LogReader) -> Deferred {
        Deferred { log, pieces: Arc::default() }
    }

    pub fn add(&self, piece: Piece) {
        self.pieces.lock().entry(piece.branch).or_default().push_back(piece);
    }

    /// Forgets the branch's WAL outside the range.
    pub fn keep_only(&self, branch: BranchId, kept: Range<Lsn>) {
        let mut all = self.pieces.lock();
        let Some(pieces) = all.get_mut(&branch) else { return };
        pieces.retain_mut(|piece| {
            (piece.start, piece.end) = (piece.start.max(kept.start), piece.end.min(kept.end));
            piece.start < piece.end
        });
        if pieces.is_empty() {
            all.remove(&branch);
        }
    }

    /// Every piece, in the order of the log.
    pub fn all(&self) -> Vec<Piece> {
        let mut all = Vec::from_iter(self.pieces.lock().values().flatten().copied());
        all.sort_unstable_by_key(|piece| piece.index);
        all
    }

    pub fn bytes(&self) -> u64 {
        self.pieces.lock().values().flatten().map(|piece| piece.end - piece.start).sum()
    }

    /// The pieces that have some of the range.
    pub fn overlapping(&self, branch: BranchId, range: Range<Lsn>) -> Vec<Piece> {
        let all = self.pieces.lock();
        let Some(pieces) = all.get(&branch).filter(|_| !range.is_empty()) else {
            return Vec::new();
        };
        let first = pieces.partition_point(|piece| piece.end <= range.start);
        pieces.range(first..).take_while(|piece| piece.start < range.end).copied().collect()
    }

    /// Reads a piece from the log, which may have to wait for the disk.
    pub fn load(&self, piece: Piece) -> io::Result<Bytes> {
        match self.log.entry(piece.index)?.map(|entry| entry.payload) {
            Some(EntryPayload::Normal(Command {
                action: Action::Append { start, wal, .. },
                ..
            })) => Ok(wal.slice((piece.start - start) as usize..(piece.end - start) as usize)),
            _ => Err(io::Error::other(format!("the Raft log lacks entry {}", piece.index))),
        }
    }
}
