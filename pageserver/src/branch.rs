//! An attached branch: what ingest has reached, and the readers that wait for it.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use bytes::Bytes;
use flint_pg::Lsn;
use flint_proto::agent_api::Name;
use flint_proto::pageserver_api::{AttachBranch, BranchPoint, BranchStatus, History, Retention};
use flint_proto::{BranchId, TenantId};
use parking_lot::{Condvar, Mutex};
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::changes::ChangeTracker;
use crate::error::{ReadError, ReadResult};
use crate::fairness::Tenant;
use crate::panics;
use crate::store::{Result, Store, StoreView};
use crate::stored_bytes::StoredBytes;

const WAIT_MAX: Duration = Duration::from_secs(10);
const LOOK_INTERVAL: Duration = Duration::from_millis(250);

/// For tests: a list of `WORK:BRANCH`, each of which makes that work panic on that branch.
static PANIC_IN: LazyLock<Option<String>> = LazyLock::new(|| std::env::var("FLINT_PANIC_IN").ok());

/// What never changes about a branch.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct BranchOrigin {
    pub tenant: TenantId,
    pub system_id: u64,
    /// The end of the first state, or where the branch leaves its parent.
    pub start_lsn: Lsn,
    /// The first state's `pg_control`, which supplies the fields that no record changes.
    pub control_file: Bytes,
    pub parent: Option<BranchId>,
}

/// What is stored of a branch besides its history. It is written after the
/// whole first state, so a branch that has one is complete.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct StoredBranch {
    pub origin: BranchOrigin,
    pub safekeepers: Vec<String>,
    pub idle: bool,
    pub epoch: u64,
    pub retention: Retention,
}

/// Identifies a branch in the caches. A branch that is deleted and attached again gets a new id,
/// since its ingest starts over and [`ChangeTracker`] then knows nothing of what was cached.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct AttachmentId {
    pub tenant: TenantId,
    pub number: u64,
}

impl AttachmentId {
    pub fn new(tenant: TenantId) -> AttachmentId {
        static ATTACHMENTS: AtomicU64 = AtomicU64::new(0);
        AttachmentId { tenant, number: ATTACHMENTS.fetch_add(1, Ordering::Relaxed) }
    }
}

pub struct Branch {
    pub id: BranchId,
    pub attachment: AttachmentId,
    pub origin: BranchOrigin,
    pub tenant: Arc<Tenant>,
    pub attached_at: Instant,
    pub changes: ChangeTracker,
    pub stored_bytes: StoredBytes,
    parent: Option<Arc<Branch>>,
    /// This lock is held while the branch is written to the store. The lock on `state` never is.
    stored: Mutex<StoredBranch>,
    tenant_name: Mutex<Option<Name>>,
    state: Mutex<State>,
    changed: Condvar,
    /// Wakes ingest when an idle branch may have to be followed again, or a reader waits.
    demand: Notify,
    /// This token is cancelled when the branch is deleted.
    pub deleted: CancellationToken,
    /// The tasks that write to the branch, which its deletion waits for.
    pub tasks: TaskTracker,
}

#[derive(Default)]
struct State {
    /// The store has every record up to here. It never moves backwards.
    ingested: Lsn,
    /// How much the relations have grown from the branch's attachment up to `ingested`.
    blocks_added: i64,
    blocks_at_attach: Option<i64>,
    /// A crash would keep every record up to here. Invariant: `durable <= ingested`.
    durable: Lsn,
    uploaded: Lsn,
    /// History before this LSN has been removed, except for what retention needs.
    collected: Lsn,
    /// The highest LSN that a reader has waited for.
    wanted: Lsn,
    /// Invariant: no WAL up to `ingested` is of a later epoch, in memory or on disk.
    epoch: u64,
    /// Invariant: the retained history begins at or before `ingested`, and the store has all of it.
    retention: Arc<Retention>,
    /// The time since which ingest has had no stream, or has failed to store it.
    failing_since: Option<Instant>,
    halted: Option<String>,
    closed: bool,
}

impl BranchOrigin {
    pub fn branch_point(&self) -> Option<BranchPoint> {
        self.parent.map(|branch| BranchPoint { branch, lsn: self.start_lsn })
    }
}

impl Branch {
    pub fn new(
        id: BranchId,
        stored: StoredBranch,
        parent: Option<Arc<Branch>>,
        tenant: Arc<Tenant>,
        ingested: Lsn,
    ) -> Branch {
        Branch {
            id,
            attachment: AttachmentId::new(stored.origin.tenant),
            origin: stored.origin.clone(),
            tenant,
            attached_at: Instant::now(),
            changes: ChangeTracker::new(ingested),
            stored_bytes: StoredBytes::default(),
            parent,
            state: Mutex::new(State {
                ingested,
                durable: ingested,
                epoch: stored.epoch,
                retention: stored.retention.clone().into(),
                ..State::default()
            }),
            stored: Mutex::new(stored),
            tenant_name: Mutex::default(),
            changed: Condvar::new(),
            demand: Notify::new(),
            deleted: CancellationToken::new(),
            tasks: TaskTracker::new(),
        }
    }

