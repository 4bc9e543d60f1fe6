//! The safekeepers, the page servers and the object store. Every call here is safe to repeat, and
//! goes to the servers that have its tenant or branch at the time.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::http::StatusCode;
use bytes::Bytes;
use flint_client::{Call, Client, ClientError, Failures, Pageserver, Safekeeper, Server};
use flint_objects::Objects;
use flint_pg::Lsn;
use flint_proto::agent_api::Name;
use flint_proto::pageserver_api::{AttachBranch, Micros, Position, PositionQuery};
use flint_proto::safekeeper_api::{BranchStatus, NewEpoch, WalRange};
use flint_proto::{BranchId, TenantId};
use flint_service::{ApiError, ApiResult};
use futures_util::FutureExt;
use futures_util::future::join_all;
use parking_lot::{Mutex, RwLock, RwLockReadGuard};

use crate::model::{BranchRow, Layout, NodeRow, NodeState};

/// This is enough for an election, or for a service to restart.
const OUTAGE_WAIT: Duration = Duration::from_secs(10);
const LONG_CALL: Duration = Duration::from_secs(120);
const STATUSES_PER_CALL_MAX: usize = 4000;

/// The error code of an attachment whose branch has WAL that the page server cannot read.
pub const HALTED: &str = "halted";

type Ids = (TenantId, BranchId);

pub struct Storage {
    pub client: Client,
    pub layout: Arc<RwLock<Layout>>,
    pub objects: Objects,
    /// The page servers that did not answer when they were last asked, and since when they have not.
    pub silent: Mutex<HashMap<Name, Instant>>,
}

