//! Restoring and resetting a branch in place.
//!
//! 1. A hidden branch is made at the point, and put into storage.
//! 2. The old branch's primary and replicas are stopped, and its epoch is ended.
//! 3. One transaction gives the new row the name, the URLs, the settings and the endpoints, and
//!    makes the old row the backup.
//! 4. The endpoints are started.
//!
//! After a failure or a crash before the third step, loops start the endpoints as they were, and
//! remove the hidden branch. After the third, they start the endpoints on the new one.

use chrono::Utc;
use flint_control::branch_name::BranchName;
use flint_control::events::EventKind;
use flint_control::point::{Point, time_of};
use flint_control::restores::RestoreBranch;
use flint_proto::agent_api::{ComputeKey, Name, Role, StopQuery};
use flint_service::{ApiError, ApiResult};
use futures_util::future::join_all;
use tokio::task::block_in_place;

use super::{branches, endpoints, following, points, quotas};
use crate::actuate::locks::{Guard, Lock};
use crate::actuate::routing::{self, Withdrawal};
use crate::actuate::{Fleet, computes, revocations, stored_branches, succession};
use crate::model::{Access, BranchRow, EndpointRow, OwnPassword, Presence, Stage, forbidden};
use crate::plan::lines::{self, Succession};
use crate::store::Swap;

const LOCK_ATTEMPTS_MAX: usize = 10;

pub struct Outcome {
    pub branch: BranchRow,
    pub backup: Option<BranchRow>,
    pub disabled_subscriptions: Vec<String>,
}

/// With `is_reset`, the branch is restored to the end of its parent.
pub async fn restore(
    fleet: &Fleet,
    access: &Access,
    (tenant, name): (&Name, &BranchName),
    RestoreBranch { from, at, request_id }: RestoreBranch,
    is_reset: bool,
) -> ApiResult<Outcome> {
    let Fleet { store, locks, .. } = fleet;
    let _lock = locks.lock(Lock::Tenant(tenant.clone())).await?;
    let pin = fleet.pins.pin(tenant, access)?;
    let old = store.find_branch(tenant, name)?;
    if request_id.is_some() && old.restored.as_ref().is_some_and(|it| it.request_id == request_id) {
        return start(fleet, &old, Vec::new(), None).await;
    }
    let from = match is_reset {
        true => old.parent.clone().ok_or_else(|| {
            ApiError::conflict(format!("branch \"{name}\" has no parent to be reset to"))
        })?,
        false => from.unwrap_or(name.clone()),
    };
    let source = store.find_branch(tenant, &from)?;
    following::refuse_if_following(&old, "be restored")?;
    // A backup that has had a primary has data that the branch never had.
    let has_diverged =
        source.id != old.id && source.replaced.is_some_and(|it| source.epoch > it.fence);
    check_protection(access, &old, is_reset || source.line != old.line || has_diverged)?;
    quotas::check_new_branch(fleet, access, tenant)?;
    let (pending, password) = branches::fork(fleet, source, at.as_deref()).await?;
    let pending = BranchRow { presence: Presence::Pending, ..pending };
    store.add_branch(&pending, &password)?;

    let replicas_lock = locks.lock(Lock::Replicas(old.id)).await?;
    let held = lock_endpoints(fleet, &old).await?;
    let primary_lock = locks.lock(Lock::Primary(old.id)).await?;
    let old = computes::with_latest_settings(fleet, old).await?;
    if old.stage == Stage::Awake {
        stored_branches::wake(fleet, &pending).await?;
    }
    let password_lock = locks.lock(Lock::Password(old.id)).await?;

    let mut running = store.endpoints_on(old.id)?;
    running.retain(|row| row.should_run && row.role != Role::Reader);
    // New clients wait from here on, and then get the restored branch.
    let withdrawal = routing::withdraw(fleet, &Vec::from_iter(&running))?;
    join_all(running.iter().map(|row| stop(fleet, row))).await;
    let fence = if old.stage == Stage::Awake { succession::retire(fleet, &old).await? } else { 0 };

    let (tenant, all) = (store.find_tenant(tenant)?, store.stored_branches(tenant)?);
    let (policy, now) = (&tenant.policy, Utc::now());
    let succession = Succession { all: &all, policy, now, request_id, fence, by_reset: is_reset };
    let restored = swap(fleet, succession, [&old, &pending], &password).await?;
    drop((password_lock, primary_lock, replicas_lock, pin));

    let verb = if is_reset { "reset" } else { "restored" };
    let (lsn, time) = (restored.origin.lsn, Point::Time(time_of(restored.origin.time)));
    tracing::info!(
        "{verb} branch {name} of tenant {} ({} is now {})",
        tenant.name,
        old.id,
        restored.id
    );
    let message = format!("Branch \"{name}\" was {verb} to {lsn} ({time}), on request.");
    fleet.record_event(&restored, EventKind::Restore, &message);
    remove_surplus(fleet, &restored)?;
    start(fleet, &restored, held, Some(withdrawal)).await
}

