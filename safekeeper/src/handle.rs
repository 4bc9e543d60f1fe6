//! What the state machine has applied, published for the connections to wait on.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Instant;

use flint_proto::{BranchId, TenantId};
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

use crate::branch::{Branch, Move, Rejection, Stage, WalOrigin, WalPosition};
use crate::checksums::Checksums;
use crate::lull::Lull;
use crate::silence::SilenceClock;

/// This many cover a backlog of 16 GB.
const CROSSINGS_MAX: usize = 1024;

/// A branch that this group serves. It gets a new handle each time that it arrives.
pub struct BranchHandle {
    pub origin: WalOrigin,
    /// The move that brought the branch here, or 0.
    pub serial: u64,
    /// Whether the branch has been deleted or released. Waiters for `position` and `epoch` wake.
    is_withdrawn: AtomicBool,
    /// The segment files have every byte up to `end`. Waiters wake when that or the epoch moves.
    pub position: watch::Sender<WalPosition>,
    /// The epoch, for waiters that need not wake at every commit. It is never older than `sums`.
    pub epoch: watch::Sender<u64>,
    /// The checksums of the settled WAL. They are never older than `position`.
    pub sums: Mutex<Checksums>,
    /// When this member last heard from a primary, and of which epoch.
    pub heard: Mutex<Option<(u64, Instant)>>,
    /// The [`SilenceClock`]'s reading when the current epoch began, or its primary last spoke.
    pub silent_since: AtomicU64,
    /// The last epoch whose primary has told this member that it will write no more.
    pub ended_epoch: AtomicU64,
    /// The first position in each of the newest kept segments. A backlog's tails end at these.
    pub crossings: Mutex<VecDeque<WalPosition>>,
    /// What this member, as the leader, has promised to fresh readers.
    pub lull: Mutex<Lull>,
}

impl BranchHandle {
    pub fn new(branch: &Branch) -> BranchHandle {
        let mut sums = Checksums::new(branch.sums().first());
        sums.follow(branch.sums());
        BranchHandle {
            origin: branch.origin,
            serial: branch.last_move.serial,
            is_withdrawn: false.into(),
            position: watch::Sender::new(branch.position()),
            epoch: watch::Sender::new(branch.position().epoch),
            sums: sums.into(),
            heard: None.into(),
            silent_since: 0.into(),
            ended_epoch: 0.into(),
            crossings: Mutex::default(),
            lull: Mutex::default(),
        }
    }

    pub fn is_withdrawn(&self) -> bool {
        self.is_withdrawn.load(Ordering::Acquire)
    }

    fn withdraw(&self) {
        self.is_withdrawn.store(true, Ordering::Release);
        self.position.send_modify(|_| {});
        self.epoch.send_modify(|_| {});
    }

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
    /// The branches that are on their way here, or have been released.
    moving: HashSet<BranchId>,
}

#[derive(Clone, Default)]
pub struct BranchHandles {
    state: Arc<Mutex<State>>,
    finished_segment: Arc<Notify>,
    pub silence: Arc<SilenceClock>,
}

impl BranchHandles {
    /// Returns once any branch has finished a segment since the last return.
    pub async fn segment_finished(&self) {
        self.finished_segment.notified().await
    }

    pub fn get(&self, id: BranchId) -> Option<Arc<BranchHandle>> {
        self.state.lock().live.get(&id).cloned()
    }

    /// Says why a branch is missing, as the API does.
    pub fn find(&self, id: BranchId) -> Result<Arc<BranchHandle>, Rejection> {
        let state = self.state.lock();
        state.live.get(&id).cloned().ok_or(match state.moving.contains(&id) {
            true => Rejection::Elsewhere(id),
            false => Rejection::NoBranch(id),
        })
    }

    /// Says why a branch is missing to a compute or a reader, for whom it may be about to arrive.
    pub fn absence(&self, id: BranchId) -> Rejection {
        if self.is_deleted(id) { Rejection::NoBranch(id) } else { Rejection::Elsewhere(id) }
    }

    pub fn is_moving(&self, id: BranchId) -> bool {
        self.state.lock().moving.contains(&id)
    }

    pub fn all(&self) -> Vec<(BranchId, Arc<BranchHandle>)> {
        self.state.lock().live.iter().map(|(id, handle)| (*id, handle.clone())).collect()
    }

    pub fn trimmable_bytes(&self, tenant: TenantId) -> u64 {
        let state = self.state.lock();
        let own = state.live.values().filter(|handle| handle.origin.tenant == tenant);
        own.map(|handle| handle.trimmable_bytes()).sum()
    }

    pub fn is_deleted(&self, id: BranchId) -> bool {
        self.state.lock().deleted.contains(&id)
    }

    pub fn remove(&self, id: BranchId) {
        let mut state = self.state.lock();
        state.live.remove(&id).inspect(|old| old.withdraw());
        state.moving.remove(&id);
        state.deleted.insert(id);
    }

    pub fn publish(&self, id: BranchId, branch: &Branch) {
        if !branch.exists() {
            return;
        }
        let new = branch.position();
        let mut state = self.state.lock();
        let Move { serial, stage } = branch.last_move;
        if state.live.get(&id).is_none_or(|old| old.serial != serial) {
            state.live.remove(&id).inspect(|old| old.withdraw());
            if stage != Stage::Serving {
                state.moving.insert(id);
                return;
            }
            let silent_since = self.silence.now().into();
            state.moving.remove(&id);
            state
                .live
                .insert(id, Arc::new(BranchHandle { silent_since, ..BranchHandle::new(branch) }));
        }
        let handle = &state.live[&id];
        if handle.epoch.send_if_modified(|epoch| std::mem::replace(epoch, new.epoch) != new.epoch) {
            handle.silent_since.store(self.silence.now(), Ordering::Relaxed);
        }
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
            self.finished_segment.notify_one();
        }
    }
}
