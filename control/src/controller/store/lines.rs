//! The transaction in which a restore takes effect.

use anyhow::Result;
use flint_pg::Lsn;

use super::{Store, branches, endpoints};
use crate::model::{BranchRow, EndpointRow};

pub struct Swap<'a> {
    /// The pending row, as it is to be.
    pub restored: &'a BranchRow,
    /// The row that it replaces, as that is to be.
    pub backup: &'a BranchRow,
    /// The superuser's password of each. The backup's holds from its `end` on.
    pub passwords: [&'a str; 2],
    pub end: Lsn,
    /// Up to this LSN, the two have the same history.
    pub shared_until: Lsn,
}

impl Store {
    /// `moved` makes each of the old row's endpoints one of the new row's.
    pub fn swap_branches(
        &self,
        Swap { restored, backup, passwords, end, shared_until }: Swap,
        moved: impl Fn(EndpointRow) -> EndpointRow,
    ) -> Result<()> {
        self.transaction(|db| {
            let [new, old] = [restored.id, backup.id].map(|id| id.to_string());
            let rows = endpoints::load(db, "e.branch = ? ORDER BY e.name", [&old])?;
            let rows = Vec::from_iter(rows.into_iter().map(moved));
            // The children name their parent, and for a moment no row has that name.
            db.pragma_update(None, "defer_foreign_keys", true)?;
            branches::save_identity(db, backup)?;
            branches::save_identity(db, restored)?;
            self.write_password(db, restored.id, Lsn::ZERO, passwords[0])?;
            self.write_password(db, backup.id, end, passwords[1])?;
            self.move_role_passwords(db, (backup.id, restored.id), shared_until)?;
            db.execute("UPDATE used_ports SET branch = ? WHERE branch = ?", [&new, &old])?;
            endpoints::save(db, &rows)
        })
    }
}
