//! Publishing a tenant's next manifest, and learning of those that other servers have published.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use flint_objects::Objects;
use flint_proto::BranchId;
use flint_proto::safekeeper_api::Tail;
use tokio::task::block_in_place;

use super::Uploader;
use super::draft::Draft;
use crate::fairness::Tenant;
use crate::store::{Chunk, Generation, Manifest};
use crate::upload_state::UploadState;
use crate::warm;

/// The safekeepers offload at least once a minute.
const WAL_WAIT: Duration = Duration::from_secs(90);
/// Ingest waits for a seal only while the safekeepers take less than this.
const WAL_WAIT_PACED: Duration = Duration::from_secs(5);
const POLL_INTERVAL_MIN: Duration = Duration::from_millis(25);
const POLL_INTERVAL_MAX: Duration = Duration::from_secs(1);

impl Uploader {
    pub fn objects(&self) -> &Objects {
        &self.attachments.tenants.stores.files.objects
    }

    /// Takes over the tenant's newest manifest, and attaches the branches in it.
    pub async fn refresh(&self, tenant: &Tenant, state: &mut UploadState) -> Result<()> {
        let known = block_in_place(|| tenant.store.snapshot())?.manifest.clone();
        let newer = Manifest::newest(self.objects(), tenant.id, known.number);
        let newer =
            self.shutdown.run_until_cancelled(newer).await.context("it is shutting down")??;
        if newer.as_ref().is_some_and(|it| it.writer != self.server_id) {
            state.followed_at = Some(Instant::now());
        }
        tenant.store.files.is_stale.store(false, Relaxed);
        self.adopt(tenant, state, newer.map_or(known, Arc::new), None).await
    }

    async fn adopt(
        &self,
        tenant: &Tenant,
        state: &mut UploadState,
        manifest: Arc<Manifest>,
        sealed: Option<&Arc<Generation>>,
    ) -> Result<()> {
        let old = block_in_place(|| tenant.store.snapshot())?.manifest.clone();
        self.attachments.adopt(tenant, manifest.clone(), sealed).await?;
        if manifest.number != old.number {
            state.note_manifest(tenant.id, &old, &manifest);
            let is_others = old.number > 0 && manifest.writer != self.server_id;
            if is_others && state.is_read(tenant.read_pages.load(Relaxed)) {
                self.fetch_ahead(tenant, warm::added(&old, &manifest));
            }
        }
        Ok(())
    }

    /// The writer of an extent has it cached. Without this, the sessions on the other servers would
    /// wait for the object store to get pages that were in RocksDB a moment ago.
    fn fetch_ahead(&self, tenant: &Tenant, chunks: Vec<Chunk>) {
        let root = self.attachments.branches.of(tenant.id).into_iter().next();
        if let (Some(root), Ok(turn)) = (root, tenant.fetches_ahead.clone().try_acquire_owned()) {
            self.attachments.tasks.spawn(async move {
                // A read that needs one of the chunks reports a failure.
                warm::fetch_chunks(&root, &chunks).await.ok();
                drop(turn);
            });
        }
    }

    /// Returns false if another server was first. The store then has that server's manifest.
    pub(super) async fn publish(
        &self,
        tenant: &Tenant,
        state: &mut UploadState,
        draft: Draft,
        sealed: Option<&Arc<Generation>>,
    ) -> Result<bool> {
        for (branch, tail) in draft.wal_needed {
            if let Err(error) = self.await_wal(tenant, branch, tail).await {
                tenant.store.files.discard(draft.written);
                return Err(error);
            }
        }
        state.unsure.extend(draft.written);
        self.replace(tenant, state, draft.manifest, sealed).await
    }

    /// Publishes a changed copy of the store's manifest as the next one, as `publish` does.
    pub async fn replace(
        &self,
        tenant: &Tenant,
        state: &mut UploadState,
        changed: Manifest,
        sealed: Option<&Arc<Generation>>,
    ) -> Result<bool> {
        let manifest = Manifest { number: changed.number + 1, writer: self.server_id, ..changed };
        if !manifest.publish(self.objects(), tenant.id).await? {
            return self.refresh(tenant, state).await.map(|()| false);
        }
        state.followed_at = None;
        self.adopt(tenant, state, manifest.into(), sealed).await.map(|()| true)
    }

    /// Waits until the object store has the branch's WAL up to `at_least`. Were the pages ahead of
    /// that WAL, a restore would continue the branch at a point that they have passed.
    async fn await_wal(&self, tenant: &Tenant, branch: BranchId, at_least: Tail) -> Result<()> {
        let covers = |tail: Tail| tail.epoch >= at_least.epoch && tail.end >= at_least.end;
        let started = Instant::now();
        while !Tail::newest(&self.objects().list(&Tail::folder(branch)).await?).is_some_and(covers)
        {
            ensure!(
                tenant.deletions.load(Relaxed) == 0,
                "a deletion or a detachment has interrupted it"
            );
            if started.elapsed() > WAL_WAIT {
                bail!("the safekeepers have not offloaded branch {branch} up to {}", at_least.end);
            } else if started.elapsed() > WAL_WAIT_PACED {
                tenant.store.is_stalled.store(true, Relaxed);
            }
            let pause = (started.elapsed() / 8).clamp(POLL_INTERVAL_MIN, POLL_INTERVAL_MAX);
            tokio::time::sleep(pause).await;
        }
        Ok(())
    }
}
