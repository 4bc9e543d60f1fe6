//! The text of a compute's configuration files. This module does no I/O.
//!
//! `postgresql.conf` has Flint's defaults, and includes the settings that only Flint gives.
//! `postgresql.auto.conf` has the users' settings, so that `ALTER SYSTEM` can change and reset them.

use std::path::Path;

use flint_pg::Lsn;
use flint_proto::agent_api::{ComputeKey, ComputeSpec, DEFAULT_SLOT_WAL, HostRule, Role, Settings};
use flint_proto::setting_rules::{ALWAYS_PRELOADED, render};

use crate::host::Host;

const PASSFILE: &str = "flint_passfile";
pub const AUTHORITY: &str = "flint_ca.crt";
/// The user and database of the login that shows whether the server answers. Neither exists.
pub const PROBE_NAME: &str = "flint probe";

pub const MAIN_FILE: &str = "postgresql.conf";
pub const FIXED_FILE: &str = "flint.conf";
pub const USERS_FILE: &str = "postgresql.auto.conf";

/// A user can override these. Flint's own come first, and then what initdb would have written.
const DEFAULTS: [(&str, &str); 13] = [
    ("shared_preload_libraries", ALWAYS_PRELOADED),
    // Only with this method does a scan announce the scattered blocks that it will read.
    ("io_method", "sync"),
    ("effective_io_concurrency", "256"),
    ("maintenance_io_concurrency", "256"),
    ("fsync", "off"),
    ("full_page_writes", "off"),
    ("hot_standby_feedback", "on"),
    ("wal_retrieve_retry_interval", "200ms"),
    // A slot that is forgotten must not keep the branch's history for ever.
    ("max_slot_wal_keep_size", DEFAULT_SLOT_WAL),
    ("timezone", "UTC"),
    ("log_timezone", "UTC"),
    ("datestyle", "iso, mdy"),
    ("default_text_search_config", "pg_catalog.english"),
];

/// The text of `pg_hba.conf`. The socket is in the data directory, so only the agent and the host's
/// operator can reach it. The sessions of a router's pool count as local too.
///
/// No rule allows physical replication: a base backup would lack every table, and the WAL here can
/// be ahead of the quorum's. The safekeepers serve the real stream.
pub fn hba(rules: &[HostRule], requires_tls: bool) -> Result<String, String> {
    let kind = if requires_tls { "hostssl" } else { "host" };
    let own = format!("local all all trust\nhost \"{PROBE_NAME}\" \"{PROBE_NAME}\" all md5\n");
    let everyone = [HostRule::default()];
    let rules = if rules.is_empty() { &everyone } else { rules }.iter();
    let mut rules = rules.filter(|rule| rule.tls.is_none_or(|tls| tls == requires_tls));
    rules.try_fold(own, |text, rule| Ok(format!("{text}{kind} {}\n", rule.line()?)))
}

/// The text of [`MAIN_FILE`].
pub fn defaults(host: &Host, spec: &ComputeSpec) -> String {
    let mut all: Settings = DEFAULTS.map(|(name, value)| (name.into(), value.into())).into();
    all.extend(host.postgres.extensions().settings());
    if spec.has_stock_readers {
        all.insert("full_page_writes".into(), "on".into());
    }
    if spec.follows_source {
        all.insert("flint.follows_source".into(), "on".into());
    }
    format!("{}include '{FIXED_FILE}'\n", render(&all))
}

/// The settings that only Flint gives. They go in [`FIXED_FILE`], and never change during a run.
/// `dir` is the run's data directory, and `epoch` a primary's epoch with the LSN where it begins.
pub fn fixed(
    host: &Host,
    key: &ComputeKey,
    spec: &ComputeSpec,
    dir: &Path,
    epoch: Option<(u64, Lsn)>,
) -> Settings {
    let mut all = Settings::new();
    let mut set = |name: &str, value: &dyn ToString| all.insert(name.to_owned(), value.to_string());

    set("flint.tenant", &spec.tenant);
    set("flint.branch", &spec.branch);
    set("flint.has_parent", &spec.has_parent);
    set("flint.port_is_reused", &spec.port_is_reused);
    set("flint.url_branch", &spec.url_branch.unwrap_or(spec.branch));
    set("cluster_name", &dir.file_name().unwrap_or_default().display());
    set("listen_addresses", &host.listen_sql);
    set("port", &spec.port);
    set("unix_socket_directories", &".");
    set("ssl", &host.sql_tls.is_some());
    set("restart_after_crash", &"off");
    if let Some((epoch, lsn)) = epoch {
        set("flint.epoch", &epoch);
        set("flint.epoch_start", &lsn);
    }
    set("recovery_target_timeline", &"current");
    if spec.role == Role::Reader {
        // A standby with no source of WAL at all would warn.
        set("restore_command", &"exit 1");
        set("wal_retrieve_retry_interval", &"24d");
    } else {
        // A primary needs this too, to fetch older WAL for its slots.
        set("primary_conninfo", &conninfo(spec, key.endpoint.as_str()));
    }
    all
}

/// The extension adds the hosts and ports, from the [node map](crate::node_map).
fn conninfo(spec: &ComputeSpec, endpoint: &str) -> String {
    let tls = match flint_service::tls::services() {
        Some(_) => format!("verify-ca sslrootcert={AUTHORITY} sslcertmode=disable"),
        None => "disable".into(),
    };
    format!(
        "user={} passfile={PASSFILE} load_balance_hosts=random sslmode={tls} \
         gssencmode=disable application_name={endpoint}",
        spec.branch
    )
}

/// The files that the extension and libpq read at each use, so that they change without a reload.
pub fn secrets(spec: &ComputeSpec) -> [(&'static str, String); 4] {
    let credential = &spec.credential.0;
    [
        ("flint_token", credential.clone()),
        (PASSFILE, format!("*:*:*:*:{credential}\n")),
        ("flint_router_keys", spec.router_keys.0.clone()),
        ("flint_own_password", spec.own_password.clone().unwrap_or_default()),
    ]
}
