//! Helpers for file I/O.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::Path;
use std::sync::OnceLock;
use std::time::Duration;

use flint_service::Shutdown;
use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};

/// Up to this many bytes go to or from the page cache faster than the runtime moves to another
/// thread and back. That covers the pieces into which bulk WAL is cut beside a neighbour.
const INLINE_BYTES_MAX: usize = 192 << 10;
const SPACE_RETRY_PAUSE: Duration = Duration::from_millis(100);

/// A shutdown ends the waits of [`when_space_allows`].
pub static SHUTDOWN: OnceLock<Shutdown> = OnceLock::new();

/// Repeats a write for as long as the disk has no room for it. Never pass a sync of a file that
/// is kept: after one has failed, the next can succeed without having written anything.
pub fn when_space_allows<T>(mut write: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    let mut warned = false;
    loop {
        match write() {
            Err(error)
                if matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded)
                    && SHUTDOWN.get().is_some_and(|shutdown| !shutdown.is_cancelled()) =>
            {
                if !std::mem::replace(&mut warned, true) {
                    tracing::warn!("the disk is full, so commits wait: {error}");
                }
                tokio::task::block_in_place(|| std::thread::sleep(SPACE_RETRY_PAUSE));
            }
            outcome => return outcome,
        }
    }
}

/// Runs work on `bytes` bytes that are expected to be in the page cache. Much of it
/// would hold up heartbeats, so then the runtime moves to another thread meanwhile.
pub fn run_sized<T>(bytes: usize, work: impl FnOnce() -> T) -> T {
    if bytes <= INLINE_BYTES_MAX { work() } else { tokio::task::block_in_place(work) }
}

/// Makes a file's contents, or a folder's names, durable.
pub fn sync(path: &Path) -> io::Result<()> {
    File::open(path).and_then(|file| file.sync_all()).map_err(failed("sync", path))
}

/// Lets the kernel reuse the memory of a file's first bytes, which are synced and unlikely to
/// be read. Left alone, WAL would sweep through all of the page cache.
pub fn uncache(file: &File, bytes: usize) {
    posix_fadvise(file, 0, bytes as i64, PosixFadviseAdvice::POSIX_FADV_DONTNEED).ok();
}

/// Creates a folder, if it is missing, so that it survives a power cut.
pub fn create_folder(path: &Path) -> io::Result<()> {
    fs::create_dir_all(path).map_err(failed("create", path))?;
    sync(&path.join(".."))
}

/// Adds the file's name to an error.
pub fn failed<'a>(verb: &'a str, path: &'a Path) -> impl FnOnce(io::Error) -> io::Error + 'a {
    move |error| io::Error::new(error.kind(), format!("cannot {verb} {}: {error}", path.display()))
}
