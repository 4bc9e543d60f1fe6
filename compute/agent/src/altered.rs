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
/// `ALTER SYSTEM` lets a branch's settings have 64 kB, and each note adds an LSN.
const NOTES_BYTES_MAX: u64 = 128 << 10;
const LOCK_WAIT: Duration = Duration::from_secs(10);

/// Returns nothing if there is more than `ALTER SYSTEM` could have written.
pub fn read(dir: &Path) -> BranchSettings {
    let entries = std::fs::read_dir(dir.join(NOTES)).into_iter().flatten().flatten();
    let mut room = Some(NOTES_BYTES_MAX);
    let settings = entries.take(NOTES_MAX).filter_map(|entry| {
        let name = entry.file_name().into_string().ok()?;
        let (bytes, _) = data_dir::get(dir, &format!("{NOTES}/{name}"), room? + 1).ok()?;
        room = room?.checked_sub(bytes.len() as u64);
        let text = String::from_utf8_lossy(&bytes);
        let (lsn, value) =
            text.split_once('=').map_or((&*text, None), |(a, b)| (a, Some(b.into())));
        Some((name, BranchSetting { value, lsn: lsn.parse().ok()?, is_pending: true }))
    });
    let settings = settings.collect();
    room.map_or_else(BranchSettings::default, |_| BranchSettings(settings))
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn notes_that_are_too_large_are_not_passed_on() {
        let dir = tempfile::tempdir().unwrap();
        let folder = dir.path().join(NOTES);
        std::fs::create_dir(&folder).unwrap();
        let counts = ["a", "b", "c"].map(|name| {
            std::fs::write(folder.join(name), format!("0/8={}", "x".repeat(60_000))).unwrap();
            read(dir.path()).0.len()
        });
        assert_eq!(counts, [1, 2, 0]);
    }
}
