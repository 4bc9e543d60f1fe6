//! Measuring what each branch uses, and telling the safekeepers who is at the storage limit.
//!
//! Every figure is in the database before it is shown or acted on. So counters and refusals are
//! the same after a restart of the controller, even while storage gives no figures.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use flint_client::{Pageserver, Safekeeper};
use flint_control::events::EventKind;
use flint_proto::agent_api::{ComputeKey, Name, Role};
use flint_proto::pageserver_api::PageUsage;
use flint_proto::safekeeper_api::{Refusal, Refusals};
use flint_service::RepeatedErrorLog;
use futures_util::future::join_all;

use crate::actuate::Fleet;
use crate::model::{Active, ActiveTenant, Stage};
use crate::plan::usage as plan;

/// Every tenant is measured this often, and the safekeepers are reminded of the refusals.
const FULL_INTERVAL: Duration = Duration::from_secs(5);
/// A tenant that has a storage limit and a primary is measured this often. What it writes in this
/// time goes past the limit.
const WATCH_INTERVAL: Duration = Duration::from_millis(400);
/// However many requests ask for a round, there is this pause after each.
const PAUSE: Duration = Duration::from_millis(100);
const CALL_WAIT: Duration = Duration::from_secs(1);

pub async fn forever(fleet: Arc<Fleet>) {
    let mut error_log = RepeatedErrorLog::new("measure the tenants' usage");
    let (mut last_full, mut sent) = (None::<Instant>, Refusals::new());
    let mut ticket = None;
    loop {
        let is_full = ticket.is_some() || last_full.is_none_or(|at| at.elapsed() >= FULL_INTERVAL);
        if is_full {
            last_full = Some(Instant::now());
        }
        if ticket.is_some() {
            fleet.agents.survey().await;
        }
        if let Some(Some(refusals)) = error_log.note(round(&fleet, is_full).await)
            && (is_full || refusals != sent)
        {
            // A safekeeper that misses this gets the next.
            let send = |it: &Safekeeper| it.refuse(&refusals).timeout(CALL_WAIT).into_future();
            join_all(fleet.storage.groups().values().flatten().map(send)).await;
            error_log.note(record_changes(&fleet, &sent, &refusals));
            sent = refusals;
        }
        ticket.inspect(|ticket| fleet.meter.answer(*ticket));
        tokio::time::sleep(PAUSE).await;
        ticket = fleet.meter.next_request(WATCH_INTERVAL).await;
    }
}

fn record_changes(fleet: &Fleet, old: &Refusals, new: &Refusals) -> anyhow::Result<()> {
    for row in fleet.store.active()?.0.values().map(|it| &it.row) {
        let message = match (old.contains_key(&row.id), new.get(&row.id)) {
            (false, Some(Refusal { sentence, .. })) => {
                tracing::info!(
                    "tenant {} is at its storage limit, so its writes are refused",
                    row.id
                );
                format!("Writes are refused, because {sentence}.")
            }
            (true, None) => {
                tracing::info!("tenant {} is no longer at its storage limit", row.id);
                "Writes are taken again, because the tenant is below its storage limit.".into()
            }
            _ => continue,
        };
        // To a controller that has just started, every refusal is new.
        let last = fleet.store.last_event(&row.name, EventKind::Limit)?;
        if last.is_none_or(|it| it.message != message) {
            fleet.record_event(row, EventKind::Limit, &message);
        }
    }
    Ok(())
}

