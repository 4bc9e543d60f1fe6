//! What the token of a request allows.

use axum::http::StatusCode;
use flint_control::branch_name::BranchName;
use flint_control::branch_pattern::BranchPattern;
use flint_proto::agent_api::Name;
use flint_service::{ApiError, ApiResult};

use super::rows::EndpointRow;

#[derive(Debug, Clone)]
pub struct Access {
    /// `None` for the admin token in the controller's token file.
    pub token: Option<Name>,
    /// `None` for an admin token.
    pub tenant: Option<Name>,
    pub branches: Option<BranchPattern>,
    pub read_only: bool,
}

/// The access of the token file, and of the controller's own work.
pub static ADMIN: Access = Access { token: None, tenant: None, branches: None, read_only: false };

pub fn forbidden(message: impl std::fmt::Display) -> ApiError {
    ApiError::new(StatusCode::FORBIDDEN, message)
}

impl Access {
    pub fn is_admin(&self) -> bool {
        self.tenant.is_none()
    }

    pub fn has_branch(&self, name: &BranchName) -> bool {
        self.branches.as_ref().is_none_or(|pattern| pattern.matches(name))
    }

    /// Fails if the token is limited to branches, and `name` is not one of them or is `None`.
    pub fn require_branch(&self, name: Option<&BranchName>) -> ApiResult<()> {
        match &self.branches {
            Some(pattern) if !name.is_some_and(|name| pattern.matches(name)) => Err(forbidden(
                format!("this token is only for the branches \"{pattern}\" and their endpoints"),
            )),
            _ => Ok(()),
        }
    }

    /// A name can pass to an endpoint of another branch at any time, so whoever acts on an endpoint
    /// checks the very row that it acts on.
    pub fn endpoint(&self, row: EndpointRow) -> ApiResult<EndpointRow> {
        self.require_branch(Some(&row.branch.name)).map(|()| row)
    }
}
