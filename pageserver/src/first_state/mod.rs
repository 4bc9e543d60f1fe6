//! Tenants' first states, in the object store.
//!
//! ```text
//! v1/tenants/TENANT/first-state/RANDOM.tar      the first piece of the tar that was uploaded
//! v1/tenants/TENANT/first-state/RANDOM.tar.N    its further pieces, from 1
//! v1/tenants/TENANT/first-state/manifest        names the tar or a template; created last, and once
//! ```
//!
//! A template is a first state that belongs to no tenant. It is turned into extents once, and
//! every tenant that is made like it reads those.

mod archive;
mod error;
mod load;
mod pieces;

use std::io::{self, Read, Write};
use std::time::SystemTime;

use bytes::Bytes;
use flint_host::random_hex;
use flint_objects::Objects;
use flint_pg::{ControlFile, Lsn};
use flint_proto::{BranchId, TenantId};
use flint_service::Shutdown;
use futures_util::{Stream, StreamExt, TryStreamExt};
use serde::{Deserialize, Serialize};
use tokio::io::AsyncRead;
use tokio::task::block_in_place;
use tokio_util::io::{StreamReader, SyncIoBridge};

use self::error::{FirstStateError, Result};
use self::pieces::{MissingPiece, PieceWriter};
use crate::fairness::{Tally, Tenant};
use crate::panics;
use crate::state::Clock;
use crate::store::{self, Extent, SealedBranch, encode};
use crate::stored_branch::BranchOrigin;

const MANIFEST_VERSION: u32 = 3;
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
    /// A first state that has a template has no tar.
    template: Option<TenantId>,
}

impl Manifest {
    fn control(&self) -> Result<ControlFile> {
        ControlFile::parse(&self.control_file)
            .map_err(|it| FirstStateError::Damaged(it.to_string()))
    }

