//! The budget for what ingest holds beyond an ordinary batch: large records and large tables.
//!
//! A tenant can have half of it. Nobody waits while holding any: a branch that cannot get more at
//! once gives up what it has, and waits in line for the whole amount.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::Semaphore;

/// The budget is counted in megabytes.
const UNIT_BYTES: usize = 1 << 20;
const SHARE_UNITS_MIN: usize = 16;
/// A branch that has waited for memory keeps it for this long, even if others are waiting.
const TENURE: Duration = Duration::from_secs(1);

pub struct MemoryBudget {
    all: Arc<Semaphore>,
    share_units: usize,
}

/// Each semaphore has one spare permit. Waiters take all that are free, so having none left
/// shows that somebody waits.
pub struct MemoryShare {
    all: Arc<Semaphore>,
    own: Semaphore,
    units_max: usize,
}

/// What one branch holds of its tenant's share.
pub struct MemoryLease<'a> {
    share: &'a MemoryShare,
    units: usize,
    granted_at: Instant,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Shortage {
    #[error("it waits for {} MB of memory", .0 >> 20)]
    InUse(usize),
    #[error(
        "it needs more than the {} MB of memory that one tenant's WAL may take; \
         restart the page server with a higher --memory-mb",
        .0 >> 20
    )]
    OverShare(usize),
}

impl MemoryBudget {
    pub fn new(share_bytes: usize) -> MemoryBudget {
        let share_units = (share_bytes / UNIT_BYTES).max(SHARE_UNITS_MIN);
        MemoryBudget { all: Semaphore::new(2 * share_units + 1).into(), share_units }
    }

    pub fn share(&self) -> MemoryShare {
        let own = Semaphore::new(self.share_units + 1);
        MemoryShare { all: self.all.clone(), own, units_max: self.share_units }
    }
}

impl MemoryShare {
    pub fn lease(&self) -> MemoryLease<'_> {
        MemoryLease { share: self, units: 0, granted_at: Instant::now() }
    }

    pub fn bytes_max(&self) -> usize {
        self.units_max * UNIT_BYTES
    }
}

impl MemoryLease<'_> {
    pub fn grow_to(&mut self, bytes: usize) -> Result<(), Shortage> {
        let units = bytes.div_ceil(UNIT_BYTES);
        if units <= self.units {
            return Ok(());
        }
        if units > self.share.units_max {
            return Err(Shortage::OverShare(self.share.bytes_max()));
        }
        let more = (units - self.units) as u32;
        let own = self.share.own.try_acquire_many(more).map_err(|_| Shortage::InUse(bytes))?;
        self.share.all.try_acquire_many(more).map_err(|_| Shortage::InUse(bytes))?.forget();
        own.forget();
        self.units = units;
        Ok(())
    }

    pub fn shrink_to(&mut self, bytes: usize) {
        let spare = self.units.saturating_sub(bytes.div_ceil(UNIT_BYTES));
        if spare > 0 {
            self.units -= spare;
            self.share.all.add_permits(spare);
            self.share.own.add_permits(spare);
        }
    }

    /// Waits for twice the amount, so that work which keeps growing starts over only a few times.
    pub async fn wait_for(&mut self, bytes: usize) {
        self.shrink_to(0);
        let units = (2 * bytes.div_ceil(UNIT_BYTES)).min(self.share.units_max);
        let own = self.share.own.acquire_many(units as u32).await.expect("it is never closed");
        self.share.all.acquire_many(units as u32).await.expect("it is never closed").forget();
        own.forget();
        (self.units, self.granted_at) = (units, Instant::now());
    }

    /// Whether the holder should give its memory up, because it has had its turn and others wait.
    pub fn is_wanted(&self) -> bool {
        self.units > 0
            && self.granted_at.elapsed() > TENURE
            && (self.share.own.available_permits() == 0 || self.share.all.available_permits() == 0)
    }
}

impl Drop for MemoryLease<'_> {
    fn drop(&mut self) {
        self.shrink_to(0);
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn a_tenant_gets_half_and_those_who_wait_come_first() {
        const HALF: usize = 16 * UNIT_BYTES;
        let budget = MemoryBudget::new(HALF);
        let shares = [(); 3].map(|()| budget.share());
        let [mut first, mut second, mut third] = shares.each_ref().map(MemoryShare::lease);
        assert_eq!(first.grow_to(HALF + 1), Err(Shortage::OverShare(HALF)));
        assert_eq!(first.grow_to(HALF), Ok(()));
        assert_eq!(shares[0].lease().grow_to(HALF / 2), Err(Shortage::InUse(HALF / 2)));
        assert_eq!(second.grow_to(HALF), Ok(()));

        first.granted_at -= 2 * TENURE;
        assert!(!first.is_wanted());
        let mut waiting = Box::pin(third.wait_for(HALF));
        assert!(waiting.as_mut().now_or_never().is_none() && first.is_wanted());
        first.shrink_to(0);
        assert_eq!(first.grow_to(HALF), Err(Shortage::InUse(HALF)));
        assert!(waiting.now_or_never().is_some());
    }
}
