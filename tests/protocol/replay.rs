//! Replay: every position, both spellings, and the life of a cursor.

use jiff::Timestamp;

use crate::support::mqtt::{Subscribe, properties};
use crate::*;

/// Subscribes with the `replay-from` property.
fn subscribe_from(client: &mut Client, from: &str, filter: &str) -> Answer {
    let subscribe = Subscribe {
        filters: vec![(filter, qos(1).into())],
        user_properties: vec![("replay-from", from)],
        ..Subscribe::default()
    };
    client.exchange_subscribe(subscribe).remove(0)
}

/// Checks that the client's subscription to `t` has nothing more to deliver.
#[track_caller]
fn expect_end(client: &mut Client) {
    client.publish("t", "end", 1);
    client.expect(["end"]);
    client.expect_silence();
}

fn time_of(message: &Message) -> Timestamp {
    message
        .user_property("replay-time")
        .unwrap()
        .parse()
        .unwrap()
}

/// Publishes 0 to 5 on `t`, among other topics, with a second between 2 and 3.
fn write_history(broker: &Broker) -> Vec<Message> {
    let mut client = subscriber(broker, "writer", "$replay/latest/t", 1);
    for number in numbers(0..6) {
        if number == "3" {
            outlive(1);
        }
        client.publish("t", number, 1);
        client.publish("other", "noise", 1);
    }
    client.expect(numbers(0..6))
}

fn check_every_position(broker: &Broker, history: &[Message]) {
    let offset = |index: usize| history[index].offset();
    let pause = time_of(&history[2]) + Duration::from_millis(1);
    let positions = [
        ("earliest".into(), 0),
        ("latest".into(), 6),
        ("0".into(), 0),
        (offset(4).to_string(), 4),
        ((offset(1) + 1).to_string(), 2),
        (time_of(&history[3]).to_string(), 3),
        (pause.to_string(), 3),
        ("2001-01-01T00:00:00Z".into(), 0),
        ("1d".into(), 0),
        ("15m".into(), 0),
        ("0s".into(), 6),
        ("last-2".into(), 4),
        ("last-1000".into(), 0),
    ];
    let mut readers = Vec::new();
    for (from, first) in &positions {
        let mut by_property = broker.client(&format!("property {from}"));
        assert_eq!(
            subscribe_from(&mut by_property, from, "t").reason,
            qos(1).into()
        );
        readers.push((by_property, first));
        for version in VERSIONS {
            let mut by_filter =
                broker.connect(&Connect::new(version, &format!("{version:?} {from}")));
            by_filter.subscribe(&format!("$replay/{from}/t"), 1);
            readers.push((by_filter, first));
        }
    }
    broker.client("writer").publish("t", "6", 1);
    for (mut reader, &first) in readers {
        let received: Vec<_> = (first..7).map(|_| reader.receive()).collect();
        assert_eq!(
            texts(&received),
            Vec::from_iter(numbers(first..7)),
            "{}",
            reader.client_id
        );
        if reader.version == V5 {
            for (again, original) in received.iter().zip(&history[first..]) {
                assert_eq!(
                    again.properties, original.properties,
                    "{}",
                    reader.client_id
                );
            }
        }
    }
}

#[test]
fn every_position_works_in_both_spellings() {
    let broker = Broker::start();
    check_every_position(&broker, &write_history(&broker));
}

#[test]
fn every_position_works_after_a_crash() {
    let mut broker = Broker::start();
    let history = write_history(&broker);
    broker.restart();
    check_every_position(&broker, &history);
}

#[test]
fn deliveries_end_with_their_offset_and_time() {
    let broker = Broker::start();
    let mut plain = subscriber(&broker, "plain", "a/+", 1);
    let mut own = Vec::new();
    properties::put_user_property(&mut own, "unit", "C");
    let before = Timestamp::now() - Duration::from_secs(60);
    plain.publish_with(Publish {
        properties: own.as_slice().into(),
        ..message("a/b", "21", 1)
    });
    assert_eq!(plain.receive().properties, own);

    let replayed = subscriber(&broker, "c", "$replay/earliest/a/+", 1).receive();
    assert_eq!(replayed.topic, "a/b");
    let [("unit", "C"), ("replay-offset", _), ("replay-time", time)] =
        replayed.user_properties()[..]
    else {
        panic!("{replayed:?}");
    };
    assert_eq!(time, format!("{:.3}", time_of(&replayed)));
    assert!((before..before + Duration::from_secs(180)).contains(&time_of(&replayed)));
}

