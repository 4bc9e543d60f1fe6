//! Keeping a tenant's history as it is while a request chooses a point and records it.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use flint_proto::agent_api::Name;
use parking_lot::Mutex;

#[derive(Default)]
pub struct Pins(Mutex<Vec<Weak<(Name, Instant)>>>);

impl Pins {
    /// The pin lasts until the result is dropped. Take it before reading the branch's row.
    #[must_use]
    pub fn pin(&self, tenant: &Name) -> Arc<(Name, Instant)> {
        let (pin, mut pins) = (Arc::new((tenant.clone(), Instant::now())), self.0.lock());
        pins.retain(|it| it.strong_count() > 0);
        pins.push(Arc::downgrade(&pin));
        pin
    }

    /// Does `work` at a moment when the tenant has no pin that is younger than `age_max`.
    pub fn unless_pinned<T>(
        &self,
        tenant: &Name,
        age_max: Duration,
        work: impl FnOnce() -> T,
    ) -> Option<T> {
        let pins = self.0.lock();
        let mut live = pins.iter().filter_map(Weak::upgrade);
        live.all(|pin| pin.0 != *tenant || pin.1.elapsed() > age_max).then(work)
    }
}
