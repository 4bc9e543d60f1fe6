//! Decides when a follower stands for election. Nothing here does I/O.
//!
//! openraft's own timer would wait up to twice the lease, and cannot tell a lost leader from a
//! stall of this process. This one counts only time in which this member was listening. It also
//! waits longer for a leader whose pulse goes on, which comes from a thread with no other work.

use std::time::Duration;

use crate::raft::{MemberId, Membership, VOTE_LEASE, Vote};

/// How often a follower looks at the timer.
pub const TICK: Duration = Duration::from_millis(25);
/// Of a longer time between two ticks, the rest was a stall of this member.
const COUNTED_MAX: Duration = Duration::from_millis(50);
/// A leader that has missed two heartbeats may be lost.
const SUSPECT_AFTER: Duration = Duration::from_millis(100);
/// Followers stand in the order of their ids, this far apart, so that they do not split the vote.
const RANK_STEP: Duration = Duration::from_millis(75);
const RETRY_INTERVAL: Duration = Duration::from_millis(150);
/// A leader that has a pulse is replaced once its Raft has been silent for this long.
const STALL_MAX: Duration = Duration::from_millis(1200);

/// What a member has heard since the last tick.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Heard {
    Nothing,
    Pulse,
    /// A message of the leader's Raft. A leader always hears itself.
    Leader,
}

#[derive(Default)]
pub struct ElectionTimer {
    term: Option<u64>,
    /// The terms that have begun since this member last heard a leader.
    failed_terms: u32,
    has_leader: bool,
    silence: Duration,
    /// This is like `silence`, but a pulse does not end it.
    raft_silence: Duration,
    until_retry: Duration,
}

impl ElectionTimer {
    /// Returns whether to stand now. That begins with a pre-vote, so it never deposes a leader
    /// whom a majority still hears.
    pub fn tick(
        &mut self,
        elapsed: Duration,
        heard: Heard,
        (own, vote, membership): (MemberId, &Vote, &Membership),
    ) -> bool {
        let (elapsed, term) = (elapsed.min(COUNTED_MAX), Some(vote.leader_id.term));
        if heard == Heard::Leader {
            *self = ElectionTimer { term, has_leader: true, ..ElectionTimer::default() };
            return false;
        }
        if term != self.term {
            let failed_terms = self.term.map_or(0, |_| self.failed_terms + 1);
            *self = ElectionTimer { term, failed_terms, ..ElectionTimer::default() };
            return false;
        }
        self.raft_silence += elapsed;
        self.silence = match heard == Heard::Pulse && self.raft_silence + VOTE_LEASE < STALL_MAX {
            true => Duration::ZERO,
            false => self.silence + elapsed,
        };
        self.until_retry = self.until_retry.saturating_sub(elapsed);

        let leader = vote.committed.then_some(vote.leader_id.voted_for);
        let rank = membership.voter_ids().filter(|id| *id < own && Some(*id) != leader).count();
        // An election needs three syncs in a row, so on slow disks each gets more time than the last.
        let patience = (VOTE_LEASE + RANK_STEP * rank as u32) * (1 << self.failed_terms.min(3));
        let stands = self.silence > patience && self.until_retry.is_zero();
        if stands {
            self.until_retry = RETRY_INTERVAL;
        }
        stands
    }

    pub fn hears_leader(&self) -> bool {
        self.has_leader && self.silence < SUSPECT_AFTER
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::membership;

    #[test]
    fn neither_a_stall_of_its_own_nor_a_short_one_of_the_leaders_raft_makes_a_follower_stand() {
        let (vote, members) = (Vote::new_committed(1, 1), membership(&[&[1, 2, 3]], &[]));
        let ticks_until_it_stands = |own, elapsed, heard| {
            let mut timer = ElectionTimer::default();
            timer.tick(TICK, Heard::Leader, (own, &vote, &members));
            (1..100).find(|_| timer.tick(elapsed, heard, (own, &vote, &members)))
        };
        assert_eq!(ticks_until_it_stands(2, TICK, Heard::Nothing), Some(11));
        assert_eq!(ticks_until_it_stands(3, TICK, Heard::Nothing), Some(14));
        assert_eq!(ticks_until_it_stands(2, Duration::from_secs(5), Heard::Nothing), Some(6));
        assert_eq!(ticks_until_it_stands(2, TICK, Heard::Pulse), Some(48));
    }
}
