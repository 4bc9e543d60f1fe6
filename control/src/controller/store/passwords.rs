//! The superuser's passwords of each branch, which are stored encrypted.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use flint_pg::Lsn;
use flint_proto::BranchId;
use flint_service::metrics::Scrape;
use flint_service::{ApiResult, Token};
use rusqlite::{Connection, Row, params};

use super::{Store, branches, parsed, select};
use crate::model::{OwnPassword, branch_is_gone};

/// The mark that the migration puts on the passwords that it finds.
const CLEAR: &str = "clear:";
/// The table `done` has this while an older backup may have passwords in the clear.
pub(super) const CLEAR_BACKUPS: &str = "backups in the clear";

/// An LSN as text that sorts as the LSNs do.
pub(super) fn sortable(lsn: Lsn) -> String {
    format!("{:016X}", lsn.get())
}

fn set_own(db: &Connection, branch: BranchId, own: &OwnPassword) -> Result<()> {
    let values = [serde_json::to_string(own)?, branch.to_string()];
    Ok(db.execute("UPDATE branches SET own_password = ? WHERE id = ?", values).map(drop)?)
}

fn own(db: &Connection, branch: BranchId) -> Result<Option<OwnPassword>> {
    Ok(branches::load(db, "b.id = ?", [branch.to_string()])?.pop().and_then(|it| it.own_password))
}

impl Store {
    /// The superuser's password as of an LSN, or else now.
    pub fn password(&self, branch: BranchId, at: Option<Lsn>) -> ApiResult<String> {
        self.with(|db| self.read_password(db, branch, at))?.ok_or_else(branch_is_gone)
    }

    /// A compute that checks logins against the branch's own password gets `verifier` for that.
    pub fn add_password(
        &self,
        branch: BranchId,
        since: Lsn,
        password: &str,
        verifier: String,
    ) -> Result<()> {
        self.transaction(|db| {
            self.write_password(db, branch, since, password)?;
            own(db, branch)?
                .map_or(Ok(()), |old| set_own(db, branch, &OwnPassword { verifier, ..old }))
        })
    }

    pub fn set_own_password(&self, branch: BranchId, own: &OwnPassword) -> Result<()> {
        self.with(|db| set_own(db, branch, own))
    }

    /// Removes the passwords that were replaced by `oldest`, and returns how many are left.
    pub fn prune_passwords(&self, branch: BranchId, oldest: Lsn) -> Result<u32> {
        let prune = "DELETE FROM passwords WHERE branch = ?1 AND since > ?2 AND since <
                     (SELECT max(since) FROM passwords WHERE branch = ?1 AND since <= ?3)";
        self.change(prune, [branch.to_string(), sortable(Lsn::ZERO), sortable(oldest)])?;
        self.count("SELECT count(*) FROM passwords WHERE branch = ?", [branch.to_string()])
    }

    /// Called when a branch has lost all its WAL after `end`.
    pub fn forget_passwords_after(&self, branch: BranchId, end: Lsn) -> Result<()> {
        self.transaction(|db| {
            let values = [branch.to_string(), sortable(end)];
            let lost =
                db.execute("DELETE FROM passwords WHERE branch = ? AND since > ?", values)?;
            let Some(mut own) = own(db, branch)? else { return Ok(()) };
            if let Some(password) = self.read_password(db, branch, None)?.filter(|_| lost > 0) {
                own.verifier = OwnPassword::new(&password).verifier;
            }
            own.stored_at = own.stored_at.filter(|lsn| *lsn <= end);
            set_own(db, branch, &own)
        })
    }

    pub(super) fn write_password(
        &self,
        db: &Connection,
        branch: BranchId,
        since: Lsn,
        password: &str,
    ) -> Result<()> {
        let (id, statement) =
            (branch.to_string(), "INSERT OR REPLACE INTO passwords VALUES (?, ?, ?)");
        db.execute(statement, params![id, sortable(since), self.keys.seal(&id, password)?])?;
        Ok(())
    }

    fn read_password(
        &self,
        db: &Connection,
        id: BranchId,
        at: Option<Lsn>,
    ) -> Result<Option<String>> {
        let query = "SELECT sealed FROM passwords WHERE branch = ? AND since <= ? ORDER BY since DESC LIMIT 1";
        let values = [id.to_string(), sortable(at.unwrap_or(Lsn::MAX))];
        let sealed: Option<String> = select(db, query, values, |row| Ok(row.get(0)?))?.pop();
        let open =
            |it: String| self.keys.open(&id.to_string(), &it).context("a password is damaged");
        Ok(sealed.map(open).transpose()?.map(|(password, _)| password))
    }

    /// Encrypts every password anew, if the files of the keys have changed. That is complete once
    /// `saved` says that the next leader would have it too.
    pub async fn follow_keys(&self, saved: impl Future<Output = ApiResult<()>>) -> Result<()> {
        if self.keys.follow() {
            self.reseal_passwords(false)?;
            self.reseal_role_passwords()?;
            saved.await?;
            self.keys.forget_former();
        }
        Ok(())
    }

