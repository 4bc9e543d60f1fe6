//! How a member with an empty disk joins its group without breaking a promise that it forgot.
//!
//! It may have voted, and acknowledged entries. So it takes no part until it has a **floor**, and
//! from then on it acts as if it had that term and that last entry. It cannot know whether it is
//! new, so it asks the others, and gets its floor in one of three ways.
//!
//! 1. A leader that has just heard from a quorum has it as a learner, and its last committed
//!    membership has no vote for it either. No earlier membership can elect or commit any more, so
//!    no old promise counts. The leader's log has whatever it acknowledged as a learner.
//! 2. It is a voter, and all the other voters answer, including those in any membership that one
//!    of them still goes by. A vote of ours is in the candidate's term, and an entry that we helped
//!    to commit is in some other log, unless a majority is empty. The one candidate who is nobody's
//!    voter is a member that is being removed, and `may_vote` keeps that one from winning.
//! 3. Everyone that its flags or a `roster` name answers, and none has any history.
//!
//! A group also has a random id, so that a disk from an earlier group with the same members,
//! whose terms and entries mean nothing here, is turned away.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::Context;
use flint_host::files::write_durably;
use flint_objects::stamp::Format;
use openraft::raft::VoteRequest;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::membership::{Addresses, is_voter};
use crate::raft::{LogId, MemberId, Membership, StoredMembership, Types};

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

/// What a member tells another that is joining, or that no longer hears from a leader.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Report {
    /// This includes the member's own floor.
    pub log: LogStatus,
    /// Whether a quorum confirmed it as the leader after it was asked, and before the rest was read.
    pub leads: bool,
    pub effective: StoredMembership,
    pub committed: StoredMembership,
    /// The address that the member advertises.
    pub address: String,
    /// The addresses of the members in `effective`.
    pub addresses: Addresses,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Obstacle {
    #[error("no group has added this member yet")]
    NotAdded,
    #[error("the member with the lowest id has not founded the group yet")]
    NotFounded,
    #[error(
        "a member with an empty disk can join only when all the others answer, and member {0} \
         does not"
    )]
    Silent(MemberId),
    #[error("the other members have disks of different groups")]
    DifferentGroups,
    #[error(
        "a majority of the group has lost its disks, and commits may have gone with them; see \
         \"Most safekeepers' disks\" in docs/failures.md"
    )]
    MajorityLost,
}

/// `reports` has everyone that member `own` has heard of, and `founders` are the voters of the group
/// that it may found. A floor without a group is that of the member who must choose the group's id.
pub fn floor_from(
    own: MemberId,
    founders: &BTreeSet<MemberId>,
    reports: &BTreeMap<MemberId, Option<Report>>,
) -> Result<LogStatus, Obstacle> {
    let answers = || reports.values().flatten();
    let answer = |id| reports.get(&id).and_then(Option::as_ref).ok_or(Obstacle::Silent(id));
    let group = answers().find_map(|it| it.log.group);
    if answers().any(|it| it.log.group.is_some_and(|other| Some(other) != group)) {
        return Err(Obstacle::DifferentGroups);
    }
    let with_history = answers().filter(|it| it.log.has_history());
    let Some(newest) = with_history.map(|it| &it.effective).max_by_key(|it| *it.log_id()) else {
        let first = founders.first().ok_or(Obstacle::NotAdded)?;
        reports.keys().try_for_each(|id| answer(*id).map(drop))?;
        let floor = LogStatus { group, ..LogStatus::default() };
        return (group.is_some() || *first == own).then_some(floor).ok_or(Obstacle::NotFounded);
    };

    let votes_in = |stored: &StoredMembership| is_voter(stored.membership(), own);
    let has_learner = |it: &&Report| {
        it.effective.get_node(&own).is_some()
            && !votes_in(&it.effective)
            && !votes_in(&it.committed)
    };
    if let Some(leader) = answers().filter(|it| it.leads).find(has_learner) {
        return Ok(leader.log);
    }
    if !votes_in(newest) {
        return Err(Obstacle::NotAdded);
    }

    let (mut floor, mut asked) = (LogStatus::default(), BTreeSet::from([own]));
    let mut to_ask = Vec::from_iter(newest.voter_ids());
    while let Some(id) = to_ask.pop() {
        if asked.insert(id) {
            let report = answer(id)?;
            floor = floor.max(report.log);
            to_ask.extend(report.effective.voter_ids());
        }
    }
    let is_empty = |id: &&MemberId| !answer(**id).is_ok_and(|it| it.log.has_history());
    let mut configs = newest.membership().get_joint_config().iter();
    match configs.any(|voters| voters.iter().filter(is_empty).count() > voters.len() / 2) {
        true => Err(Obstacle::MajorityLost),
        false => Ok(floor),
    }
}

