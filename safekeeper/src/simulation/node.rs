//! A simulated member: openraft with our settings and rules, on a disk and a network in memory.
//! It takes no snapshots.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Debug;
use std::io;
use std::ops::RangeBounds;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use futures_util::{Stream, TryStreamExt};
use openraft::async_runtime::WatchReceiver;
use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::{RPCOption, RaftNetworkV2};
use openraft::raft::{
    AppendEntriesRequest, AppendResult, SnapshotResponse, TransferLeaderRequest,
    TransferLeaderResponse, VoteRequest, VoteResponse,
};
use openraft::storage::{EntryResponder, IOFlushed, RaftLogStorage, RaftStateMachine};
use openraft::type_config::TypeConfigExt;
use openraft::type_config::alias::SnapshotOf;
use openraft::{
    BasicNode, EntryPayload, Instant as _, LogState, RaftLogReader, RaftNetworkFactory, ReadPolicy,
};
use parking_lot::Mutex;

use super::runtime::{self, Simulated};
use crate::admission::{LogStatus, Report, floor_from, may_vote};
use crate::branch::{Branches, Command, Outcome};
use crate::election::{ElectionTimer, Heard, TICK};
use crate::membership::{is_voter, to_nodes};
use crate::raft::{Entry, LogId, MemberId, SnapshotMeta, StoredMembership, VOTE_LEASE, Vote};

openraft::declare_raft_types!(
    pub Sim:
        D = Command,
        R = Option<Outcome>,
        Node = BasicNode,
        LeaderId = openraft::impls::leader_id_std::LeaderId<u64, u64>,
        AsyncRuntime = Simulated,
);

const SYNC_TIME: Duration = Duration::from_millis(2);
const ANSWER_WAIT: Duration = Duration::from_secs(2);

/// Members 1 to 5 can be in group 0, and members 11 to 15 in group 1.
pub fn ids_of(group: u64) -> Vec<MemberId> {
    (1..=5).map(|number| group * 10 + number).collect()
}

#[derive(Default)]
pub struct State {
    pub dice: fastrand::Rng,
    pub disks: BTreeMap<MemberId, Disk>,
    pub running: BTreeMap<MemberId, Node>,
    /// The links that lose every message, or hold it for long, each in one direction.
    pub cut: BTreeSet<(MemberId, MemberId)>,
    pub slow: BTreeSet<(MemberId, MemberId)>,
    /// The entry that was applied at each index of each group's log.
    pub applied: BTreeMap<(u64, u64), LogId>,
}

#[derive(Clone, Default)]
pub struct World(pub Arc<Mutex<State>>);

#[derive(Default)]
pub struct Disk {
    pub floor: Option<LogStatus>,
    vote: Option<Vote>,
    pub log: Vec<Entry>,
    /// A crash keeps only this many entries.
    synced: usize,
}

#[derive(Clone)]
pub struct Node {
    pub id: MemberId,
    pub raft: openraft::Raft<Sim, Machine>,
    pub branches: Arc<Mutex<Branches>>,
    world: World,
}

impl Disk {
    fn status(&self) -> LogStatus {
        let term = self.vote.map_or(0, |vote| vote.leader_id.term);
        LogStatus { group: None, term, last: self.log.last().map(|entry| entry.log_id) }
    }

    /// Whether the member has joined, and lacks nothing that it may have promised.
    pub fn is_whole(&self) -> bool {
        self.floor
            .is_some_and(|floor| self.log[..self.synced].last().map(|it| it.log_id) >= floor.last)
    }
}

impl World {
    fn disk<T>(&self, id: MemberId, work: impl FnOnce(&mut Disk) -> T) -> T {
        work(self.0.lock().disks.entry(id).or_default())
    }

