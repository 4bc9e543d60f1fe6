//! The records that end or prepare a transaction.

use bytes::Bytes;
use serde::Serialize;

use super::Record;
use super::record::read_locator;
use crate::layout::{Reader, Scalar, get, max_align, offset};
use crate::{Lsn, Oid, RelFileLocator, Timestamp, Xid, sys};

/// This number and the layout that `exclusive_locks` reads come from `twophase.c`.
const TWOPHASE_MAGIC: u32 = 0x57F9_4534;

/// A commit or an abort.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct XactEnd {
    /// The transaction that ends. For a prepared one this is not the record's xid.
    pub xid: Xid,
    pub prepared: bool,
    pub subxids: Vec<Xid>,
    /// The relations that the transaction drops, with all their forks.
    pub dropped: Vec<RelFileLocator>,
    pub time: Timestamp,
    pub origin: Option<OriginProgress>,
}

impl XactEnd {
    /// The time that `pg_commit_ts` keeps beside the record's origin.
    pub fn commit_time(&self) -> Timestamp {
        self.origin.map_or(self.time, |origin| origin.time)
    }
}

/// The progress of a replication origin. Replay only moves it forwards.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub struct OriginProgress {
    pub id: u16,
    pub lsn: Lsn,
    pub time: Timestamp,
}

