//! What replaying a record does besides changing its registered blocks.

use bytes::Bytes;
use serde::Serialize;

use super::record::read_locator;
use super::xact::{self, ExclusiveLock, Prepare, XactEnd, read_xid};
use super::{Record, RecordType, WalError};
use crate::control::{Settings, read_settings};
use crate::layout::{Reader, Scalar, get, offset};
use crate::slru::{MultiXactMember, Slru};
use crate::{BlockNumber, CheckPoint, Fork, Lsn, MultiXactId, Oid, RelFileLocator, Xid, sys};

/// What a record does besides changing its blocks. Any record also advances the next xid past its
/// own, and creates and extends the forks of its blocks.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub enum Effect {
    /// The record has no lasting effect. Cache invalidations, snapshot conflicts and updates of the
    /// free space map concern only a running standby.
    None,
    /// An online checkpoint's counters are lower bounds, and its next OID is not to be used.
    Checkpoint { shutdown: bool, checkpoint: CheckPoint },
    /// The record is an online checkpoint's redo point.
    CheckpointBegins,
    /// The OIDs below this one may be in use.
    NextOid(Oid),
    /// The primary has started with other settings than before.
    ParameterChange(Settings),
    /// `full_page_writes` has this value from here on.
    FullPageWrites(bool),
    /// A server has left recovery without a checkpoint.
    EndOfRecovery { timeline: u32, previous_timeline: u32 },
    /// A transaction commits, with its subtransactions.
    Commit(XactEnd),
    /// A transaction or a subtransaction aborts, with those below it.
    Abort(XactEnd),
    /// A transaction is prepared for two-phase commit, and stays open.
    Prepare(Prepare),
    /// The subtransactions belong to the top-level transaction `top`.
    Assignment { top: Xid, subxids: Vec<Xid> },
    /// The fork is created unless it exists.
    CreateFork { rel: RelFileLocator, fork: Fork },
    /// `blocks` counts main-fork blocks; [`crate::truncate`] has the other forks' arithmetic.
    Truncate { rel: RelFileLocator, blocks: BlockNumber, main: bool, fsm: bool, vm: bool },
    /// The page is created, or replaced, with zeros.
    ZeroSlruPage { slru: Slru, page: u64 },
    /// The segments before `page` are removed; see [`Slru::segment_precedes`].
    TruncateXact { page: u64, oldest_xid: Xid, oldest_xid_database: Oid },
    /// The segments of `pg_commit_ts` before `page` are removed.
    TruncateCommitTs { page: u64, oldest_xid: Xid },
    /// The multixact's members are stored from `offset` on.
    CreateMultiXact { id: MultiXactId, offset: u32, members: Vec<MultiXactMember> },
    /// The multixacts in `start..end` are removed, and so are the members between the offsets.
    TruncateMultiXact {
        oldest_database: Oid,
        start: MultiXactId,
        end: MultiXactId,
        start_offset: u32,
        end_offset: u32,
    },
    /// An empty folder with a version file is created. Its contents follow in other records.
    CreateDatabase { database: Oid, tablespace: Oid },
    /// Whatever is in the destination is replaced by a copy of the source's files.
    CopyDatabase { database: Oid, tablespace: Oid, source_database: Oid, source_tablespace: Oid },
    /// The database's folder in each of the tablespaces is removed.
    DropDatabase { database: Oid, tablespaces: Vec<Oid> },
    /// The path is empty for an in-place tablespace.
    CreateTablespace { tablespace: Oid, path: Bytes },
    /// The tablespace's folder, which is empty by now, is removed.
    DropTablespace { tablespace: Oid },
    /// The new `pg_filenode.map`. The shared one has database 0.
    RelationMap { database: Oid, tablespace: Oid, file: Bytes },
    /// Transactions hold these locks, which a standby has to take too.
    Locks(Vec<ExclusiveLock>),
    /// These transactions were running just before the record was written.
    RunningXacts(RunningXacts),
    /// Without `force`, the origin only moves forwards.
    SetOrigin { origin: u16, lsn: Lsn, force: bool },
    /// The replication origin's progress is forgotten.
    DropOrigin { origin: u16 },
    /// A write to a file in `pg_logical/mappings`, for the rewrite that began at `start`.
    LogicalRewrite { start: Lsn },
    /// A logical message that belongs to no database, so no SQL has written it.
    ServerMessage { prefix: Bytes, body: Bytes },
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct RunningXacts {
    pub next_xid: Xid,
    pub oldest_running_xid: Xid,
    pub latest_completed_xid: Xid,
    pub xids: Vec<Xid>,
    /// This list is incomplete if `subxids_overflowed` is set.
    pub subxids: Vec<Xid>,
    pub subxids_overflowed: bool,
}

