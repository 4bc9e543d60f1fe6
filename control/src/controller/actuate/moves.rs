//! Carrying out the recorded moves of tenants between page servers, and of branches between groups
//! of safekeepers. The caller holds [`Lock::Move`]. After a crash, a loop calls these again.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use flint_client::Pageserver;
use flint_control::events::EventKind;
use flint_proto::BranchId;
use flint_proto::agent_api::{ComputeKey, Name};
use flint_proto::pageserver_api::PositionQuery;
use flint_service::{ApiError, ApiResult};
use futures_util::future::join_all;

use super::locks::Lock;
use super::{Fleet, computes, stored_branches};
use crate::clients::HALTED;
use crate::model::{ActiveTenant, BranchRow, CopyChange, Placement, Stage, TenantRow, WalHome};
use crate::plan::copies::Reach;
use crate::plan::events;

const CALL_WAIT: Duration = Duration::from_secs(5);
const WARMING_WAIT: Duration = Duration::from_secs(600);
/// A new copy that is still behind the WAL after this long is given up.
const CATCH_UP_WAIT: Duration = Duration::from_secs(600);
/// It has caught up once it reaches the branch's end this quickly.
const LAG_MAX: Duration = Duration::from_millis(50);
/// A start or an export that reads from the old server gets this long, in each attempt.
const REQUESTS_WAIT: Duration = Duration::from_secs(60);

/// Returns once the tenant's placement is settled. A change whose new server fails is undone.
pub async fn settle_copies(fleet: &Fleet, tenant: &TenantRow) -> ApiResult<()> {
    let update = |change: fn(&mut Placement)| {
        fleet.update_placement(tenant.id, |it| it.as_mut().map(change)).map(drop)
    };
    let placement = fleet.layout().placement(tenant.id);
    if let Some(change) = placement.change {
        let CopyChange { add, remove } = change.clone();
        // Without a new copy, one of those that stay must be able to serve.
        let mut heirs = Vec::from_iter(add.clone());
        heirs.extend(
            placement.serving.into_iter().filter(|it| add.is_none() && Some(it) != remove.as_ref()),
        );
        let mut outcome = Err(ApiError::conflict("the tenant has no other page server"));
        for name in &heirs {
            let context = format!("{name} cannot take tenant \"{}\"", tenant.name);
            if outcome.is_err() {
                outcome = fill(fleet, tenant, name, remove.as_ref())
                    .await
                    .map_err(|it| it.context(context));
            }
        }
        update(if outcome.is_ok() { Placement::switch } else { |it| it.change = None })?;
        outcome?;
        let cause = |old: &Name| {
            events::leaving_cause(old, &fleet.layout(), fleet.reach(old) == Reach::Lost)
        };
        if let Some(message) = events::change_of_copies(&change, cause) {
            fleet.record_event(tenant, EventKind::Move, &message);
        }
        // A branch may have been woken meanwhile.
        if let Some(new) = add.and_then(|name| fleet.storage.pageserver(&name)) {
            attach(fleet, &new, &tenant.name).await?;
        }
        let serving = fleet.layout().placement(tenant.id).serving;
        let serving = Vec::from_iter(serving.iter().map(Name::as_str)).join(", ");
        tracing::info!("tenant {} is on {serving}", tenant.name);
    }
    let (leaving, requests) =
        (fleet.layout().placement(tenant.id).leaving, fleet.pins.present(&tenant.name));
    // A server that is gone is of no use to a compute that still names it.
    let is_gone = |it| fleet.storage.pageserver(it).is_none() || fleet.reach(it) == Reach::Lost;
    if !leaving.iter().all(is_gone) {
        tell_computes(fleet, &tenant.name).await?;
        let busy = |_| ApiError::unavailable("a start or an export still uses the old page server");
        tokio::time::timeout(REQUESTS_WAIT, requests).await.map_err(busy)?;
        // Those may have begun before the switch.
        tell_computes(fleet, &tenant.name).await?;
    }
    update(|it| it.leaving.clear())?;
    let generation = fleet.layout().placement(tenant.id).generation;
    // A loop detaches it from a server that misses this.
    let servers = leaving.iter().filter(|it| fleet.reach(it) == Reach::Answers);
    let servers = servers.filter_map(|name| fleet.storage.pageserver(name));
    join_all(servers.map(|it| it.detach(tenant.id, generation).timeout(CALL_WAIT).into_future()))
        .await;
    Ok(())
}

