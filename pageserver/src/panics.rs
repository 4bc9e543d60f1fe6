//! Keeping a panic to the branch whose work caused it.
//!
//! A service ends at any panic. That would let one tenant's WAL stop every tenant, and again after
//! each restart. So work on one branch runs inside [`contain`], where a panic becomes an error.
//! State that tenants share is behind a [`SharedMutex`], and a panic while one is held still ends
//! the process, because the state may be half changed.

use std::cell::Cell;
use std::ops::{Deref, DerefMut};
use std::panic::{self, AssertUnwindSafe};
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};

thread_local! {
    static IS_CONTAINED: Cell<bool> = const { Cell::new(false) };
    static SHARED_LOCKS_HELD: Cell<u32> = const { Cell::new(0) };
}

/// Puts a hook in front of the service's own, which ends the process.
pub fn install_hook() {
    let end_process = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        if IS_CONTAINED.get() && SHARED_LOCKS_HELD.get() == 0 {
            tracing::error!("{panic}\n{}", std::backtrace::Backtrace::capture());
        } else {
            end_process(panic);
        }
    }));
}

/// Returns the message of a panic in `work`. The caller must then trust nothing that `work` was
/// changing.
pub fn contain<T>(work: impl FnOnce() -> T) -> Result<T, String> {
    let was_contained = IS_CONTAINED.replace(true);
    let outcome = panic::catch_unwind(AssertUnwindSafe(work));
    IS_CONTAINED.set(was_contained);
    outcome.map_err(|payload| match payload.downcast::<String>() {
        Ok(text) => *text,
        Err(other) => other.downcast_ref::<&str>().copied().unwrap_or("a panic").to_owned(),
    })
}

/// A lock on state that more than one tenant depends on.
#[derive(Default)]
pub struct SharedMutex<T>(Mutex<T>);

pub struct SharedGuard<'a, T>(MutexGuard<'a, T>);

impl<T> SharedMutex<T> {
    pub fn new(value: T) -> Self {
        SharedMutex(Mutex::new(value))
    }

    pub fn lock(&self) -> SharedGuard<'_, T> {
        SHARED_LOCKS_HELD.set(SHARED_LOCKS_HELD.get() + 1);
        SharedGuard(self.0.lock())
    }
}

impl<T> SharedGuard<'_, T> {
    pub fn wait_for(&mut self, changed: &Condvar, time: Duration) {
        changed.wait_for(&mut self.0, time);
    }
}

impl<T> Drop for SharedGuard<'_, T> {
    fn drop(&mut self) {
        SHARED_LOCKS_HELD.set(SHARED_LOCKS_HELD.get() - 1);
    }
}

impl<T> Deref for SharedGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T> DerefMut for SharedGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CASE: &str = "FLINT_TEST_PANIC_CASE";
    const ENDED: i32 = 77;

    /// The hook is the whole process's, so the test runs itself again for each case.
    #[test]
    fn a_panic_ends_the_process_unless_it_is_contained_and_holds_no_shared_lock() {
        if let Ok(case) = std::env::var(CASE) {
            panic::set_hook(Box::new(|_| std::process::exit(ENDED)));
            install_hook();
            let shared = SharedMutex::new(0);
            let outcome = contain(|| {
                let _held = Some(shared.lock()).filter(|_| case == "locked");
                panic!("in case {case}")
            });
            assert_eq!(outcome, Err(format!("in case {case}")));
            assert_ne!(case, "afterwards");
            return;
        }
        for (case, code) in [("contained", 0), ("locked", ENDED), ("afterwards", ENDED)] {
            let mut again = std::process::Command::new(std::env::current_exe().unwrap());
            let output = again.arg("a_panic_ends_the_process").env(CASE, case).output().unwrap();
            assert_eq!(output.status.code(), Some(code), "{case}");
        }
    }
}
