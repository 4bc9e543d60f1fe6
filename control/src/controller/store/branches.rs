//! The rows of branches.

use anyhow::{Context, Result};
use chrono::{DateTime, Utc};
use flint_control::api::Replicas;
use flint_control::branch_name::BranchName;
use flint_control::point::time_of;
use flint_pg::Lsn;
use flint_proto::agent_api::Name;
use flint_proto::pageserver_api::Position;
use flint_proto::settings::BranchSettings;
use flint_proto::{BranchId, TenantId};
use flint_service::{ApiError, ApiResult};
use rusqlite::{Connection, Params, Row, Transaction, params};
use serde_json::to_string;

use super::{Store, Window, accounts, json, optional, parsed, select};
use crate::model::{
    BranchRow, Discarded, Presence, Stage, Writer, branch_is_gone, hidden_name, new_route_key,
};

pub(super) const COLUMNS: &str = "t.name, t.id, b.name, b.id, b.parent, b.base, b.asked_at, b.stage, b.origin, b.start, b.replicas, b.epoch, b.stock_reader_seen, b.settings, b.own_password, b.route_key, b.suspend_after_seconds, b.writer, b.expires_at, b.is_protected, b.line, b.restored, b.replaced, b.presence, b.source";
pub(super) const COLUMN_COUNT: usize = 25;

/// Whether another branch or a reader has pages of branch `b`.
const IS_NEEDED: &str = "(EXISTS (SELECT 1 FROM branches WHERE base = b.id) OR
                          EXISTS (SELECT 1 FROM endpoints WHERE stored_in = b.id))";

pub(super) fn read(row: &Row, first: usize) -> Result<BranchRow> {
    let stages = [Stage::Dormant, Stage::Waking, Stage::Awake];
    let presences = [Presence::Listed, Presence::Pending, Presence::Deleted];
    Ok(BranchRow {
        tenant: parsed(row, first)?,
        tenant_id: parsed(row, first + 1)?,
        name: parsed(row, first + 2)?,
        id: parsed(row, first + 3)?,
        parent: optional(row, first + 4)?,
        base: optional(row, first + 5)?,
        asked_at: row.get(first + 6)?,
        stage: *stages.get(row.get::<_, usize>(first + 7)?).context("a stage is unknown")?,
        origin: json(row, first + 8)?,
        start: json(row, first + 9)?,
        replicas: json(row, first + 10)?,
        epoch: row.get(first + 11)?,
        stock_reader_seen: row.get(first + 12)?,
        settings: json(row, first + 13)?,
        own_password: json(row, first + 14)?,
        route_key: row.get(first + 15)?,
        suspend_after_seconds: row.get(first + 16)?,
        writer: json(row, first + 17)?,
        expires_at: row.get::<_, Option<i64>>(first + 18)?.map(time_of),
        is_protected: row.get(first + 19)?,
        line: parsed(row, first + 20)?,
        restored: json(row, first + 21)?,
        replaced: json(row, first + 22)?,
        presence: *presences
            .get(row.get::<_, usize>(first + 23)?)
            .context("a presence is unknown")?,
        source: json(row, first + 24)?,
    })
}

pub(super) fn remove(db: &Transaction, condition: &str, value: &str) -> Result<()> {
    let discard = format!(
        "INSERT INTO discarded SELECT b.id, t.id, b.base IS NULL
         FROM branches b JOIN tenants t ON t.name = b.tenant
         WHERE b.stage > 0 AND {condition} ORDER BY b.rowid DESC"
    );
    db.execute(&discard, [value])?;
    db.execute(&format!("DELETE FROM branches AS b WHERE {condition}"), [value])?;
    Ok(())
}

pub(super) fn load(db: &Connection, rest: &str, values: impl Params) -> Result<Vec<BranchRow>> {
    let from = "branches b JOIN tenants t ON t.name = b.tenant";
    select(db, &format!("SELECT {COLUMNS} FROM {from} WHERE {rest}"), values, |row| read(row, 0))
}

