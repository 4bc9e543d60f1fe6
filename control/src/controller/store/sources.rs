//! The stock primaries that branches follow, and the encrypted logins to them.

use anyhow::{Context, Result};
use flint_proto::BranchId;
use rusqlite::params;
use serde_json::to_string;

use super::{Store, parsed};
use crate::model::{Source, SourceLogin};

impl Store {
    /// Does nothing to a branch that follows no more.
    pub fn change_source(&self, branch: BranchId, source: Option<&Source>) -> Result<()> {
        let values = params![source.map(to_string).transpose()?, branch.to_string()];
        self.change("UPDATE branches SET source = ? WHERE id = ? AND source NOTNULL", values)
    }

    pub fn add_source_login(&self, branch: BranchId, login: &SourceLogin) -> Result<()> {
        let id = branch.to_string();
        let sealed = self.keys.seal(&id, &to_string(login)?)?;
        self.change("INSERT INTO source_logins VALUES (?, ?)", [id, sealed])
    }

    pub fn source_login(&self, branch: BranchId) -> Result<SourceLogin> {
        let (id, query) = (branch.to_string(), "SELECT sealed FROM source_logins WHERE branch = ?");
        let sealed: Option<String> = self.select(query, [&id], |row| Ok(row.get(0)?))?.pop();
        let sealed = sealed.context("its slot was removed when the tenant was deleted")?;
        let opened = self.keys.open(&id, &sealed);
        Ok(serde_json::from_str(&opened.context("no key decrypts the login to the source")?.0)?)
    }

    /// The branches that may have a slot on a source which they do not follow. That of a deleted
    /// tenant stays a follower, so that after an undeletion no promotion takes it for complete.
    pub fn unused_source_logins(&self) -> Result<Vec<BranchId>> {
        let query = "SELECT branch FROM source_logins WHERE NOT EXISTS
                     (SELECT 1 FROM branches b JOIN tenants t ON t.name = b.tenant
                      WHERE b.id = branch AND b.source NOTNULL AND t.deletion ISNULL)";
        self.select(query, [], |row| parsed(row, 0))
    }

    pub fn remove_source_login(&self, branch: BranchId) -> Result<()> {
        self.change("DELETE FROM source_logins WHERE branch = ?", [branch.to_string()])
    }
}
