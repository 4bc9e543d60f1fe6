//! Applies WAL records to pages: the common ones here, the rest in sandboxed Postgres processes.
//! `pageserver/redo/README.md` describes the other side.

mod job;
mod process;
mod queue;
#[cfg(test)]
mod tests;
mod wire;

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use flint_host::PgInstall;
use flint_proto::TenantId;
use parking_lot::Condvar;

pub use self::job::RedoJob;
use self::process::Process;
use self::queue::{PATIENCE, Queue, Ticket};
use crate::panics::SharedMutex;

/// How long a batch may wait for a process, and then how long it may take.
const TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Debug, thiserror::Error)]
pub enum RedoError {
    /// Every process was busy. The caller may try again.
    #[error("no redo process became free in {} s", .0.as_secs())]
    Busy(Duration),
    /// The caller may try again.
    #[error("redo took so long that its process was ended to make room")]
    Displaced,
    /// The jobs are invalid, or two processes in a row failed.
    #[error("redo failed: {0}")]
    Failed(String),
}

/// Redo trusts its input, so a process only ever sees one tenant's WAL.
pub struct RedoPool {
    install: Arc<PgInstall>,
    processes_max: usize,
    timeout: Duration,
    state: SharedMutex<State>,
    freed: Condvar,
}

/// Invariant: `idle.len() + queue.leased() <= processes_max`.
#[derive(Default)]
struct State {
    /// The idle processes, with the least recently used first.
    idle: Vec<(TenantId, Process)>,
    queue: Queue,
}

/// The right to run one process.
struct Lease<'a> {
    pool: &'a RedoPool,
    tenant: TenantId,
    ticket: Ticket,
    process: Option<Process>,
}

impl RedoPool {
    /// Starts no process until one is needed.
    pub fn new(install: Arc<PgInstall>, processes_max: usize) -> RedoPool {
        RedoPool {
            install,
            processes_max: processes_max.max(1),
            timeout: TIMEOUT,
            state: SharedMutex::default(),
            freed: Condvar::new(),
        }
    }

    /// Returns each job's page, with a stale checksum. The call blocks, and fails as a whole.
    pub fn apply(&self, tenant: TenantId, jobs: &[RedoJob]) -> Result<Vec<Bytes>, RedoError> {
        let mut pages = Vec::with_capacity(jobs.len());
        for batch in wire::batches(jobs).map_err(RedoError::Failed)? {
            let mut lease = self.lease(tenant)?;
            let answer = match lease.run(batch) {
                // The process may have been killed, or harmed by an earlier batch.
                Err(RedoError::Failed(reason)) => {
                    tracing::info!("retrying in a new redo process: {reason}");
                    lease.run(batch)
                }
                answer => answer,
            };
            pages.extend(answer?);
        }
        Ok(pages)
    }

    fn lease(&self, tenant: TenantId) -> Result<Lease<'_>, RedoError> {
        let asked_at = Instant::now();
        let mut state = self.state.lock();
        let ticket = state.queue.join(tenant);
        let mut has_waited = false;
        loop {
            let now = Instant::now();
            if state.queue.is_next(ticket, now) {
                if state.queue.leased() < self.processes_max {
                    break;
                }
                if now > asked_at + PATIENCE {
                    state.queue.displace_for(tenant, now);
                }
            }
            if now > asked_at + self.timeout {
                state.queue.leave(ticket);
                self.freed.notify_all();
                return Err(RedoError::Busy(self.timeout));
            }
            state.wait_for(&self.freed, PATIENCE);
            has_waited = true;
        }
        state.queue.grant(ticket, tenant);
        if has_waited {
            self.freed.notify_all();
        }
        let ours = state.idle.iter().rposition(|(owner, _)| *owner == tenant);
        let process = ours.map(|index| state.idle.remove(index).1);
        let over = state.idle.len() + state.queue.leased() > self.processes_max;
        let evicted = over.then(|| state.idle.remove(0));
        // Ending a process waits for it, which should not hold up the others.
        drop(state);
        drop(evicted);
        Ok(Lease { pool: self, tenant, ticket, process })
    }
}

impl Lease<'_> {
    /// A process that fails is ended, so the next call starts a new one.
    fn run(&mut self, batch: &[RedoJob]) -> Result<Vec<Bytes>, RedoError> {
        let mut process = match self.process.take() {
            Some(process) => process,
            None => {
                let (install, timeout) = (self.pool.install.clone(), self.pool.timeout);
                crate::fairness::in_foreground(move || Process::start(&install, timeout))
                    .map_err(|error| RedoError::Failed(format!("cannot start Postgres: {error}")))?
            }
        };
        self.pool.state.lock().queue.note_socket(self.ticket, process.socket.clone());
        let error = match process.run(batch) {
            Ok(pages) => {
                self.process = Some(process);
                return Ok(pages);
            }
            Err(error) => error,
        };
        let reason = process.explain(&error);
        let queue = &mut self.pool.state.lock().queue;
        if queue.is_displaced(self.ticket) {
            return Err(RedoError::Displaced);
        }
        queue.note_failure(self.tenant, Instant::now());
        Err(RedoError::Failed(reason))
    }
}

impl Drop for Lease<'_> {
    fn drop(&mut self) {
        let mut state = self.pool.state.lock();
        if !state.queue.is_displaced(self.ticket) {
            state.idle.extend(self.process.take().map(|process| (self.tenant, process)));
        }
        state.queue.leave(self.ticket);
        self.pool.freed.notify_all();
    }
}
