//! The folder in which an import keeps its copy.

use std::fs::{self, Metadata, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::Context;
use flint_host::{DirLock, random_hex};
use nix::unistd::geteuid;

use crate::output::progress;

const PREFIX: &str = "flint-import-";
/// The data directory of the copy.
pub const DATA: &str = "data";
/// The data directory of the empty cluster that parses the source's configuration.
pub const PARSER: &str = "parser";
/// The folder in which an older cluster is upgraded.
pub const UPGRADE: &str = "upgrade";

/// The folder is removed when this is dropped, or by the next import if this one is killed.
pub struct Scratch {
    pub path: PathBuf,
    _lock: DirLock,
}

impl Scratch {
    pub fn new(parent: &Path) -> anyhow::Result<Scratch> {
        let make = || {
            remove_abandoned(parent)?;
            let path = parent.canonicalize()?.join(format!("{PREFIX}{}", random_hex(8)));
            let scratch = Scratch { _lock: DirLock::acquire(&path)?, path };
            // The Postgres user has to reach the data directory, which keeps others out itself.
            fs::set_permissions(&scratch.path, Permissions::from_mode(0o711))?;
            anyhow::Ok(scratch)
        };
        make().with_context(|| format!("cannot make a scratch folder in {}", parent.display()))
    }
}

fn remove_abandoned(parent: &Path) -> anyhow::Result<()> {
    for entry in fs::read_dir(parent)? {
        let entry = entry?;
        let is_own_folder = |it: Metadata| it.is_dir() && it.uid() == geteuid().as_raw();
        let is_ours = entry.file_name().to_string_lossy().starts_with(PREFIX)
            && entry.metadata().is_ok_and(is_own_folder);
        // A folder without data may be one that another import has not locked yet.
        if is_ours
            && [DATA, PARSER].iter().any(|name| entry.path().join(name).exists())
            && let Ok(Some(lock)) = DirLock::try_acquire(&entry.path())
        {
            drop(Scratch { path: entry.path(), _lock: lock });
        }
    }
    Ok(())
}

impl Drop for Scratch {
    fn drop(&mut self) {
        // A program that has just been killed may create one more file.
        let remove = || fs::remove_dir_all(&self.path);
        if let Err(error) = remove().or_else(|_| remove()) {
            progress(format_args!("cannot remove {}: {error}", self.path.display()));
        }
    }
}
