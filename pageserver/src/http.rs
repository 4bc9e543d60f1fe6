//! The HTTP API, as [`flint_proto::pageserver_api`] gives it.

use std::collections::HashMap;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use axum::routing::{get, post, put};
use axum::{Json, Router};
use flint_proto::pageserver_api::{
    AttachBranch, BranchStatus, BundleQuery, ExportPlan, ExportQuery, History, Position,
    PositionQuery, ReadPoint, Readable, Retention,
};
use flint_proto::{BranchId, TenantId};
use flint_service::{ApiError, tar};
use tokio::sync::Semaphore;
use tokio::task::block_in_place;

use crate::branch::Branch;
use crate::error::ReadError;
use crate::export::Export;
use crate::server::Server;
use crate::store::StoreError;
use crate::{bundle, kept, position};

/// Bounds the exports in progress, each of which takes a thread and a few megabytes.
static EXPORTS: Semaphore = Semaphore::const_new(8);

pub fn routes(server: Arc<Server>) -> Router {
    Router::new()
        .route("/v1/tenants/{tenant}/first-state", put(put_first_state).delete(delete_first_state))
        .route(
            "/v1/tenants/{tenant}/branches/{branch}",
            put(attach).get(status).delete(delete_branch),
        )
        .route("/v1/tenants/{tenant}/branches/{branch}/bundle", get(start_bundle))
        .route("/v1/tenants/{tenant}/branches/{branch}/position", get(find_position))
        .route("/v1/tenants/{tenant}/branches/{branch}/retention", put(retain))
        .route("/v1/tenants/{tenant}/branches/{branch}/export-plan", get(export_plan))
        .route("/v1/tenants/{tenant}/branches/{branch}/export", get(export))
        .route("/v1/branches", get(list_branches))
        .route("/v1/histories", get(list_histories))
        .route("/v1/readable", post(readable))
        .route("/v1/upload", post(upload))
        .with_state(server)
}

async fn list_branches(State(server): State<Arc<Server>>) -> Json<HashMap<BranchId, AttachBranch>> {
    Json(server.branches.all().iter().map(|branch| (branch.id, branch.attachment())).collect())
}

async fn list_histories(
    State(server): State<Arc<Server>>,
) -> Result<Json<HashMap<BranchId, History>>, ApiError> {
    let history = |branch: &Arc<Branch>| {
        let history = branch.history();
        let view = &mut server.store.view(branch.id, history.ingested_lsn);
        Ok((branch.id, History { slots: kept::restart_lsns(&branch.origin, view)?, ..history }))
    };
    let all: Result<_, StoreError> =
        block_in_place(|| server.branches.all().iter().map(history).collect());
    all.map(Json).map_err(ApiError::internal)
}

async fn readable(
    State(server): State<Arc<Server>>,
    Json(points): Json<Vec<ReadPoint>>,
) -> Json<Vec<Readable>> {
    Json(points.into_iter().map(|point| server.health.readable(&server.branches, point)).collect())
}

async fn find_position(
    State(server): State<Arc<Server>>,
    Path(ids): Path<(TenantId, BranchId)>,
    Query(query): Query<PositionQuery>,
) -> Result<Json<Position>, ApiError> {
    let branch = attached(&server, ids)?;
    Ok(Json(block_in_place(|| position::find(&server.store, &branch, query))?))
}

async fn retain(
    State(server): State<Arc<Server>>,
    Path(ids): Path<(TenantId, BranchId)>,
    Json(order): Json<Retention>,
) -> Result<StatusCode, ApiError> {
    server.retain(&*attached(&server, ids)?, order).await.map(|()| StatusCode::NO_CONTENT)
}

async fn upload(State(server): State<Arc<Server>>) -> Result<StatusCode, ApiError> {
    server.uploader.lock().await.upload().await.map_err(ApiError::unavailable)?;
    Ok(StatusCode::NO_CONTENT)
}

