//! The decisions about page servers and safekeepers, in a seeded world with no clock and no network.
//!
//! `FLINT_SEED` replays a run, and `FLINT_LONG=1` gives the full sizes.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use flint_proto::TenantId;
use flint_proto::agent_api::Name;
use flint_proto::node_api::NodeKind;
use flint_proto::safekeeper_api::{Identity, Members};
use serde_json::{from_value, json};

use super::copies::{Pool, Reach, Weights};
use super::nodes::wanted_voters;
use crate::model::{CopyChange, Layout, NodeRow, NodeState, Placement, default_group};

const COPIES: usize = 2;
const ZONES: usize = 3;
const LOST_AFTER_TICKS: u64 = 15;

fn seed() -> u64 {
    std::env::var("FLINT_SEED").map_or(1, |it| it.parse().unwrap())
}

fn sized(short: usize, long: usize) -> usize {
    if std::env::var("FLINT_LONG").as_deref() == Ok("1") { long } else { short }
}

#[derive(Default)]
struct Server {
    down_since: Option<u64>,
    /// Each tenant's highest generation, and whether it is attached.
    tenants: BTreeMap<TenantId, (u64, bool)>,
}

#[derive(Default)]
struct World {
    layout: Layout,
    weights: Weights,
    servers: BTreeMap<Name, Server>,
    /// The servers that each tenant's computes read from.
    maps: BTreeMap<TenantId, Vec<Name>>,
    /// Orders to detach that are on their way, with their generations.
    in_flight: Vec<(Name, TenantId, u64)>,
    now: u64,
    /// A new leader has not seen any server be silent.
    led_since: u64,
}

impl World {
    fn new(servers: usize, tenants: usize) -> World {
        let mut world = World::default();
        (0..servers).for_each(|_| world.add_server());
        let ids = (0..tenants as u128).map(|it| TenantId::from_bytes(it.to_be_bytes()));
        world.layout.placements.extend(ids.map(|id| (id, Placement::default())));
        world.repair_at_once();
        world
    }

    fn add_server(&mut self) {
        let number = self.servers.len();
        let name: Name = format!("p{number}").parse().unwrap();
        let row = NodeRow::new(
            name.clone(),
            "".into(),
            NodeKind::Pageserver { id: None, pages: "".into() },
        );
        let zone = format!("z{}", number % ZONES).parse().ok();
        self.layout.nodes.insert(name.clone(), NodeRow { zone, ..row });
        self.servers.insert(name, Server::default());
    }

    fn reach(&self, name: &Name) -> Reach {
        match self.servers[name].down_since.map(|it| self.now - it.max(self.led_since)) {
            None | Some(0) => Reach::Answers,
            Some(..LOST_AFTER_TICKS) => Reach::Silent,
            Some(_) => Reach::Lost,
        }
    }

