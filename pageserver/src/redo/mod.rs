//! Applies WAL records to pages: the common ones here, the rest in sandboxed Postgres processes.
//! `pageserver/redo/README.md` describes the other side.

mod job;
mod process;
#[cfg(test)]
mod tests;
mod wire;

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use flint_host::PgInstall;
use flint_proto::TenantId;
use parking_lot::{Condvar, Mutex};

pub use self::job::RedoJob;
use self::process::Process;

/// How long a batch may wait for a process, and then how long it may take.
const TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Debug, thiserror::Error)]
pub enum RedoError {
    /// Every process was busy. The caller may try again.
    #[error("no redo process became free in {} s", .0.as_secs())]
    Busy(Duration),
    /// The jobs are invalid, or two processes in a row failed.
    #[error("redo failed: {0}")]
    Failed(String),
}

/// Redo trusts its input, so a process only ever sees one tenant's WAL.
pub struct RedoPool {
    install: Arc<PgInstall>,
    processes_max: usize,
    timeout: Duration,
    state: Mutex<State>,
    freed: Condvar,
}

/// Invariant: `idle.len() + leased <= processes_max`.
#[derive(Default)]
struct State {
    /// The idle processes, with the least recently used first.
    idle: Vec<(TenantId, Process)>,
    leased: usize,
}

/// The right to run one process.
struct Lease<'a> {
    pool: &'a RedoPool,
    tenant: TenantId,
    process: Option<Process>,
}

impl RedoPool {
    /// Starts no process until one is needed.
    pub fn new(install: Arc<PgInstall>, processes_max: usize) -> RedoPool {
        RedoPool {
            install,
            processes_max: processes_max.max(1),
            timeout: TIMEOUT,
            state: Mutex::default(),
            freed: Condvar::new(),
        }
    }

    /// Returns each job's page, with a stale checksum. The call blocks, and fails as a whole.
    pub fn apply(&self, tenant: TenantId, jobs: &[RedoJob]) -> Result<Vec<Bytes>, RedoError> {
        let mut pages = Vec::with_capacity(jobs.len());
        for batch in wire::batches(jobs).map_err(RedoError::Failed)? {
            let mut lease = self.lease(tenant)?;
            let answer = lease.run(batch).or_else(|reason| {
                // The process may have been killed, or harmed by an earlier batch.
                tracing::info!("retrying in a new redo process: {reason}");
                lease.run(batch)
            });
            pages.extend(answer.map_err(RedoError::Failed)?);
        }
        Ok(pages)
    }

    fn lease(&self, tenant: TenantId) -> Result<Lease<'_>, RedoError> {
        let deadline = Instant::now() + self.timeout;
        let mut state = self.state.lock();
        while state.leased == self.processes_max {
            let late = self.freed.wait_until(&mut state, deadline).timed_out();
            if late && state.leased == self.processes_max {
                return Err(RedoError::Busy(self.timeout));
            }
        }
        state.leased += 1;
        let ours = state.idle.iter().rposition(|(owner, _)| *owner == tenant);
        let process = ours.map(|index| state.idle.remove(index).1);
        let over = state.idle.len() + state.leased > self.processes_max;
        let evicted = over.then(|| state.idle.remove(0));
        // Ending a process waits for it, which should not hold up the others.
        drop(state);
        drop(evicted);
        Ok(Lease { pool: self, tenant, process })
    }
}

impl Lease<'_> {
    /// A process that fails is ended, so the next call starts a new one.
    fn run(&mut self, batch: &[RedoJob]) -> Result<Vec<Bytes>, String> {
        let mut process = match self.process.take() {
            Some(process) => process,
            None => Process::start(&self.pool.install, self.pool.timeout)
                .map_err(|error| format!("cannot start Postgres: {error}"))?,
        };
        match process.run(batch) {
            Ok(pages) => {
                self.process = Some(process);
                Ok(pages)
            }
            Err(error) => Err(process.explain(&error)),
        }
    }
}

impl Drop for Lease<'_> {
    fn drop(&mut self) {
        let mut state = self.pool.state.lock();
        state.leased -= 1;
        state.idle.extend(self.process.take().map(|process| (self.tenant, process)));
        self.pool.freed.notify_one();
    }
}
