//! Positions in the WAL, and the sizes of the pages and segments that they fall in.

use std::ops::{Add, AddAssign, Sub};
use std::str::FromStr;

use derive_more::{Debug, Display};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::sys;

pub const WAL_PAGE_SIZE: usize = sys::XLOG_BLCKSZ as usize;
pub const SEGMENT_SIZE: usize = 16 << 20;
pub const SHORT_PAGE_HEADER_SIZE: usize = sys::FLINT_SHORT_PAGE_HEADER as usize;
/// The size of the header of a segment's first page.
pub const LONG_PAGE_HEADER_SIZE: usize = sys::FLINT_LONG_PAGE_HEADER as usize;

/// A byte position in the WAL. It prints as Postgres prints it.
#[derive(Debug, Display, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[display("{:X}/{:X}", self.0 >> 32, self.0 as u32)]
#[debug("{self}")]
pub struct Lsn(u64);

impl Lsn {
    pub const ZERO: Lsn = Lsn(0);
    pub const MAX: Lsn = Lsn(u64::MAX);

    pub const fn new(position: u64) -> Lsn {
        Lsn(position)
    }

    pub const fn get(self) -> u64 {
        self.0
    }

    pub const fn segment_number(self) -> u64 {
        self.0 / SEGMENT_SIZE as u64
    }

    pub const fn of_segment(number: u64) -> Lsn {
        Lsn(number * SEGMENT_SIZE as u64)
    }

    pub const fn segment_offset(self) -> usize {
        (self.0 % SEGMENT_SIZE as u64) as usize
    }

    pub const fn segment_start(self) -> Lsn {
        Lsn(self.0 - self.segment_offset() as u64)
    }

    pub const fn page_offset(self) -> usize {
        (self.0 % WAL_PAGE_SIZE as u64) as usize
    }

    pub const fn page_start(self) -> Lsn {
        Lsn(self.0 - self.page_offset() as u64)
    }

    /// The size of the header of the WAL page that this position is in.
    pub const fn page_header_size(self) -> usize {
        let is_first_page = self.segment_offset() < WAL_PAGE_SIZE;
        if is_first_page { LONG_PAGE_HEADER_SIZE } else { SHORT_PAGE_HEADER_SIZE }
    }

    /// Returns this position in the form that a record's end has: the byte after a page header
    /// becomes the page boundary.
    pub const fn canonical(self) -> Lsn {
        if self.page_offset() == self.page_header_size() { self.page_start() } else { self }
    }

    /// The start of the next record, if a record ends at this position.
    pub const fn next_record_start(self) -> Lsn {
        if self.page_offset() == 0 { Lsn(self.0 + self.page_header_size() as u64) } else { self }
    }

    /// Whether a record could end here, by alignment and page headers alone.
    pub const fn can_end_record(self) -> bool {
        self.0.is_multiple_of(sys::MAXIMUM_ALIGNOF as u64)
            && (self.page_offset() == 0 || self.page_offset() > self.page_header_size())
    }

    /// The number of bytes from `earlier` to this position, or 0 if it is not earlier.
    pub const fn saturating_sub(self, earlier: Lsn) -> u64 {
        self.0.saturating_sub(earlier.0)
    }

    pub fn checked_add(self, bytes: u64) -> Option<Lsn> {
        self.0.checked_add(bytes).map(Lsn)
    }
}

impl Add<u64> for Lsn {
    type Output = Lsn;

    fn add(self, bytes: u64) -> Lsn {
        self.checked_add(bytes).expect("an LSN fits in 64 bits")
    }
}

impl AddAssign<u64> for Lsn {
    fn add_assign(&mut self, bytes: u64) {
        *self = *self + bytes;
    }
}

impl Sub for Lsn {
    type Output = u64;

    fn sub(self, earlier: Lsn) -> u64 {
        self.0.checked_sub(earlier.0).expect("the subtracted LSN is the earlier one")
    }
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not an LSN; write it like 0/16B3748")]
pub struct ParseLsnError(String);

impl FromStr for Lsn {
    type Err = ParseLsnError;

    fn from_str(text: &str) -> Result<Lsn, ParseLsnError> {
        let half = |digits: &str| {
            let plain = digits.bytes().all(|byte| byte.is_ascii_hexdigit());
            u32::from_str_radix(digits, 16).ok().filter(|_| plain)
        };
        text.split_once('/')
            .and_then(|(high, low)| Some(Lsn(u64::from(half(high)?) << 32 | u64::from(half(low)?))))
            .ok_or_else(|| ParseLsnError(text.to_owned()))
    }
}

impl Serialize for Lsn {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if serializer.is_human_readable() {
            serializer.collect_str(self)
        } else {
            serializer.serialize_u64(self.0)
        }
    }
}

impl<'de> Deserialize<'de> for Lsn {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Lsn, D::Error> {
        if deserializer.is_human_readable() {
            String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
        } else {
            u64::deserialize(deserializer).map(Lsn)
        }
    }
}
