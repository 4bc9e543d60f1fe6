//! Uploading checkpoints of the store. RocksDB never changes a table file, so each goes up once.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use flint_host::files::missing_is_fine;
use flint_objects::Objects;
use flint_pg::Lsn;
use flint_proto::BranchId;
use flint_proto::safekeeper_api::Tail;
use flint_service::RepeatedErrorLog;
use tokio::io::{AsyncWriteExt, BufReader, copy_buf};
use tokio::sync::Mutex;
use tokio::task::block_in_place;
use tokio_util::io::InspectReader;

use super::{
    FORMAT, LOCAL_MANIFEST, Manifest, ROOT, UploadedFile, newest_manifest, write_local_manifest,
};
use crate::branch::{Branch, StoredBranch};
use crate::branches::Branches;
use crate::state::IngestProgress;
use crate::store::{Fingerprint, Key, Store};

const READ_BYTES: usize = 1 << 20;
/// The safekeepers offload at least once a minute.
const WAL_WAIT: Duration = Duration::from_secs(90);
const WAL_POLL_INTERVAL: Duration = Duration::from_millis(500);

pub struct Uploader {
    store: Arc<Store>,
    branches: Arc<Branches>,
    objects: Objects,
    id: String,
    store_dir: PathBuf,
    generation: Option<u64>,
    attempts: u64,
    /// The store's files that are in the object store, and that nobody else will delete there.
    copies: Manifest,
    published: Option<Fingerprint>,
    /// The newest manifest, while older objects wait to be deleted.
    replaced_by: Option<(u64, String)>,
    offloaded: HashMap<BranchId, Tail>,
}

pub async fn upload_regularly(uploader: Arc<Mutex<Uploader>>, interval: Duration) {
    let mut error_log = RepeatedErrorLog::new("upload pages");
    loop {
        tokio::time::sleep(interval).await;
        error_log.note(uploader.lock().await.upload().await);
    }
}

impl Uploader {
    pub fn new(
        store: Arc<Store>,
        branches: Arc<Branches>,
        objects: Objects,
        id: u32,
        store_dir: &Path,
    ) -> Uploader {
        // Without the local manifest, every file is uploaded again.
        let local = std::fs::read(store_dir.join(LOCAL_MANIFEST)).unwrap_or_default();
        Uploader {
            store,
            branches,
            objects,
            id: id.to_string(),
            store_dir: store_dir.to_owned(),
            generation: None,
            attempts: 0,
            copies: FORMAT.decode(&local).map(|(copies, _)| copies).unwrap_or_default(),
            published: None,
            replaced_by: None,
            offloaded: HashMap::new(),
        }
    }

    fn path(&self, rest: &str) -> String {
        format!("{ROOT}/{}/{rest}", self.id)
    }

    /// Returns once the object store has all that was ingested before the call.
    pub async fn upload(&mut self) -> Result<()> {
        let flushed = block_in_place(|| self.branches.flush(&self.store))?;
        self.publish().await?;
        flushed.iter().for_each(|(lsn, branch)| branch.note_uploaded(*lsn));
        // Deletes come last, so that one which fails neither repeats an upload nor holds history.
        if let Some((generation, name)) = self.replaced_by.clone() {
            self.delete_the_rest(generation, &name).await?;
            self.replaced_by = None;
        }
        Ok(())
    }

    /// The store must have been flushed.
    async fn publish(&mut self) -> Result<()> {
        let fingerprint = Some(self.store.fingerprint()?);
        if fingerprint == self.published {
            return Ok(());
        }
        let generation = match self.generation {
            Some(generation) => generation,
            None => self.claim().await?,
        };
        self.attempts += 1;
        let name = format!("{generation:016X}-{:016X}", self.attempts);

        // A checkpoint's links keep dropped files alive, so it is removed after each attempt.
        let checkpoint = ScratchDir(self.store_dir.with_extension("checkpoint"));
        let reach = block_in_place(|| {
            missing_is_fine(std::fs::remove_dir_all(&checkpoint.0))?;
            self.store.checkpoint(&checkpoint.0)?;
            self.reach()
        })?;
        for (branch, at_least) in reach {
            self.await_wal(&branch, at_least).await?;
        }
        let manifest = self.upload_files(&checkpoint.0, &name).await?;
        drop(checkpoint);
        let path = self.path(&format!("manifests/{name}"));
        self.objects.put(&path, FORMAT.encode(&manifest)).await?;
        self.copies = manifest;
        block_in_place(|| write_local_manifest(&self.store_dir, &self.copies))?;
        self.check_generation(generation).await?;
        (self.published, self.replaced_by) = (fingerprint, Some((generation, name)));
        Ok(())
    }

    async fn newest_generation(&self) -> Result<u64> {
        let names = self.objects.list(&self.path("generations")).await?;
        Ok(names.iter().filter_map(|name| u64::from_str_radix(name, 16).ok()).max().unwrap_or(0))
    }

