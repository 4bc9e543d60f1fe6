//! Two groups under seeded faults, with no real clock, disk or network.
//!
//! A primary writes one branch and a reader asks where it ends, while members crash, freeze, lose
//! their disks and their links, the voters change, and the branch moves between the groups. No two
//! members may apply different entries, nothing acknowledged may be lost, no fresh read may be
//! stale, and once the faults end everything must finish.
//!
//! `FLINT_SEED` is the seed of the first run. `FLINT_LONG=1` injects 100,000 faults.

mod node;
mod runtime;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use flint_pg::Lsn;
use openraft::async_runtime::WatchReceiver;
use openraft::type_config::TypeConfigExt;
use openraft::{ChangeMembers, EntryPayload, LinearizerOption, Precondition};
use parking_lot::Mutex;

use self::node::{Node, Sim, World, ids_of};
use crate::branch::{Action, Handover, Outcome, Rejection, Stage};
use crate::machine::tests::{BRANCH, FIRST, ORIGIN, Primary, command, create};
use crate::membership::{Addresses, Step, next_step, to_nodes};
use crate::raft::{LogId, MemberId};
use crate::testing::addresses;

const FAULTS_IN_A_RUN: u64 = 100;

/// What the clients and the controller know.
#[derive(Default)]
struct Known {
    primary: Primary,
    /// The highest epoch and end of a whole record that a group has acknowledged.
    acknowledged: (u64, Lsn),
    commits: u64,
    /// The serial of the last move that was ordered, and that of the last one that has finished.
    moves: (u64, u64),
    /// Each step of a move so far, with the group that it was for.
    steps: Vec<(u64, Action)>,
    /// The voters that each group should have, and whether it has them.
    wanted: [(Addresses, bool); 2],
}

#[derive(Clone, Default)]
struct Simulation {
    world: World,
    known: Arc<Mutex<Known>>,
}

impl Simulation {
    fn roll(&self, sides: u64) -> u64 {
        self.world.0.lock().dice.u64(..sides)
    }

    async fn pause(&self, millis_max: u64) {
        Sim::sleep(Duration::from_millis(1 + self.roll(millis_max))).await
    }

    /// One of the group's members that take themselves for its leader, even if it is frozen.
    async fn some_leader(&self, group: u64) -> MemberId {
        loop {
            let mut all = Vec::from_iter(self.world.0.lock().running.values().cloned());
            all.retain(|node| node.id / 10 == group && node.raft.is_leader());
            match all.len() as u64 {
                0 => self.pause(50).await,
                count => return all[self.roll(count) as usize].id,
            }
        }
    }

    async fn propose(&self, group: u64, action: Action) -> Option<Outcome> {
        let write =
            async move |node: Node| node.raft.client_write(command(action)).await.ok()?.data;
        let call = self.world.call((0, self.some_leader(group).await), write);
        let outcome = Sim::timeout(Duration::from_millis(200), call).await.ok().flatten();
        if outcome.is_none() {
            self.pause(50).await;
        }
        outcome
    }

    async fn insist(&self, group: u64, action: Action) -> Outcome {
        loop {
            if let Some(outcome) = self.propose(group, action.clone()).await {
                return outcome;
            }
        }
    }

    /// The primary tries both groups, so either would be found out if it served out of turn.
    async fn write(self) {
        let (mut epoch, mut sent, mut group) = (0, 0, 0);
        let (mut is_restarting, mut is_greeted) = (true, false);
        loop {
            self.pause(60).await;
            is_restarting |= self.roll(100) == 0;
            let action = if is_restarting {
                Action::NewEpoch { after: epoch, claim: epoch }
            } else if !is_greeted {
                Action::Greet { tenant: ORIGIN.tenant, epoch }
            } else {
                let (end, primary) =
                    (sent + 1 + self.roll(150) as usize, &mut self.known.lock().primary);
                while primary.wal.len() < end {
                    primary.write(80, epoch as u8);
                }
                let wal = Bytes::copy_from_slice(&primary.wal[sent..end]);
                Action::Append { epoch, start: FIRST + sent as u64, wal }
            };
            let outcome = self.propose(group, action).await;
            is_greeted = matches!(outcome, Some(Ok(_)));
            let now = match outcome {
                Some(Ok(now)) => now,
                // An append that was given up on has got in after all.
                Some(Err(Rejection::WrongStart { offered, expected })) if offered < expected => {
                    continue;
                }
                None | Some(Err(Rejection::NoBranch(_) | Rejection::Elsewhere(_))) => {
                    group = self.roll(2);
                    continue;
                }
                Some(Err(rejection)) => panic!("group {group} rejects the primary: {rejection}"),
            };
            let (known, accepted) = (&mut *self.known.lock(), (now.accepted - FIRST) as usize);
            assert!(now.end >= known.acknowledged.1, "group {group} has lost a commit");
            if std::mem::take(&mut is_restarting) {
                known.primary.wal.truncate(accepted);
                known.primary.records.retain(|record| record.1 <= accepted);
            } else {
                assert!(accepted >= sent, "group {group} has lost part of a record");
            }
            known.commits += u64::from(now.end > known.acknowledged.1);
            (epoch, sent, known.acknowledged) = (now.epoch, accepted, (now.epoch, now.end));
        }
    }

