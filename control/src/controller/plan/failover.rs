//! When and how to replace a primary that stays unable to serve.
//!
//! An agent is not on the path of a query, so its silence proves nothing. What counts is that the
//! safekeepers have a quorum and do not hear from the primary, or that the primary itself says that
//! it cannot serve. A wrong verdict is safe, since the new epoch fences the old primary.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use flint_pg::Lsn;
use flint_proto::agent_api::{
    APPLY_DELAY, ComputeKey, ComputeState, ComputeStatus, OutageScope, Role,
};
use flint_proto::safekeeper_api::BranchStatus;

use crate::model::{Active, EndpointRow, Survey};

/// A longer gap between two looks at a primary starts its count again.
const GAP_MAX: Duration = Duration::from_secs(3);
/// A fault that may pass, such as an overload, is waited for this many times as long.
const PASSING_PATIENCE_FACTOR: u32 = 6;
/// A primary looks well for a moment after it starts, whatever is wrong with it.
const MOVE_INTERVAL_MIN: Duration = Duration::from_secs(60);

/// How long the safekeepers must not have heard from a primary whose agent is silent too.
pub fn host_silence_max(patience: Duration) -> Duration {
    (patience / 4).max(Duration::from_millis(1250))
}

/// A delayed replica is there to keep an earlier state, so Flint never chooses to promote it.
pub fn may_be_promoted(row: &EndpointRow) -> bool {
    row.runs_as(Role::Replica) && !row.settings.contains_key(APPLY_DELAY)
}

/// Whether a replica is ready, and its host has room for a primary's WAL.
pub fn is_fit_to_promote(compute: &ComputeStatus) -> bool {
    compute.is_ready() && compute.report.as_ref().is_some_and(|it| !it.health.own_disk_is_full)
}

/// The primary as its agent sees it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Condition {
    Ready,
    Unready(OutageScope),
    /// The agent is starting the primary, and has not failed yet.
    Starting,
    /// The agent has tried to start the primary, in vain.
    Failing,
    /// The agent does not answer.
    Unknown,
}

/// A running replica without a delay, on another host.
struct Candidate {
    key: ComputeKey,
    is_fit: bool,
    replayed: Lsn,
}

struct Situation {
    condition: Condition,
    candidates: Vec<Candidate>,
    /// Another agent answers.
    has_other_host: bool,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Remedy {
    Promote(ComputeKey),
    /// Start the same endpoint on another host.
    Move,
    Restart,
}

#[derive(Debug, Clone, PartialEq, Eq)]
struct Plan {
    remedy: Remedy,
    /// The primary still has the branch, or its own host can mend it. So waiting may be enough.
    may_pass: bool,
}

/// A primary about which the safekeepers must be asked.
pub struct Suspect {
    pub primary: EndpointRow,
    /// No move has been in vain already. The caller clears this unless a page server is well.
    pub may_try_a_move: bool,
    /// The caller sets this if the primary's agent did not answer when it was last asked.
    pub is_host_away: bool,
    situation: Situation,
}

struct Suspicion {
    epoch: u64,
    may_pass: bool,
    first_seen: Instant,
    last_seen: Instant,
}

/// What is remembered from one look at the primaries to the next.
#[derive(Default)]
pub struct Detector {
    suspicions: HashMap<ComputeKey, Suspicion>,
    /// The primaries that have been moved, and have not been well since.
    moved: HashMap<ComputeKey, Instant>,
}

impl Detector {
    /// `has_failed` says whether the controller's last start of an endpoint failed.
    pub fn suspects(
        &mut self,
        active: &Active,
        survey: &Survey,
        has_failed: impl Fn(&ComputeKey) -> bool,
        now: Instant,
    ) -> Vec<Suspect> {
        let primaries = active.running().filter(|row| row.role == Role::Primary);
        let mut all: Vec<_> = primaries
            .map(|row| (row, Situation::of(row, active, survey, has_failed(&row.key()))))
            .collect();
        let ill = all.iter().filter(|(_, it)| it.condition != Condition::Ready);
        let ill: HashSet<_> = ill.map(|(row, _)| row.key()).collect();
        self.moved.retain(|key, at| now - *at < MOVE_INTERVAL_MIN || ill.contains(key));
        // With another host at hand the safekeepers are always asked, since they notice first.
        all.retain(|(row, it)| ill.contains(&row.key()) || it.has_other_host);
        let suspects = all.into_iter().map(|(row, situation)| {
            let may_try_a_move = ill.contains(&row.key()) && !self.moved.contains_key(&row.key());
            Suspect { primary: row.clone(), may_try_a_move, is_host_away: false, situation }
        });
        suspects.collect()
    }

