//! When a message becomes a dead letter, and what becomes of that.

use std::collections::BTreeSet;
use std::time::Duration;

use serde_json::json;

use super::super::client::retained;
use super::super::plain::secrets_in;
use super::*;
use crate::broker::state::{Command, DeadSource};
use crate::config::HistoryRule;
use crate::log::Trim;

const DEAD: &str = "$replay/earliest/$dead/#";

impl Rig {
    /// Publishes a message, and has a member refuse it.
    fn make_dead_letter(&mut self, topic: &str, payload: &str) {
        let link = self.member("refuser", 1);
        self.publish(message(topic, payload, 1));
        let message = self.unacknowledged(link).remove(0);
        self.refuse(link, &message);
        self.disconnect(link);
    }

    fn count_dead_letters(&mut self) -> u64 {
        self.core().stats().dead_letters[DeadSource::Group as usize]
    }
}

#[test]
fn a_poison_message_costs_only_its_own_deliveries_and_a_restart_costs_none() {
    for mut rig in lone_and_node() {
        rig.set_group(json!({"orderBy": "topic", "maxDeliveries": 3}));
        rig.publish_on(&["t/a", "t/a", "t/a"]);
        let link = rig.member("worker", 10);
        let first = rig.unacknowledged(link);
        assert!(first.len() == 3 && first.iter().all(|it| it.delivery_count.is_none()));
        rig.lose(link);

        let link = rig.member("worker", 10);
        let alone = |rig: &mut Rig, link| {
            let [message] = rig.unacknowledged(link).try_into().unwrap();
            (message.payload, message.delivery_count, message.packet_id)
        };
        let (payload, count, packet_id) = alone(&mut rig, link);
        assert_eq!((&*payload, count), ("t/a 0", Some(2)));
        rig.put_ack(link, AckKind::PubAck, packet_id);
        assert_eq!(alone(&mut rig, link).1, Some(2));
        rig.lose(link);
        for is_crash in [true, false, true] {
            let link = rig.member("worker", 10);
            let (payload, count, _) = alone(&mut rig, link);
            assert_eq!((&*payload, count), ("t/a 1", Some(3)));
            if is_crash {
                rig.crash_and_rejoin();
            } else {
                rig.stop();
                rig.start().unwrap();
                rig.advance(1000);
            }
        }
        let link = rig.member("worker", 10);
        rig.lose(link);

        let [dead] = rig.look(DEAD).try_into().unwrap();
        assert_eq!(
            (&*dead.topic, &*dead.payload),
            ("$dead/group/g/t/a", "t/a 1")
        );
        let reason = "not acknowledged in 3 deliveries".to_owned();
        assert_eq!(dead.dead, Some((reason, first[1].offset.unwrap())));
        assert_eq!(rig.count_dead_letters(), 1);
        let link = rig.member("worker", 10);
        let [last] = rig.messages(link).try_into().unwrap();
        assert_eq!((&*last.payload, last.delivery_count), ("t/a 2", Some(2)));
    }
}

#[test]
fn a_members_other_subscriptions_go_on_while_a_message_is_sent_alone() {
    let mut rig = Rig::new();
    rig.set_group(json!({}));
    rig.publish_on(&["t/a", "t/b"]);
    let link = rig.member("worker", 10);
    rig.lose(link);
    let link = rig.member("worker", 10);
    assert_eq!(payloads_of(&rig.unacknowledged(link)), ["t/a 0"]);
    rig.subscribe(link, "answer", 1);
    rig.publish_on(&["answer"]);
    assert_eq!(payloads_of(&rig.unacknowledged(link)), ["answer 0"]);
}

#[test]
fn what_a_member_refuses_or_cannot_take_is_a_dead_letter_only_in_a_standing_group() {
    for level in [1, 2] {
        for mut rig in lone_and_node() {
            let small = Connect {
                maximum_packet_size: 200,
                ..clean("worker")
            };
            let link = rig.subscriber(&small, SHARED, level);
            for (is_standing, expected) in [(false, 0), (true, 2)] {
                if is_standing {
                    rig.set_group(json!({}));
                }
                rig.publish_all([
                    message("t/a/raw", "bad", 2),
                    message("t/b", &"x".repeat(300), 1),
                ]);
                let [message] = rig.unacknowledged(link).try_into().unwrap();
                rig.refuse(link, &message);
                assert_eq!(rig.packets(link), []);
                assert_eq!(rig.count_dead_letters(), expected);
            }
            let reasons = Vec::from_iter(rig.look(DEAD).into_iter().map(|it| it.dead.unwrap().0));
            assert!(
                reasons[0].contains("0x95") && reasons[1].contains("0x99"),
                "{reasons:?}"
            );
            assert_eq!(rig.listed_groups()[0]["pending"], 0);
        }
    }
}

