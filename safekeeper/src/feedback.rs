//! What a branch's primary must hear: the oldest xids that its standbys need, how far its page
//! servers are, and whose disk is full.
//!
//! Every member tells every other what its own readers say. So a new leader
//! knows it all at once, and none of it goes through the log.

use std::collections::HashMap;
use std::time::Duration;

use flint_pg::Lsn;
use flint_proto::BranchId;
use flint_proto::push::{Feedback, FullDisk};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::Instant;

use crate::raft::MemberId;

pub const REPORT_INTERVAL: Duration = Duration::from_secs(1);
/// A silent member's standbys have had time to connect to another by then.
const REPORT_LIFETIME: Duration = Duration::from_secs(10);
/// A silent page server has had time to restart by then.
const PAGE_SERVER_LIFETIME: Duration = Duration::from_secs(60);

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Needs {
    pub xids: Feedback,
    /// Of the page server that is furthest.
    pub ingested: Lsn,
    /// Where the page server that would lose most by a crash would start again.
    pub durable: Option<Lsn>,
    pub full: Option<FullDisk>,
}

impl Needs {
    fn merge(self, other: Needs) -> Needs {
        Needs {
            xids: self.xids.merge(other.xids),
            ingested: self.ingested.max(other.ingested),
            durable: self.durable.into_iter().chain(other.durable).min(),
            full: self.full.max(other.full),
        }
    }
}

/// What one member knows at first hand.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Report {
    branches: HashMap<BranchId, Needs>,
    full: Option<FullDisk>,
    /// Of all its branches.
    pub streams: u32,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Reader {
    Standby(u64),
    PageServer(u32),
}

#[derive(Default)]
pub struct Board {
    state: Mutex<State>,
    /// This member's report. It changes only while `state` is locked.
    pub own: watch::Sender<Report>,
}

#[derive(Default)]
struct State {
    next_standby: u64,
    readers: HashMap<BranchId, HashMap<Reader, (Instant, Needs)>>,
    reports: HashMap<MemberId, (Instant, Report)>,
    totals: HashMap<BranchId, watch::Sender<Needs>>,
}

impl Board {
    /// The branch's needs over all members.
    pub fn needs(&self, branch: BranchId) -> Needs {
        self.total(&self.state.lock(), branch)
    }

    pub fn watch(&self, branch: BranchId) -> watch::Receiver<Needs> {
        let mut state = self.state.lock();
        let total = state.totals.entry(branch).or_default().subscribe();
        self.refresh(&state, branch);
        total
    }

    pub fn add_standby(&self, branch: BranchId) -> Standby<'_> {
        let mut state = self.state.lock();
        state.next_standby += 1;
        self.own.send_modify(|report| report.streams += 1);
        Standby { board: self, branch, id: state.next_standby, holds: false }
    }

    /// It outlives the connection, so that a crash does not release the WAL that the restart needs.
    pub fn set_page_server(&self, branch: BranchId, id: u32, needs: Needs) {
        self.set(branch, Reader::PageServer(id), Some(needs));
    }

    pub fn set_own_disk(&self, full: Option<FullDisk>) {
        let state = self.state.lock();
        self.own.send_if_modified(|report| std::mem::replace(&mut report.full, full) != full);
        self.refresh_all(&state);
    }

    pub fn receive(&self, member: MemberId, report: Report) {
        let mut state = self.state.lock();
        state.reports.insert(member, (Instant::now(), report));
        self.refresh_all(&state);
    }

    pub fn forget_the_silent(&self) {
        let mut state = self.state.lock();
        state.reports.retain(|_, (received, _)| received.elapsed() < REPORT_LIFETIME);
        state.totals.retain(|_, total| !total.is_closed());
        state.readers.retain(|branch, readers| {
            readers.retain(|reader, (heard, needs)| {
                needs.full.take_if(|_| heard.elapsed() > 3 * REPORT_INTERVAL);
                matches!(reader, Reader::Standby(_)) || heard.elapsed() < PAGE_SERVER_LIFETIME
            });
            self.report(*branch, readers);
            !readers.is_empty()
        });
        self.refresh_all(&state);
    }

    fn set(&self, branch: BranchId, reader: Reader, needs: Option<Needs>) {
        let mut state = self.state.lock();
        let readers = state.readers.entry(branch).or_default();
        match needs {
            Some(needs) => readers.insert(reader, (Instant::now(), needs)),
            None => readers.remove(&reader),
        };
        self.report(branch, readers);
        self.refresh(&state, branch);
    }

    fn report(&self, branch: BranchId, readers: &HashMap<Reader, (Instant, Needs)>) {
        let needs = readers.values().map(|(_, needs)| *needs).reduce(Needs::merge);
        self.own.send_if_modified(|report| match needs {
            Some(needs) => report.branches.insert(branch, needs) != Some(needs),
            None => report.branches.remove(&branch).is_some(),
        });
    }

    fn total(&self, state: &State, branch: BranchId) -> Needs {
        let own = self.own.borrow();
        let reports = state.reports.values().map(|(_, report)| report).chain([&*own]);
        reports.fold(Needs::default(), |total, report| {
            let needs = report.branches.get(&branch).copied().unwrap_or_default();
            total.merge(Needs { full: needs.full.max(report.full), ..needs })
        })
    }

    fn refresh(&self, state: &State, branch: BranchId) {
        if let Some(total) = state.totals.get(&branch) {
            let new = self.total(state, branch);
            total.send_if_modified(|old| std::mem::replace(old, new) != new);
        }
    }

    fn refresh_all(&self, state: &State) {
        state.totals.keys().for_each(|branch| self.refresh(state, *branch));
    }
}

/// One connection's feedback, which is released when this is dropped.
pub struct Standby<'a> {
    board: &'a Board,
    branch: BranchId,
    id: u64,
    holds: bool,
}

impl Standby<'_> {
    /// Whether it keeps the primary from removing anything.
    pub fn holds(&self) -> bool {
        self.holds
    }

    pub fn set(&mut self, xids: Feedback) {
        self.holds = xids != Feedback::default();
        let needs = self.holds.then_some(Needs { xids, ..Needs::default() });
        self.board.set(self.branch, Reader::Standby(self.id), needs);
    }
}

impl Drop for Standby<'_> {
    fn drop(&mut self) {
        self.set(Feedback::default());
        let _state = self.board.state.lock();
        self.board.own.send_modify(|report| report.streams -= 1);
    }
}
