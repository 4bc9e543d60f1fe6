//! What the log holds, in memory: where each entry is, and the newest entries themselves.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::ops::{Bound, RangeBounds};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use super::file::{self, Record};
use crate::disk::failed;
use crate::raft::{Entry, LogId, Vote, weight};

/// Beyond this size, written entries leave memory. It covers what a primary has in flight.
const RECENT_BYTES_MAX: usize = 20 << 20;

pub struct LogFile {
    pub path: PathBuf,
    pub salt: u64,
    pub handle: File,
}

/// Where an entry is on disk. It stays readable after its file is deleted.
#[derive(Clone)]
pub struct Location {
    pub file: Arc<LogFile>,
    pub offset: u32,
    pub length: u32,
}

impl Location {
    pub fn read(&self) -> io::Result<Entry> {
        let LogFile { path, salt, handle } = &*self.file;
        let mut bytes = vec![0; self.length as usize];
        handle.read_exact_at(&mut bytes, self.offset.into()).map_err(failed("read", path))?;
        if let Some(Record::Entry(entry)) = file::read_record(*salt, self.offset, &bytes) {
            return Ok(entry);
        }
        let text = format!("the record at byte {} of {} is damaged", self.offset, path.display());
        Err(io::Error::other(text))
    }
}

struct IndexEntry {
    log_id: LogId,
    weight: usize,
    /// Invariant: an entry without a location is in `recent`.
    location: Option<Location>,
}

pub enum Found {
    InMemory(Entry),
    OnDisk(Location),
}

impl Found {
    pub fn load(self) -> io::Result<Entry> {
        match self {
            Found::InMemory(entry) => Ok(entry),
            Found::OnDisk(location) => location.read(),
        }
    }
}

#[derive(Default)]
pub struct Index {
    pub vote: Option<Vote>,
    purged: Option<LogId>,
    slots: BTreeMap<u64, IndexEntry>,
    recent: BTreeMap<u64, Entry>,
    recent_bytes: usize,
}

impl Index {
    pub fn purged(&self) -> Option<LogId> {
        self.purged
    }

    pub fn last(&self) -> Option<LogId> {
        self.slots.last_key_value().map(|(_, slot)| slot.log_id).or(self.purged)
    }

    pub fn is_unsynced(&self, index: u64) -> bool {
        self.slots.get(&index).is_some_and(|slot| slot.location.is_none())
    }

    /// The first index after the purged entries that has no entry although a later one has.
    pub fn first_hole(&self) -> Option<u64> {
        let expected = self.purged.map_or(0, |purged| purged.index + 1)..;
        expected.zip(self.slots.keys()).find(|(index, found)| index != *found).map(|pair| pair.0)
    }

    /// Adds an entry that is on disk at `location`, or else is yet to be written.
    pub fn insert(&mut self, entry: &Entry, location: Option<Location>) {
        let (log_id, weight) = (entry.log_id, weight(entry));
        if location.is_none() {
            self.recent.insert(log_id.index, entry.clone());
            self.recent_bytes += weight;
        }
        self.slots.insert(log_id.index, IndexEntry { log_id, weight, location });
    }

    pub fn set_location(&mut self, index: u64, location: Location) {
        if let Some(slot) = self.slots.get_mut(&index) {
            slot.location = Some(location);
        }
        while self.recent_bytes > RECENT_BYTES_MAX
            && let Some(oldest) = self.recent.first_entry()
            && self.slots[oldest.key()].location.is_some()
        {
            self.recent_bytes -= weight(&oldest.remove());
        }
    }

    pub fn truncate(&mut self, first_gone: u64) {
        self.slots.split_off(&first_gone);
        self.recent.split_off(&first_gone);
        self.recent_bytes = self.recent.values().map(weight).sum();
    }

    pub fn purge(&mut self, last_gone: LogId) {
        self.purged = self.purged.max(Some(last_gone));
        self.slots = self.slots.split_off(&(last_gone.index + 1));
        self.recent = self.recent.split_off(&(last_gone.index + 1));
        self.recent_bytes = self.recent.values().map(weight).sum();
    }

    /// The entries in `range`, stopping after the one that reaches `bytes_max`.
    pub fn find(&self, range: impl RangeBounds<u64>, bytes_max: usize) -> Vec<Found> {
        let (mut found, mut bytes) = (Vec::new(), 0);
        let from_start = self.slots.range((range.start_bound(), Bound::Unbounded));
        for (index, slot) in from_start.take_while(|(index, _)| range.contains(index)) {
            found.push(match self.recent.get(index) {
                Some(entry) => Found::InMemory(entry.clone()),
                None => Found::OnDisk(slot.location.clone().expect("it left memory once written")),
            });
            bytes += slot.weight;
            if bytes >= bytes_max {
                break;
            }
        }
        found
    }

    /// The last index that can be purged so that at most `keep_bytes` remain up to `last`.
    pub fn purge_point(&self, last: u64, keep_bytes: usize) -> Option<u64> {
        let mut bytes = 0;
        self.slots.range(..=last).rev().find_map(|(index, slot)| {
            bytes += slot.weight;
            (bytes > keep_bytes).then_some(*index)
        })
    }
}
