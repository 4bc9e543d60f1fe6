//! An export in the form in which `pg_basebackup` takes it: with a `backup_label`, and a manifest.
//!
//! The WAL has no record of the backup's end, so the backup says that it was taken from a standby.
//! Recovery then reads the end from the control file, and refuses to stop before it.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use axum::body::Body;
use axum::http::StatusCode;
use bytes::Bytes;
use flint_client::Chunks;
use flint_control::backup_manifest::{FileSum, Manifest};
use flint_pg::control::DbState;
use flint_pg::wal::{SEGMENT_SIZE, segment_file_name};
use flint_pg::{ControlFile, Lsn};
use flint_proto::BranchId;
use flint_proto::base_backup::{Frame, Request, WalMethod};
use flint_service::{ApiError, ApiResult, tar};
use futures_util::{StreamExt, stream};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::io::StreamReader;

use super::export::Export;
use crate::actuate::{BACKUPS_MAX, Fleet};
use crate::model::{ADMIN, Access, branch_is_gone};

const CHUNK_BYTES: usize = 256 << 10;
/// A safekeeper gives a client that has stopped reading up sooner than this.
const SEND_WAIT: Duration = Duration::from_secs(120);
/// A client that streams the WAL gets this long after the last file to finish with that.
const STREAM_WAIT: Duration = Duration::from_secs(600);
const CONTROL_FILE: &str = "global/pg_control";

pub async fn frames(fleet: Arc<Fleet>, id: BranchId, request: Request) -> ApiResult<Body> {
    let find = || fleet.store.branch_by_id(id)?.ok_or_else(branch_is_gone);
    let tenant = fleet.store.find_tenant(&find()?.tenant)?.name;
    let place = fleet.backups.of(&tenant).try_acquire_owned().map_err(|_| {
        let message = format!("a tenant has a limit of {BACKUPS_MAX} base backups at a time");
        ApiError::new(StatusCode::TOO_MANY_REQUESTS, message)
    })?;
    let access = Access { tenant: Some(tenant.clone()), ..ADMIN.clone() };
    let (pin, row) = (fleet.pins.pin_for_export(&tenant, &access)?, find()?);
    let origin = row.origin;
    let export = Export::begin(&fleet, row, None).await?;

    // The backup begins at the last checkpoint, which may be long before the request. So it brings
    // the WAL that the client cannot get: what only the branch's parent has, or what an archive
    // that was begun just before the request lacks.
    let (redo, end) = (export.plan.redo, export.plan.end);
    let wal_from = match request.wal {
        WalMethod::Fetch => redo,
        WalMethod::Stream => redo.max(origin.lsn.segment_start()),
        WalMethod::Archive => redo.max(end.segment_start()),
    };
    let own_until = if request.wal == WalMethod::Fetch { end } else { wal_from.segment_start() };
    let wal_bytes = (export.segments(own_until).count() * SEGMENT_SIZE) as u64;
    let start = Frame::Start { wal_from, bytes: export.plan.relation_bytes + wal_bytes };
    let wal = export.wal(fleet.clone(), own_until);

    let new_manifest = |kind| Manifest::new(origin.system_id, kind, request.encodes_paths);
    let manifest = request.manifest.map(new_manifest).transpose().map_err(ApiError::internal)?;
    let (frames, mut receiver) = mpsc::channel(1);
    let (began, unsent) = (Instant::now(), Vec::new());
    let mut backup = Backup { frames: frames.clone(), request, manifest, began, sent: 0, unsent };
    let work = async move {
        let _until_the_end = (pin, place);
        match backup.write(start, export, wal).await {
            Ok(()) => sleep(STREAM_WAIT).await,
            Err(error) => drop(backup.send(Frame::Failed(format!("{error:#}"))).await),
        }
    };
    tokio::spawn(async move {
        tokio::select! {
            () = work => {}
            () = frames.closed() => {}
        }
    });
    let frames = stream::poll_fn(move |context| receiver.poll_recv(context));
    Ok(Body::from_stream(frames.map(std::io::Result::Ok)))
}

struct Backup {
    frames: mpsc::Sender<Bytes>,
    request: Request,
    manifest: Option<Manifest>,
    began: Instant,
    /// The bytes of the archive that have been sent, and those that wait for a chunk to fill.
    sent: u64,
    unsent: Vec<u8>,
}

impl Backup {
    async fn send(&mut self, frame: Frame) -> Result<()> {
        Ok(self.frames.send_timeout(frame.encode(), SEND_WAIT).await?)
    }

    async fn copy_data(&mut self, kind: u8, body: &[u8]) -> Result<()> {
        self.send(Frame::Copy([&[kind], body].concat().into())).await
    }

