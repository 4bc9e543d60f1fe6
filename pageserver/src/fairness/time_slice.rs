//! Getting a CPU at once for a read that a backend is waiting for, and giving way to such reads.
//!
//! From version 6.12 on, Linux lets a thread with a short time slice interrupt one with a longer
//! slice when it wakes. The thread gets no more CPU time that way, and needs no privilege. Earlier
//! versions ignore the setting.

use std::cell::Cell;

use nix::libc::{self, SYS_sched_getattr, SYS_sched_setattr, sched_attr};

/// This is the least that Linux allows.
const SHORT_NANOSECONDS: u64 = 100_000;

thread_local! {
    static IS_SHORT: Cell<bool> = const { Cell::new(false) };
}

/// Gives this thread a short time slice, or the usual one. A failure costs only latency.
pub fn set_short_time_slice(is_short: bool) {
    if IS_SHORT.replace(is_short) == is_short {
        return;
    }
    // SAFETY: the struct has only numbers, and both calls are told its size.
    unsafe {
        let mut settings: sched_attr = std::mem::zeroed();
        if libc::syscall(SYS_sched_getattr, 0, &raw mut settings, size_of::<sched_attr>(), 0) == 0
            && settings.sched_policy == libc::SCHED_OTHER as u32
        {
            settings.sched_runtime = if is_short { SHORT_NANOSECONDS } else { 0 };
            libc::syscall(SYS_sched_setattr, 0, &raw const settings, 0);
        }
    }
}

thread_local! {
    static IS_LOWERED: Cell<bool> = const { Cell::new(false) };
}

/// Runs work that starts a process, which would keep the low priority of [`in_background`].
pub fn in_foreground<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    if !IS_LOWERED.get() {
        return work();
    }
    let runtime = tokio::runtime::Handle::current();
    let task = runtime.spawn(async { tokio::task::block_in_place(work) });
    runtime.block_on(task).expect("the runtime outlives its background work")
}

/// Runs work at a low priority. It gets a thread of its own, since none can raise its priority again.
pub fn in_background<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    let runtime = tokio::runtime::Handle::current();
    let lowered = || {
        let _inside = runtime.enter();
        // SAFETY: the call takes only a number. On Linux it applies to this thread alone.
        unsafe { libc::nice(10) };
        IS_LOWERED.set(true);
        work()
    };
    let outcome = tokio::task::block_in_place(|| std::thread::scope(|it| it.spawn(lowered).join()));
    outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(flavor = "multi_thread")]
    async fn a_process_that_background_work_starts_has_the_usual_priority() {
        let niceness = || std::process::Command::new("nice").output().unwrap().stdout;
        assert_ne!(in_background(niceness), niceness());
        assert_eq!(in_background(|| in_foreground(niceness)), niceness());
    }
}
