//! The file by which an import knows an export. Without it, an export would look like a server
//! that crashed, or like a copy of a running one, and nothing would show that WAL is missing.

use std::path::Path;

use flint_pg::wal::SEGMENT_SIZE;
use flint_pg::{Lsn, control};
use flint_proto::pageserver_api::ExportPlan;
use serde::{Deserialize, Serialize};

use crate::versioned_json;

pub const EXPORT_LABEL_FILE: &str = "flint_export.json";
const VERSION: u64 = 1;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct ExportLabel {
    version: u64,
    /// The LSN at which recovery starts.
    pub redo: Lsn,
    /// The LSN at which the exported WAL ends.
    pub end: Lsn,
    /// The primary's settings at `end`. The control file has those at `redo`.
    pub settings: control::Settings,
    /// An estimate of the export's size, for showing its progress.
    #[serde(default)]
    pub bytes: u64,
}

impl ExportLabel {
    pub fn encode(plan: &ExportPlan) -> Vec<u8> {
        let (redo, end, settings) = (plan.redo, plan.end, plan.settings[1]);
        let wal_bytes = (end - redo.segment_start()).next_multiple_of(SEGMENT_SIZE as u64);
        let label = ExportLabel {
            version: VERSION,
            redo,
            end,
            settings,
            bytes: wal_bytes + plan.relation_bytes,
        };
        serde_json::to_vec(&label).expect("it has only plain fields")
    }

    /// Returns `None` if the directory has no label.
    pub fn read(dir: &Path) -> anyhow::Result<Option<ExportLabel>> {
        let path = dir.join(EXPORT_LABEL_FILE);
        path.exists().then(|| versioned_json::read(&path, VERSION)).transpose()
    }
}
