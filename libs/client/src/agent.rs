//! The client of [`flint_proto::agent_api`].

use bytes::Bytes;
use flint_pg::Lsn;
use flint_proto::BranchId;
use flint_proto::agent_api::{
    ComputeKey, ComputeSpec, ComputeStatus, Creation, LogQuery, Sample, SetPassword, SettingsCheck,
    StartOutcome, StartQuery, StopQuery,
};
use flint_proto::host_needs::{Needs, Unmet};
use reqwest::Method;

use crate::call::{Call, Server};

#[derive(Debug, Clone)]
pub struct Agent(pub Server);

impl Agent {
    fn compute(&self, method: Method, key: &ComputeKey, rest: &str) -> Call<()> {
        self.0.call(method, &format!("/v1/computes/{key}{rest}"))
    }

    pub fn computes(&self) -> Call<Vec<ComputeStatus>> {
        self.0.call(Method::GET, "/v1/computes").json_answer()
    }

    pub fn status(&self, key: &ComputeKey) -> Call<Option<ComputeStatus>> {
        self.compute(Method::GET, key, "").json_answer()
    }

    pub fn start(
        &self,
        key: &ComputeKey,
        spec: &ComputeSpec,
        how: StartQuery,
    ) -> Call<StartOutcome> {
        self.compute(Method::PUT, key, "").query(&how).json(spec).json_answer()
    }

    pub fn promote(
        &self,
        key: &ComputeKey,
        spec: &ComputeSpec,
        how: StartQuery,
    ) -> Call<StartOutcome> {
        self.compute(Method::POST, key, "/promote").query(&how).json(spec).json_answer()
    }

    pub fn stop(&self, key: &ComputeKey, how: StopQuery) -> Call<()> {
        self.compute(Method::DELETE, key, "").query(&how)
    }

    pub fn log(&self, key: &ComputeKey, query: LogQuery) -> Call<Bytes> {
        self.compute(Method::GET, key, "/log").query(&query).raw_answer()
    }

    pub fn samples(&self, key: &ComputeKey, branch: BranchId) -> Call<Vec<Sample>> {
        self.compute(Method::GET, key, &format!("/samples/{branch}")).json_answer()
    }

    pub fn cached_pages(&self, key: &ComputeKey) -> Call<Bytes> {
        self.compute(Method::GET, key, "/pages").raw_answer()
    }

    pub fn warm(&self, key: &ComputeKey, pages: Bytes) -> Call<()> {
        self.compute(Method::PUT, key, "/pages").body(pages)
    }

    pub fn set_password(&self, key: &ComputeKey, order: &SetPassword) -> Call<Lsn> {
        self.compute(Method::PUT, key, "/password").json(order).json_answer()
    }

    pub fn create(&self, key: &ComputeKey, order: &Creation) -> Call<bool> {
        self.compute(Method::POST, key, "/create").json(order).json_answer()
    }

    pub fn unmet_needs(&self, needs: &Needs) -> Call<Vec<Unmet>> {
        self.0.call(Method::POST, "/v1/needs").json(needs).json_answer()
    }

    pub fn check_settings(&self, check: &SettingsCheck) -> Call<()> {
        self.0.call(Method::POST, "/v1/settings").json(check)
    }

    pub fn identity(&self) -> Call<u64> {
        self.0.call(Method::GET, "/v1/identity").json_answer()
    }
}
