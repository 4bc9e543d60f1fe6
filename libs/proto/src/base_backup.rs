//! How a safekeeper gets a base backup from the controller, for a client that has sent `BASE_BACKUP`.
//!
//! It calls `GET /base-backup?`[`Request`] with the client's own password as the token, which names
//! the branch. The answer is a series of [`Frame`]s, each after its length as a big-endian `u32`.
//! The controller keeps the backup's WAL until the safekeeper closes the connection.

use bytes::Bytes;
use derive_more::Display;
use flint_pg::Lsn;
use serde::{Deserialize, Serialize};

pub const PATH: &str = "/base-backup";

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Request {
    pub label: String,
    pub wal: WalMethod,
    /// The checksums of the manifest's files, or `None` for no manifest.
    pub manifest: Option<Checksum>,
    /// Whether the manifest has its paths in hexadecimal.
    pub encodes_paths: bool,
    pub kilobytes_per_second: Option<u32>,
}

/// Where the client gets the WAL from, as `pg_basebackup -X` says.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum WalMethod {
    Fetch,
    Stream,
    Archive,
}

#[derive(Debug, Display, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[display(rename_all = "UPPERCASE")]
pub enum Checksum {
    None,
    Crc32c,
    Sha224,
    Sha256,
    Sha384,
    Sha512,
}

impl Checksum {
    pub fn named(name: &str) -> Option<Checksum> {
        use Checksum::*;
        let mut all = [None, Crc32c, Sha224, Sha256, Sha384, Sha512].into_iter();
        all.find(|it| it.to_string().eq_ignore_ascii_case(name))
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Frame {
    /// The client needs the WAL from `wal_from` on. `bytes` is an estimate of the archive's size.
    Start {
        wal_from: Lsn,
        bytes: u64,
    },
    /// The body of one of Postgres's `CopyData` messages.
    Copy(Bytes),
    /// The client needs the WAL up to here.
    End(Lsn),
    Failed(String),
}

impl Frame {
    /// Includes the length.
    pub fn encode(&self) -> Bytes {
        let mut bytes = postcard::to_extend(self, vec![0; 4]).expect("memory takes it");
        let length = (bytes.len() - 4) as u32;
        bytes[..4].copy_from_slice(&length.to_be_bytes());
        bytes.into()
    }
}
