//! Putting a tenant's first state into storage: an import's own, or a template that initdb made.

use std::io::{self, Cursor};
use std::time::SystemTime;

use anyhow::{Context, ensure};
use axum::http::StatusCode;
use bytes::Bytes;
use flint_client::{ClientError, Pageserver, TRANSFER_TIMEOUT};
use flint_control::data_dir::CONTROL_FILE;
use flint_host::files::write_durably;
use flint_host::random_number;
use flint_objects::stamp::Format;
use flint_pg::wal::{SEGMENT_SIZE, segment_file_name, set_system_id};
use flint_pg::{ControlFile, WalDecoder};
use flint_proto::pageserver_api::Position;
use flint_proto::safekeeper_api::CreateBranch;
use flint_proto::{BranchId, TenantId};
use flint_service::tar::BLOCK_BYTES;
use flint_service::{ApiError, ApiResult};
use futures_util::StreamExt;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio_util::io::ReaderStream;

use super::initdb::Initdb;
use super::storage::Storage;

const CHUNK_BYTES: usize = 256 << 10;
const TEMPLATE: Format = Format::new("note of the template", *b"FLCT");

/// The controller's note of a template in storage. Without it, the controller makes another.
#[derive(Serialize, Deserialize)]
struct Template {
    fingerprint: Vec<Option<SystemTime>>,
    id: TenantId,
    control_file: Vec<u8>,
    origin: CreateBranch,
    wal: Vec<u8>,
}

/// Returns the branch's start, when it can be read. A failure can leave something under these ids.
pub async fn import(
    storage: &Storage,
    tenant: TenantId,
    branch: BranchId,
    mut tar: impl AsyncRead + Send + Unpin + 'static,
) -> ApiResult<Position> {
    let mut head = Vec::new();
    let origin = read_origin(tenant, &mut tar, &mut head).await;
    let (origin, wal) = origin
        .map_err(|error| ApiError::bad_request(error.context("cannot use this data directory")))?;

    upload(&storage.ready_pageserver(tenant).await?, tenant, Cursor::new(head).chain(tar)).await?;
    start_branch(storage, branch, origin, wal).await
}

/// Works like [`import`] for an empty cluster. Its superuser has no password.
pub async fn create(
    storage: &Storage,
    initdb: &Initdb,
    tenant: TenantId,
    branch: BranchId,
) -> ApiResult<Position> {
    let (server, mut missing) = (storage.ready_pageserver(tenant).await?, None);
    loop {
        let Template { id, control_file, origin, mut wal, .. } =
            template(&server, initdb, missing).await?;
        // initdb too puts the time in the high half.
        let system_id = (chrono::Utc::now().timestamp() as u64) << 32 | random_number() >> 32;
        let mut control = ControlFile::parse(&control_file).map_err(ApiError::internal)?;
        control.set_identity(system_id, &std::array::from_fn(|_| random_number() as u8));
        set_system_id(&mut wal, system_id);
        match server
            .put_first_state_like(tenant, id, control.encode().into())
            .timeout(TRANSFER_TIMEOUT)
            .await
        {
            Err(error) if error.status() == Some(StatusCode::NOT_FOUND) && missing.is_none() => {
                missing = Some(id)
            }
            Err(error) => return Err(not_stored(error)),
            Ok(()) => {
                return start_branch(
                    storage,
                    branch,
                    CreateBranch { tenant, system_id, ..origin },
                    wal.into(),
                )
                .await;
            }
        }
    }
}

/// Returns the template. It makes a new one if Postgres has changed, or if storage has lost it.
async fn template(
    server: &Pageserver,
    initdb: &Initdb,
    missing: Option<TenantId>,
) -> ApiResult<Template> {
    static MAKING: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
    let (_one_at_a_time, fingerprint) = (MAKING.lock().await, initdb.fingerprint());
    let noted = TEMPLATE.decode::<Template>(&std::fs::read(&initdb.note).unwrap_or_default());
    if let Ok((noted, _)) = noted
        && noted.fingerprint == fingerprint
        && Some(noted.id) != missing
    {
        return Ok(noted);
    }
    let (runner, id) = (initdb.clone(), TenantId::random());
    let tar = tokio::task::spawn_blocking(move || runner.run())
        .await
        .context("initdb was interrupted")??;
    let (origin, wal) = read_origin(id, &mut &tar[..], &mut Vec::new()).await?;
    let control_file = read_file(&mut &tar[..], &mut Vec::new(), CONTROL_FILE).await?.to_vec();
    let template = Template { fingerprint, id, control_file, origin, wal: wal.into() };
    write_durably(&initdb.note, &TEMPLATE.encode(&template)).context("cannot note the template")?;
    upload(server, id, Cursor::new(tar)).await.map(|()| template)
}

/// The page servers share one object store, and a stream can be sent only once.
async fn upload(
    server: &Pageserver,
    tenant: TenantId,
    tar: impl AsyncRead + Send + 'static,
) -> ApiResult<()> {
    let chunks = ReaderStream::with_capacity(tar, CHUNK_BYTES).boxed();
    server.put_first_state(tenant, chunks).await.map_err(not_stored)
}

fn not_stored(error: ClientError) -> ApiError {
    match error {
        ClientError::Api(error) if error.status.is_client_error() => error,
        error => ApiError::unavailable(format!("cannot store the first state: {error}")),
    }
}

async fn start_branch(
    storage: &Storage,
    branch: BranchId,
    origin: CreateBranch,
    wal: Bytes,
) -> ApiResult<Position> {
    storage
        .change_wal(branch, "create the branch", |it| it.create(branch, &origin, wal.clone()))
        .await?;
    // The first page server makes the extents, and the others find them. A loop mends those that fail.
    let mut outcome = Err(ApiError::unavailable("the tenant has no page server"));
    for server in storage.pageservers(origin.tenant) {
        outcome = outcome.or(storage.attach_first_state(&server, (origin.tenant, branch)).await);
    }
    outcome?;
    storage.position((origin.tenant, branch), origin.start_lsn, None).await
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
