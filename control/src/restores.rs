//! The bodies of a restore and of a reset. Their comments become `/openapi.json`.

use flint_proto::agent_api::Name;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::api::Branch;
use crate::branch_name::BranchName;

/// It needs `at`, `from` or both.
#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct RestoreBranch {
    /// The branch whose history has the point. The default is the branch itself.
    pub from: Option<BranchName>,
    /// An LSN, a time with its zone, or one like `10m ago`. The default is the end of `from`.
    pub at: Option<String>,
    /// If the branch's last restore or reset had this id, the call only finishes that one
    pub request_id: Option<Name>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ResetBranch {
    /// If the branch's last restore or reset had this id, the call only finishes that one
    pub request_id: Option<Name>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct RestoredBranch {
    #[serde(flatten)]
    pub branch: Branch,
    /// The branch with the state from before. It is null if a repeated call finds it deleted.
    pub backup: Option<Branch>,
    /// The subscriptions that the branch's primary has just disabled
    pub disabled_subscriptions: Vec<String>,
}
