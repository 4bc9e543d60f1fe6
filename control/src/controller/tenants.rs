//! Creating, importing, changing and deleting tenants.
//!
//! A tenant's row is the commit point. Before it is written and after it is removed, the
//! tenant's branches are listed as discarded, and whatever storage has of them is purged.

use std::io::Cursor;

use anyhow::Context;
use axum::body::Body;
use flint_control::api::{ChangeTenant, Drain, Import, Tenant};
use flint_proto::agent_api::{Name, Settings};
use flint_proto::settings::BranchSettings;
use flint_proto::{BranchId, TenantId};
use flint_service::{ApiError, Token, tar};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt};
use tokio_util::io::StreamReader;
use tokio_util::sync::CancellationToken;

use crate::endpoints::{self, Owner};
use crate::store::{BranchRow, Policy, Stage, TenantRow, Window};
use crate::{Controller, branches, first_state, reconcile, storage};

const HOST_RULES_MAX: usize = 256;

pub fn find(controller: &Controller, name: &Name) -> Result<TenantRow, ApiError> {
    let missing = || ApiError::not_found(format!("there is no tenant \"{name}\""));
    controller.store.tenant(name)?.ok_or_else(missing)
}

pub fn describe(TenantRow { name, id, policy, .. }: TenantRow) -> Tenant {
    let Policy { history_seconds, replica_lease_seconds, host_rules } = policy;
    Tenant { name, id, history_seconds, replica_lease_seconds, host_rules }
}

/// Returns when the tenant exists. Safe to repeat.
pub async fn create(controller: &Controller, name: &Name) -> Result<TenantRow, ApiError> {
    let _claim = controller.changing_tenant.claim(name).await?;
    if let Some(tenant) = controller.store.tenant(name)? {
        return Ok(tenant);
    }
    let password = Token::random().expose().to_owned();
    let (initdb, for_initdb) = (controller.initdb.clone(), password.clone());
    let tar = tokio::task::spawn_blocking(move || initdb.run(&for_initdb));
    let tar = tar.await.context("initdb was interrupted")??;
    let import = Import { password, settings: Settings::new() };
    make(controller, name, import, Cursor::new(tar), &CancellationToken::new()).await
}

pub async fn import(
    controller: &Controller,
    name: &Name,
    body: Body,
    client_gone: &CancellationToken,
) -> Result<TenantRow, ApiError> {
    let _claim = controller.changing_tenant.claim(name).await?;
    if controller.store.tenant(name)?.is_some() {
        return Err(ApiError::conflict(format!("tenant \"{name}\" exists already")));
    }
    let (mut body, mut line) = (StreamReader::new(tar::received(body)), Vec::new());
    let mut first_line = (&mut body).take(crate::settings::BYTES_MAX as u64);
    first_line.read_until(b'\n', &mut line).await.map_err(ApiError::bad_request)?;
    let import = serde_json::from_slice(&line).map_err(|error| {
        ApiError::bad_request(format!("the JSON on the body's first line is wrong: {error}"))
    })?;
    make(controller, name, import, body, client_gone).await
}

async fn make(
    controller: &Controller,
    name: &Name,
    Import { password, settings }: Import,
    tar: impl AsyncRead + Send + Unpin + 'static,
    abandoned: &CancellationToken,
) -> Result<TenantRow, ApiError> {
    let (id, main) = (TenantId::random(), BranchId::random());
    let _claim = controller.filling_storage.claim(&id).await?;
    controller.store.discard_root(id, main)?;
    let origin = first_state::store(controller, id, main, tar).await?;
    if abandoned.is_cancelled() {
        return Err(ApiError::conflict("the import was interrupted"));
    }
    let tenant = TenantRow { name: name.clone(), id, policy: Policy::default() };
    let mut branch_settings = BranchSettings::default();
    let settings = settings.into_iter().map(|(name, value)| (name, Some(value)));
    branch_settings.change(&settings.collect(), origin.lsn);
    let branch = BranchRow {
        tenant: name.clone(),
        tenant_id: id,
        name: branches::main_name(),
        id: main,
        parent: None,
        base: None,
        asked_at: None,
        stage: Stage::Awake,
        origin,
        start: origin,
        replicas: None,
        epoch: 0,
        stock_reader_seen: None,
        settings: branch_settings,
    };
    controller.store.add_tenant(&tenant, &branch, &password)?;
    tracing::info!("created tenant {name} ({id}) with branch {main}");
    Ok(tenant)
}

