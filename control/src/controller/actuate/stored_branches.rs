//! Putting branches into storage, and purging them from it. Every step is safe to repeat.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use flint_client::Pageserver;
use flint_proto::BranchId;
use flint_proto::agent_api::{Name, Role};
use flint_proto::pageserver_api::{Attached, Position};
use flint_proto::safekeeper_api::CreateBranch;
use flint_service::{ApiError, ApiResult};

use super::Fleet;
use super::locks::Lock;
use crate::model::{
    Active, ActiveTenant, BranchRow, Discarded, NodeRow, NodeState, Placement, Stage, WalHome,
};
use crate::plan::copies::Reach;

const CALL_WAIT: Duration = Duration::from_secs(2);

/// Gives the branch WAL of its own, which begins with its base's last segment.
pub async fn wake(fleet: &Fleet, branch: &BranchRow) -> ApiResult<()> {
    let Some(base) = branch.base.filter(|_| branch.stage != Stage::Awake) else { return Ok(()) };
    let (Fleet { storage, store, .. }, tenant) = (fleet, branch.tenant_id);
    let _lock = fleet.locks.lock(Lock::Storage(tenant)).await?;
    if store.branch_by_id(branch.id)?.is_some_and(|now| now.stage == Stage::Awake) {
        return Ok(());
    }
    store.raise_stage(branch.id, Stage::Waking)?;
    if !fleet.layout().homes.contains_key(&branch.id) {
        let group = {
            let layout = fleet.layout();
            let WalHome { group, moving_to, .. } = layout.home(base);
            let mut all = moving_to.iter().chain([&group]).chain(layout.groups());
            all.find(|it| layout.takes_branches(it)).unwrap_or(&group).clone()
        };
        fleet.enter_group(branch.id, WalHome::new(group))?;
    }
    let Position { system_id, lsn, last_record, .. } = branch.origin;
    let wal = storage.wal(base, lsn.segment_start(), lsn).await?;
    let start = CreateBranch { tenant, system_id, last_record, start_lsn: lsn };
    storage
        .change_wal(branch.id, "create the branch", |it| it.create(branch.id, &start, wal.clone()))
        .await?;
    // A loop tells the other page servers.
    storage.attach_anywhere(branch).await?;
    store.raise_stage(branch.id, Stage::Awake)
}

/// Each page server with the tenants that it should have. One that is drained is left out, since its
/// address may be another's by now, unless the settings still list it and it is not.
pub fn by_server(fleet: &Fleet, active: &Active) -> BTreeMap<Name, Vec<Arc<ActiveTenant>>> {
    let layout = fleet.layout();
    let is_own = |row: &NodeRow| row.in_settings && layout.in_use().all(|it| it.http != row.http);
    let servers = layout.nodes.values().filter(|it| it.is_pageserver());
    let servers = servers.filter(|it| it.state != NodeState::Drained || is_own(it));
    let mut all = BTreeMap::from_iter(servers.map(|it| (it.name.clone(), Vec::new())));
    for tenant in active.0.values() {
        for name in layout.placements.get(&tenant.row.id).into_iter().flat_map(|it| it.attached()) {
            all.get_mut(name).into_iter().for_each(|tenants| tenants.push(tenant.clone()));
        }
    }
    all
}

/// Tells the page server of each of the tenants' awake branches that is not right in `known`.
/// Returns what failed.
pub async fn attach_all(
    fleet: &Fleet,
    server: &Pageserver,
    tenants: &[Arc<ActiveTenant>],
    known: &HashMap<BranchId, Attached>,
) -> ApiResult<Vec<ApiError>> {
    let (Fleet { storage, store, .. }, survey) = (fleet, fleet.agents.last_survey());
    let rows = tenants.iter().flat_map(|it| &it.endpoints).filter(|row| row.should_run);
    // A primary that has been told to stop may still be draining.
    let seen = survey.computes().map(|(_, it)| (it.spec.role, it.spec.branch));
    let all = rows.map(|row| (row.role, row.branch.id)).chain(seen);
    let written = HashSet::<_>::from_iter(all.filter(|it| it.0 == Role::Primary).map(|it| it.1));
    let branches = tenants.iter().flat_map(|it| &it.branches).filter(|it| it.stage == Stage::Awake);
    let mut failures = Vec::new();
    for branch in Vec::from_iter(branches) {
        let wanted =
            storage.attachment(branch, !written.contains(&branch.id) && branch.source.is_none());
        if known.get(&branch.id).map(|it| &it.how) != Some(&wanted)
            && !wanted.safekeepers.is_empty()
        {
            // A purge waits for this lock, so that a branch which has just been deleted stays so.
            let _lock = fleet.locks.lock(Lock::Attach(branch.id, server.0.address.clone())).await?;
            if store.branch_by_id(branch.id)?.is_some()
                && let Err(error) = storage.attach(server, branch.ids(), &wanted).await
            {
                // Each further branch would wait as long for a server that has died.
                let is_down = server.0.health().timeout(CALL_WAIT).await.is_err();
                failures.push(error);
                if is_down {
                    break;
                }
            }
        }
    }
    Ok(failures)
}

