//! The progress of a long step: one line that changes on a terminal, and a line now and then in a log.

use std::io::{self, IsTerminal};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use flint_control::size;
use parking_lot::Mutex;

use crate::output::{progress, progress_in_place};

const TERMINAL_INTERVAL: Duration = Duration::from_millis(500);
const LOG_INTERVAL: Duration = Duration::from_secs(5);

/// Reports until the step is finished, or until the last clone is dropped.
#[derive(Clone)]
pub struct Meter(Arc<Mutex<Option<Step>>>);

struct Step {
    what: String,
    began: Instant,
    bytes: u64,
    /// This may be an estimate. It is 0 if the step counts no bytes, or has no estimate yet.
    total_bytes: u64,
}

impl Meter {
    pub fn start(what: impl Into<String>) -> Meter {
        let meter = Meter(Arc::default());
        meter.next(what);
        let shared = Arc::downgrade(&meter.0);
        // A thread reports, so that a step which has stalled shows that too.
        thread::spawn(move || {
            loop {
                thread::sleep(if io::stderr().is_terminal() {
                    TERMINAL_INTERVAL
                } else {
                    LOG_INTERVAL
                });
                let Some(shared) = shared.upgrade() else { return };
                if let Some(step) = &*shared.lock() {
                    progress_in_place(step.so_far(step.began.elapsed()));
                }
            }
        });
        meter
    }

    /// Finishes the step, and starts another.
    pub fn next(&self, what: impl Into<String>) {
        self.finish();
        let what = what.into();
        progress_in_place(&what);
        *self.0.lock() = Some(Step { what, began: Instant::now(), bytes: 0, total_bytes: 0 });
    }

    pub fn expect(&self, total_bytes: u64) {
        self.0.lock().iter_mut().for_each(|step| step.total_bytes = total_bytes);
    }

    pub fn add(&self, bytes: usize) {
        self.0.lock().iter_mut().for_each(|step| step.bytes += bytes as u64);
    }

    pub fn set(&self, bytes: u64) {
        self.0.lock().iter_mut().for_each(|step| step.bytes = bytes);
    }

    pub fn finish(&self) {
        if let Some(step) = self.0.lock().take() {
            progress(step.summary(step.began.elapsed()));
        }
    }
}

impl Step {
    fn so_far(&self, elapsed: Duration) -> String {
        let (what, done, rate) = (&self.what, size::format(self.bytes), self.rate(elapsed));
        if self.bytes == 0 {
            return format!("{what}: {} so far", time(elapsed.as_secs_f64()));
        } else if self.bytes > self.total_bytes {
            return format!("{what}: {done} at {rate}/s");
        }
        let left =
            (self.total_bytes - self.bytes) as f64 / self.bytes as f64 * elapsed.as_secs_f64();
        let total = size::format(self.total_bytes);
        format!("{what}: {done} of {total} at {rate}/s, {} left", time(left))
    }

    fn summary(&self, elapsed: Duration) -> String {
        let (what, took) = (&self.what, time(elapsed.as_secs_f64()));
        match self.bytes {
            0 => format!("{what}: done in {took}"),
            bytes => {
                format!("{what}: {} in {took} at {}/s", size::format(bytes), self.rate(elapsed))
            }
        }
    }

    fn rate(&self, elapsed: Duration) -> String {
        size::format((self.bytes as f64 / elapsed.as_secs_f64()) as u64)
    }
}

fn time(seconds: f64) -> humantime::FormattedDuration {
    humantime::format_duration(Duration::from_secs(seconds.round().max(1.0) as u64))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_time_left_follows_from_the_rate() {
        let line = |bytes: u64, total_bytes| {
            let step = Step { what: "copying".into(), began: Instant::now(), bytes, total_bytes };
            step.so_far(Duration::from_secs(10))
        };
        assert_eq!(line(100 << 20, 1 << 30), "copying: 100MB of 1GB at 10MB/s, 1m 32s left");
        assert_eq!(line(100 << 20, 1 << 20), "copying: 100MB at 10MB/s");
        assert_eq!(line(0, 1 << 30), "copying: 10s so far");
    }
}
