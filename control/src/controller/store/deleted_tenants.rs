//! The rows of tenants that are deleted and not yet purged.

use anyhow::Result;
use flint_proto::TenantId;
use flint_proto::agent_api::Name;
use rusqlite::{Row, Transaction, params};

use super::{Store, Window, parsed, select, tenants};
use crate::model::{Deletion, TenantRow};

/// Gives the tenant and all its rows another name.
fn rename(db: &Transaction, old: &Name, new: &Name, deletion: Option<&Deletion>) -> Result<()> {
    let (old, new) = (old.as_str(), new.as_str());
    db.pragma_update(None, "defer_foreign_keys", true)?;
    let values = params![new, deletion.map(serde_json::to_string).transpose()?, old];
    db.execute("UPDATE tenants SET name = ?, deletion = ? WHERE name = ?", values)?;
    let owned = r#"SELECT t.name FROM main.sqlite_schema t, pragma_foreign_key_list(t.name) k
                   WHERE t.type = 'table' AND k."table" = 'tenants'"#;
    for table in select(db, owned, [], |row| Ok(row.get::<_, String>(0)?))? {
        db.execute(&format!("UPDATE {table} SET tenant = ? WHERE tenant = ?"), [new, old])?;
    }
    // The triggers have queued only the new name.
    Ok(db.execute("INSERT OR IGNORE INTO changed VALUES (?)", [old]).map(drop)?)
}

impl Store {
    /// They are in the order of their ids, which `after` refers to.
    pub fn deleted_tenants(&self, Window { after, count, .. }: Window) -> Result<Vec<TenantRow>> {
        let those = "deletion NOTNULL AND id > ? ORDER BY id LIMIT ?";
        self.with(|db| tenants::load(db, those, params![after, count]))
    }

    /// The tenant with this id, or else the last one that was deleted with this name.
    pub fn deleted_tenant(&self, id: Option<TenantId>, name: &str) -> Result<Option<TenantRow>> {
        let last = "deletion NOTNULL AND coalesce(id = ?, deletion ->> 'name' = ?)
                    ORDER BY deletion ->> 'at' DESC LIMIT 1";
        let values = params![id.map(|id| id.to_string()), name];
        Ok(self.with(|db| tenants::load(db, last, values))?.pop())
    }

    pub fn delete_tenant(&self, tenant: &TenantRow, deletion: &Deletion) -> Result<()> {
        self.transaction(|db| {
            let name = [tenant.name.as_str()];
            db.execute("INSERT INTO deleted_tokens SELECT * FROM tokens WHERE tenant = ?", name)?;
            db.execute("DELETE FROM tokens WHERE tenant = ?", name)?;
            rename(db, &tenant.name, &tenant.name_while_deleted(), Some(deletion))
        })
    }

    /// A token whose name has been taken gets a number after it. Returns the new names of those.
    pub fn undelete_tenant(&self, tenant: &TenantRow, name: &Name) -> Result<Vec<Name>> {
        self.transaction(|db| {
            rename(db, &tenant.name, name, None)?;
            let mut put_back = db.prepare(
                "INSERT INTO tokens SELECT ?, tenant, hash, branches, read_only
                 FROM deleted_tokens WHERE rowid = ? ON CONFLICT (name) DO NOTHING",
            )?;
            let read = |row: &Row| Ok((row.get::<_, i64>(0)?, parsed::<Name>(row, 1)?));
            let all = "SELECT rowid, name FROM deleted_tokens WHERE tenant = ?
                       ORDER BY name IN (SELECT name FROM tokens)";
            let mut renamed = Vec::new();
            for (row, old) in select(db, all, [name.as_str()], read)? {
                let mut new = old.clone();
                for number in 2.. {
                    if put_back.execute(params![new.as_str(), row])? > 0 {
                        break;
                    }
                    new = format!("{:.52}-{number}", old.as_str()).parse()?;
                }
                renamed.extend(Some(new).filter(|new| *new != old));
            }
            db.execute("DELETE FROM deleted_tokens WHERE tenant = ?", [name.as_str()])?;
            Ok(renamed)
        })
    }
}

#[cfg(test)]
mod tests {
    use flint_service::ApiError;

    use super::*;
    use crate::model::BranchRow;
    use crate::model::samples::{endpoint, position, root_branch, tenant};
    use crate::store::TOKEN_TENANT;

    #[test]
    fn work_that_began_before_a_deletion_does_not_reach_the_next_tenant_of_that_name() {
        let dir = tempfile::tempdir().unwrap();
        let (store, old, row) =
            (Store::for_test(dir.path()), tenant(), endpoint("e", root_branch(), "a"));
        let as_old_token = || {
            let find = || store.find_tenant(&old.name).map(drop);
            TOKEN_TENANT.sync_scope((old.name.clone(), old.id), find)
        };
        store.add_tenant(&old, &row.branch, "one").unwrap();
        assert_eq!(as_old_token(), Ok(()));

        store.delete_tenant(&old, &Deletion { name: old.name.clone(), at: 0, until: 0 }).unwrap();
        let new = TenantRow { id: TenantId::random(), ..tenant() };
        let main = BranchRow::root(&new, flint_proto::BranchId::random(), position((1, 1)));
        store.add_tenant(&new, &main, "two").unwrap();
        assert_eq!(as_old_token(), Err(ApiError::wrong_token()));
        assert!(store.save_endpoint(&row).is_err());
        assert!(store.endpoint(&row.key()).unwrap().is_none());
    }
}
