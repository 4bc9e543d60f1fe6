//! A branch as a data directory for stock Postgres: the safekeepers' WAL, a configuration, and
//! the page server's files, in one tar.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use axum::body::Body;
use bytes::Bytes;
use flint_client::{Chunks, ClientError};
use flint_control::branch_name::BranchName;
use flint_control::export_label::{EXPORT_LABEL_FILE, ExportLabel};
use flint_control::portable;
use flint_pg::Lsn;
use flint_pg::wal::{SEGMENT_SIZE, segment_file_name};
use flint_proto::BranchId;
use flint_proto::agent_api::{Name, Settings};
use flint_proto::pageserver_api::{ExportPlan, ExportQuery};
use flint_proto::setting_rules::{render, with_minimums};
use flint_service::{ApiError, ApiResult, tar};
use futures_util::{StreamExt, TryStreamExt, stream};

use super::points;
use crate::actuate::{Fleet, computes};
use crate::model::{Access, BranchRow};

/// What initdb would have written.
const DEFAULTS: [(&str, &str); 4] = [
    ("datestyle", "iso, mdy"),
    ("default_text_search_config", "pg_catalog.english"),
    ("log_timezone", "UTC"),
    ("timezone", "UTC"),
];
const HBA: &str = "\
local all         all           md5
host  all         all localhost md5
local replication all           md5
host  replication all localhost md5
";

/// The parts of an export. The caller keeps its tenant pinned until it has sent them.
pub struct Export {
    pub plan: ExportPlan,
    /// The entries of the configuration files.
    pub configuration: Bytes,
    /// A whole tar of the page server's files, of which the control file is the last.
    pub files: Chunks,
    branch: BranchId,
}

impl Export {
    /// The caller pinned the tenant before it read the branch.
    pub async fn begin(fleet: &Fleet, row: BranchRow, at: Option<&str>) -> ApiResult<Export> {
        let row = computes::with_latest_settings(fleet, row).await?;
        let (holder, position) = points::locate(fleet, &row, at).await?;
        let query = ExportQuery { lsn: position.lsn };
        let ids @ (_, branch) = (row.tenant_id, holder.stored_at(query.lsn));

        let server = fleet.storage.ready_pageserver(row.tenant_id).await?;
        let relay = |error| match error {
            ClientError::Api(error) => error,
            other => ApiError::unavailable(other),
        };
        let plan = server.export_plan(ids, &query).await.map_err(relay)?;
        let files = server.export(ids, &query).download().await.map_err(relay)?;
        let configuration = configuration(row.settings.values(), &plan);
        Ok(Export { plan, configuration, files, branch })
    }

    /// The numbers of the segments that have the WAL from the redo point to `until`.
    pub fn segments(&self, until: Lsn) -> Range<u64> {
        self.plan.redo.segment_number()..until.get().div_ceil(SEGMENT_SIZE as u64)
    }

    /// The entries of those segments' files.
    pub fn wal(&self, fleet: Arc<Fleet>, until: Lsn) -> Chunks {
        let (branch, end) = (self.branch, self.plan.end);
        let files = stream::iter(self.segments(until)).then(move |number| {
            let fleet = fleet.clone();
            async move { wal_file(&fleet, branch, number, end).await }
        });
        files.map_err(io::Error::other).boxed()
    }
}

pub async fn tar(
    fleet: Arc<Fleet>,
    access: &Access,
    tenant: &Name,
    branch: &BranchName,
    at: Option<&str>,
) -> ApiResult<Body> {
    let pin = fleet.pins.pin_for_export(tenant, access)?;
    let export = Export::begin(&fleet, fleet.store.find_branch(tenant, branch)?, at).await?;
    let label = tar::file(EXPORT_LABEL_FILE, &ExportLabel::encode(&export.plan));
    let wal = export.wal(fleet, export.plan.end);
    let start = stream::iter([Ok(export.configuration), Ok(label.into())]).chain(wal);
    Ok(Body::from_stream(start.chain(export.files).inspect(move |_| {
        let _until_the_end = &pin;
    })))
}

fn configuration(chosen: Settings, plan: &ExportPlan) -> Bytes {
    let mut settings: Settings = DEFAULTS.map(|(name, value)| (name.into(), value.into())).into();
    settings.extend(chosen.into_iter().filter(|(name, _)| portable::is_portable(name)));
    settings = with_minimums(&settings, &plan.settings[0]);
    settings = portable::with_primarys(&settings, &plan.settings[1]);
    if plan.has_tablespaces {
        settings.insert("allow_in_place_tablespaces".into(), "on".into());
    }
    let files = [
        tar::file("postgresql.conf", render(&settings).as_bytes()),
        tar::file("postgresql.auto.conf", b""),
        tar::file("pg_hba.conf", HBA.as_bytes()),
        tar::file("pg_ident.conf", b""),
    ];
    files.concat().into()
}

/// A whole segment, with zeros after `end`.
async fn wal_file(fleet: &Fleet, mut branch: BranchId, number: u64, end: Lsn) -> ApiResult<Bytes> {
    // A branch's own WAL begins with the segment in which it leaves its base.
    while let Some(base) = fleet.store.branch_by_id(branch)?.and_then(|row| row.branch_point())
        && number < base.lsn.segment_number()
    {
        branch = base.branch;
    }
    let (start, next) = (Lsn::of_segment(number), Lsn::of_segment(number + 1));
    let wal = fleet.storage.wal(branch, start, end.min(next)).await?;
    let name = format!("pg_wal/{}", segment_file_name(number));
    let mut file = tar::header(&name, SEGMENT_SIZE as u64);
    file.extend_from_slice(&wal);
    file.resize(tar::BLOCK_BYTES + SEGMENT_SIZE, 0);
    Ok(file.into())
}