/// Saves all that a restore passes from one row to another, and all that it sets.
pub(super) fn save_identity(db: &Connection, branch: &BranchRow) -> Result<()> {
    let values = params![
        branch.name.as_str(),
        branch.parent.as_ref().map(BranchName::as_str),
        branch.asked_at,
        json_or_null(&branch.replicas)?,
        to_string(&branch.settings)?,
        json_or_null(&branch.own_password)?,
        branch.route_key,
        branch.suspend_after_seconds,
        json_or_null(&branch.writer)?,
        branch.expires_at.map(|it| it.timestamp_micros()),
        branch.is_protected,
        branch.line.to_string(),
        json_or_null(&branch.restored)?,
        json_or_null(&branch.replaced)?,
        branch.presence as u8,
        branch.id.to_string(),
    ];
    let statement = "UPDATE branches SET (name, parent, asked_at, replicas, settings, own_password, route_key,
                         suspend_after_seconds, writer, expires_at, is_protected, line, restored, replaced, presence)
                     = (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?) WHERE id = ?";
    Ok(db.execute(statement, values).map(drop)?)
}

fn json_or_null(value: &Option<impl serde::Serialize>) -> serde_json::Result<Option<String>> {
    value.as_ref().map(to_string).transpose()
}

impl Store {
    /// All of the tenant's rows, listed or not, the oldest first.
    pub fn stored_branches(&self, tenant: &Name) -> Result<Vec<BranchRow>> {
        self.with(|db| load(db, "b.tenant = ? ORDER BY b.rowid", [tenant.as_str()]))
    }

    /// The row as it is now. The route key tells whether it still stands for the same branch.
    pub fn current_branch(&self, seen: &BranchRow) -> ApiResult<BranchRow> {
        let gone = || ApiError::not_found("the branch has just been deleted or restored");
        self.branch_by_id(seen.id)?
            .filter(|it| (&it.tenant, &it.route_key) == (&seen.tenant, &seen.route_key))
            .ok_or_else(gone)
    }

    pub fn branches(&self, tenant: &Name, window: Window) -> Result<Vec<BranchRow>> {
        let values = params![tenant.as_str(), window.after, window.branches, window.count];
        let rest = "b.tenant = ? AND b.presence = 0 AND b.name > ? AND b.name GLOB ? ORDER BY b.name LIMIT ?";
        self.with(|db| load(db, rest, values))
    }

    pub fn branch(&self, tenant: &Name, name: &BranchName) -> Result<Option<BranchRow>> {
        let values = [tenant.as_str(), name.as_str()];
        Ok(self
            .with(|db| load(db, "b.tenant = ? AND b.name = ? AND b.presence = 0", values))?
            .pop())
    }

    pub fn find_branch(&self, tenant: &Name, name: &BranchName) -> ApiResult<BranchRow> {
        self.find_tenant(tenant)?;
        let missing = || format!("there is no branch \"{name}\" in tenant \"{tenant}\"");
        self.branch(tenant, name)?.ok_or_else(|| ApiError::not_found(missing()))
    }

    pub fn branch_by_id(&self, id: BranchId) -> Result<Option<BranchRow>> {
        Ok(self.with(|db| load(db, "b.id = ?", [id.to_string()]))?.pop())
    }

