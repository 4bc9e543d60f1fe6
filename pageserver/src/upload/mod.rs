//! Moving each tenant's recent versions to the object store, and keeping its extents in order.
//!
//! Each open tenant has rounds of its own, so that its trouble holds up no other's. A round seals
//! the oldest frozen generation, and then merges and removes extents. Each of those steps uploads
//! its extents, publishes a manifest, and only then changes what readers see.

mod draft;
mod publish;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::Result;
use flint_service::{RepeatedErrorLog, Shutdown};
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::task::block_in_place;

use self::draft::Draft;
use crate::attachments::Attachments;
use crate::fairness::{Tenant, in_background};
use crate::health::Health;
use crate::pages::Pages;
use crate::store::{GENERATIONS_MAX, Generation, Snapshot, TenantDeleted};
use crate::upload_state::UploadState;

const LOOK_INTERVAL: Duration = Duration::from_millis(100);
const ROUND_INTERVAL: Duration = Duration::from_secs(1);
const FAILURE_PAUSE_MAX: Duration = Duration::from_secs(5);
/// A generation with a sixth of the full size is sealed after this pause in its writes, so that the
/// end of a bulk load is soon as quick to scan as the rest.
const QUIET_TIME: Duration = Duration::from_millis(300);
const QUIET_SHARE: u64 = 6;
/// A store is closed, and replaced extents are deleted, after the upload interval or this time.
const IDLE_TIME_MAX: Duration = Duration::from_secs(60);
/// A generation is flushed at this age. One that is sealed sooner never has to go to the disk.
const FLUSH_AGE: Duration = Duration::from_secs(120);
const FLUSH_INTERVAL: Duration = Duration::from_secs(15);
/// The safekeepers can take this long to offload the WAL that another server's upload waits for.
const OFFLOAD_TIME: Duration = Duration::from_secs(30);
/// A tenant's deletion reaches its servers within this many rounds after the object store.
const DELETION_ROUNDS: u32 = 16;

pub struct Uploader {
    pub server_id: u32,
    pub interval: Duration,
    pub attachments: Arc<Attachments>,
    pub pages: Arc<Pages>,
    pub health: Arc<Health>,
    pub shutdown: Shutdown,
    pub error_log: Mutex<RepeatedErrorLog>,
}

fn first_frozen(snapshot: &Snapshot) -> Option<Arc<Generation>> {
    snapshot.generations.first().filter(|it| it.is_frozen.load(Relaxed)).cloned()
}

impl Uploader {
    pub async fn run(self: Arc<Self>) {
        let Attachments { tenants, tasks, .. } = &*self.attachments;
        while self.shutdown.run_until_cancelled(tokio::time::sleep(LOOK_INTERVAL)).await.is_some() {
            let mut generations = Vec::new();
            for tenant in tenants.open() {
                let Some(snapshot) = tenant.store.if_open() else { continue };
                generations.extend(snapshot.generations.iter().cloned());
                let last = snapshot.generations.last().filter(|it| self.is_ripe(it));
                let ripe = last.filter(|_| snapshot.generations.len() < GENERATIONS_MAX);
                ripe.inspect(|generation| block_in_place(|| tenant.store.freeze(generation)));
                if let Ok(mut state) = tenant.uploading.clone().try_lock_owned()
                    && (state.next_look < Some(Instant::now()) || ripe.is_some())
                {
                    let uploader = self.clone();
                    tasks.spawn(async move { uploader.round(&tenant, &mut state).await });
                }
            }
            tenants.stores.bound_memory(&generations);
        }
    }

    fn is_ripe(&self, generation: &Generation) -> bool {
        let (bytes, full) = (generation.bytes(None), self.attachments.tenants.stores.seal_bytes);
        !generation.is_frozen.load(Relaxed)
            && (bytes >= full
                || bytes >= full / QUIET_SHARE && generation.written_at().elapsed() > QUIET_TIME
                || generation.began_at.elapsed() >= self.interval)
    }

