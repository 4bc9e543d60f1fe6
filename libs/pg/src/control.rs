//! `global/pg_control`, and the checkpoint and settings that it shares with WAL records.

use serde::{Deserialize, Serialize};

use crate::layout::{Scalar, get, offset, set};
use crate::lsn::{SEGMENT_SIZE, WAL_PAGE_SIZE};
use crate::{FullXid, Lsn, MultiXactId, Oid, PAGE_SIZE, Xid, sys};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct CheckPoint {
    pub redo: Lsn,
    pub timeline: u32,
    pub previous_timeline: u32,
    pub full_page_writes: bool,
    pub wal_level: i32,
    pub next_xid: FullXid,
    pub next_oid: Oid,
    pub next_multi: MultiXactId,
    pub next_multi_offset: u32,
    pub oldest_xid: Xid,
    pub oldest_xid_database: Oid,
    pub oldest_multi: MultiXactId,
    pub oldest_multi_database: Oid,
    /// The time of the checkpoint, in seconds since 1970.
    pub time: i64,
    pub oldest_commit_ts_xid: Xid,
    pub newest_commit_ts_xid: Xid,
    /// This xid is invalid in a shutdown checkpoint.
    pub oldest_active_xid: Xid,
}

impl CheckPoint {
    pub(crate) fn read(bytes: &[u8]) -> CheckPoint {
        CheckPoint {
            redo: Lsn::new(get!(bytes, CheckPoint.redo)),
            timeline: get!(bytes, CheckPoint.ThisTimeLineID),
            previous_timeline: get!(bytes, CheckPoint.PrevTimeLineID),
            full_page_writes: get!(bytes, CheckPoint.fullPageWrites),
            wal_level: get!(bytes, CheckPoint.wal_level),
            next_xid: FullXid::new(get!(bytes, CheckPoint.nextXid.value)),
            next_oid: Oid::new(get!(bytes, CheckPoint.nextOid)),
            next_multi: MultiXactId::new(get!(bytes, CheckPoint.nextMulti)),
            next_multi_offset: get!(bytes, CheckPoint.nextMultiOffset),
            oldest_xid: Xid::new(get!(bytes, CheckPoint.oldestXid)),
            oldest_xid_database: Oid::new(get!(bytes, CheckPoint.oldestXidDB)),
            oldest_multi: MultiXactId::new(get!(bytes, CheckPoint.oldestMulti)),
            oldest_multi_database: Oid::new(get!(bytes, CheckPoint.oldestMultiDB)),
            time: get!(bytes, CheckPoint.time),
            oldest_commit_ts_xid: Xid::new(get!(bytes, CheckPoint.oldestCommitTsXid)),
            newest_commit_ts_xid: Xid::new(get!(bytes, CheckPoint.newestCommitTsXid)),
            oldest_active_xid: Xid::new(get!(bytes, CheckPoint.oldestActiveXid)),
        }
    }

    pub(crate) fn write(&self, bytes: &mut [u8]) {
        set!(bytes, CheckPoint.redo, self.redo.get());
        set!(bytes, CheckPoint.ThisTimeLineID, self.timeline);
        set!(bytes, CheckPoint.PrevTimeLineID, self.previous_timeline);
        set!(bytes, CheckPoint.fullPageWrites, self.full_page_writes);
        set!(bytes, CheckPoint.wal_level, self.wal_level);
        set!(bytes, CheckPoint.nextXid.value, self.next_xid.get());
        set!(bytes, CheckPoint.nextOid, self.next_oid.get());
        set!(bytes, CheckPoint.nextMulti, self.next_multi.get());
        set!(bytes, CheckPoint.nextMultiOffset, self.next_multi_offset);
        set!(bytes, CheckPoint.oldestXid, self.oldest_xid.get());
        set!(bytes, CheckPoint.oldestXidDB, self.oldest_xid_database.get());
        set!(bytes, CheckPoint.oldestMulti, self.oldest_multi.get());
        set!(bytes, CheckPoint.oldestMultiDB, self.oldest_multi_database.get());
        set!(bytes, CheckPoint.time, self.time);
        set!(bytes, CheckPoint.oldestCommitTsXid, self.oldest_commit_ts_xid.get());
        set!(bytes, CheckPoint.newestCommitTsXid, self.newest_commit_ts_xid.get());
        set!(bytes, CheckPoint.oldestActiveXid, self.oldest_active_xid.get());
    }
}

