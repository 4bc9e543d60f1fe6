//! Following a branch's WAL.

mod kept;
mod orphans;
mod relations;
mod replication;
mod transactions;
mod writer;

use std::sync::Arc;
use std::time::Duration;

use flint_pg::{BlockTag, WalDecoder, WalError};
use flint_service::RepeatedErrorLog;
use tokio::sync::Semaphore;
use tokio::task::block_in_place;

use self::replication::{Event, Replication, Status};
use self::writer::Writer;
use crate::branch::Branch;
use crate::error::ReadError;
use crate::server::Server;
use crate::store::StoreError;

const RECONNECT_PAUSE_MIN: Duration = Duration::from_millis(10);
const RECONNECT_PAUSE_MAX: Duration = Duration::from_millis(250);
/// After a failure of this server, such as a full disk.
const FAULT_PAUSE: Duration = Duration::from_secs(1);
/// The safekeepers hear of our progress after this much, and at each of their keepalives.
const REPORT_BYTES: u64 = 1 << 20;
/// After a small batch, ingest waits this long, or for a reader. A batch for each commit
/// would cost a wake-up and a version of every key each.
const LINGER: Duration = Duration::from_millis(20);
const LINGER_BYTES_MAX: usize = 128 << 10;

/// An idle branch rests once the safekeeper has had nothing but this many keepalives for it.
const QUIET_KEEPALIVES: u32 = 3;
/// After a start, idle branches catch up a few at a time, to leave the others their connections.
static IDLE_STARTS: Semaphore = Semaphore::const_new(32);
const IDLE_START_TIME: Duration = Duration::from_secs(QUIET_KEEPALIVES as u64);

/// A page whose chain of records has probably grown long.
pub type ImageWanted = (Arc<Branch>, BlockTag);

#[derive(Debug, thiserror::Error)]
enum IngestError {
    /// Try another safekeeper.
    #[error("{0:#}")]
    Connection(anyhow::Error),
    /// Stop for good: a page built without this record could be wrong.
    #[error(transparent)]
    Wal(#[from] WalError),
    /// Start again from what the store has.
    #[error(transparent)]
    Fault(#[from] ReadError),
}

impl From<StoreError> for IngestError {
    fn from(error: StoreError) -> IngestError {
        IngestError::Fault(error.into())
    }
}

/// Ingests until shutdown or deletion, or until the WAL is beyond this build.
pub async fn follow(server: Arc<Server>, branch: Arc<Branch>) {
    let mut error_log = RepeatedErrorLog::new("ingest");
    let work = async {
        tokio::select! {
            biased;
            () = branch.rest() => {}
            turn = IDLE_STARTS.acquire() => drop(tokio::spawn(async move {
                tokio::time::sleep(IDLE_START_TIME).await;
                drop(turn);
            })),
        }
        loop {
            let Err(error) = follow_any(&server, &branch).await else {
                tracing::info!(branch = %branch.id, "rests until more of its WAL is wanted");
                branch.rest().await;
                continue;
            };
            match error {
                IngestError::Wal(error) => {
                    tracing::error!(branch = %branch.id, "ingest has halted: {error}");
                    return branch.halt(error.to_string());
                }
                _ if server.shutdown.is_cancelled() => return,
                error => error_log.failed(format_args!("branch {}: {error}", branch.id)),
            }
            branch.note_ingest(false);
            tokio::time::sleep(FAULT_PAUSE).await;
        }
    };
    // It can only be dropped between batches, since nothing in a batch awaits.
    server.shutdown.run_until_cancelled(branch.deleted.run_until_cancelled(work)).await;
}

/// Goes round the safekeepers, pausing after each round in which none gave any WAL.
/// Returns when the branch may rest.
async fn follow_any(server: &Server, branch: &Arc<Branch>) -> Result<(), IngestError> {
    let mut writer = block_in_place(|| Writer::load(server, branch))?;
    let mut pause = RECONNECT_PAUSE_MIN;
    let mut quiet = false;
    loop {
        let before = branch.ingested();
        for address in branch.attachment().safekeepers {
            let from = branch.ingested();
            let Err(error) = follow_one(server, branch, &mut writer, &address).await else {
                return Ok(());
            };
            branch.note_ingest(false);
            let IngestError::Connection(_) = error else { return Err(error) };
            if !quiet || branch.ingested() > from {
                tracing::info!(branch = %branch.id, "no WAL from {address} for now: {error}");
            }
        }
        quiet = branch.ingested() == before;
        pause = if quiet { (2 * pause).min(RECONNECT_PAUSE_MAX) } else { RECONNECT_PAUSE_MIN };
        tokio::time::sleep(pause).await;
    }
}

async fn follow_one(
    server: &Server,
    branch: &Branch,
    writer: &mut Writer<'_>,
    address: &str,
) -> Result<(), IngestError> {
    let from = writer.progress();
    let mut decoder =
        WalDecoder::new(from.end, Some(from.last_record), Some(branch.origin.system_id));
    let (user, password) = (branch.id.to_string(), server.token.expose().as_bytes());
    let status = || Status {
        server: server.id,
        ingested: branch.ingested(),
        durable: branch.status().durable_lsn,
        history_start: branch.retention().from,
        disk_is_full: *server.space.borrow(),
        disk_user: server.health.disk_user(),
    };
    assert_eq!(branch.ingested(), from.end, "the writer has no batch between connections");
    let mut replication = Replication::start(address, &user, password, status())
        .await
        .map_err(IngestError::Connection)?;
    tracing::info!(branch = %branch.id, "following {address} from {}", from.end);
    let mut quiet_keepalives = 0;
    while quiet_keepalives < QUIET_KEEPALIVES || !branch.may_rest() {
        let events = replication.next().await.map_err(IngestError::Connection)?;
        block_in_place(|| {
            let applied = events.iter().try_for_each(|event| match event {
                Event::Epoch(epoch) => Ok(branch.raise_epoch(&server.store, *epoch)?),
                Event::Keepalive => Ok(()),
                Event::Wal(wal) => {
                    let mut wal = &wal[..];
                    while let Some(record) = decoder.next_record(&mut wal)? {
                        writer.apply(&record)?;
                    }
                    Ok(())
                }
            });
            // A fault can leave half a record in the batch. Bad WAL is refused before
            // it changes anything, so the records before it are kept.
            if !matches!(applied, Err(IngestError::Fault(_))) {
                writer.commit()?;
            }
            applied
        })?;
        if events.iter().any(|event| !matches!(event, Event::Epoch(_))) {
            branch.note_ingest(true);
        }
        let wal_bytes =
            events.iter().map(|it| if let Event::Wal(wal) = it { wal.len() } else { 0 });
        if (1..LINGER_BYTES_MAX).contains(&wal_bytes.sum()) {
            branch.linger(LINGER).await;
        }
        if branch.ingested() - replication.reported.ingested >= REPORT_BYTES
            || events.iter().any(|event| matches!(event, Event::Keepalive))
        {
            replication.report(status()).await.map_err(IngestError::Connection)?;
        }
        let is_quiet = events.iter().all(|event| matches!(event, Event::Keepalive));
        quiet_keepalives = if is_quiet { quiet_keepalives.saturating_add(1) } else { 0 };
    }
    Ok(())
}
