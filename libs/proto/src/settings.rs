//! A branch's Postgres settings.
//!
//! They change in two places. The controller records what the API sets, and the primary logs what
//! `ALTER SYSTEM` sets, also while the controller is away. Each change carries the LSN at which it
//! was made, so whoever has both can merge them, in any order and any number of times.

use std::collections::BTreeMap;

use flint_pg::Lsn;
use serde::{Deserialize, Serialize};

/// Postgres settings by their lower-case names.
pub type Settings = BTreeMap<String, String>;

/// New values by their settings' names. `None` removes one.
pub type SettingChanges = BTreeMap<String, Option<String>>;

/// The latest change of one setting.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct BranchSetting {
    /// The new value, or `None` if the setting was removed.
    pub value: Option<String>,
    pub lsn: Lsn,
    /// `ALTER SYSTEM` made the change, and no primary has started since. As on stock Postgres, such
    /// a change restarts nothing.
    pub is_pending: bool,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct BranchSettings(pub BTreeMap<String, BranchSetting>);

impl BranchSettings {
    pub fn values(&self) -> Settings {
        self.0.iter().filter_map(|(name, it)| Some((name.clone(), it.value.clone()?))).collect()
    }

    /// Makes changes that come after all that the branch has up to `lsn`.
    pub fn change(&mut self, changes: &SettingChanges, lsn: Lsn) {
        for (name, value) in changes {
            if self.0.get(name).is_none_or(|known| known.lsn <= lsn) {
                let value = value.clone();
                self.0.insert(name.clone(), BranchSetting { value, lsn, is_pending: false });
            }
        }
    }

    /// Those of `other`'s changes that are later than ours.
    pub fn news_in(&self, other: &BranchSettings) -> BranchSettings {
        let order = |it: &BranchSetting| (it.lsn, !it.is_pending);
        let news = other.0.iter().filter(|(name, theirs)| {
            self.0.get(*name).is_none_or(|ours| order(ours) < order(theirs))
        });
        BranchSettings(news.map(|(name, it)| (name.clone(), it.clone())).collect())
    }

    pub fn merged(mut self, other: &BranchSettings) -> BranchSettings {
        let news = self.news_in(other);
        self.0.extend(news.0);
        self
    }

    /// The settings once a primary has started with them, so that none is pending.
    pub fn started(mut self) -> BranchSettings {
        self.0.values_mut().for_each(|it| it.is_pending = false);
        self
    }

    /// The settings for a new branch from `lsn`, dated so that its own changes count as later.
    pub fn rebased(mut self, lsn: Lsn) -> BranchSettings {
        self.0.values_mut().filter(|it| it.lsn > lsn).for_each(|it| {
            (it.lsn, it.is_pending) = (lsn, false);
        });
        self
    }

    /// The same values for a branch from `lsn` whose WAL is another's, which had the settings
    /// `theirs`. No `ALTER SYSTEM` in that WAL counts.
    pub fn in_place_of(mut self, theirs: &BranchSettings, lsn: Lsn) -> BranchSettings {
        for name in theirs.0.keys() {
            let removed = BranchSetting { value: None, lsn, is_pending: false };
            self.0.entry(name.clone()).or_insert(removed);
        }
        self.0.values_mut().for_each(|it| (it.lsn, it.is_pending) = (lsn, false));
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn altered(value: Option<&str>, lsn: u64) -> BranchSettings {
        let (value, lsn) = (value.map(Into::into), Lsn::new(lsn));
        BranchSettings([("a".into(), BranchSetting { value, lsn, is_pending: true })].into())
    }

    #[test]
    fn the_latest_change_wins_wherever_it_was_made() {
        let mut recorded = BranchSettings::default();
        recorded.change(&[("a".into(), Some("api".into()))].into(), Lsn::new(20));
        let with = |other: BranchSettings| recorded.clone().merged(&other).values().remove("a");
        assert_eq!(with(altered(Some("sql"), 10)).as_deref(), Some("api"));
        // The API's change was made when the branch ended with that ALTER SYSTEM.
        assert_eq!(with(altered(Some("sql"), 20).started()).as_deref(), Some("api"));
        assert_eq!(with(altered(Some("sql"), 30)).as_deref(), Some("sql"));
        assert_eq!(with(altered(None, 30)), None);
    }

    #[test]
    fn a_change_stops_pending_for_good() {
        let (pending, started) = (altered(Some("sql"), 10), altered(Some("sql"), 10).started());
        assert_eq!(pending.clone().merged(&started), started);
        assert_eq!(started.clone().merged(&pending), started);
    }

    #[test]
    fn a_branch_from_the_past_has_todays_settings_and_can_change_them() {
        let child = altered(Some("today"), 90).rebased(Lsn::new(20));
        assert_eq!(child.clone().merged(&altered(Some("then"), 20)).values()["a"], "today");
        assert_eq!(child.merged(&altered(Some("own"), 30)).values()["a"], "own");
    }
}
