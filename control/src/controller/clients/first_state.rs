//! Putting a tenant's first state into storage. New tenants and imports both come this way.

use std::io::{self, Cursor};

use anyhow::{Context, ensure};
use bytes::Bytes;
use flint_client::ClientError;
use flint_control::data_dir::CONTROL_FILE;
use flint_pg::wal::{SEGMENT_SIZE, segment_file_name};
use flint_pg::{ControlFile, WalDecoder};
use flint_proto::pageserver_api::Position;
use flint_proto::safekeeper_api::CreateBranch;
use flint_proto::{BranchId, TenantId};
use flint_service::tar::BLOCK_BYTES;
use flint_service::{ApiError, ApiResult};
use futures_util::StreamExt;
use futures_util::future::try_join_all;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio_util::io::ReaderStream;

use super::storage::Storage;

const CHUNK_BYTES: usize = 256 << 10;

/// Returns the branch's start, when it can be read. A failure can leave something under these ids.
pub async fn store(
    storage: &Storage,
    tenant: TenantId,
    branch: BranchId,
    mut tar: impl AsyncRead + Send + Unpin + 'static,
) -> ApiResult<Position> {
    let mut head = Vec::new();
    let origin = read_origin(tenant, &mut tar, &mut head).await;
    let (origin, wal) = origin
        .map_err(|error| ApiError::bad_request(error.context("cannot use this data directory")))?;

    // The page servers share one object store, and a stream can be sent only once.
    let server = storage.ready_pageserver().await?;
    let chunks = ReaderStream::with_capacity(Cursor::new(head).chain(tar), CHUNK_BYTES).boxed();
    server.put_first_state(tenant, chunks).await.map_err(|error| match error {
        ClientError::Api(error) if error.status.is_client_error() => error,
        error => ApiError::unavailable(format!("cannot store the first state: {error}")),
    })?;

    storage.change_wal("create the branch", |it| it.create(branch, &origin, wal.clone())).await?;
    let servers = storage.pageservers.iter();
    try_join_all(servers.map(|server| storage.attach_first_state(server, (tenant, branch))))
        .await?;
    storage.position((tenant, branch), origin.start_lsn, None).await
}

/// Reads the control file and the shutdown checkpoint, and adds all that it read to `head`.
/// Also returns the WAL from the start of the checkpoint's segment to its end.
async fn read_origin(
    tenant: TenantId,
    tar: &mut (impl AsyncRead + Unpin),
    head: &mut Vec<u8>,
) -> anyhow::Result<(CreateBranch, Bytes)> {
    let control = ControlFile::parse(read_file(tar, head, CONTROL_FILE).await?)?;
    let (system_id, last_record) = (control.system_id(), control.checkpoint_lsn());
    let first = last_record.segment_start();
    let mut decoder = WalDecoder::new(last_record.canonical(), None, Some(system_id));
    let mut wal = Vec::new();
    for number in first.segment_number()..first.segment_number() + 2 {
        let name = format!("pg_wal/{}", segment_file_name(number));
        wal.extend_from_slice(read_file(tar, head, &name).await?);
        let read = decoder.position().saturating_sub(first) as usize;
        if let Some(record) = decoder.next_record(&mut wal.get(read..).unwrap_or_default())? {
            let start_lsn = record.end();
            wal.truncate((start_lsn - first) as usize);
            return Ok((CreateBranch { tenant, system_id, last_record, start_lsn }, wal.into()));
        }
    }
    anyhow::bail!("its last checkpoint record has no end")
}

async fn read_file<'a>(
    tar: &mut (impl AsyncRead + Unpin),
    head: &'a mut Vec<u8>,
    name: &str,
) -> anyhow::Result<&'a [u8]> {
    let mut more = async |head: &mut Vec<u8>, bytes: usize| {
        let start = head.len();
        head.resize(start + bytes, 0);
        tar.read_exact(&mut head[start..]).await?;
        io::Result::Ok(start)
    };
    let cut_short = || format!("the tar ends before {name}");
    let start = more(head, BLOCK_BYTES).await.with_context(cut_short)?;
    let header = tar::Header::from_byte_slice(&head[start..]);
    ensure!(*header.path_bytes() == *name.as_bytes(), "the tar must have {name} next");
    let size = header.entry_size()?;
    ensure!(size <= SEGMENT_SIZE as u64, "{name} has {size} bytes, which is too many");
    let size = size as usize;
    let start = more(head, size.next_multiple_of(BLOCK_BYTES)).await.with_context(cut_short)?;
    Ok(&head[start..start + size])
}
