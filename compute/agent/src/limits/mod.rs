//! Holding each tenant's computes to its limits on this host, and measuring what they use.
//!
//! A tenant is a superuser who can run any program and change any file in its data directory. So
//! the kernel and this module enforce the limits. The extension is told them as well, but only so
//! that a statement can fail with a clear error before anything has to be killed.
//!
//! Two loops do the work, so that a slow walk of a folder never delays a check of memory:
//! `memory.rs` looks after memory, CPU and processes, and `disk.rs` after the disk. In a container
//! with a memory limit, `container.rs` is a third.

mod cgroup;
mod container;
mod disk;
mod disk_rules;
mod memory;
mod pause;
mod processes;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::Context;
use flint_host::SpaceSettings;
use flint_host::process::{Process, Signal};
use flint_proto::agent_api::{ComputeKey, ComputeSpec, ComputeState, ComputeStatus, Name};
use flint_proto::limits::{ComputeUsage, HostLimits};
use parking_lot::Mutex;

use self::cgroup::{Cgroup, Cgroups};
pub use self::container::ContainerWatch;
pub use self::disk::DiskWatch;
pub use self::memory::MemoryWatch;
pub use self::pause::{end_pauses, resume};
use crate::layout::Layout;
use crate::{data_dir, log};

/// The extension's `tenant_limits.c` reads this file in its data directory.
const LIMITS_FILE: &str = "flint_limits";
/// How long a compute's status says why it was last killed.
const KILL_SHOWN_FOR: Duration = Duration::from_secs(600);
const NO_CGROUP: &str = "none";

/// The agent's flags that concern limits.
#[derive(Debug, clap::Args)]
pub struct LimitSettings {
    /// The cgroup below which tenants get theirs, written as in /proc/self/cgroup, or "none"
    /// [default: the agent's own on cgroup v1, and none on v2]
    #[arg(long, value_name = "PATH")]
    cgroup: Option<String>,
    /// How many processes and threads one tenant may have on this host
    #[arg(long, default_value_t = 8192, value_parser = clap::value_parser!(u32).range(32..=1 << 22))]
    tenant_processes: u32,
    #[command(flatten)]
    space: SpaceSettings,
}

pub struct Limiter {
    cgroups: Option<Cgroups>,
    layout: Layout,
    processes_max: u32,
    reserve_bytes: u64,
    host_memory_bytes: u64,
    /// The runs by their data directories, from before they start until the directory is gone.
    runs: Mutex<BTreeMap<PathBuf, Confined>>,
    /// When and why each compute was last killed.
    kills: Mutex<BTreeMap<ComputeKey, (Instant, String)>>,
}

/// What the limiter knows of one run.
#[derive(Clone)]
struct Confined {
    key: ComputeKey,
    dir: PathBuf,
    limits: HostLimits,
    limits_since: Instant,
    /// This is `None` until the postmaster exists.
    postmaster: Option<Process>,
    usage: ComputeUsage,
}

/// One tenant's runs on this host. There is at least one.
struct Tenant {
    name: Name,
    /// A change reaches the computes one by one, so the limits that came last count for all.
    limits: HostLimits,
    limits_since: Instant,
    runs: Vec<Confined>,
}

impl Confined {
    fn new(key: &ComputeKey, dir: &Path, limits: HostLimits) -> Confined {
        let (key, dir, usage) = (key.clone(), dir.to_owned(), ComputeUsage::default());
        Confined { key, dir, limits, limits_since: Instant::now(), postmaster: None, usage }
    }
}

/// Removes the empty cgroups of an agent that is not running, if they are in the default place.
pub fn remove_cgroups(agent_dir: &Path) {
    // Opening them removes those that are empty.
    Cgroups::open(None, agent_dir).ok();
}