    fn pool(&self) -> Pool<'_> {
        Pool::new(&self.layout, &self.weights, |name| self.reach(name))
    }

    fn repairs(&self) -> Vec<(TenantId, CopyChange)> {
        let mut pool = self.pool();
        self.layout
            .placements
            .keys()
            .filter_map(|id| Some((*id, pool.repair(*id, COPIES)?)))
            .collect()
    }

    fn update(&mut self, tenant: TenantId, change: impl FnOnce(&mut Placement)) {
        let placement = self.layout.placements.get_mut(&tenant).unwrap();
        change(placement);
        placement.generation += 1;
    }

    /// Returns how many changes there were.
    fn apply_at_once(&mut self, changes: Vec<(TenantId, CopyChange)>) -> usize {
        for (tenant, change) in &changes {
            self.update(*tenant, |it| {
                it.change = Some(change.clone());
                it.switch();
                it.leaving.clear();
            });
        }
        changes.len()
    }

    fn repair_at_once(&mut self) {
        while self.apply_at_once(self.repairs()) > 0 {}
    }

    /// Returns the number of moves.
    fn balance_at_once(&mut self, rounds_max: usize) -> usize {
        let mut rounds = (0..rounds_max).map(|_| self.apply_at_once(self.pool().balance()));
        rounds.by_ref().take_while(|moves| *moves > 0).sum()
    }

    /// How far the weight of any server that takes copies is from the average, as a part of that.
    fn imbalance(&self) -> f64 {
        let pool = self.pool();
        let all =
            Vec::from_iter(pool.weights().filter(|it| pool.takes_copies(it.0)).map(|it| it.1));
        let average = all.iter().sum::<f64>() / all.len() as f64;
        all.iter().map(|it| (it / average - 1.0).abs()).fold(0.0, f64::max)
    }

    fn assert_placed(&self) {
        let pool = self.pool();
        for placement in self.layout.placements.values() {
            let zones =
                BTreeSet::from_iter(placement.serving.iter().map(|it| &self.layout.nodes[it].zone));
            assert!(placement.serving.iter().all(|it| pool.takes_copies(it)), "{placement:?}");
            assert_eq!([placement.serving.len(), zones.len()], [COPIES; 2], "{placement:?}");
        }
    }

    fn in_use(&self) -> Vec<Name> {
        let active = self.layout.nodes.values().filter(|it| it.state == NodeState::Active);
        active.map(|it| it.name.clone()).collect()
    }

    fn fault(&mut self, dice: &mut Rng) {
        let active = self.in_use();
        let name = dice.choice(&active).unwrap();
        let server = self.servers.get_mut(name).unwrap();
        match dice.u8(..12) {
            0..3 => drop(server.down_since.get_or_insert(self.now)),
            3..8 => server.down_since = None,
            8 => self.led_since = self.now,
            9 if active.len() > 1 => {
                self.layout.nodes.get_mut(name).unwrap().state = NodeState::Draining
            }
            9..11 if active.len() < 8 => self.add_server(),
            _ => {
                let tenant = *dice.choice(self.layout.placements.keys()).unwrap();
                let Placement { serving, change, .. } = self.layout.placement(tenant);
                if change.is_none() && !serving.contains(name) {
                    let change =
                        CopyChange { add: Some(name.clone()), remove: dice.choice(serving) };
                    self.update(tenant, |it| it.change = Some(change));
                }
            }
        }
    }

    /// One second, in which each loop and each order gets its turn if `lucky` says so.
    fn tick(&mut self, mut lucky: impl FnMut() -> bool) {
        self.now += 1;
        let balancing = self.now.is_multiple_of(10).then(|| self.pool().balance());
        for (tenant, change) in balancing.unwrap_or_else(|| self.repairs()) {
            self.update(tenant, |it| it.change = Some(change));
        }
        for (tenant, placement) in self.layout.placements.clone() {
            for name in Vec::from_iter(self.layout.in_use().map(|it| it.name.clone())) {
                let server = self.servers.get_mut(&name).unwrap();
                let has = server.tenants.get(&tenant).is_some_and(|it| it.1);
                match placement.attached().any(|it| *it == name) {
                    _ if server.down_since.is_some() || !lucky() => {}
                    true => drop(server.tenants.insert(tenant, (placement.generation, true))),
                    false if has => self.in_flight.push((name, tenant, placement.generation)),
                    false => {}
                }
            }
            if lucky() {
                self.maps.insert(tenant, placement.serving.clone());
            }
            if lucky() {
                self.step(tenant, &placement);
            }
        }
        for (name, tenant, generation) in
            Vec::from_iter(self.in_flight.extract_if(.., |_| lucky() && lucky()))
        {
            let known = self.servers.get_mut(&name).unwrap().tenants.get_mut(&tenant).unwrap();
            *known = if generation >= known.0 { (generation, false) } else { *known };
            let has_it =
                |name: &Name| self.servers[name].tenants.get(&tenant).is_some_and(|it| it.1);
            let serving = self.layout.placement(tenant).serving;
            assert!(
                !serving.contains(&name) || has_it(&name),
                "{name} dropped a tenant that it serves"
            );
        }
        let used =
            BTreeSet::from_iter(self.layout.placements.values().flat_map(|it| it.attached()));
        for row in self.layout.nodes.values_mut() {
            assert!(row.state != NodeState::Drained || !used.contains(&row.name));
            if row.state == NodeState::Draining && !used.contains(&row.name) {
                row.state = NodeState::Drained;
            }
        }
    }

    /// The next step of a move, as `actuate::moves` takes it.
    fn step(&mut self, tenant: TenantId, placement: &Placement) {
        let is_up = |name: &Name| self.servers[name].down_since.is_none();
        match &placement.change {
            Some(CopyChange { add: Some(new), .. }) if !is_up(new) => {
                self.update(tenant, |it| it.change = None)
            }
            Some(CopyChange { add, .. }) => {
                if let Some(new) = add {
                    let server = self.servers.get_mut(new).unwrap();
                    server.tenants.insert(tenant, (placement.generation, true));
                }
                self.update(tenant, Placement::switch);
                assert!(!self.layout.placement(tenant).serving.is_empty());
            }
            None if placement.leaving.is_empty() => {}
            None => {
                let are_lost = placement.leaving.iter().all(|it| self.reach(it) == Reach::Lost);
                if are_lost || self.maps.get(&tenant) == Some(&placement.serving) {
                    self.update(tenant, |it| it.leaving.clear());
                }
            }
        }
    }
}

