//! Which agent a new or moved endpoint goes to.

use flint_proto::BranchId;
use flint_proto::agent_api::Name;

use crate::model::Active;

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
