//! Measuring a disk, so that writers can be stopped before it is full.

use std::path::Path;

#[derive(Debug, Clone, Copy, clap::Args)]
pub struct SpaceSettings {
    /// Writes are refused so as to keep this many megabytes of the disk free
    #[arg(long, default_value_t = 256)]
    reserve_megabytes: u32,
}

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
}
