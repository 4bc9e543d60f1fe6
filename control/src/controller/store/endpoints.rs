//! The rows of endpoints.

use std::collections::HashMap;

use flint_pg::Lsn;
use flint_proto::BranchId;
use flint_proto::agent_api::{ComputeKey, ComputeStatus, Name, Role, Settings};
use rusqlite::{Params, Row, params};

use super::{BranchRow, Store, TenantRow, Window, branches, json, optional, parsed, tenants};

#[derive(Clone)]
pub struct EndpointRow {
    pub tenant: TenantRow,
    pub branch: BranchRow,
    pub name: Name,
    pub role: Role,
    pub agent: Name,
    pub port: u16,
    /// Its own, which override the branch's unless it is the primary. Invariant: Postgres takes them.
    pub settings: Settings,
    pub should_run: bool,
    /// Why the controller itself gave up on running it.
    pub stop_cause: Option<String>,
    /// A reader's. That state is retained for as long as the row exists.
    pub at: Option<Lsn>,
    /// It is one of the replicas that the controller keeps.
    pub managed: bool,
    /// The branch's end when a replica got its apply delay.
    pub delayed_from: Option<Lsn>,
    /// An old URL with this port may be meant for other data, so its own URL names the branch.
    pub port_is_reused: bool,
}

impl EndpointRow {
    pub fn key(&self) -> ComputeKey {
        ComputeKey { tenant: self.tenant.name.clone(), endpoint: self.name.clone() }
    }

    /// Whether it is a replica that reads from before its branch's history.
    pub fn has_lapsed(&self, compute: &ComputeStatus) -> bool {
        compute.reads_at().is_some_and(|lsn| lsn < self.branch.start.lsn)
    }

    /// `None` for a reader, which shows other data than the rest of its branch.
    pub fn followed_branch(&self) -> Option<BranchId> {
        self.at.is_none().then_some(self.branch.id)
    }
}

fn read(row: &Row) -> anyhow::Result<EndpointRow> {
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
    })
}

impl Store {
    fn endpoints_where(&self, rest: &str, values: impl Params) -> anyhow::Result<Vec<EndpointRow>> {
        let query = format!(
            "SELECT {}, {}, e.name, e.role, e.agent, e.port, e.settings, e.should_run, e.stop_cause,
                    e.at, e.managed, e.delayed_from, e.port_is_reused
             FROM endpoints e CROSS JOIN tenants t ON t.name = e.tenant
             CROSS JOIN branches b ON b.id = e.branch WHERE {rest}",
            tenants::COLUMNS,
            branches::COLUMNS
        );
        self.select(&query, values, read)
    }

    /// Of one tenant, or of all.
    pub fn endpoints(&self, tenant: Option<&Name>) -> anyhow::Result<Vec<EndpointRow>> {
        match tenant {
            Some(tenant) => self.endpoints_in(tenant, Window::ALL),
            None => self.endpoints_where("true ORDER BY e.tenant, e.name", []),
        }
    }

    pub fn endpoints_in(&self, tenant: &Name, window: Window) -> anyhow::Result<Vec<EndpointRow>> {
        let values = params![tenant.as_str(), window.after, window.count];
        self.endpoints_where("e.tenant = ? AND e.name > ? ORDER BY e.name LIMIT ?", values)
    }

    pub fn endpoints_on(&self, branch: BranchId) -> anyhow::Result<Vec<EndpointRow>> {
        self.endpoints_where("e.branch = ? ORDER BY e.name", [branch.to_string()])
    }

    pub fn endpoint(&self, key: &ComputeKey) -> anyhow::Result<Option<EndpointRow>> {
        let values = [key.tenant.as_str(), key.endpoint.as_str()];
        Ok(self.endpoints_where("e.tenant = ? AND e.name = ?", values)?.pop())
    }

    /// The primary that should be running on the branch.
    pub fn primary_of(&self, branch: BranchId) -> anyhow::Result<Option<Name>> {
        let query =
            "SELECT name FROM endpoints WHERE branch = ? AND role = 'primary' AND should_run";
        Ok(self.select(query, [branch.to_string()], |row| parsed(row, 0))?.pop())
    }

    pub fn port_is_assigned(&self, port: u16) -> anyhow::Result<bool> {
        Ok(!self.select("SELECT 1 FROM endpoints WHERE port = ?", [port], |_| Ok(()))?.is_empty())
    }

    /// Every port that an endpoint has had, with the branch that they all followed, if they did.
    pub fn used_ports(&self) -> anyhow::Result<HashMap<u16, Option<BranchId>>> {
        let read = |row: &Row| Ok((row.get(0)?, optional(row, 1)?));
        Ok(self.select("SELECT port, branch FROM used_ports", [], read)?.into_iter().collect())
    }

    pub fn save_endpoint(&self, endpoint: &EndpointRow) -> anyhow::Result<()> {
        self.save_endpoints(std::slice::from_ref(endpoint))
    }

    /// In this order, and all or none.
    pub fn save_endpoints(&self, endpoints: &[EndpointRow]) -> anyhow::Result<()> {
        let statement = "
            INSERT INTO endpoints VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11, ?12, ?13)
            ON CONFLICT (tenant, name) DO UPDATE SET role = ?4, agent = ?5, port = ?6, settings = ?7,
                should_run = ?8, stop_cause = ?9, at = ?10, managed = ?11, delayed_from = ?12,
                port_is_reused = ?13";
        let note_port = "INSERT INTO used_ports VALUES (?1, ?2)
                         ON CONFLICT DO UPDATE SET branch = NULL WHERE branch IS NOT ?2";
        self.transaction(|db| {
            for endpoint in endpoints {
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
                ];
                db.execute(statement, values)?;
                let branch = endpoint.followed_branch().map(|id| id.to_string());
                db.execute(note_port, params![endpoint.port, branch])?;
            }
            Ok(())
        })
    }

    pub fn remove_endpoint(&self, key: &ComputeKey) -> anyhow::Result<()> {
        let statement = "DELETE FROM endpoints WHERE tenant = ? AND name = ?";
        self.change(statement, [key.tenant.as_str(), key.endpoint.as_str()])
    }
}
