//! An attached branch: what ingest has reached, and the readers that wait for it.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use flint_pg::Lsn;
use flint_proto::BranchId;
use flint_proto::agent_api::Name;
use flint_proto::pageserver_api::{AttachBranch, BranchStatus, History, Retention};
use parking_lot::{Condvar, Mutex};
use tokio::sync::{Notify, watch};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::error::{ReadError, ReadResult};
use crate::fair_cache::AttachmentId;
use crate::fairness::Tenant;
use crate::state::Clock;
use crate::store::{Key, Manifest, Result, Space, StoreView};
use crate::stored_branch::{BranchOrigin, Facts, StoredBranch, Summary};
use crate::{kept, panics};

const WAIT_MAX: Duration = Duration::from_secs(10);
const LOOK_INTERVAL: Duration = Duration::from_millis(250);

/// For tests: a list of `WORK:BRANCH`, each of which makes that work panic on that branch.
static PANIC_IN: LazyLock<Option<String>> = LazyLock::new(|| std::env::var("FLINT_PANIC_IN").ok());

pub struct Branch {
    pub id: BranchId,
    pub attachment: AttachmentId,
    pub origin: BranchOrigin,
    pub tenant: Arc<Tenant>,
    pub attached_at: Instant,
    parent: Option<Arc<Branch>>,
    /// Whether the ancestors are known to have ingested all that this branch inherits.
    has_ancestors: AtomicBool,
    /// This lock is held while the branch is written to the catalog. The lock on `state` never is.
    stored: Mutex<StoredBranch>,
    tenant_name: Mutex<Option<Name>>,
    /// Tells ingest that the attachment has changed.
    reattached: watch::Sender<()>,
    state: Mutex<State>,
    changed: Condvar,
    /// Wakes ingest when an idle branch may have to be followed again, or a reader waits.
    demand: Notify,
    /// Says that the branch has skipped to another server's upload, so that its size is unknown.
    pub skipped: Notify,
    /// This token is cancelled when the branch is deleted, or its tenant is detached.
    pub removed: CancellationToken,
    /// The tasks that write to the branch, which its removal waits for.
    pub tasks: TaskTracker,
}

#[derive(Default)]
struct State {
    /// The store has every record up to here. It never moves backwards.
    ingested: Lsn,
    /// The relations' size at the attachment or the last skip, and their growth up to `ingested`.
    blocks_before: Option<i64>,
    blocks_added: i64,
    skips: u64,
    /// A crash would keep every record up to here. Invariant: `durable <= ingested`.
    durable: Lsn,
    uploaded: Lsn,
    extent_bytes: u64,
    facts: Option<Facts>,
    /// Ingest has hung up.
    is_resting: bool,
    /// The LSN and the extents' size in the catalog's summary.
    saved: Option<(Lsn, u64)>,
    /// History before this LSN has been removed, except for what retention needs.
    collected: Lsn,
    /// The highest LSN that a reader has waited for.
    wanted: Lsn,
    /// Invariant: no WAL up to `ingested` is of a later epoch, in memory or on disk.
    epoch: u64,
    /// Invariant: the store has all of this up to `ingested`. A crash can leave `ingested` before it.
    retention: Arc<Retention>,
    /// The time since which ingest has had no stream, or has failed to store it.
    failing_since: Option<Instant>,
    halted: Option<String>,
    closed: bool,
}

impl Branch {
    /// The tenant's store must know the branch. With a summary, the branch begins at rest.
    pub fn new(
        id: BranchId,
        stored: StoredBranch,
        parent: Option<Arc<Branch>>,
        tenant: Arc<Tenant>,
        summary: Option<Summary>,
    ) -> Result<Branch> {
        let ingested = match &summary {
            Some(summary) => summary.facts.lsn,
            None => tenant.store.end_of(id)?.unwrap_or_default().max(stored.origin.start_lsn),
        };
        let state = State {
            ingested,
            durable: ingested,
            uploaded: summary.as_ref().map_or(stored.origin.start_lsn, |it| it.facts.lsn),
            extent_bytes: summary.as_ref().map_or(0, |it| it.extent_bytes),
            blocks_before: summary.as_ref().map(|it| it.blocks as i64),
            facts: summary.as_ref().map(|it| it.facts.clone()),
            is_resting: summary.is_some(),
            saved: summary.map(|it| (it.facts.lsn, it.extent_bytes)),
            epoch: stored.epoch,
            retention: stored.retention.clone().into(),
            ..State::default()
        };
        let branch = Branch {
            id,
            attachment: AttachmentId::new(stored.origin.tenant),
            origin: stored.origin.clone(),
            tenant,
            attached_at: Instant::now(),
            has_ancestors: parent.is_none().into(),
            parent,
            state: Mutex::new(state),
            stored: Mutex::new(stored),
            tenant_name: Mutex::default(),
            reattached: watch::Sender::new(()),
            changed: Condvar::new(),
            demand: Notify::new(),
            skipped: Notify::new(),
            removed: CancellationToken::new(),
            tasks: TaskTracker::new(),
        };
        branch.tenant.store.if_open().inspect(|snapshot| branch.note_sealed(&snapshot.manifest));
        Ok(branch)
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
        // A branch that was removed meanwhile may have shown its parent's versions, or none.
        if self.removed.is_cancelled() {
            return Err(ReadError::Removed.into());
        }
        outcome.unwrap_or_else(|message| Err(ReadError::Panicked(message).into()))
    }

