//! Creating and deleting branches.
//!
//! A new branch is one row: a name for its parent as of an LSN, which retention then keeps.
//! Storage hears of it when it first gets a primary or a replica.

use flint_control::api::{Branch, BranchUrls, CreateBranch, MAIN_BRANCH, Moment};
use flint_control::point::time_of;
use flint_proto::BranchId;
use flint_proto::agent_api::{Name, Role};
use flint_proto::pageserver_api::Position;
use flint_proto::safekeeper_api;
use flint_service::{ApiError, Grant, tls};

use crate::storage::{self, call_any};
use crate::store::{BranchRow, Stage};
use crate::{Controller, describe, points, settings, tenants};

const NAMES_SHOWN_MAX: usize = 5;

pub fn main_name() -> Name {
    MAIN_BRANCH.parse().expect("a valid name")
}

pub fn find(controller: &Controller, tenant: &Name, name: &Name) -> Result<BranchRow, ApiError> {
    tenants::find(controller, tenant)?;
    controller.store.branch(tenant, name)?.ok_or_else(|| {
        ApiError::not_found(format!("there is no branch \"{name}\" in tenant \"{tenant}\""))
    })
}

pub fn gone() -> ApiError {
    ApiError::not_found("the branch has just been deleted")
}

pub fn describe(controller: &Controller, row: BranchRow) -> Branch {
    let moment = |at: Position| Moment { lsn: at.lsn, time: time_of(at.time) };
    Branch {
        held_by: controller.holds.on(&row),
        name: row.name,
        id: row.id,
        parent: row.parent,
        origin: moment(row.origin),
        history_start: moment(row.start),
        replicas: row.replicas.unwrap_or_default(),
        settings: row.settings.values(),
    }
}

/// Safe to repeat: the same request finds the branch that it made.
pub async fn create(
    controller: &Controller,
    tenant: &Name,
    name: &Name,
    CreateBranch { from, at }: CreateBranch,
) -> Result<BranchRow, ApiError> {
    let _claim = controller.changing_tenant.claim(tenant).await?;
    let from = from.unwrap_or_else(main_name);
    if let Some(old) = controller.store.branch(tenant, name)? {
        let is_same = old.parent.as_ref() == Some(&from) && old.asked_at == at;
        let other =
            || ApiError::conflict(format!("branch \"{name}\" exists already, from another point"));
        return is_same.then_some(old).ok_or_else(other);
    }
    let _pin = controller.pins.pin(tenant);
    let parent = settings::current(controller, find(controller, tenant, &from)?).await?;
    // A new password is recorded after its commit.
    let _password_claim = controller.changing_password.claim(&parent.id).await?;
    let origin = points::resolve(controller, &parent, at.as_deref()).await?;
    let password = controller.store.password(parent.id, Some(origin.lsn))?.ok_or_else(gone)?;
    let row = BranchRow {
        name: name.clone(),
        id: BranchId::random(),
        parent: Some(from),
        base: Some(parent.stored_at(origin.lsn)),
        asked_at: at,
        stage: Stage::Dormant,
        origin,
        start: origin,
        replicas: None,
        epoch: 0,
        stock_reader_seen: None,
        settings: parent.settings.clone().rebased(origin.lsn),
        ..parent
    };
    controller.store.add_branch(&row, &password)?;
    tracing::info!("created branch {name} ({}) of tenant {tenant} at {}", row.id, origin.lsn);
    Ok(row)
}

