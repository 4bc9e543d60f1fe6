//! What records do to relations, their pages and their folders.
//!
//! Dropping or truncating a fork changes only its size. Its old pages are hidden
//! when it grows back over them, so every block below a fork's size has a version
//! that hides those of any earlier life.

use bytes::BytesMut;
use flint_pg::index::Hints;
use flint_pg::truncate::{self, MapCut};
use flint_pg::{BlockNumber, BlockTag, Fork, Oid, Record, RelFileLocator};
use flint_proto::page::READ_BLOCKS_MAX;

use super::orphans;
use super::writer::Writer;
use crate::error::IngestResult;
use crate::pages::version_of;
use crate::state::{Folder, FolderFiles, Relation, relations_in};
use crate::store::{Key, Version};

/// One record in two to the power of this asks for an image of its pages. That
/// keeps chains short on average, even on pages that nobody reads, with no count
/// to keep for each page or to lose at a restart.
const IMAGE_ODDS_BITS: u32 = 8;

impl Writer<'_> {
    pub fn change_blocks(&mut self, record: &Record) -> IngestResult<()> {
        let lsn = record.end();
        let wants_images =
            lsn.get().wrapping_mul(0x9E37_79B9_7F4A_7C15).leading_zeros() >= IMAGE_ODDS_BITS;
        // Hints can be logged after their relation's drop, and create nothing.
        if let Some(Hints { tag, .. }) = Hints::of(record)
            && Some(tag.block) < self.relation(tag.rel)?.size(tag.fork)
        {
            self.batch.push(Key::Page(tag), lsn, Version::Change(record.bytes().clone()));
        }
        for (index, block) in record.blocks().iter().enumerate() {
            let (tag, key) = (block.tag, Key::Page(block.tag));
            let mut relation = self.relation(tag.rel)?;
            if record.is_heap() && !relation.has_heap_records {
                relation.has_heap_records = true;
                self.set_relation(tag.rel, relation);
            }
            // A compute logs these pages as it evicts them, which can be after the drop.
            let orphan = tag.fork == Fork::Fsm && relation.size(Fork::Main).is_none();
            if orphan || record.ignores(block) {
                continue;
            }
            self.extend(tag, relation)?;
            if let Some(page) = record.final_image(block) {
                self.batch.push(key, lsn, version_of(page.into()));
            } else if record.blocks()[..index].iter().all(|earlier| earlier.tag != tag) {
                if block.determines_page() {
                    self.batch.push(key, lsn, Version::Absent);
                } else if wants_images {
                    self.images_wanted.push(tag);
                }
                self.batch.push(key, lsn, Version::Change(record.bytes().clone()));
            }
        }
        Ok(())
    }

    /// Makes the fork reach a block. The blocks that it gains are zeros.
    fn extend(&mut self, tag: BlockTag, mut relation: Relation) -> IngestResult<()> {
        let size = relation.size(tag.fork);
        if size.is_some_and(|size| tag.block < size) {
            return Ok(());
        }
        for block in size.unwrap_or(0)..relation.high_water(tag.fork).min(tag.block + 1) {
            let key = Key::Page(BlockTag { block, ..tag });
            self.batch.push(key, self.progress.end, Version::Absent);
            self.check_growth()?;
        }
        relation.resize(tag.fork, tag.block + 1);
        self.set_relation(tag.rel, relation);
        Ok(())
    }

    /// Creates a fork. One that exists stays as it is.
    pub fn create_fork(&mut self, rel: RelFileLocator, fork: Fork) -> IngestResult<()> {
        let mut relation = self.relation(rel)?;
        if relation.size(fork).is_none() {
            relation.resize(fork, 0);
            self.set_relation(rel, relation);
        }
        Ok(())
    }

    /// Cuts one fork, for a relation whose main fork is truncated to `blocks`.
    pub fn cut(
        &mut self,
        rel: RelFileLocator,
        fork: Fork,
        blocks: BlockNumber,
    ) -> IngestResult<()> {
        let (cut, clear_tail): (_, fn(&mut [u8], BlockNumber)) = match fork {
            Fork::Fsm => (truncate::fsm_cut(blocks), truncate::clear_fsm_tail),
            Fork::Vm => (truncate::vm_cut(blocks), truncate::clear_vm_tail),
            Fork::Main | Fork::Init => (MapCut { blocks, clear_tail: false }, |_, _| {}),
        };
        let mut relation = self.relation(rel)?;
        if relation.size(fork).is_none_or(|size| size < cut.blocks) {
            return Ok(());
        }
        if cut.clear_tail {
            let block = cut.blocks - 1;
            let old = self.pages.reader(self.branch, self.stored()?).read(
                rel,
                fork,
                block..cut.blocks,
            )?;
            let mut page = BytesMut::from(&old[0][..]);
            clear_tail(&mut page, blocks);
            if page != old[0] {
                let key = Key::Page(BlockTag { rel, fork, block });
                self.batch.push(key, self.progress.end, Version::Whole(page.freeze()));
            }
        }
        relation.resize(fork, cut.blocks);
        self.set_relation(rel, relation);
        Ok(())
    }

    pub fn drop_relation(&mut self, rel: RelFileLocator) -> IngestResult<()> {
        self.orphans.forget(&mut self.batch, self.progress.end, rel);
        let relation = self.relation(rel)?;
        if relation.exists() {
            self.set_relation(rel, relation.dropped());
        }
        self.check_growth()
    }

    pub fn drop_folder(&mut self, folder: Folder) -> IngestResult<()> {
        self.empty_folder(folder, None)
    }

    /// A key must get only one version ahead, so those that `source` will replace get none here.
    fn empty_folder(&mut self, folder: Folder, source: Option<Folder>) -> IngestResult<()> {
        let Folder { database, tablespace } = folder;
        for found in relations_in(self.stored()?, Some(database), Some(tablespace)) {
            let (rel, relation) = found?;
            self.orphans.forget(&mut self.batch, self.progress.end, rel);
            self.blocks_added_by_record -= relation.blocks();
            let twin = source.map(|it| RelFileLocator {
                tablespace: it.tablespace,
                database: it.database,
                ..rel
            });
            let twin = twin.map(|twin| Relation::load(&mut self.stored()?, twin)).transpose()?;
            if !twin.is_some_and(|twin| twin.exists()) {
                self.set_relation_ahead(rel, relation.dropped())?;
            }
        }
        self.tables.folders.remove(&mut self.batch, self.progress.end, &folder);
        self.orphans.forget(&mut self.batch, self.progress.end, orphans::of_folder(folder));
        Ok(())
    }

    /// Copies every fork. The pages may not fit in memory, so they are written ahead.
    pub fn copy_folder(&mut self, source: Folder, target: Folder) -> IngestResult<()> {
        self.empty_folder(target, Some(source))?;
        let (lsn, Folder { database, tablespace }) = (self.progress.end, target);
        for found in relations_in(self.stored()?, Some(source.database), Some(source.tablespace)) {
            let (from, relation) = found?;
            let rel = RelFileLocator { tablespace, database, ..from };
            let mut copy = Relation::load(&mut self.stored()?, rel)?.dropped();
            copy.has_heap_records = relation.has_heap_records;
            for fork in Fork::ALL {
                let Some(size) = relation.size(fork) else { continue };
                copy.resize(fork, size);
                for first in (0..size).step_by(READ_BLOCKS_MAX.into()) {
                    let blocks = first..size.min(first.saturating_add(READ_BLOCKS_MAX.into()));
                    let pages =
                        self.pages.reader(self.branch, self.stored()?).read(from, fork, blocks)?;
                    for (block, page) in (first..).zip(pages) {
                        let key = Key::Page(BlockTag { rel, fork, block });
                        self.ahead.push(key, lsn, version_of(page));
                    }
                    self.check_growth()?;
                }
            }
            self.blocks_added_by_record += copy.blocks();
            self.set_relation_ahead(rel, copy)?;
        }
        let files = self.tables.folders.rows().get(&source).cloned().unwrap_or_default();
        self.change_folder(target, |copy| *copy = files);
        Ok(())
    }

    pub fn drop_tablespace(&mut self, tablespace: Oid) {
        let is_inside = |folder: &Folder, _: &_| folder.tablespace == tablespace;
        self.tables.folders.remove_all(&mut self.batch, self.progress.end, is_inside);
        self.tables.tablespaces.remove(&mut self.batch, self.progress.end, &tablespace);
    }

    /// Creates the folder if it is new.
    pub fn change_folder(&mut self, folder: Folder, change: impl FnOnce(&mut FolderFiles)) {
        let mut files = self.tables.folders.rows().get(&folder).cloned().unwrap_or_default();
        change(&mut files);
        self.tables.folders.insert(&mut self.batch, self.progress.end, folder, files);
    }

    pub fn relation(&mut self, rel: RelFileLocator) -> IngestResult<Relation> {
        if let Some(relation) = self.relations.get(&rel) {
            return Ok(*relation);
        }
        let relation = Relation::load(&mut self.stored()?, rel)?;
        self.relations.insert(rel, relation);
        Ok(relation)
    }

    /// The current record must not look the relation up afterwards.
    fn set_relation_ahead(&mut self, rel: RelFileLocator, relation: Relation) -> IngestResult<()> {
        self.relations.remove(&rel);
        self.ahead.put(Key::Relation(rel), self.progress.end, &relation);
        self.check_growth()
    }

    /// The current record must have looked the relation up.
    fn set_relation(&mut self, rel: RelFileLocator, relation: Relation) {
        let old = self.relations.insert(rel, relation).unwrap_or_default();
        self.blocks_added_by_record += relation.blocks() - old.blocks();
        self.batch.put(Key::Relation(rel), self.progress.end, &relation);
        // Postgres makes a database's folder in another tablespace on first use, with no record.
        if relation.exists() && !self.tables.folders.rows().contains_key(&Folder::of(rel)) {
            self.change_folder(Folder::of(rel), |_| {});
        }
    }
}
