//! The routes that `flint_proto::router_api` describes. Only the routers' token gets here.

use std::sync::Arc;

use axum::extract::{Path, Request};
use axum::http::StatusCode;
use axum::middleware::Next;
use axum::response::Response;
use axum::routing::post;
use axum::{Json, Router};
use flint_client::Safekeeper;
use flint_proto::BranchId;
use flint_proto::router_api::{Poll, Update};
use flint_service::{ApiError, ApiResult};

use super::Api;
use super::extract::{Done, Shared};
use crate::actuate::routing;
use crate::ops::suspension;

pub fn routes() -> Router<Arc<Api>> {
    Router::new().route("/router/routes", post(poll)).route("/router/wake/{branch}", post(wake))
}

async fn poll(api: Shared, Json(poll): Json<Poll>) -> Json<Update> {
    let addresses = |members: Vec<Safekeeper>| members.into_iter().map(|it| it.0.address).collect();
    let groups = api.fleet.storage.groups().into_values().map(addresses).collect();
    Json(api.fleet.routers.answer(poll, groups).await)
}

/// The task keeps its locks even if the router goes away.
async fn wake(api: Shared, Path(branch): Path<BranchId>) -> Done {
    let task = tokio::spawn(async move {
        suspension::wake(&api.fleet, branch, suspension::FOR_A_CLIENT).await.map(drop)
    });
    task.await.map_err(ApiError::unavailable)?.map(|()| StatusCode::NO_CONTENT)
}

/// A client that connects after a change has been answered finds it at every router.
pub async fn pass_changes_on(api: Shared, request: Request, next: Next) -> ApiResult<Response> {
    let is_change = !request.method().is_safe();
    let response = next.run(request).await;
    if is_change && response.status().is_success() {
        routing::synchronize(&api.fleet).await?;
    }
    Ok(response)
}
