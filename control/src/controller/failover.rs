//! Promoting a replica when a primary's host stays away.
//!
//! An agent is not on the path of a query, so its silence proves nothing. What counts is that the
//! safekeepers have a quorum and do not hear from the primary. A wrong verdict is safe, since the
//! new epoch fences the old primary.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use flint_proto::agent_api::{ComputeKey, ComputeState, Role};
use futures_util::{StreamExt, stream};

use crate::agents::Survey;
use crate::promotion::{self, OldPrimary};
use crate::store::EndpointRow;
use crate::{Controller, storage};

const INTERVAL: Duration = Duration::from_millis(500);
/// A longer gap between two looks starts the count again.
const GAP_MAX: Duration = Duration::from_secs(3);
const LOOK_WAIT: Duration = Duration::from_secs(1);
const CONCURRENT_LOOKS_MAX: usize = 16;

struct Absence {
    epoch: u64,
    first_seen: Instant,
    last_seen: Instant,
}

pub async fn forever(controller: Arc<Controller>, patience: Duration) {
    let controller = &controller;
    let mut absences = HashMap::<ComputeKey, Absence>::new();
    loop {
        tokio::time::sleep(INTERVAL).await;
        // Another loop reports a failing database.
        let rows = controller.store.endpoints(None).unwrap_or_default();
        let survey = controller.agents.last_survey();
        let primaries = rows.iter().filter(|row| row.role == Role::Primary && row.should_run);
        let pairs: Vec<_> = primaries
            .filter_map(|row| Some((row.key(), row.branch.id, successor(row, &rows, &survey)?)))
            .collect();
        let looks = stream::iter(pairs).map(|(old, branch, new)| async move {
            let status =
                tokio::time::timeout(LOOK_WAIT, storage::branch_status(controller, branch));
            let status = status.await.ok()?.ok()??;
            (!status.has_primary).then_some((old, status.epoch, new))
        });
        let absent: Vec<_> = looks.buffer_unordered(CONCURRENT_LOOKS_MAX).collect().await;

        let (now, mut before) = (Instant::now(), std::mem::take(&mut absences));
        for (old, epoch, new) in absent.into_iter().flatten() {
            let earlier = before.remove(&old);
            let earlier = earlier.filter(|it| it.epoch == epoch && now - it.last_seen < GAP_MAX);
            let first_seen = earlier.map_or(now, |it| it.first_seen);
            if now - first_seen < patience {
                absences.insert(old, Absence { epoch, first_seen, last_seen: now });
                continue;
            }
            let controller = controller.clone();
            tokio::spawn(async move {
                match promotion::promote(&controller, &new, OldPrimary::Lost(&old)).await {
                    Ok(_) => tracing::warn!("{old} has stayed away, so {new} is the primary now"),
                    Err(error) => tracing::info!("cannot promote {new} in place of {old}: {error}"),
                }
            });
        }
    }
}

/// The replica that would take over. There is none while the primary's own agent is starting it.
fn successor(primary: &EndpointRow, rows: &[EndpointRow], survey: &Survey) -> Option<ComputeKey> {
    let runs = |row: &EndpointRow| {
        let compute = survey.get(&row.agent).and_then(|computes| computes.get(&row.key()));
        compute.is_some_and(|it| it.state == ComputeState::Running && it.spec.role == row.role)
    };
    if survey.contains_key(&primary.agent) && !runs(primary) {
        return None;
    }
    let replicas = rows.iter().filter(|row| {
        row.branch.id == primary.branch.id
            && row.agent != primary.agent
            && row.should_run
            && row.role == Role::Replica
    });
    let delayed = |row: &&EndpointRow| row.settings.contains_key("recovery_min_apply_delay");
    replicas.filter(|row| runs(row) && !delayed(row)).map(EndpointRow::key).next()
}
