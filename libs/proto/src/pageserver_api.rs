//! The HTTP API of a page server.
//!
//! | Route | Body | Answer |
//! |---|---|---|
//! | `PUT /v1/tenants/{tenant}/first-state` | A tar of a cleanly stopped data directory | 204, once it is in the object store |
//! | `PUT /v1/tenants/{tenant}/first-state/like/{template}` | The tenant's own `pg_control` | 204. The tenant shares the pages of `template`, whose first state was stored for that purpose; 404 if it was not. |
//! | `PUT /v1/tenants/{tenant}/branches/{branch}` | [`AttachBranch`] | [`BranchStatus`], once the branch can be read |
//! | `GET /v1/tenants/{tenant}/branches/{branch}` | | [`BranchStatus`] |
//! | `GET /v1/tenants/{tenant}/branches/{branch}/bundle?`[`BundleQuery`] | | An encoded [`StartBundle`](crate::bundle::StartBundle) |
//! | `GET /v1/tenants/{tenant}/branches/{branch}/position?`[`PositionQuery`] | | [`Position`] |
//! | `PUT /v1/tenants/{tenant}/branches/{branch}/retention` | [`Retention`] | 204. The rest of its history goes in the background. |
//! | `GET /v1/tenants/{tenant}/branches/{branch}/export-plan?`[`ExportQuery`] | | [`ExportPlan`] |
//! | `GET /v1/tenants/{tenant}/branches/{branch}/export?`[`ExportQuery`] | | A tar of a data directory as of the plan's `redo`, without WAL or configuration, and with `pg_control` last |
//! | `DELETE /v1/tenants/{tenant}/branches/{branch}` | | 204, once this server and the object store have none of its pages |
//! | `DELETE /v1/tenants/{tenant}/first-state` | | 204, once the object store has nothing of the tenant |
//! | `DELETE /v1/tenants/{tenant}/attachment?`[`DetachQuery`] | | 204, once this server has nothing of the tenant. The object store is left as it is. 409 if the server has seen a higher generation. |
//! | `GET /v1/tenants/{tenant}/cached` | | A list, for another page server, of what this one has cached of the tenant |
//! | `PUT /v1/tenants/{tenant}/cached` | Such a list | 204, once this server has fetched what the list names |
//! | `GET /v1/load` | | The [`TenantLoad`] of each tenant that has had any, by its id |
//! | `GET /v1/branches` | | Each attached branch's [`Attached`], by its id |
//! | `GET /v1/histories` | | Each attached branch's [`History`], by its id |
//! | `GET /v1/usage` | | Each attached branch's [`PageUsage`], by its id. A branch is missing until its relations have been added up, which follows its attachment or a restart. |
//! | `POST /v1/readable` | A list of [`ReadPoint`] | For each, a [`Readable`] |
//! | `POST /v1/upload` | | 204, once the object store has a copy of all that was ingested before the call |
//! | `POST /v1/scrub` | | [`Scrubbed`], after a pass of the scrubber at full speed |

use std::collections::{BTreeMap, BTreeSet};

use flint_pg::{Lsn, control};
use serde::{Deserialize, Serialize};

use crate::name::Name;
use crate::{BranchId, TenantId};

/// Microseconds since 1970.
pub type Micros = i64;

/// Asks the server to follow a branch's WAL, also after a restart. It is safe to repeat.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct AttachBranch {
    /// `host:port` of each safekeeper's replication port.
    pub safekeepers: Vec<String>,
    /// Where the branch leaves its parent. Without one, it begins with the tenant's first state.
    pub parent: Option<BranchPoint>,
    /// The branch has no primary, so its WAL need be followed only when a reader waits for some.
    #[serde(default)]
    pub idle: bool,
    /// The tenant's name, for use in messages to people. It is not stored.
    pub tenant_name: Option<Name>,
    /// The number of the tenant's placement, which the controller raises with each change. A
    /// request with a lower number than the server has seen changes no branch that is attached, and
    /// gets 409 if the tenant has been detached.
    #[serde(default)]
    pub generation: u64,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attached {
    pub tenant: TenantId,
    #[serde(flatten)]
    pub how: AttachBranch,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct DetachQuery {
    /// The number of the placement that leaves this server out.
    pub generation: u64,
}

/// What a page server has done for a tenant since its process started, or it was last detached.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TenantLoad {
    pub read_pages: u64,
    pub ingested_bytes: u64,
}

