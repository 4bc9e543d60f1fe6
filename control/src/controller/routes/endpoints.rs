//! The routes of endpoints.

use axum::Json;
use axum::extract::{Path, Query, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use flint_control::api::{Drain, Endpoint, Page, PageQuery, StartEndpoint};
use flint_proto::agent_api::{ComputeKey, Name};
use flint_service::ApiError;
use utoipa_axum::routes;

use super::tenants::TenantPath;
use super::{Answer, Body, Done, Routes, Shared, page};
use crate::endpoints::{self, Owner};
use crate::promotion::{self, OldPrimary};
use crate::store::EndpointRow;
use crate::{describe, tenants};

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

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(list_endpoints))
        .routes(routes!(get_endpoint, delete_endpoint))
        .routes(routes!(start_endpoint))
        .routes(routes!(promote_endpoint))
        .routes(routes!(stop_endpoint))
        .routes(routes!(endpoint_log))
}

/// List a tenant's endpoints, without their URLs
#[utoipa::path(get, tag = "endpoints", path = "/v1/tenants/{tenant}/endpoints", params(TenantPath, PageQuery),
    responses((status = 200, description = "A page of endpoints", body = Page<Endpoint>)))]
async fn list_endpoints(
    State(controller): Shared,
    Path(path): Path<TenantPath>,
    Query(query): Query<PageQuery>,
) -> Answer<Page<Endpoint>> {
    tenants::find(&controller, &path.tenant)?;
    let Page { items, next } = page(
        &query,
        |row: &EndpointRow| &row.name,
        |window| controller.store.endpoints_in(&path.tenant, window),
    )?;
    Ok(Json(Page { items: describe::all(&controller, &items).await, next }))
}

/// Show an endpoint, with its URL
#[utoipa::path(get, tag = "endpoints", path = "/v1/tenants/{tenant}/endpoints/{endpoint}", params(EndpointPath),
    responses((status = 200, description = "The endpoint", body = Endpoint)))]
async fn get_endpoint(
    State(controller): Shared,
    Path(path): Path<EndpointPath>,
) -> Answer<Endpoint> {
    let row = endpoints::find(&controller, &path.key())?;
    let seen = controller.agents.status(&row.agent, &row.key()).await.ok();
    describe::one(&controller, &row, seen.as_ref().map(Option::as_ref)).map(Json)
}

/// Stop an endpoint, and free its name
#[utoipa::path(delete, tag = "endpoints", path = "/v1/tenants/{tenant}/endpoints/{endpoint}", params(EndpointPath, Drain),
    responses((status = 204, description = "It is gone, and its branch keeps the data")))]
async fn delete_endpoint(
    State(controller): Shared,
    Path(path): Path<EndpointPath>,
    Query(drain): Query<Drain>,
) -> Done {
    endpoints::delete(&controller, &path.key(), drain, Owner::User)
        .await
        .map(|()| StatusCode::NO_CONTENT)
}

/// Make, start or change an endpoint
///
/// A running one reloads its settings, and is restarted only if Postgres cannot change one without.
#[utoipa::path(post, tag = "endpoints", path = "/v1/tenants/{tenant}/endpoints/{endpoint}/start", params(EndpointPath), request_body = StartEndpoint,
    responses((status = 200, description = "It takes queries", body = Endpoint)))]
async fn start_endpoint(
    State(controller): Shared,
    Path(path): Path<EndpointPath>,
    Body(request): Body<StartEndpoint>,
) -> Answer<Endpoint> {
    endpoints::start(&controller, &path.key(), request, Owner::User).await.map(Json)
}

/// Stop the branch's primary, and make this replica the next
#[utoipa::path(post, tag = "endpoints", path = "/v1/tenants/{tenant}/endpoints/{endpoint}/promote", params(EndpointPath),
    responses((status = 200, description = "It takes writes", body = Endpoint)))]
async fn promote_endpoint(
    State(controller): Shared,
    Path(path): Path<EndpointPath>,
) -> Answer<Endpoint> {
    promotion::promote(&controller, &path.key(), OldPrimary::Stopped).await.map(Json)
}

/// Stop an endpoint, which keeps its URL and its settings
#[utoipa::path(post, tag = "endpoints", path = "/v1/tenants/{tenant}/endpoints/{endpoint}/stop", params(EndpointPath, Drain),
    responses((status = 200, description = "It has stopped", body = Endpoint)))]
async fn stop_endpoint(
    State(controller): Shared,
    Path(path): Path<EndpointPath>,
    Query(drain): Query<Drain>,
) -> Answer<Endpoint> {
    endpoints::stop(&controller, &path.key(), drain).await.map(Json)
}

/// Show the last 4 MB of an endpoint's log
#[utoipa::path(get, tag = "endpoints", path = "/v1/tenants/{tenant}/endpoints/{endpoint}/log", params(EndpointPath),
    responses((status = 200, description = "Postgres's log", body = String, content_type = "text/plain")))]
async fn endpoint_log(
    State(controller): Shared,
    Path(path): Path<EndpointPath>,
) -> Result<Response, ApiError> {
    let row = endpoints::find(&controller, &path.key())?;
    let log = controller.agents.log(&row.agent, &row.key()).await?;
    Ok(([(header::CONTENT_TYPE, "text/plain; charset=utf-8")], log).into_response())
}
