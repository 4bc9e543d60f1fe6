//! The last hour of each endpoint, for charts. It is in memory, and outlasts the compute's runs.
//!
//! An endpoint gets samples only while it runs, and has none an hour after it has stopped. So the
//! memory is at most about 50 kB for each compute that the host can run at a time.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, UNIX_EPOCH};

use flint_proto::BranchId;
use flint_proto::agent_api::{ComputeKey, ComputeStatus, Report, Sample, Started};
use flint_proto::pageserver_api::Micros;
use parking_lot::Mutex;

use crate::report;

const INTERVAL: Duration = Duration::from_secs(5);
const SECOND: Micros = 1_000_000;
const SPAN: Micros = 3600 * SECOND;
/// This bounds a series even if the clock is set back.
const SAMPLES_MAX: usize = 720;

pub fn now() -> Micros {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as Micros
}

/// The counters of one run, as of one report.
#[derive(Clone, Copy)]
struct Reading {
    run: Option<Started>,
    at: Micros,
    transactions: Option<u64>,
    pages_read: Option<u64>,
    pages_fetched: Option<u64>,
}

#[derive(Default)]
struct Series {
    samples: VecDeque<Sample>,
    last: Option<Reading>,
}

impl Series {
    /// A compute that has not rewritten its report since the last sample gets none.
    fn add(&mut self, run: Option<Started>, at: Micros, report: &Report) {
        let counter = |name: &str| report.counters.get(name).copied();
        let buffers = counter("buffer_hits").zip(counter("buffer_reads"));
        let new = Reading {
            run,
            at,
            transactions: counter("transactions"),
            pages_read: buffers.map(|(hits, reads)| hits.saturating_add(reads)),
            pages_fetched: counter("pages_fetched"),
        };
        if self.last.is_some_and(|old| (at - old.at).abs() < SECOND) {
            return;
        }
        // Each run counts from zero.
        let old = self.last.replace(new).filter(|old| old.run == run && old.at < at);
        let rate = |counter: fn(Reading) -> Option<u64>| {
            let growth = counter(new)?.checked_sub(counter(old?)?)?;
            Some(growth as f32 * SECOND as f32 / (at - old?.at) as f32)
        };
        // Read-ahead can fetch more pages than are read.
        let pages = rate(|it| it.pages_read).zip(rate(|it| it.pages_fetched));
        let pages = pages.filter(|(read, _)| *read > 0.0);
        if self.samples.len() == SAMPLES_MAX {
            self.samples.pop_front();
        }
        self.samples.push_back(Sample {
            at,
            transactions_per_second: rate(|it| it.transactions),
            connections: report.connections,
            lag: report.lag,
            cache_hit_ratio: pages.map(|(read, fetched)| (1.0 - fetched / read).max(0.0)),
        });
    }

    /// Returns whether any samples are left.
    fn expire(&mut self, now: Micros) -> bool {
        while self.samples.front().is_some_and(|it| it.at < now - SPAN) {
            self.samples.pop_front();
        }
        !self.samples.is_empty()
    }
}

/// The key has the branch, because an endpoint's name can pass to another branch or tenant.
#[derive(Default)]
pub struct History(Mutex<BTreeMap<(ComputeKey, BranchId), Series>>);

impl History {
    /// Takes a sample of each running compute, and returns the pause until the next round.
    pub fn round(&self, computes: Vec<ComputeStatus>) -> Duration {
        for ComputeStatus { key, spec, dir, started, .. } in computes {
            let read = dir.and_then(|dir| report::read(&dir)).filter(|(_, age)| *age < INTERVAL);
            let Some((report, age)) = read else { continue };
            let at = now() - age.as_micros() as Micros;
            self.0.lock().entry((key, spec.branch)).or_default().add(started, at, &report);
        }
        let now = now();
        self.0.lock().retain(|_, series| series.expire(now));
        INTERVAL
    }

    pub fn samples(&self, key: ComputeKey, branch: BranchId) -> Vec<Sample> {
        self.0.lock().get(&(key, branch)).map_or(Vec::new(), |it| it.samples.clone().into())
    }

    pub fn forget(&self, key: &ComputeKey) {
        self.0.lock().retain(|(own, _), _| own != key);
    }
}

#[cfg(test)]
mod tests {
    use flint_proto::agent_api::Health;
    use serde_json::json;

    use super::*;

    fn add(series: &mut Series, run: Micros, second: Micros, [commits, hits, fetched]: [u64; 3]) {
        let report = json!({
            "oldest_read": "0/0", "busy_sessions": 0, "warming": false, "health": Health::default(),
            "counters": {
                "transactions": commits, "buffer_hits": hits, "buffer_reads": 0, "pages_fetched": fetched,
            },
        });
        let run = Some(Started { at: run, seconds: 0.1 });
        series.add(run, second * SECOND, &serde_json::from_value(report).unwrap());
    }

    #[test]
    fn rates_are_within_one_run_and_old_samples_go() {
        let mut series = Series::default();
        add(&mut series, 1, 5, [10, 100, 100]);
        add(&mut series, 1, 10, [60, 500, 200]);
        add(&mut series, 1, 10, [60, 500, 200]);
        add(&mut series, 1, 15, [60, 500, 200]);
        add(&mut series, 2, 20, [900, 900, 900]);
        add(&mut series, 2, 25, [905, 901, 999]);
        let all = series.samples.iter().map(|it| (it.transactions_per_second, it.cache_hit_ratio));
        let (none, idle) = ((None, None), (Some(0.0), None));
        let expected = [none, (Some(10.0), Some(0.75)), idle, none, (Some(1.0), Some(0.0))];
        assert_eq!(Vec::from_iter(all), expected);

        (6..2000).for_each(|round| add(&mut series, 2, round * 5, [0; 3]));
        assert_eq!(series.samples.len(), SAMPLES_MAX);
        assert!(series.expire(1999 * 5 * SECOND + SPAN) && series.samples.len() == 1);
        assert!(!series.expire(2000 * 5 * SECOND + SPAN));
    }
}
