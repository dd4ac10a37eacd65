//! Shared subscriptions, and consumer groups on history. Most rules hold for both.

use crate::*;

const BOTH_KINDS: [&str; 2] = ["$share/g/t", "$share/g/$replay/latest/t"];

#[track_caller]
fn member(broker: &Broker, client_id: &str, window: u16, filter: &str) -> Client {
    let mut client = broker.connect(&narrow(client_id, window));
    client.subscribe(filter, 1);
    client
}

/// Takes messages from the members in turn until `count` have come, and returns each one's.
#[track_caller]
fn collect<const N: usize>(mut members: [&mut Client; N], count: usize) -> [Vec<usize>; N] {
    let mut shares = [const { Vec::new() }; N];
    eventually("the group has every message", || {
        for (member, share) in members.iter_mut().zip(&mut shares) {
            share.extend(member.drain().iter().map(number_in));
        }
        (shares.iter().map(Vec::len).sum::<usize>() >= count).then_some(())
    });
    shares
}

#[test]
fn each_message_goes_to_one_member_of_every_group() {
    for filter in BOTH_KINDS {
        let broker = Broker::start();
        let mut a = member(&broker, "a", 20, filter);
        let mut b = member(&broker, "b", 20, filter);
        let other_group = subscriber(&broker, "c", &filter.replace("/g/", "/h/"), 1);
        let other_filter = subscriber(&broker, "d", &filter.replace("/t", "/+"), 1);
        let plain = subscriber(&broker, "e", "t", 1);
        broker
            .client("publisher")
            .publish_all("t", numbers(0..100), 1);

        let shares = collect([&mut a, &mut b], 100);
        assert!(
            shares.iter().all(|it| !it.is_empty() && it.is_sorted()),
            "{shares:?}"
        );
        let mut all = shares.concat();
        all.sort_unstable();
        assert_eq!(all, Vec::from_iter(0..100));
        for mut client in [other_group, other_filter, plain] {
            client.expect(numbers(0..100));
        }
    }
}

#[test]
fn the_backlog_belongs_to_the_group_and_survives_a_crash() {
    for filter in BOTH_KINDS {
        let mut broker = Broker::start();
        for id in ["a", "b"] {
            subscribe_and_leave(&broker, id, filter, 1);
        }
        broker
            .client("publisher")
            .publish_all("t", numbers(0..50), 1);
        broker.restart();
        broker
            .client("publisher")
            .publish_all("t", numbers(50..100), 1);

        let mut b = resume(&broker, "b");
        b.expect(numbers(0..100));
        b.disconnect();
        let mut a = resume(&broker, "a");
        a.publish("t", "next", 1);
        a.expect(["next"]);
    }
}

#[test]
fn a_stuck_member_holds_only_what_it_has_in_flight_until_it_leaves() {
    for filter in BOTH_KINDS {
        let broker = Broker::start();
        let mut stuck = member(&broker, "stuck", 2, filter);
        let mut publisher = broker.client("publisher");
        publisher.publish_all("t", numbers(0..5), 1);
        for number in 0..2 {
            assert_eq!(number_in(&stuck.receive_unacked()), number);
        }
        let mut working = member(&broker, "working", 10, filter);
        publisher.publish_all("t", numbers(5..100), 1);
        working.expect(numbers(2..100));

        drop(stuck);
        working.expect(["0", "1"]);
        working.disconnect();
        let mut stuck = resume(&broker, "stuck");
        publisher.publish("t", "next", 1);
        stuck.expect(["next"]);
    }
}

#[test]
fn a_qos_2_message_stays_with_the_member_that_it_was_sent_to() {
    for filter in BOTH_KINDS {
        let broker = Broker::start();
        let mut first = broker.connect(&durable(V5, "first"));
        first.subscribe(filter, 2);
        let mut publisher = broker.client("publisher");
        publisher.publish("t", "once", 2);
        let sent = first.receive_unacked();
        let mut second = subscriber(&broker, "second", filter, 2);
        first.disconnect();
        publisher.publish("t", "next", 2);
        second.expect(["next"]);
        assert_eq!(
            resume(&broker, "first").receive(),
            Message { dup: true, ..sent }
        );
    }
}

#[test]
fn a_group_gets_no_retained_message_and_ends_with_its_last_member() {
    for filter in BOTH_KINDS {
        let broker = Broker::start();
        let mut publisher = broker.client("publisher");
        publisher.retain("t", "retained");
        subscribe_and_leave(&broker, "away", filter, 1);
        let mut client = subscriber(&broker, "c", filter, 0);
        publisher.publish("t", "first", 1);
        assert_eq!(client.expect(["first"])[0].qos, 0);
        assert_eq!(client.unsubscribe(filter).reason, Reason::SUCCESS);

        publisher.publish("t", "owed to the old group", 1);
        let _ends_the_session = broker.client("away");
        client.subscribe(filter, 1);
        publisher.publish("t", "second", 1);
        client.expect(["second"]);
    }
}

#[test]
fn only_the_first_members_position_counts() {
    let mut broker = Broker::start();
    broker
        .client("publisher")
        .publish_all("t", numbers(0..10), 0);
    let mut first = member(&broker, "first", 1, "$share/g/$replay/last-6/t");
    assert!(first.expect(numbers(4..7))[0].offset() > 0);
    first.disconnect();
    broker.stop();
    broker.restart();

    let mut second = subscriber(&broker, "second", "$share/g/$replay/earliest/t", 1);
    second.publish("t", "10", 1);
    // What was sent at QoS 0 counts as read, so the first member may have taken all ten.
    let resumed = number_in(&second.receive());
    assert!(resumed >= 7, "{resumed}");
    second.expect(numbers(resumed + 1..11));
}

#[test]
fn a_malformed_share_is_refused() {
    let broker = Broker::start();
    let mut client = broker.client("c");
    for filter in [
        "$share/g",
        "$share/g/",
        "$share//t",
        "$share/+/t",
        "$share/#",
        "$share/g/$replay/soon/t",
    ] {
        assert_eq!(
            client.try_subscribe(filter, 1).reason,
            Reason::TOPIC_FILTER_INVALID,
            "{filter}"
        );
    }
}
