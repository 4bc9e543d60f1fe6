//! Writes data directories, and files in them. Nothing is synced, because no directory is reused.

use std::fs::{DirBuilder, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::Context;
use flint_host::PgInstall;
use flint_host::files::{create_private_dir, missing_is_fine};
use flint_proto::bundle::BundleFile;
use nix::fcntl::{OFlag, OpenHow, ResolveFlag, openat2};

/// Returns a path under `data_root` that no run has had. Its name fits in `cluster_name`.
pub fn fresh_path(data_root: &Path, purpose: &str) -> PathBuf {
    data_root.join(format!("{purpose:.40}-{}", flint_host::random_hex(6)))
}

/// Puts these contents in `path`, for the Postgres user. Nothing may be running in it, and a
/// failure removes it.
pub fn write<'a>(
    postgres: &PgInstall,
    path: &Path,
    directories: &[String],
    files: impl IntoIterator<Item = &'a BundleFile>,
) -> anyhow::Result<()> {
    let write = || -> io::Result<()> {
        // Someone may have deleted the computes' directories together with their parent.
        let parent = path.parent().expect("a data directory is in a folder");
        if !parent.exists() {
            DirBuilder::new().create(parent)?;
            std::fs::set_permissions(parent, PermissionsExt::from_mode(0o711))?;
        }
        create_private_dir(path)?;
        for directory in directories {
            create_private_dir(&path.join(directory))?;
        }
        for file in files {
            let mut options = File::options();
            let out = options.write(true).create(true).truncate(true).mode(0o600);
            let out = out.open(path.join(&file.path))?;
            for (offset, bytes) in &file.extents {
                out.write_all_at(bytes, *offset)?;
            }
            out.set_len(file.length)?;
        }
        postgres.hand_over(path)
    };
    let result = write();
    if result.is_err() {
        remove(path);
    }
    result.with_context(|| format!("cannot write the data directory {}", path.display()))
}

/// Creates or replaces a file of a running compute. The Postgres user owns the folder, so this
/// never writes through a link that is already there.
pub fn put(dir: &Path, name: &str, contents: &[u8]) -> anyhow::Result<()> {
    let draft = dir.join(format!("{name}.draft"));
    let write = || {
        missing_is_fine(std::fs::remove_file(&draft))?;
        let mut file = File::create_new(&draft)?;
        let owner = dir.metadata()?;
        fchown(&file, Some(owner.uid()), Some(owner.gid()))?;
        file.set_permissions(PermissionsExt::from_mode(0o600))?;
        file.write_all(contents)?;
        std::fs::rename(&draft, dir.join(name))
    };
    write().with_context(|| format!("cannot write its file {name}"))
}

/// Opens a file of a running compute. The compute can put anything in its place, so this follows no
/// link on the way from `dir`, and does not wait for a pipe.
pub fn open(dir: &Path, name: &str, access: OFlag) -> io::Result<File> {
    let how = OpenHow::new()
        .flags(access | OFlag::O_NONBLOCK | OFlag::O_CLOEXEC)
        .resolve(ResolveFlag::RESOLVE_BENEATH | ResolveFlag::RESOLVE_NO_SYMLINKS);
    Ok(File::from(openat2(File::open(dir)?, name, how)?))
}

/// Reads a file of a running compute, with the time since it changed.
pub fn get(dir: &Path, name: &str, bytes_max: u64) -> io::Result<(Vec<u8>, Duration)> {
    let file = open(dir, name, OFlag::O_RDONLY)?;
    let (age, mut bytes) = (file.metadata()?.modified()?.elapsed().unwrap_or_default(), Vec::new());
    file.take(bytes_max).read_to_end(&mut bytes)?;
    Ok((bytes, age))
}

/// The text of `postmaster.pid`, or none.
pub fn pid_file(dir: &Path) -> String {
    String::from_utf8_lossy(&get(dir, "postmaster.pid", 8192).unwrap_or_default().0).into_owned()
}

pub fn remove(dir: &Path) {
    let remove = || missing_is_fine(std::fs::remove_dir_all(dir));
    // A compute that has our user id can take its own permissions away. GNU chmod follows no link.
    let unlock = |_| Command::new("chmod").args(["-Rf", "u+rwX", "--"]).arg(dir).status();
    if let Err(error) = remove().or_else(|error| unlock(error).and_then(|_| remove())) {
        tracing::info!("{} stays until the agent's next start: {error}", dir.display());
    }
}

/// Removes a data directory without making the caller wait.
pub fn discard(path: PathBuf) {
    tokio::task::spawn_blocking(move || remove(&path));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_read_follows_no_link_and_waits_for_no_pipe() {
        let dir = tempfile::tempdir().unwrap();
        let path = |name| dir.path().join(name);
        std::os::unix::fs::symlink("/etc", path("global")).unwrap();
        nix::unistd::mkfifo(&path("postmaster.pid"), nix::sys::stat::Mode::S_IRWXU).unwrap();
        assert!(path("global/passwd").exists() && get(dir.path(), "global/passwd", 9).is_err());
        assert_eq!(pid_file(dir.path()), "");
    }
}