    /// Starts a member that is not running, or does nothing.
    pub async fn start(&self, id: MemberId, founders: BTreeSet<MemberId>) {
        if self.0.lock().running.contains_key(&id) {
            return;
        }
        let (world, branches) = (self.clone(), Arc::<Mutex<Branches>>::default());
        let (own, config) = (Own { world: world.clone(), id }, Arc::new(crate::raft::config()));
        let machine =
            Machine { own: own.clone(), branches: branches.clone(), meta: Default::default() };
        let raft =
            runtime::spawn_in(id, openraft::Raft::new(id, config, own.clone(), own, machine));
        let node = Node { id, raft: raft.await.unwrap().unwrap(), branches, world };
        self.0.lock().running.insert(id, node.clone());
        runtime::spawn_in(id, node.take_part(founders));
    }

    pub fn crash(&self, id: MemberId) {
        runtime::kill(id);
        let _node = self.0.lock().running.remove(&id);
        self.disk(id, |disk| disk.log.truncate(disk.synced));
    }

    async fn carry(&self, link: (MemberId, MemberId)) {
        let delay = {
            let State { dice, cut, slow, .. } = &mut *self.0.lock();
            let longest = if slow.contains(&link) { 1_500_000 } else { 3000 };
            if cut.contains(&link) {
                2 * ANSWER_WAIT
            } else {
                Duration::from_micros(dice.u64(100..longest))
            }
        };
        Sim::sleep(delay).await
    }

    /// Has `to` do some work for `from`. It may do so although the caller has given up or crashed.
    pub async fn call<T: Send + 'static, F: Future<Output = Option<T>> + Send + 'static>(
        &self,
        (from, to): (MemberId, MemberId),
        work: impl FnOnce(Node) -> F + Send + 'static,
    ) -> Option<T> {
        let (world, is_lost) = (self.clone(), self.0.lock().cut.contains(&(from, to)));
        let answer = runtime::spawn_in(0, async move {
            world.carry((from, to)).await;
            let node = world.0.lock().running.get(&to).cloned().filter(|_| !is_lost)?;
            let answer = runtime::spawn_in(to, work(node)).await;
            world.carry((to, from)).await;
            answer.ok()?
        });
        Sim::timeout(ANSWER_WAIT, answer).await.ok()?.ok()?
    }
}

impl Node {
    fn floor(&self) -> Option<LogStatus> {
        self.world.disk(self.id, |disk| disk.floor)
    }

    pub async fn memberships(&self) -> Option<(StoredMembership, StoredMembership)> {
        let both = self.raft.with_raft_state(|state| {
            let both = &state.membership_state;
            ((**both.effective()).clone(), (**both.committed()).clone())
        });
        both.await.ok()
    }

    async fn report(self) -> Option<Report> {
        let leads = self.raft.get_read_log_id(ReadPolicy::ReadIndex).await.is_ok();
        let (effective, committed) = self.memberships().await?;
        let log = self.world.disk(self.id, |it| it.status().max(it.floor.unwrap_or_default()));
        Some(Report { log, leads, effective, committed, ..Report::default() })
    }

    async fn join(&self, founders: &BTreeSet<MemberId>) {
        let Node { id, world, raft, .. } = self;
        let floor = loop {
            let others = ids_of(id / 10).into_iter().filter(|other| other != id);
            let ask = |to| async move { (to, world.call((*id, to), Node::report).await) };
            match floor_from(*id, founders, &join_all(others.map(ask)).await.into_iter().collect())
            {
                Ok(floor) => break LogStatus { group: Some(id / 10), ..floor },
                Err(_) => Sim::sleep(Duration::from_millis(200)).await,
            }
        };
        if floor.has_history() {
            Sim::sleep(VOTE_LEASE).await;
            raft.vote(VoteRequest::new(Vote::new(floor.term, id + 1), floor.last)).await.unwrap();
        }
        world.disk(*id, |disk| disk.floor = Some(floor));
        if founders.first() == Some(id) {
            let voters = to_nodes(founders.iter().map(|id| (*id, String::new())).collect());
            raft.initialize(voters).await.unwrap();
        }
    }

