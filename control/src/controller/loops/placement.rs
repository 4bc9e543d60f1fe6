//! Repairing tenants' placements at once, balancing them slowly, and finishing interrupted moves.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use flint_proto::TenantId;
use flint_proto::agent_api::Name;
use flint_proto::pageserver_api::TenantLoad;
use flint_service::{ApiResult, RepeatedErrorLog};
use futures_util::future::join_all;
use futures_util::{FutureExt, StreamExt, stream};
use tokio::task::JoinSet;

use crate::actuate::locks::Lock;
use crate::actuate::{Fleet, moves};
use crate::model::{ActiveTenant, CopyChange};
use crate::ops::{placement, replicas};
use crate::plan::copies::{self, Weights};
use crate::plan::placement::replica_to_move;

const INTERVAL: Duration = Duration::from_secs(1);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(5);
const REPAIRS_AT_A_TIME: usize = 64;
const BALANCING_MOVES_AT_A_TIME: usize = 4;
const CALL_WAIT: Duration = Duration::from_secs(10);
/// Each round has this part in a tenant's weight, so that a burst of load moves nothing.
const SMOOTHING: f64 = 0.2;

/// A change, and the generation at which it was decided.
type Decision = (u64, CopyChange);

pub async fn keep_repairing(fleet: Arc<Fleet>) {
    let mut error_log = RepeatedErrorLog::new("look at the tenants' placements");
    // A tenant is here while it has a task, and then until its pause is over.
    let (mut tasks, mut busy) = (JoinSet::new(), HashMap::<TenantId, Option<Instant>>::new());
    loop {
        tokio::time::sleep(INTERVAL).await;
        while let Some(Ok((tenant, has_failed))) = tasks.try_join_next() {
            busy.insert(tenant, Some(Instant::now() + PAUSE_AFTER_FAILURE * u32::from(has_failed)));
        }
        busy.retain(|_, until| until.is_none_or(|until| until > Instant::now()));
        let Some(active) = error_log.note(fleet.store.active()) else { continue };
        let due = fleet.with_pool(|mut pool| {
            let layout = fleet.layout();
            let free = active.0.values().filter(|it| !busy.contains_key(&it.row.id));
            let due = free.filter_map(|tenant| {
                let (id, placement) = (tenant.row.id, layout.placements.get(&tenant.row.id)?);
                let change = pool.repair(id, fleet.copies(&tenant.row));
                let mut homes = tenant.branches.iter().filter_map(|it| layout.homes.get(&it.id));
                (change.is_some() || !placement.is_settled() || homes.any(|it| !it.is_settled()))
                    .then(|| (tenant.clone(), change.map(|it| (placement.generation, it))))
            });
            Vec::from_iter(due)
        });
        // The commits of a branch that is between two groups wait, so it goes ahead of the limit.
        let (urgent, mut due): (Vec<_>, Vec<_>) =
            due.into_iter().partition(|it| is_between_groups(&fleet, &it.0));
        due.sort_by_key(|(tenant, _)| tenant.endpoints.iter().all(|row| !row.should_run));
        due.truncate(REPAIRS_AT_A_TIME.saturating_sub(tasks.len()));
        for (tenant, decision) in urgent.into_iter().chain(due) {
            busy.insert(tenant.row.id, None);
            let fleet = fleet.clone();
            tasks.spawn(async move { (tenant.row.id, !attempt(&fleet, &tenant, decision).await) });
        }
    }
}

fn is_between_groups(fleet: &Fleet, tenant: &ActiveTenant) -> bool {
    tenant.branches.iter().any(|it| fleet.layout().home(it.id).moving_to.is_some())
}

/// Returns false after a failure. A tenant that a request is moving is left to it.
async fn attempt(fleet: &Fleet, tenant: &ActiveTenant, decision: Option<Decision>) -> bool {
    let Some(_lock) = fleet.locks.try_lock(Lock::Move(tenant.row.id)) else { return true };
    let mut outcome = Ok(());
    for branch in &tenant.branches {
        if !fleet.layout().home(branch.id).is_settled() {
            outcome = moves::settle_home(fleet, branch).await.and(outcome);
        }
    }
    let copies: ApiResult<()> = match decision {
        _ if is_between_groups(fleet, tenant) => Ok(()),
        Some(decision) => placement::change_copies(fleet, &tenant.row, decision).await,
        None => moves::settle_copies(fleet, &tenant.row).await,
    };
    let name = &tenant.row.name;
    outcome
        .and(copies)
        .inspect_err(|it| tracing::info!("a move of tenant {name} waits: {it}"))
        .is_ok()
}

