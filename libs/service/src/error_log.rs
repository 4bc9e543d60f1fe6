//! The log lines of work that is tried again until it succeeds.

use std::time::{Duration, Instant};

const REMINDER_INTERVAL: Duration = Duration::from_secs(60);

/// A log that warns of the first failure, then once a minute, and says when the work succeeds.
pub struct RepeatedErrorLog {
    work: &'static str,
    warned: Option<Instant>,
}

impl RepeatedErrorLog {
    /// `work` follows "cannot" in the warning.
    pub fn new(work: &'static str) -> RepeatedErrorLog {
        RepeatedErrorLog { work, warned: None }
    }

    pub fn failed(&mut self, cause: impl std::fmt::Display) {
        if self.warned.is_none_or(|at| at.elapsed() > REMINDER_INTERVAL) {
            tracing::warn!("cannot {}, and will keep trying: {cause:#}", self.work);
            self.warned = Some(Instant::now());
        }
    }

    pub fn note<T>(&mut self, outcome: Result<T, impl std::fmt::Display>) -> Option<T> {
        match &outcome {
            Ok(_) if self.warned.take().is_some() => tracing::info!("can {} again", self.work),
            Ok(_) => {}
            Err(error) => self.failed(error),
        }
        outcome.ok()
    }
}
