//! The state of a branch that ingest keeps in memory, and the batch that stores its changes.

use flint_pg::{BlockTag, Lsn, MultiXactId, PAGE_SIZE, RelFileLocator, Xid};
use foldhash::{HashMap, HashMapExt};

use super::orphans::Orphans;
use crate::branch::Branch;
use crate::error::{IngestError, IngestResult};
use crate::fairness::{INGEST_BYTES, MemoryLease, Shortage};
use crate::kept::{self, AlteredSettings, Chunks, Rewrites, Slots};
use crate::pages::Pages;
use crate::slru;
use crate::state::{Clock, Cluster, IngestProgress, Relation, Tables};
use crate::store::{Batch, Key, Result, StoreView, TableId};

/// A batch is written once it takes this much memory.
const BATCH_BYTES_MAX: usize = INGEST_BYTES / 3 * 2;
/// The same, while so many branches apply WAL that full batches would take too much together.
const CROWDED_BATCH_BYTES_MAX: usize = 1 << 20;
/// Between its turns a branch can hold this much without asking the budget.
const RESTING_BYTES: usize = 2 << 20;
/// A record is in memory up to this many times while it is decoded and applied.
const RECORD_COPIES: usize = 3;
/// A writer caches this many relations and SLRU pages between batches. With more it starts afresh.
const RELATIONS_KEPT_MAX: usize = 16_384;
const SLRU_PAGES_KEPT_MAX: usize = 16;

/// A branch as of the last record applied. Its fields are ahead of the store by
/// exactly `batch`, so whatever is not in `relations` or `slru_pages` can be read
/// from the store. After an error it is good only for [`salvage`](Self::salvage).
pub struct Writer<'a> {
    pub(super) pages: &'a Pages,
    pub(super) branch: &'a Branch,
    pub(super) batch: Batch,
    /// Versions of the current record that are too many to hold. They are written before its batch.
    /// No reader looks at their LSN until that batch is written, and after a crash the same keys
    /// are written again. A key that gets a change here must get no other version at this LSN.
    pub(super) ahead: Batch,
    pub(super) memory: MemoryLease<'a>,
    /// Memory that ingest has waited for is kept until it has passed the record at this LSN.
    loaded_at: Lsn,
    /// The end of the last batch that was written.
    pub(super) committed: Lsn,
    /// The length of the record that is being received or applied.
    pub(super) record_bytes: usize,
    /// The relations' growth since the branch was attached, up to the last whole record.
    pub(super) blocks_added: i64,
    pub(super) blocks_added_by_record: i64,
    /// While a record is applied, `end` is already that record's.
    pub(super) progress: IngestProgress,
    pub(super) cluster: Cluster,
    pub(super) clock: Clock,
    pub(super) tables: Tables,
    pub(super) slots: Slots,
    pub(super) rewrites: Rewrites,
    pub(super) altered: AlteredSettings,
    pub(super) chunks: Chunks,
    pub(super) orphans: Orphans,
    pub(super) relations: HashMap<RelFileLocator, Relation>,
    pub(super) slru_pages: HashMap<Key, slru::Page>,
    pub(super) images_wanted: Vec<BlockTag>,
}

