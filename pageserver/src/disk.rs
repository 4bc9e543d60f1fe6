//! Watching the disk, and choosing whose writes stop while it is short of space.
//!
//! The disk is *full* when its free space is down to the reserve and to what compaction needs, and
//! then every primary stops writing. It is *tight* for a margin before that, and then only the
//! tenants that take most of it stop, so that the others keep the margin.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use flint_host::DiskUsage;
use flint_proto::TenantId;
use tokio::task::block_in_place;

use crate::branches::Branches;
use crate::fairness::Tenants;
use crate::health::Health;
use crate::store::Store;

const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// The margin is a tenth of the disk within these bounds. The least is more than the WAL that a
/// primary can have written ahead of ingest when it is told to stop.
const MARGIN_BYTES_MIN: u64 = 192 << 20;
const MARGIN_BYTES_MAX: u64 = 8 << 30;

type TenantBytes = HashMap<TenantId, u64>;

pub struct DiskWatch {
    pub dir: PathBuf,
    pub reserve_bytes: u64,
    pub store: Arc<Store>,
    pub branches: Arc<Branches>,
    pub tenants: Arc<Tenants>,
    pub health: Arc<Health>,
}

impl DiskWatch {
    pub async fn run(self) {
        if self.reserve_bytes == 0 {
            return;
        }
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
        let needed = self.reserve_bytes + self.store.working_bytes();
        let margin = (disk.used_bytes + disk.free_bytes) / 10;
        let margin = margin.clamp(MARGIN_BYTES_MIN, MARGIN_BYTES_MAX);
        let (dir, is_full) = (self.dir.display(), disk.free_bytes < needed);
        match (self.health.note_disk(is_full), is_full) {
            (false, true) => tracing::warn!(
                "the disk of {dir} is full, so writes stop until it has {} MB free",
                needed >> 20
            ),
            (true, false) => {
                tracing::info!("the disk has {} MB free, so writes resume", disk.free_bytes >> 20);
            }
            _ => {}
        }
        let is_tight = disk.free_bytes < needed + margin;
        if !is_tight && when_tight.is_empty() {
            return;
        }

        let (tenants, flush) = (self.tenants.all(), self.store.flush_state());
        let (mut sizes, mut names) = (TenantBytes::new(), HashMap::new());
        for tenant in &tenants {
            let loading = *tenant.loading.lock();
            sizes.extend(loading.map(|branch| (tenant.id, self.store.branch_bytes(branch))));
        }
        for branch in self.branches.all() {
            let bytes = branch.stored_bytes.measure(&self.store, flush, branch.id);
            *sizes.entry(branch.origin.tenant).or_default() += bytes;
            names.insert(branch.origin.tenant, branch.attachment().tenant_name);
        }
        when_tight.retain(|id, _| is_tight && sizes.contains_key(id));
        let largest = if is_tight { largest_users(&sizes, when_tight, margin) } else { Vec::new() };
        for tenant in tenants {
            let (id, name) = (tenant.id, names.remove(&tenant.id).flatten());
            let name = name.map_or_else(|| format!("tenant {id}"), |it| format!("tenant \"{it}\""));
            // A tenant is told only of its own use.
            let bytes = sizes.get(&id).filter(|_| is_full || largest.contains(&id));
            let cause = bytes.map(|it| disk.blame(&name, *it) + " of pages and their history.");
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
