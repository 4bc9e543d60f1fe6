//! Giving safekeepers that have lost every disk their branches back, from the object store.
//!
//! A branch then continues where its offloaded WAL ends. That forks its history if it had gone
//! further, so it needs proof that it had not, or else the operator's consent.

use std::time::Duration;

use axum::http::StatusCode;
use flint_proto::BranchId;
use flint_proto::agent_api::{Role, StopQuery};
use flint_proto::pageserver_api::BranchStatus;
use flint_proto::safekeeper_api::Tail;
use flint_service::{ApiError, ApiResult};
use futures_util::future::join_all;

use super::locks::Lock;
use super::{Fleet, computes};
use crate::model::{BranchRow, WalHome};

const STATUS_WAIT: Duration = Duration::from_secs(5);

/// Returns once the safekeepers have every branch. A conflict needs the operator.
pub async fn missing_branches(fleet: &Fleet, accept_loss: bool) -> ApiResult<()> {
    let (mut failures, mut away, mut needs_operator) = (Vec::new(), Vec::new(), false);
    let active = fleet.store.active()?;
    let ids = Vec::from_iter(active.awake().map(|it| it.id));
    let served = fleet.storage.statuses(ids, STATUS_WAIT).await;
    for branch in Vec::from_iter(active.awake().filter(|it| !served.contains_key(&it.id))) {
        let id = branch.id;
        // A group without a quorum holds up no other's branches.
        let group = fleet.layout().home(id).group;
        if away.contains(&group) {
            continue;
        }
        let is_missing = is_lost(fleet, id).await.unwrap_or_else(|error| {
            failures.push(error.message);
            away.push(group);
            false
        });
        if is_missing {
            let _lock = fleet.locks.lock(Lock::Storage(branch.tenant_id)).await?;
            let still_missing =
                fleet.store.branch_by_id(id)?.is_some() && is_lost(fleet, id).await?;
            if still_missing && let Err(error) = restore(fleet, branch, accept_loss).await {
                needs_operator |= error.status.is_client_error();
                failures.push(format!(
                    "the safekeepers have lost branch \"{}\" ({id}) of tenant \"{}\", and {error}",
                    branch.name, branch.tenant
                ));
            }
        }
    }
    match failures.join("\n") {
        all if all.is_empty() => Ok(()),
        all if needs_operator => Err(ApiError::conflict(all)),
        all => Err(ApiError::unavailable(all)),
    }
}

async fn is_lost(fleet: &Fleet, branch: BranchId) -> ApiResult<bool> {
    let home = fleet.layout().home(branch);
    if fleet.storage.group(&home.group).is_empty() && !fleet.layout().groups().is_empty() {
        return Ok(true);
    }
    // A group that has released the branch would not say, unless it has lost that too.
    match fleet.storage.branch_status(branch).await {
        Err(_) if home.moving_to.is_some() => Ok(false),
        status => Ok(status?.is_none()),
    }
}

async fn restore(fleet: &Fleet, row: &BranchRow, accept_loss: bool) -> ApiResult<()> {
    let (Fleet { storage, store, .. }, branch) = (fleet, row.id);
    let home = fleet.layout().home(branch);
    if let Some(to) = &home.moving_to {
        let served = storage.change_group(to, "find it", |it| it.statuses(&[branch])).await?;
        if served.contains_key(&branch) {
            // It was lost where it was no longer needed.
            return Ok(fleet.set_home(
                branch,
                Some(WalHome { serial: home.serial, ..WalHome::new(to.clone()) }),
            )?);
        }
    }
    let tails = storage.objects.list(&Tail::folder(branch)).await;
    let tails = tails.map_err(|error| ApiError::unavailable(format!("{error:#}")))?;
    let Tail { end, at_rest, epoch } =
        Tail::newest(&tails).ok_or(ApiError::not_found("the object store has none of its WAL"))?;
    // A group of which no member is known may yet register, and one that is adopting may have it.
    let is_homeless = storage.group(&home.group).is_empty();
    let is_complete = at_rest && epoch >= row.epoch && !is_homeless && home.moving_to.is_none();
    if !is_complete && !accept_loss {
        return Err(ApiError::conflict(format!(
            "commits after {end} may have gone with it; bring the safekeepers' disks back, or \
             continue from there with `flint up --accept-loss`, or without `flint up` with \
             `flint reconcile --accept-loss`"
        )));
    }

    // The branch will have another history after `end`.
    let mut children = store.stored_branches(&row.tenant)?;
    children.retain(|it| it.base == Some(branch));
    let endpoints = store.endpoints_on(branch)?;
    let forks = children.iter().map(|it| ("branch", it.name.as_str(), it.origin.lsn));
    let readers = store.readers(&row.tenant)?;
    let readers = readers
        .iter()
        .filter(|it| it.1 == branch)
        .map(|(name, _, lsn)| ("endpoint", name.as_str(), *lsn));
    if let Some((kind, name, lsn)) = forks.chain(readers).find(|(.., lsn)| *lsn > end) {
        return Err(ApiError::conflict(format!(
            "{kind} \"{name}\" of tenant \"{}\" is at {lsn}, past the object store's {end}; delete it first",
            row.tenant
        )));
    }

    let attached = Vec::from_iter(fleet.layout().placement(row.tenant_id).attached().cloned());
    for server in attached.iter().filter_map(|name| storage.pageserver(name)) {
        let address = &server.0.address;
        match server.status(row.ids()).await {
            Ok(BranchStatus { ingested_lsn, .. }) if ingested_lsn > end => {
                return Err(ApiError::conflict(format!(
                    "the page server at {address} has it up to {ingested_lsn}, past the object \
                     store's {end}; to give that up, stop the page server and empty its folder"
                )));
            }
            Err(error) if error.status() != Some(StatusCode::NOT_FOUND) => {
                return Err(ApiError::unavailable(error));
            }
            _ => {}
        }
    }
    // Primaries and replicas may have seen more of the branch too. A loop starts them again.
    // A host that was lost with the safekeepers never answers, and must not keep the branch away.
    let followers = endpoints.iter().filter(|row| row.role != Role::Reader);
    let stops = followers.map(|row| async move {
        if let Err(error) = computes::stop(fleet, row, StopQuery::default()).await {
            tracing::info!("cannot stop {} before its branch is restored: {error}", row.key());
        }
    });
    join_all(stops).await;

    store.forget_passwords_after(branch, end)?;
    store.update_settings(branch, |settings| settings.rebased(end))?;
    let any = fleet.layout().groups().into_iter().next().cloned();
    let group = any.filter(|_| is_homeless).unwrap_or(home.group);
    fleet.set_home(branch, Some(WalHome { serial: home.serial, ..WalHome::new(group) }))?;
    storage.change_wal(branch, "restore it", |it| it.restore(branch)).await?;
    tracing::info!("restored branch {branch} from the object store, up to {end}");
    // Endpoints of the tenant's other branches may have been waiting for this one too.
    for endpoint in store.active()?.endpoints_of(&row.tenant) {
        fleet.retries.forget(&endpoint.key());
    }
    Ok(())
}
