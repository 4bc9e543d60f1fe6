//! Keeping a tenant's history as it is while a request chooses a point and records it.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use flint_proto::agent_api::Name;
use parking_lot::Mutex;

#[derive(Default)]
struct State {
    next: u64,
    tenants: HashMap<Name, BTreeMap<u64, Instant>>,
}

#[derive(Clone, Default)]
pub struct Pins(Arc<Mutex<State>>);

#[must_use]
pub struct Pin {
    pins: Pins,
    tenant: Name,
    number: u64,
}

impl Pins {
    /// Call it before reading the branch's row.
    pub fn pin(&self, tenant: &Name) -> Pin {
        let mut state = self.0.lock();
        state.next += 1;
        let number = state.next;
        state.tenants.entry(tenant.clone()).or_default().insert(number, Instant::now());
        Pin { pins: self.clone(), tenant: tenant.clone(), number }
    }

    /// Does `work` at a moment when the tenant has no pin that is younger than `age_max`.
    pub fn unless_pinned<T>(
        &self,
        tenant: &Name,
        age_max: Duration,
        work: impl FnOnce() -> T,
    ) -> Option<T> {
        let state = self.0.lock();
        let newest = state.tenants.get(tenant).and_then(|pins| pins.values().next_back());
        newest.is_none_or(|since| since.elapsed() > age_max).then(work)
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        let mut state = self.pins.0.lock();
        let pins = state.tenants.get_mut(&self.tenant).expect("it has this one");
        pins.remove(&self.number);
        if pins.is_empty() {
            state.tenants.remove(&self.tenant);
        }
    }
}
