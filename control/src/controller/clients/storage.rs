//! The safekeepers, the page servers and the object store. Every call here is safe to repeat.

use std::collections::BTreeMap;
use std::slice;
use std::time::Duration;

use axum::http::StatusCode;
use bytes::Bytes;
use flint_client::{Call, Client, ClientError, Failures, Pageserver, Safekeeper, Server};
use flint_objects::Objects;
use flint_pg::Lsn;
use flint_proto::pageserver_api::{AttachBranch, Micros, Position, PositionQuery};
use flint_proto::safekeeper_api::{BranchStatus, NewEpoch, WalRange};
use flint_proto::{BranchId, TenantId, storage_nodes};
use flint_service::{ApiError, ApiResult};

use crate::model::BranchRow;

/// This is enough for an election, or for a service to restart.
const OUTAGE_WAIT: Duration = Duration::from_secs(10);
const LONG_CALL: Duration = Duration::from_secs(120);

type Ids = (TenantId, BranchId);

pub struct Storage {
    pub nodes: storage_nodes::Storage,
    pub safekeepers: Vec<Safekeeper>,
    pub pageservers: Vec<Pageserver>,
    pub objects: Objects,
}

impl Storage {
    pub fn new(client: &Client, nodes: storage_nodes::Storage, objects: Objects) -> Storage {
        let safekeepers = nodes.safekeepers.iter().map(|it| Safekeeper(client.server(&it.http)));
        let pageservers = nodes.pageservers.iter().map(|it| Pageserver(client.server(&it.http)));
        let (safekeepers, pageservers) = (safekeepers.collect(), pageservers.collect());
        Storage { nodes, safekeepers, pageservers, objects }
    }

    pub fn replication_addresses(&self) -> Vec<String> {
        self.nodes.safekeepers.iter().map(|it| it.replication.clone()).collect()
    }

    pub async fn ready_pageserver(&self) -> ApiResult<&Pageserver> {
        ask("find a page server", &self.pageservers, |server| async move {
            server.0.health().timeout(OUTAGE_WAIT).await.map(|()| server)
        })
        .await
    }

    /// `None` if the safekeepers do not have the branch.
    pub async fn branch_status(&self, branch: BranchId) -> ApiResult<Option<BranchStatus>> {
        ask("find the branch", &self.safekeepers, |server| async move {
            match server.status(branch).timeout(OUTAGE_WAIT).await {
                Err(error) if error.status() == Some(StatusCode::NOT_FOUND) => Ok(None),
                answer => answer.map(Some),
            }
        })
        .await
    }

    pub async fn known_status(&self, branch: BranchId) -> ApiResult<BranchStatus> {
        let lost = || ApiError::unavailable("the safekeepers have lost the branch; see `flint up`");
        self.branch_status(branch).await?.ok_or_else(lost)
    }

    /// Ends that epoch without a successor, and returns the next.
    pub async fn fence(&self, branch: BranchId, epoch: u64) -> ApiResult<u64> {
        let request = NewEpoch { after: Some(epoch), claim: Some(flint_host::random_number()) };
        let call = |it: &Safekeeper| it.new_epoch(branch, request).timeout(OUTAGE_WAIT);
        Ok(ask("fence the old primary", &self.safekeepers, call).await?.epoch)
    }

    /// Where the WAL begins that each slot on the safekeepers needs.
    pub async fn physical_slots(&self, branch: &BranchRow) -> ApiResult<BTreeMap<String, Lsn>> {
        let ask = |server: &Safekeeper| server.slots(branch.id).timeout(OUTAGE_WAIT);
        let mut slots = (flint_client::first_answer(&self.safekeepers, ask).await)
            .map_err(|_| ApiError::unavailable("no safekeeper can list the branch's slots"))?;
        // A slot whose WAL has been removed is of no more use.
        slots.retain(|_, lsn| lsn.segment_number() >= branch.start.export_wal.segment_number());
        Ok(slots)
    }

