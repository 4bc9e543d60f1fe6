//! A limit on something, in all and for each tenant. No I/O.

use std::collections::HashMap;
use std::sync::Arc;

use flint_proto::agent_api::Name;
use parking_lot::Mutex;

use crate::wire::{Failure, Result};

pub struct Quota {
    /// What is counted, in the plural.
    unit: &'static str,
    sqlstate: &'static str,
    total_max: usize,
    tenant_max: usize,
    used: Mutex<(usize, HashMap<Name, usize>)>,
}

/// A tenant's part of a quota, which is given back when this is dropped.
pub struct Share {
    quota: Arc<Quota>,
    tenant: Name,
    amount: usize,
}

impl Quota {
    /// Whatever `tenant_max` is, one tenant leaves an eighth for the others.
    pub fn new(
        unit: &'static str,
        sqlstate: &'static str,
        total_max: usize,
        tenant_max: usize,
    ) -> Arc<Quota> {
        let tenant_max = tenant_max.min(total_max - total_max / 8);
        Arc::new(Quota { unit, sqlstate, total_max, tenant_max, used: Mutex::default() })
    }

    pub fn take(self: &Arc<Self>, tenant: &Name, amount: usize) -> Result<Share> {
        let mut share = Share { quota: self.clone(), tenant: tenant.clone(), amount: 0 };
        share.resize(amount).map(|()| share)
    }

    pub fn by_tenant(&self) -> HashMap<Name, usize> {
        self.used.lock().1.clone()
    }
}

impl Share {
    pub fn resize(&mut self, amount: usize) -> Result<()> {
        if amount == self.amount {
            return Ok(());
        }
        let Quota { unit, sqlstate, total_max, tenant_max, used } = &*self.quota;
        let (total, tenants) = &mut *used.lock();
        let own = tenants.get(&self.tenant).unwrap_or(&0) - self.amount + amount;
        let all = *total - self.amount + amount;
        for (scope, wanted, limit) in
            [("for each tenant", own, tenant_max), ("in all", all, total_max)]
        {
            if wanted > *limit {
                let text = format!("the router has a limit of {limit} {unit} {scope}");
                return Err(Failure::said(sqlstate, text));
            }
        }
        match own {
            0 => tenants.remove(&self.tenant),
            _ => tenants.insert(self.tenant.clone(), own),
        };
        (*total, self.amount) = (all, amount);
        Ok(())
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.resize(0).expect("giving back passes no limit");
    }
}
