//! Building start bundles.

use std::collections::BTreeSet;
use std::fmt::Write;

use anyhow::Result;
use flint_pg::control::DbState;
use flint_pg::wal::{SEGMENT_SIZE, segment_file_name, start_headers};
use flint_pg::{CheckPoint, ControlFile, Lsn, MAJOR_VERSION, files};
use flint_proto::bundle::{BundleFile, StartBundle};
use flint_proto::pageserver_api::BundleQuery;

use crate::branch::Branch;
use crate::error::ReadError;
use crate::fairness::Counted;
use crate::kept;
use crate::state::{Cluster, IngestProgress, Lock, Tables};
use crate::store::{Key, StoreView};
use crate::stored_branch::BranchOrigin;

const START_LABEL_VERSION: u32 = 1;

/// The folders that initdb makes.
const FOLDERS: &[&str] = &[
    "base",
    "global",
    "pg_commit_ts",
    "pg_dynshmem",
    "pg_logical/mappings",
    "pg_logical/snapshots",
    "pg_multixact/members",
    "pg_multixact/offsets",
    "pg_notify",
    "pg_replslot",
    "pg_serial",
    "pg_snapshots",
    "pg_stat",
    "pg_stat_tmp",
    "pg_subtrans",
    "pg_tblspc",
    "pg_twophase",
    "pg_wal/archive_status",
    "pg_wal/summaries",
    "pg_xact",
];

/// Runs `make`, which reads the branch's tables and returns files with their size. Tables can be
/// large, so a tenant makes one set of files at a time, and none while too many are unsent.
pub fn within_share<T, E: From<ReadError>>(
    branch: &Branch,
    make: impl FnOnce() -> Result<(T, usize), E>,
) -> Result<(T, Counted), E> {
    let tenant = &branch.tenant;
    let _one_at_a_time = tenant.table_reader.lock();
    if tenant.unsent_files.is_full() {
        let cause = "the tenant's earlier bundles and exports have not been read";
        return Err(ReadError::Busy(cause.into()).into());
    }
    let (files, bytes) = make()?;
    Ok((files, tenant.unsent_files.add(bytes)))
}

/// The bundle for the last record that ends at or before the view's LSN.
///
/// A lock is left out if no record can come that would release it. Its holder has not committed,
/// so a reader sees what it would after a crash.
pub fn build(
    origin: &BranchOrigin,
    view: &mut StoreView<'_>,
    query: &BundleQuery,
) -> Result<StartBundle> {
    let progress: IngestProgress = view.require(Key::Progress)?;
    let cluster: Cluster = view.require(Key::Cluster)?;
    let tables = Tables::load(view)?;
    let (mut directories, mut files) = skeleton(&tables);
    directories.push("pg_csn".into());
    files.extend(wal_segment(progress.end, origin.system_id));
    let is_fork = origin.parent.is_some() && progress.end == origin.start_lsn;
    let can_end = |lock: &&Lock| {
        !query.pinned && (!is_fork || tables.prepared.rows().contains_key(&lock.xid))
    };
    let locks: Vec<_> = tables.locks.rows().keys().filter(can_end).collect();
    files.push(BundleFile::whole("start_label", start_label(&progress, &locks)?));
    files.push(kept::settings_file(view)?);
    if query.primary {
        files.extend(kept::primary_files(origin, view)?);
    }
    // pg_control comes last, so that a folder which was not written to the end cannot be started.
    files.push(BundleFile::whole("global/pg_control", control_file(origin, &progress, &cluster)?));
    Ok(StartBundle { lsn: progress.end, directories, files })
}

/// The folders and the small files that every data directory of the cluster has.
pub fn skeleton(tables: &Tables) -> (Vec<String>, Vec<BundleFile>) {
    let version = format!("{MAJOR_VERSION}\n");

    let mut folders: Vec<String> = FOLDERS.iter().map(|&folder| folder.into()).collect();
    folders.extend(tables.tablespaces.rows().keys().copied().map(files::tablespace_path));
    let mut files = vec![BundleFile::whole("PG_VERSION", version.clone())];
    for (folder, contents) in tables.folders.rows() {
        let path = files::database_path(folder.tablespace, folder.database);
        if contents.has_version {
            files.push(BundleFile::whole(format!("{path}/PG_VERSION"), version.clone()));
        }
        if let Some(map) = &contents.relation_map {
            files.push(BundleFile::whole(format!("{path}/pg_filenode.map"), map.clone()));
        }
        folders.push(path);
    }
    for (xid, state) in tables.prepared.rows() {
        files.push(BundleFile::whole(files::two_phase_path(*xid), files::two_phase_file(state)));
    }
    if !tables.origins.rows().is_empty() {
        let origins = tables.origins.rows().iter().map(|(id, lsn)| (*id, *lsn));
        files.push(BundleFile::whole(files::ORIGINS_PATH, files::origins_file(origins)));
    }
    (with_parents(&folders), files)
}

/// Adds each folder's parents, and sorts the list, which puts parents first.
fn with_parents(folders: &[String]) -> Vec<String> {
    let mut all = BTreeSet::new();
    for folder in folders {
        all.extend(folder.match_indices('/').map(|(end, _)| &folder[..end]));
        all.insert(folder);
    }
    all.into_iter().map(String::from).collect()
}

fn wal_segment(lsn: Lsn, system_id: u64) -> Option<BundleFile> {
    let headers = start_headers(lsn, system_id);
    (!headers.is_empty()).then(|| BundleFile {
        path: format!("pg_wal/{}", segment_file_name(lsn.segment_number())),
        length: SEGMENT_SIZE as u64,
        extents: headers.into_iter().map(|(at, header)| (at as u64, header.into())).collect(),
    })
}

fn start_label(progress: &IngestProgress, locks: &[&Lock]) -> Result<String> {
    let mut label = format!("VERSION: {START_LABEL_VERSION}\n");
    writeln!(label, "START LSN: {}\nLAST RECORD: {}", progress.end, progress.last_record)?;
    for lock in locks {
        writeln!(label, "LOCK: {} {} {}", lock.xid.xid(), lock.database, lock.relation)?;
    }
    Ok(label)
}

fn control_file(
    origin: &BranchOrigin,
    progress: &IngestProgress,
    cluster: &Cluster,
) -> Result<Vec<u8>> {
    let mut control = ControlFile::parse(&origin.control_file)?;
    control.set_state(DbState::ShutDown);
    control.set_checkpoint_lsn(Lsn::ZERO);
    control.set_settings(&cluster.settings);
    control.set_checkpoint(&CheckPoint {
        redo: progress.end,
        next_xid: progress.next_xid,
        oldest_active_xid: progress.oldest_running_xid.xid(),
        wal_level: cluster.settings.wal_level,
        ..cluster.counters
    });
    Ok(control.encode())
}
