//! The settings that belong to a database and not to its host. An import and an export keep them.

use flint_pg::control::{self, WAL_LEVEL_LOGICAL};
use flint_proto::agent_api::Settings;

/// These settings change what a query means or may do, or what the cluster keeps.
const NAMES: [&str; 27] = [
    "array_nulls",
    "backslash_quote",
    "bytea_output",
    "datestyle",
    "extra_float_digits",
    "idle_in_transaction_session_timeout",
    "intervalstyle",
    "lc_monetary",
    "lc_numeric",
    "lc_time",
    "lo_compat_privileges",
    "lock_timeout",
    "max_active_replication_origins",
    "max_replication_slots",
    "password_encryption",
    "row_security",
    "search_path",
    "session_preload_libraries",
    "shared_preload_libraries",
    "standard_conforming_strings",
    "statement_timeout",
    "timezone",
    "timezone_abbreviations",
    "transaction_timeout",
    "transform_null_equals",
    "xmlbinary",
    "xmloption",
];

/// A name with a dot belongs to an extension or an application, and is portable unless it is
/// Flint's.
pub fn is_portable(name: &str) -> bool {
    let is_custom = name.contains('.') && !name.starts_with("flint");
    is_custom || NAMES.contains(&name) || name.starts_with("default_")
}

/// Adds the settings that recovery needs to have as they were on the primary.
pub fn with_primarys(settings: &Settings, primary: &control::Settings) -> Settings {
    let mut all = flint_proto::setting_rules::with_minimums(settings, primary);
    if primary.track_commit_timestamp {
        all.insert("track_commit_timestamp".into(), "on".into());
    }
    if primary.wal_level == WAL_LEVEL_LOGICAL {
        all.insert("wal_level".into(), "logical".into());
    }
    all
}
