//! Holding each tenant's computes to its limits on this host, and measuring what they use.

use std::path::Path;
use std::process::Command;

use flint_proto::agent_api::{ComputeKey, ComputeSpec};

/// The agent's flags that concern limits.
#[derive(Debug, clap::Args)]
pub struct LimitSettings {}

pub struct Limiter {}

impl Limiter {
    /// `agent_dir` tells this agent from others on the machine.
    pub fn open(_settings: LimitSettings, _agent_dir: &Path) -> anyhow::Result<Limiter> {
        Ok(Limiter {})
    }

    /// Makes `command`, which starts a compute in `data_dir`, run under its tenant's limits.
    pub fn confine(
        &self,
        _key: &ComputeKey,
        _spec: &ComputeSpec,
        _data_dir: &Path,
        _command: &mut Command,
    ) -> anyhow::Result<()> {
        Ok(())
    }
}
