//! The file by which an import knows an export. Without it, an export would look like a server
//! that crashed, or like a copy of a running one, and nothing would show that WAL is missing.

use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Context, ensure};
use flint_pg::{Lsn, control};
use flint_proto::pageserver_api::ExportPlan;
use serde::{Deserialize, Serialize};

pub const EXPORT_LABEL_FILE: &str = "flint_export.json";
const VERSION: u64 = 1;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct ExportLabel {
    version: u64,
    /// Where recovery starts.
    pub redo: Lsn,
    /// Where the WAL ends.
    pub end: Lsn,
    /// The primary's settings at `end`. The control file has those at `redo`.
    pub settings: control::Settings,
}

impl ExportLabel {
    pub fn encode(plan: &ExportPlan) -> Vec<u8> {
        let (redo, end, settings) = (plan.redo, plan.end, plan.settings[1]);
        let label = ExportLabel { version: VERSION, redo, end, settings };
        serde_json::to_vec(&label).expect("it has only plain fields")
    }

    /// `None` if the directory has no label.
    pub fn read(dir: &Path) -> anyhow::Result<Option<ExportLabel>> {
        let path = dir.join(EXPORT_LABEL_FILE);
        let label = match std::fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            bytes => bytes.map_err(Into::into).and_then(|bytes| ExportLabel::parse(&bytes)),
        };
        label.map(Some).with_context(|| format!("cannot read {}", path.display()))
    }

    fn parse(bytes: &[u8]) -> anyhow::Result<ExportLabel> {
        let label: serde_json::Value = serde_json::from_slice(bytes)?;
        let version = &label["version"];
        ensure!(
            *version == VERSION,
            "it has version {version}, and this build reads version {VERSION}"
        );
        Ok(serde_json::from_value(label)?)
    }
}