#[test]
fn tenants_end_up_well_placed_after_any_faults() {
    const FAULTS_PER_WORLD: usize = 100;
    let mut dice = Rng::with_seed(seed());
    for _ in 0..sized(1000, 100_000) / FAULTS_PER_WORLD {
        let mut world = World::new(4, 12);
        world.tick(|| true);
        for _ in 0..FAULTS_PER_WORLD {
            world.fault(&mut dice);
            for (tenant, CopyChange { add, remove }) in world.repairs() {
                let mut kept = world.layout.placement(tenant).serving.into_iter().chain(add);
                let answers =
                    |it: Name| Some(&it) != remove.as_ref() && world.reach(&it) == Reach::Answers;
                assert!(
                    kept.any(answers),
                    "a repair leaves tenant {tenant} no server that answers"
                );
            }
            (0..dice.u8(..8)).for_each(|_| world.tick(|| dice.bool()));
        }
        // Those that are down now stay so for good.
        (0..ZONES).for_each(|_| world.add_server());
        (0..100).for_each(|_| world.tick(|| true));
        world.assert_placed();
        assert!(world.layout.nodes.values().all(|it| it.state != NodeState::Draining));
        assert!(world.repairs().is_empty() && world.pool().balance().is_empty());
    }
}

#[test]
fn a_large_fleet_stays_balanced() {
    let (mut dice, servers) = (Rng::with_seed(seed()), sized(20, 100));
    let mut world = World::new(servers * 4 / 5, sized(2000, 100_000));
    let check = |world: &World, after: &str, moves: usize| {
        println!("{after}: {moves} moves, within {:.1}%", world.imbalance() * 100.0);
        assert!(world.imbalance() <= 0.2, "{} after {after}", world.imbalance());
        world.assert_placed();
    };
    check(&world, "placing", 0);

    // Most tenants are small, and the largest takes a twentieth of a server.
    let heaviest = world.layout.placements.len() as f64 / servers as f64 / 2.0;
    let weight = |dice: &mut Rng| (1.0 / (1.0 - dice.f64())).min(heaviest);
    world.weights = world.layout.placements.keys().map(|id| (*id, weight(&mut dice))).collect();
    let moves = world.balance_at_once(60);
    check(&world, "the tenants have grown", moves);

    (0..servers / 5).for_each(|_| world.add_server());
    let moves = world.balance_at_once(60);
    check(&world, "a fifth of the servers were added", moves);

    for _ in 0..sized(10, 120) {
        for id in world.layout.placements.keys() {
            world.weights.extend((dice.u8(..100) == 0).then(|| (*id, weight(&mut dice))));
        }
        world.balance_at_once(1);
        assert!(world.imbalance() <= 0.2, "{} while the load shifts", world.imbalance());
    }

    for (number, name) in world.in_use().iter().take(servers / 10).enumerate() {
        match number % 2 {
            0 => world.servers.get_mut(name).unwrap().down_since = Some(0),
            _ => world.layout.nodes.get_mut(name).unwrap().state = NodeState::Draining,
        }
    }
    world.now = LOST_AFTER_TICKS;
    world.repair_at_once();
    check(&world, "a tenth of the servers were lost or drained", 0);
    world.balance_at_once(60);
    assert!(world.pool().balance().is_empty(), "balancing does not come to rest");
}

#[test]
fn a_group_loses_only_drained_members_and_gains_all_that_answer() {
    let mut dice = Rng::with_seed(seed());
    let identity = |id: u64| -> Identity {
        from_value(json!({"id": id, "raft": format!("host-{id}:1")})).unwrap()
    };
    let founded =
        json!({"group": 1, "leader": 0, "voters": {"0": ""}, "learners": {}, "is_joint": false});
    let mut members: Members = from_value(founded).unwrap();
    let mut rows = Vec::<NodeRow>::new();
    for id in 1..sized(1000, 100_000) as u64 {
        // Member 0 has no row, as if it had yet to register.
        let (group, push, replication) = (default_group(), "".into(), "".into());
        let kind = NodeKind::Safekeeper { id: Some(id), group, push, replication };
        match dice.choice(0..rows.len()).filter(|_| rows.len() > 4 || dice.bool()) {
            Some(index) => rows[index].state = NodeState::Draining,
            None => rows.push(NodeRow::new(format!("s{id}").parse().unwrap(), "".into(), kind)),
        }
        let id_of = |row: &NodeRow| row.kind.id().unwrap();
        let answering =
            rows.iter().filter(|_| dice.bool()).map(|it| (it.name.clone(), identity(id_of(it))));
        let answering = BTreeMap::from_iter(answering);
        let wanted = wanted_voters(&rows, &answering, &members).unwrap_or(members.voters.clone());
        for row in &rows {
            let is_there =
                members.voters.contains_key(&id_of(row)) || answering.contains_key(&row.name);
            assert_eq!(
                wanted.contains_key(&id_of(row)),
                is_there && row.state == NodeState::Active
            );
        }
        assert!(wanted.contains_key(&0));
        // The change may be interrupted, with both the old and the new members in the group.
        members.is_joint = dice.bool();
        members.voters.retain(|_, _| members.is_joint);
        members.voters.extend(wanted);
        rows.retain(|it| it.state == NodeState::Active || members.voters.contains_key(&id_of(it)));
    }
}
