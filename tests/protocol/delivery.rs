//! Who gets a live message, at what QoS and with which properties.

use crate::support::mqtt::{Ack, Subscribe, SubscribeOptions, properties};
use crate::*;

fn subscribe_as(client: &mut Client, identifier: u32, filter: &str, level: u8) {
    let answers = client.exchange_subscribe(Subscribe {
        identifier: Some(identifier),
        filters: vec![(filter, qos(level).into())],
        ..Subscribe::default()
    });
    assert_eq!(answers[0].reason, qos(level).into());
}

#[test]
fn messages_cross_between_versions_at_the_lower_qos() {
    let broker = Broker::start();
    let mut subscribers = Vec::new();
    for version in VERSIONS {
        for level in 0..3 {
            let id = format!("{version:?}-{level}");
            let mut client = broker.connect(&Connect::new(version, &id));
            client.subscribe("t", level);
            subscribers.push((client, level));
        }
    }
    for version in VERSIONS {
        let mut publisher = broker.connect(&Connect::new(version, "publisher"));
        for published in 0..3 {
            let payload = [0, 0xFF, version as u8, published];
            publisher.publish("t", payload, published);
            for (client, granted) in &mut subscribers {
                let got = client.receive();
                assert_eq!(got.payload, payload);
                assert_eq!((got.qos, got.dup), (published.min(*granted), false));
            }
        }
    }
}

#[test]
fn each_subscriber_in_a_crowd_gets_a_message_on_its_own_terms() {
    let broker = Broker::start();
    let mut crowd: Vec<_> = (0..10).map(|_| subscriber(&broker, "", "t", 0)).collect();
    let [mut own, mut as_published, mut identified] = [(); 3].map(|()| broker.client(""));
    let mut options = [SubscribeOptions::from(qos(0)); 2];
    (options[0].no_local, options[1].retain_as_published) = (true, true);
    own.subscribe_with("t", options[0]);
    as_published.subscribe_with("t", options[1]);
    subscribe_as(&mut identified, 7, "t", 0);

    let mut user_property = Vec::new();
    properties::put_user_property(&mut user_property, "unit", "K");
    own.publish_with(Publish {
        retain: true,
        properties: user_property.as_slice().into(),
        ..message("t", "x", 1)
    });
    for client in &mut crowd {
        let got = client.receive();
        assert!(!got.retain && got.subscription_ids.is_empty());
        assert_eq!(got.properties, user_property);
    }
    assert!(as_published.receive().retain);
    assert_eq!(identified.receive().subscription_ids, [7]);
    own.expect_silence();
}

#[test]
fn wildcards_match_whole_levels_of_any_text() {
    let broker = Broker::start();
    let topics = [
        "a",
        "a/",
        "/a",
        "a/b",
        "a/b/c",
        "a//c",
        "a b/1.5",
        "温度/é",
        "$aws/a",
    ];
    let cases: &[(&str, &[&str])] = &[
        ("#", &topics[..8]),
        ("+", &["a"]),
        ("a/#", &["a", "a/", "a/b", "a/b/c", "a//c"]),
        ("a/+", &["a/", "a/b"]),
        ("a/+/c", &["a/b/c", "a//c"]),
        ("+/a", &["/a"]),
        ("a b/1.5", &["a b/1.5"]),
        ("温度/+", &["温度/é"]),
        ("$aws/#", &["$aws/a"]),
        ("A", &[]),
    ];
    let subscribe = |&(filter, expected)| (subscriber(&broker, "", filter, 1), filter, expected);
    let clients: Vec<_> = cases.iter().map(subscribe).collect();
    let mut publisher = broker.client("publisher");
    for topic in topics {
        publisher.publish(topic, topic, 1);
    }
    for (mut client, filter, expected) in clients {
        let received = client.drain();
        assert_eq!(texts(&received), expected, "{filter}");
        assert!(received.iter().all(|it| it.topic == it.text()));
    }
}

