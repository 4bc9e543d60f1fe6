//! What the HTTP API does to tenants and branches.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use flint_pg::PAGE_SIZE;
use flint_proto::pageserver_api::{AttachBranch, BranchPoint, PageUsage, Retention};
use flint_proto::{BranchId, TenantId};
use flint_service::{ApiError, ApiResult, Token};
use tokio::sync::MutexGuard;
use tokio::task::block_in_place;

use crate::branch::Branch;
use crate::branches::Branches;
use crate::connections::Connections;
use crate::error::ReadError;
use crate::fairness::{Tenant, Tenants};
use crate::first_state::FirstStates;
use crate::health::Health;
use crate::pages::Pages;
use crate::scrub::Scrubber;
use crate::state::IngestProgress;
use crate::store::{Extent, Key, Manifest, SealedBranch, TenantDeleted, encode};
use crate::stored_branch::{BranchOrigin, StoredBranch};
use crate::upload::Uploader;
use crate::upload_state::UploadState;
use crate::warm;

/// A call for usage waits for the sizes of the branches that were attached this recently.
const SUM_WAIT: Duration = Duration::from_secs(1);

pub struct Server {
    pub token: Token,
    pub pages: Arc<Pages>,
    pub branches: Arc<Branches>,
    pub tenants: Arc<Tenants>,
    pub health: Arc<Health>,
    pub uploader: Arc<Uploader>,
    pub scrubber: Arc<Scrubber>,
    pub first_states: Arc<FirstStates>,
    pub connections: Connections,
}

fn unavailable(error: anyhow::Error) -> ApiError {
    ApiError::unavailable(format!("{error:#}"))
}

/// Takes the tenant's lock on uploads, without waiting for a seal or a merge to end.
async fn interrupt_uploads(tenant: &Tenant) -> MutexGuard<'_, UploadState> {
    tenant.deletions.fetch_add(1, Relaxed);
    let state = tenant.uploading.lock().await;
    tenant.deletions.fetch_sub(1, Relaxed);
    state
}

fn outdated(tenant: TenantId, given: u64, seen: u64) -> ApiError {
    ApiError::conflict(format!(
        "tenant {tenant} is at generation {seen}, and the request at {given}"
    ))
}

impl Server {
    /// The highest generation that this server has been told of. With one and no branches, the
    /// tenant has been detached.
    fn placement(&self, tenant: TenantId) -> ApiResult<Option<u64>> {
        block_in_place(|| self.tenants.stores.catalog.placement(tenant)).map_err(ApiError::internal)
    }

    fn put_placement(&self, tenant: &Tenant, generation: Option<u64>) -> ApiResult<()> {
        let put = || self.tenants.stores.catalog.put_placement(tenant.id, generation);
        block_in_place(put).map_err(ApiError::unavailable)?;
        tenant.placement.store(generation.unwrap_or(0), Relaxed);
        Ok(())
    }

    /// Finds a branch. If this server has never heard of its tenant, it looks in the object store,
    /// so that a server with an empty disk serves without the controller.
    pub async fn find(&self, tenant: TenantId, id: BranchId) -> ApiResult<Arc<Branch>> {
        if self.branches.get(id).is_none() && self.branches.of(tenant).is_empty() {
            let tenant = self.tenants.get(tenant);
            let state = &mut tenant.uploading.lock().await;
            if self.branches.of(tenant.id).is_empty() && self.placement(tenant.id)?.is_none() {
                self.uploader.refresh(&tenant, state).await.map_err(unavailable)?;
            }
        }
        self.branches.of_tenant(tenant, id).ok_or_else(|| {
            ApiError::not_found(format!("branch {id} of tenant {tenant} is not attached"))
        })
    }

    pub async fn attach(
        self: Arc<Self>,
        tenant: TenantId,
        id: BranchId,
        request: AttachBranch,
    ) -> ApiResult<Arc<Branch>> {
        let shares = self.tenants.get(tenant);
        let _lock = shares.changing.lock().await;
        // A detachment can have failed halfway.
        if self.branches.of(tenant).first().is_some_and(|root| root.removed.is_cancelled()) {
            self.evict(&shares, &mut *interrupt_uploads(&shares).await).await?;
        }
        let (seen, was_here) = (self.placement(tenant)?, !self.branches.of(tenant).is_empty());
        let later = seen.filter(|seen| *seen > request.generation);
        if let Some(later) = later.filter(|_| !was_here) {
            return Err(outdated(tenant, request.generation, later));
        }
        if self.attached(tenant, id)?.is_none() {
            match request.parent {
                Some(point) => self.attach_child(&shares, id, point, &request).await?,
                None => self.attach_root(&shares, id, &request).await?,
            }
        }
        let other = || ApiError::conflict(format!("tenant {tenant} has another first branch"));
        let branch = self.attached(tenant, id)?.ok_or_else(other)?;
        if branch.origin.branch_point() != request.parent {
            return Err(ApiError::conflict(format!("branch {id} has another origin")));
        }
        if later.is_some() {
            return Ok(branch);
        }
        shares.placement.store(request.generation, Relaxed);
        if seen != Some(request.generation) {
            self.put_placement(&shares, Some(request.generation))?;
            if was_here {
                // This server may have been out of the placement, and far behind the others.
                shares.has_new_peers.store(true, Relaxed);
                shares.store.files.is_stale.store(true, Relaxed);
                block_in_place(|| shares.store.snapshot()).map_err(ReadError::from)?;
            }
        }
        block_in_place(|| branch.reattach(request)).map_err(ApiError::internal)?;
        Ok(branch)
    }

