//! The set of attached branches.

use std::collections::HashMap;
use std::sync::Arc;

use flint_pg::Lsn;
use flint_proto::{BranchId, TenantId};
use parking_lot::RwLock;

use crate::branch::Branch;
use crate::store::{Store, StoreError};

#[derive(Default)]
pub struct Branches(RwLock<HashMap<BranchId, Arc<Branch>>>);

impl Branches {
    pub fn get(&self, id: BranchId) -> Option<Arc<Branch>> {
        self.0.read().get(&id).cloned()
    }

    pub fn of_tenant(&self, tenant: TenantId, id: BranchId) -> Option<Arc<Branch>> {
        self.get(id).filter(|branch| branch.origin.tenant == tenant)
    }

    pub fn all(&self) -> Vec<Arc<Branch>> {
        self.0.read().values().cloned().collect()
    }

    /// The LSNs at which other branches leave this one.
    pub fn forks(&self, id: BranchId) -> Vec<Lsn> {
        let points = self.all().into_iter().filter_map(|child| child.origin.branch_point());
        points.filter(|point| point.branch == id).map(|point| point.lsn).collect()
    }

    pub fn insert(&self, branch: Arc<Branch>) {
        self.0.write().insert(branch.id, branch);
    }

    pub fn remove(&self, id: BranchId) {
        self.0.write().remove(&id);
    }

    /// Flushes the store. Notes and returns for each branch how much of it is now durable.
    pub fn flush(&self, store: &Store) -> Result<Vec<(Lsn, Arc<Branch>)>, StoreError> {
        let ingested: Vec<_> = self.all().into_iter().map(|it| (it.ingested(), it)).collect();
        store.flush()?;
        ingested.iter().for_each(|(lsn, branch)| branch.note_durable(*lsn));
        Ok(ingested)
    }
}
