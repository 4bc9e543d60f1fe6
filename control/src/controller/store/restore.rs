//! Making a database that has come from the object store fit for use.

use anyhow::Result;
use flint_proto::agent_api::Name;

use super::{Store, branches};
use crate::model::{EndpointRow, Stage, UNDELETE_SECONDS_DEFAULT};

impl Store {
    /// Moves the endpoints of agents that this Flint no longer has to those in the settings.
    pub fn adapt(&self, agents: &[Name]) -> Result<()> {
        // Where the settings list nodes, they replace those of the backup. Any others register again.
        let mark = "UPDATE nodes SET node = json_set(node, '$.in_settings', json('true'))
                    WHERE node ->> 'role' != 'agent'";
        self.change(mark, [])?;
        let (mut rows, nodes) = (self.all_endpoints()?, self.nodes()?);
        rows.retain(|row| {
            !agents.contains(&row.agent)
                && nodes.iter().all(|it| it.name != row.agent || it.in_settings)
        });
        let moved = rows.into_iter().zip(agents.iter().cycle().cloned());
        self.save_endpoints(&Vec::from_iter(moved.map(|(row, agent)| EndpointRow { agent, ..row })))
    }

    /// A lone controller does not wait for the log, so its last changes may be missing.
    /// `with_wal` has the ids of the branches whose WAL is in the object store, in order.
    pub fn allow_for_lost_changes(&self, with_wal: &[String]) -> Result<()> {
        // A tenant that was being made may have been finished since, and must not be purged.
        self.change("DELETE FROM discarded", [])?;
        // A tenant may have been undeleted since, so it gets another day before it is purged.
        let extend = "UPDATE tenants SET deletion = json_set(deletion, '$.until',
                      max(deletion ->> 'until', ? + ?)) WHERE deletion ->> 'until' > deletion ->> 'at'";
        let time = i64::from(UNDELETE_SECONDS_DEFAULT) * 1_000_000;
        self.change(extend, [chrono::Utc::now().timestamp_micros(), time])?;
        // A branch that has been woken since must not be begun a second time.
        for branch in self.with(|db| branches::load(db, "b.stage < ?", [Stage::Awake as u8]))? {
            if with_wal.binary_search(&branch.id.to_string()).is_ok() {
                self.raise_stage(branch.id, Stage::Awake)?;
                let beside_base = "INSERT OR IGNORE INTO wal_homes
                    SELECT ?, json_object('group', home ->> 'group', 'serial', 0) FROM wal_homes WHERE branch = ?";
                self.change(
                    beside_base,
                    [Some(branch.id), branch.base].map(|it| it.map(|id| id.to_string())),
                )?;
            }
        }
        Ok(())
    }
}