#[test]
fn a_dead_letter_that_fails_again_is_only_counted() {
    let mut rig = Rig::new();
    rig.set_group(json!({}));
    rig.request("group/set", json!({"group": "again", "filter": "$dead/#"}));
    rig.make_dead_letter("t/a", "bad");
    let link = rig.subscriber(&clean("second"), "$share/again/$dead/#", 1);
    let [letter] = rig.unacknowledged(link).try_into().unwrap();
    rig.refuse(link, &letter);
    assert_eq!(rig.packets(link), []);
    assert_eq!((rig.look(DEAD).len(), rig.count_dead_letters()), (1, 2));
}

#[test]
fn a_dead_letter_outlasts_retention_and_a_short_disk_unless_a_rule_covers_it() {
    for mut rig in lone_and_node() {
        rig.set_group(json!({}));
        rig.make_dead_letter("t/a", "bad");
        (0..3).for_each(|_| rig.flood());
        rig.publish(message("other", "yields", 1));
        let (start_offset, time) = (rig.core().view().head(), rig.core().log_time());
        rig.core()
            .propose(&Command::TrimHistory(Trim { start_offset, time }));
        rig.checkpoint();
        rig.crash_and_rejoin();
        rig.checkpoint();
        assert_eq!(rig.look("$replay/earliest/#"), []);
        let [kept] = rig.look("$replay/1/$dead/#").try_into().unwrap();
        assert_eq!((&*kept.payload, kept.after_gap), ("bad", false));

        rig.config.history.rules.push(HistoryRule {
            topics: vec!["$dead/#".into()],
            max_size: None,
            max_age: Some(Duration::from_secs(1)),
        });
        rig.crash_and_rejoin();
        for _ in 0..3 {
            rig.advance(1000);
            rig.checkpoint();
        }
        assert_eq!(rig.look(DEAD), []);
    }
}

#[test]
fn a_message_that_was_counted_for_erasure_does_not_survive_as_a_later_dead_letter() {
    let mut rig = Rig::new();
    rig.set_group(json!({}));
    let link = rig.member("worker", 1);
    rig.publish(message("t/a", "counted", 1));
    let counted = rig.request("history/erase", json!({"filter": "t/#", "dryRun": true}));
    let message = rig.unacknowledged(link).remove(0);
    rig.refuse(link, &message);
    rig.disconnect(link);
    rig.make_dead_letter("t/a", "later");
    let fields = json!({"filter": "t/#", "asOf": counted["asOf"]});
    assert_eq!(rig.request("history/erase", fields)["messages"], 2);
    assert_eq!(payloads_of(&rig.look(DEAD)), ["later"]);
}

#[test]
fn a_full_disk_keeps_dead_letters_and_takes_new_ones() {
    let mut rig = Rig::with(|config| config.storage.max_size = Some(400_000));
    rig.set_group(json!({"orderBy": "topic"}));
    rig.make_dead_letter("t/a", "earlier");
    rig.publish_on(&["t/a", "t/a"]);
    // Retained messages take room that neither trimming nor refusing a holder frees.
    let (filler, payload) = (rig.connect(&clean("filler")), "x".repeat(5000));
    let is_filled = (0..500).any(|index| {
        rig.put_publish(filler, retained(&format!("filler/{index}"), &payload, 1));
        rig.checkpoint();
        rig.take_census();
        rig.flush();
        rig.core().gauges().is_storage_full
    });
    assert!(is_filled && rig.core().view().trimmed().yielded() > 4);
    let link = rig.member("worker", 1);
    let poison = rig.unacknowledged(link).remove(0);
    rig.refuse(link, &poison);
    assert_eq!(rig.payloads(link), ["t/a 1"]);
    (0..3).for_each(|_| rig.checkpoint());
    assert_eq!(payloads_of(&rig.look(DEAD)), ["earlier", "t/a 0"]);
}

