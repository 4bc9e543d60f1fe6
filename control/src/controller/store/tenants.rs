//! The rows of tenants.

use anyhow::Result;
use flint_proto::agent_api::Name;
use flint_service::{ApiError, ApiResult};
use rusqlite::{Connection, Params, Row, params};
use serde_json::to_string;

use super::{Store, Window, branches, json, parsed, select};
use crate::model::{BranchRow, TenantRow};

pub(super) const COLUMNS: &str = "t.name, t.id, t.policy";
pub(super) const COLUMN_COUNT: usize = 3;

pub(super) fn read(row: &Row) -> Result<TenantRow> {
    Ok(TenantRow { name: parsed(row, 0)?, id: parsed(row, 1)?, policy: json(row, 2)? })
}

pub(super) fn load(db: &Connection, rest: &str, values: impl Params) -> Result<Vec<TenantRow>> {
    select(db, &format!("SELECT {COLUMNS} FROM tenants t WHERE {rest}"), values, read)
}

impl Store {
    pub fn tenants(&self, Window { after, count }: Window) -> Result<Vec<TenantRow>> {
        self.with(|db| load(db, "name > ? ORDER BY name LIMIT ?", params![after, count]))
    }

    pub fn tenant(&self, name: &Name) -> Result<Option<TenantRow>> {
        Ok(self.with(|db| load(db, "name = ?", [name.as_str()]))?.pop())
    }

    pub fn find_tenant(&self, name: &Name) -> ApiResult<TenantRow> {
        self.tenant(name)?
            .ok_or_else(|| ApiError::not_found(format!("there is no tenant \"{name}\"")))
    }

    pub fn add_tenant(&self, tenant: &TenantRow, main: &BranchRow, password: &str) -> Result<()> {
        self.transaction(|db| {
            let (name, id) = (tenant.name.as_str(), tenant.id.to_string());
            let values = [name, &id, &to_string(&tenant.policy)?];
            db.execute("INSERT INTO tenants VALUES (?, ?, ?)", values)?;
            db.execute("DELETE FROM discarded WHERE tenant = ?", [&id])?;
            branches::insert(db, main, password)
        })
    }

    pub fn set_policy(&self, tenant: &TenantRow) -> Result<()> {
        let values = [to_string(&tenant.policy)?, tenant.id.to_string()];
        self.change("UPDATE tenants SET policy = ? WHERE id = ?", values)
    }

    /// Lists the tenant's branches as discarded. Returns false if the tenant has an endpoint.
    pub fn remove_tenant(&self, name: &Name) -> Result<bool> {
        self.transaction(|db| {
            if db.prepare("SELECT 1 FROM endpoints WHERE tenant = ?")?.exists([name.as_str()])? {
                return Ok(false);
            }
            branches::remove(db, "b.tenant = ?", name.as_str())?;
            db.execute("DELETE FROM tenants WHERE name = ?", [name.as_str()])?;
            Ok(true)
        })
    }
}
