//! Giving safekeepers that have lost every disk their branches back, from the object store.
//!
//! A branch then continues where its offloaded WAL ends. That forks its history if it had gone
//! further, so it needs proof that it had not, or else the operator's consent.

use axum::http::StatusCode;
use flint_proto::agent_api::StopQuery;
use flint_proto::pageserver_api::BranchStatus;
use flint_proto::safekeeper_api::Tail;
use flint_service::ApiError;

use crate::Controller;
use crate::storage::{self, call_any};
use crate::store::{BranchRow, Stage, Window};

/// Returns once the safekeepers have every branch.
pub async fn missing_branches(controller: &Controller, accept_loss: bool) -> Result<(), ApiError> {
    let mut refusals = Vec::new();
    for branch in controller.store.branches_in(Stage::Awake)? {
        let id = branch.id;
        if storage::branch_status(controller, id).await?.is_none() {
            let _claim = controller.filling_storage.claim(&branch.tenant_id).await?;
            let still_missing = controller.store.branch_by_id(id)?.is_some()
                && storage::branch_status(controller, id).await?.is_none();
            if still_missing && let Err(error) = restore(controller, &branch, accept_loss).await {
                refusals.push(format!("the safekeepers have lost branch {id}, and {error}"));
            }
        }
    }
    if refusals.is_empty() { Ok(()) } else { Err(ApiError::conflict(refusals.join("\n"))) }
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
    let is_complete = at_rest && epoch >= controller.store.epoch(branch)?;
    if !is_complete && !accept_loss {
        return Err(ApiError::conflict(format!(
            "commits after {end} may have gone with it; bring the safekeepers' disks back, or \
             continue from there with `flint up --accept-loss`"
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
    // They may have seen more of it too. The background loop starts them again.
    for row in &endpoints {
        if let Err(error) = agents.stop(&row.agent, &row.key(), StopQuery::default()).await
            && !accept_loss
        {
            return Err(error);
        }
    }

    store.forget_passwords_after(branch, end)?;
    let path = format!("/v1/branches/{branch}/restore");
    let call = |server: &str| client.post(server, &path).timeout(storage::LONG_CALL);
    call_any("restore it", &storage.safekeeper_http, call).await?;
    tracing::info!("restored branch {branch} from the object store, up to {end}");
    Ok(())
}
