//! Creating, importing, changing and deleting tenants.
//!
//! A tenant's row is the commit point. Before it is written and after it is removed, the
//! tenant's branches are listed as discarded, and whatever storage has of them is purged.

use std::io::Cursor;

use anyhow::Context;
use flint_control::api::{ChangeTenant, Drain, Import};
use flint_proto::agent_api::{Name, Settings};
use flint_proto::{BranchId, TenantId};
use flint_service::{ApiError, ApiResult, Token};
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncRead, AsyncReadExt};
use tokio_util::sync::CancellationToken;

use super::endpoints::{self, Owner};
use crate::actuate::locks::Lock;
use crate::actuate::{Fleet, computes, stored_branches};
use crate::clients::{Initdb, first_state};
use crate::model::{BranchRow, Policy, TenantRow, settings};
use crate::store::Window;

const HOST_RULES_MAX: usize = 256;

/// Returns when the tenant exists. Safe to repeat.
pub async fn create(fleet: &Fleet, initdb: Initdb, name: &Name) -> ApiResult<TenantRow> {
    let _lock = fleet.locks.lock(Lock::Tenant(name.clone())).await?;
    if let Some(tenant) = fleet.store.tenant(name)? {
        return Ok(tenant);
    }
    let password = Token::random();
    let import = Import { password: password.expose().into(), settings: Settings::new() };
    let tar = tokio::task::spawn_blocking(move || initdb.run(password.expose()));
    let tar = tar.await.context("initdb was interrupted")??;
    make(fleet, name, import, Cursor::new(tar), &CancellationToken::new()).await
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
    let import = serde_json::from_slice(&line).map_err(|error| {
        ApiError::bad_request(format!("the JSON on the body's first line is wrong: {error}"))
    })?;
    make(fleet, name, import, body, client_gone).await
}

async fn make(
    fleet: &Fleet,
    name: &Name,
    Import { password, settings }: Import,
    tar: impl AsyncRead + Send + Unpin + 'static,
    abandoned: &CancellationToken,
) -> ApiResult<TenantRow> {
    let (id, main) = (TenantId::random(), BranchId::random());
    let _lock = fleet.locks.lock(Lock::Storage(id)).await?;
    fleet.store.discard_root(id, main)?;
    let origin = first_state::store(&fleet.storage, id, main, tar).await?;
    if abandoned.is_cancelled() {
        return Err(ApiError::conflict("the import was interrupted"));
    }
    let tenant = TenantRow { name: name.clone(), id, policy: Policy::default() };
    let mut branch = BranchRow::root(&tenant, main, origin);
    let settings = settings.into_iter().map(|(name, value)| (name, Some(value)));
    branch.settings.change(&settings.collect(), origin.lsn);
    fleet.store.add_tenant(&tenant, &branch, &password)?;
    tracing::info!("created tenant {name} ({id}) with branch {main}");
    Ok(tenant)
}

/// Returns when the tenant's running endpoints have the new host rules.
pub async fn change(fleet: &Fleet, name: &Name, change: ChangeTenant) -> ApiResult<TenantRow> {
    let _lock = fleet.locks.lock(Lock::Tenant(name.clone())).await?;
    let mut tenant = fleet.store.find_tenant(name)?;
    let (policy, has_rules) = (&mut tenant.policy, change.host_rules.is_some());
    policy.history_seconds = change.history_seconds.unwrap_or(policy.history_seconds);
    policy.replica_lease_seconds =
        change.replica_lease_seconds.unwrap_or(policy.replica_lease_seconds);
    if let Some(rules) = change.host_rules {
        if rules.len() > HOST_RULES_MAX {
            let message = format!("a tenant has up to {HOST_RULES_MAX} host rules");
            return Err(ApiError::bad_request(message));
        }
        rules.iter().try_for_each(|rule| rule.line().map(drop)).map_err(ApiError::bad_request)?;
        policy.host_rules = rules;
    }
    fleet.store.set_policy(&tenant)?;

    let (active, mut outcome) = (fleet.store.active()?, Ok(tenant));
    for row in active.endpoints_of(name).iter().filter(|row| has_rules && row.should_run) {
        let _lock = fleet.locks.lock(Lock::Endpoint(row.key())).await?;
        if let Err(error) = computes::settle(fleet, &row.agent, &row.key(), false).await {
            let later = format!("endpoint \"{}\" will get the rules once it can", row.name);
            outcome = Err(error.context(later));
        }
    }
    outcome
}

/// Deletes the tenant's endpoints too. If storage is away, the data is removed when it is back.
pub async fn delete(fleet: &Fleet, name: &Name) -> ApiResult<()> {
    let Fleet { store, locks, .. } = fleet;
    let _lock = locks.lock(Lock::Tenant(name.clone())).await?;
    let tenant = store.find_tenant(name)?;
    for branch in store.branches(name, Window::ALL)?.iter().filter(|it| it.replicas.is_some()) {
        let _lock = locks.lock(Lock::Replicas(branch.id)).await?;
        store.set_replicas(branch.id, None)?;
    }
    for row in store.endpoints(name, Window::ALL)? {
        endpoints::delete(fleet, &row.key(), Drain { drain_seconds: Some(0) }, Owner::User).await?;
    }
    if !store.remove_tenant(name)? {
        return Err(ApiError::conflict(format!("tenant \"{name}\" has just got a new endpoint")));
    }
    tracing::info!("deleted tenant {name} ({})", tenant.id);
    Ok(stored_branches::purge_discarded(fleet).await?)
}
