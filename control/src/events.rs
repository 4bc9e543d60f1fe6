//! What has happened, and how an endpoint has been doing, as the management API shows them.

use chrono::{DateTime, Utc};
use derive_more::Display;
use flint_proto::agent_api::Name;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::branch_name::BranchName;

#[derive(Debug, Display, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[display(rename_all = "snake_case")]
pub enum EventKind {
    /// The controller has replaced a primary that could not serve
    Failover,
    /// A replica has become the primary on request
    Promotion,
    /// A compute has died, or its agent has killed it
    Crash,
    Wake,
    Suspension,
    /// An endpoint, a tenant's pages or a branch's WAL has gone to other nodes
    Move,
    /// The controller has added or removed a replica
    Scaling,
    /// An endpoint has got the programs that are installed now
    Upgrade,
    /// A tenant has reached or left its storage limit
    Limit,
    /// A branch has been renamed or deleted, or its protection or its expiry has changed
    Branch,
    /// A branch has stopped getting WAL from the stock primary that it follows, or has been cut over
    Source,
    /// A tenant has been deleted, undeleted or purged
    Deletion,
    /// A branch has been restored or reset
    Restore,
    /// An agent has stopped or begun to answer, or a node is drained
    Node,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Event {
    /// A later event has a higher id
    pub id: u64,
    pub time: DateTime<Utc>,
    /// It is null for an event of a node, and for the purge of a tenant
    pub tenant: Option<Name>,
    pub branch: Option<BranchName>,
    pub endpoint: Option<Name>,
    pub kind: EventKind,
    /// A sentence that says what happened, and why
    pub message: String,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct EventQuery {
    /// The value of `next` in the previous page
    pub after: Option<String>,
    #[param(minimum = 1, maximum = 1000, default = 100)]
    pub limit: Option<u32>,
    /// Only the events of this branch and its endpoints
    pub branch: Option<BranchName>,
}

/// What an endpoint was doing at one moment. The rate and the ratio are since the sample before, and
/// are null in the first sample after a start.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Sample {
    pub time: DateTime<Utc>,
    /// The transactions that sessions have committed or rolled back
    pub transactions_per_second: Option<f32>,
    pub connections: u32,
    /// It is null unless the endpoint is a replica that hears from a safekeeper
    pub lag_seconds: Option<f64>,
    pub lag_bytes: Option<u64>,
    /// The share of page reads that needed no page server. It is null if no page was read.
    #[schema(minimum = 0, maximum = 1)]
    pub cache_hit_ratio: Option<f32>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Samples {
    /// One for every five seconds of the last hour in which the endpoint ran, oldest first
    pub samples: Vec<Sample>,
}
