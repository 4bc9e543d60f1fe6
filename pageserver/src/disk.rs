//! Watching the disk, sizing the cache on it, and choosing whose writes stop while it is short of
//! space.
//!
//! The cache gives way to everything else, so only versions that are not yet in the object store
//! can fill the disk. It is *full* when they have reached `--disk-megabytes`, or when its free
//! space is down to the reserve, and then every primary stops writing. It is *tight* for a margin
//! before that, and then only the tenants that take most of it stop, so that the others keep the
//! margin.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use flint_host::DiskUsage;
use flint_proto::TenantId;
use tokio::task::block_in_place;

use crate::branches::Branches;
use crate::fairness::Tenants;
use crate::health::Health;

const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// The margin is a tenth of the disk within these bounds. The least is more than the WAL that a
/// primary can have written ahead of ingest when it is told to stop.
const MARGIN_BYTES_MIN: u64 = 192 << 20;
const MARGIN_BYTES_MAX: u64 = 8 << 30;

/// The cache leaves the margin free, or this much, which is room for others on the same disk.
const SPARE_BYTES_MAX: u64 = 2 << 30;
/// The cache can have this much however little is free, or a quarter of the limit.
const CACHE_BYTES_MIN: u64 = 16 << 20;
/// A compaction writes its output before it removes its input, and can take up to this much.
const COMPACTION_BYTES_MAX: u64 = 1 << 30;
/// Changes can take this much under any limit, since they wait for the safekeepers to offload WAL.
const UNSEALED_BYTES_MIN: u64 = 64 << 20;

type TenantBytes = HashMap<TenantId, u64>;

pub struct DiskWatch {
    pub dir: PathBuf,
    pub reserve_bytes: u64,
    pub limit_bytes: u64,
    pub branches: Arc<Branches>,
    pub tenants: Arc<Tenants>,
    pub health: Arc<Health>,
}

