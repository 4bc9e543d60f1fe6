//! Letting a compute's transactions finish before it stops.

use std::time::{Duration, Instant};

use flint_host::process::Signal;

use crate::report;
use crate::run::Run;

const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// Has Postgres refuse new connections, and returns once no session is in a transaction. Postgres
/// itself would also wait for idle ones, which a pool never closes.
pub async fn wait(run: &Run, patience: Duration) {
    run.postmaster.signal(Signal::SIGTERM);
    let started = Instant::now();
    while run.is_alive() && started.elapsed() < patience {
        let is_idle = |(report, age): (flint_proto::agent_api::Report, Duration)| {
            report.busy_sessions == 0 && age < started.elapsed()
        };
        if report::read(&run.data_dir).is_some_and(is_idle) {
            break;
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}
