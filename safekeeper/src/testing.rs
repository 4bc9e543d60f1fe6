//! What the unit tests share.

use proptest::test_runner::{Config, RngSeed};

/// Settings with which a property test tries the same cases in every run.
pub fn repeatable(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
