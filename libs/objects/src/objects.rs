//! The object store: a folder, or a bucket of S3 or of a service like it.

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use flint_host::files::{create_durably, create_private_dir, missing_is_fine};
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use object_store::buffered::BufWriter;
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use object_store::{BackoffConfig, ObjectStore, ObjectStoreExt, PutMode, PutPayload, RetryConfig};
use reqwest::Url;

/// S3 takes no part under 5 MB.
const PART_BYTES: usize = 8 << 20;
const PARTS_IN_FLIGHT_MAX: usize = 2;
/// How long a request to a bucket is repeated. Most callers then try again for as long as the
/// outage lasts, and say so in their logs.
const RETRY_WAIT: Duration = Duration::from_secs(5);
/// A repeated request keeps its signature and its credentials, which may expire in five minutes.
const PATIENT_RETRY_WAIT: Duration = Duration::from_secs(120);
const BACKOFF: BackoffConfig = BackoffConfig {
    init_backoff: Duration::from_millis(200),
    max_backoff: Duration::from_secs(2),
    base: 3.0,
};
const PROBE_ROUNDS: usize = 2;

#[derive(Debug, Clone, clap::Args)]
pub struct ObjectSettings {
    /// A folder, or s3://BUCKET/PREFIX[?endpoint=URL&region=NAME] with credentials in AWS_*
    #[arg(long, value_name = "FOLDER|URL")]
    pub object_store: String,
}

/// Every method that fails says so with "the object store failed".
#[derive(Clone)]
pub struct Objects {
    store: Arc<dyn ObjectStore>,
    patient_store: Arc<dyn ObjectStore>,
    folder: Option<PathBuf>,
}

/// A folder is an object store only while it has this file.
const MARKER_FILE: &str = "flint-object-store";
const FAILED: &str = "the object store failed";

impl Objects {
    /// Only a service that has no data yet should say `may_be_new`. Otherwise a disk that is not
    /// mounted could pass for an empty store, and take uploads. A bucket is not contacted.
    pub fn open(location: &str, may_be_new: bool) -> Result<Objects> {
        match location.contains("://") {
            // The URL is not repeated, in case someone has put a secret in it.
            true => Objects::in_bucket(location).context("cannot use the object store's URL"),
            false => Objects::in_folder(location.as_ref(), may_be_new)
                .with_context(|| format!("cannot open the object store in {location}")),
        }
    }

    fn in_folder(folder: &std::path::Path, may_be_new: bool) -> Result<Objects> {
        if may_be_new && folder.join(MARKER_FILE).try_exists().is_ok_and(|exists| !exists) {
            create_private_dir(folder)?;
            std::fs::File::open(folder.join(".."))?.sync_all()?;
            create_durably(&folder.join(MARKER_FILE), b"")?;
        }
        let folder = folder.canonicalize().or_else(|_| std::path::absolute(folder))?;
        let files = LocalFileSystem::new().with_fsync(true);
        let store = Arc::new(PrefixStore::new(files, Path::from_absolute_path(&folder)?));
        Ok(Objects { patient_store: store.clone(), store, folder: Some(folder) })
    }

    fn store(&self) -> Result<&Arc<dyn ObjectStore>> {
        if let Some(mark) = self.folder.as_ref().map(|folder| folder.join(MARKER_FILE)) {
            ensure!(mark.exists(), "{FAILED}: {} is not there", mark.display());
        }
        Ok(&self.store)
    }

