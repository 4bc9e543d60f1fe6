//! The routes that this router goes by. No I/O.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use flint_proto::BranchId;
use flint_proto::agent_api::Name;
use flint_proto::router_api::{Primary, Route, Update, Version};
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::fence::Epochs;
use crate::server::{Claim, Server};

#[derive(Default)]
pub struct Table {
    pub version: Version,
    pub routers: Vec<String>,
    pub groups: Vec<Vec<String>>,
    branches: HashMap<BranchId, Arc<Branch>>,
    ids: HashMap<String, BranchId>,
    /// Servers that have left their routes, until they are not busy.
    retired: Vec<Arc<Server>>,
}

pub struct Branch {
    pub id: BranchId,
    pub tenant: Name,
    pub state: watch::Sender<State>,
    pub epochs: Epochs,
    pub waking: Mutex<Waking>,
    /// Makes replicas with the same burden take turns.
    next: AtomicUsize,
}

pub struct State {
    pub route: Route,
    pub servers: Vec<Arc<Server>>,
}

#[derive(Default)]
pub struct Waking {
    pub is_under_way: bool,
    pub ended_at: Option<Instant>,
    /// Why the last attempt failed, and whether another one is of no use.
    pub failure: Option<(&'static str, bool)>,
}

impl Branch {
    /// The claim is made under the state's lock, so a server that has been retired gets no more.
    pub fn choose(&self, reads: bool, is_pooled: bool) -> Result<Claim, Primary> {
        let State { route, servers } = &*self.state.borrow();
        let best = match reads {
            false => servers.iter().find(|it| it.is_primary),
            true => {
                let (before, after) =
                    servers.split_at(self.next.fetch_add(1, Relaxed) % servers.len().max(1));
                let rank =
                    |it: &&Arc<Server>| (it.is_suspect(), it.is_primary, it.burden(is_pooled));
                after.iter().chain(before).min_by_key(rank)
            }
        };
        best.map(Claim::new).ok_or_else(|| route.primary.clone())
    }
}

impl Table {
    pub fn find(&self, key: &str) -> Option<Arc<Branch>> {
        self.branches.get(self.ids.get(key)?).cloned()
    }

    pub fn branches(&self) -> impl Iterator<Item = &Arc<Branch>> {
        self.branches.values()
    }

    pub fn busy(&mut self) -> Vec<String> {
        self.retired.retain(|it| it.is_busy());
        self.retired.iter().map(|it| it.address.clone()).collect()
    }

    /// All that the table has, as the update of an empty one.
    pub fn whole(&self) -> Update {
        let routes = self.branches().map(|it| (it.id, Some(it.state.borrow().route.clone())));
        let (routers, groups) = (self.routers.clone(), self.groups.clone());
        Update { version: self.version, routes: routes.collect(), routers, groups }
    }

    /// Returns whether more has changed than the servers' costs.
    pub fn apply(&mut self, Update { version, routes, routers, groups }: Update) -> bool {
        let mut all = BTreeMap::new();
        if version.run != self.version.run {
            all.extend(self.branches.keys().map(|id| (*id, None)));
        } else if routers.len() != self.routers.len() {
            // The pools are shared out anew.
            all = self.whole().routes;
        }
        all.extend(routes);
        let mut has_changed = (&routers, &groups) != (&self.routers, &self.groups);
        (self.version, self.routers, self.groups) = (version, routers, groups);
        for (id, route) in all {
            has_changed |= match route {
                Some(route) => self.set(id, route),
                None => self.remove(id),
            };
        }
        has_changed
    }

    fn remove(&mut self, id: BranchId) -> bool {
        let Some(branch) = self.branches.get(&id) else { return false };
        let route = branch.state.borrow().route.clone();
        branch.epochs.end();
        self.update(id, Route { primary: Primary::Stopped, replicas: Vec::new(), ..route.clone() });
        if self.ids.get(&route.key) == Some(&id) {
            self.ids.remove(&route.key);
        }
        self.branches.remove(&id).is_some()
    }

    /// A restore gives a branch's key to another. The clients that came by that key must leave.
    fn set(&mut self, id: BranchId, route: Route) -> bool {
        if self.branches.get(&id).is_some_and(|it| it.state.borrow().route.key != route.key) {
            self.remove(id);
        }
        let is_new = self.ids.insert(route.key.clone(), id) != Some(id);
        self.update(id, route) || is_new
    }

    fn update(&mut self, id: BranchId, route: Route) -> bool {
        let mut has_changed = false;
        let branch = self.branches.entry(id).or_insert_with(|| {
            Arc::new(Branch {
                id,
                tenant: route.tenant.clone(),
                state: watch::Sender::new(State { route: route.clone(), servers: Vec::new() }),
                epochs: Epochs::default(),
                waking: Mutex::default(),
                next: 0.into(),
            })
        });
        let primary = if let Primary::At(server) = &route.primary { Some(server) } else { None };
        branch.epochs.note(route.epoch);
        branch.epochs.note_primary(primary.map(|it| &it.address));
        let wanted =
            primary.iter().map(|it| (*it, true)).chain(route.replicas.iter().map(|it| (it, false)));
        branch.state.send_modify(|state| {
            let mut old = std::mem::take(&mut state.servers);
            for (server, is_primary) in wanted {
                let size = (server.pool_size as usize / self.routers.len().max(1)).max(1);
                let same = old.iter().position(|it| {
                    (&it.address, it.is_primary, it.pool_size)
                        == (&server.address, is_primary, size)
                });
                has_changed |= same.is_none();
                let new = || Arc::new(Server::new(server.address.clone(), is_primary, size));
                let kept = same.map_or_else(new, |index| old.swap_remove(index));
                kept.cost.store(server.cost, Relaxed);
                state.servers.push(kept);
            }
            has_changed |= !old.is_empty() || state.route.epoch != route.epoch;
            has_changed |= primary.is_none() && state.route.primary != route.primary;
            old.iter().for_each(|it| it.retire());
            self.retired.extend(old);
            state.route = route.clone();
        });
        has_changed
    }
}
