//! Removing history that a branch no longer retains.
//!
//! A branch's retention is narrowed in the store, and for readers, before anything is removed.
//! Writes survive a crash in order, so the store never claims an LSN that it has lost.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use flint_pg::{Lsn, PAGE_SIZE, RelFileLocator};
use flint_proto::BranchId;
use flint_proto::pageserver_api::Retention;
use flint_service::{RepeatedErrorLog, Shutdown};
use tokio::sync::Semaphore;
use tokio::task::{JoinSet, block_in_place};

use crate::branch::Branch;
use crate::branches::Branches;
use crate::error::{ReadError, ReadResult};
use crate::pages::Pages;
use crate::slru;
use crate::state::Relation;
use crate::store::{Key, Store, StoreError, Sweep, SweptBytes};

const LOOK_INTERVAL: Duration = Duration::from_secs(1);
/// A pass reads the whole branch, so the next waits until WAL of 1/8 of that size has expired.
const EXPIRED_SHARE: u64 = 8;
/// The next pass is also due once passes would read no more than this on average.
const READ_BYTES_PER_SECOND: f64 = 30e6;
const KEYS_PER_STEP: usize = 256;
/// A page's old versions are replaced by an image once they have this much besides their base.
const FOLD_BYTES_MIN: usize = 2048;
/// Each key range of this size is compacted if it lost a quarter. RocksDB gets to the others.
const STRETCH_BYTES: u64 = 256 << 20;
/// So is one of which dropped pages were this share, since a tenant drops tables to get space back.
const DROPPED_SHARE: u64 = 100;
/// Passes run side by side, one for each tenant, so that a slow one holds up only its own tenant.
static PASSES: Semaphore = Semaphore::const_new(4);

struct LastPass {
    retention: Arc<Retention>,
    kept_bytes: u64,
    rested_at: Instant,
}

pub struct Collector {
    pub store: Arc<Store>,
    pub pages: Arc<Pages>,
    pub branches: Arc<Branches>,
    pub shutdown: Shutdown,
}

pub async fn regularly(collector: Collector) {
    let collector = Arc::new(collector);
    let Collector { branches, shutdown, .. } = &*collector;
    let mut error_log = RepeatedErrorLog::new("remove old history");
    let mut done = HashMap::<BranchId, LastPass>::new();
    let (mut passes, mut under_way) = (JoinSet::new(), HashSet::new());
    while shutdown.run_until_cancelled(tokio::time::sleep(LOOK_INTERVAL)).await.is_some() {
        while let Some(Ok((id, outcome))) = passes.try_join_next() {
            under_way.remove(&id);
            done.extend(error_log.note(outcome).flatten().map(|last| (id, last)));
        }
        for branch in branches.all() {
            let retention = branch.retention();
            let is_due = done.get(&branch.id).is_none_or(|last| {
                // A branch that is deleted and attached again retains everything once more.
                let expired = retention.from.saturating_sub(last.retention.from);
                last.retention != retention
                    && (expired > last.kept_bytes / EXPIRED_SHARE
                        || Instant::now() > last.rested_at
                        || is_short_of_space(&branch))
            });
            if is_due && retention.from > branch.origin.start_lsn && under_way.insert(branch.id) {
                let collector = collector.clone();
                passes.spawn(async move { (branch.id, collect(&collector, &branch).await) });
            }
        }
        done.retain(|id, _| branches.get(*id).is_some());
    }
    passes.join_all().await;
}

/// Returns `None` if a shutdown or the branch's deletion interrupts the pass.
async fn collect(collector: &Collector, branch: &Branch) -> ReadResult<Option<LastPass>> {
    let _turns = (branch.tenant.collection_turn.acquire().await, PASSES.acquire().await);
    let (_before_any_deletion, started) = (branch.tasks.token(), Instant::now());
    let retention = branch.retention();
    let pass = || Pass::new(collector, branch, &retention).run();
    let SweptBytes { kept, removed } = match block_in_place(|| branch.contain("collection", pass)) {
        Err(ReadError::Closing | ReadError::Deleted) => return Ok(None),
        outcome => outcome?,
    };
    branch.note_collected(retention.from);
    tracing::debug!(branch = %branch.id, "removed {removed} bytes in {:.1?}", started.elapsed());
    let rested_at = Instant::now() + Duration::from_secs_f64(kept as f64 / READ_BYTES_PER_SECOND);
    Ok(Some(LastPass { retention, kept_bytes: kept, rested_at }))
}

fn is_short_of_space(branch: &Branch) -> bool {
    branch.tenant.pace.stop_cause().is_some()
}

struct Pass<'a> {
    collector: &'a Collector,
    branch: &'a Branch,
    /// The retained LSNs in descending order, beginning with the cutoff.
    points: Vec<Lsn>,
    /// The last relation that was looked at, as of each point.
    relation: Option<(RelFileLocator, Vec<Relation>)>,
    /// The pages in the current stretch that are beyond their fork's end at every point.
    dropped_pages: u64,
}

