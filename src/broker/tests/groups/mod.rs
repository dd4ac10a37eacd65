//! Standing groups: what they are owed, the order of their keys, and their dead letters.

mod dead_letters;
mod workers;

use std::sync::Arc;

use serde_json::{Value, json};

use super::client::{Got, Received, clean, message, subscription};
use super::rig::{Link, Rig};
use super::stream::cluster;
use crate::auth::{Identity, Policy};
use crate::mqtt::{Ack, AckKind, Connect, Packet, QoS, Reason, Unsubscribe};

const SHARED: &str = "$share/g/t/#";
const ACL: &str = "user admin\ntopic readwrite #\ntopic read $dead/#\nuser ann\ntopic read t/a\n\
    user bob\ntopic read t/b\nuser eve\ntopic read other";

fn user(name: &str) -> Identity {
    Identity::Certificate(name.into())
}

/// A lone broker and a cluster's node, which keep little history and none of `t/+/raw`.
fn lone_and_node() -> [Rig; 2] {
    [Rig::stopped(0), cluster(1, 0).remove(0)].map(|mut rig| {
        rig.config.history.max_size = 8 << 10;
        rig.config.history.exclude = vec!["t/+/raw".into()];
        (rig.policy, rig.identity) = (Arc::new(Policy::with_acl(ACL, &["admin"])), user("admin"));
        rig.start().unwrap();
        rig.settle();
        rig
    })
}

impl Rig {
    /// Sets the group that `SHARED` joins, and returns whether it is new.
    fn set_group(&mut self, mut fields: Value) -> bool {
        (fields["group"], fields["filter"]) = ("g".into(), "t/#".into());
        self.request("group/set", fields)["created"] == true
    }

    fn listed_groups(&mut self) -> Value {
        self.request("group/list", json!({}))["groups"].take()
    }

    fn member(&mut self, client_id: &str, receive_maximum: u16) -> Link {
        self.subscriber(
            &Connect {
                receive_maximum,
                ..clean(client_id)
            },
            SHARED,
            1,
        )
    }

    fn member_as(&mut self, name: &str) -> Link {
        let (link, _) = self.connect_as(user(name), &clean(name));
        self.subscribe(link, SHARED, 1);
        link
    }

    /// Publishes on each topic, with the topic and its place in the list as the payload.
    fn publish_on(&mut self, topics: &[&str]) {
        let payloads = Vec::from_iter((0..).zip(topics).map(|(index, it)| format!("{it} {index}")));
        self.publish_all((topics.iter().zip(&payloads)).map(|(topic, it)| message(topic, it, 1)));
    }

    fn unacknowledged(&mut self, link: Link) -> Vec<Received> {
        let messages = self.packets(link).into_iter().map(|packet| match packet {
            Got::Message(message) => message,
            other => panic!("expected a message, got {other:?}"),
        });
        messages.collect()
    }

    pub fn refuse(&mut self, link: Link, message: &Received) {
        let ack = Ack {
            packet_id: message.packet_id,
            reason: Reason::PAYLOAD_FORMAT_INVALID,
        };
        let packet = match message.qos {
            QoS::ExactlyOnce => Packet::PubRec(ack),
            _ => Packet::PubAck(ack),
        };
        self.put(link, &packet);
    }

    fn crash_and_rejoin(&mut self) {
        self.advance(200);
        self.flush();
        self.crash_for(0);
        self.advance(1000);
    }
}

/// Leaves a standing group for a fixture, with a dead letter and a message that has been sent once.
pub fn leave_group(rig: &mut Rig, name: &str) {
    let filter = format!("work/{name}");
    rig.request(
        "group/set",
        json!({"group": "g", "filter": filter, "orderBy": 2, "maxDeliveries": 9}),
    );
    let link = rig.subscriber(&clean("worker"), &format!("$share/g/{filter}"), 1);
    rig.publish_all(["refused", "unanswered"].map(|it| message(&filter, it, 1)));
    let refused = rig.unacknowledged(link).remove(0);
    rig.refuse(link, &refused);
    rig.settle();
    rig.lose(link);
}

pub fn check_group(rig: &mut Rig, name: &str) {
    let dead = rig.look(&format!("$replay/earliest/$dead/group/g/work/{name}"));
    assert_eq!(payloads_of(&dead), ["refused"], "{name}");
    let link = rig.subscriber(&clean("worker"), &format!("$share/g/work/{name}"), 1);
    let [again] = rig.messages(link).try_into().unwrap();
    assert_eq!(
        (&*again.payload, again.delivery_count),
        ("unanswered", Some(2)),
        "{name}"
    );
    rig.disconnect(link);
}

