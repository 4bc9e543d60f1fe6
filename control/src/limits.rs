//! The limits that an admin sets on a tenant. The comments on the fields become `/openapi.json`.

use anyhow::ensure;
use flint_proto::limits::HostLimits;
use flint_proto::outbound::OutboundRule;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::size;

/// With less than these, Postgres does not start in time, or has no room for its first write.
const CORES_MIN: f64 = 0.05;
const MEMORY_BYTES_MIN: u64 = 64 << 20;
const DISK_BYTES_MIN: u64 = 64 << 20;
const STORAGE_BYTES_MIN: u64 = 32 << 20;
const CORES_MAX: f64 = 4096.0;
pub const COPIES_MAX: u32 = 7;
const DESTINATIONS_MAX: usize = 256;

/// Only an admin token changes these. A null value means that the limit is not set.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    /// The tenant's endpoints on one host share these cores, this memory and this disk space
    pub cpu_cores: Option<f64>,
    pub memory_bytes: Option<u64>,
    pub disk_bytes: Option<u64>,
    /// The pages and the WAL of all its branches, with their history
    pub storage_bytes: Option<u64>,
    /// The longest history and replica lease that the tenant's tokens can set. Without this, that
    /// is 7 days or what an admin has set.
    pub history_max_seconds: Option<u32>,
    /// The shortest history that the tenant's tokens can set
    pub history_min_seconds: Option<u32>,
    /// The WAL that a replication slot can hold. Without this, that is 32 GB.
    pub slot_wal_bytes: Option<u64>,
    /// The tenant's tokens make no branch beyond this number. Without this, that is 1,000.
    pub branches: Option<u32>,
    /// The tenant's tokens make no endpoint beyond this number. Without this, that is 100.
    pub endpoints: Option<u32>,
    /// The number of page servers that have the tenant. Without this, the controller's setting counts.
    pub copies: Option<u32>,
    /// Where the tenant's endpoints may connect to, besides what their hosts allow
    #[schema(value_type = Vec<String>, max_items = 256)]
    pub outbound: Vec<OutboundRule>,
}

impl Limits {
    pub fn of_host(&self) -> HostLimits {
        let millicores = self.cpu_cores.map(|cores| (cores * 1000.0).round() as u32);
        HostLimits { millicores, memory_bytes: self.memory_bytes, disk_bytes: self.disk_bytes }
    }

    /// Refuses limits under which Postgres could not run.
    pub fn check(&self) -> anyhow::Result<()> {
        ensure!(
            self.cpu_cores.is_none_or(|cores| (CORES_MIN..=CORES_MAX).contains(&cores)),
            "a CPU limit is from {CORES_MIN} to {CORES_MAX} cores"
        );
        for (kind, bytes, least) in [
            ("memory", self.memory_bytes, MEMORY_BYTES_MIN),
            ("disk", self.disk_bytes, DISK_BYTES_MIN),
            ("storage", self.storage_bytes, STORAGE_BYTES_MIN),
        ] {
            ensure!(
                bytes.is_none_or(|bytes| bytes >= least),
                "that {kind} limit is too small to run Postgres; give at least {}",
                size::format(least)
            );
        }
        ensure!(
            self.copies.is_none_or(|copies| (1..=COPIES_MAX).contains(&copies)),
            "a tenant has 1 to {COPIES_MAX} copies"
        );
        let bounds = self.history_min_seconds.zip(self.history_max_seconds);
        ensure!(
            bounds.is_none_or(|(min, max)| min <= max),
            "the history's minimum is above its maximum"
        );
        ensure!(
            self.outbound.len() <= DESTINATIONS_MAX,
            "a tenant has up to {DESTINATIONS_MAX} outbound destinations"
        );
        Ok(())
    }
}
