//! A compute's configuration, and which settings a user may give. No I/O.

use std::fmt::Write;
use std::net::SocketAddr;

use flint_pg::{Lsn, control};
use flint_proto::agent_api::{ComputeSpec, HostRule, Role, Settings};

pub const PASSFILE: &str = "flint_passfile";
pub const AUTHORITY: &str = "flint_ca.crt";
/// The user and database of the login that shows whether the server answers. Neither exists.
pub const PROBE_NAME: &str = "flint probe";

const PRELOAD: &str = "shared_preload_libraries";

/// What a user can override: Flint's own defaults, then what initdb would have written.
const DEFAULTS: [(&str, &str); 11] = [
    // Only with this method does a scan announce the scattered blocks that it will read.
    ("io_method", "sync"),
    ("effective_io_concurrency", "64"),
    ("maintenance_io_concurrency", "64"),
    ("fsync", "off"),
    ("full_page_writes", "off"),
    ("hot_standby_feedback", "on"),
    ("wal_retrieve_retry_interval", "200ms"),
    ("timezone", "UTC"),
    ("log_timezone", "UTC"),
    ("datestyle", "iso, mdy"),
    ("default_text_search_config", "pg_catalog.english"),
];

/// Why a user may not give this setting, if there is a reason.
fn refusal(name: &str, value: &str) -> Option<&'static str> {
    let is_word = |word: &str| {
        word.starts_with(|first: char| first.is_ascii_lowercase() || first == '_')
            && word.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_'))
    };
    Some(match name {
        _ if !name.splitn(2, '.').all(is_word) => "that is not the name of a setting",
        _ if value.contains(['\n', '\r', '\0']) => "a value cannot have a line break or a NUL",
        "flint.tenant"
        | "flint.branch"
        | "flint.pageservers"
        | "flint.safekeepers"
        | "flint.has_parent"
        | "flint.port_is_reused"
        | "flint.epoch"
        | "flint.epoch_start"
        | "primary_conninfo"
        | "primary_slot_name"
        | "restore_command" => "Flint connects an endpoint to its storage",
        "port" | "listen_addresses" | "unix_socket_directories" => {
            "Flint chooses an endpoint's address, so that its URL stays the same"
        }
        "data_directory" | "config_file" | "hba_file" | "ident_file" | "external_pid_file"
        | "include" | "include_dir" | "include_if_exists" => {
            "Flint writes an endpoint's files afresh at every start"
        }
        "ssl" | "ssl_cert_file" | "ssl_key_file" => "the agent's --sql-tls turns TLS on",
        "cluster_name" => "Flint recognises an endpoint's processes by it",
        "logging_collector" | "log_destination" => "Flint keeps the log; see `flint logs`",
        "restart_after_crash" => "after a crash, Flint starts an endpoint again from storage",
        "hot_standby" => "a replica has to take queries",
        "recovery_prefetch" => "a replica replays only into the pages that it has",
        "wal_level" if value.eq_ignore_ascii_case("minimal") => {
            "storage is built from the WAL, and the level minimal leaves data out of it"
        }
        "archive_mode" if !["off", "false", "no", "0"].contains(&&*value.to_ascii_lowercase()) => {
            "an endpoint has only part of the WAL; run pg_receivewal on `flint branch url --wal`"
        }
        _ if name.starts_with("recovery_target") => "a replica follows its branch to the end",
        _ => return None,
    })
}

pub fn refuse_reserved(settings: &Settings) -> Result<(), String> {
    settings.iter().try_for_each(|(name, value)| match refusal(name, value) {
        Some(reason) => Err(format!("cannot set {name:?}: {reason}")),
        None => Ok(()),
    })
}

/// The text of a configuration file.
pub fn render(settings: &Settings) -> String {
    settings.iter().fold(String::new(), |mut text, (name, value)| {
        let value = value.replace('\\', "\\\\").replace('\'', "''");
        writeln!(text, "{name} = '{value}'").expect("writing to memory cannot fail");
        text
    })
}

/// The text of `pg_hba.conf`. The socket is in the data directory, for the host's operator.
///
/// No physical replication: a base backup would lack every table, and the WAL here can be ahead
/// of the quorum's. The safekeepers serve the real stream.
pub fn hba(rules: &[HostRule], requires_tls: bool) -> Result<String, String> {
    let kind = if requires_tls { "hostssl" } else { "host" };
    let own = format!("local all postgres trust\nhost \"{PROBE_NAME}\" \"{PROBE_NAME}\" all md5\n");
    let everyone = [HostRule::default()];
    let mut rules = if rules.is_empty() { &everyone } else { rules }.iter();
    rules.try_fold(own, |text, rule| Ok(format!("{text}{kind} {}\n", rule.line()?)))
}

/// What one start adds to the spec.
pub struct Start<'a> {
    pub endpoint: &'a str,
    pub run_name: &'a str,
    pub address: SocketAddr,
    pub has_sql_tls: bool,
    /// A primary's epoch, and where that begins.
    pub epoch: Option<(u64, Lsn)>,
}

