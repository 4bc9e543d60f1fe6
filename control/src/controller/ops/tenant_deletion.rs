//! Deleting, undeleting and purging tenants.
//!
//! Each of those is one transaction, after which loops would do the rest. All hold the lock of the
//! name that the tenant was deleted with, so that nobody takes the name while its computes stop.

use std::collections::BTreeSet;

use flint_control::events::EventKind;
use flint_control::point::{Point, time_of};
use flint_proto::TenantId;
use flint_proto::agent_api::{Name, StopQuery};
use flint_service::{ApiError, ApiResult};
use futures_util::future::join_all;

use super::endpoints;
use crate::actuate::locks::Lock;
use crate::actuate::{Fleet, computes, revocations, routing, stored_branches};
use crate::model::{Deletion, EndpointRow, Subject, TenantRow};
use crate::store::Window;

/// Returns when the tenant's computes have stopped. An agent that is away stops its own when it is back.
pub async fn delete(fleet: &Fleet, name: &Name, now: bool) -> ApiResult<()> {
    let Fleet { store, locks, .. } = fleet;
    let _lock = locks.lock(Lock::Tenant(name.clone())).await?;
    let tenant = match store.find_tenant(name) {
        Err(missing) if store.deleted_tenant(None, name.as_str())?.is_some() => {
            let hint = "but a deleted one, which `flint tenant purge` removes for good";
            return Err(ApiError { message: format!("{missing}, {hint}"), ..missing });
        }
        found => found?,
    };
    let note_last_state = async |row: &EndpointRow| {
        computes::with_latest_settings(fleet, row.branch.clone()).await?;
        ApiResult::Ok(endpoints::count_last_usage(fleet, row).await?)
    };
    let running = store.endpoints(name, Window::ALL)?;
    let running = running.iter().filter(|row| row.should_run && !now);
    join_all(running.map(note_last_state)).await.into_iter().collect::<ApiResult<()>>()?;

    let at = chrono::Utc::now().timestamp_micros();
    let until = at + if now { 0 } else { i64::from(fleet.undelete_seconds) * 1_000_000 };
    let deletion = Deletion { name: name.clone(), at, until };
    store.delete_tenant(&tenant, &deletion)?;
    tracing::info!("deleted tenant {name} ({})", tenant.id);
    let until = Point::Time(time_of(until));
    let message = format!("Tenant \"{name}\" was deleted, and can be undeleted until {until}.");
    fleet.record_event(&tenant, EventKind::Deletion, &message);
    routing::publish(fleet)?;
    revocations::publish(fleet).await?;

    // The agents know the computes by the old name.
    let rows = store.endpoints(&tenant.name_while_deleted(), Window::ALL)?;
    let stops =
        rows.into_iter().map(|row| stop(fleet, EndpointRow { tenant: tenant.clone(), ..row }));
    let stopped = join_all(stops).await.into_iter().collect();
    if now {
        remove(fleet, tenant.id, &deletion, "it was deleted for good")?;
        stored_branches::purge_discarded(fleet).await?;
    }
    stopped
}

async fn stop(fleet: &Fleet, row: EndpointRow) -> ApiResult<()> {
    let _lock = fleet.locks.lock(Lock::Endpoint(row.key())).await?;
    fleet.retries.forget(&row.key());
    let how = StopQuery { forget: true, ..StopQuery::default() };
    let Err(error) = computes::stop(fleet, &row, how).await else { return Ok(()) };
    let later = format!("the tenant is deleted, and {} will stop once its agent can", row.key());
    let error = error.context(later);
    if !fleet.agents.is_away(&row.agent) {
        return Err(error);
    }
    tracing::info!("{error}");
    Ok(())
}

