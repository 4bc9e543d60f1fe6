//! What routers ask of the other services, and of each other. Only the routers' token opens these.
//!
//! | Service | Route | Body | Answer |
//! |---|---|---|---|
//! | Controller | `POST /router/routes` | [`Poll`] | [`Update`], at the next change or after [`POLL_INTERVAL`] |
//! | Controller | `POST /router/wake/{branch}` | | 204, once the branch's route has a server |
//! | Safekeeper | `POST /router/epochs` | Branch ids | Each branch's current epoch |
//! | Router | `POST /router/cancel` | The key of a cancel request | 204, once any session that has it is told |

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::BranchId;
use crate::name::Name;

/// The setting in a URL's `options` that holds a [`Destination`].
pub const OPTION: &str = "flint.route";

/// A router passes a primary's answers on for this long after it asked for the branch's epoch. So
/// the successor of a primary that may still be running waits this long after the fence.
pub const LEASE: Duration = Duration::from_secs(1);
pub const POLL_INTERVAL: Duration = Duration::from_millis(250);

/// Where a client wants to go. It is written as `KEY[-read][-pooled]`, which fits a DNS label.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Destination {
    pub key: String,
    pub reads: bool,
    pub is_pooled: bool,
}

impl Destination {
    pub fn parse(text: &str) -> Destination {
        let pooled = text.strip_suffix("-pooled");
        let read = pooled.unwrap_or(text).strip_suffix("-read");
        let key = read.or(pooled).unwrap_or(text).to_owned();
        Destination { key, reads: read.is_some(), is_pooled: pooled.is_some() }
    }
}

impl std::fmt::Display for Destination {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let read = if self.reads { "-read" } else { "" };
        write!(f, "{}{read}{}", self.key, if self.is_pooled { "-pooled" } else { "" })
    }
}

#[derive(derive_more::Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Route {
    /// The random part of the branch's URLs.
    #[debug(skip)]
    pub key: String,
    pub tenant: Name,
    /// A primary of an earlier epoch is fenced.
    pub epoch: u64,
    pub primary: Primary,
    pub replicas: Vec<Server>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Primary {
    At(Server),
    /// It is being replaced, restarted or suspended, so clients wait.
    Changing,
    /// A client wakes the branch.
    Suspended,
    Stopped,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Server {
    pub address: String,
    /// How many sessions the pools of all routers may have there together.
    pub pool_size: u32,
    /// A replica gets work in inverse proportion to this.
    pub cost: u32,
}

/// The controller counts the changes of its routes, anew in each of its runs.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Version {
    pub run: u64,
    pub changes: u64,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Poll {
    pub name: Name,
    /// The router's HTTP address.
    pub address: String,
    /// The routes that the router goes by.
    pub version: Version,
    /// The servers that have left the routes, and still have a login or a pooled transaction.
    pub busy: Vec<String>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Update {
    pub version: Version,
    /// What has changed since the poll's version, or every route if that was of another run.
    pub routes: BTreeMap<BranchId, Option<Route>>,
    /// HTTP addresses
    pub routers: Vec<String>,
    /// The HTTP addresses of each group of safekeepers
    #[serde(default)]
    pub groups: Vec<Vec<String>>,
}
