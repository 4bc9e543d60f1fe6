//! Replacing a primary that stays unable to serve.
//!
//! An agent is not on the path of a query, so its silence proves nothing. What counts is that the
//! safekeepers have a quorum and do not hear from the primary, or that the primary itself says that
//! it cannot serve. A wrong verdict is safe, since the new epoch fences the old primary.

mod plan;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use flint_proto::BranchId;
use flint_proto::agent_api::{
    APPLY_DELAY, ComputeKey, ComputeState, ComputeStatus, PORT_TAKEN, Role, StopQuery,
};
use flint_proto::pageserver_api::{ReadPoint, Readable};
use flint_service::ApiError;
use futures_util::future::join_all;
use futures_util::{StreamExt, stream};

use self::plan::{Candidate, Condition, Plan, Remedy, Situation};
use crate::agents::{Survey, compute_of};
use crate::promotion::{self, OldPrimary};
use crate::store::EndpointRow;
use crate::{Controller, endpoints, storage};

const INTERVAL: Duration = Duration::from_millis(500);
/// A longer gap between two looks starts the count again.
const GAP_MAX: Duration = Duration::from_secs(3);
const LOOK_WAIT: Duration = Duration::from_secs(1);
const CONCURRENT_LOOKS_MAX: usize = 16;
/// Trouble that may pass, such as an overload, is waited for this many times as long.
const PASSING_PATIENCE_FACTOR: u32 = 6;

/// A primary looks well for a moment after it starts, whatever is wrong with it.
const MOVE_INTERVAL_MIN: Duration = Duration::from_secs(60);

struct Suspicion {
    epoch: u64,
    may_pass: bool,
    first_seen: Instant,
    last_seen: Instant,
}

pub async fn forever(controller: Arc<Controller>, patience: Duration) {
    let controller = &controller;
    let mut suspicions = HashMap::<ComputeKey, Suspicion>::new();
    // Those that have been moved, and have not been well since.
    let mut moved = HashMap::<ComputeKey, Instant>::new();
    loop {
        tokio::time::sleep(INTERVAL).await;
        // Another loop reports a failing database.
        let rows = controller.store.endpoints(None).unwrap_or_default();
        let survey = controller.agents.last_survey();
        let primaries = rows.iter().filter(|row| row.role == Role::Primary && row.should_run);
        // With a replica at hand the safekeepers are always asked, since they notice first.
        let mut suspects: Vec<_> = primaries
            .map(|row| (row.clone(), situation(controller, row, &rows, &survey)))
            .collect();
        moved.retain(|key, at| {
            let is_ill = |(row, it): &(EndpointRow, Situation)| {
                row.key() == *key && it.condition != Condition::Ready
            };
            at.elapsed() < MOVE_INTERVAL_MIN || suspects.iter().any(is_ill)
        });
        suspects.retain(|(_, it)| it.condition != Condition::Ready || !it.candidates.is_empty());
        let was_moved = |row: &EndpointRow| moved.contains_key(&row.key());
        let suspects: Vec<_> = suspects.into_iter().map(|it| (was_moved(&it.0), it)).collect();
        let looks = stream::iter(suspects).map(|(was_moved, (row, situation))| async move {
            let status =
                tokio::time::timeout(LOOK_WAIT, storage::branch_status(controller, row.branch.id));
            let status = status.await.ok()?.ok()??;
            let may_try_a_move = !was_moved
                && situation.condition != Condition::Ready
                && is_readable(controller, row.branch.id).await;
            Some((row, status.epoch, situation.plan(status.has_primary, may_try_a_move)?))
        });
        let plans: Vec<_> = looks.buffer_unordered(CONCURRENT_LOOKS_MAX).collect().await;

        let (now, mut before) = (Instant::now(), std::mem::take(&mut suspicions));
        for (row, epoch, Plan { remedy, may_pass }) in plans.into_iter().flatten() {
            // Each failed start takes an epoch, and is more of the same trouble.
            let earlier = before.remove(&row.key()).filter(|it| {
                it.may_pass == may_pass
                    && (may_pass || it.epoch == epoch)
                    && now - it.last_seen < GAP_MAX
            });
            let first_seen = earlier.map_or(now, |it| it.first_seen);
            let wait = patience * if may_pass { PASSING_PATIENCE_FACTOR } else { 1 };
            // Whoever has claimed it may be mending it.
            if now - first_seen < wait
                || controller.changing_endpoint.try_claim(&row.key()).is_none()
            {
                let suspicion = Suspicion { epoch, may_pass, first_seen, last_seen: now };
                suspicions.insert(row.key(), suspicion);
                continue;
            }
            if remedy == Remedy::Move {
                moved.insert(row.key(), now);
            }
            let controller = controller.clone();
            tokio::spawn(async move {
                let old = row.key();
                match replace(&controller, &row, remedy).await {
                    Ok(outcome) => tracing::warn!("{old} has stayed away or unready, so {outcome}"),
                    Err(error) => tracing::info!("cannot replace {old}: {error}"),
                }
            });
        }
    }
}

