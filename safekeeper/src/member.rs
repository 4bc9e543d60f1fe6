//! This safekeeper as a member of its group: starting Raft, and asking the leader.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use anyhow::{bail, ensure};
use flint_host::files::missing_is_fine;
use flint_objects::Objects;
use flint_proto::BranchId;
use flint_proto::safekeeper_api::{BranchStatus, WalUsage};
use flint_service::{Shutdown, Token};
use openraft::async_runtime::WatchReceiver;
use openraft::errors::{ClientWriteError, RaftError};
use openraft::{Instant as _, ReadPolicy};
use tokio::sync::{Mutex, watch};
use tokio::time::{sleep, timeout};

use crate::admission::{Admission, LogStatus};
use crate::allowance::Allowances;
use crate::branch::{Command, Outcome};
use crate::compaction::Compaction;
use crate::disk;
use crate::feedback::{FeedbackRegistry, REPORT_INTERVAL};
use crate::handle::BranchHandles;
use crate::listen::ClientPorts;
use crate::log::{LogReader, LogStore};
use crate::machine::{Raft, StateMachine};
use crate::network::Network;
use crate::peer::{Answer, Call, Peer, Request, Unavailable};
use crate::raft::{self, MemberId};
use crate::reader::WalSources;
use crate::standbys::Standbys;
use crate::usage::Usage;

/// How long a call waits for a leader and its answer. It outlasts an election.
pub const LEADER_WAIT: Duration = Duration::from_secs(5);
const RETRY_PAUSE: Duration = Duration::from_millis(50);
/// A leader that no quorum has answered for this long sends its primaries away.
const QUORUM_SILENCE_MAX: Duration = Duration::from_secs(3);
/// However often a reader changes its feedback, reports are at least this far apart.
const REPORT_PAUSE: Duration = Duration::from_millis(10);
const PROBE_INTERVAL: Duration = Duration::from_secs(1);
/// Two probes of this length outlast an election.
const PROBE_WAIT: Duration = Duration::from_secs(2);
/// A primary that is silent for this long counts as gone. A live one speaks twice a second.
const PRIMARY_SILENCE_MAX: Duration = Duration::from_secs(2);
const WRONG_ANSWER: &str = "the leading safekeeper answered another call";

/// What bounds a member's log and its tenants.
pub struct Limits {
    pub log_bytes: usize,
    pub ports: ClientPorts,
    pub allowances: Allowances,
}

pub struct Member {
    pub id: MemberId,
    pub token: Token,
    pub shutdown: Shutdown,
    pub raft: Raft,
    pub peers: Arc<BTreeMap<MemberId, Arc<Peer>>>,
    pub admission: Arc<Admission>,
    pub sources: WalSources,
    pub handles: BranchHandles,
    pub feedback: FeedbackRegistry,
    pub standbys: Standbys,
    pub ports: ClientPorts,
    pub allowances: parking_lot::Mutex<Allowances>,
    /// The folder for WAL that comes with a snapshot, locked during a transfer.
    pub incoming: Arc<Mutex<PathBuf>>,
    /// Whether this member has lately caught up with a leader that has a quorum.
    pub in_touch: watch::Sender<bool>,
    /// How often the scrubber has found damage that it could not repair.
    pub unrepaired: AtomicU64,
    log: LogReader,
    usage: Usage,
}

