//! A number of permits for each tenant, which take no room while the tenant uses none.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use flint_proto::agent_api::Name;
use parking_lot::Mutex;
use tokio::sync::Semaphore;

#[derive(Default)]
pub struct Shares<const PERMITS: usize>(Mutex<HashMap<Name, Weak<Semaphore>>>);

impl<const PERMITS: usize> Shares<PERMITS> {
    pub fn of(&self, tenant: &Name) -> Arc<Semaphore> {
        let mut all = self.0.lock();
        all.get(tenant).and_then(Weak::upgrade).unwrap_or_else(|| {
            let share = Arc::new(Semaphore::new(PERMITS));
            all.retain(|_, it| it.strong_count() > 0);
            all.insert(tenant.clone(), Arc::downgrade(&share));
            share
        })
    }

    pub fn taken_by(&self, tenant: &Name) -> usize {
        PERMITS - self.of(tenant).available_permits()
    }
}
