//! What a restore makes of a branch's rows, and where the branch's history is afterwards.
//!
//! `all` is always the tenant's rows, listed or not, the oldest first.

use chrono::{DateTime, TimeDelta, Utc};
use flint_control::branch_name::{self, BranchName};
use flint_control::point::Point;
use flint_pg::Lsn;
use flint_proto::agent_api::{Name, Role};

use crate::model::{BranchRow, EndpointRow, Policy, Presence, Replaced, Restored};

/// A backup lasts for the tenant's history window, and at least for this long.
const BACKUP_LIFE_MIN: TimeDelta = TimeDelta::days(1);
/// A branch keeps this many backups from resets. Those from restores go only when they expire,
/// because a user who is looking for the right time needs the first one most.
const RESET_BACKUPS_MAX: usize = 3;
const SUFFIX_BYTES_MAX: usize = 32;

/// The branch, its base, and so on.
fn lineage<'a>(branch: &'a BranchRow, all: &'a [BranchRow]) -> impl Iterator<Item = &'a BranchRow> {
    std::iter::successors(Some(branch), |row| all.iter().find(|it| Some(it.id) == row.base))
}

/// The row that has the point of the branch's history, or `None` if that is a deleted backup.
///
/// A time means the row that stood for the branch then. An LSN means the branch's present history,
/// since the same LSN has another meaning in each backup.
pub fn holder<'a>(
    branch: &'a BranchRow,
    all: &'a [BranchRow],
    point: Point,
) -> Option<&'a BranchRow> {
    let found = match point {
        Point::Lsn(lsn) => {
            let mut own = lineage(branch, all).take_while(|it| it.line == branch.line);
            own.find(|it| it.origin.lsn <= lsn).or(Some(branch))
        }
        Point::Time(time) => {
            let time = time.timestamp_micros();
            let has_begun = |row: &&BranchRow| row.restored.as_ref().is_none_or(|it| it.at <= time);
            let mut earlier = all.iter().filter(|row| {
                row.line == branch.line && row.replaced.is_some_and(|it| time < it.at)
            });
            Some(branch).filter(has_begun).or_else(|| earlier.find(has_begun))
        }
    };
    found.filter(|it| it.presence == Presence::Listed)
}

/// The last LSN that `new`, which has no WAL of its own yet, has in common with `old`.
pub fn shared_until(old: &BranchRow, new: &BranchRow, all: &[BranchRow]) -> Lsn {
    let reach =
        |row: &BranchRow| Vec::from_iter(lineage(row, all).filter_map(BranchRow::branch_point));
    let (theirs, ours) = (reach(old), reach(new));
    let shared = ours.iter().find_map(|point| match point.branch == old.id {
        true => Some(point.lsn),
        false => Some(theirs.iter().find(|it| it.branch == point.branch)?.lsn.min(point.lsn)),
    });
    shared.unwrap_or(Lsn::ZERO)
}

/// A prefix pattern that has the branch has its backups too, and few other patterns do.
fn backup_name(name: &BranchName, all: &[BranchRow], now: DateTime<Utc>) -> BranchName {
    let mut stem = name.to_string();
    while stem.len() > branch_name::BYTES_MAX - SUFFIX_BYTES_MAX {
        stem.pop();
    }
    let first = format!("{stem}@{}", now.format("%Y%m%dT%H%M%SZ"));
    let mut names = [first.clone()].into_iter().chain((2..).map(|it| format!("{first}.{it}")));
    let free = names.find(|name| all.iter().all(|it| it.name.as_str() != name));
    free.and_then(|it| it.parse().ok()).expect("the names are valid, and outlast the branches")
}

pub struct Succession<'a> {
    pub all: &'a [BranchRow],
    pub policy: &'a Policy,
    pub now: DateTime<Utc>,
    pub request_id: Option<Name>,
    pub fence: u64,
    pub by_reset: bool,
}

impl Succession<'_> {
    /// The restored branch and its backup. `pending` has the settings of the branch that it is
    /// from, and gives its route key and its password to the backup.
    pub fn rows(self, old: BranchRow, pending: BranchRow) -> (BranchRow, BranchRow) {
        let (Succession { all, policy, now, request_id, fence, by_reset }, at) =
            (&self, self.now.timestamp_micros());
        let life = TimeDelta::seconds(policy.history_seconds.into()).max(BACKUP_LIFE_MIN);
        // A backup that is restored in its turn stays in its line, and its successor begins one.
        let (line, ended) = old.replaced.map_or((old.line, at), |it| (pending.id, it.at));
        let restored = BranchRow {
            id: pending.id,
            base: pending.base,
            stage: pending.stage,
            origin: pending.origin,
            start: pending.start,
            epoch: 0,
            stock_reader_seen: None,
            settings: old.settings.clone().in_place_of(&pending.settings, pending.origin.lsn),
            writer: None,
            line,
            restored: Some(Restored { at, backup: old.id, request_id: request_id.clone() }),
            replaced: None,
            ..old.clone().kept()
        };
        let backup = BranchRow {
            name: backup_name(&old.name, all, *now),
            parent: Some(old.name.clone()),
            asked_at: None,
            replicas: None,
            own_password: pending.own_password,
            route_key: pending.route_key,
            suspend_after_seconds: None,
            writer: None,
            expires_at: Some(*now + life),
            is_protected: false,
            replaced: Some(Replaced {
                at: ended,
                fence: *fence,
                by_reset: *by_reset,
                is_kept: false,
            }),
            ..old
        };
        (restored, backup)
    }
}

/// An endpoint of a branch that ended at `end`, as one of the `restored` branch. Its URL stays.
pub fn moved(mut row: EndpointRow, restored: &BranchRow, end: Lsn) -> EndpointRow {
    if row.role != Role::Reader {
        row.url_branch = row.url_branch.or(row.port_is_reused.then_some(row.branch.id));
        (row.password_seen, row.delayed_from) =
            (None, row.delayed_from.and(Some(restored.origin.lsn)));
    } else if row.stored_in.is_none() {
        // From `end` on, the backup has a password of its own.
        row.password_seen = row.password_at().1.filter(|lsn| *lsn < end);
        row.stored_in = Some(row.stored_branch());
    }
    EndpointRow { branch: restored.clone(), ..row }
}

/// The backups from the branch's resets that it has too many of. Those with children stay.
pub fn surplus<'a>(branch: &BranchRow, all: &'a [BranchRow]) -> Vec<&'a BranchRow> {
    let backups = all.iter().rev().filter(|row| {
        row.is_backup()
            && row.parent.as_ref() == Some(&branch.name)
            && row.replaced.is_some_and(|it| it.by_reset)
    });
    let is_childless =
        |row: &&BranchRow| all.iter().all(|it| it.parent.as_ref() != Some(&row.name));
    backups.skip(RESET_BACKUPS_MAX).filter(is_childless).collect()
}
