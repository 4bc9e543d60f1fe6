//! What a tenant's computes may use on one host, and what one of them uses.

use serde::{Deserialize, Serialize};

/// The tenant's computes on a host share these. `None` means no limit.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct HostLimits {
    /// In thousandths of a core.
    pub millicores: Option<u32>,
    pub memory_bytes: Option<u64>,
    pub disk_bytes: Option<u64>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct ComputeUsage {
    /// The CPU time of all the run's processes, also of those that have ended. It never falls.
    pub cpu_seconds: f64,
    /// Private and shared memory, without the kernel's page cache.
    pub memory_bytes: u64,
    /// The data directory, the log, and files that are deleted but still open.
    pub disk_bytes: u64,
    /// The most that its unlogged tables have taken, which a clean stop may write to the WAL.
    #[serde(default)]
    pub unlogged_bytes: u64,
    /// The clients that are connected.
    pub connections: u32,
}
