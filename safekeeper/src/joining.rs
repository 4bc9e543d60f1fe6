//! Takes a member from its start to the point at which it may stand for election.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::Context;
use openraft::errors::{InitializeError, RaftError};
use openraft::raft::VoteRequest;
use tokio::time::{Instant, sleep};

use crate::admission::{LogStatus, Obstacle, floor_from};
use crate::member::Member;
use crate::membership::{is_sole_voter, to_nodes};
use crate::raft::{MemberId, VOTE_LEASE, Vote};
use crate::roster;

const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// A member warns of its wait after this. Members that start together find each other sooner.
const QUIET_WAIT: Duration = Duration::from_secs(5);
/// Members offer to found the group in the order of their ids, this far apart.
const FOUNDING_INTERVAL: Duration = Duration::from_secs(2);

/// `founders` are the voters of a new group, or none if this member must not found one.
pub async fn join(member: &Member, founders: &BTreeSet<MemberId>) -> anyhow::Result<()> {
    let floor = match member.admission.floor() {
        Some(floor) => floor,
        None => {
            let floor = ask_the_others(member, founders).await;
            if floor.has_history() {
                // The leader may hold a lease that this member gave before it lost its disk.
                sleep(VOTE_LEASE).await;
            }
            tokio::task::block_in_place(|| member.admission.store(floor))?;
            if floor.has_history() {
                // This vote tells a leader of an earlier term of this one. No candidate learns of it.
                let vote = Vote::new(floor.term, member.id.wrapping_add(1));
                member.raft.vote(VoteRequest::new(vote, floor.last)).await?;
            }
            member.admission.admit(floor);
            floor
        }
    };
    if member.own_log().last < floor.last {
        *member.obstacle.lock() = Some("it is still fetching the group's log".into());
        tracing::info!("fetching the log, as a new member or one that lost its disk");
        while member.own_log().last < floor.last {
            sleep(POLL_INTERVAL).await;
        }
        tracing::info!("this member has all that the group had when it joined");
    }
    *member.obstacle.lock() = None;
    member.may_stand.store(true, Ordering::Relaxed);
    if is_sole_voter(member.membership().membership(), member.id) {
        member.raft.trigger().elect(true).await?;
    }
    if floor.has_history() || founders.is_empty() { Ok(()) } else { found(member, founders).await }
}

async fn ask_the_others(member: &Member, founders: &BTreeSet<MemberId>) -> LogStatus {
    let (mut started, mut said, mut rosters) = (Instant::now(), None, None);
    loop {
        let obstacle = match try_to_join(member, founders, &mut rosters).await {
            Ok(floor) => return floor,
            Err(obstacle) => obstacle,
        };
        let text = format!("{obstacle:#}");
        let is_news = member.obstacle.lock().replace(text.clone()).as_ref() != Some(&text);
        if is_news && obstacle.downcast_ref() == Some(&Obstacle::MajorityLost) {
            // A new group looks like that too, until its first entry has reached a second disk.
            started = Instant::now();
        }
        if started.elapsed() > QUIET_WAIT && said.replace(text.clone()).as_ref() != Some(&text) {
            match obstacle.downcast_ref() {
                Some(Obstacle::NotAdded) => tracing::info!("waiting, because {text}"),
                _ => tracing::warn!("waiting, because {text}"),
            }
        }
        sleep(POLL_INTERVAL).await;
    }
}

/// `rosters` keeps the paths of the rosters that name this member.
async fn try_to_join(
    member: &Member,
    founders: &BTreeSet<MemberId>,
    rosters: &mut Option<Vec<String>>,
) -> anyhow::Result<LogStatus> {
    let (peers, objects) = (&member.peers, &member.sources.objects);
    let mut reports = peers.survey().await;
    reports.values().flatten().for_each(|report| peers.hear_of(&report.addresses));
    let is_new = reports.values().flatten().all(|report| !report.log.has_history());
    if is_new && !founders.is_empty() && rosters.as_ref().is_none_or(|paths| !paths.is_empty()) {
        let found = roster::naming(objects, &peers.own, founders.len() == 1).await;
        let found = found.context("the object store cannot say whether this member has a group")?;
        // Whoever a roster names must answer too, for as long as the roster is there.
        for (_, members) in &found {
            reports.extend(peers.survey_of(members).await);
        }
        reports.values().flatten().for_each(|report| peers.hear_of(&report.addresses));
        *rosters = Some(found.into_iter().map(|(path, _)| path).collect());
    }
    let floor = floor_from(member.id, founders, &reports).map_err(|obstacle| {
        match (&obstacle, rosters.iter().flatten().next()) {
            (Obstacle::Silent(_), Some(path)) if is_new => anyhow::anyhow!(
                "{obstacle}; if the group is gone for good, delete {path} from the object store"
            ),
            _ => obstacle.into(),
        }
    })?;
    if !floor.has_history() {
        for path in rosters.iter().flatten() {
            objects.delete(path).await?;
        }
    }
    let group = floor.group.or(member.admission.earlier_group);
    Ok(LogStatus { group: group.or_else(|| Some(flint_host::random_number())), ..floor })
}

async fn found(member: &Member, founders: &BTreeSet<MemberId>) -> anyhow::Result<()> {
    // Any number of members may found the same group, but they would split the first vote.
    sleep(FOUNDING_INTERVAL * founders.range(..member.id).count() as u32).await;
    // Each founder writes this entry by itself, so it has no addresses, on which they could differ.
    let voters = to_nodes(founders.iter().map(|id| (*id, String::new())).collect());
    match member.raft.initialize(voters).await {
        Ok(()) | Err(RaftError::APIError(InitializeError::NotAllowed(_))) => Ok(()),
        Err(error) => Err(error).context("cannot form the group"),
    }
}