fn rows_of(fleet: &Fleet, tenant: &Name) -> ApiResult<std::sync::Arc<ActiveTenant>> {
    let gone = || ApiError::not_found("the tenant has just been deleted");
    fleet.store.active()?.0.get(tenant).cloned().ok_or_else(gone)
}

async fn attach(fleet: &Fleet, server: &Pageserver, tenant: &Name) -> ApiResult<()> {
    let rows = [rows_of(fleet, tenant)?];
    let failures = stored_branches::attach_all(fleet, server, &rows, &HashMap::new()).await?;
    failures.into_iter().find(|it| it.code != HALTED).map_or(Ok(()), Err)
}

/// Makes a page server as good as the one that it replaces: attached, warm and up to date.
async fn fill(fleet: &Fleet, tenant: &TenantRow, to: &Name, from: Option<&Name>) -> ApiResult<()> {
    let target = fleet.storage.pageserver(to).ok_or(ApiError::conflict("it has been removed"))?;
    let work = async {
        target.0.health().timeout(CALL_WAIT).await.map_err(ApiError::unavailable)?;
        let rows = rows_of(fleet, &tenant.name)?;
        attach(fleet, &target, &tenant.name).await?;
        let serving = fleet.layout().placement(tenant.id).serving;
        let mut sources = from.into_iter().chain(&serving).filter(|_| !serving.contains(to));
        let source = sources.find(|it| fleet.reach(it) == Reach::Answers);
        // If no copy can serve, a cold one is needed now.
        if let Some(source) = source.and_then(|name| fleet.storage.pageserver(name))
            && let Ok(list) = source.cached(tenant.id).timeout(CALL_WAIT).await
        {
            let warmed = target.warm(tenant.id, list).timeout(WARMING_WAIT).await;
            warmed.map_err(|error| ApiError::unavailable(format!("cannot warm it: {error}")))?;
        }
        let is_read = |it: &&BranchRow| {
            let mut running = rows.endpoints.iter().filter(|row| row.should_run);
            it.stage == Stage::Awake && running.any(|row| row.branch.id == it.id)
        };
        for branch in Vec::from_iter(rows.branches.iter().filter(is_read)) {
            catch_up(fleet, &target, branch).await?;
        }
        Ok(())
    };
    let is_lost = async {
        while fleet.reach(to) != Reach::Lost {
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    };
    tokio::select! {
        outcome = work => outcome,
        () = is_lost => Err(ApiError::unavailable("it does not answer")),
    }
}

/// The WAL that arrives during one wait is waited for in the next. That goes on while the waits get
/// shorter, since a busy server may never be within [`LAG_MAX`].
async fn catch_up(fleet: &Fleet, target: &Pageserver, branch: &BranchRow) -> ApiResult<()> {
    let (started, mut last_lag) = (Instant::now(), Duration::MAX);
    loop {
        // A branch that the safekeepers have lost is restored only once its page servers answer.
        let Some(lsn) = fleet.storage.branch_status(branch.id).await?.map(|it| it.end_lsn) else {
            return Ok(());
        };
        let status = target.status(branch.ids()).timeout(CALL_WAIT).await;
        if let Some(cause) = status.map_err(ApiError::unavailable)?.halted {
            // The branch is no worse off there, if every server stops at the same WAL.
            let others = fleet.storage.pageservers(branch.tenant_id);
            let is_well = async |it: &Pageserver| {
                it.status(branch.ids()).timeout(CALL_WAIT).await.is_ok_and(|it| it.halted.is_none())
            };
            let is_alone = join_all(others.iter().map(is_well)).await.contains(&true);
            return if is_alone { Err(ApiError::conflict(cause)) } else { Ok(()) };
        }
        let asked = Instant::now();
        // The page server answers once it has ingested that far, or with 503 after some seconds.
        match target.position(branch.ids(), PositionQuery { lsn, time: None }).await {
            Ok(_) if asked.elapsed() < LAG_MAX || asked.elapsed() >= last_lag => return Ok(()),
            Ok(_) => last_lag = asked.elapsed(),
            Err(error) if error.is_transient() && started.elapsed() < CATCH_UP_WAIT => {
                tokio::time::sleep(LAG_MAX).await
            }
            Err(error) => return Err(ApiError::unavailable(format!("it is behind: {error}"))),
        }
    }
}

/// Returns once no compute of the tenant has other addresses than the layout's.
pub async fn tell_computes(fleet: &Fleet, tenant: &Name) -> ApiResult<()> {
    let rows = rows_of(fleet, tenant)?;
    let running = rows.endpoints.iter().filter(|it| it.should_run);
    let tell = async |key: ComputeKey| {
        let _lock = fleet.locks.lock(Lock::Endpoint(key.clone())).await?;
        let Some(row) = fleet.store.endpoint(&key)?.filter(|it| it.should_run) else {
            return Ok(());
        };
        let is_stale = |it: &flint_proto::agent_api::ComputeStatus| {
            it.spec.storage != row.spec(&fleet.layout()).storage
        };
        match fleet.agents.status(&row).await?.filter(is_stale) {
            Some(_) => computes::settle(fleet, &row.agent, &key, false).await,
            None => Ok(()),
        }
    };
    // An endpoint that has been told to stop keeps its lock while it drains.
    let survey = fleet.agents.last_survey();
    let seen = survey.computes().map(|(_, it)| it.key.clone()).filter(|it| it.tenant == *tenant);
    let keys = std::collections::BTreeSet::from_iter(running.map(|row| row.key()).chain(seen));
    let outcomes = join_all(keys.into_iter().map(async |key| {
        let context = format!("endpoint {key} has yet to learn of the change");
        tell(key).await.map_err(|error: ApiError| error.context(context))
    }));
    outcomes.await.into_iter().collect()
}

/// Gives the tenant's page servers that answer the present addresses of its safekeepers.
pub async fn tell_pageservers(fleet: &Fleet, tenant: &Name) -> ApiResult<()> {
    let rows = [rows_of(fleet, tenant)?];
    let placement = fleet.layout().placement(rows[0].row.id);
    let servers = placement.attached().filter(|it| fleet.reach(it) == Reach::Answers);
    let servers = Vec::from_iter(servers.filter_map(|name| fleet.storage.pageserver(name)));
    let none = HashMap::new();
    let calls = servers.iter().map(|it| stored_branches::attach_all(fleet, it, &rows, &none));
    // A loop tells a server that fails here.
    join_all(calls).await.into_iter().try_for_each(|outcome| outcome.map(drop))
}

/// Has the new group take the branch over, if a move is recorded. Its commits wait from the release
/// until its primary has the new addresses.
pub async fn hand_over(fleet: &Fleet, branch: &BranchRow) -> ApiResult<()> {
    let (storage, id) = (&fleet.storage, branch.id);
    let _lock = fleet.locks.lock(Lock::Storage(branch.tenant_id)).await?;
    let Some(WalHome { group, serial, moving_to: Some(to), .. }) = home_of(fleet, id)? else {
        return Ok(());
    };
    let release = storage.change_group(&group, "release the branch", |it| it.release(id, serial));
    let handover = release.await?;
    storage.change_group(&to, "adopt the branch", |it| it.adopt(id, &handover)).await?;
    tracing::info!("branch {} of tenant {} is in group {to}", branch.name, branch.tenant);
    let is_open = fleet.layout().takes_branches(&group);
    let cause = if is_open { "on request" } else { "because its group was being drained" };
    let message = format!(
        "The WAL of branch \"{}\" moved from group \"{group}\" to \"{to}\", {cause}.",
        branch.name
    );
    fleet.set_home(id, Some(WalHome { serial, left: Some(group), ..WalHome::new(to) }))?;
    fleet.record_event(branch, EventKind::Move, &message);
    Ok(fleet
        .update_placement(branch.tenant_id, |it| it.iter_mut().for_each(|it| it.generation += 1))?)
}

/// `None` for a branch that is deleted, whose purge empties every group that may have it.
fn home_of(fleet: &Fleet, branch: BranchId) -> ApiResult<Option<WalHome>> {
    Ok(fleet.store.branch_by_id(branch)?.map(|_| fleet.layout().home(branch)))
}

/// Returns once the branch is in one group alone.
pub async fn settle_home(fleet: &Fleet, branch: &BranchRow) -> ApiResult<()> {
    let (storage, id) = (&fleet.storage, branch.id);
    hand_over(fleet, branch).await?;
    let tenant = &branch.tenant;
    let told = tell_computes(fleet, tenant).await;
    tell_pageservers(fleet, tenant).await.and(told)?;
    let _lock = fleet.locks.lock(Lock::Storage(branch.tenant_id)).await?;
    let Some(home @ WalHome { left: Some(_), .. }) = home_of(fleet, id)? else { return Ok(()) };
    if let Some(old) = home.left.as_ref().filter(|it| !storage.group(it).is_empty()) {
        storage.forget(old, id, home.serial).await?;
    }
    Ok(fleet.set_home(id, Some(WalHome { left: None, ..home }))?)
}
