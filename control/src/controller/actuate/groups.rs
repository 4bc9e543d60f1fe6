//! Making a group of safekeepers have the members that their rows say.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use flint_client::{Safekeeper, first_answer};
use flint_proto::agent_api::{Name, Role};
use flint_proto::safekeeper_api::Members;
use flint_service::{ApiError, ApiResult};
use futures_util::future::join_all;
use futures_util::{StreamExt, stream};

use super::locks::Lock;
use super::{Fleet, moves, routing};
use crate::model::{EndpointRow, NodeRow, NodeState};
use crate::plan::nodes::{wanted_voters, with_id};

const CALL_WAIT: Duration = Duration::from_secs(2);
const TENANTS_AT_A_TIME: usize = 16;

pub async fn members(fleet: &Fleet, group: &Name) -> ApiResult<Members> {
    let asked =
        first_answer(&fleet.storage.group(group), |it| it.members().timeout(CALL_WAIT)).await;
    asked.map_err(|failures| {
        ApiError::unavailable(format!(
            "the safekeepers of group \"{group}\" have no quorum: {failures}"
        ))
    })
}

/// Adds the safekeepers that wait to join, and takes out those that are draining.
pub async fn settle(fleet: &Fleet, group: &Name) -> ApiResult<()> {
    let _lock = fleet.locks.lock(Lock::Group(group.clone())).await?;
    let server = |row: &NodeRow| Safekeeper(fleet.storage.client.server(&row.http));
    let rows = || {
        let layout = fleet.layout();
        Vec::from_iter(layout.nodes.values().filter(|it| it.kind.group() == Some(group)).cloned())
    };
    let set_id = |name: &Name, id| {
        fleet.update_node(name, |row| row.as_mut().map(|it| it.kind = with_id(it.kind.clone(), id)))
    };
    let active = rows().into_iter().filter(|it| it.state != NodeState::Drained);
    let answers = join_all(active.map(async |row| {
        let identity = server(&row).identity().timeout(CALL_WAIT).await.ok()?;
        // Another may have taken over the address of one that has died.
        let is_vouched_for = row.in_settings && row.state == NodeState::Active;
        (is_vouched_for || row.kind.id().is_none_or(|id| id == identity.id))
            .then_some((row.name, identity))
    }));
    let answering = BTreeMap::from_iter(answers.await.into_iter().flatten());
    for (name, identity) in &answering {
        set_id(name, Some(identity.id))?;
    }
    let mut now = members(fleet, group).await?;
    // One that the settings list may have died before it was ever asked.
    let (nameless, known): (Vec<_>, Vec<_>) =
        rows().into_iter().partition(|it| it.kind.id().is_none());
    let unclaimed =
        now.voters.keys().filter(|id| known.iter().all(|it| it.kind.id() != Some(**id)));
    let unclaimed = Vec::from_iter(unclaimed.copied());
    if let ([row], [id]) = (&nameless[..], &unclaimed[..]) {
        set_id(&row.name, Some(*id))?;
    }

    let rows = rows();
    if let Some(wanted) = wanted_voters(&rows, &answering, &now) {
        // A primary must be able to find whichever member leads next.
        announce(fleet, group).await?;
        let leader = rows.iter().find(|it| it.kind.id() == Some(now.leader));
        let leader =
            leader.ok_or(ApiError::unavailable("the group's leader has not registered"))?;
        let changed = server(leader).set_members(&wanted).await;
        changed.map_err(|it| ApiError::unavailable(format!("cannot change the members: {it}")))?;
        tracing::info!("group {group} has the members {:?}", Vec::from_iter(wanted.keys()));
        (now.voters, now.learners) = (wanted, BTreeMap::new());
    }
    for row in rows.iter().filter(|it| it.state == NodeState::Draining) {
        if row.kind.id().map_or(unclaimed.is_empty(), |id| !now.voters.contains_key(&id)) {
            fleet.note_drained(&row.name)?;
        }
    }
    Ok(())
}

/// Gives the group's addresses to all that use it. Only a primary must have them, and a loop tells
/// the others that miss them.
async fn announce(fleet: &Fleet, group: &Name) -> ApiResult<()> {
    let active = fleet.store.active()?;
    let is_served = |row: &&EndpointRow| fleet.layout().home(row.stored_branch()).group == *group;
    let rows = Vec::from_iter(active.running().filter(is_served));
    let tenants = BTreeSet::from_iter(rows.iter().map(|row| row.tenant.name.clone()));
    // The two take locks of different kinds, so one task must not mix them.
    let tell = |tenant: Name| async move { drop(moves::tell_pageservers(fleet, &tenant).await) };
    stream::iter(tenants.clone()).for_each_concurrent(TENANTS_AT_A_TIME, tell).await;
    let tell = |tenant: Name| async move { drop(moves::tell_computes(fleet, &tenant).await) };
    stream::iter(tenants).for_each_concurrent(TENANTS_AT_A_TIME, tell).await;
    routing::synchronize(fleet).await?;
    let survey = fleet.agents.survey().await;
    let layout = fleet.layout();
    let is_unaware = |row: &&&EndpointRow| match survey.compute_of(row) {
        Some(compute) => compute.spec.storage.safekeepers != layout.safekeepers(row.branch.id),
        None => !survey.has_answer_from(&row.agent),
    };
    match rows.iter().filter(|row| row.role == Role::Primary).find(is_unaware) {
        None => Ok(()),
        Some(row) => Err(ApiError::unavailable(format!(
            "the members stay until {} on {} has their addresses",
            row.key(),
            row.agent
        ))),
    }
}
