//! The set of attached branches.

use std::collections::HashMap;
use std::sync::Arc;

use flint_pg::Lsn;
use flint_proto::{BranchId, TenantId};
use parking_lot::RwLock;

use crate::branch::Branch;
use crate::fairness::Tenant;
use crate::store::StoreError;

#[derive(Default)]
pub struct Branches(RwLock<Maps>);

#[derive(Default)]
struct Maps {
    by_id: HashMap<BranchId, Arc<Branch>>,
    by_tenant: HashMap<TenantId, Vec<Arc<Branch>>>,
}

impl Branches {
    pub fn get(&self, id: BranchId) -> Option<Arc<Branch>> {
        self.0.read().by_id.get(&id).cloned()
    }

    pub fn of_tenant(&self, tenant: TenantId, id: BranchId) -> Option<Arc<Branch>> {
        self.get(id).filter(|branch| branch.origin.tenant == tenant)
    }

    /// A tenant's branches, in the order in which they were attached.
    pub fn of(&self, tenant: TenantId) -> Vec<Arc<Branch>> {
        self.0.read().by_tenant.get(&tenant).cloned().unwrap_or_default()
    }

    pub fn all(&self) -> Vec<Arc<Branch>> {
        self.0.read().by_id.values().cloned().collect()
    }

    /// The LSNs at which other branches leave this one.
    pub fn forks(&self, of: &Branch) -> Vec<Lsn> {
        let points =
            self.of(of.origin.tenant).into_iter().filter_map(|it| it.origin.branch_point());
        points.filter(|point| point.branch == of.id).map(|point| point.lsn).collect()
    }

    pub fn insert(&self, branch: Arc<Branch>) {
        let mut maps = self.0.write();
        maps.by_tenant.entry(branch.origin.tenant).or_default().push(branch.clone());
        maps.by_id.insert(branch.id, branch);
    }

    pub fn remove(&self, branch: &Branch) {
        let mut maps = self.0.write();
        maps.by_id.remove(&branch.id);
        let others = maps.by_tenant.entry(branch.origin.tenant).or_default();
        others.retain(|other| other.id != branch.id);
        if others.is_empty() {
            maps.by_tenant.remove(&branch.origin.tenant);
        }
    }

    /// Flushes a tenant's store, and notes for each branch how much of it is now durable.
    pub fn flush(&self, tenant: &Tenant) -> Result<(), StoreError> {
        let ingested: Vec<_> =
            self.of(tenant.id).into_iter().map(|it| (it.ingested(), it)).collect();
        tenant.store.flush()?;
        ingested.iter().for_each(|(lsn, branch)| branch.note_durable(*lsn));
        Ok(())
    }
}
