//! Making the agents and storage agree with the database.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use flint_proto::credential;
use flint_service::{ApiError, ApiResult, RepeatedErrorLog};
use futures_util::{StreamExt, stream};
use tokio::sync::Semaphore;
use tokio::time::sleep;

use crate::actuate::locks::Lock;
use crate::actuate::shares::Shares;
use crate::actuate::{Fleet, computes, restore, rollout, stored_branches};
use crate::plan::endpoint::{awaits_rollout, needs_credential, unsettled};

const INTERVAL: Duration = Duration::from_secs(1);
const CONCURRENT_STARTS_MAX: usize = 12;
/// A tenant can make its starts slow, so it gets only some of the slots.
const TENANT_STARTS_MAX: usize = 4;
/// The safekeepers can lose their disks while the controller runs.
const RESTORE_INTERVAL: Duration = Duration::from_secs(60);
/// Services start in any order, so safekeepers that are away are reported only after this long.
const QUIET_TIME: Duration = Duration::from_secs(60);

/// Does the work of these loops once. Returns when every branch is attached and every endpoint that
/// should run takes connections, or else with all that went wrong.
pub async fn now(fleet: &Fleet, accept_loss: bool) -> ApiResult<()> {
    // The rest would wait for the WAL of a branch that is not back.
    let restored = restore::missing_branches(fleet, accept_loss).await;
    restored.map_err(|error| ApiError::unavailable(error.message))?;

    let mut failures = Vec::new();
    for (name, tenants) in stored_branches::by_server(fleet, &*fleet.store.active()?) {
        let Some(server) = fleet.storage.pageserver(&name) else { continue };
        let errors = stored_branches::attach_all(fleet, &server, &tenants, &HashMap::new()).await?;
        failures.extend(errors.into_iter().map(|error| error.message));
    }

    let (active, survey) = (fleet.store.active()?, fleet.agents.survey().await);
    let mut all = unsettled(&active, &survey, &fleet.layout());
    all.extend(active.running().map(|row| (row.agent.clone(), row.key())));
    let outcomes = stream::iter(all).map(|(agent, key)| async move {
        let settled = async {
            let _lock = fleet.locks.lock(Lock::Endpoint(key.clone())).await?;
            let outcome = computes::settle(fleet, &agent, &key, true).await;
            fleet.retries.note(&key, &outcome);
            outcome
        };
        settled.await.err().map(|error| format!("endpoint {key}: {error}"))
    });
    let outcomes: Vec<_> = outcomes.buffer_unordered(CONCURRENT_STARTS_MAX).collect().await;
    failures.extend(outcomes.into_iter().flatten());
    if failures.is_empty() { Ok(()) } else { Err(ApiError::unavailable(failures.join("\n"))) }
}

pub async fn keep_computes(fleet: Arc<Fleet>) {
    let mut error_log = RepeatedErrorLog::new("compare the agents with the database");
    let slots = Arc::new((Semaphore::new(CONCURRENT_STARTS_MAX), Shares::default()));
    loop {
        error_log.note(settle_in_background(&fleet, &slots).await);
        sleep(INTERVAL).await;
    }
}

/// Each compute and each rollout gets a task, so that one slow start holds up no other.
async fn settle_in_background(
    fleet: &Arc<Fleet>,
    slots: &Arc<(Semaphore, Shares<TENANT_STARTS_MAX>)>,
) -> anyhow::Result<()> {
    let (survey, active) = (fleet.agents.survey().await, fleet.store.active()?);
    let mut rollouts = HashSet::new();
    let mut to_settle = unsettled(&active, &survey, &fleet.layout());
    for (agent, compute) in survey.computes() {
        let row = match active.endpoint(&compute.key) {
            Some(row) => Some(row.clone()),
            None => fleet.store.endpoint(&compute.key)?,
        };
        let Some(row) = row.filter(|row| row.agent == *agent) else { continue };
        if needs_credential(&row, compute, &fleet.storage_token, credential::now()) {
            to_settle.insert((agent.clone(), compute.key.clone()));
        }
        // The controller may have died before it heard that a primary had started.
        let has_news = !row.branch.settings.news_in(&compute.altered).0.is_empty();
        if has_news || compute.epoch > Some(row.branch.epoch) {
            computes::learn(&fleet.store, compute)?;
        }
        if awaits_rollout(&row, compute) && rollouts.insert(row.branch.id) {
            let fleet = fleet.clone();
            tokio::spawn(async move { rollout::in_background(&fleet, row.branch.id).await });
        }
    }
    for (agent, key) in to_settle {
        let (fleet, slots) = (fleet.clone(), slots.clone());
        tokio::spawn(async move {
            if fleet.retries.is_due(&key)
                && let Some(_lock) = fleet.locks.try_lock(Lock::Endpoint(key.clone()))
            {
                let (all, by_tenant) = &*slots;
                let _share = by_tenant.of(&key.tenant).acquire_owned().await;
                let _slot = all.acquire().await;
                fleet.retries.note(&key, &computes::settle(&fleet, &agent, &key, false).await);
            }
        });
    }
    Ok(())
}

pub async fn keep_purging(fleet: Arc<Fleet>) {
    let mut error_log = RepeatedErrorLog::new("purge deleted branches");
    loop {
        error_log.note(stored_branches::purge_discarded(&fleet).await);
        sleep(INTERVAL).await;
    }
}

pub async fn keep_restoring(fleet: Arc<Fleet>) {
    let mut error_log = RepeatedErrorLog::new("check that the safekeepers have every branch");
    loop {
        let started = Instant::now();
        while let Err(error) = restore::missing_branches(&fleet, false).await {
            if error.status.is_client_error() || started.elapsed() > QUIET_TIME {
                error_log.failed(error);
            }
            sleep(INTERVAL).await;
        }
        error_log.note(anyhow::Ok(()));
        sleep(RESTORE_INTERVAL).await;
    }
}