    async fn attach_child(
        &self,
        tenant: &Tenant,
        id: BranchId,
        point: BranchPoint,
        how: &AttachBranch,
    ) -> ApiResult<()> {
        if self.branches.of(tenant.id).is_empty() {
            let state = &mut tenant.uploading.lock().await;
            self.uploader.refresh(tenant, state).await.map_err(unavailable)?;
            if self.attached(tenant.id, id)?.is_some() {
                return Ok(());
            }
        }
        let missing = || ApiError::unavailable("its parent is not attached yet");
        let parent = self.branches.of_tenant(tenant.id, point.branch).ok_or_else(missing)?;
        block_in_place(|| {
            if tenant.store.snapshot().map_err(ReadError::from)?.manifest.deleted.contains(&id) {
                return Err(ApiError::conflict(format!("branch {id} has been deleted")));
            }
            let stored = StoredBranch::new(origin_at(&parent, point)?, how);
            self.uploader.attachments.attach(tenant, id, stored).map_err(ReadError::from)?;
            Ok(())
        })
    }

    /// Gives a tenant up, and leaves the object store as it is. The call is safe to repeat.
    pub async fn detach(self: Arc<Self>, tenant: TenantId, generation: u64) -> ApiResult<()> {
        let tenant = self.tenants.get(tenant);
        let _lock = tenant.changing.lock().await;
        if let Some(seen) = self.placement(tenant.id)?.filter(|seen| *seen > generation) {
            return Err(outdated(tenant.id, generation, seen));
        }
        if tenant.store.is_migrating() {
            return Err(ApiError::unavailable("its pages are not yet in the object store"));
        }
        self.put_placement(&tenant, Some(generation))?;
        self.evict(&tenant, &mut *interrupt_uploads(&tenant).await).await?;
        tracing::info!("tenant {} is detached", tenant.id);
        Ok(())
    }

    async fn evict(&self, tenant: &Tenant, state: &mut UploadState) -> ApiResult<()> {
        self.uploader.attachments.detach(tenant, state).await.map_err(ApiError::unavailable)?;
        self.connections.close_those_of(tenant.id);
        Ok(())
    }

    /// Fetches what another server has cached of a tenant.
    pub async fn warm(self: Arc<Self>, tenant: TenantId, list: &[u8]) -> ApiResult<()> {
        let root = self.root_of(tenant)?;
        // The list may name extents that are newer than this server's manifest.
        if let Ok(mut state) = root.tenant.uploading.clone().try_lock_owned() {
            let (uploader, root) = (self.uploader.clone(), root.clone());
            let refresh = async move {
                root.check_open()?;
                uploader.refresh(&root.tenant, &mut state).await
            };
            let refreshed = self.uploader.attachments.tasks.spawn(refresh).await;
            refreshed.map_err(ApiError::unavailable)?.map_err(unavailable)?;
        }
        warm::fetch(&root, list).await
    }

    pub fn root_of(&self, tenant: TenantId) -> ApiResult<Arc<Branch>> {
        let missing = || ApiError::not_found(format!("tenant {tenant} is not attached"));
        self.branches.of(tenant).into_iter().next().ok_or_else(missing)
    }

    /// Takes over the tenant's manifest, or makes its first one from its first state.
    async fn attach_root(
        &self,
        tenant: &Tenant,
        id: BranchId,
        how: &AttachBranch,
    ) -> ApiResult<()> {
        let state = &mut tenant.uploading.lock().await;
        self.uploader.refresh(tenant, state).await.map_err(unavailable)?;
        if self.branches.of(tenant.id).is_empty() {
            let (origin, extents) = self.first_states.load(tenant).await?;
            state.unsure.extend(&extents);
            let (end, attachment) = (origin.start_lsn, encode(&StoredBranch::new(origin, how)));
            let branches = [(id, SealedBranch { attachment, end, extents })].into();
            let first = Manifest { branches, ..Manifest::default() };
            self.uploader.replace(tenant, state, first, None).await.map_err(unavailable)?;
        }
        Ok(())
    }

    /// Narrows a branch's history. Its attached children keep their LSNs, whatever `order` says.
    pub async fn retain(&self, branch: &Branch, mut order: Retention) -> ApiResult<()> {
        let _lock = branch.tenant.changing.lock().await;
        order.points.extend(self.branches.forks(branch));
        order.points.retain(|point| *point < order.from);
        Ok(block_in_place(|| {
            if !order.has_only_points() {
                branch.wait_for(order.from, 0)?;
            }
            branch.take_over(0, &order)?;
            branch.tenant.wants_merging.store(true, Relaxed);
            branch.tenant.store.snapshot().map(drop).map_err(ReadError::from)
        })?)
    }

