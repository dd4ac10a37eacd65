//! Subscribers that are behind: turns, memory, retention and restarts.

use std::sync::Arc;

use serde_json::json;

use super::client::{Got, clean, durable, message, qos, retained, subscription};
use super::rig::Rig;
use crate::auth::{Identity, Policy};
use crate::mqtt::{AckKind, Connect, Packet, Publish, Subscribe};

fn one_at_a_time(connect: Connect<'_>) -> Connect<'_> {
    Connect {
        receive_maximum: 1,
        ..connect
    }
}

impl Rig {
    fn with_short_history() -> Self {
        Self::with(|config| config.history.max_size = 8 << 10)
    }

    fn pages(&mut self) -> usize {
        self.core().delivery.count_pages()
    }

    /// Publishes enough on another topic for retention to remove all that came before.
    pub fn flood(&mut self) {
        let filler = "x".repeat(1000);
        self.publish_all((0..20).map(|_| message("flood", &filler, 1)));
        self.flush();
        self.checkpoint();
    }
}

#[test]
fn retention_takes_nothing_from_under_a_durable_replay() {
    let mut rig = Rig::with_short_history();
    let large = "x".repeat(1000);
    rig.publish_all((0..3).map(|_| message("t", &large, 1)));
    let reader = one_at_a_time(durable("a"));
    let link = rig.subscriber(&reader, "$replay/earliest/t", 1);
    rig.flood();
    rig.put_ack(link, AckKind::PubAck, 1);
    rig.publish(message("t", "4", 1));
    rig.checkpoint();
    rig.crash_for(0);
    let link = rig.resume(&reader);
    let messages = rig.messages(link);
    let seen = messages.iter().map(|it| (it.offset.unwrap(), it.after_gap));
    assert!(
        seen.eq([(2, false), (3, false), (24, false)]),
        "{messages:?}"
    );
    assert_eq!(rig.core().stats().dropped.iter().sum::<u64>(), 0);
}

#[test]
fn a_gap_is_not_shown_before_the_trimming_is_on_disk() {
    let mut rig = Rig::with_short_history();
    let filler = "x".repeat(1000);
    rig.publish_all((0..20).map(|_| message("t", &filler, 1)));
    let link = rig.connect(&clean("a"));
    rig.holds_syncs = true;
    rig.begin_checkpoint();
    rig.subscribe(link, "$replay/1/t", 1);
    assert_eq!(rig.packets(link), []);
    rig.holds_syncs = false;
    assert!(rig.messages(link)[0].after_gap);
}

#[test]
fn a_gap_is_told_by_the_next_message_if_the_one_that_told_it_is_erased() {
    let mut rig = Rig::with_short_history();
    rig.publish(message("t/lost", "", 1));
    rig.flood();
    rig.publish_all([message("t/secret", "", 1), message("t/next", "", 1)]);
    let link = rig.subscriber(&one_at_a_time(durable("a")), "$replay/1/t/#", 1);
    assert!(matches!(&rig.packets(link)[..], [Got::Message(it)] if it.after_gap));
    rig.lose(link);
    rig.request("history/erase", json!({"filter": "t/secret"}));
    let link = rig.resume(&durable("a"));
    let next = &rig.messages(link)[0];
    assert_eq!((next.topic.as_str(), next.after_gap), ("t/next", true));
}

#[test]
fn a_gap_is_shown_again_to_the_member_who_takes_the_message_over() {
    let mut rig = Rig::with_short_history();
    let filter = "$share/g/$replay/1/t";
    rig.publish(message("t", "removed", 1));
    rig.flood();
    rig.publish_all(["1", "2"].map(|payload| message("t", payload, 1)));
    let first = rig.subscriber(&durable("first"), filter, 1);
    rig.lose(first);
    rig.crash_for(0);
    let second = rig.subscriber(&clean("second"), filter, 1);
    let gaps = rig.messages(second).into_iter().map(|it| it.after_gap);
    assert!(gaps.eq([true, false]));
}

#[test]
fn a_feed_whose_members_are_all_away_holds_no_messages_in_memory() {
    for filter in ["$replay/latest/t", "$share/g/t"] {
        let mut rig = Rig::new();
        let reader = one_at_a_time(durable("a"));
        let link = rig.subscriber(&reader, filter, 2);
        rig.publish_all(["1", "2", "3"].map(|payload| message("t", payload, 2)));
        assert_eq!(rig.pages(), 1, "{filter}");
        rig.lose(link);
        assert_eq!(rig.pages(), 0, "{filter}");
        let link = rig.resume(&reader);
        assert_eq!(rig.payloads(link), ["1", "2", "3"]);
    }
}

#[test]
fn a_stuck_session_with_many_replays_holds_few_pages_and_misses_nothing() {
    let mut rig = Rig::new();
    let topics: Vec<_> = (0..100).map(|number| number.to_string()).collect();
    rig.publish_all(
        topics
            .iter()
            .flat_map(|it| [message(it, "1", 1), message(it, "2", 1)]),
    );
    rig.crash_for(0);
    let link = rig.connect(&one_at_a_time(clean("a")));
    let filters: Vec<_> = topics.iter().map(|it| format!("$replay/1/{it}")).collect();
    let subscribe = Subscribe {
        filters: filters
            .iter()
            .map(|it| (it.as_str(), qos(1).into()))
            .collect(),
        ..subscription("", 1)
    };
    rig.put(link, &Packet::Subscribe(subscribe));
    rig.settle();
    assert!(matches!(rig.take(link), Some(Got::SubAck(_))));
    assert_eq!(rig.pages(), 16);
    assert_eq!(rig.messages(link).len(), 200);
}

#[test]
fn a_replay_that_is_far_behind_does_not_starve_the_sessions_others() {
    let mut rig = Rig::new();
    rig.publish_all((0..20).map(|_| message("long", "long", 1)));
    rig.publish(message("short", "short", 1));
    let link = rig.subscriber(&one_at_a_time(clean("a")), "$replay/earliest/long", 1);
    let Some(Got::Message(first)) = rig.take(link) else {
        panic!("expected a message");
    };
    rig.subscribe(link, "$replay/earliest/short", 1);
    rig.put_ack(link, AckKind::PubAck, first.packet_id);
    assert!(rig.payloads(link)[..2].contains(&"short".into()));
}

#[test]
fn a_member_who_stops_reading_in_its_turn_does_not_stall_the_group() {
    let mut rig = Rig::stopped(0);
    let acl = "user a\ntopic read t/a\nuser b\ntopic read t/b";
    rig.policy = Arc::new(Policy::with_acl(acl, &["admin"]));
    rig.start().unwrap();
    let connect = |rig: &mut Rig, user: &str| {
        (rig.connect_as(Identity::Certificate(user.into()), &durable(user))).0
    };
    let [a, b, admin] = ["a", "b", "admin"].map(|user| connect(&mut rig, user));
    for member in [a, b] {
        rig.subscribe(member, "$share/g/$replay/latest/t/#", 0);
    }
    rig.disconnect(a);
    rig.put_publish(admin, message("t/a", "for a", 0));
    for _ in 0..5000 {
        rig.put_publish(admin, message("t/nobody", "", 0));
    }
    rig.put_publish(admin, message("t/b", "for b", 1));
    assert_eq!(rig.payloads(b), ["for b"]);

    let a = rig.dial(&durable("a"), Identity::Certificate("a".into()));
    rig.socket(a).capacity = 0;
    rig.put_publish(admin, message("t/a", "for a", 0));
    rig.put_publish(admin, message("t/b", "more", 1));
    assert_eq!(rig.payloads(b), ["more"]);
}

#[test]
fn a_retained_message_in_flight_is_sent_again_after_a_restart() {
    let mut rig = Rig::new();
    rig.publish(retained("t", "x", 1));
    rig.request("kv/set", json!({"key": "k", "value": 1}));
    for filter in ["t", "$kv/#"] {
        let link = rig.subscriber(&durable(filter), filter, 1);
        let [Got::Message(sent)] = &rig.packets(link)[..] else {
            panic!("expected one message");
        };
        rig.checkpoint();
        rig.crash_for(0);
        let link = rig.resume(&durable(filter));
        assert_eq!(rig.payloads(link), [sent.payload.as_str()]);
    }
}

#[test]
fn a_retained_message_in_flight_is_not_mistaken_for_a_later_one() {
    let mut rig = Rig::new();
    let publisher = rig.connect(&durable("p"));
    rig.put_publish(publisher, retained("t", "old", 2));
    rig.settle();
    rig.subscriber(&durable("a"), "t", 2);
    rig.put_publish(publisher, retained("t", "", 0));
    rig.settle();
    rig.checkpoint();
    rig.crash_for(0);
    rig.publish(retained("t", "new", 2));
    rig.checkpoint();
    rig.crash_for(0);
    let link = rig.resume(&durable("a"));
    assert_eq!(rig.payloads(link), ["new"]);
}

#[test]
fn a_read_that_returns_after_the_cursor_has_moved_is_discarded() {
    let mut rig = Rig::new();
    rig.publish_all(["1", "2", "3"].map(|payload| message("t", payload, 1)));
    rig.crash_for(0);
    rig.holds_reads = true;
    let link = rig.subscriber(&clean("a"), "$replay/1/t", 1);
    rig.holds_reads = false;
    assert!(rig.step_reader() && rig.step_reader());
    rig.subscribe(link, "$replay/3/t", 1);
    assert_eq!(rig.payloads(link), ["3"]);
}

#[test]
fn a_subscription_that_a_seek_makes_waits_a_second_for_its_subscribe() {
    for subscribes in [true, false] {
        let mut rig = Rig::new();
        rig.publish(message("t", "old", 1));
        let link = rig.connect(&clean("seeker"));
        let seek = r#"{"filter":"t","from":"earliest"}"#;
        rig.put_publish(link, message("$request/session/seek", seek, 0));
        rig.publish(message("t", "new", 1));
        rig.advance(900);
        assert!(rig.payloads(link).is_empty());
        match subscribes {
            true => rig.subscribe(link, "t", 1),
            false => rig.advance(100),
        }
        assert_eq!(rig.payloads(link), ["old", "new"]);
    }
}

#[test]
fn what_a_full_backlog_dropped_stays_dropped_after_a_crash() {
    for filter in ["t", "$share/g/t"] {
        let mut rig = Rig::with(|config| config.sessions.max_backlog = Some(3));
        let link = rig.subscriber(&durable("away"), filter, 1);
        rig.disconnect(link);
        let publisher = rig.connect(&clean("publisher"));
        for payload in ["1", "2", "3", "4", "5", "6"] {
            rig.put_publish(publisher, message("t", payload, 1));
            assert_eq!(rig.packets(publisher).len(), 1);
        }
        rig.crash_for(0);
        let link = rig.resume(&durable("away"));
        assert_eq!(rig.payloads(link), ["4", "5", "6"], "{filter}");
    }
}

#[test]
fn deliveries_that_a_crash_repeats_push_nothing_out_of_a_backlog() {
    let mut rig = Rig::with(|config| config.sessions.max_backlog = Some(2));
    let link = rig.subscriber(&durable("quick"), "t", 1);
    let publisher = rig.connect(&clean("publisher"));
    let publish = |rig: &mut Rig, payloads: [&str; 2]| {
        for payload in payloads {
            rig.put_publish(publisher, message("t", payload, 1));
        }
        assert_eq!(rig.packets(publisher).len(), 2);
    };
    publish(&mut rig, ["1", "2"]);
    rig.checkpoint();
    assert_eq!(rig.payloads(link), ["1", "2"]);
    publish(&mut rig, ["3", "4"]);
    rig.crash_for(0);
    let link = rig.resume(&durable("quick"));
    assert_eq!(rig.payloads(link), ["1", "2", "3", "4"]);
}

#[test]
fn the_last_messages_are_the_last_that_the_reader_can_be_given() {
    let mut rig = Rig::stopped(0);
    rig.policy = Arc::new(Policy::with_acl(
        "topic readwrite #\nuser ann\ntopic read open/#\ntopic reply",
        &[],
    ));
    rig.start().unwrap();
    let fleeting = Publish {
        expiry: Some(1),
        ..message("open/a", "expired", 1)
    };
    let (publisher, _) = rig.connect_as(Identity::Anonymous, &clean("publisher"));
    for payload in ["1", "2", "3"] {
        rig.put_publish(publisher, message("open/a", payload, 1));
        rig.put_publish(publisher, message("closed/a", "hidden", 1));
    }
    rig.put_publish(publisher, fleeting);
    rig.settle();
    rig.advance(2000);

    let (ann, _) = rig.connect_as(Identity::Certificate("ann".into()), &clean("ann"));
    for filter in ["$replay/last-2/+/a", "$share/g/$replay/last-2/+/a"] {
        rig.subscribe(ann, filter, 1);
        assert_eq!(rig.payloads(ann), ["2", "3"], "{filter}");
    }
    rig.subscribe(ann, "reply", 0);
    let read = json!({"filter": "+/a", "from": "last-2", "replyTo": "reply"}).to_string();
    rig.put_publish(ann, message("$request/history/read", &read, 0));
    let reply: serde_json::Value = serde_json::from_str(&rig.payloads(ann).concat()).unwrap();
    let messages = reply["messages"].as_array().unwrap();
    let payloads: Vec<_> = messages.iter().map(|it| &it["payload"]).collect();
    assert_eq!(payloads, ["2", "3"]);
}
