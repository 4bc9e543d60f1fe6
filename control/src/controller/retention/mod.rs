//! Moving the start of each branch's history forwards, and having storage remove what is before it.
//!
//! The start is in the database before storage hears of it, and requests are checked against it.
//! It moves only on evidence that nobody needs it. So a replica's lease needs no renewing: across
//! any crash or silence the start stays where it was, until the lease's cap.

mod pins;
mod plan;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use flint_control::api::{HeldHistory, Hold, Holder};
use flint_pg::Lsn;
use flint_proto::agent_api::{Name, Role};
use flint_proto::pageserver_api::{History, Position, PositionQuery};
use flint_proto::safekeeper_api::KeptWal;
use flint_proto::{BranchId, TenantId};
use flint_service::{ApiError, RepeatedErrorLog};
use futures_util::future::join_all;
use parking_lot::Mutex;

pub use self::pins::Pins;
use crate::Controller;
use crate::agents::compute_of;
use crate::storage::{self, call_any};
use crate::store::{BranchRow, EndpointRow, Stage, TenantRow, Window};

const LOOK_INTERVAL: Duration = Duration::from_secs(1);
/// A tenant has four rounds in each window, and at least one in this time.
const ROUND_INTERVAL_MAX: Duration = Duration::from_secs(60);
const CALL_WAIT: Duration = Duration::from_secs(10);
/// A start takes no longer than this, whatever the tenant's lease.
const PIN_AGE_MIN: Duration = Duration::from_secs(600);
const HOLDS_SHOWN_MAX: usize = 16;

/// Each page server's branches. One that does not answer has none.
type Histories = Vec<HashMap<BranchId, History>>;

/// What each tenant's last round found.
#[derive(Default)]
pub struct Holds(Mutex<HashMap<Name, HashMap<BranchId, HeldHistory>>>);

impl Holds {
    pub fn on(&self, branch: &BranchRow) -> Vec<Hold> {
        let all = self.0.lock();
        let held = all.get(&branch.tenant).and_then(|tenant| tenant.get(&branch.id));
        held.map(|it| it.held_by.clone()).unwrap_or_default()
    }

    pub fn all(&self) -> Vec<HeldHistory> {
        let mut all: Vec<_> = self.0.lock().values().flat_map(HashMap::values).cloned().collect();
        all.sort_by(|a, b| (&a.tenant, &a.branch).cmp(&(&b.tenant, &b.branch)));
        all
    }
}

pub async fn forever(controller: Arc<Controller>) {
    let mut error_log = RepeatedErrorLog::new("remove old history");
    let (mut last_rounds, mut expired) = (HashMap::<TenantId, Instant>::new(), HashMap::new());
    loop {
        tokio::time::sleep(LOOK_INTERVAL).await;
        // Another loop reports a failing database.
        let mut tenants = controller.store.tenants(Window::ALL).unwrap_or_default();
        let exists = |name: &Name| tenants.binary_search_by(|it| it.name.cmp(name)).is_ok();
        controller.holds.0.lock().retain(|name, _| exists(name));
        expired.retain(|name, _| exists(name));
        last_rounds.retain(|_, at| at.elapsed() < ROUND_INTERVAL_MAX);
        tenants.retain(|tenant| {
            let interval = Duration::from_secs(tenant.policy.history_seconds.into()) / 4;
            last_rounds.get(&tenant.id).is_none_or(|at| at.elapsed() >= interval)
        });
        if tenants.is_empty() {
            continue;
        }
        let histories = controller.storage.pageserver_http.iter().map(async |server| {
            let call = controller.client.get(server, "/v1/histories").timeout(CALL_WAIT);
            call.fetch().await.unwrap_or_default()
        });
        let histories = join_all(histories).await;
        for tenant in tenants {
            last_rounds.insert(tenant.id, Instant::now());
            let round = Round { controller: &controller, tenant: &tenant, histories: &histories };
            match round.run(expired.entry(tenant.name.clone()).or_default()).await {
                // Storage says for itself why it is away.
                Err(error) if error.status.as_u16() == 503 => {
                    tracing::debug!("history stays: {error}")
                }
                outcome => drop(error_log.note(outcome)),
            }
        }
    }
}

