//! What a replication connection knows once its client has logged in.

use std::sync::Arc;

use flint_client::ControllerAccess;
use flint_proto::BranchId;

use super::command::EPOCH;
use super::login::Login;
use super::wire::{Stop, Wire, sqlstate};
use crate::branch::Rejection;
use crate::handle::BranchHandle;
use crate::member::Member;
use crate::revoked::Revocation;
use crate::seats::Seat;
use crate::standbys::SlotInUse;

pub struct Session<'a> {
    pub member: &'a Member,
    pub wire: &'a mut Wire,
    pub branch: BranchId,
    pub handle: Arc<BranchHandle>,
    pub login: Login,
    pub seat: &'a Seat,
    pub controllers: Option<ControllerAccess>,
    /// This stands for a process id.
    pub id: u32,
    pub reported_epoch: Option<u64>,
    pub temporary_slots: Vec<SlotInUse<'a>>,
}

/// Linux gives no process such an id.
pub fn new_id() -> u32 {
    const IDS: std::ops::Range<u64> = 1 << 23..1 << 30;
    (IDS.start + flint_host::random_number() % (IDS.end - IDS.start)) as u32
}

/// The error for a branch that this group does not serve. A reader tries again after either.
pub fn withdrawn(member: &Member, branch: BranchId) -> Stop {
    match member.handles.is_deleted(branch) {
        true => Stop::Fatal(sqlstate::ADMIN_SHUTDOWN, "the branch has been deleted".into()),
        false => {
            Stop::Fatal(sqlstate::CANNOT_CONNECT_NOW, Rejection::Elsewhere(branch).to_string())
        }
    }
}

pub fn revoked(why: Revocation) -> Stop {
    match why {
        Revocation::TenantDeleted => {
            Stop::Fatal(sqlstate::ADMIN_SHUTDOWN, "the tenant has been deleted".into())
        }
        Revocation::BranchReplaced => {
            let text = "the branch has been restored or deleted, so the WAL at this URL is no longer \
                        its history; start again from a new base backup, with the URL that \
                        `flint branch url --wal` prints now";
            Stop::Fatal(sqlstate::INVALID_AUTHORIZATION, text.into())
        }
    }
}

impl Session<'_> {
    pub fn check_branch(&self) -> Result<(), Stop> {
        match self.handle.is_withdrawn() {
            true => Err(withdrawn(self.member, self.branch)),
            false => Ok(()),
        }
    }

    pub fn report_epoch(&mut self, epoch: u64) {
        if self.reported_epoch < Some(epoch) {
            self.reported_epoch = Some(epoch);
            self.wire.out.parameter(EPOCH, &epoch.to_string());
        }
    }
}
