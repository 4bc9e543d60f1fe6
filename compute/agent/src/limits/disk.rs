//! The loop that measures the computes' disk space, and kills those that take far too much.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use flint_host::DiskUsage;
use flint_proto::agent_api::Name;

use super::disk_rules::{self, Allowance, Tolerance, Unexplained, Used};
use super::{Confined, LIMITS_FILE, Limiter, Tenant, pause, processes};
use crate::disk_users::{self, Kind, Space};
use crate::{data_dir, log};

const ROUND: Duration = Duration::from_millis(500);
/// The round while a tenant that has a bound to reach may be writing.
const QUICK_ROUND: Duration = Duration::from_millis(100);
/// How often a compute is measured if only its usage figures depend on that.
const USAGE_INTERVAL: Duration = Duration::from_secs(10);
/// After a walk, a compute is left alone for this many times as long as it took.
const REST_FACTOR: u32 = 10;
/// Less change than this in the disk's used space is no reason for a walk.
const MOVED_BYTES_MIN: u64 = 1 << 20;
/// More growth than this ends the rest after a walk.
const GROWN_BYTES_MAX: u64 = 64 << 20;
/// A tenant cannot remove its logs, so each file of them may take only this part of its limit.
const LOG_PARTS: u64 = 32;
/// The extension's error for a full disk quotes this file, which is written from twice the reserve.
const SENTENCE_FILE: &str = "flint_disk_user";

#[derive(Default)]
pub struct DiskWatch {
    runs: BTreeMap<PathBuf, Watched>,
    tolerances: BTreeMap<Name, Tolerance>,
    unexplained: Unexplained,
    /// The tenant that the operator was last told of.
    reported: Option<Name>,
}

#[derive(Default)]
struct Watched {
    space: Space,
    walk: Option<Walk>,
    /// What it took when it was last measured without a pause.
    apparent_bytes: u64,
    /// Whether it is paused for each measurement, because it may be hiding something.
    is_suspect: bool,
    was_killed: bool,
    /// The files that the compute has been given, by their names.
    told: BTreeMap<&'static str, String>,
}

struct Walk {
    ended: Instant,
    took: Duration,
    disk_used_bytes: u64,
}

impl DiskWatch {
    /// Returns how long to wait before the next round. This call blocks.
    pub fn round(&mut self, limiter: &Limiter, data_root: &Path) -> Duration {
        let tenants = limiter.tenants();
        self.tolerances.retain(|name, _| tenants.iter().any(|it| it.name == *name));
        self.runs.retain(|dir, _| limiter.runs.lock().contains_key(dir));
        let (mut wait, mut largest) = (ROUND, None);
        let apparent: u64 = self.runs.values().map(|it| it.apparent_bytes).sum();
        if let Some(DiskUsage { used_bytes, free_bytes }) = DiskUsage::of(data_root) {
            let unexplained = used_bytes.saturating_sub(apparent);
            if self.unexplained.is_alarming(unexplained, free_bytes, limiter.reserve_bytes) {
                self.runs.values_mut().for_each(|it| (it.is_suspect, it.walk) = (true, None));
            }
        }
        for tenant in &tenants {
            let Some(disk) = DiskUsage::of(data_root) else { break };
            if self.measure(limiter, tenant, disk) {
                wait = QUICK_ROUND;
            }
            let is_short = self.judge(limiter, tenant, disk);
            let bytes = self.used(tenant).total;
            largest = largest.max(is_short.then_some((bytes, &tenant.name)));
        }
        self.tell_operator(
            data_root,
            largest.and_then(|it| tenants.iter().find(|t| t.name == *it.1)),
        );
        wait
    }

