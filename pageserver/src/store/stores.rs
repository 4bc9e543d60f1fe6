//! What all tenants' stores share: the folder, the catalog, the caches and the memory.
//!
//! ```text
//! store/                 the catalog
//! recent/TENANT-NUMBER/  a generation
//! cache/                 chunks of extents
//! ```

use std::collections::{BTreeMap, HashSet};
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use flint_host::files::missing_is_fine;
use flint_objects::Objects;
use flint_proto::{BranchId, TenantId};
use parking_lot::Mutex;
use rocksdb::Options;

use super::catalog::Catalog;
use super::disk_cache::DiskCache;
use super::error::Result;
use super::files::SharedFiles;
use super::recent::{self, Generation, Place, SPENT};
use crate::fair_cache::AttachmentId;

const SEAL_BYTES_MAX: u64 = 64 << 20;
const BACKLOG_BYTES_MIN: u64 = 32 << 20;

pub struct Stores {
    pub catalog: Arc<Catalog>,
    pub files: Arc<SharedFiles>,
    /// A generation is frozen once it has this many bytes.
    pub seal_bytes: u64,
    /// A tenant's ingest waits for sealing once its generations have this many bytes.
    pub(super) backlog_bytes: u64,
    /// The stores that are open.
    pub open: Mutex<HashSet<AttachmentId>>,
    /// Flushes are behind, so that tenants that write much should wait.
    pub is_short_of_memory: AtomicBool,
    memtable_bytes_max: u64,
    options: Options,
    recent_dir: PathBuf,
    next_number: AtomicU64,
    /// The folders of the generations that were there at the start, and have not been opened.
    found: Mutex<BTreeMap<(TenantId, u64), PathBuf>>,
}

impl Stores {
    /// The stores take three eighths of `memory_bytes`, besides what they need to write extents.
    pub fn open(
        dir: &Path,
        objects: Objects,
        memory_bytes: usize,
        disk_bytes: u64,
    ) -> Result<Stores> {
        let memtable_bytes_max = memory_bytes as u64 / 16 * 3;
        let full_bytes = (memtable_bytes_max / 4).min(SEAL_BYTES_MAX);
        let seal_bytes = full_bytes.min(disk_bytes / 4);
        // The safekeepers offload after each 16 MB of WAL, and a seal has to wait for that.
        let backlog_bytes = (5 * seal_bytes / 2).max(BACKLOG_BYTES_MIN);
        let options = recent::options(2 * full_bytes as usize, memory_bytes / 16)?;
        let catalog = Catalog::open(&dir.join("store"), &options)?.into();
        let disk = DiskCache::open(dir.join("cache"), disk_bytes)?;
        let (recent_dir, mut found) = (dir.join("recent"), BTreeMap::new());
        fs::create_dir_all(&recent_dir)?;
        // RocksDB syncs what is in its folder, but not the folder's own name.
        [dir, &dir.join("..")].into_iter().try_for_each(|it| File::open(it)?.sync_all())?;
        for entry in fs::read_dir(&recent_dir)? {
            let entry = entry?;
            let name = entry.file_name().display().to_string();
            let parse = |(tenant, at): (&str, &str)| tenant.parse().ok().zip(at.parse().ok());
            match name.split_once('-').and_then(parse) {
                Some(id) if !entry.path().join(SPENT).exists() => {
                    drop(found.insert(id, entry.path()))
                }
                _ => fs::remove_dir_all(entry.path())?,
            }
        }
        let next_number = found.keys().map(|(_, number)| number + 1).max().unwrap_or(0);
        Ok(Stores {
            catalog,
            files: SharedFiles::new(objects, disk, memory_bytes).into(),
            seal_bytes,
            backlog_bytes,
            open: Mutex::default(),
            is_short_of_memory: false.into(),
            memtable_bytes_max,
            options,
            recent_dir,
            next_number: AtomicU64::new(next_number),
            found: found.into(),
        })
    }

    /// Removes the generations of tenants that are not attached, and lists the tenants with any.
    pub fn tenants_with_generations(
        &self,
        is_attached: impl Fn(TenantId) -> bool,
    ) -> Result<HashSet<TenantId>> {
        let mut found = self.found.lock();
        for (_, folder) in found.iter().filter(|((tenant, _), _)| !is_attached(*tenant)) {
            fs::remove_dir_all(folder)?;
        }
        found.retain(|(tenant, _), _| is_attached(*tenant));
        Ok(found.keys().map(|(tenant, _)| *tenant).collect())
    }

    /// Opens a tenant's generations, up to the first that a crash has cut short or that is damaged.
    /// The later ones are removed, and ingest gets their WAL again.
    pub(super) fn open_generations(
        &self,
        tenant: TenantId,
        branches: &[BranchId],
    ) -> Result<Vec<Arc<Generation>>> {
        let open = |place| Generation::open(place, &self.options, branches).map(Arc::new);
        let mut all = Vec::new();
        if self.catalog.is_migrating()? {
            let old = open(Place::Catalog(self.catalog.clone(), branches.to_vec()))?;
            let reaches = branches.iter().map(|branch| old.reach(*branch));
            let has_any = reaches.collect::<Result<Vec<_>>>()?.iter().any(Option::is_some);
            all.extend(has_any.then_some(old));
        }
        let own = (tenant, 0)..=(tenant, u64::MAX);
        let mut folders = Vec::from_iter(self.found.lock().range(own).map(|it| it.1.clone()));
        while let Some(folder) = folders.first()
            && all.last().is_none_or(|last| last.is_frozen.load(Relaxed))
            && folder.join("CURRENT").try_exists()?
        {
            match open(Place::Folder(folder.clone())) {
                Err(error) if error.is_rocksdb_damaged() => {
                    tracing::warn!("ingesting again what {} had: {error}", folder.display());
                    break;
                }
                opened => all.push(opened?),
            }
            folders.remove(0);
        }
        // They go newest first, so that a crash cannot leave one without those before it.
        for folder in folders.iter().rev() {
            missing_is_fine(fs::remove_dir_all(folder))?;
            File::open(&self.recent_dir)?.sync_all()?;
        }
        self.found.lock().retain(|(owner, _), _| *owner != tenant);
        Ok(all)
    }

    pub(super) fn new_generation(&self, tenant: TenantId) -> Result<Arc<Generation>> {
        let number = self.next_number.fetch_add(1, Relaxed);
        let folder = self.recent_dir.join(format!("{tenant}-{number}"));
        let create = || {
            let generation = Generation::open(Place::Folder(folder.clone()), &self.options, &[])?;
            File::open(&self.recent_dir)?.sync_all()?;
            Ok(Arc::new(generation))
        };
        create().inspect_err(|_| drop(fs::remove_dir_all(&folder)))
    }

    /// Keeps the memtables of all generations within their budget, by flushing the largest.
    pub fn bound_memory(&self, generations: &[Arc<Generation>]) {
        let mut sizes = Vec::from_iter(generations.iter().map(|it| (it.memory_bytes(), it)));
        sizes.sort_by_key(|(bytes, _)| *bytes);
        let all: u64 = sizes.iter().map(|((_, all), _)| all).sum();
        self.is_short_of_memory.store(all > self.memtable_bytes_max, Relaxed);
        let mut active: u64 = sizes.iter().map(|((active, _), _)| active).sum();
        while active > self.memtable_bytes_max / 4 * 3
            && let Some(((bytes, _), generation)) = sizes.pop()
        {
            // Ingest reports a failure, at its next write.
            generation.flush(false).ok();
            active -= bytes;
        }
    }
}
