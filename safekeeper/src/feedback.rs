//! What a branch's primary must hear: the oldest xids that its standbys need, how far its page
//! servers are, and whether its writes are refused.
//!
//! Every member tells every other what its own readers say. So a new leader
//! knows it all at once, and none of it goes through the log. Between its whole reports a member
//! sends only the branches that have changed, so a change costs the same however many there are.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Weak};
use std::time::Duration;

use flint_pg::Lsn;
use flint_proto::push::{Feedback, FeedbackNames, FullDisk};
use flint_proto::safekeeper_api::{Refusal, Refusals};
use flint_proto::{BranchId, TenantId};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, watch};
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

impl DiskReport {
    fn has_same_needs(&self, other: &DiskReport) -> bool {
        (&self.all, &self.tenants) == (&other.all, &other.tenants)
    }
}

/// The feedback of the readers that are connected to one member.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct FeedbackReport {
    /// This id is new at each start of a member, so a restart does not replace its last report.
    run: u64,
    branches: HashMap<BranchId, ReaderNeeds>,
    /// If this is set, the report covers only these branches, and the others are as they were.
    only: Option<HashSet<BranchId>>,
    own_disk: DiskReport,
    /// The number of replication streams that the member serves, over all branches.
    pub streams: u32,
}

impl Default for FeedbackReport {
    fn default() -> FeedbackReport {
        let run = flint_host::random_number();
        let (branches, own_disk) = Default::default();
        FeedbackReport { run, branches, only: None, own_disk, streams: 0 }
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
}

/// What one other member has yet to be told.
#[derive(Default)]
pub struct Changes {
    branches: Mutex<HashSet<BranchId>>,
    news: Notify,
}

impl Changes {
    pub async fn wait(&self) {
        self.news.notified().await
    }
}

#[derive(Default)]
struct State {
    own: FeedbackReport,
    subscribers: Vec<Weak<Changes>>,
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
        self.state.lock().total(tenant, branch)
    }

    pub fn watch(&self, tenant: TenantId, branch: BranchId) -> watch::Receiver<ReaderNeeds> {
        let mut state = self.state.lock();
        let total =
            state.totals.entry(branch).or_insert((tenant, Default::default())).1.subscribe();
        state.refresh(branch);
        total
    }

    /// The branches that have a reader which is not one of Flint's own, on any member.
    pub fn with_stock_readers(&self) -> HashSet<BranchId> {
        let state = self.state.lock();
        let branches = state.all_reports().flat_map(|report| &report.branches);
        branches.filter(|(_, needs)| needs.has_stock_reader).map(|(id, _)| *id).collect()
    }

