//! As room runs out, history yields, then the largest holder is refused, and only then everything.

use serde_json::{Value, json};

use super::*;

const SMALL: &str = "storage.max_size = '16MiB'";
const CHUNK: usize = 64 << 10;

fn chunk(number: usize) -> String {
    bulky(number, CHUNK)
}

#[track_caller]
fn ok(broker: &Broker, op: &str, fields: Value) -> Value {
    let reply = broker.http().request(op, fields);
    assert_eq!(reply["ok"], true, "{op}: {reply}");
    reply
}

fn subscribe_and_leave(broker: &Broker, client_id: &str, filter: &str) {
    let mut client = broker.connect(&durable(V5, client_id));
    client.subscribe(filter, 1);
    client.disconnect();
}

fn is_accepted(client: &mut Client, publish: Publish) -> bool {
    let reason = client.try_publish(publish).reason;
    assert!(reason == Reason::QUOTA_EXCEEDED || !reason.is_failure());
    !reason.is_failure()
}

/// Publishes until that is refused, and returns how many were accepted.
fn fill(client: &mut Client, topic: &str) -> usize {
    let refused = (0..10_000).find(|&it| !is_accepted(client, message(topic, &chunk(it), 1)));
    refused.expect("room runs out")
}

/// Retained messages are nobody's backlog, so they take the very last of the room.
fn fill_with_retained(broker: &Broker) -> usize {
    let (mut client, payload) = (broker.client("filler"), chunk(0));
    let refused = (0..10_000).find(|number| {
        let topic = format!("ballast/{number}");
        let publish = Publish {
            retain: true,
            ..message(&topic, &payload, 1)
        };
        !is_accepted(&mut client, publish)
    });
    assert_eq!(broker.metric("caddis_storage_full"), 1.0);
    refused.expect("room runs out")
}

/// Publishes half as much again as there is room for, and none of it may be refused.
pub fn check_that_history_yields(broker: &Broker, room: usize) {
    subscribe_and_leave(broker, "owed", "rare");
    let mut publisher = broker.client("publisher");
    publisher.publish("rare", "kept", 1);
    publisher.publish_all("flood", (0..room / CHUNK * 3 / 2).map(chunk), 1);
    let info = ok(broker, "history/info", json!({}));
    assert!(info["earliest"].as_u64().unwrap() > 1, "{info}");
    assert!(info["bytes"].as_u64().unwrap() > room as u64 / 4, "{info}");
    let mut owed = broker.connect(&durable(V5, "owed"));
    owed.expect(["kept"]);
    owed.disconnect();
}

pub fn check_that_only_the_largest_holder_is_refused(broker: &Broker, filter: &str) {
    subscribe_and_leave(broker, "hoarder", filter);
    subscribe_and_leave(broker, "modest", "small");
    let mut publisher = broker.client("publisher");
    let accepted = fill(&mut publisher, "big");
    publisher.publish("small", "passes", 1);
    publisher.publish_all("other", (0..64).map(chunk), 1);
    assert!(!is_accepted(&mut publisher, message("big", "", 1)));
    broker.wait_for_log(&["largest holder", "hoarder"]);
    assert_eq!(broker.metric("caddis_throttled_subscribers"), 1.0);

    broker.connect(&durable(V5, "modest")).expect(["passes"]);
    let mut hoarder = broker.connect(&durable(V5, "hoarder"));
    for number in 0..accepted {
        assert!(hoarder.receive().text() == chunk(number), "{number}");
    }
    eventually("its messages are accepted again", || {
        is_accepted(&mut publisher, message("big", "again", 1)).then_some(())
    });
    hoarder.expect(["again"]);
}

