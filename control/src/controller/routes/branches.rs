//! The routes of branches.

use axum::Json;
use axum::extract::{Path, Query, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use flint_control::api::{
    Branch, BranchUrls, ChangeBranch, CreateBranch, ExportQuery, Page, PageQuery, Password,
    Replicas,
};
use flint_proto::agent_api::Name;
use flint_service::ApiError;
use utoipa_axum::routes;

use super::tenants::TenantPath;
use super::{Answer, Body, Done, Routes, Shared, page};
use crate::store::BranchRow;
use crate::{Controller, branches, export, passwords, replicas, settings, tenants};

#[derive(serde::Deserialize, utoipa::IntoParams)]
#[into_params(parameter_in = Path)]
struct BranchPath {
    tenant: Name,
    branch: Name,
}

impl BranchPath {
    fn find(&self, controller: &Controller) -> Result<BranchRow, ApiError> {
        branches::find(controller, &self.tenant, &self.branch)
    }
}

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(list_branches))
        .routes(routes!(get_branch, create_branch, change_branch, delete_branch))
        .routes(routes!(branch_urls))
        .routes(routes!(keep_replicas))
        .routes(routes!(set_password))
        .routes(routes!(export_branch))
}

/// List a tenant's branches
#[utoipa::path(get, tag = "branches", path = "/v1/tenants/{tenant}/branches", params(TenantPath, PageQuery),
    responses((status = 200, description = "A page of branches", body = Page<Branch>)))]
async fn list_branches(
    State(controller): Shared,
    Path(path): Path<TenantPath>,
    Query(query): Query<PageQuery>,
) -> Answer<Page<Branch>> {
    tenants::find(&controller, &path.tenant)?;
    let Page { items, next } = page(
        &query,
        |row: &BranchRow| &row.name,
        |window| controller.store.branches(&path.tenant, window),
    )?;
    Ok(Json(Page {
        items: items.into_iter().map(|row| branches::describe(&controller, row)).collect(),
        next,
    }))
}

/// Show a branch
#[utoipa::path(get, tag = "branches", path = "/v1/tenants/{tenant}/branches/{branch}", params(BranchPath),
    responses((status = 200, description = "The branch", body = Branch)))]
async fn get_branch(State(controller): Shared, Path(path): Path<BranchPath>) -> Answer<Branch> {
    let row = settings::current(&controller, path.find(&controller)?).await?;
    Ok(Json(branches::describe(&controller, row)))
}

/// Make a branch, which copies nothing
///
/// The same request again finds the branch that it made.
#[utoipa::path(put, tag = "branches", path = "/v1/tenants/{tenant}/branches/{branch}", params(BranchPath), request_body = CreateBranch,
    responses((status = 200, description = "The branch", body = Branch)))]
async fn create_branch(
    State(controller): Shared,
    Path(path): Path<BranchPath>,
    Body(request): Body<CreateBranch>,
) -> Answer<Branch> {
    let row = branches::create(&controller, &path.tenant, &path.branch, request).await?;
    Ok(Json(branches::describe(&controller, row)))
}

/// Change a branch's Postgres settings
///
/// It returns when the branch's running endpoints have been given them. Those on a host that is
/// away get them when it is back.
#[utoipa::path(patch, tag = "branches", path = "/v1/tenants/{tenant}/branches/{branch}", params(BranchPath), request_body = ChangeBranch,
    responses((status = 200, description = "The branch", body = Branch)))]
async fn change_branch(
    State(controller): Shared,
    Path(path): Path<BranchPath>,
    Body(request): Body<ChangeBranch>,
) -> Answer<Branch> {
    settings::set(&controller, &path.find(&controller)?, request.settings).await?;
    Ok(Json(branches::describe(&controller, path.find(&controller)?)))
}

/// Delete a branch that has no endpoint and no branch of its own
#[utoipa::path(delete, tag = "branches", path = "/v1/tenants/{tenant}/branches/{branch}", params(BranchPath),
    responses((status = 204, description = "It is gone")))]
async fn delete_branch(State(controller): Shared, Path(path): Path<BranchPath>) -> Done {
    branches::delete(&controller, &path.tenant, &path.branch).await.map(|()| StatusCode::NO_CONTENT)
}

/// Show the URLs of a branch's primary, replicas and WAL, with their passwords
#[utoipa::path(get, tag = "branches", path = "/v1/tenants/{tenant}/branches/{branch}/urls", params(BranchPath),
    responses((status = 200, description = "The URLs", body = BranchUrls)))]
async fn branch_urls(
    State(controller): Shared,
    Path(path): Path<BranchPath>,
) -> Answer<BranchUrls> {
    branches::urls(&controller, &path.find(&controller)?).await.map(Json)
}

/// Keep a number of replicas of a branch, spread over the agents
#[utoipa::path(put, tag = "branches", path = "/v1/tenants/{tenant}/branches/{branch}/replicas", params(BranchPath), request_body = Replicas,
    responses((status = 200, description = "They take queries", body = Replicas)))]
async fn keep_replicas(
    State(controller): Shared,
    Path(path): Path<BranchPath>,
    Body(plan): Body<Replicas>,
) -> Answer<Replicas> {
    replicas::set(&controller, &path.find(&controller)?, plan).await.map(Json)
}

/// Set a role's password on a branch that has a primary
#[utoipa::path(put, tag = "branches", path = "/v1/tenants/{tenant}/branches/{branch}/password", params(BranchPath), request_body = Password,
    responses((status = 200, description = "The role and its password", body = Password)))]
async fn set_password(
    State(controller): Shared,
    Path(path): Path<BranchPath>,
    Body(request): Body<Password>,
) -> Answer<Password> {
    passwords::set(&controller, &path.find(&controller)?, request).await.map(Json)
}

/// Download a data directory for stock PostgreSQL 18
#[utoipa::path(get, tag = "branches", path = "/v1/tenants/{tenant}/branches/{branch}/export", params(BranchPath, ExportQuery),
    responses((status = 200, description = "A tar", content_type = "application/x-tar")))]
async fn export_branch(
    State(controller): Shared,
    Path(path): Path<BranchPath>,
    Query(query): Query<ExportQuery>,
) -> Result<Response, ApiError> {
    let tar = export::tar(controller, &path.tenant, &path.branch, query.at.as_deref()).await?;
    Ok(([(header::CONTENT_TYPE, "application/x-tar")], tar).into_response())
}
