//! The audit log: recording each request that is not a `GET`, and the routes that show them.

use axum::Extension;
use axum::extract::{Query, Request};
use axum::middleware::Next;
use axum::response::Response;
use flint_control::api::{AuditEntry, Page, PageQuery};
use flint_proto::TenantId;
use flint_proto::agent_api::Name;
use flint_service::ApiResult;
use utoipa_axum::routes;

use super::extract::{Paged, Shared, TenantParams, TenantPath, page_by_id};
use super::scope::{ReadOnly, Routes, Scope};
use crate::model::Access;

/// This is longer than the path of any route.
const TEXT_CHARS_MAX: usize = 800;

pub fn routes(routes: Routes) -> Routes {
    routes.add(Scope::Admin, ReadOnly::MayGet, routes!(audit)).add(
        Scope::Tenant,
        ReadOnly::MayGet,
        routes!(tenant_audit),
    )
}

/// Only the method and the path are recorded, because a body or an error can have a password.
pub async fn record(
    api: Shared,
    Extension(access): Extension<Access>,
    request: Request,
    next: Next,
) -> ApiResult<Response> {
    if request.method().is_safe() {
        return Ok(next.run(request).await);
    }
    let [method, path] = [request.method().as_str(), request.uri().path()]
        .map(|text| text.escape_default().take(TEXT_CHARS_MAX).collect::<String>());
    let named = path.strip_prefix("/v1/tenants/").and_then(|rest| {
        let name = percent_encoding::percent_decode_str(rest.split('/').next()?);
        name.decode_utf8_lossy().parse().ok()
    });
    // The log is bounded for each name, so a read-only token must not be able to make names up.
    let exists = |name: &Name| matches!(api.fleet.store.tenant(name), Ok(Some(_)));
    let named = named.filter(|name| !access.read_only || exists(name));
    // What a tenant's token tries on another tenant is in the log of its own.
    let (token, tenant, time) = (access.token, access.tenant.or(named), chrono::Utc::now());
    let mut entry = AuditEntry { id: 0, time, token, tenant, method, path, status: None };
    entry.id = api.fleet.store.begin_audit_entry(&entry)?;
    let response = next.run(request).await;
    entry.status = Some(response.status().as_u16());
    if let Err(error) = api.fleet.store.end_audit_entry(&entry) {
        tracing::error!("the audit log lacks the outcome of entry {}: {error:#}", entry.id);
    }
    Ok(response)
}

/// List the changes that were asked for, newest first
#[utoipa::path(get, tag = "admin", path = "/v1/audit", params(PageQuery),
    responses((status = 200, description = "A page of entries", body = Page<AuditEntry>)))]
async fn audit(api: Shared, query: Query<PageQuery>) -> Paged<AuditEntry> {
    entries(&api, None, &query)
}

/// List the changes that were asked for in a tenant or with its tokens, newest first
#[utoipa::path(get, tag = "tenants", path = "/v1/tenants/{tenant}/audit", params(TenantParams, PageQuery),
    responses((status = 200, description = "A page of entries", body = Page<AuditEntry>)))]
async fn tenant_audit(api: Shared, path: TenantPath, query: Query<PageQuery>) -> Paged<AuditEntry> {
    entries(&api, Some(api.fleet.store.find_tenant(&path.tenant)?.id), &query)
}

fn entries(api: &Shared, tenant: Option<TenantId>, query: &PageQuery) -> Paged<AuditEntry> {
    let fetch = |before, count| api.fleet.store.audit(tenant, before, count);
    page_by_id(query, |entry: &AuditEntry| entry.id, fetch)
}