/// The primary's settings that a standby has to know.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Settings {
    pub max_connections: i32,
    pub max_worker_processes: i32,
    pub max_wal_senders: i32,
    pub max_prepared_transactions: i32,
    pub max_locks_per_transaction: i32,
    pub wal_level: i32,
    pub wal_log_hints: bool,
    pub track_commit_timestamp: bool,
}

pub const WAL_LEVEL_MINIMAL: i32 = sys::WAL_LEVEL_MINIMAL as i32;
pub const WAL_LEVEL_LOGICAL: i32 = sys::WAL_LEVEL_LOGICAL as i32;

/// The control file and the parameter-change record give these fields the same names.
macro_rules! read_settings {
    ($bytes:expr, $struct:ident) => {
        $crate::control::Settings {
            max_connections: get!($bytes, $struct.MaxConnections),
            max_worker_processes: get!($bytes, $struct.max_worker_processes),
            max_wal_senders: get!($bytes, $struct.max_wal_senders),
            max_prepared_transactions: get!($bytes, $struct.max_prepared_xacts),
            max_locks_per_transaction: get!($bytes, $struct.max_locks_per_xact),
            wal_level: get!($bytes, $struct.wal_level),
            wal_log_hints: get!($bytes, $struct.wal_log_hints),
            track_commit_timestamp: get!($bytes, $struct.track_commit_timestamp),
        }
    };
}

pub(crate) use read_settings;

#[derive(Debug, Clone, Copy, PartialEq, Eq, derive_more::TryFrom)]
#[try_from(repr)]
#[repr(u32)]
pub enum DbState {
    Startup = sys::DB_STARTUP,
    ShutDown = sys::DB_SHUTDOWNED,
    ShutDownInRecovery = sys::DB_SHUTDOWNED_IN_RECOVERY,
    ShuttingDown = sys::DB_SHUTDOWNING,
    InCrashRecovery = sys::DB_IN_CRASH_RECOVERY,
    InArchiveRecovery = sys::DB_IN_ARCHIVE_RECOVERY,
    InProduction = sys::DB_IN_PRODUCTION,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ControlFileError {
    #[error("pg_control has only {0} bytes")]
    TooShort(usize),
    #[error("pg_control is damaged")]
    Damaged,
    #[error("pg_control has {what} {found}, and this build needs {expected}")]
    Incompatible { what: &'static str, found: u32, expected: u32 },
}

/// The control file's versions in PostgreSQL 14 to 16, and in 17. Their fields are where ours are,
/// up to the one for the signedness of `char`, which they lack.
const OLDER_VERSIONS: [u32; 2] = [1300, 1700];

fn require(what: &'static str, found: u32, expected: u32) -> Result<(), ControlFileError> {
    if found == expected {
        Ok(())
    } else {
        Err(ControlFileError::Incompatible { what, found, expected })
    }
}

/// A control file. The fields that have no accessor are kept as they were.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ControlFile {
    bytes: [u8; size_of::<sys::ControlFileData>()],
}

impl ControlFile {
    /// Checks the CRC, the versions, and the sizes that this build assumes.
    pub fn parse(file: &[u8]) -> Result<ControlFile, ControlFileError> {
        let control = ControlFile::parse_source(file)?;
        require("version", control.version(), sys::PG_CONTROL_VERSION)?;
        require("WAL segment size", control.segment_size(), SEGMENT_SIZE as u32)?;
        Ok(control)
    }

    /// Also takes what an import can convert: PostgreSQL 14 to 17, and any size of WAL segments.
    pub fn parse_source(file: &[u8]) -> Result<ControlFile, ControlFileError> {
        let bytes = *file.first_chunk().ok_or(ControlFileError::TooShort(file.len()))?;
        let control = ControlFile { bytes };
        let is_older = OLDER_VERSIONS.contains(&control.version());
        // Another version has its CRC elsewhere, so the version goes first.
        if !is_older {
            require("version", control.version(), sys::PG_CONTROL_VERSION)?;
        }
        if u32::read(&bytes[control.crc_offset()..]) != control.crc()
            || DbState::try_from(get!(bytes, ControlFileData.state)).is_err()
        {
            return Err(ControlFileError::Damaged);
        }
        if !is_older {
            let catalog = get!(bytes, ControlFileData.catalog_version_no);
            require("catalog version", catalog, sys::CATALOG_VERSION_NO)?;
        }
        require("block size", get!(bytes, ControlFileData.blcksz), PAGE_SIZE as u32)?;
        require("blocks per file", get!(bytes, ControlFileData.relseg_size), sys::RELSEG_SIZE)?;
        require("WAL block size", get!(bytes, ControlFileData.xlog_blcksz), WAL_PAGE_SIZE as u32)?;
        Ok(control)
    }

