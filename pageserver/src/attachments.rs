//! Attaching and detaching branches, and taking over what a tenant's manifest says of them.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use flint_proto::BranchId;
use tokio::task::block_in_place;
use tokio_util::task::TaskTracker;

use crate::branch::Branch;
use crate::branches::Branches;
use crate::fairness::{Tenant, Tenants};
use crate::ingest::Ingest;
use crate::store::{Generation, Manifest, Result, Space, StoreError, decode};
use crate::stored_branch::{StoredBranch, Summary};
use crate::upload_state::UploadState;

pub struct Attachments {
    pub branches: Arc<Branches>,
    pub tenants: Arc<Tenants>,
    pub ingest: Arc<Ingest>,
    /// The work that must end before the stores' last flush.
    pub tasks: TaskTracker,
}

impl Attachments {
    /// Resumes every branch in the catalog. The store of a tenant that was at rest stays closed.
    pub fn resume_all(&self) -> Result<()> {
        let stores = &self.tenants.stores;
        let all = stores.catalog.list::<StoredBranch>(Space::Attachments)?;
        let mut summaries =
            HashMap::<_, Summary>::from_iter(stores.catalog.list(Space::Summaries)?);
        // The old versions are removed once no open store needs them, so none may stay closed.
        if stores.catalog.is_migrating()? {
            summaries.clear();
        }
        let mut tenants = HashMap::new();
        for (id, StoredBranch { origin, .. }) in &all {
            let tenant =
                tenants.entry(origin.tenant).or_insert_with(|| self.tenants.get(origin.tenant));
            tenant.placement.store(stores.catalog.placement(tenant.id)?.unwrap_or(0), Relaxed);
            tenant.store.add(*id, origin.branch_point())?;
        }
        let unsealed = stores.tenants_with_generations(|tenant| tenants.contains_key(&tenant))?;
        self.parents_first(all, |id, stored| {
            let is_at_rest = stored.idle && !unsealed.contains(&stored.origin.tenant);
            self.resume(id, stored, summaries.remove(&id).filter(|_| is_at_rest))
        })
    }

    fn parents_first(
        &self,
        mut waiting: Vec<(BranchId, StoredBranch)>,
        mut attach: impl FnMut(BranchId, StoredBranch) -> Result<Arc<Branch>>,
    ) -> Result<()> {
        while !waiting.is_empty() {
            let is_next = |(_, stored): &mut (_, StoredBranch)| {
                stored.origin.parent.is_none_or(|parent| self.branches.get(parent).is_some())
            };
            let next: Vec<_> = waiting.extract_if(.., is_next).collect();
            if next.is_empty() {
                return Err(StoreError::Damaged(format!("branch {} has no parent", waiting[0].0)));
            }
            next.into_iter().try_for_each(|(id, stored)| attach(id, stored).map(drop))?;
        }
        Ok(())
    }

    fn resume(
        &self,
        id: BranchId,
        stored: StoredBranch,
        rest: Option<Summary>,
    ) -> Result<Arc<Branch>> {
        let (origin, tenant) = (&stored.origin, self.tenants.get(stored.origin.tenant));
        let parent = origin.parent.and_then(|parent| self.branches.get(parent));
        let branch = Arc::new(Branch::new(id, stored, parent, tenant, rest)?);
        self.branches.insert(branch.clone());
        self.ingest.start(&branch, &self.tasks);
        Ok(branch)
    }

    /// Attaches a branch, unless a manifest has just done so. Its parent must be attached.
    pub fn attach(
        &self,
        tenant: &Tenant,
        id: BranchId,
        mut stored: StoredBranch,
    ) -> Result<Arc<Branch>> {
        let _no_other_attachment = tenant.ingest_gate.write();
        if let Some(branch) = self.branches.get(id) {
            return Ok(branch);
        }
        // A manifest is installed before its new branches are attached, and a request can be first.
        if let Some(sealed) = tenant.store.snapshot()?.manifest.branches.get(&id) {
            let StoredBranch { epoch, retention, .. } = decode(&sealed.attachment)?;
            stored.take_over(epoch, &retention);
        }
        tenant.store.stores.catalog.put(Space::Attachments, id, &stored)?;
        tenant.store.add(id, stored.origin.branch_point())?;
        let branch = self.resume(id, stored, None)?;
        tracing::info!(branch = %id, "attached at {}", branch.ingested());
        Ok(branch)
    }

    /// Removes all that this server has of a branch without children, apart from its extents.
    pub async fn remove(&self, branch: &Branch) -> Result<()> {
        let store = &branch.tenant.store;
        branch.stop();
        branch.stopped().await;
        block_in_place(|| {
            branch.forget()?;
            self.branches.remove(branch);
            store.remove(branch.id)
        })?;
        tracing::info!(branch = %branch.id, "deleted");
        Ok(())
    }

    /// Removes all that this server has of a tenant. The caller holds the tenant's lock on uploads.
    pub async fn detach(&self, tenant: &Tenant, state: &mut UploadState) -> Result<()> {
        let branches = self.branches.of(tenant.id);
        // A branch's ingest can be waiting for its parent, so all are told before any is awaited.
        branches.iter().for_each(|branch| branch.stop());
        for branch in &branches {
            branch.stopped().await;
        }
        block_in_place(|| {
            tenant.store.clear()?;
            branches.iter().for_each(|branch| self.branches.remove(branch));
            // The other servers remove the replaced extents, at the latest when they scrub.
            let UploadState { leftovers, unsure, .. } = std::mem::take(state);
            tenant.store.files.forget(leftovers.iter().flat_map(|it| &it.extents).chain(&unsure));
            self.ingest.pages.forget(tenant.id);
            Ok(())
        })
    }

    /// Makes the tenant's store and branches follow a manifest, which must be no older than the
    /// store's own. The caller holds the tenant's lock on uploads.
    pub async fn adopt(
        &self,
        tenant: &Tenant,
        manifest: Arc<Manifest>,
        sealed: Option<&Arc<Generation>>,
    ) -> Result<()> {
        let old = block_in_place(|| tenant.store.snapshot())?.manifest.clone();
        // Children were attached after their parents.
        for branch in self.branches.of(tenant.id).iter().rev() {
            if branch.lineage().any(|it| manifest.ends(it.id, &old)) {
                self.remove(branch).await?;
            }
        }
        block_in_place(|| {
            let (no_writes, mut unknown) = (tenant.ingest_gate.write(), Vec::new());
            for (id, sealed) in &manifest.branches {
                let stored: StoredBranch = decode(&sealed.attachment)?;
                match self.branches.of_tenant(tenant.id, *id) {
                    // Readers must know what the extents lack before they look in them.
                    Some(branch) => branch.take_over(stored.epoch, &stored.retention)?,
                    None => unknown.push((*id, stored)),
                }
            }
            tenant.store.install(manifest.clone(), sealed)?;
            self.branches.of(tenant.id).iter().for_each(|branch| branch.note_sealed(&manifest));
            drop(no_writes);
            self.parents_first(unknown, |id, stored| self.attach(tenant, id, stored))
        })
    }
}
