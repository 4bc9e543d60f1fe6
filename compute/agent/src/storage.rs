//! What a start asks of the safekeepers and the page servers.

use std::time::{Duration, Instant};

use axum::http::StatusCode;
use flint_client::{Call, Client, ClientError, Failures, Pageserver, Safekeeper, ask_any};
use flint_pg::Lsn;
use flint_proto::agent_api::{ComputeSpec, Role};
use flint_proto::bundle::StartBundle;
use flint_proto::pageserver_api::{BundleQuery, Position, PositionQuery};
use flint_proto::safekeeper_api::{BranchStatus, ComputePort, NewEpoch, StatusQuery};
use flint_service::{ApiError, ApiResult};
use futures_util::future::join_all;

use crate::host::Host;

/// This is long enough for an election, or for a service to restart.
const OUTAGE_WAIT: Duration = Duration::from_secs(10);
/// A page server that says "not yet" may have a backlog of WAL to ingest.
const INGEST_WAIT: Duration = Duration::from_secs(120);
const SAFEKEEPER_CALL_TIMEOUT: Duration = Duration::from_secs(5);
/// By this time a safekeeper has let go of the connection of the branch's last primary.
const CONNECTION_WAIT: Duration = Duration::from_secs(3);
const ROOM_CALL_TIMEOUT: Duration = Duration::from_secs(1);
const RETRY_PAUSE_MAX: Duration = Duration::from_millis(200);

/// The services that store the branch of one compute.
pub struct Storage<'a> {
    client: Client,
    spec: &'a ComputeSpec,
}

impl Host {
    pub fn storage<'a>(&'a self, spec: &'a ComputeSpec) -> Storage<'a> {
        Storage { client: self.client.with_token((&spec.credential).into()), spec }
    }
}

impl Storage<'_> {
    /// Returns the branch's epoch, and an end that covers every commit acknowledged so far.
    /// For a replica it fails if no safekeeper has a connection left, as it could not follow.
    pub async fn branch_status(&self) -> ApiResult<BranchStatus> {
        let room_on = (self.spec.role == Role::Replica).then_some(ComputePort::Replication);
        self.ask_safekeepers(|it| it.status(self.spec.branch).query(&StatusQuery { room_on })).await
    }

    /// Fences the branch's earlier primaries.
    pub async fn new_epoch(&self, request: NewEpoch) -> ApiResult<BranchStatus> {
        self.ask_safekeepers(|it| it.new_epoch(self.spec.branch, request)).await
    }

    /// Returns once the quorum has the first WAL of the epoch that began at `start`.
    ///
    /// That shows that the primary can write. That WAL also has the primary's settings,
    /// so a replica that is started next takes the right ones.
    pub async fn await_first_wal(&self, start: Lsn) -> ApiResult<()> {
        let started = Instant::now();
        let mut pause = Duration::from_millis(1);
        while self.branch_status().await?.end_lsn <= start {
            if started.elapsed() > CONNECTION_WAIT {
                self.check_room_to_push().await?;
            }
            if started.elapsed() > OUTAGE_WAIT {
                let message = "the primary's WAL does not reach the safekeepers";
                return Err(ApiError::unavailable(message));
            }
            tokio::time::sleep(pause).await;
            pause = (pause * 2).min(RETRY_PAUSE_MAX);
        }
        Ok(())
    }

    /// Primaries connect only to the leader, so every member is asked.
    async fn check_room_to_push(&self) -> ApiResult<()> {
        let query = StatusQuery { room_on: Some(ComputePort::Push) };
        let calls = self.safekeepers().into_iter().map(|it| {
            it.status(self.spec.branch).query(&query).timeout(ROOM_CALL_TIMEOUT).into_future()
        });
        let mut errors = join_all(calls).await.into_iter().filter_map(Result::err);
        match errors.find(|error| error.status() == Some(StatusCode::TOO_MANY_REQUESTS)) {
            Some(limit) => Err(ApiError::unavailable(format!(
                "the primary cannot connect to the safekeepers: {limit}"
            ))),
            None => Ok(()),
        }
    }

    fn safekeepers(&self) -> Vec<Safekeeper> {
        let addresses = self.spec.storage.safekeepers.iter();
        addresses.map(|it| Safekeeper(self.client.server(&it.http))).collect()
    }

    pub async fn bundle(&self, min_lsn: Lsn, exact: bool) -> ApiResult<StartBundle> {
        let ComputeSpec { tenant, branch, role, at, .. } = *self.spec;
        let (pinned, primary) = (at.is_some(), role == Role::Primary);
        let query = BundleQuery { min_lsn, pinned, exact, primary };
        let bytes = self.ask_pageservers(|it| it.bundle((tenant, branch), &query)).await?;
        StartBundle::decode(&bytes).map_err(ApiError::internal)
    }

    /// Fetches the bundle at `branch`'s end. A replica's bundle may be for a later LSN.
    pub async fn bundle_at_end(&self, branch: &BranchStatus) -> ApiResult<StartBundle> {
        let BranchStatus { epoch, end_lsn, .. } = *branch;
        let bundle = self.bundle(end_lsn, false).await?;
        // Starting a primary anywhere else would fork the branch's history.
        if bundle.lsn < end_lsn || (self.spec.role != Role::Replica && bundle.lsn > end_lsn) {
            return Err(ApiError::conflict(format!(
                "the page server's bundle is at {}, but the branch ended at {end_lsn} in epoch \
                 {epoch}; has another primary started?",
                bundle.lsn
            )));
        }
        Ok(bundle)
    }

    pub async fn position(&self, query: PositionQuery) -> ApiResult<Position> {
        self.ask_pageservers(|it| it.position((self.spec.tenant, self.spec.branch), query)).await
    }

    /// Every safekeeper would give the same conflict, so one is returned at once, without a retry.
    async fn ask_safekeepers<T: 'static>(
        &self,
        ask: impl Fn(&Safekeeper) -> Call<T>,
    ) -> ApiResult<T> {
        let is_conflict = |error: &&ClientError| error.status() == Some(StatusCode::CONFLICT);
        let patience = |failures: &Failures| match failures.errors().find(is_conflict) {
            Some(_) => Duration::ZERO,
            None => patience(failures, OUTAGE_WAIT),
        };
        let all = self.safekeepers();
        let answer = ask_any(&all, patience, |it| ask(it).timeout(SAFEKEEPER_CALL_TIMEOUT)).await;
        answer.map_err(|causes| match causes.errors().find(is_conflict) {
            Some(conflict) => ApiError::conflict(conflict),
            None => ApiError::unavailable(format!("no safekeeper can serve the branch: {causes}")),
        })
    }

    async fn ask_pageservers<T: 'static>(
        &self,
        ask: impl Fn(&Pageserver) -> Call<T>,
    ) -> ApiResult<T> {
        let addresses = self.spec.storage.pageservers.iter();
        let all = Vec::from_iter(addresses.map(|it| Pageserver(self.client.server(&it.http))));
        ask_any(&all, |failures| patience(failures, INGEST_WAIT), ask).await.map_err(|causes| {
            ApiError::unavailable(format!("no page server can serve the branch: {causes}"))
        })
    }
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
