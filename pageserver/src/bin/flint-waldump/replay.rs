//! Replays WAL onto plain files, one block at a time as the page server does.
//!
//! The result is for comparing with what Postgres's own recovery makes of the
//! same WAL. It has relations, SLRUs, relation maps, prepared transactions and
//! origins, but no server can be started on it.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use flint_host::PgInstall;
use flint_host::files::missing_is_fine;
use flint_pageserver::redo::{RedoJob, RedoPool};
use flint_pg::slru::{self, PAGES_PER_SEGMENT, Slru, XactStatus};
use flint_pg::wal::{OriginProgress, XactEnd};
use flint_pg::{
    BLOCKS_PER_FILE, BlockTag, ControlFile, Effect, Fork, FullXid, Lsn, Oid, PAGE_SIZE, Record,
    RelFileLocator, files, page, truncate,
};

use crate::compare::Comparison;

const PENDING_BYTES_MAX: usize = 64 << 20;

pub struct Replay {
    dir: PathBuf,
    redo: Comparison,
    /// The waiting jobs, in WAL order for each block. `newest` has the index of a block's last.
    jobs: Vec<RedoJob>,
    newest: HashMap<BlockTag, usize>,
    pending_bytes: usize,
    next_xid: FullXid,
    commit_timestamps: bool,
    origins: BTreeMap<u16, Lsn>,
}

impl Replay {
    pub fn new(base: &Path, dir: PathBuf, pg_dir: &Path) -> Result<Replay> {
        copy_dir(base, &dir).with_context(|| format!("cannot copy to {}", dir.display()))?;
        let control = ControlFile::parse(&fs::read(dir.join("global/pg_control"))?)?;
        let origins = flint_host::files::if_found(fs::read(dir.join(files::ORIGINS_PATH)))?;
        let origins = origins.map_or(Some(Vec::new()), |file| files::parse_origins_file(&file));
        Ok(Replay {
            dir,
            redo: Comparison::new(RedoPool::new(Arc::new(PgInstall::open(pg_dir)?), 1)),
            jobs: Vec::new(),
            newest: HashMap::new(),
            pending_bytes: 0,
            next_xid: control.checkpoint().next_xid,
            commit_timestamps: control.settings().track_commit_timestamp,
            origins: origins.context("the file of origins is damaged")?.into_iter().collect(),
        })
    }

    pub fn apply(&mut self, record: &Record) -> Result<()> {
        self.next_xid = self.next_xid.advanced_past(record.xid());
        self.apply_effect(record, record.effect()?)?;
        for block in record.blocks().iter().filter(|block| !record.ignores(block)) {
            let image = record.final_image(block).map(Bytes::from);
            let needs_redo = image.is_none();
            if block.determines_page() || !self.newest.contains_key(&block.tag) {
                let base = if block.determines_page() { image } else { self.read(block.tag)? };
                self.newest.insert(block.tag, self.jobs.len());
                self.jobs.push(RedoJob { block: block.tag, base, records: Vec::new() });
                self.pending_bytes += PAGE_SIZE;
            }
            if needs_redo {
                let records = &mut self.jobs[self.newest[&block.tag]].records;
                records.push((record.end(), record.bytes().clone()));
                self.pending_bytes += record.bytes().len();
                self.redo.name(record);
            }
        }
        if self.pending_bytes > PENDING_BYTES_MAX { self.flush() } else { Ok(()) }
    }

    pub fn finish(mut self) -> Result<()> {
        self.flush()?;
        println!("{}", self.redo.summary());
        Ok(fs::write(self.dir.join(files::ORIGINS_PATH), files::origins_file(self.origins))?)
    }

    fn flush(&mut self) -> Result<()> {
        let pages = self.redo.apply(&self.jobs)?;
        for (job, page) in self.jobs.iter().zip(pages) {
            self.write(job.block, page.to_vec())?;
        }
        self.jobs.clear();
        self.newest.clear();
        self.pending_bytes = 0;
        Ok(())
    }

