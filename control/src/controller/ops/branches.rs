//! Creating, renaming and changing branches.
//!
//! A new branch is one row: a name for its parent as of an LSN, which retention then keeps.
//! Storage hears of the branch when it first gets a primary or a replica.

use chrono::{DateTime, Utc};
use flint_control::api::CreateBranch;
use flint_control::branch_name::BranchName;
use flint_control::events::EventKind;
use flint_control::point::{Point, parse_expiry};
use flint_proto::BranchId;
use flint_proto::agent_api::{Name, Role, SettingsCheck};
use flint_proto::settings::SettingChanges;
use flint_service::{ApiError, ApiResult, Token};
use tokio::task::block_in_place;

use super::{endpoints, points, quotas, suspension};
use crate::actuate::locks::Lock;
use crate::actuate::{Fleet, computes, rollout};
use crate::model::settings::in_lower_case;
use crate::model::{Access, BranchRow, OwnPassword, Stage, forbidden, hidden_name, main_branch};

/// A new expiry and a new protection, either of which may be left out.
pub type Lifetime = (Option<Option<DateTime<Utc>>>, Option<bool>);

pub fn expiry(text: Option<String>) -> ApiResult<Option<DateTime<Utc>>> {
    text.map(|it| parse_expiry(&it, Utc::now())).transpose().map_err(ApiError::bad_request)
}

/// Safe to repeat: the same request finds the branch that it made. Also returns whether it is new.
pub async fn create(
    fleet: &Fleet,
    access: &Access,
    tenant: &Name,
    name: &BranchName,
    CreateBranch { from, at, expires }: CreateBranch,
) -> ApiResult<(BranchRow, bool)> {
    let (Fleet { store, locks, .. }, expires_at) = (fleet, expiry(expires)?);
    let _lock = locks.lock(Lock::Tenant(tenant.clone())).await?;
    let from = from.unwrap_or_else(main_branch);
    if let Some(mut old) = store.branch(tenant, name)? {
        if old.parent.as_ref() != Some(&from) || old.asked_at != at {
            let message = format!("branch \"{name}\" exists already, from another point");
            return Err(ApiError::conflict(message));
        }
        // A job that runs again keeps its branch alive, but a name that clashes dooms no other.
        if old.expires_at.and(expires_at).is_some() {
            old.expires_at = expires_at;
            store.save_lifetime(&old)?;
        }
        return Ok((old, false));
    }
    quotas::check_new_branch(fleet, access, tenant)?;
    let _pin = fleet.pins.pin(tenant, access)?;
    let (row, password) = fork(fleet, store.find_branch(tenant, &from)?, at.as_deref()).await?;
    let row = BranchRow { name: name.clone(), parent: Some(from), asked_at: at, expires_at, ..row };
    store.add_branch(&row, &password)?;
    tracing::info!("created branch {name} ({}) of tenant {tenant} at {}", row.id, row.origin.lsn);
    Ok((row, true))
}

/// The row of a new branch from that point, which has no name yet, and its password.
pub async fn fork(
    fleet: &Fleet,
    parent: BranchRow,
    at: Option<&str>,
) -> ApiResult<(BranchRow, String)> {
    let parent = computes::with_latest_settings(fleet, parent).await?;
    let (holder, origin) = points::locate(fleet, &parent, at).await?;
    let password = Token::random().expose();
    let row = BranchRow {
        name: hidden_name(),
        base: Some(holder.stored_at(origin.lsn)),
        stage: Stage::Dormant,
        settings: match holder.id == parent.id {
            true => parent.settings.rebased(origin.lsn),
            false => parent.settings.in_place_of(&holder.settings, origin.lsn),
        },
        own_password: Some(block_in_place(|| OwnPassword::new(&password))),
        ..BranchRow::root(&fleet.store.find_tenant(&parent.tenant)?, BranchId::random(), origin)
    };
    Ok((row, password))
}

