//! Applies one record to a [`Writer`], and keeps the cluster's counters and limits.

use std::collections::HashSet;

use flint_pg::control::{Settings, WAL_LEVEL_MINIMAL};
use flint_pg::slru::{Slru, XactStatus, offsets_cutoff_page, truncated_member_segments};
use flint_pg::{CheckPoint, Effect, Fork, MultiXactId, Oid, Record, RelFileLocator, WalError, Xid};
use flint_proto::kept::{self as messages, Message};

use super::orphans;
use super::transactions::EDITS_HELD_MAX;
use super::writer::Writer;
use crate::error::IngestResult;
use crate::slru;
use crate::state::Folder;
use crate::store::Key;

/// Readers load some values whole and on no budget: the records of pages, unlogged chunks and
/// settings. This is more than Postgres can put in a record's blocks.
const VALUE_BYTES_MAX: usize = 3 << 20;

impl Writer<'_> {
    /// Decodes the whole record before it changes anything, so that bad WAL leaves the batch sound.
    pub fn apply(&mut self, record: &Record) -> IngestResult<()> {
        self.record_bytes = record.bytes().len();
        // A record that is large enough to write ahead needs the store to have all before it.
        if self.record_bytes > EDITS_HELD_MAX * size_of::<Xid>()
            || self.batch.memory_bytes() >= self.batch_bytes_max()
        {
            self.commit()?;
        }
        self.make_room(0)?;
        let effect = record.effect()?;
        if self.record_bytes > VALUE_BYTES_MAX && is_read_whole(record, &effect) {
            let reason = format!("a record of this kind cannot have {} bytes", self.record_bytes);
            return Err(WalError { lsn: record.start(), reason }.into());
        }
        if let Effect::ParameterChange(Settings { wal_level: WAL_LEVEL_MINIMAL, .. }) = effect {
            let reason = "the primary has wal_level = minimal, which leaves data out of WAL".into();
            return Err(WalError { lsn: record.start(), reason }.into());
        }
        let message = match &effect {
            Effect::ServerMessage { prefix, body } if prefix == messages::PREFIX => {
                let refuse = |error| WalError { lsn: record.start(), reason: format!("{error}") };
                Some(Message::decode(body.clone()).map_err(refuse)?)
            }
            _ => None,
        };
        let writes_relations_ahead =
            matches!(effect, Effect::CopyDatabase { .. } | Effect::DropDatabase { .. });
        if reads_the_store(&effect) {
            self.commit()?;
        }

        let (lsn, cluster) = (record.end(), self.cluster);
        self.progress.end = lsn;
        self.progress.last_record = record.start();
        self.observe(record.xid());
        self.change_blocks(record)?;
        match message {
            Some(message) => self.keep(message),
            None => self.take_effect(record, effect)?,
        }
        if self.cluster != cluster {
            self.batch.put(Key::Cluster, lsn, &self.cluster);
        }
        self.write_ahead()?;
        self.make_room(0)?;
        // This version comes last, and so marks the record as whole in the batch.
        self.batch.put(Key::Progress, lsn, &self.progress);
        self.blocks_added += std::mem::take(&mut self.blocks_added_by_record);
        // A relation that was written ahead is in neither the writer's cache nor its view of the
        // store. The next record would find the relation as it was before this one.
        if writes_relations_ahead {
            self.commit()?;
        }
        Ok(())
    }

    fn take_effect(&mut self, record: &Record, effect: Effect) -> IngestResult<()> {
        let lsn = record.end();
        match effect {
            Effect::None | Effect::ServerMessage { .. } => {}
            // The record has mappings of the catalog rewrite that began at `start`.
            Effect::LogicalRewrite { start } => {
                self.rewrites.insert(&mut self.batch, lsn, start, lsn)
            }
            Effect::EndOfRecovery { .. } => self.retire_all()?,
            Effect::Checkpoint { shutdown, checkpoint } => {
                self.cluster.last_checkpoint = (record.start(), checkpoint);
                self.checkpoint(shutdown, &checkpoint)?
            }
            Effect::CheckpointBegins => self.cluster.checkpoint_began = record.start(),
            Effect::NextOid(oid) => self.cluster.counters.next_oid = oid,
            Effect::ParameterChange(settings) => self.change_settings(settings)?,
            Effect::FullPageWrites(on) => self.cluster.counters.full_page_writes = on,

            Effect::Commit(mut end) => self.commit_transaction(&mut end, record.origin())?,
            Effect::Abort(mut end) => drop(self.end_transaction(&mut end, XactStatus::Aborted)?),
            Effect::Prepare(prepare) => self.prepare(prepare)?,
            Effect::Assignment { subxids, .. } => {
                subxids.into_iter().for_each(|xid| self.observe(xid))
            }
            Effect::Locks(locks) => locks.into_iter().try_for_each(|lock| self.lock(lock))?,
            Effect::RunningXacts(running) => {
                let next_xid = self.progress.next_xid;
                self.progress.next_xid = next_xid.max(next_xid.widen(running.next_xid));
                self.retire_below(next_xid.widen(running.oldest_running_xid))?;
            }

            Effect::ZeroSlruPage { slru, page } => {
                let key = Key::Slru(slru::kind_of(slru), page);
                self.slru_pages.insert(key, slru::Page::zeroed(&mut self.batch, key, lsn));
            }
            Effect::TruncateXact { page, oldest_xid, oldest_xid_database } => {
                self.advance_oldest_xid(oldest_xid, oldest_xid_database);
                self.retire_below(self.progress.next_xid.widen(oldest_xid))?;
                self.truncate_slru(Slru::Xact, page)?;
                self.truncate_csns(self.progress.next_xid.widen(oldest_xid))?;
            }
            Effect::TruncateCommitTs { page, oldest_xid } => {
                self.advance_oldest_commit_ts(oldest_xid);
                self.truncate_slru(Slru::CommitTs, page)?;
            }
            Effect::CreateMultiXact { id, offset, members } => {
                self.create_multixact(id, offset, members)?;
            }
            Effect::TruncateMultiXact {
                oldest_database, end, start_offset, end_offset, ..
            } => {
                self.advance_oldest_multi(end, oldest_database);
                let members: HashSet<_> =
                    truncated_member_segments(start_offset, end_offset).collect();
                self.remove_segments(Slru::MultiXactMembers, |segment| members.contains(&segment))?;
                self.truncate_slru(Slru::MultiXactOffsets, offsets_cutoff_page(end))?;
            }

            Effect::CreateFork { rel, fork } => {
                // An unlogged relation begins with its init fork.
                if matches!(fork, Fork::Main | Fork::Init) {
                    let is_new = !self.relation(rel)?.exists();
                    self.note_creation(record, rel, is_new);
                }
                self.create_fork(rel, fork)?
            }
            Effect::Truncate { rel, blocks, main, fsm, vm } => {
                self.create_fork(rel, Fork::Main)?;
                for (fork, is_cut) in [(Fork::Main, main), (Fork::Fsm, fsm), (Fork::Vm, vm)] {
                    if is_cut {
                        self.cut(rel, fork, blocks)?;
                    }
                }
            }
            Effect::CreateDatabase { database, tablespace } => {
                let folder = Folder { tablespace, database };
                self.change_folder(folder, |files| files.has_version = true);
                self.note_creation(record, orphans::of_folder(folder), true);
            }
            Effect::RelationMap { database, tablespace, file } => {
                let folder = Folder { tablespace, database };
                // A rewritten catalog is in use once it is in the map, whether or not its
                // transaction commits. A new database's first map names no relation yet.
                let files = self.tables.folders.rows().get(&folder);
                if files.is_some_and(|it| it.relation_map.is_some()) {
                    self.adopt_relations_of(&[record.xid()]);
                }
                self.change_folder(folder, |files| files.relation_map = Some(file));
            }
            Effect::CopyDatabase { database, tablespace, source_database, source_tablespace } => {
                let source = Folder { tablespace: source_tablespace, database: source_database };
                let target = Folder { tablespace, database };
                self.copy_folder(source, target)?;
                self.note_creation(record, orphans::of_folder(target), database != source_database);
            }
            Effect::DropDatabase { database, tablespaces } => {
                for tablespace in tablespaces {
                    self.branch.check_open()?;
                    self.drop_folder(Folder { tablespace, database })?;
                }
            }
            // Relations are found by the tablespace's OID, so its path is of no use here.
            Effect::CreateTablespace { tablespace, .. } => {
                self.tables.tablespaces.insert(&mut self.batch, lsn, tablespace, ());
            }
            Effect::DropTablespace { tablespace } => self.drop_tablespace(tablespace),

            Effect::SetOrigin { origin, lsn, force } => self.advance_origin(origin, lsn, force),
            Effect::DropOrigin { origin } => {
                self.tables.origins.remove(&mut self.batch, lsn, &origin)
            }
        }
        Ok(())
    }

    fn note_creation(&mut self, record: &Record, rel: RelFileLocator, is_new: bool) {
        let xid = record.xid().is_normal().then(|| self.progress.next_xid.widen(record.xid()));
        self.orphans.note_creation(&mut self.batch, self.progress.end, (xid, rel), is_new);
    }

    /// An online checkpoint's values date from its start, so counters only move forwards.
    fn checkpoint(&mut self, shutdown: bool, checkpoint: &CheckPoint) -> IngestResult<()> {
        self.progress.next_xid = self.progress.next_xid.max(checkpoint.next_xid);
        self.advance_next_multi(checkpoint.next_multi, checkpoint.next_multi_offset);
        self.advance_oldest_xid(checkpoint.oldest_xid, checkpoint.oldest_xid_database);
        self.advance_oldest_multi(checkpoint.oldest_multi, checkpoint.oldest_multi_database);
        self.advance_oldest_commit_ts(checkpoint.oldest_commit_ts_xid);
        self.cluster.counters.time = checkpoint.time;
        if shutdown {
            self.cluster.counters.next_oid = checkpoint.next_oid;
            self.cluster.counters.full_page_writes = checkpoint.full_page_writes;
            self.retire_all()?;
        }
        Ok(())
    }

    fn change_settings(&mut self, settings: Settings) -> IngestResult<()> {
        let tracked = self.cluster.settings.track_commit_timestamp;
        self.cluster.settings = settings;
        if settings.track_commit_timestamp == tracked {
            return Ok(());
        }
        let limit = if tracked { Xid::INVALID } else { self.progress.next_xid.xid() };
        self.cluster.counters.oldest_commit_ts_xid = limit;
        self.cluster.counters.newest_commit_ts_xid = limit;
        self.remove_segments(Slru::CommitTs, |_| true)
    }

    fn advance_oldest_xid(&mut self, oldest: Xid, database: Oid) {
        let counters = &mut self.cluster.counters;
        if counters.oldest_xid.precedes(oldest) {
            (counters.oldest_xid, counters.oldest_xid_database) = (oldest, database);
        }
    }

    fn advance_oldest_multi(&mut self, oldest: MultiXactId, database: Oid) {
        let counters = &mut self.cluster.counters;
        if counters.oldest_multi.precedes(oldest) {
            (counters.oldest_multi, counters.oldest_multi_database) = (oldest, database);
        }
    }

    fn advance_oldest_commit_ts(&mut self, oldest: Xid) {
        let current = &mut self.cluster.counters.oldest_commit_ts_xid;
        if current.is_valid() && current.precedes(oldest) {
            *current = oldest;
        }
    }
}

fn is_read_whole(record: &Record, effect: &Effect) -> bool {
    let kind = if let Effect::ServerMessage { body, .. } = effect { body.get(1) } else { None };
    !record.blocks().is_empty() || matches!(kind, Some(b'C' | b'U'))
}

/// These effects list keys, rebuild pages or write ahead, so the store must have every record
/// before them.
fn reads_the_store(effect: &Effect) -> bool {
    matches!(
        effect,
        Effect::Truncate { .. }
            | Effect::Checkpoint { shutdown: true, .. }
            | Effect::EndOfRecovery { .. }
            | Effect::CopyDatabase { .. }
            | Effect::DropDatabase { .. }
            | Effect::TruncateXact { .. }
            | Effect::TruncateCommitTs { .. }
            | Effect::TruncateMultiXact { .. }
            | Effect::ParameterChange(_)
    )
}
