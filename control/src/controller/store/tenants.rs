//! The rows of tenants.

use anyhow::Result;
use flint_proto::agent_api::Name;
use flint_service::{ApiError, ApiResult};
use rusqlite::{Connection, Params, Row, params};
use serde_json::to_string;

use super::{Store, Window, branches, json, parsed, select};
use crate::model::{BranchRow, Policy, TenantRow};

pub(super) const COLUMNS: &str = "t.name, t.id, t.policy, t.deletion";
pub(super) const COLUMN_COUNT: usize = 4;

pub(super) fn read(row: &Row) -> Result<TenantRow> {
    let (name, id) = (parsed(row, 0)?, parsed(row, 1)?);
    Ok(TenantRow { name, id, policy: json(row, 2)?, deletion: json(row, 3)? })
}

pub(super) fn load(db: &Connection, rest: &str, values: impl Params) -> Result<Vec<TenantRow>> {
    select(db, &format!("SELECT {COLUMNS} FROM tenants t WHERE {rest}"), values, read)
}

fn missing(name: &Name) -> ApiError {
    ApiError::not_found(format!("there is no tenant \"{name}\""))
}

impl Store {
    pub fn tenants(&self, Window { after, count, .. }: Window) -> Result<Vec<TenantRow>> {
        let those = "name > ? AND deletion ISNULL ORDER BY name LIMIT ?";
        self.with(|db| load(db, those, params![after, count]))
    }

    /// This also finds a deleted tenant, by the name under which it is kept.
    pub fn tenant(&self, name: &Name) -> Result<Option<TenantRow>> {
        Ok(self.with(|db| load(db, "name = ?", [name.as_str()]))?.pop())
    }

    pub fn find_tenant(&self, name: &Name) -> ApiResult<TenantRow> {
        self.tenant(name)?.filter(|row| !row.is_deleted()).ok_or_else(|| missing(name))
    }

    pub fn add_tenant(&self, tenant: &TenantRow, main: &BranchRow, password: &str) -> Result<()> {
        self.transaction(|db| {
            let (name, id) = (tenant.name.as_str(), tenant.id.to_string());
            let values = [name, &id, &to_string(&tenant.policy)?];
            db.execute("INSERT INTO tenants VALUES (?, ?, ?, NULL)", values)?;
            db.execute("DELETE FROM discarded WHERE tenant = ?", [&id])?;
            self.insert_branch(db, main, password)
        })
    }

    /// Returns the changed row.
    pub fn update_policy(
        &self,
        name: &Name,
        change: impl FnOnce(Policy) -> ApiResult<Policy>,
    ) -> ApiResult<TenantRow> {
        self.transaction(|db| {
            let old = load(db, "name = ?", [name.as_str()])?.pop().ok_or_else(|| missing(name));
            let new = old.and_then(|row| Ok(TenantRow { policy: change(row.policy)?, ..row }));
            if let Ok(row) = &new {
                let statement = "UPDATE tenants SET policy = ?1 WHERE name = ?2 AND policy != ?1";
                db.execute(statement, [&to_string(&row.policy)?, name.as_str()])?;
            }
            Ok(new)
        })?
    }

    /// Lists the tenant's branches as discarded.
    pub fn remove_tenant(&self, name: &Name) -> Result<()> {
        self.transaction(|db| {
            db.execute("DELETE FROM endpoints WHERE tenant = ?", [name.as_str()])?;
            branches::remove(db, "b.tenant = ?", name.as_str())?;
            Ok(db.execute("DELETE FROM tenants WHERE name = ?", [name.as_str()]).map(drop)?)
        })
    }
}
