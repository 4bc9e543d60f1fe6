//! The HTTP API of an agent. A compute is named by its tenant and its endpoint.
//!
//! | Route | Body | Answer |
//! |---|---|---|
//! | `GET /v1/computes` | | Every [`ComputeStatus`] |
//! | `GET /v1/computes/{tenant}/{endpoint}` | | [`ComputeStatus`], or `null` if it is stopped |
//! | `PUT /v1/computes/{tenant}/{endpoint}?`[`StartQuery`] | [`ComputeSpec`] | [`StartOutcome`], once it takes queries with that spec |
//! | `POST /v1/computes/{tenant}/{endpoint}/promote?`[`StartQuery`] | A primary's [`ComputeSpec`] | [`StartOutcome`], once it takes writes |
//! | `DELETE /v1/computes/{tenant}/{endpoint}?`[`StopQuery`] | | 204, once it is stopped |
//! | `GET /v1/computes/{tenant}/{endpoint}/log?`[`LogQuery`] | | The end of its log, as text |
//! | `GET /v1/computes/{tenant}/{endpoint}/samples/{branch}` | | Its [`Sample`]s of the last hour on that branch, oldest first |
//! | `GET /v1/computes/{tenant}/{endpoint}/pages` | | The list of the pages in its caches |
//! | `PUT /v1/computes/{tenant}/{endpoint}/pages` | Another's list | 204. It reads them in the background. |
//! | `PUT /v1/computes/{tenant}/{endpoint}/password` | [`SetPassword`] | An LSN just before the change's commit |
//! | `POST /v1/computes/{tenant}/{endpoint}/create` | [`Creation`] | Whether it is new |
//! | `POST /v1/needs` | [`Needs`](crate::host_needs::Needs) | Those that this host does not meet |
//! | `POST /v1/settings` | [`SettingsCheck`] | 204, if Postgres takes them |
//! | `GET /v1/identity` | | A number that tells this agent from any other |
//! | `GET /health/{tenant}/{endpoint}?max_lag=&role=` | | 200 while it should get new connections. It needs no token. |
//!
//! A `PUT` that fails leaves the compute as it was or stopped, never half started.

use std::collections::BTreeMap;
use std::path::PathBuf;

use derive_more::Display;
use flint_pg::Lsn;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::credential::{Credential, Grant};
pub use crate::host_rule::HostRule;
use crate::limits::{ComputeUsage, HostLimits};
pub use crate::name::Name;
use crate::outbound::OutboundRule;
use crate::pageserver_api::Micros;
use crate::settings::BranchSettings;
pub use crate::settings::Settings;
pub use crate::storage_nodes::Storage;
use crate::{BranchId, TenantId};

/// The error code of a start that failed because another program has the compute's port.
pub const PORT_TAKEN: &str = "port_taken";
/// The error code of a start that [`Restart::Refuse`] has stopped. Nothing has changed.
pub const NEEDS_RESTART: &str = "needs_restart";
/// The error code of a stop that [`StopQuery::if_idle_seconds`] has prevented.
pub const NOT_IDLE: &str = "not_idle";
/// The error code of a stop with [`StopQuery::unless_unlogged`] that has found unlogged data.
pub const HAS_UNLOGGED: &str = "has_unlogged";

/// A key prints as it appears in a route.
#[derive(Debug, Display, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[display("{tenant}/{endpoint}")]
pub struct ComputeKey {
    pub tenant: Name,
    pub endpoint: Name,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    Primary,
    Replica,
    /// A reader stays at one LSN.
    Reader,
}

impl Role {
    pub fn as_str(self) -> &'static str {
        match self {
            Role::Primary => "primary",
            Role::Replica => "replica",
            Role::Reader => "reader",
        }
    }
}

/// The error of a replica that reads at an LSN which is no longer kept.
pub const LAPSED: &str =
    "it has outlasted its lease on the branch's history; stop it and start it again";

/// The setting that makes a replica a delayed one.
pub const APPLY_DELAY: &str = "recovery_min_apply_delay";

/// How long a primary's clean stop may go on saving its unlogged relations.
pub const STOP_SECONDS_MAX: u64 = 3600;

/// The value of `max_slot_wal_keep_size`, unless the branch sets it.
pub const DEFAULT_SLOT_WAL: &str = "32GB";

