//! The versions of one key, and how a run of them is stored as one value.

use bytes::{Buf, BufMut, Bytes, BytesMut};
use flint_pg::Lsn;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::error::{Result, StoreError};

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

pub fn encode<T: Serialize>(value: &T) -> Bytes {
    // Most values are this small, and then take one allocation.
    match postcard::to_slice(value, &mut [0; 64]) {
        Ok(small) => Bytes::copy_from_slice(small),
        Err(_) => postcard::to_stdvec(value).expect("writing to memory cannot fail").into(),
    }
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    postcard::from_bytes(bytes).map_err(|error| {
        StoreError::Damaged(format!("cannot decode a {}: {error}", std::any::type_name::<T>()))
    })
}

impl Version {
    /// Whether this version hides everything older.
    pub fn is_base(&self) -> bool {
        !matches!(self, Version::Change(_))
    }

    /// Appends the version to a run, which is stored newest first so that a reader can stop as soon
    /// as it has a base.
    pub fn put(&self, lsn: Lsn, run: &mut Vec<u8>) {
        run.put_u64_le(lsn.get());
        run.put_u8(match self {
            Version::Absent => TAG_ABSENT,
            Version::Whole(_) => TAG_WHOLE,
            Version::Change(_) => TAG_CHANGE,
        });
        let payload = self.payload();
        run.put_u32_le(u32::try_from(payload.len()).expect("a WAL record is at most 1 GB"));
        run.put_slice(payload);
    }

    pub fn payload(&self) -> &[u8] {
        match self {
            Version::Absent => &[],
            Version::Whole(bytes) | Version::Change(bytes) => bytes,
        }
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

    /// Works like [`to_version`](Self::to_version), but a whole value shares the memory that it is in.
    pub fn to_version_in(&self, owner: Option<&Bytes>, changes: &mut BytesMut) -> Result<Version> {
        match owner.filter(|_| self.tag == TAG_WHOLE) {
            Some(owner) => Ok(Version::Whole(owner.slice_ref(self.payload))),
            None => self.to_version(changes),
        }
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