#[test]
fn history_joins_live_traffic_with_no_gap_and_no_repeat() {
    // More than the broker keeps in memory, so readers start on the disk.
    const OLD: usize = 6_000;
    const ALL: usize = 9_000;
    let payloads = |range: Range<usize>| range.map(|number| bulky(number, 2_000));
    let broker = Broker::start();
    let mut publisher = broker.client("publisher");
    publisher.publish_all("t", payloads(0..OLD), 1);
    thread::scope(|scope| {
        for level in [0, 1] {
            let mut reader = subscriber(&broker, "", "$replay/earliest/t", level);
            scope.spawn(move || {
                let mut last_offset = 0;
                for number in 0..ALL {
                    let message = reader.receive();
                    assert_eq!(number_in(&message), number);
                    assert!(message.offset() > last_offset && !message.follows_gap());
                    last_offset = message.offset();
                }
                reader.expect_silence();
            });
        }
        for start in (OLD..ALL).step_by(30) {
            publisher.publish_all("t", payloads(start..start + 30), 1);
        }
    });
}

#[test]
fn replay_adds_no_retained_message_leaves_out_expired_ones_and_lowers_qos() {
    let broker = Broker::start();
    let mut client = broker.client("c");
    client.retain("t", "retained");
    client.publish_with(Publish {
        expiry: Some(1),
        ..message("t", "expired", 1)
    });
    for level in 0..3 {
        client.publish("t", level.to_string(), level);
    }
    outlive(1);
    for granted in 0..3 {
        let mut reader = subscriber(&broker, "reader", "$replay/earliest/t", granted);
        let received = reader.expect(["retained", "0", "1", "2"]);
        let levels: Vec<_> = received.iter().map(|it| it.qos).collect();
        assert_eq!(levels, [1, 0, 1, 2].map(|level: u8| level.min(granted)));
        assert!(!received[0].retain);
        reader.expect_silence();
    }
    client.subscribe("$replay/latest/t", 1);
    expect_end(&mut client);
}

#[test]
fn each_replay_subscription_gets_its_own_copy() {
    let broker = Broker::start();
    let mut client = broker.client("c");
    for (id, filter) in [
        (1, "$replay/latest/a/+"),
        (2, "$replay/latest/a/#"),
        (3, "a/b"),
    ] {
        client.exchange_subscribe(Subscribe {
            identifier: Some(id),
            filters: vec![(filter, qos(1).into())],
            ..Subscribe::default()
        });
    }
    client.publish("a/b", "x", 1);
    let received = client.expect(["x"; 3]).into_iter();
    let mut ids: Vec<_> = received.map(|it| it.subscription_ids).collect();
    ids.sort();
    assert_eq!(ids, [[1], [2], [3]]);
    client.expect_silence();
}

#[test]
fn subscribing_again_keeps_the_cursor_unless_the_position_differs() {
    let broker = Broker::start();
    let mut client = broker.client("c");
    client.retain("t", "0");
    client.publish_all("t", numbers(1..3), 1);
    client.subscribe("$replay/earliest/t", 1);
    client.expect(numbers(0..3));

    client.subscribe("$replay/earliest/t", 1);
    subscribe_from(&mut client, "earliest", "t");
    client.subscribe("t", 1);
    client.publish("t", "3", 1);
    assert!(client.expect(["3"])[0].offset() > 0);
    client.expect_silence();

    client.subscribe("$replay/last-2/t", 1);
    client.expect(["2", "3"]);
    expect_end(&mut client);
}

#[test]
fn unsubscribe_takes_either_spelling() {
    let broker = Broker::start();
    let mut client = broker.client("c");
    for spelling in ["t", "$replay/latest/t", "$replay/earliest/t"] {
        client.subscribe("$replay/latest/t", 1);
        assert_eq!(
            client.unsubscribe(spelling).reason,
            Reason::SUCCESS,
            "{spelling}"
        );
        client.publish("t", "unheard", 1);
        client.expect_silence();
    }
}

