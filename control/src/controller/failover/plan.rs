//! What to do about a primary that may be unable to serve. No I/O.

use flint_pg::Lsn;
use flint_proto::agent_api::{ComputeKey, OutageScope};

/// The primary as its agent sees it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Condition {
    Ready,
    Unready(OutageScope),
    /// Its agent is at work on it, and has not failed yet.
    Starting,
    /// Its agent has tried to start it, in vain.
    Failing,
    /// Its agent does not answer.
    Unknown,
}

/// A running replica without a delay, on another host.
#[derive(Debug, Clone)]
pub struct Candidate {
    pub key: ComputeKey,
    /// It is ready, and its host has room for a primary's WAL.
    pub is_fit: bool,
    pub replayed: Lsn,
}

pub struct Situation {
    pub condition: Condition,
    pub candidates: Vec<Candidate>,
    /// Another agent answers.
    pub has_other_host: bool,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Remedy {
    Promote(ComputeKey),
    /// Start the same endpoint on another host.
    Move,
    Restart,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Plan {
    pub remedy: Remedy,
    /// The primary still has the branch, or its own host can mend it. So waiting may be enough.
    pub may_pass: bool,
}

impl Situation {
    /// `is_heard` is whether the safekeepers, which have a quorum, hear from the primary.
    /// `may_try_a_move` is whether storage is well, and no move has been in vain already.
    pub fn plan(&self, is_heard: bool, may_try_a_move: bool) -> Option<Plan> {
        use Condition::*;
        let best = self.candidates.iter().max_by_key(|it| (it.is_fit, it.replayed));
        let promote = |it: &Candidate| Remedy::Promote(it.key.clone());
        // Where every host has the same trouble, a new primary would only lose the sessions.
        let promote_fit = best.filter(|it| it.is_fit).map(promote);
        let elsewhere = best.map(promote).or(self.has_other_host.then_some(Remedy::Move));
        let try_a_move = (self.has_other_host && may_try_a_move).then_some(Remedy::Move);
        let (remedy, may_pass) = match (self.condition, is_heard) {
            (Starting, _) | (Ready | Unknown | Failing | Unready(OutageScope::Branch), true) => {
                return None;
            }
            (Unknown, false) => (elsewhere?, false),
            (Failing, false) | (Unready(OutageScope::Host), true) => {
                (promote_fit.or(try_a_move)?, true)
            }
            (Ready | Unready(_), false) => match elsewhere {
                Some(remedy) => (remedy, false),
                None => (Remedy::Restart, true),
            },
            (Unready(OutageScope::Process), true) => (promote_fit.unwrap_or(Remedy::Restart), true),
        };
        Some(Plan { remedy, may_pass })
    }
}

#[cfg(test)]
mod tests {
    use super::Condition::*;
    use super::OutageScope::*;
    use super::*;

    /// Each replica is its name, whether it is fit, and how far it has replayed.
    fn plan(condition: Condition, is_heard: bool, replicas: &[(&str, bool, u64)]) -> String {
        let candidates = replicas.iter().map(|&(name, is_fit, lsn)| Candidate {
            key: ComputeKey { tenant: "t".parse().unwrap(), endpoint: name.parse().unwrap() },
            is_fit,
            replayed: Lsn::new(lsn),
        });
        let situation =
            Situation { condition, candidates: candidates.collect(), has_other_host: true };
        match situation.plan(is_heard, false).map(|plan| plan.remedy) {
            Some(Remedy::Promote(key)) => key.endpoint.to_string(),
            other => format!("{other:?}"),
        }
    }

    #[test]
    fn the_fit_replica_that_is_furthest_takes_over() {
        let replicas = [("behind", true, 8), ("current", true, 16), ("unready", false, 24)];
        assert_eq!(plan(Unknown, false, &replicas), "current");
        assert_eq!(plan(Unknown, false, &replicas[2..]), "unready");
        assert_eq!(plan(Unknown, false, &[]), "Some(Move)");
    }

    #[test]
    fn a_primary_that_is_heard_stays_unless_another_would_do_better() {
        let (fit, unfit) = ([("fit", true, 8)], [("unfit", false, 8)]);
        assert_eq!(plan(Unknown, true, &fit), "None");
        assert_eq!(plan(Unready(Branch), true, &fit), "None");
        assert_eq!(plan(Unready(Host), true, &fit), "fit");
        assert_eq!(plan(Unready(Host), true, &unfit), "None");
        assert_eq!(plan(Unready(Process), true, &unfit), "Some(Restart)");
    }

    #[test]
    fn a_move_is_tried_only_if_it_may_help() {
        for (condition, is_heard) in [(Failing, false), (Unready(Host), true)] {
            let alone = Situation { condition, candidates: Vec::new(), has_other_host: true };
            assert_eq!(alone.plan(is_heard, true).map(|it| it.remedy), Some(Remedy::Move));
            assert_eq!(alone.plan(is_heard, false), None);
        }
    }

    #[test]
    fn its_own_agent_gets_the_first_try() {
        assert_eq!(plan(Starting, false, &[("fit", true, 8)]), "None");
        assert_eq!(plan(Failing, false, &[("fit", true, 8)]), "fit");
        assert_eq!(plan(Failing, false, &[("unfit", false, 8)]), "None");
    }
}