impl<'a> Writer<'a> {
    pub fn load(
        pages: &'a Pages,
        branch: &'a Branch,
        memory: MemoryLease<'a>,
    ) -> IngestResult<Writer<'a>> {
        branch.wait_for_ancestors()?;
        // A summary that the branch began with can be older than the store's manifest.
        let (store, gate) = (&branch.tenant.store, branch.tenant.ingest_gate.write());
        branch.note_sealed(&store.snapshot()?.manifest);
        let (loaded_at, blocks_added, _) = branch.blocks_added();
        let view = &mut store.view(branch.id, loaded_at)?;
        drop(gate);
        Ok(Writer {
            pages,
            branch,
            batch: Batch::default(),
            ahead: Batch::default(),
            memory,
            loaded_at,
            committed: loaded_at,
            record_bytes: 0,
            blocks_added,
            blocks_added_by_record: 0,
            progress: view.require(Key::Progress)?,
            cluster: view.require(Key::Cluster)?,
            clock: view.require(Key::Clock)?,
            tables: Tables::load(view)?,
            slots: kept::slots(&branch.origin, view)?,
            rewrites: Rewrites::load(view, TableId::Rewrites)?,
            altered: AlteredSettings::load(view, TableId::Settings)?,
            chunks: Chunks::load(view, TableId::Chunks)?,
            orphans: Orphans::load(view)?,
            relations: HashMap::new(),
            slru_pages: HashMap::new(),
            images_wanted: Vec::new(),
        })
    }

    /// Opens a view of the branch as the store has it, without the batch.
    pub fn stored(&self) -> Result<StoreView<'a>> {
        self.branch.tenant.store.view(self.branch.id, self.committed)
    }

    /// Writes a batch, and only then lets readers see the branch up to `end`.
    fn write(&mut self, batch: &Batch, end: Option<Lsn>) -> IngestResult<()> {
        let (branch, tenant) = (self.branch, &self.branch.tenant);
        tenant.pace.before_write(&tenant.store, batch.bytes(), || branch.check_open().is_err());
        let _no_new_manifest = tenant.ingest_gate.read();
        self.check_position()?;
        tenant.store.write(branch.id, batch)?;
        if let Some(end) = end {
            branch.advance(end, self.blocks_added);
            self.committed = end;
        }
        Ok(())
    }

    /// After a skip, the store may no longer have the state that this writer has been reading.
    fn check_position(&self) -> IngestResult<()> {
        if self.branch.ingested() == self.committed { Ok(()) } else { Err(IngestError::Overtaken) }
    }

    pub fn write_ahead(&mut self) -> IngestResult<()> {
        if self.ahead.bytes() == 0 {
            return Ok(());
        }
        let mut ahead = std::mem::take(&mut self.ahead);
        // This keeps an upload from having these versions before the object store has their record.
        ahead.put(Key::Ahead, self.progress.end, &self.progress.end);
        self.write(&ahead, None)
    }

    pub fn batch_bytes_max(&self) -> usize {
        if self.branch.tenant.batches.is_full() { CROWDED_BATCH_BYTES_MAX } else { BATCH_BYTES_MAX }
    }

    /// Every loop whose length a record decides calls this in each round.
    pub fn check_growth(&mut self) -> IngestResult<()> {
        if self.ahead.memory_bytes() >= self.batch_bytes_max() / 2 {
            self.branch.check_open()?;
            self.write_ahead()?;
        }
        self.make_room(0)
    }

    /// Gets the memory for all that the writer holds, and for `extra_bytes`.
    pub fn make_room(&mut self, extra_bytes: usize) -> IngestResult<()> {
        let caches = self.slru_pages.len() * PAGE_SIZE
            + self.relations.len() * 2 * size_of::<(RelFileLocator, Relation)>();
        let record = RECORD_COPIES * self.record_bytes + extra_bytes;
        let working = self.table_bytes() + self.batch.memory_bytes() + caches + record;
        Ok(self.memory.grow_to(working.saturating_sub(INGEST_BYTES))?)
    }

    /// Keeps only the memory that is needed between turns. It fails if others should have that now.
    pub fn end_turn(&mut self) -> IngestResult<()> {
        let held = self.table_bytes() + RECORD_COPIES * self.record_bytes;
        let (needed, is_receiving) =
            (held.saturating_sub(RESTING_BYTES), self.record_bytes > RESTING_BYTES / RECORD_COPIES);
        self.memory.grow_to(needed)?;
        if self.progress.end > self.loaded_at || (!is_receiving && self.memory.is_wanted()) {
            self.memory.shrink_to(needed);
        }
        match !is_receiving && self.memory.is_wanted() {
            true => Err(Shortage::InUse(needed).into()),
            false => Ok(()),
        }
    }

    fn table_bytes(&self) -> usize {
        self.tables.memory_bytes()
            + self.slots.memory_bytes()
            + self.rewrites.memory_bytes()
            + self.altered.memory_bytes()
            + self.chunks.memory_bytes()
            + self.orphans.memory_bytes()
    }

    /// Stores the whole records in the batch, after the next one has failed.
    pub fn salvage(&mut self) -> IngestResult<()> {
        drop(self.branch.tenant.ingest_gate.read());
        self.check_position()?;
        let Some(end) = self.batch.newest_of(Key::Progress) else { return Ok(()) };
        let batch = std::mem::take(&mut self.batch).up_to(end);
        self.write(&batch, Some(end))
    }

    pub fn commit(&mut self) -> IngestResult<()> {
        if self.batch.bytes() == 0 {
            return Ok(());
        }
        let batch = std::mem::take(&mut self.batch);
        self.write(&batch, Some(self.progress.end))?;
        if self.relations.len() > RELATIONS_KEPT_MAX {
            self.relations = HashMap::new();
        }
        if self.slru_pages.len() > SLRU_PAGES_KEPT_MAX {
            self.slru_pages = HashMap::new();
        }
        Ok(())
    }

    pub fn adopt_relations_of(&mut self, xids: &[Xid]) {
        self.orphans.adopt(&mut self.batch, self.progress.end, self.progress.next_xid, xids);
    }

    /// Moves the next xid past one that a record mentions.
    pub fn observe(&mut self, xid: Xid) {
        self.progress.next_xid = self.progress.next_xid.advanced_past(xid);
    }

    pub fn advance_next_multi(&mut self, next: MultiXactId, offset: u32) {
        let counters = &mut self.cluster.counters;
        if counters.next_multi.precedes(next) {
            counters.next_multi = next;
        }
        if (offset.wrapping_sub(counters.next_multi_offset) as i32) > 0 {
            counters.next_multi_offset = offset;
        }
    }

    pub fn advance_origin(&mut self, origin: u16, remote: Lsn, force: bool) {
        if force || self.tables.origins.rows().get(&origin).is_none_or(|known| *known < remote) {
            self.tables.origins.insert(&mut self.batch, self.progress.end, origin, remote);
        }
    }
}
