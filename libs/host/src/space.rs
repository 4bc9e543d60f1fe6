//! Watching a disk, so that writers can be stopped before it is full.

use std::path::Path;
use std::time::Duration;

use tokio::sync::watch;

const POLL_INTERVAL: Duration = Duration::from_millis(200);

#[derive(Debug, Clone, Copy, clap::Args)]
pub struct SpaceSettings {
    /// Writes are refused so as to keep this many megabytes of the disk free
    #[arg(long, default_value_t = 256)]
    reserve_megabytes: u32,
}

/// Whether the disk counts as full.
pub type Space = watch::Receiver<bool>;

#[derive(Debug, Clone, Copy)]
pub struct DiskUsage {
    pub used_bytes: u64,
    pub free_bytes: u64,
}

impl DiskUsage {
    /// Returns `None` on an error, which the next write to the folder will report.
    pub fn of(dir: &Path) -> Option<DiskUsage> {
        let disk = nix::sys::statvfs::statvfs(dir).ok()?;
        Some(DiskUsage {
            used_bytes: (disk.blocks() - disk.blocks_free()) * disk.fragment_size(),
            free_bytes: disk.blocks_available() * disk.fragment_size(),
        })
    }

    /// Says how much of the disk `user` takes, as the start of a sentence in a full disk's error.
    pub fn blame(self, user: impl std::fmt::Display, bytes: u64) -> String {
        format!("Of the {} MB in use, {user} holds {} MB", self.used_bytes >> 20, bytes >> 20)
    }
}

impl SpaceSettings {
    pub fn reserve_bytes(self) -> u64 {
        u64::from(self.reserve_megabytes) << 20
    }

    /// `working_bytes` is what the service needs beyond the reserve in order to free any space.
    /// Call this inside the tokio runtime.
    pub fn watch(self, dir: &Path, working_bytes: impl Fn() -> u64 + Send + 'static) -> Space {
        let (full, space) = watch::channel(false);
        let (dir, reserve) = (dir.to_owned(), u64::from(self.reserve_megabytes));
        tokio::spawn(async move {
            while reserve > 0 && !full.is_closed() {
                if let Some(disk) = DiskUsage::of(&dir) {
                    let (free, needed) = (disk.free_bytes >> 20, reserve + (working_bytes() >> 20));
                    let now = free < needed;
                    match full.send_if_modified(|before| std::mem::replace(before, now) != now) {
                        true if now => tracing::warn!(
                            "the disk of {} is full, so writes stop until it has {needed} MB free",
                            dir.display()
                        ),
                        true => tracing::info!("the disk has {free} MB free, so writes resume"),
                        false => {}
                    }
                }
                tokio::time::sleep(POLL_INTERVAL).await;
            }
        });
        space
    }
}
