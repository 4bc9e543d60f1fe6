//! Changing the layout: in the database first, and then in the copy that everything reads.

use std::sync::Arc;

use anyhow::Result;
use flint_control::events::EventKind;
use flint_proto::agent_api::Name;
use flint_proto::{BranchId, TenantId};
use flint_service::{ApiError, ApiResult};
use parking_lot::RwLockReadGuard;

use super::Fleet;
use crate::model::{Layout, NodeRow, NodeState, Placement, Subject, TenantRow, WalHome};
use crate::plan::copies::{Pool, Reach, Weights};
use crate::plan::placement::Host;

impl Fleet {
    pub fn layout(&self) -> RwLockReadGuard<'_, Layout> {
        self.storage.layout.read_recursive()
    }

    pub fn reach(&self, pageserver: &Name) -> Reach {
        match self.storage.silent_for(pageserver) {
            None => Reach::Answers,
            Some(time) if time < self.lost_after => Reach::Silent,
            Some(_) => Reach::Lost,
        }
    }

    pub fn copies(&self, tenant: &TenantRow) -> usize {
        tenant.policy.limits.copies.unwrap_or(self.default_copies) as usize
    }

    /// The agents that take new endpoints.
    pub fn hosts(&self) -> Vec<Host> {
        let layout = self.layout();
        let rows =
            layout.nodes.values().filter(|it| it.is_agent() && it.state == NodeState::Active);
        let host = |NodeRow { name, zone, .. }: NodeRow| Host {
            is_away: self.agents.is_away(&name),
            name,
            zone,
        };
        rows.cloned().map(host).collect()
    }

    pub fn note_drained(&self, node: &Name) -> Result<()> {
        let drained = self.update_node(node, |row| {
            let draining = row.as_mut().filter(|it| it.state == NodeState::Draining);
            draining.map(|it| it.state = NodeState::Drained)
        })?;
        if drained.is_some() {
            tracing::info!("{node} is drained");
            let message = format!("Node {node} was drained on request, and holds nothing now.");
            self.record_event(Subject::NODE, EventKind::Node, &message);
        }
        Ok(())
    }

    /// This takes time in proportion to the number of tenants.
    pub fn with_pool<T>(&self, decide: impl FnOnce(Pool) -> T) -> T {
        let weights: Arc<Weights> = self.weights.lock().clone();
        tokio::task::block_in_place(|| {
            decide(Pool::new(&self.layout(), &weights, |name| self.reach(name)))
        })
    }

    /// `change` gets the row, or `None`, and leaves what is to be saved.
    pub fn update_node<T>(
        &self,
        name: &Name,
        change: impl FnOnce(&mut Option<NodeRow>) -> T,
    ) -> Result<T> {
        let save = |row: Option<&_>| self.store.set_node(name, row);
        self.update(name.clone(), (|it| &it.nodes, |it| &mut it.nodes), change, save)
    }

    /// A placement that changes gets the next generation.
    pub fn update_placement<T>(
        &self,
        tenant: TenantId,
        change: impl FnOnce(&mut Option<Placement>) -> T,
    ) -> Result<T> {
        let change = |placement: &mut Option<Placement>| {
            let (before, outcome) = (placement.clone(), change(placement));
            if let Some(after) = placement.as_mut().filter(|it| Some(&**it) != before.as_ref()) {
                after.generation = after.generation.max(before.map_or(0, |it| it.generation) + 1);
            }
            outcome
        };
        let save = |row: Option<&_>| self.store.set_placement(tenant, row);
        self.update(tenant, (|it| &it.placements, |it| &mut it.placements), change, save)
    }

    pub fn set_home(&self, branch: BranchId, home: Option<WalHome>) -> Result<()> {
        let save = |row: Option<&_>| self.store.set_wal_home(branch, row);
        self.update(branch, (|it| &it.homes, |it| &mut it.homes), |old| *old = home, save)
    }

    /// Records a home that has a new group, unless the drain of that group's last member has begun.
    pub fn enter_group(&self, branch: BranchId, home: WalHome) -> ApiResult<()> {
        let group = home.moving_to.as_ref().unwrap_or(&home.group).clone();
        let save = |row: Option<&_>| self.store.set_wal_home(branch, row);
        let enter = |old: &mut _| self.layout().takes_branches(&group).then(|| *old = Some(home));
        let entered = self.update(branch, (|it| &it.homes, |it| &mut it.homes), enter, save)?;
        entered.ok_or_else(|| ApiError::unavailable(format!("group \"{group}\" is being drained")))
    }

    fn update<K: Ord, V: Clone + PartialEq, T>(
        &self,
        key: K,
        (table, table_mut): Table<K, V>,
        change: impl FnOnce(&mut Option<V>) -> T,
        save: impl FnOnce(Option<&V>) -> Result<()>,
    ) -> Result<T> {
        tokio::task::block_in_place(|| {
            // Readers go on while the database syncs, and other writers wait.
            let layout = self.storage.layout.upgradable_read();
            let mut row = table(&layout).get(&key).cloned();
            let outcome = change(&mut row);
            if row.as_ref() != table(&layout).get(&key) {
                save(row.as_ref())?;
                let mut layout = parking_lot::RwLockUpgradableReadGuard::upgrade(layout);
                match row {
                    Some(row) => table_mut(&mut layout).insert(key, row),
                    None => table_mut(&mut layout).remove(&key),
                };
            }
            Ok(outcome)
        })
    }
}

type Map<K, V> = std::collections::BTreeMap<K, V>;
type Table<K, V> = (fn(&Layout) -> &Map<K, V>, fn(&mut Layout) -> &mut Map<K, V>);
