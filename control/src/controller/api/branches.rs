//! The routes of branches.

use axum::Json;
use axum::extract::{Path, Query, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use flint_control::api::{
    Branch, BranchUrls, ChangeBranch, CreateBranch, ExportQuery, Page, PageQuery, Password,
    Replicas,
};
use flint_proto::agent_api::{Name, Role};
use flint_service::ApiResult;
use utoipa_axum::routes;

use super::extract::{Answer, Body, Done, Shared, TenantPath, page};
use super::scope::{Routes, Scope};
use super::state::Api;
use super::views;
use crate::actuate::{computes, stored_branches};
use crate::model::BranchRow;
use crate::ops::{branches, credentials, export, replicas};
use crate::store::Window;

#[derive(serde::Deserialize, utoipa::IntoParams)]
#[into_params(parameter_in = Path)]
struct BranchPath {
    tenant: Name,
    branch: Name,
}

impl BranchPath {
    fn find(&self, api: &Api) -> ApiResult<BranchRow> {
        api.fleet.store.find_branch(&self.tenant, &self.branch)
    }
}

pub fn routes(routes: Routes) -> Routes {
    routes
        .add(Scope::Tenant, routes!(list_branches))
        .add(Scope::Tenant, routes!(get_branch, create_branch, change_branch, delete_branch))
        .add(Scope::Tenant, routes!(branch_urls))
        .add(Scope::Tenant, routes!(keep_replicas))
        .add(Scope::Tenant, routes!(set_password))
        .add(Scope::Tenant, routes!(export_branch))
}

/// List a tenant's branches
#[utoipa::path(get, tag = "branches", path = "/v1/tenants/{tenant}/branches", params(TenantPath, PageQuery),
    responses((status = 200, description = "A page of branches", body = Page<Branch>)))]
async fn list_branches(
    State(api): Shared,
    Path(path): Path<TenantPath>,
    Query(query): Query<PageQuery>,
) -> Answer<Page<Branch>> {
    api.fleet.store.find_tenant(&path.tenant)?;
    let fetch = |window: Window| api.fleet.store.branches(&path.tenant, window);
    let Page { items, next } = page(&query, |row: &BranchRow| &row.name, fetch)?;
    Ok(Json(Page { items: items.into_iter().map(|row| views::branch(&api, row)).collect(), next }))
}

/// Show a branch
#[utoipa::path(get, tag = "branches", path = "/v1/tenants/{tenant}/branches/{branch}", params(BranchPath),
    responses((status = 200, description = "The branch", body = Branch)))]
async fn get_branch(State(api): Shared, Path(path): Path<BranchPath>) -> Answer<Branch> {
    let row = computes::with_latest_settings(&api.fleet, path.find(&api)?).await?;
    Ok(Json(views::branch(&api, row)))
}

/// Make a branch, which copies nothing
///
/// The same request again finds the branch that it made.
#[utoipa::path(put, tag = "branches", path = "/v1/tenants/{tenant}/branches/{branch}", params(BranchPath), request_body = CreateBranch,
    responses((status = 200, description = "The branch", body = Branch)))]
async fn create_branch(
    State(api): Shared,
    Path(path): Path<BranchPath>,
    Body(request): Body<CreateBranch>,
) -> Answer<Branch> {
    let row = branches::create(&api.fleet, &path.tenant, &path.branch, request).await?;
    Ok(Json(views::branch(&api, row)))
}

/// Change a branch's Postgres settings
///
/// It returns when the branch's running endpoints have been given them. Those on a host that is
/// away get them when it is back.
#[utoipa::path(patch, tag = "branches", path = "/v1/tenants/{tenant}/branches/{branch}", params(BranchPath), request_body = ChangeBranch,
    responses((status = 200, description = "The branch", body = Branch)))]
async fn change_branch(
    State(api): Shared,
    Path(path): Path<BranchPath>,
    Body(request): Body<ChangeBranch>,
) -> Answer<Branch> {
    branches::set_settings(&api.fleet, &path.find(&api)?, request.settings).await?;
    Ok(Json(views::branch(&api, path.find(&api)?)))
}

/// Delete a branch that has no endpoint and no branch of its own
#[utoipa::path(delete, tag = "branches", path = "/v1/tenants/{tenant}/branches/{branch}", params(BranchPath),
    responses((status = 204, description = "It is gone")))]
async fn delete_branch(State(api): Shared, Path(path): Path<BranchPath>) -> Done {
    branches::delete(&api.fleet, &path.tenant, &path.branch).await.map(|()| StatusCode::NO_CONTENT)
}

/// Show the URLs of a branch's primary, replicas and WAL, with their passwords
#[utoipa::path(get, tag = "branches", path = "/v1/tenants/{tenant}/branches/{branch}/urls", params(BranchPath),
    responses((status = 200, description = "The URLs", body = BranchUrls)))]
async fn branch_urls(State(api): Shared, Path(path): Path<BranchPath>) -> Answer<BranchUrls> {
    let branch = path.find(&api)?;
    let mut rows = api.fleet.store.endpoints_on(branch.id)?;
    rows.retain(|row| row.role != Role::Reader);
    // With no endpoint, the caller can only be after the WAL's URL, which needs the branch awake.
    if rows.is_empty() {
        stored_branches::wake(&api.fleet, &branch).await?;
    }
    views::branch_urls(&api, &branch, rows).map(Json)
}

/// Keep a number of replicas of a branch, spread over the agents
#[utoipa::path(put, tag = "branches", path = "/v1/tenants/{tenant}/branches/{branch}/replicas", params(BranchPath), request_body = Replicas,
    responses((status = 200, description = "They take queries", body = Replicas)))]
async fn keep_replicas(
    State(api): Shared,
    Path(path): Path<BranchPath>,
    Body(plan): Body<Replicas>,
) -> Answer<Replicas> {
    replicas::set(&api.fleet, &path.find(&api)?, plan).await.map(Json)
}

/// Set a role's password on a branch that has a primary
#[utoipa::path(put, tag = "branches", path = "/v1/tenants/{tenant}/branches/{branch}/password", params(BranchPath), request_body = Password,
    responses((status = 200, description = "The role and its password", body = Password)))]
async fn set_password(
    State(api): Shared,
    Path(path): Path<BranchPath>,
    Body(request): Body<Password>,
) -> Answer<Password> {
    credentials::set_password(&api.fleet, &path.find(&api)?, request).await.map(Json)
}

/// Download a data directory for stock PostgreSQL 18
#[utoipa::path(get, tag = "branches", path = "/v1/tenants/{tenant}/branches/{branch}/export", params(BranchPath, ExportQuery),
    responses((status = 200, description = "A tar", content_type = "application/x-tar")))]
async fn export_branch(
    State(api): Shared,
    Path(path): Path<BranchPath>,
    Query(query): Query<ExportQuery>,
) -> ApiResult<Response> {
    let tar =
        export::tar(api.fleet.clone(), &path.tenant, &path.branch, query.at.as_deref()).await?;
    Ok(([(header::CONTENT_TYPE, "application/x-tar")], tar).into_response())
}