impl Limiter {
    /// `agent_dir` tells this agent from others on the machine.
    pub fn open(settings: LimitSettings, agent_dir: &Path) -> anyhow::Result<Limiter> {
        let cgroups = match settings.cgroup.as_deref() {
            Some(NO_CGROUP) => Err(anyhow::anyhow!("--cgroup is \"{NO_CGROUP}\"")),
            None => Cgroups::open(None, agent_dir),
            Some(path) => Ok(Cgroups::open(Some(path), agent_dir)
                .with_context(|| format!("cannot use --cgroup {path}"))?),
        };
        match &cgroups {
            Ok(cgroups) => tracing::info!("the kernel enforces tenants' limits, in {cgroups}"),
            Err(cause) => tracing::info!(
                "tenants get no cgroups, so the agent enforces memory limits by measuring and \
                 killing, and CPU limits in whole cores: {cause:#}"
            ),
        }
        let installed = processes::installed_memory().context("cannot read /proc/meminfo")?;
        Ok(Limiter {
            cgroups: cgroups.ok(),
            layout: Layout(agent_dir.to_owned()),
            processes_max: settings.tenant_processes,
            reserve_bytes: settings.space.reserve_bytes(),
            host_memory_bytes: installed.min(cgroup::own_memory_limit().unwrap_or(u64::MAX)),
            runs: Mutex::default(),
            kills: Mutex::default(),
        })
    }

    /// Makes `command`, which starts a compute in `data_dir`, run under its tenant's limits.
    pub fn confine(
        &self,
        key: &ComputeKey,
        spec: &ComputeSpec,
        data_dir: &Path,
        command: &mut Command,
    ) -> anyhow::Result<()> {
        let run = Confined::new(key, data_dir, spec.limits);
        // The run is recorded first, so that its cgroup is removed even if the start fails.
        self.runs.lock().insert(data_dir.to_owned(), run.clone());
        data_dir::put(data_dir, LIMITS_FILE, self.limits_text(spec.limits, 0, 1).as_bytes())?;
        if let Some(cgroups) = &self.cgroups {
            let group = cgroups.of_run(&key.tenant, data_dir);
            group.create().context("cannot make the compute's cgroup")?;
            // If the tenant's other computes use more than a lowered limit, `memory.rs` sees to it.
            let tenant = cgroups.of_tenant(&key.tenant);
            tenant.set_limits(spec.limits, self.processes_max).context("cannot set its limits")?;
        }
        self.join(key, data_dir, command)
    }

    /// Makes `command` run under the limits that the compute in `data_dir` has now.
    pub fn join(
        &self,
        key: &ComputeKey,
        data_dir: &Path,
        command: &mut Command,
    ) -> anyhow::Result<()> {
        let Some(cgroups) = &self.cgroups else {
            let millicores = self.runs.lock().get(data_dir).and_then(|run| run.limits.millicores);
            let cores = processes::cores_for(&key.tenant, millicores)?;
            return Ok(processes::restrict_at_start(command, cores, self.processes_max)?);
        };
        let group = cgroups.of_run(&key.tenant, data_dir);
        group.join_at_start(command).context("cannot open the compute's cgroup")
    }

    /// A tenant's code can run before its compute is ready, so it is measured from here on.
    pub fn note_postmaster(&self, data_dir: &Path, postmaster: Process) {
        if let Some(run) = self.runs.lock().get_mut(data_dir) {
            run.postmaster = Some(postmaster);
        }
    }

    /// The memory that a tenant with these limits can have here.
    pub fn memory_ceiling(&self, limits: HostLimits) -> u64 {
        limits.memory_bytes.unwrap_or(u64::MAX).min(self.host_memory_bytes)
    }

    /// Adds what the compute uses to its status, and why it was killed if that was lately.
    pub fn annotate(&self, status: &mut ComputeStatus) {
        let connections = status.report.as_ref().map_or(0, |report| report.connections);
        let usage = match &status.dir {
            Some(dir) => self.runs.lock().get(dir).map(|run| run.usage),
            // During a restart, this is the run that is stopping.
            None => self.runs.lock().values().find(|run| run.key == status.key).map(|it| it.usage),
        };
        // An adopted run has no figures until it is measured, or its CPU time would seem to fall.
        let usage = usage.filter(|usage| usage.memory_bytes > 0);
        status.usage = usage.map(|usage| ComputeUsage { connections, ..usage });

        let Some((at, cause)) = self.kills.lock().get(&status.key).cloned() else { return };
        let note = format!("it was killed {} s ago, because {cause}", at.elapsed().as_secs());
        // To the controller, an error while a compute starts means that it is failing.
        status.error = match status.error.take() {
            Some(error) => Some(format!("{error}\n{note}")),
            None => (status.state == ComputeState::Running).then_some(note),
        };
    }

    /// Why the compute was last killed, if that was after `time`.
    pub fn killed_since(&self, key: &ComputeKey, time: Instant) -> Option<String> {
        self.kills.lock().get(key).filter(|(at, _)| *at > time).map(|(_, cause)| cause.clone())
    }