async fn put_first_state(
    State(server): State<Arc<Server>>,
    Path(tenant): Path<TenantId>,
    body: Body,
) -> Result<StatusCode, ApiError> {
    let tar = tar::received(body);
    to_the_end(server, async move |server| Ok(server.first_states.put(tenant, tar).await?)).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn delete_first_state(
    State(server): State<Arc<Server>>,
    Path(tenant): Path<TenantId>,
) -> Result<StatusCode, ApiError> {
    server.first_states.delete(tenant).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn delete_branch(
    State(server): State<Arc<Server>>,
    Path((tenant, branch)): Path<(TenantId, BranchId)>,
) -> Result<StatusCode, ApiError> {
    to_the_end(server, |server| server.delete(tenant, branch)).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn attach(
    State(server): State<Arc<Server>>,
    Path((tenant, branch)): Path<(TenantId, BranchId)>,
    Json(request): Json<AttachBranch>,
) -> Result<Json<BranchStatus>, ApiError> {
    let has_port = |address: &String| {
        address.rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok())
    };
    if request.safekeepers.is_empty() || !request.safekeepers.iter().all(has_port) {
        return Err(ApiError::bad_request("\"safekeepers\" must be one or more host:port"));
    }
    let branch = to_the_end(server, |server| server.attach(tenant, branch, request)).await?;
    Ok(Json(branch.status()))
}

async fn status(
    State(server): State<Arc<Server>>,
    Path(ids): Path<(TenantId, BranchId)>,
) -> Result<Json<BranchStatus>, ApiError> {
    Ok(Json(attached(&server, ids)?.status()))
}

async fn start_bundle(
    State(server): State<Arc<Server>>,
    Path(ids): Path<(TenantId, BranchId)>,
    Query(query): Query<BundleQuery>,
) -> Result<Vec<u8>, ApiError> {
    let branch = attached(&server, ids)?;
    let build = tokio::task::spawn_blocking(move || {
        let lsn = branch.wait_for(query.min_lsn, 0)?;
        let view = &mut branch
            .view(&server.store, if query.pinned || query.exact { query.min_lsn } else { lsn })?;
        let bundle = bundle::build(&branch.origin, view, &query);
        Ok(bundle.map_err(ApiError::internal)?.encode())
    });
    build.await.map_err(ApiError::unavailable)?
}

async fn export_plan(
    State(server): State<Arc<Server>>,
    Path(ids): Path<(TenantId, BranchId)>,
    Query(query): Query<ExportQuery>,
) -> Result<Json<ExportPlan>, ApiError> {
    let branch = attached(&server, ids)?;
    Ok(Json(
        block_in_place(|| Export::plan(&server.store, &server.pages, &branch, query.lsn))?.plan,
    ))
}

async fn export(
    State(server): State<Arc<Server>>,
    Path(ids): Path<(TenantId, BranchId)>,
    Query(query): Query<ExportQuery>,
) -> Result<Body, ApiError> {
    let branch = attached(&server, ids)?;
    let turn = EXPORTS.try_acquire();
    let turn = turn.map_err(|_| ApiError::unavailable("too many exports are under way"))?;
    Ok(Body::from_stream(tar::written_by(move |out| {
        let _turn = turn;
        Export::plan(&server.store, &server.pages, &branch, query.lsn)?.write(out).inspect_err(
            |error| {
                if error.downcast_ref().is_some_and(ReadError::is_fault) {
                    tracing::error!(branch = %branch.id, "an export failed: {error:#}");
                }
            },
        )
    })))
}

fn attached(server: &Server, ids: (TenantId, BranchId)) -> Result<Arc<Branch>, ApiError> {
    let (tenant, branch) = ids;
    server.branches.of_tenant(tenant, branch).ok_or_else(|| {
        ApiError::not_found(format!("branch {branch} of tenant {tenant} is not attached"))
    })
}

/// Runs work that must not stop halfway when its client goes away. A shutdown waits for it.
async fn to_the_end<T: Send + 'static, F: Future<Output = Result<T, ApiError>> + Send + 'static>(
    server: Arc<Server>,
    work: impl FnOnce(Arc<Server>) -> F,
) -> Result<T, ApiError> {
    server.tasks.spawn(work(server.clone())).await.map_err(ApiError::unavailable)?
}