pub fn check_that_room_can_be_freed_when_full(broker: &Broker) {
    const GROUP: &str = "$share/g/$replay/latest/jobs";
    subscribe_and_leave(broker, "worker", GROUP);
    subscribe_and_leave(broker, "sleeper", "jobs");
    ok(broker, "kv/set", json!({"key": "k", "value": 1}));
    let mut client = broker.client("client");
    client.publish("jobs", "job", 1);
    let retained = fill_with_retained(broker);
    assert!(!is_accepted(&mut client, message("any", "", 1)));

    let mut helper = broker.connect(&durable(V5, "helper"));
    helper.subscribe(GROUP, 1);
    helper.expect(["job"]);
    for (id, filter) in [("sleeper", "jobs"), ("worker", "$share/g/jobs")] {
        let seek = json!({"clientId": id, "filter": filter, "from": "latest"});
        ok(broker, "session/seek", seek);
    }
    ok(broker, "kv/delete", json!({"key": "k"}));
    ok(broker, "session/delete", json!({"clientId": "sleeper"}));
    for number in 0..retained {
        client.retain(&format!("ballast/{number}"), "");
    }
    eventually("writes are accepted again", || {
        is_accepted(&mut client, message("any", "", 1)).then_some(())
    });
}

#[test]
fn history_yields_before_anything_is_refused() {
    check_that_history_yields(&Broker::with_config(SMALL), 16 << 20);
}

#[test]
fn the_largest_backlog_is_refused_and_named_while_other_topics_pass() {
    check_that_only_the_largest_holder_is_refused(&Broker::with_config(SMALL), "big");
}

#[test]
fn a_group_with_a_cursor_is_refused_as_a_backlog_is() {
    let filter = "$share/hoarder/$replay/latest/big";
    check_that_only_the_largest_holder_is_refused(&Broker::with_config(SMALL), filter);
}

#[test]
fn the_largest_holder_is_still_refused_after_a_crash() {
    let mut broker = Broker::with_config(SMALL);
    subscribe_and_leave(&broker, "hoarder", "big");
    let accepted = fill(&mut broker.client("publisher"), "big");
    broker.restart();
    let mut publisher = broker.client("publisher");
    let more = fill(&mut publisher, "big");
    publisher.publish("other", "passes", 1);
    let reply = ok(&broker, "session/get", json!({"clientId": "hoarder"}));
    let pending = &reply["session"]["subscriptions"][0]["pending"];
    assert_eq!(pending, accepted + more);
}

#[test]
fn seeks_joining_a_group_and_deletions_succeed_when_all_else_is_refused() {
    check_that_room_can_be_freed_when_full(&Broker::with_config(SMALL));
}

#[test]
fn a_retained_message_that_cannot_be_stored_removes_the_old_one() {
    let mut broker = Broker::with_config(SMALL);
    broker.client("sensor").retain("door", "closed");
    fill_with_retained(&broker);
    let mut live = broker.client("live");
    live.subscribe("door", 0);
    broker.client("sensor").publish_with(Publish {
        retain: true,
        ..message("door", "open", 0)
    });
    live.expect(["closed", "open"]);
    for _ in 0..2 {
        let mut late = broker.client("late");
        late.subscribe("door", 0);
        late.subscribe("ballast/0", 0);
        assert_eq!(late.receive().topic, "ballast/0");
        broker.stop();
        broker.restart();
    }
}

#[test]
fn messages_that_expire_give_their_room_back_while_their_subscriber_is_away() {
    let broker = Broker::with_config(SMALL);
    subscribe_and_leave(&broker, "hoarder", "big");
    let (mut publisher, payload) = (broker.client("publisher"), chunk(0));
    // Twice as much as fits, so the first ones must have made room for the last.
    for _ in 0..512 {
        eventually("there is room", || {
            let publish = Publish {
                expiry: Some(1),
                ..message("big", &payload, 1)
            };
            is_accepted(&mut publisher, publish).then_some(())
        });
    }
    eventually("nobody lags", || {
        (broker.metric("caddis_max_lag_seconds") == 0.0).then_some(())
    });
}