/// Returns when its running endpoints have the new host rules.
pub async fn change(
    controller: &Controller,
    name: &Name,
    change: ChangeTenant,
) -> Result<TenantRow, ApiError> {
    let _claim = controller.changing_tenant.claim(name).await?;
    let mut tenant = find(controller, name)?;
    let (policy, has_rules) = (&mut tenant.policy, change.host_rules.is_some());
    policy.history_seconds = change.history_seconds.unwrap_or(policy.history_seconds);
    policy.replica_lease_seconds =
        change.replica_lease_seconds.unwrap_or(policy.replica_lease_seconds);
    if let Some(rules) = change.host_rules {
        if rules.len() > HOST_RULES_MAX {
            return Err(ApiError::bad_request(format!(
                "a tenant has up to {HOST_RULES_MAX} host rules"
            )));
        }
        rules.iter().try_for_each(|rule| rule.line().map(drop)).map_err(ApiError::bad_request)?;
        policy.host_rules = rules;
    }
    controller.store.set_policy(&tenant)?;

    let mut outcome = Ok(());
    for row in
        controller.store.endpoints(Some(name))?.iter().filter(|row| has_rules && row.should_run)
    {
        let _claim = controller.changing_endpoint.claim(&row.key()).await?;
        if let Err(error) = reconcile::settle(controller, &row.agent, &row.key(), false).await {
            let message =
                format!("endpoint \"{}\" will get the rules once it can: {error}", row.name);
            outcome = Err(ApiError { message, ..error });
        }
    }
    outcome.map(|()| tenant)
}

/// Deletes the tenant's endpoints too. If storage is away, its data goes when that is back.
pub async fn delete(controller: &Controller, name: &Name) -> Result<(), ApiError> {
    let _claim = controller.changing_tenant.claim(name).await?;
    let tenant = find(controller, name)?;
    for branch in
        controller.store.branches(name, Window::ALL)?.iter().filter(|it| it.replicas.is_some())
    {
        let _claim = controller.changing_replicas.claim(&branch.id).await?;
        controller.store.set_replicas(branch.id, None)?;
    }
    for endpoint in controller.store.endpoints(Some(name))? {
        endpoints::delete(
            controller,
            &endpoint.key(),
            Drain { drain_seconds: Some(0) },
            Owner::User,
        )
        .await?;
    }
    if !controller.store.remove_tenant(name)? {
        return Err(ApiError::conflict(format!("tenant \"{name}\" has just got a new endpoint")));
    }
    tracing::info!("deleted tenant {name} ({})", tenant.id);
    purge_discarded(controller).await;
    Ok(())
}

pub async fn purge_discarded(controller: &Controller) {
    let mut stuck = Vec::new();
    // The other background loop reports a failing database.
    for branch in controller.store.discarded().unwrap_or_default() {
        // A parent waits for its children, which are before it.
        let claim = controller.filling_storage.try_claim(&branch.tenant);
        let Some(_claim) = claim.filter(|_| !stuck.contains(&branch.tenant)) else {
            stuck.push(branch.tenant);
            continue;
        };
        let purge = async {
            // The tenant may have been completed since the list was read.
            if controller.store.discarded()?.contains(&branch) {
                storage::purge(controller, branch).await?;
                controller.store.note_purged(branch.branch)?;
            }
            Ok::<_, ApiError>(())
        };
        if let Err(error) = purge.await {
            tracing::info!("branch {} stays in storage for now: {error}", branch.branch);
            stuck.push(branch.tenant);
        }
    }
}
