//! Tenants, branches and endpoints as the database holds them.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use chrono::{DateTime, Utc};
use flint_control::api::{MAIN_BRANCH, Replicas};
use flint_control::branch_name::BranchName;
use flint_pg::Lsn;
use flint_proto::agent_api::{ComputeKey, ComputeSpec, ComputeStatus, Name, Role};
use flint_proto::pageserver_api::{BranchPoint, Micros, Position};
use flint_proto::settings::{BranchSettings, Settings};
use flint_proto::{BranchId, TenantId};
use flint_service::{ApiError, Token};
use serde::{Deserialize, Serialize};

use super::layout::Layout;
use super::line::{Presence, Replaced, Restored};
use super::policy::Policy;
use super::source::Source;

/// The role and the database of a URL that names no other.
pub const SUPERUSER: &str = "postgres";
pub const UNDELETE_SECONDS_DEFAULT: u32 = 24 * 3600;
const ROUTE_KEY_DIGITS: usize = 24;
const STEM_BYTES_MAX: usize = 48;
pub const FENCED: &str = "another primary took the branch, and fenced this one";

pub fn main_branch() -> BranchName {
    MAIN_BRANCH.parse().expect("a valid name")
}

pub fn branch_is_gone() -> ApiError {
    ApiError::not_found("the branch has just been deleted")
}

/// The name of a row that is not [listed](Presence::Listed).
pub fn hidden_name() -> BranchName {
    format!("deleted/{}", BranchId::random()).parse().expect("a valid name")
}

pub fn new_route_key() -> String {
    Token::random().expose()[..ROUTE_KEY_DIGITS].into()
}

#[derive(Clone)]
pub struct TenantRow {
    pub name: Name,
    pub id: TenantId,
    pub policy: Policy,
    pub deletion: Option<Deletion>,
}

/// A deleted tenant keeps its rows until it is purged, under [`TenantRow::name_while_deleted`]. So
/// drains, moves and restores look after its data as they do any other tenant's.
#[derive(Clone, Serialize, Deserialize)]
pub struct Deletion {
    /// The name that the tenant had.
    pub name: Name,
    pub at: Micros,
    /// When it is purged.
    pub until: Micros,
}

impl TenantRow {
    pub fn is_deleted(&self) -> bool {
        self.deletion.is_some()
    }

    pub fn name_while_deleted(&self) -> Name {
        format!("deleted-{}", self.id).parse().expect("a valid name")
    }
}

/// The superuser's password of a branch whose data began with another, such as its parent's. A
/// compute that may still see the other checks logins against this one.
#[derive(derive_more::Debug, Clone, Serialize, Deserialize)]
pub struct OwnPassword {
    /// The hash of the branch's newest password. It has a random salt, so it is made only once.
    #[debug(skip)]
    pub verifier: String,
    /// From this LSN on, the catalog no longer has the other password.
    pub stored_at: Option<Lsn>,
}

impl OwnPassword {
    pub fn new(password: &str) -> OwnPassword {
        let verifier = postgres_protocol::password::scram_sha_256(password.as_bytes());
        OwnPassword { verifier, stored_at: None }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    /// The branch is its base as of one LSN, and storage has never heard of it.
    Dormant = 0,
    /// Storage may have part of the branch, and no compute has used that.
    Waking = 1,
    Awake = 2,
}

/// The endpoint that was last ordered to be a branch's primary. Routers send writes to no other.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Writer {
    pub agent: Name,
    pub endpoint: Name,
    /// The agent's address at the time, since its name can pass to another host.
    pub address: Option<String>,
    /// The last epoch that the controller itself began, to fence a primary, or 0.
    pub fence: u64,
    /// A restore fences it. If that restore does not come about, the endpoint must start again.
    #[serde(default)]
    pub is_replaced: bool,
}

