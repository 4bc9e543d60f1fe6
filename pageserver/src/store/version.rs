//! The versions of one key, and how a run of them is stored as one value.

use bytes::{Buf, BufMut, Bytes, BytesMut};
use flint_pg::Lsn;

use super::{Result, StoreError};

/// What one record did to one key. A record can do several things in turn.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Version {
    /// The key has no value. This hides everything older.
    Absent,
    /// The key's whole value. This hides everything older.
    Whole(Bytes),
    /// A change to the value before it, which only the key's reader understands.
    Change(Bytes),
}

const TAG_ABSENT: u8 = 0;
const TAG_WHOLE: u8 = 1;
const TAG_CHANGE: u8 = 2;

const SHARED_BYTES: usize = 8 << 10;

/// The size of a version's header, which has an LSN, a tag and a length.
pub const HEADER_BYTES: usize = 13;

impl Version {
    pub fn payload(&self) -> &[u8] {
        match self {
            Version::Absent => &[],
            Version::Whole(bytes) | Version::Change(bytes) => bytes,
        }
    }
}

/// Encodes a run, given oldest first. It is stored newest first, so that a
/// reader can stop as soon as it has a base.
pub fn encode_run(versions: &[(Lsn, Version)], out: &mut Vec<u8>) {
    for (lsn, version) in versions.iter().rev() {
        out.put_u64_le(lsn.get());
        out.put_u8(match version {
            Version::Absent => TAG_ABSENT,
            Version::Whole(_) => TAG_WHOLE,
            Version::Change(_) => TAG_CHANGE,
        });
        let payload = version.payload();
        out.put_u32_le(u32::try_from(payload.len()).expect("a WAL record is at most 1 GB"));
        out.put_slice(payload);
    }
}

/// One version inside a stored run, not yet copied out of it.
pub struct StoredVersion<'a> {
    pub lsn: Lsn,
    tag: u8,
    payload: &'a [u8],
}

impl<'a> StoredVersion<'a> {
    /// Takes the newest version off the front of `run`.
    pub fn take(run: &mut &'a [u8]) -> Result<StoredVersion<'a>> {
        let cut_short = || StoreError::Damaged("a run of versions is cut short".into());
        if run.len() < HEADER_BYTES {
            return Err(cut_short());
        }
        let (lsn, tag, length) = (Lsn::new(run.get_u64_le()), run.get_u8(), run.get_u32_le());
        let payload = run.split_off(..length as usize).ok_or_else(cut_short)?;
        Ok(StoredVersion { lsn, tag, payload })
    }

    /// The length of this version's value, if it is a base, which hides everything older.
    pub fn base_bytes(&self) -> Option<usize> {
        (self.tag != TAG_CHANGE).then_some(self.payload.len())
    }

    pub fn to_version(&self, changes: &mut BytesMut) -> Result<Version> {
        match self.tag {
            TAG_ABSENT => Ok(Version::Absent),
            TAG_WHOLE => Ok(Version::Whole(Bytes::copy_from_slice(self.payload))),
            TAG_CHANGE => {
                if changes.capacity() < self.payload.len() {
                    *changes = BytesMut::with_capacity(self.payload.len().max(SHARED_BYTES));
                }
                changes.put_slice(self.payload);
                Ok(Version::Change(changes.split().freeze()))
            }
            tag => Err(StoreError::Damaged(format!("a version has the unknown tag {tag}"))),
        }
    }
}