impl Record {
    /// Fails for a record of an unknown type or layout: skipping one could lose anything.
    pub fn effect(&self) -> Result<Effect, WalError> {
        let RecordType { rmgr, name } = self.record_type()?;
        let mut data = Reader(self.main_data());
        let effect = decode(self, &mut data).and_then(|effect| match effect {
            Effect::None | Effect::LogicalRewrite { .. } => Ok(effect),
            _ => data.finish().map(|()| effect),
        });
        effect.map_err(|reason| {
            WalError::new(self.start(), format!("cannot use {rmgr}/{name} record: {reason}"))
        })
    }
}

/// The caller must have checked that the record's type is a known one.
fn decode(record: &Record, data: &mut Reader) -> Result<Effect, String> {
    let info = u32::from(record.info());
    Ok(match u32::from(record.rmgr_id()) {
        sys::RM_XLOG_ID => xlog(info, data)?,
        sys::RM_XACT_ID => transaction(record, data)?,
        sys::RM_SMGR_ID => storage(info, data)?,
        sys::RM_CLOG_ID if info == sys::CLOG_ZEROPAGE => zero_page(Slru::Xact, data)?,
        sys::RM_CLOG_ID => {
            let bytes = data.take_struct::<sys::xl_clog_truncate>()?;
            Effect::TruncateXact {
                page: page_number(Slru::Xact, get!(bytes, xl_clog_truncate.pageno))?,
                oldest_xid: Xid::new(get!(bytes, xl_clog_truncate.oldestXact)),
                oldest_xid_database: Oid::new(get!(bytes, xl_clog_truncate.oldestXactDb)),
            }
        }
        sys::RM_COMMIT_TS_ID if info == sys::COMMIT_TS_ZEROPAGE => zero_page(Slru::CommitTs, data)?,
        sys::RM_COMMIT_TS_ID => {
            let bytes = data.take(sys::FLINT_COMMIT_TS_TRUNCATE_SIZE as usize)?;
            Effect::TruncateCommitTs {
                page: page_number(Slru::CommitTs, get!(bytes, xl_commit_ts_truncate.pageno))?,
                oldest_xid: Xid::new(get!(bytes, xl_commit_ts_truncate.oldestXid)),
            }
        }
        sys::RM_MULTIXACT_ID => multixact(info, data)?,
        sys::RM_DBASE_ID => database(info, data)?,
        sys::RM_TBLSPC_ID if info == sys::XLOG_TBLSPC_CREATE => {
            let tablespace = Oid::new(data.scalar()?);
            let path = Bytes::copy_from_slice(data.c_string()?);
            // A path that has been emptied keeps its room.
            data.0 = &[];
            Effect::CreateTablespace { tablespace, path }
        }
        sys::RM_TBLSPC_ID => Effect::DropTablespace { tablespace: Oid::new(data.scalar()?) },
        sys::RM_RELMAP_ID => {
            let bytes = data.take(offset!(xl_relmap_update.data))?;
            let file = data.take_array::<u8>(get!(bytes, xl_relmap_update.nbytes))?;
            Effect::RelationMap {
                database: Oid::new(get!(bytes, xl_relmap_update.dbid)),
                tablespace: Oid::new(get!(bytes, xl_relmap_update.tsid)),
                file: Bytes::copy_from_slice(file),
            }
        }
        sys::RM_STANDBY_ID => standby(info, data)?,
        sys::RM_REPLORIGIN_ID if info == sys::XLOG_REPLORIGIN_SET => {
            let bytes = data.take_struct::<sys::xl_replorigin_set>()?;
            Effect::SetOrigin {
                origin: get!(bytes, xl_replorigin_set.node_id),
                lsn: Lsn::new(get!(bytes, xl_replorigin_set.remote_lsn)),
                force: get!(bytes, xl_replorigin_set.force),
            }
        }
        sys::RM_REPLORIGIN_ID => Effect::DropOrigin { origin: data.scalar()? },
        sys::RM_HEAP2_ID if info == sys::XLOG_HEAP2_REWRITE => {
            let bytes = data.take_struct::<sys::xl_heap_rewrite_mapping>()?;
            let start = Lsn::new(get!(bytes, xl_heap_rewrite_mapping.start_lsn));
            Effect::LogicalRewrite { start }
        }
        sys::RM_LOGICALMSG_ID => message(record, data)?,
        // Tables, indexes and sequences register every block that they change,
        // those of the visibility map included.
        _ => Effect::None,
    })
}

fn message(record: &Record, data: &mut Reader) -> Result<Effect, String> {
    let head = data.take(offset!(xl_logical_message.message))?;
    if get!(head, xl_logical_message.dbId) != 0 {
        return Ok(Effect::None);
    }
    let prefix = record.bytes().slice_ref(data.c_string()?);
    let length = get!(head, xl_logical_message.message_size);
    Ok(Effect::ServerMessage { prefix, body: record.bytes().slice_ref(data.take(length)?) })
}

