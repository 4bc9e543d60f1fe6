//! The stock primary that a branch follows until it is cut over.

use flint_control::upstream::Login;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Source {
    pub address: String,
    /// When the copy of its files began, by its own clock, in seconds since 1970.
    pub copied_at: i64,
    /// While a cutover may have closed it, the statements that give it its own settings back.
    pub reopening: Option<Vec<String>>,
}

/// This is stored encrypted, for as long as the slot may exist.
#[derive(Clone, Serialize, Deserialize)]
pub struct SourceLogin {
    pub login: Login,
    pub timeline: u32,
    /// The physical slot that keeps the source's WAL for the branch.
    pub slot: String,
}
