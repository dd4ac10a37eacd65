//! Scripts run outside the broker's lock, yet in order and without getting in anyone's way.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use serde_json::{Value, json};

use crate::support::{Broker, Connect, Packet, V5, Will, message};
use crate::{Scripting, assert_error};

/// Appends its argument to a string, slowly enough for other requests to arrive meanwhile.
const APPEND: &str = "local text = redis.call('GET', KEYS[1]) or ''
                      for _ = 1, ARGV[2] do end
                      redis.call('SET', KEYS[1], text .. ARGV[1])";

fn append(sha: &Value, key: &str, text: &str, pause: u32) -> Value {
    json!({ "sha": sha, "keys": [key], "args": [text, pause] })
}

#[test]
fn requests_of_one_connection_take_effect_in_the_order_sent() {
    let broker = Broker::start();
    let mut client = broker.client("client");
    let sha = client.load(APPEND);
    client.subscribe("$kv/#", 1);

    // In one write, so that all of it is there while the first script runs.
    let mut requests = Vec::new();
    for round in 0..20 {
        requests.push(("$request/script/run", append(&sha, "a", "x", 2000)));
        requests.push(("$request/script/run", append(&sha, "b", "y", 0)));
        requests.push((
            "$request/kv/set",
            json!({ "key": "a", "value": round.to_string() }),
        ));
    }
    let requests: Vec<_> = requests
        .iter()
        .map(|(op, it)| (op, it.to_string()))
        .collect();
    client.try_publish_all(requests.iter().map(|(op, it)| message(op, it, 1)));

    let mut a = String::new();
    for round in 0..20 {
        for expected in [a + "x", "y".repeat(round + 1), round.to_string()] {
            assert_eq!(client.receive().json()["value"], expected);
        }
        a = round.to_string();
    }
}

#[test]
fn what_was_sent_before_a_disconnect_still_takes_effect_and_then_the_will() {
    let broker = Broker::start();
    let mut watcher = broker.client("watcher");
    let sha = watcher.load(APPEND);
    watcher.subscribe("$kv/log", 1);

    let last = append(&sha, "log", "3", 0).to_string();
    let mut client = broker.connect(&Connect {
        will: Some(Will {
            topic: "$request/script/run",
            payload: last.as_bytes(),
            ..Will::default()
        }),
        ..Connect::new(V5, "leaver")
    });
    for (text, pause) in [("1", 50_000), ("2", 0)] {
        let request = append(&sha, "log", text, pause).to_string();
        client.send(&Packet::Publish(message(
            "$request/script/run",
            &request,
            0,
        )));
    }
    drop(client);
    for expected in ["1", "12", "123"] {
        assert_eq!(watcher.receive().json()["value"], expected);
    }
}

#[test]
fn scripts_that_contend_for_keys_all_finish_and_lose_nothing() {
    let broker = Broker::start();
    let sha = broker
        .client("admin")
        .load("redis.call('INCR', KEYS[2]) return redis.call('INCR', KEYS[1])");
    thread::scope(|scope| {
        for racer in 0..12 {
            let mut client = broker.client(&format!("racer{racer}"));
            let keys = [racer % 3, (racer + 1) % 3];
            let fields = json!({ "sha": sha, "keys": keys });
            scope.spawn(move || {
                for _ in 0..25 {
                    assert_eq!(client.request("script/run", fields.clone())["ok"], true);
                }
            });
        }
    });
    for key in 0..3 {
        assert_eq!(
            broker.http().request("kv/get", json!({ "key": key }))["value"],
            "200"
        );
    }
}

#[test]
fn a_slow_script_finishes_on_a_key_that_other_requests_keep_changing() {
    let broker = Broker::with_config("[storage]\nsync = \"1s\"");
    let mut client = broker.client("client");
    let sha = client.load(
        "local seen = redis.call('HGET', KEYS[1], 'scripts') or ''
                           for _ = 1, 50000 do end
                           redis.call('HSET', KEYS[1], 'scripts', seen .. 'x')",
    );
    let is_done = AtomicBool::new(false);
    let merges = thread::scope(|scope| {
        let mut rival = broker.client("rival");
        let is_done = &is_done;
        let rival = scope.spawn(move || {
            let mut merges = 0;
            while merges < 100_000 && !is_done.load(Ordering::Relaxed) {
                merges += 1;
                let patch = json!({ "key": "hot", "value": { "merges": merges.to_string() } });
                assert_eq!(rival.request("kv/merge", patch)["ok"], true);
            }
            merges
        });
        let replies =
            [(); 5].map(|()| client.request("script/run", json!({ "sha": sha, "keys": ["hot"] })));
        is_done.store(true, Ordering::Relaxed);
        assert!(
            replies.iter().all(|reply| reply["ok"] == true),
            "{replies:?}"
        );
        rival.join().unwrap()
    });
    let entry = client.request("kv/get", json!({ "key": "hot" }));
    assert_eq!(entry["value"]["scripts"], "xxxxx");
    assert_eq!(entry["value"]["merges"], merges.to_string());
    assert_eq!(entry["version"], merges + 5);
}

#[test]
fn a_runaway_holds_up_nobody_else() {
    let broker = Broker::with_config("[storage]\nsync = \"1s\"");
    let (mut culprit, mut other) = (broker.client("culprit"), broker.client("other"));
    let runaway = culprit.load(
        "redis.call('SET', KEYS[1], 1) while true do pcall(function() while true do end end) end",
    );
    let quick = other.load("return redis.call('INCR', KEYS[1])");
    other.subscribe("order/#", 1);

    // Thirty seconds of them, of which the test waits for one.
    let request = json!({ "sha": runaway, "keys": ["k"], "replyTo": "order/runaway" }).to_string();
    let last = json!({ "key": "finished", "value": true }).to_string();
    let requests = [("$request/script/run", &request); 30];
    for (op, request) in requests.into_iter().chain([("$request/kv/set", &last)]) {
        culprit.send(&Packet::Publish(message(op, request, 0)));
    }

    other.publish("order/message", "hello", 1);
    assert_eq!(other.receive_on("order/message").text(), "hello");
    assert_eq!(
        other.request("script/run", json!({ "sha": quick, "keys": ["n"] }))["result"],
        1
    );
    assert_error(
        &other.receive_on("order/runaway").json(),
        "script-error",
        "time budget",
    );
    for key in ["k", "finished"] {
        assert_eq!(
            other.request("kv/get", json!({ "key": key }))["exists"],
            false
        );
    }
}
