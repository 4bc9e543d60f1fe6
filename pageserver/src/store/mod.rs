//! A tenant's versioned keys: the recent ones in RocksDB, and the rest in extents in the object
//! store. This module knows nothing of what the values mean.

mod batch;
mod catalog;
mod chain;
mod changes;
mod columns;
mod disk_cache;
mod error;
mod extent;
mod extent_writer;
mod files;
mod key;
mod manifest;
pub mod plan;
mod recent;
mod rewrite;
mod snapshot;
mod stores;
#[cfg(test)]
mod tests;
mod version;
mod view;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use flint_pg::Lsn;
use flint_proto::pageserver_api::BranchPoint;
use flint_proto::{BranchId, TenantId};
use parking_lot::{Mutex, MutexGuard, RwLock};

pub use self::batch::Batch;
pub use self::catalog::{Catalog, Space};
pub use self::chain::Chain;
pub use self::error::{Chunk, Result, StoreError, unless_damaged};
pub use self::extent::Extent;
pub use self::extent_writer::ExtentWriter;
pub use self::files::{Files, SharedFiles, chunks_of, range_of};
pub use self::key::{Key, KeyId, TableId};
pub use self::manifest::{Manifest, SealedBranch, TenantDeleted, has_first_state};
pub use self::recent::Generation;
pub use self::rewrite::{Meaning, Rewrite};
use self::snapshot::BranchFiles;
pub use self::snapshot::Snapshot;
pub use self::stores::Stores;
pub use self::version::{Version, decode, encode};
pub use self::view::{StoreView, Wanted};
use crate::fair_cache::AttachmentId;

/// With this many generations, the last one grows until the first has been sealed.
pub const GENERATIONS_MAX: usize = 4;
/// A server waits for another one until it has the versions for this many seals.
const WAITING_SEALS: u64 = 20;

type Parents = HashMap<BranchId, Option<BranchPoint>>;

/// One tenant's store. It opens when it is used, and takes next to no memory while it is closed.
pub struct Store {
    pub stores: Arc<Stores>,
    pub files: Files,
    /// The attached branches. Whoever writes, or replaces `snapshot`, holds this lock.
    parents: Mutex<Parents>,
    snapshot: RwLock<Option<Arc<Snapshot>>>,
    /// Every use of the store sets this flag.
    pub was_used: AtomicBool,
    /// Sealing fails, or waits for another server, so that ingest should not wait for it.
    pub is_stalled: AtomicBool,
}

impl Store {
    pub fn new(stores: Arc<Stores>, tenant: TenantId) -> Store {
        let (shared, owner) = (stores.files.clone(), AttachmentId::new(tenant));
        let files = Files { shared, owner, is_stale: Arc::default(), damaged: Arc::default() };
        let (parents, snapshot, was_used, is_stalled) = Default::default();
        Store { stores, files, parents, snapshot, was_used, is_stalled }
    }

    pub fn tenant(&self) -> TenantId {
        self.files.owner.tenant
    }

    pub fn if_open(&self) -> Option<Arc<Snapshot>> {
        self.snapshot.read().clone()
    }

    /// Opens the store if it is closed. That reads only the local disk.
    pub fn snapshot(&self) -> Result<Arc<Snapshot>> {
        self.was_used.store(true, Relaxed);
        self.if_open().map_or_else(|| Ok(self.lock()?.1), Ok)
    }

