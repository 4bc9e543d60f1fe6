//! A folder that every user can enter, for a service whose own folder only root can enter.

use std::fs::{self, DirBuilder, Permissions};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::Context;

use crate::files::missing_is_fine;

const LINK: &str = "annex";
const PREFIX: &str = "flint-annex-";

/// A folder under `/var/tmp` (or `FLINT_ANNEX_ROOT`) that belongs to one data directory.
///
/// Its name is random, and the link `annex` in the data directory points to it.
/// It holds only copies and caches, so losing it loses nothing.
#[derive(Debug)]
pub struct StagingDir {
    path: PathBuf,
}

impl StagingDir {
    /// Finds or creates the staging directory of `dir`, which the caller has locked.
    pub fn open(dir: &Path) -> anyhow::Result<StagingDir> {
        if let Some(found) = StagingDir::find(dir) {
            return Ok(found);
        }
        // The link comes first, so that a crash leaves no folder that nothing names.
        let (link, path) = (dir.join(LINK), fresh_path()?);
        missing_is_fine(fs::remove_file(&link))
            .and_then(|()| symlink(&path, &link))
            .with_context(|| format!("cannot create {}", link.display()))?;
        StagingDir::create(path)
    }

    /// Creates a staging directory to which no data directory links.
    pub(crate) fn unlinked() -> anyhow::Result<StagingDir> {
        StagingDir::create(fresh_path()?)
    }

    /// The staging directory of `dir`, if it has one.
    pub fn find(dir: &Path) -> Option<StagingDir> {
        let path = fs::read_link(dir.join(LINK)).ok()?;
        // After a cleaner has removed the folder, anyone can make another by that name.
        let found = fs::symlink_metadata(&path).ok()?;
        let ours = found.is_dir()
            && found.uid() == nix::unistd::geteuid().as_raw()
            && found.mode() & 0o022 == 0
            && path.file_name()?.to_str()?.starts_with(PREFIX);
        ours.then_some(StagingDir { path })
    }

    /// Removes the staging directory of `dir`, if it has one, with all that is in it.
    pub fn remove(dir: &Path) -> anyhow::Result<()> {
        if let Some(StagingDir { path }) = StagingDir::find(dir) {
            fs::remove_dir_all(&path)
                .with_context(|| format!("cannot remove {}", path.display()))?;
        }
        Ok(missing_is_fine(fs::remove_file(dir.join(LINK)))?)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    fn create(path: PathBuf) -> anyhow::Result<StagingDir> {
        DirBuilder::new()
            .mode(0o700)
            .create(&path)
            .and_then(|()| fs::set_permissions(&path, Permissions::from_mode(0o755)))
            .with_context(|| format!("cannot create {}", path.display()))?;
        Ok(StagingDir { path })
    }
}

fn fresh_path() -> anyhow::Result<PathBuf> {
    let root = PathBuf::from(std::env::var_os("FLINT_ANNEX_ROOT").unwrap_or("/var/tmp".into()));
    let root = root.canonicalize().with_context(|| {
        format!("cannot use {}; FLINT_ANNEX_ROOT can name another folder", root.display())
    })?;
    Ok(root.join(format!("{PREFIX}{}", crate::random_hex(8))))
}