/// Returns the refusals, unless there was nothing to measure.
async fn round(fleet: &Fleet, is_full: bool) -> anyhow::Result<Option<Refusals>> {
    let active = fleet.store.active()?;
    let limit = |tenant: &ActiveTenant| tenant.row.policy.limits.storage_bytes;
    let writes = |it: &ActiveTenant| it.endpoints.iter().any(|row| row.runs_as(Role::Primary));
    let mut due = Vec::from_iter(active.0.values().map(Arc::as_ref));
    due.retain(|tenant| is_full || limit(tenant).is_some() && writes(tenant));
    if due.is_empty() && !is_full {
        return Ok(None);
    }
    if is_full {
        count_computes(fleet, &active)?;
    }
    count_storage(fleet, &active, &due).await?;

    let (mut refusals, survey) = (Refusals::new(), fleet.agents.last_survey());
    for tenant in active.0.values().filter(|tenant| limit(tenant).is_some()) {
        let accounts = fleet.store.accounts(&tenant.row.name)?;
        let (counted, refusal) =
            plan::against_limit(accounts.iter().map(|it| &it.1), limit(tenant));
        let Some((sentence, limit)) = refusal.zip(limit(tenant)) else { continue };
        // A primary that is stopping is still in the survey.
        let computes = survey.computes().map(|(_, compute)| compute);
        let primaries =
            computes.filter(|it| it.spec.tenant == tenant.row.id && it.spec.role == Role::Primary);
        let unlogged_bytes = primaries.filter_map(|it| Some(it.usage?.unlogged_bytes)).sum();
        let is_lenient = plan::has_room_for_stops(counted, limit, unlogged_bytes);
        refusals.insert(tenant.row.id, Refusal { sentence, is_lenient });
    }
    Ok(Some(refusals))
}

async fn count_storage(
    fleet: &Fleet,
    active: &Active,
    due: &[&ActiveTenant],
) -> anyhow::Result<()> {
    let Fleet { storage, store, .. } = fleet;
    let ask = |(_, it): (_, Pageserver)| it.usage().timeout(CALL_WAIT).into_future();
    let (servers, wal) = tokio::join!(
        join_all(storage.all_pageservers().into_iter().map(ask)),
        storage.ask_groups(|it| it.usage().timeout(CALL_WAIT))
    );
    let (wal, now): (HashMap<_, _>, _) =
        (wal.unwrap_or_default(), chrono::Utc::now().timestamp_micros());
    // Several page servers have a copy of the branch, and the tenant is charged for one.
    let mut pages = HashMap::<_, PageUsage>::new();
    for (branch, copy) in servers.into_iter().flatten().flatten() {
        let most = pages.entry(branch).or_default();
        most.stored_bytes = most.stored_bytes.max(copy.stored_bytes);
        most.logical_bytes = most.logical_bytes.max(copy.logical_bytes);
    }
    let sizes = active.0.values().map(|tenant| {
        let branches = tenant.branches.iter().filter_map(|it| pages.get(&it.id));
        (tenant.row.id, branches.map(|it| it.stored_bytes).sum())
    });
    *fleet.meter.page_bytes.lock() = sizes.collect();
    let awake = due.iter().flat_map(|it| &it.branches).filter(|row| row.stage == Stage::Awake);
    store.update_accounts(awake.map(|row| (&row.tenant, row.id)), |tenant, branch, account| {
        let reading = (pages.get(&branch).copied(), wal.get(&branch).copied());
        plan::note_storage(account, reading, &active.0[tenant].row.policy, now);
    })
}

fn count_computes(fleet: &Fleet, active: &Active) -> anyhow::Result<()> {
    let (survey, now) = (fleet.agents.last_survey(), chrono::Utc::now().timestamp_micros());
    let (mut branches, mut computes) = (BTreeSet::new(), HashMap::<_, Vec<_>>::new());
    for row in active.running() {
        let compute = survey.compute_of(row).filter(|it| it.spec.branch == row.stored_branch());
        computes.entry(row.branch.id).or_default().extend(compute);
        branches.insert((&row.tenant.name, row.branch.id));
    }
    fleet.store.update_accounts(branches, |tenant, branch, account| {
        computes[&branch].iter().for_each(|compute| plan::note_compute(account, compute, now));
        let is_silent = |endpoint: &Name| {
            let key = ComputeKey { tenant: tenant.clone(), endpoint: endpoint.clone() };
            active.endpoint(&key).is_some_and(|row| !survey.has_answer_from(&row.agent))
        };
        plan::forget_runs(account, is_silent, now);
    })
}
