//! Tells the computes which of them uses most of this host's disk, for their error when it is full.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use flint_host::DiskUsage;
use flint_proto::agent_api::{ComputeKey, ComputeStatus};
use walkdir::WalkDir;

use crate::data_dir;

const FILE: &str = "flint_disk_user";
/// This is twice a compute's default reserve, so that the file is there before the first error.
const NEARLY_FULL_BYTES: u64 = 512 << 20;
/// The deepest file is like `pg_tblspc/OID/VERSION/pgsql_tmp/FILESET/FILE`.
const DEPTH_MAX: usize = 6;

/// Writes that sentence into each data directory, if the disk is nearly full. This call blocks.
pub fn publish(data_root: &Path, computes: &[ComputeStatus]) {
    let Some(disk) = DiskUsage::of(data_root) else { return };
    let mut reports = computes.iter().filter_map(|compute| compute.report.as_ref());
    if disk.free_bytes > NEARLY_FULL_BYTES && !reports.any(|it| it.health.own_disk_is_full) {
        return;
    }
    let running = || computes.iter().filter_map(|it| Some((&it.key, it.dir.as_deref()?)));
    let uses = running().map(|(key, dir)| {
        let by_kind = bytes_by_kind(dir);
        (by_kind.values().sum::<u64>(), key, by_kind)
    });
    let Some((bytes, ComputeKey { tenant, endpoint }, by_kind)) = uses.max() else { return };
    let Some((kind, _)) = by_kind.iter().max_by_key(|(_, bytes)| **bytes) else { return };
    let user = format!("endpoint \"{endpoint}\" of tenant \"{tenant}\"");
    let sentence = format!("{}, mostly in {kind}.", disk.blame(user, bytes));
    for (_, dir) in running() {
        // With no space at all, the last sentence stays.
        data_dir::put(dir, FILE, sentence.as_bytes()).ok();
    }
}

/// Files come and go during the walk, so one that cannot be read is left out.
fn bytes_by_kind(dir: &Path) -> BTreeMap<&'static str, u64> {
    let mut by_kind = BTreeMap::new();
    for entry in WalkDir::new(dir).max_depth(DEPTH_MAX).into_iter().flatten() {
        if let (Ok(path), Ok(found)) = (entry.path().strip_prefix(dir), entry.metadata())
            && !found.is_dir()
        {
            *by_kind.entry(kind_of(path)).or_default() += found.blocks() * 512;
        }
    }
    by_kind
}

fn kind_of(path: &Path) -> &'static str {
    let is_in = |folder: &str| path.iter().any(|part| part == folder);
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    match () {
        () if is_in("pg_wal") => "WAL",
        () if is_in("pgsql_tmp") => "the temporary files of queries",
        () if is_in("pg_replslot") || is_in("pg_logical") => "files of logical decoding",
        () if is_in("held") => "pages of open transactions",
        () if is_in("flint") => "its local cache",
        () if !is_in("base") && !is_in("pg_tblspc") => "other files",
        () if name.starts_with('t') => "temporary tables",
        () => "unlogged tables",
    }
}