fn xlog(info: u32, data: &mut Reader) -> Result<Effect, String> {
    Ok(match info {
        sys::XLOG_CHECKPOINT_SHUTDOWN | sys::XLOG_CHECKPOINT_ONLINE => Effect::Checkpoint {
            shutdown: info == sys::XLOG_CHECKPOINT_SHUTDOWN,
            checkpoint: CheckPoint::read(data.take_struct::<sys::CheckPoint>()?),
        },
        sys::XLOG_CHECKPOINT_REDO => {
            let _wal_level: u32 = data.scalar()?;
            Effect::CheckpointBegins
        }
        sys::XLOG_NEXTOID => Effect::NextOid(Oid::new(data.scalar()?)),
        sys::XLOG_PARAMETER_CHANGE => {
            let bytes = data.take_struct::<sys::xl_parameter_change>()?;
            Effect::ParameterChange(read_settings!(bytes, xl_parameter_change))
        }
        sys::XLOG_FPW_CHANGE => Effect::FullPageWrites(data.scalar()?),
        sys::XLOG_END_OF_RECOVERY => {
            let bytes = data.take_struct::<sys::xl_end_of_recovery>()?;
            Effect::EndOfRecovery {
                timeline: get!(bytes, xl_end_of_recovery.ThisTimeLineID),
                previous_timeline: get!(bytes, xl_end_of_recovery.PrevTimeLineID),
            }
        }
        sys::XLOG_OVERWRITE_CONTRECORD => {
            return Err("overwriting an unfinished record is not supported".into());
        }
        _ => Effect::None,
    })
}

fn transaction(record: &Record, data: &mut Reader) -> Result<Effect, String> {
    Ok(match u32::from(record.info()) & sys::XLOG_XACT_OPMASK {
        sys::XLOG_XACT_COMMIT | sys::XLOG_XACT_COMMIT_PREPARED => {
            Effect::Commit(xact::read_end(record, data)?)
        }
        sys::XLOG_XACT_ABORT | sys::XLOG_XACT_ABORT_PREPARED => {
            Effect::Abort(xact::read_end(record, data)?)
        }
        sys::XLOG_XACT_PREPARE => Effect::Prepare(xact::read_prepare(record, data)?),
        sys::XLOG_XACT_ASSIGNMENT => {
            let bytes = data.take(offset!(xl_xact_assignment.xsub))?;
            let count = get!(bytes, xl_xact_assignment.nsubxacts);
            Effect::Assignment {
                top: Xid::new(get!(bytes, xl_xact_assignment.xtop)),
                subxids: data.array::<sys::TransactionId, _>(count, read_xid)?,
            }
        }
        _ => Effect::None,
    })
}

fn storage(info: u32, data: &mut Reader) -> Result<Effect, String> {
    if info == sys::XLOG_SMGR_CREATE {
        let bytes = data.take_struct::<sys::xl_smgr_create>()?;
        let fork = get!(bytes, xl_smgr_create.forkNum);
        return Ok(Effect::CreateFork {
            rel: read_locator(&bytes[offset!(xl_smgr_create.rlocator)..]),
            fork: (u8::try_from(fork).ok().and_then(Fork::from_number))
                .ok_or_else(|| format!("it names fork {fork}"))?,
        });
    }
    let bytes = data.take_struct::<sys::xl_smgr_truncate>()?;
    let flags = get!(bytes, xl_smgr_truncate.flags) as u32;
    Ok(Effect::Truncate {
        rel: read_locator(&bytes[offset!(xl_smgr_truncate.rlocator)..]),
        blocks: get!(bytes, xl_smgr_truncate.blkno),
        main: flags & sys::SMGR_TRUNCATE_HEAP != 0,
        fsm: flags & sys::SMGR_TRUNCATE_FSM != 0,
        vm: flags & sys::SMGR_TRUNCATE_VM != 0,
    })
}

fn zero_page(slru: Slru, data: &mut Reader) -> Result<Effect, String> {
    Ok(Effect::ZeroSlruPage { slru, page: page_number(slru, data.scalar()?)? })
}

fn page_number(slru: Slru, page: i64) -> Result<u64, String> {
    let valid = u64::try_from(page).ok().filter(|page| *page <= slru.page_of(u32::MAX));
    valid.ok_or_else(|| format!("{} has no page {page}", slru.folder()))
}

