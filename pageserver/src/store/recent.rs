//! A tenant's recent versions, in RocksDB, until they are in extents.
//!
//! They are kept in **generations**, each of which is a RocksDB of its own. Ingest writes to the
//! newest. The others are frozen, and each is removed whole once extents have its versions. So
//! nothing is deleted key by key, and a generation that goes quickly never leaves its memtable.
//!
//! RocksDB's log is off, so a crash keeps a generation's writes up to some point. A mark that is
//! written last shows whether a frozen one is complete, and so whether the next continues it.

use std::collections::HashMap;
use std::fs::File;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use bytes::Bytes;
use flint_host::descriptors;
use flint_pg::Lsn;
use flint_proto::BranchId;
use parking_lot::Mutex;
use rocksdb::{
    BlockBasedIndexType, BlockBasedOptions, Cache, DB, DBCompressionType, DBRawIterator,
    FlushOptions, LogLevel, Options, ReadOptions, WriteBatch, WriteOptions, properties,
};

use super::batch::Batch;
use super::catalog::Catalog;
use super::error::Result;
use super::key::{self, Key, KeyId, Layer};
use super::version::{StoredVersion, Version};

const FROZEN: &[u8] = &[0];
/// A file of this name keeps a start from taking a spent generation for one that was cut short.
pub const SPENT: &str = "SPENT";
const BLOCK_BYTES: usize = 16 << 10;
const OPEN_FILES_MAX: u32 = 64;

/// RocksDB never stalls a write with these. [`Store::is_behind`](super::Store::is_behind) paces
/// ingest in its place.
pub fn options(memtable_bytes: usize, cache_bytes: usize) -> Result<Options> {
    let mut table = BlockBasedOptions::default();
    table.set_block_cache(&Cache::new_lru_cache(cache_bytes));
    table.set_block_size(BLOCK_BYTES);
    // A whole file's index is too large to load again each time the cache drops it.
    table.set_index_type(BlockBasedIndexType::TwoLevelIndexSearch);
    table.set_cache_index_and_filter_blocks(true);

    let mut options = Options::default()
        .get_options_from_string("avoid_flush_during_shutdown=true;allow_fallocate=false")?;
    options.create_if_missing(true);
    // The compression is part of the stored format, and RocksDB's default depends on its build.
    options.set_compression_type(DBCompressionType::Lz4);
    options.set_block_based_table_factory(&table);
    options.set_write_buffer_size(memtable_bytes);
    options.set_arena_block_size(64 << 10);
    options.set_max_write_buffer_number(16);
    options.set_level_zero_file_num_compaction_trigger(10);
    options.set_level_zero_slowdown_writes_trigger(i32::MAX);
    options.set_level_zero_stop_writes_trigger(i32::MAX);
    options.set_soft_pending_compaction_bytes_limit(0);
    options.set_hard_pending_compaction_bytes_limit(0);
    options.set_max_open_files(descriptors::share("open tables", OPEN_FILES_MAX, 1) as i32);
    options.set_max_file_opening_threads(1);
    options.set_bytes_per_sync(1 << 20);
    options.set_log_level(LogLevel::Warn);
    options.set_keep_log_file_num(2);
    options.set_max_log_file_size(8 << 20);
    options.set_stats_dump_period_sec(0);
    options.set_stats_persist_period_sec(0);
    Ok(options)
}

/// Where a generation's versions are. They are removed from there after the last reader has gone.
pub enum Place {
    Folder(PathBuf),
    /// Up to format 3, the catalog had all versions. This generation is these branches' part.
    Catalog(Arc<Catalog>, Vec<BranchId>),
}

struct Remover {
    place: Place,
    is_spent: AtomicBool,
}