    /// Learns the computes' postmasters and limits. Returns the runs that are over, and forgets them.
    fn observe(&self, computes: &[ComputeStatus]) -> Vec<Confined> {
        self.kills.lock().retain(|_, (at, _)| at.elapsed() < KILL_SHOWN_FOR);
        let mut runs = self.runs.lock();
        for ComputeStatus { key, spec, pid, dir, .. } in computes {
            let Some(dir) = dir else { continue };
            let run = runs.entry(dir.clone());
            let run = run.or_insert_with(|| Confined::new(key, dir, spec.limits));
            run.postmaster = run.postmaster.or_else(|| Process::find((*pid)?));
            if run.limits != spec.limits {
                (run.limits, run.limits_since) = (spec.limits, Instant::now());
            }
        }
        // A run that is starting or stopping has no directory in its status.
        let is_listed = |dir: &PathBuf| computes.iter().any(|it| it.dir.as_ref() == Some(dir));
        let over = Vec::from_iter(runs.keys().filter(|it| !is_listed(it) && !it.exists()).cloned());
        over.iter().filter_map(|dir| runs.remove(dir)).collect()
    }

    fn tenants(&self) -> Vec<Tenant> {
        let mut runs = Vec::from_iter(self.runs.lock().values().cloned());
        runs.sort_by(|a, b| (&a.key.tenant, b.limits_since).cmp(&(&b.key.tenant, a.limits_since)));
        let tenant = |runs: &[Confined]| {
            let Confined { key, limits, limits_since, .. } = runs[0].clone();
            Tenant { name: key.tenant, limits, limits_since, runs: runs.to_vec() }
        };
        runs.chunk_by(|a, b| a.key.tenant == b.key.tenant).map(tenant).collect()
    }

    fn update_usage(&self, run: &Confined, update: impl FnOnce(&mut ComputeUsage)) {
        if let Some(run) = self.runs.lock().get_mut(&run.dir) {
            update(&mut run.usage);
        }
    }

    /// The text of [`LIMITS_FILE`], in which 0 means no limit. `elsewhere_bytes` is the disk space
    /// that the tenant takes outside that directory, and `computes` is how many it has here.
    fn limits_text(&self, limits: HostLimits, elsewhere_bytes: u64, computes: usize) -> String {
        let megabytes = |limit: Option<u64>| limit.map_or(0, |bytes| (bytes >> 20).max(1));
        let (memory, disk) = (megabytes(limits.memory_bytes), megabytes(limits.disk_bytes));
        let (host_memory, reserve) = (self.host_memory_bytes >> 20, self.reserve_bytes >> 20);
        format!("{memory} {host_memory} {disk} {reserve} {} {computes}\n", elsewhere_bytes >> 20)
    }

    fn cgroup_of(&self, run: &Confined) -> Option<Cgroup> {
        Some(self.cgroups.as_ref()?.of_run(&run.key.tenant, &run.dir))
    }

    fn pids_of(&self, run: &Confined) -> Vec<u32> {
        match self.cgroup_of(run) {
            Some(group) => group.pids(),
            None => run.postmaster.map(processes::of_compute).unwrap_or_default(),
        }
    }

    fn kill_processes(&self, run: &Confined) {
        // They are stopped first, so that none forks or loses its parent before it has been found.
        for signal in [Signal::SIGSTOP, Signal::SIGSTOP, Signal::SIGKILL] {
            processes::signal(self.pids_of(run), signal);
        }
    }

    /// Kills a run, whose compute then restarts as after any crash. `cause` follows "because".
    fn kill(&self, run: &Confined, cause: &str) {
        // Whoever sees the compute end must find the cause.
        self.remember_kill(run, cause);
        self.kill_processes(run);
        self.log_kill(run, "the agent killed the compute", cause);
    }

    /// The tenant can read `cause`, here and in its log, so that must not name another tenant.
    fn remember_kill(&self, run: &Confined, cause: &str) {
        self.kills.lock().insert(run.key.clone(), (Instant::now(), cause.to_owned()));
    }

    fn log_kill(&self, run: &Confined, event: &str, cause: &str) {
        tracing::warn!("{}: {event}, because {cause}", run.key);
        // On a full disk, the status still has the cause.
        log::append(&self.layout.log(&run.key), &format!("{event}, because {cause}")).ok();
    }
}
