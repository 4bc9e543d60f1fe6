//! Each tenant's share of the server's threads, memory and writes.
//!
//! Work waits behind its own tenant's work, so a tenant that sends too much slows only itself.

mod memory;
mod pace;
mod quota;
mod time_slice;
mod turns;

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Weak};

use flint_proto::TenantId;
use parking_lot::{Mutex, RwLock};
use tokio::sync::Semaphore;

use self::memory::{MemoryBudget, MemoryShare};
pub use self::memory::{MemoryLease, Shortage};
use self::pace::WritePace;
use self::quota::Quota;
pub use self::quota::{Counted, Tally};
pub use self::time_slice::{in_background, in_foreground, set_short_time_slice};
use self::turns::{ReadShare, ReadTurns};
use crate::store::{Store, Stores};
use crate::upload_state::UploadState;

/// A read can take this much for its records, its pages and the store's blocks.
const READ_BYTES: usize = 8 << 20;
/// Ingest can take this much for a batch without asking the budget.
pub const INGEST_BYTES: usize = 12 << 20;
const CALLS_MAX: usize = 32;
const FETCHES_AHEAD_MAX: usize = 3;
/// Each export takes a thread and a few megabytes.
const EXPORTS_MAX: usize = 8;
/// A tenant can have this much unsent, and this much in an upload, whatever the others have.
const UNSENT_BYTES_MIN: usize = 1 << 20;
const UPLOAD_BYTES_MIN: usize = 4 << 20;

pub struct Tenants {
    pub stores: Arc<Stores>,
    memory_bytes: usize,
    cpus: usize,
    budget: MemoryBudget,
    read_turns: Arc<ReadTurns>,
    batches: Quota,
    exports: Quota,
    uploads: Quota,
    unsent_pages: Quota,
    unsent_files: Quota,
    known: Mutex<HashMap<TenantId, Weak<Tenant>>>,
}

/// What the branches of one tenant share.
pub struct Tenant {
    pub id: TenantId,
    /// This lock lets one call at a time change the tenant's branches.
    pub changing: tokio::sync::Mutex<()>,
    pub store: Store,
    /// Ingest shares this lock while it writes a batch, and a new manifest takes it alone.
    pub ingest_gate: RwLock<()>,
    /// Whoever changes the store's manifest holds this lock.
    pub uploading: Arc<tokio::sync::Mutex<UploadState>>,
    /// Extents may have to be merged or removed.
    pub wants_merging: AtomicBool,
    /// An upload gives way while any deletion or detachment waits for its lock.
    pub deletions: AtomicUsize,
    /// A copy of the catalog's number of the tenant's placement, while the tenant is attached.
    pub placement: AtomicU64,
    /// The placement has changed, so the server that did the uploads may have left.
    pub has_new_peers: AtomicBool,
    pub read_pages: AtomicU64,
    pub ingested_bytes: AtomicU64,
    pub reads: ReadShare,
    pub memory: MemoryShare,
    pub pace: WritePace,
    /// A branch holds one of these while it applies WAL.
    pub ingest_turns: Semaphore,
    /// A branch holds this while it makes images or adds up its relations.
    pub upkeep_turn: Semaphore,
    /// Each task that fetches the extents of another server's manifest holds one of these.
    pub fetches_ahead: Arc<Semaphore>,
    /// Each HTTP call that can wait for ingest holds one of these, since it takes a thread.
    pub calls: Semaphore,
    /// This lock is held while a bundle or an export has a branch's tables in memory.
    pub table_reader: Mutex<()>,
    /// An export holds this while it reads pages, so all of a tenant's take one CPU together.
    pub export_turn: Mutex<()>,
    /// The number of branches that are applying WAL.
    pub batches: Tally,
    pub exports: Tally,
    /// The bytes that first states hold while they are uploaded.
    pub uploads: Tally,
    /// The bytes of replies on the page port that the clients have not yet taken.
    pub unsent_pages: Tally,
    /// The same for the files of bundles and exports.
    pub unsent_files: Tally,
}

impl Tenants {
    pub fn new(stores: Arc<Stores>, memory_bytes: usize, cpus: usize) -> Tenants {
        // A read can wait for the disk, so a tenant that is alone gets more turns than CPUs.
        let reads_max = (4 * cpus).min(memory_bytes / 8 / READ_BYTES).max(4);
        let unsent = || Quota::new(UNSENT_BYTES_MIN, memory_bytes / 32, memory_bytes / 16);
        Tenants {
            stores,
            memory_bytes,
            cpus,
            budget: MemoryBudget::new(memory_bytes / 8),
            read_turns: Arc::new(ReadTurns::new(cpus, reads_max)),
            batches: Quota::new(0, usize::MAX, (memory_bytes / 8 / INGEST_BYTES).max(4)),
            exports: Quota::new(0, usize::MAX, EXPORTS_MAX),
            // A lone upload must meet its own bound first, whose error names the remedy.
            uploads: Quota::new(UPLOAD_BYTES_MIN, usize::MAX, memory_bytes / 8 + UPLOAD_BYTES_MIN),
            unsent_pages: unsent(),
            unsent_files: unsent(),
            known: Mutex::default(),
        }
    }

    pub fn all(&self) -> Vec<Arc<Tenant>> {
        self.known.lock().values().filter_map(Weak::upgrade).collect()
    }

    /// The tenants whose stores are open.
    pub fn open(&self) -> Vec<Arc<Tenant>> {
        let open = self.stores.open.lock().clone();
        open.iter().filter_map(|store| self.known.lock().get(&store.tenant)?.upgrade()).collect()
    }

    pub fn get(&self, id: TenantId) -> Arc<Tenant> {
        let mut known = self.known.lock();
        if let Some(tenant) = known.get(&id).and_then(Weak::upgrade) {
            return tenant;
        }
        let ingests_max = (self.cpus / 2).min(self.memory_bytes / 16 / INGEST_BYTES).max(2);
        let tenant = Arc::new(Tenant {
            id,
            changing: Default::default(),
            store: Store::new(self.stores.clone(), id),
            ingest_gate: RwLock::default(),
            uploading: Arc::default(),
            wants_merging: AtomicBool::default(),
            deletions: AtomicUsize::default(),
            placement: AtomicU64::default(),
            has_new_peers: AtomicBool::default(),
            read_pages: AtomicU64::default(),
            ingested_bytes: AtomicU64::default(),
            reads: ReadShare::new(self.read_turns.clone(), id),
            memory: self.budget.share(),
            pace: WritePace::default(),
            ingest_turns: Semaphore::new(ingests_max),
            upkeep_turn: Semaphore::new(1),
            fetches_ahead: Semaphore::new(FETCHES_AHEAD_MAX).into(),
            calls: Semaphore::new(CALLS_MAX),
            table_reader: Mutex::default(),
            export_turn: Mutex::default(),
            batches: self.batches.tally(),
            exports: self.exports.tally(),
            uploads: self.uploads.tally(),
            unsent_pages: self.unsent_pages.tally(),
            unsent_files: self.unsent_files.tally(),
        });
        if known.len() == known.capacity() {
            known.retain(|_, other| other.strong_count() > 0);
        }
        known.insert(id, Arc::downgrade(&tenant));
        tenant
    }
}
