//! Keeping a number of replicas on a branch.

use std::time::Duration;

use axum::http::StatusCode;
use flint_control::api::{Drain, Replicas, StartEndpoint};
use flint_control::events::EventKind;
use flint_proto::agent_api::{ComputeKey, Name};
use flint_proto::setting_rules::refuse_reserved;
use flint_service::{ApiError, ApiResult};

use super::endpoints::{self, Owner};
use super::{quotas, suspension};
use crate::actuate::locks::Lock;
use crate::actuate::{Fleet, routing};
use crate::model::settings::in_lower_case;
use crate::model::{Access, BranchRow, EndpointRow};
use crate::plan::placement::{Step, next_step};

const COUNT_MAX: u32 = 64;
const SESSIONS_WAIT: Duration = Duration::from_millis(1500);
const TARGET_LOAD_MIN: f64 = 0.1;

/// Returns when the replicas take queries. The number is recorded only then, so a failure changes
/// nothing for good.
pub async fn set(
    fleet: &Fleet,
    access: &Access,
    branch: &BranchRow,
    wanted: Replicas,
) -> ApiResult<Replicas> {
    if wanted.count.max(wanted.most()) > COUNT_MAX {
        return Err(ApiError::bad_request(format!("a branch can keep up to {COUNT_MAX} replicas")));
    }
    if wanted.most() < wanted.count {
        return Err(ApiError::bad_request("the maximum number of replicas is below the minimum"));
    }
    if wanted.target_load.is_some_and(|load| load < TARGET_LOAD_MIN || wanted.max.is_none()) {
        let message = format!("a target load needs a maximum, and is at least {TARGET_LOAD_MIN}");
        return Err(ApiError::bad_request(message));
    }
    let wanted = Replicas { settings: in_lower_case(wanted.settings).collect(), ..wanted };
    refuse_reserved(&wanted.settings).map_err(ApiError::bad_request)?;
    let _lock = fleet.locks.lock(Lock::Replicas(branch.id)).await?;
    let old = fleet.store.current_branch(branch)?.replicas;
    let more = wanted.most().saturating_sub(old.as_ref().map_or(0, Replicas::most));
    let _room = quotas::reserve_endpoints(fleet, access, &branch.tenant, more)?;
    // With a number of zero on record, the loop removes what a failure or a crash leaves.
    if old.is_none() {
        fleet.store.set_replicas(branch.id, Some(&Replicas::default()))?;
    }
    suspension::resume_all(fleet, branch.id).await?;
    reach(fleet, branch, &wanted, "the number of replicas was changed").await?;
    fleet.store.set_replicas(branch.id, Some(&wanted).filter(|it| it.most() > 0))?;
    Ok(wanted)
}

/// Adds, removes and updates replicas until none is wrong. The caller holds [`Lock::Replicas`].
/// `cause` is for the events.
pub async fn reach(
    fleet: &Fleet,
    branch: &BranchRow,
    wanted: &Replicas,
    cause: &str,
) -> ApiResult<()> {
    loop {
        // Replicas are started by the name of their branch, which can change.
        let branch = &fleet.store.current_branch(branch)?;
        let (active, survey) = (fleet.store.active()?, fleet.agents.last_survey());
        let (rows, away_for) =
            (active.endpoints_of(&branch.tenant), |it: &_| fleet.agents.away_for(it));
        let mut request = StartEndpoint { branch: Some(branch.name.clone()), ..Default::default() };
        let (endpoint, is_new) = match next_step((branch.id, wanted), rows, &survey, away_for) {
            None => return Ok(()),
            Some(Step::Remove(row)) => {
                match remove(fleet, row, cause).await {
                    // It may have been on its way out already.
                    Err(error) if error.status != StatusCode::NOT_FOUND => return Err(error),
                    _ => continue,
                }
            }
            Some(Step::Add { warm_from }) => {
                request.warm_from = warm_from;
                (new_name(fleet, branch)?, true)
            }
            Some(Step::Update(row)) => {
                request.settings.extend(row.settings.keys().map(|name| (name.clone(), None)));
                (row.name.clone(), false)
            }
        };
        request.settings.extend(wanted.settings.clone().into_iter().map(|it| (it.0, Some(it.1))));
        let key = ComputeKey { tenant: branch.tenant.clone(), endpoint };
        let (row, _) = endpoints::start(fleet, &key, request, Owner::Controller).await?;
        if is_new {
            let message = format!("Replica \"{}\" was added, because {cause}.", row.name);
            fleet.record_event(&row, EventKind::Scaling, &message);
        }
    }
}

pub async fn remove(fleet: &Fleet, row: &EndpointRow, cause: &str) -> ApiResult<()> {
    endpoints::delete(fleet, &row.key(), Drain::default(), Owner::Controller).await?;
    let message = format!("Replica \"{}\" was removed, because {cause}.", row.name);
    fleet.record_event(row, EventKind::Scaling, &message);
    Ok(())
}

/// Replaces a managed replica by one on a better host, unless that would end a client's session.
pub async fn relocate(fleet: &Fleet, row: &EndpointRow) -> ApiResult<()> {
    let (key, in_use) = (row.key(), || ApiError::conflict("it is in use"));
    let _lock = fleet.locks.try_lock(Lock::Replicas(row.branch.id)).ok_or_else(in_use)?;
    let _withdrawal = routing::withdraw(fleet, &[row])?;
    let is_unused = async || {
        let report = fleet.agents.status(row).await.ok().flatten().and_then(|it| it.report);
        report.is_some_and(|it| it.connections == 0)
    };
    // The pools close their sessions, and the compute reports twice a second.
    routing::drain(fleet, &[row], SESSIONS_WAIT).await;
    tokio::time::sleep(SESSIONS_WAIT).await;
    is_unused().await.then_some(()).ok_or_else(in_use)?;
    let mut request = StartEndpoint { branch: Some(row.branch.name.clone()), ..Default::default() };
    request.warm_from = Some(row.name.clone());
    request.settings.extend(row.settings.clone().into_iter().map(|it| (it.0, Some(it.1))));
    let new = ComputeKey { endpoint: new_name(fleet, &row.branch)?, ..row.key() };
    let (new, _) = endpoints::start(fleet, &new, request, Owner::Controller).await?;
    let message = format!(
        "Replica \"{}\" on {} took over from \"{}\" on {}, to spread the load.",
        new.name, new.agent, row.name, row.agent
    );
    fleet.record_event(&new, EventKind::Move, &message);
    endpoints::delete(fleet, &key, Drain::default(), Owner::Controller).await
}

fn new_name(fleet: &Fleet, branch: &BranchRow) -> anyhow::Result<Name> {
    let stem = format!("{}-replica", branch.endpoint_stem());
    endpoints::free_name(fleet, &branch.tenant, (1..).map(|it| format!("{stem}-{it}")))
}
