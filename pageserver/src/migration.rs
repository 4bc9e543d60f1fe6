//! Opening what format 3 and earlier have stored, on disk or in the object store alone.
//!
//! Those kept all tenants' versions in the RocksDB that is now the catalog, and uploaded checkpoints
//! of it:
//!
//! ```text
//! v1/pageservers/ID/files/NAME         a file of RocksDB's
//! v1/pageservers/ID/manifests/NAME     the files of one checkpoint; the greatest name counts
//! ```
//!
//! A tenant's part of that RocksDB has the layout of a frozen generation. So it is served at once,
//! sealed like any other, and removed only after its extents are published. After a kill, the
//! tenants that were not finished start again.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use bytes::Bytes;
use flint_host::files::missing_is_fine;
use flint_objects::Objects;
use flint_objects::stamp::{Format, OtherVersion};
use flint_proto::safekeeper_api::Tail;
use flint_service::RepeatedErrorLog;
use futures_util::TryStreamExt;
use serde::Deserialize;
use tokio::task::block_in_place;

use crate::fairness::Tenants;
use crate::store::{Catalog, Space};
use crate::stored_branch::StoredBranch;

const FORMAT: Format = Format::new("page server's manifest", *b"FLPM");
const ROOT: &str = "v1/pageservers";
/// This file marks a restored store that may still have branches which have been deleted since.
const UNSWEPT: &str = "flint-unswept";
const RETRY_PAUSE: Duration = Duration::from_millis(500);

#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
struct UploadedFile {
    object: String,
    length: u64,
    crc: u32,
}

/// The uploaded copy of each of a checkpoint's files, by the file's name.
type Manifest = BTreeMap<String, UploadedFile>;

/// The name of a server's newest manifest, and its bytes.
async fn newest_manifest(objects: &Objects, id: &str) -> Result<Option<(String, Bytes)>> {
    let Some(name) = objects.list(&format!("{ROOT}/{id}/manifests")).await?.pop() else {
        return Ok(None);
    };
    let bytes = objects.get(&format!("{ROOT}/{id}/manifests/{name}")).await?;
    Ok(Some((name, bytes.context("a newer manifest has just replaced the newest")?)))
}

/// Once no tenant needs this server's old versions, removes its old uploads and frees the disk.
pub async fn finish(tenants: Arc<Tenants>, id: u32) {
    let (stores, mut error_log) = (&tenants.stores, RepeatedErrorLog::new("finish the migration"));
    let finish = async || {
        stores.files.objects.delete_folder(&format!("{ROOT}/{id}")).await?;
        remove_old_uploads(&stores.files.objects).await?;
        anyhow::Ok(block_in_place(|| stores.catalog.end_migration())?)
    };
    while stores.catalog.is_migrating().unwrap_or(true) {
        tokio::time::sleep(RETRY_PAUSE).await;
        if !stores.catalog.has_readers_of_versions() && error_log.note(finish().await).is_some() {
            tracing::info!("every tenant is now in the new format");
        }
    }
}

/// Removes the old uploads of all servers, even of dead ones, if every tenant has a manifest.
pub async fn remove_old_uploads(objects: &Objects) -> Result<()> {
    if objects.list(ROOT).await?.is_empty() {
        return Ok(());
    }
    for tenant in objects.list("v1/tenants").await? {
        let has = async |folder| {
            anyhow::Ok(!objects.list(&format!("v1/tenants/{tenant}/{folder}")).await?.is_empty())
        };
        if !has("manifests").await? && has("first-state").await? {
            return Ok(());
        }
    }
    objects.delete_folder(ROOT).await
}

/// Fills an empty disk with this server's old checkpoint, or else another's, if there is any.
pub async fn restore_if_empty(objects: &Objects, id: u32, store_dir: &Path) -> Result<()> {
    if store_dir.join("CURRENT").try_exists()? {
        return Ok(());
    }
    let draft = store_dir.with_extension("restoring");
    for folder in [store_dir, &draft] {
        missing_is_fine(std::fs::remove_dir_all(folder))?;
    }
    std::fs::create_dir_all(&draft)?;
    let mut download = Download { objects, draft, have: Manifest::new() };
    let (mut error_log, started) = (RepeatedErrorLog::new("fill the empty disk"), Instant::now());
    let manifest = loop {
        match download.any(&id.to_string()).await {
            Err(error) if error.is::<OtherVersion>() => return Err(error),
            outcome => match error_log.note(outcome) {
                Some(manifest) => break manifest,
                None => tokio::time::sleep(RETRY_PAUSE).await,
            },
        }
    };
    let Some(manifest) = manifest else {
        return Ok(std::fs::remove_dir_all(&download.draft)?);
    };
    std::fs::write(download.draft.join(UNSWEPT), "")?;
    std::fs::File::open(&download.draft)?.sync_all()?;
    std::fs::rename(&download.draft, store_dir)?;
    std::fs::File::open(store_dir.join(".."))?.sync_all()?;
    let megabytes = manifest.values().map(|copy| copy.length).sum::<u64>() >> 20;
    tracing::info!("restored {megabytes} MB from the object store in {:.1?}", started.elapsed());
    Ok(())
}