    async fn read(self) {
        loop {
            self.pause(40).await;
            let (leader, before) =
                (self.some_leader(self.roll(2)).await, self.known.lock().acknowledged);
            let world = self.world.clone();
            let ask = async move |node: Node| {
                let lease = LinearizerOption::new(Some(crate::fresh::LEASE), true);
                let committed = node.raft.get_local_read_linearizer(lease).await.ok()?;
                committed.await_ready(&node.raft).await.ok()?;
                let branch = node.branches.lock().existing(BRANCH)?.clone();
                let now = (branch.last_move.stage == Stage::Serving).then(|| branch.position())?;
                assert!((now.epoch, now.end) >= before, "member {leader} gives a stale answer");
                Some(())
            };
            runtime::spawn_in(0, async move { world.call((0, leader), ask).await });
        }
    }

    /// Finishes each move that has been ordered. The branch is in group 0 after an even number.
    async fn move_branch(self) {
        for serial in 1.. {
            while self.known.lock().moves.0 < serial {
                self.pause(100).await;
            }
            let (source, target) = ((serial + 1) % 2, serial % 2);
            let step = async |group, action: Action| {
                self.known.lock().steps.push((group, action.clone()));
                self.insist(group, action).await.unwrap()
            };
            step(source, Action::Release { serial }).await;
            let handover: Handover = loop {
                let read = async move |node: Node| {
                    node.branches.lock().existing(BRANCH)?.handover(BRANCH, serial).ok()
                };
                if let Some(handover) =
                    self.world.call((0, self.some_leader(source).await), read).await
                {
                    break handover;
                }
            };
            let (start, at) =
                (step(target, Action::Adopt(handover.into())).await.accepted, handover.position);
            if start < at.accepted {
                let range = (start - FIRST) as usize..(at.accepted - FIRST) as usize;
                let wal = self.known.lock().primary.wal.get(range).map(Bytes::copy_from_slice);
                let append = Action::Append { epoch: at.epoch, start, wal: wal.unwrap() };
                // A repetition is rejected.
                self.insist(target, append).await.ok();
            }
            step(source, Action::Forget { serial }).await;
            self.known.lock().moves.1 = serial;
        }
    }

    async fn change_members(self, group: u64) {
        loop {
            self.pause(100).await;
            let wanted = self.known.lock().wanted[group as usize].0.clone();
            let step = {
                let wanted = wanted.clone();
                move |node| take_step(node, wanted)
            };
            let is_done = self.world.call((0, self.some_leader(group).await), step).await.is_some();
            let known = &mut self.known.lock().wanted[group as usize];
            known.1 = is_done && known.0 == wanted;
        }
    }

    /// Whether every set of voters that has this member, or may soon, can do without its disk.
    fn may_wipe(&self, id: MemberId) -> bool {
        let world = self.world.0.lock();
        let mut configs =
            vec![BTreeSet::from_iter(self.known.lock().wanted[id as usize / 10].0.keys().copied())];
        for disk in world.disks.values() {
            let memberships = disk.log.iter().rev().filter_map(|entry| match &entry.payload {
                EntryPayload::Membership(it) => Some(it.get_joint_config().clone()),
                _ => None,
            });
            configs.extend(memberships.take(2).flatten());
        }
        let is_whole = |other: &&MemberId| **other != id && world.disks[other].is_whole();
        configs
            .iter()
            .all(|it| !it.contains(&id) || it.iter().filter(is_whole).count() > it.len() / 2)
    }

    async fn inject_fault(&self) {
        let group = self.roll(2);
        let (ids, world) = (ids_of(group), &self.world);
        let leads =
            |id: &&MemberId| world.0.lock().running.get(id).is_some_and(|it| it.raft.is_leader());
        let leader = ids.iter().find(leads).filter(|_| self.roll(2) == 0);
        let id = *leader.unwrap_or(&ids[self.roll(5) as usize]);
        let other = ids[self.roll(5) as usize];
        match self.roll(10) {
            0 => world.crash(id),
            1 => {
                world.crash(id);
                if self.may_wipe(id) {
                    world.0.lock().disks.insert(id, Default::default());
                }
                world.start(id, BTreeSet::new()).await;
            }
            2 if world.0.lock().running.contains_key(&id) => runtime::freeze(id),
            2 | 3 => world.0.lock().cut.extend(ids.iter().flat_map(|it| [(id, *it), (*it, id)])),
            4 => world.0.lock().cut.extend([(id, other)]),
            5 => world.0.lock().slow.extend(ids.iter().map(|it| (id, *it))),
            6 => {
                let moves = &mut self.known.lock().moves;
                moves.0 = moves.1 + 1;
            }
            7 => {
                let steps = self.known.lock().steps.clone();
                let late = steps.get(self.roll(steps.len() as u64 + 1) as usize).cloned();
                if let Some(((group, action), all)) = late.zip(Some(self.clone())) {
                    runtime::spawn_in(0, async move { all.insist(group, action).await });
                }
            }
            _ => {
                let voters = ids.iter().copied().filter(|it| *it == other || self.roll(5) < 3);
                let wanted = addresses(&Vec::from_iter(voters));
                self.known.lock().wanted[group as usize] = (wanted, false);
            }
        }
    }