    fn apply_effect(&mut self, record: &Record, effect: Effect) -> Result<()> {
        match effect {
            Effect::ParameterChange(settings) => {
                self.commit_timestamps = settings.track_commit_timestamp;
            }
            Effect::Commit(end) => self.end_xact(record, &end, XactStatus::Committed)?,
            Effect::Abort(end) => self.end_xact(record, &end, XactStatus::Aborted)?,
            Effect::Prepare(prepare) => {
                let path = files::two_phase_path(self.next_xid.widen(prepare.xid));
                fs::write(self.dir.join(path), files::two_phase_file(&prepare.state))?;
                self.advance_origin(prepare.origin);
            }
            Effect::SetOrigin { origin, lsn, force } => {
                let known = self.origins.entry(origin).or_default();
                *known = if force { lsn } else { lsn.max(*known) };
            }
            Effect::DropOrigin { origin } => drop(self.origins.remove(&origin)),

            Effect::CreateFork { rel, fork } => drop(open(&self.fork_path(rel, fork))?),
            Effect::Truncate { rel, blocks, main, fsm, vm } => {
                self.flush()?;
                if main {
                    self.shorten(rel, Fork::Main, blocks)?;
                }
                if fsm {
                    self.cut_map(rel, Fork::Fsm, blocks)?;
                }
                if vm {
                    self.cut_map(rel, Fork::Vm, blocks)?;
                }
            }
            Effect::CopyDatabase { database, tablespace, source_database, source_tablespace } => {
                self.flush()?;
                let source = self.folder(source_tablespace, source_database);
                copy_dir(&source, &self.folder(tablespace, database))?;
            }
            Effect::DropDatabase { database, tablespaces } => {
                self.flush()?;
                let folders = tablespaces.iter().map(|space| self.folder(*space, database));
                folders.filter(|folder| folder.exists()).try_for_each(fs::remove_dir_all)?;
            }
            Effect::RelationMap { database, tablespace, file } => {
                let path = self.folder(tablespace, database).join("pg_filenode.map");
                open(&path)?.write_all_at(&file, 0)?;
            }

            Effect::ZeroSlruPage { slru, page } => self.edit(slru, page, |page| page.fill(0))?,
            Effect::TruncateXact { page, .. } => self.truncate_slru(Slru::Xact, page)?,
            Effect::TruncateCommitTs { page, .. } => self.truncate_slru(Slru::CommitTs, page)?,
            Effect::CreateMultiXact { id, offset, members } => {
                for (id, offset) in slru::multixact_offsets(id, offset, members.len()) {
                    let set = |page: &mut [u8]| slru::set_multixact_offset(page, id, offset);
                    self.edit_entry(Slru::MultiXactOffsets, id.get(), set)?;
                }
                for (index, member) in members.into_iter().enumerate() {
                    let offset = offset.wrapping_add(index as u32);
                    let set = |page: &mut [u8]| slru::set_multixact_member(page, offset, member);
                    self.edit_entry(Slru::MultiXactMembers, offset, set)?;
                }
            }
            Effect::TruncateMultiXact { end, start_offset, end_offset, .. } => {
                self.truncate_slru(Slru::MultiXactOffsets, slru::offsets_cutoff_page(end))?;
                slru::truncated_member_segments(start_offset, end_offset).try_for_each(
                    |segment| remove(&self.segment(Slru::MultiXactMembers, segment)),
                )?;
            }
            _ => {}
        }
        Ok(())
    }

    fn end_xact(&mut self, record: &Record, end: &XactEnd, status: XactStatus) -> Result<()> {
        for &xid in end.subxids.iter().chain([&end.xid]) {
            let set = |page: &mut [u8]| slru::set_xact_status(page, xid, status);
            self.edit_entry(Slru::Xact, xid.get(), set)?;
            if self.commit_timestamps && status == XactStatus::Committed {
                self.edit_entry(Slru::CommitTs, xid.get(), |page| {
                    slru::set_commit_ts(page, xid, end.commit_time(), record.origin());
                })?;
            }
        }
        if end.prepared {
            remove(&self.dir.join(files::two_phase_path(self.next_xid.widen(end.xid))))?;
        }
        for &rel in &end.dropped {
            self.flush()?;
            Fork::ALL.into_iter().try_for_each(|fork| remove(&self.fork_path(rel, fork)))?;
        }
        self.advance_origin(end.origin);
        Ok(())
    }

    fn advance_origin(&mut self, origin: Option<OriginProgress>) {
        if let Some(OriginProgress { id, lsn, .. }) = origin {
            let known = self.origins.entry(id).or_default();
            *known = lsn.max(*known);
        }
    }

    fn folder(&self, tablespace: Oid, database: Oid) -> PathBuf {
        self.dir.join(files::database_path(tablespace, database))
    }

    fn fork_path(&self, rel: RelFileLocator, fork: Fork) -> PathBuf {
        self.dir.join(files::fork_path(rel, fork))
    }

