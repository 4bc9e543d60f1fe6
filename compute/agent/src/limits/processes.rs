//! Finding, measuring and restricting a compute's processes without a cgroup.
//!
//! Any of them can exit at any moment, so one whose files in `/proc` cannot be read counts as gone.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{fs, io};

use flint_host::DiskUsage;
use flint_host::process::{Process, Signal};
use flint_proto::agent_api::Name;
use nix::libc;
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::statfs::{TMPFS_MAGIC, statfs};
use nix::unistd::{Pid, geteuid, setfsgid};

/// Linux reports CPU time in these units on every architecture that Flint runs on.
const TICKS_PER_SECOND: f64 = 100.0;
/// The highest `oom_score_adj`. With it, the kernel kills any compute before any service.
const KILL_FIRST: &str = "1000";
/// About this much of a compute's shared memory is only reserved, mostly for a larger local cache.
const UNTOUCHED_SHARED_BYTES: u64 = 96 << 20;

/// Finds the number after `name` in text that has one name and value on each line.
pub fn number_after(text: &str, name: &str) -> Option<u64> {
    words_after(text, name).next()?.parse().ok()
}

pub fn words_after<'a>(text: &'a str, name: &str) -> impl Iterator<Item = &'a str> + use<'a> {
    let line = text.lines().find(|line| line.split_whitespace().next() == Some(name));
    line.unwrap_or_default().split_whitespace().skip(1)
}

pub fn installed_memory() -> Option<u64> {
    Some(number_after(&fs::read_to_string("/proc/meminfo").ok()?, "MemTotal:")? << 10)
}

/// A process chooses its own name, which need not be UTF-8.
pub fn read(pid: u32, name: &str) -> String {
    String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/{name}")).unwrap_or_default()).into()
}

pub fn threads(pid: u32) -> impl Iterator<Item = u32> {
    let entries = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

/// The first process of the postmaster's sandbox, which inherits the orphans in it.
pub fn sandbox_of(postmaster: Process) -> Option<u32> {
    let parent = number_after(&read(postmaster.pid(), "status"), "PPid:")? as u32;
    // This lists a process's pid in our namespace, and then in each one nested in it.
    let inner_pid = words_after(&read(parent, "status"), "NSpid:").skip(1).last()?.to_owned();
    (inner_pid == "1").then_some(parent)
}

/// Every process in the postmaster's sandbox, or without a sandbox, it and its descendants.
pub fn of_compute(postmaster: Process) -> Vec<u32> {
    let first = postmaster.is_alive().then(|| sandbox_of(postmaster).unwrap_or(postmaster.pid()));
    let (mut found, mut unvisited) = (BTreeSet::new(), Vec::from_iter(first));
    while let Some(pid) = unvisited.pop() {
        for thread in found.insert(pid).then(|| threads(pid)).into_iter().flatten() {
            let children = read(pid, &format!("task/{thread}/children"));
            unvisited.extend(children.split(' ').filter_map(|child| child.parse::<u32>().ok()));
        }
    }
    found.into_iter().collect()
}

pub fn signal(pids: impl IntoIterator<Item = u32>, signal: Signal) {
    pids.into_iter().filter_map(Process::find).for_each(|process| process.signal(signal));
}

/// The CPU time of these processes, and of the children that they have waited for.
pub fn cpu_seconds(pids: &[u32]) -> f64 {
    let ticks = |pid: &u32| -> Option<u64> {
        let stat = read(*pid, "stat");
        let times = stat.rsplit_once(") ")?.1.split(' ').skip(11).take(4);
        times.map(|field| field.parse::<u64>().ok()).sum()
    };
    pids.iter().filter_map(ticks).sum::<u64>() as f64 / TICKS_PER_SECOND
}

/// Looks into a process's folder in `/proc`. In a container, even root may do that only with the
/// identity of the folder's owner, which this thread then takes for the moment. Only the effective
/// user id makes it the owner of a sandbox's namespace.
pub fn inspect<T>(pid: u32, look: impl Fn(&Path) -> io::Result<T>) -> io::Result<T> {
    let folder = PathBuf::from(format!("/proc/{pid}"));
    match look(&folder) {
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
            let owner = folder.metadata()?;
            // SAFETY: the call takes only integers. The C library's would change every thread.
            let set_user = |uid: u32| unsafe { libc::syscall(libc::SYS_setresuid, -1, uid, -1) };
            let (group, user) = (setfsgid(owner.gid().into()), geteuid());
            set_user(owner.uid());
            let outcome = look(&folder);
            set_user(user.as_raw());
            setfsgid(group);
            outcome
        }
        outcome => outcome,
    }
}

fn shared_mappings(pid: u32) -> u64 {
    let maps = inspect(pid, |folder| fs::read(folder.join("maps"))).unwrap_or_default();
    let size = |line: &str| {
        let (start, end) = line.split_once(" rw-s ")?.0.split_once('-')?;
        u64::from_str_radix(end, 16).ok()?.checked_sub(u64::from_str_radix(start, 16).ok()?)
    };
    String::from_utf8_lossy(&maps).lines().filter_map(size).sum()
}

