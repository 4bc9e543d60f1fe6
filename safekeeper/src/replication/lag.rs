//! Measures how long a standby takes to write, flush and replay this member's WAL, without I/O.

use std::collections::VecDeque;
use std::time::Duration;

use flint_pg::Lsn;
use tokio::time::Instant;

const SAMPLES_MAX: usize = 1024;
/// As on a walsender, a standby with nothing left to do has a lag only for a while.
const SHOWN_FOR: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Lags {
    /// Ends of the WAL that the standby has not passed, and when each was first seen. Both rise.
    samples: VecDeque<(Lsn, Instant)>,
    newest: Lsn,
    /// The LSNs written, flushed and replayed. One that the standby does not report is 0.
    pub positions: [Lsn; 3],
    /// The time at which each position last passed a sample, and that sample's age then.
    measured: [Option<(Instant, Duration)>; 3],
}

impl Lags {
    pub fn note_end(&mut self, end: Lsn, now: Instant) {
        if end <= std::mem::replace(&mut self.newest, end) {
            return;
        }
        if self.samples.len() == SAMPLES_MAX {
            self.samples = self.samples.iter().step_by(2).copied().collect();
        }
        self.samples.push_back((end, now));
    }

    pub fn note_reply(&mut self, positions: [Lsn; 3], now: Instant) {
        for (index, position) in positions.into_iter().enumerate() {
            let passed = self.passed(position);
            if passed > self.passed(self.positions[index]) {
                self.measured[index] = Some((now, now - self.samples[passed - 1].1));
            }
        }
        self.positions = positions;
        let slowest = positions.into_iter().filter(|lsn| *lsn != Lsn::ZERO).min();
        self.samples.drain(..self.passed(slowest.unwrap_or_default()));
    }

    /// A standby that is stuck gets the age of the oldest WAL that it lacks.
    pub fn at(&self, now: Instant) -> [Option<Duration>; 3] {
        std::array::from_fn(|index| {
            let position = Some(self.positions[index]).filter(|lsn| *lsn != Lsn::ZERO)?;
            let waiting = self.samples.get(self.passed(position)).map(|(_, seen)| now - *seen);
            let measured = self.measured[index].filter(|(at, _)| now - *at < SHOWN_FOR);
            waiting.max(measured.map(|(_, lag)| lag))
        })
    }

    fn passed(&self, position: Lsn) -> usize {
        self.samples.partition_point(|(end, _)| *end <= position)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lag_is_measured_then_grows_while_replay_is_stuck_and_ends_when_all_is_done() {
        let (start, mut lags) = (Instant::now(), Lags::default());
        let at = |second| start + Duration::from_secs(second);
        let seconds = |lags: &Lags, second| lags.at(at(second)).map(|it| it.map(|it| it.as_secs()));
        for step in 1..=3 * SAMPLES_MAX as u64 {
            lags.note_end(Lsn::new(8 * step), start);
        }
        assert!(lags.samples.len() <= SAMPLES_MAX);
        let end = lags.newest;
        lags.note_reply([end, Lsn::ZERO, Lsn::new(8)], at(2));
        assert_eq!(seconds(&lags, 5), [Some(2), None, Some(5)]);
        assert_eq!(seconds(&lags, 60), [None, None, Some(60)]);
        lags.note_reply([end; 3], at(61));
        assert_eq!(seconds(&lags, 62)[2], Some(61));
        assert_eq!(seconds(&lags, 80), [None; 3]);
    }
}
