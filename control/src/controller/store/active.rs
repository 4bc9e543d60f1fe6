//! A copy in memory of the rows that the loops watch, kept current from a queue of changes.
//!
//! Triggers put a tenant's name in the queue when any of its rows changes, in the same transaction.
//! So the copy is as current as a query would be, and costs nothing while no row changes.

use std::sync::Arc;

use anyhow::{Context, Result};
use rusqlite::Connection;

use super::{Store, branches, endpoints, parsed, select, tenants};
use crate::model::{Active, ActiveTenant};

impl Store {
    pub fn active(&self) -> Result<Arc<Active>> {
        // This bypasses `with`, because emptying the queue is no change that needs a backup.
        let refresh = || {
            let (db, mut active) = (self.db.lock(), self.active.lock());
            reload_changed(&db, &mut active).map(|()| active.clone())
        };
        tokio::task::block_in_place(refresh).context("the controller's database failed")
    }
}

fn reload_changed(db: &Connection, active: &mut Arc<Active>) -> Result<()> {
    for name in select(db, "SELECT tenant FROM changed", [], |row| parsed(row, 0))? {
        let Active(all) = Arc::make_mut(active);
        all.remove(&name);
        let key = [name.as_str()];
        if let Some(row) = tenants::load(db, "name = ?", key)?.pop() {
            // Stage 2 is awake. The plus keeps SQLite from choosing the index of all awake branches.
            let watched = "b.tenant = ? AND (+b.stage = 2 OR b.replicas NOTNULL OR
                           b.suspend_after_seconds NOTNULL) ORDER BY b.rowid";
            let mut branches = branches::load(db, watched, key)?;
            let watched = "e.tenant = ? AND (e.should_run OR e.managed OR e.is_suspended OR
                           e.role = 'primary' AND b.suspend_after_seconds NOTNULL) ORDER BY e.name";
            let mut endpoints = endpoints::load(db, watched, key)?;
            // The rows say what is to run once the tenant is back. Until then it is only in storage.
            if row.is_deleted() {
                endpoints.clear();
                for branch in &mut branches {
                    (branch.replicas, branch.suspend_after_seconds) = (None, None);
                    branch.source = None;
                }
            }
            all.insert(name.clone(), Arc::new(ActiveTenant { row, branches, endpoints }));
        }
        db.execute("DELETE FROM changed WHERE tenant = ?", key)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Policy;
    use crate::model::samples::{endpoint, root_branch, tenant};

    #[test]
    fn the_copy_follows_every_kind_of_change() {
        let dir = tempfile::tempdir().unwrap();
        let open = || Store::for_test(dir.path());
        let running = |store: &Store| -> Vec<_> {
            let all = store.active().unwrap();
            all.running().map(|it| (it.tenant.policy.history_seconds, it.branch.epoch)).collect()
        };
        let (store, mut row) = (open(), endpoint("e", root_branch(), "a"));
        store.add_tenant(&tenant(), &row.branch, "password").unwrap();
        assert_eq!(store.active().unwrap().awake().count(), 1);
        store.save_endpoint(&row).unwrap();
        assert_eq!(running(&store), [(100, 0)]);
        store.note_epoch(row.branch.id, Some(7)).unwrap();
        assert_eq!(running(&store), [(100, 7)]);
        store
            .update_policy(&row.tenant.name, |old| Ok(Policy { history_seconds: 5, ..old }))
            .unwrap();
        let changes = store.changes();
        assert_eq!([running(&store), running(&open())], [[(5, 7)]; 2]);
        assert!(!changes.has_changed().unwrap());
        row.should_run = false;
        store.save_endpoint(&row).unwrap();
        store.save_endpoint(&row).unwrap();
        assert_eq!(running(&store), []);
        store.remove_endpoint(&row.key()).unwrap();
        store.remove_tenant(&row.tenant.name).unwrap();
        assert!(store.active().unwrap().0.is_empty());
    }
}
