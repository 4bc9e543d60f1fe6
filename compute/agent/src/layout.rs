//! The files in an agent's folder.

use std::path::PathBuf;

use flint_host::StagingDir;
use flint_proto::agent_api::ComputeKey;

/// The folder of data directories. It is in the agent's folder, or else in its staging directory.
pub const DATA: &str = "data";

pub struct Layout(pub PathBuf);

impl Layout {
    /// The path of Postgres's log, to which every start of one endpoint appends.
    pub fn log(&self, key: &ComputeKey) -> PathBuf {
        self.0.join(format!("logs/{key}.log"))
    }

    pub fn records(&self) -> PathBuf {
        self.0.join("runs")
    }

    pub fn record(&self, key: &ComputeKey) -> PathBuf {
        self.records().join(format!("{}.{}.json", key.tenant, key.endpoint))
    }

    pub fn find_data_root(&self) -> Option<PathBuf> {
        let staged = StagingDir::find(&self.0).map(|staging| staging.path().join(DATA));
        let in_place = self.0.canonicalize().ok()?.join(DATA);
        Some(staged.filter(|path| path.exists()).unwrap_or(in_place))
    }
}