    /// The range must be within one segment.
    pub async fn wal(&self, branch: BranchId, start: Lsn, end: Lsn) -> ApiResult<Bytes> {
        ask("read the WAL", &self.safekeepers, |it| it.wal(branch, &WalRange { start, end })).await
    }

    /// Has the safekeepers make a change. `purpose` follows "cannot" in an error.
    pub async fn change_wal(
        &self,
        purpose: &str,
        call: impl Fn(&Safekeeper) -> Call<()>,
    ) -> ApiResult<()> {
        change(purpose, &self.safekeepers, call).await
    }

    pub async fn delete_first_state(&self, tenant: TenantId) -> ApiResult<()> {
        change("remove the branch's data", &self.pageservers, |it| it.delete_first_state(tenant))
            .await
    }

    pub async fn delete_pages(&self, server: &Pageserver, ids: Ids) -> ApiResult<()> {
        change("remove the branch's data", slice::from_ref(server), |it| it.delete(ids)).await
    }

    /// The last record that ends at or before `lsn`, or the last commit up to `time`.
    pub async fn position(&self, ids: Ids, lsn: Lsn, time: Option<Micros>) -> ApiResult<Position> {
        let query = PositionQuery { lsn, time };
        ask("find that point", &self.pageservers, |it| it.position(ids, query)).await
    }

    pub fn attachment(&self, branch: &BranchRow, idle: bool) -> AttachBranch {
        let (parent, tenant_name) = (branch.branch_point(), Some(branch.tenant.clone()));
        let safekeepers = self.replication_addresses();
        AttachBranch { safekeepers, parent, idle, tenant_name, generation: 0 }
    }

    /// Attaches the branch to the first page server that can take it.
    pub async fn attach_anywhere(&self, branch: &BranchRow) -> ApiResult<()> {
        let how = self.attachment(branch, false);
        change("attach the branch", &self.pageservers, |it| it.attach(branch.ids(), &how)).await?;
        Ok(())
    }

    /// A page server with an empty disk rebuilds the branch.
    pub async fn attach(&self, server: &Pageserver, ids: Ids, how: &AttachBranch) -> ApiResult<()> {
        attach(server, ids, how, LONG_CALL).await
    }

    /// Waits for as long as the page server takes to load the first state.
    pub async fn attach_first_state(&self, server: &Pageserver, ids: Ids) -> ApiResult<()> {
        let safekeepers = self.replication_addresses();
        let how = AttachBranch {
            safekeepers,
            parent: None,
            idle: false,
            tenant_name: None,
            generation: 0,
        };
        attach(server, ids, &how, flint_client::TRANSFER_TIMEOUT).await
    }
}

async fn attach(to: &Pageserver, ids: Ids, how: &AttachBranch, wait: Duration) -> ApiResult<()> {
    let call = |it: &Pageserver| it.attach(ids, how).timeout(wait);
    let status = ask("attach the branch", slice::from_ref(to), call).await?;
    let Some(cause) = status.halted else { return Ok(()) };
    let (address, branch) = (&to.0.address, ids.1);
    Err(ApiError::unavailable(format!(
        "the page server at {address} has stopped ingesting branch {branch}: {cause}"
    )))
}

async fn change<S: AsRef<Server>, T: 'static>(
    purpose: &str,
    servers: &[S],
    call: impl Fn(&S) -> Call<T>,
) -> ApiResult<T> {
    ask(purpose, servers, |server| call(server).timeout(LONG_CALL)).await
}

/// Makes the call until one server succeeds, riding out a short outage.
async fn ask<'a, S: AsRef<Server>, T, F: IntoFuture<Output = Result<T, ClientError>>>(
    purpose: &str,
    servers: &'a [S],
    call: impl Fn(&'a S) -> F,
) -> ApiResult<T> {
    let patience = |it: &Failures| OUTAGE_WAIT * it.errors().any(ClientError::is_transient).into();
    let answer = flint_client::ask_any(servers, patience, call).await;
    answer.map_err(|failures| ApiError::unavailable(format!("cannot {purpose}: {failures}")))
}
