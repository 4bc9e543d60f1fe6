//! What records do to transactions, their locks and the SLRUs.

use std::collections::HashSet;
use std::iter::once;
use std::ops::RangeInclusive;

use bytes::Bytes;
use flint_pg::files::two_phase_file;
use flint_pg::slru::{self as layout, MultiXactMember, PAGES_PER_SEGMENT, Slru, XactStatus};
use flint_pg::wal::{ExclusiveLock, Prepare, XactEnd};
use flint_pg::{FullXid, Lsn, MultiXactId, Oid, POSTGRES_EPOCH_MICROS, Xid};

use super::writer::Writer;
use crate::error::IngestResult;
use crate::slru::{Edit, Page, csn_key_of, key_of, kind_of};
use crate::state::{Clock, Lock};
use crate::store::{Key, StoreError, Version};

/// A record that sets more entries of one SLRU than this has its pages written ahead.
pub const EDITS_HELD_MAX: usize = 4096;
/// Each time that this many more pages are cached, those without unwritten edits are dropped.
const PAGES_PER_PRUNING: usize = 64;

impl Writer<'_> {
    pub fn commit_transaction(&mut self, end: &mut XactEnd, origin: u16) -> IngestResult<()> {
        let last = end.subxids.last().copied().unwrap_or(end.xid);
        let xids = self.end_transaction(end, XactStatus::Committed)?;
        self.adopt_relations_of(&xids);
        let (lsn, next_xid) = (self.progress.end, self.progress.next_xid);
        self.edit_pages(&xids, |xid| csn_key_of(next_xid.widen(xid)), |xids| Edit::Csn(lsn, xids))?;
        if self.cluster.settings.track_commit_timestamp {
            let edit = |xids| Edit::CommitTs { time: end.commit_time(), origin, xids };
            self.edit_pages(&xids, |xid| key_of(Slru::CommitTs, xid.get()), edit)?;
            let newest = &mut self.cluster.counters.newest_commit_ts_xid;
            if newest.precedes(last) {
                *newest = last;
            }
        }
        Ok(())
    }

    /// Returns the xids that ended, sorted by number. It takes the subxids out of `end`.
    pub fn end_transaction(
        &mut self,
        end: &mut XactEnd,
        status: XactStatus,
    ) -> IngestResult<Vec<Xid>> {
        let mut xids = std::mem::take(&mut end.subxids);
        xids.reserve_exact(1);
        xids.insert(0, end.xid);
        xids.iter().for_each(|xid| self.observe(*xid));
        xids.sort_unstable_by_key(|xid| xid.get());
        xids.dedup();
        let edit = |xids| Edit::Status(status, xids);
        self.edit_pages(&xids, |xid| key_of(Slru::Xact, xid.get()), edit)?;
        self.release_locks(&xids);
        let time = self.clock.time.max(end.time.saturating_add(POSTGRES_EPOCH_MICROS));
        self.clock = Clock { lsn: self.progress.end, time };
        self.batch.put(Key::Clock, self.progress.end, &self.clock);
        if end.prepared {
            let xid = self.progress.next_xid.widen(end.xid);
            self.tables.prepared.remove(&mut self.batch, self.progress.end, &xid);
        }
        if let Some(origin) = end.origin {
            self.advance_origin(origin.id, origin.lsn, false);
        }
        end.dropped.iter().try_for_each(|rel| self.drop_relation(*rel))?;
        self.advance_oldest_running()?;
        Ok(xids)
    }

    pub fn prepare(&mut self, prepare: Prepare) -> IngestResult<()> {
        once(&prepare.xid).chain(&prepare.subxids).for_each(|xid| self.observe(*xid));
        let (lsn, xid) = (self.progress.end, self.progress.next_xid.widen(prepare.xid));
        self.make_room(4 * prepare.state.len())?;
        // A slice would keep the buffer that it shares with other records.
        let state = Bytes::copy_from_slice(&prepare.state);
        self.tables.prepared.insert(&mut self.batch, lsn, xid, state);
        self.adopt_relations_of(&[prepare.xid]);
        self.adopt_relations_of(&prepare.subxids);
        // Locks move to the top-level xid, so that they too outlive a shutdown checkpoint.
        let inherited = self.release_locks(&prepare.subxids);
        let inherited = inherited.iter().map(|lock| (lock.database, lock.relation));
        let listed = prepare.locks.iter().map(|lock| (lock.database, lock.relation));
        for (database, relation) in inherited.chain(listed) {
            self.hold(Lock { xid, database, relation })?;
        }
        if let Some(origin) = prepare.origin {
            self.advance_origin(origin.id, origin.lsn, false);
        }
        Ok(())
    }

    /// Holds a lock unless its transaction has ended: a checkpoint's list can follow that end.
    pub fn lock(&mut self, lock: ExclusiveLock) -> IngestResult<()> {
        self.observe(lock.xid);
        let xid = self.progress.next_xid.widen(lock.xid);
        if lock.xid.is_normal() && !self.is_retired(xid) && !self.has_ended(lock.xid)? {
            self.hold(Lock { xid, database: lock.database, relation: lock.relation })?;
        }
        Ok(())
    }

    fn hold(&mut self, lock: Lock) -> IngestResult<()> {
        if !self.tables.locks.rows().contains_key(&lock) {
            self.tables.locks.insert(&mut self.batch, self.progress.end, lock, ());
        }
        self.check_growth()
    }

    fn release_locks(&mut self, xids: &[Xid]) -> Vec<Lock> {
        let mut released = Vec::new();
        for xid in xids {
            let xid = self.progress.next_xid.widen(*xid);
            let held = self.tables.locks.rows().range(first_lock(xid)..first_lock(xid.next()));
            let before = released.len();
            released.extend(held.map(|(lock, ())| *lock));
            for lock in &released[before..] {
                self.tables.locks.remove(&mut self.batch, self.progress.end, lock);
            }
        }
        released
    }

    /// Notes that below `xid` only prepared transactions are running.
    pub fn retire_below(&mut self, xid: FullXid) -> IngestResult<()> {
        let xid = xid.min(self.progress.next_xid);
        self.cluster.retired_below = self.cluster.retired_below.max(xid);
        let old = self.tables.locks.rows().range(..first_lock(xid)).map(|(lock, ())| *lock);
        for lock in old.filter(|lock| self.is_retired(lock.xid)).collect::<Vec<_>>() {
            self.tables.locks.remove(&mut self.batch, self.progress.end, &lock);
        }
        self.advance_oldest_running()
    }

    /// Notes that the primary has stopped or been replaced.
    ///
    /// The oldest running xid cannot pass a prepared transaction. So that a compute can tell
    /// which later ones crashed, those get a CSN that no snapshot reaches, as they do in replay.
    pub fn retire_all(&mut self) -> IngestResult<()> {
        let (marked_below, next) = (self.cluster.retired_below, self.progress.next_xid);
        self.retire_below(next)?;
        self.end_temporary_slots();
        let mut prepared = HashSet::new();
        for state in self.tables.prepared.rows().values() {
            let prepare = Prepare::from_file(two_phase_file(state).into());
            let prepare = prepare.map_err(StoreError::Damaged)?;
            prepared.extend(once(prepare.xid).chain(prepare.subxids));
        }
        let (mut xid, mut crashed) = (self.progress.oldest_running_xid.max(marked_below), vec![]);
        while xid < next {
            if !prepared.contains(&xid.xid()) && !self.has_ended(xid.xid())? {
                crashed.push(xid.xid());
                self.make_room(2 * size_of_val(&crashed[..]))?;
            }
            xid = xid.next();
        }
        let edit = |xids| Edit::Csn(Lsn::MAX, xids);
        self.edit_pages(&crashed, |xid| csn_key_of(next.widen(xid)), edit)
    }

    fn is_retired(&self, xid: FullXid) -> bool {
        xid < self.cluster.retired_below && !self.tables.prepared.rows().contains_key(&xid)
    }

    fn has_ended(&mut self, xid: Xid) -> IngestResult<bool> {
        let key = key_of(Slru::Xact, xid.get());
        self.cache_page(key)?;
        Ok(matches!(self.slru_pages[&key].status(xid), XactStatus::Committed | XactStatus::Aborted))
    }

    /// Passes each xid once. A prepared transaction's subxids need no care: they
    /// are above its xid, where this stops, and they end when it does.
    fn advance_oldest_running(&mut self) -> IngestResult<()> {
        let mut oldest = self.progress.oldest_running_xid;
        if self.is_retired(oldest) {
            let prepared =
                self.tables.prepared.rows().range(oldest..self.cluster.retired_below).next();
            oldest = prepared.map_or(self.cluster.retired_below, |(xid, _)| *xid);
        }
        while oldest < self.progress.next_xid && self.has_ended(oldest.xid())? {
            oldest = oldest.next();
        }
        self.progress.oldest_running_xid = oldest;
        Ok(())
    }

    /// Creation records can be out of order, so each sets the next one's offset too.
    pub fn create_multixact(
        &mut self,
        id: MultiXactId,
        offset: u32,
        members: Vec<MultiXactMember>,
    ) -> IngestResult<()> {
        for (id, offset) in layout::multixact_offsets(id, offset, members.len()) {
            self.edit_page(
                key_of(Slru::MultiXactOffsets, id.get()),
                &Edit::Offset(id, offset),
                false,
            )?;
        }
        self.advance_next_multi(id.next(), offset.wrapping_add(members.len() as u32));
        members.iter().for_each(|member| self.observe(member.xid));
        self.make_room(2 * size_of_val(&members[..]))?;
        let placed: Vec<_> = (0..).map(|index| offset.wrapping_add(index)).zip(members).collect();
        let key = |(offset, _)| key_of(Slru::MultiXactMembers, offset);
        self.edit_pages(&placed, key, Edit::Members)
    }

    pub fn truncate_slru(&mut self, slru: Slru, cutoff_page: u64) -> IngestResult<()> {
        self.remove_segments(slru, |segment| slru.segment_precedes(segment, cutoff_page))
    }

    pub fn remove_segments(&mut self, slru: Slru, goes: impl Fn(u64) -> bool) -> IngestResult<()> {
        let kind = kind_of(slru);
        let page_goes = |key| matches!(key, Key::Slru(_, page) if goes(page / PAGES_PER_SEGMENT));
        self.remove_pages(Key::Slru(kind, 0)..=Key::Slru(kind, u64::MAX), page_goes)
    }

    /// The CSN log is cut with the commit log.
    pub fn truncate_csns(&mut self, oldest: FullXid) -> IngestResult<()> {
        let kept = csn_key_of(oldest);
        self.remove_pages(csn_key_of(FullXid::new(0))..=kept, |key| key != kept)
    }

    fn remove_pages(
        &mut self,
        range: RangeInclusive<Key>,
        goes: impl Fn(Key) -> bool,
    ) -> IngestResult<()> {
        let mut stored = self.stored()?;
        for key in stored.keys(range) {
            let key = key?;
            if goes(key) && Page::load(&mut stored, key)?.exists() {
                self.ahead.push(key, self.progress.end, Version::Absent);
                self.slru_pages.remove(&key);
                self.check_growth()?;
            }
        }
        self.write_ahead()
    }

    /// Makes one edit for each stretch of entries that share a page. A page must have only one.
    fn edit_pages<T: Copy>(
        &mut self,
        entries: &[T],
        key: impl Fn(T) -> Key,
        edit: impl Fn(Vec<T>) -> Edit,
    ) -> IngestResult<()> {
        let goes_ahead = entries.len() > EDITS_HELD_MAX;
        for stretch in entries.chunk_by(|left, right| key(*left) == key(*right)) {
            self.edit_page(key(stretch[0]), &edit(stretch.to_vec()), goes_ahead)?;
        }
        Ok(())
    }

    fn edit_page(&mut self, key: Key, edit: &Edit, goes_ahead: bool) -> IngestResult<()> {
        self.cache_page(key)?;
        let page = self.slru_pages.get_mut(&key).expect("it has just been cached");
        let batch = if goes_ahead { &mut self.ahead } else { &mut self.batch };
        page.edit(batch, key, self.progress.end, edit);
        self.check_growth()
    }

    fn cache_page(&mut self, key: Key) -> IngestResult<()> {
        if self.slru_pages.contains_key(&key) {
            return Ok(());
        }
        if self.slru_pages.len() % PAGES_PER_PRUNING == PAGES_PER_PRUNING - 1 {
            self.branch.check_open()?;
            self.write_ahead()?;
            self.slru_pages.retain(|key, _| self.batch.newest_of(*key).is_some());
        }
        // This view has what the current record has written ahead. If that is from before a crash,
        // making the same edit again changes nothing.
        let page = Page::load(self.stored()?.move_to(self.progress.end), key)?;
        self.slru_pages.insert(key, page);
        Ok(())
    }
}

fn first_lock(xid: FullXid) -> Lock {
    Lock { xid, database: Oid::INVALID, relation: Oid::INVALID }
}