    /// Opens a view of a branch. The batch that has `lsn` must have been written.
    pub fn view(&self, branch: BranchId, lsn: Lsn) -> Result<StoreView<'_>> {
        Ok(StoreView::new(&self.files, self.snapshot()?, branch, lsn))
    }

    /// Opens a view of extents that belong to no branch yet.
    pub fn view_of(&self, extents: Vec<Extent>) -> StoreView<'_> {
        let (id, sealed) = (BranchId::random(), SealedBranch { extents, ..Default::default() });
        let files = BranchFiles::new(None, Some(&sealed), Arc::default());
        let snapshot = Snapshot { branches: [(id, files.into())].into(), ..Snapshot::default() };
        StoreView::new(&self.files, snapshot.into(), id, Lsn::MAX)
    }

    fn lock(&self) -> Result<(MutexGuard<'_, Parents>, Arc<Snapshot>)> {
        let parents = self.parents.lock();
        if let Some(snapshot) = self.if_open() {
            return Ok((parents, snapshot));
        }
        let branches = Vec::from_iter(parents.keys().copied());
        let manifest = self.stores.catalog.manifest(self.tenant())?.into();
        let generations = self.stores.open_generations(self.tenant(), &branches)?;
        let mut snapshot = Snapshot { manifest, generations, branches: HashMap::new() };
        for (&branch, &parent) in parents.iter() {
            add_branch(&mut snapshot, branch, parent)?;
        }
        self.stores.open.lock().insert(self.files.owner);
        Ok((parents, self.replace(snapshot)))
    }

    fn replace(&self, snapshot: Snapshot) -> Arc<Snapshot> {
        let snapshot = Arc::new(snapshot);
        let _dropped_after_the_lock = self.snapshot.write().replace(snapshot.clone());
        snapshot
    }

    /// Closes the store, unless it has versions that are in no extent. Whoever makes `has_work` true
    /// and then opens the store can count on its staying open.
    pub fn close(&self, has_work: impl FnOnce() -> bool) {
        let (_lock, mut snapshot) = (self.parents.lock(), self.snapshot.write());
        let is_needed = self.files.is_stale.load(Relaxed) || has_work();
        if let Some(last) = snapshot.take_if(|it| it.generations.is_empty() && !is_needed) {
            // A view can outlive this, and would not hear of the changes after the next opening.
            last.branches.values().for_each(|files| files.changes.note_all(Lsn::MAX));
            self.stores.open.lock().remove(&self.files.owner);
        }
    }

    /// Makes the branch known. At a start, all of a tenant's are added before the store is used.
    pub fn add(&self, branch: BranchId, parent: Option<BranchPoint>) -> Result<()> {
        let mut parents = self.parents.lock();
        if let Some(mut snapshot) = self.if_open().map(Arc::unwrap_or_clone) {
            add_branch(&mut snapshot, branch, parent)?;
            self.replace(snapshot);
        }
        parents.insert(branch, parent);
        Ok(())
    }

    /// Removes the branch's recent versions. Its extents go when a manifest leaves them out.
    pub fn remove(&self, branch: BranchId) -> Result<()> {
        let (mut parents, snapshot) = self.lock()?;
        let mut snapshot = Arc::unwrap_or_clone(snapshot);
        parents.remove(&branch);
        if parents.is_empty() {
            snapshot.generations.drain(..).for_each(|generation| generation.spend());
        }
        snapshot.branches.remove(&branch);
        self.replace(snapshot).generations.iter().try_for_each(|it| it.remove_branch(branch))
    }

    /// Removes all that this server has of the tenant, apart from the number of its placement. A
    /// crash leaves all of it or none, except that the generations may be gone first.
    pub fn clear(&self) -> Result<()> {
        let (mut parents, old) = self.lock()?;
        // One that came back after a power loss would repeat the versions of a later attachment.
        old.generations.iter().rev().try_for_each(|generation| generation.spend_durably())?;
        self.stores.catalog.forget_tenant(self.tenant(), parents.keys().copied())?;
        parents.clear();
        self.replace(Snapshot::default());
        drop(parents);
        self.files.forget(old.manifest.extents());
        Ok(())
    }

    /// Whether a later manifest than this store had a moment ago may have left the extent out.
    pub fn may_have_replaced(&self, extent: &Extent) -> bool {
        let has_it = |it: Arc<Snapshot>| it.manifest.extents().any(|it| it.id == extent.id);
        self.files.is_stale.load(Relaxed) || !self.snapshot().is_ok_and(has_it)
    }

    /// The end of the branch's last whole record, if that is known without its parent.
    pub fn end_of(&self, branch: BranchId) -> Result<Option<Lsn>> {
        let snapshot = self.snapshot()?;
        let sealed = snapshot.manifest.branches.get(&branch).map(|it| it.end);
        let mut generations = snapshot.generations.iter();
        generations.try_fold(sealed, |end, it| Ok(end.max(it.newest(branch, Key::Progress)?)))
    }

    pub fn write(&self, branch: BranchId, batch: &Batch) -> Result<()> {
        let (_lock, mut snapshot) = self.lock()?;
        self.was_used.store(true, Relaxed);
        if snapshot.generations.last().is_none_or(|it| it.is_frozen.load(Relaxed)) {
            let mut grown = Snapshot::clone(&snapshot);
            grown.generations.push(self.stores.new_generation(self.tenant())?);
            snapshot = self.replace(grown);
        }
        let files = snapshot.branches.get(&branch);
        let files = files.ok_or_else(|| StoreError::unavailable("the branch is not attached"))?;
        batch.newest().for_each(|(key, lsn)| files.changes.note(key, lsn));
        let (count, generation) = (snapshot.generations.len(), snapshot.generations.last());
        let generation = generation.expect("there is one that takes writes");
        // After most failures RocksDB refuses all writes, so the next go to a new generation.
        generation.write(branch, batch).inspect_err(|_| {
            if count < 2 * GENERATIONS_MAX {
                generation.freeze();
            }
        })
    }

    /// Ends the writes to a generation, so that it can be sealed.
    pub fn freeze(&self, generation: &Generation) {
        let _lock = self.parents.lock();
        generation.freeze();
    }

    /// Makes every write so far durable.
    pub fn flush(&self) -> Result<()> {
        let generations = self.if_open().map(|it| it.generations.clone());
        generations.iter().flatten().try_for_each(|generation| generation.flush(true))
    }

    /// What the generations take on disk, and in memory that may go there soon.
    pub fn local_bytes(&self) -> (u64, u64) {
        let generations = self.if_open().map(|it| it.generations.clone()).unwrap_or_default();
        let sizes = generations.iter().map(|it| (it.disk_bytes(), it.memory_bytes().1));
        sizes.fold((0, 0), |sum, it| (sum.0 + it.0, sum.1 + it.1))
    }

    /// Whether some of its versions are still in the format before extents.
    pub fn is_migrating(&self) -> bool {
        self.if_open().is_some_and(|it| it.generations.iter().any(|it| it.is_in_catalog()))
    }

    /// Whether ingest should let sealing catch up.
    pub fn is_behind(&self) -> bool {
        let unsealed = || self.if_open().map_or(0, |it| it.recent_bytes(None));
        !self.is_stalled.load(Relaxed) && unsealed() > self.stores.backlog_bytes
    }

    /// Whether the generations can go on growing while another server works on a manifest. To seal
    /// one meanwhile would waste that work, and a long merge would then never be published.
    pub fn can_wait(&self) -> bool {
        let Some(snapshot) = self.if_open() else { return true };
        let room = self.stores.files.disk.capacity().min(WAITING_SEALS * self.stores.seal_bytes);
        snapshot.generations.len() < GENERATIONS_MAX || snapshot.recent_bytes(None) < room
    }

    /// Reads from a manifest's extents from now on, and removes the generations that it makes
    /// needless. `sealed` is one that it was made from.
    pub fn install(&self, manifest: Arc<Manifest>, sealed: Option<&Arc<Generation>>) -> Result<()> {
        let (_lock, old) = self.lock()?;
        let mut snapshot = Snapshot { manifest, ..Snapshot::clone(&old) };
        for (branch, files) in &mut snapshot.branches {
            let (sealed, changes) = (snapshot.manifest.branches.get(branch), files.changes.clone());
            // Another server can be ahead of this one's ingest.
            sealed.inspect(|it| changes.note_skip(it.end));
            *files = BranchFiles::new(files.parent, sealed, changes).into();
        }
        let is_covered = |generation: &Arc<Generation>| {
            let mut branches = snapshot.branches.iter();
            branches.try_fold(generation.is_frozen.load(Relaxed), |so_far, (branch, files)| {
                Ok::<_, StoreError>(so_far && generation.reach(*branch)? <= files.sealed)
            })
        };
        let mut spent = 0;
        while let Some(generation) = old.generations.get(spent)
            && (sealed.is_some_and(|it| Arc::ptr_eq(it, generation)) || is_covered(generation)?)
        {
            spent += 1;
        }
        // The manifest is on disk before anything that it replaces is removed.
        if snapshot.manifest.number != old.manifest.number {
            self.stores.catalog.put_manifest(self.tenant(), &snapshot.manifest)?;
        }
        snapshot.generations.drain(..spent).for_each(|generation| generation.spend());
        self.replace(snapshot);
        Ok(())
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        self.stores.open.lock().remove(&self.files.owner);
    }
}

fn add_branch(to: &mut Snapshot, branch: BranchId, parent: Option<BranchPoint>) -> Result<()> {
    let files = BranchFiles::new(parent, to.manifest.branches.get(&branch), Arc::default());
    let changes = &files.changes;
    changes.note_all(files.sealed.unwrap_or_default());
    for generation in &to.generations {
        changes.note_all(generation.reach(branch)?.unwrap_or_default());
    }
    to.branches.insert(branch, files.into());
    Ok(())
}