impl Storage {
    fn layout(&self) -> RwLockReadGuard<'_, Layout> {
        self.layout.read_recursive()
    }

    pub fn pageserver(&self, name: &Name) -> Option<Pageserver> {
        let layout = self.layout();
        let row = layout.nodes.get(name).filter(|it| it.is_pageserver())?;
        Some(Pageserver(self.client.server(&row.http)))
    }

    pub fn all_pageservers(&self) -> Vec<(Name, Pageserver)> {
        let server = |row: &NodeRow| Some((row.name.clone(), self.pageserver(&row.name)?));
        self.layout().in_use().filter_map(server).collect()
    }

    /// The servers that serve the tenant, with those that are silent last.
    pub fn pageservers(&self, tenant: TenantId) -> Vec<Pageserver> {
        let mut names = self.layout().placement(tenant).serving;
        names.sort_by_key(|name| self.silent_for(name));
        names.iter().filter_map(|name| self.pageserver(name)).collect()
    }

    pub fn silent_for(&self, pageserver: &Name) -> Option<Duration> {
        self.silent.lock().get(pageserver).map(Instant::elapsed)
    }

    pub fn group(&self, group: &Name) -> Vec<Safekeeper> {
        let layout = self.layout();
        let mut rows = Vec::from_iter(layout.members(group));
        rows.sort_by_key(|row| row.state != NodeState::Active);
        rows.iter().map(|row| Safekeeper(self.client.server(&row.http))).collect()
    }

    pub fn groups(&self) -> BTreeMap<Name, Vec<Safekeeper>> {
        self.layout().groups().into_iter().map(|name| (name.clone(), self.group(name))).collect()
    }

    pub fn safekeepers(&self, branch: BranchId) -> Vec<Safekeeper> {
        self.group(&self.layout().home(branch).group)
    }

    pub fn replication_addresses(&self, branch: BranchId) -> Vec<String> {
        self.layout().safekeepers(branch).into_iter().map(|it| it.replication).collect()
    }

    /// Asks every group once, and joins the answers of those that give one.
    pub async fn ask_groups<T: IntoIterator + 'static, All: FromIterator<T::Item>>(
        &self,
        call: impl Fn(&Safekeeper) -> Call<T>,
    ) -> Option<All> {
        let groups = self.groups();
        let answers = join_all(groups.values().map(|it| flint_client::first_answer(it, &call)));
        let answers = Vec::from_iter(answers.await.into_iter().flatten());
        (!answers.is_empty()).then(|| answers.into_iter().flatten().collect())
    }

    /// Leaves out the branches that a group does not serve, and those of groups that do not answer.
    pub async fn statuses(
        &self,
        branches: impl IntoIterator<Item = BranchId>,
        wait: Duration,
    ) -> HashMap<BranchId, BranchStatus> {
        let mut by_group = BTreeMap::<_, Vec<_>>::new();
        for branch in branches {
            by_group.entry(self.layout().home(branch).group).or_default().push(branch);
        }
        let ask = async |(group, branches): (Name, Vec<_>)| {
            let (members, mut all) = (self.group(&group), Vec::new());
            for some in branches.chunks(STATUSES_PER_CALL_MAX) {
                let call =
                    flint_client::first_answer(&members, |it| it.statuses(some).timeout(wait));
                all.extend(call.await.into_iter().flatten());
            }
            all
        };
        join_all(by_group.into_iter().map(ask)).await.into_iter().flatten().collect()
    }

    pub async fn ready_pageserver(&self, tenant: TenantId) -> ApiResult<Pageserver> {
        let is_ready = |it: &Pageserver| {
            let (server, health) = (it.clone(), it.0.health().timeout(OUTAGE_WAIT));
            async { health.await.map(|()| server) }
        };
        ask("find a page server", || self.pageservers(tenant), is_ready).await
    }

    /// `None` if the safekeepers do not have the branch.
    pub async fn branch_status(&self, branch: BranchId) -> ApiResult<Option<BranchStatus>> {
        let status = |server: &Safekeeper| {
            let call = server.status(branch).timeout(OUTAGE_WAIT);
            let serial = self.layout().home(branch).serial;
            async move {
                match call.await {
                    // A group that the branch has left meanwhile says nothing about it.
                    Err(error)
                        if error.status() == Some(StatusCode::NOT_FOUND)
                            && serial == self.layout().home(branch).serial =>
                    {
                        Ok(None)
                    }
                    answer => answer.map(Some),
                }
            }
        };
        ask("find the branch", || self.safekeepers(branch), status).await
    }

    pub async fn known_status(&self, branch: BranchId) -> ApiResult<BranchStatus> {
        let lost = || ApiError::unavailable("the safekeepers have lost the branch; see `flint up`");
        self.branch_status(branch).await?.ok_or_else(lost)
    }

    /// Ends that epoch without a successor, and returns the next.
    pub async fn fence(&self, branch: BranchId, epoch: u64) -> ApiResult<u64> {
        let request = NewEpoch { after: Some(epoch), claim: Some(flint_host::random_number()) };
        let call = |it: &Safekeeper| it.new_epoch(branch, request).timeout(OUTAGE_WAIT);
        Ok(ask("fence the old primary", || self.safekeepers(branch), call).await?.epoch)
    }

    /// Where the WAL begins that each slot on the safekeepers needs.
    pub async fn physical_slots(&self, branch: &BranchRow) -> ApiResult<BTreeMap<String, Lsn>> {
        let ask = |server: &Safekeeper| server.slots(branch.id).timeout(OUTAGE_WAIT);
        let mut slots = (flint_client::first_answer(&self.safekeepers(branch.id), ask).await)
            .map_err(|_| ApiError::unavailable("no safekeeper can list the branch's slots"))?;
        // A slot whose WAL has been removed is of no more use.
        slots.retain(|_, lsn| lsn.segment_number() >= branch.start.export_wal.segment_number());
        Ok(slots)
    }

    /// The range must be within one segment.
    pub async fn wal(&self, branch: BranchId, start: Lsn, end: Lsn) -> ApiResult<Bytes> {
        let range = WalRange { start, end };
        ask("read the WAL", || self.safekeepers(branch), |it| it.wal(branch, &range)).await
    }

    /// Has the branch's safekeepers make a change. `purpose` follows "cannot" in an error.
    pub async fn change_wal(
        &self,
        branch: BranchId,
        purpose: &str,
        call: impl Fn(&Safekeeper) -> Call<()>,
    ) -> ApiResult<()> {
        ask(purpose, || self.safekeepers(branch), |it| call(it).timeout(LONG_CALL)).await
    }

    pub async fn change_group<T: 'static>(
        &self,
        group: &Name,
        purpose: &str,
        call: impl Fn(&Safekeeper) -> Call<T>,
    ) -> ApiResult<T> {
        ask(purpose, || self.group(group), |it| call(it).timeout(LONG_CALL)).await
    }

    /// A group that has lost its disks since it released the branch has forgotten it too.
    pub async fn forget(&self, group: &Name, branch: BranchId, serial: u64) -> ApiResult<()> {
        let call = |it: &Safekeeper| {
            it.forget(branch, serial).into_future().map(|answer| match answer {
                Err(error) if error.status() == Some(StatusCode::NOT_FOUND) => Ok(()),
                answer => answer,
            })
        };
        ask("forget the branch", || self.group(group), call).await
    }

    /// Has one of `servers` make a change.
    pub async fn change_pages(
        &self,
        servers: &[Pageserver],
        purpose: &str,
        call: impl Fn(&Pageserver) -> Call<()>,
    ) -> ApiResult<()> {
        ask(purpose, || servers.to_vec(), |it| call(it).timeout(LONG_CALL)).await
    }

    /// The last record that ends at or before `lsn`, or the last commit up to `time`.
    pub async fn position(&self, ids: Ids, lsn: Lsn, time: Option<Micros>) -> ApiResult<Position> {
        let query = PositionQuery { lsn, time };
        ask("find that point", || self.pageservers(ids.0), |it| it.position(ids, query)).await
    }

    pub fn attachment(&self, branch: &BranchRow, idle: bool) -> AttachBranch {
        let (parent, tenant_name) = (branch.branch_point(), Some(branch.tenant.clone()));
        AttachBranch { parent, idle, tenant_name, ..self.root_attachment(branch.ids()) }
    }

    fn root_attachment(&self, (tenant, branch): Ids) -> AttachBranch {
        let layout = self.layout();
        let generation = layout.placements.get(&tenant).map_or(0, |it| it.generation);
        let safekeepers = self.replication_addresses(branch);
        AttachBranch { safekeepers, parent: None, idle: false, tenant_name: None, generation }
    }

    /// Attaches the branch to the first of its tenant's page servers that can take it.
    pub async fn attach_anywhere(&self, branch: &BranchRow) -> ApiResult<()> {
        let call = |it: &Pageserver| {
            it.attach(branch.ids(), &self.attachment(branch, false)).timeout(LONG_CALL)
        };
        ask("attach the branch", || self.pageservers(branch.tenant_id), call).await.map(drop)
    }

    /// A page server with an empty disk rebuilds the branch.
    pub async fn attach(&self, server: &Pageserver, ids: Ids, how: &AttachBranch) -> ApiResult<()> {
        attach(server, ids, how, LONG_CALL).await
    }

    /// Waits for as long as the page server takes to load the first state.
    pub async fn attach_first_state(&self, server: &Pageserver, ids: Ids) -> ApiResult<()> {
        attach(server, ids, &self.root_attachment(ids), flint_client::TRANSFER_TIMEOUT).await
    }
}