#[test]
fn overlapping_subscriptions_get_one_copy_with_every_identifier() {
    let broker = Broker::start();
    let mut client = broker.connect(&durable(V5, "c"));
    subscribe_as(&mut client, 1, "a/#", 0);
    subscribe_as(&mut client, 300, "a/+", 2);
    subscribe_as(&mut client, 268_435_455, "a/b", 1);
    subscribe_as(&mut client, 4, "other", 2);
    let check = |client: &mut Client| {
        let mut got = client.receive();
        got.subscription_ids.sort_unstable();
        assert_eq!(
            (got.qos, got.subscription_ids),
            (2, vec![1, 300, 268_435_455])
        );
        client.expect_silence();
    };
    let mut publisher = broker.client("publisher");
    publisher.publish("a/b", "live", 2);
    check(&mut client);
    client.disconnect();
    publisher.publish("a/b", "owed", 2);
    check(&mut resume(&broker, "c"));
}

#[test]
fn subscribing_again_replaces_the_subscription() {
    let broker = Broker::start();
    let mut client = broker.client("c");
    subscribe_as(&mut client, 7, "t", 2);
    client.subscribe("t", 1);
    client.publish("t", "once", 2);
    let got = client.receive();
    assert_eq!((got.qos, got.subscription_ids), (1, vec![]));
    client.expect_silence();

    assert_eq!(client.unsubscribe("t").reason, Reason::SUCCESS);
    assert_eq!(
        client.unsubscribe("t").reason,
        Reason::NO_SUBSCRIPTION_EXISTED
    );
    client.publish("t", "unheard", 1);
    client.expect_silence();
}

#[test]
fn a_subscription_does_not_match_what_came_before_it() {
    let broker = Broker::start();
    let mut client = broker.connect(&narrow("c", 1));
    client.subscribe("a", 1);
    let mut publisher = broker.client("publisher");
    for topic in ["a", "b", "a"] {
        publisher.publish(topic, topic, 1);
    }
    client.subscribe("b", 1);
    assert_eq!(texts(&client.drain()), ["a", "a"]);
}

#[test]
fn no_local_hides_only_a_clients_own_messages() {
    let broker = Broker::start();
    let mut client = broker.client("c");
    let options = SubscribeOptions {
        no_local: true,
        ..qos(1).into()
    };
    client.subscribe_with("t", options);
    client.publish("t", "mine", 1);
    broker.client("other").publish("t", "theirs", 1);
    assert_eq!(texts(&client.drain()), ["theirs"]);
}

#[test]
fn properties_reach_live_owed_and_retained_deliveries_unchanged() {
    let broker = Broker::start();
    let mut raw = b"\x01\x01\x03\0\x0Atext/plain".to_vec();
    properties::put_user_property(&mut raw, "z", "1");
    properties::put_response_topic(&mut raw, "answer/here");
    properties::put_correlation_data(&mut raw, &[0, 0xFF]);
    properties::put_user_property(&mut raw, "a", "");
    properties::put_user_property(&mut raw, "z", "2");

    let live = subscriber(&broker, "live", "t", 0);
    subscribe_and_leave(&broker, "away", "t", 1);
    broker.client("publisher").publish_with(Publish {
        properties: raw.as_slice().into(),
        alias: Some(1),
        retain: true,
        ..message("t", "text", 1)
    });
    for mut client in [
        live,
        resume(&broker, "away"),
        subscriber(&broker, "late", "t", 1),
    ] {
        assert_eq!(client.receive().properties, raw, "{}", client.client_id);
    }
}

#[test]
fn a_topic_alias_can_be_rebound_and_ends_with_its_connection() {
    let broker = Broker::start();
    subscribe_and_leave(&broker, "away", "#", 1);
    let aliased = |topic, alias| Publish {
        alias: Some(alias),
        ..message(topic, "", 1)
    };
    let mut publisher = broker.connect(&durable(V5, "publisher"));
    let highest = publisher.accepted.topic_alias_maximum;
    for (topic, alias) in [
        ("a", 1),
        ("b", highest),
        ("", 1),
        ("c", 1),
        ("", 1),
        ("", highest),
    ] {
        publisher.publish_with(aliased(topic, alias));
    }
    send_publish(&mut publisher, 1, false, aliased("d", highest + 1));
    publisher.expect_disconnect(Reason::TOPIC_ALIAS_INVALID);

    let mut publisher = resume(&broker, "publisher");
    send_publish(&mut publisher, 1, false, aliased("", 1));
    publisher.expect_disconnect(Reason::PROTOCOL_ERROR);

    let received = resume(&broker, "away").drain();
    let topics: Vec<_> = received.iter().map(|it| &it.topic).collect();
    assert_eq!(topics, ["a", "b", "a", "c", "c", "b"]);
}