    async fn write(&mut self, start: Frame, export: Export, wal: Chunks) -> Result<()> {
        let Export { plan, configuration, files, .. } = export;
        self.send(start).await?;
        self.copy_data(b'n', b"base.tar\0\0").await?;
        self.copy(stream::iter([Ok(configuration)]).boxed()).await?;
        let control = self.copy(files).await?.context("the control file is missing")?;
        self.copy(wal).await?;

        let mut control = ControlFile::parse(&control)?;
        control.set_state(DbState::InArchiveRecovery);
        control.set_min_recovery_point(plan.end);
        let label = label(plan.redo, control.checkpoint_lsn(), &self.request.label);
        // The control file comes last, so that a backup which was cut short cannot be started.
        for (path, contents) in [("backup_label", label.into()), (CONTROL_FILE, control.encode())] {
            let entry = tar::file(path, &contents);
            let (header, mut rest) = entry.split_at(tar::BLOCK_BYTES);
            self.copy_entry(::tar::Header::from_byte_slice(header), &mut rest).await?;
        }
        self.unsent.extend(tar::END);
        self.flush().await?;

        if let Some(manifest) = self.manifest.take() {
            self.copy_data(b'm', b"").await?;
            let (mut text, mut chunk) =
                (manifest.finish(plan.redo, plan.end)?, vec![0; CHUNK_BYTES]);
            while let length @ 1.. = std::io::Read::read(&mut text, &mut chunk)? {
                self.copy_data(b'd', &chunk[..length]).await?;
            }
        }
        self.send(Frame::End(plan.end)).await
    }

    /// Adds a tar's entries to the archive, up to the control file, which it returns instead.
    async fn copy(&mut self, entries: Chunks) -> Result<Option<Vec<u8>>> {
        let (mut entries, mut header) = (StreamReader::new(entries), ::tar::Header::new_old());
        while !entries.fill_buf().await?.is_empty() {
            entries.read_exact(header.as_mut_bytes()).await?;
            if *header.path_bytes() == *CONTROL_FILE.as_bytes() {
                let mut contents = vec![0; header.size()? as usize];
                return Ok(entries.read_exact(&mut contents).await.map(|_| Some(contents))?);
            }
            self.copy_entry(&header, &mut entries).await?;
        }
        Ok(None)
    }

    async fn copy_entry(
        &mut self,
        header: &::tar::Header,
        contents: &mut (impl AsyncRead + Unpin),
    ) -> Result<()> {
        let (path, size) = (String::from_utf8(header.path_bytes().into())?, header.size()?);
        let is_listed = header.entry_type().is_file() && !path.starts_with("pg_wal/");
        let mut sum =
            self.manifest.as_ref().filter(|_| is_listed).map(|it| FileSum::new(it.checksum));
        self.unsent.extend(header.as_bytes());
        let mut left = size as usize;
        loop {
            let (at, length) = (self.unsent.len(), left.min(CHUNK_BYTES));
            self.unsent.resize(at + length.next_multiple_of(tar::BLOCK_BYTES), 0);
            contents.read_exact(&mut self.unsent[at..]).await?;
            sum.iter_mut().for_each(|sum| sum.add(&self.unsent[at..at + length]));
            if self.unsent.len() >= CHUNK_BYTES {
                self.flush().await?;
            }
            left -= length;
            if left == 0 {
                break;
            }
        }
        if let Some((manifest, sum)) = self.manifest.as_mut().zip(sum) {
            manifest.add(&path, size, header.mtime()?, sum)?;
        }
        Ok(())
    }

    async fn flush(&mut self) -> Result<()> {
        let chunk = std::mem::take(&mut self.unsent);
        self.sent += chunk.len() as u64;
        if let Some(rate) = self.request.kilobytes_per_second {
            let seconds = self.sent as f64 / 1024.0 / f64::from(rate.max(1));
            sleep_until(self.began + Duration::from_secs_f64(seconds)).await;
        }
        self.copy_data(b'd', &chunk).await?;
        self.copy_data(b'p', &self.sent.to_be_bytes()).await
    }
}

fn label(redo: Lsn, checkpoint: Lsn, name: &str) -> String {
    let (file, now) = (segment_file_name(redo.segment_number()), chrono::Utc::now());
    // A line break would let the name pass for another field.
    let (name, now) = (name.replace(['\n', '\r'], " "), now.format("%Y-%m-%d %H:%M:%S UTC"));
    format!(
        "START WAL LOCATION: {redo} (file {file})\nCHECKPOINT LOCATION: {checkpoint}\n\
         BACKUP METHOD: streamed\nBACKUP FROM: standby\nSTART TIME: {now}\nLABEL: {name}\n\
         START TIMELINE: 1\n"
    )
}
