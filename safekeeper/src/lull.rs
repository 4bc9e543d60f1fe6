//! The leader's promise that an idle branch stays as it is for another moment. No I/O.
//!
//! A compute needs no question for the fresh reads that begin in that moment, so they need not
//! sleep. An append that arrives in it waits outside the log. Only a branch that has been idle
//! for a hundred times as long gets the promise, so a steady writer never waits.

use std::time::{Duration, Instant};

use flint_pg::Lsn;

const PROMISE: Duration = Duration::from_millis(3);
/// Whoever passes a branch on to another leader waits this long after its last answer.
pub const PROMISES_END: Duration = PROMISE.saturating_mul(3);
const IDLE_MIN: Duration = Duration::from_millis(300);

#[derive(Default)]
pub struct Lull {
    /// The highest epoch and end of any append that this member has been given.
    offered: (u64, Lsn),
    last_append: Option<Instant>,
    promised_until: Option<Instant>,
}

impl Lull {
    /// Returns for how long nothing can be appended after `accepted`, an epoch and its LSN.
    pub fn promise(&mut self, accepted: (u64, Lsn), now: Instant) -> Duration {
        if accepted < self.offered || self.last_append.is_some_and(|at| now < at + IDLE_MIN) {
            return Duration::ZERO;
        }
        self.promised_until = Some(now + PROMISE);
        PROMISE
    }

    /// Notes an append's epoch and end. Returns the time that it has to wait for, if any.
    pub fn note_append(&mut self, offered: (u64, Lsn), now: Instant) -> Option<Instant> {
        (self.offered, self.last_append) = (self.offered.max(offered), Some(now));
        self.promised_until.filter(|until| now < *until)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn appends_wait_for_a_promise_and_none_is_given_while_one_is_recent_or_in_flight() {
        let (mut lull, start) = (Lull::default(), Instant::now());
        let (old, new, later) = ((1, Lsn::new(8)), (1, Lsn::new(16)), start + 2 * IDLE_MIN);
        assert_eq!(lull.promise(old, start), PROMISE);
        assert_eq!(lull.note_append(new, start), Some(start + PROMISE));
        assert_eq!(lull.note_append(old, start + PROMISE), None);
        assert_eq!(lull.promise(new, start + IDLE_MIN), Duration::ZERO);
        assert_eq!(lull.promise(old, later), Duration::ZERO);
        assert_eq!(lull.promise(new, later), PROMISE);
        assert_eq!(lull.promise((2, Lsn::new(8)), later), PROMISE);
    }
}