/// As `mosquitto_sub -c` does.
#[test]
fn a_durable_session_that_resubscribes_goes_on_where_it_stopped() {
    for level in [0, 1] {
        let mut broker = Broker::start();
        for round in 0..4 {
            let batch = round * 10..round * 10 + 10;
            broker
                .client("publisher")
                .publish_all("t", numbers(batch.clone()), 0);
            if round == 2 {
                broker.stop();
                broker.restart();
            }
            let mut client = broker.connect(&durable(V311, "c"));
            client.subscribe("$replay/earliest/t", level);
            client.expect(numbers(batch));
            client.disconnect();
        }
    }
}

#[test]
fn a_cursor_waits_at_the_first_unacknowledged_message() {
    let mut broker = Broker::start();
    let mut client = broker.connect(&narrow("c", 5));
    client.subscribe("$replay/latest/t", 1);
    broker
        .client("publisher")
        .publish_all("t", numbers(0..50), 1);
    client.expect(numbers(0..20));
    client.disconnect();

    let mut client = broker.connect(&narrow("c", 5));
    client.expect(numbers(20..30));
    broker.restart();
    let mut client = resume(&broker, "c");
    let first = number_in(&client.receive());
    assert!(first <= 30, "{first}");
    client.expect(numbers(first + 1..50));
    expect_end(&mut client);
}

/// For libraries that route by filter text and have no MQTT 5.
#[test]
fn seek_then_a_plain_subscription_replays() {
    let broker = Broker::start();
    let mut client = broker.connect(&Connect::new(V311, "paho"));
    client.retain("t", "0");
    client.publish_all("t", numbers(1..3), 1);
    let reply = client.request("session/seek", json!({"filter": "t", "from": "last-2"}));
    assert_eq!(reply["ok"], true);
    client.subscribe("t", 1);
    client.expect(["1", "2"]);
    expect_end(&mut client);
}

#[test]
fn only_topics_in_history_are_replayed() {
    let broker = Broker::with_config("[history]\ntopics = [\"a/#\"]\nexclude = [\"a/secret/#\"]");
    subscribe_and_leave(&broker, "owed", "#", 1);
    let mut client = broker.client("c");
    let publish_each = |client: &mut Client| {
        for topic in ["b", "a/secret/1", "a/1"] {
            client.publish(topic, topic, 1);
        }
    };
    publish_each(&mut client);
    client.subscribe("$replay/earliest/#", 1);
    publish_each(&mut client);
    client.expect(["a/1", "a/1"]);

    for filter in ["b", "a/secret/+", "$SYS/#"] {
        let answer = client.try_subscribe(&format!("$replay/earliest/{filter}"), 1);
        assert_eq!(answer.reason, Reason::TOPIC_FILTER_INVALID, "{filter}");
    }
    assert_eq!(resume(&broker, "owed").drain().len(), 6);
}

#[test]
fn a_bad_position_fails_in_suback_and_changes_nothing() {
    let broker = Broker::start();
    let mut client = subscriber(&broker, "c", "$replay/latest/t", 1);
    let mut older = broker.connect(&Connect::new(V311, "older"));
    let next = history(&broker, "next");
    older.subscribe(&format!("$replay/{next}/t"), 1);

    let beyond = (next + 1).to_string();
    for from in [
        "",
        "yesterday",
        "-1",
        "last-",
        "5y",
        "2026-13-01T00:00:00Z",
        "99999999999999999999",
        &beyond,
    ] {
        let filter = format!("$replay/{from}/t");
        for answer in [
            client.try_subscribe(&filter, 1),
            subscribe_from(&mut client, from, "t"),
        ] {
            assert_eq!(answer.reason, Reason::TOPIC_FILTER_INVALID, "{from}");
            assert!(answer.why.is_some(), "{from}");
        }
        assert_eq!(older.try_subscribe(&filter, 1).reason, Reason(0x80));
    }
    for filter in [
        "$replay/earliest",
        "$replay/earliest/",
        "$replay/+/t",
        "$replay/#",
    ] {
        assert_eq!(
            client.try_subscribe(filter, 1).reason,
            Reason::TOPIC_FILTER_INVALID,
            "{filter}"
        );
    }
    expect_end(&mut client);
    older.expect(["end"]);
}
