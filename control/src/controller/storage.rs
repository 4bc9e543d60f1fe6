//! Calls to the safekeepers and the page servers.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::{Duration, Instant};

use axum::http::StatusCode;
use bytes::Bytes;
use flint_client::{Call, ClientError, untyped::first_by_address as first_answer};
use flint_pg::Lsn;
use flint_proto::pageserver_api::{AttachBranch, BranchStatus, Position, PositionQuery};
use flint_proto::safekeeper_api::{CreateBranch, WalRange};
use flint_proto::{BranchId, TenantId, safekeeper_api};
use flint_service::ApiError;

use crate::Controller;
use crate::store::{BranchRow, Discarded};

/// Enough for an election, or for a service to restart.
const OUTAGE_WAIT: Duration = Duration::from_secs(10);
const RETRY_PAUSE: Duration = Duration::from_millis(50);
pub const LONG_CALL: Duration = Duration::from_secs(120);

pub async fn ready_pageserver(controller: &Controller) -> Result<&str, ApiError> {
    ask_any("find a page server", &controller.storage.pageserver_http, |server| async move {
        controller.client.get(server, "/health").timeout(OUTAGE_WAIT).send().await.map(|_| server)
    })
    .await
}

/// `None` if the safekeepers do not have the branch.
pub async fn branch_status(
    controller: &Controller,
    branch: BranchId,
) -> Result<Option<safekeeper_api::BranchStatus>, ApiError> {
    let path = &format!("/v1/branches/{branch}");
    ask_any("find the branch", &controller.storage.safekeeper_http, |server| async move {
        match controller.client.get(server, path).timeout(OUTAGE_WAIT).fetch().await {
            Err(error) if error.status() == Some(StatusCode::NOT_FOUND) => Ok(None),
            answer => answer,
        }
    })
    .await
}

pub async fn known_status(
    controller: &Controller,
    branch: BranchId,
) -> Result<safekeeper_api::BranchStatus, ApiError> {
    let lost = || ApiError::unavailable("the safekeepers have lost the branch; see `flint up`");
    branch_status(controller, branch).await?.ok_or_else(lost)
}

pub async fn epoch(controller: &Controller, branch: BranchId) -> Result<u64, ApiError> {
    Ok(known_status(controller, branch).await?.epoch)
}

/// Where the WAL begins that each slot on the safekeepers needs.
pub async fn physical_slots(
    controller: &Controller,
    branch: &BranchRow,
) -> Result<BTreeMap<String, Lsn>, ApiError> {
    let path = &format!("/v1/branches/{}/slots", branch.id);
    let ask = |server| controller.client.get(server, path).timeout(OUTAGE_WAIT).fetch();
    let answer = first_answer(&controller.storage.safekeeper_http, ask).await;
    let mut slots: BTreeMap<String, Lsn> =
        answer.map_err(|_| ApiError::unavailable("no safekeeper can list the branch's slots"))?;
    // One whose WAL has been removed is of no more use.
    slots.retain(|_, lsn| lsn.segment_number() >= branch.start.export_wal.segment_number());
    Ok(slots)
}

/// Within one segment.
pub async fn wal(
    controller: &Controller,
    branch: BranchId,
    range: Range<Lsn>,
) -> Result<Bytes, ApiError> {
    let (path, range) =
        (format!("/v1/branches/{branch}/wal"), WalRange { start: range.start, end: range.end });
    let read = |server: &str| controller.client.get(server, &path).query(&range);
    call_any("read the WAL", &controller.storage.safekeeper_http, read).await
}

/// Safe to repeat.
pub async fn create_wal(
    controller: &Controller,
    branch: BranchId,
    origin: &CreateBranch,
    wal: Bytes,
) -> Result<(), ApiError> {
    let path = format!("/v1/branches/{branch}");
    let create = |server: &str| {
        controller.client.put(server, &path).query(origin).body(wal.clone()).timeout(LONG_CALL)
    };
    call_any("create the branch", &controller.storage.safekeeper_http, create).await.map(drop)
}

