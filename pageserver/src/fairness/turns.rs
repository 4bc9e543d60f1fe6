//! How many reads of each tenant run at a time.
//!
//! Every connection has a thread, so the kernel would share the CPUs out by connection. Turns
//! share them out by tenant. A tenant's first read never waits, so its other reads wait only for
//! one of its own to end.

use std::sync::Arc;
use std::time::{Duration, Instant};

use flint_proto::TenantId;
use parking_lot::Condvar;

use crate::error::{ReadError, ReadResult};
use crate::panics::SharedMutex;

/// A tenant keeps its claim to a CPU for this long after a read, since the next usually follows.
const ANTICIPATION: Duration = Duration::from_millis(5);
const LOOK_INTERVAL: Duration = Duration::from_millis(250);
const WAIT_MAX: Duration = Duration::from_secs(10);

pub struct ReadTurns {
    cpus: usize,
    tenant_max: usize,
    active: SharedMutex<Vec<Reader>>,
}

struct Reader {
    tenant: TenantId,
    running: usize,
    last_end: Instant,
}

pub struct ReadShare {
    turns: Arc<ReadTurns>,
    tenant: TenantId,
    freed: Condvar,
}

pub struct ReadTurn<'a>(&'a ReadShare);

impl ReadTurns {
    pub fn new(cpus: usize, tenant_max: usize) -> ReadTurns {
        ReadTurns { cpus, tenant_max, active: SharedMutex::default() }
    }

    /// `others` has the number of running reads of each other tenant that is active.
    fn may_start(&self, own: usize, others: impl Iterator<Item = usize>) -> bool {
        let (tenants, claimed) = others.fold((1, 0), |(n, sum), it| (n + 1, sum + it.max(1)));
        let has_room = tenants == 1 || own < self.cpus / tenants || own + claimed < self.cpus;
        own == 0 || (has_room && own < self.tenant_max)
    }
}

impl ReadShare {
    pub fn new(turns: Arc<ReadTurns>, tenant: TenantId) -> ReadShare {
        ReadShare { turns, tenant, freed: Condvar::new() }
    }

    pub fn take_turn(&self, is_abandoned: impl Fn() -> bool) -> ReadResult<ReadTurn<'_>> {
        let (tenant, asked_at) = (self.tenant, Instant::now());
        let (mut active, mut now) = (self.turns.active.lock(), asked_at);
        loop {
            active.retain(|it| it.running > 0 || now < it.last_end + ANTICIPATION);
            let index = active.iter().position(|it| it.tenant == tenant).unwrap_or_else(|| {
                active.push(Reader { tenant, running: 0, last_end: now });
                active.len() - 1
            });
            let others = || active.iter().filter(|it| it.tenant != tenant).map(|it| it.running);
            let own = active[index].running;
            if self.turns.may_start(own, others()) {
                if self.turns.may_start(own + 1, others()) {
                    self.freed.notify_one();
                }
                active[index].running += 1;
                return Ok(ReadTurn(self));
            }
            if now > asked_at + WAIT_MAX || is_abandoned() {
                return Err(ReadError::Busy("the tenant's earlier reads have not ended".into()));
            }
            active.wait_for(&self.freed, LOOK_INTERVAL);
            now = Instant::now();
        }
    }
}

impl Drop for ReadTurn<'_> {
    fn drop(&mut self) {
        let mut active = self.0.turns.active.lock();
        if let Some(own) = active.iter_mut().find(|it| it.tenant == self.0.tenant) {
            (own.running, own.last_end) = (own.running - 1, Instant::now());
        }
        drop(active);
        self.0.freed.notify_one();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tenant_gets_its_equal_share_and_what_the_others_leave() {
        let turns = ReadTurns::new(8, 16);
        let most = |others: &[usize]| {
            (0..).find(|own| !turns.may_start(*own, others.iter().copied())).unwrap()
        };
        assert_eq!([most(&[]), most(&[0]), most(&[2, 1]), most(&[16])], [16, 7, 5, 4]);
        assert_eq!(most(&[3; 20]), 1);
    }

    #[test]
    fn reads_that_never_end_hold_up_only_their_own_tenant() {
        let turns = Arc::new(ReadTurns::new(2, 4));
        let [hog, other] = [(); 2].map(|()| ReadShare::new(turns.clone(), TenantId::random()));
        let held: Vec<_> = std::iter::from_fn(|| hog.take_turn(|| true).ok()).collect();
        assert_eq!(held.len(), 4);
        assert!(other.take_turn(|| true).is_ok());
    }
}