/// A protected branch can go back in its own history, because that is how a mistake is undone.
fn check_protection(access: &Access, branch: &BranchRow, gets_other_data: bool) -> ApiResult<()> {
    match branch.is_protected {
        true if gets_other_data => Err(ApiError::conflict(format!(
            "branch \"{}\" is protected; lift that first with `flint branch set --protected no`",
            branch.name
        ))),
        true if access.branches.is_some() => {
            Err(forbidden("a token for some branches cannot restore a protected one"))
        }
        _ => Ok(()),
    }
}

/// It waits for one lock only while it holds no other, because a promotion also takes two.
async fn lock_endpoints<'a>(
    fleet: &'a Fleet,
    branch: &BranchRow,
) -> ApiResult<Vec<(ComputeKey, Guard<'a>)>> {
    for _ in 0..LOCK_ATTEMPTS_MAX {
        let keys =
            Vec::from_iter(fleet.store.endpoints_on(branch.id)?.iter().map(EndpointRow::key));
        let take = |key: &ComputeKey| {
            Some((key.clone(), fleet.locks.try_lock(Lock::Endpoint(key.clone()))?))
        };
        if let Some(all) = keys.iter().map(take).collect() {
            return Ok(all);
        }
        for key in keys {
            drop(fleet.locks.lock(Lock::Endpoint(key)).await?);
        }
    }
    Err(ApiError::unavailable("other requests keep changing the branch's endpoints"))
}

/// A clean stop leaves the asynchronous commits and the unlogged tables in the backup. A primary
/// that cannot be stopped is fenced instead.
async fn stop(fleet: &Fleet, row: &EndpointRow) {
    let stop = async {
        endpoints::count_last_usage(fleet, row).await?;
        computes::stop(fleet, row, StopQuery::default()).await
    };
    if !fleet.agents.is_away(&row.agent)
        && let Err(error) = stop.await
    {
        tracing::info!("restoring its branch although {} has not stopped: {error}", row.key());
    }
}

/// The third step. `password` is the pending row's. Returns the restored branch.
async fn swap(
    fleet: &Fleet,
    succession: Succession<'_>,
    [old, pending]: [&BranchRow; 2],
    password: &str,
) -> ApiResult<BranchRow> {
    let (store, end) = (&fleet.store, points::end(&fleet.storage, old, None).await?);
    let (own, shared_until) =
        (store.password(old.id, None)?, lines::shared_until(old, pending, succession.all));
    let own_password = Some(block_in_place(|| OwnPassword::new(&own)));
    let (restored, backup) =
        succession.rows(store.current_branch(old)?, store.current_branch(pending)?);
    let restored = BranchRow { own_password, ..restored };
    let swap = Swap {
        restored: &restored,
        backup: &backup,
        passwords: [&own, password],
        end,
        shared_until,
    };
    store.swap_branches(swap, |row| lines::moved(row, &restored, end))?;
    Ok(restored)
}

/// A loop deletes them, so the answer does not wait for storage.
fn remove_surplus(fleet: &Fleet, branch: &BranchRow) -> anyhow::Result<()> {
    for backup in lines::surplus(branch, &fleet.store.stored_branches(&branch.tenant)?) {
        if fleet.store.endpoints_on(backup.id)?.is_empty() {
            fleet
                .store
                .save_lifetime(&BranchRow { expires_at: Some(Utc::now()), ..backup.clone() })?;
        }
    }
    Ok(())
}

/// The last step. The primary is first, so that the replicas begin with the branch's passwords.
async fn start(
    fleet: &Fleet,
    branch: &BranchRow,
    held: Vec<(ComputeKey, Guard<'_>)>,
    mut withdrawal: Option<Withdrawal<'_>>,
) -> ApiResult<Outcome> {
    let backup = branch.restored.as_ref().map(|it| fleet.store.branch_by_id(it.backup));
    let backup = backup.transpose()?.flatten().filter(|it| it.presence == Presence::Listed);
    let start = async |key: ComputeKey| {
        let _lock = match held.iter().any(|(it, _)| *it == key) {
            true => None,
            false => Some(fleet.locks.lock(Lock::Endpoint(key.clone())).await?),
        };
        let row =
            fleet.store.endpoint(&key)?.filter(|row| row.should_run && row.branch.id == branch.id);
        let Some(row) = row else { return Ok(Vec::new()) };
        fleet.retries.forget(&key);
        let outcome = computes::run_at_once(fleet, &row).await.map_err(|error| {
            let kept =
                backup.as_ref().map(|it| format!(", with its earlier state in \"{}\"", it.name));
            error.context(format!(
                "the branch is restored{}, and endpoint \"{}\" will start once it can",
                kept.unwrap_or_default(),
                row.name
            ))
        })?;
        ApiResult::Ok(outcome.disabled_subscriptions)
    };
    let (rows, mut outcomes) = (fleet.store.endpoints_on(branch.id)?, Vec::new());
    for role in [Role::Primary, Role::Replica] {
        let keys = rows.iter().filter(|row| row.runs_as(role)).map(EndpointRow::key);
        outcomes.extend(join_all(keys.map(&start)).await);
        // Clients need not wait for the replicas.
        drop(withdrawal.take());
    }
    // A safekeeper that is slow to answer this delays no client.
    revocations::publish(fleet).await?;
    let disabled_subscriptions = outcomes.into_iter().collect::<ApiResult<Vec<_>>>()?.concat();
    Ok(Outcome { branch: fleet.store.current_branch(branch)?, backup, disabled_subscriptions })
}