    pub fn add_standby(&self, branch: BranchId, name: &str, is_stock: bool) -> StandbyFeedback<'_> {
        let mut state = self.state.lock();
        state.own.streams += 1;
        state.next_standby += 1;
        let id = state.next_standby;
        let names = FeedbackNames { standby: name.to_owned(), ..FeedbackNames::default() };
        let needs = ReaderNeeds { names, has_stock_reader: is_stock, ..ReaderNeeds::default() };
        let standby = StandbyFeedback { registry: self, branch, id, needs };
        state.set(branch, Reader::Standby(id), standby.share());
        state.announce(None);
        standby
    }

    /// The least room that any member's disk has.
    pub fn room(&self) -> DiskRoom {
        let state = self.state.lock();
        let rooms = Vec::from_iter(state.all_reports().filter_map(|report| report.own_disk.room));
        DiskRoom {
            spare_bytes: rooms.iter().map(|it| it.spare_bytes).min().unwrap_or(i64::MAX),
            is_exhausted: rooms.iter().any(|it| it.is_exhausted),
        }
    }

    pub fn set_own_disk(&self, disk: DiskReport) {
        let mut state = self.state.lock();
        let old = std::mem::replace(&mut state.own.own_disk, disk);
        state.announce(None);
        if !old.has_same_needs(&state.own.own_disk) {
            state.refresh_all();
        }
    }

    /// The controller tells every member, so refusals are not in the reports.
    pub fn set_refusals(&self, refusals: Refusals) {
        let mut state = self.state.lock();
        state.refusals = refusals;
        state.refresh_all();
    }

    /// See [`Refusal::is_lenient`].
    pub fn is_lenient(&self, tenant: TenantId) -> bool {
        self.state.lock().refusals.get(&tenant).is_some_and(|it| it.is_lenient)
    }

    pub fn subscribe(&self) -> Arc<Changes> {
        let (changes, subscribers) = (Arc::default(), &mut self.state.lock().subscribers);
        subscribers.retain(|it| it.strong_count() > 0);
        subscribers.push(Arc::downgrade(&changes));
        changes
    }

    /// This member's report, either whole or with only the branches that are among the `changes`.
    pub fn take_report(&self, changes: &Changes, is_whole: bool) -> FeedbackReport {
        let own = &self.state.lock().own;
        let only = std::mem::take(&mut *changes.branches.lock());
        if is_whole {
            return own.clone();
        }
        let branches = only.iter().filter_map(|id| Some((*id, own.branches.get(id)?.clone())));
        let (branches, own_disk) = (branches.collect(), own.own_disk.clone());
        FeedbackReport { branches, only: Some(only), own_disk, ..*own }
    }

    pub fn receive(&self, mut new: FeedbackReport) {
        let mut state = self.state.lock();
        let old = state.reports.remove(&new.run).map(|(_, old)| old).unwrap_or_default();
        let concerns_all = !old.own_disk.has_same_needs(&new.own_disk);
        let changed: Vec<_> = match new.only.take() {
            Some(only) => {
                let news = std::mem::replace(&mut new.branches, old.branches);
                only.iter().for_each(|id| drop(new.branches.remove(id)));
                new.branches.extend(news);
                only.into_iter().collect()
            }
            None => {
                let both = old.branches.keys().chain(new.branches.keys()).copied();
                both.filter(|id| old.branches.get(id) != new.branches.get(id)).collect()
            }
        };
        state.reports.insert(new.run, (Instant::now(), new));
        match concerns_all {
            true => state.refresh_all(),
            false => changed.into_iter().for_each(|id| state.refresh(id)),
        }
    }

    pub fn expire_reports(&self) {
        let state = &mut *self.state.lock();
        let count = state.reports.len();
        state.reports.retain(|_, (received, _)| received.elapsed() < STANDBY_GRACE);
        state.expiry_round += 1;
        state.totals.retain(|_, (_, total)| !total.is_closed());
        let (open, mut changed) =
            (HashSet::<_>::from_iter(state.page_servers.values()), Vec::new());
        for (branch, readers) in &mut state.readers {
            readers.retain(|reader, (heard, needs)| {
                // A page server is silent while it slows a tenant that it has refused.
                let is_refusing = needs.full.is_some() && open.contains(&(*branch, *reader));
                let lifetime = match reader {
                    _ if is_refusing => OPEN_REFUSAL_LIFETIME,
                    Reader::Standby(_) => return true,
                    Reader::LostStandbys(_) => STANDBY_GRACE,
                    Reader::PageServer(_) => PAGE_SERVER_LIFETIME,
                };
                let silence = heard.elapsed();
                let ended = needs.full.take_if(|_| !is_refusing && silence > 3 * REPORT_INTERVAL);
                if ended.is_some() || silence >= lifetime {
                    changed.push(*branch);
                }
                silence < lifetime
            });
        }
        changed.into_iter().for_each(|branch| state.sum_up(branch));
        if state.reports.len() < count {
            state.refresh_all();
        }
    }
}

impl State {
    fn all_reports(&self) -> impl Iterator<Item = &FeedbackReport> {
        self.reports.values().map(|(_, report)| report).chain([&self.own])
    }

    /// Has the other members sent a report, which includes `branch`.
    fn announce(&self, branch: Option<BranchId>) {
        for changes in self.subscribers.iter().filter_map(Weak::upgrade) {
            changes.branches.lock().extend(branch);
            changes.news.notify_one();
        }
    }

