//! What an agent must do to agree with an endpoint's row.

use std::collections::BTreeSet;

use flint_proto::agent_api::{ComputeKey, ComputeState, ComputeStatus, Name, Role, Storage};

use crate::model::{Active, EndpointRow, Survey};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Action {
    /// Start the compute, or give it the row's spec.
    Run,
    FinishPromotion,
    /// Another primary has taken the branch, so the row must say that this one is stopped.
    RecordFenced,
}

/// The next action for an endpoint that should run. A compute that its agent is restarting needs
/// none, because the agent has its own back-off.
pub fn next_action(
    row: &EndpointRow,
    compute: Option<&ComputeStatus>,
    storage: &Storage,
) -> Option<Action> {
    let Some(compute) = compute else { return Some(Action::Run) };
    let mut spec = row.spec(storage);
    spec.credential = compute.spec.credential.clone();
    if awaits_rollout(row, compute) {
        spec.branch_settings = compute.spec.branch_settings.clone();
    }
    match (row.role, compute.spec.role, compute.state) {
        (Role::Primary, Role::Replica, ComputeState::Running) => Some(Action::FinishPromotion),
        (Role::Primary, Role::Primary, ComputeState::Fenced) => Some(Action::RecordFenced),
        (.., state) => {
            (state == ComputeState::Fenced || compute.spec != spec).then_some(Action::Run)
        }
    }
}

/// Whether the compute should get a new credential. `now` is in seconds since 1970.
pub fn needs_credential(compute: &ComputeStatus, now: u64) -> bool {
    compute.spec.credential.claims().is_none_or(|claims| claims.is_due_for_renewal(now))
}

/// Whether a running replica or reader lacks the branch's settings. A rollout gives them to one
/// endpoint at a time, because they may restart it.
pub fn awaits_rollout(row: &EndpointRow, compute: &ComputeStatus) -> bool {
    row.should_run
        && row.role != Role::Primary
        && (compute.state, compute.spec.role) == (ComputeState::Running, row.role)
        && compute.spec.branch_settings != row.branch.settings
}

/// The computes that may need an action, with their agents. Whoever locks one must look again.
pub fn unsettled(
    active: &Active,
    survey: &Survey,
    storage: &Storage,
) -> BTreeSet<(Name, ComputeKey)> {
    let wrong = active.running().filter(|row| {
        survey.has_answer_from(&row.agent)
            && next_action(row, survey.compute_of(row), storage).is_some()
    });
    let unwanted = survey.computes().filter(|(agent, compute)| {
        active.endpoint(&compute.key).is_none_or(|row| !row.should_run || row.agent != **agent)
    });
    let unwanted = unwanted.map(|(agent, compute)| (agent.clone(), compute.key.clone()));
    wrong.map(|row| (row.agent.clone(), row.key())).chain(unwanted).collect()
}
