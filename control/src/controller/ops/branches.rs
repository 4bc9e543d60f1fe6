//! Creating, changing and deleting branches.
//!
//! A new branch is one row: a name for its parent as of an LSN, which retention then keeps.
//! Storage hears of the branch when it first gets a primary or a replica.

use flint_control::api::CreateBranch;
use flint_proto::BranchId;
use flint_proto::agent_api::{Name, Role, SettingsCheck};
use flint_proto::settings::SettingChanges;
use flint_service::{ApiError, ApiResult, Token};
use tokio::task::block_in_place;

use super::{endpoints, points, quotas, suspension};
use crate::actuate::locks::Lock;
use crate::actuate::{Fleet, computes, rollout, stored_branches};
use crate::model::settings::in_lower_case;
use crate::model::{Access, BranchRow, OwnPassword, Stage, main_branch};

const NAMES_SHOWN_MAX: usize = 5;

/// Safe to repeat: the same request finds the branch that it made.
pub async fn create(
    fleet: &Fleet,
    access: &Access,
    tenant: &Name,
    name: &Name,
    CreateBranch { from, at }: CreateBranch,
) -> ApiResult<BranchRow> {
    let Fleet { store, locks, .. } = fleet;
    let _lock = locks.lock(Lock::Tenant(tenant.clone())).await?;
    let from = from.unwrap_or_else(main_branch);
    if let Some(old) = store.branch(tenant, name)? {
        let is_same = old.parent.as_ref() == Some(&from) && old.asked_at == at;
        let other =
            || ApiError::conflict(format!("branch \"{name}\" exists already, from another point"));
        return is_same.then_some(old).ok_or_else(other);
    }
    quotas::check_new_branch(fleet, access, tenant)?;
    let _pin = fleet.pins.pin(tenant, access)?;
    let parent = computes::with_latest_settings(fleet, store.find_branch(tenant, &from)?).await?;
    let origin = points::resolve(&fleet.storage, &parent, at.as_deref()).await?;
    let password = Token::random().expose();
    let row = BranchRow {
        name: name.clone(),
        parent: Some(from),
        base: Some(parent.stored_at(origin.lsn)),
        asked_at: at,
        stage: Stage::Dormant,
        settings: parent.settings.rebased(origin.lsn),
        own_password: Some(block_in_place(|| OwnPassword::new(&password))),
        ..BranchRow::root(&store.find_tenant(tenant)?, BranchId::random(), origin)
    };
    store.add_branch(&row, &password)?;
    tracing::info!("created branch {name} ({}) of tenant {tenant} at {}", row.id, origin.lsn);
    Ok(row)
}

/// Returns when every running endpoint of the branch has the settings.
///
/// The change is recorded once one endpoint runs with it, the primary if there is one. With no
/// endpoint running, an agent has Postgres parse the settings.
pub async fn set_settings(
    fleet: &Fleet,
    access: &Access,
    branch: &BranchRow,
    changes: SettingChanges,
) -> ApiResult<()> {
    quotas::check_settings(fleet, access, &branch.tenant, &changes)?;
    let change =
        endpoints::settings_change(&fleet.storage, branch, in_lower_case(changes).collect());
    let Some(change) = change.await? else { return Ok(()) };
    // Only a start shows that the branch could wake with the settings. If it cannot wake without
    // them, they may be the cure.
    let _awake;
    if branch.suspend_after_seconds.is_some() {
        _awake = fleet.locks.lock(Lock::Replicas(branch.id)).await?;
        suspension::resume_all(fleet, branch.id).await.ok();
    }
    let running = fleet.store.endpoints_on(branch.id)?.into_iter().filter(|it| it.should_run);
    match running.min_by_key(|it| (it.role != Role::Primary, fleet.agents.is_away(&it.agent))) {
        Some(first) => endpoints::try_change(fleet, &first, &change).await?,
        None => {
            let settings = change.applied_to(branch.settings.clone()).values();
            let limits = fleet.store.find_tenant(&branch.tenant)?.policy.limits.of_host();
            let draft = SettingsCheck { settings, limits };
            let agent = computes::place(fleet, branch.id, None)?;
            fleet.agents.order(&agent, |it| it.check_settings(&draft)).await?;
            fleet.store.update_settings(branch.id, |old| change.applied_to(old))?;
        }
    }
    rollout::now(fleet, branch.id).await
}

/// If storage is away, the branch's data is removed when storage is back.
pub async fn delete(fleet: &Fleet, tenant: &Name, name: &Name) -> ApiResult<()> {
    let _lock = fleet.locks.lock(Lock::Tenant(tenant.clone())).await?;
    let branch = fleet.store.find_branch(tenant, name)?;
    if branch.parent.is_none() {
        return Err(ApiError::conflict(format!("branch \"{name}\" goes only with its tenant")));
    }
    let refuse = |kind: &str, names: Vec<Name>| {
        let names = Vec::from_iter(names.iter().take(NAMES_SHOWN_MAX).map(Name::as_str)).join(", ");
        Err(ApiError::conflict(format!("branch \"{name}\" has {kind}; delete them first: {names}")))
    };
    let children = fleet.store.children(&branch)?;
    if !children.is_empty() {
        return refuse("branches", children);
    }
    if branch.stage == Stage::Awake {
        // The tenant's totals get the branch's last WAL.
        fleet.meter.refresh().await;
    }
    if !fleet.store.remove_branch(&branch)? {
        let endpoints = fleet.store.endpoints_on(branch.id)?;
        return refuse("endpoints", endpoints.into_iter().map(|row| row.name).collect());
    }
    tracing::info!("deleted branch {name} ({}) of tenant {tenant}", branch.id);
    Ok(stored_branches::purge_discarded(fleet).await?)
}
