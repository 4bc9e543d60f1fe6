//! Which page servers get a tenant's copies, and which copies move.
//!
//! A **repair** gives a tenant its number of copies on servers that stay, and is made at once.
//! **Balancing** evens out the servers' weights and parts copies that share a zone, a few at a time.

use std::collections::{BTreeMap, HashMap};

use flint_proto::TenantId;
use flint_proto::agent_api::Name;

use crate::model::{CopyChange, Layout, NodeState, Placement};

/// Balancing leaves the servers alone while all are this close to the average weight.
const TOLERANCE: f64 = 0.1;
/// In one round of balancing, a server gains or loses at most this many copies.
const MOVES_PER_ROUND_MAX: u32 = 16;

/// What one copy of each tenant costs its server, as [`weight`] gives it.
pub type Weights = HashMap<TenantId, f64>;

/// A tenant counts 1, and 1 more for each GB that it stores, for each 1,000 pages that it reads
/// from one copy in a second, and for each MB of WAL that it writes in a second.
pub fn weight(stored_bytes: f64, read_pages: f64, ingested_bytes: f64) -> f64 {
    1.0 + stored_bytes / f64::from(1 << 30)
        + read_pages / 1000.0
        + ingested_bytes / f64::from(1 << 20)
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reach {
    Answers,
    /// The server keeps its tenants, since it may be restarting, and gets no more.
    Silent,
    Lost,
}

struct Server<'a> {
    zone: Option<&'a Name>,
    is_draining: bool,
    reach: Reach,
    weight: f64,
    moves: u32,
}

impl Server<'_> {
    fn takes_copies(&self) -> bool {
        !self.is_draining && self.reach == Reach::Answers
    }
}

/// The page servers as they will be once every recorded or returned change is done.
pub struct Pool<'a> {
    servers: BTreeMap<&'a Name, Server<'a>>,
    layout: &'a Layout,
    weights: &'a Weights,
}

impl<'a> Pool<'a> {
    pub fn new(layout: &'a Layout, weights: &'a Weights, reach: impl Fn(&Name) -> Reach) -> Self {
        let servers = layout.in_use().filter(|it| it.is_pageserver()).map(|row| {
            let (zone, is_draining) = (row.zone.as_ref(), row.state == NodeState::Draining);
            (
                &row.name,
                Server { zone, is_draining, reach: reach(&row.name), weight: 0.0, moves: 0 },
            )
        });
        let mut pool = Pool { servers: servers.collect(), layout, weights };
        for (tenant, placement) in &layout.placements {
            let weight = pool.weight_of(*tenant);
            placement.intended().for_each(|name| pool.add_weight(name, weight));
        }
        pool
    }

    pub fn weights(&self) -> impl Iterator<Item = (&Name, f64)> {
        self.servers.iter().map(|(name, server)| (*name, server.weight))
    }

    fn weight_of(&self, tenant: TenantId) -> f64 {
        self.weights.get(&tenant).copied().unwrap_or(1.0)
    }

    fn add_weight(&mut self, name: &Name, weight: f64) {
        self.servers.get_mut(name).into_iter().for_each(|server| server.weight += weight);
    }

    pub fn takes_copies(&self, name: &Name) -> bool {
        self.servers.get(name).is_some_and(Server::takes_copies)
    }

    /// How many of `others` are in the server's zone. Servers without a zone share none.
    fn crowding(&self, name: &Name, others: &[&Name]) -> usize {
        let zone = |name: &Name| self.servers.get(name).and_then(|it| it.zone);
        let Some(own) = zone(name) else { return 0 };
        others.iter().filter(|it| **it != name && zone(it) == Some(own)).count()
    }