fn payloads_of(messages: &[Received]) -> Vec<&str> {
    messages.iter().map(|it| &*it.payload).collect()
}

#[test]
fn a_standing_group_is_owed_everything_with_no_member_through_retention_and_restarts() {
    for mut rig in lone_and_node() {
        rig.publish(message("t/a", "earlier", 1));
        assert!(rig.set_group(json!({"orderBy": 2})));
        rig.publish_all([
            message("t/a", "1", 1),
            message("t/a/raw", "2", 1),
            message("t/a", "3", 0),
        ]);
        (0..3).for_each(|_| rig.flood());
        rig.crash_and_rejoin();
        assert!(!rig.set_group(json!({"from": "latest", "orderBy": 2, "maxDeliveries": 5})));
        rig.crash_and_rejoin();
        let mut listed = rig.listed_groups();
        assert!(listed[0]["lag"].take().as_u64() > Some(0));
        let expected = json!([{"group": "g", "filter": "t/#", "members": 0, "pending": 3, "lag": null, "orderBy": 2, "maxDeliveries": 5}]);
        assert_eq!(listed, expected);

        let link = rig.member("a", 10);
        assert_eq!(rig.payloads(link), ["1", "2", "3"]);
        rig.disconnect(link);
        assert_eq!(rig.listed_groups()[0]["pending"], 0);
        assert_eq!(rig.core().stats().dropped.iter().sum::<u64>(), 0);
    }
}

#[test]
fn a_group_starts_where_it_is_told_and_is_sought_and_deleted_with_no_member() {
    for mut rig in lone_and_node() {
        rig.publish_on(&["t/a", "t/a", "t/a"]);
        assert!(rig.set_group(json!({"from": "last-2"})));
        assert_eq!(rig.listed_groups()[0]["pending"], 2);
        rig.request("session/seek", json!({"filter": SHARED, "from": "last-1"}));
        let link = rig.member("a", 10);
        assert_eq!(rig.payloads(link), ["t/a 2"]);

        for was_there in [true, false] {
            let reply = rig.request("group/delete", json!({"group": "g", "filter": "t/#"}));
            assert_eq!(reply["deleted"], was_there);
        }
        rig.publish_on(&["t/a"]);
        assert_eq!(rig.packets(link), []);
        rig.crash_and_rejoin();
        assert_eq!(rig.listed_groups(), json!([]));
    }
}

#[test]
fn setting_a_group_that_clients_made_keeps_what_it_is_owed() {
    for mut rig in lone_and_node() {
        let link = rig.member("a", 1);
        rig.publish_on(&["t/a", "t/a/raw", "t/a"]);
        assert_eq!(rig.listed_groups()[0]["members"], 1);
        assert!(!rig.set_group(json!({"from": "earliest", "orderBy": 1})));
        rig.lose(link);
        rig.publish_on(&["t/b"]);
        rig.crash_and_rejoin();
        let link = rig.member("a", 10);
        assert_eq!(rig.payloads(link), ["t/a 0", "t/a/raw 1", "t/a 2", "t/b 0"]);
    }
}

#[test]
fn groups_are_listed_in_pages() {
    let mut rig = Rig::new();
    for (group, filter) in [("b", "x"), ("a", "y"), ("a", "x")] {
        rig.request("group/set", json!({"group": group, "filter": filter}));
    }
    for (fields, first, more) in [
        (json!({"limit": 1}), ["a", "x"], true),
        (json!({"limit": 1, "after": "a/x"}), ["a", "y"], true),
        (json!({"after": "a"}), ["b", "x"], false),
    ] {
        let reply = rig.request("group/list", fields);
        let expected =
            json!([{"group": first[0], "filter": first[1], "members": 0, "pending": 0, "lag": 0}]);
        assert_eq!(
            (&reply["groups"], &reply["more"]),
            (&expected, &more.into())
        );
    }
}

#[test]
fn what_no_member_may_read_stays_owed_and_the_rest_goes_on() {
    for order_by in [json!(null), json!("topic")] {
        for mut rig in lone_and_node() {
            rig.publish_on(&["t/b", "t/a", "t/b", "t/a"]);
            let eve = rig.member_as("eve");
            assert_eq!(rig.listed_groups(), json!([]));
            assert!(rig.set_group(json!({"from": "earliest", "orderBy": order_by})));
            let ann = rig.member_as("ann");
            assert_eq!(rig.payloads(ann), ["t/a 1", "t/a 3"]);
            assert_eq!(rig.packets(eve), []);
            (0..3).for_each(|_| rig.flood());
            rig.crash_and_rejoin();
            let bob = rig.member_as("bob");
            assert_eq!(rig.payloads(bob), ["t/b 0", "t/b 2"]);
        }
    }
}