    pub fn measure_keys(&self, scrape: &mut Scrape) {
        self.keys.measure(scrape);
    }

    /// Encrypts every password with the present keys. With `may_replace`, a branch with a password
    /// that no key opens gets a new one, which its computes then check logins against.
    pub(super) fn reseal_passwords(&self, may_replace: bool) -> Result<()> {
        let lost = self.transaction(|db| {
            // No copy that an old key opens may stay in a free part of the file.
            db.pragma_update(None, "secure_delete", true)?;
            let read = |row: &Row| Ok((parsed(row, 0)?, row.get(1)?, row.get(2)?));
            let all: Vec<(BranchId, String, String)> =
                select(db, "SELECT * FROM passwords", [], read)?;
            let mut lost = BTreeSet::new();
            for (branch, since, sealed) in all {
                let clear = sealed.strip_prefix(CLEAR).map(|it| (it.to_owned(), false));
                match clear.or_else(|| self.keys.open(&branch.to_string(), &sealed)) {
                    Some((_, true)) => {}
                    Some((password, false)) => {
                        let since = Lsn::new(u64::from_str_radix(&since, 16)?);
                        self.write_password(db, branch, since, &password)?;
                    }
                    None => drop(lost.insert(branch)),
                }
            }
            anyhow::ensure!(
                may_replace || lost.is_empty(),
                "neither the password key nor the storage token decrypts its passwords; put one of \
                 them back, or remove the database to restore it with new superuser passwords"
            );
            for &branch in &lost {
                let password = Token::random().expose();
                db.execute("DELETE FROM passwords WHERE branch = ?", [branch.to_string()])?;
                self.write_password(db, branch, Lsn::ZERO, &password)?;
                set_own(db, branch, &OwnPassword::new(&password))?;
            }
            Ok(lost)
        })?;
        for branch in lost {
            let Some(row) = self.branch_by_id(branch)? else { continue };
            tracing::info!(
                "branch {} of tenant {} has a new superuser password, because neither the password \
                 key nor the storage token decrypts its old one",
                row.name,
                row.tenant
            );
        }
        Ok(())
    }

    pub(super) fn wipe_clear_passwords(&self) -> Result<()> {
        if self.is_done(CLEAR_BACKUPS)? {
            // The old values are still in free parts of the file and in its WAL.
            self.with(|db| Ok(db.execute_batch("VACUUM; PRAGMA wal_checkpoint(TRUNCATE)")?))?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::super::Keys;
    use super::*;
    use crate::model::samples::{at, root_branch, tenant};

    #[test]
    fn either_key_keeps_a_password_and_without_both_it_is_replaced() {
        let (dir, branch) = (tempfile::tempdir().unwrap(), root_branch());
        let open = |secrets: [&str; 2]| {
            let keys = Keys::new(&secrets.map(|it| Token::new(it).unwrap()).each_ref());
            let path = dir.path().join("controller.db");
            let is_refused = Store::open(&path, &keys).is_err();
            assert_eq!(is_refused, secrets == ["e", "f"]);
            Store::open_restored(&path, &keys).unwrap()
        };
        let state = |store: Store| {
            let own = store.branch_by_id(branch.id).unwrap().unwrap().own_password;
            (store.password(branch.id, None).unwrap() == "secret", own.map(|it| it.stored_at))
        };
        open(["a", "b"]).add_tenant(&tenant(), &branch, "secret").unwrap();
        assert_eq!([state(open(["a", "c"])), state(open(["d", "c"]))], [(true, None); 2]);
        assert_eq!(state(open(["e", "f"])), (false, Some(None)));
    }

    #[test]
    fn a_branch_that_loses_wal_stores_its_earlier_password_again() {
        let (dir, branch) = (tempfile::tempdir().unwrap(), root_branch());
        let store = Store::for_test(dir.path());
        store.add_tenant(&tenant(), &branch, "first").unwrap();
        let stored = OwnPassword { verifier: "first".into(), stored_at: Some(at(5)) };
        store.set_own_password(branch.id, &stored).unwrap();
        for segment in [6, 7, 8] {
            store.add_password(branch.id, at(segment), &segment.to_string(), "new".into()).unwrap();
        }
        assert_eq!(store.prune_passwords(branch.id, at(7) + 1).unwrap(), 3);
        assert_eq!(store.password(branch.id, Some(at(7) + 1)).unwrap(), "7");

        store.forget_passwords_after(branch.id, at(4)).unwrap();
        let own = store.branch_by_id(branch.id).unwrap().unwrap().own_password.unwrap();
        assert!(own.stored_at.is_none() && own.verifier.starts_with("SCRAM"));
        assert_eq!(store.password(branch.id, None).unwrap(), "first");
    }
}
