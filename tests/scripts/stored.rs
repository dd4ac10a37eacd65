//! Loaded scripts and sets are on disk.

use serde_json::json;

use crate::assert_error;
use crate::support::Broker;

#[cfg(feature = "scripts")]
#[test]
fn scripts_and_sets_survive_a_crash_and_a_stop() {
    use crate::Scripting;

    let mut broker = Broker::start();
    let mut client = broker.client("client");
    let gone = client.load("return 1");
    let add = client.load(
        "for n = ARGV[1], ARGV[2] do redis.call('SADD', KEYS[1], n) end
                           return redis.call('SCARD', KEYS[1])",
    );
    assert_eq!(client.load("return 1"), gone);
    for deleted in [true, false] {
        assert_eq!(
            client.request("script/delete", json!({ "sha": gone }))["deleted"],
            deleted
        );
    }
    let add_to = |broker: &Broker, from: u32, to: u32| {
        let fields = json!({ "sha": add, "keys": ["set"], "args": [from, to] });
        broker.http().request("script/run", fields)["result"].take()
    };
    assert_eq!(add_to(&broker, 1, 2000), 2000);

    broker.restart();
    assert_eq!(add_to(&broker, 1999, 2001), 2001);
    broker.stop();
    broker.restart();
    assert_eq!(add_to(&broker, 0, 1), 2002);
    assert_eq!(
        broker.http().request("script/list", json!({}))["scripts"],
        json!([add])
    );
    assert_error(
        &broker.http().request("script/run", json!({ "sha": gone })),
        "not-found",
        "script/load",
    );
}

#[cfg(not(feature = "scripts"))]
#[test]
fn a_build_without_scripts_says_so() {
    let broker = Broker::start();
    for (op, fields) in [
        ("script/load", json!({ "source": "return 1" })),
        ("script/run", json!({ "sha": "0".repeat(40) })),
    ] {
        assert_error(
            &broker.http().request(op, fields),
            "script-error",
            "built without",
        );
    }
    assert_eq!(
        broker.http().request("script/list", json!({}))["scripts"],
        json!([])
    );
}