/// All that a compute is started from. A running compute is left alone unless this changes.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ComputeSpec {
    pub tenant: TenantId,
    pub branch: BranchId,
    pub role: Role,
    pub port: u16,
    /// The LSN that a reader stays at.
    pub at: Option<Lsn>,
    /// The endpoint's own settings, which override the branch's. A primary has none.
    pub settings: Settings,
    #[serde(default)]
    pub branch_settings: BranchSettings,
    /// If there are no rules, every login is asked for its password.
    #[serde(default)]
    pub host_rules: Vec<HostRule>,
    pub storage: Storage,
    /// The branch was made from another.
    #[serde(default)]
    pub has_parent: bool,
    /// Another branch has had this port, so a login must name the branch.
    #[serde(default)]
    pub port_is_reused: bool,
    /// The id by which a login names the branch, if a restore has given the branch another since.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub url_branch: Option<BranchId>,
    /// Stock Postgres may replay the branch's WAL, and needs full-page writes.
    #[serde(default)]
    pub has_stock_readers: bool,
    /// The branch's commits are acknowledged by a stock primary, so no read here can be fresh.
    #[serde(default)]
    pub follows_source: bool,
    /// A replica with an apply delay never starts before this.
    pub delayed_from: Option<Lsn>,
    /// Opens the branch's storage to the compute and its agent. A running compute takes a new one.
    #[serde(default)]
    pub credential: Credential,
    /// The branch's secrets for routers, and the routers' public keys. They come with the credential.
    #[serde(default)]
    pub router_keys: Credential,
    /// The hash of the password of `postgres`, while the branch's data may still have its parent's.
    pub own_password: Option<String>,
    #[serde(default)]
    pub limits: HostLimits,
    /// Where the compute may connect to, besides storage and what its host allows.
    #[serde(default)]
    pub outbound: Vec<OutboundRule>,
}

impl ComputeSpec {
    /// What the compute's credential must allow.
    pub fn grant(&self) -> Grant {
        match self.role {
            Role::Primary => Grant::Primary,
            Role::Replica => Grant::Replica,
            Role::Reader => Grant::Reader(self.at.unwrap_or_default()),
        }
    }
}

/// A branch's settings, to be checked while none of its computes runs.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SettingsCheck {
    pub settings: Settings,
    pub limits: HostLimits,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ComputeState {
    /// The compute is being started, on request or after a crash.
    Starting,
    Running,
    /// The compute takes no new connections, and stops when its sessions have finished their work.
    Draining,
    /// Another primary took the branch. Only a `PUT` starts this one again.
    Fenced,
}

/// How far a replica is behind what the safekeepers have.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Lag {
    pub bytes: u64,
    pub seconds: f64,
}

/// What a running compute says of itself, twice a second.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Report {
    /// A compute in recovery reads at no LSN before this one.
    pub oldest_read: Lsn,
    /// The number of sessions that are in a transaction.
    pub busy_sessions: u32,
    /// The number of sessions, without those that stream WAL.
    #[serde(default)]
    pub connections: u32,
    /// The average number of sessions at work. On a primary, only those that wanted a replica count.
    #[serde(default)]
    pub read_load: f64,
    /// How long ago the last login or statement was, or 0 while something needs the compute.
    #[serde(default)]
    pub idle_seconds: u32,
    pub warming: bool,
    /// The lag is `None` unless the compute has just heard from a safekeeper.
    pub lag: Option<Lag>,
    pub counters: BTreeMap<String, u64>,
    pub health: Health,
    pub vacuum_held_by: Option<VacuumHold>,
}

/// The facts from which the agent decides whether a compute is ready.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Health {
    /// The first trial login has ended.
    pub login_is_checked: bool,
    pub login_hangs: bool,
    pub login_error: Option<String>,
    /// A role that is not a superuser could get a connection.
    pub has_free_connection: bool,
    pub own_disk_is_full: bool,
    /// Which disk or limit stops writes, and what takes up the space.
    pub full_disk: Option<String>,
    /// Why a primary's WAL has not reached the safekeepers lately.
    pub push_error: Option<String>,
    /// How far a replica has replayed, if it wants WAL and hears from no safekeeper.
    pub starved_at: Option<Lsn>,
    /// Such a replica has stopped in a transaction that has an exclusive lock on a system catalog.
    #[serde(default)]
    pub has_locked_catalog: bool,
    /// A replica has heard from a safekeeper since it started.
    pub has_streamed: bool,
}

/// The standby whose queries keep a primary's vacuum from removing the most.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct VacuumHold {
    /// An endpoint's name, or a stock standby's `application_name`
    pub standby: String,
    /// The age of its xmin
    pub transactions: u64,
}

