//! The rows of controllers.

use anyhow::Result;
use flint_proto::agent_api::Name;
use rusqlite::{Connection, Row, params};

use super::{Store, parsed, select};
use crate::model::ControllerRow;

pub(super) fn load(db: &Connection) -> Result<Vec<ControllerRow>> {
    let read = |row: &Row| {
        let (address, zone, leads) = (row.get(1)?, row.get(2)?, row.get(3)?);
        Ok(ControllerRow { name: parsed(row, 0)?, address, zone, leads })
    };
    select(db, "SELECT name, address, zone, leads FROM controllers ORDER BY name", [], read)
}

impl Store {
    pub fn controllers(&self) -> Result<Vec<ControllerRow>> {
        self.with(|db| load(db))
    }

    /// A row that leads takes that from the others.
    pub fn save_controller(&self, row: &ControllerRow) -> Result<()> {
        let ControllerRow { name, address, zone, leads } = row;
        self.transaction(|db| {
            if !load(db)?.contains(row) {
                db.execute("UPDATE controllers SET leads = 0 WHERE ?", [leads])?;
                let values = params![name.as_str(), address, zone, leads];
                db.execute("INSERT OR REPLACE INTO controllers VALUES (?, ?, ?, ?)", values)?;
            }
            Ok(())
        })
    }

    pub fn remove_controller(&self, name: &Name) -> Result<()> {
        self.change("DELETE FROM controllers WHERE name = ?", [name.as_str()])
    }

    /// A standby that the log did not name yet asks again.
    pub fn forget_other_controllers(&self, own: &Name) -> Result<()> {
        self.change("DELETE FROM controllers WHERE name != ?", [own.as_str()])
    }
}