    /// Runs work on this branch's data, and turns a panic in it into an error.
    pub fn contain<T, E: From<ReadError>>(
        &self,
        name: &str,
        work: impl FnOnce() -> Result<T, E>,
    ) -> Result<T, E> {
        let outcome = panics::contain(|| {
            if PANIC_IN.as_ref().is_some_and(|list| list.contains(&format!("{name}:{}", self.id))) {
                panic!("FLINT_PANIC_IN asks for a panic in {name}");
            }
            work()
        });
        outcome.unwrap_or_else(|message| Err(ReadError::Panicked(message).into()))
    }

    /// Fails after a deletion or a shutdown. Work whose length depends on WAL calls this as it goes.
    pub fn check_open(&self) -> ReadResult<()> {
        if self.deleted.is_cancelled() {
            return Err(ReadError::Deleted);
        }
        if self.state.lock().closed { Err(ReadError::Closing) } else { Ok(()) }
    }

    /// The branch that keeps the state at `lsn`: this one, an ancestor, or else the root.
    pub fn owner_of(&self, lsn: Lsn) -> &Branch {
        let mut owner = self;
        while let Some(parent) = owner.parent.as_deref().filter(|_| lsn <= owner.origin.start_lsn) {
            owner = parent;
        }
        owner
    }

    pub fn check_retained(&self, lsn: Lsn) -> ReadResult<()> {
        match self.owner_of(lsn).retention().has(lsn) {
            true => Ok(()),
            false => Err(ReadError::BeforeHistory { lsn, start: self.retention().from }),
        }
    }

