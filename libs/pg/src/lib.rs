//! PostgreSQL's formats. Nothing here does I/O.

pub mod control;
pub mod files;
pub mod heap;
pub mod index;
mod layout;
mod lsn;
pub mod page;
pub mod redo;
mod relation;
pub mod slru;
pub mod truncate;
pub mod wal;
mod xid;

pub use control::{CheckPoint, ControlFile};
pub use lsn::{Lsn, ParseLsnError};
pub use relation::{BlockNumber, BlockTag, Fork, Oid, RelFileLocator};
pub use wal::{Effect, Record, WalDecoder, WalError, WalScanner};
pub use xid::{FullXid, MultiXactId, Xid};

/// Layouts and constants from Postgres's headers. The structs only supply
/// offsets and sizes: no bytes are ever cast to them.
#[allow(warnings, unsafe_op_in_unsafe_fn, clippy::all, clippy::undocumented_unsafe_blocks)]
mod sys {
    include!(concat!(env!("OUT_DIR"), "/sys.rs"));
}

/// The size of a relation's or an SLRU's page.
pub const PAGE_SIZE: usize = sys::BLCKSZ as usize;
/// The number of blocks in each file of a relation's fork.
pub const BLOCKS_PER_FILE: u32 = sys::RELSEG_SIZE;
/// The major version, which `PG_VERSION` files hold.
pub const MAJOR_VERSION: u32 = sys::PG_MAJORVERSION_NUM;
/// The release, as `server_version` shows it.
pub const VERSION: &str = match sys::PG_VERSION.to_str() {
    Ok(text) => text,
    Err(_) => panic!("a version is ASCII"),
};
pub const CATALOG_VERSION: u32 = sys::CATALOG_VERSION_NO;

/// A time as Postgres stores it, in microseconds since 2000.
pub type Timestamp = i64;
/// The Unix time, in microseconds, at which a [`Timestamp`] is zero.
pub const POSTGRES_EPOCH_MICROS: i64 = 946_684_800_000_000;
