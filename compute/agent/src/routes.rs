//! The routes that `flint_proto::agent_api` describes.

use std::io::ErrorKind;
use std::path::PathBuf;

use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, Path, Query, State};
use axum::http::StatusCode;
use axum::routing::{get, post, put};
use axum::{Json, Router};
use flint_pg::Lsn;
use flint_proto::agent_api::{
    ComputeKey, ComputeSpec, ComputeStatus, SetPassword, Settings, StartOutcome, StartQuery,
    StopQuery,
};
use flint_proto::host_needs::{Needs, Unmet};
use flint_service::ApiError;

use crate::registry::{Order, Registry};
use crate::{orders, settings_check, warm};

const BODY_BYTES_MAX: usize = 1 << 20;

pub fn router(registry: Registry) -> Router {
    let identity = flint_host::random_number();
    let pages = get(list_pages).put(read_pages).layer(DefaultBodyLimit::max(warm::LIST_BYTES_MAX));
    Router::new()
        .route("/v1/identity", get(async move || Json(identity)))
        .route("/v1/computes/{tenant}/{endpoint}/pages", pages)
        .route("/v1/computes/{tenant}/{endpoint}/password", put(set_password))
        .route("/v1/needs", post(check_needs))
        .route("/v1/settings", post(check_settings))
        .route("/v1/computes", get(list))
        .route("/v1/computes/{tenant}/{endpoint}", get(status).put(start).delete(stop))
        .route("/v1/computes/{tenant}/{endpoint}/promote", post(promote))
        .route("/v1/computes/{tenant}/{endpoint}/log", get(log))
        .layer(DefaultBodyLimit::max(BODY_BYTES_MAX))
        .with_state(registry)
}

async fn check_settings(
    State(registry): State<Registry>,
    Json(settings): Json<Settings>,
) -> Result<StatusCode, ApiError> {
    settings_check::check_for_a_branch(&registry.host, &settings).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn list(State(registry): State<Registry>) -> Json<Vec<ComputeStatus>> {
    Json(registry.list())
}

async fn status(
    State(registry): State<Registry>,
    Path(key): Path<ComputeKey>,
) -> Json<Option<ComputeStatus>> {
    Json(registry.status(&key))
}

async fn start(
    State(registry): State<Registry>,
    Path(key): Path<ComputeKey>,
    Query(query): Query<StartQuery>,
    Json(spec): Json<ComputeSpec>,
) -> Result<Json<StartOutcome>, ApiError> {
    registry.order(key, |reply| Order::Start(Box::new(spec), query, reply)).await.map(Json)
}

async fn promote(
    State(registry): State<Registry>,
    Path(key): Path<ComputeKey>,
    Query(query): Query<StartQuery>,
    Json(spec): Json<ComputeSpec>,
) -> Result<Json<StartOutcome>, ApiError> {
    registry.order(key, |reply| Order::Promote(Box::new(spec), query, reply)).await.map(Json)
}

async fn stop(
    State(registry): State<Registry>,
    Path(key): Path<ComputeKey>,
    Query(query): Query<StopQuery>,
) -> Result<StatusCode, ApiError> {
    registry.stop(key, query).await.map(|()| StatusCode::NO_CONTENT)
}

async fn log(
    State(registry): State<Registry>,
    Path(key): Path<ComputeKey>,
) -> Result<String, ApiError> {
    let path = registry.host.layout.log(&key);
    tokio::task::block_in_place(|| crate::log::tail(&path, 0)).map_err(|error| match error.kind() {
        ErrorKind::NotFound => ApiError::not_found(format!("{key} has no log here")),
        _ => ApiError::internal(format!("cannot read {}: {error}", path.display())),
    })
}

fn running_dir(registry: &Registry, key: &ComputeKey) -> Result<PathBuf, ApiError> {
    let dir = registry.running(key).and_then(|status| status.dir);
    dir.ok_or_else(|| ApiError::conflict(format!("{key} is not running")))
}

async fn list_pages(
    State(registry): State<Registry>,
    Path(key): Path<ComputeKey>,
) -> Result<Vec<u8>, ApiError> {
    warm::list(&running_dir(&registry, &key)?).await
}

async fn read_pages(
    State(registry): State<Registry>,
    Path(key): Path<ComputeKey>,
    list: Bytes,
) -> Result<StatusCode, ApiError> {
    warm::begin(&running_dir(&registry, &key)?, &list).map(|()| StatusCode::NO_CONTENT)
}

async fn set_password(
    State(registry): State<Registry>,
    Path(key): Path<ComputeKey>,
    Json(request): Json<SetPassword>,
) -> Result<Json<Lsn>, ApiError> {
    orders::set_password(&running_dir(&registry, &key)?, &request).await.map(Json)
}

async fn check_needs(
    State(registry): State<Registry>,
    Json(needs): Json<Needs>,
) -> Result<Json<Vec<Unmet>>, ApiError> {
    let unmet = flint_host::unmet_needs(&registry.host.postgres, needs).await;
    unmet.map(Json).map_err(ApiError::conflict)
}
