//! The routes of branches.

use axum::extract::Query;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use flint_control::api::{
    Branch, ChangeBranch, CreateBranch, CreatedBranch, DeleteBranch, ExportQuery, MoveBranch, Page,
    PageQuery, RenameBranch, Replicas, Upgrade, UpgradeQuery,
};
use flint_service::{ApiError, ApiResult};
use futures_util::StreamExt;
use utoipa_axum::routes;

use super::extract::{
    Answer, Body, BranchParams, BranchPath, Caller, Done, Paged, Shared, TenantParams, TenantPath,
    page,
};
use super::scope::{Place, ReadOnly, Routes, Scope};
use super::views;
use crate::actuate::computes;
use crate::model::BranchRow;
use crate::ops::{branches, deletion, export, placement, replicas, suspension, upgrade};
use crate::store::Window;

pub fn routes(routes: Routes) -> Routes {
    routes
        .add(Scope::List, ReadOnly::MayGet, routes!(list_branches))
        .add(
            Scope::Branch,
            ReadOnly::MayGet,
            routes!(get_branch, create_branch, change_branch, delete_branch),
        )
        .add(Scope::Branch, ReadOnly::Refused, routes!(rename_branch))
        .add(Scope::Branch, ReadOnly::Refused, routes!(keep_replicas))
        .add(Scope::Branch, ReadOnly::Refused, routes!(upgrade_branch))
        .add(Scope::Branch, ReadOnly::Refused, routes!(export_branch))
        .add(Scope::Admin, ReadOnly::Refused, routes!(move_branch))
}

/// List a tenant's branches
#[utoipa::path(get, tag = "branches", path = "/v1/tenants/{tenant}/branches", params(TenantParams, PageQuery),
    responses((status = 200, description = "A page of branches", body = Page<Branch>)))]
async fn list_branches(
    api: Shared,
    caller: Caller,
    path: TenantPath,
    query: Query<PageQuery>,
) -> Paged<Branch> {
    api.fleet.store.find_tenant(&path.tenant)?;
    let fetch = |window: Window| api.fleet.store.branches(&path.tenant, window.seen_by(&caller));
    let Page { items, next } = page(&query, |row: &BranchRow| row.name.clone(), fetch)?;
    Ok(Json(Page { items: items.into_iter().map(|row| views::branch(&api, row)).collect(), next }))
}

/// Show a branch
#[utoipa::path(get, tag = "branches", path = "/v1/tenants/{tenant}/branches/{branch}", params(BranchParams),
    responses((status = 200, description = "The branch", body = Branch)))]
async fn get_branch(api: Shared, path: BranchPath) -> Answer<Branch> {
    let row = computes::with_latest_settings(&api.fleet, path.find(&api)?).await?;
    Ok(Json(views::branch(&api, row)))
}

/// Make a branch, which copies nothing
///
/// The same request again finds the branch that it made.
#[utoipa::path(put, tag = "branches", path = "/v1/tenants/{tenant}/branches/{branch}", params(BranchParams), request_body = CreateBranch,
    responses((status = 200, description = "The branch", body = CreatedBranch)))]
async fn create_branch(
    api: Shared,
    caller: Caller,
    path: BranchPath,
    body: Body<CreateBranch>,
) -> Answer<CreatedBranch> {
    let (row, is_new) =
        branches::create(&api.fleet, &caller, &path.tenant, &path.branch, body.0).await?;
    Ok(Json(CreatedBranch { branch: views::branch(&api, row), is_new }))
}

/// Give a branch another name, and keep its URLs
///
/// A token for some branches must be for both names.
#[utoipa::path(post, tag = "branches", path = "/v1/tenants/{tenant}/branches/{branch}/rename", params(BranchParams), request_body = RenameBranch,
    responses((status = 200, description = "The branch", body = Branch)))]
async fn rename_branch(
    api: Shared,
    caller: Caller,
    path: BranchPath,
    body: Body<RenameBranch>,
) -> Answer<Branch> {
    let row =
        branches::rename(&api.fleet, &caller, &path.tenant, (&path.branch, body.0.to)).await?;
    Ok(Json(views::branch(&api, row)))
}

/// Change a branch's Postgres settings, its protection, or when it is suspended or expires
///
/// It returns when the branch's running endpoints have been given the settings. Those on a host that
/// is away get them when it is back.
#[utoipa::path(patch, tag = "branches", path = "/v1/tenants/{tenant}/branches/{branch}", params(BranchParams), request_body = ChangeBranch,
    responses((status = 200, description = "The branch", body = Branch)))]
