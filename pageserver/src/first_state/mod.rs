//! Tenants' first states, in the object store.
//!
//! ```text
//! v1/tenants/TENANT/first-state/RANDOM.tar    the tar as it was uploaded
//! v1/tenants/TENANT/first-state/manifest      names the tar; created last, and only once
//! ```

mod archive;
mod load;

use std::io::{self, Read, Write};
use std::sync::{Arc, Weak};

use bytes::Bytes;
use flint_pg::ControlFile;
use flint_proto::{BranchId, TenantId};
use flint_service::{ApiError, Objects, Shutdown, random_hex};
use futures_util::{Stream, StreamExt, TryStreamExt};
use object_store::buffered::BufWriter;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncWriteExt};
use tokio::task::block_in_place;
use tokio_util::io::{StreamReader, SyncIoBridge};

use crate::branch::Origin;
use crate::store::{Store, StoreError, encode};

const MANIFEST_VERSION: u32 = 1;
const READ_BUFFER_BYTES: usize = 256 << 10;

#[derive(Debug, thiserror::Error)]
pub enum FirstStateError {
    #[error("cannot use this data directory: {0}")]
    Invalid(String),
    #[error("tenant {0} has no first state")]
    Missing(TenantId),
    #[error("tenant {0} already has another first state")]
    Exists(TenantId),
    #[error(
        "the first state's manifest has version {0}, and this build reads version {MANIFEST_VERSION}"
    )]
    Version(u32),
    #[error("the first state in the object store is damaged: {0}")]
    Damaged(String),
    #[error("the first state of tenant {0} is still being stored")]
    Uploading(TenantId),
    #[error("the page server is shutting down")]
    Closing,
    #[error("{0:#}")]
    ObjectStore(#[from] anyhow::Error),
    #[error(transparent)]
    Store(#[from] StoreError),
}

impl From<FirstStateError> for ApiError {
    fn from(error: FirstStateError) -> ApiError {
        match error {
            FirstStateError::Invalid(_) => ApiError::bad_request(error),
            FirstStateError::Missing(_) => ApiError::not_found(error),
            FirstStateError::Exists(_) | FirstStateError::Version(_) => ApiError::conflict(error),
            FirstStateError::Closing
            | FirstStateError::Uploading(_)
            | FirstStateError::ObjectStore(_) => ApiError::unavailable(error),
            _ => ApiError::internal(error),
        }
    }
}

#[derive(Serialize, Deserialize)]
struct Manifest {
    /// First, so that it can be read whatever follows it.
    version: u32,
    tar_name: String,
    tar_crc: u32,
    /// Lets a load pick out the checkpoint record wherever the tar has `pg_control`.
    control_file: Bytes,
}

pub struct FirstStates {
    objects: Objects,
    /// The tenants of the uploads in progress.
    uploads: Mutex<Vec<Weak<TenantId>>>,
    shutdown: Shutdown,
}

fn path(tenant: TenantId, name: &str) -> String {
    format!("v1/tenants/{tenant}/first-state/{name}")
}

fn upload_failed(error: io::Error) -> FirstStateError {
    anyhow::Error::from(error).context("the object store failed").into()
}

impl FirstStates {
    pub fn new(objects: Objects, shutdown: Shutdown) -> FirstStates {
        FirstStates { objects, uploads: Mutex::default(), shutdown }
    }

    /// Checks the tar on its way into the object store. Repeating it changes nothing.
    pub async fn put(
        &self,
        tenant: TenantId,
        tar: impl Stream<Item = io::Result<Bytes>>,
    ) -> Result<(), FirstStateError> {
        let upload = Arc::new(tenant);
        {
            let mut uploads = self.uploads.lock();
            uploads.retain(|other| other.strong_count() > 0);
            uploads.push(Arc::downgrade(&upload));
        }
        let tar = StreamReader::new(Box::pin(tar.take_until(self.shutdown.cancelled())));
        let tar_name = format!("{}.tar", random_hex(8));
        let tar_path = path(tenant, &tar_name);
        let mut object = self.objects.writer(&tar_path)?;
        let (control, tar_crc) = match block_in_place(|| check_and_copy(tar, &mut object)) {
            Ok(checked) => checked,
            Err(error) => {
                object.abort().await.ok();
                return Err(if self.shutdown.is_cancelled() {
                    FirstStateError::Closing
                } else {
                    error
                });
            }
        };
        object.shutdown().await.map_err(upload_failed)?;

        let control_file = Bytes::from(control.encode());
        let manifest = Manifest { version: MANIFEST_VERSION, tar_name, tar_crc, control_file };
        if self.objects.create(&path(tenant, "manifest"), encode(&manifest)).await? {
            return Ok(());
        }
        let existing = self.manifest(tenant).await?;
        // The store's client may have repeated a request that had succeeded.
        if existing.tar_name != manifest.tar_name {
            self.objects.delete(&tar_path).await?;
        }
        let same = existing.control_file == manifest.control_file;
        if same { Ok(()) } else { Err(FirstStateError::Exists(tenant)) }
    }

    /// Writes the tenant's first state to the store as the start of `branch`.
    pub async fn load(
        &self,
        tenant: TenantId,
        store: &Store,
        branch: BranchId,
    ) -> Result<Origin, FirstStateError> {
        let manifest = self.manifest(tenant).await?;
        let control = ControlFile::parse(&manifest.control_file)
            .map_err(|error| FirstStateError::Damaged(error.to_string()))?;
        let stream = self.objects.download(&path(tenant, &manifest.tar_name)).await?;
        let stream = stream.ok_or_else(|| FirstStateError::Damaged("the tar is missing".into()))?;
        let stream = stream.map_err(io::Error::other).take_until(self.shutdown.cancelled());
        let tar = StreamReader::new(Box::pin(stream));
        let loaded = block_in_place(|| {
            let mut tar = Tee::new(SyncIoBridge::new(tar), io::sink());
            let start_lsn = load::load(&mut tar, &control, store, branch)?;
            if tar.crc != manifest.tar_crc {
                return Err(FirstStateError::Damaged("the tar fails its checksum".into()));
            }
            Ok(start_lsn)
        });
        let (system_id, control_file) = (control.system_id(), manifest.control_file);
        match loaded {
            Ok(start_lsn) => {
                Ok(Origin { tenant, system_id, start_lsn, control_file, parent: None })
            }
            Err(_) if self.shutdown.is_cancelled() => Err(FirstStateError::Closing),
            Err(FirstStateError::Invalid(cause)) => Err(FirstStateError::Damaged(cause)),
            Err(error) => Err(error),
        }
    }

    /// The manifest goes first, so that what a crash leaves is no first state.
    pub async fn delete(&self, tenant: TenantId) -> Result<(), FirstStateError> {
        if self.uploads.lock().iter().filter_map(Weak::upgrade).any(|other| *other == tenant) {
            return Err(FirstStateError::Uploading(tenant));
        }
        self.objects.delete(&path(tenant, "manifest")).await?;
        Ok(self.objects.delete_folder(&format!("v1/tenants/{tenant}")).await?)
    }

    async fn manifest(&self, tenant: TenantId) -> Result<Manifest, FirstStateError> {
        let bytes = self.objects.get(&path(tenant, "manifest")).await?;
        let bytes = bytes.ok_or(FirstStateError::Missing(tenant))?;
        let damaged = |error| FirstStateError::Damaged(format!("the manifest: {error}"));
        match postcard::from_bytes(&bytes).map_err(damaged)? {
            MANIFEST_VERSION => postcard::from_bytes(&bytes).map_err(damaged),
            version => Err(FirstStateError::Version(version)),
        }
    }
}

fn check_and_copy(
    tar: impl AsyncRead + Unpin,
    object: &mut BufWriter,
) -> Result<(ControlFile, u32), FirstStateError> {
    let mut tar = Tee::new(SyncIoBridge::new(tar), SyncIoBridge::new(object));
    let contents = archive::read(&mut tar, None, |_, _| Ok(()));
    if let Some(error) = tar.copy_error.take() {
        return Err(upload_failed(error));
    }
    if contents.is_err() {
        // A client that is cut off while it sends never sees the reason.
        io::copy(&mut tar.source, &mut io::sink()).ok();
    }
    Ok((contents?.0, tar.crc))
}

/// Copies and sums what is read through it.
struct Tee<R, W> {
    source: io::BufReader<R>,
    copy: W,
    copy_error: Option<io::Error>,
    crc: u32,
}

impl<R: Read, W: Write> Tee<R, W> {
    fn new(source: R, copy: W) -> Self {
        let source = io::BufReader::with_capacity(READ_BUFFER_BYTES, source);
        Tee { source, copy, copy_error: None, crc: 0 }
    }
}

impl<R: Read, W: Write> Read for Tee<R, W> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.source.read(buffer)?;
        self.crc = crc32c::crc32c_append(self.crc, &buffer[..length]);
        if let Err(error) = self.copy.write_all(&buffer[..length]) {
            self.copy_error = Some(error);
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        Ok(length)
    }
}
