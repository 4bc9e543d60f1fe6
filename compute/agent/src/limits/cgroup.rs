//! The tenants' cgroups, on version 1 or 2 of the kernel's interface.
//!
//! A tenant has a group with its limits, `flint-AGENT-TENANT`. Each of its runs has a group below
//! that one, which lists the run's processes and counts what they use. The names follow from the
//! agent's folder and the data directory, so a restarted agent finds the groups again.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::Context;
use flint_proto::agent_api::Name;
use flint_proto::limits::HostLimits;

use super::processes::number_after;

const PREFIX: &str = "flint-";
const CPU_PERIOD_MICROS: u64 = 100_000;
const CPU_QUOTA_MICROS_MIN: u64 = 1000;
/// Another agent may be about to start a compute in an empty group that is younger than this.
const ABANDONED_AFTER: Duration = Duration::from_secs(60);

/// One group's folder for each controller. On version 2 they are all the same.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Cgroup {
    is_v2: bool,
    memory: PathBuf,
    cpu: PathBuf,
    cpuacct: PathBuf,
    pids: PathBuf,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Counters {
    pub cpu_seconds: f64,
    /// This leaves out the page cache, which the kernel takes back before it kills anything.
    pub memory_bytes: u64,
    pub oom_kills: u64,
}

/// The place where one agent makes its groups.
pub struct Cgroups {
    base: Cgroup,
    own_prefix: String,
}

impl std::fmt::Display for Cgroups {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(out, "the cgroups {}*", self.base.memory.join(&self.own_prefix).display())
    }
}

impl Cgroups {
    /// Fails unless groups can be made below `delegated`, or else below the agent's own group.
    pub fn open(delegated: Option<&str>, agent_dir: &Path) -> anyhow::Result<Cgroups> {
        let base = Cgroup::find(delegated).context("the kernel has no such cgroup mounted")?;
        if base.is_v2 {
            anyhow::ensure!(delegated.is_some(), "cgroup v2 needs a delegated group; see --cgroup");
            // A group that hands controllers on to its children may have no process of its own.
            if base.pids().contains(&std::process::id()) {
                let leaf = base.child("agent");
                leaf.create().and_then(|()| leaf.adopt(std::process::id()))?;
            }
            write(&base.memory, "cgroup.subtree_control", "+memory +cpu +pids")?;
        }
        let agent = crc32c::crc32c(agent_dir.canonicalize()?.as_os_str().as_bytes());
        let cgroups = Cgroups { base, own_prefix: format!("{PREFIX}{agent:08x}-") };
        let trial = cgroups.base.child(format!("{}_trial", cgroups.own_prefix));
        let outcome = trial.create();
        cgroups.remove_empty();
        Ok(outcome.map(|()| cgroups)?)
    }

    pub fn of_tenant(&self, tenant: &Name) -> Cgroup {
        self.base.child(format!("{}{tenant}", self.own_prefix))
    }

    pub fn of_run(&self, tenant: &Name, data_dir: &Path) -> Cgroup {
        self.of_tenant(tenant).child(data_dir.file_name().unwrap_or_default())
    }

    /// Removes this agent's empty groups, and those that other agents have left behind. Nothing may
    /// be starting on this agent. The kernel refuses to remove a group that is in use.
    pub fn remove_empty(&self) {
        let entries = |folder: &Path| fs::read_dir(folder).into_iter().flatten().flatten();
        for tenant in self.base.folders().into_iter().flat_map(entries) {
            let name = tenant.file_name().to_string_lossy().into_owned();
            let is_old = |group: &fs::DirEntry| {
                let made = group.metadata().and_then(|it| it.modified());
                made.is_ok_and(|it| it.elapsed().is_ok_and(|age| age > ABANDONED_AFTER))
            };
            if name.starts_with(PREFIX) {
                let groups = entries(&tenant.path()).chain([tenant]);
                let unused = groups.filter(|it| name.starts_with(&self.own_prefix) || is_old(it));
                unused.for_each(|group| drop(fs::remove_dir(group.path())));
            }
        }
    }
}

/// The memory limit of the group that the agent runs in, such as its container's.
pub fn own_memory_limit() -> Option<u64> {
    let own = Cgroup::find(None)?;
    match own.is_v2 {
        true => own.memory.ancestors().filter_map(|it| read(it, "memory.max").parse().ok()).min(),
        false => number_after(&read(&own.memory, "memory.stat"), "hierarchical_memory_limit"),
    }
}

