//! Tenants' first states, in the object store.
//!
//! ```text
//! v1/tenants/TENANT/first-state/RANDOM.tar      the first piece of the tar that was uploaded
//! v1/tenants/TENANT/first-state/RANDOM.tar.N    its further pieces, from 1
//! v1/tenants/TENANT/first-state/manifest        names the tar; created last, and only once
//! ```

mod archive;
mod error;
mod load;
mod pieces;

use std::io::{self, Read, Write};
use std::sync::Arc;

use bytes::Bytes;
use flint_host::random_hex;
use flint_objects::Objects;
use flint_pg::ControlFile;
use flint_proto::{BranchId, TenantId};
use flint_service::Shutdown;
use futures_util::{Stream, StreamExt, TryStreamExt};
use serde::{Deserialize, Serialize};
use tokio::io::AsyncRead;
use tokio::task::block_in_place;
use tokio_util::io::{StreamReader, SyncIoBridge};

use self::error::{FirstStateError, Result};
use self::pieces::{MissingPiece, PieceWriter};
use crate::branch::BranchOrigin;
use crate::fairness::{Tally, Tenant};
use crate::health::Health;
use crate::panics;
use crate::store::{Key, Store, encode};

const MANIFEST_VERSION: u32 = 2;
const READ_BUFFER_BYTES: usize = 256 << 10;

#[derive(Serialize, Deserialize)]
struct Manifest {
    /// The version comes first, so that it can be read whatever follows it.
    version: u32,
    tar_name: String,
    tar_crc: u32,
    /// With this copy a load can find the checkpoint record, wherever the tar has `pg_control`.
    control_file: Bytes,
    tar_pieces: u32,
}

impl Manifest {
    fn decode(bytes: &[u8]) -> Result<Manifest> {
        let damaged = |error| FirstStateError::Damaged(format!("the manifest: {error}"));
        match postcard::from_bytes(bytes).map_err(damaged)? {
            1 => {
                let (version, tar_name, tar_crc, control_file) =
                    postcard::from_bytes(bytes).map_err(damaged)?;
                Ok(Manifest { version, tar_name, tar_crc, control_file, tar_pieces: 1 })
            }
            MANIFEST_VERSION => postcard::from_bytes(bytes).map_err(damaged),
            found => Err(FirstStateError::Version { found, ours: MANIFEST_VERSION }),
        }
    }
}

pub struct FirstStates {
    objects: Objects,
    /// This client retries for longer, because one failed request would end a whole import.
    patient: Objects,
    /// The most that one first state may have in memory, which is all but its pages.
    held_bytes_max: usize,
    health: Arc<Health>,
    shutdown: Shutdown,
}

fn path(tenant: TenantId, name: &str) -> String {
    format!("v1/tenants/{tenant}/first-state/{name}")
}

fn upload_failed(error: io::Error) -> FirstStateError {
    anyhow::Error::from(error).context("the object store failed").into()
}

impl FirstStates {
    pub fn new(
        objects: Objects,
        held_bytes_max: usize,
        health: Arc<Health>,
        shutdown: Shutdown,
    ) -> FirstStates {
        FirstStates { patient: objects.patient(), objects, held_bytes_max, health, shutdown }
    }

    /// Checks the tar on its way into the object store. Repeating it changes nothing.
    pub async fn put(
        &self,
        shares: &Tenant,
        tar: impl Stream<Item = io::Result<Bytes>>,
    ) -> Result<()> {
        let (tenant, _refuses_deletion) = (shares.id, shares.uploads.add(READ_BUFFER_BYTES));
        let tar = StreamReader::new(Box::pin(tar.take_until(self.shutdown.cancelled())));
        let tar_name = format!("{}.tar", random_hex(8));
        let mut pieces = PieceWriter::new(&self.patient, &self.shutdown, path(tenant, &tar_name));
        let copy = async {
            let (control, tar_crc) = contained(|| {
                check_and_copy(tar, self.held_bytes_max, &shares.uploads, &mut pieces)
            })?;
            let tar_pieces = pieces.finish().await.map_err(upload_failed)?;
            let (version, control_file) = (MANIFEST_VERSION, Bytes::from(control.encode()));
            Ok(Manifest { version, tar_name, tar_crc, control_file, tar_pieces })
        };
        let manifest = match self.unless_closing(copy).await {
            Ok(manifest) => manifest,
            Err(error) => {
                pieces.discard().await;
                return Err(error);
            }
        };

        let manifest_path = path(tenant, "manifest");
        let create = async { Ok(self.patient.create(&manifest_path, encode(&manifest)).await?) };
        if self.unless_closing(create).await? {
            return Ok(());
        }
        let existing = self.manifest(tenant).await?;
        // The store's client may have repeated a request that had succeeded.
        if existing.tar_name != manifest.tar_name {
            pieces.discard().await;
        }
        let same = existing.control_file == manifest.control_file;
        if same { Ok(()) } else { Err(FirstStateError::Exists(tenant)) }
    }

