//! How a member with an empty disk joins its group without breaking a promise that it forgot.
//!
//! It may have voted, and acknowledged entries. So it first asks every other member how far it
//! has come. A vote of ours is in the candidate's term, and an entry that we helped to commit is
//! in some other log. From then on it acts as if it had the highest term and log that it heard of.
//!
//! A group also has a random id, so that a disk from an earlier group with the same members,
//! whose terms and entries mean nothing here, is turned away.

use std::path::{Path, PathBuf};

use anyhow::Context;
use flint_host::files::write_durably;
use flint_objects::stamp::Format;
use openraft::raft::VoteRequest;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::raft::{LogId, Types};

const FORMAT: Format = Format::new("safekeeper's floor", *b"FLSF");

/// A member's group, its term, and the last entry of its log.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LogStatus {
    pub group: Option<u64>,
    pub term: u64,
    pub last: Option<LogId>,
}

impl LogStatus {
    pub fn max(self, other: LogStatus) -> LogStatus {
        LogStatus {
            group: self.group.or(other.group),
            term: self.term.max(other.term),
            last: self.last.max(other.last),
        }
    }

    /// A founder writes entry 0 by itself. Every later one needs an election.
    pub fn has_history(&self) -> bool {
        self.last.is_some_and(|last| last.index > 0)
    }
}

/// The floor, which is the status that a member with an empty disk must act as if it had. There is
/// none if the others are of different groups, or if so many are empty too that they could have
/// committed an entry without any of the rest.
pub fn floor_from(others: &[LogStatus]) -> Option<LogStatus> {
    let members = others.len() + 1;
    let with_history = others.iter().filter(|other| other.has_history()).count();
    let group = others.iter().find_map(|other| other.group);
    match with_history {
        _ if others.iter().any(|other| other.group.is_some_and(|it| Some(it) != group)) => None,
        0 => Some(LogStatus { group, ..LogStatus::default() }),
        _ if members - with_history > members / 2 => None,
        _ => others.iter().copied().reduce(LogStatus::max),
    }
}

pub struct Admission {
    path: PathBuf,
    /// The floor, which is `None` until this member may take part.
    floor: Mutex<Option<LogStatus>>,
    /// The group that this member was about to join when it last stopped.
    pub earlier_group: Option<u64>,
}

impl Admission {
    /// `has_voted` is whether the Raft log has anything in it.
    pub fn open(dir: &Path, has_voted: bool) -> anyhow::Result<Admission> {
        let path = dir.join("floor");
        let stored: Option<LogStatus> = match std::fs::read(&path) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound && !has_voted => Ok(None),
            Err(error) => Err(error.into()),
            Ok(bytes) => FORMAT.decode(&bytes).map(|(floor, _)| Some(floor)),
        }
        .with_context(|| format!("cannot read {}", path.display()))?;
        // A log that is gone may have had promises above the old floor.
        let floor = Mutex::new(stored.filter(|_| has_voted));
        Ok(Admission { path, floor, earlier_group: stored.and_then(|floor| floor.group) })
    }

    pub fn group(&self) -> Option<u64> {
        self.floor()?.group
    }

    pub fn floor(&self) -> Option<LogStatus> {
        *self.floor.lock()
    }

    pub fn store(&self, floor: LogStatus) -> anyhow::Result<()> {
        crate::disk::when_space_allows(|| write_durably(&self.path, &FORMAT.encode(&floor)))
            .with_context(|| format!("cannot write {}", self.path.display()))
    }

    /// Lets this member take part. The floor must be stored, and Raft must have its term.
    pub fn admit(&self, floor: LogStatus) {
        *self.floor.lock() = Some(floor);
    }

    pub fn may_vote(&self, request: &VoteRequest<Types>) -> bool {
        self.floor().is_some_and(|floor| {
            request.vote.leader_id.term > floor.term && request.last_log_id >= floor.last
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_members_without_history_must_be_all_or_a_minority() {
        let at = |term, index| LogStatus {
            group: Some(5),
            term,
            last: Some(openraft::testing::log_id::<Types>(1, 1, index)),
        };
        let (blank, founder) = (LogStatus::default(), at(1, 0));
        assert_eq!(floor_from(&[]), Some(blank));
        assert_eq!(floor_from(&[founder, blank]), Some(LogStatus { group: Some(5), ..blank }));
        assert_eq!(floor_from(&[at(3, 9), LogStatus { group: Some(6), ..at(3, 9) }]), None);
        assert_eq!(floor_from(&[at(3, 9)]), Some(at(3, 9)));
        assert_eq!(floor_from(&[at(3, 9), at(4, 7)]), Some(at(4, 9)));
        assert_eq!(floor_from(&[at(3, 9), blank]), None);
        assert_eq!(floor_from(&[at(3, 9), at(3, 9), at(3, 9), blank]), Some(at(3, 9)));
        assert_eq!(floor_from(&[at(3, 9), at(3, 9), founder, blank]), None);
    }
}
