//! Beginning to follow a stock primary, and cutting over from it.
//!
//! A cutover is recorded once the source takes no more writes and the branch has all its WAL. Until
//! then a crash leaves the branch following, perhaps a source that is closed, and the cutover can
//! be repeated. From then on it is an ordinary promotion on a branch without a primary.

use std::time::Duration;

use anyhow::{Context, ensure};
use flint_control::api::{Follow, Promotion};
use flint_control::events::EventKind;
use flint_pg::Lsn;
use flint_proto::pageserver_api::Position;
use flint_proto::{BranchId, TenantId};
use flint_service::{ApiError, ApiResult};
use postgres_protocol::escape::escape_literal;
use tokio::time::{sleep, timeout};

use crate::actuate::locks::{Guard, Lock};
use crate::actuate::{Fleet, relay};
use crate::clients::source;
use crate::model::{BranchRow, Source, SourceLogin};

const POLL: Duration = Duration::from_millis(10);
/// How long the branch gets to catch up while the source still takes writes.
const CATCH_UP_WAIT: Duration = Duration::from_secs(60);
/// A source that has been closed for this long without a cutover is opened again.
const CLOSED_WAIT: Duration = Duration::from_secs(30);
const ADVICE: &str = "If you have shut the source down, give --stopped-at the \"Latest checkpoint \
    location\" that pg_controldata prints. --accept-loss cuts over with what Flint has.";
/// Postgres's highest `checkpoint_timeout`.
const CHECKPOINT_WAIT: Duration = Duration::from_secs(24 * 3600);

/// Returns where the history of a new root branch begins, and gives the branch a slot of its own.
/// A loop removes that slot again, unless the branch gets its row while the caller holds the guard.
pub async fn begin<'a>(
    fleet: &'a Fleet,
    ids @ (tenant, branch): (TenantId, BranchId),
    first: Position,
    follow: &Follow,
) -> ApiResult<(Position, Guard<'a>)> {
    let slot = format!("flint_{tenant}");
    let copy = format!(
        "select pg_copy_physical_replication_slot({}, '{slot}', false)",
        escape_literal(&follow.slot)
    );
    let source = SourceLogin { login: follow.login.clone(), timeline: follow.timeline, slot };
    let start = catch_up(fleet, ids, first, &source).await?;
    let guard = fleet.locks.lock(Lock::Slot(branch)).await?;
    fleet.store.add_source_login(branch, &source)?;
    let made = source::run(&source.login, &copy).await.context("cannot make a slot on the source");
    made.map(|()| (start, guard)).map_err(failure)
}

/// Relays WAL to a new root branch until its history can begin, and returns that point.
///
/// The first state is the end of a base backup, which does not say who holds exclusive locks. The
/// source's next checkpoint lists those, and an export needs a checkpoint too.
async fn catch_up(
    fleet: &Fleet,
    ids: (TenantId, BranchId),
    first: Position,
    source: &SourceLogin,
) -> ApiResult<Position> {
    let checkpointed = async {
        loop {
            let end = fleet.storage.known_status(ids.1).await?.end_lsn;
            let position = fleet.storage.position(ids, end, None).await?;
            if position.export_wal >= first.lsn {
                return Ok(position);
            }
            sleep(10 * POLL).await;
        }
    };
    let outcome = tokio::select! {
        found = timeout(CHECKPOINT_WAIT, checkpointed) => {
            found.unwrap_or_else(|_| Err(ApiError::conflict("the source makes no checkpoint")))
        }
        Err(error) = relay::run(fleet, ids, source, false) => Err(failure(error)),
    };
    fleet.relays.lock().remove(&ids.1);
    outcome.map_err(|error| error.context("the controller cannot follow the source"))
}

pub fn refuse_if_following(branch: &BranchRow, what: &str) -> ApiResult<()> {
    let Some(Source { address, .. }) = &branch.source else { return Ok(()) };
    Err(ApiError::conflict(format!(
        "branch \"{}\" follows the primary at {address}, so it cannot {what}; to cut over, start a \
         replica and run `flint endpoint promote` on it",
        branch.name
    )))
}

