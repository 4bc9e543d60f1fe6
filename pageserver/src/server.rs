//! The branches that are attached, and the tasks that work on them.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use flint_host::Space;
use flint_pg::Lsn;
use flint_proto::pageserver_api::{AttachBranch, BranchPoint, Retention};
use flint_proto::{BranchId, TenantId};
use flint_service::{ApiError, RepeatedErrorLog, Shutdown, Token};
use parking_lot::{Mutex, RwLock};
use tokio::sync::mpsc;
use tokio::task::block_in_place;
use tokio_util::task::task_tracker::{TaskTracker, TaskTrackerToken};

use crate::backup::Uploader;
use crate::branch::{Branch, Origin, StoredBranch};
use crate::first_state::FirstStates;
use crate::health::Health;
use crate::heap_hints::HeapHints;
use crate::ingest::{self, ImageWanted};
use crate::pages::Pages;
use crate::state::Progress;
use crate::store::{Key, Store, StoreError};

/// With the memtable's size, this bounds the WAL that a restart ingests again.
const FLUSH_INTERVAL: Duration = Duration::from_secs(30);
const IMAGES_WANTED_MAX: usize = 1024;

pub struct Server {
    pub id: u32,
    pub space: Space,
    pub health: Health,
    pub uploader: tokio::sync::Mutex<Uploader>,
    pub store: Arc<Store>,
    pub pages: Pages,
    pub heap_hints: HeapHints,
    pub first_states: FirstStates,
    pub token: Token,
    pub shutdown: Shutdown,
    /// Wishes that do not fit are dropped: a busy page is soon wished for again.
    pub images_wanted: mpsc::Sender<ImageWanted>,
    branches: RwLock<HashMap<BranchId, Arc<Branch>>>,
    /// Lets one call at a time change a tenant's branches, without holding up other tenants.
    attaching: Mutex<HashMap<TenantId, Weak<tokio::sync::Mutex<()>>>>,
    tasks: TaskTracker,
}

pub struct Parts {
    pub id: u32,
    pub space: Space,
    pub uploader: Uploader,
    pub store: Arc<Store>,
    pub pages: Pages,
    pub first_states: FirstStates,
    pub token: Token,
    pub shutdown: Shutdown,
}

impl Server {
    /// Resumes every branch in the store.
    pub fn start(parts: Parts, upload_interval: Duration) -> Result<Arc<Server>, StoreError> {
        let Parts { id, space, uploader, store, pages, first_states, token, shutdown } = parts;
        let (images_wanted, wishes) = mpsc::channel(IMAGES_WANTED_MAX);
        let server = Arc::new(Server {
            id,
            space,
            health: Health::default(),
            uploader: uploader.into(),
            store,
            pages,
            heap_hints: HeapHints::default(),
            first_states,
            token,
            shutdown,
            images_wanted,
            branches: RwLock::default(),
            attaching: Mutex::default(),
            tasks: TaskTracker::new(),
        });
        let mut waiting: Vec<(BranchId, StoredBranch)> = server.store.branches()?;
        while !waiting.is_empty() {
            let is_next = |(_, stored): &mut (_, StoredBranch)| {
                stored.origin.parent.is_none_or(|parent| server.has_branch(parent))
            };
            let next: Vec<_> = waiting.extract_if(.., is_next).collect();
            if next.is_empty() {
                return Err(StoreError::Damaged(format!("branch {} has no parent", waiting[0].0)));
            }
            next.into_iter().try_for_each(|(id, stored)| server.resume(id, stored).map(drop))?;
        }
        server.tasks.spawn(crate::collect::regularly(server.clone()));
        server.tasks.spawn(server.clone().flush_regularly());
        server.tasks.spawn(server.clone().make_images(wishes));
        server.tasks.spawn(crate::backup::upload_regularly(server.clone(), upload_interval));
        Ok(server)
    }

    pub fn branch(&self, tenant: TenantId, id: BranchId) -> Option<Arc<Branch>> {
        self.branch_by_id(id).filter(|branch| branch.origin.tenant == tenant)
    }

    pub fn branch_by_id(&self, id: BranchId) -> Option<Arc<Branch>> {
        self.branches.read().get(&id).cloned()
    }

    pub fn has_branch(&self, id: BranchId) -> bool {
        self.branches.read().contains_key(&id)
    }

    /// Where other branches leave this one.
    fn forks(&self, id: BranchId) -> Vec<Lsn> {
        let points = self.branches().into_iter().filter_map(|child| child.origin.branch_point());
        points.filter(|point| point.branch == id).map(|point| point.lsn).collect()
    }

    pub fn branches(&self) -> Vec<Arc<Branch>> {
        self.branches.read().values().cloned().collect()
    }

