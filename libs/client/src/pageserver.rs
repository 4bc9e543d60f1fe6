//! The client of [`flint_proto::pageserver_api`].

use std::collections::HashMap;

use bytes::Bytes;
use flint_proto::pageserver_api::{
    AttachBranch, Attached, BranchStatus, BundleQuery, DetachQuery, ExportPlan, ExportQuery,
    History, PageUsage, Position, PositionQuery, ReadPoint, Readable, Retention, TenantLoad,
};
use flint_proto::{BranchId, TenantId};
use reqwest::Method;

use crate::call::{Call, Chunks, Server};

type Branch = (TenantId, BranchId);

#[derive(Debug, Clone, derive_more::AsRef)]
pub struct Pageserver(pub Server);

impl Pageserver {
    fn branch(&self, method: Method, (tenant, branch): Branch, rest: &str) -> Call<()> {
        self.0.call(method, &format!("/v1/tenants/{tenant}/branches/{branch}{rest}"))
    }

    fn first_state(&self, method: Method, tenant: TenantId) -> Call<()> {
        self.0.call(method, &format!("/v1/tenants/{tenant}/first-state"))
    }

    pub fn put_first_state(&self, tenant: TenantId, tar: Chunks) -> Call<()> {
        self.first_state(Method::PUT, tenant).upload(tar)
    }

    pub fn put_first_state_like(
        &self,
        tenant: TenantId,
        template: TenantId,
        control_file: Bytes,
    ) -> Call<()> {
        let path = format!("/v1/tenants/{tenant}/first-state/like/{template}");
        self.0.call(Method::PUT, &path).body(control_file)
    }

    pub fn delete_first_state(&self, tenant: TenantId) -> Call<()> {
        self.first_state(Method::DELETE, tenant)
    }

    pub fn attach(&self, branch: Branch, how: &AttachBranch) -> Call<BranchStatus> {
        self.branch(Method::PUT, branch, "").json(how).json_answer()
    }

    pub fn status(&self, branch: Branch) -> Call<BranchStatus> {
        self.branch(Method::GET, branch, "").json_answer()
    }

    pub fn bundle(&self, branch: Branch, query: &BundleQuery) -> Call<Bytes> {
        self.branch(Method::GET, branch, "/bundle").query(query).raw_answer()
    }

    pub fn position(&self, branch: Branch, query: PositionQuery) -> Call<Position> {
        self.branch(Method::GET, branch, "/position").query(&query).json_answer()
    }

    pub fn retain(&self, branch: Branch, kept: &Retention) -> Call<()> {
        self.branch(Method::PUT, branch, "/retention").json(kept)
    }

    pub fn export_plan(&self, branch: Branch, query: &ExportQuery) -> Call<ExportPlan> {
        self.branch(Method::GET, branch, "/export-plan").query(query).json_answer()
    }

    /// The answer is for [`Call::download`].
    pub fn export(&self, branch: Branch, query: &ExportQuery) -> Call<()> {
        self.branch(Method::GET, branch, "/export").query(query)
    }

    pub fn delete(&self, branch: Branch) -> Call<()> {
        self.branch(Method::DELETE, branch, "")
    }

    pub fn detach(&self, tenant: TenantId, generation: u64) -> Call<()> {
        let path = format!("/v1/tenants/{tenant}/attachment");
        self.0.call(Method::DELETE, &path).query(&DetachQuery { generation })
    }

    /// The answer is for [`Pageserver::warm`] on another server.
    pub fn cached(&self, tenant: TenantId) -> Call<Bytes> {
        self.0.call(Method::GET, &format!("/v1/tenants/{tenant}/cached")).raw_answer()
    }

    pub fn warm(&self, tenant: TenantId, cached: Bytes) -> Call<()> {
        self.0.call(Method::PUT, &format!("/v1/tenants/{tenant}/cached")).body(cached)
    }

    pub fn load(&self) -> Call<HashMap<TenantId, TenantLoad>> {
        self.0.call(Method::GET, "/v1/load").json_answer()
    }

    pub fn branches(&self) -> Call<HashMap<BranchId, Attached>> {
        self.0.call(Method::GET, "/v1/branches").json_answer()
    }

    pub fn histories(&self) -> Call<HashMap<BranchId, History>> {
        self.0.call(Method::GET, "/v1/histories").json_answer()
    }

    pub fn usage(&self) -> Call<HashMap<BranchId, PageUsage>> {
        self.0.call(Method::GET, "/v1/usage").json_answer()
    }

    pub fn readable(&self, points: &[ReadPoint]) -> Call<Vec<Readable>> {
        self.0.call(Method::POST, "/v1/readable").json(&points).json_answer()
    }
}
