//! What the unit tests share.

use std::collections::BTreeMap;

use crate::raft::{MemberId, Membership};
use proptest::test_runner::{Config, RngSeed};

/// Settings with which a property test tries the same cases in every run.
pub fn repeatable(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

pub fn addresses(ids: &[MemberId]) -> BTreeMap<MemberId, String> {
    ids.iter().map(|id| (*id, format!("host:{id}"))).collect()
}

pub fn membership(configs: &[&[MemberId]], learners: &[MemberId]) -> Membership {
    let all = addresses(&[&configs.concat(), learners].concat()).into_iter();
    let nodes = BTreeMap::from_iter(all.map(|(id, addr)| (id, openraft::BasicNode { addr })));
    Membership::new(configs.iter().map(|it| it.iter().copied().collect()).collect(), nodes).unwrap()
}
