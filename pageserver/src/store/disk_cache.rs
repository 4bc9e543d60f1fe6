//! Chunks of extents on the local disk, one file for each. The least recently used make room.
//!
//! Nothing here is synced or trusted. A reader checks what it gets, and a failure is a miss.

use std::fs::{self, File};
use std::io;
use std::path::PathBuf;
use std::time::SystemTime;

use foldhash::fast::RandomState;
use lru::LruCache;

use super::error::Chunk;
use crate::panics::SharedMutex;

pub const CHUNK_BYTES: u64 = 512 << 10;
/// A file takes whole blocks of the file system.
const FILE_UNIT_BYTES: u64 = 4096;

pub struct DiskCache {
    dir: PathBuf,
    state: SharedMutex<State>,
}

struct State {
    sizes: LruCache<Chunk, u64, RandomState>,
    /// Invariant: this is the sum of `sizes`.
    bytes: u64,
    capacity: u64,
}

impl DiskCache {
    pub fn open(dir: PathBuf, capacity: u64) -> io::Result<DiskCache> {
        fs::create_dir_all(&dir)?;
        let sizes = LruCache::unbounded_with_hasher(RandomState::default());
        Ok(DiskCache { dir, state: SharedMutex::new(State { sizes, bytes: 0, capacity }) })
    }

    fn path(&self, (extent, number): Chunk) -> PathBuf {
        self.dir.join(format!("{extent:016X}-{number:X}"))
    }

    /// Counts the files that were there at `time`, or removes those whose extent is not wanted.
    pub fn take_stock(&self, time: SystemTime, is_wanted: impl Fn(u64) -> bool) -> io::Result<()> {
        for entry in fs::read_dir(&self.dir)? {
            let entry = entry?;
            let is_old = |file: &fs::Metadata| file.modified().is_ok_and(|at| at <= time);
            let Some(file) = entry.metadata().ok().filter(is_old) else { continue };
            let number = |digits| u64::from_str_radix(digits, 16).ok();
            let name = entry.file_name().display().to_string();
            match name.split_once('-').and_then(|(extent, at)| number(extent).zip(number(at))) {
                Some(chunk) if !is_wanted(chunk.0) => self.remove(chunk),
                Some(chunk) if !self.contains(chunk) => self.note(chunk, file.len(), false),
                Some(_) => {}
                None => drop(fs::remove_file(entry.path())),
            }
        }
        Ok(())
    }

    pub fn contains(&self, chunk: Chunk) -> bool {
        self.state.lock().sizes.contains(&chunk)
    }

    /// `is_use` says whether the chunk should stay longer for it.
    pub fn get(&self, chunk: Chunk, is_use: bool) -> Option<File> {
        if is_use {
            self.state.lock().sizes.promote(&chunk);
        }
        File::open(self.path(chunk)).ok()
    }

    /// A chunk that is not `is_hot` is the first to go.
    pub fn put(&self, chunk: Chunk, bytes: &[u8], is_hot: bool) -> io::Result<()> {
        let path = self.path(chunk);
        let draft = path.with_extension("new");
        let written = fs::write(&draft, bytes).and_then(|()| fs::rename(&draft, path));
        match &written {
            Ok(()) => self.note(chunk, bytes.len() as u64, is_hot),
            Err(_) => drop(fs::remove_file(draft)),
        }
        written
    }

    fn note(&self, chunk: Chunk, bytes: u64, is_hot: bool) {
        let (mut state, bytes) = (self.state.lock(), bytes.next_multiple_of(FILE_UNIT_BYTES));
        state.bytes = state.bytes + bytes - state.sizes.put(chunk, bytes).unwrap_or(0);
        if !is_hot {
            state.sizes.demote(&chunk);
        }
        drop(state);
        self.shrink();
    }

    pub fn remove(&self, chunk: Chunk) {
        let mut state = self.state.lock();
        state.bytes -= state.sizes.pop(&chunk).unwrap_or(0);
        drop(state);
        fs::remove_file(self.path(chunk)).ok();
    }

    fn shrink(&self) {
        let victim = || {
            let state = self.state.lock();
            Some(*state.sizes.peek_lru().filter(|_| state.bytes > state.capacity)?.0)
        };
        std::iter::from_fn(victim).for_each(|chunk| self.remove(chunk));
    }

    pub fn resize(&self, capacity: u64) {
        self.state.lock().capacity = capacity;
        self.shrink();
    }

    pub fn capacity(&self) -> u64 {
        self.state.lock().capacity
    }

    pub fn bytes(&self) -> u64 {
        self.state.lock().bytes
    }
}