    async fn take_part(self, founders: BTreeSet<MemberId>) {
        if self.floor().is_none() {
            self.join(&founders).await;
        }
        let (mut timer, mut last_contact) = (ElectionTimer::default(), None);
        loop {
            let last_tick = Sim::now();
            Sim::sleep(TICK).await;
            let now = self.raft.server_metrics().borrow_watched().clone();
            let contact = now.last_leader_contact;
            let hears =
                std::mem::replace(&mut last_contact, contact) < contact || now.state.is_leader();
            let heard = if hears { Heard::Leader } else { Heard::Nothing };
            let place = (self.id, &now.vote, now.membership_config.membership());
            if timer.tick(last_tick.elapsed(), heard, place)
                && self.world.disk(self.id, |it| it.is_whole())
            {
                self.raft.trigger().elect(true).await.unwrap();
            }
        }
    }

    fn has_vote(&self, id: MemberId) -> bool {
        is_voter(self.raft.server_metrics().borrow_watched().membership_config.membership(), id)
    }
}

/// A member's disk, and its end of the network.
#[derive(Clone)]
pub struct Own {
    world: World,
    id: MemberId,
}

impl RaftLogReader<Sim> for Own {
    async fn try_get_log_entries<R>(&mut self, range: R) -> io::Result<Vec<Entry>>
    where
        R: RangeBounds<u64> + Clone + Debug + Send,
    {
        Ok(self.world.disk(self.id, |disk| {
            let is_before = |it: &Entry| {
                !(range.start_bound(), std::ops::Bound::Unbounded).contains(&it.log_id.index)
            };
            let rest = disk.log[disk.log.partition_point(is_before)..].iter();
            rest.take_while(|it| range.contains(&it.log_id.index)).cloned().collect()
        }))
    }

    async fn read_vote(&mut self) -> io::Result<Option<Vote>> {
        Ok(self.world.disk(self.id, |disk| disk.vote))
    }
}

impl RaftLogStorage<Sim> for Own {
    type LogReader = Own;

    async fn get_log_state(&mut self) -> io::Result<LogState<Sim>> {
        let last_log_id = self.world.disk(self.id, |disk| disk.status().last);
        Ok(LogState { last_purged_log_id: None, last_log_id })
    }

    async fn get_log_reader(&mut self) -> Own {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &Vote) -> io::Result<()> {
        Sim::sleep(2 * SYNC_TIME).await;
        self.world.disk(self.id, |disk| disk.vote = Some(*vote));
        Ok(())
    }

    async fn append<I>(&mut self, entries: I, done: IOFlushed<Sim>) -> io::Result<()>
    where
        I: IntoIterator<Item = Entry, IntoIter: Send> + Send,
    {
        let (Own { world, id }, sync) = (self.clone(), Sim::sleep(SYNC_TIME));
        world.disk(id, |disk| disk.log.extend(entries));
        let length = world.disk(id, |disk| disk.log.len());
        runtime::spawn_in(id, async move {
            sync.await;
            world.disk(id, |disk| disk.synced = length);
            done.io_completed(Ok(()));
        });
        Ok(())
    }

    async fn truncate_after(&mut self, last_kept: Option<LogId>) -> io::Result<()> {
        // Two waits let every earlier sync finish first, even after a freeze.
        Sim::sleep(SYNC_TIME).await;
        Sim::sleep(SYNC_TIME).await;
        self.world.disk(self.id, |disk| {
            disk.log.truncate(last_kept.map_or(0, |it| it.index as usize + 1));
            disk.synced = disk.log.len();
        });
        Ok(())
    }

    async fn purge(&mut self, _: LogId) -> io::Result<()> {
        unreachable!("there are no snapshots")
    }
}

impl openraft::RaftSnapshotBuilder<Sim> for Own {
    type SnapshotData = ();

    async fn build_snapshot(&mut self) -> io::Result<SnapshotOf<Sim, ()>> {
        unreachable!("there are no snapshots")
    }
}

pub struct Machine {
    own: Own,
    branches: Arc<Mutex<Branches>>,
    meta: SnapshotMeta,
}

impl RaftStateMachine<Sim> for Machine {
    type SnapshotData = ();
    type SnapshotBuilder = Own;

    async fn applied_state(&mut self) -> io::Result<(Option<LogId>, StoredMembership)> {
        Ok((self.meta.last_log_id, self.meta.last_membership.clone()))
    }

