//! What `ALTER SYSTEM` has changed on a running primary. The extension's `alter_system.c` writes a
//! note for each such setting: a file with the LSN of the change and the new value.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Context;
use flint_proto::settings::{BranchSetting, BranchSettings};
use flint_service::{ApiError, ApiResult};
use nix::errno::Errno;
use nix::fcntl::{Flock, FlockArg};
use nix::libc;

use crate::data_dir;

pub const NOTES: &str = "flint_settings";
const NOTES_MAX: usize = 1000;
const NOTE_BYTES_MAX: u64 = 65 << 10;
const LOCK_WAIT: Duration = Duration::from_secs(10);

pub fn read(dir: &Path) -> BranchSettings {
    let notes = dir.join(NOTES);
    let entries = std::fs::read_dir(&notes).into_iter().flatten().flatten().take(NOTES_MAX);
    let settings = entries.filter_map(|entry| {
        let name = entry.file_name().into_string().ok()?;
        let (bytes, _) = data_dir::get(dir, &format!("{NOTES}/{name}"), NOTE_BYTES_MAX).ok()?;
        let text = String::from_utf8_lossy(&bytes);
        let (lsn, value) =
            text.split_once('=').map_or((&*text, None), |(a, b)| (a, Some(b.into())));
        Some((name, BranchSetting { value, lsn: lsn.parse().ok()?, is_pending: true }))
    });
    BranchSettings(settings.collect())
}

/// Keeps `ALTER SYSTEM` waiting until the returned lock is dropped.
pub async fn lock(dir: &Path) -> ApiResult<Flock<File>> {
    let mut options = File::options();
    options.read(true).custom_flags(libc::O_NOFOLLOW | libc::O_DIRECTORY);
    let started = Instant::now();
    while started.elapsed() < LOCK_WAIT {
        let notes = options.open(dir.join(NOTES)).context("cannot open its notes of settings")?;
        match Flock::lock(notes, FlockArg::LockExclusiveNonblock) {
            Err((_, Errno::EWOULDBLOCK)) => tokio::time::sleep(Duration::from_millis(2)).await,
            other => return Ok(other.map_err(|(_, error)| error).context("cannot lock them")?),
        }
    }
    Err(ApiError::unavailable("an ALTER SYSTEM has not finished"))
}
