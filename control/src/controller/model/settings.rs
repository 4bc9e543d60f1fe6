//! Changes of Postgres settings that a request asks for.

use flint_control::size;
use flint_pg::Lsn;
use flint_proto::settings::{BranchSettings, SettingChanges, Settings};
use flint_service::{ApiError, ApiResult};

pub const BYTES_MAX: usize = 64 << 10;
pub const SLOT_WAL: &str = "max_slot_wal_keep_size";

/// A change of a branch's settings that is not recorded yet.
pub struct Change {
    changes: SettingChanges,
    lsn: Lsn,
}

impl Change {
    /// `lsn` is the branch's end when the change was asked for.
    pub fn new(old: &BranchSettings, changes: SettingChanges, lsn: Lsn) -> ApiResult<Change> {
        let change = Change { changes, lsn };
        // A setting that is removed keeps its name.
        let all = change.applied_to(old.clone()).0.into_iter();
        check_size(&all.map(|(name, it)| (name, it.value.unwrap_or_default())).collect())?;
        Ok(change)
    }

    pub fn applied_to(&self, mut settings: BranchSettings) -> BranchSettings {
        settings.change(&self.changes, self.lsn);
        settings
    }
}

pub fn in_lower_case<T>(
    all: impl IntoIterator<Item = (String, T)>,
) -> impl Iterator<Item = (String, T)> {
    all.into_iter().map(|(name, value)| (name.to_ascii_lowercase(), value))
}

/// Reads a value of [`SLOT_WAL`]. A bare number is in megabytes, and a negative one is no limit.
pub fn slot_bytes(text: &str) -> Option<u64> {
    let unlimited = text.trim().starts_with('-').then_some(u64::MAX);
    unlimited.or(size::parse(text).or_else(|_| size::parse(&format!("{text}MB"))).ok())
}

pub fn check_size(settings: &Settings) -> ApiResult<()> {
    match settings.iter().map(|(name, value)| name.len() + value.len()).sum() {
        ..=BYTES_MAX => Ok(()),
        _ => Err(ApiError::bad_request(format!("the settings may have {BYTES_MAX} bytes in all"))),
    }
}
