//! Which Postgres settings a user may give, and which a compute runs with. This module does no I/O.

use std::collections::BTreeSet;

use flint_pg::control;

use crate::agent_api::{APPLY_DELAY, ComputeSpec, Role};
use crate::settings::{BranchSettings, Settings};

pub const ALWAYS_PRELOADED: &str = "flint,pg_stat_statements";
const PRELOAD: &str = "shared_preload_libraries";
const PREPARED: &str = "max_prepared_transactions";
const ISOLATION: &str = "default_transaction_isolation";

/// The settings that a user may not give, each with the reason. A final `*` makes a prefix.
const RESERVED: [(&[&str], &str); 9] = [
    (
        &[
            "flint.tenant",
            "flint.branch",
            "flint.pageservers",
            "flint.safekeepers",
            "flint.has_parent",
            "flint.follows_source",
            "flint.port_is_reused",
            "flint.url_branch",
            "flint.epoch",
            "flint.epoch_start",
            "primary_conninfo",
            "primary_slot_name",
            "restore_command",
        ],
        "Flint connects an endpoint to its storage",
    ),
    (
        &["port", "listen_addresses", "unix_socket_directories"],
        "Flint chooses an endpoint's address, so that its URL stays the same",
    ),
    (
        &[
            "data_directory",
            "config_file",
            "hba_file",
            "ident_file",
            "external_pid_file",
            "include",
            "include_dir",
            "include_if_exists",
        ],
        "Flint writes an endpoint's files afresh at every start",
    ),
    (&["ssl", "ssl_cert_file", "ssl_key_file"], "the agent's --sql-tls turns TLS on"),
    (&["cluster_name"], "Flint recognises an endpoint's processes by it"),
    (&["logging_collector", "log_destination"], "Flint keeps the log; see `flint logs`"),
    (&["restart_after_crash"], "after a crash, Flint starts an endpoint again from storage"),
    (&["hot_standby"], "a replica has to take queries"),
    (&["recovery_target*"], "a replica follows its branch to the end"),
];
const ONLY_FOR_A_REPLICA: &str = "it would delay every replica of the branch; give it to one";

/// The settings that replay needs to be as high as the primary's, with their defaults.
const LIMITS: [(&str, i32); 5] = [
    ("max_connections", 100),
    ("max_worker_processes", 8),
    ("max_wal_senders", 10),
    (PREPARED, 0),
    ("max_locks_per_transaction", 64),
];

/// Why a user may not give this setting, if there is a reason.
fn refusal(name: &str, value: &str) -> Option<&'static str> {
    let is_word = |word: &str| {
        word.starts_with(|first: char| first.is_ascii_lowercase() || first == '_')
            && word.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_'))
    };
    let matches = |reserved: &&str| match reserved.strip_suffix('*') {
        Some(prefix) => name.starts_with(prefix),
        None => name == *reserved,
    };
    Some(match name {
        _ if !name.splitn(2, '.').all(is_word) => "that is not the name of a setting",
        _ if value.contains(['\n', '\r', '\0']) => "a value cannot have a line break or a NUL",
        "wal_level" if value.eq_ignore_ascii_case("minimal") => {
            "storage is built from the WAL, and the level minimal leaves data out of it"
        }
        "archive_mode" if !["off", "false", "no", "0"].contains(&&*value.to_ascii_lowercase()) => {
            "an endpoint has only part of the WAL; run pg_receivewal on `flint branch url --wal`"
        }
        _ => RESERVED.iter().find(|(names, _)| names.iter().any(matches))?.1,
    })
}

pub fn refuse_reserved(settings: &Settings) -> Result<(), String> {
    settings.iter().try_for_each(|(name, value)| match refusal(name, value) {
        Some(reason) => Err(format!("cannot set {name:?}: {reason}")),
        None => Ok(()),
    })
}

pub fn refuse_for_a_branch(settings: &Settings) -> Result<(), String> {
    match settings.contains_key(APPLY_DELAY) {
        true => Err(format!("cannot set {APPLY_DELAY:?}: {ONLY_FOR_A_REPLICA}")),
        false => refuse_reserved(settings),
    }
}

/// The settings that `ALTER SYSTEM` refuses, as the extension's `alter_system.c` reads it.
pub fn reserved_list() -> String {
    let all = RESERVED.into_iter().chain([(&[APPLY_DELAY][..], ONLY_FOR_A_REPLICA)]);
    let lines = all.flat_map(|(names, why)| names.iter().map(move |it| format!("{it}\t{why}\n")));
    lines.collect()
}

/// Returns a limit's value, or `None` if it is not written as a plain decimal number.
fn limit(settings: &Settings, (name, default): (&str, i32)) -> Option<i32> {
    settings.get(name).map_or(Some(default), |value| value.trim().parse().ok())
}

/// Raises the settings that replay needs to be at least as high as the primary's.
pub fn with_minimums(settings: &Settings, primary: &control::Settings) -> Settings {
    let minimums = [
        primary.max_connections,
        primary.max_worker_processes,
        primary.max_wal_senders,
        primary.max_prepared_transactions,
        primary.max_locks_per_transaction,
    ];
    let mut raised = settings.clone();
    for (setting, minimum) in LIMITS.into_iter().zip(minimums) {
        if limit(settings, setting).is_some_and(|own| own < minimum) {
            raised.insert(setting.0.to_owned(), minimum.to_string());
        }
    }
    raised
}