#[test]
fn a_clients_receive_maximum_is_kept() {
    let broker = Broker::start();
    let mut client = broker.connect(&narrow("c", 2));
    client.subscribe("t", 2);
    let mut publisher = broker.client("publisher");
    publisher.publish_all("t", numbers(0..4), 2);
    let [first, second] = [(); 2].map(|()| client.receive_unacked());

    // A QoS 2 message holds its place until PUBCOMP.
    client.send_ack(AckKind::PubRec, first.packet_id);
    assert!(matches!(
        client.read(),
        Some(Reply::Ack(AckKind::PubRel, ..))
    ));
    client.send(&Packet::PingReq);
    assert_eq!(client.read(), Some(Reply::PingResp));
    client.send_ack(AckKind::PubComp, first.packet_id);
    assert_eq!(client.receive_unacked().text(), "2");

    // So does a refused one, but only until the refusal.
    client.send(&Packet::PubRec(Ack {
        packet_id: second.packet_id,
        reason: Reason::UNSPECIFIED_ERROR,
    }));
    client.expect(["3"]);
}

#[test]
fn a_message_too_large_for_one_subscriber_is_skipped_for_it_alone() {
    let broker = Broker::start();
    let mut small = broker.connect(&Connect {
        maximum_packet_size: 100,
        ..narrow("small", 1)
    });
    small.subscribe("t", 1);
    let mut large = subscriber(&broker, "large", "t", 1);
    // Eight bytes frame a QoS 1 message on this topic.
    let payloads = [bulky(0, 93), bulky(1, 92), bulky(2, 5 << 20), bulky(3, 1)];
    broker.client("publisher").publish_all("t", &payloads, 1);
    small.expect([&payloads[1], &payloads[3]]);
    large.expect(&payloads);
}

#[test]
fn an_owed_message_counts_down_and_expires() {
    let broker = Broker::start();
    subscribe_and_leave(&broker, "away", "t", 1);
    let mut publisher = broker.client("publisher");
    for (payload, expiry) in [("brief", Some(1)), ("long", Some(600)), ("lasting", None)] {
        publisher.publish_with(Publish {
            expiry,
            ..message("t", payload, 1)
        });
    }
    outlive(1);
    let received = resume(&broker, "away").expect(["long", "lasting"]);
    assert!(matches!(received[0].expiry, Some(500..600)));
    assert_eq!(received[1].expiry, None);
}

#[test]
fn acknowledgements_keep_the_order_of_publishes_even_when_some_are_refused() {
    let broker = Broker::start();
    let mut watcher = subscriber(&broker, "watcher", "$SYS/forged", 1);
    let reserved = [
        "$SYS/forged",
        "$kv/k",
        "$services/s/i",
        "$rooms/1",
        "$replay/1/t",
        "$share/g/t",
    ];
    let topics = reserved.into_iter().flat_map(|topic| ["ordinary", topic]);
    let mut publisher = broker.client("publisher");
    for level in [1, 2] {
        let answers = publisher.try_publish_all(topics.clone().map(|it| message(it, "1", level)));
        for pair in answers.chunks(2) {
            assert!(!pair[0].reason.is_failure());
            assert_eq!(pair[1].reason, Reason::NOT_AUTHORIZED);
            assert!(pair[1].why.is_some());
        }
    }
    watcher.expect_silence();

    let mut terse = broker.connect(&Connect {
        wants_problem_information: false,
        ..Connect::new(V5, "terse")
    });
    let answer = terse.try_publish(message("$SYS/forged", "", 1));
    assert_eq!((answer.reason, answer.why), (Reason::NOT_AUTHORIZED, None));
}

#[test]
fn each_publishers_order_holds_among_many() {
    const EACH: usize = 2_000;
    let broker = Broker::start();
    let mut client = subscriber(&broker, "c", "+", 1);
    thread::scope(|scope| {
        for (topic, level) in [("0", 0), ("1", 1), ("2", 2)] {
            let mut publisher = broker.client(topic);
            scope.spawn(move || publisher.publish_all(topic, numbers(0..EACH), level));
        }
        let mut next = [0; 3];
        while next != [EACH; 3] {
            let message = client.receive();
            let next = &mut next[message.topic.parse::<usize>().unwrap()];
            assert_eq!(number_in(&message), *next);
            *next += 1;
        }
    });
}