impl Drop for Remover {
    fn drop(&mut self) {
        // What a failure leaves is found to be spent again at the next start.
        match &self.place {
            _ if !self.is_spent.load(Relaxed) => {}
            Place::Folder(folder) => {
                let aside = folder.with_extension(SPENT);
                std::fs::rename(folder, &aside).and_then(|()| std::fs::remove_dir_all(aside)).ok();
            }
            Place::Catalog(catalog, branches) => {
                branches.iter().try_for_each(|branch| catalog.remove_versions(*branch)).ok();
            }
        }
    }
}

pub struct Generation {
    /// This field comes first, so that RocksDB is closed before its folder is removed.
    db: Arc<DB>,
    remover: Remover,
    pub began_at: Instant,
    pub is_frozen: AtomicBool,
    /// The time of the last write, and what each branch has written.
    written: Mutex<(Instant, HashMap<BranchId, u64>)>,
}

impl Generation {
    pub fn open(place: Place, options: &Options, branches: &[BranchId]) -> Result<Generation> {
        let db = match &place {
            Place::Folder(folder) => DB::open(options, folder)?.into(),
            Place::Catalog(catalog, _) => catalog.db.clone(),
        };
        // The catalog has its format version under the same key.
        let is_frozen = db.get(FROZEN)?.is_some().into();
        let size = |branch: &BranchId| {
            let (first, end) = key::versions_of(*branch);
            (*branch, db.get_approximate_sizes(&[rocksdb::Range::new(&first, &end)])[0])
        };
        let written = Mutex::new((Instant::now(), branches.iter().map(size).collect()));
        let remover = Remover { place, is_spent: false.into() };
        Ok(Generation { db, remover, began_at: Instant::now(), is_frozen, written })
    }

    fn put(&self, write: WriteBatch) -> Result<()> {
        let mut options = WriteOptions::default();
        options.disable_wal(true);
        options.set_no_slowdown(true);
        Ok(self.db.write_opt(write, &options)?)
    }

    pub fn write(&self, branch: BranchId, batch: &Batch) -> Result<()> {
        // The memtable takes keys much faster in order.
        let (runs, mut value) = (batch.sorted_runs(), Vec::new());
        let mut write = WriteBatch::with_capacity_bytes(batch.bytes() + 8 * runs.len());
        for (id, run) in runs {
            value.clear();
            run.iter().rev().for_each(|(lsn, version)| version.put(*lsn, &mut value));
            write.put(key::at(branch, &id, run[0].0, Layer::Run), &value);
        }
        self.put(write)?;
        let (at, bytes) = &mut *self.written.lock();
        *at = Instant::now();
        *bytes.entry(branch).or_default() += batch.bytes() as u64;
        Ok(())
    }

    pub fn write_image(&self, branch: BranchId, key: Key, lsn: Lsn, image: Bytes) -> Result<()> {
        let (mut write, mut value) = (WriteBatch::default(), Vec::new());
        Version::Whole(image).put(lsn, &mut value);
        write.put(key::at(branch, &key.id(), lsn, Layer::Image), &value);
        *self.written.lock().1.entry(branch).or_default() += value.len() as u64;
        self.put(write)
    }

    fn mark_frozen(&self) -> Result<()> {
        let mut write = WriteBatch::default();
        write.put(FROZEN, []);
        self.put(write)
    }

    /// A mark that cannot be written is left to the next flush.
    pub fn freeze(&self) {
        if !self.is_frozen.load(Relaxed) {
            self.mark_frozen().ok();
            self.is_frozen.store(true, Relaxed);
        }
    }

    pub fn remove_branch(&self, branch: BranchId) -> Result<()> {
        let ((first, end), mut write) = (key::versions_of(branch), WriteBatch::default());
        if self.keys(branch, &(key::FIRST..=[u8::MAX; key::ID_BYTES]), 1)?.is_empty() {
            return Ok(());
        }
        write.delete_range(first, end);
        self.put(write)?;
        self.written.lock().1.remove(&branch);
        self.flush(true)
    }

    /// Has the generation removed once nothing reads it.
    pub fn spend(&self) {
        self.remover.is_spent.store(true, Relaxed);
        if let Place::Folder(folder) = &self.remover.place {
            std::fs::write(folder.join(SPENT), "").ok();
        }
    }

