//! Keeping a tenant's history as it is while a request chooses a point and records it.
//!
//! Each pin ends by itself, but a tenant could overlap them for ever. So once pins have held a
//! tenant's history for too long without a break, its tokens' exports lose theirs, and its tokens
//! get no new pin until the history has moved.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use flint_proto::agent_api::Name;
use flint_service::{ApiError, ApiResult};
use parking_lot::Mutex;

use crate::model::Access;

/// Retention tries again within this time, if it still has anything to remove.
const RETRY_TIME: Duration = Duration::from_secs(120);

pub struct Pin {
    tenant: Name,
    taken: Instant,
    /// Losing this pin only makes its request fail.
    can_yield: bool,
}

/// Retention has been kept from moving a tenant's history at each try.
struct Hold {
    since: Instant,
    last: Instant,
    is_overdue: bool,
}

#[derive(Default)]
struct State {
    pins: Vec<Weak<Pin>>,
    holds: HashMap<Name, Hold>,
}

#[derive(Default)]
pub struct Pins(Mutex<State>);

impl Pins {
    /// The pin lasts until the result is dropped. Take it before reading the branch's row.
    pub fn pin(&self, tenant: &Name, access: &Access) -> ApiResult<Arc<Pin>> {
        self.add(tenant, access, false)
    }

    pub fn pin_for_export(&self, tenant: &Name, access: &Access) -> ApiResult<Arc<Pin>> {
        self.add(tenant, access, !access.is_admin())
    }

    fn add(&self, tenant: &Name, access: &Access, can_yield: bool) -> ApiResult<Arc<Pin>> {
        let State { pins, holds } = &mut *self.0.lock();
        let hold = holds.get(tenant).filter(|it| it.last.elapsed() < RETRY_TIME);
        if !access.is_admin() && hold.is_some_and(|it| it.is_overdue) {
            return Err(ApiError::unavailable(
                "the tenant's requests have held its history back for longer than their limit, \
                 which is the replica lease; try again in a minute",
            ));
        }
        let pin = Arc::new(Pin { tenant: tenant.clone(), taken: Instant::now(), can_yield });
        pins.retain(|it| it.strong_count() > 0);
        pins.push(Arc::downgrade(&pin));
        Ok(pin)
    }

    /// Ends when the pins that the tenant has now are gone.
    pub fn present(&self, tenant: &Name) -> impl Future<Output = ()> + use<> {
        let mut pins = self.0.lock().pins.clone();
        pins.retain(|pin| pin.upgrade().is_some_and(|it| it.tenant == *tenant));
        async move {
            while pins.iter().any(|it| it.strong_count() > 0) {
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
        }
    }

    /// Does `work` at a moment when the tenant has no pin that is younger than `age_max`.
    pub fn unless_pinned<T>(
        &self,
        tenant: &Name,
        age_max: Duration,
        work: impl FnOnce() -> T,
    ) -> Option<T> {
        let (State { pins, holds }, now) = (&mut *self.0.lock(), Instant::now());
        holds.retain(|_, hold| now - hold.last < RETRY_TIME);
        let since = holds.remove(tenant).map_or(now, |hold| hold.since);
        let is_overdue = now - since > age_max;
        let is_pinned = pins.iter().filter_map(Weak::upgrade).any(|pin| {
            pin.tenant == *tenant && now - pin.taken <= age_max && !(is_overdue && pin.can_yield)
        });
        if is_pinned {
            holds.insert(tenant.clone(), Hold { since, last: now, is_overdue });
        }
        (!is_pinned).then(work)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::ADMIN;

    #[test]
    fn pins_that_overlap_do_not_hold_history_for_ever() {
        let (pins, tenant, lease) = (Pins::default(), "t".parse().unwrap(), Duration::from_secs(9));
        let own = Access { tenant: Some(Name::clone(&tenant)), ..ADMIN.clone() };
        let moves = || pins.unless_pinned(&tenant, lease, || ()).is_some();
        let (_export, start) = (pins.pin_for_export(&tenant, &own), pins.pin(&tenant, &own));
        assert!(!moves() && pins.pin(&tenant, &own).is_ok());

        pins.0.lock().holds.values_mut().for_each(|hold| hold.since -= lease * 2);
        assert!(!moves() && pins.pin(&tenant, &own).is_err() && pins.pin(&tenant, &ADMIN).is_ok());
        drop(start);
        assert!(moves() && pins.pin(&tenant, &own).is_ok());
    }
}
