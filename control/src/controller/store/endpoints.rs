//! The rows of endpoints.

use std::collections::HashMap;
use std::ops::RangeInclusive;

use anyhow::{Result, ensure};
use flint_pg::Lsn;
use flint_proto::BranchId;
use flint_proto::agent_api::{ComputeKey, Name};
use flint_service::{ApiError, ApiResult};
use rusqlite::{Connection, Params, Row, params};

use super::{Store, Window, branches, json, optional, parsed, select, tenants};
use crate::model::{BranchRow, EndpointRow};

fn read(row: &Row) -> Result<EndpointRow> {
    let first = tenants::COLUMN_COUNT + branches::COLUMN_COUNT;
    Ok(EndpointRow {
        tenant: tenants::read(row)?,
        branch: branches::read(row, tenants::COLUMN_COUNT)?,
        name: parsed(row, first)?,
        role: serde_json::from_value(row.get::<_, String>(first + 1)?.into())?,
        agent: parsed(row, first + 2)?,
        port: row.get(first + 3)?,
        settings: json(row, first + 4)?,
        should_run: row.get(first + 5)?,
        stop_cause: row.get(first + 6)?,
        at: optional(row, first + 7)?,
        managed: row.get(first + 8)?,
        delayed_from: optional(row, first + 9)?,
        port_is_reused: row.get(first + 10)?,
        password_seen: optional(row, first + 11)?,
        is_suspended: row.get(first + 12)?,
        stored_in: optional(row, first + 13)?,
        url_branch: optional(row, first + 14)?,
    })
}

pub(super) fn load(db: &Connection, rest: &str, values: impl Params) -> Result<Vec<EndpointRow>> {
    let (tenant, branch) = (tenants::COLUMNS, branches::COLUMNS);
    let query = format!(
        "SELECT {tenant}, {branch}, e.name, e.role, e.agent, e.port, e.settings, e.should_run,
                e.stop_cause, e.at, e.managed, e.delayed_from, e.port_is_reused, e.password_seen,
                e.is_suspended, e.stored_in, e.url_branch
         FROM endpoints e CROSS JOIN tenants t ON t.name = e.tenant
         CROSS JOIN branches b ON b.id = e.branch WHERE {rest}"
    );
    select(db, &query, values, read)
}

pub(super) fn save(db: &Connection, endpoints: &[EndpointRow]) -> Result<()> {
    let statement = "
        INSERT INTO endpoints VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11, ?12, ?13, ?14, ?15, ?16, ?17)
        ON CONFLICT (tenant, name) DO UPDATE SET role = ?4, agent = ?5, port = ?6, settings = ?7,
            should_run = ?8, stop_cause = ?9, at = ?10, managed = ?11, delayed_from = ?12,
            port_is_reused = ?13, password_seen = ?14, is_suspended = ?15, stored_in = ?16,
            url_branch = ?17, branch = ?3";
    let note_port = "INSERT INTO used_ports VALUES (?1, ?2)
                     ON CONFLICT DO UPDATE SET branch = NULL WHERE branch IS NOT ?2";
    for endpoint in endpoints {
        // An endpoint that was starting during a restore must not end up on the backup, nor one that
        // was read before its tenant's deletion on the next tenant of that name.
        let BranchRow { id, route_key, tenant, .. } = &endpoint.branch;
        let is_current = db
            .prepare_cached("SELECT 1 FROM branches WHERE id = ? AND route_key = ? AND tenant = ?")?
            .exists([&id.to_string(), route_key.as_str(), tenant.as_str()])?;
        ensure!(is_current, "the endpoint's branch has just been deleted or restored");
        let values = params![
            endpoint.tenant.name.as_str(),
            endpoint.name.as_str(),
            endpoint.branch.id.to_string(),
            endpoint.role.as_str(),
            endpoint.agent.as_str(),
            endpoint.port,
            serde_json::to_string(&endpoint.settings)?,
            endpoint.should_run,
            endpoint.stop_cause,
            endpoint.at.map(|lsn| lsn.to_string()),
            endpoint.managed,
            endpoint.delayed_from.map(|lsn| lsn.to_string()),
            endpoint.port_is_reused,
            endpoint.password_seen.map(|lsn| lsn.to_string()),
            endpoint.is_suspended,
            endpoint.stored_in.map(|id| id.to_string()),
            endpoint.url_branch.map(|id| id.to_string()),
        ];
        db.execute(statement, values)?;
        let branch = endpoint.followed_branch().map(|id| id.to_string());
        db.execute(note_port, params![endpoint.port, branch])?;
    }
    Ok(())
}

