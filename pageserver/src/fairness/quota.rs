//! Bounds on what tenants hold, for each tenant and in sum.
//!
//! While the sum is at its bound, each tenant can still have a little. So a tenant only ever waits
//! for what it holds itself, and the sum passes its bound by that little for each tenant.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

#[derive(Clone)]
pub struct Quota {
    /// A tenant can have this much, whatever the others have.
    tenant_min: usize,
    tenant_max: usize,
    sum_max: usize,
    sum: Arc<AtomicUsize>,
}

/// What one tenant has of a quota. Each amount counts until its [`Counted`] is dropped.
pub struct Tally {
    quota: Quota,
    own: Arc<AtomicUsize>,
}

pub struct Counted([Arc<AtomicUsize>; 2], usize);

impl Quota {
    pub fn new(tenant_min: usize, tenant_max: usize, sum_max: usize) -> Quota {
        Quota { tenant_min, tenant_max, sum_max, sum: Arc::default() }
    }

    pub fn tally(&self) -> Tally {
        Tally { quota: self.clone(), own: Arc::default() }
    }
}

impl Tally {
    pub fn get(&self) -> usize {
        self.own.load(Relaxed)
    }

    /// Whether the tenant should take no more.
    pub fn is_full(&self) -> bool {
        let (own, quota) = (self.get(), &self.quota);
        let is_crowded = quota.sum.load(Relaxed) >= quota.sum_max;
        own > if is_crowded { quota.tenant_min } else { quota.tenant_max }
    }

    pub fn add(&self, amount: usize) -> Counted {
        let counters = [self.own.clone(), self.quota.sum.clone()];
        for counter in &counters {
            counter.fetch_add(amount, Relaxed);
        }
        Counted(counters, amount)
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        for counter in &self.0 {
            counter.fetch_sub(self.1, Relaxed);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tenant_gets_only_a_little_while_the_others_fill_the_sum() {
        let quota = Quota::new(1, 10, 20);
        let [first, second, third] = [(); 3].map(|()| quota.tally());
        let _held = first.add(11);
        let held = second.add(10);
        assert!(first.is_full() && second.is_full());
        let _held = third.add(1);
        assert!(!third.is_full());
        let _held = third.add(1);
        assert!(third.is_full());
        drop(held);
        assert!(first.is_full() && !third.is_full());
    }
}