    async fn apply<S>(&mut self, mut entries: S) -> io::Result<()>
    where
        S: Stream<Item = io::Result<EntryResponder<Sim>>> + Unpin + Send,
    {
        while let Some((Entry { log_id, payload }, responder)) = entries.try_next().await? {
            let Own { world, id } = &self.own;
            let first = *world.0.lock().applied.entry((id / 10, log_id.index)).or_insert(log_id);
            assert_eq!(log_id, first, "member {id} applies another entry than was committed");
            self.meta.last_log_id = Some(log_id);
            let mut outcome = None;
            match payload {
                EntryPayload::Blank => {}
                EntryPayload::Normal(command) => {
                    outcome =
                        Some(self.branches.lock().apply(&command).map(|it| it.branch.position()));
                }
                EntryPayload::Membership(members) => {
                    self.meta.last_membership = StoredMembership::new(Some(log_id), members);
                }
            }
            if let Some(responder) = responder {
                responder.send(outcome);
            }
        }
        Ok(())
    }

    async fn get_snapshot_builder(&mut self) -> Own {
        self.own.clone()
    }

    async fn install_snapshot(&mut self, _: &SnapshotMeta, (): ()) -> io::Result<()> {
        unreachable!("there are no snapshots")
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<SnapshotOf<Sim, ()>>> {
        Ok(None)
    }
}

pub struct Link(Own, MemberId);

type RpcResult<T> = Result<T, RPCError<Sim>>;

impl RaftNetworkFactory<Sim> for Own {
    type Network = Link;

    async fn new_client(&mut self, target: MemberId, _: &BasicNode) -> Link {
        Link(self.clone(), target)
    }
}

impl Link {
    /// Only a member that has joined answers.
    async fn call<T: Send + 'static, F: Future<Output = Option<T>> + Send + 'static>(
        &self,
        work: impl FnOnce(Node) -> F + Send + 'static,
    ) -> RpcResult<T> {
        let admitted = async |node: Node| work(node.floor().map(|_| node)?).await;
        let answer = self.0.world.call((self.0.id, self.1), admitted).await;
        answer.ok_or_else(|| Unreachable::from_string("no answer").into())
    }

    async fn ask_for_vote(
        &self,
        request: VoteRequest<Sim>,
        is_real: bool,
    ) -> RpcResult<VoteResponse<Sim>> {
        let own = self.0.world.0.lock().running[&self.0.id].clone();
        let is_outgoing = !own.has_vote(own.id);
        let answer = self.call(async move |node| {
            let members = node.raft.server_metrics().borrow_watched().membership_config.clone();
            let ours = VoteRequest::new(request.vote, request.last_log_id);
            match may_vote(node.floor(), members.membership(), (&ours, is_outgoing)) {
                true if is_real => node.raft.vote(request).await.ok(),
                true => node.raft.pre_vote(request).await.ok(),
                false => None,
            }
        });
        answer.await
    }
}

impl RaftNetworkV2<Sim> for Link {
    type SnapshotData = ();

    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Sim>,
        _: RPCOption,
    ) -> RpcResult<AppendResult<Sim>> {
        self.call(async move |node| node.raft.append_entries(request).await.ok()).await
    }

    async fn vote(
        &mut self,
        request: VoteRequest<Sim>,
        _: RPCOption,
    ) -> RpcResult<VoteResponse<Sim>> {
        self.ask_for_vote(request, true).await
    }

    async fn pre_vote(
        &mut self,
        request: VoteRequest<Sim>,
        _: RPCOption,
    ) -> RpcResult<VoteResponse<Sim>> {
        self.ask_for_vote(request, false).await
    }

    async fn transfer_leader(
        &mut self,
        request: TransferLeaderRequest<Sim>,
        _: RPCOption,
    ) -> RpcResult<TransferLeaderResponse<Sim>> {
        self.call(async move |node| node.raft.handle_transfer_leader(request).await.ok()).await
    }

    async fn full_snapshot(
        &mut self,
        _: Vote,
        _: SnapshotOf<Sim, ()>,
        _: impl Future<Output = ReplicationClosed> + Send + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<Sim>, StreamingError<Sim>> {
        unreachable!("there are no snapshots")
    }
}
