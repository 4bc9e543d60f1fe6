//! Making a running replica its branch's primary.
//!
//! Unlike a start, a promotion is recorded before it is tried, because it cannot be taken back
//! without ending the replica's sessions. After a crash the background loop finishes it.

use flint_control::api::Endpoint;
use flint_proto::agent_api::{ComputeKey, ComputeState, Role, StartOutcome, StopQuery};
use flint_service::ApiError;

use crate::store::EndpointRow;
use crate::{Controller, describe, endpoints, storage};

#[derive(Clone, Copy)]
pub enum OldPrimary<'a> {
    /// Whichever it is, it is stopped.
    Stopped,
    /// This one cannot be reached. It is to come back as a replica.
    Lost(&'a ComputeKey),
}

pub async fn promote(
    controller: &Controller,
    key: &ComputeKey,
    fate: OldPrimary<'_>,
) -> Result<Endpoint, ApiError> {
    let Controller { agents, store, changing_endpoint, .. } = controller;
    let _claim = changing_endpoint.claim(key).await?;
    let mut row = endpoints::find(controller, key)?;
    if row.role == Role::Reader {
        let message = format!(
            "endpoint \"{}\" is a reader; to write from its LSN, make a branch there",
            row.name
        );
        return Err(ApiError::conflict(message));
    }
    // Both before the old primary is touched.
    let compute = agents.status(&row.agent, key).await?;
    let Some(compute) = compute.filter(|it| row.should_run && it.state == ComputeState::Running)
    else {
        let message = format!("endpoint \"{}\" is not running; start it first", row.name);
        return Err(ApiError::conflict(message));
    };
    storage::epoch(controller, row.branch.id).await?;

    let primary = || -> anyhow::Result<_> {
        let name = store.primary_of(row.branch.id)?.filter(|name| *name != row.name);
        Ok(name.map(|endpoint| ComputeKey { tenant: key.tenant.clone(), endpoint }))
    };
    let old = primary()?;
    let _old_claim = match (&old, fate) {
        (Some(old), OldPrimary::Stopped) => Some(changing_endpoint.claim(old).await?),
        // After a wait it may have been mended.
        (Some(old), OldPrimary::Lost(_)) => Some(
            changing_endpoint.try_claim(old).ok_or(ApiError::conflict("it is being changed"))?,
        ),
        (None, _) => None,
    };
    let _primary_claim = controller.starting_primary.claim(&row.branch.id).await?;
    if primary()? != old || matches!(fate, OldPrimary::Lost(lost) if old.as_ref() != Some(lost)) {
        return Err(ApiError::conflict("the branch's primary has just changed"));
    }

    let mut changed = Vec::new();
    if let Some(old) = &old {
        let old = endpoints::find(controller, old)?;
        changed.push(match fate {
            OldPrimary::Stopped => EndpointRow { should_run: false, stop_cause: None, ..old },
            OldPrimary::Lost(_) => EndpointRow { role: Role::Replica, ..old },
        });
    }
    // Its settings can have changed while we waited for the old primary.
    row.branch = endpoints::find(controller, key)?.branch;
    (row.role, row.managed) = (Role::Primary, false);
    changed.push(row.clone());
    store.save_endpoints(&changed)?;

    // Its replay may be waiting for a query, and a fresh start does not. Its sessions are the price.
    let is_current = compute.report.and_then(|it| it.lag).is_some_and(|lag| lag.bytes == 0);
    let outcome = match fate {
        OldPrimary::Lost(_) if !is_current => endpoints::run(controller, &row).await,
        _ => finish(controller, &row).await,
    };
    let outcome = outcome.map_err(|error| {
        let message = format!("endpoint \"{}\" will be promoted once it can: {error}", row.name);
        ApiError { message, ..error }
    })?;
    describe::started(controller, &row, outcome)
}

/// Carries out a promotion that is recorded. The caller has claimed the endpoint.
pub async fn finish(controller: &Controller, row: &EndpointRow) -> Result<StartOutcome, ApiError> {
    let Controller { agents, store, .. } = controller;
    let handing_over = StopQuery { has_successor: true, ..StopQuery::default() };
    // A clean stop keeps asynchronous commits. Without one, the new epoch still fences it.
    for old in store.endpoints(Some(&row.tenant.name))? {
        if old.branch.id == row.branch.id
            && old.role == Role::Primary
            && !old.should_run
            && let Err(error) = agents.stop(&old.agent, &old.key(), handing_over).await
        {
            tracing::info!(
                "promoting {} although {} has not stopped: {error}",
                row.key(),
                old.key()
            );
        }
    }
    let how = endpoints::start_query(controller, row).await?;
    let outcome =
        agents.promote(&row.agent, &row.key(), &endpoints::spec(controller, row), how).await?;
    endpoints::note_outcome(controller, row, &outcome)?;
    Ok(outcome)
}
