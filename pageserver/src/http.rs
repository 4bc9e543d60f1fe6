//! The HTTP API, as [`flint_proto::pageserver_api`] gives it, with the health and the metrics.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use axum::body::{Body, Bytes};
use axum::extract::{Path, Query, Request, State};
use axum::http::StatusCode;
use axum::routing::{delete, get, post, put};
use axum::{Extension, Json, Router};
use flint_proto::credential::{Claims, Grant};
use flint_proto::pageserver_api::{
    AttachBranch, Attached, BranchStatus, BundleQuery, DetachQuery, ExportPlan, ExportQuery,
    History, PageUsage, Position, PositionQuery, ReadPoint, Readable, Retention, Scrubbed,
    TenantLoad,
};
use flint_proto::{BranchId, TenantId};
use flint_service::http::{Caller, Service};
use flint_service::metrics::{Labels, Scrape};
use flint_service::{ApiError, ApiResult, Token, tar};
use tokio::task::block_in_place;

use crate::access::Access;
use crate::branch::Branch;
use crate::error::ReadError;
use crate::export::Export;
use crate::fairness::Counted;
use crate::server::Server;
use crate::store::StoreError;
use crate::{bundle, position, warm};

type Shared = State<Arc<Server>>;
type BranchIds = Path<(TenantId, BranchId)>;

pub fn routes(server: Arc<Server>) -> Router {
    Router::new()
        .route("/v1/tenants/{tenant}/first-state", put(put_first_state).delete(delete_first_state))
        .route("/v1/tenants/{tenant}/first-state/like/{template}", put(put_first_state_like))
        .route(
            "/v1/tenants/{tenant}/branches/{branch}",
            put(attach).get(status).delete(delete_branch),
        )
        .route("/v1/tenants/{tenant}/branches/{branch}/bundle", get(start_bundle))
        .route("/v1/tenants/{tenant}/branches/{branch}/position", get(find_position))
        .route("/v1/tenants/{tenant}/branches/{branch}/retention", put(retain))
        .route("/v1/tenants/{tenant}/branches/{branch}/export-plan", get(export_plan))
        .route("/v1/tenants/{tenant}/branches/{branch}/export", get(export))
        .route("/v1/tenants/{tenant}/attachment", delete(detach))
        .route("/v1/tenants/{tenant}/cached", get(list_cached).put(fetch_cached))
        .route("/v1/load", get(load))
        .route("/v1/branches", get(list_branches))
        .route("/v1/histories", get(list_histories))
        .route("/v1/usage", get(usage))
        .route("/v1/readable", post(readable))
        .route("/v1/upload", post(upload))
        .route("/v1/scrub", post(scrub))
        .with_state(server)
}

impl Service for Server {
    fn authenticate(&self, token: &str) -> ApiResult<Caller> {
        Caller::of_storage(&self.token, token)
    }

    fn metrics_token(&self) -> Option<Token> {
        Some(self.token.for_metrics())
    }

    fn is_open_to(&self, claims: &Claims, request: &Request) -> bool {
        let own = format!("/v1/tenants/{}/branches/{}", claims.tenant, claims.branch);
        let path = request.uri().path();
        // An agent asks about all its computes in one call, whose answer has no data.
        let is_open = path == "/v1/readable"
            || matches!(path.strip_prefix(&own), Some("/bundle" | "/position"));
        is_open && claims.grant != Grant::Wal
    }

    fn outage(&self) -> Option<String> {
        self.health.outage(None)
    }