#[derive(derive_more::Debug, Clone)]
pub struct BranchRow {
    pub tenant: Name,
    pub tenant_id: TenantId,
    pub name: BranchName,
    pub id: BranchId,
    pub parent: Option<BranchName>,
    /// The parent in storage: the branch that had the state at `origin` when this one was made.
    pub base: Option<BranchId>,
    /// The point as the request that made the branch wrote it, by which a repetition is known.
    pub asked_at: Option<String>,
    pub stage: Stage,
    pub origin: Position,
    /// Where the branch's history begins. It only moves forwards.
    pub start: Position,
    pub replicas: Option<Replicas>,
    /// The last epoch in which the controller has seen a primary start, or 0.
    pub epoch: u64,
    /// When a stock tool last streamed the WAL, in seconds since 1970, while it may come back.
    pub stock_reader_seen: Option<i64>,
    pub settings: BranchSettings,
    pub own_password: Option<OwnPassword>,
    /// The random part of the branch's URLs.
    #[debug(skip)]
    pub route_key: String,
    pub suspend_after_seconds: Option<u32>,
    pub writer: Option<Writer>,
    pub expires_at: Option<DateTime<Utc>>,
    pub is_protected: bool,
    /// The stock primary that the branch follows. It then has no primary of its own.
    pub source: Option<Source>,
    /// The id that the branch had before its first restore.
    pub line: BranchId,
    pub restored: Option<Restored>,
    pub replaced: Option<Replaced>,
    pub presence: Presence,
}

impl BranchRow {
    /// A tenant's first branch, which storage has already.
    pub fn root(tenant: &TenantRow, id: BranchId, origin: Position) -> BranchRow {
        BranchRow {
            tenant: tenant.name.clone(),
            tenant_id: tenant.id,
            name: main_branch(),
            id,
            parent: None,
            base: None,
            asked_at: None,
            stage: Stage::Awake,
            origin,
            start: origin,
            replicas: None,
            epoch: 0,
            stock_reader_seen: None,
            settings: BranchSettings::default(),
            own_password: None,
            route_key: new_route_key(),
            suspend_after_seconds: None,
            writer: None,
            expires_at: None,
            is_protected: false,
            source: None,
            line: id,
            restored: None,
            replaced: None,
            presence: Presence::Listed,
        }
    }

    pub fn ids(&self) -> (TenantId, BranchId) {
        (self.tenant_id, self.id)
    }

    /// How the names begin of the endpoints that the controller makes. If the branch's name does not
    /// fit into one, a part of its id keeps two branches from asking for the same name at once.
    pub fn endpoint_stem(&self) -> String {
        let name = self.name.as_str();
        if name.len() <= STEM_BYTES_MAX && name.parse::<Name>().is_ok() {
            return name.into();
        }
        let words = name.split(|it: char| !it.is_ascii_alphanumeric()).filter(|it| !it.is_empty());
        let (words, id) = (Vec::from_iter(words).join("-"), self.id.to_string());
        format!("{words:.*}-{id:.4}", STEM_BYTES_MAX - 5).trim_start_matches('-').into()
    }

    /// Whether this is a backup that goes with its parent, and has the expiry that Flint gave it.
    pub fn is_backup(&self) -> bool {
        self.replaced.is_some_and(|it| !it.is_kept)
    }

    /// Makes a backup a branch like any other.
    pub fn kept(self) -> BranchRow {
        let expires_at = self.expires_at.filter(|_| !self.is_backup());
        let replaced = self.replaced.map(|it| Replaced { is_kept: true, ..it });
        BranchRow { expires_at, replaced, ..self }
    }

    /// The URL of the WAL has this number, and one with a lower number is refused.
    pub fn wal_url_serial(&self) -> u64 {
        match self.presence {
            Presence::Deleted => u64::MAX,
            _ => self.replaced.map_or(0, |it| it.fence + 1),
        }
    }

    /// Whether no primary has run since the branch was made, restored or replaced. The publishers'
    /// slots are then another branch's, or ahead of this one.
    pub fn must_disable_subscriptions(&self) -> bool {
        self.base.is_some() && self.epoch == 0
            || self.replaced.is_some_and(|it| self.epoch <= it.fence)
    }

