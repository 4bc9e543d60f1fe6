//! Packing a cleanly stopped data directory as the tar from which a tenant is made.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::Context;
use flint_pg::ControlFile;
use flint_pg::wal::segment_file_name;

pub const CONTROL_FILE: &str = "global/pg_control";
/// A checkpoint record and a page header together are shorter than this.
const CHECKPOINT_BYTES_MAX: u64 = 512;

pub fn read_control_file(data: &Path) -> anyhow::Result<ControlFile> {
    let path = data.join(CONTROL_FILE);
    let bytes = fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(ControlFile::parse(&bytes)?)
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

/// The control file goes first and the WAL of its checkpoint next, so that the
/// controller can make the branch from the start of the stream. Other WAL is left out.
pub fn write_tar(data: &Path, out: impl Write) -> anyhow::Result<()> {
    let mut tar = tar::Builder::new(out);
    tar.follow_symlinks(false);
    tar.sparse(false);
    tar.append_path_with_name(data.join(CONTROL_FILE), CONTROL_FILE)?;

    // The checkpoint record may run on into the next segment.
    let checkpoint = read_control_file(data)?.checkpoint_lsn();
    let end = checkpoint + CHECKPOINT_BYTES_MAX;
    for number in checkpoint.segment_number()..=end.segment_number() {
        let segment = Path::new("pg_wal").join(segment_file_name(number));
        if data.join(&segment).exists() {
            tar.append_path_with_name(data.join(&segment), &segment)?;
        }
    }
    for (path, metadata) in walk(data, Path::new(""))? {
        if metadata.is_dir() || !(path.starts_with("pg_wal") || path == Path::new(CONTROL_FILE)) {
            tar.append_path_with_name(data.join(&path), &path)?;
        }
    }
    Ok(tar.finish()?)
}
