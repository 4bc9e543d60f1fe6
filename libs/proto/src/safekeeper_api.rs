//! The HTTP API of a safekeeper. Any member answers: a follower asks its leader.
//!
//! | Route | Body | Answer |
//! |---|---|---|
//! | `PUT /v1/branches/{branch}?`[`CreateBranch`] | The WAL from the start of a segment to `start_lsn` | [`BranchStatus`] |
//! | `GET /v1/branches/{branch}?`[`StatusQuery`] | | [`BranchStatus`], with every commit acknowledged before the call |
//! | `POST /v1/branches/{branch}/epochs?`[`NewEpoch`] | | [`BranchStatus`] of the new epoch |
//! | `GET /v1/branches/{branch}/wal?`[`WalRange`] | | Those bytes |
//! | `DELETE /v1/branches/{branch}` | | 204. The id can never be used again. |
//! | `POST /v1/branches/{branch}/restore` | | [`BranchStatus`], once the group has the branch as the object store has it |
//! | `POST /v1/branches/{branch}/expire` | [`KeptWal`] | 204, once the object store has none of its other segments |
//! | `GET /v1/branches/{branch}/slots` | | The restart LSN of each of its physical slots that has one, by name |
//! | `POST /v1/branches/{branch}/release?`[`BranchMove`] | | [`Handover`], once the group has stopped serving the branch and the object store has its WAL |
//! | `POST /v1/branches/{branch}/adopt` | [`Handover`] | 204, once the group serves the branch |
//! | `POST /v1/branches/{branch}/forget?`[`BranchMove`] | | 204, once the group has dropped the branch that it released |
//! | `POST /v1/statuses` | A list of branch ids | The [`BranchStatus`] of each one that the group serves, by its id |
//! | `GET /v1/identity` | | This member's [`Identity`], even before it has joined a group |
//! | `GET /v1/members` | | [`Members`] |
//! | `PUT /v1/members` | The Raft address of each wanted voter, by its id | 204, once those are the only members. After 503, repeat the call. |
//! | `GET /v1/stock-readers` | | The ids of the branches that stock tools have streamed from any member in the last seconds |
//! | `GET /v1/usage` | | Each branch's [`WalUsage`], by its id |
//! | `PUT /v1/refusals` | [`Refusals`] | 204, once this member has them in place of its earlier ones |
//! | `PUT /v1/revocations` | [`Revocations`] | 204, once this member has stored them in place of its earlier ones |
//! | `POST /v1/offload?`[`Offload`] | | 204, once the object store has all WAL that was acknowledged before the call |
//! | `POST /v1/scrub` | | 204, once this member has checked its WAL, and the object store's if it leads |
//!
//! It has one more route [for routers](crate::router_api).

use std::collections::{BTreeMap, BTreeSet};

use flint_pg::Lsn;
use serde::{Deserialize, Serialize};

use crate::{BranchId, TenantId};

/// The start of a new branch. Repeating the call with the same values changes nothing.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct CreateBranch {
    pub tenant: TenantId,
    pub system_id: u64,
    /// The start of the last record before the branch: the first state's checkpoint, or a parent's.
    pub last_record: Lsn,
    /// The end of that record. The first primary writes from here.
    pub start_lsn: Lsn,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct BranchStatus {
    /// The current epoch, which is 0 until the branch has had a primary.
    pub epoch: u64,
    /// The end of the last whole record that a quorum has.
    pub end_lsn: Lsn,
    /// Whether the leader has heard from this epoch's primary in the last two seconds.
    pub has_primary: bool,
    /// How long the leader has listened for this epoch's primary in vain. Time before it led, and
    /// time in which it was stalled or had no quorum, does not count.
    pub silent_millis: u64,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    pub id: u64,
    /// The address at which the other members reach this one.
    pub raft: String,
    /// The random id of its Raft group, once it has joined one.
    pub group: Option<u64>,
}

/// A group's members, each with its Raft address.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Members {
    /// The random id of the Raft group. A group that is founded again gets another.
    pub group: u64,
    pub leader: u64,
    /// While `is_joint`, this has both the old and the new voters.
    pub voters: BTreeMap<u64, String>,
    /// The members that get the log and have no vote.
    pub learners: BTreeMap<u64, String>,
    /// Whether a change is under way, during which both the old and the new voters must agree.
    pub is_joint: bool,
}

/// Names one move of a branch from one group to another.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct BranchMove {
    /// This is at least 1, and rises with each move of the branch.
    pub serial: u64,
}

/// What a group needs to continue a branch that another has released. Only safekeepers read it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Handover(pub String);

/// The port to which a compute connects.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ComputePort {
    Push,
    Replication,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct StatusQuery {
    /// The call fails with 429, and names the limit, if this member would refuse the branch's
    /// compute a connection on this port.
    pub room_on: Option<ComputePort>,
}

/// The conditions of a new epoch. With both set, a call that is repeated or arrives late fences
/// nobody.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct NewEpoch {
    /// The call fails with 409 unless the branch is in this epoch. The default is any.
    pub after: Option<u64>,
    /// A random number. A call that repeats the one which began the current epoch succeeds.
    pub claim: Option<u64>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Offload {
    /// The caller has stopped every primary.
    pub at_rest: bool,
}

/// The WAL segments that the object store must keep, by their numbers.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct KeptWal {
    /// This segment and all later ones are kept.
    pub from: u64,
    pub earlier: BTreeSet<u64>,
}

/// How much of a branch's WAL the object store has. Each tail is stored as an object named after
/// it, and the greatest name in [`Tail::folder`] is the current one.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Tail {
    pub epoch: u64,
    pub end: Lsn,
    /// No primary was running, so nothing after `end` had been acknowledged.
    pub at_rest: bool,
}

impl Tail {
    pub fn folder(branch: BranchId) -> String {
        format!("v1/wal/{branch}/tails")
    }

    pub fn name(&self) -> String {
        format!("{:016X}-{:016X}-{}", self.epoch, self.end.get(), u8::from(self.at_rest))
    }

    pub fn parse(name: &str) -> Option<Tail> {
        let mut numbers = name.split('-').map(|number| u64::from_str_radix(number, 16).ok());
        let (epoch, end, at_rest) = (numbers.next()??, numbers.next()??, numbers.next()??);
        Some(Tail { epoch, end: Lsn::new(end), at_rest: at_rest != 0 })
    }

    pub fn newest(names: &[String]) -> Option<Tail> {
        names.iter().filter_map(|name| Tail::parse(name)).max()
    }
}

/// A range of WAL to read. It is at most one segment long, and lies below the branch's end.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct WalRange {
    pub start: Lsn,
    pub end: Lsn,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct WalUsage {
    /// The WAL that the branch still has, in the object store or on its way there, before compression.
    pub stored_bytes: u64,
    /// All the WAL that has been written on the branch since it began.
    pub written_bytes: u64,
}

/// The tenants that are at their limit of stored bytes.
pub type Refusals = BTreeMap<TenantId, Refusal>;

/// The credentials of stock tools that a member refuses.
#[derive(Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Revocations {
    /// Their WAL stays because they can be undeleted.
    pub deleted_tenants: BTreeSet<TenantId>,
    /// A credential for one of these branches is refused if its `issued` is lower.
    pub serials: BTreeMap<BranchId, u64>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Refusal {
    /// What the tenant's users are told.
    pub sentence: String,
    /// Whether the safekeepers still take all its WAL, so that a stop can save unlogged tables.
    #[serde(default)]
    pub is_lenient: bool,
}
