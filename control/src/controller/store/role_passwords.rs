//! The passwords that the API has set for other roles than the superuser. They are kept, encrypted,
//! to be put in URLs, and to keep those URLs working after a restore.

use anyhow::Result;
use flint_pg::Lsn;
use flint_proto::BranchId;
use rusqlite::{Connection, Row, params};

use super::passwords::sortable;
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

    /// The catalog has the password from `since` on, if not earlier.
    pub fn set_role_password(
        &self,
        branch: BranchId,
        role: &str,
        password: &str,
        since: Lsn,
    ) -> Result<()> {
        let (id, set) =
            (branch.to_string(), "INSERT OR REPLACE INTO role_passwords VALUES (?, ?, ?, ?)");
        let prune = "DELETE FROM role_passwords WHERE rowid IN
                     (SELECT rowid FROM role_passwords WHERE branch = ? ORDER BY rowid DESC LIMIT -1 OFFSET ?)";
        self.transaction(|db| {
            db.execute(set, [&id, role, &self.keys.seal(&id, password)?, &sortable(since)])?;
            Ok(db.execute(prune, params![id, ROLES_MAX]).map(drop)?)
        })
    }

    /// The roles and the passwords that a restored branch's catalog may lack.
    pub fn unstored_role_passwords(&self, branch: BranchId) -> Result<Vec<(String, String)>> {
        let id = branch.to_string();
        let query = "SELECT role, sealed FROM role_passwords WHERE branch = ? AND since ISNULL";
        let all: Vec<(String, String)> = self.select(query, [&id], |row| Ok(row.try_into()?))?;
        Ok(all
            .into_iter()
            .filter_map(|(role, it)| Some((role, self.keys.open(&id, &it)?.0)))
            .collect())
    }

    pub fn note_role_passwords_stored(&self, branch: BranchId, since: Lsn) -> Result<()> {
        let statement = "UPDATE role_passwords SET since = ? WHERE branch = ? AND since ISNULL";
        self.change(statement, [sortable(since), branch.to_string()])
    }

    /// A password that was set by `shared_until` is not stored again, since SQL may have replaced it.
    pub(super) fn move_role_passwords(
        &self,
        db: &Connection,
        (from, to): (BranchId, BranchId),
        shared_until: Lsn,
    ) -> Result<()> {
        let [from, to] = [from, to].map(|id| id.to_string());
        let query = "SELECT rowid, sealed FROM role_passwords WHERE branch = ?";
        let all: Vec<(i64, String)> = select(db, query, [&from], |row| Ok(row.try_into()?))?;
        for (row, sealed) in all {
            let Some((password, _)) = self.keys.open(&from, &sealed) else { continue };
            let statement = "UPDATE role_passwords SET branch = ?, sealed = ?, since = iif(since <= ?, since, NULL) WHERE rowid = ?";
            db.execute(
                statement,
                params![to, self.keys.seal(&to, &password)?, sortable(shared_until), row],
            )?;
        }
        Ok(())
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
