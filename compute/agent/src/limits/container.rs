//! The loop that keeps the computes of a container from reaching its memory limit.
//!
//! On cgroup v2, Kubernetes has the kernel kill every process of a container that reaches its limit.
//! Tenants without cgroups of their own could thus stop each other, so the agent acts first.

use std::time::Duration;

use super::cgroup::{self, Cgroup};
use super::{Confined, Limiter, Tenant, processes};

/// The agent acts when only this part of the limit is left.
const RESERVE_SHARE: u64 = 8;
/// The loop looks again before memory that grows this fast could reach the reserve.
const GROWTH_BYTES_PER_SECOND: f64 = 8e9;
const PAUSE_MIN: Duration = Duration::from_millis(10);
/// This is also how long a killed compute gets to free its memory.
const PAUSE_MAX: Duration = Duration::from_millis(500);

pub struct ContainerWatch {
    group: Cgroup,
    bound_bytes: u64,
}

impl ContainerWatch {
    /// There is none if the agent has no limit, or if the kernel tells its tenants apart.
    pub fn new(limiter: &Limiter) -> Option<ContainerWatch> {
        let applies = |it: &u64| *it <= limiter.host_memory_bytes && limiter.cgroups.is_none();
        let limit = cgroup::own_memory_limit().filter(applies)?;
        Some(ContainerWatch {
            group: Cgroup::find(None)?,
            bound_bytes: limit - limit / RESERVE_SHARE,
        })
    }

    /// Returns how long to wait before the next round. This call blocks.
    pub fn round(&self, limiter: &Limiter) -> Duration {
        let used = self.group.counters().memory_bytes;
        if let Some(room) = self.bound_bytes.checked_sub(used) {
            let safe = Duration::from_secs_f64(room as f64 / GROWTH_BYTES_PER_SECOND);
            return safe.clamp(PAUSE_MIN, PAUSE_MAX);
        }
        let measure = |run: Confined| {
            let size = |it| processes::memory_bytes(it, &processes::of_compute(it));
            (run.postmaster.map_or(0, size), run)
        };
        let measure_all = |tenant: Tenant| Vec::from_iter(tenant.runs.into_iter().map(measure));
        let tenants = Vec::from_iter(limiter.tenants().into_iter().map(measure_all));
        if let Some((run, bytes)) = victim(tenants, used) {
            let cause = "its host was short of memory, and its tenant used the most";
            limiter.kill(&run, &format!("{cause}, {} MB", bytes >> 20));
        }
        PAUSE_MAX
    }
}

/// The largest run of the largest tenant, with that tenant's size. There is none if other programs
/// use most of the memory, because kills would then go on for ever.
fn victim<R>(tenants: Vec<Vec<(u64, R)>>, used_bytes: u64) -> Option<(R, u64)> {
    let size = |runs: &Vec<(u64, R)>| runs.iter().map(|it| it.0).sum::<u64>();
    let is_ours = tenants.iter().map(size).sum::<u64>() > used_bytes / 2;
    let largest = tenants.into_iter().filter(|_| is_ours).max_by_key(size)?;
    let bytes = size(&largest);
    largest.into_iter().max_by_key(|it| it.0).map(|it| (it.1, bytes))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tenant_does_not_escape_by_having_many_computes() {
        let tenants = || vec![vec![(50, "alone")], vec![(20, "small"), (40, "large")]];
        assert_eq!(victim(tenants(), 120), Some(("large", 60)));
        assert_eq!(victim(tenants(), 500), None);
    }
}