/// The branch keeps its URLs, and its endpoints keep their names.
pub async fn rename(
    fleet: &Fleet,
    access: &Access,
    tenant: &Name,
    (name, to): (&BranchName, BranchName),
) -> ApiResult<BranchRow> {
    access.require_branch(Some(&to))?;
    let _lock = fleet.locks.lock(Lock::Tenant(tenant.clone())).await?;
    let old = fleet.store.find_branch(tenant, name)?;
    if *name == to {
        return Ok(old);
    }
    // The token could then put a branch of its own in this one's place.
    if old.is_protected && access.branches.is_some() {
        return Err(forbidden("a token for some branches cannot rename a protected one"));
    }
    if fleet.store.branch(tenant, &to)?.is_some() {
        return Err(ApiError::conflict(format!("branch \"{to}\" exists already")));
    }
    let old = old.kept();
    fleet.store.save_lifetime(&old)?;
    fleet.store.rename_branch(&old, &to)?;
    let message = format!("Branch \"{name}\" was renamed to \"{to}\", on request.");
    let row = BranchRow { name: to, ..old };
    fleet.record_event(&row, EventKind::Branch, &message);
    Ok(row)
}

/// The branch with that expiry and that protection, where they are given. It records nothing.
pub fn with_lifetime(
    access: &Access,
    mut row: BranchRow,
    (expires_at, protected): Lifetime,
) -> ApiResult<BranchRow> {
    if expires_at.is_some() || protected == Some(true) {
        row = row.kept();
    }
    if row.is_protected && protected == Some(false) {
        if access.branches.is_some() {
            return Err(forbidden("a token for some branches cannot lift a branch's protection"));
        }
        // Nobody who lifts a protection expects the branch to go in the next second.
        row.expires_at.take_if(|time| *time <= Utc::now());
    }
    if row.parent.is_none() && expires_at.flatten().is_some() {
        let message =
            format!("branch \"{}\" goes only with its tenant, so it cannot expire", row.name);
        return Err(ApiError::conflict(message));
    }
    row.expires_at = expires_at.unwrap_or(row.expires_at);
    row.is_protected = protected.unwrap_or(row.is_protected);
    Ok(row)
}

/// A protected branch's backups have its history, so a token that cannot delete it cannot end them.
pub fn refuse_protected_backups(
    fleet: &Fleet,
    access: &Access,
    rows: &[BranchRow],
) -> ApiResult<()> {
    for backup in rows.iter().filter(|it| it.replaced.is_some() && access.branches.is_some()) {
        let all = fleet.store.stored_branches(&backup.tenant)?;
        if all.iter().any(|it| it.line == backup.line && it.is_protected) {
            return Err(forbidden(
                "a token for some branches cannot remove a protected one's backup",
            ));
        }
    }
    Ok(())
}

pub async fn set_lifetime(
    fleet: &Fleet,
    access: &Access,
    BranchRow { tenant, name, .. }: &BranchRow,
    lifetime: Lifetime,
) -> ApiResult<()> {
    let _lock = fleet.locks.lock(Lock::Tenant(tenant.clone())).await?;
    let old = fleet.store.find_branch(tenant, name)?;
    if lifetime.0.is_some() {
        refuse_protected_backups(fleet, access, std::slice::from_ref(&old))?;
    }
    let new = with_lifetime(access, old.clone(), lifetime)?;
    fleet.store.save_lifetime(&new)?;
    let record = |news: &str| {
        fleet.record_event(
            &new,
            EventKind::Branch,
            &format!("Branch \"{name}\" {news}, on request."),
        )
    };
    if new.is_protected != old.is_protected {
        record(if new.is_protected { "is protected" } else { "is no longer protected" });
    }
    if new.expires_at != old.expires_at {
        let at = new.expires_at.map(|time| format!("expires at {}", Point::Time(time)));
        record(at.as_deref().unwrap_or("no longer expires"));
    }
    Ok(())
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
    // A restore in between would have left the change with the backup.
    fleet.store.current_branch(branch)?;
    rollout::now(fleet, branch.id).await
}
