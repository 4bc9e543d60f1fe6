//! What a start asks of the safekeepers and the page servers.

use std::time::{Duration, Instant};

use axum::http::StatusCode;
use flint_pg::Lsn;
use flint_proto::agent_api::{ComputeSpec, Role};
use flint_proto::bundle::StartBundle;
use flint_proto::pageserver_api::{BundleQuery, Position, PositionQuery};
use flint_proto::safekeeper_api::{BranchStatus, NewEpoch};
use flint_service::{ApiError, Client, ClientError, first_answer};

/// Enough for an election, or for a service to restart.
const OUTAGE_WAIT: Duration = Duration::from_secs(10);
/// A page server that says "not yet" may have a backlog of WAL to ingest.
const INGEST_WAIT: Duration = Duration::from_secs(120);
const SAFEKEEPER_CALL_TIMEOUT: Duration = Duration::from_secs(5);
const RETRY_PAUSE_MIN: Duration = Duration::from_millis(5);
const RETRY_PAUSE_MAX: Duration = Duration::from_millis(200);

/// The branch's epoch, and an end that covers every commit acknowledged so far.
pub async fn branch_status(client: &Client, spec: &ComputeSpec) -> Result<BranchStatus, ApiError> {
    let path = format!("/v1/branches/{}", spec.branch);
    ask_any("safekeeper", &spec.storage.safekeeper_http, OUTAGE_WAIT, |server| {
        client.get(server, &path).timeout(SAFEKEEPER_CALL_TIMEOUT).fetch()
    })
    .await
}

/// Fences the branch's earlier primaries.
pub async fn new_epoch(
    client: &Client,
    spec: &ComputeSpec,
    request: NewEpoch,
) -> Result<BranchStatus, ApiError> {
    let path = format!("/v1/branches/{}/epochs", spec.branch);
    ask_any("safekeeper", &spec.storage.safekeeper_http, OUTAGE_WAIT, |server| {
        client.post(server, &path).query(&request).timeout(SAFEKEEPER_CALL_TIMEOUT).fetch()
    })
    .await
}

/// Returns once the quorum has the first WAL of the epoch that began at `start`.
///
/// That shows that the primary can write. It also has the primary's settings,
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
    let path = format!("/v1/tenants/{}/branches/{}/bundle", spec.tenant, spec.branch);
    let (pinned, primary) = (spec.at.is_some(), spec.role == Role::Primary);
    let bytes = ask_any("page server", &spec.storage.pageserver_http, INGEST_WAIT, |server| {
        client.get(server, &path).query(&BundleQuery { min_lsn, pinned, exact, primary }).send()
    })
    .await?;
    StartBundle::decode(&bytes).map_err(ApiError::internal)
}

pub async fn position(
    client: &Client,
    spec: &ComputeSpec,
    query: PositionQuery,
) -> Result<Position, ApiError> {
    let path = format!("/v1/tenants/{}/branches/{}/position", spec.tenant, spec.branch);
    ask_any("page server", &spec.storage.pageserver_http, INGEST_WAIT, |server| {
        client.get(server, &path).query(&query).fetch()
    })
    .await
}

/// Asks the servers until one succeeds or finds a conflict, for as long as any might.
///
/// A server that answers 503 is waited for up to `busy_wait`. One that does not
/// answer, or has not been told of the branch yet, up to [`OUTAGE_WAIT`].
async fn ask_any<'a, T, F: Future<Output = Result<T, ClientError>>>(
    role: &str,
    servers: &'a [String],
    busy_wait: Duration,
    ask: impl Fn(&'a str) -> F,
) -> Result<T, ApiError> {
    let started = Instant::now();
    let mut pause = RETRY_PAUSE_MIN;
    loop {
        let mut wait = Duration::ZERO;
        let mut causes = Vec::new();
        let errors = match first_answer(servers, &ask).await {
            Ok(answer) => return Ok(answer),
            Err(errors) => errors,
        };
        for (server, error) in errors {
            if role == "safekeeper" && error.status() == Some(StatusCode::CONFLICT) {
                return Err(ApiError::conflict(error));
            }
            wait = wait.max(match error.status() {
                Some(StatusCode::SERVICE_UNAVAILABLE) => busy_wait,
                Some(StatusCode::NOT_FOUND) | None => OUTAGE_WAIT,
                Some(_) => Duration::ZERO,
            });
            causes.push(match error {
                ClientError::Api(error) => format!("{server}: {error}"),
                other => other.to_string(),
            });
        }
        if started.elapsed() >= wait {
            let causes = causes.join("; ");
            return Err(ApiError::unavailable(format!("no {role} can serve the branch: {causes}")));
        }
        tokio::time::sleep(pause).await;
        pause = (pause * 2).min(RETRY_PAUSE_MAX);
    }
}