/// Why a running compute is not ready.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Outage {
    pub cause: String,
    pub scope: OutageScope,
}

/// What would have to be replaced to end an outage.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OutageScope {
    Process,
    /// The host is at fault, or else storage is down. Only another host can tell which.
    Host,
    /// Any compute of the branch would have the same outage.
    Branch,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Started {
    pub at: Micros,
    /// How long the compute took until it accepted queries.
    pub seconds: f64,
}

/// An exit of a compute that nobody had ordered.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Crash {
    pub at: Micros,
    /// Why the agent killed the compute, if it did.
    pub cause: Option<String>,
}

/// What a compute was doing at one moment. The rate and the ratio are since the sample before.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Sample {
    pub at: Micros,
    pub transactions_per_second: Option<f32>,
    pub connections: u32,
    pub lag: Option<Lag>,
    pub cache_hit_ratio: Option<f32>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ComputeStatus {
    #[serde(flatten)]
    pub key: ComputeKey,
    pub spec: ComputeSpec,
    pub state: ComputeState,
    /// The postmaster, while the compute runs.
    pub pid: Option<u32>,
    /// The data directory, while the compute runs.
    pub dir: Option<PathBuf>,
    /// Why the last attempt to restart the compute failed, and why it was killed if that was lately.
    pub error: Option<String>,
    /// The epoch of a running primary.
    pub epoch: Option<u64>,
    /// The changes to the branch's settings that the compute knows of and the spec lacks.
    pub altered: BranchSettings,
    pub started: Option<Started>,
    pub report: Option<Report>,
    pub outage: Option<Outage>,
    /// What the present run uses. The figures are up to ten seconds old.
    pub usage: Option<ComputeUsage>,
    /// The last crash, if that was lately.
    pub crash: Option<Crash>,
    /// Tells the programs that the run started with from any others that its host has had.
    pub build: Option<u32>,
    /// The compute runs, and a restart would give it other programs.
    #[serde(default)]
    pub is_outdated: bool,
}

impl ComputeStatus {
    /// Whether a new client can log in and do the work of the compute's role.
    pub fn is_ready(&self) -> bool {
        self.state == ComputeState::Running && self.outage.is_none()
    }

    /// The oldest LSN at which it may still read, if it is a replica and has reported.
    pub fn reads_at(&self) -> Option<Lsn> {
        self.report.as_ref().filter(|_| self.spec.role == Role::Replica).map(|it| it.oldest_read)
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct StartOutcome {
    #[serde(flatten)]
    pub status: ComputeStatus,
    /// The subscriptions that were disabled, each as `subscription "a" in database "b"`.
    pub disabled_subscriptions: Vec<String>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct StartQuery {
    /// The branch's epoch when the request was sent. A request that arrives after another primary
    /// has started fails, and fences nobody. The default is the current epoch.
    pub epoch: Option<u64>,
    /// Disables all subscriptions before any can run. It is set for a branch's first primary.
    pub disable_subscriptions: bool,
    /// A user is changing the branch's settings, so one that Postgres does not take is an error.
    pub check_branch_settings: bool,
    pub restart: Restart,
}

/// What becomes of a running compute whose spec differs.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Restart {
    #[default]
    IfNeeded,
    /// The caller wants to prepare for a restart.
    Refuse,
    /// The same spec has just been refused, so it is not checked again.
    Now,
    /// Like `IfNeeded`, but an outdated compute is restarted whatever its spec.
    IfOutdated,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct LogQuery {
    /// The log of another tenant that had the same name counts as missing.
    pub tenant: Option<TenantId>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct StopQuery {
    /// The compute is stuck, so a clean shutdown is not tried.
    pub force: bool,
    /// The endpoint is being deleted, so its log goes too.
    pub forget: bool,
    /// A replica is to be promoted in its place, so its unlogged relations need not be saved.
    pub has_successor: bool,
    /// How long transactions that are under way get to finish.
    pub drain_millis: u32,
    /// The compute goes on running unless it has been idle for this long.
    pub if_idle_seconds: Option<u32>,
    /// A replica is to be promoted in its place, unless it has unlogged data. If it has, it goes on
    /// running. If it gets some while it stops, it saves that, and the answer is the same error.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub unless_unlogged: bool,
}

/// A role or a database, to be made unless it exists.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Creation {
    Role(SetPassword),
    Database { name: String, owner: String },
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SetPassword {
    pub role: String,
    /// The password's hash, as Postgres stores it.
    pub verifier: String,
}
