//! What an event is about.

use flint_control::branch_name::BranchName;
use flint_proto::TenantId;
use flint_proto::agent_api::Name;

use super::rows::{BranchRow, EndpointRow, TenantRow};

#[derive(Debug, Clone, Copy)]
pub struct Subject<'a> {
    /// This is the id, because the name can pass to another tenant while an operation ends.
    pub tenant: Option<TenantId>,
    pub branch: Option<&'a BranchName>,
    pub endpoint: Option<&'a Name>,
}

impl Subject<'_> {
    /// Only admins see the events of nodes.
    pub const NODE: Subject<'static> = Subject { tenant: None, branch: None, endpoint: None };
}

impl From<&TenantRow> for Subject<'_> {
    fn from(row: &TenantRow) -> Self {
        Subject { tenant: Some(row.id), ..Subject::NODE }
    }
}

impl<'a> From<&'a BranchRow> for Subject<'a> {
    fn from(row: &'a BranchRow) -> Self {
        Subject { tenant: Some(row.tenant_id), branch: Some(&row.name), endpoint: None }
    }
}

impl<'a> From<&'a EndpointRow> for Subject<'a> {
    fn from(row: &'a EndpointRow) -> Self {
        Subject { endpoint: Some(&row.name), ..Subject::from(&row.branch) }
    }
}