/// Removes deleted branches from a restored store. A branch that was uploaded had WAL in the object
/// store, and only its deletion removes that.
pub async fn drop_deleted_branches(objects: &Objects, catalog: &Catalog, dir: &Path) -> Result<()> {
    if !dir.join(UNSWEPT).try_exists()? {
        return Ok(());
    }
    let mut kept = catalog.list::<StoredBranch>(Space::Attachments)?;
    let mut gone = Vec::new();
    for (id, _) in &kept {
        if objects.list(&Tail::folder(*id)).await?.is_empty() {
            gone.push(*id);
        }
    }
    // A branch's children are deleted before it is.
    let is_leaf = |id, kept: &[(_, StoredBranch)]| {
        kept.iter().all(|(_, other)| other.origin.parent != Some(id))
    };
    while let Some(index) = gone.iter().position(|id| is_leaf(*id, &kept)) {
        let id = gone.swap_remove(index);
        block_in_place(|| catalog.forget(id))?;
        kept.retain(|(other, _)| *other != id);
    }
    Ok(std::fs::remove_file(dir.join(UNSWEPT))?)
}

struct Download<'a> {
    objects: &'a Objects,
    draft: PathBuf,
    have: Manifest,
}

impl Download<'_> {
    async fn any(&mut self, own: &str) -> Result<Option<Manifest>> {
        let mut ids = self.objects.list(ROOT).await?;
        ids.sort_by_key(|id| id != own);
        for id in ids {
            let mut tried = None;
            // The manifest may be replaced during the download. The next has mostly the same files.
            while let Some((name, bytes)) = newest_manifest(self.objects, &id).await? {
                if let Some((_, flaw)) = tried.take().filter(|(before, _)| *before == name) {
                    tracing::error!("page server {id}'s upload {name} is of no use: {flaw}");
                    break;
                }
                let flaw = match FORMAT.decode(&bytes) {
                    Err(error) if error.is::<OtherVersion>() => return Err(error),
                    Err(error) => error.to_string(),
                    Ok((manifest, _)) => match self.all(&manifest).await? {
                        Ok(()) => return Ok(Some(manifest)),
                        Err(flaw) => flaw,
                    },
                };
                tried = Some((name, flaw));
            }
        }
        Ok(None)
    }

    /// Downloads a manifest's files. The inner error is a flaw in the upload, which no retry mends.
    async fn all(&mut self, manifest: &Manifest) -> Result<Result<(), String>> {
        self.have.retain(|name, copy| manifest.get(name) == Some(copy));
        for entry in std::fs::read_dir(&self.draft)? {
            let entry = entry?;
            if !entry.file_name().to_str().is_some_and(|name| self.have.contains_key(name)) {
                std::fs::remove_file(entry.path())?;
            }
        }
        for (name, copy) in manifest {
            if name.contains('/') || !self.have.contains_key(name) && !self.file(name, copy).await?
            {
                return Ok(Err(format!("{} is missing or damaged", copy.object)));
            }
            self.have.insert(name.clone(), copy.clone());
        }
        Ok(Ok(()))
    }

    async fn file(&self, name: &str, copy: &UploadedFile) -> Result<bool> {
        let Some(pieces) = self.objects.download(&copy.object).await? else { return Ok(false) };
        let (mut pieces, path) = (std::pin::pin!(pieces), self.draft.join(name));
        let failed = || format!("cannot write {}", path.display());
        let (mut file, mut crc) = (std::fs::File::create(&path).with_context(failed)?, 0);
        while let Some(piece) = pieces.try_next().await? {
            crc = crc32c::crc32c_append(crc, &piece);
            block_in_place(|| file.write_all(&piece)).with_context(failed)?;
        }
        block_in_place(|| file.sync_all()).with_context(failed)?;
        Ok((file.metadata()?.len(), crc) == (copy.length, copy.crc))
    }
}
