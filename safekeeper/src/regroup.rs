//! The leader's part in a change of the members: it takes the steps that `membership` decides on.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use flint_objects::Objects;
use flint_proto::safekeeper_api::Members;
use openraft::async_runtime::WatchReceiver;
use openraft::storage::RaftStateMachine;
use openraft::type_config::TypeConfigExt;
use openraft::{ChangeMembers, EntryPayload, Precondition, RaftMetrics, RaftTypeConfig};
use parking_lot::Mutex;

use crate::machine::Raft;
use crate::membership::{Addresses, Step, is_voter, next_step, to_nodes};
use crate::peer::Peers;
use crate::raft::MemberId;
use crate::roster;

/// A member counts as caught up if it gets all that is committed within this time.
const CATCH_UP_WAIT: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct Regrouping {
    /// The term of the latest call, and the voters that it has asked for.
    wanted: Mutex<Option<(u64, Addresses)>>,
    /// The roster that this member last stored, and the term in which it did. Steps take turns.
    roster: tokio::sync::Mutex<Option<(u64, Addresses)>>,
}

pub fn members(raft: &Raft, peers: &Peers) -> Members {
    let stored = raft.server_metrics().borrow_watched().membership_config.clone();
    let (current, all) = (stored.membership(), peers.addresses(stored.membership()).into_iter());
    let (voters, learners) = all.partition(|(id, _)| is_voter(current, *id));
    let (leader, group) = (peers.own.id, peers.own.admission.group().unwrap_or_default());
    Members { group, leader, voters, learners, is_joint: current.get_joint_config().len() > 1 }
}

impl Regrouping {
    /// Takes steps until the wanted voters are the only members, or fails with what is in the way.
    /// `is_new` is false when a call tries again, so that it gives way to a later call.
    pub async fn advance(
        &self,
        (raft, peers, objects): (&Raft, &Peers, &Objects),
        wanted: &Addresses,
        is_new: bool,
    ) -> anyhow::Result<()> {
        let now = raft.server_metrics().borrow_watched().vote.leader_id.term;
        self.wanted.lock().take_if(|(term, _)| is_new || *term != now);
        self.wanted.lock().get_or_insert_with(|| (now, wanted.clone()));
        let mut stored_roster = self.roster.lock().await;
        let (mut stored, committed, term) = raft
            .with_raft_state(|state| {
                let members = &state.membership_state;
                let term = state.vote_ref().leader_id.term;
                ((**members.effective()).clone(), *members.committed().log_id(), term)
            })
            .await?;
        ensure!(committed == *stored.log_id(), "an earlier step is not committed yet");
        let mut store_roster = async |members: Addresses| {
            let roster = Some((term, members.clone()));
            if *stored_roster != roster {
                *stored_roster = None;
                roster::store(objects, &peers.own, &members).await?;
                *stored_roster = roster;
            }
            anyhow::Ok(())
        };
        loop {
            let is_latest = self.wanted.lock().as_ref().is_some_and(|(_, it)| it == wanted);
            ensure!(is_latest, "a later call has asked for other voters");
            let (current, addresses) = (stored.membership(), peers.addresses(stored.membership()));
            let mut step = next_step(current, &addresses, wanted, &BTreeSet::new());
            if let Step::Wait(_) = step {
                step = next_step(current, &addresses, wanted, &ready(raft, wanted).await);
            }
            let unchanged =
                [Precondition::LastMembershipLogId { last_membership_log_id: *stored.log_id() }];
            let written = match step {
                Step::Done if stored.log_id().is_none_or(|it| it.index == 0) => return Ok(()),
                Step::Done => return store_roster(addresses).await,
                Step::Wait(cause) => bail!(cause),
                Step::SetAddresses(all) => {
                    // A wrong address for a voter could cost the quorum that must put it right.
                    for (id, address) in &all {
                        if addresses.get(id) != Some(address) {
                            let unfit = || format!("cannot use member {id} at {address}");
                            peers.check_address(*id, address).await.with_context(unfit)?;
                        }
                    }
                    store_roster(all.clone()).await?;
                    let change = ChangeMembers::SetNodes(to_nodes(all));
                    raft.change_membership_if(change, true, unchanged).await
                }
                Step::Append(next) => {
                    raft.append_membership(next, EntryPayload::Blank, unchanged).await
                }
            };
            let written = written.context("the group has not taken the next step")?;
            let membership = written.membership.expect("the entry is a membership");
            tracing::info!("the group's members are now {membership}");
            stored = openraft::StoredMembership::new(Some(written.log_id), membership);
        }
    }
}

/// The wanted members that answer a message sent from now on, and have all that is committed now.
pub async fn ready<C: RaftTypeConfig<NodeId = MemberId>>(
    raft: &openraft::Raft<C, impl RaftStateMachine<C>>,
    wanted: &Addresses,
) -> BTreeSet<MemberId> {
    let (since, committed) = (C::now(), raft.metrics().borrow_watched().local_committed.clone());
    let is_ready = |now: &RaftMetrics<C>, id: &MemberId| {
        let answered = now.heartbeat.as_ref().and_then(|all| *all.get(id)?);
        let matched = now.replication.as_ref().and_then(|all| all.get(id)?.clone());
        *id == now.id || answered.is_some_and(|at| at.into_inner() >= since) && matched >= committed
    };
    let all_are = |now: &RaftMetrics<C>| wanted.keys().all(|id| is_ready(now, id));
    raft.wait(Some(CATCH_UP_WAIT)).metrics(all_are, "catching up").await.ok();
    let now = raft.metrics().borrow_watched().clone();
    wanted.keys().copied().filter(|id| is_ready(&now, id)).collect()
}
