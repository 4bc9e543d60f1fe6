//! Deleting branches, on request and when they expire.
//!
//! Every check comes before the first change. Children then go before their parents, so the same
//! request finishes a deletion that a crash has interrupted.

use chrono::Utc;
use flint_control::api::Drain;
use flint_control::branch_name::BranchName;
use flint_control::events::EventKind;
use flint_proto::agent_api::Name;
use flint_service::{ApiError, ApiResult};

use super::branches;
use super::endpoints::{self, Owner};
use crate::actuate::locks::Lock;
use crate::actuate::{Fleet, stored_branches};
use crate::model::{Access, BranchRow, Presence, Stage, forbidden};
use crate::store::Window;

const NAMES_SHOWN_MAX: usize = 5;

fn is_in_the_way<'a>(
    branch: &BranchRow,
    kind: &str,
    names: impl Iterator<Item = &'a str>,
) -> ApiError {
    let (name, names) = (&branch.name, Vec::from_iter(names.take(NAMES_SHOWN_MAX)).join(", "));
    ApiError::conflict(format!(
        "branch \"{name}\" has {kind}; delete them first: {names}; or delete it with --cascade"
    ))
}

fn refuse_endpoints(fleet: &Fleet, branch: &BranchRow) -> ApiResult<()> {
    let rows = fleet.store.endpoints_on(branch.id)?;
    let names = rows.iter().map(|it| it.name.as_str());
    if rows.is_empty() { Ok(()) } else { Err(is_in_the_way(branch, "endpoints", names)) }
}

/// The branch and all those below it, each after its parent.
fn family(fleet: &Fleet, branch: BranchRow) -> anyhow::Result<Vec<BranchRow>> {
    let mut others = fleet.store.branches(&branch.tenant, Window::ALL)?;
    let (mut family, mut next) = (vec![branch], 0);
    while let Some(parent) = family.get(next).map(|it| it.name.clone()) {
        family.extend(others.extract_if(.., |it| it.parent.as_ref() == Some(&parent)));
        next += 1;
    }
    Ok(family)
}

/// A branch's backups go with it. If storage is away, the data is removed when storage is back.
pub async fn delete(
    fleet: &Fleet,
    access: &Access,
    (tenant, name): (&Name, &BranchName),
    cascade: bool,
) -> ApiResult<()> {
    let _lock = fleet.locks.lock(Lock::Tenant(tenant.clone())).await?;
    let family = family(fleet, fleet.store.find_branch(tenant, name)?)?;
    let (branch, below) = (&family[0], &family[1..]);
    if branch.parent.is_none() {
        return Err(ApiError::conflict(format!("branch \"{name}\" goes only with its tenant")));
    }
    let below = Vec::from_iter(below.iter().filter(|it| !it.is_backup()));
    if !below.iter().all(|it| access.has_branch(&it.name)) {
        return Err(forbidden(format!(
            "branch \"{name}\" has branches that this token is not for"
        )));
    }
    if let Some(BranchRow { name, .. }) = family.iter().find(|it| it.is_protected) {
        return Err(ApiError::conflict(format!(
            "branch \"{name}\" is protected; lift that first with `flint branch set --protected no`"
        )));
    }
    branches::refuse_protected_backups(fleet, access, &family)?;
    if !cascade && !below.is_empty() {
        return Err(is_in_the_way(branch, "branches", below.iter().map(|it| it.name.as_str())));
    }
    for branch in family.iter().filter(|_| !cascade) {
        refuse_endpoints(fleet, branch)?;
    }
    remove(fleet, &family, cascade, "on request").await
}

/// Deletes a branch that has expired, unless that has changed since it was `seen`.
pub async fn expire(fleet: &Fleet, seen: &BranchRow) -> ApiResult<()> {
    let Some(_lock) = fleet.locks.try_lock(Lock::Tenant(seen.tenant.clone())) else {
        return Ok(());
    };
    let due = fleet.store.expired_branches(Utc::now())?.into_iter().find(|it| it.id == seen.id);
    match due.map(|branch| family(fleet, branch)).transpose()? {
        Some(family) if family[1..].iter().all(BranchRow::is_backup) => {
            remove(fleet, &family, true, "because it had expired").await
        }
        _ => Ok(()),
    }
}

/// Removes the branches from the last to the first. The caller holds the tenant's lock.
async fn remove(
    fleet: &Fleet,
    branches: &[BranchRow],
    with_endpoints: bool,
    cause: &str,
) -> ApiResult<()> {
    for branch in branches.iter().rev() {
        // With this lock, the controller neither replaces a replica nor wakes the branch.
        let _lock = fleet.locks.lock(Lock::Replicas(branch.id)).await?;
        for row in fleet.store.endpoints_on(branch.id)?.iter().filter(|_| with_endpoints) {
            let at_once = Drain { drain_seconds: Some(0) };
            endpoints::delete(fleet, &row.key(), at_once, Owner::Branch(branch.id)).await?;
        }
        if branch.stage == Stage::Awake {
            // The tenant's totals get the branch's last WAL.
            fleet.meter.refresh().await;
        }
        if !fleet.store.remove_branch(branch)? {
            return Err(ApiError::conflict(format!(
                "branch \"{}\" has just got an endpoint",
                branch.name
            )));
        }
        let BranchRow { name, id, tenant, .. } = branch;
        tracing::info!("deleted branch {name} ({id}) of tenant {tenant}");
        let message = format!("Branch \"{name}\" was deleted, {cause}.");
        if branch.presence == Presence::Listed {
            fleet.record_event(branch, EventKind::Branch, &message);
        }
    }
    Ok(stored_branches::purge_discarded(fleet).await?)
}