    /// The best server for a copy beside those that a tenant keeps.
    fn best(&self, kept: &[&Name], allowed: impl Fn(&Name, &Server) -> bool) -> Option<&'a Name> {
        let free = self.servers.iter().filter(|(name, server)| {
            server.takes_copies() && !kept.contains(name) && allowed(name, server)
        });
        // Weights are not negative, so their bits have their order.
        let rank = |name: &Name, it: &Server| (self.crowding(name, kept), it.weight.to_bits());
        free.min_by_key(|(name, server)| rank(name, server)).map(|(name, _)| *name)
    }

    /// The servers for a new tenant, which are fewer than `copies` if no more take any.
    pub fn choose(&self, copies: usize, allowed: impl Fn(&Name) -> bool) -> Vec<Name> {
        let mut chosen = Vec::new();
        for _ in 0..copies {
            chosen.extend(self.best(&chosen, |name, _| allowed(name)));
        }
        chosen.into_iter().cloned().collect()
    }

    /// The copy that a tenant can best do without, if it also had those on `all`.
    pub fn most_dispensable<'b>(&self, of: &[&'b Name], all: &[&Name]) -> Option<&'b Name> {
        of.iter().copied().max_by_key(|name| {
            let weight = self.servers.get(name).map(|it| it.weight.to_bits());
            (!self.takes_copies(name), self.crowding(name, all), weight)
        })
    }

    fn book(&mut self, tenant: TenantId, add: Option<&Name>, remove: Option<&Name>) -> CopyChange {
        let weight = self.weight_of(tenant);
        for (name, weight) in add.zip(Some(weight)).into_iter().chain(remove.zip(Some(-weight))) {
            if let Some(server) = self.servers.get_mut(name) {
                (server.weight, server.moves) =
                    ((server.weight + weight).max(0.0), server.moves + 1);
            }
        }
        CopyChange { add: add.cloned(), remove: remove.cloned() }
    }

    /// The next change of a tenant that has none under way. It never leaves the tenant without a
    /// server that answers, unless it has none now.
    pub fn repair(&mut self, tenant: TenantId, copies: usize) -> Option<CopyChange> {
        let Placement { serving, change: None, chosen, .. } =
            self.layout.placements.get(&tenant)?
        else {
            return None;
        };
        let is_lost = |name: &Name| self.servers.get(name).is_none_or(|it| it.reach == Reach::Lost);
        let is_retired = |name: &Name| self.servers.get(name).is_none_or(|it| it.is_draining);
        let (going, staying): (Vec<_>, Vec<_>) =
            serving.iter().partition(|name| is_lost(name) || is_retired(name));
        let worst = going.iter().copied().max_by_key(|name| (is_lost(name), is_retired(name)));
        if staying.len() < copies
            && let Some(new) = self.best(&staying, |_, _| true)
        {
            return Some(self.book(tenant, Some(new), worst));
        }
        // A lost server that nothing can replace keeps its copy, in case it comes back.
        let surplus = match going.iter().copied().find(|name| is_retired(name)) {
            Some(retired) => retired,
            None if staying.len() < copies || serving.len() <= copies => return None,
            None => worst.or_else(|| {
                let mut free = staying.clone();
                free.retain(|name| Some(*name) != chosen.as_ref());
                self.most_dispensable(&free, &staying)
            })?,
        };
        let can_spare = staying.iter().any(|name| *name != surplus && self.takes_copies(name));
        can_spare.then(|| self.book(tenant, None, Some(surplus)))
    }

    /// One round of moves. The heaviest tenants come first, so that few moves are needed.
    pub fn balance(mut self) -> Vec<(TenantId, CopyChange)> {
        let usable = self.servers.values().filter(|it| it.takes_copies());
        let (count, sum) = usable.fold((0.0, 0.0), |(n, sum), it| (n + 1.0, sum + it.weight));
        let settled = self.layout.placements.iter().filter(|(_, it)| it.is_settled());
        let mut tenants = Vec::from_iter(settled.map(|(id, it)| (self.weight_of(*id), *id, it)));
        tenants.sort_by(|a, b| b.0.total_cmp(&a.0));
        let mut moves = Vec::new();
        let mut lightest = self.lightest();
        for (weight, tenant, placement) in tenants {
            if let Some((to, from)) = self.better_place(placement, weight, sum / count, lightest) {
                moves.push((tenant, self.book(tenant, Some(to), Some(from))));
                lightest = self.lightest();
            }
        }
        moves
    }

    /// The weight of the lightest server that can still gain a copy in this round.
    fn lightest(&self) -> f64 {
        let open = |it: &&Server| it.takes_copies() && it.moves < MOVES_PER_ROUND_MAX;
        self.servers.values().filter(open).map(|it| it.weight).fold(f64::INFINITY, f64::min)
    }

    fn better_place(
        &self,
        Placement { serving, chosen, .. }: &'a Placement,
        weight: f64,
        average: f64,
        lightest: f64,
    ) -> Option<(&'a Name, &'a Name)> {
        let all = Vec::from_iter(serving);
        if !all.iter().all(|name| self.takes_copies(name)) {
            return None;
        }
        all.iter().copied().filter(|it| Some(*it) != chosen.as_ref()).find_map(|from| {
            let (source, crowding) = (&self.servers[from], self.crowding(from, &all));
            // A move that at most evens the two servers out is never worth undoing.
            let helps = |target: f64| {
                let is_uneven = source.weight > average * (1.0 + TOLERANCE)
                    || target < average * (1.0 - TOLERANCE) && source.weight > average;
                is_uneven && 2.0 * weight <= source.weight - target
            };
            if source.moves >= MOVES_PER_ROUND_MAX || crowding == 0 && !helps(lightest) {
                return None;
            }
            let kept = Vec::from_iter(all.iter().copied().filter(|it| *it != from));
            let to = self.best(&kept, |name, it| name != from && it.moves < MOVES_PER_ROUND_MAX)?;
            let there = self.crowding(to, &kept);
            (there < crowding || there == crowding && helps(self.servers[to].weight))
                .then_some((to, from))
        })
    }
}