    /// Writes the tenant's first state to the store as the start of `branch`, which must not be
    /// attached. A failure removes what this load has written, or one that a restart cut off.
    pub async fn load(
        &self,
        shares: &Tenant,
        store: &Store,
        branch: BranchId,
    ) -> Result<BranchOrigin> {
        *shares.loading.lock() = Some(branch);
        let loaded = self.download(shares, store, branch).await;
        if loaded.is_err() && !self.shutdown.is_cancelled() {
            let remove = || match store.own_keys(branch, Key::FIRST..=Key::LAST, 1)?.is_empty() {
                true => Ok(()),
                false => store.delete_branch(branch),
            };
            if let Err(error) = block_in_place(remove) {
                tracing::info!(%branch, "part of its first state stays in the store: {error}");
            }
        }
        *shares.loading.lock() = None;
        loaded
    }

    fn check_space(&self, shares: &Tenant) -> Result<()> {
        if self.health.is_disk_full() {
            return Err(FirstStateError::DiskFull);
        }
        shares.pace.stop_cause().map_or(Ok(()), |cause| Err(FirstStateError::DiskTight(cause)))
    }

    async fn download(
        &self,
        shares: &Tenant,
        store: &Store,
        branch: BranchId,
    ) -> Result<BranchOrigin> {
        let tenant = shares.id;
        let manifest = self.manifest(tenant).await?;
        self.check_space(shares)?;
        let control = ControlFile::parse(&manifest.control_file)
            .map_err(|error| FirstStateError::Damaged(error.to_string()))?;
        let tar_path = path(tenant, &manifest.tar_name);
        // The tar's reader takes every failure for a flaw in the tar.
        let mut outage = None;
        let stream = pieces::read(&self.patient, tar_path, manifest.tar_pieces).map_err(|error| {
            let for_reader = io::Error::other(format!("{error:#}"));
            outage = Some(error).filter(|error| !error.is::<MissingPiece>());
            for_reader
        });
        let stream = stream.take_until(self.shutdown.cancelled());
        let tar = StreamReader::new(Box::pin(stream));
        let pace = |bytes| {
            shares.pace.before_write(store, bytes, || self.shutdown.is_cancelled());
            self.check_space(shares)
        };
        let loaded = contained(|| {
            let mut tar = Tee::new(SyncIoBridge::new(tar), io::sink());
            let start_lsn = load::load(&mut tar, &control, store, branch, &pace)?;
            if tar.crc != manifest.tar_crc {
                return Err(FirstStateError::Damaged("the tar fails its checksum".into()));
            }
            Ok(start_lsn)
        });
        let (system_id, control_file) = (control.system_id(), manifest.control_file);
        let start_lsn = loaded.map_err(|error| match error {
            _ if self.shutdown.is_cancelled() => FirstStateError::Closing,
            FirstStateError::Invalid(cause) => {
                outage.map_or(FirstStateError::Damaged(cause), FirstStateError::ObjectStore)
            }
            error => error,
        })?;
        Ok(BranchOrigin { tenant, system_id, start_lsn, control_file, parent: None })
    }

    /// Deletes the manifest first, so that what a crash leaves does not count as a first state.
    pub async fn delete(&self, shares: &Tenant) -> Result<()> {
        let tenant = shares.id;
        if shares.uploads.get() > 0 {
            return Err(FirstStateError::Uploading(tenant));
        }
        self.objects.delete(&path(tenant, "manifest")).await?;
        Ok(self.objects.delete_folder(&format!("v1/tenants/{tenant}")).await?)
    }

    async fn manifest(&self, tenant: TenantId) -> Result<Manifest> {
        let get = async { Ok(self.patient.get(&path(tenant, "manifest")).await?) };
        Manifest::decode(&self.unless_closing(get).await?.ok_or(FirstStateError::Missing(tenant))?)
    }

    /// Shutdown cuts the streams short, so a failure after it says nothing about the data.
    async fn unless_closing<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let outcome = self.shutdown.run_until_cancelled(work).await;
        let outcome = outcome.filter(|outcome| outcome.is_ok() || !self.shutdown.is_cancelled());
        outcome.unwrap_or(Err(FirstStateError::Closing))
    }
}

/// Runs work that blocks and that parses a tenant's files.
fn contained<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    block_in_place(|| panics::contain(work)).map_err(FirstStateError::Panicked)?
}

fn check_and_copy(
    tar: impl AsyncRead + Unpin,
    held_bytes_max: usize,
    uploads: &Tally,
    pieces: &mut PieceWriter,
) -> Result<(ControlFile, u32)> {
    let mut tar = Tee::new(SyncIoBridge::new(tar), pieces);
    let mut held = Vec::new();
    let hold = move |bytes| {
        held.push(uploads.add(bytes));
        if uploads.is_full() { Err(FirstStateError::Crowded) } else { Ok(()) }
    };
    let contents = archive::read(&mut tar, None, held_bytes_max, hold, |_, _| Ok(()));
    if let Some(error) = tar.copy_error.take() {
        return Err(upload_failed(error));
    }
    if contents.is_err() {
        // The rest is read, because a client that is cut off while it sends never sees the reason.
        io::copy(&mut tar.source, &mut io::sink()).ok();
    }
    Ok((contents?.0, tar.crc))
}

/// A reader that copies and checksums the bytes that pass through it.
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