    /// Fails after a removal or a shutdown. Work whose length WAL decides calls it as it goes.
    pub fn check_open(&self) -> ReadResult<()> {
        if self.removed.is_cancelled() {
            return Err(ReadError::Removed);
        }
        if self.state.lock().closed { Err(ReadError::Closing) } else { Ok(()) }
    }

    /// Lists the branch and then its ancestors.
    pub fn lineage(&self) -> impl Iterator<Item = &Branch> {
        std::iter::successors(Some(self), |branch| branch.parent.as_deref())
    }

    /// After a crash or on an empty disk, an ancestor can be behind the point where its child begins.
    pub fn wait_for_ancestors(&self) -> ReadResult<()> {
        if !self.has_ancestors.load(Relaxed) {
            for (child, parent) in self.lineage().zip(self.lineage().skip(1)) {
                parent.wait_for(child.origin.start_lsn, 0)?;
            }
            self.has_ancestors.store(true, Relaxed);
        }
        Ok(())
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
    pub fn view(&self, lsn: Lsn) -> ReadResult<StoreView<'_>> {
        self.wait_for_ancestors()?;
        let view = self.tenant.store.view(self.id, lsn)?;
        if self.removed.is_cancelled() {
            return Err(ReadError::Removed);
        }
        self.check_retained(lsn).map(|()| view)
    }

    pub fn retention(&self) -> Arc<Retention> {
        self.state.lock().retention.clone()
    }

    pub fn uploaded(&self) -> Lsn {
        self.state.lock().uploaded
    }

    /// Looks in the store only if there has been more WAL, and never waits for the object store.
    pub fn facts(&self) -> ReadResult<Facts> {
        let (lsn, known) = (self.ingested(), self.state.lock().facts.clone());
        if let Some(facts) = known.filter(|it| it.lsn == lsn) {
            return Ok(facts);
        }
        if self.retention().has_only_points() {
            return Ok(Facts { lsn, last_commit: Lsn::ZERO, slots: Default::default() });
        }
        let is_whole =
            |(child, parent): (&Branch, &Branch)| parent.ingested() >= child.origin.start_lsn;
        if !self.has_ancestors.load(Relaxed)
            && !self.lineage().zip(self.lineage().skip(1)).all(is_whole)
        {
            return Err(ReadError::Busy("an ancestor of the branch is catching up".into()));
        }
        let view = &mut self.view(lsn)?;
        view.waits = false;
        let last_commit = view.require::<Clock>(Key::Clock)?.lsn;
        let facts = Facts { lsn, last_commit, slots: kept::restart_lsns(&self.origin, view)? };
        Ok(self.state.lock().facts.insert(facts).clone())
    }

    pub fn history(&self) -> ReadResult<History> {
        let Facts { lsn, last_commit, slots } = self.facts()?;
        let (uploaded_lsn, retention) = (self.uploaded(), (*self.retention()).clone());
        Ok(History { ingested_lsn: lsn, uploaded_lsn, last_commit, retention, slots })
    }

    /// Whether the branch has come to rest with all of it uploaded, and the catalog does not say so.
    pub fn has_new_summary(&self) -> bool {
        let state = self.state.lock();
        let is_settled = state.is_resting && state.uploaded == state.ingested;
        is_settled && state.saved != Some((state.ingested, state.extent_bytes))
    }

    pub fn save_summary(&self) -> ReadResult<()> {
        let (facts, blocks, _lock) = (self.facts()?, self.blocks(), self.stored.lock());
        let (lsn, uploaded, extent_bytes) = {
            let state = self.state.lock();
            (state.ingested, state.uploaded, state.extent_bytes)
        };
        if let Some(blocks) = blocks.filter(|_| facts.lsn == lsn && uploaded == lsn) {
            let summary = Summary { facts, blocks, extent_bytes };
            self.tenant.store.stores.catalog.put(Space::Summaries, self.id, &summary)?;
            self.state.lock().saved = Some((lsn, extent_bytes));
        }
        Ok(())
    }

    /// What the branch's own versions take in extents and in RocksDB.
    pub fn stored_bytes(&self) -> u64 {
        let recent = self.tenant.store.if_open().map_or(0, |it| it.recent_bytes(Some(self.id)));
        self.state.lock().extent_bytes + recent
    }

