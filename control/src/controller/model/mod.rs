//! The controller's values: the rows of its database, and what the agents report. No I/O.

mod rows;
#[cfg(test)]
pub mod samples;
pub mod settings;
mod survey;

pub use self::rows::{Active, BranchRow, Discarded, EndpointRow, Policy, Stage, TenantRow};
pub use self::rows::{ActiveTenant, FENCED, branch_is_gone, main_branch};
pub use self::survey::Survey;