    pub fn branch_point(&self) -> Option<BranchPoint> {
        self.base.map(|branch| BranchPoint { branch, lsn: self.origin.lsn })
    }

    /// The branch in storage that has the state at `lsn`, whether or not this one is awake.
    pub fn stored_at(&self, lsn: Lsn) -> BranchId {
        self.base.filter(|_| lsn == self.origin.lsn).unwrap_or(self.id)
    }
}

/// A branch that has no row, and of which storage may still have something.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Discarded {
    pub tenant: TenantId,
    pub branch: BranchId,
    /// The tenant's first state is removed with its root branch.
    pub is_root: bool,
}

#[derive(Clone)]
pub struct EndpointRow {
    pub tenant: TenantRow,
    pub branch: BranchRow,
    pub name: Name,
    pub role: Role,
    pub agent: Name,
    pub port: u16,
    /// These override the branch's settings, except on a primary. Invariant: Postgres takes them.
    pub settings: Settings,
    pub should_run: bool,
    /// The endpoint should not run now, and should again once its branch wakes.
    pub is_suspended: bool,
    /// Why the controller itself gave up on running the endpoint.
    pub stop_cause: Option<String>,
    /// The LSN at which a reader stays. That state is retained for as long as the row exists.
    pub at: Option<Lsn>,
    /// The endpoint is one of the replicas that the controller keeps.
    pub managed: bool,
    /// The branch's end when a replica got its apply delay.
    pub delayed_from: Option<Lsn>,
    /// An old URL with this port may be meant for other data, so the new URL names the branch.
    pub port_is_reused: bool,
    /// If this is [`OwnPassword::stored_at`], the replica never again shows an earlier state. A
    /// reader with `stored_in` has it if it goes by the password in that branch's catalog.
    pub password_seen: Option<Lsn>,
    /// The branch in storage that has a reader's LSN, if that is from before a restore.
    pub stored_in: Option<BranchId>,
    /// The id that the URL names on a reused port, if that is from before a restore.
    pub url_branch: Option<BranchId>,
}

impl EndpointRow {
    /// A new replica, which has no port yet.
    pub fn new(tenant: TenantRow, branch: BranchRow, name: Name, agent: Name) -> EndpointRow {
        EndpointRow {
            tenant,
            branch,
            name,
            role: Role::Replica,
            agent,
            port: 0,
            settings: Settings::new(),
            should_run: true,
            is_suspended: false,
            stop_cause: None,
            at: None,
            managed: false,
            delayed_from: None,
            port_is_reused: false,
            password_seen: None,
            stored_in: None,
            url_branch: None,
        }
    }

    pub fn key(&self) -> ComputeKey {
        ComputeKey { tenant: self.tenant.name.clone(), endpoint: self.name.clone() }
    }

    pub fn runs_as(&self, role: Role) -> bool {
        self.should_run && self.role == role
    }

    pub fn is_writer(&self) -> bool {
        (self.branch.writer.as_ref()).is_some_and(|it| {
            (&it.agent, &it.endpoint) == (&self.agent, &self.name) && !it.is_replaced
        })
    }

    /// Whether the compute is a replica that reads from before its branch's history.
    pub fn has_lapsed(&self, compute: &ComputeStatus) -> bool {
        compute.spec.branch == self.branch.id
            && compute.reads_at().is_some_and(|lsn| lsn < self.branch.start.lsn)
    }

    /// `None` for a reader, which shows other data than the rest of its branch.
    pub fn followed_branch(&self) -> Option<BranchId> {
        self.at.is_none().then_some(self.branch.id)
    }

    /// The branch in storage from which the endpoint reads.
    pub fn stored_branch(&self) -> BranchId {
        self.stored_in.unwrap_or(self.at.map_or(self.branch.id, |lsn| self.branch.stored_at(lsn)))
    }

