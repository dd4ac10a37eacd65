//! Loaded scripts and sets are on disk.

use serde_json::json;

use crate::support::Broker;
use crate::{Scripting, assert_error};

#[test]
fn scripts_and_sets_survive_a_crash_and_a_stop() {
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
