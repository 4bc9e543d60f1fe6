//! Tracks who streams each branch, on every member. That fills the primary's `pg_stat_replication`,
//! and keeps a slot to one user.
//!
//! The list goes to the other members with each report of feedback. A standby's positions change
//! with every commit, so they cause no report of their own.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use flint_proto::BranchId;
use flint_proto::push::{STANDBYS_MAX, Standby};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use crate::slots::Slot;

/// Another member's report counts for this long. Members report every second.
const REPORT_LIFETIME: Duration = Duration::from_secs(3);

/// The standbys that are connected to one member, and the slots that they use.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct StandbyReport {
    standbys: HashMap<BranchId, HashMap<u32, Standby>>,
    /// A temporary slot is nowhere else, so it is here with its position.
    slots: HashMap<(BranchId, String), Option<Slot>>,
}

#[derive(Default)]
pub struct Standbys(Mutex<State>);

#[derive(Default)]
struct State {
    own: StandbyReport,
    /// The last report of each other member, by its id.
    others: HashMap<u64, (Instant, StandbyReport)>,
}

impl State {
    fn all(&self) -> impl Iterator<Item = &StandbyReport> {
        let recent = self.others.values().filter(|(at, _)| at.elapsed() < REPORT_LIFETIME);
        recent.map(|(_, streams)| streams).chain([&self.own])
    }
}

impl Standbys {
    pub fn own(&self) -> StandbyReport {
        self.0.lock().own.clone()
    }

    pub fn receive(&self, member: u64, streams: StandbyReport) {
        self.0.lock().others.insert(member, (Instant::now(), streams));
    }

    /// The branch's standbys, oldest connection first, as many as a message can carry.
    pub fn of(&self, branch: BranchId) -> Vec<Standby> {
        let state = self.0.lock();
        let each = state.all().filter_map(|streams| streams.standbys.get(&branch));
        let mut all: Vec<_> = each.flat_map(HashMap::values).cloned().collect();
        all.sort_by_key(|standby| (standby.started_at, standby.id));
        all.truncate(STANDBYS_MAX);
        all
    }

    /// Makes a row for a standby, which is listed from its first [`StandbyRow::update`].
    pub fn list(&self, branch: BranchId, id: u32) -> StandbyRow<'_> {
        StandbyRow { standbys: self, branch, id }
    }

    pub fn temporary_slots(&self, branch: BranchId) -> BTreeMap<String, Slot> {
        let state = self.0.lock();
        let all = state.all().flat_map(|report| &report.slots).filter(|((id, _), _)| *id == branch);
        all.filter_map(|((_, name), slot)| Some((name.clone(), (*slot)?))).collect()
    }

    /// Takes a slot unless it is in use. Clients of two members can both get it within a second.
    pub fn use_slot(&self, branch: BranchId, name: &str) -> Option<SlotInUse<'_>> {
        let (mut state, slot) = (self.0.lock(), (branch, name.to_owned()));
        if state.all().any(|streams| streams.slots.contains_key(&slot)) {
            return None;
        }
        state.own.slots.insert(slot.clone(), None);
        Some(SlotInUse { standbys: self, slot })
    }
}

pub struct StandbyRow<'a> {
    standbys: &'a Standbys,
    branch: BranchId,
    id: u32,
}

impl StandbyRow<'_> {
    pub fn update(&self, standby: Standby) {
        let mut state = self.standbys.0.lock();
        state.own.standbys.entry(self.branch).or_default().insert(self.id, standby);
    }
}

impl Drop for StandbyRow<'_> {
    fn drop(&mut self) {
        let all = &mut self.standbys.0.lock().own.standbys;
        if let Some(of_branch) = all.get_mut(&self.branch)
            && of_branch.remove(&self.id).is_some()
            && of_branch.is_empty()
        {
            all.remove(&self.branch);
        }
    }
}

pub struct SlotInUse<'a> {
    standbys: &'a Standbys,
    slot: (BranchId, String),
}

impl SlotInUse<'_> {
    pub fn name(&self) -> &str {
        &self.slot.1
    }

    pub fn set_temporary(&self, slot: Slot) {
        self.standbys.0.lock().own.slots.insert(self.slot.clone(), Some(slot));
    }
}

impl Drop for SlotInUse<'_> {
    fn drop(&mut self) {
        self.standbys.0.lock().own.slots.remove(&self.slot);
    }
}
