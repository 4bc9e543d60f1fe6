//! The logins to the stock primaries that branches follow, which are stored encrypted.

use anyhow::{Context, Result};
use flint_proto::BranchId;
use rusqlite::Transaction;
use serde_json::to_string;

use super::Store;
use crate::model::{BranchRow, SourceLogin};

impl Store {
    pub(super) fn insert_source(
        &self,
        db: &Transaction,
        branch: &BranchRow,
        login: &SourceLogin,
    ) -> Result<()> {
        let id = branch.id.to_string();
        db.execute(
            "UPDATE branches SET source = ? WHERE id = ?",
            [&to_string(&branch.source)?, &id],
        )?;
        let sealed = self.keys.seal(&id, &to_string(login)?)?;
        Ok(db.execute("INSERT INTO source_logins VALUES (?, ?)", [id, sealed]).map(drop)?)
    }

    pub fn source_login(&self, branch: BranchId) -> Result<SourceLogin> {
        let (id, query) = (branch.to_string(), "SELECT sealed FROM source_logins WHERE branch = ?");
        let sealed: Option<String> = self.select(query, [&id], |row| Ok(row.get(0)?))?.pop();
        let opened = sealed.and_then(|it| self.keys.open(&id, &it));
        Ok(serde_json::from_str(&opened.context("no key decrypts the login to the source")?.0)?)
    }

    pub fn remove_source(&self, branch: BranchId) -> Result<()> {
        self.transaction(|db| {
            let id = [branch.to_string()];
            db.execute("UPDATE branches SET source = NULL WHERE id = ?", id.clone())?;
            Ok(db.execute("DELETE FROM source_logins WHERE branch = ?", id).map(drop)?)
        })
    }
}