    async fn claim(&mut self) -> Result<u64> {
        let generation = self.newest_generation().await? + 1;
        let path = self.path(&format!("generations/{generation:016X}"));
        ensure!(self.objects.create(&path, "").await?, "{}", self.rival());
        let newest = newest_manifest(&self.objects, &self.id).await?;
        let newest = newest.and_then(|(_, bytes)| FORMAT.decode::<Manifest>(&bytes).ok());
        let (newest, _) = newest.unwrap_or_default();
        self.copies.retain(|name, copy| newest.get(name) == Some(copy));
        Ok(*self.generation.insert(generation))
    }

    async fn check_generation(&mut self, generation: u64) -> Result<()> {
        if self.newest_generation().await? != generation {
            (self.generation, self.published, self.replaced_by) = (None, None, None);
            bail!(self.rival());
        }
        Ok(())
    }

    fn rival(&self) -> String {
        format!("another page server uploads with --id {} too", self.id)
    }

    async fn upload_files(&mut self, folder: &Path, attempt: &str) -> Result<Manifest> {
        let mut manifest = Manifest::new();
        for entry in std::fs::read_dir(folder)? {
            let entry = entry?;
            let (name, length) = (entry.file_name().display().to_string(), entry.metadata()?.len());
            let known = self.copies.get(&name).filter(|copy| copy.length == length);
            let copy = match known.filter(|_| name.ends_with(".sst")) {
                Some(copy) => copy.clone(),
                None => {
                    let object = self.path(&format!("files/{attempt}-{name}"));
                    let crc = self.upload_file(&entry.path(), &object).await;
                    let crc = crc.with_context(|| format!("cannot write {object}"))?;
                    UploadedFile { object, length, crc }
                }
            };
            // The next attempt goes on from here if this one fails.
            self.copies.insert(name.clone(), copy.clone());
            manifest.insert(name, copy);
        }
        Ok(manifest)
    }

    async fn upload_file(&self, path: &Path, object: &str) -> Result<u32> {
        let (file, mut writer) = (tokio::fs::File::open(path).await?, self.objects.writer(object)?);
        let mut crc = 0;
        let summed = InspectReader::new(file, |bytes| crc = crc32c::crc32c_append(crc, bytes));
        let mut reader = BufReader::with_capacity(READ_BYTES, summed);
        if let Err(error) = copy_buf(&mut reader, &mut writer).await {
            writer.abort().await.ok();
            return Err(error.into());
        }
        writer.shutdown().await?;
        Ok(crc)
    }

    /// Waits until the object store has the branch's WAL up to `at_least`. Were the pages ahead of
    /// that WAL, a restore would continue the branch at a point that they have passed.
    async fn await_wal(&mut self, branch: &Branch, at_least: Tail) -> Result<()> {
        let covers = |tail: &Tail| tail.epoch >= at_least.epoch && tail.end >= at_least.end;
        let (id, end, started) = (branch.id, at_least.end, Instant::now());
        while !self.offloaded.get(&id).is_some_and(covers) {
            match Tail::newest(&self.objects.list(&Tail::folder(id)).await?).filter(covers) {
                Some(tail) => drop(self.offloaded.insert(id, tail)),
                None if branch.deleted.is_cancelled() => break,
                None if started.elapsed() < WAL_WAIT => tokio::time::sleep(WAL_POLL_INTERVAL).await,
                None => bail!("the safekeepers have not offloaded branch {id} up to {end}"),
            }
        }
        Ok(())
    }

    async fn delete_the_rest(&mut self, generation: u64, newest: &str) -> Result<()> {
        let mut obsolete = Vec::new();
        for folder in ["manifests", "files"] {
            let names = self.objects.list(&self.path(folder)).await?.into_iter();
            let names = names.filter(|name| name.as_str() < newest);
            obsolete.extend(names.map(|name| self.path(&format!("{folder}/{name}"))));
        }
        self.check_generation(generation).await?;
        let used: std::collections::HashSet<_> = self.copies.values().map(|c| &c.object).collect();
        for path in obsolete.iter().filter(|path| !used.contains(path)) {
            self.objects.delete(path).await?;
        }
        Ok(())
    }

    /// The furthest point of each branch that a checkpoint which was just made can contain.
    fn reach(&self) -> Result<Vec<(Arc<Branch>, Tail)>> {
        let mut reach = Vec::new();
        for (id, stored) in self.store.branches::<StoredBranch>()? {
            let view = &mut self.store.view(id, Lsn::MAX);
            let (progress, ahead) = (view.get(Key::Progress)?, view.get(Key::Ahead)?);
            let branch = self.branches.get(id);
            if let Some((branch, IngestProgress { end, .. })) = branch.zip(progress) {
                let end = end.max(ahead.unwrap_or(end));
                reach.push((branch, Tail { epoch: stored.epoch, end, at_rest: false }));
            }
        }
        Ok(reach)
    }
}

struct ScratchDir(PathBuf);

impl Drop for ScratchDir {
    fn drop(&mut self) {
        // What remains is removed before the next checkpoint.
        std::fs::remove_dir_all(&self.0).ok();
    }
}