/// An access exclusive lock on a relation.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, serde::Deserialize)]
pub struct ExclusiveLock {
    pub xid: Xid,
    pub database: Oid,
    pub relation: Oid,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Prepare {
    pub xid: Xid,
    pub subxids: Vec<Xid>,
    /// The transaction's locks, which are all held under its top-level xid.
    pub locks: Vec<ExclusiveLock>,
    pub time: Timestamp,
    pub origin: Option<OriginProgress>,
    /// The record's main data, from which [`crate::files::two_phase_file`] makes the state file.
    #[serde(skip)]
    pub state: Bytes,
}

pub(super) fn read_xid(bytes: &[u8]) -> Xid {
    Xid::new(u32::read(bytes))
}

/// Parses like `ParseCommitRecord`. An abort has the same sections, less the invalidations.
pub(super) fn read_end(record: &Record, data: &mut Reader) -> Result<XactEnd, String> {
    let info = u32::from(record.info());
    let kind = info & sys::XLOG_XACT_OPMASK;
    let prepared = matches!(kind, sys::XLOG_XACT_COMMIT_PREPARED | sys::XLOG_XACT_ABORT_PREPARED);
    let time = get!(data.take_struct::<sys::xl_xact_commit>()?, xl_xact_commit.xact_time);
    let sections: u32 = if info & sys::XLOG_XACT_HAS_INFO != 0 { data.scalar()? } else { 0 };
    let has = |section| sections & section != 0;
    let count = |data: &mut Reader, section| if has(section) { data.scalar() } else { Ok(0) };

    if has(sys::XACT_XINFO_HAS_DBINFO) {
        data.take_struct::<sys::xl_xact_dbinfo>()?;
    }
    let n = count(data, sys::XACT_XINFO_HAS_SUBXACTS)?;
    let subxids = data.array::<sys::TransactionId, _>(n, read_xid)?;
    let n = count(data, sys::XACT_XINFO_HAS_RELFILELOCATORS)?;
    let dropped = data.array::<sys::RelFileLocator, _>(n, read_locator)?;
    let n = count(data, sys::XACT_XINFO_HAS_DROPPED_STATS)?;
    data.take_array::<sys::xl_xact_stats_item>(n)?;
    let n = count(data, sys::XACT_XINFO_HAS_INVALS)?;
    data.take_array::<sys::SharedInvalidationMessage>(n)?;

    if has(sys::XACT_XINFO_HAS_TWOPHASE) != prepared {
        return Err("its type and its two-phase section disagree".into());
    }
    let xid = if prepared { Xid::new(data.scalar()?) } else { record.xid() };
    if prepared && has(sys::XACT_XINFO_HAS_GID) {
        data.c_string()?;
    }
    let mut origin = None;
    if has(sys::XACT_XINFO_HAS_ORIGIN) {
        let bytes = data.take_struct::<sys::xl_xact_origin>()?;
        let lsn = Lsn::new(get!(bytes, xl_xact_origin.origin_lsn));
        let time = get!(bytes, xl_xact_origin.origin_timestamp);
        origin = Some(OriginProgress { id: record.origin(), lsn, time });
    }
    check_xids(xid, &subxids)?;
    Ok(XactEnd { xid, prepared, subxids, dropped, time, origin })
}

impl Prepare {
    /// Reads a file in `pg_twophase`. It does not name a replication origin.
    pub fn from_file(file: Bytes) -> Result<Prepare, String> {
        let (state, crc) = file.split_last_chunk().ok_or("it is too short")?;
        if u32::from_ne_bytes(*crc) != crc32c::crc32c(state) {
            return Err("it fails its checksum".into());
        }
        read_state(file.slice_ref(state), 0, &mut Reader(state))
    }
}

pub(super) fn read_prepare(record: &Record, data: &mut Reader) -> Result<Prepare, String> {
    read_state(record.bytes().slice_ref(data.0), record.origin(), data)
}

/// Reads the state that `StartPrepare` writes, in which every part is padded.
fn read_state(state: Bytes, origin: u16, data: &mut Reader) -> Result<Prepare, String> {
    let header = padded::<sys::xl_xact_prepare>(data, 1)?;
    if get!(header, xl_xact_prepare.magic) != TWOPHASE_MAGIC
        || get!(header, xl_xact_prepare.total_len) as usize != state.len() + size_of::<u32>()
    {
        return Err("its header has a wrong magic number or length".into());
    }
    let xid = Xid::new(get!(header, xl_xact_prepare.xid));
    padded::<u8>(data, get!(header, xl_xact_prepare.gidlen).into())?;
    let subxids = padded::<sys::TransactionId>(data, get!(header, xl_xact_prepare.nsubxacts))?;
    let subxids: Vec<Xid> = subxids.chunks_exact(size_of::<u32>()).map(read_xid).collect();
    padded::<sys::RelFileLocator>(data, get!(header, xl_xact_prepare.ncommitrels))?;
    padded::<sys::RelFileLocator>(data, get!(header, xl_xact_prepare.nabortrels))?;
    padded::<sys::xl_xact_stats_item>(data, get!(header, xl_xact_prepare.ncommitstats))?;
    padded::<sys::xl_xact_stats_item>(data, get!(header, xl_xact_prepare.nabortstats))?;
    padded::<sys::SharedInvalidationMessage>(data, get!(header, xl_xact_prepare.ninvalmsgs))?;
    let locks = exclusive_locks(data, xid)?;

    let origin = (origin != 0).then(|| OriginProgress {
        id: origin,
        lsn: Lsn::new(get!(header, xl_xact_prepare.origin_lsn)),
        time: get!(header, xl_xact_prepare.origin_timestamp),
    });
    check_xids(xid, &subxids)?;
    let time = get!(header, xl_xact_prepare.prepared_at);
    Ok(Prepare { xid, subxids, locks, time, origin, state })
}

/// Reads the two-phase resource managers' entries, and keeps the locks that a standby takes.
fn exclusive_locks(data: &mut Reader, xid: Xid) -> Result<Vec<ExclusiveLock>, String> {
    let mut locks = Vec::new();
    loop {
        // A TwoPhaseRecordOnDisk has a length, a manager, a byte of padding, and flags.
        let length: i32 = data.scalar()?;
        let manager = u32::from(data.take(4)?[0]);
        let mut entry = Reader(padded::<u8>(data, length)?);
        match manager {
            sys::TWOPHASE_RM_END_ID => return Ok(locks),
            sys::TWOPHASE_RM_LOCK_ID => {
                let tag = entry.take_struct::<sys::LOCKTAG>()?;
                let mode: u32 = entry.scalar()?;
                entry.finish()?;
                let kind = u32::from(tag[offset!(LOCKTAG.locktag_type)]);
                if (kind, mode) == (sys::LOCKTAG_RELATION, sys::AccessExclusiveLock) {
                    let database = Oid::new(get!(tag, LOCKTAG.locktag_field1));
                    let relation = Oid::new(get!(tag, LOCKTAG.locktag_field2));
                    locks.push(ExclusiveLock { xid, database, relation });
                }
            }
            _ if manager <= sys::TWOPHASE_RM_MAX_ID => {}
            _ => return Err(format!("it names the two-phase resource manager {manager}")),
        }
    }
}

fn padded<'a, T>(data: &mut Reader<'a>, count: i32) -> Result<&'a [u8], String> {
    let bytes = data.take_array::<T>(count)?;
    data.take(max_align(bytes.len()) - bytes.len())?;
    Ok(bytes)
}

fn check_xids(xid: Xid, subxids: &[Xid]) -> Result<(), String> {
    match subxids.iter().chain([&xid]).find(|xid| !xid.is_normal()) {
        Some(special) => Err(format!("it names the special xid {special}")),
        None => Ok(()),
    }
}
