//! The rows of tenants.

use flint_proto::TenantId;
use flint_proto::agent_api::{HostRule, Name};
use rusqlite::{Row, params};
use serde::{Deserialize, Serialize};
use serde_json::to_string;

use super::{BranchRow, Store, Window, branches, json, parsed};

pub(super) const COLUMNS: &str = "t.name, t.id, t.policy";
pub(super) const COLUMN_COUNT: usize = 3;

#[derive(Clone)]
pub struct TenantRow {
    pub name: Name,
    pub id: TenantId,
    pub policy: Policy,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Policy {
    pub history_seconds: u32,
    pub replica_lease_seconds: u32,
    pub host_rules: Vec<HostRule>,
}

impl Default for Policy {
    fn default() -> Policy {
        Policy {
            history_seconds: 24 * 3600,
            replica_lease_seconds: 6 * 3600,
            host_rules: Vec::new(),
        }
    }
}

pub(super) fn read(row: &Row) -> anyhow::Result<TenantRow> {
    Ok(TenantRow { name: parsed(row, 0)?, id: parsed(row, 1)?, policy: json(row, 2)? })
}

impl Store {
    pub fn tenants(&self, Window { after, count }: Window) -> anyhow::Result<Vec<TenantRow>> {
        let query = format!("SELECT {COLUMNS} FROM tenants t WHERE name > ? ORDER BY name LIMIT ?");
        self.select(&query, params![after, count], read)
    }

    pub fn tenant(&self, name: &Name) -> anyhow::Result<Option<TenantRow>> {
        let query = format!("SELECT {COLUMNS} FROM tenants t WHERE name = ?");
        Ok(self.select(&query, [name.as_str()], read)?.pop())
    }

    pub fn add_tenant(
        &self,
        tenant: &TenantRow,
        main: &BranchRow,
        password: &str,
    ) -> anyhow::Result<()> {
        self.transaction(|db| {
            let (name, id) = (tenant.name.as_str(), tenant.id.to_string());
            let values = [name, &id, &to_string(&tenant.policy)?];
            db.execute("INSERT INTO tenants VALUES (?, ?, ?)", values)?;
            db.execute("DELETE FROM discarded WHERE tenant = ?", [&id])?;
            branches::insert(db, main, password)
        })
    }

    pub fn set_policy(&self, tenant: &TenantRow) -> anyhow::Result<()> {
        let values = [to_string(&tenant.policy)?, tenant.id.to_string()];
        self.change("UPDATE tenants SET policy = ? WHERE id = ?", values)
    }

    /// Lists its branches as discarded. Returns false if it has an endpoint.
    pub fn remove_tenant(&self, name: &Name) -> anyhow::Result<bool> {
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
