//! Holding a sandbox still, so that its disk space can be measured exactly.
//!
//! A walk takes time, and a program can dodge it by moving a folder or a descriptor about. It can
//! also keep a deleted file in a place where the file's size cannot be read.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;
use std::{fs, io, thread};

use flint_host::process::{Process, Signal};
use parking_lot::Mutex;

use super::processes::{self, inspect, number_after, words_after};

/// An honest program is in an awkward state only for a moment, so it gets several chances.
const ATTEMPTS: u32 = 10;
const ATTEMPT_PAUSE: Duration = Duration::from_millis(20);
/// The later signals reach new children, and stay pending while a process is stopping.
const STOP_SIGNALS: u32 = 3;

/// This lock is held while a compute is paused.
static PAUSE: Mutex<()> = Mutex::new(());

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Motion {
    /// The thread has stopped, after this many context switches.
    Stopped(u64),
    /// It is in the kernel or waits for a CPU, and will stop before it runs any more of its code.
    Stopping,
    Running,
}

/// Runs `measure` while no process of the postmaster's sandbox can change anything. An error is the
/// end of a sentence about the compute. Without a sandbox this only runs `measure`.
pub fn measure_paused<T>(
    postmaster: Process,
    data_dir: &Path,
    measure: impl Fn() -> Result<T, String>,
) -> Result<T, String> {
    let Some(guard) = processes::sandbox_of(postmaster) else { return measure() };
    let pids = || processes::of_compute(postmaster).into_iter().filter(|pid| *pid != guard);
    let attempt = || {
        let _pause = PAUSE.lock();
        for _ in 0..STOP_SIGNALS {
            processes::signal(pids(), Signal::SIGSTOP);
        }
        let stopped = Vec::from_iter(pids());
        let before = motions(stopped.iter().copied());
        let outcome = before.keys().try_for_each(|it| require_visible(*it, data_dir));
        let outcome = outcome.and_then(|()| measure());
        let was_still = is_unmoved(&before, &motions(pids()));
        processes::signal(pids().chain(stopped), Signal::SIGCONT);
        if was_still {
            outcome
        } else {
            Err("it does not stop while its files are measured".into())
        }
    };
    (1..ATTEMPTS).fold(attempt(), |outcome, _| {
        outcome.or_else(|_| {
            thread::sleep(ATTEMPT_PAUSE);
            attempt()
        })
    })
}

/// Waits until no compute is paused, and lets none be paused again. Call this before exiting.
pub fn end_pauses() {
    std::mem::forget(PAUSE.lock());
}

/// Ends a pause during which an earlier agent was killed.
pub fn resume(postmaster: Process) {
    processes::signal(processes::of_compute(postmaster), Signal::SIGCONT);
}

fn motions(pids: impl Iterator<Item = u32>) -> BTreeMap<u32, Motion> {
    let threads = pids.flat_map(processes::threads);
    threads.filter_map(|it| Some((it, motion(&processes::read(it, "status"))?))).collect()
}

/// A thread that has given up its memory is exiting, and has no motion that matters.
fn motion(status: &str) -> Option<Motion> {
    number_after(status, "VmSize:")?;
    let pending = u64::from_str_radix(words_after(status, "ShdPnd:").next()?, 16).ok()?;
    Some(match words_after(status, "State:").next()? {
        "T" => Motion::Stopped(number_after(status, "voluntary_ctxt_switches:")?),
        _ if pending & (1 << (Signal::SIGSTOP as u32 - 1)) != 0 => Motion::Stopping,
        _ => Motion::Running,
    })
}

/// A timer can send `SIGCONT`, so being stopped at both looks is not enough.
fn is_unmoved(before: &BTreeMap<u32, Motion>, after: &BTreeMap<u32, Motion>) -> bool {
    after.iter().all(|(thread, now)| {
        *now != Motion::Running
            && before.get(thread).is_some_and(|then| then == now || *then == Motion::Stopping)
    })
}

/// Fails if the thread may hold a deleted file that `processes::deleted_bytes` cannot see.
fn require_visible(thread: u32, data_dir: &Path) -> Result<(), String> {
    // A program can rename the data directory's parents, but not the directory itself.
    let folder = format!("/{}/", data_dir.file_name().unwrap_or_default().display());
    let obstacle = |process: &Path| {
        let maps = fs::read(process.join("maps"))?;
        let is_hidden = |line: &str| line.ends_with(" (deleted)") && line.contains(&folder);
        if String::from_utf8_lossy(&maps).lines().any(is_hidden) {
            return Ok(Some("it has mapped a deleted file"));
        }
        for descriptor in fs::read_dir(process.join("fd"))? {
            let about = fs::read_to_string(process.join("fdinfo").join(descriptor?.file_name()))?;
            if number_after(&about, "scm_fds:").is_some_and(|count| count > 0) {
                return Ok(Some("it has left an open file in a socket"));
            }
        }
        Ok(None)
    };
    let obstacle = inspect(thread, obstacle).unwrap_or_else(|error| {
        let is_denied = error.kind() == io::ErrorKind::PermissionDenied;
        is_denied.then_some("it runs a program whose files the agent may not see")
    });
    obstacle.map_or(Ok(()), |it| Err(format!("{it}, so its disk space cannot be measured")))
}

#[cfg(test)]
mod tests {
    use super::Motion::{Running, Stopped, Stopping};
    use super::*;

    #[test]
    fn a_thread_that_is_new_or_has_run_spoils_a_measurement() {
        let before = BTreeMap::from([(1, Stopped(5)), (2, Stopping), (3, Running)]);
        let passes = |thread, now| is_unmoved(&before, &BTreeMap::from([(thread, now)]));
        assert!(passes(1, Stopped(5)) && passes(2, Stopping) && passes(2, Stopped(9)));
        for (thread, now) in
            [(1, Stopped(6)), (1, Stopping), (2, Running), (3, Running), (4, Stopped(1))]
        {
            assert!(!passes(thread, now), "{thread} is {now:?}");
        }
    }
}
