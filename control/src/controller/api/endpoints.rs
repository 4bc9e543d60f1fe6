//! The routes of endpoints.

use axum::Json;
use axum::extract::{Path, Query};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use flint_control::api::{Drain, Endpoint, Page, PageQuery, Promotion, StartEndpoint};
use flint_proto::agent_api::{ComputeKey, LogQuery, Name};
use flint_service::ApiResult;
use utoipa_axum::routes;

use super::extract::{Answer, Body, Caller, Done, Paged, Shared, TenantParams, TenantPath, page};
use super::scope::{ReadOnly, Routes, Scope};
use super::views;
use crate::model::EndpointRow;
use crate::ops::endpoints::{self, Owner};
use crate::ops::promotion;
use crate::store::Window;

type EndpointPath = Path<ComputeKey>;

pub fn routes(routes: Routes) -> Routes {
    routes
        .add(Scope::List, ReadOnly::MayGet, routes!(list_endpoints))
        .add(Scope::Endpoint, ReadOnly::MayGet, routes!(get_endpoint, delete_endpoint))
        .add(Scope::Endpoint, ReadOnly::Refused, routes!(start_endpoint))
        .add(Scope::Endpoint, ReadOnly::Refused, routes!(promote_endpoint))
        .add(Scope::Endpoint, ReadOnly::Refused, routes!(stop_endpoint))
        .add(Scope::Endpoint, ReadOnly::Refused, routes!(endpoint_log))
}

/// List a tenant's endpoints, without their URLs
#[utoipa::path(get, tag = "endpoints", path = "/v1/tenants/{tenant}/endpoints", params(TenantParams, PageQuery),
    responses((status = 200, description = "A page of endpoints", body = Page<Endpoint>)))]
async fn list_endpoints(
    api: Shared,
    caller: Caller,
    path: TenantPath,
    query: Query<PageQuery>,
) -> Paged<Endpoint> {
    api.fleet.store.find_tenant(&path.tenant)?;
    let fetch = |window: Window| api.fleet.store.endpoints(&path.tenant, window.seen_by(&caller));
    let Page { items, next } = page(&query, |row: &EndpointRow| row.name.clone(), fetch)?;
    Ok(Json(Page { items: views::endpoints(&api.fleet, &caller, &items).await, next }))
}

/// Show an endpoint, with its URL
#[utoipa::path(get, tag = "endpoints", path = "/v1/tenants/{tenant}/endpoints/{endpoint}", params(TenantParams, ("endpoint" = Name, Path)),
    responses((status = 200, description = "The endpoint", body = Endpoint)))]
async fn get_endpoint(api: Shared, caller: Caller, key: EndpointPath) -> Answer<Endpoint> {
    let row = caller.endpoint(api.fleet.store.find_endpoint(&key)?)?;
    let seen = api.fleet.agents.status(&row).await.ok();
    views::endpoint(&api.fleet, &caller, &row, seen.as_ref().map(Option::as_ref)).map(Json)
}

/// Stop an endpoint, and free its name
#[utoipa::path(delete, tag = "endpoints", path = "/v1/tenants/{tenant}/endpoints/{endpoint}", params(TenantParams, ("endpoint" = Name, Path), Drain),
    responses((status = 204, description = "It is gone, and its branch keeps the data")))]
async fn delete_endpoint(
    api: Shared,
    caller: Caller,
    key: EndpointPath,
    drain: Query<Drain>,
) -> Done {
    endpoints::delete(&api.fleet, &key, drain.0, Owner::User(&caller)).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Make, start or change an endpoint
///
/// A running one reloads its settings, and is restarted only if Postgres cannot change one without.
#[utoipa::path(post, tag = "endpoints", path = "/v1/tenants/{tenant}/endpoints/{endpoint}/start", params(TenantParams, ("endpoint" = Name, Path)), request_body = StartEndpoint,
    responses((status = 200, description = "It takes queries", body = Endpoint)))]
async fn start_endpoint(
    api: Shared,
    caller: Caller,
    key: EndpointPath,
    body: Body<StartEndpoint>,
) -> Answer<Endpoint> {
    let started = endpoints::start(&api.fleet, &key, body.0, Owner::User(&caller)).await?;
    views::started(&api.fleet, &caller, started).map(Json)
}

/// Stop the branch's primary, and make this replica the next
///
/// If the branch follows a stock primary, this ends the writes there, and waits for its last commit.
#[utoipa::path(post, tag = "endpoints", path = "/v1/tenants/{tenant}/endpoints/{endpoint}/promote", params(TenantParams, ("endpoint" = Name, Path), Promotion),
    responses((status = 200, description = "It takes writes", body = Endpoint)))]
async fn promote_endpoint(
    api: Shared,
    caller: Caller,
    key: EndpointPath,
    how: Query<Promotion>,
) -> Answer<Endpoint> {
    let promoted = promotion::promote(&api.fleet, &caller, &key, None, how.0).await?;
    views::started(&api.fleet, &caller, promoted).map(Json)
}

/// Stop an endpoint, which keeps its URL and its settings
#[utoipa::path(post, tag = "endpoints", path = "/v1/tenants/{tenant}/endpoints/{endpoint}/stop", params(TenantParams, ("endpoint" = Name, Path), Drain),
    responses((status = 200, description = "It has stopped", body = Endpoint)))]
async fn stop_endpoint(
    api: Shared,
    caller: Caller,
    key: EndpointPath,
    drain: Query<Drain>,
) -> Answer<Endpoint> {
    let row = endpoints::stop(&api.fleet, &caller, &key, drain.0).await?;
    views::endpoint(&api.fleet, &caller, &row, Some(None)).map(Json)
}

/// Show the last 4 MB of an endpoint's log
#[utoipa::path(get, tag = "endpoints", path = "/v1/tenants/{tenant}/endpoints/{endpoint}/log", params(TenantParams, ("endpoint" = Name, Path)),
    responses((status = 200, description = "Postgres's log", body = String, content_type = "text/plain")))]
async fn endpoint_log(api: Shared, caller: Caller, key: EndpointPath) -> ApiResult<Response> {
    let row = caller.endpoint(api.fleet.store.find_endpoint(&key)?)?;
    let query = LogQuery { tenant: Some(row.tenant.id) };
    let log = api.fleet.agents.ask(&row.agent, |agent| agent.log(&row.key(), query)).await?;
    Ok(([(header::CONTENT_TYPE, "text/plain; charset=utf-8")], log).into_response())
}