    pub fn spend_durably(&self) -> Result<()> {
        if let Place::Folder(folder) = &self.remover.place {
            File::create(folder.join(SPENT))?;
            File::open(folder)?.sync_all()?;
        }
        self.spend();
        Ok(())
    }

    /// Keeps the generation from opening again, so that the next start ingests its WAL anew.
    pub fn condemn(&self) -> bool {
        matches!(&self.remover.place, Place::Folder(it) if std::fs::remove_file(it.join("CURRENT")).is_ok())
    }

    pub fn is_in_catalog(&self) -> bool {
        matches!(self.remover.place, Place::Catalog(..))
    }

    pub fn flush(&self, waits: bool) -> Result<()> {
        if self.is_frozen.load(Relaxed) && self.db.get(FROZEN)?.is_none() {
            self.mark_frozen()?;
        }
        let mut options = FlushOptions::default();
        options.set_wait(waits);
        Ok(self.db.flush_opt(&options)?)
    }

    pub fn written_at(&self) -> Instant {
        self.written.lock().0
    }

    /// What a branch has written, or all have. That is before compression, unless it was before a start.
    pub fn bytes(&self, branch: Option<BranchId>) -> u64 {
        let (_, bytes) = &*self.written.lock();
        branch.map_or_else(|| bytes.values().sum(), |it| bytes.get(&it).copied().unwrap_or(0))
    }

    fn number(&self, property: &properties::PropName) -> u64 {
        let number = self.db.property_int_value(property).ok().flatten();
        number.filter(|_| !self.is_in_catalog()).unwrap_or(0)
    }

    pub fn disk_bytes(&self) -> u64 {
        self.number(properties::TOTAL_SST_FILES_SIZE)
    }

    /// The size of the memtable that takes writes, and of those that wait for their flush too.
    pub fn memory_bytes(&self) -> (u64, u64) {
        let all = self.number(properties::CUR_SIZE_ALL_MEM_TABLES);
        (self.number(properties::CUR_SIZE_ACTIVE_MEM_TABLE), all)
    }

    /// Iterates over one branch's runs and images.
    pub fn iterator(&self, branch: BranchId, fills_cache: bool) -> DBRawIterator<'_> {
        let mut options = ReadOptions::default();
        options.fill_cache(fills_cache);
        options.set_iterate_upper_bound(key::versions_of(branch).1);
        self.db.raw_iterator_opt(options)
    }

    /// The LSN of a key's newest version.
    pub fn newest(&self, branch: BranchId, key: Key) -> Result<Option<Lsn>> {
        let mut iterator = self.iterator(branch, true);
        iterator.seek(key::at(branch, &key.id(), Lsn::MAX, Layer::Image));
        match iterator.item() {
            Some((stored, mut run)) if key::id_in(stored)? == key.id() => {
                Ok(Some(StoredVersion::take(&mut run)?.lsn))
            }
            _ => Ok(iterator.status().map(|()| None)?),
        }
    }

    /// The LSN of the branch's newest version, which may be of a record that is half applied.
    pub fn reach(&self, branch: BranchId) -> Result<Option<Lsn>> {
        Ok(self.newest(branch, Key::Progress)?.max(self.newest(branch, Key::Ahead)?))
    }

    /// The first keys in a range of which the branch has a version here.
    pub fn keys(
        &self,
        branch: BranchId,
        range: &RangeInclusive<KeyId>,
        count_max: usize,
    ) -> Result<Vec<KeyId>> {
        let (mut iterator, mut keys) = (self.iterator(branch, false), Vec::new());
        iterator.seek(key::at(branch, range.start(), Lsn::MAX, Layer::Image));
        while let Some(id) = iterator.key().map(key::id_in).transpose()?
            && id <= *range.end()
            && keys.len() < count_max
        {
            keys.push(id);
            iterator.seek(key::past(branch, &id));
        }
        iterator.status()?;
        Ok(keys)
    }
}
