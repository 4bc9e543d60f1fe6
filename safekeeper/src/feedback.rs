//! What a branch's primary must hear: the oldest xids that its standbys need, how far its page
//! servers are, and whether its writes are refused.
//!
//! Every member tells every other what its own readers say. So a new leader
//! knows it all at once, and none of it goes through the log.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use flint_pg::Lsn;
use flint_proto::push::{Feedback, FeedbackNames, FullDisk};
use flint_proto::safekeeper_api::{Refusal, Refusals};
use flint_proto::{BranchId, TenantId};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::Instant;

pub const REPORT_INTERVAL: Duration = Duration::from_secs(1);
/// A standby's feedback outlives its connection, or its member, long enough to connect again.
const STANDBY_GRACE: Duration = Duration::from_secs(10);
/// A silent page server's feedback counts for long enough to let it restart.
const PAGE_SERVER_LIFETIME: Duration = Duration::from_secs(60);
/// A silent page server's refusal ends after this long even on an open stream: its host may be dead.
const OPEN_REFUSAL_LIFETIME: Duration = Duration::from_secs(300);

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
    /// Whether a member's disk needs the space of the branch's WAL.
    pub is_crowded: bool,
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
            is_crowded: self.is_crowded || other.is_crowded,
            ..self
        }
    }
}

/// How much more a disk can take.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct DiskRoom {
    /// The free space above the reserve, which is negative once the reserve is in use.
    pub spare_bytes: i64,
    /// Whether so little of the reserve is left that trickles must end.
    pub is_exhausted: bool,
}

/// What the state of one member's disk means for all branches, and for those of single tenants.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct DiskReport {
    pub all: ReaderNeeds,
    pub tenants: HashMap<TenantId, ReaderNeeds>,
    /// A member without a reserve reports none.
    pub room: Option<DiskRoom>,
}

/// The feedback of the readers that are connected to one member.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct FeedbackReport {
    /// This id is new at each start of a member, so a restart does not replace its last report.
    run: u64,
    branches: HashMap<BranchId, ReaderNeeds>,
    own_disk: DiskReport,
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
    /// The standbys whose connections ended in one round of expiry. They may soon be back, with
    /// their queries still running. They share an entry, so that no client can pile entries up.
    LostStandbys(u64),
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
    expiry_round: u64,
    readers: HashMap<BranchId, HashMap<Reader, (Instant, ReaderNeeds)>>,
    /// The open streams of page servers, by the ids that they have as standbys.
    page_servers: HashMap<u64, (BranchId, Reader)>,
    reports: HashMap<u64, (Instant, FeedbackReport)>,
    refusals: Refusals,
    totals: HashMap<BranchId, (TenantId, watch::Sender<ReaderNeeds>)>,
}

impl FeedbackRegistry {
    /// The branch's needs over all members.
    pub fn needs(&self, tenant: TenantId, branch: BranchId) -> ReaderNeeds {
        self.total(&self.state.lock(), tenant, branch)
    }

