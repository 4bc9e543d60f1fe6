//! Having the number of a branch's replicas follow its load.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use flint_control::api::Replicas;
use flint_proto::BranchId;
use flint_proto::agent_api::{ComputeKey, Role};
use flint_service::RepeatedErrorLog;
use tokio::task::JoinHandle;

use crate::actuate::Fleet;
use crate::actuate::locks::Lock;
use crate::actuate::routing::{self, Withdrawal};
use crate::model::{BranchRow, EndpointRow, Survey};
use crate::ops::replicas;
use crate::plan::placement::{is_present, most_dispensable};
use crate::plan::scaling::Loads;

const INTERVAL: Duration = Duration::from_secs(1);
/// After this long, a replica that is not needed ends even sessions in use, between transactions.
const LEAVING_MAX: Duration = Duration::from_secs(600);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(5);

#[derive(Default)]
struct Scaler<'a> {
    loads: Loads,
    /// A replica that gets no new clients. It goes back to work if the load returns.
    leaving: Option<(ComputeKey, Instant, Withdrawal<'a>)>,
    growth: Option<JoinHandle<()>>,
}

/// `calm_seconds` is how long the load must have been low before a replica goes.
pub async fn forever(fleet: Arc<Fleet>, calm_seconds: u32) {
    let mut error_log = RepeatedErrorLog::new("scale the replicas");
    let mut scalers: HashMap<BranchId, Scaler> = HashMap::new();
    loop {
        tokio::time::sleep(INTERVAL).await;
        let Some(active) = error_log.note(fleet.store.active()) else { continue };
        let (survey, mut before) = (fleet.agents.last_survey(), std::mem::take(&mut scalers));
        for (branch, rows) in active.0.values().flat_map(|tenant| tenant.by_branch()) {
            let plan = branch.replicas.as_ref().filter(|it| it.most() > it.count);
            if let Some(plan) = plan.filter(|_| !rows.iter().any(|row| row.is_suspended)) {
                let scaler = scalers
                    .entry(branch.id)
                    .or_insert(before.remove(&branch.id).unwrap_or_default());
                error_log.note(scaler.look(&fleet, (branch, plan), &rows, &survey, calm_seconds));
            }
        }
    }
}

impl<'a> Scaler<'a> {
    fn look(
        &mut self,
        fleet: &'a Arc<Fleet>,
        (branch, plan): (&BranchRow, &Replicas),
        rows: &[&EndpointRow],
        survey: &Survey,
        calm_seconds: u32,
    ) -> anyhow::Result<()> {
        let report = |row: &EndpointRow| survey.compute_of(row).and_then(|it| it.report.clone());
        let load = rows.iter().filter_map(|row| report(row)).map(|it| it.read_load).sum();
        let is_leaving =
            |row: &EndpointRow| self.leaving.as_ref().is_some_and(|it| it.0 == row.key());
        let replicas = rows.iter().copied().filter(|row| {
            row.role == Role::Replica && is_present(row, survey, |it| fleet.agents.away_for(it))
        });
        let (leaving, serving): (Vec<_>, Vec<_>) =
            replicas.partition(|row| row.managed && is_leaving(row));
        let count = serving.len() as u32;
        let wanted = self.loads.wanted(load, count, plan, calm_seconds as usize);

        let since = self.leaving.as_ref().map(|it| it.1.elapsed());
        if leaving.is_empty() || wanted > count {
            self.leaving = None;
        }
        if self.growth.as_ref().is_some_and(|task| !task.is_finished()) {
            return Ok(());
        }
        if wanted > count {
            self.growth = Some(tokio::spawn(grow(fleet.clone(), branch.id, wanted)));
        } else if let Some(row) = leaving.first() {
            let is_free = report(row).is_none_or(|it| {
                it.connections == 0
                    || it.idle_seconds >= calm_seconds
                    || it.busy_sessions == 0 && since > Some(LEAVING_MAX)
            });
            if is_free {
                tokio::spawn(remove(fleet.clone(), EndpointRow::clone(row)));
            }
        } else if let Some(row) = most_dispensable(&serving).filter(|_| wanted < count) {
            tracing::info!("{} is not needed, and gets no new clients", row.key());
            self.leaving = Some((row.key(), Instant::now(), routing::withdraw(fleet, &[row])?));
        }
        Ok(())
    }
}

async fn grow(fleet: Arc<Fleet>, id: BranchId, count: u32) {
    let outcome = async {
        let Some(_lock) = fleet.locks.try_lock(Lock::Replicas(id)) else { return Ok(()) };
        let Some(branch) = fleet.store.branch_by_id(id)? else { return Ok(()) };
        let Some(plan) = branch.replicas.clone() else { return Ok(()) };
        tracing::info!("the load on branch {id} needs {count} replicas");
        let wanted = Replicas { count: count.min(plan.most()), ..plan };
        replicas::reach(&fleet, &branch, &wanted, "the load had risen").await
    };
    if let Err(error) = outcome.await {
        tracing::info!("branch {id} gets no more replicas for now ({})", error.code);
        tokio::time::sleep(PAUSE_AFTER_FAILURE).await;
    }
}

/// The stop is recorded first, so the next look no longer sees the replica.
async fn remove(fleet: Arc<Fleet>, row: EndpointRow) {
    if let Err(error) = replicas::remove(&fleet, &row, "the load had fallen").await {
        tracing::info!("cannot remove {} ({})", row.key(), error.code);
    }
}