    async fn heal(&self, group: u64) {
        for id in ids_of(group) {
            runtime::thaw(id);
            self.world.start(id, BTreeSet::new()).await;
        }
        let world = &mut *self.world.0.lock();
        world.cut.retain(|link| link.0 / 10 != group);
        world.slow.retain(|link| link.0 / 10 != group);
    }

    /// Returns the number of commits and of moves, and both groups' logs.
    async fn run(self) -> (u64, u64, BTreeMap<(u64, u64), LogId>) {
        for (group, size) in [(0, 3), (1, 1)] {
            let founders = &ids_of(group)[..size];
            for id in ids_of(group) {
                let own = founders.iter().copied().filter(|_| founders.contains(&id));
                self.world.start(id, own.collect()).await;
            }
            self.known.lock().wanted[group as usize].0 = addresses(founders);
            runtime::spawn_in(0, self.clone().change_members(group));
        }
        self.insist(0, create().action).await.unwrap();
        Sim::sleep(Duration::from_secs(1)).await;
        runtime::spawn_in(0, self.clone().write());
        runtime::spawn_in(0, self.clone().read());
        runtime::spawn_in(0, self.clone().move_branch());
        for _ in 0..FAULTS_IN_A_RUN {
            self.inject_fault().await;
            self.pause([20, 300, 1500][self.roll(3) as usize]).await;
            if self.roll(2) == 0 {
                self.heal(self.roll(2)).await;
            }
        }
        self.heal(0).await;
        self.heal(1).await;
        let commits = self.known.lock().commits;
        for _ in 0..300 {
            Sim::sleep(Duration::from_millis(200)).await;
            let known = self.known.lock();
            if known.commits > commits
                && known.moves.0 == known.moves.1
                && known.wanted.iter().all(|it| it.1)
            {
                return (known.commits, known.moves.1, self.world.0.lock().applied.clone());
            }
        }
        let nodes = Vec::from_iter(self.world.0.lock().running.values().cloned());
        nodes.iter().for_each(|node| println!("{}", *node.raft.metrics().borrow_watched()));
        panic!("the groups are stuck although the faults have ended");
    }
}

/// Returns `Some` if the members are the wanted ones already.
async fn take_step(node: Node, wanted: Addresses) -> Option<()> {
    node.raft.ensure_linearizable(openraft::ReadPolicy::ReadIndex).await.ok()?;
    let (stored, _) =
        node.memberships().await.filter(|(effective, committed)| effective == committed)?;
    let known = addresses(&Vec::from_iter(stored.nodes().map(|(id, _)| *id)));
    let mut step = next_step(stored.membership(), &known, &wanted, &BTreeSet::new());
    if let Step::Wait(_) = step {
        let ready = crate::regroup::ready(&node.raft, &wanted).await;
        step = next_step(stored.membership(), &known, &wanted, &ready);
    }
    let unchanged =
        [Precondition::LastMembershipLogId { last_membership_log_id: *stored.log_id() }];
    let _written = match step {
        Step::Done => return Some(()),
        Step::Wait(_) => return None,
        Step::SetAddresses(all) => {
            node.raft
                .change_membership_if(ChangeMembers::SetNodes(to_nodes(all)), true, unchanged)
                .await
        }
        Step::Append(next) => {
            node.raft.append_membership(next, EntryPayload::Blank, unchanged).await
        }
    };
    None
}

fn run(seed: u64) -> (u64, u64, BTreeMap<(u64, u64), LogId>) {
    println!("FLINT_SEED={seed}");
    let simulation = Simulation::default();
    simulation.world.0.lock().dice.seed(seed);
    let outcome = runtime::run(simulation.clone().run());
    // The members and the world refer to each other.
    drop(std::mem::take(&mut *simulation.world.0.lock()));
    outcome
}

#[test]
fn nothing_is_lost_or_stale_and_a_seed_gives_the_same_run_again() {
    let first = std::env::var("FLINT_SEED").map_or(1, |it| it.parse().unwrap());
    let is_long = std::env::var("FLINT_LONG").as_deref() == Ok("1");
    let runs = if is_long { 100_000 / FAULTS_IN_A_RUN } else { 3 };
    let counts = (first..first + runs).map(run).map(|(commits, moves, _)| (commits, moves));
    let (commits, moves) = counts.fold((0, 0), |all, one| (all.0 + one.0, all.1 + one.1));
    println!("{commits} commits and {moves} moves");
    assert!(commits > 20 * runs && moves > runs, "too little got done between the faults");
    assert!(run(first) == run(first), "the run depends on more than its seed");
}
