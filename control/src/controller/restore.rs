//! Giving safekeepers that have lost every disk their branches back, from the object store.
//!
//! A branch then continues where its offloaded WAL ends. That forks its history if it had gone
//! further, so it needs proof that it had not, or else the operator's consent.

use std::time::{Duration, Instant};

use axum::http::StatusCode;
use flint_proto::BranchId;
use flint_proto::agent_api::{Role, StopQuery};
use flint_proto::pageserver_api::BranchStatus;
use flint_proto::safekeeper_api::Tail;
use flint_service::{ApiError, RepeatedErrorLog};
use futures_util::future::join_all;

use crate::Controller;
use crate::storage::{self, call_any};
use crate::store::{BranchRow, Stage, Window};

const RETRY_PAUSE: Duration = Duration::from_secs(1);
/// The safekeepers can lose their disks while the controller runs.
const CHECK_INTERVAL: Duration = Duration::from_secs(60);
/// Services start in any order, so one that is away is reported only after this long.
const QUIET_TIME: Duration = Duration::from_secs(60);
const LOOK_WAIT: Duration = Duration::from_secs(1);

pub async fn forever(controller: &Controller) {
    let mut error_log = RepeatedErrorLog::new("check that the safekeepers have every branch");
    loop {
        let started = Instant::now();
        while let Err(error) = missing_branches(controller, false).await {
            if error.status.is_client_error() || started.elapsed() > QUIET_TIME {
                error_log.failed(error);
            }
            tokio::time::sleep(RETRY_PAUSE).await;
        }
        error_log.note(anyhow::Ok(()));
        tokio::time::sleep(CHECK_INTERVAL).await;
    }
}

/// A start on a lost branch would occupy its agent while it waits for WAL, and a restore waits for
/// that agent. Safekeepers that cannot answer stop no start, since a reader does not need them.
pub async fn refuse_if_lost(controller: &Controller, branch: BranchId) -> Result<(), ApiError> {
    match tokio::time::timeout(LOOK_WAIT, storage::branch_status(controller, branch)).await {
        Ok(Ok(None)) => Err(ApiError::unavailable(
            "the safekeepers have lost the branch, and it is not back from the object store",
        )),
        _ => Ok(()),
    }
}

/// Returns once the safekeepers have every branch. A conflict needs the operator.
pub async fn missing_branches(controller: &Controller, accept_loss: bool) -> Result<(), ApiError> {
    let (mut failures, mut needs_operator) = (Vec::new(), false);
    for branch in controller.store.branches_in(Stage::Awake)? {
        let id = branch.id;
        if storage::branch_status(controller, id).await?.is_none() {
            let _claim = controller.filling_storage.claim(&branch.tenant_id).await?;
            let still_missing = controller.store.branch_by_id(id)?.is_some()
                && storage::branch_status(controller, id).await?.is_none();
            if still_missing && let Err(error) = restore(controller, &branch, accept_loss).await {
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

async fn restore(
    controller: &Controller,
    row: &BranchRow,
    accept_loss: bool,
) -> Result<(), ApiError> {
    let (Controller { agents, client, objects, storage, store, .. }, branch) = (controller, row.id);
    let tails = objects.list(&Tail::folder(branch)).await;
    let tails = tails.map_err(|error| ApiError::unavailable(format!("{error:#}")))?;
    let Tail { end, at_rest, epoch } =
        Tail::newest(&tails).ok_or(ApiError::not_found("the object store has none of its WAL"))?;
    let is_complete = at_rest && epoch >= row.epoch;
    if !is_complete && !accept_loss {
        return Err(ApiError::conflict(format!(
            "commits after {end} may have gone with it; bring the safekeepers' disks back, or \
             continue from there with `flint up --accept-loss`, or without `flint up` by \
             POST /v1/reconcile?accept_loss=true"
        )));
    }

    // The branch will have another history there.
    let (others, endpoints) =
        (store.branches(&row.tenant, Window::ALL)?, store.endpoints_on(branch)?);
    let forks = others
        .iter()
        .filter(|it| it.base == Some(branch))
        .map(|it| ("branch", &it.name, it.origin.lsn));
    let readers = endpoints.iter().filter_map(|it| Some(("endpoint", &it.name, it.at?)));
    if let Some((kind, name, lsn)) = forks.chain(readers).find(|(.., lsn)| *lsn > end) {
        return Err(ApiError::conflict(format!(
            "{kind} \"{name}\" of tenant \"{}\" is at {lsn}, past the object store's {end}; delete it first",
            row.tenant
        )));
    }

    for server in &storage.pageserver_http {
        match client.get(server, &storage::path_of(row)).fetch().await {
            Ok(BranchStatus { ingested_lsn, .. }) if ingested_lsn > end => {
                return Err(ApiError::conflict(format!(
                    "the page server at {server} has it up to {ingested_lsn}, past the object \
                     store's {end}; to give that up, stop the page server and empty its folder"
                )));
            }
            Err(error) if error.status() != Some(StatusCode::NOT_FOUND) => {
                return Err(ApiError::unavailable(error));
            }
            _ => {}
        }
    }
    // These may have seen more of it too, unlike a reader. The background loop starts them again.
    // A host that was lost with the safekeepers never answers, and must not keep the branch away.
    let followers = endpoints.iter().filter(|row| row.role != Role::Reader);
    let stops = followers.map(|row| async move {
        let key = row.key();
        if let Err(error) = agents.stop(&row.agent, &key, StopQuery::default()).await {
            tracing::info!("cannot stop {key} before its branch is restored: {error}");
        }
    });
    join_all(stops).await;

    store.forget_passwords_after(branch, end)?;
    store.update_settings(branch, |settings| settings.rebased(end))?;
    let path = format!("/v1/branches/{branch}/restore");
    let call = |server: &str| client.post(server, &path).timeout(storage::LONG_CALL);
    call_any("restore it", &storage.safekeeper_http, call).await?;
    tracing::info!("restored branch {branch} from the object store, up to {end}");
    // Endpoints of the tenant's other branches may have been waiting for this one too.
    for endpoint in store.endpoints(Some(&row.tenant))? {
        controller.retries.forget(&endpoint.key());
    }
    Ok(())
}
