//! The rows of events.
//!
//! An event's id is the time at which it was recorded, in microseconds, or else one more than the
//! last id. A counter would tell a tenant how many events the others have.

use anyhow::Result;
use chrono::{DateTime, TimeDelta, Utc};
use flint_control::branch_name::BranchName;
use flint_control::events::{Event, EventKind};
use flint_control::point::time_of;
use flint_proto::agent_api::Name;
use rusqlite::{Row, params};

use super::{Store, optional};
use crate::model::{Access, Subject};

/// Each tenant keeps this many events of each kind, so that no kind can push out another.
const KEPT_OF_A_KIND: u32 = 100;
const KEPT_OF_NODES: u32 = 1000;
const AGE_MAX: TimeDelta = TimeDelta::days(30);
const MESSAGE_CHARS_MAX: usize = 800;

fn read(row: &Row) -> Result<Event> {
    Ok(Event {
        id: row.get(0)?,
        time: time_of(row.get(1)?),
        tenant: optional(row, 2)?,
        branch: optional(row, 3)?,
        endpoint: optional(row, 4)?,
        kind: serde_json::from_value(row.get::<_, String>(5)?.into())?,
        message: row.get(6)?,
    })
}

fn oldest_id(now: DateTime<Utc>) -> i64 {
    (now - AGE_MAX).timestamp_micros()
}

impl Store {
    /// Does nothing if the tenant is gone, or if it has this event at this `time` already.
    pub fn add_event(
        &self,
        Subject { tenant, branch, endpoint }: Subject,
        (kind, message): (EventKind, &str),
        (time, now): (DateTime<Utc>, DateTime<Utc>),
    ) -> Result<()> {
        let insert = "INSERT INTO events
                      SELECT max(?1, coalesce((SELECT max(id) + 1 FROM events), 0)), ?2, owner, ?4, ?5, ?6, ?7
                      FROM (SELECT name AS owner FROM tenants WHERE id = ?3 UNION ALL SELECT NULL WHERE ?3 ISNULL)
                      WHERE NOT EXISTS (SELECT 1 FROM events WHERE tenant IS owner AND kind = ?6
                                        AND time = ?2 AND endpoint IS ?5 AND message = ?7)";
        let prune = "DELETE FROM events WHERE id IN (
                     SELECT id FROM events WHERE tenant IS (SELECT name FROM tenants WHERE id = ?1)
                     AND kind = ?2 ORDER BY id DESC LIMIT -1 OFFSET ?3)";
        // The caller may be a wake, so it takes only a few of those that a long silence has left.
        let expire = "DELETE FROM events WHERE id IN (SELECT id FROM events WHERE id < ? LIMIT 16)";
        let kept = if tenant.is_some() { KEPT_OF_A_KIND } else { KEPT_OF_NODES };
        let (tenant, kind) = (tenant.map(|id| id.to_string()), kind.to_string());
        let (branch, endpoint) = (branch.map(BranchName::as_str), endpoint.map(Name::as_str));
        let message = String::from_iter(message.chars().take(MESSAGE_CHARS_MAX));
        let [id, time] = [now, time].map(|it| it.timestamp_micros());
        self.without_sync(|db| {
            let transaction = db.unchecked_transaction()?;
            let values = params![id, time, tenant, branch, endpoint, kind, message];
            if db.prepare_cached(insert)?.execute(values)? > 0 {
                db.prepare_cached(prune)?.execute(params![tenant, kind, kept])?;
                db.prepare_cached(expire)?.execute([oldest_id(now)])?;
            }
            Ok(transaction.commit()?)
        })
    }

    /// Up to `count` events before the one with the id `before`, newest first.
    pub fn events(
        &self,
        access: &Access,
        (tenant, branch): (Option<&Name>, Option<&BranchName>),
        before: i64,
        count: u32,
    ) -> Result<Vec<Event>> {
        // A test for null in the query would keep SQLite from using the index.
        let of_tenant = if tenant.is_some() { "tenant = ?1" } else { "?1 ISNULL" };
        let query = format!(
            "SELECT e.id, time, coalesce(deletion ->> 'name', tenant), branch, endpoint, kind, message
             FROM events e LEFT JOIN tenants t ON t.name = tenant WHERE {of_tenant} AND (?2 ISNULL OR branch = ?2)
             AND (?3 ISNULL OR branch GLOB ?3) AND e.id BETWEEN ?4 AND ?5 - 1 ORDER BY e.id DESC LIMIT ?6"
        );
        let (tenant, branch) = (tenant.map(Name::as_str), branch.map(BranchName::as_str));
        let pattern = access.branches.as_ref().map(|it| it.as_str());
        let values = params![tenant, branch, pattern, oldest_id(Utc::now()), before, count];
        self.select(&query, values, read)
    }

    pub fn last_event(&self, tenant: &Name, kind: EventKind) -> Result<Option<Event>> {
        let query = "SELECT * FROM events WHERE tenant = ? AND kind = ? ORDER BY id DESC LIMIT 1";
        Ok(self.select(query, [tenant.as_str(), &kind.to_string()], read)?.pop())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::ADMIN;
    use crate::model::samples::{root_branch, tenant};

    #[test]
    fn events_go_by_kind_by_age_and_with_their_tenant() {
        let dir = tempfile::tempdir().unwrap();
        let (store, main, start) = (Store::for_test(dir.path()), root_branch(), Utc::now());
        store.add_tenant(&tenant(), &main, "password").unwrap();
        let changes = store.changes();
        let add = |subject, kind, message: &str, age_days| {
            let time = start - TimeDelta::days(age_days);
            store.add_event(subject, (kind, message), (time, time)).unwrap();
        };
        let oldest = || {
            let all = store.events(&ADMIN, (None, None), i64::MAX, u32::MAX).unwrap();
            assert_eq!(store.count("SELECT count(*) FROM events", []).unwrap(), all.len() as u32);
            (all.len() as u32, Vec::from_iter(all.into_iter().rev().take(3).map(|it| it.message)))
        };
        add(Subject::from(&main), EventKind::Failover, "expired", 31);
        add(Subject::NODE, EventKind::Node, "node", 29);
        (0..2).for_each(|_| add(Subject::from(&main), EventKind::Failover, "rare", 29));
        for number in 0..KEPT_OF_A_KIND + 5 {
            add(Subject::from(&main), EventKind::Wake, &number.to_string(), 0);
        }
        assert_eq!(oldest(), (KEPT_OF_A_KIND + 2, ["node", "rare", "5"].map(String::from).into()));
        assert!(!changes.has_changed().unwrap(), "no answer waits for an event to be in the log");

        store.remove_tenant(&main.tenant).unwrap();
        add(Subject::from(&main), EventKind::Wake, "late", 0);
        assert_eq!(oldest(), (1, vec!["node".to_owned()]));
    }
}