    /// Walks those of the tenant's directories that are due. Returns whether to look again soon.
    fn measure(&mut self, limiter: &Limiter, tenant: &Tenant, disk: DiskUsage) -> bool {
        let limit = tenant.limits.disk_bytes;
        // During a restart two runs share a log, whose last lines say why the first was killed.
        let logs = BTreeSet::from_iter(tenant.runs.iter().map(|run| &run.key)).len() as u64;
        let log_bytes_max = limit.map(|limit| limit / LOG_PARTS / logs);
        let is_bounded = is_bounded(limiter, tenant, disk);
        let mut has_moved = false;
        for run in &tenant.runs {
            let log_bytes = log::rotate(&limiter.layout.log(&run.key), log_bytes_max);
            let watched = self.runs.entry(run.dir.clone()).or_default();
            if watched.was_killed {
                continue;
            }
            if let Some(walk) = &watched.walk {
                let moved = walk.disk_used_bytes.abs_diff(disk.used_bytes) >= MOVED_BYTES_MIN;
                has_moved |= is_bounded && moved;
                let is_due = watched.is_suspect || (is_bounded && moved);
                let interval = if is_due { Duration::ZERO } else { USAGE_INTERVAL };
                // A tenant can make its walk slow, and must not gain time to write by that.
                let has_grown = disk.used_bytes > walk.disk_used_bytes + GROWN_BYTES_MAX;
                let rest = walk.took * if is_bounded && has_grown { 0 } else { REST_FACTOR };
                if walk.ended.elapsed() < interval.max(rest) {
                    continue;
                }
            }
            let began = Instant::now();
            let measure = || space_of(limiter, run, log_bytes);
            let outcome = match run.postmaster.filter(|_| watched.is_suspect) {
                Some(postmaster) => pause::measure_paused(postmaster, &run.dir, measure),
                None => measure().inspect(|space| watched.apparent_bytes = space.total()),
            };
            match outcome {
                Ok(space) => watched.space = space,
                Err(obstacle) => watched.kill(limiter, run, &obstacle),
            }
            let (took, disk_used_bytes) = (began.elapsed(), disk.used_bytes);
            watched.walk = Some(Walk { ended: Instant::now(), took, disk_used_bytes });
            limiter.update_usage(run, |usage| {
                usage.disk_bytes = watched.space.total();
                let unlogged = watched.space.of(Kind::UnloggedTables);
                usage.unlogged_bytes = usage.unlogged_bytes.max(unlogged);
            });
        }
        has_moved
    }

