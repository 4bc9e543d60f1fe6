//! Checking every stored extent now and then, repairing one copy from the other, and removing the
//! objects that nothing refers to.

use std::collections::HashSet;
use std::io::Read;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use flint_proto::TenantId;
use flint_proto::pageserver_api::Scrubbed;
use flint_service::RepeatedErrorLog;
use tokio::task::block_in_place;

use crate::fairness::Tenant;
use crate::first_state::FirstStates;
use crate::migration;
use crate::store::{Extent, Manifest, SharedFiles, TenantDeleted, chunks_of, range_of};
use crate::upload::Uploader;

/// A pass in the background reads no more than this, and counts a megabyte for each tenant.
const BYTES_PER_SECOND: f64 = 16e6;
const TENANT_BYTES: u64 = 1 << 20;
/// The first pass comes after this share of the interval, so that restarts do not put it off.
const FIRST_SHARE: u32 = 24;

pub struct Scrubber {
    pub uploader: Arc<Uploader>,
    pub first_states: Arc<FirstStates>,
    pub repaired: AtomicU64,
    /// How many extents the last pass found damaged with no good copy.
    pub lost: AtomicU64,
}

struct Pass<'a> {
    scrubber: &'a Scrubber,
    files: &'a SharedFiles,
    is_paced: bool,
    seen: HashSet<u64>,
    found: Scrubbed,
}

impl Scrubber {
    pub async fn run(self: Arc<Self>, interval: Duration) {
        let mut error_log = RepeatedErrorLog::new("scrub the page store");
        let mut retry = 0;
        tokio::time::sleep(interval / FIRST_SHARE).await;
        loop {
            // A pass that failed is repeated early, but less so each time that it fails again.
            retry = error_log.note(self.pass(true).await).map_or(2 * retry + 1, |_| 0);
            retry = retry.min(FIRST_SHARE);
            let shares = if retry == 0 { FIRST_SHARE } else { retry };
            tokio::time::sleep(interval / FIRST_SHARE * shares).await;
        }
    }

    /// Goes through every tenant, and returns the first error only at the end.
    pub async fn pass(&self, is_paced: bool) -> Result<Scrubbed> {
        let (attachments, started) = (&self.uploader.attachments, SystemTime::now());
        let (files, (seen, found)) = (&*attachments.tenants.stores.files, Default::default());
        let (mut pass, mut outcome) =
            (Pass { scrubber: self, files, is_paced, seen, found }, Ok(()));
        for name in files.objects.list("v1/tenants").await? {
            let unattached = name.parse().ok().filter(|id| attachments.branches.of(*id).is_empty());
            if let Some(tenant) = unattached {
                outcome = outcome.and(pass.remove_if_deleted(tenant).await);
            }
        }
        for tenant in attachments.tenants.all() {
            if !attachments.branches.of(tenant.id).is_empty()
                && let Err(error) = pass.tenant(&tenant).await
            {
                // Its chunks may be the only good copy.
                let manifest = block_in_place(|| tenant.store.snapshot())?.manifest.clone();
                pass.seen.extend(manifest.extents().map(|extent| extent.id));
                // Its uploads report a tenant that stays attached after its deletion.
                if !error.is::<TenantDeleted>() {
                    outcome = outcome.and(Err(error));
                }
            }
        }
        self.repaired.fetch_add(pass.found.repaired, Relaxed);
        self.lost.store(pass.found.lost, Relaxed);
        block_in_place(|| files.disk.take_stock(started, |extent| pass.seen.contains(&extent)))?;
        outcome?;
        migration::remove_old_uploads(&files.objects).await?;
        Ok(pass.found)
    }
}

