//! The other members that this one knows of, and their addresses.
//!
//! An address comes from `--member`, or else from the stored membership, or else from what that
//! member or another has said.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::ensure;
use futures_util::future::join_all;
use parking_lot::Mutex;

use super::PeerError;
use super::client::{OwnIdentity, Peer};
use crate::admission::Report;
use crate::membership::{Addresses, is_quorum, is_voter};
use crate::raft::{LogId, MemberId, Membership};

pub struct Peers {
    pub own: Arc<OwnIdentity>,
    given: Addresses,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// A copy of Raft's effective membership.
    membership: Membership,
    known: BTreeMap<MemberId, Arc<Peer>>,
}

fn stored_address(membership: &Membership, id: MemberId) -> Option<&str> {
    membership.get_node(&id).map(|node| &*node.addr).filter(|address| !address.is_empty())
}

impl Peers {
    pub fn new(own: OwnIdentity, given: Addresses) -> Peers {
        let peers = Peers { own: Arc::new(own), given, state: Mutex::default() };
        peers.hear_of(&peers.given);
        peers
    }

    pub fn get(&self, id: MemberId) -> Option<Arc<Peer>> {
        self.state.lock().known.get(&id).cloned()
    }

    /// Returns the peer, which is said to be at `address`. That may be empty.
    pub fn get_at(&self, id: MemberId, address: &str) -> Arc<Peer> {
        let State { membership, known } = &mut *self.state.lock();
        let given = self.given.get(&id).map(String::as_str);
        let address = given.or(stored_address(membership, id)).unwrap_or(address);
        let peer = known.entry(id).or_insert_with(|| Arc::new(Peer::new(self.own.clone(), id)));
        if !address.is_empty() {
            peer.set_address(address);
        }
        peer.clone()
    }

    pub fn hear_of(&self, members: &Addresses) {
        for (id, address) in members.iter().filter(|(id, _)| **id != self.own.id) {
            self.get_at(*id, address);
        }
    }

    pub fn follow(&self, membership: &Membership) {
        self.state.lock().membership = membership.clone();
        self.hear_of(&self.addresses(membership));
    }

    /// The address of each member, as it is stored if it is.
    pub fn addresses(&self, membership: &Membership) -> Addresses {
        let address = |id| match stored_address(membership, id) {
            Some(stored) => stored.to_owned(),
            None if id == self.own.id => self.own.address.clone(),
            None => self.get(id).map(|peer| peer.address()).unwrap_or_default(),
        };
        membership.nodes().map(|(id, _)| (*id, address(*id))).collect()
    }

    /// The other members of the group, learners included.
    pub fn others(&self) -> Vec<Arc<Peer>> {
        let State { membership, known } = &*self.state.lock();
        membership.nodes().filter_map(|(id, _)| known.get(id)).cloned().collect()
    }

    pub fn is_member(&self, id: MemberId) -> bool {
        self.state.lock().membership.get_node(&id).is_some()
    }

    pub fn is_voter(&self, id: MemberId) -> bool {
        is_voter(&self.state.lock().membership, id)
    }

    /// Whether this member makes a quorum with those, other than `spare`, that have synced `entry`.
    pub fn is_synced_without(&self, spare: MemberId, entry: Option<LogId>) -> bool {
        let State { membership, known } = &*self.state.lock();
        let has_synced = |id| known.get(&id).is_some_and(|peer| *peer.synced.lock() >= entry);
        is_quorum(membership, |id| id == self.own.id || id != spare && has_synced(id))
    }

    /// Asks every known peer for its report, which is `None` if it does not answer.
    pub async fn survey(&self) -> BTreeMap<MemberId, Option<Report>> {
        let all = Vec::from_iter(self.state.lock().known.values().cloned());
        let ask = async |peer: Arc<Peer>| (peer.id, peer.report().await.ok());
        join_all(all.into_iter().map(ask)).await.into_iter().collect()
    }

    /// Asks these members too, without remembering them.
    pub async fn survey_of(&self, members: &Addresses) -> Vec<(MemberId, Option<Report>)> {
        let unknown =
            members.iter().filter(|(id, _)| **id != self.own.id && self.get(**id).is_none());
        join_all(unknown.map(|(id, at)| async { (*id, self.ask(*id, at).await.ok()) })).await
    }

    async fn ask(&self, id: MemberId, address: &str) -> Result<Report, PeerError> {
        let peer = Peer::new(self.own.clone(), id);
        peer.set_address(address);
        peer.report().await
    }

    /// Fails unless that member is at `address`, goes by it, and is of this group or of none.
    pub async fn check_address(&self, id: MemberId, address: &str) -> anyhow::Result<()> {
        let advertised = match id == self.own.id {
            true => self.own.address.clone(),
            false => self.ask(id, address).await?.address,
        };
        ensure!(advertised == address, "it advertises {advertised}; see --advertise-raft");
        Ok(())
    }
}
