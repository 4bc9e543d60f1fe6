//! Shares out a port's connections among tenants.
//!
//! A tenant may take another connection only while it has fewer than a multiple of those that are
//! still free. So one that is alone gets a large part, and always leaves room for the next.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use flint_proto::TenantId;
use parking_lot::Mutex;

/// A tenant's connections take this in turns, so that many get no more time than one.
type Turn = tokio::sync::Mutex<()>;
/// Only seats hold strong references, so a tenant's strong count is its number of connections.
type Tenants = HashMap<TenantId, Weak<Turn>>;

pub struct Seats {
    /// What the connections are, in the plural, for errors.
    name: &'static str,
    total: u32,
    tenant_max: u32,
    /// A tenant may have this many connections for each one that is free.
    per_free: u32,
    tenants: Mutex<Tenants>,
}

impl Seats {
    pub fn new(name: &'static str, total: u32, tenant_max: u32, per_free: u32) -> Seats {
        Seats { name, total, tenant_max, per_free, tenants: Mutex::default() }
    }

    /// Fails with a sentence that names the limit, if the tenant could not take a seat now.
    pub fn check(&self, tenant: TenantId) -> Result<(), String> {
        self.check_limits(&self.tenants.lock(), tenant)
    }

    pub fn take(&self, tenant: TenantId) -> Result<Seat, String> {
        let mut tenants = self.tenants.lock();
        tenants.retain(|_, turn| turn.strong_count() > 0);
        self.check_limits(&tenants, tenant)?;
        let turn = tenants.get(&tenant).and_then(Weak::upgrade).unwrap_or_default();
        tenants.insert(tenant, Arc::downgrade(&turn));
        Ok(Seat(turn))
    }

    fn check_limits(&self, tenants: &Tenants, tenant: TenantId) -> Result<(), String> {
        let Seats { name, total, tenant_max, per_free, .. } = *self;
        let own = tenants.get(&tenant).map_or(0, Weak::strong_count) as u32;
        let taken = tenants.values().map(Weak::strong_count).sum::<usize>() as u32;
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

/// One connection of a tenant.
pub struct Seat(Arc<Turn>);

impl Seat {
    /// How many connections the tenant has, including this one.
    pub fn tenant_count(&self) -> u32 {
        Arc::strong_count(&self.0) as u32
    }

    /// Lets every other tenant do a piece of work before this tenant does its next.
    pub async fn wait_for_turn(&self) {
        let _turn = self.0.lock().await;
        tokio::task::yield_now().await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_tenant_leaves_room_for_the_next_and_the_error_names_the_limit() {
        let seats = Seats::new("seats", 16, 6, 1);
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
            assert_eq!((all.len(), all[0].tenant_count() as usize), (expected, expected));
            assert!(seats.check(tenant).unwrap_err().contains(cause));
            held.extend(all);
        }
        drop(held);
        let _seat = seats.take(TenantId::random()).unwrap();
        assert_eq!(seats.tenants.lock().len(), 1, "the tenants that have left are forgotten");
    }
}
