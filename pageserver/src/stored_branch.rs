//! What the catalog and the manifests have of a branch besides its versions. These types are stored
//! with postcard, so changing one changes the store's format.

use std::collections::BTreeMap;

use bytes::Bytes;
use flint_pg::Lsn;
use flint_proto::pageserver_api::{AttachBranch, BranchPoint, Retention};
use flint_proto::{BranchId, TenantId};
use serde::{Deserialize, Serialize};

/// `pg_control` has only zeros after its first sector.
const CONTROL_BYTES: usize = 512;

/// What never changes about a branch.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct BranchOrigin {
    pub tenant: TenantId,
    pub system_id: u64,
    /// The end of the first state, or where the branch leaves its parent.
    pub start_lsn: Lsn,
    /// The first state's `pg_control`, which supplies the fields that no record changes.
    pub control_file: Bytes,
    pub parent: Option<BranchId>,
}

/// How a branch is attached.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct StoredBranch {
    pub origin: BranchOrigin,
    pub safekeepers: Vec<String>,
    pub idle: bool,
    pub epoch: u64,
    pub retention: Retention,
}

/// What the controller keeps asking about a branch, as of one LSN.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Facts {
    pub lsn: Lsn,
    /// The end of the last commit or abort.
    pub last_commit: Lsn,
    /// The oldest LSN that each replication slot needs.
    pub slots: BTreeMap<String, Lsn>,
}

/// All that the server reports of a branch at rest, so that a start need not open its store.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Summary {
    pub facts: Facts,
    pub blocks: u64,
    pub extent_bytes: u64,
}

impl BranchOrigin {
    pub fn branch_point(&self) -> Option<BranchPoint> {
        self.parent.map(|branch| BranchPoint { branch, lsn: self.start_lsn })
    }
}

impl StoredBranch {
    pub fn new(mut origin: BranchOrigin, how: &AttachBranch) -> StoredBranch {
        origin.control_file = origin.control_file.iter().take(CONTROL_BYTES).copied().collect();
        let retention = Retention { from: origin.start_lsn, ..Retention::default() };
        let (safekeepers, idle) = (how.safekeepers.clone(), how.idle);
        StoredBranch { origin, safekeepers, idle, epoch: 0, retention }
    }

    /// Raises the epoch and narrows the retention.
    pub fn take_over(&mut self, epoch: u64, retention: &Retention) {
        (self.epoch, self.retention) = (self.epoch.max(epoch), self.retention.narrowed(retention));
    }
}
