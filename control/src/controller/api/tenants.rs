//! The routes of tenants.

use axum::extract::{Path, Query};
use axum::http::StatusCode;
use axum::{Extension, Json};
use flint_control::api::{
    ChangeTenant, DeleteTenant, DeletedTenant, MoveTenant, Page, PageQuery, Status, Tenant,
    UndeleteTenant,
};
use flint_control::point::time_of;
use flint_proto::TenantId;
use flint_proto::host_needs::{HostCheck, Needs};
use tokio_util::io::StreamReader;
use tokio_util::sync::CancellationToken;
use utoipa_axum::routes;

use super::extract::{Answer, Body, Caller, Done, Paged, Shared, TenantParams, TenantPath, page};
use super::scope::{ReadOnly, Routes, Scope};
use super::views;
use crate::model::{Deletion, TenantRow};
use crate::ops::{nodes, placement, tenant_deletion, tenants};
use crate::store::Window;

pub fn routes(routes: Routes) -> Routes {
    routes
        .add(Scope::Admin, ReadOnly::MayGet, routes!(list_tenants))
        .add(Scope::Tenant, ReadOnly::MayGet, routes!(get_tenant, change_tenant))
        .add(Scope::Admin, ReadOnly::Refused, routes!(create_tenant, delete_tenant))
        .add(Scope::Admin, ReadOnly::Refused, routes!(undelete_tenant))
        .add(Scope::Admin, ReadOnly::MayGet, routes!(list_deleted_tenants))
        .add(Scope::Admin, ReadOnly::Refused, routes!(purge_tenant))
        .add(Scope::List, ReadOnly::MayGet, routes!(tenant_status))
        .add(Scope::Admin, ReadOnly::Refused, routes!(move_tenant))
        .add(Scope::Admin, ReadOnly::Refused, routes!(import_tenant))
        .add(Scope::Admin, ReadOnly::Refused, routes!(check_hosts))
}

/// List the tenants
#[utoipa::path(get, tag = "tenants", path = "/v1/tenants", params(PageQuery),
    responses((status = 200, description = "A page of tenants", body = Page<Tenant>)))]
async fn list_tenants(api: Shared, query: Query<PageQuery>) -> Paged<Tenant> {
    let fetch = |window: Window| api.fleet.store.tenants(window);
    let Page { items, next } = page(&query, |row| row.name.clone(), fetch)?;
    Ok(Json(Page {
        items: items.into_iter().map(|row| views::tenant(&api.fleet, row)).collect(),
        next,
    }))
}

/// Show a tenant
#[utoipa::path(get, tag = "tenants", path = "/v1/tenants/{tenant}", params(TenantParams),
    responses((status = 200, description = "The tenant", body = Tenant)))]
async fn get_tenant(api: Shared, path: TenantPath) -> Answer<Tenant> {
    api.fleet.store.find_tenant(&path.tenant).map(|row| views::tenant(&api.fleet, row)).map(Json)
}

/// Show a tenant's endpoints, and what holds its history back
#[utoipa::path(get, tag = "tenants", path = "/v1/tenants/{tenant}/status", params(TenantParams),
    responses((status = 200, description = "The status, without any service", body = Status)))]
async fn tenant_status(api: Shared, caller: Caller, path: TenantPath) -> Answer<Status> {
    api.fleet.store.find_tenant(&path.tenant)?;
    let rows = api.fleet.store.endpoints(&path.tenant, Window::ALL.seen_by(&caller))?;
    let mut held_history = api.holds.all();
    held_history.retain(|it| it.tenant == path.tenant && caller.has_branch(&it.branch));
    let endpoints = views::endpoints(&api.fleet, &caller, &rows).await;
    let mut following = views::following(&api.fleet)?;
    following.retain(|it| it.tenant == path.tenant && caller.has_branch(&it.branch));
    Ok(Json(Status { services: Vec::new(), endpoints, held_history, following }))
}

/// Make an empty cluster with the branch `main`, unless it exists
#[utoipa::path(put, tag = "tenants", path = "/v1/tenants/{tenant}", params(TenantParams),
    responses((status = 200, description = "The tenant", body = Tenant)))]
async fn create_tenant(api: Shared, path: TenantPath) -> Answer<Tenant> {
    tenants::create(&api.fleet, &path.tenant)
        .await
        .map(|row| views::tenant(&api.fleet, row))
        .map(Json)
}

/// Change a tenant's history window, host rules or limits
#[utoipa::path(patch, tag = "tenants", path = "/v1/tenants/{tenant}", params(TenantParams), request_body = ChangeTenant,
    responses((status = 200, description = "Its running endpoints have the rules and the limits", body = Tenant)))]
async fn change_tenant(
    api: Shared,
    caller: Caller,
    path: TenantPath,
    body: Body<ChangeTenant>,
) -> Answer<Tenant> {
    tenants::change(&api.fleet, &caller, &path.tenant, body.0)
        .await
        .map(|row| views::tenant(&api.fleet, row))
        .map(Json)
}

