//! The route that `flint_proto::node_api` describes. Which token it needs depends on the node.

use std::sync::Arc;

use axum::Router;
use axum::extract::{FromRequest, Path, Request};
use axum::http::StatusCode;
use axum::routing::put;
use flint_proto::agent_api::Name;
use flint_proto::node_api::{NodeKind, Registration, STORAGE_NAME};
use flint_service::ApiError;
use flint_service::http::bearer_token;

use super::Api;
use super::extract::{Done, Shared};
use crate::ops::nodes;

pub fn routes() -> Router<Arc<Api>> {
    Router::new().route("/node/{name}", put(register))
}

async fn register(api: Shared, Path(name): Path<Name>, request: Request) -> Done {
    let offered = bearer_token(&request).unwrap_or_default().as_bytes();
    let is_storage = api.fleet.storage_token.for_agent(STORAGE_NAME).matches(offered);
    if !is_storage && !api.fleet.agents.token(&name).matches(offered) {
        return Err(ApiError::wrong_token());
    }
    let node = axum::Json::<Registration>::from_request(request, &()).await;
    let node = node.map_err(|error| ApiError::bad_request(error.body_text()))?.0;
    if is_storage == (node.kind == NodeKind::Agent) {
        return Err(ApiError::wrong_token());
    }
    // The task keeps its lock even if the node goes away.
    let task = tokio::spawn(async move { nodes::register(&api.fleet, &name, node).await });
    task.await.map_err(ApiError::unavailable)?.map(|()| StatusCode::NO_CONTENT)
}
