//! Turning a first state into extents.
//!
//! Its versions are at the first LSNs, below every LSN that can be read.

use std::io::Read;

use flint_pg::slru::{Slru, XactStatus};
use flint_pg::{BlockTag, ControlFile, Effect, Fork, FullXid, Lsn, Record, WalDecoder, Xid};
use flint_proto::kept::Unlogged;

use super::archive::{self, Contents};
use super::error::{FirstStateError, Result};
use crate::kept::Chunks;
use crate::pages::version_of;
use crate::slru::{Edit, Page, csn_key_of, key_of};
use crate::state::{Clock, Cluster, IngestProgress, Lock, Tables};
use crate::store::{Batch, Extent, ExtentWriter, Key, Store, StoreError, TableId, Version};

const BATCH_BYTES_MAX: usize = 12 << 20;
/// A primary packs its chunks at this level too.
const ZSTD_LEVEL: i32 = 1;
const LSN: Lsn = Lsn::ZERO;
/// A version at this LSN replaces one that the tar or a template has.
const CORRECTION_LSN: Lsn = Lsn::new(1);
/// The extents are for the tenant's first manifest.
const NUMBER: u64 = 1;

struct Loader<'a> {
    store: &'a Store,
    batch: Batch,
    extents: Vec<Extent>,
}

fn writer(store: &Store) -> Result<ExtentWriter<'_>> {
    Ok(ExtentWriter::new(&store.files, NUMBER, Lsn::ZERO..Lsn::MAX)?)
}

/// Makes the extents that give a tenant its own time of creation, in place of its template's.
pub fn set_clock(store: &Store, clock: Clock) -> Result<Vec<Extent>> {
    let mut loader = Loader { store, batch: Batch::default(), extents: Vec::new() };
    loader.batch.put(Key::Clock, CORRECTION_LSN, &clock);
    loader.write().map(|()| loader.extents)
}

/// Returns the end of the first state's last record, and the extents.
pub fn load(tar: impl Read, control: &ControlFile, store: &Store) -> Result<(Lsn, Vec<Extent>)> {
    let (mut pages, mut expected) = (writer(store)?, None);
    let (mut chunks, mut batch) = (Chunks::new(TableId::Chunks), Batch::default());
    // The decoder starts at the end of the record before, which can be ahead of a page header.
    let wal_from = control.checkpoint_lsn().canonical();
    // What the tar has besides pages was bounded when it was stored.
    let hold = |_| Ok(());
    let (_, contents) = archive::read(tar, Some(wal_from), usize::MAX, hold, |key, page| {
        let version = match key {
            Key::Page(_) => version_of(page),
            Key::Unlogged(tag) => {
                chunks.insert(&mut batch, LSN, tag, ());
                Version::Whole(
                    zstd::bulk::compress(&page, ZSTD_LEVEL).map_err(StoreError::from)?.into(),
                )
            }
            _ => Version::Whole(page),
        };
        let next = match key {
            Key::Unlogged(tag) => Key::Unlogged(BlockTag { block: tag.block + 1, ..tag }),
            Key::Page(tag) => Key::Page(BlockTag { block: tag.block.wrapping_add(1), ..tag }),
            Key::Slru(kind, number) => Key::Slru(kind, number.wrapping_add(1)),
            other => other,
        };
        // Files come in any order.
        if expected.replace(next) != Some(key) {
            pages.end_block()?;
        }
        Ok(pages.push(key.id(), LSN, &version)?)
    })?;
    let mut loader = Loader { store, batch, extents: pages.finish()? };
    let checkpoint = checkpoint_record(control, &contents).map_err(|reason| {
        FirstStateError::Invalid(format!("cannot read its shutdown checkpoint: {reason}"))
    })?;

    let mut counters = control.checkpoint();
    let (next_xid, settings) = (counters.next_xid, control.settings());
    if !settings.track_commit_timestamp {
        counters.oldest_commit_ts_xid = Xid::INVALID;
        counters.newest_commit_ts_xid = Xid::INVALID;
    }
    let prepared = contents.prepared.iter().map(|prepare| next_xid.widen(prepare.xid));
    // A copy of a primary that goes on running has its open transactions.
    let is_open = checkpoint.ended_backup().is_some();
    let retired_below = if is_open { next_xid.widen(counters.oldest_active_xid) } else { next_xid };
    let progress = IngestProgress {
        end: checkpoint.end(),
        last_record: checkpoint.start(),
        next_xid,
        oldest_running_xid: prepared.fold(retired_below, FullXid::min),
    };
    let last_checkpoint = (checkpoint.start(), control.checkpoint());
    let checkpoint_began = Lsn::ZERO;
    let cluster = Cluster { counters, settings, retired_below, last_checkpoint, checkpoint_began };
    let clock = Clock { lsn: progress.end, time: counters.time.saturating_mul(1_000_000) };
    loader.write_csns(&progress)?;
    loader.write_next_offset(&cluster)?;
    loader.write_clean_stop(&contents, control);
    loader.write_contents(contents, next_xid)?;
    loader.batch.put(Key::Cluster, LSN, &cluster);
    loader.batch.put(Key::Clock, LSN, &clock);
    loader.batch.put(Key::Progress, LSN, &progress);
    loader.write()?;
    Ok((progress.end, loader.extents))
}