/// Move one of a tenant's copies to another page server, while it serves
#[utoipa::path(post, tag = "tenants", path = "/v1/tenants/{tenant}/move", params(TenantParams), request_body = MoveTenant,
    responses((status = 200, description = "Its computes read from there", body = Tenant)))]
async fn move_tenant(api: Shared, path: TenantPath, body: Body<MoveTenant>) -> Answer<Tenant> {
    let row = api.fleet.store.find_tenant(&path.tenant)?;
    placement::move_tenant(&api.fleet, &row, body.0).await?;
    Ok(Json(views::tenant(&api.fleet, row)))
}

/// Delete a tenant with its endpoints and its tokens
///
/// Its name is free at once. Unless `now` is given, its data stays for a day, in which it can be undeleted.
#[utoipa::path(delete, tag = "tenants", path = "/v1/tenants/{tenant}", params(TenantParams, DeleteTenant),
    responses((status = 204, description = "Its endpoints have stopped")))]
async fn delete_tenant(api: Shared, path: TenantPath, query: Query<DeleteTenant>) -> Done {
    let outcome = tenant_deletion::delete(&api.fleet, &path.tenant, query.now).await;
    api.holds.forget(&path.tenant);
    outcome.map(|()| StatusCode::NO_CONTENT)
}

/// Bring a deleted tenant back with this name, and with its branches, endpoints and tokens
#[utoipa::path(post, tag = "tenants", path = "/v1/tenants/{tenant}/undelete", params(TenantParams), request_body = UndeleteTenant,
    responses((status = 200, description = "Its endpoints take connections", body = Tenant)))]
async fn undelete_tenant(
    api: Shared,
    path: TenantPath,
    body: Body<UndeleteTenant>,
) -> Answer<Tenant> {
    let row = tenant_deletion::undelete(&api.fleet, &path.tenant, body.0.id).await?;
    Ok(Json(views::tenant(&api.fleet, row)))
}

/// List the tenants that can be undeleted, in the order of their ids
#[utoipa::path(get, tag = "tenants", path = "/v1/deleted-tenants", params(PageQuery),
    responses((status = 200, description = "A page of deleted tenants", body = Page<DeletedTenant>)))]
async fn list_deleted_tenants(api: Shared, query: Query<PageQuery>) -> Paged<DeletedTenant> {
    let view = |TenantRow { id, deletion, .. }| {
        let Deletion { name, at, until } = deletion?;
        Some(DeletedTenant { name, id, deleted_at: time_of(at), purge_at: time_of(until) })
    };
    let fetch = |window: Window| {
        Ok(api.fleet.store.deleted_tenants(window)?.into_iter().filter_map(view).collect())
    };
    page(&query, |it: &DeletedTenant| it.id, fetch).map(Json)
}

/// Remove a deleted tenant's data now
#[utoipa::path(delete, tag = "tenants", path = "/v1/deleted-tenants/{id}", params(("id" = String, Path, pattern = "^[0-9a-f]{32}$")),
    responses((status = 204, description = "It can no longer be undeleted")))]
async fn purge_tenant(api: Shared, Path(id): Path<TenantId>) -> Done {
    tenant_deletion::purge(&api.fleet, id).await.map(|()| StatusCode::NO_CONTENT)
}

/// Make a tenant from a data directory
///
/// The body has any length. It is a line of JSON, `{"password": ..., "settings": {...}}`, and then a tar
/// of a cleanly stopped data directory with checksums, on timeline 1. The tar begins with
/// `global/pg_control` and the WAL of its checkpoint. If the client goes away, the import is undone.
/// `flint import --follow` adds `follow` to the JSON, and sends the cluster as of a base backup's end.
#[utoipa::path(post, tag = "tenants", path = "/v1/tenants/{tenant}/import", params(TenantParams),
    request_body(content = String, content_type = "application/octet-stream"),
    responses((status = 200, description = "The tenant", body = Tenant)))]
async fn import_tenant(
    api: Shared,
    path: TenantPath,
    Extension(client_gone): Extension<CancellationToken>,
    body: axum::body::Body,
) -> Answer<Tenant> {
    let body = StreamReader::new(flint_service::tar::received(body));
    tenants::import(&api.fleet, &path.tenant, body, &client_gone)
        .await
        .map(|row| views::tenant(&api.fleet, row))
        .map(Json)
}

/// Ask every compute host for the locales and libraries that an import needs
#[utoipa::path(post, tag = "tenants", path = "/v1/host-check", request_body = Needs,
    responses((status = 200, description = "What each host lacks", body = Vec<HostCheck>)))]
async fn check_hosts(api: Shared, body: Body<Needs>) -> Answer<Vec<HostCheck>> {
    nodes::check_hosts(&api.fleet.agents, &body.0).await.map(Json)
}
