//! Moving the start of each branch's history forwards, and having storage remove what is before it.
//!
//! The start is in the database before storage hears of it, and requests are checked against it.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use flint_client::Pageserver;
use flint_control::api::{HeldHistory, Hold, Holder};
use flint_pg::Lsn;
use flint_proto::agent_api::{Name, Role};
use flint_proto::pageserver_api::{History, Position};
use flint_proto::safekeeper_api::KeptWal;
use flint_proto::{BranchId, TenantId};
use flint_service::{ApiResult, RepeatedErrorLog};
use futures_util::future::join_all;
use parking_lot::Mutex;

use crate::actuate::Fleet;
use crate::model::{ActiveTenant, BranchRow, EndpointRow, Presence, Stage};
use crate::plan::retention::{self as plan, Evidence};

const INTERVAL: Duration = Duration::from_secs(1);
/// A tenant has four rounds in each window, and at least one in this time.
const ROUND_INTERVAL_MAX: Duration = Duration::from_secs(60);
const CALL_WAIT: Duration = Duration::from_secs(10);
/// A pin counts for at least this long, which is enough for a start, whatever the tenant's lease.
const PIN_AGE_MIN: Duration = Duration::from_secs(600);
const HOLDS_SHOWN_MAX: usize = 16;

/// What each tenant's last round found to be keeping more history than the window.
#[derive(Default)]
pub struct Holds(Mutex<BTreeMap<Name, HashMap<BranchId, HeldHistory>>>);

impl Holds {
    pub fn on(&self, branch: &BranchRow) -> Vec<Hold> {
        let all = self.0.lock();
        let held = all.get(&branch.tenant).and_then(|tenant| tenant.get(&branch.id));
        held.map(|it| it.held_by.clone()).unwrap_or_default()
    }

    pub fn forget(&self, tenant: &Name) {
        self.0.lock().remove(tenant);
    }

    pub fn all(&self) -> Vec<HeldHistory> {
        let mut all: Vec<_> = self.0.lock().values().flat_map(HashMap::values).cloned().collect();
        all.sort_by(|a, b| (&a.tenant, &a.branch).cmp(&(&b.tenant, &b.branch)));
        all
    }
}

