//! Small files that a crash leaves whole or absent, all with mode 0600, and private folders.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;

/// Creates or replaces the file.
pub fn write_durably(path: &Path, contents: &[u8]) -> io::Result<()> {
    publish(path, contents, |draft| fs::rename(draft, path))
}

/// Creates the file, unless it exists.
pub fn create_durably(path: &Path, contents: &[u8]) -> io::Result<()> {
    publish(path, contents, |draft| match fs::hard_link(draft, path) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
        other => other,
    })
}

fn publish(
    path: &Path,
    contents: &[u8],
    give_name: impl FnOnce(&Path) -> io::Result<()>,
) -> io::Result<()> {
    let folder = path.parent().filter(|parent| *parent != Path::new("")).unwrap_or(Path::new("."));
    fs::create_dir_all(folder)?;
    let draft = folder.join(format!(".draft-{}", crate::random_hex(8)));
    let mut file = File::options().write(true).create_new(true).mode(0o600).open(&draft)?;
    let result =
        file.write_all(contents).and_then(|()| file.sync_all()).and_then(|()| give_name(&draft));
    missing_is_fine(fs::remove_file(&draft))?;
    result?;
    File::open(folder)?.sync_all()
}

/// Creates a folder and its missing parents, which only our user can enter.
pub fn create_private_dir(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// Turns a removal's "not found" error into success.
pub fn missing_is_fine(result: io::Result<()>) -> io::Result<()> {
    if_found(result).map(drop)
}

/// Turns a "not found" error into `None`.
pub fn if_found<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}
