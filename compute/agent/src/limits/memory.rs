//! The loop that keeps tenants to their limits of memory, CPU and processes.
//!
//! With cgroups it passes the limits on to the kernel, and reports the kernel's kills. Without
//! them it measures each tenant that has a memory limit, and kills its largest compute if the
//! tenant is over. It also does that when a limit is lowered below what a cgroup holds.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use flint_host::process::Process;
use flint_proto::agent_api::{ComputeStatus, Name};

use super::cgroup::Counters;
use super::{Confined, Limiter, Tenant, processes};

const ROUND: Duration = Duration::from_millis(250);
/// How often a compute is measured if only its usage figures depend on that.
const USAGE_INTERVAL: Duration = Duration::from_secs(2);
/// After a measurement, a compute is left alone for this many times as long as it took.
const REST_FACTOR: u32 = 10;

#[derive(Default)]
pub struct MemoryWatch {
    runs: BTreeMap<PathBuf, Watched>,
    /// Which limits of each tenant are in force, by the time at which they arrived.
    applied: BTreeMap<Name, Instant>,
    /// The runs that are over, and whose cgroups still have processes.
    ended: Vec<Confined>,
}

#[derive(Default)]
struct Watched {
    has_started: bool,
    was_killed: bool,
    counters: Counters,
    /// When it was last measured, and how long that took.
    measured: Option<(Instant, Duration)>,
}

impl MemoryWatch {
    /// Returns how long to wait before the next round. This call blocks.
    pub fn round(&mut self, limiter: &Limiter, computes: &[ComputeStatus]) -> Duration {
        for run in limiter.observe(computes) {
            self.runs.remove(&run.dir).unwrap_or_default().measure(limiter, &run);
            self.ended.push(run);
        }
        self.ended.retain(|run| !clear_up(limiter, run));

        let tenants = limiter.tenants();
        self.applied.retain(|name, _| tenants.iter().any(|it| it.name == *name));
        tenants.iter().for_each(|tenant| self.look_after(limiter, tenant));
        ROUND
    }

    fn look_after(&mut self, limiter: &Limiter, tenant: &Tenant) {
        for run in &tenant.runs {
            let watched = self.runs.entry(run.dir.clone()).or_default();
            if let Some(postmaster) = run.postmaster.filter(|_| !watched.has_started) {
                watched.take_charge(limiter, run, postmaster);
                self.applied.remove(&tenant.name);
            }
        }
        let is_applied = self.applied.get(&tenant.name) == Some(&tenant.limits_since)
            || apply_limits(limiter, tenant);
        if is_applied {
            self.applied.insert(tenant.name.clone(), tenant.limits_since);
        }

        let ours_to_enforce = limiter.cgroups.is_none() || !is_applied;
        let limit = tenant.limits.memory_bytes.filter(|_| ours_to_enforce);
        let interval = if limit.is_some() { Duration::ZERO } else { USAGE_INTERVAL };
        let mut sizes = Vec::new();
        for run in &tenant.runs {
            let watched = self.runs.entry(run.dir.clone()).or_default();
            if watched
                .measured
                .is_none_or(|(at, took)| at.elapsed() > interval.max(took * REST_FACTOR))
            {
                watched.measure(limiter, run);
            }
            sizes.extend((!watched.was_killed).then_some((watched.counters.memory_bytes, run)));
        }
        let total: u64 = sizes.iter().map(|(bytes, _)| bytes).sum();
        if let Some(limit) = limit.filter(|limit| total > *limit)
            && let Some((_, run)) = sizes.into_iter().max_by_key(|(bytes, _)| *bytes)
        {
            let (total, limit) = (total >> 20, limit >> 20);
            limiter.kill(
                run,
                &format!("its tenant used {total} MB, with a memory limit of {limit} MB"),
            );
            self.runs.entry(run.dir.clone()).or_default().was_killed = true;
        }
    }
}

impl Watched {
    /// Does what has to wait until the compute runs, whether this agent started it or adopted it.
    fn take_charge(&mut self, limiter: &Limiter, run: &Confined, postmaster: Process) {
        // An earlier agent may have had other cgroups, or none.
        if let Some(group) =
            limiter.cgroup_of(run).filter(|it| !it.pids().contains(&postmaster.pid()))
            && postmaster.is_alive()
            && group.create().and_then(|()| group.adopt(postmaster.pid())).is_ok()
        {
            processes::of_compute(postmaster).into_iter().for_each(|pid| drop(group.adopt(pid)));
        }
        // The postmaster goes first, so that no child that it forks meanwhile is missed.
        processes::prefer_for_oom_kill(&[postmaster.pid()]);
        processes::prefer_for_oom_kill(&limiter.pids_of(run));
        (self.has_started, self.measured) = (true, None);
    }

    fn measure(&mut self, limiter: &Limiter, run: &Confined) {
        let (began, before) = (Instant::now(), self.counters);
        if let Some(group) = limiter.cgroup_of(run) {
            self.counters = group.counters();
        } else if let Some(postmaster) = run.postmaster {
            let pids = processes::of_compute(postmaster);
            self.counters.cpu_seconds = processes::cpu_seconds(&pids);
            // Memory is costly to measure, and cannot grow without CPU time.
            if self.measured.is_none() || self.counters.cpu_seconds != before.cpu_seconds {
                self.counters.memory_bytes = processes::memory_bytes(postmaster, &pids);
            }
        }
        self.measured = Some((Instant::now(), began.elapsed()));
        limiter.update_usage(run, |usage| {
            usage.cpu_seconds = usage.cpu_seconds.max(self.counters.cpu_seconds);
            usage.memory_bytes = self.counters.memory_bytes;
        });
        if self.counters.oom_kills > before.oom_kills {
            let cause = match run.limits.memory_bytes {
                Some(bytes) => format!("its tenant reached its memory limit of {} MB", bytes >> 20),
                None => "its host ran out of memory".to_owned(),
            };
            limiter.remember_kill(run, &cause);
            limiter.log_kill(run, "the kernel killed a process of the compute", &cause);
        }
    }
}

/// Returns false if the tenant must first be brought below its new memory limit.
fn apply_limits(limiter: &Limiter, tenant: &Tenant) -> bool {
    let outcome = match &limiter.cgroups {
        Some(cgroups) => {
            let group = cgroups.of_tenant(&tenant.name);
            group.create().and_then(|()| group.set_limits(tenant.limits, limiter.processes_max))
        }
        None => processes::cores_for(&tenant.name, tenant.limits.millicores).and_then(|cores| {
            let pin = |run| processes::pin(&limiter.pids_of(run), &cores);
            // The second pass finds the children that were forked during the first.
            tenant.runs.iter().chain(&tenant.runs).try_for_each(pin).map(|()| true)
        }),
    };
    outcome.unwrap_or_else(|error| {
        if tenant.limits != Default::default() {
            let name = &tenant.name;
            tracing::warn!("tenant {name}'s running computes keep some earlier limits: {error}");
        }
        true
    })
}

/// Kills what is left in the cgroup of a run that is over. Returns whether the group is gone.
fn clear_up(limiter: &Limiter, run: &Confined) -> bool {
    let Some(cgroups) = &limiter.cgroups else { return true };
    limiter.kill_processes(run);
    let is_gone = cgroups.of_run(&run.key.tenant, &run.dir).remove();
    // The lock keeps a start from using the tenant's group as it goes.
    let runs = limiter.runs.lock();
    if runs.values().all(|other| other.key.tenant != run.key.tenant) {
        cgroups.of_tenant(&run.key.tenant).remove();
    }
    is_gone
}
