//! Why a read or ingest fails, sorted by what the caller should do next.

use axum::http::StatusCode;
use flint_pg::{Lsn, RelFileLocator, WalError};
use flint_proto::frame::ErrorCode;
use flint_service::ApiError;

use crate::fairness::Shortage;
use crate::store::StoreError;

pub type ReadResult<T> = Result<T, ReadError>;

#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error("the page server has WAL up to {ingested}, and timed out waiting for {wanted}")]
    Behind { wanted: Lsn, ingested: Lsn },
    #[error("the page server is shutting down")]
    Closing,
    #[error("the branch is no longer on this page server")]
    Removed,
    #[error("the page server is overloaded: {0}")]
    Busy(String),
    #[error("the credential does not allow this: {0}")]
    Denied(String),
    #[error("the page server met a bug of its own: {0}")]
    Panicked(String),
    #[error("this primary has epoch {yours}, and the branch has moved on to epoch {latest}")]
    Fenced { yours: u64, latest: u64 },
    #[error("ingest has halted at {ingested}: {reason}")]
    Halted { ingested: Lsn, reason: String },
    #[error("cannot read at {lsn}: the branch's history begins at {start}")]
    BeforeHistory { lsn: Lsn, start: Lsn },
    #[error("relation {rel} does not exist at {lsn}")]
    NoRelation { rel: RelFileLocator, lsn: Lsn },
    #[error("cannot rebuild {what} at {lsn}: {reason}")]
    Rebuild { what: String, lsn: Lsn, reason: String },
    #[error(transparent)]
    Store(#[from] StoreError),
}

impl ReadError {
    pub fn code(&self) -> ErrorCode {
        match self {
            ReadError::Behind { .. } | ReadError::Closing | ReadError::Busy(_) => ErrorCode::Retry,
            ReadError::Removed => ErrorCode::Retry,
            ReadError::Store(error) if error.is_transient() => ErrorCode::Retry,
            ReadError::Fenced { .. } => ErrorCode::Fenced,
            ReadError::Denied(_) => ErrorCode::Refused,
            _ => ErrorCode::Failed,
        }
    }

    /// Whether this server is at fault, so that an operator should hear of it.
    pub fn is_fault(&self) -> bool {
        matches!(self, ReadError::Rebuild { .. } | ReadError::Panicked(_) | ReadError::Store(_))
            && self.code() != ErrorCode::Retry
    }

    pub fn is_rocksdb_damaged(&self) -> bool {
        matches!(self, ReadError::Store(error) if error.is_rocksdb_damaged())
    }
}

impl From<ReadError> for ApiError {
    fn from(error: ReadError) -> ApiError {
        let status = match error.code() {
            ErrorCode::Retry => StatusCode::SERVICE_UNAVAILABLE,
            ErrorCode::Refused => StatusCode::FORBIDDEN,
            _ if error.is_fault() => StatusCode::INTERNAL_SERVER_ERROR,
            _ => StatusCode::CONFLICT,
        };
        ApiError::new(status, error)
    }
}

pub type IngestResult<T> = Result<T, IngestError>;

#[derive(Debug, thiserror::Error)]
pub enum IngestError {
    /// The stream has failed, so ingest tries another safekeeper.
    #[error("{0:#}")]
    Connection(anyhow::Error),
    /// The WAL is bad, so ingest halts: a page built without this record could be wrong.
    #[error(transparent)]
    Wal(#[from] WalError),
    /// Ingest waits for the memory and starts again, or halts if no tenant may have that much.
    #[error(transparent)]
    Memory(#[from] Shortage),
    /// The branch has skipped to another server's upload, so ingest starts again from there.
    #[error("another page server is ahead")]
    Overtaken,
    /// This server has failed, so ingest starts again from what the store has.
    #[error(transparent)]
    Fault(#[from] ReadError),
}

impl From<StoreError> for IngestError {
    fn from(error: StoreError) -> IngestError {
        IngestError::Fault(error.into())
    }
}