    fn measure(&self, scrape: &mut Scrape) {
        let is_full = self.health.is_disk_full();
        scrape.flag("flint_pageserver_disk_full", "Whether its disk stops writes", &[], is_full);
        let (stores, open) = (&self.tenants.stores, self.tenants.open());
        let (files, scrubber) = (&stores.files, &self.scrubber);
        let recent: u64 = open.iter().map(|tenant| tenant.store.local_bytes().0).sum();
        let on_disk = recent + stores.catalog.disk_bytes() + files.disk.bytes();
        let migrating = open.iter().filter(|tenant| tenant.store.is_migrating()).count();
        for (name, help, value) in [
            ("flint_pageserver_store_bytes", "What it has on disk", on_disk),
            ("flint_pageserver_cache_bytes", "The part that is a cache", files.disk.bytes()),
            ("flint_pageserver_open_tenants", "Tenants whose store is open", open.len() as u64),
            (
                "flint_pageserver_migrating_tenants",
                "Those still in an old format",
                migrating as u64,
            ),
            (
                "flint_pageserver_lost_extents",
                "With no good copy",
                scrubber.lost.load(Ordering::Relaxed),
            ),
        ] {
            scrape.gauge(name, help, &[], value as f64);
        }
        for (name, help, count) in [
            ("flint_pageserver_fetched_bytes_total", "From the object store", &files.fetched_bytes),
            ("flint_pageserver_uploaded_bytes_total", "To the object store", &files.uploaded_bytes),
            (
                "flint_pageserver_repairs_total",
                "Copies that the scrubber replaced",
                &scrubber.repaired,
            ),
        ] {
            scrape.counter(name, help, &[], count.load(Ordering::Relaxed));
        }
        let applied = self.pages.records_applied.load(Ordering::Relaxed);
        scrape.counter("flint_pageserver_redo_records_total", "Applied to pages", &[], applied);
        let sent = self.pages.records_sent_to_postgres.load(Ordering::Relaxed);
        let help = "Those that a redo process applied";
        scrape.counter("flint_pageserver_redo_pool_records_total", help, &[], sent);
        for branch in self.branches.all() {
            let (status, retention) = (branch.status(), branch.retention());
            let labels: Labels = &[("branch", &branch.id)];
            for (name, help, lsn) in [
                ("flint_pageserver_ingested_lsn", "How far it has the WAL", status.ingested_lsn),
                ("flint_pageserver_uploaded_lsn", "How far its upload has", branch.uploaded()),
                ("flint_pageserver_history_lsn", "Where history begins", retention.from),
                ("flint_pageserver_collected_lsn", "How far it is removed", branch.collected()),
            ] {
                scrape.gauge(name, help, labels, lsn.get() as f64);
            }
            let help = "Whether bad WAL has stopped it";
            scrape.flag("flint_pageserver_halted", help, labels, status.halted.is_some());
            let (help, cause) =
                ("Whether the disk stops its writes", branch.tenant.pace.stop_cause());
            scrape.flag("flint_pageserver_writes_stopped", help, labels, cause.is_some());
        }
    }
}

async fn list_branches(server: Shared) -> Json<HashMap<BranchId, Attached>> {
    let attached = |it: &Branch| Attached { tenant: it.origin.tenant, how: it.attachment() };
    Json(server.branches.all().iter().map(|branch| (branch.id, attached(branch))).collect())
}

/// Leaves out a branch that cannot be read now. The controller then keeps its history.
async fn list_histories(server: Shared) -> Json<HashMap<BranchId, History>> {
    let history = |it: &Arc<Branch>| Some((it.id, it.contain("history", || it.history()).ok()?));
    Json(block_in_place(|| server.branches.all().iter().filter_map(history).collect()))
}

async fn usage(server: Shared) -> Json<HashMap<BranchId, PageUsage>> {
    Json(server.usage().await)
}

async fn load(server: Shared) -> Json<HashMap<TenantId, TenantLoad>> {
    let all = server.tenants.all().into_iter().map(|tenant| {
        let [read_pages, ingested_bytes] =
            [&tenant.read_pages, &tenant.ingested_bytes].map(|it| it.load(Ordering::Relaxed));
        (tenant.id, TenantLoad { read_pages, ingested_bytes })
    });
    Json(all.filter(|(_, load)| *load != TenantLoad::default()).collect())
}