#[test]
fn reading_a_dead_letter_takes_both_rights_and_nobody_may_forge_one() {
    let [mut rig, _] = lone_and_node();
    let acl = format!("{ACL}\nuser both\ntopic read t/a\ntopic read $dead/#\ntopic write $dead/#");
    rig.core()
        .set_policy(Arc::new(Policy::with_acl(&acl, &["admin"])));
    rig.set_group(json!({}));
    let live = ["ann", "both"].map(|name| {
        let (link, _) = rig.connect_as(user(name), &clean(name));
        rig.subscribe(link, "$dead/#", 1);
        link
    });
    rig.make_dead_letter("t/a", "a");
    rig.make_dead_letter("t/b", "b");
    assert_eq!(live.map(|link| rig.payloads(link)), [vec![], vec!["a"]]);
    let id = rig.put_publish(live[1], message("$dead/group/g/t/a", "forged", 1));
    assert_eq!(
        rig.packets(live[1]),
        [Got::Ack(AckKind::PubAck, id, Reason::NOT_AUTHORIZED)]
    );
    rig.identity = user("both");
    assert_eq!(payloads_of(&rig.look(DEAD)), ["a"]);
}

#[test]
fn erasing_either_topic_takes_a_dead_letter_out_of_the_files() {
    let secrets = BTreeSet::from(["5ec4e7000000000000000001".to_owned()]);
    let secret = secrets.first().unwrap();
    let is_stored =
        |rig: &Rig| (rig.disk.files().iter()).any(|(_, it)| !secrets_in(it, &secrets).is_empty());
    for (topic, filter, count, is_gone) in [
        ("t/a", "t/a", 2, true),
        ("t/a/raw", "t/a/#", 2, true),
        ("t/a", "$dead/+/+/t/a", 1, false),
    ] {
        let [mut rig, _] = lone_and_node();
        rig.set_group(json!({}));
        rig.make_dead_letter(topic, secret);
        rig.make_dead_letter("t/b", "other");
        rig.flush();
        assert!(is_stored(&rig));

        assert_eq!(
            rig.request("history/erase", json!({"filter": filter}))["messages"],
            count
        );
        assert_eq!(payloads_of(&rig.look(DEAD)), ["other"]);
        (0..4).for_each(|_| rig.checkpoint());
        assert_eq!(is_stored(&rig), !is_gone, "{filter}");
        rig.crash_and_rejoin();
        assert_eq!(payloads_of(&rig.look(DEAD)), ["other"]);
    }
}

#[test]
fn a_message_that_is_refused_while_it_is_being_erased_leaves_no_copy() {
    let mut rig = Rig::new();
    rig.set_group(json!({"orderBy": 1}));
    let link = rig.member("worker", 1);
    rig.publish_on(&["t/a", "t/b"]);
    let secret = rig.unacknowledged(link).remove(0);
    rig.holds_reads = true;
    rig.publish(message("$request/history/erase", r#"{"filter":"t/a"}"#, 0));
    rig.refuse(link, &secret);
    rig.settle();
    rig.holds_reads = false;
    rig.settle();
    rig.take_census();
    assert_eq!(rig.payloads(link), ["t/b 1"]);
    assert_eq!(rig.look(DEAD), []);
}

#[test]
fn erasing_a_span_of_history_takes_the_later_dead_letters_of_its_messages() {
    for is_by_time in [false, true] {
        let mut rig = Rig::new();
        rig.set_group(json!({}));
        for payload in ["before", "within", "after"] {
            rig.publish(message("t/a", payload, 1));
            rig.advance(10_000);
        }
        let link = rig.member("worker", 10);
        let originals = rig.unacknowledged(link);
        originals.iter().for_each(|it| rig.refuse(link, it));
        rig.settle();
        let [from, to] = [&originals[1], &originals[2]].map(|it| match is_by_time {
            true => json!(it.time),
            false => json!(it.offset),
        });
        let reply = rig.request(
            "history/erase",
            json!({"filter": "t/#", "from": from, "to": to}),
        );
        assert_eq!(reply["messages"], 2);
        for _ in 0..2 {
            assert_eq!(payloads_of(&rig.look(DEAD)), ["before", "after"]);
            rig.checkpoint();
            rig.crash_and_rejoin();
        }
    }
}