    fn in_bucket(location: &str) -> Result<Objects> {
        let url = Url::parse(location)?;
        ensure!(url.scheme() == "s3", "it must begin with s3://");
        ensure!(
            url.username().is_empty() && url.password().is_none(),
            "credentials go in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
        );
        let bucket = url.host_str().filter(|name| !name.is_empty()).context("it has no bucket")?;
        let mut builder = AmazonS3Builder::from_env().with_bucket_name(bucket);
        for (name, value) in url.query_pairs() {
            builder = match &*name {
                "endpoint" => builder.with_config(AmazonS3ConfigKey::S3Endpoint, value),
                "region" => builder.with_region(value),
                _ => anyhow::bail!("it takes \"endpoint\" and \"region\", not {name:?}"),
            };
        }
        let endpoints = [AmazonS3ConfigKey::S3Endpoint, AmazonS3ConfigKey::Endpoint];
        let endpoint = endpoints.iter().find_map(|key| builder.get_config_value(key));
        if endpoint.is_some_and(|endpoint| endpoint.starts_with("http://")) {
            builder = builder.with_allow_http(true);
        }
        let store = |retry_timeout| {
            let retry = RetryConfig { backoff: BACKOFF, max_retries: usize::MAX, retry_timeout };
            let bucket = builder.clone().with_retry(retry).build()?;
            anyhow::Ok(Arc::new(PrefixStore::new(bucket, Path::from_url_path(url.path())?)))
        };
        let (store, patient_store) = (store(RETRY_WAIT)?, store(PATIENT_RETRY_WAIT)?);
        Ok(Objects { store, patient_store, folder: None })
    }

    /// Returns the same store with longer retries, for work that cannot start again, such as taking
    /// in a stream. Each request then waits out a bucket that is overloaded or briefly away.
    pub fn patient(&self) -> Objects {
        Objects { store: self.patient_store.clone(), ..self.clone() }
    }

    /// Tries conditional writes and deletes. Only one process at a time may call it with one
    /// `name`. The name does not vary, so that restarts do not fill a store which cannot delete.
    ///
    /// The outer error means that the store is away, and the inner one that Flint cannot use it.
    /// Services report a missing feature in many ways, so what counts is that it fails repeatedly
    /// while plain writes before and after it succeed.
    pub async fn probe(&self, name: &str) -> Result<Result<()>> {
        let path = &format!("v1/probe-{name}");
        self.put(path, "").await?;
        let mut verdict = Ok(());
        for _ in 0..PROBE_ROUNDS {
            verdict = self.try_features(path).await;
            if verdict.is_ok() {
                break;
            }
            self.put(path, "").await?;
        }
        Ok(verdict.context("cannot use this object store"))
    }

    /// `path` exists before, and is gone after a success.
    async fn try_features(&self, path: &str) -> Result<()> {
        let create = async || {
            self.create(path, "").await.context("it refuses conditional writes (If-None-Match)")
        };
        let delete = async || self.delete(path).await.context("it refuses to delete objects");
        ensure!(
            !create().await?,
            "it ignores If-None-Match, so one writer could overwrite another's object"
        );
        delete().await?;
        ensure!(create().await?, "it keeps objects that were deleted");
        delete().await
    }

    /// Creates or replaces an object. A failure never leaves a part of it.
    pub async fn put(&self, path: &str, contents: impl Into<PutPayload>) -> Result<()> {
        self.store()?.put(&path.into(), contents.into()).await.map(drop).context(FAILED)
    }

    /// Returns false, and changes nothing, if the object exists.
    pub async fn create(&self, path: &str, contents: impl Into<PutPayload>) -> Result<bool> {
        match self.store()?.put_opts(&path.into(), contents.into(), PutMode::Create.into()).await {
            Ok(_) => Ok(true),
            Err(object_store::Error::AlreadyExists { .. }) => Ok(false),
            Err(error) => Err(error).context(FAILED),
        }
    }

    /// Streams an object of up to 78 GiB, which is S3's 10,000 parts. The object exists once the
    /// writer has been shut down.
    pub fn writer(&self, path: &str) -> Result<BufWriter> {
        let writer = BufWriter::with_capacity(self.store()?.clone(), path.into(), PART_BYTES);
        Ok(writer.with_max_concurrency(PARTS_IN_FLIGHT_MAX))
    }

    /// Reads a small object whole. Returns `None` if it does not exist.
    pub async fn get(&self, path: &str) -> Result<Option<Bytes>> {
        let Some(found) = if_found(self.store()?.get(&path.into()).await)? else { return Ok(None) };
        found.bytes().await.map(Some).context(FAILED)
    }

