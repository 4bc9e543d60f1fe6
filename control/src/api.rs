//! The bodies of the management API. Their comments become `/openapi.json`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use chrono::{DateTime, Utc};
use derive_more::Display;
use flint_client::ClientError;
use flint_pg::Lsn;
use flint_proto::agent_api::{HostRule, Lag, Name, Role, Settings, VacuumHold};
use flint_proto::{BranchId, TenantId};
use serde::{Deserialize, Deserializer, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::branch_name::BranchName;
use crate::branch_pattern::BranchPattern;
use crate::limits::Limits;

/// The branch that a tenant starts with.
pub const MAIN_BRANCH: &str = "main";
/// The tenant and the endpoint that a new Flint starts with.
pub const FIRST_TENANT: &str = "default";
pub const FIRST_ENDPOINT: &str = "primary";
pub const PAGE_ITEMS_MAX: u32 = 1000;

#[derive(Debug, Clone, Default, Serialize, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct PageQuery {
    /// The value of `next` in the previous page
    pub after: Option<String>,
    #[param(minimum = 1, maximum = 1000, default = 100)]
    pub limit: Option<u32>,
}

/// Part of a list, in the order of the names.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Page<T> {
    pub items: Vec<T>,
    /// Give this as `after` to get the next page. It is null on the last page.
    pub next: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Tenant {
    pub name: Name,
    #[schema(value_type = String)]
    pub id: TenantId,
    /// How far back the tenant's branches can be read
    pub history_seconds: u32,
    /// How much more history is kept for a replica that is behind
    pub replica_lease_seconds: u32,
    pub host_rules: Vec<HostRule>,
    pub limits: Limits,
    /// The page servers that its computes read from
    pub pageservers: Vec<Name>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct DeleteTenant {
    /// Remove the data now, so that the tenant cannot be undeleted
    #[param(required = false)]
    pub now: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct DeletedTenant {
    /// The name that it had, which another tenant may have now
    pub name: Name,
    #[schema(value_type = String)]
    pub id: TenantId,
    pub deleted_at: DateTime<Utc>,
    /// It can be undeleted until then
    pub purge_at: DateTime<Utc>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct UndeleteTenant {
    /// The deleted tenant, whatever its name was. The default is the last that was deleted with the path's name.
    #[schema(value_type = Option<String>, pattern = "^[0-9a-f]{32}$")]
    pub id: Option<TenantId>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct MoveTenant {
    /// The page server that gets a copy
    pub to: Name,
    /// The one that loses its copy. The default is one in the same zone, or else the busiest.
    pub from: Option<Name>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct MoveBranch {
    /// A group of safekeepers
    pub to: Name,
}

/// A field that is left out keeps its value.
#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ChangeTenant {
    pub history_seconds: Option<u32>,
    pub replica_lease_seconds: Option<u32>,
    /// These replace the rules on all the tenant's endpoints. With none, every login is asked for
    /// its password.
    #[schema(max_items = 256)]
    pub host_rules: Option<Vec<HostRule>>,
    /// These need an admin token. A limit that is left out keeps its value, and null removes it.
    #[schema(value_type = Limits)]
    pub limits: serde_json::Map<String, serde_json::Value>,
}

/// The first line of an import's body. A tar of the data directory follows it.
#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Import {
    /// The password that the superuser `postgres` has in that directory.
    pub password: String,
    /// The Postgres settings of the new tenant's branch `main`.
    #[serde(default)]
    pub settings: Settings,
    /// With none, every login is asked for its password.
    #[serde(default)]
    pub host_rules: Vec<HostRule>,
    /// The running primary of which the directory is a copy, if the tenant is to follow that.
    pub follow: Option<Follow>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Follow {
    pub login: crate::upstream::Login,
    pub timeline: u32,
    /// The physical slot that keeps the primary's WAL until the import has ended.
    pub slot: String,
    /// When the copy began, by the primary's clock, in seconds since 1970.
    pub copied_at: i64,
}

/// A branch that follows a stock primary
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Following {
    pub tenant: Name,
    pub branch: BranchName,
    /// The primary's host and port
    pub address: String,
    /// How much of the primary's WAL the safekeepers lack. It is null while none arrives.
    pub lag_bytes: Option<u64>,
    /// Why no WAL arrives
    pub error: Option<String>,
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Promotion {
    /// Cut over from a followed primary even if it has data that the branch lacks
    pub accept_loss: bool,
    /// The followed primary has been shut down, with its last checkpoint at this LSN
    #[param(value_type = Option<String>)]
    pub stopped_at: Option<Lsn>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct ExportQuery {
    /// An LSN or a time. The default is the branch's end.
    pub at: Option<String>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Reconcile {
    /// Continue a branch that the safekeepers have lost from where the object store has it
    #[param(required = false)]
    pub accept_loss: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Branch {
    pub name: BranchName,
    #[schema(value_type = String)]
    pub id: BranchId,
    pub parent: Option<BranchName>,
    /// The safekeepers that have its WAL. It has none until it gets a primary or a replica.
    pub safekeeper_group: Option<Name>,
    /// The point at which the branch leaves its parent, to which it was restored, or at which the
    /// tenant begins
    pub origin: Moment,
    /// The earliest point that can be asked for
    pub history_start: Moment,
    /// Up to 16 of the things that keep history from before the tenant's history window
    pub held_by: Vec<Hold>,
    pub replicas: Replicas,
    /// After being idle for this long, the branch is suspended until a client connects
    pub suspend_after_seconds: Option<u32>,
    /// When it is deleted with its endpoints, unless it is protected or has branches of its own
    pub expires_at: Option<DateTime<Utc>>,
    /// Whether it is protected against deletion and reset
    #[serde(default)]
    pub protected: bool,
    /// When it was last restored or reset. Its history from before that is in its backups.
    pub restored_at: Option<DateTime<Utc>>,
    /// Whether it is its parent's state from before a restore or a reset, and is deleted with it
    #[serde(default)]
    pub is_backup: bool,
    /// The Postgres settings of all the branch's endpoints
    #[schema(value_type = BTreeMap<String, String>)]
    pub settings: Settings,
}

/// A field that is left out keeps its value.
#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ChangeBranch {
    /// These are added to the branch's Postgres settings. A null value removes a setting.
    pub settings: BTreeMap<String, Option<String>>,
    /// How long the branch may be idle before it is suspended. Null means that it never is.
    #[serde(deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<u32>, minimum = 1)]
    pub suspend_after_seconds: Option<Option<u32>>,
    /// When the branch is deleted: a duration like `7d`, or a time with its zone. Null means never.
    #[serde(deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>)]
    pub expires: Option<Option<String>>,
    /// Protects the branch against deletion and reset. A token for some branches cannot lift that.
    pub protected: Option<bool>,
}

/// Tells a null from a field that is left out.
fn present<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    value: D,
) -> Result<Option<T>, D::Error> {
    T::deserialize(value).map(Some)
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize, ToSchema)]
pub struct Moment {
    #[schema(value_type = String, examples("0/16B3748"))]
    pub lsn: Lsn,
    /// When the last transaction before this LSN ended
    pub time: DateTime<Utc>,
}

#[derive(Debug, Display, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[display(rename_all = "snake_case")]
pub enum Holder {
    /// A child branch keeps the state at one LSN
    Branch,
    /// A reader keeps the state at one LSN
    Reader,
    /// A replica keeps all history from its LSN on, within the tenant's replica lease
    Replica,
    /// A replication slot keeps all history from its LSN on, within `max_slot_wal_keep_size`
    Slot,
    /// A page server keeps the WAL since its last upload, to recover from a lost disk
    Pageserver,
    /// An export or a start in progress keeps all history, for as long as a replica could
    Request,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Hold {
    pub kind: Holder,
    pub name: String,
    #[schema(value_type = String)]
    pub lsn: Lsn,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct CreateBranch {
    /// The parent branch. The default is `main`.
    pub from: Option<BranchName>,
    /// An LSN, a time with its zone, or one like `10m ago`. The default is the parent's end.
    pub at: Option<String>,
    /// When the branch is deleted: a duration like `7d`, or a time with its zone. A branch that
    /// exists gets this only if it has an expiry already.
    pub expires: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct CreatedBranch {
    #[serde(flatten)]
    pub branch: Branch,
    /// It is false if the branch existed already
    pub is_new: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct RenameBranch {
    pub to: BranchName,
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct DeleteBranch {
    /// Also delete its endpoints, and all the branches below it with theirs
    #[param(required = false)]
    pub cascade: bool,
}

/// The replicas that the controller keeps running on a branch.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Replicas {
    /// Replicas that were started by name count too, but the controller never removes them
    #[schema(maximum = 64)]
    pub count: u32,
    /// With this, the number follows the load, from `count` up to here
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(maximum = 64)]
    pub max: Option<u32>,
    /// How many sessions should be at work on a replica, on average. The default is 2.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(minimum = 0.1)]
    pub target_load: Option<f64>,
    /// The Postgres settings of the replicas that the controller makes
    #[serde(default)]
    #[schema(value_type = BTreeMap<String, String>)]
    pub settings: Settings,
}

impl Replicas {
    pub fn most(&self) -> u32 {
        self.max.unwrap_or(self.count)
    }
}

/// A field that is left out keeps its value. A new endpoint is a replica of `main`.
#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct StartEndpoint {
    pub branch: Option<BranchName>,
    pub role: Option<Role>,
    /// This makes the endpoint a reader at an LSN, a time with its zone, or one like `10m ago`
    pub at: Option<String>,
    /// These are added to the branch's settings for a primary, and otherwise to the endpoint's own.
    /// A null value removes a setting.
    pub settings: BTreeMap<String, Option<String>>,
    /// A running endpoint whose cached pages this one then reads in the background
    pub warm_from: Option<Name>,
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Drain {
    /// How long open transactions get to finish. The default is 0 for a primary, and otherwise 5.
    #[param(maximum = 240)]
    pub drain_seconds: Option<u32>,
}

#[derive(Debug, Display, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[display(rename_all = "snake_case")]
pub enum EndpointState {
    /// A new client can log in and do the work of its role
    Running,
    /// Postgres runs but cannot serve clients; `error` says why
    Unready,
    /// The endpoint should be running, and has not started or restarted yet
    Starting,
    Draining,
    Stopped,
    /// The endpoint's branch is idle, and the next connection to the branch's URL starts it
    Suspended,
    /// The endpoint's agent does not answer
    Unknown,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Endpoint {
    pub tenant: Name,
    pub name: Name,
    pub branch: BranchName,
    pub role: Role,
    /// The LSN at which a reader stays
    #[schema(value_type = Option<String>)]
    pub at: Option<Lsn>,
    /// Whether the controller made it to keep the branch's number of replicas, and may remove it
    pub managed: bool,
    pub state: EndpointState,
    /// What is wrong with the endpoint
    pub error: Option<String>,
    pub agent: Name,
    /// The `host:port` on which Postgres listens
    pub address: String,
    /// The URL that load balancers check. It needs no token, and takes `max_lag=5s` and
    /// `role=primary`.
    pub readiness_url: String,
    /// The branch's Postgres settings, overridden by the endpoint's own unless it is the primary
    #[schema(value_type = BTreeMap<String, String>)]
    pub settings: Settings,
    /// The URL to connect to, with the superuser's password unless the token is read-only. Lists
    /// leave it out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub url: Option<String>,
    pub pid: Option<u32>,
    #[schema(value_type = Option<String>)]
    pub dir: Option<PathBuf>,
    pub started_at: Option<DateTime<Utc>>,
    /// How long the latest start took
    pub start_seconds: Option<f64>,
    /// How far a replica is behind. It is null while `lag_is_stale` is true.
    pub lag: Option<Lag>,
    /// Whether this is a running replica that has not heard from a safekeeper for three seconds
    pub lag_is_stale: bool,
    /// Whether it runs other programs than its host has now, so that an upgrade would restart it
    #[serde(default)]
    pub is_outdated: bool,
    /// Whether the endpoint is still reading the pages that another endpoint had cached
    pub warming: bool,
    /// On a primary, the standby with the oldest xmin
    pub vacuum_held_by: Option<VacuumHold>,
    /// The subscriptions that the branch has from its parent, which start disabled. Only the answer
    /// that starts a branch's first primary has them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub disabled_subscriptions: Vec<String>,
    /// The rows of the endpoint's view `flint_stat_counters`
    pub counters: BTreeMap<String, u64>,
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct UpgradeQuery {
    /// Return after one endpoint, so that the caller can show progress
    #[param(required = false)]
    pub one_step: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Upgrade {
    /// A sentence for each restart and switchover. There is none if nothing was outdated.
    pub steps: Vec<String>,
}

/// One of Flint's services.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Node {
    /// `safekeeper`, `pageserver`, `agent`, `router` or `controller`
    pub role: String,
    pub name: Name,
    pub address: String,
    pub ready: bool,
    /// Why the service is not ready, if it gives a reason
    pub error: Option<String>,
    pub zone: Option<Name>,
    /// A safekeeper's group
    pub group: Option<Name>,
    /// How many tenants a page server has
    pub tenants: Option<u32>,
    pub drain: Option<DrainState>,
    /// Whether it is the leading controller
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub leads: bool,
}

#[derive(Debug, Display, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[display(rename_all = "snake_case")]
pub enum DrainState {
    /// It gets nothing new, and what it has is being moved away
    Draining,
    /// It holds nothing, and may be stopped
    Drained,
}

impl Node {
    pub fn new(role: &str, name: Name, address: String) -> Node {
        let (zone, group, tenants, drain, leads) = Default::default();
        Node {
            role: role.into(),
            name,
            address,
            ready: false,
            error: None,
            zone,
            group,
            tenants,
            drain,
            leads,
        }
    }

    /// `health` is the outcome of its `GET /health`.
    pub fn with_health(self, health: Result<(), ClientError>) -> Node {
        let error = match &health {
            Err(ClientError::Api(error)) => Some(error.message.clone()),
            _ => None,
        };
        Node { ready: health.is_ok(), error, ..self }
    }

    pub fn state(&self) -> String {
        match (self.drain, &self.error) {
            (Some(drain), _) => drain.to_string(),
            (None, Some(cause)) => format!("not ready: {cause}"),
            (None, None) => if self.ready { "ready" } else { "down" }.to_owned(),
        }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct AddNode {
    /// The agent's `host:port`. Its endpoints' URLs have the same host.
    pub address: String,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct CreateToken {
    /// The one tenant that the token is for. Without one it is an admin token.
    pub tenant: Option<Name>,
    /// The token is only for the tenant's branches whose names match, and for their endpoints
    pub branches: Option<BranchPattern>,
    /// The token changes nothing, and gets no password, log or export
    pub read_only: bool,
}

#[derive(Clone, Serialize, Deserialize, ToSchema)]
pub struct ApiToken {
    pub name: Name,
    pub tenant: Option<Name>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub branches: Option<BranchPattern>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub read_only: bool,
    /// Only the answer that makes the token has its secret
    #[serde(skip_serializing_if = "Option::is_none")]
    pub secret: Option<String>,
}

/// What the token of a request is for.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct TokenScope {
    /// It is null for the admin token in the controller's token file
    pub name: Option<Name>,
    /// It is null for an admin token
    pub tenant: Option<Name>,
    pub branches: Option<BranchPattern>,
    pub read_only: bool,
}

/// A token that Flint derives, and does not store.
#[derive(Clone, Serialize, Deserialize, ToSchema)]
pub struct Secret {
    pub secret: String,
}

/// A request that changed something, or tried to.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct AuditEntry {
    pub id: u64,
    pub time: DateTime<Utc>,
    /// The token's name. It is null for the admin token in the controller's token file.
    pub token: Option<Name>,
    /// The tenant of the token, or else the one that the path names
    pub tenant: Option<Name>,
    pub method: String,
    pub path: String,
    /// The answer's HTTP status. It is null while the request runs, and if a crash ended it.
    pub status: Option<u16>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct HeldHistory {
    pub tenant: Name,
    pub branch: BranchName,
    pub held_by: Vec<Hold>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
pub struct Status {
    pub services: Vec<Node>,
    /// The endpoints of every tenant, or in a tenant's status only its own
    pub endpoints: Vec<Endpoint>,
    /// The branches that keep more history than their tenants' history windows
    pub held_history: Vec<HeldHistory>,
    pub following: Vec<Following>,
}
