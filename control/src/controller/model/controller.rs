//! A controller, as the others know it.

use flint_proto::agent_api::Name;
use serde::{Deserialize, Serialize};

/// This is also part of the log's format.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ControllerRow {
    pub name: Name,
    /// The `host:port` of its API.
    pub address: String,
    pub zone: String,
    pub leads: bool,
}

/// The name of a controller that is given none.
pub const DEFAULT_NAME: &str = "controller";
