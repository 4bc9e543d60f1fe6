//! The routes of endpoints.

use axum::Json;
use axum::extract::{Path, Query, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use flint_control::api::{Drain, Endpoint, Page, PageQuery, StartEndpoint};
use flint_proto::agent_api::{ComputeKey, Name};
use flint_service::ApiResult;
use utoipa_axum::routes;

use super::extract::{Answer, Body, Done, Shared, TenantPath, page};
use super::scope::{Routes, Scope};
use super::views;
use crate::model::EndpointRow;
use crate::ops::endpoints::{self, Owner};
use crate::ops::promotion;
use crate::store::Window;

#[derive(serde::Deserialize, utoipa::IntoParams)]
#[into_params(parameter_in = Path)]
struct EndpointPath {
    tenant: Name,
    endpoint: Name,
}

impl EndpointPath {
    fn key(self) -> ComputeKey {
        ComputeKey { tenant: self.tenant, endpoint: self.endpoint }
    }
}

pub fn routes(routes: Routes) -> Routes {
    routes
        .add(Scope::Tenant, routes!(list_endpoints))
        .add(Scope::Tenant, routes!(get_endpoint, delete_endpoint))
        .add(Scope::Tenant, routes!(start_endpoint))
        .add(Scope::Tenant, routes!(promote_endpoint))
        .add(Scope::Tenant, routes!(stop_endpoint))
        .add(Scope::Tenant, routes!(endpoint_log))
}

/// List a tenant's endpoints, without their URLs
#[utoipa::path(get, tag = "endpoints", path = "/v1/tenants/{tenant}/endpoints", params(TenantPath, PageQuery),
    responses((status = 200, description = "A page of endpoints", body = Page<Endpoint>)))]
async fn list_endpoints(
    State(api): Shared,
    Path(path): Path<TenantPath>,
    Query(query): Query<PageQuery>,
) -> Answer<Page<Endpoint>> {
    api.fleet.store.find_tenant(&path.tenant)?;
    let fetch = |window: Window| api.fleet.store.endpoints(&path.tenant, window);
    let Page { items, next } = page(&query, |row: &EndpointRow| &row.name, fetch)?;
    Ok(Json(Page { items: views::endpoints(&api.fleet, &items).await, next }))
}

/// Show an endpoint, with its URL
#[utoipa::path(get, tag = "endpoints", path = "/v1/tenants/{tenant}/endpoints/{endpoint}", params(EndpointPath),
    responses((status = 200, description = "The endpoint", body = Endpoint)))]
async fn get_endpoint(State(api): Shared, Path(path): Path<EndpointPath>) -> Answer<Endpoint> {
    let row = api.fleet.store.find_endpoint(&path.key())?;
    let seen = api.fleet.agents.status(&row).await.ok();
    views::endpoint(&api.fleet, &row, seen.as_ref().map(Option::as_ref)).map(Json)
}

/// Stop an endpoint, and free its name
#[utoipa::path(delete, tag = "endpoints", path = "/v1/tenants/{tenant}/endpoints/{endpoint}", params(EndpointPath, Drain),
    responses((status = 204, description = "It is gone, and its branch keeps the data")))]
async fn delete_endpoint(
    State(api): Shared,
    Path(path): Path<EndpointPath>,
    Query(drain): Query<Drain>,
) -> Done {
    endpoints::delete(&api.fleet, &path.key(), drain, Owner::User)
        .await
        .map(|()| StatusCode::NO_CONTENT)
}

/// Make, start or change an endpoint
///
/// A running one reloads its settings, and is restarted only if Postgres cannot change one without.
#[utoipa::path(post, tag = "endpoints", path = "/v1/tenants/{tenant}/endpoints/{endpoint}/start", params(EndpointPath), request_body = StartEndpoint,
    responses((status = 200, description = "It takes queries", body = Endpoint)))]
async fn start_endpoint(
    State(api): Shared,
    Path(path): Path<EndpointPath>,
    Body(request): Body<StartEndpoint>,
) -> Answer<Endpoint> {
    let started = endpoints::start(&api.fleet, &path.key(), request, Owner::User).await?;
    views::started(&api.fleet, started).map(Json)
}

/// Stop the branch's primary, and make this replica the next
#[utoipa::path(post, tag = "endpoints", path = "/v1/tenants/{tenant}/endpoints/{endpoint}/promote", params(EndpointPath),
    responses((status = 200, description = "It takes writes", body = Endpoint)))]
async fn promote_endpoint(State(api): Shared, Path(path): Path<EndpointPath>) -> Answer<Endpoint> {
    views::started(&api.fleet, promotion::promote(&api.fleet, &path.key(), None).await?).map(Json)
}

/// Stop an endpoint, which keeps its URL and its settings
#[utoipa::path(post, tag = "endpoints", path = "/v1/tenants/{tenant}/endpoints/{endpoint}/stop", params(EndpointPath, Drain),
    responses((status = 200, description = "It has stopped", body = Endpoint)))]
async fn stop_endpoint(
    State(api): Shared,
    Path(path): Path<EndpointPath>,
    Query(drain): Query<Drain>,
) -> Answer<Endpoint> {
    let row = endpoints::stop(&api.fleet, &path.key(), drain).await?;
    views::endpoint(&api.fleet, &row, Some(None)).map(Json)
}

/// Show the last 4 MB of an endpoint's log
#[utoipa::path(get, tag = "endpoints", path = "/v1/tenants/{tenant}/endpoints/{endpoint}/log", params(EndpointPath),
    responses((status = 200, description = "Postgres's log", body = String, content_type = "text/plain")))]
async fn endpoint_log(State(api): Shared, Path(path): Path<EndpointPath>) -> ApiResult<Response> {
    let row = api.fleet.store.find_endpoint(&path.key())?;
    let log = api.fleet.agents.ask(&row.agent, |agent| agent.log(&row.key())).await?;
    Ok(([(header::CONTENT_TYPE, "text/plain; charset=utf-8")], log).into_response())
}
