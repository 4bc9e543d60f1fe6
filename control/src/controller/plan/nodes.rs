//! Which nodes are taken in, and which safekeepers a group should have.

use std::collections::{BTreeMap, BTreeSet};

use flint_proto::agent_api::Name;
use flint_proto::node_api::{NodeKind, Registration};
use flint_proto::safekeeper_api::{Identity, Members};

use crate::model::{Layout, NodeRow, NodeState};

/// A node as the controller's flags list it. It may have no name there.
pub type Listed = (Option<Name>, String, NodeKind);

/// Returns the nodes after a start with these flags. A node that the flags listed before goes once
/// they list only others of its role.
pub fn with_settings(
    old: &BTreeMap<Name, NodeRow>,
    listed: Vec<Listed>,
) -> BTreeMap<Name, NodeRow> {
    let roles = BTreeSet::from_iter(listed.iter().map(|(.., kind)| kind.role()));
    let mut nodes = old.clone();
    nodes.retain(|_, row| {
        let is_dropped = row.in_settings && (row.is_agent() || roles.contains(row.kind.role()));
        row.in_settings = false;
        !is_dropped || row.state == NodeState::Drained
    });
    let known = |(name, http, kind): &Listed| {
        let mut rows = old.values().filter(|it| it.http == *http && it.kind.role() == kind.role());
        rows.find(|it| name.as_ref().is_none_or(|name| *name == it.name))
    };
    let (named, unnamed): (Vec<_>, Vec<_>) =
        listed.into_iter().partition(|it| it.0.is_some() || known(it).is_some());
    for node in named.into_iter().chain(unnamed) {
        let (before, (name, http, kind)) = (known(&node), node);
        let mut numbered = (1..).filter_map(|it| format!("{}-{it}", kind.role()).parse().ok());
        let name = name.or(before.map(|it| it.name.clone()));
        let name =
            name.or_else(|| numbered.find(|it| !nodes.contains_key(it))).expect("one is free");
        let mut row = NodeRow { in_settings: true, ..NodeRow::new(name.clone(), http, kind) };
        if let Some(before) = before {
            (row.zone, row.state) = (before.zone.clone(), before.state);
            row.kind = with_id(row.kind, before.kind.id());
        }
        nodes.insert(name, row);
    }
    nodes
}

pub fn with_id(mut kind: NodeKind, new: Option<u64>) -> NodeKind {
    if let NodeKind::Safekeeper { id, .. } | NodeKind::Pageserver { id, .. } = &mut kind {
        *id = new;
    }
    kind
}

/// Returns the row of a node that registers, or why it is refused.
pub fn registered(layout: &Layout, name: &Name, node: Registration) -> Result<NodeRow, String> {
    let Registration { http, zone, kind, founders } = node;
    let is_peer = |it: &NodeKind| (it.role(), it.group()) == (kind.role(), kind.group());
    let others = || layout.in_use().filter(|it| it.name != *name);
    let old = layout.nodes.get(name);
    match old {
        Some(old)
            if !is_peer(&old.kind) || old.kind.id().is_some() && old.kind.id() != kind.id() =>
        {
            return Err(format!("the {} at {} has that name", old.kind.role(), old.http));
        }
        Some(old) if old.state == NodeState::Drained => return Ok(old.clone()),
        Some(old) if old.in_settings => {
            let kind = with_id(old.kind.clone(), kind.id());
            return Ok(NodeRow { zone, kind, ..old.clone() });
        }
        _ => {}
    }
    if let Some(other) = others().find(|it| it.http == http) {
        return Err(format!(
            "{http} is the address of the node \"{}\"; drain that first",
            other.name
        ));
    }
    let mut peers = others().filter(|it| is_peer(&it.kind) && it.kind.id().is_some());
    if let Some(other) =
        others().find(|it| is_peer(&it.kind) && !it.is_agent() && it.kind.id() == kind.id())
    {
        return Err(format!("\"{}\" has the same --id; give each its own", other.name));
    }
    // Computes would take such a group for the real one, and find that it lacks their branches.
    let is_stranger = |it: &&NodeRow| it.kind.id().is_some_and(|id| !founders.contains(&id));
    if let Some(other) = peers.find(is_stranger).filter(|_| old.is_none() && !founders.is_empty()) {
        return Err(format!(
            "it has founded a group without \"{}\"; empty its folder and start it with --join, or \
             give it another --group",
            other.name
        ));
    }
    let state = old.map_or(NodeState::Active, |it| it.state);
    Ok(NodeRow { zone, state, ..NodeRow::new(name.clone(), http, kind) })
}

/// The voters that a group should have, if it is not like that already. `answering` has the rows
/// that have just said who they are.
///
/// Only a drain takes a voter out, since one that has no row may be about to register. The last
/// voters stay until the group's branches have moved away.
pub fn wanted_voters(
    rows: &[NodeRow],
    answering: &BTreeMap<Name, Identity>,
    members: &Members,
) -> Option<BTreeMap<u64, String>> {
    let mut wanted = members.voters.clone();
    for row in rows {
        match (row.state, answering.get(&row.name)) {
            (NodeState::Active, Some(Identity { id, raft, .. })) => {
                wanted.insert(*id, raft.clone());
            }
            (NodeState::Active, None) => {}
            _ if rows
                .iter()
                .any(|it| it.state == NodeState::Active && it.kind.id() == row.kind.id()) => {}
            _ => wanted.retain(|id, _| Some(*id) != row.kind.id()),
        }
    }
    let is_done = wanted == members.voters && members.learners.is_empty() && !members.is_joint;
    (!is_done && !wanted.is_empty()).then_some(wanted)
}
