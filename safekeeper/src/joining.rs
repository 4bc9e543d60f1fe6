//! Takes a member from its start to the point at which it may stand for election.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, anyhow};
use futures_util::future::try_join_all;
use openraft::async_runtime::WatchReceiver;
use openraft::errors::{InitializeError, RaftError};
use openraft::raft::VoteRequest;
use tokio::time::{Instant, sleep};

use crate::admission::{LogStatus, floor_from};
use crate::member::Member;
use crate::raft::Vote;

const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// A member warns of its wait after this. Members that start together find each other sooner.
const QUIET_WAIT: Duration = Duration::from_secs(5);
/// Members offer to found the group in the order of their ids, this far apart.
const FOUNDING_INTERVAL: Duration = Duration::from_secs(2);

/// Joins or founds the group, logs its leaders, and returns the error that stops Raft.
pub async fn run(member: &Member) -> anyhow::Error {
    let watch_leader = async {
        let (mut metrics, mut known) = (member.raft.server_metrics(), None);
        loop {
            let leader = metrics.borrow_watched().current_leader;
            if let Some(id) = leader.filter(|_| leader != known) {
                tracing::info!("member {id} leads the group");
            }
            known = leader;
            if metrics.changed().await.is_err() {
                break;
            }
        }
        member.raft.is_initialized().await.context("Raft has stopped")
    };
    match tokio::try_join!(join(member), watch_leader) {
        Ok(_) => anyhow!("Raft has stopped"),
        Err(error) => error,
    }
}

async fn join(member: &Member) -> anyhow::Result<()> {
    let floor = match member.admission.floor() {
        Some(floor) => floor,
        None => {
            let floor = ask_the_others(member).await;
            if floor.has_history() {
                // The leader may hold a lease that this member gave before it lost its disk.
                sleep(Duration::from_millis(member.raft.config().election_timeout_max)).await;
            }
            tokio::task::block_in_place(|| member.admission.store(floor))?;
            // This vote tells a leader of an earlier term of this one. No candidate learns of it.
            if let Some(peer) = member.peers.values().next().filter(|_| floor.has_history()) {
                let vote = VoteRequest::new(Vote::new(floor.term, peer.id), floor.last);
                member.raft.vote(vote).await?;
            }
            member.admission.admit(floor);
            floor
        }
    };
    if member.own_log().last < floor.last {
        tracing::info!("replacing a member that lost its disk");
        while member.own_log().last < floor.last {
            sleep(POLL_INTERVAL).await;
        }
        tracing::info!("this member has all that the lost one had");
    }
    member.raft.runtime_config().elect(true);
    if floor.has_history() { Ok(()) } else { found(member).await }
}

async fn ask_the_others(member: &Member) -> LogStatus {
    let (started, mut said) = (Instant::now(), None);
    loop {
        let answers = try_join_all(member.peers.values().map(|peer| peer.log_status())).await;
        let obstacle = match answers.as_deref().map(floor_from) {
            Ok(Some(floor)) if floor.group.is_some() => return floor,
            Ok(Some(floor)) if member.peers.keys().all(|id| *id > member.id) => {
                let group = member.admission.earlier_group.or(Some(flint_host::random_number()));
                return LogStatus { group, ..floor };
            }
            Ok(Some(_)) => "the member with the lowest id has not founded the group yet",
            Ok(None) => {
                "a majority of the group has lost its disks, and commits may have gone with them; \
                 see \"Most safekeepers' disks\" in docs/failures.md"
            }
            Err(_) => "a member with an empty disk can join only when all the others answer",
        };
        if started.elapsed() > QUIET_WAIT && said.replace(obstacle) != Some(obstacle) {
            tracing::warn!("waiting, because {obstacle}");
        }
        sleep(POLL_INTERVAL).await;
    }
}

async fn found(member: &Member) -> anyhow::Result<()> {
    // Any number of members may found the same group, but they would split the first vote.
    let before = member.peers.range(..member.id).count();
    if before > 0 {
        sleep(FOUNDING_INTERVAL * before as u32).await;
    }
    let voters: BTreeSet<_> = member.peers.keys().copied().chain([member.id]).collect();
    let alone = voters.len() == 1;
    match member.raft.initialize(voters).await {
        Err(RaftError::APIError(InitializeError::NotAllowed(_))) if alone => {
            Ok(member.raft.trigger().elect(false).await?)
        }
        Ok(()) | Err(RaftError::APIError(InitializeError::NotAllowed(_))) => Ok(()),
        Err(error) => Err(error).context("cannot form the group"),
    }
}