pub async fn position(
    controller: &Controller,
    tenant: TenantId,
    branch: BranchId,
    query: PositionQuery,
) -> Result<Position, ApiError> {
    let path = &format!("/v1/tenants/{tenant}/branches/{branch}/position");
    let ask = |server| controller.client.get(server, path).query(&query).fetch();
    ask_any("find that point", &controller.storage.pageserver_http, ask).await
}

/// On a page server.
pub fn path_of(branch: &BranchRow) -> String {
    format!("/v1/tenants/{}/branches/{}", branch.tenant_id, branch.id)
}

pub fn attachment(controller: &Controller, branch: &BranchRow, idle: bool) -> AttachBranch {
    let safekeepers = controller.storage.safekeeper_replication.clone();
    AttachBranch {
        safekeepers,
        parent: branch.branch_point(),
        idle,
        tenant_name: Some(branch.tenant.clone()),
    }
}

/// Removes a branch from storage. Safe to repeat.
pub async fn purge(
    controller: &Controller,
    Discarded { tenant, branch, is_root }: Discarded,
) -> Result<(), ApiError> {
    let Controller { client, storage, .. } = controller;
    let delete = async |servers: &[String], path: String| {
        let call = |server: &str| client.delete(server, &path).timeout(LONG_CALL);
        call_any("remove the branch's data", servers, call).await.map(drop)
    };
    // The first state goes first, or an attach that is on its way could load it again.
    if is_root {
        delete(&storage.pageserver_http, format!("/v1/tenants/{tenant}/first-state")).await?;
    } else {
        drop(controller.attaching.write().await);
    }
    for server in storage.pageserver_http.chunks(1) {
        delete(server, format!("/v1/tenants/{tenant}/branches/{branch}")).await?;
    }
    delete(&storage.safekeeper_http, format!("/v1/branches/{branch}")).await
}

/// Safe to repeat. It also makes a page server with an empty disk rebuild the branch.
pub async fn attach(
    controller: &Controller,
    server: &String,
    path: &str,
    body: &AttachBranch,
    unhurried: bool,
) -> Result<(), ApiError> {
    let answer = call_any("attach the branch", std::slice::from_ref(server), |server| {
        let call = controller.client.put(server, path).json(body);
        if unhurried { call.transfer_timeout() } else { call.timeout(LONG_CALL) }
    });
    match serde_json::from_slice(&answer.await?) {
        Ok(BranchStatus { halted: None, .. }) => Ok(()),
        Ok(BranchStatus { halted: Some(cause), .. }) => Err(ApiError::unavailable(format!(
            "the page server at {server} has stopped ingesting branch {}: {cause}",
            path.rsplit('/').next().unwrap_or(path)
        ))),
        Err(error) => Err(ApiError::unavailable(format!("cannot understand {server}: {error}"))),
    }
}

/// Makes a call that is safe to repeat until one server succeeds, riding out a short outage.
pub async fn call_any(
    purpose: &str,
    servers: &[String],
    call: impl Fn(&str) -> Call<()>,
) -> Result<Bytes, ApiError> {
    ask_any(purpose, servers, |server| call(server).send()).await
}

async fn ask_any<'a, T, F: Future<Output = Result<T, ClientError>>>(
    purpose: &str,
    servers: &'a [String],
    ask: impl Fn(&'a str) -> F,
) -> Result<T, ApiError> {
    let deadline = Instant::now() + OUTAGE_WAIT;
    loop {
        let errors = match first_answer(servers, &ask).await {
            Ok(answer) => return Ok(answer),
            Err(errors) => errors,
        };
        if Instant::now() > deadline || !errors.iter().any(|(_, error)| error.is_transient()) {
            let causes: Vec<_> = errors.iter().map(|(_, error)| error.to_string()).collect();
            let (servers, causes) = (servers.join(", "), causes.join("; "));
            return Err(ApiError::unavailable(format!("cannot {purpose} on {servers}: {causes}")));
        }
        tokio::time::sleep(RETRY_PAUSE).await;
    }
}
