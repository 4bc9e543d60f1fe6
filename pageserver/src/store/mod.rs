//! Versioned keys in RocksDB. This module knows nothing of what the values mean.

mod error;
mod key;
mod sweep;
#[cfg(test)]
mod tests;
mod version;
mod view;

use std::collections::{BTreeSet, HashMap};
use std::ops::RangeInclusive;
use std::path::Path;

use bytes::Bytes;
use flint_host::descriptors;
use flint_pg::Lsn;
use flint_proto::BranchId;
use flint_proto::pageserver_api::BranchPoint;
use parking_lot::RwLock;
use rocksdb::{
    BlockBasedIndexType, BlockBasedOptions, Cache, DB, DBCompressionType, LogLevel, Options,
    ReadOptions, SliceTransform, WriteBatch, WriteOptions, properties,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use self::error::{Result, StoreError};
use self::key::Layer;
pub use self::key::{Key, TableId};
pub use self::sweep::{Sweep, SweptBytes};
pub use self::version::Version;
pub use self::view::{Chain, StoreView};

/// The version of the keys and of everything in the values.
const FORMAT_VERSION: u32 = 3;
const BLOCK_BYTES: usize = 16 << 10;
const MEMTABLES_MAX: usize = 3;
const MEMTABLE_BYTES_MAX: usize = 64 << 20;
const OPEN_FILES_MAX: u32 = 512;
/// The size of level 0 at which it is merged, and of the level that it is merged into.
const MEMTABLES_PER_LEVEL: usize = 10;
/// RocksDB slows every writer at 20 files in level 0, and at 64 GB that wait for compaction.
const BEHIND_FILES: u64 = 18;
const BEHIND_BYTES: u64 = 32 << 30;
/// What a batch takes in memory for each key and each version, besides their stored bytes.
const RUN_OVERHEAD_BYTES: usize = 256;
const VERSION_OVERHEAD_BYTES: usize = 64;

pub fn encode<T: Serialize>(value: &T) -> Bytes {
    // Most values are this small, and then take one allocation.
    match postcard::to_slice(value, &mut [0; 64]) {
        Ok(small) => Bytes::copy_from_slice(small),
        Err(_) => postcard::to_stdvec(value).expect("writing to memory cannot fail").into(),
    }
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    postcard::from_bytes(bytes).map_err(|error| {
        StoreError::Damaged(format!("cannot decode a {}: {error}", std::any::type_name::<T>()))
    })
}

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

/// How much of what was written has reached the table files.
#[derive(Clone, Copy)]
pub struct FlushState {
    /// The writes up to this [sequence number](Store::sequence) have left the memtables.
    pub flushed_sequence: u64,
    /// This number changes whenever the files do.
    pub files_version: u64,
}

/// Two fingerprints are equal if the store has had no write and no compaction between them.
#[derive(PartialEq, Eq)]
pub struct Fingerprint(u64, BTreeSet<String>);

/// All branches, in one column family. RocksDB's log is off, so a crash keeps
/// the writes up to some point and none after it.
pub struct Store {
    db: DB,
    memtable_bytes: usize,
    parents: RwLock<HashMap<BranchId, BranchPoint>>,
}

impl Store {
    pub fn open(path: &Path, memory_bytes: usize) -> Result<Store> {
        let memtable_bytes = (memory_bytes / 2 / MEMTABLES_MAX).min(MEMTABLE_BYTES_MAX);
        let db = DB::open(&options(memory_bytes, memtable_bytes), path)?;
        let store = Store { db, memtable_bytes, parents: RwLock::default() };
        match store.db.get(key::FORMAT)?.map(|stored| decode(&stored)).transpose()? {
            Some(FORMAT_VERSION) => {}
            // Each version only adds kinds of keys to the one before.
            None | Some(1 | 2) => store.set_format(FORMAT_VERSION)?,
            Some(found) => return Err(StoreError::Format { found, ours: FORMAT_VERSION }),
        }
        Ok(store)
    }

    fn set_format(&self, version: u32) -> Result<()> {
        self.put(key::FORMAT, &encode(&version))?;
        self.flush()
    }

    /// Makes reads of `branch` go on into its parent. The link is kept only in memory.
    pub fn link(&self, branch: BranchId, parent: BranchPoint) {
        self.parents.write().insert(branch, parent);
    }

    fn parent(&self, branch: BranchId) -> Option<BranchPoint> {
        self.parents.read().get(&branch).copied()
    }

    /// The first keys in a range of which the branch itself has a version.
    pub fn own_keys(
        &self,
        branch: BranchId,
        range: RangeInclusive<Key>,
        count_max: usize,
    ) -> Result<Vec<Key>> {
        let mut options = ReadOptions::default();
        options.set_total_order_seek(true);
        options.fill_cache(false);
        options.set_iterate_upper_bound(range.end().past(branch));
        let mut iterator = self.db.raw_iterator_opt(options);
        iterator.seek(range.start().at(branch, Lsn::MAX, Layer::Image));
        let mut keys = Vec::new();
        while let Some(stored) = iterator.key().filter(|_| keys.len() < count_max) {
            let key = key::parse(stored)?;
            keys.push(key);
            iterator.seek(key.past(branch));
        }
        iterator.status()?;
        Ok(keys)
    }

    /// Frees the disk space of what has been removed from these keys.
    pub fn compact(&self, branch: BranchId, range: RangeInclusive<Key>) -> Result<()> {
        let first = range.start().at(branch, Lsn::MAX, Layer::Image);
        self.compact_between(&first, &range.end().past(branch))
    }

    /// Compacts a range, and looks for failures itself: RocksDB's C interface gives no result.
    fn compact_between(&self, first: &[u8], end: &[u8]) -> Result<()> {
        let failures = self.background_failures();
        self.db.compact_range(Some(first), Some(end));
        self.check_writable()?;
        (self.background_failures() == failures).then_some(()).ok_or(StoreError::Compaction)
    }

    /// How many flushes and compactions have failed since the store was opened.
    pub fn background_failures(&self) -> u64 {
        self.number(properties::BACKGROUND_ERRORS)
    }

    /// Tries a write and a flush. After a background failure RocksDB may refuse either or both.
    pub fn check_writable(&self) -> Result<()> {
        let mut options = WriteOptions::default();
        options.disable_wal(true);
        options.set_no_slowdown(true);
        match self.db.write_opt(WriteBatch::default(), &options) {
            Err(error) if error.kind() != rocksdb::ErrorKind::Incomplete => Err(error.into()),
            _ => self.flush(),
        }
    }

    /// The free space that flushing and one compaction can need. A compaction writes its output
    /// before it removes its input, so with less than this no space could be freed.
    pub fn working_bytes(&self) -> u64 {
        let level_bytes = (MEMTABLES_PER_LEVEL * self.memtable_bytes) as u64;
        self.disk_bytes().min(2 * level_bytes) + self.number(properties::CUR_SIZE_ALL_MEM_TABLES)
    }

    /// Whether flushes or compactions are so far behind that RocksDB is about to stall all writers.
    pub fn is_behind(&self) -> bool {
        self.number(properties::NUM_IMMUTABLE_MEM_TABLE) >= MEMTABLES_MAX as u64 - 1
            || self.number(&properties::num_files_at_level(0)) >= BEHIND_FILES
            || self.number(properties::ESTIMATE_PENDING_COMPACTION_BYTES) >= BEHIND_BYTES
    }

    /// The number of the last key that was written. Every key gets the next one.
    pub fn sequence(&self) -> u64 {
        self.db.latest_sequence_number()
    }

    /// Reads in an order in which a concurrent write or flush can only make less seem flushed.
    pub fn flush_state(&self) -> FlushState {
        let written = self.sequence();
        let in_memory = self.number(properties::NUM_ENTRIES_ACTIVE_MEM_TABLE)
            + self.number(properties::NUM_ENTRIES_IMM_MEM_TABLES);
        let files_version = self.number(properties::CURRENT_SUPER_VERSION_NUMBER);
        FlushState { flushed_sequence: written.saturating_sub(in_memory), files_version }
    }

    /// An estimate of the disk space that the branch's flushed data takes.
    pub fn branch_bytes(&self, branch: BranchId) -> u64 {
        let (first, end) = key::versions_of(branch);
        self.db.get_approximate_sizes(&[rocksdb::Range::new(&first, &end)])[0]
    }

    fn number(&self, property: &properties::PropName) -> u64 {
        self.db.property_int_value(property).ok().flatten().expect("RocksDB has this property")
    }

    pub fn disk_bytes(&self) -> u64 {
        self.number(properties::TOTAL_SST_FILES_SIZE)
    }

    pub fn write(&self, branch: BranchId, batch: Batch) -> Result<()> {
        let mut write = WriteBatch::with_capacity_bytes(batch.bytes + 8 * batch.runs.len());
        let runs = batch.runs.iter().map(|(key, run)| (key.at(branch, run[0].0, Layer::Run), run));
        let mut runs: Vec<_> = runs.collect();
        // The memtable takes keys much faster in order.
        runs.sort_unstable_by_key(|(key, _)| *key);
        let mut value = Vec::new();
        for (key, run) in runs {
            value.clear();
            version::encode_run(run, &mut value);
            write.put(key, &value);
        }
        Ok(self.db.write_without_wal(write)?)
    }

    /// Stores the value of a chain so that later reads stop there. It changes
    /// no read's result, so it needs no order with ingest. `newest` is the
    /// chain's, which must not be `inside_run`.
    pub fn write_image(&self, branch: BranchId, key: Key, newest: Lsn, image: Bytes) -> Result<()> {
        Ok(self.db.write_without_wal(image_write(branch, key, newest, image))?)
    }

    /// Stores an image for a reader, which has its answer and must not wait. Returns whether the
    /// store took it. The store does not while flushes or compactions are behind, or while writes
    /// fail, which ingest reports.
    pub fn offer_image(&self, branch: BranchId, key: Key, newest: Lsn, image: Bytes) -> bool {
        let mut options = WriteOptions::default();
        options.disable_wal(true);
        options.set_low_pri(true);
        options.set_no_slowdown(true);
        self.db.write_opt(image_write(branch, key, newest, image), &options).is_ok()
    }

    /// Stores what the server knows of a branch apart from its history.
    pub fn put_branch<T: Serialize>(&self, branch: BranchId, value: &T) -> Result<()> {
        self.put(&key::branch(branch), &encode(value))
    }

    /// Removes the branch and its history in one write, and frees their disk space.
    pub fn delete_branch(&self, branch: BranchId) -> Result<()> {
        let (first, end) = key::versions_of(branch);
        let mut write = WriteBatch::default();
        write.delete(key::branch(branch));
        write.delete_range(&first, &end);
        self.db.write_without_wal(write)?;
        self.flush()?;
        self.parents.write().remove(&branch);
        self.compact_between(&first, &end)
    }

    pub fn branches<T: DeserializeOwned>(&self) -> Result<Vec<(BranchId, T)>> {
        let mut options = ReadOptions::default();
        options.set_total_order_seek(true);
        let mut iterator = self.db.raw_iterator_opt(options);
        iterator.seek(key::branch(BranchId::from_bytes([0; 16])));
        let mut branches = Vec::new();
        while let Some((stored, value)) = iterator.item() {
            let Some(branch) = key::parse_branch(stored) else { break };
            branches.push((branch, decode(value)?));
            iterator.next();
        }
        iterator.status()?;
        Ok(branches)
    }

    /// Makes every write so far durable.
    pub fn flush(&self) -> Result<()> {
        Ok(self.db.flush()?)
    }

    pub fn fingerprint(&self) -> Result<Fingerprint> {
        let files = self.db.live_files()?.into_iter().map(|file| file.name);
        Ok(Fingerprint(self.db.latest_sequence_number(), files.collect()))
    }

    /// Makes a folder that opens as the store is now. Its table files are hard links.
    pub fn checkpoint(&self, folder: &Path) -> Result<()> {
        Ok(rocksdb::checkpoint::Checkpoint::new(&self.db)?.create_checkpoint(folder)?)
    }

    fn put(&self, key: &[u8], value: &[u8]) -> Result<()> {
        let mut write = WriteBatch::default();
        write.put(key, value);
        Ok(self.db.write_without_wal(write)?)
    }
}

fn image_write(branch: BranchId, key: Key, newest: Lsn, image: Bytes) -> WriteBatch {
    let mut value = Vec::new();
    version::encode_run(&[(newest, Version::Whole(image))], &mut value);
    let mut write = WriteBatch::default();
    write.put(key.at(branch, newest, Layer::Image), value);
    write
}

fn options(memory_bytes: usize, memtable_bytes: usize) -> Options {
    let mut table = BlockBasedOptions::default();
    table.set_block_cache(&Cache::new_lru_cache(memory_bytes - MEMTABLES_MAX * memtable_bytes));
    table.set_block_size(BLOCK_BYTES);
    // A whole file's index or filter is too large to load again each time the cache drops it.
    table.set_index_type(BlockBasedIndexType::TwoLevelIndexSearch);
    table.set_partition_filters(true);
    table.set_cache_index_and_filter_blocks(true);
    table.set_pin_l0_filter_and_index_blocks_in_cache(true);
    table.set_bloom_filter(10.0, false);
    table.set_whole_key_filtering(false);

    let mut options = Options::default();
    options.create_if_missing(true);
    // The compression is part of the stored format, and RocksDB's default depends on its build.
    options.set_compression_type(DBCompressionType::Lz4);
    options.set_block_based_table_factory(&table);
    options.set_prefix_extractor(SliceTransform::create_fixed_prefix(key::PREFIX_BYTES));
    options.set_memtable_prefix_bloom_ratio(0.02);
    options.set_write_buffer_size(memtable_bytes);
    options.set_max_write_buffer_number(MEMTABLES_MAX as i32);
    // Most keys are in few files, and the filters skip the others. So merging can wait.
    options.set_level_zero_file_num_compaction_trigger(MEMTABLES_PER_LEVEL as i32);
    options.set_max_bytes_for_level_base((MEMTABLES_PER_LEVEL * memtable_bytes) as u64);
    options.set_max_compaction_bytes((2 * MEMTABLES_PER_LEVEL * memtable_bytes) as u64);
    options.set_max_open_files(descriptors::share("open tables", OPEN_FILES_MAX, 1) as i32);
    options.set_bytes_per_sync(1 << 20);
    options.set_log_level(LogLevel::Warn);
    options.set_keep_log_file_num(2);
    options.set_max_log_file_size(8 << 20);
    options.set_stats_dump_period_sec(0);
    options.set_stats_persist_period_sec(0);
    options
}
