//! The state of a branch that ingest keeps in memory, and the batch that stores its changes.

use flint_pg::{BlockTag, Lsn, MultiXactId, RelFileLocator, Xid};
use flint_service::Shutdown;
use foldhash::{HashMap, HashMapExt};

use super::orphans::Orphans;
use crate::branch::Branch;
use crate::kept::{self, AlteredSettings, Chunks, Rewrites, Slots};
use crate::pages::Pages;
use crate::slru;
use crate::state::{Clock, Cluster, IngestProgress, Relation, Tables};
use crate::store::{Batch, Key, Result, Store, StoreView, TableId};

pub const BATCH_BYTES_MAX: usize = 4 << 20;
/// A writer caches this many relations and SLRU pages between batches. With more it starts afresh.
const RELATIONS_KEPT_MAX: usize = 16_384;
const SLRU_PAGES_KEPT_MAX: usize = 16;

/// A branch as of the last record applied. Its fields are ahead of the store by
/// exactly `batch`, so whatever is not in `relations` or `slru_pages` can be read
/// from the store. After an error other than bad WAL it must be dropped.
pub struct Writer<'a> {
    pub(super) store: &'a Store,
    pub(super) pages: &'a Pages,
    pub(super) shutdown: &'a Shutdown,
    pub(super) branch: &'a Branch,
    pub(super) batch: Batch,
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
        store: &'a Store,
        pages: &'a Pages,
        shutdown: &'a Shutdown,
        branch: &'a Branch,
    ) -> Result<Writer<'a>> {
        let view = &mut store.view(branch.id, branch.ingested());
        Ok(Writer {
            store,
            pages,
            shutdown,
            branch,
            batch: Batch::default(),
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
    pub fn stored(&self) -> StoreView<'a> {
        self.store.view(self.branch.id, self.branch.ingested())
    }

    pub fn write(&self, batch: Batch) -> Result<()> {
        batch.newest().for_each(|(key, lsn)| self.branch.changes.note(key, lsn));
        self.store.write(self.branch.id, batch)
    }

    /// Writes the batch, and only then lets readers see it.
    pub fn commit(&mut self) -> Result<()> {
        if self.batch.bytes() == 0 {
            return Ok(());
        }
        let batch = std::mem::take(&mut self.batch);
        self.write(batch)?;
        self.branch.advance(self.progress.end);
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
