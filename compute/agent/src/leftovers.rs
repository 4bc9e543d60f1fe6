//! What a killed postmaster or a killed agent leaves behind: processes, folders and shared memory.
//!
//! Processes are recognised by their arguments and titles, because in a
//! container even root may not look at another user's working directory.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use flint_host::files::missing_is_fine;
use flint_host::process::{Process, Signal};
use futures_util::future::join_all;
use nix::libc;

use crate::run::Run;

const KILL_WAIT: Duration = Duration::from_secs(10);

/// The data directory of a postmaster that an agent started.
fn data_dir_of(process: Process) -> Option<PathBuf> {
    match process.arguments().as_slice() {
        [program, flag, dir] if program.ends_with("/postgres") && flag == "-D" => Some(dir.into()),
        _ => None,
    }
}

/// Stops and removes everything under `data_root` that belongs to none of the runs to `keep`.
pub async fn clear_strays(data_root: &Path, keep: &[Run]) -> anyhow::Result<()> {
    let is_stray = |dir: &Path| {
        dir.parent() == Some(data_root) && keep.iter().all(|run| run.fenced || run.data_dir != dir)
    };
    let entries = fs::read_dir(data_root).into_iter().flatten().flatten();
    let mut dirs: HashSet<_> = entries.map(|entry| entry.path()).collect();
    let mut postmasters = Vec::new();
    for process in Process::all() {
        if let Some(dir) = data_dir_of(process).filter(|dir| is_stray(dir)) {
            tracing::info!("stopping process {}, left over in {}", process.pid(), dir.display());
            postmasters.push(process);
            dirs.insert(dir);
        }
    }
    let steps = [(Signal::SIGQUIT, Duration::from_secs(1)), (Signal::SIGKILL, KILL_WAIT)];
    join_all(postmasters.iter().map(|process| process.stop(&steps))).await;
    for dir in dirs.iter().filter(|dir| is_stray(dir)) {
        kill_children(dir).await;
        if let Some(pid) = pid_in_pid_file(dir) {
            free_shared_memory(pid);
        }
        remove_dir(dir);
    }
    Ok(())
}

/// Clears up after a postmaster that is gone, in case it could not do so itself.
pub async fn clear_after(postmaster_pid: u32, data_dir: &Path) {
    kill_children(data_dir).await;
    free_shared_memory(postmaster_pid);
}

pub fn remove_dir(dir: &Path) {
    if let Err(error) = missing_is_fine(fs::remove_dir_all(dir)) {
        tracing::info!("{} stays until the agent's next start: {error}", dir.display());
    }
}

fn pid_in_pid_file(data_dir: &Path) -> Option<u32> {
    fs::read_to_string(data_dir.join("postmaster.pid")).ok()?.lines().next()?.parse().ok()
}

/// A busy backend never notices that its postmaster died. Its title has the
/// `cluster_name`, which is the data directory's name and so unique to one run.
async fn kill_children(data_dir: &Path) {
    let Some(name) = data_dir.file_name().and_then(OsStr::to_str) else { return };
    let title = format!("postgres: {name}: ");
    let children = Process::all()
        .filter(|process| process.arguments().first().is_some_and(|own| own.starts_with(&title)));
    join_all(children.map(|child| child.stop(&[(Signal::SIGKILL, KILL_WAIT)]))).await;
}

/// The start of Postgres's `PGShmemHeader`.
#[repr(C)]
struct ShmemHeader {
    magic: i32,
    creator_pid: libc::pid_t,
    total_size: usize,
    free_offset: usize,
    dsm_control: u32,
}

const SHMEM_MAGIC: i32 = 679_834_894;
/// From Postgres's `dsm.c`: `dsm_control_header` and `dsm_control_item`, which starts with a handle.
const DSM_MAGIC: u32 = 0x9a50_3d32;
const DSM_HEADER_BYTES: usize = 16;
const DSM_ITEM_BYTES: usize = 40;

/// Frees the shared memory of a dead postmaster.
///
/// Postgres does this when it next starts in the same data directory, which a compute never does.
fn free_shared_memory(postmaster_pid: u32) {
    let table = fs::read_to_string("/proc/sysvipc/shm").unwrap_or_default();
    for line in table.lines().skip(1) {
        let fields: Vec<i64> = line.split_whitespace().map_while(|n| n.parse().ok()).collect();
        if let [_key, id, _mode, size, creator, _last_pid, attached, owner, ..] = fields[..]
            && creator == i64::from(postmaster_pid)
            && attached == 0
            && size >= size_of::<ShmemHeader>() as i64
        {
            as_user(owner as libc::uid_t, || free_segment(id as i32, creator as libc::pid_t));
        }
    }
}

/// Does `work` with that effective user id, if we may have it. In a container
/// even root may not touch another user's shared memory.
fn as_user(uid: libc::uid_t, work: impl FnOnce() + Send) {
    const UNCHANGED: libc::uid_t = libc::uid_t::MAX;
    std::thread::scope(|scope| {
        scope.spawn(|| {
            // SAFETY: the call takes no pointers. Unlike libc's wrapper, it changes only this thread.
            if unsafe { libc::syscall(libc::SYS_setresuid, UNCHANGED, uid, UNCHANGED) } == 0 {
                work();
            }
        });
    });
}

fn free_segment(id: i32, creator_pid: libc::pid_t) {
    if let Some(header) = read_header(id)
        && (header.magic, header.creator_pid) == (SHMEM_MAGIC, creator_pid)
    {
        free_dynamic_segments(header.dsm_control);
        // SAFETY: this command takes no buffer.
        unsafe { libc::shmctl(id, libc::IPC_RMID, std::ptr::null_mut()) };
    }
}

fn read_header(id: i32) -> Option<ShmemHeader> {
    // SAFETY: a mapping is whole pages, so it is aligned and large enough for the header, for which
    // any bytes are valid. It is read only if attaching succeeded, and only before it is detached.
    unsafe {
        let mapping = libc::shmat(id, std::ptr::null(), libc::SHM_RDONLY);
        if mapping as isize == -1 {
            return None;
        }
        let header = mapping.cast::<ShmemHeader>().read();
        libc::shmdt(mapping);
        Some(header)
    }
}

fn free_dynamic_segments(control_handle: u32) {
    let path = |handle: u32| format!("/dev/shm/PostgreSQL.{handle}");
    let control = fs::read(path(control_handle)).unwrap_or_default();
    let word = |at: usize| Some(u32::from_ne_bytes(*control.get(at..)?.first_chunk()?));
    if word(0) != Some(DSM_MAGIC) {
        return;
    }
    let items = (0..word(4).unwrap_or(0) as usize).map(|n| DSM_HEADER_BYTES + n * DSM_ITEM_BYTES);
    let in_use = items.map_while(|at| word(at).zip(word(at + 4))).filter(|(_, users)| *users > 0);
    for handle in in_use.map(|(handle, _)| handle).chain([control_handle]) {
        // A handle with no file lived in the main segment.
        let _ = fs::remove_file(path(handle));
    }
}
