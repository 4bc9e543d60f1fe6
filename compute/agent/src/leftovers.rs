//! What a killed postmaster or a killed agent leaves behind: processes, folders and shared memory.
//!
//! Processes are recognised by their arguments and titles, because in a
//! container even root may not look at another user's working directory.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::ensure;
use flint_host::PgInstall;
use flint_host::process::{Process, Signal, output_within};
use futures_util::future::join_all;
use nix::unistd::User;

use crate::data_dir;

const KILL_WAIT: Duration = Duration::from_secs(10);
const FREE_WAIT: Duration = Duration::from_secs(30);

/// Returns the data directory of the process, if it is a postmaster that an agent started, or
/// the sandbox of one.
fn data_dir_of(process: Process) -> Option<PathBuf> {
    match process.arguments().as_slice() {
        [.., program, flag, dir] if program.ends_with("/postgres") && flag == "-D" => {
            Some(dir.into())
        }
        _ => None,
    }
}

/// Stops and removes everything under `data_root`, except the data directories to `keep`.
pub async fn clear_strays(pg_dir: &Path, data_root: &Path, keep: &[PathBuf]) {
    // A tenant's program can have any arguments, such as a path that ends in "..".
    let is_inside = |dir: &Path| dir.parent() == Some(data_root) && dir.file_name().is_some();
    let is_stray = |dir: &Path| is_inside(dir) && keep.iter().all(|it| it != dir);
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
        let pid = data_dir::pid_file(dir).lines().next().and_then(|line| line.parse().ok());
        clear_after(pg_dir, pid, dir).await;
        data_dir::remove(dir);
    }
}

/// Clears up after a postmaster that is gone, in case it could not do so itself.
pub async fn clear_after(pg_dir: &Path, postmaster_pid: Option<u32>, data_dir: &Path) {
    kill_children(data_dir).await;
    if let Some(pid) = postmaster_pid
        && let Err(error) = free_shared_memory(pg_dir, pid, data_dir).await
    {
        tracing::info!("cannot free the shared memory of process {pid}: {error:#}");
    }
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

/// Finds the unused System V segments that a dead postmaster created. The extension's `leftovers.c`
/// checks that each is that server's, and removes it with the dynamic segments that it lists.
async fn free_shared_memory(pg_dir: &Path, pid: u32, data_dir: &Path) -> anyhow::Result<()> {
    let table = fs::read_to_string("/proc/sysvipc/shm").unwrap_or_default();
    for line in table.lines().skip(1) {
        let fields: Vec<i64> = line.split_whitespace().map_while(|n| n.parse().ok()).collect();
        if let [_key, id, _mode, _size, creator, _last_pid, attached, owner, ..] = fields[..]
            && creator == i64::from(pid)
            && attached == 0
        {
            // The server may have run as another user than we would now choose.
            let user = User::from_uid(u32::try_from(owner)?.into())?.map(|it| it.name);
            let postgres = PgInstall::open_as(pg_dir, &user.unwrap_or_default())?;
            let mut command = postgres.command("postgres");
            command.args(["--library=flint", &id.to_string(), &pid.to_string()]).arg(data_dir);
            let output = output_within(command, FREE_WAIT).await?;
            ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
        }
    }
    Ok(())
}
