//! Why a first state cannot be stored or loaded.

use flint_proto::TenantId;
use flint_service::ApiError;

use crate::store::StoreError;

pub type Result<T, E = FirstStateError> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum FirstStateError {
    #[error("cannot use this data directory: {0}")]
    Invalid(String),
    #[error("tenant {0} has no first state")]
    Missing(TenantId),
    #[error("tenant {0} already has another first state")]
    Exists(TenantId),
    #[error("the first state's manifest has version {found}, and this build reads version {ours}")]
    Version { found: u32, ours: u32 },
    #[error("the first state in the object store is damaged: {0}")]
    Damaged(String),
    #[error("the first state of tenant {0} is still being stored")]
    Uploading(TenantId),
    #[error("the first states that are being stored take too much memory together; try again")]
    Crowded,
    #[error("the page server is shutting down")]
    Closing,
    #[error("the page server met a bug of its own: {0}")]
    Panicked(String),
    #[error("{0:#}")]
    ObjectStore(#[from] anyhow::Error),
    #[error(transparent)]
    Store(#[from] StoreError),
}

impl From<FirstStateError> for ApiError {
    fn from(error: FirstStateError) -> ApiError {
        use FirstStateError::*;
        match error {
            Invalid(_) => ApiError::bad_request(error),
            Missing(_) => ApiError::not_found(error),
            Exists(_) | Version { .. } => ApiError::conflict(error),
            Closing | Crowded | Uploading(_) | ObjectStore(_) => ApiError::unavailable(error),
            Store(cause) if cause.is_transient() => ApiError::unavailable(cause),
            _ => ApiError::internal(error),
        }
    }
}