    /// Opens a view at an LSN that has been ingested. The check comes second: if the LSN is
    /// retained then, nothing that it needs had been removed when the view was made.
    pub fn view<'a>(&self, store: &'a Store, lsn: Lsn) -> ReadResult<StoreView<'a>> {
        let view = store.view(self.id, lsn);
        self.check_retained(lsn).map(|()| view)
    }

    pub fn retention(&self) -> Arc<Retention> {
        self.state.lock().retention.clone()
    }

    /// The branch's history without its slots, which are in the store.
    pub fn history(&self) -> History {
        let state = self.state.lock();
        History {
            ingested_lsn: state.ingested,
            uploaded_lsn: state.uploaded,
            retention: (*state.retention).clone(),
            slots: Default::default(),
        }
    }

    /// `order` must begin at an LSN that has been ingested.
    pub fn narrow_retention(&self, store: &Store, order: &Retention) -> Result<()> {
        self.store(store, |stored| stored.retention = stored.retention.narrowed(order))
    }

    pub fn status(&self) -> BranchStatus {
        let state = self.state.lock();
        let (ingested_lsn, durable_lsn) = (state.ingested, state.durable);
        BranchStatus { ingested_lsn, durable_lsn, halted: state.halted.clone() }
    }

    pub fn ingested(&self) -> Lsn {
        self.state.lock().ingested
    }

    /// Returns the ingested LSN once that is at least `lsn`. `epoch` is the
    /// asking primary's, or 0.
    pub fn wait_for(&self, lsn: Lsn, epoch: u64) -> ReadResult<Lsn> {
        self.wait_unless(lsn, epoch, || false)
    }

    /// Works like [`wait_for`](Self::wait_for), and also gives up once nobody wants the answer.
    pub fn wait_unless(
        &self,
        lsn: Lsn,
        epoch: u64,
        is_abandoned: impl Fn() -> bool,
    ) -> ReadResult<Lsn> {
        let mut deadline = None;
        let mut state = self.state.lock();
        loop {
            // The epoch is checked under the same lock as `ingested`. Otherwise a fenced primary
            // could be given its successor's pages.
            if epoch != 0 && epoch < state.epoch {
                return Err(ReadError::Fenced { yours: epoch, latest: state.epoch });
            }
            if self.deleted.is_cancelled() {
                return Err(ReadError::Deleted);
            }
            if state.ingested >= lsn {
                return Ok(state.ingested);
            }
            if let Some(reason) = &state.halted {
                return Err(ReadError::Halted { ingested: state.ingested, reason: reason.clone() });
            }
            if state.closed {
                return Err(ReadError::Closing);
            }
            if lsn > state.wanted {
                state.wanted = lsn;
                self.demand.notify_one();
            }
            let deadline = *deadline.get_or_insert_with(|| Instant::now() + WAIT_MAX);
            if Instant::now() >= deadline || is_abandoned() {
                return Err(ReadError::Behind { wanted: lsn, ingested: state.ingested });
            }
            self.changed.wait_for(&mut state, LOOK_INTERVAL);
        }
    }

    /// Lets readers see the branch up to `lsn`. The store must have everything up to there.
    pub fn advance(&self, lsn: Lsn, blocks_added: i64) {
        self.change(|state| {
            assert!(state.ingested <= lsn);
            (state.ingested, state.blocks_added) = (lsn, blocks_added);
        });
    }

    /// The ingested LSN, and how much the relations have grown from the attachment up to there.
    pub fn blocks_added(&self) -> (Lsn, i64) {
        let state = self.state.lock();
        (state.ingested, state.blocks_added)
    }

    pub fn note_blocks_at_attach(&self, blocks: i64) {
        self.state.lock().blocks_at_attach = Some(blocks);
    }

    /// The size of all relations, once they have been added up.
    pub fn blocks(&self) -> Option<u64> {
        let state = self.state.lock();
        Some((state.blocks_at_attach? + state.blocks_added).max(0) as u64)
    }

    pub fn note_durable(&self, lsn: Lsn) {
        let mut state = self.state.lock();
        state.durable = state.durable.max(lsn);
    }

    pub fn note_uploaded(&self, lsn: Lsn) {
        self.state.lock().uploaded = lsn;
    }

    pub fn collected(&self) -> Lsn {
        self.state.lock().collected
    }

    pub fn note_collected(&self, lsn: Lsn) {
        self.state.lock().collected = lsn;
    }

    /// Whether ingest may disconnect, because nobody needs more of the branch's WAL.
    pub fn may_rest(&self) -> bool {
        let idle = self.stored.lock().idle;
        let state = self.state.lock();
        idle && state.wanted <= state.ingested
    }

    pub async fn rest(&self) {
        while self.may_rest() {
            self.demand.notified().await;
        }
    }

    /// Lets WAL gather for a while, unless a reader waits for it.
    pub async fn linger(&self, time: Duration) {
        let is_awaited = || {
            let state = self.state.lock();
            state.wanted > state.ingested
        };
        let awaited = async {
            while !is_awaited() {
                self.demand.notified().await;
            }
        };
        tokio::time::timeout(time, awaited).await.ok();
    }

    pub fn note_ingest(&self, works: bool) {
        let mut state = self.state.lock();
        state.failing_since = (!works).then(|| state.failing_since.unwrap_or_else(Instant::now));
    }

    pub fn failing_for(&self) -> Duration {
        self.state.lock().failing_since.map(|since| since.elapsed()).unwrap_or_default()
    }

    pub fn halt(&self, reason: String) {
        self.change(|state| state.halted = Some(reason));
    }

    /// Ends all waits, for shutdown.
    pub fn close(&self) {
        self.change(|state| state.closed = true);
    }

    /// Stores `epoch`, which must be done before any of its WAL is written. The store keeps writes
    /// in order across a crash, so the epoch is then never lost while that WAL is kept.
    pub fn raise_epoch(&self, store: &Store, epoch: u64) -> Result<()> {
        self.store(store, |stored| stored.epoch = stored.epoch.max(epoch))
    }

    pub fn attachment(&self) -> AttachBranch {
        let StoredBranch { safekeepers, idle, .. } = &*self.stored.lock();
        AttachBranch {
            safekeepers: safekeepers.clone(),
            parent: self.origin.branch_point(),
            idle: *idle,
            tenant_name: self.tenant_name.lock().clone(),
        }
    }

    /// Updates the attachment. New safekeepers count from the next time that ingest connects.
    pub fn reattach(&self, store: &Store, new: AttachBranch) -> Result<()> {
        self.tenant_name.lock().clone_from(&new.tenant_name);
        let old = self.attachment();
        let has_moved = old.safekeepers != new.safekeepers;
        if old != new {
            let AttachBranch { safekeepers, idle, .. } = new;
            self.store(store, |stored| (stored.safekeepers, stored.idle) = (safekeepers, idle))?;
            self.demand.notify_one();
        }
        if has_moved { store.flush() } else { Ok(()) }
    }

    /// Changes the stored branch. Readers learn of the change only after it is written.
    fn store(&self, store: &Store, change: impl FnOnce(&mut StoredBranch)) -> Result<()> {
        let mut stored = self.stored.lock();
        let mut new = stored.clone();
        change(&mut new);
        if new != *stored {
            store.put_branch(self.id, &new)?;
            let retention = new.retention.clone().into();
            self.change(|state| (state.epoch, state.retention) = (new.epoch, retention));
            *stored = new;
        }
        Ok(())
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.state.lock());
        self.changed.notify_all();
    }
}