/// Returns when the branch has all the source's commits, and follows it no more.
pub async fn cut_over(fleet: &Fleet, branch: BranchId, how: Promotion) -> ApiResult<()> {
    let _lock = fleet.locks.lock(Lock::Source(branch)).await?;
    let Some(row) = fleet.store.branch_by_id(branch)? else { return Ok(()) };
    let Some(source) = &row.source else { return Ok(()) };
    let taken = match how.stopped_at {
        Some(checkpoint) => check_shutdown(fleet, &row, checkpoint).await,
        None => take_all_commits(fleet, &row, source, how.accept_loss).await,
    };
    let outcome = match taken {
        Ok(()) => "with all its commits",
        Err(error) if how.accept_loss => {
            tracing::info!("tenant {} leaves its source, although {error:#}", row.tenant);
            "on request, without knowing that it has all its commits"
        }
        Err(error) => {
            return Err(ApiError::conflict(format!("cannot cut over: {error:#}\n{ADVICE}")));
        }
    };
    // A loop then removes the slot from the source.
    let _primary_lock = fleet.locks.lock(Lock::Primary(branch)).await?;
    fleet.store.change_source(branch, None)?;
    let message = format!("The branch left the primary at {}, {outcome}.", source.address);
    fleet.record_event(&row, EventKind::Source, &message);
    Ok(())
}

async fn take_all_commits(
    fleet: &Fleet,
    row: &BranchRow,
    from: &Source,
    accept_loss: bool,
) -> anyhow::Result<()> {
    let source = fleet.store.source_login(row.id)?;
    let (connection, end) = source::replicate(&source, row.origin.system_id).await?;
    let (is_superuser, login) = (connection.is_superuser, &source.login);
    connection.close().await;
    ensure!(
        is_superuser,
        "the role \"{}\" is no superuser, so it cannot end the writes on the source",
        login.user
    );
    let check = async || {
        let losses = if accept_loss { Vec::new() } else { source::losses(login, from).await? };
        ensure!(losses.is_empty(), "on the source,\n{}", losses.join("\n"));
        Ok(())
    };
    check().await?;
    await_wal(fleet, row, end, CATCH_UP_WAIT).await?;

    // After a crash, the source may have been closed already.
    let reopening = match &from.reopening {
        Some(statements) => statements.clone(),
        None => source::reopening(login).await?,
    };
    let record =
        |reopening| fleet.store.change_source(row.id, Some(&Source { reopening, ..from.clone() }));
    record(Some(reopening.clone()))?;
    let closed = async {
        let end = source::close(login).await.context("cannot end the writes on the source")?;
        tokio::try_join!(check(), await_wal(fleet, row, end, CLOSED_WAIT)).map(drop)
    };
    let closed = timeout(CLOSED_WAIT, closed).await.context("it takes too long").and_then(|it| it);
    let (Err(error), false) = (&closed, accept_loss) else { return closed };
    match source::configure(login, &reopening).await.and_then(|()| record(None)) {
        Ok(()) => anyhow::bail!("{error:#}\nThe source takes writes again."),
        Err(also) => anyhow::bail!("{error:#}\nThe source may still refuse writes: {also:#}"),
    }
}

/// The branch's WAL cannot show that its last shutdown was the source's last, so the user says that.
async fn check_shutdown(fleet: &Fleet, row: &BranchRow, checkpoint: Lsn) -> anyhow::Result<()> {
    let end = fleet.storage.known_status(row.id).await?.end_lsn;
    let Position { last_record, export_wal, .. } =
        fleet.storage.position(row.ids(), end, None).await?;
    // Only a shutdown checkpoint is its own redo point.
    ensure!(
        [last_record, export_wal] == [checkpoint; 2],
        "the branch does not end with a shutdown checkpoint at {checkpoint}; start the source, \
         let the tenant catch up, and shut the source down again"
    );
    Ok(())
}

async fn await_wal(fleet: &Fleet, row: &BranchRow, end: Lsn, wait: Duration) -> anyhow::Result<()> {
    let reached = async {
        while fleet.storage.known_status(row.id).await?.end_lsn < end {
            sleep(POLL).await;
        }
        Ok(())
    };
    timeout(wait, reached).await.with_context(|| match fleet.relays.lock().get(&row.id) {
        Some(Err(cause)) => format!("the branch gets no WAL from the source: {cause}"),
        _ => format!("the branch has not caught up with the source in {wait:?}"),
    })?
}

fn failure(error: anyhow::Error) -> ApiError {
    ApiError::conflict(format!("{error:#}"))
}