    async fn round(&self, tenant: &Tenant, state: &mut UploadState) {
        let outcome = self.shutdown.run_until_cancelled(self.work(tenant, state, false)).await;
        let pause = match outcome {
            Some(Ok(pause)) => {
                state.failures = 0;
                pause
            }
            Some(Err(error))
                if tenant.deletions.load(Relaxed) == 0 && !self.shutdown.is_cancelled() =>
            {
                if !error.is::<TenantDeleted>() || state.failures > DELETION_ROUNDS {
                    self.error_log.lock().failed(format_args!("tenant {}: {error:#}", tenant.id));
                }
                state.failures += 1;
                FAILURE_PAUSE_MAX.min(ROUND_INTERVAL / 2 * state.failures)
            }
            _ => ROUND_INTERVAL,
        };
        tenant.store.is_stalled.store(state.failures > 0 || state.followed_at.is_some(), Relaxed);
        state.next_look = Some(Instant::now() + pause);
        self.tidy(tenant, state).await;
    }

    /// Returns the pause before the next round. Unless `is_urgent`, it leaves the work to another
    /// server that has been doing it.
    async fn work(
        &self,
        tenant: &Tenant,
        state: &mut UploadState,
        is_urgent: bool,
    ) -> Result<Duration> {
        let store = &tenant.store;
        let Some(has_frozen) = store.if_open().map(|it| first_frozen(&it).is_some()) else {
            return Ok(ROUND_INTERVAL);
        };
        // A refresh would attach a tenant again that has just been detached.
        if self.attachments.branches.of(tenant.id).is_empty() {
            store.files.is_stale.store(false, Relaxed);
            tenant.wants_merging.store(false, Relaxed);
            return Ok(ROUND_INTERVAL);
        }
        if !has_frozen && !tenant.wants_merging.load(Relaxed) && !store.files.is_stale.load(Relaxed)
        {
            return Ok(ROUND_INTERVAL);
        }
        self.refresh(tenant, state).await?;
        if tenant.has_new_peers.swap(false, Relaxed) {
            state.followed_at = None;
        }
        let snapshot = block_in_place(|| store.snapshot())?;
        let (frozen, count) = (first_frozen(&snapshot), snapshot.generations.len());
        drop(snapshot);
        let follows = !is_urgent
            && store.can_wait()
            && state.followed_at.is_some_and(|at| at.elapsed() < 2 * self.interval + OFFLOAD_TIME);
        let wait_for_other =
            if count > 2 { LOOK_INTERVAL } else { self.interval.min(IDLE_TIME_MAX) / 8 };
        if let Some(generation) = frozen {
            if follows {
                return Ok(wait_for_other);
            }
            let draft = self.draft(tenant, |draft| draft.seal(&generation)).await;
            if draft.as_ref().is_err_and(|it| it.is_rocksdb_damaged()) && generation.condemn() {
                self.health.ask_for_restart(format!("tenant {}'s RocksDB is damaged", tenant.id));
            }
            self.publish(tenant, state, draft?, Some(&generation)).await?;
        }

        tenant.wants_merging.store(false, Relaxed);
        let branches = self.attachments.branches.of(tenant.id);
        let cutoffs = Vec::from_iter(branches.iter().map(|it| (it.id, it.retention().from)));
        let merged = async {
            let draft = self.draft(tenant, |draft| draft.merge(!follows)).await?;
            let is_complete = draft.is_complete && !(follows && draft.is_changed);
            let is_published =
                !draft.is_changed || !follows && self.publish(tenant, state, draft, None).await?;
            anyhow::Ok(is_complete && is_published)
        };
        match merged.await.inspect_err(|_| tenant.wants_merging.store(true, Relaxed))? {
            true => state.note_collected(cutoffs),
            false => tenant.wants_merging.store(true, Relaxed),
        }
        let has_more = tenant.wants_merging.load(Relaxed)
            || store.if_open().is_some_and(|it| first_frozen(&it).is_some());
        Ok(if !has_more {
            ROUND_INTERVAL
        } else if follows {
            wait_for_other
        } else {
            Duration::ZERO
        })
    }