fn multixact(info: u32, data: &mut Reader) -> Result<Effect, String> {
    Ok(match info {
        sys::XLOG_MULTIXACT_ZERO_OFF_PAGE => zero_page(Slru::MultiXactOffsets, data)?,
        sys::XLOG_MULTIXACT_ZERO_MEM_PAGE => zero_page(Slru::MultiXactMembers, data)?,
        sys::XLOG_MULTIXACT_CREATE_ID => {
            let bytes = data.take(offset!(xl_multixact_create.members))?;
            let count = get!(bytes, xl_multixact_create.nmembers);
            let members = data.array::<sys::MultiXactMember, _>(count, |member| {
                let xid = Xid::new(get!(member, MultiXactMember.xid));
                let status = get!(member, MultiXactMember.status);
                let is_known = status <= sys::MultiXactStatusUpdate;
                is_known.then_some(MultiXactMember { xid, status: status as u8 })
            })?;
            Effect::CreateMultiXact {
                id: MultiXactId::new(get!(bytes, xl_multixact_create.mid)),
                offset: get!(bytes, xl_multixact_create.moff),
                members: (members.into_iter().collect::<Option<_>>())
                    .ok_or("a member has an unknown status")?,
            }
        }
        _ => {
            let bytes = data.take_struct::<sys::xl_multixact_truncate>()?;
            Effect::TruncateMultiXact {
                oldest_database: Oid::new(get!(bytes, xl_multixact_truncate.oldestMultiDB)),
                start: MultiXactId::new(get!(bytes, xl_multixact_truncate.startTruncOff)),
                end: MultiXactId::new(get!(bytes, xl_multixact_truncate.endTruncOff)),
                start_offset: get!(bytes, xl_multixact_truncate.startTruncMemb),
                end_offset: get!(bytes, xl_multixact_truncate.endTruncMemb),
            }
        }
    })
}

fn database(info: u32, data: &mut Reader) -> Result<Effect, String> {
    Ok(match info {
        sys::XLOG_DBASE_CREATE_FILE_COPY => {
            let bytes = data.take_struct::<sys::xl_dbase_create_file_copy_rec>()?;
            let source_tablespace = get!(bytes, xl_dbase_create_file_copy_rec.src_tablespace_id);
            Effect::CopyDatabase {
                database: Oid::new(get!(bytes, xl_dbase_create_file_copy_rec.db_id)),
                tablespace: Oid::new(get!(bytes, xl_dbase_create_file_copy_rec.tablespace_id)),
                source_database: Oid::new(get!(bytes, xl_dbase_create_file_copy_rec.src_db_id)),
                source_tablespace: Oid::new(source_tablespace),
            }
        }
        sys::XLOG_DBASE_CREATE_WAL_LOG => {
            let bytes = data.take_struct::<sys::xl_dbase_create_wal_log_rec>()?;
            Effect::CreateDatabase {
                database: Oid::new(get!(bytes, xl_dbase_create_wal_log_rec.db_id)),
                tablespace: Oid::new(get!(bytes, xl_dbase_create_wal_log_rec.tablespace_id)),
            }
        }
        _ => {
            let bytes = data.take(offset!(xl_dbase_drop_rec.tablespace_ids))?;
            let count = get!(bytes, xl_dbase_drop_rec.ntablespaces);
            Effect::DropDatabase {
                database: Oid::new(get!(bytes, xl_dbase_drop_rec.db_id)),
                tablespaces: data.array::<sys::Oid, _>(count, |oid| Oid::new(u32::read(oid)))?,
            }
        }
    })
}

fn standby(info: u32, data: &mut Reader) -> Result<Effect, String> {
    Ok(match info {
        sys::XLOG_STANDBY_LOCK => {
            let count = get!(data.take(offset!(xl_standby_locks.locks))?, xl_standby_locks.nlocks);
            Effect::Locks(data.array::<sys::xl_standby_lock, _>(count, |lock| ExclusiveLock {
                xid: Xid::new(get!(lock, xl_standby_lock.xid)),
                database: Oid::new(get!(lock, xl_standby_lock.dbOid)),
                relation: Oid::new(get!(lock, xl_standby_lock.relOid)),
            })?)
        }
        sys::XLOG_RUNNING_XACTS => {
            let bytes = data.take(offset!(xl_running_xacts.xids))?;
            let mut xids = |count| data.array::<sys::TransactionId, _>(count, read_xid);
            Effect::RunningXacts(RunningXacts {
                next_xid: Xid::new(get!(bytes, xl_running_xacts.nextXid)),
                oldest_running_xid: Xid::new(get!(bytes, xl_running_xacts.oldestRunningXid)),
                latest_completed_xid: Xid::new(get!(bytes, xl_running_xacts.latestCompletedXid)),
                xids: xids(get!(bytes, xl_running_xacts.xcnt))?,
                subxids: xids(get!(bytes, xl_running_xacts.subxcnt))?,
                subxids_overflowed: get!(bytes, xl_running_xacts.subxid_overflow),
            })
        }
        _ => Effect::None,
    })
}
