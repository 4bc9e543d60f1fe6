//! The routes that take a branch to another point in place.

use axum::Json;
use flint_control::restores::{ResetBranch, RestoreBranch, RestoredBranch};
use flint_service::ApiError;
use utoipa_axum::routes;

use super::extract::{Answer, Body, BranchParams, BranchPath, Caller, Shared};
use super::scope::{ReadOnly, Routes, Scope};
use super::views;
use crate::ops::restores::{self, Outcome};

pub fn routes(routes: Routes) -> Routes {
    routes.add(Scope::Branch, ReadOnly::Refused, routes!(restore_branch)).add(
        Scope::Branch,
        ReadOnly::Refused,
        routes!(reset_branch),
    )
}

fn answer(
    api: &Shared,
    Outcome { branch, backup, disabled_subscriptions }: Outcome,
) -> Answer<RestoredBranch> {
    let (branch, backup) = (views::branch(api, branch), backup.map(|it| views::branch(api, it)));
    Ok(Json(RestoredBranch { branch, backup, disabled_subscriptions }))
}

/// Take a branch back to a point, in place
///
/// Its URLs, settings and endpoints stay, and its sessions end. Its state from before becomes a backup
/// branch. Without a `request_id`, the same call again restores the branch again.
#[utoipa::path(post, tag = "branches", path = "/v1/tenants/{tenant}/branches/{branch}/restore", params(BranchParams), request_body = RestoreBranch,
    responses((status = 200, description = "Its endpoints take queries", body = RestoredBranch)))]
async fn restore_branch(
    api: Shared,
    caller: Caller,
    path: BranchPath,
    Body(request): Body<RestoreBranch>,
) -> Answer<RestoredBranch> {
    if request.at.is_none() && request.from.as_ref().is_none_or(|from| *from == path.branch) {
        return Err(ApiError::bad_request(
            "a restore needs a point, or another branch to restore from",
        ));
    }
    let branch = (&path.tenant, &path.branch);
    answer(&api, restores::restore(&api.fleet, &caller, branch, request, false).await?)
}

/// Give a branch all that its parent has now, in place
///
/// This is a restore from the end of the parent.
#[utoipa::path(post, tag = "branches", path = "/v1/tenants/{tenant}/branches/{branch}/reset", params(BranchParams), request_body = ResetBranch,
    responses((status = 200, description = "Its endpoints take queries", body = RestoredBranch)))]
async fn reset_branch(
    api: Shared,
    caller: Caller,
    path: BranchPath,
    body: Body<ResetBranch>,
) -> Answer<RestoredBranch> {
    let request = RestoreBranch { request_id: body.0.request_id, ..RestoreBranch::default() };
    let branch = (&path.tenant, &path.branch);
    answer(&api, restores::restore(&api.fleet, &caller, branch, request, true).await?)
}
