//! Which agent an endpoint goes to, and which replicas a branch gains or loses.

use std::time::Duration;

use flint_control::api::Replicas;
use flint_proto::BranchId;
use flint_proto::agent_api::{Name, Role};

use crate::model::{Active, EndpointRow, Survey};

/// A replica is replaced once its agent has been away for this long.
pub const ABSENCE_MAX: Duration = Duration::from_secs(10);

/// Chooses among `agents`, each of which is given with whether it is away. An agent with the fewest
/// of the branch's endpoints comes first, so that one of them can take over when a host is lost.
pub fn choose(
    agents: impl Iterator<Item = (Name, bool)>,
    active: &Active,
    branch: BranchId,
) -> Option<Name> {
    let best = agents.min_by_key(|(agent, is_away)| {
        let there = || active.running().filter(|row| row.agent == *agent);
        (*is_away, there().filter(|row| row.branch.id == branch).count(), there().count())
    });
    best.map(|(agent, _)| agent)
}

/// Whether a replica counts towards its branch's number.
pub fn is_present(
    row: &EndpointRow,
    survey: &Survey,
    away_for: impl Fn(&Name) -> Option<Duration>,
) -> bool {
    row.should_run
        && !(row.managed && survey.compute_of(row).is_some_and(|it| row.has_lapsed(it)))
        && away_for(&row.agent) <= Some(ABSENCE_MAX)
}

/// The managed replica that shares its host with the most others.
pub fn most_dispensable<'a>(replicas: &[&'a EndpointRow]) -> Option<&'a EndpointRow> {
    let crowd = |row: &&EndpointRow| replicas.iter().filter(|it| it.agent == row.agent).count();
    replicas.iter().copied().filter(|row| row.managed).max_by_key(crowd)
}

pub enum Step<'a> {
    Add {
        warm_from: Option<Name>,
    },
    Remove(&'a EndpointRow),
    /// Give a managed replica the wanted settings.
    Update(&'a EndpointRow),
}

/// Changes are made one at a time, so that the other replicas keep serving, and each new one is
/// placed with the last in mind. `rows` are the tenant's endpoints that should run or are managed.
pub fn next_step<'a>(
    (branch, wanted): (BranchId, &Replicas),
    rows: &'a [EndpointRow],
    survey: &Survey,
    away_for: impl Fn(&Name) -> Option<Duration>,
) -> Option<Step<'a>> {
    let rows = rows.iter().filter(|row| row.branch.id == branch);
    if rows.clone().any(|row| row.is_suspended) {
        return None;
    }
    let replicas = rows.clone().filter(|row| row.role == Role::Replica);
    let (present, lost): (Vec<_>, Vec<_>) =
        replicas.partition(|row| is_present(row, survey, &away_for));
    if present.len() < wanted.count as usize {
        // The reads that call for a first replica have been running on the primary.
        let primary = rows.clone().find(|row| row.runs_as(Role::Primary) && wanted.max.is_some());
        let source = present.first().copied().or(primary);
        return Some(Step::Add { warm_from: source.map(|row| row.name.clone()) });
    }
    let mut managed = present.iter().copied().filter(|row| row.managed);
    let surplus = most_dispensable(&present).filter(|_| present.len() > wanted.most() as usize);
    match lost.into_iter().find(|row| row.managed).or(surplus) {
        Some(row) => Some(Step::Remove(row)),
        None => managed.find(|row| row.settings != wanted.settings).map(Step::Update),
    }
}