    fn read(&self, tag: BlockTag) -> Result<Option<Bytes>> {
        let page = read_page(&open(&self.fork_path(tag.rel, tag.fork))?, tag.block.into())?;
        ensure!(page::verify(&page, tag.block), "{tag} is damaged");
        Ok((!page::is_new(&page)).then(|| page.into()))
    }

    fn write(&self, tag: BlockTag, mut page: Vec<u8>) -> Result<()> {
        ensure!(tag.block < BLOCKS_PER_FILE, "{tag}: only a fork's first file is supported");
        page::set_checksum(&mut page, tag.block);
        let file = open(&self.fork_path(tag.rel, tag.fork))?;
        Ok(file.write_all_at(&page, position(tag.block.into()))?)
    }

    fn shorten(&self, rel: RelFileLocator, fork: Fork, blocks: u32) -> Result<()> {
        let file = open(&self.fork_path(rel, fork))?;
        Ok(file.set_len(file.metadata()?.len().min(position(blocks.into())))?)
    }

    fn cut_map(&self, rel: RelFileLocator, fork: Fork, main_blocks: u32) -> Result<()> {
        let (cut, clear_tail): (_, fn(&mut [u8], u32)) = match fork {
            Fork::Fsm => (truncate::fsm_cut(main_blocks), truncate::clear_fsm_tail),
            _ => (truncate::vm_cut(main_blocks), truncate::clear_vm_tail),
        };
        if !self.fork_path(rel, fork).exists() {
            return Ok(());
        }
        if cut.clear_tail {
            let tag = BlockTag { rel, fork, block: cut.blocks - 1 };
            if let Some(mut page) = self.read(tag)?.map(Vec::from) {
                clear_tail(&mut page, main_blocks);
                self.write(tag, page)?;
            }
        }
        self.shorten(rel, fork, cut.blocks)
    }

    fn segment(&self, slru: Slru, segment: u64) -> PathBuf {
        self.dir.join(slru.folder()).join(slru::segment_file_name(segment))
    }

    fn edit(&self, slru: Slru, number: u64, edit: impl FnOnce(&mut [u8])) -> Result<()> {
        let file = open(&self.segment(slru, number / PAGES_PER_SEGMENT))?;
        let mut page = read_page(&file, number % PAGES_PER_SEGMENT)?;
        edit(&mut page);
        Ok(file.write_all_at(&page, position(number % PAGES_PER_SEGMENT))?)
    }

    fn edit_entry(&self, slru: Slru, entry: u32, edit: impl FnOnce(&mut [u8])) -> Result<()> {
        self.edit(slru, slru.page_of(entry), edit)
    }

    fn truncate_slru(&self, slru: Slru, cutoff_page: u64) -> Result<()> {
        for entry in fs::read_dir(self.dir.join(slru.folder()))? {
            let entry = entry?;
            let segment = slru::parse_segment_file_name(&entry.file_name().to_string_lossy());
            if segment.is_some_and(|segment| slru.segment_precedes(segment, cutoff_page)) {
                remove(&entry.path())?;
            }
        }
        Ok(())
    }
}

fn position(page: u64) -> u64 {
    page * PAGE_SIZE as u64
}

/// Creates the file and its folders if they are missing.
fn open(path: &Path) -> Result<File> {
    fs::create_dir_all(path.parent().context("a file is in a folder")?)?;
    let file = File::options().read(true).write(true).create(true).truncate(false).open(path);
    file.with_context(|| format!("cannot open {}", path.display()))
}

/// Reads a page, or returns zeros if it is past the file's end.
fn read_page(file: &File, number: u64) -> Result<Vec<u8>> {
    let mut page = vec![0; PAGE_SIZE];
    if position(number) < file.metadata()?.len() {
        file.read_exact_at(&mut page, position(number))?;
    }
    Ok(page)
}

fn remove(path: &Path) -> Result<()> {
    Ok(missing_is_fine(fs::remove_file(path))?)
}

/// Follows links, so that nothing in the copy leads back to the original.
fn copy_dir(from: &Path, to: &Path) -> Result<()> {
    fs::create_dir_all(to.parent().context("the copy is in a folder")?)?;
    fs::create_dir(to)?;
    for entry in fs::read_dir(from)? {
        let name = entry?.file_name();
        let (from, to) = (from.join(&name), to.join(&name));
        if from.is_dir() {
            copy_dir(&from, &to)?;
        } else {
            fs::copy(from, to)?;
        }
    }
    Ok(())
}