/// Where a compute reads: at an LSN, or at the branch's end.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct ReadPoint {
    pub branch: BranchId,
    pub lsn: Option<Lsn>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Readable {
    Yes {
        ingested_lsn: Lsn,
        /// Ingest has been failing for a while, and keeps trying.
        is_stalled: bool,
    },
    /// Ingest has stopped for good, for this reason.
    Halted(String),
    /// The LSN is before the branch's history.
    Expired,
    /// This server cannot serve the branch now, for this reason.
    Unavailable(String),
}

impl Readable {
    /// Whether the server can serve the branch, and is getting its new WAL.
    pub fn follows(&self) -> bool {
        matches!(self, Readable::Yes { is_stalled: false, .. })
    }
}

/// The end of a record on a branch.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct BranchPoint {
    pub branch: BranchId,
    pub lsn: Lsn,
}

/// The LSNs at which a branch can be read.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Retention {
    /// This LSN and all later ones can be read.
    pub from: Lsn,
    /// The single LSNs before `from` that can be read too.
    pub points: BTreeSet<Lsn>,
}

impl Retention {
    /// A branch that is deleted keeps only the points that others need, and not even its end. It
    /// takes no more WAL.
    pub fn has_only_points(&self) -> bool {
        self.from == Lsn::MAX
    }

    pub fn has(&self, lsn: Lsn) -> bool {
        lsn >= self.from || self.points.contains(&lsn)
    }

    /// The LSNs that both retain. So an LSN that was given up never comes back, and a request that
    /// arrives late removes nothing that it did not mean to.
    pub fn narrowed(&self, other: &Retention) -> Retention {
        let points = self.points.union(&other.points).copied();
        let points = points.filter(|point| self.has(*point) && other.has(*point));
        Retention { from: self.from.max(other.from), points: points.collect() }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct History {
    pub ingested_lsn: Lsn,
    /// After the loss of the server's disk, ingest would resume at this LSN or a later one.
    pub uploaded_lsn: Lsn,
    /// The end of the last commit or abort.
    pub last_commit: Lsn,
    pub retention: Retention,
    /// The oldest LSN that each of the primary's replication slots needs, by the slot's name.
    pub slots: BTreeMap<String, Lsn>,
}

/// Asks for the last record that ends at or before `lsn`. With `time`, it asks for the last such
/// record that ends a transaction by that time, or for the start of the history if there is none.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct PositionQuery {
    pub lsn: Lsn,
    pub time: Option<Micros>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Position {
    pub system_id: u64,
    /// The record's end.
    pub lsn: Lsn,
    pub last_record: Lsn,
    /// The latest time at which a transaction has ended up to here.
    pub time: Micros,
    /// The earlier LSNs whose pages an export from here on can need.
    pub export_points: [Lsn; 2],
    /// The start of the WAL that such an export can need.
    pub export_wal: Lsn,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct BranchStatus {
    pub ingested_lsn: Lsn,
    /// The LSN at which ingest would resume after a crash.
    pub durable_lsn: Lsn,
    /// Why ingest has stopped for good, if it has.
    pub halted: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct BundleQuery {
    /// The bundle is for the newest ingested position, once that is at least this.
    pub min_lsn: Lsn,
    /// The bundle is for `min_lsn` itself, and for a server that will never see a later record.
    #[serde(default)]
    pub pinned: bool,
    /// The bundle is for `min_lsn` itself, and for a server that follows the branch from there.
    #[serde(default)]
    pub exact: bool,
    /// The bundle also has what earlier primaries have [kept](crate::kept) for the next.
    #[serde(default)]
    pub primary: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ExportQuery {
    pub lsn: Lsn,
}

/// What an export needs beside its pages.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ExportPlan {
    /// Where recovery starts: the redo point of the last checkpoint.
    pub redo: Lsn,
    /// The end of the last record that ends at or before the LSN that was asked for.
    pub end: Lsn,
    /// The primary's settings at `redo` and at `end`.
    pub settings: [control::Settings; 2],
    pub has_tablespaces: bool,
    /// The size of the relations' files.
    #[serde(default)]
    pub relation_bytes: u64,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PageUsage {
    /// What the branch's own versions take, without those of its ancestors. Those that are not yet
    /// in the object store count with their size before compression.
    pub stored_bytes: u64,
    /// The size of all its logged relations, as far as the server has ingested.
    pub logical_bytes: u64,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Scrubbed {
    pub checked_bytes: u64,
    /// Damaged or missing copies that were replaced from a good one.
    pub repaired: u64,
    /// Extents of which neither this server nor the object store has a good copy.
    pub lost: u64,
    /// Objects that nothing referred to.
    pub removed: u64,
}