async fn change_branch(
    api: Shared,
    caller: Caller,
    path: BranchPath,
    body: Body<ChangeBranch>,
) -> Answer<Branch> {
    let ChangeBranch { settings, suspend_after_seconds, expires, protected } = body.0;
    let lifetime = (expires.map(branches::expiry).transpose()?, protected);
    let branch = path.find(&api)?;
    // A request that is refused must not have changed the settings.
    branches::with_lifetime(&caller, branch.clone(), lifetime)?;
    if suspend_after_seconds == Some(Some(0)) {
        return Err(ApiError::bad_request(
            "a branch is suspended after at least a second, or never",
        ));
    }
    branches::set_settings(&api.fleet, &caller, &branch, settings).await?;
    if let Some(seconds) = suspend_after_seconds {
        suspension::set_idle_time(&api.fleet, &branch, seconds).await?;
    }
    if lifetime != (None, None) {
        branches::set_lifetime(&api.fleet, &caller, &branch, lifetime).await?;
    }
    Ok(Json(views::branch(&api, path.find(&api)?)))
}

/// Move a branch's WAL to another group of safekeepers, while it serves
#[utoipa::path(post, tag = "branches", path = "/v1/tenants/{tenant}/branches/{branch}/move", params(BranchParams), request_body = MoveBranch,
    responses((status = 200, description = "That group has it", body = Branch)))]
async fn move_branch(api: Shared, path: BranchPath, body: Body<MoveBranch>) -> Answer<Branch> {
    let row = path.find(&api)?;
    placement::move_branch(&api.fleet, &row, &body.0.to).await?;
    Ok(Json(views::branch(&api, row)))
}

/// Delete a branch
///
/// Without `cascade`, it must have no endpoint and no branch of its own. Nothing is deleted if any of
/// the branches is protected, or is not among those of the token.
#[utoipa::path(delete, tag = "branches", path = "/v1/tenants/{tenant}/branches/{branch}", params(BranchParams, DeleteBranch),
    responses((status = 204, description = "It is gone")))]
async fn delete_branch(
    api: Shared,
    caller: Caller,
    path: BranchPath,
    query: Query<DeleteBranch>,
) -> Done {
    deletion::delete(&api.fleet, &caller, (&path.tenant, &path.branch), query.cascade).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Keep a number of replicas of a branch, or have it follow the load
#[utoipa::path(put, tag = "branches", path = "/v1/tenants/{tenant}/branches/{branch}/replicas", params(BranchParams), request_body = Replicas,
    responses((status = 200, description = "They take queries", body = Replicas)))]
async fn keep_replicas(
    api: Shared,
    caller: Caller,
    path: BranchPath,
    body: Body<Replicas>,
) -> Answer<Replicas> {
    replicas::set(&api.fleet, &caller, &path.find(&api)?, body.0).await.map(Json)
}

/// Give a branch's running endpoints the programs that their hosts have now
///
/// Outdated replicas and readers restart one at a time. Then the primary switches over to a replica, or
/// restarts if none is fit or it has unlogged data. After an error, the same call goes on from there.
#[utoipa::path(post, tag = "branches", path = "/v1/tenants/{tenant}/branches/{branch}/upgrade", params(BranchParams, UpgradeQuery),
    responses((status = 200, description = "What was done", body = Upgrade)))]
async fn upgrade_branch(
    api: Shared,
    path: BranchPath,
    query: Query<UpgradeQuery>,
) -> Answer<Upgrade> {
    let (branch, mut steps) = (path.find(&api)?, Vec::new());
    while (steps.is_empty() || !query.one_step)
        && let Some(step) = upgrade::step(&api.fleet, branch.id).await?
    {
        steps.push(step);
    }
    Ok(Json(Upgrade { steps }))
}

/// Download a data directory for stock PostgreSQL 18
#[utoipa::path(get, tag = "branches", path = "/v1/tenants/{tenant}/branches/{branch}/export", params(BranchParams, ExportQuery),
    responses((status = 200, description = "A tar", content_type = "application/x-tar")))]
async fn export_branch(
    api: Shared,
    caller: Caller,
    Extension(place): Extension<Place>,
    path: BranchPath,
    query: Query<ExportQuery>,
) -> ApiResult<Response> {
    let (fleet, at) = (api.fleet.clone(), query.at.as_deref());
    let tar = export::tar(fleet, &caller, &path.tenant, &path.branch, at).await?;
    let tar = axum::body::Body::from_stream(tar.into_data_stream().inspect(move |_| {
        let _until_the_end = &place;
    }));
    Ok(([(header::CONTENT_TYPE, "application/x-tar")], tar).into_response())
}