async fn detach(
    server: Shared,
    Path(tenant): Path<TenantId>,
    Query(DetachQuery { generation }): Query<DetachQuery>,
) -> ApiResult<StatusCode> {
    to_the_end(server, |server| server.detach(tenant, generation)).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn list_cached(server: Shared, Path(tenant): Path<TenantId>) -> ApiResult<Vec<u8>> {
    let root = server.root_of(tenant)?;
    Ok(block_in_place(|| warm::list(&root.tenant.store))?)
}

async fn fetch_cached(
    State(server): Shared,
    Path(tenant): Path<TenantId>,
    list: Bytes,
) -> ApiResult<StatusCode> {
    server.warm(tenant, &list).await.map(|()| StatusCode::NO_CONTENT)
}

async fn readable(server: Shared, Json(points): Json<Vec<ReadPoint>>) -> Json<Vec<Readable>> {
    Json(points.into_iter().map(|point| server.health.readable(&server.branches, point)).collect())
}

async fn find_position(
    server: Shared,
    ids: BranchIds,
    caller: Extension<Caller>,
    Query(query): Query<PositionQuery>,
) -> ApiResult<Json<Position>> {
    let branch = attached(&server, ids).await?;
    Access::of(&caller).check_position(&branch.origin, query)?;
    let find = || Ok(position::find(&branch, query)?);
    in_turn(&branch, "position", find).await.map(Json)
}

async fn retain(server: Shared, ids: BranchIds, order: Json<Retention>) -> ApiResult<StatusCode> {
    server.retain(&*attached(&server, ids).await?, order.0).await.map(|()| StatusCode::NO_CONTENT)
}

async fn upload(server: Shared) -> ApiResult<StatusCode> {
    server
        .uploader
        .upload_all()
        .await
        .map_err(|error| ApiError::unavailable(format!("{error:#}")))?;
    Ok(StatusCode::NO_CONTENT)
}

async fn scrub(server: Shared) -> ApiResult<Json<Scrubbed>> {
    let pass = async |server: Arc<Server>| {
        let pass = server.uploader.shutdown.run_until_cancelled(server.scrubber.pass(false)).await;
        pass.ok_or(ReadError::Closing)?.map_err(|error| ApiError::unavailable(format!("{error:#}")))
    };
    to_the_end(server, pass).await.map(Json)
}

async fn put_first_state_like(
    server: Shared,
    Path((tenant, template)): Path<(TenantId, TenantId)>,
    control_file: Bytes,
) -> ApiResult<StatusCode> {
    let template = server.tenants.get(template);
    let put = async move |it: Arc<Server>| {
        Ok(it.first_states.put_like(tenant, &template, control_file).await?)
    };
    to_the_end(server, put).await.map(|()| StatusCode::NO_CONTENT)
}

async fn put_first_state(
    server: Shared,
    Path(tenant): Path<TenantId>,
    body: Body,
) -> ApiResult<StatusCode> {
    let (tenant, tar) = (server.tenants.get(tenant), tar::received(body));
    to_the_end(server, async move |server| Ok(server.first_states.put(&tenant, tar).await?))
        .await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn delete_first_state(server: Shared, Path(tenant): Path<TenantId>) -> ApiResult<StatusCode> {
    server.first_states.delete(&server.tenants.get(tenant)).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn delete_branch(server: Shared, Path((tenant, branch)): BranchIds) -> ApiResult<StatusCode> {
    to_the_end(server, |server| server.delete(tenant, branch)).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn attach(
    server: Shared,
    Path((tenant, branch)): BranchIds,
    Json(request): Json<AttachBranch>,
) -> ApiResult<Json<BranchStatus>> {
    let has_port = |address: &String| {
        address.rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok())
    };
    if request.safekeepers.is_empty() || !request.safekeepers.iter().all(has_port) {
        return Err(ApiError::bad_request("\"safekeepers\" must be one or more host:port"));
    }
    let branch = to_the_end(server, |server| server.attach(tenant, branch, request)).await?;
    Ok(Json(branch.status()))
}

async fn status(server: Shared, ids: BranchIds) -> ApiResult<Json<BranchStatus>> {
    Ok(Json(attached(&server, ids).await?.status()))
}

async fn start_bundle(
    server: Shared,
    ids: BranchIds,
    caller: Extension<Caller>,
    Query(query): Query<BundleQuery>,
) -> ApiResult<Bytes> {
    let branch = attached(&server, ids).await?;
    Access::of(&caller).check_bundle(&branch.origin, &query)?;
    let build = || {
        let ingested = branch.wait_for(query.min_lsn, 0)?;
        let lsn = if query.pinned || query.exact { query.min_lsn } else { ingested };
        let view = &mut branch.view(lsn)?;
        bundle::within_share(&branch, || {
            let bundle = bundle::build(&branch.origin, view, &query).map_err(|error| {
                error
                    .downcast::<StoreError>()
                    .map_or_else(ApiError::internal, |it| ReadError::from(it).into())
            })?;
            let encoded = bundle.encode();
            let bytes = encoded.len();
            Ok((encoded, bytes))
        })
    };
    let (encoded, _counted) = in_turn(&branch, "bundle", build).await?;
    Ok(Bytes::from_owner(UnsentBundle { encoded, _counted }))
}

/// A bundle that counts against its tenant until the HTTP server has sent it.
struct UnsentBundle {
    encoded: Vec<u8>,
    _counted: Counted,
}

impl AsRef<[u8]> for UnsentBundle {
    fn as_ref(&self) -> &[u8] {
        &self.encoded
    }
}

async fn export_plan(
    server: Shared,
    ids: BranchIds,
    query: Query<ExportQuery>,
) -> ApiResult<Json<ExportPlan>> {
    let branch = attached(&server, ids).await?;
    let plan = || Ok(Export::plan(&server.pages, &branch, query.lsn)?.measured_plan()?);
    in_turn(&branch, "export", plan).await.map(Json)
}

async fn export(server: Shared, ids: BranchIds, query: Query<ExportQuery>) -> ApiResult<Body> {
    let branch = attached(&server, ids).await?;
    if branch.tenant.exports.is_full() {
        return Err(ApiError::unavailable("too many exports are under way"));
    }
    let turn = branch.tenant.exports.add(1);
    Ok(Body::from_stream(tar::written_by(move |out| {
        let _turn = turn;
        let write = || Export::plan(&server.pages, &branch, query.lsn)?.write(out);
        branch.contain("export", write).inspect_err(|error| {
            if error.downcast_ref().is_some_and(ReadError::is_fault) {
                tracing::error!(branch = %branch.id, "an export failed: {error:#}");
            }
        })
    })))
}

async fn attached(server: &Shared, Path((tenant, branch)): BranchIds) -> ApiResult<Arc<Branch>> {
    match server.branches.of_tenant(tenant, branch) {
        Some(branch) => Ok(branch),
        None => to_the_end(server.clone(), async move |it| it.find(tenant, branch).await).await,
    }
}

/// Runs work that blocks, and that a compute can ask for, within its tenant's share of the threads.
async fn in_turn<T>(
    branch: &Branch,
    name: &str,
    work: impl FnOnce() -> ApiResult<T>,
) -> ApiResult<T> {
    let _turn = branch.tenant.calls.acquire().await;
    block_in_place(|| branch.contain(name, work))
}

/// Runs work that must not stop halfway when its client goes away. A shutdown waits for it.
async fn to_the_end<T: Send + 'static, F: Future<Output = ApiResult<T>> + Send + 'static>(
    State(server): Shared,
    work: impl FnOnce(Arc<Server>) -> F,
) -> ApiResult<T> {
    server
        .uploader
        .attachments
        .tasks
        .spawn(work(server.clone()))
        .await
        .map_err(ApiError::unavailable)?
}
