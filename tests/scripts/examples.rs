//! The lock and the limiters of `examples/redis-scripts`, on Caddis and on a real Redis.

use serde_json::{Value, json};

use crate::Scripting;
use crate::redis::Redis;
use crate::support::{Broker, eventually};

const LOCK: &str = include_str!("../../examples/redis-scripts/lock.lua");
const LIMITERS: [&str; 3] = [
    include_str!("../../examples/redis-scripts/fixed-window.lua"),
    include_str!("../../examples/redis-scripts/sliding-window.lua"),
    include_str!("../../examples/redis-scripts/token-bucket.lua"),
];
const HOUR: &str = "3600000";

/// `eval` runs a source with one key and some arguments.
fn check_examples(mut eval: impl FnMut(&str, &str, &[&str]) -> Value) {
    let mut lock = |args: &[&str]| eval(LOCK, "lock", args) == 1;
    assert!(lock(&["take", "ann", HOUR]) && !lock(&["take", "bob", HOUR]));
    assert!(!lock(&["extend", "bob", "1"]) && !lock(&["release", "bob"]));
    assert!(lock(&["extend", "ann", "20"]));
    eventually("the lock expires", || {
        lock(&["take", "bob", HOUR]).then_some(())
    });
    assert!(!lock(&["extend", "ann", HOUR]) && lock(&["release", "bob"]));
    assert!(lock(&["take", "ann", HOUR]));

    for (index, (source, full_wait)) in LIMITERS
        .iter()
        .zip([3_600_000, 3_600_000, 1_200_000])
        .enumerate()
    {
        let mut call = |key: &str, args: &[&str]| eval(source, &format!("{key}{index}"), args);
        for left in [2, 1, 0] {
            assert_eq!(call("slow", &["3", HOUR]), json!([1, left, 0]), "{source}");
        }
        let refusal = call("slow", &["3", HOUR]);
        let wait = refusal[2].as_i64().unwrap();
        assert!(
            refusal[0] == 0 && (full_wait - 60_000..=full_wait).contains(&wait),
            "{refusal}"
        );
        for allowed in [0, 1] {
            eventually("the limiter changes its mind", || {
                (call("fast", &["1", "200"])[0] == allowed).then_some(())
            });
        }
    }
}

#[test]
fn the_examples_work_on_caddis() {
    let broker = Broker::with_config("[storage]\nsync = \"1s\"");
    let mut client = broker.client("client");
    check_examples(|source, key, args| client.try_eval(source, &[key], args)["result"].take());
}

#[test]
#[ignore = "needs redis-server"]
fn the_examples_work_on_redis() {
    let mut redis = Redis::start();
    check_examples(|source, key, args| redis.call(&[&["EVAL", source, "1", key], args].concat()));
}
