//! Making the agents and storage agree with the database, one endpoint or branch at a time.

pub mod computes;
mod events;
pub mod groups;
mod layout;
pub mod locks;
mod meter;
pub mod moves;
mod own_password;
mod pins;
pub mod relay;
pub mod restore;
mod retries;
pub mod revocations;
pub mod rollout;
mod route_sources;
pub mod routing;
pub mod shares;
pub mod stored_branches;
pub mod succession;
pub mod warming;

use std::collections::{HashMap, HashSet};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use flint_proto::BranchId;
use flint_proto::agent_api::Name;
use flint_service::Token;
use parking_lot::Mutex;

use self::locks::Locks;
use self::meter::Meter;
use self::pins::Pins;
use self::retries::Retries;
use self::route_sources::RouteSources;
use self::shares::Shares;
use crate::clients::{Agents, Controllers, Initdb, Routers, Storage};
use crate::plan::copies::Weights;
use crate::store::Store;

pub const BACKUPS_MAX: usize = 4;

/// The database, the services that it describes, and what keeps concurrent changes apart.
pub struct Fleet {
    pub store: Store,
    pub agents: Agents,
    pub storage: Storage,
    pub routers: Routers,
    pub controllers: Controllers,
    pub initdb: Initdb,
    /// Signs the credentials for storage.
    pub storage_token: Token,
    pub credential_life: Duration,
    pub endpoint_ports: RangeInclusive<u16>,
    /// The number of page servers of a tenant that sets none.
    pub default_copies: u32,
    /// A page server that has been silent for this long is lost.
    pub lost_after: Duration,
    /// A deleted tenant is purged after this long.
    pub undelete_seconds: u32,
    pub weights: Mutex<Arc<Weights>>,
    /// The nodes that have registered with this leader.
    pub registered: Mutex<HashSet<Name>>,
    pub locks: Locks,
    pub pins: Pins,
    pub retries: Retries,
    pub meter: Meter,
    /// For each followed branch, how many bytes it is behind its source, or why it gets no WAL.
    pub relays: Mutex<HashMap<BranchId, Result<u64, String>>>,
    pub route_sources: Mutex<RouteSources>,
    /// The endpoints that each tenant's tokens are making, and that are not recorded yet.
    pub new_endpoints: Shares<{ u16::MAX as usize }>,
    /// Each tenant's lists of cached pages that are on their way from one compute to another.
    pub page_lists: Shares<8>,
    /// Each tenant's base backups that are in progress.
    pub backups: Shares<BACKUPS_MAX>,
}
