//! Running programs, and watching and stopping processes that need not be our children.

use std::fs;
use std::os::fd::{FromRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Command, Output, Stdio};
use std::time::Duration;

use anyhow::Context;
use nix::libc;
pub use nix::sys::signal::Signal;
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

const EXIT_POLL_INTERVAL: Duration = Duration::from_millis(20);

/// Runs a program to its end and returns what it printed, or kills it after `limit`.
///
/// The program runs in the C locale, so its messages are in English whatever our environment says.
pub async fn output_within(command: Command, limit: Duration) -> anyhow::Result<Output> {
    let program = command.get_program().display().to_string();
    let mut command = tokio::process::Command::from(command);
    let output = command.env("LC_ALL", "C").stdin(Stdio::null()).kill_on_drop(true).output();
    (tokio::time::timeout(limit, output).await)
        .with_context(|| format!("{program} has not finished after {limit:?}"))?
        .with_context(|| format!("cannot run {program}"))
}

/// Has the kernel kill the program when the thread that starts it ends.
pub fn die_with_parent(command: &mut Command) -> &mut Command {
    // SAFETY: the closure makes one system call, which is allowed between fork and exec.
    unsafe { command.pre_exec(|| Ok(nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?)) }
}

/// Makes the command start in a session of its own, with no descriptor of ours but the standard three.
pub fn detach(command: &mut Command) -> &mut Command {
    // SAFETY: the closure makes two system calls, which is allowed between fork and exec.
    unsafe {
        command.pre_exec(|| {
            // Before Linux 5.11 this fails, and descriptors that we inherited are passed on.
            libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC);
            nix::unistd::setsid()?;
            Ok(())
        })
    }
}

/// One process. The start time tells it from a later one with the same pid.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Process {
    pid: u32,
    start_ticks: u64,
}

impl Process {
    /// The live process with this pid. A zombie is not live: in a container nobody may ever reap it.
    /// But the state is that of the first thread, so a process that has other threads is live.
    pub fn find(pid: u32) -> Option<Process> {
        let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
        let stat = String::from_utf8_lossy(&stat);
        // The program's name, in parentheses, may itself have spaces and parentheses.
        let mut fields = stat.rsplit_once(") ")?.1.split(' ');
        let state = fields.next()?;
        let threads: u32 = fields.nth(16)?.parse().ok()?;
        let start_ticks = fields.nth(1)?.parse().ok()?;
        (threads > 1 || !matches!(state, "Z" | "X")).then_some(Process { pid, start_ticks })
    }

    pub fn all() -> impl Iterator<Item = Process> {
        let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
        entries.filter_map(|entry| Process::find(entry.file_name().to_str()?.parse().ok()?))
    }

    pub fn pid(self) -> u32 {
        self.pid
    }

    pub fn is_alive(self) -> bool {
        Process::find(self.pid) == Some(self)
    }

    /// Its arguments, or the title that it gave itself. There are none once it is exiting.
    pub fn arguments(self) -> Vec<String> {
        let line = fs::read(format!("/proc/{}/cmdline", self.pid)).unwrap_or_default();
        String::from_utf8_lossy(&line).split_terminator('\0').map(str::to_owned).collect()
    }

    /// The oldest live child of its first thread.
    pub fn first_child(self) -> Option<Process> {
        let pids = fs::read_to_string(format!("/proc/{0}/task/{0}/children", self.pid)).ok()?;
        pids.split_whitespace().find_map(|pid| Process::find(pid.parse().ok()?))
    }

    pub fn kill(self) {
        self.signal(Signal::SIGKILL);
    }

    /// Does nothing if the process is gone.
    pub fn signal(self, signal: Signal) {
        if self.is_alive() {
            // If it has just exited there is nothing to do, and callers wait to see the effect.
            let _ = nix::sys::signal::kill(Pid::from_raw(self.pid as i32), signal);
        }
    }

    pub async fn exited(self) {
        // The descriptor is opened before the check, so that it cannot belong to a later process.
        if let Some(pidfd) = self.pidfd().filter(|_| self.is_alive()) {
            let _ = pidfd.readable().await;
        }
        while self.is_alive() {
            tokio::time::sleep(EXIT_POLL_INTERVAL).await;
        }
    }

    /// Sends each signal in turn and waits that long. Returns the one after which the process was gone.
    pub async fn stop(self, steps: &[(Signal, Duration)]) -> Option<Signal> {
        for &(signal, wait) in steps {
            self.signal(signal);
            // A frozen process handles no signal.
            self.signal(Signal::SIGCONT);
            if tokio::time::timeout(wait, self.exited()).await.is_ok() {
                return Some(signal);
            }
        }
        None
    }

    fn pidfd(self) -> Option<AsyncFd<OwnedFd>> {
        // SAFETY: the call takes no pointers.
        let fd = unsafe { libc::syscall(libc::SYS_pidfd_open, self.pid, 0) };
        let fd = i32::try_from(fd).ok().filter(|fd| *fd >= 0)?;
        // SAFETY: the kernel has just opened the descriptor for us, and `OwnedFd` keeps it open.
        unsafe { AsyncFd::register_with_interest(OwnedFd::from_raw_fd(fd), Interest::READABLE) }
            .ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn zombies_and_reused_pids_are_not_alive() {
        let mut child = Command::new("sleep").arg("60").spawn().unwrap();
        let process = Process::find(child.id()).unwrap();
        let earlier = Process { start_ticks: process.start_ticks - 1, ..process };
        assert!(process.is_alive() && !earlier.is_alive());

        earlier.signal(Signal::SIGKILL);
        let steps = [(Signal::SIGTERM, Duration::from_secs(60))];
        assert_eq!(process.stop(&steps).await, Some(Signal::SIGTERM));
        assert!(fs::exists(format!("/proc/{}", child.id())).unwrap() && !process.is_alive());
        let signal = std::os::unix::process::ExitStatusExt::signal(&child.wait().unwrap());
        assert_eq!(signal, Some(libc::SIGTERM));
    }

    #[tokio::test]
    async fn a_process_lives_until_its_last_thread_ends() {
        let script = "import ctypes, threading, time
threading.Thread(target=time.sleep, args=[60]).start()
ctypes.CDLL(None).pthread_exit(None)";
        let mut child = Command::new("python3").args(["-c", script]).spawn().unwrap();
        while !fs::read_to_string(format!("/proc/{}/stat", child.id())).unwrap().contains(") Z ") {
            tokio::time::sleep(EXIT_POLL_INTERVAL).await;
        }

        let process = Process::find(child.id()).unwrap();
        let steps = [(Signal::SIGKILL, Duration::from_secs(30))];
        assert_eq!(process.stop(&steps).await, Some(Signal::SIGKILL));
        assert_eq!(fs::read_dir(format!("/proc/{}/task", child.id())).unwrap().count(), 1);
        assert!(!child.wait().unwrap().success());
    }
}