impl Cgroup {
    pub fn find(path: Option<&str>) -> Option<Cgroup> {
        let own = Path::new("/proc/self");
        Cgroup::locate(&read(own, "mountinfo"), &read(own, "cgroup"), path)
    }

    /// Finds the folders of the group at `path`, or else of the one that `memberships` names.
    fn locate(mounts: &str, memberships: &str, path: Option<&str>) -> Option<Cgroup> {
        // Version 2 has an empty list of controllers.
        let folder = |controller: &str| {
            let is_in = |list: &str| list.split(',').any(|it| it == controller);
            let mut own =
                memberships.lines().filter_map(|it| it.split_once(':')?.1.split_once(':'));
            let path = path.or(own.find(|(list, _)| is_in(list)).map(|(_, path)| path))?;
            mounts.lines().find_map(|line| {
                let (mount, filesystem) = line.split_once(" - ")?;
                let is_wanted = match filesystem.split(' ').collect::<Vec<_>>()[..] {
                    ["cgroup", _, options] => is_in(options),
                    ["cgroup2", ..] => controller.is_empty(),
                    _ => false,
                };
                // In a container, only a part of the hierarchy is mounted.
                let mut fields = mount.split(' ').skip(3);
                let below_root = Path::new(path).strip_prefix(fields.next()?).ok()?;
                is_wanted.then_some(Path::new(fields.next()?).join(below_root))
            })
        };
        let is_v2 = folder("memory").is_none();
        let [memory, cpu, cpuacct, pids] =
            ["memory", "cpu", "cpuacct", "pids"].map(|it| folder(if is_v2 { "" } else { it }));
        Some(Cgroup { is_v2, memory: memory?, cpu: cpu?, cpuacct: cpuacct?, pids: pids? })
    }

    fn child(&self, name: impl AsRef<Path>) -> Cgroup {
        let [memory, cpu, cpuacct, pids] =
            [&self.memory, &self.cpu, &self.cpuacct, &self.pids].map(|it| it.join(&name));
        Cgroup { is_v2: self.is_v2, memory, cpu, cpuacct, pids }
    }

    fn folders(&self) -> Vec<&Path> {
        let mut all = vec![&*self.memory, &self.cpu, &self.cpuacct, &self.pids];
        all.dedup();
        all
    }

    /// Makes the group, and its parent if need be.
    pub fn create(&self) -> io::Result<()> {
        let make = |folder| fs::create_dir_all(folder).map_err(|it| failure("make", folder, it));
        self.folders().into_iter().try_for_each(make)
    }

    /// Returns whether the group is gone. One that has a process or a child stays.
    pub fn remove(&self) -> bool {
        let stays = |folder: &&Path| fs::remove_dir(folder).is_err() && folder.exists();
        self.folders().into_iter().filter(stays).count() == 0
    }

    /// Sets a tenant's limits. Returns false if it uses more memory than the new limit, which
    /// version 1 then does not take. Version 2 kills processes instead.
    pub fn set_limits(&self, limits: HostLimits, processes_max: u32) -> io::Result<bool> {
        let none = if self.is_v2 { "max" } else { "-1" };
        let text = |limit: Option<u64>| limit.map_or(none.to_owned(), |it| it.to_string());
        let quota = limits.millicores.map(|it| u64::from(it) * CPU_PERIOD_MICROS / 1000);
        let quota = text(quota.map(|it| it.max(CPU_QUOTA_MICROS_MIN)));
        let memory = text(limits.memory_bytes);
        write(&self.pids, "pids.max", &processes_max.to_string())?;
        if self.is_v2 {
            write(&self.memory, "cgroup.subtree_control", "+memory")?;
            write(&self.cpu, "cpu.max", &format!("{quota} {CPU_PERIOD_MICROS}"))?;
            // A kernel without swap accounting has no such file.
            write(&self.memory, "memory.swap.max", &text(limits.memory_bytes.map(|_| 0))).ok();
            return write(&self.memory, "memory.max", &memory).map(|()| true);
        }
        // The kernel refuses a quota above that of the agent's own group, which then applies.
        let set_quota = |quota| write(&self.cpu, "cpu.cfs_quota_us", quota);
        set_quota(&quota).or_else(|_| set_quota(none))?;
        if limits.memory_bytes.is_some() {
            write(&self.memory, "memory.swappiness", "0")?;
        }
        match write(&self.memory, "memory.limit_in_bytes", &memory) {
            Err(error) if error.kind() == ErrorKind::ResourceBusy => Ok(false),
            outcome => outcome.map(|()| true),
        }
    }

