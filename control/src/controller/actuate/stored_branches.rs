//! Putting branches into storage, and purging them from it. Every step is safe to repeat.

use std::collections::{HashMap, HashSet};

use flint_client::Pageserver;
use flint_proto::BranchId;
use flint_proto::agent_api::Role;
use flint_proto::pageserver_api::{Attached, Position};
use flint_proto::safekeeper_api::CreateBranch;
use flint_service::{ApiError, ApiResult};

use super::Fleet;
use super::locks::Lock;
use crate::model::{BranchRow, Discarded, Stage};

/// Gives the branch WAL of its own, which begins with its base's last segment.
pub async fn wake(fleet: &Fleet, branch: &BranchRow) -> ApiResult<()> {
    let Some(base) = branch.base.filter(|_| branch.stage != Stage::Awake) else { return Ok(()) };
    let (Fleet { storage, store, .. }, tenant) = (fleet, branch.tenant_id);
    let _lock = fleet.locks.lock(Lock::Storage(tenant)).await?;
    if store.branch_by_id(branch.id)?.is_some_and(|now| now.stage == Stage::Awake) {
        return Ok(());
    }
    store.raise_stage(branch.id, Stage::Waking)?;
    let Position { system_id, lsn, last_record, .. } = branch.origin;
    let wal = storage.wal(base, lsn.segment_start(), lsn).await?;
    let start = CreateBranch { tenant, system_id, last_record, start_lsn: lsn };
    storage.change_wal("create the branch", |it| it.create(branch.id, &start, wal.clone())).await?;
    // A loop tells the other page servers.
    storage.attach_anywhere(branch).await?;
    store.raise_stage(branch.id, Stage::Awake)
}

/// Tells the page server of each awake branch that is not right in `known`. Returns what failed.
pub async fn attach_all(
    fleet: &Fleet,
    server: &Pageserver,
    mut known: HashMap<BranchId, Attached>,
) -> ApiResult<Vec<ApiError>> {
    let Fleet { storage, store, .. } = fleet;
    let (active, survey) = (store.active()?, fleet.agents.last_survey());
    let meant = active.running().map(|row| (row.role, row.branch.id));
    // A primary that has been told to stop may still be draining.
    let seen = survey.computes().map(|(_, it)| (it.spec.role, it.spec.branch));
    let written: HashSet<_> =
        meant.chain(seen).filter(|it| it.0 == Role::Primary).map(|it| it.1).collect();
    let mut failures = Vec::new();
    for branch in Vec::from_iter(active.awake()) {
        let wanted = storage.attachment(branch, !written.contains(&branch.id));
        if known.remove(&branch.id).map(|it| it.how).as_ref() != Some(&wanted) {
            // A purge waits for this lock, so that a branch which has just been deleted stays so.
            let _lock = fleet.locks.lock(Lock::Attach(branch.id, server.0.address.clone())).await?;
            if store.branch_by_id(branch.id)?.is_some() {
                failures.extend(storage.attach(server, branch.ids(), &wanted).await.err());
            }
        }
    }
    // The server's uploads would wait for ever for the WAL of a branch that has been purged.
    for branch in known.into_keys() {
        if let Some(tenant) = store.purged(branch)? {
            failures.extend(storage.delete_pages(server, (tenant, branch)).await.err());
        }
    }
    Ok(failures)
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
    // The first state goes first, or an attach that is on its way could load it again.
    if is_root {
        fleet.storage.delete_first_state(tenant).await?;
    }
    for server in &fleet.storage.pageservers {
        if !is_root {
            drop(fleet.locks.lock(Lock::Attach(branch, server.0.address.clone())).await?);
        }
        fleet.storage.delete_pages(server, (tenant, branch)).await?;
    }
    fleet.storage.change_wal("remove the branch's data", |it| it.delete(branch)).await?;
    Ok(fleet.store.note_purged(branch)?)
}