/// Has the page server delete the `known` branches that were purged while it was away, and detach
/// the tenants that are placed elsewhere. What the database has never heard of stays.
pub async fn remove_strays(
    fleet: &Fleet,
    (name, server): (&Name, &Pageserver),
    known: &HashMap<BranchId, Attached>,
) -> ApiResult<()> {
    let mut elsewhere = BTreeMap::new();
    for (&branch, Attached { tenant, how }) in known {
        // After a restore from an older backup, the server would ignore our orders.
        if fleet.layout().placements.get(tenant).is_some_and(|it| it.generation < how.generation) {
            let raise = |it: &mut Placement| it.generation = how.generation + 1;
            fleet.update_placement(*tenant, |it| it.as_mut().map(raise))?;
        }
        // The server's uploads would wait for ever for the WAL of such a branch.
        let has_home = fleet.layout().homes.contains_key(&branch);
        if !has_home && fleet.store.purged(branch)?.is_some() {
            server.delete((*tenant, branch)).await.map_err(ApiError::unavailable)?;
        }
        let layout = fleet.layout();
        let placement =
            layout.placements.get(tenant).filter(|it| it.attached().all(|it| it != name));
        elsewhere.extend(placement.map(|it| (*tenant, it.generation)));
    }
    for (tenant, generation) in elsewhere {
        server.detach(tenant, generation).await.map_err(ApiError::unavailable)?;
    }
    Ok(())
}

/// Removes from storage the discarded branches of tenants that no request is filling.
pub async fn purge_discarded(fleet: &Fleet) -> anyhow::Result<()> {
    let mut stuck = HashSet::new();
    for branch in fleet.store.discarded()? {
        // A parent waits for its children, which are before it.
        let lock = fleet.locks.try_lock(Lock::Storage(branch.tenant));
        let Some(_lock) = lock.filter(|_| !stuck.contains(&branch.tenant)) else {
            stuck.insert(branch.tenant);
            continue;
        };
        if let Err(error) = purge(fleet, branch).await {
            tracing::info!("branch {} stays in storage for now: {error}", branch.branch);
            stuck.insert(branch.tenant);
        }
    }
    Ok(())
}

async fn purge(fleet: &Fleet, Discarded { tenant, branch, is_root }: Discarded) -> ApiResult<()> {
    // The tenant may have been completed since the list was read.
    if !fleet.store.is_discarded(branch)? {
        return Ok(());
    }
    let (storage, purpose) = (&fleet.storage, "remove the branch's data");
    // A server that is lost deletes its own copy when it is back, and any can empty the object store.
    let placement = fleet.layout().placement(tenant);
    let names = placement.attached().filter(|it| fleet.reach(it) != Reach::Lost);
    let mut servers = Vec::from_iter(names.filter_map(|name| storage.pageserver(name)));
    if servers.is_empty() {
        let others = storage.all_pageservers().into_iter();
        servers.extend(
            others.filter(|it| fleet.reach(&it.0) == Reach::Answers).map(|it| it.1).take(1),
        );
    }
    if servers.is_empty() {
        return Err(ApiError::unavailable("no page server answers"));
    }
    // The first state goes first, or an attach that is on its way could load it again.
    if is_root {
        storage.change_pages(&servers, purpose, |it| it.delete_first_state(tenant)).await?;
    }
    for server in servers {
        if !is_root {
            drop(fleet.locks.lock(Lock::Attach(branch, server.0.address.clone())).await?);
        }
        storage.change_pages(&[server], purpose, |it| it.delete((tenant, branch))).await?;
    }
    let mut groups = storage.groups();
    let (any, home) = (groups.keys().next().cloned(), fleet.layout().home(branch));
    groups.retain(|name, _| home.groups().any(|it| it == name));
    let only = groups.is_empty().then(|| any.unwrap_or(home.group));
    for group in groups.into_keys().chain(only) {
        storage.change_group(&group, purpose, |it| it.delete(branch)).await?;
    }
    fleet.set_home(branch, None)?;
    if is_root {
        fleet.update_placement(tenant, |it| *it = None)?;
    }
    Ok(fleet.store.note_purged(branch)?)
}