#[test]
fn a_message_goes_back_to_its_group_if_its_member_loses_the_right_before_it_is_sent() {
    let [mut rig, _] = lone_and_node();
    rig.set_group(json!({"orderBy": "topic"}));
    let (ann, _) = rig.connect_as(
        user("ann"),
        &Connect {
            receive_maximum: 1,
            ..clean("ann")
        },
    );
    rig.subscribe(ann, SHARED, 1);
    // While a member has room, the next messages of a key are assigned ahead.
    rig.member_as("bob");
    rig.publish_on(&["t/a", "t/a"]);
    let first = rig.unacknowledged(ann);
    let acl = ACL.replace("topic read t/a", "topic read t/c");
    rig.core()
        .set_policy(Arc::new(Policy::with_acl(&acl, &["admin"])));
    rig.put_ack(ann, AckKind::PubAck, first[0].packet_id);
    assert_eq!(rig.packets(ann), []);
    let admin = rig.member("other", 10);
    assert_eq!(rig.payloads(admin), ["t/a 1"]);
}

#[test]
fn a_stuck_member_holds_up_only_its_own_keys() {
    for mut rig in lone_and_node() {
        rig.set_group(json!({"orderBy": 2}));
        let stuck = rig.member("stuck", 1);
        rig.publish_on(&["t/a/1"]);
        assert_eq!(rig.unacknowledged(stuck).len(), 1);
        let other = rig.member("other", 5);
        let topics = ["t/a/2", "t/b/1", "t/a/raw"].repeat(50);
        rig.publish_on(&topics);
        let of_device = |device: &str| {
            let all = (0..).zip(&topics).filter(|(_, it)| it.starts_with(device));
            Vec::from_iter(all.map(|(index, it)| format!("{it} {index}")))
        };
        assert_eq!(rig.payloads(other), of_device("t/b"));

        // It may still be at work on the message after it has unsubscribed.
        let (packet_id, filters) = (1, vec![SHARED]);
        rig.put(
            stuck,
            &Packet::Unsubscribe(Unsubscribe { packet_id, filters }),
        );
        assert_eq!(rig.packets(other), []);
        rig.lose(stuck);
        assert_eq!(
            rig.payloads(other),
            [vec!["t/a/1 0".to_owned()], of_device("t/a")].concat()
        );
    }
}

#[test]
fn a_member_who_joins_late_takes_over_keys_that_have_a_backlog() {
    let mut rig = Rig::new();
    rig.set_group(json!({"orderBy": "topic"}));
    rig.publish_on(&["t/a", "t/b", "t/c", "t/d"].repeat(100));
    let links = [rig.member("first", 8), rig.member("second", 8)];
    let mut counts = [0; 2];
    while counts[0] + counts[1] < 400 {
        let before = counts;
        for (link, count) in links.into_iter().zip(&mut counts) {
            for message in rig.unacknowledged(link) {
                rig.put_ack(link, AckKind::PubAck, message.packet_id);
                *count += 1;
            }
        }
        assert_ne!(counts, before);
    }
    assert!(counts[1] >= 100, "{counts:?}");
}

#[test]
fn an_ordered_group_grants_qos_1_and_keeps_unstored_messages_of_a_key_together() {
    let mut rig = Rig::with(|config| config.history.exclude = vec!["t/#".into()]);
    rig.set_group(json!({"orderBy": "topic"}));
    let links = ["a", "b"].map(|id| rig.connect(&clean(id)));
    for link in links {
        rig.put(link, &Packet::Subscribe(subscription(SHARED, 2)));
        assert_eq!(
            rig.packets(link),
            [Got::SubAck(vec![QoS::AtLeastOnce.into()])]
        );
    }
    rig.publish_all((0..4).map(|_| message("t/a", "x", 0)));
    let counts = links.map(|link| rig.messages(link).len());
    assert!(counts.contains(&4), "{counts:?}");
    rig.publish(message("t/a", "x", 2));
    assert_eq!(
        links.map(|link| rig.messages(link)).concat()[0].qos,
        QoS::AtLeastOnce
    );
}