impl Pass<'_> {
    async fn pace(&self, bytes: u64) {
        if self.is_paced {
            tokio::time::sleep(Duration::from_secs_f64(bytes as f64 / BYTES_PER_SECOND)).await;
        }
    }

    async fn remove(
        &mut self,
        tenant: TenantId,
        names: impl Iterator<Item = &String>,
    ) -> Result<()> {
        let paths = Vec::from_iter(names.map(|it| format!("{}/{it}", Extent::folder(tenant))));
        self.found.removed += paths.len() as u64;
        self.files.objects.delete_all(paths).await
    }

    /// Removes what a server has uploaded for a tenant after its deletion. A tenant has its first
    /// state before any extent, and a template has its manifest before it loses its first state.
    async fn remove_if_deleted(&mut self, tenant: TenantId) -> Result<()> {
        let objects = &self.files.objects;
        let exists = || self.scrubber.first_states.exists(tenant);
        // Most tenants are on other servers, and cost only this request.
        if exists().await? {
            return Ok(());
        }
        let names = objects.list(&Extent::folder(tenant)).await?;
        if names.is_empty()
            || exists().await?
            || !objects.list(&Manifest::folder(tenant)).await?.is_empty()
        {
            return Ok(());
        }
        self.remove(tenant, names.iter()).await
    }

    async fn tenant(&mut self, tenant: &Tenant) -> Result<()> {
        self.pace(TENANT_BYTES).await;
        for extent in self.sweep(tenant).await? {
            if self.seen.insert(extent.id) {
                self.check(tenant, &extent).await?;
                self.pace(extent.bytes).await;
            }
        }
        let branches = self.scrubber.uploader.attachments.branches.of(tenant.id);
        // The tar can rebuild the tenant only while all the WAL after it is kept.
        let needs_tar =
            branches.first().is_none_or(|root| root.retention().from <= root.origin.start_lsn);
        let is_sealed = block_in_place(|| tenant.store.snapshot())?.manifest.number > 0;
        self.found.removed +=
            self.scrubber.first_states.tidy(tenant.id, needs_tar || !is_sealed).await?;
        Ok(())
    }

    /// Checks the manifest, removes the extents that it will never name, and returns the others.
    async fn sweep(&mut self, tenant: &Tenant) -> Result<Vec<Extent>> {
        let (uploader, objects) = (&self.scrubber.uploader, &self.files.objects);
        let state = &mut *tenant.uploading.lock().await;
        let current = || anyhow::Ok(block_in_place(|| tenant.store.snapshot())?.manifest.clone());
        // It may have been detached since the pass began, and a refresh would attach it again.
        if uploader.attachments.branches.of(tenant.id).is_empty() {
            return Ok(Vec::new());
        }
        let known = current()?.number;
        let path = Manifest::path(tenant.id, known);
        let is_sound = objects.get(&path).await?.is_some_and(|it| Manifest::decode(&it).is_ok());
        // A manifest is deleted only after a later one exists, and this then finds that.
        uploader.refresh(tenant, state).await?;
        let mut manifest = current()?;
        if manifest.number == 0 {
            return Ok(Vec::new());
        }
        if !is_sound && manifest.number == known {
            objects.put(&path, manifest.encode()).await?;
            manifest.withdraw_if_deleted(objects, tenant.id).await?;
            self.note_repair(&path, "the object store's copy");
        }

        let names = objects.list(&Extent::folder(tenant.id)).await?;
        let number = |name: &str| u64::from_str_radix(name.split('-').next()?, 16).ok();
        // Their writer may have died. Once a manifest has their number, it does not matter.
        if names.iter().any(|name| number(name) > Some(manifest.number)) {
            uploader.replace(tenant, state, (*manifest).clone(), None).await?;
            manifest = current()?;
        }
        let leftovers = state.leftovers.iter().flat_map(|it| &it.extents);
        let kept = HashSet::<_>::from_iter(manifest.extents().chain(leftovers).map(Extent::name));
        let is_decided = |name: &&String| number(name).is_some_and(|it| it <= manifest.number);
        self.remove(tenant.id, names.iter().filter(is_decided).filter(|it| !kept.contains(*it)))
            .await?;
        tenant.store.files.damaged.lock().clear();
        tenant.wants_merging.store(true, Relaxed);
        Ok(manifest.extents().copied().collect())
    }

    async fn check(&mut self, tenant: &Tenant, extent: &Extent) -> Result<()> {
        let (SharedFiles { objects, disk, .. }, path) = (self.files, extent.path());
        let is_whole =
            |it: &[u8]| (it.len() as u64, crc32c::crc32c(it)) == (extent.bytes, extent.crc);
        let remote = objects.get(&path).await?.unwrap_or_default();
        let (is_sound, mut mended, mut differing) = (is_whole(&remote), Vec::new(), Vec::new());
        for chunk in chunks_of(extent, 0..extent.bytes) {
            let (range, mut local) = (range_of(extent, chunk), Vec::new());
            let remote = remote.get(range.start as usize..range.end as usize).unwrap_or_default();
            let read = disk
                .get(chunk, false)
                .map(|mut file| block_in_place(|| file.read_to_end(&mut local)));
            differing.extend(read.as_ref().filter(|_| local != remote).map(|_| chunk));
            if !is_sound {
                mended.extend_from_slice(if read.is_some() { &local } else { remote });
            }
        }
        self.found.checked_bytes += extent.bytes;
        if is_sound {
            for chunk in differing {
                disk.remove(chunk);
                self.note_repair(&path, "a part of the disk cache's copy");
            }
            return Ok(());
        }
        let own = block_in_place(|| tenant.store.snapshot())?.manifest.clone();
        let newest = Manifest::newest(objects, tenant.id, own.number).await?.map_or(own, Arc::new);
        if newest.extents().all(|named| named.id != extent.id) {
            return Ok(());
        }
        if is_whole(&mended) {
            objects.put(&path, mended).await?;
            self.note_repair(&path, "the object store's copy");
        } else {
            tracing::error!("{path} is damaged or missing, and this server has no good copy");
            self.found.lost += 1;
        }
        Ok(())
    }

    fn note_repair(&mut self, path: &str, what: &str) {
        tracing::warn!("{what} of {path} was damaged or missing, and has been replaced");
        self.found.repaired += 1;
    }
}
