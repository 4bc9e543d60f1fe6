//! Which of a branch's servers the routers send clients to.

use std::time::Duration;

use flint_proto::agent_api::{APPLY_DELAY, Name, Role};
use flint_proto::router_api::{Primary, Route, Server};

use super::placement::ABSENCE_MAX;
use crate::model::{BranchRow, EndpointRow, Survey};

/// A replica that is further behind gets no new clients.
const LAG_SECONDS_MAX: f64 = 10.0;
/// Routers see their own load at once, and the rest a second late. So that counts for little.
const IDLE_COST: u32 = 8;
const WARMING_FACTOR: u32 = 4;
/// An agent's silence says little of its computes, so they stay for a while, behind the others.
const SILENCE_FACTOR: u32 = 64;
const MAX_CONNECTIONS_DEFAULT: u32 = 100;

/// `rows` are the branch's primaries and replicas. `address` gives none for one that is withdrawn.
pub fn route(
    (branch, rows): (&BranchRow, &[&EndpointRow]),
    survey: &Survey,
    address: impl Fn(&EndpointRow) -> Option<String>,
    away_for: impl Fn(&Name) -> Option<Duration>,
) -> Route {
    let server = |row: &EndpointRow, cost| {
        // A replica has at least the primary's connections. Half are left to clients without a pool.
        let connections =
            branch.settings.0.get("max_connections").and_then(|it| it.value.as_ref()?.parse().ok());
        Some(Server {
            address: address(row)?,
            pool_size: connections.unwrap_or(MAX_CONNECTIONS_DEFAULT) / 2,
            cost,
        })
    };
    let has = |test: &dyn Fn(&EndpointRow) -> bool| rows.iter().any(|row| test(row));
    let replicas = rows
        .iter()
        .filter(|row| row.runs_as(Role::Replica) && !row.settings.contains_key(APPLY_DELAY));
    let has_primary = has(&|row| row.runs_as(Role::Primary) && away_for(&row.agent).is_none());
    let replicas = replicas.filter(|row| !has_primary || away_for(&row.agent) <= Some(ABSENCE_MAX));
    let replicas = Vec::from_iter(replicas.filter_map(|row| server(row, cost(row, survey)?)));
    let primary = match rows.iter().find(|row| row.runs_as(Role::Primary)) {
        Some(row) => {
            server(row, 1).filter(|_| row.is_writer()).map_or(Primary::Changing, Primary::At)
        }
        None if replicas.is_empty() && has(&|row| row.should_run && address(row).is_none()) => {
            Primary::Changing
        }
        None if has(&|row| row.is_suspended) => Primary::Suspended,
        // Waking makes the branch's first primary, but starts none that a user has stopped.
        None if branch.suspend_after_seconds.is_some()
            && !has(&|row| row.role == Role::Primary) =>
        {
            Primary::Suspended
        }
        None => Primary::Stopped,
    };
    Route {
        key: branch.route_key.clone(),
        tenant: branch.tenant.clone(),
        epoch: branch.writer.as_ref().map_or(0, |it| it.fence).max(branch.epoch),
        primary,
        replicas,
    }
}

/// `None` for a replica that should get no new clients.
fn cost(row: &EndpointRow, survey: &Survey) -> Option<u32> {
    let Some(compute) = survey.compute_of(row) else {
        // It has started since the survey, or else a router soon finds that it is not there.
        return Some(
            IDLE_COST * if survey.has_answer_from(&row.agent) { 1 } else { SILENCE_FACTOR },
        );
    };
    if compute.outage.is_some() || compute.spec.role != Role::Replica || row.has_lapsed(compute) {
        return None;
    }
    let Some(report) = &compute.report else { return Some(IDLE_COST) };
    let lag = report.lag.map_or(0.0, |it| it.seconds);
    let factor =
        (1 + lag.min(LAG_SECONDS_MAX) as u32) * if report.warming { WARMING_FACTOR } else { 1 };
    (lag <= LAG_SECONDS_MAX).then_some((IDLE_COST + u32::from(report.read_load as u16)) * factor)
}
