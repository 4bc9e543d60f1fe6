//! Attaching and deleting branches, and the other state that the HTTP API works on.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use flint_pg::{Lsn, PAGE_SIZE};
use flint_proto::pageserver_api::{AttachBranch, BranchPoint, PageUsage, Retention};
use flint_proto::{BranchId, TenantId};
use flint_service::{ApiError, ApiResult, RepeatedErrorLog, Shutdown, Token};
use tokio::task::block_in_place;
use tokio_util::task::TaskTracker;

use crate::backup::Uploader;
use crate::branch::{Branch, BranchOrigin, StoredBranch};
use crate::branches::Branches;
use crate::fairness::Tenants;
use crate::first_state::FirstStates;
use crate::health::Health;
use crate::ingest::Ingest;
use crate::pages::Pages;
use crate::state::IngestProgress;
use crate::store::{Key, Store, StoreError};

/// With the memtable's size, this bounds the WAL that a restart ingests again.
const FLUSH_INTERVAL: Duration = Duration::from_secs(30);
/// A call for usage waits for the sizes of the branches that were attached this recently.
const SUM_WAIT: Duration = Duration::from_secs(1);

pub struct Server {
    pub token: Token,
    pub store: Arc<Store>,
    pub pages: Arc<Pages>,
    pub branches: Arc<Branches>,
    pub tenants: Arc<Tenants>,
    pub health: Arc<Health>,
    pub ingest: Arc<Ingest>,
    pub uploader: Arc<tokio::sync::Mutex<Uploader>>,
    pub first_states: FirstStates,
    /// The work that must end before the store's last flush.
    pub tasks: TaskTracker,
}

impl Server {
    /// Resumes every branch in the store, parents first.
    pub fn resume_all(&self) -> Result<(), StoreError> {
        let mut waiting: Vec<(BranchId, StoredBranch)> = self.store.branches()?;
        while !waiting.is_empty() {
            let is_next = |(_, stored): &mut (_, StoredBranch)| {
                stored.origin.parent.is_none_or(|parent| self.branches.get(parent).is_some())
            };
            let next: Vec<_> = waiting.extract_if(.., is_next).collect();
            if next.is_empty() {
                return Err(StoreError::Damaged(format!("branch {} has no parent", waiting[0].0)));
            }
            next.into_iter().try_for_each(|(id, stored)| self.resume(id, stored).map(drop))?;
        }
        Ok(())
    }

    pub async fn attach(
        self: Arc<Self>,
        tenant: TenantId,
        id: BranchId,
        request: AttachBranch,
    ) -> ApiResult<Arc<Branch>> {
        let shares = self.tenants.get(tenant);
        let _lock = shares.changing.lock().await;
        if let Some(branch) = self.attached(tenant, id)? {
            if branch.origin.branch_point() != request.parent {
                return Err(ApiError::conflict(format!("branch {id} has another origin")));
            }
            block_in_place(|| branch.reattach(&self.store, request)).map_err(ApiError::internal)?;
            return Ok(branch);
        }
        let origin = match request.parent {
            Some(point) => block_in_place(|| self.origin_at(tenant, point))?,
            None => self.first_states.load(&shares, &self.store, id).await?,
        };
        let AttachBranch { safekeepers, idle, .. } = request.clone();
        let retention = Retention { from: origin.start_lsn, ..Retention::default() };
        let stored = StoredBranch { origin, safekeepers, idle, epoch: 0, retention };
        block_in_place(|| {
            self.store.put_branch(id, &stored)?;
            self.store.flush()?;
            let branch = self.resume(id, stored)?;
            branch.reattach(&self.store, request).map(|()| branch)
        })
        .map_err(ApiError::internal)
    }

    fn origin_at(&self, tenant: TenantId, point: BranchPoint) -> ApiResult<BranchOrigin> {
        let BranchPoint { branch, lsn } = point;
        let missing = || ApiError::unavailable("its parent is not attached yet");
        let parent = self.attached(tenant, branch)?.ok_or_else(missing)?;
        parent.wait_for(lsn, 0)?;
        let progress = parent.view(&self.store, lsn)?.require::<IngestProgress>(Key::Progress);
        if progress.map_err(ApiError::internal)?.end != lsn || lsn < parent.origin.start_lsn {
            return Err(ApiError::conflict(format!("no record of branch {branch} ends at {lsn}")));
        }
        Ok(BranchOrigin { start_lsn: lsn, parent: Some(branch), ..parent.origin.clone() })
    }