    fn decode(bytes: &[u8]) -> Result<Manifest> {
        let damaged = |error| FirstStateError::Damaged(format!("the manifest: {error}"));
        match postcard::from_bytes(bytes).map_err(damaged)? {
            // Each version adds a field: one piece, and then no template.
            1 => postcard::from_bytes(&[bytes, &[1, 0]].concat()).map_err(damaged),
            2 => postcard::from_bytes(&[bytes, &[0]].concat()).map_err(damaged),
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
    shutdown: Shutdown,
}

fn path(tenant: TenantId, name: &str) -> String {
    format!("v1/tenants/{tenant}/first-state/{name}")
}

fn upload_failed(error: io::Error) -> FirstStateError {
    anyhow::Error::from(error).context("the object store failed").into()
}

impl FirstStates {
    pub fn new(objects: Objects, held_bytes_max: usize, shutdown: Shutdown) -> FirstStates {
        FirstStates { patient: objects.patient(), objects, held_bytes_max, shutdown }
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
            Ok(Manifest { version, tar_name, tar_crc, control_file, tar_pieces, template: None })
        };
        let manifest = match self.unless_closing(copy).await {
            Ok(manifest) => manifest,
            Err(error) => {
                pieces.discard().await;
                return Err(error);
            }
        };

        let existing = self.create(tenant, &manifest).await?;
        // The store's client may have repeated a request that had succeeded.
        if existing.as_ref().is_some_and(|it| it.tar_name != manifest.tar_name) {
            pieces.discard().await;
        }
        check_same(tenant, existing, &manifest)
    }

    /// Gives a tenant the template's pages. Repeating it changes nothing.
    pub async fn put_like(
        &self,
        tenant: TenantId,
        template: &Tenant,
        control_file: Bytes,
    ) -> Result<()> {
        ControlFile::parse(&control_file).map_err(|it| FirstStateError::Invalid(it.to_string()))?;
        let _one_conversion = template.changing.lock().await;
        let folder = store::Manifest::folder(template.id);
        let is_converted = async || anyhow::Ok(!self.objects.list(&folder).await?.is_empty());
        // Another server may convert it meanwhile, and take the tar away.
        if !is_converted().await?
            && let Err(error) = self.convert_template(template).await
            && !is_converted().await?
        {
            return Err(error);
        }
        drop(_one_conversion);
        let (version, template, (tar_name, tar_crc, tar_pieces)) =
            (MANIFEST_VERSION, Some(template.id), Default::default());
        let manifest = Manifest { version, tar_name, tar_crc, control_file, tar_pieces, template };
        check_same(tenant, self.create(tenant, &manifest).await?, &manifest)
    }

    async fn convert_template(&self, template: &Tenant) -> Result<()> {
        let (end, mut extents) = self.convert(template, &self.manifest(template.id).await?).await?;
        let sealed = SealedBranch { end, extents: extents.clone(), ..SealedBranch::default() };
        let branches = [(BranchId::from_bytes(*template.id.as_bytes()), sealed)].into();
        let manifest = store::Manifest { number: 1, branches, ..Default::default() };
        // No scrubber looks after a template, so the loser of a race removes its own extents.
        if !manifest.publish(&self.objects, template.id).await?
            && let Some(winner) = store::Manifest::newest(&self.objects, template.id, 0).await?
        {
            extents.retain(|own| winner.extents().all(|it| it.id != own.id));
            template.store.files.discard(extents).await.ok();
        }
        Ok(self.objects.delete_folder(&path(template.id, "")).await?)
    }

    /// Returns the manifest that the tenant had already, if it had one.
    async fn create(&self, tenant: TenantId, manifest: &Manifest) -> Result<Option<Manifest>> {
        let create =
            async { Ok(self.patient.create(&path(tenant, "manifest"), encode(manifest)).await?) };
        if self.unless_closing(create).await? {
            Ok(None)
        } else {
            self.manifest(tenant).await.map(Some)
        }
    }

    /// Returns the start of the tenant's first branch, with extents for its first manifest.
    pub async fn load(&self, tenant: &Tenant) -> Result<(BranchOrigin, Vec<Extent>)> {
        let manifest = self.manifest(tenant.id).await?;
        let (start_lsn, extents) = match manifest.template {
            None => self.convert(tenant, &manifest).await?,
            Some(template) => {
                let shared = store::Manifest::newest(&self.objects, template, 0).await?;
                let shared = shared.and_then(|it| it.branches.into_values().next());
                let missing =
                    || FirstStateError::Damaged(format!("template {template} is missing"));
                let SealedBranch { end, mut extents, .. } = shared.ok_or_else(missing)?;
                let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() as i64
                    * 1_000_000;
                extents.extend(block_in_place(|| {
                    load::set_clock(&tenant.store, Clock { lsn: end, time })
                })?);
                (end, extents)
            }
        };
        let (system_id, control_file) = (manifest.control()?.system_id(), manifest.control_file);
        Ok((
            BranchOrigin { tenant: tenant.id, system_id, start_lsn, control_file, parent: None },
            extents,
        ))
    }

    async fn convert(&self, shares: &Tenant, manifest: &Manifest) -> Result<(Lsn, Vec<Extent>)> {
        let (tenant, control) = (shares.id, manifest.control()?);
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
        let loaded = contained(|| {
            let mut tar = Tee::new(SyncIoBridge::new(tar), io::sink());
            let loaded = load::load(&mut tar, &control, &shares.store)?;
            if tar.crc != manifest.tar_crc {
                return Err(FirstStateError::Damaged("the tar fails its checksum".into()));
            }
            Ok(loaded)
        });
        loaded.map_err(|error| match error {
            _ if self.shutdown.is_cancelled() => FirstStateError::Closing,
            FirstStateError::Invalid(cause) => {
                outage.map_or(FirstStateError::Damaged(cause), FirstStateError::ObjectStore)
            }
            error => error,
        })
    }

    pub async fn exists(&self, tenant: TenantId) -> anyhow::Result<bool> {
        store::has_first_state(&self.objects, tenant).await
    }

    /// Removes the tars of interrupted uploads, and the tenant's own unless it `keeps_tar`. Returns
    /// how many objects those were.
    pub async fn tidy(&self, tenant: TenantId, keeps_tar: bool) -> anyhow::Result<u64> {
        let Some(stored) = self.objects.get(&path(tenant, "manifest")).await? else { return Ok(0) };
        let own =
            Some(Manifest::decode(&stored)?.tar_name).filter(|it| keeps_tar && !it.is_empty());
        let mut names = self.objects.list(&path(tenant, "")).await?;
        names.retain(|name| {
            name != "manifest" && own.as_ref().is_none_or(|it| !name.starts_with(it))
        });
        self.objects.delete_all(names.iter().map(|name| path(tenant, name)).collect()).await?;
        Ok(names.len() as u64)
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

fn check_same(tenant: TenantId, existing: Option<Manifest>, new: &Manifest) -> Result<()> {
    let is_same = existing.is_none_or(|it| it.control_file == new.control_file);
    if is_same { Ok(()) } else { Err(FirstStateError::Exists(tenant)) }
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
