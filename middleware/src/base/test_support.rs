//! What the unit tests share.

use proptest::test_runner::{Config, RngSeed};

/// The same cases on every run, and no file of failures beside the source.
pub(crate) fn seeded() -> Config {
    Config {
        rng_seed: RngSeed::Fixed(0x5ea7),
        failure_persistence: None,
        ..Config::default()
    }
}
