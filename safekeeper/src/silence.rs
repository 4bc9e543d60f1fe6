//! The clock by which a leader measures how long a primary has been silent.
//!
//! The controller replaces a primary for its silence. So the clock runs only while this member
//! could have heard the primary: while it leads, has a quorum, and is not stalled.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// The primaries get this long to find a new leader.
const SEARCH_MILLIS: u64 = 500;

/// Readings are in milliseconds.
#[derive(Default)]
pub struct SilenceClock {
    now: AtomicU64,
    /// No silence began before this reading.
    start: AtomicU64,
}

impl SilenceClock {
    pub fn now(&self) -> u64 {
        self.now.load(Relaxed)
    }

    pub fn advance(&self, listened: Duration) {
        self.now.fetch_add(listened.as_millis() as u64, Relaxed);
    }

    /// Forgets every silence so far, because this member does not lead.
    pub fn restart(&self) {
        self.start.store(self.now() + SEARCH_MILLIS, Relaxed);
    }

    pub fn millis_since(&self, reading: u64) -> u64 {
        self.now().saturating_sub(reading.max(self.start.load(Relaxed)))
    }
}
