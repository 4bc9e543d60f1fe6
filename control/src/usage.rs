//! What a tenant uses, as the API shows it. The comments become `/openapi.json`.

use std::iter::Sum;

use flint_proto::agent_api::Name;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::branch_name::BranchName;
use crate::limits::Limits;

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Figures {
    /// The pages and the WAL in storage, with their history, without what a parent branch has
    pub stored_bytes: u64,
    /// The size of the logged tables and indexes, with what a parent branch has
    pub logical_bytes: u64,
    /// All the WAL that has been written. This and the next two only ever rise.
    pub wal_written_bytes: u64,
    /// How long endpoints have run
    pub compute_seconds: f64,
    pub cpu_seconds: f64,
    /// The clients that are connected now
    pub connections: u32,
    /// What the running endpoints use now, on all hosts together
    pub memory_bytes: u64,
    pub disk_bytes: u64,
}

impl Sum for Figures {
    fn sum<I: Iterator<Item = Figures>>(all: I) -> Figures {
        // A tenant's host reports some of these, so no value may cause an overflow.
        all.fold(Figures::default(), |a, b| Figures {
            stored_bytes: a.stored_bytes.saturating_add(b.stored_bytes),
            logical_bytes: a.logical_bytes.saturating_add(b.logical_bytes),
            wal_written_bytes: a.wal_written_bytes.saturating_add(b.wal_written_bytes),
            compute_seconds: a.compute_seconds + b.compute_seconds,
            cpu_seconds: a.cpu_seconds + b.cpu_seconds,
            connections: a.connections.saturating_add(b.connections),
            memory_bytes: a.memory_bytes.saturating_add(b.memory_bytes),
            disk_bytes: a.disk_bytes.saturating_add(b.disk_bytes),
        })
    }
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct BranchUsage {
    pub name: BranchName,
    #[serde(flatten)]
    pub figures: Figures,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Usage {
    pub tenant: Name,
    /// The sums over the branches, and over those that have been deleted
    #[serde(flatten)]
    pub total: Figures,
    /// The stored bytes that count against the storage limit, which leaves out dropped data
    pub counted_bytes: u64,
    /// Why the tenant's primaries refuse writes, if it is at its storage limit
    pub refusal: Option<String>,
    pub limits: Limits,
    /// The branches that have used anything. One that has never had an endpoint has not.
    pub branches: Vec<BranchUsage>,
}
