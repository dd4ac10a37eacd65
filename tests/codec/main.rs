//! Tests of `src/mqtt`. They stand apart because other tests and the benchmarks include that
//! module by path, and would each run them again.

#[allow(dead_code, unused_imports, reason = "the broker uses the rest")]
#[path = "../../src/mqtt/mod.rs"]
mod mqtt;

mod oracle;
mod packets;
mod position;
mod topics;

use proptest::test_runner::{Config, RngSeed};

/// The same cases on every run.
fn seeded(cases: u32) -> Config {
    Config {
        cases,
        rng_seed: RngSeed::Fixed(1883),
        failure_persistence: None,
        ..Config::default()
    }
}

/// The one packet that `bytes` holds.
#[track_caller]
fn whole(bytes: &[u8]) -> mqtt::Frame<'_> {
    let frame = mqtt::frame(bytes, usize::MAX).unwrap().unwrap();
    assert_eq!(frame.len(), bytes.len());
    frame
}

fn written(write: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
    let mut out = Vec::new();
    write(&mut out);
    out
}