    /// Makes the command join the group before it runs its program.
    ///
    /// The files are opened now, because the child may have given up its rights by then. Moving a
    /// whole process takes a global lock that can wait for an RCU grace period. Version 1 can avoid
    /// that, since the child has only one thread, and a thread that moves itself needs no such lock.
    pub fn join_at_start(&self, command: &mut Command) -> io::Result<()> {
        let name = if self.is_v2 { "cgroup.procs" } else { "tasks" };
        let open = |folder: &Path| File::options().write(true).open(folder.join(name));
        let files = self.folders().into_iter().map(open).collect::<io::Result<Vec<_>>>()?;
        // SAFETY: the closure only writes to descriptors, which is allowed between fork and exec.
        unsafe { command.pre_exec(move || files.iter().try_for_each(|mut it| it.write_all(b"0"))) };
        Ok(())
    }

    /// Moves a running process into the group.
    pub fn adopt(&self, pid: u32) -> io::Result<()> {
        self.folders().into_iter().try_for_each(|it| write(it, "cgroup.procs", &pid.to_string()))
    }

    pub fn pids(&self) -> Vec<u32> {
        read(&self.memory, "cgroup.procs").lines().filter_map(|pid| pid.parse().ok()).collect()
    }

    pub fn counters(&self) -> Counters {
        let (events, anonymous, cpu_nanos) = match self.is_v2 {
            true => {
                let micros = number_after(&read(&self.cpu, "cpu.stat"), "usage_usec");
                ("memory.events", "anon", micros.map(|it| it * 1000))
            }
            false => {
                let nanos = read(&self.cpuacct, "cpuacct.usage").parse().ok();
                ("memory.oom_control", "rss", nanos)
            }
        };
        let stat = read(&self.memory, "memory.stat");
        Counters {
            cpu_seconds: cpu_nanos.unwrap_or(0) as f64 / 1e9,
            memory_bytes: [anonymous, "shmem"]
                .iter()
                .filter_map(|it| number_after(&stat, it))
                .sum(),
            oom_kills: number_after(&read(&self.memory, events), "oom_kill").unwrap_or(0),
        }
    }
}

/// A group that is gone reads as empty.
fn read(folder: &Path, name: &str) -> String {
    fs::read_to_string(folder.join(name)).unwrap_or_default().trim_end().to_owned()
}

fn write(folder: &Path, name: &str, value: &str) -> io::Result<()> {
    let path = folder.join(name);
    let file = File::options().write(true).open(&path);
    let outcome = file.and_then(|mut file| file.write_all(value.as_bytes()));
    outcome.map_err(|error| failure(&format!("write {value:?} to"), &path, error))
}

fn failure(action: &str, path: &Path, error: io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("cannot {action} {}: {error}", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn folders(mounts: &str, memberships: &str, path: Option<&str>) -> Vec<PathBuf> {
        let group = Cgroup::locate(mounts, memberships, path);
        group.iter().flat_map(Cgroup::folders).map(Path::to_owned).collect()
    }

    #[test]
    fn version_1_is_found_in_a_container_that_mounts_only_its_own_part() {
        let mounts = "1 0 0:1 /box /c/memory rw - cgroup cgroup rw,memory\n\
                      2 0 0:2 /box /c/cpu,cpuacct rw shared:9 - cgroup cgroup rw,cpu,cpuacct\n\
                      3 0 0:3 / /c/pids rw - cgroup cgroup rw,pids\n\
                      4 0 0:4 / /c/unified rw - cgroup2 cgroup2 rw";
        let own = "3:pids:/p\n2:cpu,cpuacct:/box\n1:memory:/box/m\n0::/";
        let expected = ["/c/memory/m", "/c/cpu,cpuacct", "/c/pids/p"].map(PathBuf::from);
        assert_eq!(folders(mounts, own, None), expected);
    }

    #[test]
    fn version_2_has_one_folder() {
        let mounts = "4 0 0:4 / /c rw - cgroup2 cgroup2 rw,nsdelegate";
        assert_eq!(folders(mounts, "0::/own", None), [Path::new("/c/own")]);
        assert_eq!(folders(mounts, "0::/own", Some("/given")), [Path::new("/c/given")]);
        assert!(folders("", "0::/own", None).is_empty());
    }
}
