//! Which agent an endpoint goes to, and which replicas a branch gains or loses.

use std::collections::HashMap;
use std::time::Duration;

use flint_control::api::Replicas;
use flint_proto::BranchId;
use flint_proto::agent_api::{Name, Role};

use crate::model::{Active, EndpointRow, Survey};

/// A replica is replaced once its agent has been away for this long.
pub const ABSENCE_MAX: Duration = Duration::from_secs(10);

/// An agent that takes new endpoints.
pub struct Host {
    pub name: Name,
    pub zone: Option<Name>,
    pub is_away: bool,
}

/// How many of `rows` are on the host, and in its zone.
fn crowding<'a>(
    host: &Host,
    hosts: &[Host],
    rows: impl Iterator<Item = &'a EndpointRow>,
) -> [usize; 2] {
    let zone = |name: &Name| hosts.iter().find(|it| it.name == *name)?.zone.as_ref();
    let shares_zone =
        |row: &EndpointRow| host.zone.is_some() && zone(&row.agent) == host.zone.as_ref();
    rows.fold([0, 0], |[here, near], row| {
        [here + usize::from(row.agent == host.name), near + usize::from(shares_zone(row))]
    })
}

fn counts(active: &Active) -> impl Fn(&Name) -> usize {
    let mut counts = HashMap::new();
    active.running().for_each(|row| *counts.entry(&row.agent).or_insert(0) += 1);
    move |agent| counts.get(agent).copied().unwrap_or(0)
}

/// A host with the fewest of the branch's endpoints comes first, and then a zone with the fewest, so
/// that one of them can take over when a host or a zone is lost.
pub fn choose(hosts: &[Host], active: &Active, branch: BranchId) -> Option<Name> {
    let (own, count) =
        (Vec::from_iter(active.running().filter(|it| it.branch.id == branch)), counts(active));
    let rank = |it: &&Host| (it.is_away, crowding(it, hosts, own.iter().copied()), count(&it.name));
    hosts.iter().min_by_key(rank).map(|it| it.name.clone())
}

/// A managed replica that would be better on another host. They take turns by `round`, since one
/// may not be free to go.
pub fn replica_to_move<'a>(
    hosts: &[Host],
    active: &'a Active,
    round: usize,
) -> Option<&'a EndpointRow> {
    let count = counts(active);
    let misplaced = active.running().filter(|row| row.managed).filter(|row| {
        let Some(own) = hosts.iter().find(|it| it.name == row.agent && !it.is_away) else {
            return false;
        };
        let others = active.endpoints_of(&row.tenant.name).iter();
        let others = others
            .filter(|it| it.should_run && it.branch.id == row.branch.id && it.name != row.name);
        let rank = |it: &Host| {
            (
                crowding(it, hosts, others.clone()),
                count(&it.name) - usize::from(it.name == row.agent),
            )
        };
        hosts.iter().any(|it| !it.is_away && rank(it) < rank(own))
    });
    let misplaced = Vec::from_iter(misplaced);
    misplaced.get(round % misplaced.len().max(1)).copied()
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