    /// Encodes the whole file, with a fresh CRC.
    pub fn encode(&self) -> Vec<u8> {
        let mut file = self.bytes.to_vec();
        self.crc().write(&mut file[self.crc_offset()..]);
        file.resize(sys::PG_CONTROL_FILE_SIZE as usize, 0);
        file
    }

    fn version(&self) -> u32 {
        get!(self.bytes, ControlFileData.pg_control_version)
    }

    fn crc_offset(&self) -> usize {
        let is_older = OLDER_VERSIONS.contains(&self.version());
        offset!(ControlFileData.crc) - if is_older { size_of::<u32>() } else { 0 }
    }

    fn crc(&self) -> u32 {
        crc32c::crc32c(&self.bytes[..self.crc_offset()])
    }

    pub fn segment_size(&self) -> u32 {
        get!(self.bytes, ControlFileData.xlog_seg_size)
    }

    /// The next of the fake LSNs that the pages of unlogged GiST indexes have.
    pub fn unlogged_lsn(&self) -> u64 {
        get!(self.bytes, ControlFileData.unloggedLSN)
    }

    pub fn set_unlogged_lsn(&mut self, lsn: u64) {
        set!(self.bytes, ControlFileData.unloggedLSN, lsn);
    }

    pub fn system_id(&self) -> u64 {
        get!(self.bytes, ControlFileData.system_identifier)
    }

    /// Makes this the control file of another cluster, with a nonce of its own for mock logins.
    pub fn set_identity(&mut self, system_id: u64, nonce: &[u8; 32]) {
        set!(self.bytes, ControlFileData.system_identifier, system_id);
        let at = offset!(ControlFileData.mock_authentication_nonce);
        self.bytes[at..at + nonce.len()].copy_from_slice(nonce);
    }

    pub fn has_checksums(&self) -> bool {
        get!(self.bytes, ControlFileData.data_checksum_version) != 0
    }

    pub fn state(&self) -> DbState {
        DbState::try_from(get!(self.bytes, ControlFileData.state)).expect("parse checked it")
    }

    pub fn set_state(&mut self, state: DbState) {
        set!(self.bytes, ControlFileData.state, state as u32);
    }

    /// The start of the last checkpoint record, which Postgres calls `checkPoint`.
    pub fn checkpoint_lsn(&self) -> Lsn {
        Lsn::new(get!(self.bytes, ControlFileData.checkPoint))
    }

    pub fn set_checkpoint_lsn(&mut self, lsn: Lsn) {
        set!(self.bytes, ControlFileData.checkPoint, lsn.get());
    }

    /// Makes recovery refuse to end before `lsn`, on timeline 1.
    pub fn set_min_recovery_point(&mut self, lsn: Lsn) {
        set!(self.bytes, ControlFileData.minRecoveryPoint, lsn.get());
        set!(self.bytes, ControlFileData.minRecoveryPointTLI, 1);
    }

    /// The contents of the last checkpoint record, which Postgres calls `checkPointCopy`.
    pub fn checkpoint(&self) -> CheckPoint {
        CheckPoint::read(&self.bytes[offset!(ControlFileData.checkPointCopy)..])
    }

    pub fn set_checkpoint(&mut self, checkpoint: &CheckPoint) {
        checkpoint.write(&mut self.bytes[offset!(ControlFileData.checkPointCopy)..]);
    }

    pub fn settings(&self) -> Settings {
        read_settings!(self.bytes, ControlFileData)
    }

    pub fn set_settings(&mut self, settings: &Settings) {
        let bytes = &mut self.bytes;
        set!(bytes, ControlFileData.MaxConnections, settings.max_connections);
        set!(bytes, ControlFileData.max_worker_processes, settings.max_worker_processes);
        set!(bytes, ControlFileData.max_wal_senders, settings.max_wal_senders);
        set!(bytes, ControlFileData.max_prepared_xacts, settings.max_prepared_transactions);
        set!(bytes, ControlFileData.max_locks_per_xact, settings.max_locks_per_transaction);
        set!(bytes, ControlFileData.wal_level, settings.wal_level);
        set!(bytes, ControlFileData.wal_log_hints, settings.wal_log_hints);
        set!(bytes, ControlFileData.track_commit_timestamp, settings.track_commit_timestamp);
    }
}
