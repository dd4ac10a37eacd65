//! The limits on what sessions hold, alone and on a node of a cluster.

use std::sync::Arc;

use crate::auth::{Identity, Policy};
use crate::broker::tests::client::{Got, clean, durable, message, subscription};
use crate::broker::tests::rig::{Link, Rig};
use crate::broker::tests::stream::cluster;
use crate::mqtt::{AckKind, Connect, Packet, Publish, QoS, Reason, Unsubscribe, Will};

const KIB: usize = 1024;

/// Brokers in which one session may take 32 KiB, and all of them 64 KiB.
fn small_brokers() -> [Rig; 2] {
    [Rig::stopped(0), cluster(1, 0).remove(0)].map(|mut rig| {
        rig.config.limits.max_session_size = 32 * KIB;
        rig.config.limits.max_session_memory = 64 * KIB;
        rig.start().unwrap();
        rig.settle();
        rig
    })
}

fn is_granted(rig: &mut Rig, link: Link, filter: &str) -> bool {
    rig.put(link, &Packet::Subscribe(subscription(filter, 0)));
    match &rig.packets(link)[..] {
        [Got::SubAck(reasons)] if reasons[0] == Reason::QUOTA_EXCEEDED => false,
        [Got::SubAck(reasons)] if reasons[0] == Reason::SUCCESS => true,
        other => panic!("{other:?}"),
    }
}

fn long_filter(number: usize) -> String {
    format!("{number:01000}")
}

/// Subscribes until it is refused, and returns how often it was not.
fn fill(rig: &mut Rig, link: Link) -> usize {
    (0..100)
        .take_while(|&it| is_granted(rig, link, &long_filter(it)))
        .count()
}

fn is_let_in(rig: &mut Rig, connect: &Connect<'_>) -> bool {
    let link = rig.dial(connect, Identity::Open);
    rig.advance(1000);
    match rig.take(link) {
        Some(Got::ConnAck { .. }) => true,
        Some(Got::Refused(Reason::QUOTA_EXCEEDED)) => false,
        other => panic!("{other:?}"),
    }
}

#[test]
fn large_sessions_leave_room_for_small_ones_and_an_admin_always_gets_in() {
    for mut rig in small_brokers() {
        let links = ["first", "second"].map(|id| rig.connect(&durable(id)));
        assert_eq!(links.map(|link| fill(&mut rig, link)), [13, 6]);
        assert!(
            is_granted(&mut rig, links[0], &long_filter(0)),
            "it has that one already"
        );
        assert!(!is_granted(
            &mut rig,
            links[0],
            &format!("$replay/latest/{}", long_filter(0))
        ));
        assert!(!is_let_in(&mut rig, &clean(&"i".repeat(KIB))));

        let devices = (0..100).take_while(|it| is_let_in(&mut rig, &durable(&it.to_string())));
        assert!((20..30).contains(&devices.count()));
        let admin = rig.connect(&clean("admin"));
        assert!(is_granted(&mut rig, admin, "reply"));
        rig.disconnect(admin);

        let before = rig.core().state.session_memory();
        rig.checkpoint();
        rig.crash_for(0);
        rig.settle();
        assert_eq!(rig.core().state.session_memory(), before);
        assert!(!is_let_in(&mut rig, &durable("another")));
        let link = rig.resume(&durable("first"));
        let filter = long_filter(0);
        rig.put(
            link,
            &Packet::Unsubscribe(Unsubscribe {
                packet_id: 1,
                filters: vec![&filter],
            }),
        );
        assert_eq!(rig.packets(link), [Got::UnsubAck]);
        assert!(is_let_in(&mut rig, &durable("another")));
    }
}

#[test]
fn wills_count_until_they_are_published() {
    for mut rig in small_brokers() {
        let payload = [b'w'; 5000];
        let with_will = |id| Connect {
            will: Some(Will {
                topic: "w",
                payload: &payload,
                delay: 60,
                ..Will::default()
            }),
            ..durable(id)
        };
        for id in ["a", "b", "c", "d", "e", "f", "g", "h"] {
            let link = rig.connect(&with_will(id));
            rig.lose(link);
        }
        assert!(!is_let_in(&mut rig, &with_will("z")));
        assert!(
            is_let_in(&mut rig, &with_will("a")),
            "its will takes the place of its last"
        );
        rig.advance(60_000);
        assert!(is_let_in(&mut rig, &with_will("z")));
    }
}

