//! What restores have made of a branch.
//!
//! Storage never takes a branch back. A restore makes a new branch there and gives it the name and
//! all else that users know, while the old one becomes its backup. The rows that have stood for
//! one branch in this way are a *line*.

use flint_proto::BranchId;
use flint_proto::agent_api::Name;
use flint_proto::pageserver_api::Micros;
use serde::{Deserialize, Serialize};

/// Users see only the rows that are listed. The others have a random name, and no parent.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Presence {
    Listed = 0,
    /// A restore is making the branch. Once none is under way, a loop removes it.
    Pending = 1,
    /// The branch is deleted, but other branches or readers have its pages.
    Deleted = 2,
}

/// How a row took the place of another.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Restored {
    pub at: Micros,
    pub backup: BranchId,
    pub request_id: Option<Name>,
}

/// How a row lost its place.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Replaced {
    pub at: Micros,
    /// The epoch that fenced the last primary from before that.
    pub fence: u64,
    pub by_reset: bool,
    /// A user has made the backup a branch like any other, so Flint does not remove it unasked.
    pub is_kept: bool,
}
