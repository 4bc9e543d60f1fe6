//! What the state machine has applied, published for the connections to wait on.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Instant;

use flint_proto::{BranchId, TenantId};
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

use crate::branch::{Branch, WalOrigin, WalPosition};
use crate::checksums::Checksums;
use crate::lull::Lull;

/// This many cover a backlog of 16 GB.
const CROSSINGS_MAX: usize = 1024;

pub struct BranchHandle {
    pub origin: WalOrigin,
    /// The segment files have every byte up to `end`. Waiters wake when that or the epoch moves.
    pub position: watch::Sender<WalPosition>,
    /// The epoch, for waiters that need not wake at every commit. It is never older than `sums`.
    pub epoch: watch::Sender<u64>,
    /// The checksums of the settled WAL. They are never older than `position`.
    pub sums: Mutex<Checksums>,
    /// When this member last heard from a primary, and of which epoch.
    pub heard: Mutex<Option<(u64, Instant)>>,
    /// The last epoch whose primary has told this member that it will write no more.
    pub ended_epoch: AtomicU64,
    /// The first position in each of the newest kept segments. A backlog's tails end at these.
    pub crossings: Mutex<VecDeque<WalPosition>>,
    /// What this member, as the leader, has promised to fresh readers.
    pub lull: Mutex<Lull>,
}

impl BranchHandle {
    pub fn bytes_on_disk(&self) -> u64 {
        let accepted = self.position.borrow().accepted;
        accepted.saturating_sub(self.sums.lock().first())
    }

    /// The whole segments on the disk that hold no part of an unfinished record.
    pub fn trimmable_bytes(&self) -> u64 {
        let end = self.position.borrow().end;
        end.segment_start().saturating_sub(self.sums.lock().first())
    }
}

#[derive(Default)]
struct State {
    live: HashMap<BranchId, Arc<BranchHandle>>,
    deleted: HashSet<BranchId>,
}

#[derive(Clone, Default)]
pub struct BranchHandles(Arc<Mutex<State>>, Arc<Notify>);

impl BranchHandles {
    /// Returns once any branch has finished a segment since the last return.
    pub async fn segment_finished(&self) {
        self.1.notified().await
    }

    pub fn get(&self, id: BranchId) -> Option<Arc<BranchHandle>> {
        self.0.lock().live.get(&id).cloned()
    }

    pub fn all(&self) -> Vec<(BranchId, Arc<BranchHandle>)> {
        self.0.lock().live.iter().map(|(id, handle)| (*id, handle.clone())).collect()
    }

    pub fn trimmable_bytes(&self, tenant: TenantId) -> u64 {
        let state = self.0.lock();
        let own = state.live.values().filter(|handle| handle.origin.tenant == tenant);
        own.map(|handle| handle.trimmable_bytes()).sum()
    }

    pub fn is_deleted(&self, id: BranchId) -> bool {
        self.0.lock().deleted.contains(&id)
    }

    pub fn remove(&self, id: BranchId) {
        let mut state = self.0.lock();
        state.live.remove(&id);
        state.deleted.insert(id);
    }

    pub fn publish(&self, id: BranchId, branch: &Branch) {
        if !branch.exists() {
            return;
        }
        let new = branch.position();
        let mut state = self.0.lock();
        let handle = state.live.entry(id).or_insert_with(|| {
            let (position, epoch) = (watch::Sender::new(new), watch::Sender::new(new.epoch));
            let (origin, sums) = (branch.origin, Mutex::new(Checksums::new(branch.sums().first())));
            let (heard, ended_epoch, crossings, lull) = Default::default();
            Arc::new(BranchHandle {
                origin,
                position,
                epoch,
                sums,
                heard,
                ended_epoch,
                crossings,
                lull,
            })
        });
        handle.epoch.send_if_modified(|epoch| std::mem::replace(epoch, new.epoch) != new.epoch);
        handle.sums.lock().follow(branch.sums());
        let has_crossed = handle.position.borrow().end < new.end.segment_start();
        handle.position.send_if_modified(|position| {
            let old = std::mem::replace(position, new);
            assert!(old.epoch <= new.epoch && old.end <= new.end, "history only grows");
            (old.epoch, old.end) != (new.epoch, new.end)
        });
        if has_crossed {
            let mut crossings = handle.crossings.lock();
            let is_old = |it: &WalPosition| it.end < branch.sums().first();
            while crossings.len() >= CROSSINGS_MAX || crossings.front().is_some_and(is_old) {
                crossings.pop_front();
            }
            crossings.push_back(new);
            self.1.notify_one();
        }
    }
}