    pub fn watch(&self, tenant: TenantId, branch: BranchId) -> watch::Receiver<ReaderNeeds> {
        let mut state = self.state.lock();
        let total =
            state.totals.entry(branch).or_insert((tenant, Default::default())).1.subscribe();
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

    /// The least room that any member's disk has.
    pub fn room(&self) -> DiskRoom {
        let (state, own) = (self.state.lock(), self.own.borrow());
        let reports = state.reports.values().map(|(_, report)| report).chain([&*own]);
        let rooms = Vec::from_iter(reports.filter_map(|report| report.own_disk.room));
        DiskRoom {
            spare_bytes: rooms.iter().map(|it| it.spare_bytes).min().unwrap_or(i64::MAX),
            is_exhausted: rooms.iter().any(|it| it.is_exhausted),
        }
    }

    pub fn set_own_disk(&self, disk: DiskReport) {
        let state = self.state.lock();
        self.own.send_modify(|report| report.own_disk = disk);
        self.refresh_all(&state);
    }

    /// The controller tells every member, so refusals are not in the reports.
    pub fn set_refusals(&self, refusals: Refusals) {
        let mut state = self.state.lock();
        state.refusals = refusals;
        self.refresh_all(&state);
    }

    /// See [`Refusal::is_lenient`].
    pub fn is_lenient(&self, tenant: TenantId) -> bool {
        self.state.lock().refusals.get(&tenant).is_some_and(|it| it.is_lenient)
    }

    pub fn receive(&self, report: FeedbackReport) {
        let mut state = self.state.lock();
        state.reports.insert(report.run, (Instant::now(), report));
        self.refresh_all(&state);
    }

    pub fn expire_reports(&self) {
        let mut state = self.state.lock();
        state.reports.retain(|_, (received, _)| received.elapsed() < STANDBY_GRACE);
        state.expiry_round += 1;
        state.totals.retain(|_, (_, total)| !total.is_closed());
        let open: HashSet<_> = state.page_servers.values().copied().collect();
        state.readers.retain(|branch, readers| {
            readers.retain(|reader, (heard, needs)| {
                // A page server is silent while it slows a tenant that it has refused.
                if needs.full.is_some() && open.contains(&(*branch, *reader)) {
                    return heard.elapsed() < OPEN_REFUSAL_LIFETIME;
                }
                needs.full.take_if(|_| heard.elapsed() > 3 * REPORT_INTERVAL);
                match reader {
                    Reader::Standby(_) => true,
                    Reader::LostStandbys(_) => heard.elapsed() < STANDBY_GRACE,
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

    fn total(&self, state: &State, tenant: TenantId, branch: BranchId) -> ReaderNeeds {
        let own = self.own.borrow();
        let reports = state.reports.values().map(|(_, report)| report).chain([&*own]);
        let parts = reports.flat_map(|FeedbackReport { branches, own_disk, .. }| {
            [branches.get(&branch), own_disk.tenants.get(&tenant), Some(&own_disk.all)]
        });
        let mut total = ReaderNeeds::default();
        if let Some(Refusal { sentence, .. }) = state.refusals.get(&tenant) {
            (total.full, total.names.disk_user) = (Some(FullDisk::TenantLimit), sentence.clone());
        }
        parts.flatten().fold(total, ReaderNeeds::merge)
    }

    fn refresh(&self, state: &State, branch: BranchId) {
        if let Some((tenant, total)) = state.totals.get(&branch) {
            let new = self.total(state, *tenant, branch);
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

    /// A page server's needs outlive its connection, so a crash keeps the WAL that a restart needs.
    pub fn set_page_server(&self, id: u32, needs: ReaderNeeds) {
        let reader = Reader::PageServer(id);
        self.registry.state.lock().page_servers.insert(self.id, (self.branch, reader));
        self.registry.set(self.branch, reader, Some(needs));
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
        if let Some(share) = self.share() {
            let mut state = self.registry.state.lock();
            let lost = Reader::LostStandbys(state.expiry_round);
            let readers = state.readers.entry(self.branch).or_default();
            let together = readers.get(&lost).into_iter().fold(share, |all, it| all.merge(&it.1));
            readers.insert(lost, (Instant::now(), together));
        }
        self.registry.set(self.branch, Reader::Standby(self.id), None);
        let mut state = self.registry.state.lock();
        state.page_servers.remove(&self.id);
        self.registry.own.send_modify(|report| report.streams -= 1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn streams_that_come_and_go_leave_one_entry_with_the_oldest_xmin() {
        let (registry, branch) = (FeedbackRegistry::default(), BranchId::random());
        for xmin in 100..200 {
            registry.add_standby(branch, "standby", false).set(Feedback { xmin, catalog_xmin: 0 });
        }
        assert_eq!(registry.state.lock().readers[&branch].len(), 1);
        assert_eq!(registry.needs(TenantId::random(), branch).xids.xmin, 100);
    }

    #[test]
    fn a_silent_page_servers_refusal_lasts_as_long_as_its_stream() {
        let (registry, branch) = (FeedbackRegistry::default(), BranchId::random());
        let (stream, full) = (registry.add_standby(branch, "", false), FullDisk::PageServer(1));
        stream.set_page_server(1, ReaderNeeds { full: Some(full), ..ReaderNeeds::default() });
        let refusal_after = |seconds| {
            for (heard, _) in registry.state.lock().readers.get_mut(&branch).unwrap().values_mut() {
                *heard -= Duration::from_secs(seconds);
            }
            registry.expire_reports();
            registry.needs(TenantId::random(), branch).full
        };
        assert_eq!(refusal_after(4), Some(full));
        drop(stream);
        assert_eq!(refusal_after(0), None);
    }
}