#[test]
fn packet_ids_that_are_never_released_count() {
    for mut rig in small_brokers() {
        let link = rig.connect(&durable("publisher"));
        fill(&mut rig, link);
        let publish = |rig: &mut Rig| {
            rig.put_publish(link, message("t", "", 2));
            matches!(
                rig.packets(link)[..],
                [Got::Ack(AckKind::PubRec, _, Reason::SUCCESS)]
            )
        };
        assert_eq!((0..300).take_while(|_| publish(&mut rig)).count(), 128);
        rig.put_ack(link, AckKind::PubRel, 1);
        assert_eq!(rig.packets(link).len(), 1);
        assert!(publish(&mut rig));
    }
}

#[test]
fn large_aliases_are_bounded_for_all_connections_together() {
    let ([mut rig, _], topic) = (small_brokers(), "t".repeat(14 * KIB));
    let alias = |rig: &mut Rig, link, topic| {
        rig.put_publish(
            link,
            Publish {
                alias: Some(1),
                ..message(topic, "", 0)
            },
        );
        rig.packets(link)
    };
    let [first, second, third] = ["1", "2", "3"].map(|id| rig.connect(&clean(id)));
    assert_eq!(alias(&mut rig, first, &topic), []);
    assert_eq!(alias(&mut rig, first, &topic), []);
    assert_eq!(
        alias(&mut rig, second, &topic),
        [Got::Disconnect(Reason::QUOTA_EXCEEDED)]
    );
    assert_eq!(alias(&mut rig, third, "small"), []);
    rig.lose(first);
    assert_eq!(alias(&mut rig, third, &topic), []);
}

#[test]
fn the_sessions_of_a_missing_user_share_its_last_rules_after_a_restart() {
    let policy = |users| {
        Policy::with_acl("pattern write #\npattern read d/%u/%c", &[]).with_passwords(users)
    };
    let mut rig = Rig::stopped(0);
    (rig.policy, rig.identity) = (Arc::new(policy(&["ann"])), Identity::Password("ann".into()));
    rig.start().unwrap();
    for id in ["a", "b"] {
        rig.subscriber(&durable(id), "#", 1);
    }
    rig.policy = Arc::new(policy(&[]));
    for _ in 0..2 {
        rig.crash_for(0);
        let state = &rig.core().state;
        let [a, b] = ["a", "b"].map(|id| state.session_of(id).unwrap().rights());
        assert!(a.may_read("d/ann/a") && !a.may_read("d/ann/b") && b.may_read("d/ann/b"));
        assert!(Arc::ptr_eq(
            a.rule_sets().unwrap()[1],
            b.rule_sets().unwrap()[1]
        ));
        rig.checkpoint();
    }
}

#[test]
fn a_long_subscribe_is_taken_in_turns_and_answered_once() {
    let mut rig = Rig::new();
    let link = rig.connect(&durable("gateway"));
    let mut filters = Vec::from_iter((0..2000).map(|number| format!("t/{number:060}")));
    filters[1] = "$request/#".into();
    let mut subscribe = subscription("", 0);
    subscribe.filters = Vec::from_iter(filters.iter().map(|it| (&**it, QoS::AtLeastOnce.into())));
    rig.put(link, &Packet::Subscribe(subscribe));
    let unwanted = Vec::from_iter(filters[1400..].iter().map(String::as_str));
    rig.put(
        link,
        &Packet::Unsubscribe(Unsubscribe {
            packet_id: 2,
            filters: unwanted,
        }),
    );
    rig.put(link, &Packet::PingReq);
    let mut counts = vec![0];
    while rig.step_connection(|_| 0) {
        counts.push(rig.core().state.subscriptions());
    }
    assert!(
        counts.windows(2).all(|it| it[0].abs_diff(it[1]) < 1100),
        "{counts:?}"
    );
    let mut reasons = vec![QoS::AtLeastOnce.into(); 2000];
    reasons[1] = Reason::NOT_AUTHORIZED;
    let mut packets = rig.packets(link);
    packets.retain(|it| *it != Got::PingResp);
    assert_eq!(packets, [Got::SubAck(reasons), Got::UnsubAck]);
    assert_eq!(rig.core().state.subscriptions(), 1399);
}