impl DiskWatch {
    pub async fn run(self) {
        // What each tenant took when the disk became tight. It is empty while there is room.
        let mut when_tight = TenantBytes::new();
        loop {
            if let Some(disk) = DiskUsage::of(&self.dir) {
                block_in_place(|| self.look(disk, &mut when_tight));
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }

    fn look(&self, disk: DiskUsage, when_tight: &mut TenantBytes) {
        let (stores, mut sizes) = (&self.tenants.stores, TenantBytes::new());
        let (mut stored, mut unflushed) = (stores.catalog.disk_bytes(), 0);
        for tenant in self.tenants.open() {
            let (on_disk, in_memory) = tenant.store.local_bytes();
            (stored, unflushed) = (stored + on_disk, unflushed + in_memory);
            sizes.insert(tenant.id, on_disk + in_memory);
        }
        let size = self.limit_bytes.min(disk.used_bytes + disk.free_bytes);
        let margin = (size / 10).clamp(MARGIN_BYTES_MIN, MARGIN_BYTES_MAX).min(size / 4);
        let compaction =
            sizes.values().max().map_or(0, |most| COMPACTION_BYTES_MAX.min(stored).min(*most));
        let (cache, needed) = (&stores.files.disk, self.reserve_bytes + unflushed + compaction);
        let cache_min = CACHE_BYTES_MIN.min(self.limit_bytes / 4);
        let on_disk =
            (disk.free_bytes + cache.bytes().saturating_sub(cache_min)).saturating_sub(needed);
        let unused = self.limit_bytes.saturating_sub(stored + cache_min);
        let spare = on_disk.saturating_sub(margin.min(SPARE_BYTES_MAX));
        cache.resize(cache_min + spare.min(unused));
        let in_limit = self.limit_bytes.max(UNSEALED_BYTES_MIN).saturating_sub(stored + cache_min);
        let room = if self.reserve_bytes == 0 { in_limit } else { on_disk.min(in_limit) };

        let (dir, is_full) = (self.dir.display(), room == 0);
        match (self.health.note_disk(is_full), is_full) {
            (false, true) => tracing::warn!(
                "the disk of {dir} is full, so writes stop until it has {} MB free, and less than \
                 --disk-megabytes waits for the object store",
                needed >> 20
            ),
            (true, false) => {
                tracing::info!("the disk has {} MB free, so writes resume", disk.free_bytes >> 20);
            }
            _ => {}
        }
        let is_tight = room < margin;
        if !is_tight && when_tight.is_empty() {
            return;
        }

        let (tenants, mut names) = (self.tenants.all(), HashMap::new());
        for branch in self.branches.all() {
            sizes.entry(branch.origin.tenant).or_default();
            names.insert(branch.origin.tenant, branch.attachment().tenant_name);
        }
        when_tight.retain(|id, _| is_tight && sizes.contains_key(id));
        let largest = if is_tight { largest_users(&sizes, when_tight, margin) } else { Vec::new() };
        for tenant in tenants {
            let (id, name) = (tenant.id, names.remove(&tenant.id).flatten());
            let name = name.map_or_else(|| format!("tenant {id}"), |it| format!("tenant \"{it}\""));
            // A tenant is told only of its own use.
            // One whose changes go on to the object store is paced, and need not stop early.
            let stops = is_full || largest.contains(&id) && tenant.store.is_stalled.load(Relaxed);
            let bytes = sizes.get(&id).filter(|_| stops);
            let cause = bytes.map(|it| {
                disk.blame(&name, *it) + " of changes that are not yet in the object store."
            });
            match (tenant.pace.stop_writes(cause.as_deref()), cause.is_some()) {
                (false, true) if !is_full => tracing::warn!(
                    "the disk of {dir} is full for {name}, which holds {} MB of it, so its writes \
                     stop until the disk has {} MB free",
                    sizes[&id] >> 20,
                    (needed + margin) >> 20
                ),
                (true, false) if !is_tight => tracing::info!("the writes of {name} resume"),
                _ => {}
            }
        }
    }
}

/// The tenants that stop while the disk is tight: those near the top that are above the average,
/// and any that has since taken a quarter of the margin. A lone tenant has nobody to leave it to.
fn largest_users(sizes: &TenantBytes, when_tight: &mut TenantBytes, margin: u64) -> Vec<TenantId> {
    let most = sizes.values().copied().max().unwrap_or(0);
    let average = sizes.values().sum::<u64>() / sizes.len().max(1) as u64;
    let mut stops = |id: TenantId, bytes: u64| {
        let growth = bytes.saturating_sub(*when_tight.entry(id).or_insert(bytes));
        let is_large = bytes > average && bytes >= most / 2 && bytes >= margin / 8;
        sizes.len() > 1 && (is_large || growth > margin / 4)
    };
    sizes.iter().filter(|(id, bytes)| stops(**id, **bytes)).map(|(id, _)| *id).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_largest_and_the_fastest_growing_tenants_stop_first() {
        let stopped = |before: &[u64], now: &[u64]| {
            let named = |sizes: &[u64]| -> TenantBytes {
                (0..).map(|it| TenantId::from_bytes([it; 16])).zip(sizes.to_vec()).collect()
            };
            let mut ids = largest_users(&named(now), &mut named(before), 400);
            ids.sort();
            ids.iter().map(|id| id.as_bytes()[0]).collect::<Vec<_>>()
        };
        assert_eq!(stopped(&[], &[900, 800, 10, 10]), [0, 1]);
        assert_eq!(stopped(&[], &[9000, 3000, 1, 1, 1, 1]), [0]);
        assert_eq!(stopped(&[900, 10, 10], &[900, 111, 100]), [0, 1]);
        for (before, now) in [(&[][..], &[500, 500][..]), (&[1], &[900]), (&[], &[20, 10])] {
            assert!(stopped(before, now).is_empty());
        }
    }
}
