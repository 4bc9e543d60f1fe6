//! This safekeeper as a member of its group: starting Raft, and asking the leader.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use anyhow::{bail, ensure};
use flint_host::files::missing_is_fine;
use flint_objects::Objects;
use flint_proto::BranchId;
use flint_proto::safekeeper_api::{BranchStatus, Members, WalUsage};
use flint_service::{Shutdown, Token};
use openraft::async_runtime::WatchReceiver;
use openraft::errors::{ClientWriteError, RaftError};
use openraft::{Instant as _, LinearizerOption, ReadPolicy};
use tokio::sync::{Mutex, watch};
use tokio::time::{Instant, sleep, timeout};

use crate::admission::{Admission, LogStatus, Report};
use crate::allowance::Allowances;
use crate::branch::{Command, Outcome, Rejection};
use crate::compaction::Compaction;
use crate::disk;
use crate::feedback::FeedbackRegistry;
use crate::handle::{BranchHandle, BranchHandles};
use crate::listen::ClientPorts;
use crate::log::{LogReader, LogStore};
use crate::machine::{Raft, StateMachine};
use crate::membership::{Addresses, is_sole_voter};
use crate::network::Network;
use crate::peer::{Answer, Call, OwnIdentity, Peers, Unavailable};
use crate::raft::{self, HEARTBEAT_INTERVAL, MemberId, StoredMembership, VOTE_LEASE};
use crate::reader::WalSources;
use crate::regroup::{self, Regrouping};
use crate::revoked::Revoked;
use crate::standbys::Standbys;
use crate::usage::Usage;

/// How long a call waits for a leader and its answer. It outlasts an election.
pub const LEADER_WAIT: Duration = Duration::from_secs(5);
const RETRY_PAUSE: Duration = Duration::from_millis(50);
/// A leader that no quorum has answered for this long sends its primaries away.
pub const QUORUM_SILENCE_MAX: Duration = Duration::from_secs(3);
/// An election has normally ended this long after the leader is first missed.
const ELECTION_WAIT: Duration = Duration::from_millis(400);
/// How long a call to change the members keeps trying.
const CHANGE_WAIT: Duration = Duration::from_secs(8);
const PROBE_INTERVAL: Duration = Duration::from_secs(1);
/// Two probes of this length outlast an election.
const PROBE_WAIT: Duration = Duration::from_secs(2);
/// A primary that is silent for this long counts as gone. A live one speaks five times a second.
const PRIMARY_SILENCE_MAX: Duration = Duration::from_secs(2);
const WRONG_ANSWER: &str = "the leading safekeeper answered another call";

/// What bounds a member's log and its tenants.
pub struct Limits {
    pub log_bytes: usize,
    pub ports: ClientPorts,
    pub allowances: Allowances,
}

/// What the flags say of a member's place in its group.
pub struct Place<'a> {
    pub id: MemberId,
    /// The Raft address that it advertises.
    pub address: String,
    pub group_name: flint_proto::agent_api::Name,
    /// The addresses that take the place of the stored ones.
    pub given: Addresses,
    /// The voters of the group that it founds if there is none yet. With none, it waits to be added.
    pub founders: &'a BTreeSet<MemberId>,
}

pub struct Member {
    pub id: MemberId,
    pub token: Token,
    pub shutdown: Shutdown,
    pub raft: Raft,
    pub peers: Arc<Peers>,
    pub admission: Arc<Admission>,
    pub sources: WalSources,
    pub handles: BranchHandles,
    pub feedback: FeedbackRegistry,
    pub standbys: Standbys,
    pub revoked: Revoked,
    pub ports: ClientPorts,
    pub allowances: parking_lot::Mutex<Allowances>,
    /// The folder for WAL that comes with a snapshot, locked during a transfer.
    pub incoming: Arc<Mutex<PathBuf>>,
    /// Whether this member has lately caught up with a leader that has a quorum.
    pub in_touch: watch::Sender<bool>,
    /// Whether this member leads, or has just heard from a leader.
    pub hears_leader: watch::Sender<bool>,
    /// The sender of a pulse that the election timer has yet to see.
    pub pulse_from: parking_lot::Mutex<Option<MemberId>>,
    /// Whether this member's log lacks nothing that it may have promised.
    pub may_stand: AtomicBool,
    pub is_removed: AtomicBool,
    /// Why this member has not joined its group yet.
    pub obstacle: parking_lot::Mutex<Option<String>>,
    /// How often the scrubber has found damage that it could not repair.
    pub unrepaired: AtomicU64,
    founds_nothing: bool,
    log: LogReader,
    usage: Usage,
    regrouping: Regrouping,
}