struct Round<'a> {
    controller: &'a Controller,
    tenant: &'a TenantRow,
    histories: &'a Histories,
}

impl Round<'_> {
    /// `expired` is what the safekeepers have last been told.
    async fn run(&self, expired: &mut HashMap<BranchId, KeptWal>) -> Result<(), ApiError> {
        let (Controller { store, pins, .. }, tenant) = (self.controller, &self.tenant.name);
        let (mut starts, mut holds) = (Vec::new(), HashMap::new());
        let (branches, endpoints) =
            (store.branches(tenant, Window::ALL)?, store.endpoints(Some(tenant))?);
        for branch in branches.iter().filter(|branch| branch.stage == Stage::Awake) {
            let (start, held_by) = self.next_start(branch, &endpoints).await?;
            starts.extend((start.lsn > branch.start.lsn).then_some((branch.id, start)));
            holds.insert(branch.id, held_by);
        }

        let lease = Duration::from_secs(self.tenant.policy.replica_lease_seconds.into());
        // A replica that has been started since may be behind what was worked out.
        let record = || {
            let now = store.endpoints(Some(tenant))?;
            let is_new = |row: &EndpointRow| {
                follows(row) && !endpoints.iter().any(|old| old.name == row.name && follows(old))
            };
            if now.iter().any(is_new) { Ok(()) } else { store.set_starts(&starts) }
        };
        if !starts.is_empty()
            && pins.unless_pinned(tenant, lease.max(PIN_AGE_MIN), record).transpose()?.is_none()
        {
            for branch in branches.iter().filter(|branch| starts.iter().any(|it| it.0 == branch.id))
            {
                let hold = Hold {
                    kind: Holder::Request,
                    name: "in progress".into(),
                    lsn: branch.start.lsn,
                };
                holds.entry(branch.id).or_default().push(hold);
            }
        }

        // In this order: a point that is recorded later is at or after these starts.
        let (branches, endpoints) =
            (store.branches(tenant, Window::ALL)?, store.endpoints(Some(tenant))?);
        self.publish(&branches, &endpoints, holds);
        self.tell_storage(&branches, &endpoints, expired).await
    }

    /// Also returns who keeps it from the edge of the window.
    async fn next_start(
        &self,
        branch: &BranchRow,
        endpoints: &[EndpointRow],
    ) -> Result<(Position, Vec<Hold>), ApiError> {
        let (start, policy) = (branch.start, &self.tenant.policy);
        let seconds_ago =
            |seconds: u64| chrono::Utc::now().timestamp_micros() - seconds as i64 * 1_000_000;
        let edge = seconds_ago(policy.history_seconds.into());
        let known: Vec<_> = self.histories.iter().map(|server| server.get(&branch.id)).collect();
        let newest = known.iter().flatten().copied().max_by_key(|history| history.ingested_lsn);
        let Some(newest) = newest.filter(|it| it.ingested_lsn > start.lsn && edge > start.time)
        else {
            return Ok((start, Vec::new()));
        };
        let end = newest.ingested_lsn;
        let find = |lsn, time| {
            storage::position(
                self.controller,
                branch.tenant_id,
                branch.id,
                PositionQuery { lsn, time },
            )
        };
        let target = find(end, Some(edge)).await?;
        if target.lsn <= start.lsn {
            return Ok((start, Vec::new()));
        }

        // The primary gives up its own slots at the same limit.
        let limit = plan::slot_bytes_max(&branch.settings.values());
        let mut physical = storage::physical_slots(self.controller, branch).await?;
        physical.retain(|_, lsn| end.saturating_sub(*lsn) <= limit);
        let slots = newest.slots.clone().into_iter().chain(physical);
        let mut holds: Vec<_> =
            slots.map(|(name, lsn)| Hold { kind: Holder::Slot, name, lsn }).collect();

        // A page server that loses its disk needs the WAL that its upload lacks.
        holds.extend((1..).zip(known).map(|(number, history)| Hold {
            kind: Holder::Pageserver,
            name: format!("pageserver-{number}"),
            lsn: history.map_or(start.lsn, |it| it.uploaded_lsn.max(start.lsn)),
        }));
        let survey = self.controller.agents.last_survey();
        let mut lease_end = None;
        for row in endpoints.iter().filter(|row| row.branch.id == branch.id) {
            let compute = compute_of(&survey, row);
            let compute =
                compute.filter(|it| it.spec.role == Role::Replica && it.spec.branch == branch.id);
            let reads_at =
                compute.and_then(|it| it.reads_at()).map_or(start.lsn, |lsn| lsn.max(start.lsn));
            if (follows(row) || compute.is_some()) && reads_at < target.lsn {
                let cap = seconds_ago(
                    u64::from(policy.history_seconds) + u64::from(policy.replica_lease_seconds),
                );
                let lease_end = match lease_end {
                    Some(lsn) => lsn,
                    None => *lease_end.insert(find(end, Some(cap)).await?.lsn),
                };
                holds.push(Hold {
                    kind: Holder::Replica,
                    name: row.name.to_string(),
                    lsn: reads_at.max(lease_end),
                });
            }
        }
        holds.retain(|hold| hold.lsn < target.lsn);
        let next = match holds.iter().map(|hold| hold.lsn).min() {
            None => target,
            Some(lsn) if lsn <= start.lsn => start,
            Some(lsn) => find(lsn, None).await?,
        };
        Ok((next, holds))
    }

    fn publish(
        &self,
        branches: &[BranchRow],
        endpoints: &[EndpointRow],
        mut holds: HashMap<BranchId, Vec<Hold>>,
    ) {
        let starts: HashMap<_, _> = branches.iter().map(|it| (it.id, it.start.lsn)).collect();
        let forks = branches
            .iter()
            .filter_map(|it| Some((Holder::Branch, &it.name, it.base?, it.origin.lsn)));
        let readers = endpoints
            .iter()
            .filter_map(|it| Some((Holder::Reader, &it.name, it.branch.id, it.at?)));
        for (kind, name, id, lsn) in readers.chain(forks) {
            if starts.get(&id).is_some_and(|start| lsn < *start) {
                holds.entry(id).or_default().push(Hold { kind, name: name.to_string(), lsn });
            }
        }
        let held = branches.iter().filter_map(|branch| {
            let mut held_by = holds.remove(&branch.id).filter(|all| !all.is_empty())?;
            held_by.truncate(HOLDS_SHOWN_MAX);
            Some((
                branch.id,
                HeldHistory { tenant: branch.tenant.clone(), branch: branch.name.clone(), held_by },
            ))
        });
        self.controller.holds.0.lock().insert(self.tenant.name.clone(), held.collect());
    }

    async fn tell_storage(
        &self,
        branches: &[BranchRow],
        endpoints: &[EndpointRow],
        expired: &mut HashMap<BranchId, KeptWal>,
    ) -> Result<(), ApiError> {
        let Controller { client, storage, .. } = self.controller;
        let readers: Vec<(_, Lsn)> =
            endpoints.iter().filter_map(|it| Some((it.branch.id, it.at?))).collect();
        let plan = plan::kept(branches, &readers);
        expired.retain(|id, _| plan.contains_key(id));
        for branch in branches.iter().filter(|branch| branch.start.lsn > branch.origin.lsn) {
            let plan::Kept { pages, wal } = &plan[&branch.id];
            for (server, histories) in storage.pageserver_http.iter().zip(self.histories) {
                let path = format!("{}/retention", storage::path_of(branch));
                if histories
                    .get(&branch.id)
                    .is_some_and(|it| it.retention.narrowed(pages) != it.retention)
                    && let Err(error) =
                        client.put(server, &path).json(pages).timeout(CALL_WAIT).send().await
                {
                    tracing::debug!("{server} keeps its history for now: {error}");
                }
            }
            if expired.get(&branch.id) != Some(wal) {
                let path = format!("/v1/branches/{}/expire", branch.id);
                let call =
                    |server: &str| client.post(server, &path).json(wal).timeout(storage::LONG_CALL);
                call_any("remove old WAL", &storage.safekeeper_http, call).await?;
                expired.insert(branch.id, wal.clone());
            }
        }
        Ok(())
    }
}

fn follows(row: &EndpointRow) -> bool {
    row.should_run && row.role == Role::Replica
}