    /// The branches whose time has come, and which are not protected and have no child but backups.
    /// The rows that are neither listed nor needed follow them.
    pub fn expired_branches(&self, now: DateTime<Utc>) -> Result<Vec<BranchRow>> {
        let due = "b.expires_at <= ? AND NOT b.is_protected AND t.deletion ISNULL AND NOT EXISTS (SELECT 1 FROM branches
                   WHERE tenant = b.tenant AND parent = b.name AND coalesce(replaced ->> 'is_kept', true))";
        let unused = format!("b.presence > 0 AND t.deletion ISNULL AND NOT {IS_NEEDED}");
        self.with(|db| {
            Ok([load(db, due, [now.timestamp_micros()])?, load(db, &unused, [])?].concat())
        })
    }

    pub fn count_branches(&self) -> Result<Vec<(Name, u32)>> {
        let query = "SELECT tenant, count(*) FROM branches b JOIN tenants t ON t.name = b.tenant
                     WHERE t.deletion ISNULL AND presence = 0 GROUP BY tenant";
        self.select(query, [], |row| Ok((parsed(row, 0)?, row.get(1)?)))
    }

    pub fn count_branches_of(&self, tenant: &Name) -> Result<u32> {
        self.count("SELECT count(*) FROM branches WHERE tenant = ?", [tenant.as_str()])
    }

    pub fn add_branch(&self, branch: &BranchRow, password: &str) -> Result<()> {
        self.transaction(|db| self.insert_branch(db, branch, password))
    }

    pub(super) fn insert_branch(
        &self,
        db: &Transaction,
        branch: &BranchRow,
        password: &str,
    ) -> Result<()> {
        let values = params![
            branch.id.to_string(),
            branch.tenant.as_str(),
            branch.name.as_str(),
            branch.base.map(|base| base.to_string()),
            branch.stage as u8,
            to_string(&branch.origin)?,
            branch.source.as_ref().map(to_string).transpose()?,
        ];
        let row = "INSERT INTO branches (id, tenant, name, base, stage, origin, start, source)
                   VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?6, ?7)";
        db.execute(row, values)?;
        save_identity(db, branch)?;
        self.write_password(db, branch.id, Lsn::ZERO, password)
    }

    /// Lists the branch as discarded, or hides it for as long as others have its pages. Returns
    /// false if the branch has an endpoint.
    pub fn remove_branch(&self, branch: &BranchRow) -> Result<bool> {
        self.transaction(|db| {
            let id = branch.id.to_string();
            let is_free = !db.prepare("SELECT 1 FROM endpoints WHERE branch = ?")?.exists([&id])?;
            let is_needed = !load(db, &format!("b.id = ? AND {IS_NEEDED}"), [&id])?.is_empty();
            if is_free && is_needed {
                let hidden = BranchRow {
                    name: hidden_name(),
                    parent: None,
                    replicas: None,
                    route_key: new_route_key(),
                    suspend_after_seconds: None,
                    expires_at: None,
                    presence: Presence::Deleted,
                    ..branch.clone()
                };
                save_identity(db, &hidden)?;
            } else if is_free {
                remove(db, "b.id = ?", &id)?;
                accounts::close(db, &branch.tenant, branch.id)?;
            }
            Ok(is_free)
        })
    }

    /// Its children and its events follow.
    pub fn rename_branch(&self, branch: &BranchRow, to: &BranchName) -> Result<()> {
        self.transaction(|db| {
            db.pragma_update(None, "defer_foreign_keys", true)?;
            for (table, column) in
                [("branches", "name"), ("branches", "parent"), ("events", "branch")]
            {
                let statement =
                    format!("UPDATE {table} SET {column} = ? WHERE tenant = ? AND {column} = ?");
                db.execute(
                    &statement,
                    [to.as_str(), branch.tenant.as_str(), branch.name.as_str()],
                )?;
            }
            Ok(())
        })
    }

    /// Saves the row's expiry and its protection, and whether a backup is kept.
    pub fn save_lifetime(&self, branch: &BranchRow) -> Result<()> {
        let expires_at = branch.expires_at.map(|it| it.timestamp_micros());
        let (replaced, id) = (json_or_null(&branch.replaced)?, branch.id.to_string());
        let statement = "UPDATE branches SET expires_at = ?, is_protected = ?, replaced = ? WHERE id = ? AND route_key = ?";
        self.change(
            statement,
            params![expires_at, branch.is_protected, replaced, id, branch.route_key],
        )
    }

    pub fn raise_stage(&self, id: BranchId, stage: Stage) -> ApiResult<()> {
        let statement = "UPDATE branches SET stage = max(stage, ?) WHERE id = ?";
        let exists = self.changes_a_row(statement, params![stage as u8, id.to_string()])?;
        exists.then_some(()).ok_or_else(branch_is_gone)
    }

    pub fn set_starts(&self, starts: &[(BranchId, Position)]) -> Result<()> {
        self.transaction(|db| {
            for (id, start) in starts {
                let values = [to_string(start)?, id.to_string()];
                db.execute("UPDATE branches SET start = ? WHERE id = ?", values)?;
            }
            Ok(())
        })
    }

    pub fn set_replicas(&self, id: BranchId, replicas: Option<&Replicas>) -> Result<()> {
        let values = params![replicas.map(to_string).transpose()?, id.to_string()];
        self.change("UPDATE branches SET replicas = ? WHERE id = ?", values)
    }

    pub fn set_suspend_after(&self, id: BranchId, seconds: Option<u32>) -> Result<()> {
        let statement = "UPDATE branches SET suspend_after_seconds = ? WHERE id = ?";
        self.change(statement, params![seconds, id.to_string()])
    }

    pub fn set_writer(&self, id: BranchId, writer: &Writer) -> Result<()> {
        self.change(
            "UPDATE branches SET writer = ? WHERE id = ?",
            [to_string(writer)?, id.to_string()],
        )
    }

    /// Does nothing if the branch is gone.
    pub fn update_settings(
        &self,
        id: BranchId,
        change: impl FnOnce(BranchSettings) -> BranchSettings,
    ) -> Result<()> {
        self.transaction(|db| {
            let Some(row) = load(db, "b.id = ?", [id.to_string()])?.pop() else { return Ok(()) };
            let statement = "UPDATE branches SET settings = ?1 WHERE id = ?2 AND settings != ?1";
            db.execute(statement, [to_string(&change(row.settings))?, id.to_string()])?;
            Ok(())
        })
    }

    pub fn set_stock_reader_seen(&self, id: BranchId, time: Option<i64>) -> Result<()> {
        let statement = "UPDATE branches SET stock_reader_seen = ? WHERE id = ?";
        self.change(statement, params![time, id.to_string()])
    }

    pub fn note_epoch(&self, branch: BranchId, epoch: Option<u64>) -> Result<()> {
        let statement = "UPDATE branches SET epoch = ?2 WHERE id = ?1 AND epoch < ?2";
        self.change(statement, params![branch.to_string(), epoch])
    }

    pub fn discarded(&self) -> Result<Vec<Discarded>> {
        self.select("SELECT tenant, branch, is_root FROM discarded ORDER BY rowid", [], |row| {
            Ok(Discarded { tenant: parsed(row, 0)?, branch: parsed(row, 1)?, is_root: row.get(2)? })
        })
    }

    pub fn is_discarded(&self, branch: BranchId) -> Result<bool> {
        self.exists("SELECT 1 FROM discarded WHERE branch = ?", [branch.to_string()])
    }

    pub fn discard_root(&self, tenant: TenantId, branch: BranchId) -> Result<()> {
        let values = [branch.to_string(), tenant.to_string()];
        self.change("INSERT INTO discarded VALUES (?, ?, 1)", values)
    }

    pub fn note_purged(&self, branch: BranchId) -> Result<()> {
        self.transaction(|db| {
            let id = [branch.to_string()];
            db.execute("INSERT OR IGNORE INTO purged SELECT branch, tenant FROM discarded WHERE branch = ?", id.clone())?;
            Ok(db.execute("DELETE FROM discarded WHERE branch = ?", id).map(drop)?)
        })
    }

    /// The branch's tenant, if the branch has been purged.
    pub fn purged(&self, branch: BranchId) -> Result<Option<TenantId>> {
        let query = "SELECT tenant FROM purged WHERE branch = ?";
        Ok(self.select(query, [branch.to_string()], |row| parsed(row, 0))?.pop())
    }
}
