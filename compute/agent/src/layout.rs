//! The files in an agent's folder.

use std::path::{Path, PathBuf};

use flint_host::StagingDir;
use flint_proto::agent_api::ComputeKey;

/// The folder of data directories. It is in the agent's folder, or else in its staging directory.
pub const DATA: &str = "data";

#[derive(Debug, Clone)]
pub struct Layout {
    dir: PathBuf,
}

impl Layout {
    pub fn new(dir: &Path) -> Layout {
        Layout { dir: dir.to_owned() }
    }

    /// The path of Postgres's log, to which every start of one endpoint appends.
    pub fn log(&self, key: &ComputeKey) -> PathBuf {
        self.dir.join(format!("logs/{key}.log"))
    }

    pub fn records(&self) -> PathBuf {
        self.dir.join("runs")
    }

    pub fn record(&self, key: &ComputeKey) -> PathBuf {
        self.records().join(format!("{}.{}.json", key.tenant, key.endpoint))
    }

    pub fn find_data_root(&self) -> Option<PathBuf> {
        let staged = StagingDir::find(&self.dir).map(|staging| staging.path().join(DATA));
        let in_place = self.dir.canonicalize().ok()?.join(DATA);
        Some(staged.filter(|path| path.exists()).unwrap_or(in_place))
    }
}

/// Creates a folder and its missing parents, which only our user can enter.
pub fn create_private_dir(path: &Path) -> std::io::Result<()> {
    use std::os::unix::fs::DirBuilderExt;
    std::fs::DirBuilder::new().recursive(true).mode(0o700).create(path)
}
