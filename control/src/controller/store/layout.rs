//! The rows of nodes, of tenants' placements and of branches' groups.

use anyhow::Result;
use flint_proto::agent_api::Name;
use flint_proto::{BranchId, TenantId};
use rusqlite::Row;
use serde::Serialize;

use super::{Store, json, parsed};
use crate::model::{Layout, NodeRow, Placement, WalHome};

impl Store {
    pub fn layout(&self) -> Result<Layout> {
        let nodes = self.nodes()?.into_iter().map(|row| (row.name.clone(), row));
        let read = |row: &Row| Ok((parsed(row, 0)?, json(row, 1)?));
        let placements = self.select("SELECT * FROM placements", [], read)?.into_iter().collect();
        let read = |row: &Row| Ok((parsed(row, 0)?, json(row, 1)?));
        let homes = self.select("SELECT * FROM wal_homes", [], read)?.into_iter().collect();
        Ok(Layout { nodes: nodes.collect(), placements, homes })
    }

    pub fn nodes(&self) -> Result<Vec<NodeRow>> {
        self.select("SELECT node FROM nodes", [], |row| json(row, 0))
    }

    pub fn set_node(&self, name: &Name, row: Option<&NodeRow>) -> Result<()> {
        self.set_row(["nodes", "name"], name.to_string(), row)
    }

    pub fn set_placement(&self, tenant: TenantId, placement: Option<&Placement>) -> Result<()> {
        self.set_row(["placements", "tenant"], tenant.to_string(), placement)
    }

    pub fn set_wal_home(&self, branch: BranchId, home: Option<&WalHome>) -> Result<()> {
        self.set_row(["wal_homes", "branch"], branch.to_string(), home)
    }

    /// `None` removes the row.
    fn set_row(
        &self,
        [table, column]: [&str; 2],
        key: String,
        value: Option<impl Serialize>,
    ) -> Result<()> {
        match value.map(|it| serde_json::to_string(&it)).transpose()? {
            Some(it) => self.change(&format!("REPLACE INTO {table} VALUES (?, ?)"), [key, it]),
            None => self.change(&format!("DELETE FROM {table} WHERE {column} = ?"), [key]),
        }
    }
}
