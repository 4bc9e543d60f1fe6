//! The rows of what branches have used.

use std::collections::BTreeMap;

use anyhow::Result;
use flint_control::branch_name::BranchName;
use flint_proto::BranchId;
use flint_proto::agent_api::Name;
use rusqlite::{Connection, Row};

use super::{Backup, Store, json, optional, select};
use crate::model::Account;

/// The branch of the row that has the counters of a tenant's deleted branches.
const DELETED: &str = "";

fn load(db: &Connection, tenant: &Name, branch: &str) -> Result<Account> {
    let query = "SELECT account FROM accounts WHERE tenant = ? AND branch = ?";
    Ok(select(db, query, [tenant.as_str(), branch], |row| json(row, 0))?.pop().unwrap_or_default())
}

fn save(db: &Connection, tenant: &Name, branch: &str, account: &Account) -> Result<()> {
    // The branch may have been deleted since its figures were read.
    let statement = "INSERT OR REPLACE INTO accounts SELECT ?1, ?2, ?3
                     WHERE ?2 = '' OR EXISTS (SELECT 1 FROM branches WHERE id = ?2)";
    let values = [tenant.as_str(), branch, &serde_json::to_string(account)?];
    Ok(db.prepare_cached(statement)?.execute(values).map(drop)?)
}

/// Moves a branch's counters to its tenant.
pub(super) fn close(db: &Connection, tenant: &Name, branch: BranchId) -> Result<()> {
    let (mut deleted, branch) = (load(db, tenant, DELETED)?, branch.to_string());
    deleted.absorb(&load(db, tenant, &branch)?);
    db.execute("DELETE FROM accounts WHERE tenant = ? AND branch = ?", [tenant.as_str(), &branch])?;
    save(db, tenant, DELETED, &deleted)
}

impl Store {
    /// The tenant's accounts in the order of their branches' names. That of its deleted branches
    /// has no name. A deleted backup that its branch still needs counts towards that branch.
    pub fn accounts(&self, tenant: &Name) -> Result<Vec<(Option<BranchName>, Account)>> {
        let query = "SELECT iif(b.presence = 0, b.name, (SELECT name FROM branches WHERE tenant = b.tenant
                         AND line = b.line AND presence = 0 AND replaced ISNULL)), a.account, b.presence IS 0
                     FROM accounts a LEFT JOIN branches b ON b.id = a.branch WHERE a.tenant = ? ORDER BY 3 DESC";
        let read = |row: &Row| Ok((optional(row, 0)?, json(row, 1)?, row.get::<_, bool>(2)?));
        let mut all = BTreeMap::<_, Account>::new();
        for (name, account, is_listed) in self.select(query, [tenant.as_str()], read)? {
            match is_listed {
                true => drop(all.insert(name, account)),
                false => all.entry(name).or_default().absorb_with_storage(&account),
            }
        }
        Ok(all.into_iter().collect())
    }

    /// Changes the accounts of these branches in one transaction, which causes no backup at once.
    pub fn update_accounts<'a>(
        &self,
        branches: impl IntoIterator<Item = (&'a Name, BranchId)>,
        update: impl Fn(&Name, BranchId, &mut Account),
    ) -> Result<()> {
        self.with_backup(Backup::Later, |db| {
            let transaction = db.transaction()?;
            for (tenant, branch) in branches {
                let old = load(&transaction, tenant, &branch.to_string())?;
                let mut new = old.clone();
                update(tenant, branch, &mut new);
                if new != old {
                    save(&transaction, tenant, &branch.to_string(), &new)?;
                }
            }
            Ok(transaction.commit()?)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::BranchRow;
    use crate::model::samples::{root_branch, tenant};

    #[test]
    fn a_tenant_keeps_the_counters_of_a_deleted_branch_and_counting_causes_no_backup() {
        let (dir, main) = (tempfile::tempdir().unwrap(), root_branch());
        let child = BranchRow { name: "child".parse().unwrap(), ..root_branch() };
        let store = Store::for_test(dir.path());
        store.add_tenant(&tenant(), &main, "one").unwrap();
        store.add_branch(&child, "two").unwrap();
        let count = || {
            let both = [main.id, child.id].map(|id| (&main.tenant, id));
            let add = |_: &Name, _, it: &mut Account| (it.cpu_seconds, it.wal_bytes) = (3.0, 5);
            store.update_accounts(both, add).unwrap();
        };
        let changes = store.changes();
        count();
        assert!(!changes.has_changed().unwrap());
        store.remove_branch(&child).unwrap();
        count();
        let all = store.accounts(&main.tenant).unwrap().into_iter();
        let all: Vec<_> = all.map(|(name, it)| (name, it.cpu_seconds, it.wal_bytes)).collect();
        assert_eq!(all, [(None, 3.0, 0), (Some(main.name), 3.0, 5)]);
    }
}