impl Member {
    pub async fn start(
        dir: &Path,
        Place { id, address, group_name, given, founders }: Place<'_>,
        Limits { log_bytes, ports, allowances }: Limits,
        objects: Objects,
        token: Token,
        shutdown: Shutdown,
    ) -> anyhow::Result<Arc<Member>> {
        let incoming = dir.join("incoming");
        missing_is_fine(std::fs::remove_dir_all(&incoming))
            .map_err(disk::failed("delete", &incoming))?;
        disk::create_folder(dir)?;
        let log = LogStore::open(&dir.join("log"), id, (log_bytes / 4).try_into()?)?;
        let machine = StateMachine::open(dir, log.reader(), log_bytes)?;
        let (reader, snapshot) = (log.reader(), machine.state.meta.last_log_id);
        let (place, has_voted) = (dir.display(), reader.vote().is_some());
        let has_no_gap = reader.state().last_purged_log_id <= snapshot;
        ensure!(has_no_gap, "the snapshot in {place} is missing, or older than the Raft log");
        ensure!(
            snapshot.is_none() || has_voted,
            "{place} has a snapshot, but its Raft log is missing"
        );
        let needs_log = machine.snapshots.first_entry_needed().is_some();
        ensure!(
            !needs_log || reader.state().last_log_id >= snapshot,
            "the newest Raft log file in {place} is missing"
        );

        let compaction = Compaction::new(&machine, log_bytes);
        let admission = Arc::new(Admission::open(dir, has_voted)?);
        let (handles, snapshot_due) = (machine.handles.clone(), machine.snapshot_due.clone());
        let own = OwnIdentity {
            id,
            address,
            group_name,
            token: token.clone(),
            admission: admission.clone(),
        };
        let peers = Arc::new(Peers::new(own, given));
        let segments = machine.segments.clone();
        let sources = WalSources { segments, peers, objects, handles: handles.clone() };
        let network = Network { sources: sources.clone(), snapshot_due };
        let raft = Raft::new(id, Arc::new(raft::config()), network, log, machine).await?;

        let stored = raft.with_raft_state(|it| it.membership_state.effective().clone()).await?;
        sources.peers.follow(stored.membership());
        // A group that has never changed has stored no addresses, so it still needs its flags.
        let voters = BTreeSet::from_iter(stored.voter_ids());
        ensure!(
            stored.log_id().is_none_or(|at| at.index > 0)
                || founders.is_empty()
                || admission.floor().is_some_and(|floor| floor.has_history())
                || voters == *founders,
            "the group in {place} has the members {voters:?}, and --member gives {founders:?}"
        );

        let member = Arc::new(Member {
            id,
            token,
            shutdown,
            raft: raft.clone(),
            peers: sources.peers.clone(),
            admission,
            sources,
            handles,
            feedback: FeedbackRegistry::default(),
            standbys: Standbys::default(),
            revoked: Revoked::open(dir)?,
            ports,
            allowances: allowances.into(),
            incoming: Arc::new(Mutex::new(incoming)),
            in_touch: watch::Sender::new(false),
            hears_leader: watch::Sender::new(false),
            pulse_from: None.into(),
            may_stand: false.into(),
            is_removed: false.into(),
            obstacle: None.into(),
            unrepaired: AtomicU64::new(0),
            founds_nothing: founders.is_empty(),
            log: reader,
            usage: Usage::default(),
            regrouping: Regrouping::default(),
        });
        tokio::spawn(compaction.run(raft));
        Ok(member)
    }

    pub fn own_log(&self) -> LogStatus {
        let term = self.log.vote().map_or(0, |vote| vote.leader_id.term);
        LogStatus { group: None, term, last: self.log.state().last_log_id }
    }

    pub fn membership(&self) -> Arc<StoredMembership> {
        self.raft.server_metrics().borrow_watched().membership_config.clone()
    }

    pub async fn report(&self) -> Report {
        let leads =
            self.raft.is_leader() && self.raft.get_read_log_id(ReadPolicy::ReadIndex).await.is_ok();
        let memberships = self.raft.with_raft_state(|state| {
            let both = &state.membership_state;
            ((**both.effective()).clone(), (**both.committed()).clone())
        });
        let (effective, committed) = memberships.await.unwrap_or_default();
        // The log is read last, so it has all that was acknowledged under those memberships.
        let log = self.own_log().max(self.admission.floor().unwrap_or_default());
        let addresses = self.peers.addresses(effective.membership());
        let address = self.peers.own.address.clone();
        Report { log, leads, effective, committed, address, addresses }
    }

    /// Fails while this member belongs to no group, so that its clients try another at once.
    fn check_belonging(&self) -> Result<(), Unavailable> {
        if self.is_removed.load(Ordering::Relaxed) {
            Err(Unavailable::Removed)
        } else if self.founds_nothing && self.admission.floor().is_none() {
            Err(Unavailable::NotJoined)
        } else {
            Ok(())
        }
    }