/// Brings the tenant with this id back as `name`, or else the last one that was deleted with that
/// name. Returns when its endpoints take connections.
pub async fn undelete(fleet: &Fleet, name: &Name, id: Option<TenantId>) -> ApiResult<TenantRow> {
    let Fleet { store, locks, .. } = fleet;
    let find = || store.deleted_tenant(id, name.as_str());
    let old_name = |row: &TenantRow| row.deletion.as_ref().map(|it| it.name.clone());
    let names = BTreeSet::from_iter(find()?.iter().filter_map(old_name).chain([name.clone()]));
    let mut held = Vec::new();
    for name in &names {
        held.push(locks.lock(Lock::Tenant(name.clone())).await?);
    }
    let deleted = find()?.filter(|row| old_name(row).is_some_and(|it| names.contains(&it)));
    match (store.tenant(name)?, deleted) {
        // The request is a repetition.
        (Some(live), None) if id.is_none_or(|id| id == live.id) && was_undeleted(fleet, name)? => {}
        (_, None) => return Err(no_such_tenant(id.map_or(name.to_string(), |id| id.to_string()))),
        (Some(_), Some(_)) => {
            return Err(ApiError::conflict(format!(
                "another tenant has the name \"{name}\"; delete that one first, or undelete this one \
                 with another name (--as)"
            )));
        }
        (None, Some(row)) => {
            let renamed = store.undelete_tenant(&row, name)?;
            tracing::info!("undeleted tenant {name} ({})", row.id);
            let mut message = format!("Tenant \"{name}\" was undeleted.");
            for token in renamed {
                message +=
                    &format!(" The token \"{token}\" got its number because its name was taken.");
            }
            fleet.record_event(&row, EventKind::Deletion, &message);
        }
    }
    revocations::publish(fleet).await?;
    let mut rows = store.endpoints(name, Window::ALL)?;
    rows.retain(|row| row.should_run);
    drop(held);
    let mut outcome = Ok(());
    for row in rows {
        let _lock = locks.lock(Lock::Endpoint(row.key())).await?;
        let started = computes::settle(fleet, &row.agent, &row.key(), true).await;
        let later = format!("the tenant is back, and {} will start once it can", row.key());
        outcome = outcome.and(started.map_err(|error| error.context(later)));
    }
    outcome.and(store.find_tenant(name))
}

fn was_undeleted(fleet: &Fleet, name: &Name) -> anyhow::Result<bool> {
    Ok(fleet.store.last_event(name, EventKind::Deletion)?.is_some())
}

fn no_such_tenant(name: impl std::fmt::Display) -> ApiError {
    ApiError::not_found(format!("there is no deleted tenant \"{name}\""))
}

/// If storage is away, the data is removed when it is back.
pub async fn purge(fleet: &Fleet, id: TenantId) -> ApiResult<()> {
    let deletion = fleet.store.deleted_tenant(Some(id), "")?.and_then(|row| row.deletion);
    let deletion = deletion.ok_or_else(|| no_such_tenant(id))?;
    let _lock = fleet.locks.lock(Lock::Tenant(deletion.name.clone())).await?;
    if !remove(fleet, id, &deletion, "that was asked for")? {
        return Err(no_such_tenant(id));
    }
    Ok(stored_branches::purge_discarded(fleet).await?)
}

/// Removes the tenant's rows, or returns false if it has been undeleted since `deletion`.
pub fn remove(fleet: &Fleet, id: TenantId, deletion: &Deletion, cause: &str) -> ApiResult<bool> {
    let is_same = |row: &TenantRow| row.deletion.as_ref().is_some_and(|it| it.at == deletion.at);
    let Some(row) = fleet.store.deleted_tenant(Some(id), "")?.filter(is_same) else {
        return Ok(false);
    };
    fleet.store.remove_tenant(&row.name)?;
    let message = format!("Tenant \"{}\" ({id}) was purged, because {cause}.", deletion.name);
    tracing::info!("purged tenant {} ({id})", deletion.name);
    // The tenant's own events have gone with it.
    fleet.record_event(Subject::NODE, EventKind::Deletion, &message);
    Ok(true)
}