pub async fn forever(fleet: Arc<Fleet>, holds: Arc<Holds>) {
    let mut error_log = RepeatedErrorLog::new("remove old history");
    let (mut last_rounds, mut expired) = (HashMap::<TenantId, Instant>::new(), HashMap::new());
    loop {
        tokio::time::sleep(INTERVAL).await;
        let Ok(active) = fleet.store.active().inspect_err(|it| error_log.failed(it)) else {
            continue;
        };
        holds.0.lock().retain(|name, _| active.0.contains_key(name));
        expired.retain(|name, _| active.0.contains_key(name));
        last_rounds.retain(|_, at| at.elapsed() < ROUND_INTERVAL_MAX);
        let mut due = Vec::from_iter(active.0.values().map(|tenant| &tenant.row));
        // A deleted tenant keeps the history that it had.
        due.retain(|tenant| !tenant.is_deleted());
        due.retain(|tenant| {
            let interval = Duration::from_secs(tenant.policy.history_seconds.into()) / 4;
            last_rounds.get(&tenant.id).is_none_or(|at| at.elapsed() >= interval)
        });
        if due.is_empty() {
            continue;
        }
        let ask = |(name, server): (Name, Pageserver)| async move {
            (name, server.histories().timeout(CALL_WAIT).await.unwrap_or_default())
        };
        let histories = join_all(fleet.storage.all_pageservers().into_iter().map(ask)).await;
        let histories = histories.into_iter().collect();
        let round = Round { fleet: &fleet, holds: &holds, histories };
        for tenant in due {
            last_rounds.insert(tenant.id, Instant::now());
            match round.run(&tenant.name, expired.entry(tenant.name.clone()).or_default()).await {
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
    fleet: &'a Fleet,
    holds: &'a Holds,
    /// Each page server's branches. A server that did not answer has none.
    histories: HashMap<Name, HashMap<BranchId, History>>,
}

impl Round<'_> {
    /// `expired` is what the safekeepers have last been told to keep.
    async fn run(&self, name: &Name, expired: &mut HashMap<BranchId, KeptWal>) -> ApiResult<()> {
        let Fleet { store, pins, .. } = self.fleet;
        let Some(tenant) = store.active()?.0.get(name).cloned() else { return Ok(()) };
        let (mut starts, mut holds, mut pinned) = (Vec::new(), Vec::new(), Vec::new());
        for branch in tenant.branches.iter().filter(|branch| branch.stage == Stage::Awake) {
            let (start, held_by) = self.next_start(&tenant, branch).await?;
            holds.extend(held_by.into_iter().map(|hold| (branch.id, hold)));
            if start.lsn > branch.start.lsn {
                starts.push((branch.id, start));
                let (kind, name, lsn) = (Holder::Request, "in progress".into(), branch.start.lsn);
                pinned.push((branch.id, Hold { kind, name, lsn }));
            }
        }

        // A replica that has been started since may be behind the starts that were worked out.
        let record = || {
            let was_counted = |row: &EndpointRow| {
                let mut old = tenant.endpoints.iter().filter(|old| old.runs_as(Role::Replica));
                old.any(|old| old.name == row.name && old.branch.id == row.branch.id)
            };
            let now = store.active()?;
            let mut replicas = now.endpoints_of(name).iter().filter(|it| it.runs_as(Role::Replica));
            if replicas.all(was_counted) { store.set_starts(&starts) } else { Ok(()) }
        };
        let lease = Duration::from_secs(tenant.row.policy.replica_lease_seconds.into());
        if !starts.is_empty()
            && pins.unless_pinned(name, lease.max(PIN_AGE_MIN), record).transpose()?.is_none()
        {
            holds.extend(pinned);
        }

        // The branches are read first: a point that is recorded later is at or after their starts.
        let (branches, readers) = (store.stored_branches(name)?, store.readers(name)?);
        // A tenant that has been deleted meanwhile would seem to have no readers.
        if store.tenant(name)?.is_none_or(|now| now.id != tenant.row.id) {
            return Ok(());
        }
        holds.extend(plan::point_holds(&branches, &readers));
        self.publish(name, &branches, holds);
        let readers = Vec::from_iter(readers.into_iter().map(|(_, branch, lsn)| (branch, lsn)));
        self.tell_storage(&branches, &readers, expired).await
    }

    fn histories_of(&self, branch: &BranchRow) -> Vec<(Name, Option<&History>)> {
        let history = |name| self.histories.get(name)?.get(&branch.id);
        let placement = self.fleet.layout().placement(branch.tenant_id);
        placement.attached().map(|name| (name.clone(), history(name))).collect()
    }

    /// Gathers the evidence for [`plan::next_start`], unless the history is all inside the window.
    async fn next_start(
        &self,
        tenant: &ActiveTenant,
        branch: &BranchRow,
    ) -> ApiResult<(Position, Vec<Hold>)> {
        let (Fleet { storage, agents, .. }, start) = (self.fleet, branch.start);
        let (window, lease) =
            plan::cutoffs(&tenant.row.policy, chrono::Utc::now().timestamp_micros());
        let pageservers = self.histories_of(branch);
        if branch.presence == Presence::Deleted {
            return Ok((self.last_start(branch, &pageservers).await?.unwrap_or(start), Vec::new()));
        }
        let end = pageservers.iter().filter_map(|it| it.1).map(|it| it.ingested_lsn).max();
        // Without a later commit the start cannot move, and asking would open an idle tenant's store.
        let has_commits =
            pageservers.iter().filter_map(|it| it.1).any(|it| it.last_commit > start.lsn);
        let target = match end.filter(|_| has_commits && window > start.time) {
            Some(end) => storage.position(branch.ids(), end, Some(window)).await?,
            None => start,
        };
        if target.lsn <= start.lsn {
            return Ok((start, Vec::new()));
        }
        let evidence = Evidence {
            window_start: target.lsn,
            lease_end: storage.position(branch.ids(), target.lsn, Some(lease)).await?.lsn,
            pageservers,
            physical_slots: storage.physical_slots(branch).await?,
            slot_wal_bytes: tenant.row.policy.slot_wal_bytes(),
            endpoints: &tenant.endpoints,
            survey: &agents.last_survey(),
        };
        Ok(match plan::next_start(branch, evidence) {
            (lsn, holds) if lsn == start.lsn => (start, holds),
            (lsn, holds) if lsn == target.lsn => (target, holds),
            (lsn, holds) => (storage.position(branch.ids(), lsn, None).await?, holds),
        })
    }

    async fn last_start(
        &self,
        branch: &BranchRow,
        pageservers: &[(Name, Option<&History>)],
    ) -> ApiResult<Option<Position>> {
        let storage = &self.fleet.storage;
        if branch.start.lsn == Lsn::MAX {
            return Ok(None);
        }
        let status = storage.known_status(branch.id).await?;
        if plan::last_start(branch, status.end_lsn, pageservers).is_none() {
            return Ok(None);
        }
        // A primary whose host was away when it was deleted may still run.
        storage.fence(branch.id, status.epoch).await?;
        Ok(plan::last_start(branch, storage.known_status(branch.id).await?.end_lsn, pageservers))
    }

    fn publish(&self, tenant: &Name, branches: &[BranchRow], holds: Vec<(BranchId, Hold)>) {
        let mut by_branch = HashMap::<_, Vec<_>>::new();
        holds.into_iter().for_each(|(id, hold)| by_branch.entry(id).or_default().push(hold));
        let held = branches.iter().filter(|it| it.presence == Presence::Listed).filter_map(|it| {
            let held_by = by_branch.remove(&it.id)?.into_iter().take(HOLDS_SHOWN_MAX).collect();
            Some((it.id, HeldHistory { tenant: tenant.clone(), branch: it.name.clone(), held_by }))
        });
        self.holds.0.lock().insert(tenant.clone(), held.collect());
    }

    async fn tell_storage(
        &self,
        branches: &[BranchRow],
        readers: &[(BranchId, Lsn)],
        expired: &mut HashMap<BranchId, KeptWal>,
    ) -> ApiResult<()> {
        let (storage, kept) = (&self.fleet.storage, plan::kept(branches, readers));
        expired.retain(|id, _| kept.contains_key(id));
        for branch in branches.iter().filter(|branch| branch.start.lsn > branch.origin.lsn) {
            let plan::Kept { pages, wal } = &kept[&branch.id];
            for (name, history) in self.histories_of(branch) {
                if let Some((History { retention, .. }, server)) =
                    history.zip(storage.pageserver(&name))
                    && retention.narrowed(pages) != *retention
                    && let Err(error) = server.retain(branch.ids(), pages).timeout(CALL_WAIT).await
                {
                    tracing::debug!("{} keeps its history for now: {error}", server.0.address);
                }
            }
            if expired.get(&branch.id) != Some(wal) {
                storage
                    .change_wal(branch.id, "remove old WAL", |it| it.expire(branch.id, wal))
                    .await?;
                expired.insert(branch.id, wal.clone());
            }
        }
        Ok(())
    }
}
