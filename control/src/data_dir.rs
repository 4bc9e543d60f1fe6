//! Packing a cleanly stopped data directory as the tar from which a tenant is made.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::Context;
use flint_pg::ControlFile;
use flint_pg::wal::segment_file_name;
use flint_service::tar::BLOCK_BYTES;

pub const CONTROL_FILE: &str = "global/pg_control";
/// A checkpoint record and a page header together are shorter than this.
const CHECKPOINT_BYTES_MAX: u64 = 512;

pub fn read_control_file(data: &Path) -> anyhow::Result<ControlFile> {
    Ok(ControlFile::parse(&control_bytes(data)?)?)
}

/// Reads the control file of a cluster that an import has yet to convert.
pub fn read_source_control_file(data: &Path) -> anyhow::Result<ControlFile> {
    Ok(ControlFile::parse_source(&control_bytes(data)?)?)
}

fn control_bytes(data: &Path) -> anyhow::Result<Vec<u8>> {
    let path = data.join(CONTROL_FILE);
    fs::read(&path).with_context(|| format!("cannot read {}", path.display()))
}

/// Lists everything below a folder, parents first, by its path from `data`. Links are not followed.
pub fn walk(data: &Path, folder: &Path) -> anyhow::Result<Vec<(PathBuf, fs::Metadata)>> {
    let list = || fs::read_dir(data.join(folder))?.collect::<Result<Vec<_>, _>>();
    let mut entries =
        list().with_context(|| format!("cannot list {}", data.join(folder).display()))?;
    entries.sort_by_key(fs::DirEntry::file_name);
    let mut found = Vec::new();
    for entry in entries {
        let (path, metadata) = (folder.join(entry.file_name()), entry.metadata()?);
        let below = if metadata.is_dir() { walk(data, &path)? } else { Vec::new() };
        found.push((path, metadata));
        found.extend(below);
    }
    Ok(found)
}

/// Lists the tar's entries. The control file goes first and the WAL of its checkpoint next, so that
/// the controller can make the branch from the start of the stream. Other WAL is left out.
fn tar_entries(data: &Path) -> anyhow::Result<Vec<(PathBuf, fs::Metadata)>> {
    // The checkpoint record may run on into the next segment.
    let checkpoint = read_control_file(data)?.checkpoint_lsn();
    let numbers =
        checkpoint.segment_number()..=(checkpoint + CHECKPOINT_BYTES_MAX).segment_number();
    let segments: Vec<_> =
        numbers.map(|it| Path::new("pg_wal").join(segment_file_name(it))).collect();
    let mut entries = walk(data, Path::new(""))?;
    entries
        .retain(|(path, it)| it.is_dir() || !path.starts_with("pg_wal") || segments.contains(path));
    entries.sort_by_cached_key(|(path, _)| {
        // The page server keeps the rows of an unlogged relation whose init fork comes first.
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let place = path.with_file_name(name.replace("_init", ""));
        (path != Path::new(CONTROL_FILE), !segments.contains(path), place, !name.contains("_init"))
    });
    Ok(entries)
}

/// Estimates the size of what [`write_tar`] writes.
pub fn tar_bytes(data: &Path) -> anyhow::Result<u64> {
    let bytes =
        |it: &fs::Metadata| it.len().next_multiple_of(BLOCK_BYTES as u64) + BLOCK_BYTES as u64;
    Ok(tar_entries(data)?.iter().map(|(_, metadata)| bytes(metadata)).sum())
}

pub fn write_tar(data: &Path, out: impl Write) -> anyhow::Result<()> {
    let mut tar = tar::Builder::new(out);
    tar.follow_symlinks(false);
    tar.sparse(false);
    for (path, _) in tar_entries(data)? {
        tar.append_path_with_name(data.join(&path), &path)?;
    }
    Ok(tar.finish()?)
}