    /// The hash that logins are checked against, while the endpoint could see an inherited password
    /// if it had this role.
    pub fn own_password_as(&self, role: Role) -> Option<&String> {
        let own = self.branch.own_password.as_ref()?;
        if self.stored_in.is_some() {
            return self.password_seen.is_none().then_some(&own.verifier);
        }
        let is_in_catalog = own.stored_at.is_some_and(|stored| match role {
            Role::Primary => true,
            Role::Replica => self.password_seen == Some(stored),
            Role::Reader => self.at >= Some(stored),
        });
        (!is_in_catalog).then_some(&own.verifier)
    }

    /// The branch whose password the endpoint has, and as of which LSN unless it has the newest.
    pub fn password_at(&self) -> (BranchId, Option<Lsn>) {
        let lsn = self.at.filter(|_| self.own_password_as(self.role).is_none());
        (lsn.and(self.stored_in).unwrap_or(self.branch.id), lsn)
    }

    pub fn spec(&self, layout: &Layout) -> ComputeSpec {
        let EndpointRow { tenant, branch, role, .. } = self;
        ComputeSpec {
            tenant: tenant.id,
            branch: self.stored_branch(),
            role: *role,
            port: self.port,
            at: self.at,
            settings: if *role == Role::Primary { Settings::new() } else { self.settings.clone() },
            branch_settings: branch.settings.clone(),
            host_rules: tenant.policy.host_rules.clone(),
            storage: layout.storage(tenant.id, self.stored_branch()),
            has_parent: branch.parent.is_some(),
            port_is_reused: self.port_is_reused,
            url_branch: self.url_branch,
            has_stock_readers: *role != Role::Reader && branch.stock_reader_seen.is_some(),
            follows_source: *role == Role::Replica && branch.source.is_some(),
            delayed_from: self.delayed_from.filter(|_| *role == Role::Replica),
            // Each order gets these anew.
            credential: Default::default(),
            router_keys: Default::default(),
            own_password: self.own_password_as(*role).cloned(),
            limits: tenant.policy.limits.of_host(),
            outbound: tenant.policy.limits.outbound.clone(),
        }
    }
}

/// The rows that the loops watch, by tenant.
#[derive(Clone, Default)]
pub struct Active(pub BTreeMap<Name, Arc<ActiveTenant>>);

pub struct ActiveTenant {
    pub row: TenantRow,
    /// The branches that are awake, keep replicas or can be suspended. A parent is before its children.
    pub branches: Vec<BranchRow>,
    /// The endpoints that should run, are managed or are suspended, and the stopped primaries of
    /// branches that can be suspended. They are in the order of their names.
    pub endpoints: Vec<EndpointRow>,
}

impl ActiveTenant {
    /// Each branch with its primaries and replicas.
    pub fn by_branch(&self) -> impl Iterator<Item = (&BranchRow, Vec<&EndpointRow>)> {
        let mut rows: HashMap<_, Vec<_>> = HashMap::new();
        self.endpoints
            .iter()
            .for_each(|row| rows.entry(row.followed_branch()).or_default().push(row));
        self.branches.iter().map(move |it| (it, rows.remove(&Some(it.id)).unwrap_or_default()))
    }
}

impl Active {
    pub fn running(&self) -> impl Iterator<Item = &EndpointRow> {
        self.0.values().flat_map(|it| &it.endpoints).filter(|row| row.should_run)
    }

    pub fn awake(&self) -> impl Iterator<Item = &BranchRow> {
        self.0.values().flat_map(|it| &it.branches).filter(|row| row.stage == Stage::Awake)
    }

    pub fn endpoints_of(&self, tenant: &Name) -> &[EndpointRow] {
        self.0.get(tenant).map_or(&[], |it| &it.endpoints)
    }

    pub fn endpoint(&self, key: &ComputeKey) -> Option<&EndpointRow> {
        let rows = self.endpoints_of(&key.tenant);
        rows.binary_search_by(|row| row.name.cmp(&key.endpoint)).ok().map(|index| &rows[index])
    }
}
