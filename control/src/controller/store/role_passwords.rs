//! The passwords that the API has set for other roles than the superuser. They are kept, encrypted,
//! only to be put in URLs.

use anyhow::Result;
use flint_proto::BranchId;
use rusqlite::{Row, params};

use super::{Store, select};

/// Beyond this many on a branch, the one that was set longest ago is forgotten.
const ROLES_MAX: u32 = 1000;

impl Store {
    pub fn role_password(&self, branch: BranchId, role: &str) -> Result<Option<String>> {
        let (id, query) =
            (branch.to_string(), "SELECT sealed FROM role_passwords WHERE branch = ? AND role = ?");
        let sealed: Option<String> = self.select(query, [&id, role], |row| Ok(row.get(0)?))?.pop();
        Ok(sealed.and_then(|it| self.keys.open(&id, &it)).map(|(password, _)| password))
    }

    pub fn set_role_password(&self, branch: BranchId, role: &str, password: &str) -> Result<()> {
        let (id, set) =
            (branch.to_string(), "INSERT OR REPLACE INTO role_passwords VALUES (?, ?, ?)");
        let prune = "DELETE FROM role_passwords WHERE rowid IN
                     (SELECT rowid FROM role_passwords WHERE branch = ? ORDER BY rowid DESC LIMIT -1 OFFSET ?)";
        self.transaction(|db| {
            db.execute(set, [&id, role, &self.keys.seal(&id, password)?])?;
            Ok(db.execute(prune, params![id, ROLES_MAX]).map(drop)?)
        })
    }

    /// Encrypts these and the logins to sources with the present keys, if any key opens them.
    pub(super) fn reseal_role_passwords(&self) -> Result<()> {
        self.transaction(|db| {
            for table in ["role_passwords", "source_logins"] {
                let read = |row: &Row| Ok((row.get(0)?, row.get(1)?, row.get(2)?));
                let all: Vec<(i64, String, String)> =
                    select(db, &format!("SELECT rowid, branch, sealed FROM {table}"), [], read)?;
                for (row, branch, sealed) in all {
                    if let Some((password, false)) = self.keys.open(&branch, &sealed) {
                        let values = params![self.keys.seal(&branch, &password)?, row];
                        db.execute(
                            &format!("UPDATE {table} SET sealed = ? WHERE rowid = ?"),
                            values,
                        )?;
                    }
                }
            }
            Ok(())
        })
    }
}
