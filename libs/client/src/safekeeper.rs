//! The client of [`flint_proto::safekeeper_api`].

use std::collections::{BTreeMap, HashSet};

use bytes::Bytes;
use flint_pg::Lsn;
use flint_proto::BranchId;
use flint_proto::safekeeper_api::{
    BranchMove, BranchStatus, CreateBranch, Handover, Identity, KeptWal, Members, NewEpoch,
    Offload, Refusals, Revocations, WalRange, WalUsage,
};
use reqwest::Method;

use crate::call::{Call, Server};

#[derive(Debug, Clone, derive_more::AsRef)]
pub struct Safekeeper(pub Server);

impl Safekeeper {
    fn branch(&self, method: Method, branch: BranchId, rest: &str) -> Call<()> {
        self.0.call(method, &format!("/v1/branches/{branch}{rest}"))
    }

    pub fn create(&self, branch: BranchId, start: &CreateBranch, wal: Bytes) -> Call<()> {
        self.branch(Method::PUT, branch, "").query(start).body(wal)
    }

    pub fn status(&self, branch: BranchId) -> Call<BranchStatus> {
        self.branch(Method::GET, branch, "").json_answer()
    }

    pub fn statuses(&self, branches: &[BranchId]) -> Call<BTreeMap<BranchId, BranchStatus>> {
        self.0.call(Method::POST, "/v1/statuses").json(&branches).json_answer()
    }

    pub fn identity(&self) -> Call<Identity> {
        self.0.call(Method::GET, "/v1/identity").json_answer()
    }

    pub fn members(&self) -> Call<Members> {
        self.0.call(Method::GET, "/v1/members").json_answer()
    }

    pub fn set_members(&self, voters: &BTreeMap<u64, String>) -> Call<()> {
        self.0.call(Method::PUT, "/v1/members").json(voters)
    }

    pub fn release(&self, branch: BranchId, serial: u64) -> Call<Handover> {
        self.branch(Method::POST, branch, "/release").query(&BranchMove { serial }).json_answer()
    }

    pub fn adopt(&self, branch: BranchId, handover: &Handover) -> Call<()> {
        self.branch(Method::POST, branch, "/adopt").json(handover)
    }

    pub fn forget(&self, branch: BranchId, serial: u64) -> Call<()> {
        self.branch(Method::POST, branch, "/forget").query(&BranchMove { serial })
    }

    pub fn new_epoch(&self, branch: BranchId, request: NewEpoch) -> Call<BranchStatus> {
        self.branch(Method::POST, branch, "/epochs").query(&request).json_answer()
    }

    pub fn epochs(&self, branches: &[BranchId]) -> Call<BTreeMap<BranchId, u64>> {
        self.0.call(Method::POST, "/router/epochs").json(&branches).json_answer()
    }

    pub fn wal(&self, branch: BranchId, range: &WalRange) -> Call<Bytes> {
        self.branch(Method::GET, branch, "/wal").query(range).raw_answer()
    }

    pub fn delete(&self, branch: BranchId) -> Call<()> {
        self.branch(Method::DELETE, branch, "")
    }

    pub fn restore(&self, branch: BranchId) -> Call<()> {
        self.branch(Method::POST, branch, "/restore")
    }

    pub fn expire(&self, branch: BranchId, kept: &KeptWal) -> Call<()> {
        self.branch(Method::POST, branch, "/expire").json(kept)
    }

    pub fn slots(&self, branch: BranchId) -> Call<BTreeMap<String, Lsn>> {
        self.branch(Method::GET, branch, "/slots").json_answer()
    }

    pub fn stock_readers(&self) -> Call<HashSet<BranchId>> {
        self.0.call(Method::GET, "/v1/stock-readers").json_answer()
    }

    pub fn usage(&self) -> Call<BTreeMap<BranchId, WalUsage>> {
        self.0.call(Method::GET, "/v1/usage").json_answer()
    }

    pub fn refuse(&self, refusals: &Refusals) -> Call<()> {
        self.0.call(Method::PUT, "/v1/refusals").json(refusals)
    }

    pub fn revoke(&self, all: &Revocations) -> Call<()> {
        self.0.call(Method::PUT, "/v1/revocations").json(all)
    }

    pub fn offload(&self, how: Offload) -> Call<()> {
        self.0.call(Method::POST, "/v1/offload").query(&how)
    }
}