/// Raises the settings that replay needs to be at least as high as the primary's.
pub fn with_minimums(settings: &Settings, primary: &control::Settings) -> Settings {
    let minimums_and_defaults = [
        ("max_connections", primary.max_connections, 100),
        ("max_worker_processes", primary.max_worker_processes, 8),
        ("max_wal_senders", primary.max_wal_senders, 10),
        ("max_prepared_transactions", primary.max_prepared_transactions, 0),
        ("max_locks_per_transaction", primary.max_locks_per_transaction, 64),
    ];
    let mut raised = settings.clone();
    for (name, minimum, default) in minimums_and_defaults {
        // Postgres knows more ways to write a number, and refuses to start if it is too low.
        let own = settings.get(name).map_or(Ok(default), |value| value.trim().parse());
        if own.is_ok_and(|own| own < minimum) {
            raised.insert(name.to_owned(), minimum.to_string());
        }
    }
    raised
}

/// The greater of each of the settings that [`with_minimums`] raises.
pub fn highest(one: control::Settings, other: control::Settings) -> control::Settings {
    control::Settings {
        max_connections: one.max_connections.max(other.max_connections),
        max_worker_processes: one.max_worker_processes.max(other.max_worker_processes),
        max_wal_senders: one.max_wal_senders.max(other.max_wal_senders),
        max_prepared_transactions: (one.max_prepared_transactions)
            .max(other.max_prepared_transactions),
        max_locks_per_transaction: (one.max_locks_per_transaction)
            .max(other.max_locks_per_transaction),
        ..one
    }
}

/// The user's settings over Flint's defaults. They go in `postgresql.conf`.
pub fn chosen(spec: &ComputeSpec, primary: &control::Settings) -> Settings {
    let mut all: Settings = DEFAULTS.map(|(name, value)| (name.into(), value.into())).into();
    if spec.has_stock_readers {
        all.insert("full_page_writes".into(), "on".into());
    }
    all.extend(match spec.role {
        Role::Primary => spec.settings.clone(),
        Role::Replica | Role::Reader => with_minimums(&spec.settings, primary),
    });
    let libraries = match spec.settings.get(PRELOAD).filter(|list| !list.trim().is_empty()) {
        Some(list) => format!("flint,{list}"),
        None => "flint".to_owned(),
    };
    all.insert(PRELOAD.to_owned(), libraries);
    all
}

/// Flint's own, which last as long as the run. They go in `postgresql.auto.conf`.
pub fn fixed(spec: &ComputeSpec, start: &Start) -> Settings {
    let mut all = Settings::new();
    let mut set = |name: &str, value: &dyn ToString| all.insert(name.to_owned(), value.to_string());

    set("flint.tenant", &spec.tenant);
    set("flint.branch", &spec.branch);
    set("flint.pageservers", &spec.storage.pageserver_pages.join(","));
    set("flint.safekeepers", &spec.storage.safekeeper_push.join(","));
    set("flint.has_parent", &spec.has_parent);
    set("flint.port_is_reused", &spec.port_is_reused);
    set("cluster_name", &start.run_name);
    set("listen_addresses", &start.address.ip());
    set("port", &start.address.port());
    set("unix_socket_directories", &".");
    set("ssl", &start.has_sql_tls);
    set("restart_after_crash", &"off");
    set("recovery_prefetch", &"off");
    if let Some((epoch, lsn)) = start.epoch {
        set("flint.epoch", &epoch);
        set("flint.epoch_start", &lsn);
        return all;
    }
    set("recovery_target_timeline", &"current");
    if spec.role == Role::Reader {
        // A standby with no source of WAL at all would warn.
        set("restore_command", &"exit 1");
        set("wal_retrieve_retry_interval", &"24d");
    } else {
        set("primary_conninfo", &conninfo(spec, start.endpoint));
    }
    all
}

fn conninfo(spec: &ComputeSpec, endpoint: &str) -> String {
    let (hosts, ports): (Vec<_>, Vec<_>) = (spec.storage.safekeeper_replication.iter())
        .map(|address| address.rsplit_once(':').unwrap_or((address, "")))
        .map(|(host, port)| (host.trim_matches(['[', ']']), port))
        .unzip();
    let tls = match flint_service::tls::services() {
        Some(_) => format!("verify-ca sslrootcert={AUTHORITY} sslcertmode=disable"),
        None => "disable".into(),
    };
    format!(
        "host={} port={} user={} passfile={PASSFILE} load_balance_hosts=random sslmode={tls} \
         gssencmode=disable application_name={endpoint}",
        hosts.join(","),
        ports.join(","),
        spec.branch
    )
}

/// A libpq password file that gives `token` for every server.
pub fn passfile(token: &str) -> String {
    format!("*:*:*:*:{}\n", token.replace('\\', "\\\\").replace(':', "\\:"))
}
