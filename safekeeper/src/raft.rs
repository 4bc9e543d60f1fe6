//! Our types for openraft, and its settings.

use std::time::Duration;

use openraft::raft::responder::Responder;
use openraft::type_config::alias;
use openraft::{Config, EmptyNode, SnapshotPolicy, StepDownPolicy};
use tokio::sync::oneshot;

use crate::branch::{Command, Outcome};
use crate::shares::Ticket;

openraft::declare_raft_types!(
    pub Types:
        D = Command,
        R = Option<Outcome>,
        Node = openraft::BasicNode,
        LeaderId = openraft::impls::leader_id_std::LeaderId<u64, u64>,
        Responder<T> = Receipt<T>,
);

pub type MemberId = u64;
pub type Entry = alias::EntryOf<Types>;
pub type LogId = alias::LogIdOf<Types>;
pub type Flushed = openraft::storage::IOFlushed<Types>;
pub type Vote = alias::VoteOf<Types>;
pub type SnapshotMeta = alias::SnapshotMetaOf<Types>;
pub type Membership = alias::MembershipOf<Types>;
pub type StoredMembership = alias::StoredMembershipOf<Types>;
/// A membership as it was stored before members had addresses.
pub type MembershipV1 = openraft::Membership<MemberId, EmptyNode>;

pub const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(50);
/// A follower that has answered its leader votes for nobody else for this long.
pub const VOTE_LEASE: Duration = Duration::from_millis(250);

pub fn upgrade_membership(old: &MembershipV1) -> Membership {
    let nodes = old.nodes().map(|(id, _)| (*id, openraft::BasicNode { addr: String::new() }));
    Membership::new(old.get_joint_config().clone(), std::collections::BTreeMap::from_iter(nodes))
        .expect("it has the same members")
}

/// Where the outcome of a primary's append goes. Raft keeps it for as long as the entry is in flight.
pub struct Receipt<T> {
    pub outcome: oneshot::Sender<T>,
    pub ticket: Ticket,
}

impl<T: Send + 'static> Responder<Types, T> for Receipt<T> {
    fn on_commit(&mut self, _: LogId) {
        self.ticket.note_commit();
    }

    fn on_complete(self, outcome: T) {
        self.outcome.send(outcome).ok();
    }
}

/// The size that an entry counts for beside its WAL, so that a bound in bytes also bounds memory.
const ENTRY_OVERHEAD_BYTES: usize = 256;

/// The size of an entry, for every limit that is given in bytes.
pub fn weight(entry: &Entry) -> usize {
    match &entry.payload {
        openraft::EntryPayload::Normal(command) => ENTRY_OVERHEAD_BYTES + command.wal().len(),
        _ => ENTRY_OVERHEAD_BYTES,
    }
}

pub fn config() -> Config {
    let config = Config {
        cluster_name: "safekeepers".into(),
        heartbeat_interval: HEARTBEAT_INTERVAL.as_millis() as u64,
        // `election` decides when to stand, so only the maximum matters, which is the lease.
        enable_elect: false,
        election_timeout_min: VOTE_LEASE.as_millis() as u64 - 1,
        election_timeout_max: VOTE_LEASE.as_millis() as u64,
        // A leader hands over as soon as its removal is committed.
        removed_leader_step_down: StepDownPolicy::After(0),
        // The commit index is not stored. A restarted leader must win a new term
        // and commit in it before it knows what was acknowledged.
        enable_leader_restore: Some(false),
        // `fresh` then answers without a turn of Raft's task.
        enable_local_lease_read: Some(true),
        // A member whose disk was emptied gets the log again.
        allow_log_reversion: Some(true),
        broadcast_submitted_on_append: Some(true),
        backoff: Some("10ms 20ms ...200ms".into()),
        // openraft counts entries, and `compaction` counts bytes.
        snapshot_policy: SnapshotPolicy::Never,
        max_in_snapshot_log_to_keep: u64::MAX,
        max_payload_entries: 4096,
        ..Config::default()
    };
    config.validate().expect("the settings are constants")
}
