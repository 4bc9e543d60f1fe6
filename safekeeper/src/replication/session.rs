//! What a replication connection knows once its client has logged in.

use std::sync::Arc;

use flint_proto::BranchId;

use super::command::EPOCH;
use super::login::Login;
use super::wire::Wire;
use crate::handle::BranchHandle;
use crate::member::Member;
use crate::seats::Seat;

pub struct Session<'a> {
    pub member: &'a Member,
    pub wire: &'a mut Wire,
    pub branch: BranchId,
    pub handle: Arc<BranchHandle>,
    pub login: Login,
    pub seat: &'a Seat,
    pub reported_epoch: Option<u64>,
}

impl Session<'_> {
    pub fn report_epoch(&mut self, epoch: u64) {
        if self.reported_epoch < Some(epoch) {
            self.reported_epoch = Some(epoch);
            self.wire.out.parameter(EPOCH, &epoch.to_string());
        }
    }
}
