//! What the HTTP API does to branches.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use flint_pg::PAGE_SIZE;
use flint_proto::pageserver_api::{AttachBranch, BranchPoint, PageUsage, Retention};
use flint_proto::{BranchId, TenantId};
use flint_service::{ApiError, ApiResult, Token};
use tokio::task::block_in_place;

use crate::branch::Branch;
use crate::branches::Branches;
use crate::error::ReadError;
use crate::fairness::{Tenant, Tenants};
use crate::first_state::FirstStates;
use crate::health::Health;
use crate::pages::Pages;
use crate::scrub::Scrubber;
use crate::state::IngestProgress;
use crate::store::{Extent, Key, Manifest, SealedBranch, encode};
use crate::stored_branch::{BranchOrigin, StoredBranch};
use crate::upload::Uploader;
use crate::upload_state::UploadState;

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
}

fn unavailable(error: anyhow::Error) -> ApiError {
    ApiError::unavailable(format!("{error:#}"))
}

impl Server {
    /// Finds a branch. If this server has nothing of its tenant, it looks in the object store, so
    /// that a server with an empty disk serves without the controller.
    pub async fn find(&self, tenant: TenantId, id: BranchId) -> ApiResult<Arc<Branch>> {
        if self.branches.get(id).is_none() && self.branches.of(tenant).is_empty() {
            let tenant = self.tenants.get(tenant);
            let state = &mut tenant.uploading.lock().await;
            if self.branches.of(tenant.id).is_empty() {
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
        if self.attached(tenant, id)?.is_none() {
            match request.parent {
                Some(point) => {
                    let missing = |_| ApiError::unavailable("its parent is not attached yet");
                    let parent = self.find(tenant, point.branch).await.map_err(missing)?;
                    let stored =
                        StoredBranch::new(block_in_place(|| origin_at(&parent, point))?, &request);
                    let attach = || self.uploader.attachments.attach(&shares, id, stored);
                    block_in_place(attach).map_err(ReadError::from)?;
                }
                None => self.attach_root(&shares, id, &request).await?,
            }
        }
        let other = || ApiError::conflict(format!("tenant {tenant} has another first branch"));
        let branch = self.attached(tenant, id)?.ok_or_else(other)?;
        if branch.origin.branch_point() != request.parent {
            return Err(ApiError::conflict(format!("branch {id} has another origin")));
        }
        block_in_place(|| branch.reattach(request)).map_err(ApiError::internal)?;
        Ok(branch)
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
            branch.wait_for(order.from, 0)?;
            branch.take_over(0, &order)?;
            branch.tenant.wants_merging.store(true, Relaxed);
            branch.tenant.store.snapshot().map(drop).map_err(ReadError::from)
        })?)
    }

    /// Deletes a branch here and in the object store. The call is safe to repeat.
    pub async fn delete(self: Arc<Self>, tenant: TenantId, id: BranchId) -> ApiResult<()> {
        let tenant = self.tenants.get(tenant);
        let _lock = tenant.changing.lock().await;
        tenant.deletions.fetch_add(1, Relaxed);
        let state = &mut tenant.uploading.lock().await;
        tenant.deletions.fetch_sub(1, Relaxed);
        self.uploader.refresh(&tenant, state).await.map_err(unavailable)?;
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
                self.uploader.attachments.detach(&branch).await.map_err(ApiError::internal)?;
            }
            if self.delete_extents(&tenant, state, id, is_last).await.map_err(unavailable)? {
                return Ok(());
            }
        }
    }

    /// Returns false if another server's manifest has come between.
    async fn delete_extents(
        &self,
        tenant: &Tenant,
        state: &mut UploadState,
        id: BranchId,
        is_last: bool,
    ) -> anyhow::Result<bool> {
        let mut manifest = Manifest::clone(&block_in_place(|| tenant.store.snapshot())?.manifest);
        let mut extents = manifest.branches.remove(&id).map(|it| it.extents);
        if is_last {
            for folder in [Manifest::folder(tenant.id), Extent::folder(tenant.id)] {
                self.uploader.objects().delete_folder(&folder).await?;
            }
            block_in_place(|| tenant.store.install(Arc::default(), None))?;
            extents
                .get_or_insert_default()
                .extend(state.leftovers.drain(..).flat_map(|it| it.extents));
        } else if extents.is_some() && !self.uploader.replace(tenant, state, manifest, None).await?
        {
            return Ok(false);
        }
        let own = extents.into_iter().flatten().filter(|extent| extent.owner == tenant.id);
        tenant.store.files.discard(own.collect()).await?;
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