    /// The tenant's runs with what each takes. One that was killed is about to free its space.
    fn spaces<'a>(&'a self, tenant: &'a Tenant) -> impl Iterator<Item = (&'a Confined, &'a Space)> {
        let watched = tenant.runs.iter().filter_map(|run| Some((run, self.runs.get(&run.dir)?)));
        watched.filter(|(_, it)| !it.was_killed).map(|(run, it)| (run, &it.space))
    }

    fn used(&self, tenant: &Tenant) -> Used {
        self.spaces(tenant).fold(Used::default(), |sum, (_, space)| Used {
            total: sum.total + space.total(),
            firm: sum.firm + space.firm(),
            computes: sum.computes + 1,
        })
    }

    /// Kills if need be, and tells the computes where they stand. Returns whether the host's disk
    /// is keeping the tenant from writing.
    fn judge(&mut self, limiter: &Limiter, tenant: &Tenant, disk: DiskUsage) -> bool {
        let (used, limit, reserve) =
            (self.used(tenant), tenant.limits.disk_bytes, limiter.reserve_bytes);
        let allowance = Allowance::of(limit, used.total, disk.free_bytes, reserve);
        let tolerance = self.tolerances.entry(tenant.name.clone());
        let tolerance = tolerance.or_insert_with(Tolerance::new);
        let is_urgent = disk.free_bytes < reserve + reserve / 8;
        let is_exceeded = tolerance.is_exceeded(used, allowance.bytes(), is_urgent, Instant::now());
        let is_over = tolerance.is_over();
        let alive =
            self.spaces(tenant).filter(|(run, _)| is_exceeded && !limiter.pids_of(run).is_empty());
        if let Some(run) = alive.max_by_key(|(_, space)| space.total()).map(|(run, _)| run.clone())
        {
            let bound = match allowance {
                Allowance::Limit(bytes) => format!("disk limit of {} MB", bytes >> 20),
                Allowance::Share(bytes) => format!("share of the host's disk, {} MB", bytes >> 20),
            };
            let cause =
                format!("its tenant went past its {bound}: it held {}", self.holding(tenant));
            self.runs.entry(run.dir.clone()).or_default().kill(limiter, &run, &cause);
        }

        let (is_bounded, used_mb) = (is_bounded(limiter, tenant, disk), disk.used_bytes >> 20);
        let sentence = (disk.free_bytes < 2 * reserve).then(|| {
            format!("Of the {used_mb} MB in use, this tenant holds {}.", self.holding(tenant))
        });
        for run in &tenant.runs {
            let watched = self.runs.entry(run.dir.clone()).or_default();
            watched.is_suspect &= is_over;
            // The extension measures its own directory, but cannot see the log.
            let inside = watched.space.firm() - watched.space.of(Kind::Log);
            let elsewhere = if is_bounded { used.firm.saturating_sub(inside) } else { 0 };
            let limits = limiter.limits_text(tenant.limits, elsewhere, tenant.runs.len());
            watched.tell(run, LIMITS_FILE, limits);
            sentence.iter().for_each(|text| watched.tell(run, SENTENCE_FILE, text.clone()));
        }
        let is_at_share = matches!(allowance, Allowance::Share(bytes) if used.firm > bytes / 8 * 7);
        is_at_share || disk.free_bytes < reserve
    }

    /// Says how much the tenant takes, and with what.
    fn holding(&self, tenant: &Tenant) -> String {
        let megabytes = self.used(tenant).total >> 20;
        let parts =
            self.spaces(tenant).filter_map(|(run, it)| Some((it.largest()?, &run.key.endpoint)));
        match parts.max() {
            Some(((_, kind), endpoint)) => {
                format!("{megabytes} MB, mostly in {} of endpoint \"{endpoint}\"", kind.name())
            }
            None => format!("{megabytes} MB"),
        }
    }

    /// No tenant's error names another tenant, so the agent's log does.
    fn tell_operator(&mut self, data_root: &Path, largest: Option<&Tenant>) {
        if let Some(tenant) = largest.filter(|it| self.reported.as_ref() != Some(&it.name)) {
            let (folder, name, holding) = (data_root.display(), &tenant.name, self.holding(tenant));
            tracing::warn!(
                "the disk of {folder} is full, or nearly; tenant \"{name}\" holds {holding}"
            );
        }
        self.reported = largest.map(|tenant| tenant.name.clone());
    }
}

impl Watched {
    fn kill(&mut self, limiter: &Limiter, run: &Confined, cause: &str) {
        if limiter.pids_of(run).is_empty() {
            return;
        }
        self.was_killed = true;
        limiter.kill(run, cause);
    }

    /// With no space at all, the compute keeps the file that it has, and this is tried again.
    fn tell(&mut self, run: &Confined, name: &'static str, text: String) {
        // A directory is left alone while its compute is being started in it.
        if self.told.get(name) != Some(&text)
            && run.postmaster.is_some_and(|it| it.is_alive())
            && data_dir::put(&run.dir, name, text.as_bytes()).is_ok()
        {
            self.told.insert(name, text);
        }
    }
}

/// Fails if the run could hide something, with the end of a sentence that says how.
fn space_of(limiter: &Limiter, run: &Confined, log_bytes: u64) -> Result<Space, String> {
    let mut space = disk_users::walk(&run.dir).map_err(|it| format!("its data directory {it}"))?;
    if let Ok(folder) = run.dir.metadata() {
        space.add(Kind::Deleted, processes::deleted_bytes(&limiter.pids_of(run), folder.dev()));
    }
    space.add(Kind::Log, log_bytes);
    Ok(space)
}

fn is_bounded(limiter: &Limiter, tenant: &Tenant, disk: DiskUsage) -> bool {
    tenant.limits.disk_bytes.is_some()
        || disk_rules::is_tight(disk.free_bytes, limiter.reserve_bytes)
}
