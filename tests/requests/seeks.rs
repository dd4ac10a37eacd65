//! A seek never weakens a subscription, repeats nothing, and lets go of what lies before it.

use std::ops::Range;

use serde_json::{Value, json};

use crate::ok;
use crate::support::{Broker, Client, Connect, V5, bulky, durable, eventually};

fn numbers(range: Range<usize>) -> impl Iterator<Item = String> {
    range.map(|number| number.to_string())
}

fn resume(broker: &Broker, client_id: &str) -> Client {
    broker.connect(&durable(V5, client_id))
}

fn subscribe_and_leave(broker: &Broker, filters: &[&str]) {
    let mut client = resume(broker, "away");
    filters.iter().for_each(|it| client.subscribe(it, 1));
    client.disconnect();
}

#[track_caller]
fn seek(broker: &Broker, filter: &str, from: impl Into<Value>) {
    let request = json!({"clientId": "away", "filter": filter, "from": from.into()});
    ok(broker.http().request("session/seek", request));
}

#[test]
fn a_plain_subscription_still_gets_topics_outside_history() {
    for filter in ["plant/#", "$share/g/plant/#"] {
        let mut broker = Broker::with_config("history.exclude = ['plant/raw/#']");
        subscribe_and_leave(&broker, &[filter]);
        broker.client("plant").publish("plant/raw/1", "before", 1);
        seek(&broker, filter, "earliest");
        broker.client("plant").publish("plant/raw/1", "after", 1);
        broker.restart();
        let mut away = resume(&broker, "away");
        away.expect(["before", "after"]);
        broker.client("plant").publish("plant/raw/1", "live", 1);
        away.expect(["live"]);
    }
}

/// Seeks an absent client that is owed the messages 0 to 9, and expects those from `first` on.
fn check_seek(from: &str, first: usize) {
    for (filter, crashes) in [("t", false), ("t", true), ("$share/g/t", true)] {
        let mut broker = Broker::start();
        subscribe_and_leave(&broker, &[filter]);
        broker.client("writer").publish_all("t", numbers(0..10), 1);
        let page = broker
            .http()
            .request("history/read", json!({"filter": "t"}));
        seek(&broker, filter, from);
        if crashes {
            broker.restart();
        }
        let request = json!({"clientId": "away"});
        let reply = ok(broker.http().request("session/get", request));
        let shown = &reply["session"]["subscriptions"][0];
        if first < 10 {
            assert_eq!(shown["cursor"], page["messages"][first]["offset"]);
        }

        broker.client("writer").publish("t", "10", 1);
        let mut away = resume(&broker, "away");
        away.expect(numbers(first..11));
        away.expect_silence();
        assert_eq!(shown["pending"], 10 - first, "{filter}: {reply}");
    }
}

#[test]
fn a_seek_back_sends_what_was_owed_once() {
    check_seek("15m", 0);
}

#[test]
fn a_seek_to_latest_lets_everything_go() {
    check_seek("latest", 10);
}

#[test]
fn a_seek_to_the_last_three_shows_its_place_at_once() {
    check_seek("last-3", 7);
}

#[test]
fn a_seek_lets_go_of_nothing_that_another_subscription_is_owed() {
    let mut broker = Broker::start();
    subscribe_and_leave(&broker, &["a/#", "+/both", "b"]);
    let mut writer = broker.client("writer");
    for topic in ["a/only", "a/both", "b"] {
        writer.publish(topic, topic, 1);
    }
    seek(&broker, "a/#", "latest");
    broker.restart();
    let mut away = resume(&broker, "away");
    away.expect(["a/both", "b"]);
    away.expect_silence();
}

#[test]
fn a_group_skips_what_a_member_left_unacknowledged() {
    for filter in ["$share/g/$replay/latest/t", "$share/g/t"] {
        for crashes in [false, true] {
            let mut broker = Broker::start();
            let mut member = resume(&broker, "away");
            member.subscribe(filter, 1);
            broker.client("writer").publish("t", "poison", 1);
            assert_eq!(member.receive_unacked().text(), "poison");
            member.disconnect();
            seek(&broker, "$share/g/t", "latest");
            if crashes {
                broker.restart();
            }
            let mut heir = resume(&broker, "heir");
            heir.subscribe(filter, 1);
            broker.client("writer").publish("t", "next", 1);
            heir.expect(["next"]);
        }
    }
}

#[test]
fn a_clean_session_is_still_owed_its_messages_after_a_seek() {
    let broker = Broker::with_config("history.max_size = '8MiB'");
    let mut slow = broker.connect(&Connect {
        receive_maximum: 1,
        ..Connect::new(V5, "away")
    });
    slow.subscribe("t", 1);
    let mut writer = broker.client("writer");
    writer.publish_all("t", numbers(0..10), 1);
    seek(&broker, "t", "15m");
    writer.publish_all("flood", (0..320).map(|it| bulky(it, 64 << 10)), 1);
    eventually("history has moved on", || {
        let info = ok(writer.request("history/info", json!({})));
        (info["earliest"].as_u64() > Some(10)).then_some(())
    });
    writer.publish("t", "end", 1);
    let received = std::iter::repeat_with(|| slow.receive().text().to_owned());
    let mut received = Vec::from_iter(received.take_while(|it| it != "end"));
    // The one that was on the wire during the seek cannot be called back.
    received.dedup();
    assert_eq!(received, Vec::from_iter(numbers(0..10)));
}

#[test]
fn what_an_exclusion_hides_after_a_seek_is_counted() {
    let mut broker = Broker::start();
    subscribe_and_leave(&broker, &["p/#"]);
    broker
        .client("writer")
        .publish_all("p/raw", numbers(0..3), 1);
    seek(&broker, "p/#", "15m");
    broker.set_config("history.exclude = ['p/raw']");
    broker.restart();
    broker.client("writer").publish("p/other", "3", 1);
    resume(&broker, "away").expect(["3"]);
    let dropped = broker.metric("caddis_messages_dropped_total{cause=\"forbidden\"}");
    assert_eq!(dropped, 3.0);
}

#[test]
fn a_backlog_outside_history_can_be_let_go() {
    let broker = Broker::with_config("history.topics = []");
    subscribe_and_leave(&broker, &["t"]);
    broker.client("writer").publish("t", "old", 1);
    seek(&broker, "t", "latest");
    broker.client("writer").publish("t", "new", 1);
    resume(&broker, "away").expect(["new"]);
}

#[test]
fn subscribing_again_after_a_seek_sends_retained_messages_that_are_outside_history() {
    let broker = Broker::with_config("history.exclude = ['p/raw']");
    subscribe_and_leave(&broker, &["p/#"]);
    broker.client("writer").retain("p/raw", "state");
    seek(&broker, "p/#", "latest");
    let mut away = resume(&broker, "away");
    away.subscribe("p/#", 1);
    assert!(away.expect(["state"])[0].retain);
}