    /// Returns `None` if the object does not exist. The range may go past its end.
    pub async fn get_range(&self, path: &str, range: Range<u64>) -> Result<Option<Bytes>> {
        if_found(self.store()?.get_range(&path.into(), range).await)
    }

    /// Reads an object of any size, in pieces that each have their own time limit.
    pub async fn download(
        &self,
        path: &str,
    ) -> Result<Option<impl Stream<Item = Result<Bytes>> + use<>>> {
        let (store, path) = (self.store()?.clone(), Path::from(path));
        let Some(head) = if_found(store.head(&path).await)? else { return Ok(None) };
        let pieces = stream::iter((0..head.size).step_by(PART_BYTES)).map(move |start| {
            let (store, path) = (store.clone(), path.clone());
            let end = head.size.min(start + PART_BYTES as u64);
            // As a task, the request goes on while the caller works on the piece before.
            let piece = tokio::spawn(async move { store.get_range(&path, start..end).await });
            async { piece.await?.context(FAILED) }
        });
        Ok(Some(pieces.buffered(PARTS_IN_FLIGHT_MAX)))
    }

    /// The names of the objects and folders directly in a folder, sorted.
    pub async fn list(&self, folder: &str) -> Result<Vec<String>> {
        let found =
            self.store()?.list_with_delimiter(Some(&folder.into())).await.context(FAILED)?;
        let paths =
            found.objects.iter().map(|object| &object.location).chain(&found.common_prefixes);
        let mut names: Vec<_> = paths.filter_map(Path::filename).map(String::from).collect();
        names.sort_unstable();
        Ok(names)
    }

    /// Succeeds also if the object does not exist.
    pub async fn delete(&self, path: &str) -> Result<()> {
        if_found(self.store()?.delete(&path.into()).await).map(drop)
    }

    /// Deletes several objects in as few requests as it can.
    pub async fn delete_all(&self, paths: Vec<String>) -> Result<()> {
        let paths = stream::iter(paths).map(|path| Ok(Path::from(path)));
        let outcomes = self.store()?.delete_stream(paths.boxed());
        outcomes.map(|outcome| if_found(outcome).map(drop)).try_collect().await
    }

    pub async fn delete_folder(&self, folder: &str) -> Result<()> {
        let store = self.store()?;
        // A folder is removed whole, because a listing hides the pieces of an interrupted upload.
        if let Some(root) = &self.folder {
            return missing_is_fine(tokio::fs::remove_dir_all(root.join(folder)).await)
                .context(FAILED);
        }
        let paths = store.list(Some(&folder.into())).map_ok(|object| object.location);
        store.delete_stream(paths.boxed()).map_ok(drop).try_collect().await.context(FAILED)
    }
}

fn if_found<T>(result: object_store::Result<T>) -> Result<Option<T>> {
    match result {
        Err(object_store::Error::NotFound { .. }) => Ok(None),
        other => other.map(Some).context(FAILED),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_folder_that_is_gone_is_not_made_again() {
        let parent = tempfile::tempdir().unwrap();
        let folder = parent.path().join("a 100% store");
        let objects = Objects::open(folder.to_str().unwrap(), true).unwrap();
        objects.put("a/b", "c").await.unwrap();
        assert_eq!(objects.list("a").await.unwrap(), ["b"]);
        assert_eq!(std::fs::read(folder.join("a/b")).unwrap(), b"c");
        std::fs::rename(&folder, parent.path().join("unmounted")).unwrap();
        let reopened = Objects::open(folder.to_str().unwrap(), false).unwrap();
        assert!(objects.put("a/b", "c").await.is_err() && reopened.list("a").await.is_err());
        assert!(!folder.exists());
    }

    #[test]
    fn a_wrong_url_is_explained_and_not_repeated() {
        for (url, cause) in [
            ("gs://bucket", "must begin with s3://"),
            ("s3:///prefix", "no bucket"),
            ("s3://key:hunter2@bucket", "credentials go in"),
            ("s3://bucket?secret=hunter2", "not \"secret\""),
        ] {
            let error = format!("{:#}", Objects::open(url, true).err().unwrap());
            assert!(error.contains(cause) && !error.contains("hunter2"), "{error}");
        }
    }
}
