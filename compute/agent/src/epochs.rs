//! Taking a branch's next epoch, without ever fencing a successor by mistake.

use axum::http::StatusCode;
use flint_proto::safekeeper_api::{BranchStatus, NewEpoch};
use flint_service::ApiResult;

use crate::storage::Storage;

pub const SUPERSEDED: &str = "superseded";

/// What one compute knows of its right to the branch.
#[derive(Default)]
pub struct Epochs {
    /// The last epoch that this compute took.
    own: Option<u64>,
    /// An epoch that the controller has allowed this compute to end.
    granted: Option<u64>,
    /// A request that got no answer, and so may have succeeded. No server has run in its epoch.
    unanswered: Option<NewEpoch>,
}

impl Epochs {
    pub fn holding(own: Option<u64>) -> Epochs {
        Epochs { own, ..Epochs::default() }
    }

    /// Allows [`take`](Self::take) to end `epoch`, or by default the branch's current one.
    pub async fn grant(&mut self, storage: &Storage<'_>, epoch: Option<u64>) -> ApiResult<()> {
        self.granted = match epoch {
            Some(epoch) => Some(epoch),
            None => Some(storage.branch_status().await?.epoch),
        };
        Ok(())
    }

    /// Fails with [`SUPERSEDED`] if the branch is in an epoch that is neither ours nor granted.
    /// It is safe to cancel.
    pub async fn take(&mut self, storage: &Storage<'_>) -> ApiResult<BranchStatus> {
        loop {
            let is_repeat = self.unanswered.is_some();
            let request = *self.unanswered.get_or_insert_with(|| NewEpoch {
                after: Some(self.own.max(self.granted).unwrap_or(0)),
                claim: Some(flint_host::random_number()),
            });
            match storage.new_epoch(request).await {
                Ok(branch) => {
                    *self = Epochs::holding(Some(branch.epoch));
                    return Ok(branch);
                }
                Err(error) if error.status == StatusCode::CONFLICT => {
                    self.unanswered = None;
                    if !is_repeat {
                        return Err(error.with_code(SUPERSEDED));
                    }
                }
                Err(error) => return Err(error),
            }
        }
    }
}
