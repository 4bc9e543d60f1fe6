//! The routes of tenants.

use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use axum::{Extension, Json};
use flint_control::api::{ChangeTenant, Page, PageQuery, Tenant};
use flint_proto::agent_api::Name;
use flint_proto::host_needs::{HostCheck, Needs};
use tokio_util::sync::CancellationToken;
use utoipa_axum::routes;

use super::{Answer, Body, Done, Routes, Shared, page};
use crate::host_check;
use crate::tenants::{self, describe};

#[derive(serde::Deserialize, utoipa::IntoParams)]
#[into_params(parameter_in = Path)]
pub struct TenantPath {
    pub tenant: Name,
}

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(list_tenants))
        .routes(routes!(get_tenant, create_tenant, change_tenant, delete_tenant))
        .routes(routes!(import_tenant))
        .routes(routes!(check_hosts))
}

/// List the tenants
#[utoipa::path(get, tag = "tenants", path = "/v1/tenants", params(PageQuery),
    responses((status = 200, description = "A page of tenants", body = Page<Tenant>)))]
async fn list_tenants(
    State(controller): Shared,
    Query(query): Query<PageQuery>,
) -> Answer<Page<Tenant>> {
    let fetch = |window: super::Window| {
        Ok(controller.store.tenants(window)?.into_iter().map(describe).collect())
    };
    page(&query, |tenant: &Tenant| &tenant.name, fetch).map(Json)
}

/// Show a tenant
#[utoipa::path(get, tag = "tenants", path = "/v1/tenants/{tenant}", params(TenantPath),
    responses((status = 200, description = "The tenant", body = Tenant)))]
async fn get_tenant(State(controller): Shared, Path(path): Path<TenantPath>) -> Answer<Tenant> {
    tenants::find(&controller, &path.tenant).map(describe).map(Json)
}

/// Make an empty cluster with the branch `main`, unless it exists
#[utoipa::path(put, tag = "tenants", path = "/v1/tenants/{tenant}", params(TenantPath),
    responses((status = 200, description = "The tenant", body = Tenant)))]
async fn create_tenant(State(controller): Shared, Path(path): Path<TenantPath>) -> Answer<Tenant> {
    tenants::create(&controller, &path.tenant).await.map(describe).map(Json)
}

/// Change a tenant's history window or host rules
#[utoipa::path(patch, tag = "tenants", path = "/v1/tenants/{tenant}", params(TenantPath), request_body = ChangeTenant,
    responses((status = 200, description = "Its running endpoints have the rules", body = Tenant)))]
async fn change_tenant(
    State(controller): Shared,
    Path(path): Path<TenantPath>,
    Body(change): Body<ChangeTenant>,
) -> Answer<Tenant> {
    tenants::change(&controller, &path.tenant, change).await.map(describe).map(Json)
}

/// Delete a tenant with its endpoints, its tokens and all its data
#[utoipa::path(delete, tag = "tenants", path = "/v1/tenants/{tenant}", params(TenantPath),
    responses((status = 204, description = "It is gone")))]
async fn delete_tenant(State(controller): Shared, Path(path): Path<TenantPath>) -> Done {
    tenants::delete(&controller, &path.tenant).await.map(|()| StatusCode::NO_CONTENT)
}

/// Make a tenant from a data directory
///
/// The body has any length. It is a line of JSON, `{"password": ..., "settings": {...}}`, and then a tar
/// of a cleanly stopped data directory with checksums, on timeline 1. The tar begins with
/// `global/pg_control` and the WAL of its checkpoint. If the client goes away, the import is undone.
#[utoipa::path(post, tag = "tenants", path = "/v1/tenants/{tenant}/import", params(TenantPath),
    request_body(content = String, content_type = "application/octet-stream"),
    responses((status = 200, description = "The tenant", body = Tenant)))]
async fn import_tenant(
    State(controller): Shared,
    Path(path): Path<TenantPath>,
    Extension(client_gone): Extension<CancellationToken>,
    body: axum::body::Body,
) -> Answer<Tenant> {
    tenants::import(&controller, &path.tenant, body, &client_gone).await.map(describe).map(Json)
}

/// Ask every compute host for the locales and libraries that an import needs
#[utoipa::path(post, tag = "tenants", path = "/v1/host-check", request_body = Needs,
    responses((status = 200, description = "What each host lacks", body = Vec<HostCheck>)))]
async fn check_hosts(
    State(controller): Shared,
    Body(needs): Body<Needs>,
) -> Answer<Vec<HostCheck>> {
    host_check::run(&controller, &needs).await.map(Json)
}