    /// Takes the suspects for which a quorum of safekeepers has answered, and returns those to
    /// replace now. An endpoint that `is_locked` is left alone, since someone may be mending it.
    pub fn verdicts(
        &mut self,
        answers: impl IntoIterator<Item = (Suspect, BranchStatus)>,
        is_locked: impl Fn(&ComputeKey) -> bool,
        (now, patience): (Instant, Duration),
    ) -> Vec<(EndpointRow, Remedy)> {
        let (mut before, mut verdicts) = (std::mem::take(&mut self.suspicions), Vec::new());
        for (mut suspect, BranchStatus { epoch, has_primary, silent_millis, .. }) in answers {
            // Two witnesses agree that the host is gone, so there is little to wait for.
            let is_gone = suspect.is_host_away
                && Duration::from_millis(silent_millis) >= host_silence_max(patience);
            if is_gone {
                suspect.situation.condition = Condition::Unknown;
            }
            let plan = suspect.situation.plan(has_primary && !is_gone, suspect.may_try_a_move);
            let Some(Plan { remedy, may_pass }) = plan else { continue };
            let key = suspect.primary.key();
            // Each failed start takes an epoch, and is more of the same fault.
            let earlier = before.remove(&key).filter(|it| {
                it.may_pass == may_pass
                    && (may_pass || it.epoch == epoch)
                    && now - it.last_seen < GAP_MAX
            });
            let first_seen = earlier.map_or(now, |it| it.first_seen);
            let wait = patience * if may_pass { PASSING_PATIENCE_FACTOR } else { 1 };
            if now - first_seen < wait && !is_gone || is_locked(&key) {
                self.suspicions
                    .insert(key, Suspicion { epoch, may_pass, first_seen, last_seen: now });
            } else {
                self.moved.extend((remedy == Remedy::Move).then_some((key, now)));
                verdicts.push((suspect.primary, remedy));
            }
        }
        verdicts
    }
}

impl Situation {
    fn of(primary: &EndpointRow, active: &Active, survey: &Survey, has_failed: bool) -> Situation {
        let running = |row: &EndpointRow| {
            let compute = survey.compute_of(row);
            compute.filter(|it| it.state == ComputeState::Running && it.spec.role == row.role)
        };
        let has_error = survey.compute_of(primary).is_some_and(|it| it.error.is_some());
        let condition = match running(primary).map(|it| &it.outage) {
            Some(Some(outage)) => Condition::Unready(outage.scope),
            Some(None) => Condition::Ready,
            None if !survey.has_answer_from(&primary.agent) => Condition::Unknown,
            None if has_failed || has_error => Condition::Failing,
            None => Condition::Starting,
        };
        let replicas = active.endpoints_of(&primary.tenant.name).iter().filter(|row| {
            row.branch.id == primary.branch.id && row.agent != primary.agent && may_be_promoted(row)
        });
        let candidates = replicas.filter_map(|row| {
            let status = running(row)?;
            let replayed = status.report.as_ref()?.oldest_read;
            Some(Candidate { key: row.key(), is_fit: is_fit_to_promote(status), replayed })
        });
        let has_other_host = survey.0.keys().any(|agent| *agent != primary.agent);
        Situation { condition, candidates: candidates.collect(), has_other_host }
    }

    /// `is_heard` is whether the safekeepers, which have a quorum, hear from the primary.
    /// `may_try_a_move` is whether storage is well, and no move has been in vain already.
    fn plan(&self, is_heard: bool, may_try_a_move: bool) -> Option<Plan> {
        use Condition::*;
        let best = self.candidates.iter().max_by_key(|it| (it.is_fit, it.replayed));
        let promote = |it: &Candidate| Remedy::Promote(it.key.clone());
        // Where every host has the same fault, a new primary would only lose the sessions.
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
