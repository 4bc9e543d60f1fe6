//! What a branch's primary must hear: the oldest xids that its standbys need, how far its page
//! servers are, and whose disk is full.
//!
//! Every member tells every other what its own readers say. So a new leader
//! knows it all at once, and none of it goes through the log.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use flint_pg::Lsn;
use flint_proto::BranchId;
use flint_proto::push::{Feedback, FeedbackNames, FullDisk};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::Instant;

pub const REPORT_INTERVAL: Duration = Duration::from_secs(1);
/// A standby's feedback outlives its connection, or its member, long enough to connect again.
const STANDBY_GRACE: Duration = Duration::from_secs(10);
/// A silent page server's feedback counts for long enough to let it restart.
const PAGE_SERVER_LIFETIME: Duration = Duration::from_secs(60);

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ReaderNeeds {
    pub xids: Feedback,
    /// The LSN that the most advanced page server has ingested.
    pub ingested: Lsn,
    /// Where the page server that would lose most by a crash would start again.
    pub durable: Option<Lsn>,
    /// The latest LSN at which a page server's history begins.
    pub history_start: Lsn,
    pub full: Option<FullDisk>,
    pub names: FeedbackNames,
    /// Whether any reader is not one of Flint's own.
    pub has_stock_reader: bool,
}

impl ReaderNeeds {
    fn merge(mut self, other: &ReaderNeeds) -> ReaderNeeds {
        let xids = self.xids.merge(other.xids);
        // Of two that are equal the same one always wins, so that the name does not flicker.
        let rank = |it: &ReaderNeeds| (it.xids != Feedback::default(), it.xids.xmin == xids.xmin);
        if (rank(other), &other.names.standby) > (rank(&self), &self.names.standby) {
            self.names.standby.clone_from(&other.names.standby);
        }
        if other.full > self.full {
            (self.full, self.names.disk_user) = (other.full, other.names.disk_user.clone());
        }
        ReaderNeeds {
            xids,
            ingested: self.ingested.max(other.ingested),
            durable: self.durable.into_iter().chain(other.durable).min(),
            history_start: self.history_start.max(other.history_start),
            has_stock_reader: self.has_stock_reader || other.has_stock_reader,
            ..self
        }
    }
}

/// The feedback of the readers that are connected to one member.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct FeedbackReport {
    /// This id is new at each start of a member, so a restart does not replace its last report.
    run: u64,
    branches: HashMap<BranchId, ReaderNeeds>,
    /// The state of the member's own disk, which applies to every branch.
    own_disk: ReaderNeeds,
    /// The number of replication streams that the member serves, over all branches.
    pub streams: u32,
}

