//! The stock primary that a branch follows until it is cut over.

use flint_control::upstream::Login;
use flint_proto::TenantId;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Source {
    pub address: String,
    /// When the copy of its files began, by its own clock, in seconds since 1970.
    pub copied_at: i64,
}

/// This is stored encrypted.
#[derive(Clone, Serialize, Deserialize)]
pub struct SourceLogin {
    pub login: Login,
    pub timeline: u32,
}

/// The physical slot that keeps the source's WAL for the tenant.
pub fn slot_name(tenant: TenantId) -> String {
    format!("flint_{tenant}")
}