async fn attach(to: &Pageserver, ids: Ids, how: &AttachBranch, wait: Duration) -> ApiResult<()> {
    let call = |it: &Pageserver| it.attach(ids, how).timeout(wait);
    let status = ask("attach the branch", || vec![to.clone()], call).await?;
    let Some(cause) = status.halted else { return Ok(()) };
    let (address, branch) = (&to.0.address, ids.1);
    let message =
        format!("the page server at {address} has stopped ingesting branch {branch}: {cause}");
    Err(ApiError::unavailable(message).with_code(HALTED))
}

/// Makes the call until one server succeeds, riding out a short outage. It starts again if the
/// servers have changed meanwhile.
async fn ask<S: AsRef<Server>, T, F: IntoFuture<Output = Result<T, ClientError>>>(
    purpose: &str,
    servers: impl Fn() -> Vec<S>,
    call: impl Fn(&S) -> F,
) -> ApiResult<T> {
    let addresses = |all: &[S]| {
        std::collections::BTreeSet::from_iter(all.iter().map(|it| it.as_ref().address.clone()))
    };
    loop {
        let asked = servers();
        if asked.is_empty() {
            let message = format!("cannot {purpose}: the controller knows no server that has it");
            return Err(ApiError::unavailable(message));
        }
        let is_current = || addresses(&servers()) == addresses(&asked);
        let patience = |it: &Failures| {
            OUTAGE_WAIT * (it.errors().any(ClientError::is_transient) && is_current()).into()
        };
        match flint_client::ask_any(&asked, patience, &call).await {
            Ok(answer) => return Ok(answer),
            Err(failures) if is_current() => {
                return Err(ApiError::unavailable(format!("cannot {purpose}: {failures}")));
            }
            Err(_) => {}
        }
    }
}