    /// Why this member serves nobody.
    pub fn outage(&self) -> Option<String> {
        if self.is_removed.load(Ordering::Relaxed) {
            return Some(Unavailable::Removed.to_string());
        }
        let lost = || "it is not in step with a leader that has a quorum".into();
        (!*self.in_touch.borrow()).then(|| self.obstacle.lock().clone().unwrap_or_else(lost))
    }

    /// This must not run on Raft's thread, which a stalled disk can stop.
    pub async fn keep_in_touch(self: Arc<Self>) {
        loop {
            // It probes twice, because a pause of this process can make the first time out.
            let probe = async || self.catch_up_within(PROBE_WAIT).await.is_ok();
            let now = probe().await || probe().await;
            if self.in_touch.send_if_modified(|before| std::mem::replace(before, now) != now) {
                tracing::info!("{} the leader", if now { "in step with" } else { "cut off from" });
            }
            self.feedback.expire_reports();
            sleep(if now { PROBE_INTERVAL } else { RETRY_PAUSE }).await;
        }
    }

    /// Whether this member leads, and a quorum still answers it.
    pub fn leads(&self) -> bool {
        self.has_had_quorum_within(QUORUM_SILENCE_MAX)
    }

    pub fn has_had_quorum_within(&self, age: Duration) -> bool {
        self.raft.as_leader().is_ok_and(|leader| {
            leader.last_quorum_acked().is_some_and(|at| at.elapsed() < age)
                || is_sole_voter(self.membership().membership(), self.id)
        })
    }

    /// openraft refuses writes while its lease has lapsed, as after a short stall. This waits for
    /// the next heartbeats instead. It returns at once on a member that does not lead.
    pub async fn await_lease(&self, wait: Duration) {
        let lease = LinearizerOption::new(Some(VOTE_LEASE - HEARTBEAT_INTERVAL), true);
        self.raft.get_local_read_linearizer(lease.with_wait_timeout(wait)).await.ok();
    }

    /// Keeps a client for a moment during an election, which this member may be about to win.
    pub async fn await_election(&self) {
        if self.check_belonging().is_ok() {
            timeout(ELECTION_WAIT, self.hears_leader.subscribe().wait_for(|it| *it)).await.ok();
        }
    }

    /// Answers a call if this member leads. The caller bounds the wait.
    pub async fn answer(&self, call: Call) -> Result<Answer, Unavailable> {
        match call {
            Call::Propose(command) => {
                self.await_lease(VOTE_LEASE).await;
                match self.raft.client_write(command).await {
                    Ok(done) => Ok(Answer::Outcome(done.data.expect("a command has an outcome"))),
                    Err(RaftError::APIError(ClientWriteError::ForwardToLeader(_))) => {
                        Err(Unavailable::NoLeader)
                    }
                    Err(error) => Err(Unavailable::NoAnswer(error.to_string())),
                }
            }
            Call::Statuses(branches) => {
                self.confirm_term().await?;
                let status = |id| (id, self.handles.find(id).map(|it| self.status_of(&it)));
                Ok(Answer::Statuses(branches.into_iter().map(status).collect()))
            }
            Call::Members => {
                self.confirm_term().await?;
                Ok(Answer::Members(regroup::members(&self.raft, &self.peers)))
            }
            Call::SetMembers { wanted, is_new } => {
                self.confirm_term().await?;
                let parts = (&self.raft, &*self.peers, &self.sources.objects);
                let outcome = self.regrouping.advance(parts, &wanted, is_new).await;
                Ok(Answer::Changed(outcome.map_err(|cause| format!("{cause:#}"))))
            }
            Call::ReadIndex => {
                let confirmed = self.raft.get_read_log_id(ReadPolicy::ReadIndex).await;
                Ok(Answer::Index(confirmed.map_err(|_| Unavailable::NoLeader)?.0.index()))
            }
            Call::Usage => {
                let all = self.usage.of_all(self.confirm_term().await?, &self.sources).await;
                Ok(Answer::Usage(all.map_err(|error| format!("{error:#}"))))
            }
            Call::Expired(branch, bytes) => {
                self.usage.note_expired(self.confirm_term().await?, branch, bytes);
                Ok(Answer::Noted)
            }
        }
    }

    fn status_of(&self, handle: &BranchHandle) -> BranchStatus {
        let now = *handle.position.borrow();
        let is_recent = |(epoch, at): (u64, std::time::Instant)| {
            epoch == now.epoch && at.elapsed() < PRIMARY_SILENCE_MAX
        };
        let has_primary = handle.heard.lock().is_some_and(is_recent);
        let silent_millis =
            self.handles.silence.millis_since(handle.silent_since.load(Ordering::Relaxed));
        BranchStatus { epoch: now.epoch, end_lsn: now.end, has_primary, silent_millis }
    }

