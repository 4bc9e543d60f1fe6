//! What the agents have said that they run.

use std::collections::BTreeMap;

use flint_proto::agent_api::{ComputeKey, ComputeStatus, Name};

use super::rows::EndpointRow;

/// The computes of each agent that answered.
#[derive(Default)]
pub struct Survey(pub BTreeMap<Name, BTreeMap<ComputeKey, ComputeStatus>>);

impl Survey {
    pub fn has_answer_from(&self, agent: &Name) -> bool {
        self.0.contains_key(agent)
    }

    /// `None` if the endpoint's agent did not answer, or does not run the endpoint.
    pub fn compute_of(&self, row: &EndpointRow) -> Option<&ComputeStatus> {
        self.0.get(&row.agent)?.get(&row.key())
    }

    /// Every compute, with its agent.
    pub fn computes(&self) -> impl Iterator<Item = (&Name, &ComputeStatus)> {
        self.0.iter().flat_map(|(agent, all)| all.values().map(move |compute| (agent, compute)))
    }
}