    /// Narrows a branch's history. Its attached children keep their LSNs, whatever `order` says.
    pub async fn retain(&self, branch: &Branch, mut order: Retention) -> ApiResult<()> {
        let _lock = branch.tenant.changing.lock().await;
        order.points.extend(self.branches.forks(branch.id));
        order.points.retain(|point| *point < order.from);
        block_in_place(|| {
            branch.wait_for(order.from, 0)?;
            branch.narrow_retention(&self.store, &order).map_err(ApiError::internal)
        })
    }

    /// Deletes a branch, or what an interrupted load has left of one. The call is safe to repeat.
    pub async fn delete(self: Arc<Self>, tenant: TenantId, id: BranchId) -> ApiResult<()> {
        let shares = self.tenants.get(tenant);
        let _lock = shares.changing.lock().await;
        if let Some(branch) = self.attached(tenant, id)? {
            if !self.branches.forks(id).is_empty() {
                return Err(ApiError::conflict(format!("branch {id} has branches of its own")));
            }
            self.branches.remove(id);
            branch.deleted.cancel();
            branch.close();
            branch.tasks.close();
            branch.tasks.wait().await;
            tracing::info!(branch = %id, "deleted");
        }
        block_in_place(|| self.store.delete_branch(id)).map_err(ApiError::internal)
    }

    fn attached(&self, tenant: TenantId, id: BranchId) -> ApiResult<Option<Arc<Branch>>> {
        match self.branches.get(id) {
            Some(branch) if branch.origin.tenant != tenant => {
                Err(ApiError::conflict(format!("branch {id} belongs to another tenant")))
            }
            found => Ok(found),
        }
    }

    fn resume(&self, id: BranchId, stored: StoredBranch) -> Result<Arc<Branch>, StoreError> {
        let parent = stored.origin.branch_point().map(|point| {
            self.store.link(id, point);
            self.branches.get(point.branch).expect("a parent is attached first")
        });
        let progress: IngestProgress = self.store.view(id, Lsn::MAX).require(Key::Progress)?;
        tracing::info!(branch = %id, "attached at {}", progress.end);
        let tenant = self.tenants.get(stored.origin.tenant);
        let branch = Arc::new(Branch::new(id, stored, parent, tenant, progress.end));
        self.branches.insert(branch.clone());
        self.ingest.start(&branch, &self.tasks);
        Ok(branch)
    }

    /// Leaves out a branch whose relations take long to add up, until they are.
    pub async fn usage(&self) -> HashMap<BranchId, PageUsage> {
        let branches = self.branches.all();
        let is_due =
            |it: &Arc<Branch>| it.blocks().is_none() && it.attached_at.elapsed() < SUM_WAIT;
        while branches.iter().any(is_due) {
            tokio::time::sleep(SUM_WAIT / 100).await;
        }
        let flush = self.store.flush_state();
        let usage = |branch: &Arc<Branch>| {
            let logical_bytes = branch.blocks()?.saturating_mul(PAGE_SIZE as u64);
            let stored_bytes = branch.stored_bytes.measure(&self.store, flush, branch.id);
            Some((branch.id, PageUsage { stored_bytes, logical_bytes }))
        };
        block_in_place(|| branches.iter().filter_map(usage).collect())
    }

    pub async fn flush_regularly(self: Arc<Self>, shutdown: Shutdown) {
        let mut error_log = RepeatedErrorLog::new("flush the page store");
        while shutdown.run_until_cancelled(tokio::time::sleep(FLUSH_INTERVAL)).await.is_some() {
            error_log.note(block_in_place(|| self.branches.flush(&self.store)));
        }
    }

    /// Waits for the tasks and flushes the store. Shutdown must have begun.
    pub async fn stop(&self) -> Result<(), StoreError> {
        self.tasks.close();
        self.tasks.wait().await;
        block_in_place(|| self.store.flush())
    }
}