    /// Raises the epoch and narrows the retention. An epoch must be stored before any of its WAL is.
    pub fn take_over(&self, epoch: u64, retention: &Retention) -> Result<()> {
        self.store(|it| it.take_over(epoch, retention))
    }

    /// Notes what the store's manifest has of the branch. If another server has sealed more than
    /// this one has ingested, the branch skips to there. No batch may be written meanwhile.
    pub fn note_sealed(&self, manifest: &Manifest) {
        let Some(sealed) = manifest.branches.get(&self.id) else { return };
        let own = sealed.extents.iter().filter(|extent| extent.owner == self.origin.tenant);
        let bytes = own.map(|extent| extent.bytes).sum();
        self.change(|state| {
            (state.uploaded, state.extent_bytes) = (sealed.end, bytes);
            state.durable = state.durable.max(sealed.end);
            if state.ingested < sealed.end {
                (state.ingested, state.skips) = (sealed.end, state.skips + 1);
                (state.blocks_before, state.blocks_added) = (None, 0);
                self.skipped.notify_one();
            }
        });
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
            let lsn =
                if state.retention.has_only_points() { lsn } else { lsn.max(state.retention.from) };
            // The epoch is checked under the same lock as `ingested`. Otherwise a fenced primary
            // could be given its successor's pages.
            if epoch != 0 && epoch < state.epoch {
                return Err(ReadError::Fenced { yours: epoch, latest: state.epoch });
            }
            if self.removed.is_cancelled() {
                return Err(ReadError::Removed);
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

    /// The ingested LSN, the relations' growth up to there, and the number of skips before it.
    pub fn blocks_added(&self) -> (Lsn, i64, u64) {
        let state = self.state.lock();
        (state.ingested, state.blocks_added, state.skips)
    }

    pub fn note_blocks_before(&self, blocks: i64, skips: u64) {
        let mut state = self.state.lock();
        state.blocks_before = Some(blocks).filter(|_| skips == state.skips);
    }

    /// The size of all relations, once they have been added up.
    pub fn blocks(&self) -> Option<u64> {
        let state = self.state.lock();
        if state.retention.has_only_points() {
            return Some(0);
        }
        Some((state.blocks_before? + state.blocks_added).max(0) as u64)
    }

    pub fn note_durable(&self, lsn: Lsn) {
        let mut state = self.state.lock();
        state.durable = state.durable.max(lsn);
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

    pub fn is_resting(&self) -> bool {
        self.state.lock().is_resting
    }

    /// Notes that ingest has hung up, and returns when it must connect again.
    pub async fn rest(&self) {
        self.state.lock().is_resting = true;
        self.awaited().await;
        self.state.lock().is_resting = false;
    }

    pub async fn awaited(&self) {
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

    pub fn stored(&self) -> StoredBranch {
        self.stored.lock().clone()
    }

    pub fn attachment(&self) -> AttachBranch {
        let StoredBranch { safekeepers, idle, .. } = &*self.stored.lock();
        AttachBranch {
            safekeepers: safekeepers.clone(),
            parent: self.origin.branch_point(),
            idle: *idle,
            tenant_name: self.tenant_name.lock().clone(),
            generation: self.tenant.placement.load(Relaxed),
        }
    }

    pub fn reattach(&self, new: AttachBranch) -> Result<()> {
        let AttachBranch { safekeepers, idle, tenant_name, .. } = new;
        *self.tenant_name.lock() = tenant_name;
        self.store(|stored| (stored.safekeepers, stored.idle) = (safekeepers, idle))?;
        self.demand.notify_one();
        self.reattached.send_replace(());
        Ok(())
    }

    /// Returns once the branch's safekeepers do not include this one.
    pub async fn left(&self, safekeeper: &String) {
        let mut changes = self.reattached.subscribe();
        while self.stored.lock().safekeepers.contains(safekeeper) {
            changes.changed().await.ok();
        }
    }

    /// Ends all waits and all work on the branch. Nothing is written for it once `stopped` returns.
    pub fn stop(&self) {
        self.removed.cancel();
        self.close();
        self.tasks.close();
    }

    pub async fn stopped(&self) {
        self.tasks.wait().await;
        drop(self.stored.lock());
    }

    /// Removes the branch from the catalog. It must have stopped.
    pub fn forget(&self) -> Result<()> {
        self.tenant.store.stores.catalog.forget(self.id)
    }

    /// Changes the stored branch. Readers learn of the change only after it is written.
    fn store(&self, change: impl FnOnce(&mut StoredBranch)) -> Result<()> {
        let mut stored = self.stored.lock();
        let mut new = stored.clone();
        change(&mut new);
        if new != *stored && !self.removed.is_cancelled() {
            self.tenant.store.stores.catalog.put(Space::Attachments, self.id, &new)?;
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
