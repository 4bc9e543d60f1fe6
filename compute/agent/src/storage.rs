//! What a start asks of the safekeepers and the page servers.

use std::time::{Duration, Instant};

use axum::http::StatusCode;
use flint_client::{Call, Client, ClientError, Failures, Pageserver, Safekeeper, ask_any};
use flint_pg::Lsn;
use flint_proto::agent_api::{ComputeSpec, Role};
use flint_proto::bundle::StartBundle;
use flint_proto::pageserver_api::{BundleQuery, Position, PositionQuery};
use flint_proto::safekeeper_api::{BranchStatus, NewEpoch};
use flint_service::ApiError;

/// This is long enough for an election, or for a service to restart.
const OUTAGE_WAIT: Duration = Duration::from_secs(10);
/// A page server that says "not yet" may have a backlog of WAL to ingest.
const INGEST_WAIT: Duration = Duration::from_secs(120);
const SAFEKEEPER_CALL_TIMEOUT: Duration = Duration::from_secs(5);
const RETRY_PAUSE_MAX: Duration = Duration::from_millis(200);

/// Returns the branch's epoch, and an end that covers every commit acknowledged so far.
pub async fn branch_status(client: &Client, spec: &ComputeSpec) -> Result<BranchStatus, ApiError> {
    ask_safekeepers(client, spec, |it| it.status(spec.branch)).await
}

/// Fences the branch's earlier primaries.
pub async fn new_epoch(
    client: &Client,
    spec: &ComputeSpec,
    request: NewEpoch,
) -> Result<BranchStatus, ApiError> {
    ask_safekeepers(client, spec, |it| it.new_epoch(spec.branch, request)).await
}

/// Returns once the quorum has the first WAL of the epoch that began at `start`.
///
/// That shows that the primary can write. That WAL also has the primary's settings,
/// so a replica that is started next takes the right ones.
pub async fn await_first_wal(
    client: &Client,
    spec: &ComputeSpec,
    start: Lsn,
) -> Result<(), ApiError> {
    let started = Instant::now();
    let mut pause = Duration::from_millis(1);
    while branch_status(client, spec).await?.end_lsn <= start {
        if started.elapsed() > OUTAGE_WAIT {
            return Err(ApiError::unavailable("the primary's WAL does not reach the safekeepers"));
        }
        tokio::time::sleep(pause).await;
        pause = (pause * 2).min(RETRY_PAUSE_MAX);
    }
    Ok(())
}

pub async fn bundle(
    client: &Client,
    spec: &ComputeSpec,
    min_lsn: Lsn,
    exact: bool,
) -> Result<StartBundle, ApiError> {
    let (pinned, primary) = (spec.at.is_some(), spec.role == Role::Primary);
    let query = BundleQuery { min_lsn, pinned, exact, primary };
    let bytes =
        ask_pageservers(client, spec, |it| it.bundle((spec.tenant, spec.branch), &query)).await?;
    StartBundle::decode(&bytes).map_err(ApiError::internal)
}

pub async fn position(
    client: &Client,
    spec: &ComputeSpec,
    query: PositionQuery,
) -> Result<Position, ApiError> {
    ask_pageservers(client, spec, |it| it.position((spec.tenant, spec.branch), query)).await
}

/// Every safekeeper would give the same conflict, so one is returned at once, without a retry.
async fn ask_safekeepers<T: 'static>(
    client: &Client,
    spec: &ComputeSpec,
    ask: impl Fn(&Safekeeper) -> Call<T>,
) -> Result<T, ApiError> {
    let is_conflict = |error: &&ClientError| error.status() == Some(StatusCode::CONFLICT);
    let patience = |failures: &Failures| match failures.errors().find(is_conflict) {
        Some(_) => Duration::ZERO,
        None => patience(failures, OUTAGE_WAIT),
    };
    let all = Vec::from_iter(
        spec.storage.safekeepers.iter().map(|it| Safekeeper(client.server(&it.http))),
    );
    let answer = ask_any(&all, patience, |it| ask(it).timeout(SAFEKEEPER_CALL_TIMEOUT)).await;
    answer.map_err(|failures| match failures.errors().find(is_conflict) {
        Some(conflict) => ApiError::conflict(conflict),
        None => ApiError::unavailable(format!("no safekeeper can serve the branch: {failures}")),
    })
}

async fn ask_pageservers<T: 'static>(
    client: &Client,
    spec: &ComputeSpec,
    ask: impl Fn(&Pageserver) -> Call<T>,
) -> Result<T, ApiError> {
    let all = Vec::from_iter(
        spec.storage.pageservers.iter().map(|it| Pageserver(client.server(&it.http))),
    );
    ask_any(&all, |failures| patience(failures, INGEST_WAIT), ask).await.map_err(|failures| {
        ApiError::unavailable(format!("no page server can serve the branch: {failures}"))
    })
}

/// A server that answers 503 is waited for up to `busy_wait`. One that does not answer, or has not
/// been told of the branch yet, is waited for up to [`OUTAGE_WAIT`].
fn patience(failures: &Failures, busy_wait: Duration) -> Duration {
    let waits = failures.errors().map(|error| match error.status() {
        Some(StatusCode::SERVICE_UNAVAILABLE) => busy_wait,
        Some(StatusCode::NOT_FOUND) | None => OUTAGE_WAIT,
        Some(_) => Duration::ZERO,
    });
    waits.max().unwrap_or_default()
}
