//! How a page server, a safekeeper or an agent makes itself known to the controller.
//!
//! It sends its [`Registration`] with `PUT /node/{name}`, and repeats that for as long as it runs.
//! An agent shows its own token. Storage shows the one that `Token::for_agent` derives for
//! [`STORAGE_NAME`], because the controller's API may have no TLS while the services have.
//!
//! With the same token, a node that is about to go away can have itself drained, by
//! `POST /node/{name}/drain`. `DELETE` on that path ends the drain, so that the name can serve again.
//! Controllers use the token of storage for the first.

use serde::{Deserialize, Serialize};

use crate::name::Name;

/// No agent can have this name.
pub const STORAGE_NAME: &str = "storage nodes";
/// A controller leaves this file in its folder once it has been removed.
pub const REMOVED_FILE: &str = "removed";
/// The group of a safekeeper that names none.
pub const DEFAULT_GROUP: &str = "default";

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Registration {
    pub http: String,
    pub zone: Option<Name>,
    #[serde(flatten)]
    pub kind: NodeKind,
    /// The ids of the safekeepers with which this one would found a group, its own included. This
    /// is empty if it waits to be added to a group.
    #[serde(default)]
    pub founders: Vec<u64>,
}

impl Registration {
    pub fn new(http: String, kind: NodeKind) -> Registration {
        Registration { http, zone: None, kind, founders: Vec::new() }
    }
}

/// An id is `None` while the controller knows the node only from its own settings.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "role", rename_all = "snake_case")]
pub enum NodeKind {
    Safekeeper { id: Option<u64>, group: Name, push: String, replication: String },
    Pageserver { id: Option<u64>, pages: String },
    Agent,
}

impl NodeKind {
    pub fn role(&self) -> &'static str {
        match self {
            NodeKind::Safekeeper { .. } => "safekeeper",
            NodeKind::Pageserver { .. } => "pageserver",
            NodeKind::Agent => "agent",
        }
    }

    pub fn id(&self) -> Option<u64> {
        match self {
            NodeKind::Safekeeper { id, .. } | NodeKind::Pageserver { id, .. } => *id,
            NodeKind::Agent => None,
        }
    }

    pub fn group(&self) -> Option<&Name> {
        if let NodeKind::Safekeeper { group, .. } = self { Some(group) } else { None }
    }
}
