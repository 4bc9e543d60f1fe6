//! Choosing where a tenant's pages and a branch's WAL are stored, and moving them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use flint_control::api::MoveTenant;
use flint_proto::agent_api::{Name, Role};
use flint_proto::{BranchId, TenantId};
use flint_service::{ApiError, ApiResult};
use futures_util::future::{join_all, try_join_all};

use crate::actuate::locks::{Guard, Lock};
use crate::actuate::{Fleet, computes, groups, moves};
use crate::model::{
    BranchRow, CopyChange, EndpointRow, NodeState, Placement, Stage, TenantRow, WalHome,
    branch_is_gone,
};

const HEALTH_WAIT: Duration = Duration::from_secs(2);
/// This is enough for a page server to restart.
const OUTAGE_WAIT: Duration = Duration::from_secs(10);
const RETRY_PAUSE: Duration = Duration::from_millis(100);

/// Records where a new tenant and its first branch go.
pub async fn place_new(fleet: &Fleet, tenant: TenantId, main: BranchId) -> ApiResult<()> {
    let (started, mut failed) = (Instant::now(), BTreeSet::new());
    // A server may have died too lately for a loop to have noticed.
    let serving = loop {
        let copies = fleet.default_copies as usize;
        let chosen = fleet.with_pool(|pool| pool.choose(copies, |it| !failed.contains(it)));
        let failures = failed.len();
        for name in &chosen {
            let Some(server) = fleet.storage.pageserver(name) else { continue };
            failed.extend(server.0.health().timeout(HEALTH_WAIT).await.err().map(|_| name.clone()));
        }
        if chosen.is_empty() && started.elapsed() > OUTAGE_WAIT {
            return Err(ApiError::unavailable("cannot find a page server: none is ready"));
        } else if chosen.is_empty() {
            failed.clear();
            tokio::time::sleep(RETRY_PAUSE).await;
        } else if failed.len() == failures {
            break chosen;
        }
    };
    fleet.enter_group(main, WalHome::new(least_loaded_group(fleet).await?))?;
    Ok(fleet
        .update_placement(tenant, |it| *it = Some(Placement { serving, ..Default::default() }))?)
}

/// The group with the fewest running primaries, and then the fewest branches, that has a quorum.
pub async fn least_loaded_group(fleet: &Fleet) -> ApiResult<Name> {
    let ranked = {
        let (active, layout) = (fleet.store.active()?, fleet.layout());
        let open = layout.nodes.values().filter(|it| it.state == NodeState::Active);
        let mut loads = BTreeMap::from_iter(open.filter_map(|it| Some((it.kind.group()?, (0, 0)))));
        if loads.len() > 1 {
            for row in active.running().filter(|row| row.role == Role::Primary) {
                loads
                    .get_mut(&layout.home(row.branch.id).group)
                    .into_iter()
                    .for_each(|it| it.0 += 1);
            }
            for row in active.awake() {
                loads.get_mut(&layout.home(row.id).group).into_iter().for_each(|it| it.1 += 1);
            }
        }
        BTreeSet::from_iter(loads.into_iter().map(|(group, load)| (load, group.clone())))
    };
    // Without any choice, the caller's own calls wait for the group.
    for (_, group) in &ranked {
        if ranked.len() == 1 || groups::members(fleet, group).await.is_ok() {
            return Ok(group.clone());
        }
    }
    let none = || ApiError::unavailable("the controller knows no safekeeper that takes branches");
    ranked.into_iter().next().map(|(_, group)| group).ok_or_else(none)
}

/// Records a change that was decided at that generation, and carries it out. The caller holds
/// [`Lock::Move`].
pub async fn change_copies(
    fleet: &Fleet,
    tenant: &TenantRow,
    (generation, change): (u64, CopyChange),
) -> ApiResult<()> {
    fleet.update_placement(tenant.id, |placement| {
        let is_open = change.add.iter().all(|it| fleet.layout().is_active(it));
        let current = placement.as_mut().filter(|it| it.generation == generation && is_open);
        current.map(|it| it.change = Some(change))
    })?;
    moves::settle_copies(fleet, tenant).await
}

/// Returns once the tenant has its number of copies, as far as there are servers for them.
pub async fn repair(fleet: &Fleet, tenant: &TenantRow) -> ApiResult<()> {
    let _lock = fleet.locks.lock(Lock::Move(tenant.id)).await?;
    moves::settle_copies(fleet, tenant).await?;
    loop {
        let (generation, copies) =
            (fleet.layout().placement(tenant.id).generation, fleet.copies(tenant));
        match fleet.with_pool(|mut pool| pool.repair(tenant.id, copies)) {
            Some(change) => change_copies(fleet, tenant, (generation, change)).await?,
            None => return Ok(()),
        }
    }
}