pub async fn keep_balancing(fleet: Arc<Fleet>, interval: Duration) {
    let mut error_log = RepeatedErrorLog::new("balance the fleet");
    let (mut scale, mut rounds) = (Scale::default(), 0);
    loop {
        tokio::time::sleep(interval).await;
        rounds += 1;
        error_log.note(balance(&fleet, &mut scale, rounds).await);
    }
}

async fn balance(fleet: &Arc<Fleet>, scale: &mut Scale, round: usize) -> anyhow::Result<()> {
    let active = fleet.store.active()?;
    let weights = scale.weigh(fleet).await;
    *fleet.weights.lock() = weights.into();
    let by_id = HashMap::<_, _>::from_iter(active.0.values().map(|it| (it.row.id, it.clone())));
    let moves = fleet.with_pool(|pool| {
        let moves = pool.balance().into_iter().filter_map(|(id, change)| {
            Some((by_id.get(&id)?.clone(), (fleet.layout().placement(id).generation, change)))
        });
        Vec::from_iter(moves)
    });
    let each = |(tenant, decision): (Arc<ActiveTenant>, _)| {
        let fleet = fleet.clone();
        tokio::spawn(async move { attempt(&fleet, &tenant, Some(decision)).await }).map(drop)
    };
    stream::iter(moves).for_each_concurrent(BALANCING_MOVES_AT_A_TIME, each).await;

    let (active, hosts) = (fleet.store.active()?, fleet.hosts());
    if let Some(row) = replica_to_move(&hosts, &active, round)
        && let Err(error) = replicas::relocate(fleet, row).await
    {
        tracing::info!("{} stays on {}: {error}", row.key(), row.agent);
    }
    Ok(())
}

/// Turns the page servers' counters into weights.
#[derive(Default)]
struct Scale {
    last: BTreeMap<Name, (Instant, HashMap<TenantId, TenantLoad>)>,
    /// Pages read from one copy, and bytes ingested, in a second.
    rates: HashMap<TenantId, [f64; 2]>,
}

impl Scale {
    async fn weigh(&mut self, fleet: &Fleet) -> Weights {
        let ask = fleet.storage.all_pageservers().into_iter().map(|(name, server)| async move {
            let load = server.load().timeout(CALL_WAIT).await.ok()?;
            Some((name, (Instant::now(), load)))
        });
        let now = BTreeMap::from_iter(join_all(ask).await.into_iter().flatten());
        self.rates.values_mut().flatten().for_each(|rate| *rate *= 1.0 - SMOOTHING);
        let layout = fleet.layout();
        for (name, (time, loads)) in &now {
            let Some((since, before)) = self.last.get(name) else { continue };
            for (tenant, new) in loads {
                let old = before.get(tenant).copied().unwrap_or_default();
                let copies = layout.placement(*tenant).serving.len().max(1) as f64;
                let share = SMOOTHING / copies / (*time - *since).as_secs_f64();
                let [reads, writes] = self.rates.entry(*tenant).or_default();
                *reads += new.read_pages.saturating_sub(old.read_pages) as f64 * share;
                *writes += new.ingested_bytes.saturating_sub(old.ingested_bytes) as f64 * share;
            }
        }
        self.last = now;
        self.rates.retain(|tenant, _| layout.placements.contains_key(tenant));
        let sizes = fleet.meter.page_bytes.lock();
        let weights = layout.placements.keys().map(|tenant| {
            let [reads, writes] = self.rates.get(tenant).copied().unwrap_or_default();
            (*tenant, copies::weight(sizes.get(tenant).copied().unwrap_or(0) as f64, reads, writes))
        });
        weights.collect()
    }
}
