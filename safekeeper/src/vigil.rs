//! The tasks with which a member keeps track of its group: who the members are, whether the leader
//! is still there, and whether this member has been removed.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::Context;
use openraft::async_runtime::WatchReceiver;
use tokio::runtime::Handle;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use crate::admission::is_removed;
use crate::election::{ElectionTimer, Heard, TICK};
use crate::feedback::REPORT_INTERVAL;
use crate::member::Member;
use crate::peer::{Peer, Purpose, Request};
use crate::raft::{HEARTBEAT_INTERVAL, VOTE_LEASE};

/// However often readers change their feedback, reports are at least this far apart.
const REPORT_PAUSE: Duration = Duration::from_millis(10);
const SURVEY_PAUSE: Duration = Duration::from_millis(500);

/// Logs the leaders, and keeps the tasks for each other member. Returns when Raft has stopped.
/// `pulses` is a runtime that has no other work.
pub async fn follow_members(member: &Arc<Member>, pulses: &Handle) -> anyhow::Result<()> {
    let (mut metrics, mut tasks) = (member.raft.server_metrics(), HashMap::new());
    let (mut known_leader, mut known_members) = (None, None);
    loop {
        let (leader, members) = {
            let now = metrics.borrow_watched();
            (now.current_leader, now.membership_config.clone())
        };
        if let Some(id) = leader.filter(|_| leader != known_leader) {
            tracing::info!("member {id} leads the group");
        }
        known_leader = leader;
        if known_members.replace(*members.log_id()) != Some(*members.log_id()) {
            member.peers.follow(members.membership());
            tasks.retain(|id, _| member.peers.is_member(*id));
            for peer in member.peers.others() {
                tasks.entry(peer.id).or_insert_with(|| {
                    let feedback = tokio::spawn(report_feedback(member.clone(), peer.clone()));
                    [feedback, pulses.spawn(pulse(member.clone(), peer))]
                        .map(AbortOnDropHandle::new)
                });
            }
        }
        if metrics.changed().await.is_err() {
            member.raft.is_initialized().await.context("Raft has stopped")?;
            anyhow::bail!("Raft has stopped");
        }
    }
}

/// Sends what has changed, and everything once a second, which makes up for a lost report.
async fn report_feedback(member: Arc<Member>, peer: Arc<Peer>) {
    let (changes, mut next_whole) = (member.feedback.subscribe(), Instant::now());
    loop {
        let is_whole = Instant::now() >= next_whole;
        if is_whole {
            next_whole = Instant::now() + REPORT_INTERVAL;
        }
        let report = member.feedback.take_report(&changes, is_whole);
        let standbys = is_whole.then(|| member.standbys.own());
        peer.request::<()>(Request::Feedback(report.into(), standbys)).await.ok();
        sleep(REPORT_PAUSE).await;
        timeout(next_whole - Instant::now(), changes.wait()).await.ok();
    }
}

/// Shows a follower that the leader's process runs and can reach it, even while its Raft is held up.
async fn pulse(member: Arc<Member>, peer: Arc<Peer>) {
    loop {
        if member.raft.is_leader()
            && let Ok(mut connection) = peer.connect(Purpose::Requests).await
        {
            while member.raft.is_leader() && connection.send(&Request::Pulse).await.is_ok() {
                sleep(HEARTBEAT_INTERVAL).await;
            }
        }
        sleep(2 * HEARTBEAT_INTERVAL).await;
    }
}

/// Runs a follower's election timer, and a leader's clock for the silence of primaries.
pub async fn keep_time(member: &Member) -> anyhow::Result<()> {
    let (mut metrics, mut timer) = (member.raft.server_metrics(), ElectionTimer::default());
    let (mut last_tick, mut last_contact, mut has_led) = (Instant::now(), None, false);
    loop {
        let elapsed = std::mem::replace(&mut last_tick, Instant::now()).elapsed();
        let now = metrics.borrow_watched().clone();
        let (contact, is_leader) = (now.last_leader_contact, now.state.is_leader());
        let has_contact = std::mem::replace(&mut last_contact, contact) < contact;
        let heard = match member.pulse_from.lock().take() {
            _ if is_leader || has_contact => Heard::Leader,
            Some(from) if Some(from) == now.current_leader => Heard::Pulse,
            _ => Heard::Nothing,
        };
        if timer.tick(elapsed, heard, (member.id, &now.vote, now.membership_config.membership()))
            && member.may_stand.load(Ordering::Relaxed)
            && !member.is_removed.load(Ordering::Relaxed)
        {
            member.raft.trigger().elect(true).await?;
        }
        let hears = timer.hears_leader();
        member.hears_leader.send_if_modified(|before| std::mem::replace(before, hears) != hears);

        if !std::mem::replace(&mut has_led, member.leads()) {
            member.handles.silence.restart();
        } else if elapsed < 3 * HEARTBEAT_INTERVAL && member.has_had_quorum_within(VOTE_LEASE) {
            member.handles.silence.advance(elapsed);
        }
        match (is_leader, hears) {
            (true, _) => sleep(HEARTBEAT_INTERVAL).await,
            (false, true) => sleep(TICK).await,
            // Primaries are waiting for the end of the election.
            (false, false) => drop(timeout(TICK, metrics.changed()).await),
        }
    }
}

/// A leader stops talking to a member that it removes, so that one has to ask why.
pub async fn watch_for_removal(member: &Member) -> anyhow::Result<()> {
    let mut hears_leader = member.hears_leader.subscribe();
    loop {
        hears_leader.wait_for(|hears| !hears).await?;
        let (others, own) = (member.peers.survey().await, member.report().await);
        if is_removed(member.id, &own, member.admission.floor(), others.values().flatten()) {
            tracing::info!("this member has been removed from its group, and can be stopped");
            member.is_removed.store(true, Ordering::Relaxed);
            member.in_touch.send_replace(false);
            // It may be added again.
            let mut metrics = member.raft.server_metrics();
            let known = own.effective.log_id();
            metrics.wait_until(|now| now.membership_config.log_id() != known).await?;
            member.is_removed.store(false, Ordering::Relaxed);
        }
        timeout(SURVEY_PAUSE, hears_leader.wait_for(|hears| *hears)).await.ok();
    }
}
