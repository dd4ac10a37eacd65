//! The core on virtual time and a simulated disk.

mod arrivals;
mod bridges;
mod budgets;
mod catching_up;
mod claims;
mod client;
mod clocks;
mod cluster;
mod deadlines;
mod erasure;
mod fixture;
mod groups;
mod history;
mod mayhem;
mod memory;
mod model;
mod one_client;
mod owed;
#[path = "../../../tests/support/plain.rs"]
mod plain;
mod power;
mod requests;
mod rig;
#[cfg(feature = "scripts")]
mod scripts;
mod seeks;
mod stream;
mod syncs;
mod task;
mod turns;
mod users;

use std::ops::Range;

use super::state::TEST_TURN_WORK;

/// Runs `test` with turns of this much work.
fn with_turn_work(work: usize, test: impl FnOnce()) {
    let usual = TEST_TURN_WORK.replace(work);
    test();
    TEST_TURN_WORK.set(usual);
}

/// Runs `test` for the seeds below `usual`. `SEEDS=10000` asks for more, and `SEEDS=7..8` for one.
/// Odd seeds have the shortest turns, so that faults strike between them. Returns how many ran.
fn for_each_seed(usual: u64, mut test: impl FnMut(u64)) -> usize {
    struct Running(u64);

    impl Drop for Running {
        fn drop(&mut self) {
            if std::thread::panicking() {
                eprintln!("run it again with SEEDS={}..{}", self.0, self.0 + 1);
            }
        }
    }

    let seeds = std::env::var("SEEDS").map_or(0..usual, |text| parse_seeds(&text));
    for seed in seeds.clone() {
        let _running = Running(seed);
        match seed % 2 {
            0 => test(seed),
            _ => with_turn_work(1, || test(seed)),
        }
    }
    seeds.count()
}

fn parse_seeds(text: &str) -> Range<u64> {
    let number = |text: &str| text.parse().expect("SEEDS is a count or a range");
    let (start, end) = text.split_once("..").unwrap_or(("0", text));
    number(start)..number(end)
}