/// Whether a page server that the controller reaches could serve a new primary.
async fn is_readable(Controller { client, storage, .. }: &Controller, branch: BranchId) -> bool {
    let points = [ReadPoint { branch, lsn: None }];
    let answers = storage.pageserver_http.iter().map(|server| {
        client
            .post(server, "/v1/readable")
            .json(&points)
            .timeout(LOOK_WAIT)
            .fetch::<Vec<Readable>>()
    });
    let mut answers = join_all(answers).await.into_iter().flatten().flatten();
    answers.any(|answer| answer.follows())
}

fn situation(
    controller: &Controller,
    primary: &EndpointRow,
    rows: &[EndpointRow],
    survey: &Survey,
) -> Situation {
    let running = |row: &EndpointRow| {
        compute_of(survey, row)
            .filter(|it| it.state == ComputeState::Running && it.spec.role == row.role)
    };
    let has_failed = compute_of(survey, primary).is_some_and(|it| it.error.is_some())
        || controller.retries.last_error(&primary.key()).is_some();
    let condition = match running(primary) {
        Some(ComputeStatus { outage: Some(outage), .. }) => Condition::Unready(outage.scope),
        Some(_) => Condition::Ready,
        None if !survey.contains_key(&primary.agent) => Condition::Unknown,
        None if has_failed => Condition::Failing,
        None => Condition::Starting,
    };
    let replicas = rows.iter().filter(|row| {
        row.branch.id == primary.branch.id
            && row.agent != primary.agent
            && row.should_run
            && row.role == Role::Replica
            && !row.settings.contains_key(APPLY_DELAY)
    });
    let candidates = replicas.filter_map(|row| {
        let (status, key) = (running(row)?, row.key());
        let report = status.report.as_ref()?;
        let is_fit = status.is_ready() && !report.health.own_disk_is_full;
        Some(Candidate { key, is_fit, replayed: report.oldest_read })
    });
    let has_other_host = survey.keys().any(|agent| *agent != primary.agent);
    Situation { condition, candidates: candidates.collect(), has_other_host }
}

/// Returns what has been done, for the log.
async fn replace(
    controller: &Controller,
    seen: &EndpointRow,
    remedy: Remedy,
) -> Result<String, ApiError> {
    let (Controller { agents, store, .. }, key) = (controller, &seen.key());
    if let Remedy::Promote(new) = remedy {
        promotion::promote(controller, &new, OldPrimary::Lost(key)).await?;
        return Ok(format!("{new} is the primary now"));
    }
    // The verdict would be out of date after a wait.
    let busy = || ApiError::conflict("it is being changed");
    let _claim = controller.changing_endpoint.try_claim(key).ok_or_else(busy)?;
    let _primary_claim = controller.starting_primary.claim(&seen.branch.id).await?;
    let row = store.endpoint(key)?;
    let is_same = |it: &EndpointRow| {
        it.should_run
            && (it.role, &it.agent, it.branch.id) == (seen.role, &seen.agent, seen.branch.id)
    };
    let mut row = row.filter(is_same).ok_or_else(busy)?;
    if !agents.is_away(&row.agent) {
        agents.stop(&row.agent, key, StopQuery { force: true, ..StopQuery::default() }).await?;
    }
    if remedy == Remedy::Move {
        // It is recorded first, so that the old host's compute is stopped when that is back.
        row.agent = endpoints::place(controller, row.branch.id, Some(&row.agent))?;
        store.save_endpoint(&row)?;
    }
    controller.retries.forget(key);
    match endpoints::run(controller, &row).await {
        Err(error) if error.code == PORT_TAKEN && remedy == Remedy::Move => {
            endpoints::start_on_a_free_port(controller, &mut row, None).await
        }
        outcome => outcome,
    }?;
    Ok(format!("it has been started again on {}", row.agent))
}
