//! Beginning to follow a stock primary, and cutting over from it.
//!
//! A cutover is recorded once the source takes no more writes and the branch has all its WAL. Until
//! then a crash leaves the branch following, perhaps a source that is closed, and the cutover can
//! be repeated. From then on it is an ordinary promotion on a branch without a primary.

use std::io::ErrorKind;
use std::time::Duration;

use anyhow::{Context, ensure};
use flint_control::api::Follow;
use flint_control::events::EventKind;
use flint_pg::Lsn;
use flint_proto::pageserver_api::Position;
use flint_proto::{BranchId, TenantId};
use flint_service::{ApiError, ApiResult};
use tokio::time::{sleep, timeout};

use crate::actuate::locks::Lock;
use crate::actuate::{Fleet, relay};
use crate::clients::source;
use crate::model::{BranchRow, Source, SourceLogin, slot_name};

const POLL: Duration = Duration::from_millis(10);
/// How long the branch gets to catch up while the source still takes writes.
const CATCH_UP_WAIT: Duration = Duration::from_secs(60);
/// A source that has been closed for this long without a cutover is opened again.
const CLOSED_WAIT: Duration = Duration::from_secs(30);
const SLOT_WAIT: Duration = Duration::from_secs(15);
/// Postgres's highest `checkpoint_timeout`.
const CHECKPOINT_WAIT: Duration = Duration::from_secs(24 * 3600);

/// Relays WAL to a new root branch until its history can begin, and returns that point.
///
/// The first state is the end of a base backup, which does not say who holds exclusive locks. The
/// source's next checkpoint lists those, and an export needs a checkpoint too.
pub async fn catch_up(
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
        Err(error) = relay::run(fleet, ids, source, None) => Err(failure(error)),
    };
    fleet.relays.lock().remove(&ids.1);
    outcome.map_err(|error| error.context("the controller cannot follow the source"))
}

/// Makes the tenant's own slot. That is the last step before its row, so that an import which fails
/// leaves nothing on the source that could fill its disk.
pub async fn make_slot(tenant: TenantId, follow: &Follow) -> ApiResult<()> {
    let (from, to) = (postgres_protocol::escape::escape_literal(&follow.slot), slot_name(tenant));
    let copy = format!("select pg_copy_physical_replication_slot({from}, '{to}', false)");
    source::run(&follow.login, &copy)
        .await
        .context("cannot make a slot on the source")
        .map_err(failure)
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
pub async fn cut_over(fleet: &Fleet, branch: BranchId, accept_loss: bool) -> ApiResult<()> {
    let _lock = fleet.locks.lock(Lock::Source(branch)).await?;
    let Some(row) = fleet.store.branch_by_id(branch)? else { return Ok(()) };
    let Some(source) = &row.source else { return Ok(()) };
    let outcome = match take_all_commits(fleet, &row, source, accept_loss).await {
        Ok(()) => "with all its commits",
        Err(error) if accept_loss => {
            tracing::info!("tenant {} leaves its source, although {error:#}", row.tenant);
            "on request, without knowing that it has all its commits"
        }
        Err(error) => {
            let advice = "--accept-loss cuts over with what Flint has";
            return Err(ApiError::conflict(format!("cannot cut over: {error:#}\n{advice}")));
        }
    };
    let message = format!("The branch left the primary at {}, {outcome}.", source.address);
    leave(fleet, &row, source).await?;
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
    let (connection, end) = match source::replicate(&source, row.origin.system_id).await {
        Err(error) if is_refused(&error) && ends_with_shutdown(fleet, row).await? => return Ok(()),
        reached => reached?,
    };
    let (is_superuser, login) = (connection.is_superuser, &source.login);
    connection.close().await;
    ensure!(
        is_superuser,
        "the role \"{}\" cannot end the writes on the source, because it is no superuser; make it \
         one, or shut the source down with `pg_ctl stop`, and try again",
        login.user
    );
    let check = async || {
        let losses = if accept_loss { Vec::new() } else { source::losses(login, from).await? };
        ensure!(losses.is_empty(), "on the source,\n{}", losses.join("\n"));
        Ok(())
    };
    check().await?;
    await_wal(fleet, row, end, CATCH_UP_WAIT).await?;

    let reopening = source::reopening(login).await?;
    let closed = async {
        let end = source::close(login).await.context("cannot end the writes on the source")?;
        tokio::try_join!(check(), await_wal(fleet, row, end, CLOSED_WAIT)).map(drop)
    };
    let closed = timeout(CLOSED_WAIT, closed).await.context("it takes too long").and_then(|it| it);
    let (Err(error), false) = (&closed, accept_loss) else { return closed };
    match source::configure(login, &reopening).await {
        Ok(()) => anyhow::bail!("{error:#}\nThe source takes writes again."),
        Err(also) => anyhow::bail!("{error:#}\nThe source may still refuse writes: {also:#}"),
    }
}

fn is_refused(error: &anyhow::Error) -> bool {
    error
        .downcast_ref::<std::io::Error>()
        .is_some_and(|it| it.kind() == ErrorKind::ConnectionRefused)
}

/// Only a shutdown checkpoint is its own redo point.
async fn ends_with_shutdown(fleet: &Fleet, row: &BranchRow) -> ApiResult<bool> {
    let end = fleet.storage.known_status(row.id).await?.end_lsn;
    let Position { last_record, export_wal, .. } =
        fleet.storage.position(row.ids(), end, None).await?;
    Ok(last_record == export_wal)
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

/// Records that the branch follows no more. The source may be gone, so this does not wait for its
/// slot to be removed.
async fn leave(fleet: &Fleet, row: &BranchRow, from: &Source) -> ApiResult<()> {
    let removal = remove_slot(fleet, row, from);
    let _lock = fleet.locks.lock(Lock::Primary(row.id)).await?;
    fleet.store.remove_source(row.id)?;
    tokio::spawn(removal);
    Ok(())
}

/// The result waits for the relay to end, and then removes the source's slot.
pub fn remove_slot(
    fleet: &Fleet,
    row: &BranchRow,
    from: &Source,
) -> impl Future<Output = ()> + use<> {
    let address = from.address.clone();
    let (source, slot) = (fleet.store.source_login(row.id), slot_name(row.tenant_id));
    async move {
        let dropped = async { timeout(SLOT_WAIT, source::drop_slot(&source?.login, &slot)).await? };
        if let Err(error) = dropped.await {
            tracing::warn!(
                "the slot {slot} keeps WAL on {address} until you remove it there with \
                 pg_drop_replication_slot(): {error:#}"
            );
        }
    }
}

fn failure(error: anyhow::Error) -> ApiError {
    ApiError::conflict(format!("{error:#}"))
}
