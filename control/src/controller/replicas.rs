//! Keeping a number of replicas on a branch.

use std::sync::Arc;
use std::time::Duration;

use flint_control::api::{Drain, Replicas, StartEndpoint};
use flint_proto::agent_api::{ComputeKey, Name, Role};
use flint_service::ApiError;

use crate::agents::compute_of;
use crate::endpoints::{self, Owner};
use crate::store::{BranchRow, EndpointRow};
use crate::{Controller, branches};

const COUNT_MAX: u32 = 64;
const INTERVAL: Duration = Duration::from_secs(1);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(5);
/// A replica is replaced once its agent has been away for this long.
const ABSENCE_MAX: Duration = Duration::from_secs(10);

/// Returns when they take queries. It is recorded only then, so a failure changes nothing for good.
pub async fn set(
    controller: &Controller,
    branch: &BranchRow,
    plan: Replicas,
) -> Result<Replicas, ApiError> {
    if plan.count > COUNT_MAX {
        return Err(ApiError::bad_request(format!("a branch can keep up to {COUNT_MAX} replicas")));
    }
    let settings =
        plan.settings.into_iter().map(|(name, value)| (name.to_ascii_lowercase(), value));
    let plan = Replicas { settings: settings.collect(), ..plan };
    flint_proto::setting_rules::refuse_reserved(&plan.settings).map_err(ApiError::bad_request)?;
    let _claim = controller.changing_replicas.claim(&branch.id).await?;
    let store = &controller.store;
    // So that the background loop removes what a failure or a crash leaves.
    if store.branch_by_id(branch.id)?.ok_or_else(branches::gone)?.replicas.is_none() {
        store.set_replicas(branch.id, Some(&Replicas::default()))?;
    }
    while step(controller, branch, &plan).await? {}
    store.set_replicas(branch.id, Some(&plan).filter(|plan| plan.count > 0))?;
    Ok(plan)
}

/// Each branch gets a task, so that one slow start holds up no other.
pub async fn forever(controller: Arc<Controller>) {
    loop {
        tokio::time::sleep(INTERVAL).await;
        // Another loop reports a failing database.
        for BranchRow { id, .. } in controller.store.branches_with_replicas().unwrap_or_default() {
            let controller = controller.clone();
            tokio::spawn(async move {
                let Some(_claim) = controller.changing_replicas.try_claim(&id) else { return };
                let keep = async {
                    while let Some(branch) = controller.store.branch_by_id(id)?
                        && let Some(plan) = &branch.replicas
                        && step(&controller, &branch, plan).await?
                    {}
                    Ok::<_, ApiError>(())
                };
                if let Err(error) = keep.await {
                    tracing::info!("branch {id} lacks replicas for now ({})", error.code);
                    tokio::time::sleep(PAUSE_AFTER_FAILURE).await;
                }
            });
        }
    }
}

/// Makes one change, or returns false if none is needed. One at a time, the others keep serving,
/// and each new replica is placed with the last in mind.
async fn step(
    controller: &Controller,
    branch: &BranchRow,
    plan: &Replicas,
) -> Result<bool, ApiError> {
    let mut rows = controller.store.endpoints_on(branch.id)?;
    rows.retain(|row| row.role == Role::Replica && (row.should_run || row.managed));
    let survey = controller.agents.last_survey();
    let (lost, present): (Vec<_>, Vec<_>) = rows.into_iter().partition(|row| {
        let compute = compute_of(&survey, row);
        !row.should_run
            || row.managed && compute.is_some_and(|it| row.has_lapsed(it))
            || controller.agents.away_for(&row.agent).is_some_and(|time| time > ABSENCE_MAX)
    });
    let start = async |endpoint: Name, old: Option<&EndpointRow>| {
        let removed =
            old.iter().flat_map(|row| row.settings.keys()).map(|name| (name.clone(), None));
        let chosen = plan.settings.clone().into_iter();
        let request = StartEndpoint {
            branch: Some(branch.name.clone()),
            settings: removed.chain(chosen.map(|(name, value)| (name, Some(value)))).collect(),
            warm_from: present.iter().find(|_| old.is_none()).map(|row| row.name.clone()),
            ..StartEndpoint::default()
        };
        let key = ComputeKey { tenant: branch.tenant.clone(), endpoint };
        endpoints::start(controller, &key, request, Owner::Controller).await.map(|_| true)
    };
    if present.len() < plan.count as usize {
        return start(free_name(controller, branch)?, None).await;
    }

    let crowd =
        |row: &&EndpointRow| present.iter().filter(|other| other.agent == row.agent).count();
    let surplus = present.iter().filter(|row| row.managed && present.len() > plan.count as usize);
    if let Some(row) = lost.iter().find(|row| row.managed).or(surplus.max_by_key(crowd)) {
        endpoints::delete(controller, &row.key(), Drain::default(), Owner::Controller).await?;
        return Ok(true);
    }
    match present.iter().find(|row| row.managed && row.settings != plan.settings) {
        Some(row) => start(row.name.clone(), Some(row)).await,
        None => Ok(false),
    }
}

fn free_name(controller: &Controller, branch: &BranchRow) -> Result<Name, ApiError> {
    let taken = controller.store.endpoints(Some(&branch.tenant))?;
    let names = (1..).map(|number| format!("{:.48}-replica-{number}", branch.name.as_str()));
    let mut free = names.filter(|name| taken.iter().all(|row| row.name.as_str() != name));
    Ok(free.find_map(|name| name.parse().ok()).expect("the numbers outlast the endpoints"))
}