/// The last record is a shutdown checkpoint, or for a tenant that follows a primary the end of a
/// base backup. The control file then has the counters at that point, and the backup's redo point.
fn checkpoint_record(control: &ControlFile, contents: &Contents) -> Result<Record, String> {
    let start = control.checkpoint_lsn().canonical();
    let wal: Vec<u8> = contents.checkpoint_wal.values().flatten().copied().collect();
    let mut decoder = WalDecoder::new(start, None, Some(control.system_id()));
    let record = decoder.next_record(&mut &wal[..]).map_err(|error| error.to_string())?;
    let record = record.ok_or("the WAL ends inside it")?;
    match record.effect().map_err(|error| error.to_string())? {
        Effect::Checkpoint { shutdown: true, checkpoint } if checkpoint == control.checkpoint() => {
            Ok(record)
        }
        _ if record.ended_backup() == Some(control.checkpoint().redo) => Ok(record),
        _ => Err(format!("the record at {start} is not the one in pg_control")),
    }
}

impl Loader<'_> {
    fn write(&mut self) -> Result<()> {
        let mut writer = writer(self.store)?;
        writer.push_batch(&std::mem::take(&mut self.batch))?;
        self.extents.extend(writer.finish()?);
        Ok(())
    }

    fn write_if_full(&mut self) -> Result<()> {
        if self.batch.memory_bytes() >= BATCH_BYTES_MAX { self.write() } else { Ok(()) }
    }

    /// A replica asks the CSN log about every xid from the oldest running one, so
    /// those that committed before the first state need an entry that all snapshots see.
    fn write_csns(&mut self, progress: &IngestProgress) -> Result<()> {
        let view = &mut self.store.view_of(self.extents.clone());
        let mut xid = progress.oldest_running_xid;
        while xid < progress.next_xid {
            // A page of the CSN log lies within one page of the commit log.
            let key = csn_key_of(xid);
            let statuses = Page::load(view, key_of(Slru::Xact, xid.xid().get()))?;
            let mut committed = Vec::new();
            while xid < progress.next_xid && csn_key_of(xid) == key {
                if statuses.status(xid.xid()) == XactStatus::Committed {
                    committed.push(xid.xid());
                }
                xid = xid.next();
            }
            let mut page = Page::ABSENT;
            page.edit(&mut self.batch, key, LSN, &Edit::Csn(progress.end, committed));
            self.write_if_full()?;
        }
        Ok(())
    }

    /// The last multixact's members end at the next one's offset, which earlier
    /// minor releases did not set. Postgres sets it at start, without a record.
    fn write_next_offset(&mut self, cluster: &Cluster) -> Result<()> {
        let (id, offset) = (cluster.counters.next_multi, cluster.counters.next_multi_offset);
        let key = key_of(Slru::MultiXactOffsets, id.get());
        let mut page = Page::load(&mut self.store.view_of(self.extents.clone()), key)?;
        page.edit(&mut self.batch, key, CORRECTION_LSN, &Edit::Offset(id, offset));
        Ok(())
    }

    /// The first primary gets the unlogged relations as if it had stopped cleanly itself.
    fn write_clean_stop(&mut self, contents: &Contents, control: &ControlFile) {
        let listed = contents.unlogged.iter().filter_map(|rel| {
            let relation = contents.relations.get(rel)?;
            let sizes = [Fork::Main, Fork::Fsm, Fork::Vm].map(|it| relation.size(it).unwrap_or(0));
            (sizes != [0; 3]).then_some(Unlogged { rel: *rel, sizes })
        });
        let listed = Vec::from_iter(listed);
        if !listed.is_empty() {
            let body = Unlogged::clean_stop(&listed, control.unlogged_lsn());
            self.batch.push(Key::CleanStop, LSN, Version::Whole(body));
        }
    }

    fn write_contents(&mut self, contents: Contents, next_xid: FullXid) -> Result<()> {
        for (rel, mut relation) in contents.relations {
            // Of an unlogged relation, only the init fork is stored as pages.
            if let Some(blocks) = relation.size(Fork::Init) {
                relation.sizes = [None; 4];
                relation.resize(Fork::Init, blocks);
            }
            self.batch.put(Key::Relation(rel), LSN, &relation);
            self.write_if_full()?;
        }
        // The tables go in one batch, since each table's changes are one key's versions at one LSN.
        let (mut tables, batch) = (Tables::empty(), &mut self.batch);
        for tablespace in contents.tablespaces {
            tables.tablespaces.insert(batch, LSN, tablespace, ());
        }
        for (folder, files) in contents.folders {
            tables.folders.insert(batch, LSN, folder, files);
        }
        for (origin, lsn) in contents.origins {
            tables.origins.insert(batch, LSN, origin, lsn);
        }
        for prepare in contents.prepared {
            let xid = next_xid.widen(prepare.xid);
            tables.prepared.insert(batch, LSN, xid, prepare.state);
            for lock in prepare.locks {
                let lock = Lock { xid, database: lock.database, relation: lock.relation };
                tables.locks.insert(batch, LSN, lock, ());
            }
        }
        Ok(())
    }
}
