//! The routes that `flint_proto::node_api` describes. Which token they need depends on the node.

use std::sync::Arc;

use axum::Router;
use axum::extract::{FromRequest, Path, Request};
use axum::http::StatusCode;
use axum::routing::{post, put};
use flint_proto::agent_api::Name;
use flint_proto::node_api::{NodeKind, Registration, STORAGE_NAME};
use flint_service::http::bearer_token;
use flint_service::{ApiError, ApiResult};

use super::Api;
use super::extract::{Done, Shared};
use crate::ops::nodes;

pub fn routes() -> Router<Arc<Api>> {
    let routes = Router::new().route("/node/{name}", put(register));
    routes.route("/node/{name}/drain", post(drain).delete(end_drain))
}

/// Whether the request has the token of the agent with this name, rather than that of storage.
fn is_from_agent(api: &Api, name: &Name, request: &Request) -> ApiResult<bool> {
    let offered = bearer_token(request).unwrap_or_default().as_bytes();
    match api.fleet.storage_token.for_agent(STORAGE_NAME).matches(offered) {
        true => Ok(false),
        false if api.fleet.agents.token(name).matches(offered) => Ok(true),
        false => Err(ApiError::wrong_token()),
    }
}

/// Where agents share a token, it is good for any name, so the node must be an agent too.
fn check_owner(api: &Api, name: &Name, request: &Request) -> ApiResult<()> {
    match is_from_agent(api, name, request)? && !nodes::find(&api.fleet, name)?.is_agent() {
        true => Err(ApiError::wrong_token()),
        false => Ok(()),
    }
}

/// The task keeps its locks even if the node goes away.
async fn to_the_end(work: impl Future<Output = ApiResult<()>> + Send + 'static) -> Done {
    tokio::spawn(work).await.map_err(ApiError::unavailable)?.map(|()| StatusCode::NO_CONTENT)
}

async fn register(api: Shared, Path(name): Path<Name>, request: Request) -> Done {
    let is_agent = is_from_agent(&api, &name, &request)?;
    let node = axum::Json::<Registration>::from_request(request, &()).await;
    let node = node.map_err(|error| ApiError::bad_request(error.body_text()))?.0;
    if is_agent != (node.kind == NodeKind::Agent) {
        return Err(ApiError::wrong_token());
    }
    to_the_end(async move { nodes::register(&api.fleet, &name, node).await }).await
}

async fn drain(api: Shared, Path(name): Path<Name>, request: Request) -> Done {
    check_owner(&api, &name, &request)?;
    to_the_end(async move { nodes::drain(&api.fleet, &name).await }).await
}

async fn end_drain(api: Shared, Path(name): Path<Name>, request: Request) -> Done {
    check_owner(&api, &name, &request)?;
    to_the_end(async move { nodes::end_drain(&api.fleet, &name).await }).await
}
