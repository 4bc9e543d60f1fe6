//! Why the store fails.

pub type Result<T, E = StoreError> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("RocksDB failed: {0}")]
    RocksDb(#[from] rocksdb::Error),
    #[error("RocksDB failed to free the space; its LOG file has the cause")]
    Compaction,
    #[error("the page store is damaged: {0}")]
    Damaged(String),
    #[error("the page store has format version {found}, and this build reads version {ours}")]
    Format { found: u32, ours: u32 },
}
