//! Which nodes there are, and which of them store each tenant's pages and each branch's WAL.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, ensure};
use flint_proto::agent_api::{Name, Storage};
use flint_proto::node_api::{DEFAULT_GROUP, NodeKind};
use flint_proto::storage_nodes::{PageserverNode, SafekeeperNode};
use flint_proto::{BranchId, TenantId};
use serde::{Deserialize, Serialize};

pub fn check_address(text: &str) -> anyhow::Result<String> {
    let (host, port) = text.rsplit_once(':').context("write it as HOST:PORT")?;
    let plain = host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_:[]".contains(&byte));
    let fits = (1..=255).contains(&host.len()) && port.parse::<u16>().is_ok();
    ensure!(plain && fits, "write it as HOST:PORT");
    Ok(text.to_owned())
}

pub fn default_group() -> Name {
    DEFAULT_GROUP.parse().expect("a valid name")
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum NodeState {
    #[default]
    Active,
    /// The node gets nothing new, and loops move away what it has.
    Draining,
    /// Nothing uses the node. Its row stays so that it cannot register again.
    Drained,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeRow {
    pub name: Name,
    pub http: String,
    #[serde(flatten)]
    pub kind: NodeKind,
    pub zone: Option<Name>,
    #[serde(default)]
    pub state: NodeState,
    /// The controller's flags list the node. They have its addresses, and it goes when they do.
    #[serde(default)]
    pub in_settings: bool,
}

impl NodeRow {
    pub fn new(name: Name, http: String, kind: NodeKind) -> NodeRow {
        NodeRow { name, http, kind, zone: None, state: NodeState::Active, in_settings: false }
    }

    pub fn is_pageserver(&self) -> bool {
        matches!(self.kind, NodeKind::Pageserver { .. })
    }

    pub fn is_agent(&self) -> bool {
        self.kind == NodeKind::Agent
    }
}

/// Gives a tenant a copy on one page server, takes one from another, or both.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct CopyChange {
    pub add: Option<Name>,
    pub remove: Option<Name>,
}

/// A tenant's page servers. A change is recorded, then the new server is filled, then the computes
/// are switched, and only then is the old server released. Each step is safe to repeat.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Placement {
    /// This rises with every change, so that a page server can tell an order that arrives late.
    pub generation: u64,
    /// The servers that computes read from.
    pub serving: Vec<Name>,
    pub change: Option<CopyChange>,
    /// The servers that a compute or a request may still be reading from.
    pub leaving: BTreeSet<Name>,
    /// An operator has moved the tenant here, so balancing leaves this copy alone.
    pub chosen: Option<Name>,
}

impl Placement {
    /// Every server that should have the tenant attached.
    pub fn attached(&self) -> impl Iterator<Item = &Name> {
        let added = self.change.iter().flat_map(|it| &it.add);
        self.serving
            .iter()
            .chain(added.filter(|it| !self.leaving.contains(it)))
            .chain(&self.leaving)
    }

    /// The servers that it will be on once its change is done.
    pub fn intended(&self) -> impl Iterator<Item = &Name> {
        let removed = self.change.as_ref().and_then(|it| it.remove.as_ref());
        let kept = self.serving.iter().filter(move |it| Some(*it) != removed);
        kept.chain(self.change.iter().flat_map(|it| &it.add))
    }

    pub fn is_settled(&self) -> bool {
        self.change.is_none() && self.leaving.is_empty()
    }

    /// Call this once the added server can serve.
    pub fn switch(&mut self) {
        let serving = Vec::from_iter(self.intended().cloned());
        self.leaving.extend(std::mem::replace(&mut self.serving, serving));
        self.leaving.retain(|it| !self.serving.contains(it));
        self.chosen.take_if(|it| !self.serving.contains(it));
        self.change = None;
    }
}

/// The group of safekeepers that has a branch's WAL. A move is recorded before it is tried, and is
/// never undone.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct WalHome {
    pub group: Name,
    /// The number of moves that have begun.
    pub serial: u64,
    pub moving_to: Option<Name>,
    /// The group that has released the branch, and has yet to forget it.
    pub left: Option<Name>,
}

impl WalHome {
    pub fn new(group: Name) -> WalHome {
        WalHome { group, serial: 0, moving_to: None, left: None }
    }

    pub fn is_settled(&self) -> bool {
        self.moving_to.is_none() && self.left.is_none()
    }

    pub fn groups(&self) -> impl Iterator<Item = &Name> {
        [&self.group].into_iter().chain(&self.moving_to).chain(&self.left)
    }
}

/// Placements and homes go by id, because storage has a branch before its row is made and after
/// that is removed.
#[derive(Debug, Clone, Default)]
pub struct Layout {
    pub nodes: BTreeMap<Name, NodeRow>,
    pub placements: BTreeMap<TenantId, Placement>,
    /// A branch that is not here is in the default group.
    pub homes: BTreeMap<BranchId, WalHome>,
}

impl Layout {
    /// The nodes that are not drained.
    pub fn in_use(&self) -> impl Iterator<Item = &NodeRow> {
        self.nodes.values().filter(|it| it.state != NodeState::Drained)
    }

    pub fn groups(&self) -> BTreeSet<&Name> {
        self.in_use().filter_map(|it| it.kind.group()).collect()
    }

    pub fn members<'a>(&'a self, group: &'a Name) -> impl Iterator<Item = &'a NodeRow> {
        self.in_use().filter(move |it| it.kind.group() == Some(group))
    }

    pub fn is_active(&self, node: &Name) -> bool {
        self.nodes.get(node).is_some_and(|it| it.state == NodeState::Active)
    }

    /// Whether the group has a member that stays.
    pub fn takes_branches(&self, group: &Name) -> bool {
        self.members(group).any(|it| it.state == NodeState::Active)
    }

    pub fn home(&self, branch: BranchId) -> WalHome {
        self.homes.get(&branch).cloned().unwrap_or_else(|| WalHome::new(default_group()))
    }

    pub fn placement(&self, tenant: TenantId) -> Placement {
        self.placements.get(&tenant).cloned().unwrap_or_default()
    }

    pub fn safekeepers(&self, branch: BranchId) -> Vec<SafekeeperNode> {
        let node = |row: &NodeRow| match row.kind.clone() {
            NodeKind::Safekeeper { push, replication, .. } => {
                Some(SafekeeperNode { http: row.http.clone(), push, replication })
            }
            _ => None,
        };
        self.members(&self.home(branch).group).filter_map(node).collect()
    }

    /// The addresses that a compute of the branch gets.
    pub fn storage(&self, tenant: TenantId, branch: BranchId) -> Storage {
        let node = |name| match self.nodes.get(name)? {
            NodeRow { http, kind: NodeKind::Pageserver { pages, .. }, .. } => {
                Some(PageserverNode { http: http.clone(), pages: pages.clone() })
            }
            _ => None,
        };
        let serving = self.placements.get(&tenant).into_iter().flat_map(|it| &it.serving);
        let pageservers = serving.filter_map(node).collect();
        Storage { safekeepers: self.safekeepers(branch), pageservers }
    }
}