    fn set(&mut self, branch: BranchId, reader: Reader, needs: Option<ReaderNeeds>) {
        let readers = self.readers.entry(branch).or_default();
        match needs {
            Some(needs) => readers.insert(reader, (Instant::now(), needs)),
            None => readers.remove(&reader),
        };
        self.sum_up(branch);
    }

    /// Brings the branch's part of this member's report up to date with its readers.
    fn sum_up(&mut self, branch: BranchId) {
        let has_changed = match self.readers.get(&branch).filter(|readers| !readers.is_empty()) {
            Some(readers) => {
                let each = readers.values().map(|(_, needs)| needs);
                let needs = each.fold(ReaderNeeds::default(), ReaderNeeds::merge);
                self.own.branches.insert(branch, needs.clone()) != Some(needs)
            }
            None => {
                self.readers.remove(&branch);
                self.own.branches.remove(&branch).is_some()
            }
        };
        if has_changed {
            self.announce(Some(branch));
            self.refresh(branch);
        }
    }

    fn total(&self, tenant: TenantId, branch: BranchId) -> ReaderNeeds {
        let parts = self.all_reports().flat_map(|FeedbackReport { branches, own_disk, .. }| {
            [branches.get(&branch), own_disk.tenants.get(&tenant), Some(&own_disk.all)]
        });
        let mut total = ReaderNeeds::default();
        if let Some(Refusal { sentence, .. }) = self.refusals.get(&tenant) {
            (total.full, total.names.disk_user) = (Some(FullDisk::TenantLimit), sentence.clone());
        }
        parts.flatten().fold(total, ReaderNeeds::merge)
    }

    fn refresh(&self, branch: BranchId) {
        if let Some((tenant, total)) = self.totals.get(&branch) {
            let new = self.total(*tenant, branch);
            total.send_if_modified(|old| std::mem::replace(old, new) != *old);
        }
    }

    fn refresh_all(&self) {
        self.totals.keys().for_each(|branch| self.refresh(*branch));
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
            self.registry.state.lock().set(self.branch, Reader::Standby(self.id), self.share());
        }
    }

    /// A page server's needs outlive its connection, so a crash keeps the WAL that a restart needs.
    pub fn set_page_server(&self, id: u32, needs: ReaderNeeds) {
        let (mut state, reader) = (self.registry.state.lock(), Reader::PageServer(id));
        state.page_servers.insert(self.id, (self.branch, reader));
        state.set(self.branch, reader, Some(needs));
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
        let mut state = self.registry.state.lock();
        if let Some(share) = self.share() {
            let lost = Reader::LostStandbys(state.expiry_round);
            let readers = state.readers.entry(self.branch).or_default();
            let together = readers.get(&lost).into_iter().fold(share, |all, it| all.merge(&it.1));
            readers.insert(lost, (Instant::now(), together));
        }
        state.set(self.branch, Reader::Standby(self.id), None);
        state.page_servers.remove(&self.id);
        state.own.streams -= 1;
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
    fn a_report_between_the_whole_ones_has_only_what_has_changed() {
        let (sender, receiver) = (FeedbackRegistry::default(), FeedbackRegistry::default());
        let (changes, branches) = (sender.subscribe(), [(); 3].map(|()| BranchId::random()));
        let totals = branches.map(|id| receiver.watch(TenantId::random(), id));
        let mut standbys = branches.map(|id| sender.add_standby(id, "standby", false));
        let send = |is_whole| {
            let report = sender.take_report(&changes, is_whole);
            let size = report.branches.len();
            receiver.receive(report);
            (size, totals.each_ref().map(|total| total.borrow().xids.xmin))
        };
        let xmin = |xmin| Feedback { xmin, catalog_xmin: 0 };
        standbys.iter_mut().for_each(|standby| standby.set(xmin(5)));
        assert_eq!(send(false), (3, [5, 5, 5]));
        standbys[0].set(xmin(6));
        standbys[1].set(xmin(0));
        assert_eq!(send(false), (1, [6, 0, 5]));
        standbys[2].set(xmin(0));
        let _lost = sender.take_report(&changes, false);
        assert_eq!(send(true), (1, [6, 0, 0]));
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
