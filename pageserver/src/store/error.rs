//! Why the store fails.

pub type Result<T, E = StoreError> = std::result::Result<T, E>;

/// A piece of an extent, which is fetched and cached whole: the extent's id, and its number there.
pub type Chunk = (u64, u64);

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("RocksDB failed: {0}")]
    RocksDb(#[from] rocksdb::Error),
    #[error("the page server's disk failed: {0}")]
    Disk(#[from] std::io::Error),
    #[error("the page store is damaged: {0}")]
    Damaged(String),
    #[error("the page store has format version {found}, and this build reads version {ours}")]
    Format { found: u32, ours: u32 },
    /// The read can be made again once this chunk has arrived.
    #[error("the page server is waiting for the object store")]
    Fetching(Chunk),
    #[error("{0}")]
    Unavailable(String),
}

impl StoreError {
    pub fn unavailable(error: impl std::fmt::Display) -> StoreError {
        StoreError::Unavailable(format!("{error:#}"))
    }

    pub fn is_transient(&self) -> bool {
        matches!(self, StoreError::Fetching(_) | StoreError::Unavailable(_))
    }

    pub fn is_rocksdb_damaged(&self) -> bool {
        matches!(self, StoreError::RocksDb(it) if it.kind() == rocksdb::ErrorKind::Corruption)
    }
}

/// This is for a read that a seal or a merge can do without. The scrubber reports the damage.
pub fn unless_damaged<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(StoreError::Damaged(_)) => Ok(None),
        outcome => outcome.map(Some),
    }
}
