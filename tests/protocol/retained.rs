//! Retained messages.

use std::collections::BTreeSet;

use crate::support::mqtt::{RetainHandling, Subscribe, SubscribeOptions};
use crate::*;

#[test]
fn a_new_subscriber_gets_the_last_retained_message_of_each_topic() {
    let broker = Broker::start();
    let mut publisher = broker.client("publisher");
    for (topic, payload) in [
        ("a/1", "old"),
        ("a/1", "new"),
        ("a/2", "x"),
        ("a/2", ""),
        ("b", "x"),
    ] {
        publisher.retain(topic, payload);
    }
    publisher.publish("a/1", "passing", 1);
    publisher.publish_with(Publish {
        retain: true,
        ..message("a", "parent", 0)
    });
    for version in VERSIONS {
        let mut client = broker.connect(&Connect::new(version, "c"));
        client.subscribe("a/#", 2);
        let received = client.drain();
        let mut found: Vec<_> = received
            .iter()
            .map(|it| (it.text(), it.qos, it.retain))
            .collect();
        found.sort_unstable();
        assert_eq!(found, [("new", 1, true), ("parent", 0, true)]);
    }
}

#[test]
fn suback_comes_before_retained_messages_which_carry_the_identifier() {
    let broker = Broker::start();
    let mut client = broker.connect(&durable(V5, "c"));
    client.retain("t", "x");
    client.send(&Packet::Subscribe(Subscribe {
        packet_id: 9,
        identifier: Some(42),
        filters: vec![("t", qos(0).into())],
        ..Subscribe::default()
    }));
    assert!(matches!(client.read(), Some(Reply::SubAck(9, _))));
    assert_eq!(client.receive().subscription_ids, [42]);
}

#[test]
fn a_subscriber_that_was_there_sees_retain_only_if_it_asked() {
    let broker = Broker::start();
    let mut usual = subscriber(&broker, "usual", "t", 1);
    let mut asking = broker.client("asking");
    let options = SubscribeOptions {
        retain_as_published: true,
        ..qos(1).into()
    };
    asking.subscribe_with("t", options);
    for payload in ["on", ""] {
        broker.client("publisher").retain("t", payload);
        assert!(!usual.expect([payload])[0].retain);
        assert!(asking.expect([payload])[0].retain);
    }
}

#[test]
fn retain_handling_decides_whether_a_subscription_is_sent_them() {
    let broker = Broker::start();
    broker.client("publisher").retain("t", "x");
    for (retain_handling, expected) in [
        (RetainHandling::Always, [1, 1]),
        (RetainHandling::IfNew, [1, 0]),
        (RetainHandling::Never, [0, 0]),
    ] {
        let mut client = broker.client("c");
        let options = SubscribeOptions {
            retain_handling,
            ..qos(1).into()
        };
        let counts = [(); 2].map(|()| {
            client.subscribe_with("t", options);
            client.drain().len()
        });
        assert_eq!(counts, expected, "{retain_handling:?}");
    }
}

#[test]
fn a_retained_message_counts_down_and_expires() {
    let broker = Broker::start();
    let mut client = broker.client("c");
    for (topic, seconds) in [("brief", 1), ("long", 600)] {
        client.publish_with(Publish {
            retain: true,
            expiry: Some(seconds),
            ..message(topic, topic, 1)
        });
    }
    outlive(1);
    client.subscribe("#", 1);
    let received = client.drain();
    assert_eq!(texts(&received), ["long"]);
    assert!(matches!(received[0].expiry, Some(500..600)));
}

#[test]
fn an_expired_retained_message_makes_room_though_nobody_asks_for_it() {
    let broker = Broker::with_config("limits.max_retained = 1");
    let mut client = broker.client("c");
    let retained = |topic, expiry| Publish {
        retain: true,
        expiry,
        ..message(topic, "x", 1)
    };
    client.publish_with(retained("brief", Some(1)));
    eventually("there is room", || {
        let answer = client.try_publish(retained("next", None));
        (!answer.reason.is_failure()).then_some(())
    });
    let answer = client.try_publish(retained("one too many", None));
    assert_eq!(answer.reason, Reason::QUOTA_EXCEEDED);
}

fn retain_many(broker: &Broker, count: usize) -> Vec<String> {
    let topics: Vec<String> = numbers(0..count).map(|it| format!("state/{it}")).collect();
    let messages = topics.iter().map(|topic| Publish {
        retain: true,
        ..message(topic, "old", 1)
    });
    broker.client("publisher").try_publish_all(messages);
    topics
}

#[test]
fn thousands_arrive_at_the_subscribers_pace_and_are_not_logged_again() {
    let broker = Broker::start();
    let topics = retain_many(&broker, 12_500);
    let before = history(&broker, "next");

    let mut client = broker.connect(&narrow("c", 20));
    client.subscribe("state/#", 1);
    let mut found = BTreeSet::new();
    for _ in 0..5_000 {
        assert!(found.insert(client.receive().topic));
    }
    let in_flight = client.receive_unacked();
    client.disconnect();

    let mut client = broker.connect(&narrow("c", 20));
    assert_eq!(
        client.receive(),
        Message {
            dup: true,
            ..in_flight.clone()
        }
    );
    found.insert(in_flight.topic);
    while found.len() < topics.len() {
        let message = client.receive();
        assert!(message.retain && found.insert(message.topic));
    }
    assert_eq!(history(&broker, "next"), before);
    client.expect_silence();
}

#[test]
fn a_stale_retained_message_never_follows_a_newer_one() {
    let broker = Broker::start();
    let topics = retain_many(&broker, 200);
    let mut client = broker.connect(&narrow("c", 1));
    client.subscribe("state/#", 1);
    let mut publisher = broker.client("publisher");
    publisher.try_publish_all(topics.iter().map(|it| message(it, "new", 1)));

    let mut updated = BTreeSet::new();
    for message in client.drain() {
        assert!(!updated.contains(&message.topic), "{message:?}");
        if message.text() == "new" {
            updated.insert(message.topic);
        }
    }
    assert_eq!(updated.len(), topics.len());
}
