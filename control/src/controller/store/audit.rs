//! The audit log: one row for each request that changes something, or tries to.

use anyhow::{Context, Result};
use chrono::{DateTime, TimeDelta};
use flint_control::api::AuditEntry;
use flint_proto::TenantId;
use flint_proto::agent_api::Name;
use rusqlite::{Row, params};

use super::{Store, optional};

/// Each token keeps this many entries about each tenant, and as many again of refused requests. So
/// no token can push out another's entries.
const ENTRIES_KEPT: u32 = 1000;
const AGE_MAX: TimeDelta = TimeDelta::days(90);

fn read(row: &Row) -> Result<AuditEntry> {
    Ok(AuditEntry {
        id: row.get(0)?,
        time: DateTime::from_timestamp_micros(row.get(1)?).context("a time is out of range")?,
        token: optional(row, 2)?,
        tenant: optional(row, 3)?,
        method: row.get(4)?,
        path: row.get(5)?,
        status: row.get(6)?,
    })
}

impl Store {
    /// Records a request before it runs, so that no crash leaves a change without its entry.
    /// Returns the entry's id.
    pub fn begin_audit_entry(&self, entry: &AuditEntry) -> Result<u64> {
        let [token, tenant] = [&entry.token, &entry.tenant].map(|it| it.as_ref().map(Name::as_str));
        let (time, oldest) =
            (entry.time.timestamp_micros(), (entry.time - AGE_MAX).timestamp_micros());
        let expire = "DELETE FROM audit WHERE id < (SELECT id FROM audit WHERE time >= ? ORDER BY id LIMIT 1)";
        let insert = "INSERT INTO audit VALUES
                      (NULL, ?1, ?2, ?3, (SELECT id FROM tenants WHERE name = ?3), ?4, ?5, NULL)";
        self.without_sync(|db| {
            db.execute(insert, params![time, token, tenant, entry.method, entry.path])?;
            let id = db.last_insert_rowid();
            db.execute(expire, [oldest])?;
            Ok(id as u64)
        })
    }

    pub fn end_audit_entry(&self, entry: &AuditEntry) -> Result<()> {
        let [token, tenant] = [&entry.token, &entry.tenant].map(|it| it.as_ref().map(Name::as_str));
        let update = "UPDATE audit SET status = ?, tenant_id =
                      coalesce(tenant_id, (SELECT id FROM tenants WHERE name = tenant)) WHERE id = ?";
        let prune = "DELETE FROM audit WHERE id IN (
                     SELECT id FROM audit WHERE tenant IS ? AND token IS ?
                     AND coalesce(status >= 400, false) = (? >= 400) ORDER BY id DESC LIMIT -1 OFFSET ?)";
        self.without_sync(|db| {
            db.execute(update, params![entry.status, entry.id])?;
            Ok(db.execute(prune, params![tenant, token, entry.status, ENTRIES_KEPT]).map(drop)?)
        })
    }

    /// Up to `count` entries before the one with the id `before`, newest first.
    pub fn audit(
        &self,
        tenant: Option<TenantId>,
        before: i64,
        count: u32,
    ) -> Result<Vec<AuditEntry>> {
        let query = "SELECT id, time, token, tenant, method, path, status FROM audit
                     WHERE (?1 IS NULL OR tenant_id = ?1) AND id < ?2 ORDER BY id DESC LIMIT ?3";
        self.select(query, params![tenant.map(|id| id.to_string()), before, count], read)
    }
}

#[cfg(test)]
mod tests {
    use chrono::Utc;

    use super::*;

    #[test]
    fn a_token_pushes_out_only_its_own_entries_and_old_ones_go() {
        let dir = tempfile::tempdir().unwrap();
        let store = Store::for_test(dir.path());
        let add = |token: &str, status, age_days| {
            let mut entry = AuditEntry {
                id: 0,
                time: Utc::now() - TimeDelta::days(age_days),
                token: token.parse().ok(),
                tenant: "t".parse().ok(),
                method: "PUT".into(),
                path: token.into(),
                status: Some(status),
            };
            entry.id = store.begin_audit_entry(&entry).unwrap();
            store.end_audit_entry(&entry).unwrap();
        };
        add("old", 200, 91);
        add("quiet", 403, 89);
        add("noisy", 200, 0);
        (0..ENTRIES_KEPT + 5).for_each(|_| add("noisy", 403, 0));
        let all = store.audit(None, i64::MAX, u32::MAX).unwrap();
        let oldest: Vec<_> = all.iter().rev().take(2).map(|it| (&*it.path, it.status)).collect();
        assert_eq!(oldest, [("quiet", Some(403)), ("noisy", Some(200))]);
        assert_eq!(all.len() as u32, ENTRIES_KEPT + 2);
    }
}