impl Default for FeedbackReport {
    fn default() -> FeedbackReport {
        let run = flint_host::random_number();
        let (branches, own_disk) = Default::default();
        FeedbackReport { run, branches, own_disk, streams: 0 }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Reader {
    Standby(u64),
    /// A standby whose connection has ended. It may soon be back, with its queries still running.
    LostStandby(u64),
    PageServer(u32),
}

#[derive(Default)]
pub struct FeedbackRegistry {
    state: Mutex<State>,
    /// This member's report. It changes only while `state` is locked.
    pub own: watch::Sender<FeedbackReport>,
}

#[derive(Default)]
struct State {
    next_standby: u64,
    readers: HashMap<BranchId, HashMap<Reader, (Instant, ReaderNeeds)>>,
    reports: HashMap<u64, (Instant, FeedbackReport)>,
    totals: HashMap<BranchId, watch::Sender<ReaderNeeds>>,
}

impl FeedbackRegistry {
    /// The branch's needs over all members.
    pub fn needs(&self, branch: BranchId) -> ReaderNeeds {
        self.total(&self.state.lock(), branch)
    }

    pub fn watch(&self, branch: BranchId) -> watch::Receiver<ReaderNeeds> {
        let mut state = self.state.lock();
        let total = state.totals.entry(branch).or_default().subscribe();
        self.refresh(&state, branch);
        total
    }

    /// The branches that have a reader which is not one of Flint's own, on any member.
    pub fn with_stock_readers(&self) -> HashSet<BranchId> {
        let (state, own) = (self.state.lock(), self.own.borrow());
        let reports = state.reports.values().map(|(_, report)| report).chain([&*own]);
        let branches = reports.flat_map(|report| &report.branches);
        branches.filter(|(_, needs)| needs.has_stock_reader).map(|(id, _)| *id).collect()
    }

    pub fn add_standby(&self, branch: BranchId, name: &str, is_stock: bool) -> StandbyFeedback<'_> {
        let id = {
            let mut state = self.state.lock();
            self.own.send_modify(|report| report.streams += 1);
            state.next_standby += 1;
            state.next_standby
        };
        let names = FeedbackNames { standby: name.to_owned(), ..FeedbackNames::default() };
        let needs = ReaderNeeds { names, has_stock_reader: is_stock, ..ReaderNeeds::default() };
        let standby = StandbyFeedback { registry: self, branch, id, needs };
        self.set(branch, Reader::Standby(id), standby.share());
        standby
    }

    /// A page server's needs outlive its connection, so a crash keeps the WAL that a restart needs.
    pub fn set_page_server(&self, branch: BranchId, id: u32, needs: ReaderNeeds) {
        self.set(branch, Reader::PageServer(id), Some(needs));
    }

    pub fn set_own_disk(&self, full: Option<FullDisk>, disk_user: String) {
        let state = self.state.lock();
        let names = FeedbackNames { disk_user, ..FeedbackNames::default() };
        let own_disk = ReaderNeeds { full, names, ..ReaderNeeds::default() };
        self.own.send_modify(|report| report.own_disk = own_disk);
        self.refresh_all(&state);
    }

    pub fn receive(&self, report: FeedbackReport) {
        let mut state = self.state.lock();
        state.reports.insert(report.run, (Instant::now(), report));
        self.refresh_all(&state);
    }

    pub fn expire_reports(&self) {
        let mut state = self.state.lock();
        state.reports.retain(|_, (received, _)| received.elapsed() < STANDBY_GRACE);
        state.totals.retain(|_, total| !total.is_closed());
        state.readers.retain(|branch, readers| {
            readers.retain(|reader, (heard, needs)| {
                needs.full.take_if(|_| heard.elapsed() > 3 * REPORT_INTERVAL);
                match reader {
                    Reader::Standby(_) => true,
                    Reader::LostStandby(_) => heard.elapsed() < STANDBY_GRACE,
                    Reader::PageServer(_) => heard.elapsed() < PAGE_SERVER_LIFETIME,
                }
            });
            self.report(*branch, readers);
            !readers.is_empty()
        });
        self.refresh_all(&state);
    }

    fn set(&self, branch: BranchId, reader: Reader, needs: Option<ReaderNeeds>) {
        let mut state = self.state.lock();
        let readers = state.readers.entry(branch).or_default();
        match needs {
            Some(needs) => readers.insert(reader, (Instant::now(), needs)),
            None => readers.remove(&reader),
        };
        self.report(branch, readers);
        self.refresh(&state, branch);
    }

    fn report(&self, branch: BranchId, readers: &HashMap<Reader, (Instant, ReaderNeeds)>) {
        let each = readers.values().map(|(_, needs)| needs);
        let needs = each.fold(ReaderNeeds::default(), ReaderNeeds::merge);
        self.own.send_if_modified(|report| match readers.is_empty() {
            true => report.branches.remove(&branch).is_some(),
            false => report.branches.insert(branch, needs.clone()) != Some(needs),
        });
    }

    fn total(&self, state: &State, branch: BranchId) -> ReaderNeeds {
        let own = self.own.borrow();
        let reports = state.reports.values().map(|(_, report)| report).chain([&*own]);
        let parts =
            reports.flat_map(|it| it.branches.get(&branch).into_iter().chain([&it.own_disk]));
        parts.fold(ReaderNeeds::default(), ReaderNeeds::merge)
    }

    fn refresh(&self, state: &State, branch: BranchId) {
        if let Some(total) = state.totals.get(&branch) {
            let new = self.total(state, branch);
            total.send_if_modified(|old| std::mem::replace(old, new) != *old);
        }
    }

    fn refresh_all(&self, state: &State) {
        state.totals.keys().for_each(|branch| self.refresh(state, *branch));
    }
}

/// One connection's feedback, which counts for a grace period after this is dropped.
pub struct StandbyFeedback<'a> {
    registry: &'a FeedbackRegistry,
    branch: BranchId,
    id: u64,
    needs: ReaderNeeds,
}

impl StandbyFeedback<'_> {
    /// Whether this standby keeps the primary from removing any rows.
    pub fn holds(&self) -> bool {
        self.needs.xids != Feedback::default()
    }

    pub fn set(&mut self, xids: Feedback) {
        if std::mem::replace(&mut self.needs.xids, xids) != xids {
            self.registry.set(self.branch, Reader::Standby(self.id), self.share());
        }
    }

    fn share(&self) -> Option<ReaderNeeds> {
        match self.holds() {
            true => Some(self.needs.clone()),
            false if self.needs.has_stock_reader => {
                Some(ReaderNeeds { has_stock_reader: true, ..ReaderNeeds::default() })
            }
            false => None,
        }
    }
}

impl Drop for StandbyFeedback<'_> {
    fn drop(&mut self) {
        self.registry.set(self.branch, Reader::LostStandby(self.id), self.share());
        self.registry.set(self.branch, Reader::Standby(self.id), None);
        let _state = self.registry.state.lock();
        self.registry.own.send_modify(|report| report.streams -= 1);
    }
}