/// The memory of a compute's processes, without the page cache. A shared page counts once, and
/// shared buffers count in full from the start.
pub fn memory_bytes(postmaster: Process, pids: &[u32]) -> u64 {
    let (mut private, mut shared) = (0, 0);
    // The first thread shows no memory once it has exited, although others may go on.
    for pid in pids.iter().filter_map(|pid| threads(*pid).last()) {
        let rollup = inspect(pid, |folder| fs::read_to_string(folder.join("smaps_rollup")));
        // A process can hide that file. Its shared pages then count in full.
        let (text, [anonymous, shmem]) = match rollup {
            Ok(text) => (text, ["Pss_Anon:", "Pss_Shmem:"]),
            Err(_) => (read(pid, "status"), ["RssAnon:", "RssShmem:"]),
        };
        private += number_after(&text, anonymous).unwrap_or(0) << 10;
        shared += number_after(&text, shmem).unwrap_or(0) << 10;
    }
    // A shared buffer is in no process's figures once the sessions that used it have ended.
    shared = shared.max(shared_mappings(postmaster.pid()).saturating_sub(UNTOUCHED_SHARED_BYTES));
    let is_sandboxed = sandbox_of(postmaster).is_some();
    let tmpfs = |path: &str| {
        let used = inspect(postmaster.pid(), |folder| {
            let path = folder.join("root").join(path);
            let is_own = is_sandboxed && statfs(&path)?.filesystem_type() == TMPFS_MAGIC;
            Ok(DiskUsage::of(&path).filter(|_| is_own).map_or(0, |it| it.used_bytes))
        });
        used.unwrap_or(0)
    };
    // Postgres maps what it keeps in /dev/shm, so that is part of `shared` already.
    private + tmpfs("tmp") + shared.max(tmpfs("dev/shm"))
}

/// The space on this device that the processes' open files take although they have been deleted.
pub fn deleted_bytes(pids: &[u32], device: u64) -> u64 {
    let deleted = |folder: &Path| {
        let mut files = Vec::new();
        let descriptors = fs::read_dir(folder.join("fd"))?.flatten().map(|it| it.path());
        for link in descriptors.chain([folder.join("exe"), folder.join("cwd")]) {
            match link.metadata() {
                Ok(it) if it.nlink() == 0 && it.dev() == device => {
                    files.push((it.ino(), it.blocks() * 512))
                }
                Err(error) if error.kind() == io::ErrorKind::PermissionDenied => return Err(error),
                _ => {}
            }
        }
        Ok(files)
    };
    // A thread can have files of its own, and can outlive the first.
    let files = pids.iter().flat_map(|pid| threads(*pid));
    let files = files.flat_map(|thread| inspect(thread, deleted).unwrap_or_default());
    files.collect::<std::collections::BTreeMap<_, _>>().values().sum()
}

/// The processes' later children inherit this.
pub fn prefer_for_oom_kill(pids: &[u32]) {
    for &pid in pids {
        inspect(pid, |folder| fs::write(folder.join("oom_score_adj"), KILL_FIRST)).ok();
    }
}

/// As many of the agent's cores as cover the limit. Tenants begin at different ones.
pub fn cores_for(tenant: &Name, millicores: Option<u32>) -> io::Result<CpuSet> {
    let own = sched_getaffinity(Pid::from_raw(0))?;
    let all = Vec::from_iter((0..CpuSet::count()).filter(|core| own.is_set(*core) == Ok(true)));
    let count = millicores.map_or(all.len(), |it| (it.div_ceil(1000) as usize).clamp(1, all.len()));
    let first = crc32c::crc32c(tenant.as_str().as_bytes()) as usize % all.len();
    let mut cores = CpuSet::new();
    all.iter().cycle().skip(first).take(count).try_for_each(|core| cores.set(*core))?;
    Ok(cores)
}

pub fn pin(pids: &[u32], cores: &CpuSet) -> io::Result<()> {
    for thread in pids.iter().flat_map(|pid| threads(*pid)) {
        match sched_setaffinity(Pid::from_raw(thread as i32), cores) {
            Ok(()) | Err(nix::Error::ESRCH) => {}
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}

/// The kernel compares `processes_max` with all the processes of the command's user.
pub fn restrict_at_start(
    command: &mut Command,
    cores: CpuSet,
    processes_max: u32,
) -> io::Result<()> {
    let processes_max = getrlimit(Resource::RLIMIT_NPROC)?.0.min(processes_max.into());
    // SAFETY: the closure makes two system calls, which is allowed between fork and exec.
    unsafe {
        command.pre_exec(move || {
            sched_setaffinity(Pid::from_raw(0), &cores)?;
            Ok(setrlimit(Resource::RLIMIT_NPROC, processes_max, processes_max)?)
        })
    };
    Ok(())
}
