//! What records do to transactions, their locks and the SLRUs.

use std::collections::HashSet;
use std::collections::hash_map::Entry;
use std::iter::once;
use std::ops::RangeInclusive;

use flint_pg::files::two_phase_file;
use flint_pg::slru::{self as layout, MultiXactMember, PAGES_PER_SEGMENT, Slru, XactStatus};
use flint_pg::wal::{ExclusiveLock, Prepare, XactEnd};
use flint_pg::{FullXid, Lsn, MultiXactId, Oid, Xid};

use super::writer::Writer;
use crate::slru::{Edit, Page, csn_key_of, key_of, kind_of};
use crate::state::{Clock, Lock};
use crate::store::{Batch, Key, Result, StoreError, Version};

/// The time from the Unix epoch to Postgres's.
const POSTGRES_EPOCH_MICROS: i64 = 946_684_800_000_000;

impl Writer<'_> {
    pub fn commit_transaction(&mut self, end: &XactEnd, origin: u16) -> Result<()> {
        let xids = self.end_transaction(end, XactStatus::Committed)?;
        self.adopt_relations_of(&xids);
        let (lsn, next_xid) = (self.progress.end, self.progress.next_xid);
        self.edit_pages(&xids, |xid| csn_key_of(next_xid.widen(xid)), |xids| Edit::Csn(lsn, xids))?;
        if self.cluster.settings.track_commit_timestamp {
            let edit = |xids| Edit::CommitTs { time: end.commit_time(), origin, xids };
            self.edit_pages(&xids, |xid| key_of(Slru::CommitTs, xid.get()), edit)?;
            let newest = &mut self.cluster.counters.newest_commit_ts_xid;
            let last = end.subxids.last().copied().unwrap_or(end.xid);
            if newest.precedes(last) {
                *newest = last;
            }
        }
        Ok(())
    }

    /// Returns the xids that ended.
    pub fn end_transaction(&mut self, end: &XactEnd, status: XactStatus) -> Result<Vec<Xid>> {
        let xids: Vec<Xid> = once(end.xid).chain(end.subxids.iter().copied()).collect();
        xids.iter().for_each(|xid| self.observe(*xid));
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

    pub fn prepare(&mut self, prepare: Prepare) {
        once(&prepare.xid).chain(&prepare.subxids).for_each(|xid| self.observe(*xid));
        let (lsn, xid) = (self.progress.end, self.progress.next_xid.widen(prepare.xid));
        self.tables.prepared.insert(&mut self.batch, lsn, xid, prepare.state);
        self.adopt_relations_of(&[&[prepare.xid], &prepare.subxids[..]].concat());
        // Locks move to the top-level xid, so that they too outlive a shutdown checkpoint.
        let inherited = self.release_locks(&prepare.subxids);
        let inherited = inherited.iter().map(|lock| (lock.database, lock.relation));
        let listed = prepare.locks.iter().map(|lock| (lock.database, lock.relation));
        for (database, relation) in inherited.chain(listed) {
            self.hold(Lock { xid, database, relation });
        }
        if let Some(origin) = prepare.origin {
            self.advance_origin(origin.id, origin.lsn, false);
        }
    }

    /// Holds a lock unless its transaction has ended: a checkpoint's list can follow that end.
    pub fn lock(&mut self, lock: ExclusiveLock) -> Result<()> {
        self.observe(lock.xid);
        let xid = self.progress.next_xid.widen(lock.xid);
        if lock.xid.is_normal() && !self.is_retired(xid) && !self.has_ended(lock.xid)? {
            self.hold(Lock { xid, database: lock.database, relation: lock.relation });
        }
        Ok(())
    }

    fn hold(&mut self, lock: Lock) {
        if !self.tables.locks.rows().contains_key(&lock) {
            self.tables.locks.insert(&mut self.batch, self.progress.end, lock, ());
        }
    }

    fn release_locks(&mut self, xids: &[Xid]) -> Vec<Lock> {
        let mut released = Vec::new();
        for xid in xids {
            let xid = self.progress.next_xid.widen(*xid);
            let held = self.tables.locks.rows().range(first_lock(xid)..first_lock(xid.next()));
            released.extend(held.map(|(lock, ())| *lock));
        }
        for lock in &released {
            self.tables.locks.remove(&mut self.batch, self.progress.end, lock);
        }
        released
    }

    /// Notes that below `xid` only prepared transactions are running.
    pub fn retire_below(&mut self, xid: FullXid) -> Result<()> {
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
    pub fn retire_all(&mut self) -> Result<()> {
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
            }
            xid = xid.next();
        }
        let edit = |xids| Edit::Csn(Lsn::MAX, xids);
        self.edit_pages(&crashed, |xid| csn_key_of(next.widen(xid)), edit)
    }

    fn is_retired(&self, xid: FullXid) -> bool {
        xid < self.cluster.retired_below && !self.tables.prepared.rows().contains_key(&xid)
    }

    fn has_ended(&mut self, xid: Xid) -> Result<bool> {
        let (page, _) = self.slru_page(key_of(Slru::Xact, xid.get()))?;
        Ok(matches!(page.status(xid), XactStatus::Committed | XactStatus::Aborted))
    }

    /// Passes each xid once. A prepared transaction's subxids need no care: they
    /// are above its xid, where this stops, and they end when it does.
    fn advance_oldest_running(&mut self) -> Result<()> {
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
    ) -> Result<()> {
        for (id, offset) in layout::multixact_offsets(id, offset, members.len()) {
            self.edit_page(key_of(Slru::MultiXactOffsets, id.get()), &Edit::Offset(id, offset))?;
        }
        self.advance_next_multi(id.next(), offset.wrapping_add(members.len() as u32));
        members.iter().for_each(|member| self.observe(member.xid));
        let placed: Vec<_> = (0..).map(|index| offset.wrapping_add(index)).zip(members).collect();
        let key = |(offset, _)| key_of(Slru::MultiXactMembers, offset);
        self.edit_pages(&placed, key, Edit::Members)
    }

    pub fn truncate_slru(&mut self, slru: Slru, cutoff_page: u64) -> Result<()> {
        self.remove_segments(slru, |segment| slru.segment_precedes(segment, cutoff_page))
    }

    pub fn remove_segments(&mut self, slru: Slru, goes: impl Fn(u64) -> bool) -> Result<()> {
        let kind = kind_of(slru);
        let page_goes = |key| matches!(key, Key::Slru(_, page) if goes(page / PAGES_PER_SEGMENT));
        self.remove_pages(Key::Slru(kind, 0)..=Key::Slru(kind, u64::MAX), page_goes)
    }

    /// The CSN log is cut with the commit log.
    pub fn truncate_csns(&mut self, oldest: FullXid) -> Result<()> {
        let kept = csn_key_of(oldest);
        self.remove_pages(csn_key_of(FullXid::new(0))..=kept, |key| key != kept)
    }

    fn remove_pages(
        &mut self,
        range: RangeInclusive<Key>,
        goes: impl Fn(Key) -> bool,
    ) -> Result<()> {
        let mut stored = self.stored();
        for key in stored.keys(range)? {
            if goes(key) && Page::load(&mut stored, key)?.exists() {
                self.batch.push(key, self.progress.end, Version::Absent);
                self.slru_pages.insert(key, Page::ABSENT);
            }
        }
        Ok(())
    }

    /// Makes one edit for each stretch of entries that share a page.
    fn edit_pages<T: Copy>(
        &mut self,
        entries: &[T],
        key: impl Fn(T) -> Key,
        edit: impl Fn(Vec<T>) -> Edit,
    ) -> Result<()> {
        entries
            .chunk_by(|left, right| key(*left) == key(*right))
            .try_for_each(|stretch| self.edit_page(key(stretch[0]), &edit(stretch.to_vec())))
    }

    fn edit_page(&mut self, key: Key, edit: &Edit) -> Result<()> {
        let lsn = self.progress.end;
        let (page, batch) = self.slru_page(key)?;
        page.edit(batch, key, lsn, edit);
        Ok(())
    }

    fn slru_page(&mut self, key: Key) -> Result<(&mut Page, &mut Batch)> {
        let page = match self.slru_pages.entry(key) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(unknown) => {
                let stored = &mut self.store.view(self.branch.id, self.branch.ingested());
                unknown.insert(Page::load(stored, key)?)
            }
        };
        Ok((page, &mut self.batch))
    }
}

fn first_lock(xid: FullXid) -> Lock {
    Lock { xid, database: Oid::INVALID, relation: Oid::INVALID }
}
