//! Changes who the members are, one log entry at a time.
//!
//! A new member first gets the log as a learner. Once it has caught up, a joint membership of the
//! old and the new voters is committed, and then one of the new voters alone. Each step follows
//! from the stored membership, so any leader can take the next one.

use std::collections::{BTreeMap, BTreeSet};

use openraft::BasicNode;

use crate::raft::{MemberId, Membership};

/// The Raft address of each of some members.
pub type Addresses = BTreeMap<MemberId, String>;

const VOTERS_MAX: usize = 9;

#[derive(Debug, PartialEq)]
pub enum Step {
    Done,
    /// Stores these members' addresses, and makes learners of those that are new.
    SetAddresses(Addresses),
    Append(Membership),
    /// Nothing can be done yet, for this cause.
    Wait(String),
}

pub fn is_address(text: &str) -> bool {
    let has_port = |(host, port): (&str, &str)| !host.is_empty() && port.parse::<u16>().is_ok();
    text.len() < 256 && text.rsplit_once(':').is_some_and(has_port)
}

pub fn check_wanted(wanted: &Addresses) -> Result<(), String> {
    if !(1..=VOTERS_MAX).contains(&wanted.len()) {
        Err(format!("a group has 1 to {VOTERS_MAX} voters, not {}", wanted.len()))
    } else if let Some((id, _)) = wanted.iter().find(|(_, address)| !is_address(address)) {
        Err(format!("the address of member {id} is not HOST:PORT"))
    } else if BTreeSet::from_iter(wanted.values()).len() < wanted.len() {
        Err("two members have the same address".into())
    } else {
        Ok(())
    }
}

pub fn is_voter(membership: &Membership, id: MemberId) -> bool {
    membership.get_joint_config().iter().any(|voters| voters.contains(&id))
}

pub fn is_sole_voter(membership: &Membership, id: MemberId) -> bool {
    membership.voter_ids().eq([id])
}

/// Whether the members that pass the test are a majority of the voters, both old and new.
pub fn is_quorum(membership: &Membership, test: impl Fn(MemberId) -> bool) -> bool {
    let is_majority =
        |all: &BTreeSet<MemberId>| all.iter().filter(|id| test(**id)).count() > all.len() / 2;
    membership.get_joint_config().iter().all(is_majority)
}

pub fn to_nodes(addresses: Addresses) -> BTreeMap<MemberId, BasicNode> {
    addresses.into_iter().map(|(id, addr)| (id, BasicNode { addr })).collect()
}

/// `current` must be committed. `addresses` has each of its members, because the first membership
/// of a group stores none. `ready` are the members that answer the leader and have caught up.
pub fn next_step(
    current: &Membership,
    addresses: &Addresses,
    wanted: &Addresses,
    ready: &BTreeSet<MemberId>,
) -> Step {
    let configs = current.get_joint_config();
    let voters = configs.last().expect("a leader has a membership");
    let new_voters = BTreeSet::from_iter(wanted.keys().copied());
    let stays = |id: &MemberId| voters.contains(id) || wanted.contains_key(id);
    let append = |configs| {
        let nodes = current.nodes().filter(|(id, _)| stays(id)).map(|(id, it)| (*id, it.clone()));
        let next = Membership::new(configs, BTreeMap::from_iter(nodes));
        Step::Append(next.expect("every voter is a member already"))
    };
    // A joint membership always leads on to its new voters, even if others are wanted by now.
    if configs.len() > 1 || !addresses.keys().all(stays) {
        return append(vec![voters.clone()]);
    }
    if *voters == new_voters && addresses == wanted {
        return Step::Done;
    }
    let all = Addresses::from_iter(addresses.clone().into_iter().chain(wanted.clone()));
    if !current.nodes().map(|(id, node)| (id, &node.addr)).eq(&all) {
        return Step::SetAddresses(all);
    }
    let away = Vec::from_iter(new_voters.difference(ready));
    if let Some(id) = away.iter().find(|id| !voters.contains(id)) {
        Step::Wait(format!("member {id} has not caught up yet"))
    } else if new_voters.len() - away.len() <= new_voters.len() / 2 {
        Step::Wait(format!("the new voters would have no quorum, as {away:?} are down or behind"))
    } else {
        append(vec![voters.clone(), new_voters])
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{addresses, membership};

    #[test]
    fn a_voter_is_replaced_through_a_learner_and_never_at_the_cost_of_the_quorum() {
        let step = |configs: &[&[MemberId]], learners, wanted: &[_], ready: &[_]| {
            let current = membership(configs, learners);
            let known = addresses(&Vec::from_iter(current.nodes().map(|(id, _)| *id)));
            next_step(&current, &known, &addresses(wanted), &ready.iter().copied().collect())
        };
        let append = |configs: &[&[_]], learners: &[_]| Step::Append(membership(configs, learners));
        let (old, new): (&[_], &[_]) = (&[1, 2, 3], &[1, 2, 4]);
        assert_eq!(step(&[old], &[], new, &[1, 2]), Step::SetAddresses(addresses(&[1, 2, 3, 4])));
        assert!(matches!(step(&[old], &[4], new, old), Step::Wait(it) if it.contains("member 4")));
        assert_eq!(step(&[old], &[4], new, &[1, 4]), append(&[old, new], &[]));
        assert_eq!(step(&[old, new], &[], new, &[]), append(&[new], &[]));
        assert_eq!(step(&[new], &[], new, &[]), Step::Done);

        assert_eq!(step(&[old], &[4], old, old), append(&[old], &[]));
        assert_eq!(step(&[old, new], &[], old, old), append(&[new], &[3]));
        let unsafe_change = step(&[old], &[], &[1, 3], &[1, 2]);
        assert!(matches!(unsafe_change, Step::Wait(it) if it.contains("no quorum")));
    }
}
