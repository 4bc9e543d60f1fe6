//! What an agent must do to agree with an endpoint's row.

use std::collections::BTreeSet;

use flint_proto::agent_api::{ComputeKey, ComputeState, ComputeStatus, Name, Role};
use flint_service::Token;

use crate::model::{Active, EndpointRow, Layout, Survey};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Action {
    /// Start the compute, or give it the row's spec.
    Run,
    FinishPromotion,
    /// Another primary has taken the branch, so the row must say that this one is stopped.
    RecordFenced,
    /// The primary must put the branch's own password into its catalog.
    StorePassword,
    /// The replica has replayed that, so it can check logins against its catalog.
    RecordPasswordSeen,
}

/// The next action for an endpoint that should run. A compute that its agent is restarting needs
/// none, because the agent has its own back-off.
pub fn next_action(
    row: &EndpointRow,
    compute: Option<&ComputeStatus>,
    layout: &Layout,
) -> Option<Action> {
    // After a restore, the compute may still be one of the backup.
    let Some(compute) = compute.filter(|it| it.spec.branch == row.stored_branch()) else {
        return Some(Action::Run);
    };
    let mut spec = row.spec(layout);
    spec.credential = compute.spec.credential.clone();
    spec.router_keys = compute.spec.router_keys.clone();
    if awaits_rollout(row, compute) {
        spec.branch_settings = compute.spec.branch_settings.clone();
    }
    match (row.role, compute.spec.role, compute.state) {
        (Role::Primary, Role::Replica, ComputeState::Running) => Some(Action::FinishPromotion),
        // The controller has begun to replace it and has gone back, or its database is an older one.
        (Role::Primary, ..) if row.branch.writer.is_some() && !row.is_writer() => Some(Action::Run),
        (Role::Primary, Role::Primary, ComputeState::Fenced) => Some(Action::RecordFenced),
        (.., state) if state == ComputeState::Fenced || compute.spec != spec => Some(Action::Run),
        (Role::Primary, _, ComputeState::Running) if spec.own_password.is_some() => {
            Some(Action::StorePassword)
        }
        _ => with_password_seen(row, Some(compute)).map(|_| Action::RecordPasswordSeen),
    }
}

/// The new row of a replica that has just been found to be past its branch's inherited password.
pub fn with_password_seen(
    row: &EndpointRow,
    compute: Option<&ComputeStatus>,
) -> Option<EndpointRow> {
    let stored = row.branch.own_password.as_ref()?.stored_at?;
    let is_past = match compute.filter(|it| it.spec.role == Role::Replica) {
        Some(compute) => compute.spec.branch == row.branch.id && compute.reads_at() >= Some(stored),
        // A new run begins at the branch's end, unless it has a delay.
        None => row.delayed_from.is_none_or(|lsn| lsn >= stored),
    };
    let is_news = row.role == Role::Replica && row.password_seen != Some(stored);
    (is_news && is_past).then(|| EndpointRow {
        password_seen: Some(stored),
        // Otherwise a restart with a longer delay could go back to the inherited password.
        delayed_from: row.delayed_from.map(|lsn| lsn.max(stored)),
        ..row.clone()
    })
}

/// Whether the compute should get a new credential. `now` is in seconds since 1970.
pub fn needs_credential(
    row: &EndpointRow,
    compute: &ComputeStatus,
    storage_token: &Token,
    now: u64,
) -> bool {
    compute.spec.credential.claims().is_none_or(|claims| claims.is_due_for_renewal(now))
        || !has_secrets_from(row, compute, storage_token)
}

/// A compute gets its credential together with the routers' keys, so those tell of both. They are
/// for the row's branch, which is not the spec's if a reader is on a dormant one.
pub fn has_secrets_from(row: &EndpointRow, compute: &ComputeStatus, storage_token: &Token) -> bool {
    storage_token.for_routers().gives_router_keys(row.branch.id, &compute.spec.router_keys)
}

/// Whether a running replica or reader lacks the branch's settings. A rollout gives them to one
/// endpoint at a time, because they may restart it.
pub fn awaits_rollout(row: &EndpointRow, compute: &ComputeStatus) -> bool {
    row.should_run
        && row.role != Role::Primary
        && (compute.state, compute.spec.role) == (ComputeState::Running, row.role)
        && compute.spec.branch == row.stored_branch()
        && compute.spec.branch_settings != row.branch.settings
}

/// The computes that may need an action, with their agents. Whoever locks one must look again.
pub fn unsettled(
    active: &Active,
    survey: &Survey,
    layout: &Layout,
) -> BTreeSet<(Name, ComputeKey)> {
    let wrong = active.running().filter(|row| {
        survey.has_answer_from(&row.agent)
            && next_action(row, survey.compute_of(row), layout).is_some()
    });
    let unwanted = survey.computes().filter(|(agent, compute)| {
        active.endpoint(&compute.key).is_none_or(|row| !row.should_run || row.agent != **agent)
    });
    let unwanted = unwanted.map(|(agent, compute)| (agent.clone(), compute.key.clone()));
    wrong.map(|row| (row.agent.clone(), row.key())).chain(unwanted).collect()
}