/// The greater of each of the settings that [`with_minimums`] raises.
pub fn highest(mut one: control::Settings, other: control::Settings) -> control::Settings {
    let raise = |own: &mut i32, minimum: i32| *own = minimum.max(*own);
    raise(&mut one.max_connections, other.max_connections);
    raise(&mut one.max_worker_processes, other.max_worker_processes);
    raise(&mut one.max_wal_senders, other.max_wal_senders);
    raise(&mut one.max_prepared_transactions, other.max_prepared_transactions);
    raise(&mut one.max_locks_per_transaction, other.max_locks_per_transaction);
    one
}

/// The users' settings for an endpoint: the branch's, and then its own unless it is the primary.
pub fn of_endpoint(role: Role, branch: &BranchSettings, own: &Settings) -> Settings {
    let mut all = branch.values();
    if role == Role::Primary {
        return all;
    }
    // A standby would refuse every query.
    if all.get(ISOLATION).is_some_and(|level| level.eq_ignore_ascii_case("serializable")) {
        all.insert(ISOLATION.into(), "repeatable read".into());
    }
    all.extend(own.clone());
    all
}

/// The settings for `postgresql.auto.conf`. `altered` is what the compute knows of `ALTER SYSTEM`.
pub fn chosen(
    spec: &ComputeSpec,
    altered: &BranchSettings,
    primary: &control::Settings,
) -> Settings {
    let branch = spec.branch_settings.clone().merged(altered);
    let mut all = of_endpoint(spec.role, &branch, &spec.settings);
    // A superuser can write notes of ALTER SYSTEM by hand.
    all.retain(|name, value| refusal(name, value).is_none());
    if spec.role != Role::Primary {
        all = with_minimums(&all, primary);
    }
    if let Some(list) = all.remove(PRELOAD).filter(|list| !["", "\"\""].contains(&list.trim())) {
        all.insert(PRELOAD.to_owned(), with_our_libraries(&list));
    }
    all
}

/// A list that has `pg_stat_statements` keeps its order, which matters to some extensions.
fn with_our_libraries(list: &str) -> String {
    let mut names = list.split(',').map(|name| name.trim().trim_matches('"'));
    match names.any(|name| name.trim_start_matches("$libdir/") == "pg_stat_statements") {
        true => format!("flint,{list}"),
        false => format!("{ALWAYS_PRELOADED},{list}"),
    }
}

/// The settings that a running compute must have in effect before `new` counts as done, with a
/// restart if need be. Others that have changed wait for its next start.
pub fn due(old: &ComputeSpec, new: &ComputeSpec, altered: &BranchSettings) -> BTreeSet<String> {
    let [before, now] = [old, new].map(|spec| spec.branch_settings.clone().merged(altered).0);
    let changed =
        now.into_iter().filter(|(name, it)| !it.is_pending && before.get(name) != Some(it));
    let mut names: BTreeSet<_> = changed.map(|(name, _)| name).collect();
    if new.role != Role::Primary {
        // With CSN snapshots a replica needs no higher value, so it keeps its sessions instead.
        names.remove("max_connections");
        names.extend(differing(&old.settings, &new.settings).cloned());
    }
    names
}

/// Like [`due`], for a replica that was `started` with some settings, and is to be a primary with
/// `wanted`. It keeps its sessions if only the sizes of its caches differ, or a limit is higher.
pub fn due_for_promotion(
    started: &Settings,
    wanted: &Settings,
    branch: &BranchSettings,
) -> BTreeSet<String> {
    let can_wait = |name: &str| {
        let setting = LIMITS.into_iter().find(|(limit, _)| *limit == name);
        let limits = setting.and_then(|it| limit(started, it).zip(limit(wanted, it)));
        // With more prepared transactions than the branch allows, it could not start again.
        limits.is_some_and(|(has, needs)| has == needs || has > needs && name != PREPARED)
            || name.ends_with("_buffers")
            || name.starts_with("flint.")
            || branch.0.get(name).is_some_and(|it| it.is_pending)
    };
    differing(started, wanted).filter(|name| !can_wait(name)).cloned().collect()
}

fn differing<'a>(one: &'a Settings, other: &'a Settings) -> impl Iterator<Item = &'a String> {
    one.keys().chain(other.keys()).filter(|name| one.get(*name) != other.get(*name))
}

/// The text of a configuration file.
pub fn render(settings: &Settings) -> String {
    let escape = |value: &str| value.replace('\\', "\\\\").replace('\'', "''");
    settings.iter().map(|(name, value)| format!("{name} = '{}'\n", escape(value))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settings(pairs: &[(&str, &str)]) -> Settings {
        pairs.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect()
    }

    #[test]
    fn a_promotion_waits_only_with_sizes_and_with_limits_that_are_high_enough() {
        let started = settings(&[
            ("shared_buffers", "1GB"),
            ("max_connections", "200"),
            ("max_prepared_transactions", "5"),
            ("max_wal_senders", "5"),
            ("timezone", "UTC"),
        ]);
        let wanted = settings(&[("wal_level", "logical"), ("timezone", "UTC")]);
        let due = due_for_promotion(&started, &wanted, &BranchSettings::default());
        assert_eq!(Vec::from_iter(due), [PREPARED, "max_wal_senders", "wal_level"]);
    }
}