impl Store {
    pub fn all_endpoints(&self) -> Result<Vec<EndpointRow>> {
        self.with(|db| load(db, "true ORDER BY e.tenant, e.name", []))
    }

    pub fn endpoints(&self, tenant: &Name, window: Window) -> Result<Vec<EndpointRow>> {
        let values = params![tenant.as_str(), window.after, window.branches, window.count];
        let rest = "e.tenant = ? AND e.name > ? AND b.name GLOB ? ORDER BY e.name LIMIT ?";
        self.with(|db| load(db, rest, values))
    }

    /// Managed replicas count by the most that their branches may keep, whether they exist or not.
    pub fn count_endpoints(&self, tenant: &Name) -> Result<u32> {
        let query = "SELECT (SELECT count(*) FROM endpoints WHERE tenant = ?1 AND NOT managed) +
                     (SELECT coalesce(sum(coalesce(replicas ->> 'max', replicas ->> 'count')), 0)
                      FROM branches WHERE tenant = ?1)";
        self.count(query, [tenant.as_str()])
    }

    pub fn endpoints_on(&self, branch: BranchId) -> Result<Vec<EndpointRow>> {
        self.with(|db| load(db, "e.branch = ? ORDER BY e.name", [branch.to_string()]))
    }

    /// Running primaries come first, because a host may not wait for the end of its drain.
    pub fn endpoints_at(&self, agent: &Name) -> Result<Vec<EndpointRow>> {
        let those =
            "e.agent = ? ORDER BY e.should_run DESC, e.role = 'primary' DESC, e.tenant, e.name";
        self.with(|db| load(db, those, [agent.as_str()]))
    }

    pub fn endpoint(&self, key: &ComputeKey) -> Result<Option<EndpointRow>> {
        let values = [key.tenant.as_str(), key.endpoint.as_str()];
        Ok(self.with(|db| load(db, "e.tenant = ? AND e.name = ?", values))?.pop())
    }

    pub fn find_endpoint(&self, key: &ComputeKey) -> ApiResult<EndpointRow> {
        let ComputeKey { tenant, endpoint } = key;
        self.find_tenant(tenant)?;
        let missing = || format!("there is no endpoint \"{endpoint}\" in tenant \"{tenant}\"");
        self.endpoint(key)?.ok_or_else(|| ApiError::not_found(missing()))
    }

    /// The primary that should be running on the branch.
    pub fn primary_of(&self, branch: BranchId) -> Result<Option<EndpointRow>> {
        let primary = "e.branch = ? AND e.role = 'primary' AND e.should_run";
        Ok(self.with(|db| load(db, primary, [branch.to_string()]))?.pop())
    }

    /// The name of each of a tenant's readers, running or not, and the branch and LSN that it reads.
    pub fn readers(&self, tenant: &Name) -> Result<Vec<(Name, BranchId, Lsn)>> {
        let query = "SELECT name, coalesce(stored_in, branch), at FROM endpoints WHERE tenant = ? AND at NOTNULL";
        let read = |row: &Row| Ok((parsed(row, 0)?, parsed(row, 1)?, parsed(row, 2)?));
        self.select(query, [tenant.as_str()], read)
    }

    pub fn port_is_assigned(&self, port: u16) -> Result<bool> {
        self.exists("SELECT 1 FROM endpoints WHERE port = ?", [port])
    }

    /// Each port in `range` that endpoints have had, with their branch if all followed the same.
    pub fn used_ports(&self, range: RangeInclusive<u16>) -> Result<HashMap<u16, Option<BranchId>>> {
        let read = |row: &Row| Ok((row.get(0)?, optional(row, 1)?));
        let query = "SELECT port, branch FROM used_ports WHERE port BETWEEN ? AND ?";
        Ok(self.select(query, range.into_inner(), read)?.into_iter().collect())
    }

    pub fn save_endpoint(&self, endpoint: &EndpointRow) -> Result<()> {
        self.save_endpoints(std::slice::from_ref(endpoint))
    }

    /// Saves the rows in this order, in one transaction.
    pub fn save_endpoints(&self, endpoints: &[EndpointRow]) -> Result<()> {
        self.transaction(|db| save(db, endpoints))
    }

    pub fn remove_endpoint(&self, key: &ComputeKey) -> Result<()> {
        let statement = "DELETE FROM endpoints WHERE tenant = ? AND name = ?";
        self.change(statement, [key.tenant.as_str(), key.endpoint.as_str()])
    }
}