/// `is_outgoing` says that the candidate is no voter in its own newest membership. openraft lets it
/// stand until it knows that to be committed, which the members who are still in the joint
/// membership may need. The others do not, and a member with an empty disk would not ask it.
///
/// One whose log is still empty may have that candidate's last entry as its floor, and could then
/// elect nobody else. Its vote wins nothing without that of a member in the joint membership.
pub fn may_vote(
    floor: Option<LogStatus>,
    membership: &Membership,
    (request, is_outgoing): (&VoteRequest<Types>, bool),
) -> bool {
    let (candidate, is_empty) = (request.vote.leader_id, membership.nodes().next().is_none());
    floor.is_some_and(|floor| candidate.term > floor.term && request.last_log_id >= floor.last)
        && (!is_outgoing || is_empty || is_voter(membership, candidate.voted_for))
}

/// Whether a membership without member `id` has been committed since the last one that it knows.
pub fn is_removed<'a>(
    id: MemberId,
    own: &'a Report,
    floor: Option<LogStatus>,
    others: impl Iterator<Item = &'a Report>,
) -> bool {
    let Some(floor) = floor else { return false };
    let of_group = others.chain([own]).filter(|it| it.log.group == floor.group);
    of_group.map(|it| &it.committed).any(|committed| {
        let at = committed.log_id();
        at >= own.effective.log_id() && *at > floor.last && committed.get_node(&id).is_none()
    })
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
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::membership;

    fn status(term: u64, index: u64) -> LogStatus {
        let last = Some(openraft::testing::log_id::<Types>(1, 1, index));
        LogStatus { group: Some(5), term, last }
    }

    /// The report of a member whose last entry is this membership.
    fn at(term: u64, index: u64, configs: &[&[MemberId]], learners: &[MemberId]) -> Option<Report> {
        let log = status(term, index);
        let effective = StoredMembership::new(log.last, membership(configs, learners));
        Some(Report { log, committed: effective.clone(), effective, ..Report::default() })
    }

    /// The floor of member 1, given the reports of members 2, 3 and so on.
    fn floor(founders: &[MemberId], others: &[Option<Report>]) -> Result<LogStatus, Obstacle> {
        floor_from(1, &founders.iter().copied().collect(), &(2..).zip(others.to_vec()).collect())
    }

    #[test]
    fn the_voters_without_history_must_be_all_or_a_minority() {
        let (three, five): (&[_], &[_]) = (&[1, 2, 3], &[1, 2, 3, 4, 5]);
        let blank = || Some(Report::default());
        assert_eq!(floor(&[1], &[]), Ok(LogStatus::default()));
        assert_eq!(floor(&[], &[]), Err(Obstacle::NotAdded));
        assert_eq!(floor(&[1], &[blank(), None]), Err(Obstacle::Silent(3)));
        assert_eq!(floor(three, &[at(1, 0, &[three], &[]), blank()]).unwrap().group, Some(5));

        let of = |voters| at(3, 9, &[voters], &[]);
        assert_eq!(floor(&[1], &[of(three), at(4, 7, &[three], &[])]), Ok(status(4, 9)));
        assert_eq!(floor(three, &[of(three), blank()]), Err(Obstacle::MajorityLost));
        assert_eq!(floor(&[], &[of(five), of(five), of(five), blank()]), Ok(status(3, 9)));
        let mut foreign = of(three);
        foreign.as_mut().unwrap().log.group = Some(6);
        assert_eq!(floor(three, &[of(three), foreign]), Err(Obstacle::DifferentGroups));

        // Member 1 may have finished this change, and committed by itself.
        let shrinking = || at(3, 9, &[three, &[1]], &[]);
        assert_eq!(floor(&[], &[shrinking(), shrinking()]), Err(Obstacle::MajorityLost));
    }

    #[test]
    fn an_outgoing_candidate_gets_no_vote_from_those_who_know_that_it_has_left() {
        let floor = status(3, 9);
        let request = VoteRequest::new(crate::raft::Vote::new(4, 1), floor.last);
        let votes = |configs| may_vote(Some(floor), &membership(configs, &[]), (&request, true));
        assert!(votes(&[&[1, 2, 3], &[2, 3]]) && !votes(&[&[2, 3]]));
        assert!(may_vote(Some(floor), &Membership::default(), (&request, true)));
    }

    #[test]
    fn a_voter_asks_every_possible_candidate_and_a_learner_only_a_leader() {
        let (old, new): (&[_], &[_]) = (&[1, 2, 4], &[1, 2, 3]);
        let (done, joint) = (at(3, 9, &[new], &[]), at(3, 8, &[old, new], &[]));
        assert_eq!(floor(old, &[done.clone(), done.clone(), None]), Ok(status(3, 9)));
        assert_eq!(floor(old, &[done, joint, None]), Err(Obstacle::Silent(4)));

        let mut report = at(3, 9, &[&[2, 3, 4]], &[1]);
        assert_eq!(floor(&[], &[report.clone(), None]), Err(Obstacle::NotAdded));
        report.as_mut().unwrap().leads = true;
        assert_eq!(floor(&[], &[report.clone(), None]), Ok(status(3, 9)));
        report.as_mut().unwrap().committed = at(3, 8, &[old], &[]).unwrap().committed;
        assert_eq!(floor(&[], &[report, None]), Err(Obstacle::NotAdded));
    }
}