    pub async fn attach(
        self: Arc<Self>,
        tenant: TenantId,
        id: BranchId,
        request: AttachBranch,
    ) -> Result<Arc<Branch>, ApiError> {
        let _running = self.running();
        let _turn = self.turn(tenant).lock_owned().await;
        if let Some(branch) = self.attached(tenant, id)? {
            if branch.origin.branch_point() != request.parent {
                return Err(ApiError::conflict(format!("branch {id} has another origin")));
            }
            block_in_place(|| branch.reattach(&self.store, request)).map_err(ApiError::internal)?;
            return Ok(branch);
        }
        let origin = match request.parent {
            Some(point) => block_in_place(|| self.origin_at(tenant, point))?,
            None => self.first_states.load(tenant, &self.store, id).await?,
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

    fn origin_at(&self, tenant: TenantId, point: BranchPoint) -> Result<Origin, ApiError> {
        let BranchPoint { branch, lsn } = point;
        let parent = self.attached(tenant, branch)?;
        let parent =
            parent.ok_or_else(|| ApiError::unavailable("its parent is not attached yet"))?;
        parent.wait_for(lsn, 0)?;
        let progress = parent.view(&self.store, lsn)?.require::<Progress>(Key::Progress);
        if progress.map_err(ApiError::internal)?.end != lsn || lsn < parent.origin.start_lsn {
            return Err(ApiError::conflict(format!("no record of branch {branch} ends at {lsn}")));
        }
        Ok(Origin { start_lsn: lsn, parent: Some(branch), ..parent.origin.clone() })
    }

    /// Whatever the order says, the branches that are attached keep their points.
    pub async fn retain(&self, branch: &Branch, mut order: Retention) -> Result<(), ApiError> {
        let _turn = self.turn(branch.origin.tenant).lock_owned().await;
        order.points.extend(self.forks(branch.id));
        order.points.retain(|point| *point < order.from);
        block_in_place(|| {
            branch.wait_for(order.from, 0)?;
            branch.narrow_retention(&self.store, &order).map_err(ApiError::internal)
        })
    }

    /// Also removes what a load that failed has left of the branch. Safe to repeat.
    pub async fn delete(self: Arc<Self>, tenant: TenantId, id: BranchId) -> Result<(), ApiError> {
        let _running = self.running();
        let _turn = self.turn(tenant).lock_owned().await;
        if let Some(branch) = self.attached(tenant, id)? {
            if !self.forks(id).is_empty() {
                return Err(ApiError::conflict(format!("branch {id} has branches of its own")));
            }
            self.branches.write().remove(&id);
            branch.deleted.cancel();
            branch.close();
            branch.tasks.close();
            branch.tasks.wait().await;
            tracing::info!(branch = %id, "deleted");
        }
        block_in_place(|| self.store.delete_branch(id)).map_err(ApiError::internal)
    }

    fn attached(&self, tenant: TenantId, id: BranchId) -> Result<Option<Arc<Branch>>, ApiError> {
        match self.branches.read().get(&id) {
            Some(branch) if branch.origin.tenant != tenant => {
                Err(ApiError::conflict(format!("branch {id} belongs to another tenant")))
            }
            found => Ok(found.cloned()),
        }
    }

    fn turn(&self, id: TenantId) -> Arc<tokio::sync::Mutex<()>> {
        let mut attaching = self.attaching.lock();
        attaching.retain(|_, turn| turn.strong_count() > 0);
        let turn = attaching.get(&id).and_then(Weak::upgrade).unwrap_or_default();
        attaching.insert(id, Arc::downgrade(&turn));
        turn
    }

    fn resume(
        self: &Arc<Self>,
        id: BranchId,
        stored: StoredBranch,
    ) -> Result<Arc<Branch>, StoreError> {
        let parent = stored.origin.branch_point().map(|point| {
            self.store.link(id, point);
            self.branches.read()[&point.branch].clone()
        });
        let progress: Progress = self.store.view(id, Lsn::MAX).require(Key::Progress)?;
        tracing::info!(branch = %id, "attached at {}", progress.end);
        let branch = Arc::new(Branch::new(id, stored, parent, progress.end));
        self.branches.write().insert(id, branch.clone());
        self.tasks.spawn(branch.tasks.track_future(ingest::follow(self.clone(), branch.clone())));
        Ok(branch)
    }

    pub fn flush(&self) -> Result<(), StoreError> {
        let branches = self.branches();
        let ingested: Vec<_> = branches.iter().map(|branch| branch.ingested()).collect();
        self.store.flush()?;
        branches.iter().zip(ingested).for_each(|(branch, lsn)| branch.note_durable(lsn));
        Ok(())
    }

    async fn flush_regularly(self: Arc<Self>) {
        let mut error_log = RepeatedErrorLog::new("flush the page store");
        while self.shutdown.run_until_cancelled(tokio::time::sleep(FLUSH_INTERVAL)).await.is_some()
        {
            error_log.note(block_in_place(|| self.flush()));
        }
    }

    /// Reads the pages that ingest picks, which leaves an image where the chain was long.
    async fn make_images(self: Arc<Self>, mut wishes: mpsc::Receiver<ImageWanted>) {
        while let Some(Some((branch, tag))) = self.shutdown.run_until_cancelled(wishes.recv()).await
        {
            let read = block_in_place(|| {
                let view = &mut branch.view(&self.store, branch.ingested())?;
                self.pages.read(&branch, view, tag.rel, tag.fork, tag.block..tag.block + 1)
            });
            // The relation may be gone. Any other failure is reported to whoever needs the page.
            if let Err(error) = read {
                tracing::debug!(branch = %branch.id, "made no image of {tag}: {error}");
            }
        }
    }

    /// While this is held, [`stop`](Self::stop) waits.
    pub fn running(&self) -> TaskTrackerToken {
        self.tasks.token()
    }

    /// Ends the waits of all readers.
    pub fn close_branches(&self) {
        self.branches.read().values().for_each(|branch| branch.close());
    }

    /// Call after shutdown has begun.
    pub async fn stop(&self) -> Result<(), StoreError> {
        self.tasks.close();
        self.tasks.wait().await;
        block_in_place(|| self.store.flush())
    }
}