    /// Deletes replaced extents, saves what the next start needs, and closes an idle store.
    async fn tidy(&self, tenant: &Tenant, state: &mut UploadState) {
        let (branches, idle_time) = (&self.attachments.branches, self.interval.min(IDLE_TIME_MAX));
        while let Some(leftover) = state.next_leftover(idle_time) {
            let discard = tenant.store.files.discard(leftover.extents);
            self.shutdown.run_until_cancelled(discard).await;
            for (id, lsn) in leftover.collected {
                branches.get(id).inspect(|branch| branch.note_collected(lsn));
            }
        }
        for branch in branches.of(tenant.id).iter().filter(|it| it.has_new_summary()) {
            if let Err(error) =
                block_in_place(|| branch.contain("summary", || branch.save_summary()))
            {
                tracing::debug!(branch = %branch.id, "its summary is not saved yet: {error}");
            }
        }
        if tenant.store.was_used.swap(false, Relaxed) {
            state.used_at = Some(Instant::now());
        }
        let is_idle = state.used_at.is_none_or(|at| at.elapsed() > idle_time);
        if is_idle && state.leftovers.is_empty() {
            block_in_place(|| tenant.store.close(|| tenant.wants_merging.load(Relaxed)));
        }
    }

    /// Returns once the object store has all that was ingested before the call, or has all that it
    /// can take.
    pub async fn upload_all(self: &Arc<Self>) -> Result<()> {
        let upload = |tenant: Arc<Tenant>| {
            let uploader = self.clone();
            self.attachments.tasks.spawn(async move {
                let upload = uploader.shutdown.run_until_cancelled(uploader.upload(&tenant)).await;
                upload.unwrap_or_else(|| Err(anyhow::anyhow!("the page server is shutting down")))
            })
        };
        let uploads = self.attachments.tenants.open().into_iter().map(upload);
        join_all(uploads).await.into_iter().try_for_each(|outcome| outcome?)
    }

    async fn upload(&self, tenant: &Tenant) -> Result<()> {
        let store = &tenant.store;
        let last = || store.if_open().and_then(|it| it.generations.last().cloned());
        let Some(last) = last() else { return Ok(()) };
        block_in_place(|| store.freeze(&last));
        let is_left = || {
            store.if_open().is_some_and(|it| it.generations.iter().any(|it| Arc::ptr_eq(it, &last)))
        };
        let (mut state, mut outcome) = (tenant.uploading.lock().await, Ok(()));
        while outcome.is_ok() && is_left() {
            outcome = self.work(tenant, &mut state, true).await.map(drop);
        }
        outcome.inspect_err(|_| drop(block_in_place(|| self.attachments.branches.flush(tenant))))
    }

    /// Flushes every store now and then, and returns at shutdown.
    pub async fn flush_regularly(self: Arc<Self>) {
        let mut error_log = RepeatedErrorLog::new("flush the page store");
        while self.shutdown.run_until_cancelled(tokio::time::sleep(FLUSH_INTERVAL)).await.is_some()
        {
            error_log.note(self.flush_all(FLUSH_AGE));
        }
    }

    /// Flushes the stores that have a generation of at least this age.
    pub fn flush_all(&self, age: Duration) -> Result<()> {
        let Attachments { tenants, branches, .. } = &*self.attachments;
        let flush = |tenant: &Arc<Tenant>| block_in_place(|| branches.flush(tenant));
        let is_old = |it: &Arc<Generation>| it.began_at.elapsed() >= age;
        let is_due = |it: &&Arc<Tenant>| {
            it.store.if_open().is_some_and(|it| it.generations.iter().any(is_old))
        };
        Ok(tenants.open().iter().filter(is_due).map(flush).fold(Ok(()), Result::and)?)
    }

    /// Runs work that makes extents, in turn with other tenants' such work.
    async fn draft(
        &self,
        tenant: &Tenant,
        work: impl FnOnce(&mut draft::Drafting<'_>) -> crate::error::ReadResult<()> + Send,
    ) -> crate::error::ReadResult<Draft> {
        static WRITERS: tokio::sync::Semaphore = tokio::sync::Semaphore::const_new(4);
        let _turn = WRITERS.acquire().await;
        let is_interrupted = || self.shutdown.is_cancelled() || tenant.deletions.load(Relaxed) > 0;
        let branches = self.attachments.branches.of(tenant.id);
        in_background(|| draft::make(tenant, branches, &self.pages, &is_interrupted, work))
    }
}