/// Returns once the tenant's computes read from the server, and no longer from the one it replaces.
pub async fn move_tenant(fleet: &Fleet, tenant: &TenantRow, request: MoveTenant) -> ApiResult<()> {
    let MoveTenant { to, from } = request;
    let _lock = fleet.locks.lock(Lock::Move(tenant.id)).await?;
    match fleet.layout().nodes.get(&to).filter(|it| it.is_pageserver()).map(|it| it.state) {
        Some(NodeState::Active) => {}
        Some(_) => {
            return Err(ApiError::conflict(format!("\"{to}\" is being drained, or has been")));
        }
        None => return Err(ApiError::not_found(format!("there is no page server \"{to}\""))),
    }
    moves::settle_copies(fleet, tenant).await?;
    let Placement { generation, serving, .. } = fleet.layout().placement(tenant.id);
    let from = match (from, serving.contains(&to)) {
        (Some(from), true) if serving.contains(&from) && from != to => {
            return Err(ApiError::conflict(format!(
                "the tenant is on both \"{from}\" and \"{to}\""
            )));
        }
        (Some(from), false) if !serving.contains(&from) => {
            return Err(ApiError::conflict(format!("the tenant is not on \"{from}\"")));
        }
        (from, _) => from,
    };
    if !serving.contains(&to) {
        let (own, all) = (Vec::from_iter(&serving), Vec::from_iter(serving.iter().chain([&to])));
        let is_full = serving.len() >= fleet.copies(tenant);
        let spare = || fleet.with_pool(|pool| pool.most_dispensable(&own, &all).cloned());
        let remove = from.or_else(|| spare().filter(|_| is_full));
        let change = CopyChange { add: Some(to.clone()), remove };
        change_copies(fleet, tenant, (generation, change)).await?;
    }
    if !fleet.layout().placement(tenant.id).serving.contains(&to) {
        return Err(ApiError::conflict(format!(
            "\"{to}\" or the tenant has just changed; try again"
        )));
    }
    Ok(fleet.update_placement(tenant.id, |it| {
        it.iter_mut().for_each(|it| it.chosen = Some(to.clone()))
    })?)
}

/// Returns once the branch's WAL is in that group of safekeepers alone.
pub async fn move_branch(fleet: &Fleet, branch: &BranchRow, to: &Name) -> ApiResult<()> {
    let _lock = fleet.locks.lock(Lock::Move(branch.tenant_id)).await?;
    if !fleet.layout().takes_branches(to) {
        return Err(ApiError::not_found(format!("there is no group of safekeepers \"{to}\"")));
    }
    if branch.stage != Stage::Awake {
        let advice = "it gets that with its first primary or replica";
        return Err(ApiError::conflict(format!("the branch has no WAL of its own; {advice}")));
    }
    if !fleet.layout().home(branch.id).is_settled() {
        moves::settle_home(fleet, branch).await?;
    }
    let home = fleet.layout().home(branch.id);
    if home.group == *to {
        return Ok(());
    }
    // The branch stands still until the move is done, so whatever that needs is checked first.
    groups::members(fleet, to).await?;
    fleet
        .storage
        .change_wal(branch.id, "offload the WAL", |it| it.offload(Default::default()))
        .await?;
    let locks = lock_endpoints(fleet, branch).await?;
    let mut rows = fleet.store.endpoints_on(branch.id)?;
    rows.retain(|row| row.should_run && row.role != Role::Reader);
    try_join_all(rows.iter().map(|row| fleet.agents.status(row))).await?;
    let purge_lock = fleet.locks.lock(Lock::Storage(branch.tenant_id)).await?;
    fleet.store.branch_by_id(branch.id)?.ok_or_else(branch_is_gone)?;
    fleet.enter_group(
        branch.id,
        WalHome { serial: home.serial + 1, moving_to: Some(to.clone()), ..home },
    )?;
    drop(purge_lock);
    let finish = async {
        moves::hand_over(fleet, branch).await?;
        let tell =
            async |row: &EndpointRow| computes::settle(fleet, &row.agent, &row.key(), false).await;
        // Whatever fails here is tried again below.
        let _ = tokio::join!(
            join_all(rows.iter().map(tell)),
            moves::tell_pageservers(fleet, &branch.tenant)
        );
        drop(locks);
        moves::settle_home(fleet, branch).await
    };
    finish
        .await
        .map_err(|error| error.context("the move is recorded, and will be finished once it can"))
}

/// An endpoint that is stopping or starting could not be given new addresses. A promotion locks two
/// in an order of its own, so this waits while holding none.
async fn lock_endpoints<'a>(fleet: &'a Fleet, branch: &BranchRow) -> ApiResult<Vec<Guard<'a>>> {
    let started = Instant::now();
    while started.elapsed() < OUTAGE_WAIT {
        let rows = fleet.store.endpoints_on(branch.id)?;
        if let Some(locks) =
            rows.iter().map(|it| fleet.locks.try_lock(Lock::Endpoint(it.key()))).collect()
        {
            return Ok(locks);
        }
        tokio::time::sleep(RETRY_PAUSE).await;
    }
    Err(ApiError::unavailable("one of the branch's endpoints is being started or stopped"))
}
