//! Slowing one tenant's writes to the store, before the store or the disk would stop everyone's.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::store::Store;

/// A tenant that writes more than this within a second waits while flushes are behind.
const LIGHT_BYTES_PER_SECOND: usize = 4 << 20;
/// The wait is bounded so that a store which has failed gets to report it.
const BEHIND_WAIT_MAX: Duration = Duration::from_secs(2);
/// A primary that is told to stop can be ahead of ingest by `flint.max_ingest_lag`. More than this
/// comes from one that does not stop, or from a record that copies a database.
const AFTER_STOP_BYTES_MAX: usize = 256 << 20;
/// The rest is still ingested at this rate, so that a `DROP` behind it arrives in the end.
const TRICKLE_BYTES_PER_SECOND: f64 = 256e3;
const LOOK_INTERVAL: Duration = Duration::from_millis(5);

#[derive(Default)]
pub struct WritePace(Mutex<State>);

#[derive(Default)]
struct State {
    /// The start of the current second, and the bytes written in it.
    second: Option<(Instant, usize)>,
    /// Why the disk stops the tenant's primaries, and the bytes written since it has.
    stop: Option<(Arc<str>, usize)>,
}

/// The longest that one write waits for each cause.
struct Waits {
    while_behind: Duration,
    while_stopped: Duration,
}

impl State {
    fn note_write(&mut self, now: Instant, bytes: usize) -> Waits {
        self.second.take_if(|(start, _)| now > *start + Duration::from_secs(1));
        let (_, this_second) = self.second.get_or_insert((now, 0));
        *this_second += bytes;
        let is_heavy = *this_second > LIGHT_BYTES_PER_SECOND;
        let is_overrun = self.stop.as_mut().is_some_and(|(_, since)| {
            *since += bytes;
            *since > AFTER_STOP_BYTES_MAX
        });
        let trickle = Duration::from_secs_f64(bytes as f64 / TRICKLE_BYTES_PER_SECOND);
        Waits {
            while_behind: if is_heavy { BEHIND_WAIT_MAX } else { Duration::ZERO },
            while_stopped: if is_overrun { trickle } else { Duration::ZERO },
        }
    }
}

impl WritePace {
    /// Stops the tenant's primaries, or lets them write. Returns whether they were stopped before.
    pub fn stop_writes(&self, cause: Option<&str>) -> bool {
        let stop = &mut self.0.lock().stop;
        let before = stop.take().map(|(_, bytes)| bytes);
        *stop = cause.map(|cause| (cause.into(), before.unwrap_or(0)));
        before.is_some()
    }

    /// A sentence about the tenant's use of the disk, while that stops its writes.
    pub fn stop_cause(&self) -> Option<Arc<str>> {
        self.0.lock().stop.as_ref().map(|(cause, _)| cause.clone())
    }

    /// Blocks until the tenant may write `bytes`, or until `is_abandoned`.
    pub fn before_write(&self, store: &Store, bytes: usize, is_abandoned: impl Fn() -> bool) {
        let now = Instant::now();
        let waits = self.0.lock().note_write(now, bytes);
        let must_wait = || {
            (now.elapsed() < waits.while_behind && store.stores.is_short_of_memory.load(Relaxed))
                || (now.elapsed() < BEHIND_WAIT_MAX && store.is_behind())
                || (now.elapsed() < waits.while_stopped && self.stop_cause().is_some())
        };
        while must_wait() && !is_abandoned() {
            std::thread::sleep(LOOK_INTERVAL);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_tenant_that_wrote_much_this_second_waits_for_the_store() {
        let (mut state, start) = (State::default(), Instant::now());
        let mut wait = |milliseconds, bytes| {
            state.note_write(start + Duration::from_millis(milliseconds), bytes).while_behind
        };
        assert_eq!(wait(0, LIGHT_BYTES_PER_SECOND), Duration::ZERO);
        assert_eq!(wait(999, 1), BEHIND_WAIT_MAX);
        assert_eq!(wait(1001, 1), Duration::ZERO);
    }

    #[test]
    fn a_tenant_that_ignores_a_stop_gets_a_trickle_until_its_writes_resume() {
        let (pace, now) = (WritePace::default(), Instant::now());
        let wait = |bytes| pace.0.lock().note_write(now, bytes).while_stopped;
        assert_eq!(wait(2 * AFTER_STOP_BYTES_MAX), Duration::ZERO);
        pace.stop_writes(Some("a cause"));
        assert_eq!(wait(AFTER_STOP_BYTES_MAX), Duration::ZERO);
        // Each look at the disk repeats the stop, which must not renew the allowance.
        pace.stop_writes(Some("a newer cause"));
        assert_eq!(wait(512_000), Duration::from_secs(2));
        pace.stop_writes(None);
        assert_eq!(wait(512_000), Duration::ZERO);
    }
}
