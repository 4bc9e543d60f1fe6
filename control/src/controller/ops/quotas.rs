//! How much a tenant's tokens may make. An admin token passes every check here.

use flint_control::size;
use flint_proto::agent_api::Name;
use flint_proto::settings::SettingChanges;
use flint_service::ApiResult;
use tokio::sync::OwnedSemaphorePermit;

use crate::actuate::Fleet;
use crate::model::settings::{SLOT_WAL, slot_bytes};
use crate::model::{Access, BranchRow, over_limit};

const BRANCHES_DEFAULT: u32 = 1000;
const ENDPOINTS_DEFAULT: u32 = 100;
/// The controller keeps each password that a branch's history or one of its readers needs.
const PASSWORDS_MAX: u32 = 1000;

fn refuse<T>(tenant: &Name, limit: u32, kind: &str) -> ApiResult<T> {
    Err(over_limit(format!(
        "tenant \"{tenant}\" has a limit of {limit} {kind}; delete some, or have an admin raise it \
         with `flint tenant set --{kind}-max`"
    )))
}

/// Deleted branches count for as long as others have their pages, which bounds how deep a read goes.
/// The caller holds the tenant's lock until the branch is recorded.
pub fn check_new_branch(fleet: &Fleet, access: &Access, tenant: &Name) -> ApiResult<()> {
    let limit = fleet.store.find_tenant(tenant)?.policy.limits.branches.unwrap_or(BRANCHES_DEFAULT);
    match access.is_admin() || fleet.store.count_branches_of(tenant)? < limit {
        true => Ok(()),
        false => refuse(tenant, limit, "branches"),
    }
}

/// Reserves room for more endpoints. The caller keeps the result until they are recorded.
pub fn reserve_endpoints(
    fleet: &Fleet,
    access: &Access,
    tenant: &Name,
    count: u32,
) -> ApiResult<Option<OwnedSemaphorePermit>> {
    if access.is_admin() || count == 0 {
        return Ok(None);
    }
    // Even a short range of ports must leave some for the other tenants.
    let default = ENDPOINTS_DEFAULT.min(fleet.endpoint_ports.len().div_ceil(2) as u32);
    let limit = fleet.store.find_tenant(tenant)?.policy.limits.endpoints.unwrap_or(default);
    let permit = fleet.new_endpoints.of(tenant).try_acquire_many_owned(count).ok();
    // In this order, an endpoint that is recorded meanwhile is counted at least once.
    let reserved = fleet.new_endpoints.taken_by(tenant) as u32;
    match permit.is_some() && reserved + fleet.store.count_endpoints(tenant)? <= limit {
        true => Ok(permit),
        false => refuse(tenant, limit, "endpoints"),
    }
}

/// Refuses a `max_slot_wal_keep_size` that retention would not honour. An admin's raises the limit.
pub fn check_settings(
    fleet: &Fleet,
    access: &Access,
    tenant: &Name,
    changes: &SettingChanges,
) -> ApiResult<()> {
    let values = changes.iter().filter(|(name, _)| name.eq_ignore_ascii_case(SLOT_WAL));
    let Some(wanted) = values.filter_map(|(_, value)| slot_bytes(value.as_ref()?)).max() else {
        return Ok(());
    };
    let updated = fleet.store.update_policy(tenant, |mut policy| match policy.slot_wal_bytes() {
        limit if wanted <= limit => Ok(policy),
        limit if !access.is_admin() => Err(over_limit(format!(
            "the tenant's {SLOT_WAL} has a limit of {}; an admin can raise it with \
             `flint tenant set --slot-wal`",
            size::format(limit)
        ))),
        _ => {
            policy.granted.slot_wal_bytes = wanted;
            Ok(policy)
        }
    });
    updated.map(drop)
}

pub fn check_new_password(fleet: &Fleet, access: &Access, branch: &BranchRow) -> ApiResult<()> {
    let readers = fleet.store.readers(&branch.tenant)?.into_iter();
    let readers = readers.filter(|(_, id, _)| *id == branch.id).map(|(.., lsn)| lsn);
    let kept = fleet.store.prune_passwords(branch.id, readers.fold(branch.start.lsn, Ord::min))?;
    match access.is_admin() || kept < PASSWORDS_MAX {
        true => Ok(()),
        false => Err(over_limit(format!(
            "a branch's history has a limit of {PASSWORDS_MAX} changes of the superuser's password"
        ))),
    }
}