    /// Returns the term, once this member is sure that it leads and has applied all before the call.
    async fn confirm_term(&self) -> Result<u64, Unavailable> {
        let confirmed = self.raft.ensure_linearizable(ReadPolicy::ReadIndex).await;
        confirmed.map(|_| self.own_log().term).map_err(|_| Unavailable::NoLeader)
    }

    /// Sends a call to whichever member leads, until one answers. Every call is safe to repeat.
    async fn ask_leader(&self, call: Call, wait: Duration) -> Result<Answer, Unavailable> {
        let mut metrics = self.raft.server_metrics();
        let attempts = async {
            loop {
                self.check_belonging()?;
                let leader = metrics.borrow_watched().current_leader;
                let answer = match leader.and_then(|id| self.peers.get(id)) {
                    // A leader that is frozen or cut off leaves its connections open.
                    Some(peer) => tokio::select! {
                        answer = peer.call(call.clone()) => answer,
                        () = self.another_leader(peer.id) => None,
                    },
                    None => self.answer(call.clone()).await.ok(),
                };
                if let Some(answer) = answer {
                    return Ok(answer);
                }
                if let Ok(Err(_stopped)) = timeout(RETRY_PAUSE, metrics.changed()).await {
                    sleep(RETRY_PAUSE).await;
                }
            }
        };
        let late = |_| Unavailable::NoAnswer(format!("no quorum within {wait:?}"));
        timeout(wait, attempts).await.map_err(late)?
    }

    async fn another_leader(&self, old: MemberId) {
        let mut metrics = self.raft.server_metrics();
        metrics.wait_until(|now| now.current_leader.is_some_and(|leader| leader != old)).await.ok();
    }

    /// Has the leader commit a command.
    pub async fn propose(&self, command: Command) -> anyhow::Result<Outcome> {
        match self.ask_leader(Call::Propose(command), LEADER_WAIT).await? {
            Answer::Outcome(outcome) => Ok(outcome),
            _ => bail!(WRONG_ANSWER),
        }
    }

    /// Asks the leader for the status of each branch, or why it has none.
    pub async fn statuses(
        &self,
        branches: Vec<BranchId>,
    ) -> anyhow::Result<BTreeMap<BranchId, Result<BranchStatus, Rejection>>> {
        match self.ask_leader(Call::Statuses(branches), LEADER_WAIT).await? {
            Answer::Statuses(all) => Ok(all),
            _ => bail!(WRONG_ANSWER),
        }
    }

    pub async fn members(&self) -> anyhow::Result<Members> {
        match self.ask_leader(Call::Members, LEADER_WAIT).await? {
            Answer::Members(members) => Ok(members),
            _ => bail!(WRONG_ANSWER),
        }
    }

    /// Returns once these are the only members, or fails with what is still in the way.
    pub async fn set_members(&self, wanted: Addresses) -> anyhow::Result<()> {
        let (started, mut is_new) = (Instant::now(), true);
        loop {
            let call = Call::SetMembers { wanted: wanted.clone(), is_new };
            match self.ask_leader(call, LEADER_WAIT).await? {
                Answer::Changed(Err(_)) if started.elapsed() < CHANGE_WAIT => is_new = false,
                Answer::Changed(outcome) => return outcome.map_err(anyhow::Error::msg),
                _ => bail!(WRONG_ANSWER),
            }
            sleep(RETRY_PAUSE).await;
        }
    }

    pub async fn usage(&self) -> anyhow::Result<BTreeMap<BranchId, WalUsage>> {
        match self.ask_leader(Call::Usage, LEADER_WAIT).await? {
            Answer::Usage(all) => all.map_err(anyhow::Error::msg),
            _ => bail!(WRONG_ANSWER),
        }
    }

    /// Tells the leader how many bytes of a branch's WAL have left the object store in all.
    pub async fn note_expired(&self, branch: BranchId, bytes: u64) -> Result<(), Unavailable> {
        self.ask_leader(Call::Expired(branch, bytes), LEADER_WAIT).await.map(drop)
    }

    /// Returns once this member has applied every entry that was acknowledged before the call.
    pub async fn catch_up(&self) -> anyhow::Result<()> {
        self.catch_up_within(LEADER_WAIT).await
    }

    async fn catch_up_within(&self, wait: Duration) -> anyhow::Result<()> {
        let Answer::Index(index) = self.ask_leader(Call::ReadIndex, wait).await? else {
            bail!(WRONG_ANSWER);
        };
        let wait = self.raft.wait(Some(LEADER_WAIT));
        let applied = wait.applied_index_at_least(Some(index), "catching up").await;
        ensure!(applied.is_ok(), "this safekeeper is still catching up with the leader");
        Ok(())
    }
}
