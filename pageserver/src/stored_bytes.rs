//! What one branch takes in the store. For an idle branch the answer needs no look in the store.

use std::collections::VecDeque;

use flint_proto::BranchId;
use parking_lot::Mutex;

use crate::store::{FlushState, Store};

/// Consecutive writes share an entry up to this size, which bounds the error after a flush.
const ENTRY_BYTES: u64 = 256 << 10;
/// This many entries cover more than the memtables hold.
const ENTRIES_MAX: usize = 4096;

#[derive(Default)]
pub struct StoredBytes(Mutex<State>);

#[derive(Default)]
struct State {
    /// The sequence number and the size of each write that may still be in a memtable.
    unflushed: VecDeque<(u64, u64)>,
    /// A version of the table files, and the branch's share of them.
    in_files: Option<(u64, u64)>,
}

impl StoredBytes {
    pub fn note_write(&self, sequence: u64, bytes: u64) {
        let unflushed = &mut self.0.lock().unflushed;
        match unflushed.back_mut() {
            Some(last) if last.1 + bytes <= ENTRY_BYTES => *last = (sequence, last.1 + bytes),
            _ => unflushed.push_back((sequence, bytes)),
        }
        if unflushed.len() > ENTRIES_MAX {
            unflushed.pop_front();
        }
    }

    /// Data in a memtable counts with its size before compression.
    pub fn measure(&self, store: &Store, flush: FlushState, branch: BranchId) -> u64 {
        let mut state = self.0.lock();
        state.unflushed.retain(|(sequence, _)| *sequence > flush.flushed_sequence);
        state.in_files.take_if(|(version, _)| *version != flush.files_version);
        let measure = || (flush.files_version, store.branch_bytes(branch));
        let (_, in_files) = *state.in_files.get_or_insert_with(measure);
        in_files + state.unflushed.iter().map(|(_, bytes)| bytes).sum::<u64>()
    }
}
