//! Telling the computes who holds this host's disk, for the error that they give when it is full.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use flint_host::DiskUsage;
use flint_proto::agent_api::{ComputeKey, ComputeStatus};

use crate::data_dir;

const FILE: &str = "flint_disk_user";
/// Twice a compute's default reserve, so that the file is there before the first error.
const NEARLY_FULL_BYTES: u64 = 512 << 20;
/// The deepest file is like `pg_tblspc/OID/VERSION/pgsql_tmp/FILESET/FILE`.
const DEPTH_MAX: usize = 6;

/// It blocks.
pub fn publish(data_root: &Path, computes: &[ComputeStatus]) {
    let Some(disk) = DiskUsage::of(data_root) else { return };
    let mut reports = computes.iter().filter_map(|compute| compute.report.as_ref());
    if disk.free_bytes > NEARLY_FULL_BYTES && !reports.any(|it| it.health.own_disk_is_full) {
        return;
    }
    let running = || computes.iter().filter_map(|it| Some((&it.key, it.dir.as_deref()?)));
    let uses = running().map(|(key, dir)| {
        let mut by_kind = BTreeMap::new();
        measure(dir, Path::new(""), &mut by_kind);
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

/// Files come and go meanwhile, and one that cannot be read counts for nothing.
fn measure(root: &Path, folder: &Path, by_kind: &mut BTreeMap<&'static str, u64>) {
    for entry in std::fs::read_dir(root.join(folder)).into_iter().flatten().flatten() {
        let path = folder.join(entry.file_name());
        match entry.metadata() {
            Ok(found) if !found.is_dir() => {
                *by_kind.entry(kind_of(&path)).or_default() += found.blocks() * 512
            }
            Ok(_) if path.components().count() < DEPTH_MAX => measure(root, &path, by_kind),
            _ => {}
        }
    }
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
