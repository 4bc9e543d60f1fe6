//! The routes that `flint_proto::agent_api` describes.

use std::io::ErrorKind;
use std::path::PathBuf;

use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, Path, Query, State};
use axum::response::NoContent;
use axum::routing::{get, post, put};
use axum::{Json, Router};
use flint_pg::Lsn;
use flint_proto::BranchId;
use flint_proto::agent_api::{
    ComputeKey, ComputeSpec, ComputeStatus, Creation, LogQuery, Name, Restart, Sample, SetPassword,
    SettingsCheck, StartOutcome, StartQuery, StopQuery,
};
use flint_proto::host_needs::{Needs, Unmet};
use flint_proto::setting_rules;
use flint_service::{ApiError, ApiResult};

use crate::registry::{Order, Registry};
use crate::{orders, settings_check, warm};

const BODY_BYTES_MAX: usize = 1 << 20;

type Computes = State<Registry>;
type Key = Path<ComputeKey>;

pub fn router(registry: Registry) -> Router {
    let identity = flint_host::random_number();
    let pages = get(list_pages).put(read_pages).layer(DefaultBodyLimit::max(warm::LIST_BYTES_MAX));
    Router::new()
        .route("/v1/identity", get(async move || Json(identity)))
        .route("/v1/computes/{tenant}/{endpoint}/pages", pages)
        .route("/v1/computes/{tenant}/{endpoint}/password", put(set_password))
        .route("/v1/computes/{tenant}/{endpoint}/create", post(create))
        .route("/v1/needs", post(check_needs))
        .route("/v1/settings", post(check_settings))
        .route("/v1/computes", get(list))
        .route("/v1/computes/{tenant}/{endpoint}", get(status).put(start).delete(stop))
        .route("/v1/computes/{tenant}/{endpoint}/promote", post(promote))
        .route("/v1/computes/{tenant}/{endpoint}/log", get(log))
        .route("/v1/computes/{tenant}/{endpoint}/samples/{branch}", get(samples))
        .layer(DefaultBodyLimit::max(BODY_BYTES_MAX))
        .with_state(registry)
}

async fn check_settings(registry: Computes, settings: Json<SettingsCheck>) -> ApiResult<NoContent> {
    settings_check::check_for_a_branch(&registry.host, &settings).await?;
    settings_check::check_fit(&registry.host, &settings.settings, settings.limits).await?;
    Ok(NoContent)
}

async fn list(registry: Computes) -> Json<Vec<ComputeStatus>> {
    Json(registry.list())
}

async fn status(registry: Computes, Path(key): Key) -> Json<Option<ComputeStatus>> {
    Json(registry.status(&key))
}

async fn start(
    registry: Computes,
    Path(key): Key,
    Query(how): Query<StartQuery>,
    Json(spec): Json<ComputeSpec>,
) -> ApiResult<Json<StartOutcome>> {
    // Only a change of settings is refused for its size. A lowered limit must reach the compute.
    let own_before = registry.status(&key).map(|it| it.spec.settings).unwrap_or_default();
    let is_change =
        how.check_branch_settings || (spec.settings != own_before && !spec.settings.is_empty());
    if is_change && how.restart != Restart::Now {
        let settings = setting_rules::of_endpoint(spec.role, &spec.branch_settings, &spec.settings);
        settings_check::check_fit(&registry.host, &settings, spec.limits).await?;
    }
    registry.order(key, |reply| Order::Start(Box::new(spec), how, reply)).await.map(Json)
}

async fn promote(
    registry: Computes,
    Path(key): Key,
    Query(how): Query<StartQuery>,
    Json(spec): Json<ComputeSpec>,
) -> ApiResult<Json<StartOutcome>> {
    registry.order(key, |reply| Order::Promote(Box::new(spec), how, reply)).await.map(Json)
}

async fn stop(registry: Computes, Path(key): Key, how: Query<StopQuery>) -> ApiResult<NoContent> {
    registry.stop(key, how.0).await.map(|()| NoContent)
}

async fn log(registry: Computes, Path(key): Key, query: Query<LogQuery>) -> ApiResult<String> {
    let path = registry.host.layout.log(&key);
    let read = || match query.tenant.is_some_and(|id| crate::log::is_foreign(&path, id)) {
        true => Err(ErrorKind::NotFound.into()),
        false => crate::log::tail(&path, 0),
    };
    tokio::task::block_in_place(read).map_err(|error| match error.kind() {
        ErrorKind::NotFound => ApiError::not_found(format!("{key} has no log here")),
        _ => ApiError::internal(format!("cannot read {}: {error}", path.display())),
    })
}

async fn samples(
    registry: Computes,
    Path((tenant, endpoint, branch)): Path<(Name, Name, BranchId)>,
) -> Json<Vec<Sample>> {
    Json(registry.history.samples(ComputeKey { tenant, endpoint }, branch))
}

fn running_dir(registry: &Registry, key: &ComputeKey) -> ApiResult<PathBuf> {
    let dir = registry.running(key).and_then(|status| status.dir);
    dir.ok_or_else(|| ApiError::conflict(format!("{key} is not running")))
}

async fn list_pages(registry: Computes, Path(key): Key) -> ApiResult<Vec<u8>> {
    warm::list(&running_dir(&registry, &key)?).await
}

async fn read_pages(registry: Computes, Path(key): Key, list: Bytes) -> ApiResult<NoContent> {
    warm::begin(&running_dir(&registry, &key)?, &list).map(|()| NoContent)
}

async fn set_password(
    registry: Computes,
    Path(key): Key,
    order: Json<SetPassword>,
) -> ApiResult<Json<Lsn>> {
    orders::set_password(&running_dir(&registry, &key)?, &order).await.map(Json)
}

async fn create(
    registry: Computes,
    Path(key): Key,
    order: Json<Creation>,
) -> ApiResult<Json<bool>> {
    orders::create(&running_dir(&registry, &key)?, &order).await.map(Json)
}

async fn check_needs(registry: Computes, needs: Json<Needs>) -> ApiResult<Json<Vec<Unmet>>> {
    let unmet = flint_host::unmet_needs(&registry.host.postgres, needs.0).await;
    unmet.map(Json).map_err(ApiError::conflict)
}