    /// Deletes a branch here and in the object store. The call is safe to repeat.
    pub async fn delete(self: Arc<Self>, tenant: TenantId, id: BranchId) -> ApiResult<()> {
        let tenant = self.tenants.get(tenant);
        let _lock = tenant.changing.lock().await;
        let state = &mut interrupt_uploads(&tenant).await;
        let is_away =
            self.branches.of(tenant.id).is_empty() && self.placement(tenant.id)?.is_some();
        let outcome = self.delete_branch(&tenant, state, id).await;
        // A deletion attaches the tenant, to work on its manifest.
        if is_away {
            self.evict(&tenant, state).await?;
        }
        outcome
    }

    async fn delete_branch(
        &self,
        tenant: &Tenant,
        state: &mut UploadState,
        id: BranchId,
    ) -> ApiResult<()> {
        let has_objects = match self.uploader.refresh(tenant, state).await {
            Err(error) if error.is::<TenantDeleted>() => false,
            outcome => outcome.map(|()| true).map_err(unavailable)?,
        };
        // Without a manifest, another server may be writing the extents for the first.
        let is_root = self.attached(tenant.id, id)?.is_some_and(|it| it.origin.parent.is_none());
        let is_last = is_root
            || self.branches.of(tenant.id).is_empty()
                && !self.first_states.exists(tenant.id).await.map_err(unavailable)?;
        loop {
            if let Some(branch) = self.attached(tenant.id, id)? {
                if !self.branches.forks(&branch).is_empty() {
                    return Err(ApiError::conflict(format!("branch {id} has branches of its own")));
                }
                self.uploader.attachments.remove(&branch).await.map_err(ApiError::internal)?;
            }
            if is_last {
                let objects = self.uploader.objects();
                Manifest::delete_all(objects, tenant.id).await.map_err(unavailable)?;
                objects.delete_folder(&Extent::folder(tenant.id)).await.map_err(unavailable)?;
                self.evict(tenant, state).await?;
                return self.put_placement(tenant, None);
            }
            if !has_objects
                || self.publish_deletion(tenant, state, id).await.map_err(unavailable)?
            {
                return Ok(());
            }
        }
    }

    /// Returns false if another server's manifest has come between. A branch that no manifest has is
    /// listed as deleted too, since a server that does not hear of this could still add it.
    async fn publish_deletion(
        &self,
        tenant: &Tenant,
        state: &mut UploadState,
        id: BranchId,
    ) -> anyhow::Result<bool> {
        let mut manifest = Manifest::clone(&block_in_place(|| tenant.store.snapshot())?.manifest);
        if manifest.number == 0 || manifest.deleted.contains(&id) {
            return Ok(true);
        }
        let mut extents = manifest.delete(id);
        if !self.uploader.replace(tenant, state, manifest, None).await? {
            return Ok(false);
        }
        extents.retain(|extent| extent.owner == tenant.id);
        tenant.store.files.discard(extents).await?;
        Ok(true)
    }

    fn attached(&self, tenant: TenantId, id: BranchId) -> ApiResult<Option<Arc<Branch>>> {
        match self.branches.get(id) {
            Some(branch) if branch.origin.tenant != tenant => {
                Err(ApiError::conflict(format!("branch {id} belongs to another tenant")))
            }
            found => Ok(found),
        }
    }

    /// Leaves out a branch whose relations take long to add up, until they are.
    pub async fn usage(&self) -> HashMap<BranchId, PageUsage> {
        let branches = self.branches.all();
        let is_due =
            |it: &Arc<Branch>| it.blocks().is_none() && it.attached_at.elapsed() < SUM_WAIT;
        while branches.iter().any(is_due) {
            tokio::time::sleep(SUM_WAIT / 100).await;
        }
        let usage = |branch: &Arc<Branch>| {
            let logical_bytes = branch.blocks()?.saturating_mul(PAGE_SIZE as u64);
            Some((branch.id, PageUsage { stored_bytes: branch.stored_bytes(), logical_bytes }))
        };
        branches.iter().filter_map(usage).collect()
    }
}

fn origin_at(parent: &Branch, BranchPoint { branch, lsn }: BranchPoint) -> ApiResult<BranchOrigin> {
    parent.wait_for(lsn, 0)?;
    let progress = parent.view(lsn)?.require::<IngestProgress>(Key::Progress);
    if progress.map_err(ReadError::from)?.end != lsn || lsn < parent.origin.start_lsn {
        return Err(ApiError::conflict(format!("no record of branch {branch} ends at {lsn}")));
    }
    Ok(BranchOrigin { start_lsn: lsn, parent: Some(branch), ..parent.origin.clone() })
}
