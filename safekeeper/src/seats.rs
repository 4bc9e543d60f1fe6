//! Shares out a port's connections among tenants.
//!
//! A tenant may take another connection only while it has fewer than a multiple of those that are
//! still free. So one that is alone gets a large part, and always leaves room for the next.

use std::collections::HashMap;
use std::sync::Arc;

use flint_proto::TenantId;
use parking_lot::Mutex;

#[derive(Debug, Clone, Copy)]
pub struct SeatLimits {
    /// What the connections are, in the plural, for errors.
    pub name: &'static str,
    pub total: u32,
    pub tenant_max: u32,
    /// A tenant may have this many connections for each one that is free.
    pub per_free: u32,
}

impl SeatLimits {
    /// Decides whether a tenant that has `own` of the `taken` connections may have another.
    fn check(&self, own: u32, taken: u32) -> Result<(), String> {
        let SeatLimits { name, total, tenant_max, per_free } = *self;
        if own >= tenant_max {
            Err(format!(
                "the tenant has {own} {name}, which is a safekeeper's limit for one tenant \
                 (--tenant-connections)"
            ))
        } else if taken >= total {
            Err(format!("the safekeeper has reached its limit of {total} {name}"))
        } else if own >= (total - taken) * per_free {
            Err(format!(
                "the tenant has {own} {name}, which is its share of the safekeeper's limit of \
                 {total}"
            ))
        } else {
            Ok(())
        }
    }
}

/// A tenant's connections take this in turns, so that many get no more time than one.
type Turn = Arc<tokio::sync::Mutex<()>>;

#[derive(Default)]
struct State {
    /// Invariant: this is the sum of the tenants' counts, none of which is 0.
    taken: u32,
    tenants: HashMap<TenantId, (u32, Turn)>,
}

impl State {
    fn count(&self, tenant: TenantId) -> u32 {
        self.tenants.get(&tenant).map_or(0, |(count, _)| *count)
    }
}

#[derive(Clone)]
pub struct Seats {
    limits: SeatLimits,
    state: Arc<Mutex<State>>,
}

impl Seats {
    pub fn new(limits: SeatLimits) -> Seats {
        Seats { limits, state: Arc::default() }
    }

    /// Fails with a sentence that names the limit, if the tenant could not take a seat now.
    pub fn check(&self, tenant: TenantId) -> Result<(), String> {
        let state = self.state.lock();
        self.limits.check(state.count(tenant), state.taken)
    }

    pub fn take(&self, tenant: TenantId) -> Result<Seat, String> {
        let mut state = self.state.lock();
        self.limits.check(state.count(tenant), state.taken)?;
        state.taken += 1;
        let (count, turn) = state.tenants.entry(tenant).or_default();
        *count += 1;
        Ok(Seat { state: self.state.clone(), tenant, turn: turn.clone() })
    }
}

/// One connection of a tenant.
pub struct Seat {
    state: Arc<Mutex<State>>,
    tenant: TenantId,
    turn: Turn,
}

impl Seat {
    /// How many connections the tenant has, including this one.
    pub fn tenant_count(&self) -> u32 {
        self.state.lock().count(self.tenant)
    }

    /// Lets every other tenant do a piece of work before this tenant does its next.
    pub async fn wait_for_turn(&self) {
        let _turn = self.turn.lock().await;
        tokio::task::yield_now().await;
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let mut state = self.state.lock();
        state.taken -= 1;
        let (count, _) = state.tenants.get_mut(&self.tenant).expect("it has this seat");
        *count -= 1;
        if *count == 0 {
            state.tenants.remove(&self.tenant);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_tenant_leaves_room_for_the_next_and_the_error_names_the_limit() {
        let seats = Seats::new(SeatLimits { name: "seats", total: 16, tenant_max: 6, per_free: 1 });
        let mut held = Vec::new();
        for (expected, cause) in [
            (6, "limit for one tenant"),
            (5, "its share of the safekeeper's limit of 16"),
            (3, "its share"),
            (1, "its share"),
            (1, "reached its limit of 16"),
        ] {
            let tenant = TenantId::random();
            let all = Vec::from_iter(std::iter::from_fn(|| seats.take(tenant).ok()));
            assert_eq!(all.len(), expected);
            assert!(seats.check(tenant).unwrap_err().contains(cause));
            held.extend(all);
        }
        drop(held);
        assert!(seats.state.lock().tenants.is_empty());
    }
}
