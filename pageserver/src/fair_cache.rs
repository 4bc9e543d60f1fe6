//! A cache in which room is made at the cost of the tenant that has most.

use std::hash::Hash;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use flint_proto::TenantId;
use foldhash::HashMap;
use foldhash::fast::RandomState;
use lru::LruCache;

use crate::panics::SharedMutex;

/// A tenant that has not used the cache for this long gives up its entries first.
const IDLE_TIME: Duration = Duration::from_secs(600);
/// Choosing the tenant looks at all of them, so one choice lasts for this many evictions.
const EVICTIONS_PER_CHOICE: usize = 32;

/// Identifies a branch, or a tenant's store, in the caches. A branch that is deleted and attached
/// again gets a new id, since its ingest starts over.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct AttachmentId {
    pub tenant: TenantId,
    number: u64,
}

impl AttachmentId {
    pub fn new(tenant: TenantId) -> AttachmentId {
        static ATTACHMENTS: AtomicU64 = AtomicU64::new(0);
        AttachmentId { tenant, number: ATTACHMENTS.fetch_add(1, Ordering::Relaxed) }
    }
}

pub struct FairCache<K, V> {
    weight_max: usize,
    weigh: fn(&V) -> usize,
    state: SharedMutex<State<K, V>>,
}

struct State<K, V> {
    /// Invariant: no part is empty, and their weights add up to `weight`.
    parts: HashMap<TenantId, Part<K, V>>,
    weight: usize,
    /// The tenant that makes room, and how many more entries it gives up.
    victim: Option<(TenantId, usize)>,
}

struct Part<K, V> {
    entries: LruCache<(u64, K), V, RandomState>,
    weight: usize,
    used_at: Instant,
}

impl<K: Hash + Eq, V: Clone> FairCache<K, V> {
    pub fn new(weight_max: usize, weigh: fn(&V) -> usize) -> Self {
        let state = State { parts: HashMap::default(), weight: 0, victim: None };
        FairCache { weight_max, weigh, state: SharedMutex::new(state) }
    }

    pub fn get(&self, branch: AttachmentId, key: K) -> Option<V> {
        let now = Instant::now();
        let mut state = self.state.lock();
        let part = state.parts.get_mut(&branch.tenant)?;
        part.used_at = now;
        part.entries.get(&(branch.number, key)).cloned()
    }

    /// Works like [`get`](Self::get) for several keys, and takes the lock once.
    pub fn get_all(&self, branch: AttachmentId, keys: impl Iterator<Item = K>) -> Vec<Option<V>> {
        let now = Instant::now();
        let mut state = self.state.lock();
        let mut part = state.parts.get_mut(&branch.tenant);
        part.iter_mut().for_each(|part| part.used_at = now);
        keys.map(|key| part.as_mut()?.entries.get(&(branch.number, key)).cloned()).collect()
    }

    /// Adds an entry. One that is there already stays if `is_better` says so.
    pub fn put(&self, branch: AttachmentId, key: K, value: V, is_better: impl FnOnce(&V) -> bool) {
        let (mut state, key) = (self.state.lock(), (branch.number, key));
        let part = state.parts.entry(branch.tenant).or_insert_with(|| Part {
            entries: LruCache::unbounded_with_hasher(RandomState::default()),
            weight: 0,
            used_at: Instant::now(),
        });
        if part.entries.peek(&key).is_some_and(is_better) {
            return;
        }
        let added = (self.weigh)(&value);
        let removed = part.entries.put(key, value).map_or(0, |old| (self.weigh)(&old));
        part.weight = part.weight + added - removed;
        state.weight = state.weight + added - removed;
        while state.weight > self.weight_max {
            state.evict(self.weigh);
        }
    }

    pub fn forget(&self, tenant: TenantId) {
        let mut state = self.state.lock();
        let part = state.parts.remove(&tenant);
        state.weight -= part.as_ref().map_or(0, |it| it.weight);
        state.victim = None;
        // The entries are freed after the lock.
        drop(state);
    }
}

impl<K: Hash + Eq, V> State<K, V> {
    fn evict(&mut self, weigh: fn(&V) -> usize) {
        let (tenant, left) = self.victim.take().unwrap_or_else(|| {
            let now = Instant::now();
            let rank = |part: &Part<K, V>| (now > part.used_at + IDLE_TIME, part.weight);
            let most = self.parts.iter().max_by_key(|(_, part)| rank(part));
            (*most.expect("the cache is not empty").0, EVICTIONS_PER_CHOICE)
        });
        let part = self.parts.get_mut(&tenant).expect("a victim has entries");
        let removed = part.entries.pop_lru().map_or(0, |(_, value)| weigh(&value));
        (part.weight, self.weight) = (part.weight - removed, self.weight - removed);
        if part.entries.is_empty() {
            self.parts.remove(&tenant);
        } else if left > 1 {
            self.victim = Some((tenant, left - 1));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_scan_pushes_out_only_what_exceeds_an_equal_share() {
        let cache = FairCache::new(1000, |()| 1);
        let [small, large, scan] = [(); 3].map(|()| AttachmentId::new(TenantId::random()));
        let fill = |branch, count| (0..count).for_each(|key| cache.put(branch, key, (), |_| false));
        let kept = |branch| (0..10_000).filter(|key| cache.get(branch, *key).is_some()).count();
        fill(small, 200);
        fill(large, 800);
        fill(scan, 10_000);
        assert_eq!((kept(small), kept(large) + kept(scan)), (200, 800));
        assert!(kept(large).abs_diff(400) <= EVICTIONS_PER_CHOICE);
    }
}
