//! The controller's values: the rows of its database, and what the agents report. No I/O.

mod access;
mod account;
mod controller;
mod layout;
mod line;
mod policy;
mod rows;
#[cfg(test)]
pub mod samples;
pub mod settings;
mod source;
mod subject;
mod survey;
pub mod urls;

pub use self::access::{ADMIN, Access, forbidden};
pub use self::account::{Account, CountedRun, Fall};
pub use self::controller::{ControllerRow, DEFAULT_NAME};
pub use self::layout::{
    CopyChange, Layout, NodeRow, NodeState, Placement, WalHome, check_address, default_group,
};
pub use self::line::{Presence, Replaced, Restored};
pub use self::policy::{Policy, over_limit};
pub use self::rows::{Active, BranchRow, Discarded, EndpointRow, OwnPassword, Stage, TenantRow};
pub use self::rows::{
    ActiveTenant, FENCED, SUPERUSER, Writer, branch_is_gone, hidden_name, main_branch,
    new_route_key,
};
pub use self::rows::{Deletion, UNDELETE_SECONDS_DEFAULT};
pub use self::source::{Source, SourceLogin};
pub use self::subject::Subject;
pub use self::survey::Survey;
