//! The WAL: its pages and segments, and the records in them.

mod decoder;
mod effect;
mod foreign;
mod record;
mod rmgr;
mod scanner;
mod segment;
mod shorten;
mod tablespace;
mod xact;

pub use decoder::WalDecoder;
pub use effect::{Effect, RunningXacts};
pub use foreign::ForeignDecoder;
pub(crate) use record::read_locator;
pub use record::{BlockRef, Image, Record};
pub use rmgr::RecordType;
pub use scanner::WalScanner;
pub use segment::{parse_segment_file_name, segment_file_name, set_system_id, start_headers};
pub use tablespace::{TablespaceCreation, tablespace_creations};
pub use xact::{ExclusiveLock, OriginProgress, Prepare, XactEnd};

pub use crate::lsn::{LONG_PAGE_HEADER_SIZE, SEGMENT_SIZE, SHORT_PAGE_HEADER_SIZE, WAL_PAGE_SIZE};
use crate::{Lsn, sys};

/// History never forks within a branch, so Postgres's timeline ID never changes.
pub const TIMELINE: u32 = 1;
pub const RECORD_HEADER_SIZE: usize = sys::FLINT_RECORD_HEADER as usize;
pub const RECORD_BYTES_MAX: usize = sys::XLogRecordMaxSize as usize;

/// WAL that is damaged or that this build does not understand. Retrying cannot help.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("invalid WAL at {lsn}: {reason}")]
pub struct WalError {
    /// The start of the record or page at fault.
    pub lsn: Lsn,
    pub reason: String,
}

impl WalError {
    pub(crate) fn new(lsn: Lsn, reason: impl Into<String>) -> WalError {
        WalError { lsn, reason: reason.into() }
    }
}