impl Member {
    /// `others` has the Raft address of every other member.
    pub async fn start(
        dir: &Path,
        id: MemberId,
        others: BTreeMap<MemberId, String>,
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

        let voters: BTreeSet<_> = others.keys().copied().chain([id]).collect();
        let keep_bytes = if others.is_empty() { 0 } else { log_bytes };
        let compaction = Compaction::new(&machine, log_bytes, keep_bytes);
        let admission = Arc::new(Admission::open(dir, has_voted)?);
        let (handles, snapshot_due) = (machine.handles.clone(), machine.snapshot_due.clone());
        let peer = |to, at| Arc::new(Peer::new(id, to, at, token.clone(), admission.clone()));
        let peers = Arc::new(others.into_iter().map(|(to, at)| (to, peer(to, at))).collect());
        let segments = machine.segments.clone();
        let sources = WalSources { segments, peers, objects, handles: handles.clone() };
        let network = Network { sources: sources.clone(), snapshot_due };
        let raft = Raft::new(id, Arc::new(raft::config()), network, log, machine).await?;

        let stored: BTreeSet<_> = raft
            .with_raft_state(|state| state.membership_state.effective().voter_ids().collect())
            .await?;
        ensure!(
            stored.is_empty() || stored == voters,
            "the group in {place} has the members {stored:?}, and --member gives {voters:?}"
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
            ports,
            allowances: allowances.into(),
            incoming: Arc::new(Mutex::new(incoming)),
            in_touch: watch::Sender::new(false),
            unrepaired: AtomicU64::new(0),
            log: reader,
            usage: Usage::default(),
        });
        tokio::spawn(compaction.run(raft));
        for peer in member.peers.values() {
            tokio::spawn(member.clone().report_feedback(peer.clone()));
        }
        Ok(member)
    }

    pub fn own_log(&self) -> LogStatus {
        let term = self.log.vote().map_or(0, |vote| vote.leader_id.term);
        LogStatus { group: None, term, last: self.log.state().last_log_id }
    }

    /// This member's status, including what it may have promised before it lost its disk.
    pub fn log_status(&self) -> LogStatus {
        self.own_log().max(self.admission.floor().unwrap_or_default())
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
            if now {
                sleep(PROBE_INTERVAL).await;
            }
        }
    }

    async fn report_feedback(self: Arc<Self>, peer: Arc<Peer>) {
        let mut own = self.feedback.own.subscribe();
        loop {
            let report = own.borrow_and_update().clone();
            // The next report makes up for one that is lost.
            peer.request::<()>(Request::Feedback(report, self.standbys.own())).await.ok();
            sleep(REPORT_PAUSE).await;
            timeout(REPORT_INTERVAL, own.changed()).await.ok();
        }
    }

    /// Whether this member leads, and a quorum still answers it.
    pub fn leads(&self) -> bool {
        self.raft.as_leader().is_ok_and(|leader| {
            let answered = leader.last_quorum_acked();
            self.peers.is_empty() || answered.is_some_and(|at| at.elapsed() < QUORUM_SILENCE_MAX)
        })
    }

    /// Answers a call if this member leads. The caller bounds the wait.
    pub async fn answer(&self, call: Call) -> Result<Answer, Unavailable> {
        match call {
            Call::Propose(command) => match self.raft.client_write(command).await {
                Ok(done) => Ok(Answer::Outcome(done.data.expect("a command has an outcome"))),
                Err(RaftError::APIError(ClientWriteError::ForwardToLeader(_))) => {
                    Err(Unavailable::NoLeader)
                }
                Err(error) => Err(Unavailable::NoAnswer(error.to_string())),
            },
            Call::Status(branch) => {
                self.confirm_term().await?;
                Ok(Answer::Status(self.handles.get(branch).map(|handle| {
                    let now = *handle.position.borrow();
                    let has_primary = handle.heard.lock().is_some_and(|(epoch, at)| {
                        epoch == now.epoch && at.elapsed() < PRIMARY_SILENCE_MAX
                    });
                    BranchStatus {
                        epoch: now.epoch,
                        end_lsn: now.end,
                        has_primary,
                        silent_millis: 0,
                    }
                })))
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
                let leader = metrics.borrow_watched().current_leader;
                let answer = match leader.and_then(|id| self.peers.get(&id)) {
                    // A leader that is frozen or cut off leaves its connections open.
                    Some(peer) => tokio::select! {
                        answer = peer.call(call.clone()) => answer,
                        () = self.another_leader(peer.id) => None,
                    },
                    None => self.answer(call.clone()).await.ok(),
                };
                if let Some(answer) = answer {
                    return answer;
                }
                if let Ok(Err(_stopped)) = timeout(RETRY_PAUSE, metrics.changed()).await {
                    sleep(RETRY_PAUSE).await;
                }
            }
        };
        let late = |_| Unavailable::NoAnswer(format!("no quorum within {wait:?}"));
        timeout(wait, attempts).await.map_err(late)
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

    /// Asks the leader for a branch's status. Returns `None` if the branch does not exist.
    pub async fn status(&self, branch: BranchId) -> anyhow::Result<Option<BranchStatus>> {
        match self.ask_leader(Call::Status(branch), LEADER_WAIT).await? {
            Answer::Status(status) => Ok(status),
            _ => bail!(WRONG_ANSWER),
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
