//! Keys as topics, transactions with messages, and what survives a crash.

use serde_json::json;

use crate::support::{Broker, V5, durable};
use crate::{code, column, exists, ok, set};

#[test]
fn a_key_is_a_retained_topic_and_its_versions_are_history() {
    let broker = Broker::with_config("[history]\ntopics = []");
    let mut writer = broker.client("writer");
    set(&mut writer, "config/a", 1);
    set(&mut writer, "config/a", 2);

    let mut watcher = broker.client("watcher");
    watcher.subscribe("$kv/config/#", 2);
    let retained = watcher.receive();
    assert_eq!(
        (retained.topic.as_str(), retained.retain, retained.qos),
        ("$kv/config/a", true, 1)
    );
    assert_eq!(
        retained.json(),
        json!({"key": "config/a", "exists": true, "version": 2, "value": 2})
    );
    ok(writer.request("kv/delete", json!({"key": "config/a"})));
    assert!(!watcher.expect([""])[0].retain);

    let mut late = broker.client("late");
    late.subscribe("$kv/#", 1);
    late.expect_silence();
    late.unsubscribe("$kv/#");
    late.subscribe("$replay/earliest/$kv/config/a", 1);
    for version in [1, 2] {
        assert_eq!(late.receive().json()["version"], version);
    }
    late.expect([""]);
}

#[test]
fn a_transactions_keys_and_messages_survive_a_crash_together() {
    let mut broker = Broker::start();
    let mut away = broker.connect(&durable(V5, "away"));
    away.subscribe("door/events", 1);
    away.disconnect();
    let steps = json!([
        {"op": "kv/set", "key": "door", "value": "locked"},
        {"op": "publish", "topic": "door/events", "payload": "locked"},
        {"op": "publish", "topic": "$unrecorded", "payload": "", "qos": 0},
        {"op": "publish", "topic": "door/state", "payloadBase64": "/w==", "retain": true},
    ]);
    let reply = ok(broker
        .client("writer")
        .request("txn", json!({"then": steps})));
    broker.restart();

    let mut client = broker.connect(&durable(V5, "away"));
    client.expect(["locked"]);
    assert!(exists(&mut client, "door"));
    client.subscribe("door/state", 1);
    assert_eq!(client.receive().payload, [0xff]);
    let offsets = column(
        &client.request("history/read", json!({"filter": "door/#"}))["messages"],
        "offset",
    );
    assert_eq!(
        column(&reply["results"], "offset"),
        json!([null, offsets[0], null, offsets[1]])
    );
}

#[test]
fn a_message_that_is_refused_takes_its_transaction_with_it() {
    let broker =
        Broker::with_config("[sessions]\nmax_backlog = 1\nslow_consumer = \"backpressure\"");
    let mut away = broker.connect(&durable(V5, "away"));
    away.subscribe("full", 1);
    away.disconnect();
    let mut client = broker.client("writer");
    client.subscribe("other", 1);
    client.publish("full", "", 1);
    let steps = json!([
        {"op": "kv/set", "key": "k", "value": 1},
        {"op": "publish", "topic": "other", "payload": ""},
        {"op": "publish", "topic": "full", "payload": ""},
    ]);
    assert_eq!(
        code(&client.request("txn", json!({"then": steps}))),
        "limit"
    );
    assert_eq!(client.request("kv/get", json!({"key": "k"}))["version"], 0);
    client.expect_silence();
}

#[test]
fn versions_and_revisions_carry_on_after_a_stop_and_after_a_crash() {
    let mut broker = Broker::start();
    let mut revision = 0;
    for (round, stop) in [Broker::stop, Broker::kill, Broker::stop]
        .into_iter()
        .enumerate()
    {
        let mut client = broker.client("writer");
        assert_eq!(client.request("kv/list", json!({}))["revision"], revision);
        assert_eq!(set(&mut client, "k", 1)["version"], 2 * round + 1);
        ok(client.request("kv/delete", json!({"key": "k"})));
        revision += 2;
        stop(&mut broker);
        broker.restart();
    }
}

#[test]
fn of_twenty_racing_clients_exactly_one_creates_the_room() {
    let broker = Broker::start();
    let race = |serial: u32| {
        broker.http().request(
            "room/create",
            json!({"id": 1004, "serial": serial, "server": 2}),
        )
    };
    let replies: Vec<_> = std::thread::scope(|scope| {
        let racers: Vec<_> = (0..20)
            .map(|serial| scope.spawn(move || race(serial)))
            .collect();
        racers
            .into_iter()
            .map(|racer| racer.join().unwrap())
            .collect()
    });
    let winners: Vec<_> = (0..20)
        .filter(|&serial| replies[serial]["created"] == true)
        .collect();
    assert_eq!(winners.len(), 1);
    let serial = winners[0].to_string();
    assert!(
        replies
            .iter()
            .all(|reply| reply["room"]["serial"] == serial)
    );
}