/// Gives the branch WAL of its own, which begins with its base's last segment. Safe to repeat.
pub async fn wake(controller: &Controller, branch: &BranchRow) -> Result<(), ApiError> {
    let Some(base) = branch.base.filter(|_| branch.stage != Stage::Awake) else { return Ok(()) };
    let Controller { client, storage, store, .. } = controller;
    let _claim = controller.filling_storage.claim(&branch.tenant_id).await?;
    if store.branch_by_id(branch.id)?.is_some_and(|now| now.stage == Stage::Awake) {
        return Ok(());
    }
    store.raise_stage(branch.id, Stage::Waking)?.then_some(()).ok_or_else(gone)?;

    let Position { system_id, lsn, last_record, .. } = branch.origin;
    let wal = storage::wal(controller, base, lsn.segment_start()..lsn).await?;
    let tenant = branch.tenant_id;
    let origin = safekeeper_api::CreateBranch { tenant, system_id, last_record, start_lsn: lsn };
    storage::create_wal(controller, branch.id, &origin, wal).await?;
    // The background loop tells the other page servers.
    let (path, body) = (storage::path_of(branch), storage::attachment(controller, branch, false));
    let attach = |server: &str| client.put(server, &path).json(&body).timeout(storage::LONG_CALL);
    call_any("attach the branch", &storage.pageserver_http, attach).await?;
    store.raise_stage(branch.id, Stage::Awake)?.then_some(()).ok_or_else(gone)
}

/// If storage is away, its data goes when that is back.
pub async fn delete(controller: &Controller, tenant: &Name, name: &Name) -> Result<(), ApiError> {
    let _claim = controller.changing_tenant.claim(tenant).await?;
    let branch = find(controller, tenant, name)?;
    if branch.parent.is_none() {
        return Err(ApiError::conflict(format!("branch \"{name}\" goes only with its tenant")));
    }
    let refuse = |kind: &str, names: Vec<Name>| {
        let names: Vec<_> = names.iter().take(NAMES_SHOWN_MAX).map(Name::as_str).collect();
        let names = names.join(", ");
        Err(ApiError::conflict(format!("branch \"{name}\" has {kind}; delete them first: {names}")))
    };
    let children = controller.store.children(&branch)?;
    if !children.is_empty() {
        return refuse("branches", children.into_iter().map(|child| child.name).collect());
    }
    if !controller.store.remove_branch(branch.id)? {
        let endpoints = controller.store.endpoints_on(branch.id)?;
        return refuse("endpoints", endpoints.into_iter().map(|row| row.name).collect());
    }
    tracing::info!("deleted branch {name} ({}) of tenant {tenant}", branch.id);
    tenants::purge_discarded(controller).await;
    Ok(())
}

pub async fn urls(controller: &Controller, branch: &BranchRow) -> Result<BranchUrls, ApiError> {
    let mut rows = controller.store.endpoints_on(branch.id)?;
    // With no endpoint, the URL for its WAL is all that the caller can be after.
    rows.retain(|row| row.role != Role::Reader);
    if rows.is_empty() {
        wake(controller, branch).await?;
    }
    let hosts = controller.storage.safekeeper_replication.join(",");
    let token = controller.storage_token.for_tenant(branch.tenant_id, Grant::ReadWal);
    let mut wal = describe::url(&branch.id.to_string(), token.expose(), &hosts);
    // Or a safekeeper that is frozen would keep its client from trying the next.
    wal += "?connect_timeout=10";
    if tls::services().is_some() {
        wal += "&sslmode=require";
    }

    rows.sort_by_key(|row| (!row.should_run, row.role != Role::Primary));
    let hosts: Vec<_> = rows.iter().map(|row| describe::address(controller, row)).collect();
    let password = controller.store.password(branch.id, None)?.ok_or_else(gone)?;
    let guard = match rows.iter().any(|row| row.port_is_reused) {
        true => format!("&{}", describe::branch_option(branch.id)),
        false => String::new(),
    };
    let url = |options: &str| {
        let start = describe::url("postgres", &password, &hosts.join(","));
        (!rows.is_empty()).then(|| {
            format!("{start}/postgres?connect_timeout=3&target_session_attrs={options}{guard}")
        })
    };
    let (write, read) = (url("primary"), url("prefer-standby&load_balance_hosts=random"));
    Ok(BranchUrls { wal, write, read })
}