impl<'a> Pass<'a> {
    fn new(collector: &'a Collector, branch: &'a Branch, retention: &Retention) -> Pass<'a> {
        let points = [retention.from].into_iter().chain(retention.points.iter().rev().copied());
        Pass { collector, branch, points: points.collect(), relation: None, dropped_pages: 0 }
    }

    fn run(mut self) -> ReadResult<SweptBytes> {
        let (store, id) = (&self.collector.store, self.branch.id);
        let (mut total, mut stretch) = (SweptBytes::default(), SweptBytes::default());
        let (mut stretch_start, mut next) = (Key::FIRST, Some(Key::FIRST));
        while let Some(first) = next {
            self.branch.check_open()?;
            let mut keys = store.own_keys(id, first..=Key::LAST, KEYS_PER_STEP + 1)?;
            next = if keys.len() > KEYS_PER_STEP { keys.pop() } else { None };
            stretch += self.step(&keys)?;
            if next.is_none() || stretch.kept + stretch.removed > STRETCH_BYTES {
                let end = next.unwrap_or(Key::LAST);
                let divisor = if is_short_of_space(self.branch) { 30 } else { 3 };
                let dropped = std::mem::take(&mut self.dropped_pages) * PAGE_SIZE as u64;
                if stretch.removed > stretch.kept / divisor
                    || dropped.min(stretch.removed) > stretch.kept / DROPPED_SHARE
                {
                    store.compact(id, stretch_start..=end)?;
                }
                total += std::mem::take(&mut stretch);
                stretch_start = end;
            }
        }
        Ok(total)
    }

    fn step(&mut self, keys: &[Key]) -> ReadResult<SweptBytes> {
        let (store, id, cutoff) = (&self.collector.store, self.branch.id, self.points[0]);
        let (mut sweep, mut long) = (store.sweep(id, cutoff), Vec::new());
        for key in keys {
            long.extend(self.sweep(&mut sweep, *key)?.map(|lsn| (*key, lsn)));
        }
        let first = sweep.finish()?;
        // An image takes space at once, and can be larger than the versions that it replaces.
        if is_short_of_space(self.branch) {
            return Ok(first);
        }

        let (mut view, mut pages) = (store.view(id, cutoff), Vec::new());
        for &(key, lsn) in &long {
            match key {
                Key::Page(tag) => pages.push((tag, lsn)),
                _ => slru::Page::load(view.move_to(lsn), key)?.store_image(store, id, key)?,
            }
        }
        match self.collector.pages.reader(self.branch, view).store_images(&pages) {
            // These pages keep their chains, and a read of one reports what is wrong with it.
            Err(error @ (ReadError::Rebuild { .. } | ReadError::Busy(_))) => {
                tracing::info!(branch = %id, "some old versions stay: {error}");
            }
            outcome => outcome?,
        }

        let mut sweep = store.sweep(id, cutoff);
        for (key, _) in long {
            self.sweep(&mut sweep, key)?;
        }
        let folded = sweep.finish()?.removed;
        Ok(SweptBytes { kept: first.kept.saturating_sub(folded), removed: first.removed + folded })
    }

    /// Removes a key's old versions. Returns the LSN at which an image would let more be removed.
    fn sweep(&mut self, sweep: &mut Sweep<'_>, key: Key) -> Result<Option<Lsn>, StoreError> {
        let foldable = match key {
            // A block beyond its fork's end is never read, and gets a base when the fork grows.
            Key::Page(tag) => {
                self.look_at(tag.rel)?;
                let relations = self.relation.iter().flat_map(|(_, all)| all);
                let points = self.points.iter().zip(relations);
                let points = points.filter(|(_, then)| Some(tag.block) < then.size(tag.fork));
                self.dropped_pages += u64::from(points.clone().next().is_none());
                sweep.key(key, points.map(|(point, _)| *point))?
            }
            Key::Slru(..) => sweep.key(key, self.points.iter().copied())?,
            _ => sweep.key(key, self.points.iter().copied()).map(|_| None)?,
        };
        Ok(foldable.filter(|part| part.extra_bytes >= FOLD_BYTES_MIN).map(|part| part.lsn))
    }

    fn look_at(&mut self, rel: RelFileLocator) -> Result<(), StoreError> {
        if self.relation.as_ref().is_none_or(|(last, _)| *last != rel) {
            let view = &mut self.collector.store.view(self.branch.id, self.points[0]);
            let all = self.points.iter().map(|point| Relation::load(view.move_to(*point), rel));
            self.relation = Some((rel, all.collect::<Result<_, _>>()?));
        }
        Ok(())
    }
}
