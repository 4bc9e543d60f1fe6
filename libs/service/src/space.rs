//! Watching a disk, so that writers can be stopped before it is full.

use std::path::Path;
use std::time::Duration;

use tokio::sync::watch;

const LOOK_INTERVAL: Duration = Duration::from_millis(200);

#[derive(Debug, Clone, Copy, clap::Args)]
pub struct SpaceSettings {
    /// Primaries refuse writes while the disk has less than this many megabytes free
    #[arg(long, default_value_t = 256)]
    reserve_megabytes: u32,
}

/// Whether the disk counts as full.
pub type Space = watch::Receiver<bool>;

impl SpaceSettings {
    /// Call inside the tokio runtime.
    pub fn watch(self, dir: &Path) -> Space {
        let (full, space) = watch::channel(false);
        let (dir, reserve) = (dir.to_owned(), u64::from(self.reserve_megabytes));
        tokio::spawn(async move {
            while !full.is_closed() {
                // Any other trouble with the folder shows at the next write.
                if let Ok(disk) = nix::sys::statvfs::statvfs(&dir) {
                    let free = (disk.blocks_available() * disk.fragment_size()) >> 20;
                    let now = free < reserve;
                    match full.send_if_modified(|before| std::mem::replace(before, now) != now) {
                        true if now => tracing::warn!(
                            "the disk of {} is full, so writes stop until it has {reserve} MB free",
                            dir.display()
                        ),
                        true => tracing::info!("the disk has {free} MB free, so writes resume"),
                        false => {}
                    }
                }
                tokio::time::sleep(LOOK_INTERVAL).await;
            }
        });
        space
    }
}
