//! Flint's wire protocols and API types. `docs/protocols.md` describes them.

pub mod agent_api;
pub mod base_backup;
pub mod bundle;
pub mod credential;
pub mod frame;
pub mod host_needs;
pub mod host_rule;
mod id;
pub mod kept;
pub mod limits;
mod name;
pub mod node_api;
pub mod outbound;
pub mod page;
pub mod pageserver_api;
pub mod push;
pub mod router_api;
pub mod safekeeper_api;
pub mod setting_rules;
pub mod settings;
pub mod storage_nodes;

pub use id::{BranchId, ParseIdError, TenantId};
