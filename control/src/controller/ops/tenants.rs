//! Creating, importing and changing tenants.
//!
//! A tenant's row is the commit point. Before it is written and after it is removed, the
//! tenant's branches are listed as discarded, and whatever storage has of them is purged.

use flint_control::api::{ChangeTenant, Import};
use flint_proto::agent_api::{Name, Settings};
use flint_proto::pageserver_api::Position;
use flint_proto::{BranchId, TenantId};
use flint_service::{ApiError, ApiResult, Token};
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt};
use tokio::task::block_in_place;
use tokio_util::sync::CancellationToken;

use super::{endpoints, following, placement};
use crate::actuate::Fleet;
use crate::actuate::locks::Lock;
use crate::clients::first_state;
use crate::model::{Access, BranchRow, OwnPassword, Policy, Source, TenantRow, settings};

/// Returns when the tenant exists. Safe to repeat.
pub async fn create(fleet: &Fleet, name: &Name) -> ApiResult<TenantRow> {
    let _lock = fleet.locks.lock(Lock::Tenant(name.clone())).await?;
    if let Some(tenant) = fleet.store.tenant(name)? {
        return Ok(tenant);
    }
    let import = Import {
        password: Token::random().expose(),
        settings: Settings::new(),
        host_rules: Vec::new(),
        follow: None,
    };
    // The template has no password, so the branch's first primary stores this one.
    let own_password = Some(block_in_place(|| OwnPassword::new(&import.password)));
    let store = |id, main| first_state::create(&fleet.storage, &fleet.initdb, id, main);
    make(fleet, name, (import, own_password), store, &CancellationToken::new()).await
}

pub async fn import(
    fleet: &Fleet,
    name: &Name,
    mut body: impl AsyncBufRead + Send + Unpin + 'static,
    client_gone: &CancellationToken,
) -> ApiResult<TenantRow> {
    let _lock = fleet.locks.lock(Lock::Tenant(name.clone())).await?;
    if fleet.store.tenant(name)?.is_some() {
        return Err(ApiError::conflict(format!("tenant \"{name}\" exists already")));
    }
    let (mut first_line, mut line) = ((&mut body).take(settings::BYTES_MAX as u64), Vec::new());
    first_line.read_until(b'\n', &mut line).await.map_err(ApiError::bad_request)?;
    let import: Import = serde_json::from_slice(&line).map_err(|error| {
        ApiError::bad_request(format!("the JSON on the body's first line is wrong: {error}"))
    })?;
    // Nothing can be stored in the catalog of a branch that follows a primary.
    let own_password =
        import.follow.is_some().then(|| block_in_place(|| OwnPassword::new(&import.password)));
    let store = |id, main| first_state::import(&fleet.storage, id, main, body);
    make(fleet, name, (import, own_password), store, client_gone).await
}

async fn make<F: Future<Output = ApiResult<Position>>>(
    fleet: &Fleet,
    name: &Name,
    (Import { password, settings, host_rules, follow }, own_password): (
        Import,
        Option<OwnPassword>,
    ),
    store: impl FnOnce(TenantId, BranchId) -> F,
    abandoned: &CancellationToken,
) -> ApiResult<TenantRow> {
    let rules = ChangeTenant { host_rules: Some(host_rules), ..ChangeTenant::default() };
    let policy = Policy::default().changed(rules, true)?;
    let (id, main) = (TenantId::random(), BranchId::random());
    let _lock = fleet.locks.lock(Lock::Storage(id)).await?;
    fleet.store.discard_root(id, main)?;
    placement::place_new(fleet, id, main).await?;
    let mut origin = store(id, main).await?;
    let mut _slot = None;
    if let Some(follow) = &follow {
        let begun =
            abandoned.run_until_cancelled(following::begin(fleet, (id, main), origin, follow));
        if let Some((start, guard)) = begun.await.transpose()? {
            (origin, _slot) = (start, Some(guard));
        }
    }
    if abandoned.is_cancelled() {
        return Err(ApiError::conflict("the import was interrupted"));
    }
    let tenant = TenantRow { name: name.clone(), id, policy, deletion: None };
    let mut branch = BranchRow { own_password, ..BranchRow::root(&tenant, main, origin) };
    let settings = settings.into_iter().map(|(name, value)| (name, Some(value)));
    branch.settings.change(&settings.collect(), origin.lsn);
    branch.source = follow.map(|it| Source {
        address: it.login.address,
        copied_at: it.copied_at,
        reopening: None,
    });
    fleet.store.add_tenant(&tenant, &branch, &password)?;
    tracing::info!("created tenant {name} ({id}) with branch {main}");
    Ok(tenant)
}

/// Returns when the tenant's running endpoints have the new host rules and limits.
pub async fn change(
    fleet: &Fleet,
    access: &Access,
    name: &Name,
    change: ChangeTenant,
) -> ApiResult<TenantRow> {
    let (has_rules, has_limits) = (change.host_rules.is_some(), !change.limits.is_empty());
    let has_storage_limit = change.limits.contains_key("storage_bytes");
    let has_copies = change.limits.contains_key("copies");
    // This takes no lock before it is recorded, so the tenant's own requests cannot hold it up.
    let tenant = fleet.store.update_policy(name, |old| old.changed(change, access.is_admin()))?;
    if has_storage_limit {
        fleet.meter.refresh().await;
    }
    if has_copies {
        placement::repair(fleet, &tenant).await?;
    }
    if has_rules || has_limits {
        let (active, change) = (fleet.store.active()?, if has_rules { "rules" } else { "limits" });
        endpoints::update_running(fleet, active.endpoints_of(name), change).await?;
    }
    Ok(tenant)
}
