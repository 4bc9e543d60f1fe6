//! Shares out a port's connections among tenants.
//!
//! A tenant may take another connection only while it has fewer than a multiple of those that are
//! still free. So one that is alone gets a large part, and always leaves room for the next.

use std::collections::HashMap;
use std::sync::Arc;

use flint_proto::TenantId;
use parking_lot::Mutex;

/// A tenant's connections take this in turns, so that many get no more time than one.
type Turn = tokio::sync::Mutex<()>;

#[derive(Default)]
struct Taken {
    /// Each tenant that has any connection, with their number.
    tenants: HashMap<TenantId, (u32, Arc<Turn>)>,
    count: u32,
}

pub struct Seats {
    /// What the connections are, in the plural, for errors.
    name: &'static str,
    /// The limit, and a remark on where it comes from.
    total: (u32, &'static str),
    tenant_max: u32,
    /// A tenant may have this many connections for each one that is free.
    per_free: u32,
    taken: Arc<Mutex<Taken>>,
}

impl Seats {
    pub fn new(
        name: &'static str,
        total: (u32, &'static str),
        tenant_max: u32,
        per_free: u32,
    ) -> Seats {
        Seats { name, total, tenant_max, per_free, taken: Arc::default() }
    }

    /// Fails with a sentence that names the limit, if the tenant could not take a seat now.
    pub fn check(&self, tenant: TenantId) -> Result<(), String> {
        self.check_limits(&self.taken.lock(), tenant)
    }

    pub fn take(&self, tenant: TenantId) -> Result<Seat, String> {
        let mut taken = self.taken.lock();
        self.check_limits(&taken, tenant)?;
        taken.count += 1;
        let (own, turn) = taken.tenants.entry(tenant).or_default();
        *own += 1;
        Ok(Seat { tenant, turn: turn.clone(), taken: self.taken.clone() })
    }

    fn check_limits(&self, all: &Taken, tenant: TenantId) -> Result<(), String> {
        let Seats { name, total: (total, remark), tenant_max, per_free, .. } = *self;
        let (own, taken) = (all.tenants.get(&tenant).map_or(0, |(own, _)| *own), all.count);
        if own >= tenant_max {
            Err(format!(
                "the tenant has {own} {name}, which is a safekeeper's limit for one tenant \
                 (--tenant-connections)"
            ))
        } else if taken >= total {
            Err(format!("the safekeeper has reached its limit of {total} {name}{remark}"))
        } else if own >= (total - taken) * per_free {
            Err(format!(
                "the tenant has {own} {name}, which is its share of the safekeeper's limit of \
                 {total}{remark}"
            ))
        } else {
            Ok(())
        }
    }
}

/// One connection of a tenant.
pub struct Seat {
    tenant: TenantId,
    turn: Arc<Turn>,
    taken: Arc<Mutex<Taken>>,
}

impl Drop for Seat {
    fn drop(&mut self) {
        let Taken { tenants, count } = &mut *self.taken.lock();
        let (own, _) = tenants.get_mut(&self.tenant).expect("it has this seat");
        (*count, *own) = (*count - 1, *own - 1);
        if *own == 0 {
            tenants.remove(&self.tenant);
        }
    }
}

impl Seat {
    /// How many connections the tenant has, including this one.
    pub fn tenant_count(&self) -> u32 {
        self.taken.lock().tenants[&self.tenant].0
    }

    /// Lets every other tenant do a piece of work before this tenant does its next.
    pub async fn wait_for_turn(&self) {
        let _turn = self.turn.lock().await;
        tokio::task::yield_now().await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_tenant_leaves_room_for_the_next_and_the_error_names_the_limit() {
        let seats = Seats::new("seats", (16, ""), 6, 1);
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
        assert_eq!(seats.taken.lock().tenants.len(), 1, "the tenants that have left are forgotten");
    }
}
