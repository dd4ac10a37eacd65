//! What is owed: by which rights, for how long, and who is refused when room runs short.

use std::sync::Arc;
use std::time::Duration;

use serde_json::json;

use super::client::{Got, clean, durable, message};
use super::rig::{Link, Rig};
use super::stream::{advance_all, cluster, settle_all};
use crate::auth::{Identity, Policy};
use crate::broker::state::DropCause;
use crate::config::Config;
use crate::mqtt::{AckKind, Connect, Publish, Reason};

const ACL: &str = "user ann\ntopic read t/a\nuser bob\ntopic read t/b\nuser eve\ntopic read other";
const KINDS: [&str; 4] = [
    "t/#",
    "$replay/latest/t/#",
    "$share/g/t/#",
    "$share/g/$replay/latest/t/#",
];

fn user(name: &str) -> Identity {
    Identity::Certificate(name.into())
}

fn lone_and_node(configure: impl Fn(&mut Config)) -> [Rig; 2] {
    [Rig::stopped(0), cluster(1, 0).remove(0)].map(|mut rig| {
        rig.config.history.max_size = 8 << 10;
        configure(&mut rig.config);
        (rig.policy, rig.identity) = (Arc::new(Policy::with_acl(ACL, &["admin"])), user("admin"));
        rig.start().unwrap();
        rig.settle();
        rig
    })
}

impl Rig {
    fn join(&mut self, name: &str, filter: &str) -> Link {
        let link = self.come(name);
        self.subscribe(link, filter, 1);
        link
    }

    fn come(&mut self, name: &str) -> Link {
        self.connect_as(user(name), &durable(name)).0
    }

    fn join_and_leave(&mut self, name: &str, filter: &str) {
        let link = self.join(name, filter);
        self.disconnect(link);
    }

    fn restart_with(&mut self, acl: &str) {
        self.policy = Arc::new(Policy::with_acl(acl, &["admin"]));
        self.crash_for(0);
    }

    fn dropped(&mut self, cause: DropCause) -> u64 {
        self.core().stats().dropped[cause as usize]
    }

    /// Publishes at QoS 1, does the keeper's work, and returns the acknowledgement's reason.
    fn offer(&mut self, link: Link, topic: &str, size: usize) -> Reason {
        self.put_publish(link, message(topic, &"x".repeat(size), 1));
        for _ in 0..100 {
            self.checkpoint();
            self.take_census();
            match self.packets(link)[..] {
                [Got::Ack(AckKind::PubAck, _, reason)] => return reason,
                [] => self.flush(),
                ref other => panic!("{other:?}"),
            }
        }
        panic!("the publisher waits for ever");
    }
}

#[test]
fn every_kind_of_subscription_keeps_its_messages_through_retention_and_wrong_files() {
    for filter in KINDS {
        for mut rig in lone_and_node(|_| {}) {
            rig.join_and_leave("ann", filter);
            rig.publish(message("t/a", "before", 1));
            rig.restart_with("user ann\ntopic read other");
            rig.restart_with(ACL);
            rig.restart_with("user nobody\ntopic read other");
            rig.publish(message("t/a", "while missing", 1));
            (0..3).for_each(|_| rig.flood());
            rig.restart_with(ACL);
            rig.flood();
            let link = rig.come("ann");
            let messages = rig
                .messages(link)
                .into_iter()
                .map(|it| (it.payload, it.after_gap));
            let expected = ["before", "while missing"].map(|it| (it.to_owned(), false));
            assert_eq!(Vec::from_iter(messages), expected, "{filter}");
        }
    }
}

#[test]
fn a_message_that_retention_passed_before_its_reader_joined_is_not_called_damaged() {
    const GROUP: &str = "$share/g/$replay/latest/t/#";
    // A node serves while its disk stands still, so the checkpoint can be kept waiting.
    let [_, mut rig] = lone_and_node(|_| {});
    rig.join_and_leave("ann", GROUP);
    rig.publish(message("t/b", "for bob", 1));
    let filler = "x".repeat(1000);
    for _ in 0..30 {
        rig.publish(message("other", &filler, 1));
        rig.flush();
    }
    // The first checkpoint proposes the trim, and the second carries it out.
    rig.checkpoint();
    rig.holds_syncs = true;
    rig.checkpoint();
    let bob = rig.join("bob", GROUP);
    assert!(matches!(rig.packets(bob)[..], [Got::Message(_)]));
    rig.lose(bob);
    rig.holds_syncs = false;
    rig.flush();
    rig.crash_for(0);
    rig.advance(1000);

    let bob = rig.come("bob");
    assert!(rig.payloads(bob).is_empty());
    let causes = [DropCause::Damaged, DropCause::Retention];
    assert_eq!(causes.map(|cause| rig.dropped(cause)), [0, 1]);
}

#[test]
fn a_subscription_holds_only_what_its_session_may_read_and_only_until_it_has() {
    for filter in KINDS {
        for mut rig in lone_and_node(|_| {}) {
            rig.join_and_leave("ann", filter);
            for _ in 0..10 {
                let large = "x".repeat(1000);
                rig.publish_all(
                    (0..20).map(|it| message(if it < 2 { "t/a" } else { "t/b" }, &large, 1)),
                );
                rig.flush();
                rig.checkpoint();
            }
            assert!(rig.disk.used() < 100_000, "{filter}: {}", rig.disk.used());
            let link = rig.come("ann");
            assert_eq!(rig.messages(link).len(), 20);
            rig.flush();
            rig.flood();
            rig.checkpoint();
            let logs = rig
                .disk
                .files()
                .into_iter()
                .filter(|(name, _)| name.ends_with(".log"));
            assert!(
                logs.map(|(_, bytes)| bytes.len()).sum::<usize>() < 12_000,
                "{filter}"
            );
        }
    }
}

#[test]
fn a_right_that_is_missing_at_delivery_is_counted() {
    for mut rig in lone_and_node(|_| {}) {
        rig.join_and_leave("ann", "t/#");
        rig.publish(message("t/a", "x", 1));
        rig.restart_with("user ann\ntopic read other");
        let link = rig.come("ann");
        assert!(rig.messages(link).is_empty());
        assert_eq!(rig.dropped(DropCause::Forbidden), 1);
    }
}

#[test]
fn a_cursor_that_is_not_owed_is_counted_and_told_even_if_it_then_becomes_owed() {
    for mut rig in lone_and_node(|_| {}) {
        let link = rig.subscriber(&durable("a"), "$replay/latest/t/#", 0);
        rig.disconnect(link);
        rig.publish(message("t/a", "lost", 1));
        rig.flood();
        assert_eq!(rig.dropped(DropCause::Retention), 1);
        rig.request(
            "session/seek",
            json!({"clientId": "a", "filter": "t/#", "from": "1"}),
        );
        let link = rig.subscriber(&durable("a"), "t/#", 1);
        rig.publish(message("t/a", "next", 1));
        let messages = rig.messages(link).into_iter();
        assert!(
            messages
                .map(|it| (it.payload, it.after_gap))
                .eq([("next".into(), true)])
        );
    }
}

#[test]
fn a_gap_is_told_though_the_message_after_it_has_to_wait_for_its_reader() {
    for mut rig in lone_and_node(|_| {}) {
        rig.publish(message("t/a", "removed", 1));
        rig.flood();
        rig.publish(message("t/a", "kept", 1));
        let filter = "$share/g/$replay/1/t/#";
        let seek = json!({"clientId": "ann", "filter": filter, "from": 1});
        rig.join_and_leave("ann", "$share/g/$replay/latest/t/#");
        rig.request("session/seek", seek);
        let bob = rig.join("bob", filter);
        assert_eq!(rig.packets(bob), []);
        let ann = rig.come("ann");
        let got = rig
            .messages(ann)
            .into_iter()
            .map(|it| (it.payload, it.after_gap));
        assert_eq!(Vec::from_iter(got), [("kept".into(), true)]);
    }
}

#[test]
fn a_group_goes_on_without_the_member_who_may_read_its_next_message() {
    for filter in &KINDS[2..] {
        for mut rig in lone_and_node(|_| {}) {
            rig.join_and_leave("ann", filter);
            let bob = rig.join("bob", filter);
            let numbers = Vec::from_iter((0..600).map(|it| it.to_string()));
            rig.publish_all(
                numbers
                    .iter()
                    .flat_map(|it| [message("t/a", it, 1), message("t/b", it, 0)]),
            );
            assert_eq!(rig.payloads(bob), numbers);
            rig.flood();
            rig.crash_for(0);
            let ann = rig
                .connect_as(
                    user("ann"),
                    &Connect {
                        receive_maximum: 7,
                        ..durable("ann")
                    },
                )
                .0;
            rig.publish(message("t/a", "newer", 1));
            assert_eq!(
                rig.payloads(ann),
                [&numbers[..], &["newer".into()]].concat()
            );
        }
    }
}

#[test]
fn a_member_who_may_read_none_of_a_group_neither_places_nor_moves_it() {
    for mut rig in lone_and_node(|_| {}) {
        rig.publish(message("t/a", "1", 1));
        rig.join("eve", "$share/g/$replay/latest/t/#");
        let link = rig.join("ann", "$share/g/$replay/earliest/t/#");
        assert_eq!(rig.payloads(link), ["1"]);
        rig.disconnect(link);
        rig.request("session/delete", json!({"clientId": "ann"}));
        rig.publish(message("t/a", "2", 1));
        let link = rig.join("ann", "$share/g/$replay/earliest/t/#");
        assert_eq!(rig.payloads(link), ["2"]);
    }
}

#[test]
fn pending_and_lag_are_each_subscriptions_own() {
    for filter in KINDS {
        for mut rig in lone_and_node(|_| {}) {
            let link = rig.subscriber(&durable("a"), filter, 1);
            rig.subscribe(link, "u", 1);
            rig.subscribe(link, "v", 1);
            rig.publish(message("t/a", "in flight", 1));
            rig.lose(link);
            rig.advance(5000);
            rig.publish_all(["t/a", "t/b", "u"].map(|topic| message(topic, "x", 1)));
            rig.advance(2000);
            let session = rig.request("session/get", json!({"clientId": "a"}))["session"].take();
            let counts = session["subscriptions"].as_array().unwrap().iter();
            let counts = json!(Vec::from_iter(
                counts.map(|it| [&it["pending"], &it["lag"]])
            ));
            assert_eq!(counts, json!([[3, 7], [1, 2], [0, 0]]), "{filter}");
            rig.take_census();
            assert_eq!(rig.core().gauges().max_lag_ms, 7000);
            let behind =
                |rig: &mut Rig| rig.request("broker/status", json!({}))["furthestBehind"].take();
            let (kind, name) = match filter.starts_with("$share") {
                true => ("group", "$share/g/t/#"),
                false => ("client", "a"),
            };
            assert_eq!(
                behind(&mut rig),
                json!({"kind": kind, "name": name, "lag": 7})
            );
            let link = rig.resume(&durable("a"));
            rig.messages(link);
            rig.flush();
            rig.take_census();
            assert_eq!(rig.core().gauges().max_lag_ms, 0, "{filter}");
            assert!(behind(&mut rig).is_null(), "{filter}");
        }
    }
}

#[test]
fn a_limit_on_absence_holds_for_sessions_that_are_already_away_and_can_be_lifted() {
    for mut rig in lone_and_node(|_| {}) {
        rig.join_and_leave("ann", "t/#");
        for (limit, survives) in [(Some(60), true), (None, true), (Some(100), false)] {
            rig.config.sessions.max_absence = limit.map(Duration::from_secs);
            rig.crash_for(0);
            rig.advance(40_000);
            assert_eq!(rig.core().state.clients().contains_key("ann"), survives);
        }
    }
}

#[test]
fn the_largest_holder_by_bytes_is_refused_before_anyone_else() {
    for filter in KINDS {
        for mut rig in lone_and_node(|config| {
            (config.history.max_size, config.storage.max_size) = (1 << 30, Some(400_000));
        }) {
            rig.join_and_leave("ann", filter);
            rig.join_and_leave("eve", "other");
            rig.publish_all((0..300).map(|_| message("other", "small", 1)));
            let link = rig.connect(&clean("camera"));
            let accepted = (0..200)
                .take_while(|_| rig.offer(link, "t/a", 5000) == Reason::SUCCESS)
                .count();
            assert!((40..80).contains(&accepted), "{filter}: {accepted}");
            for topic in ["other", "t/b"].repeat(10) {
                let size = if topic == "other" { 5 } else { 5000 };
                assert_eq!(rig.offer(link, topic, size), Reason::SUCCESS, "{filter}");
            }
            rig.crash_for(0);
            rig.take_census();
            let link = rig.connect(&clean("camera"));
            assert_eq!(
                rig.offer(link, "t/a", 5000),
                Reason::QUOTA_EXCEEDED,
                "{filter}"
            );
            let ann = rig.come("ann");
            assert_eq!(rig.messages(ann).len(), accepted);
            rig.flush();
            rig.offer(link, "t/b", 5);
            assert_eq!(rig.offer(link, "t/a", 5000), Reason::SUCCESS, "{filter}");
        }
    }
}

#[test]
fn the_memory_of_backlogs_is_bounded_by_the_same_refusals() {
    let mut rig = Rig::with(|config| config.limits.max_backlog_memory = 4096);
    for name in ["large", "small"] {
        let link = rig.subscriber(&durable(name), name, 1);
        rig.disconnect(link);
    }
    let link = rig.connect(&clean("sender"));
    let accepted = (0..100).take_while(|_| {
        let is_accepted = rig.offer(link, "large", 1) == Reason::SUCCESS;
        for topic in ["large", "nobody"].repeat(100) {
            rig.put_publish(link, message(topic, "", 1));
        }
        rig.packets(link);
        is_accepted
    });
    assert!((10..50).contains(&accepted.count()));
    assert_eq!(rig.offer(link, "small", 1), Reason::SUCCESS);
}

#[test]
fn history_yields_only_to_a_majority_that_is_short_of_room() {
    for short in [1, 2] {
        let mut rigs = cluster(3, 0);
        for (index, rig) in rigs.iter_mut().enumerate() {
            rig.config.storage.max_size = (index < short).then_some(50_000);
            rig.start().unwrap();
        }
        settle_all(&mut rigs);
        for _ in 0..4 {
            rigs[2].flood();
            advance_all(&mut rigs, 1000);
            rigs.iter_mut().for_each(Rig::checkpoint);
        }
        assert_eq!(rigs[2].core().journal.history_start() > 1, short == 2);
    }
}

#[test]
fn expired_messages_are_let_go_while_their_subscriber_is_away() {
    for filter in KINDS {
        for mut rig in lone_and_node(|_| {}) {
            rig.join_and_leave("ann", filter);
            let expiring = |seconds| Publish {
                expiry: Some(seconds),
                ..message("t/a", "x", 1)
            };
            rig.publish_all([
                expiring(5),
                expiring(5),
                expiring(60),
                message("t/a", "lasts", 1),
            ]);
            for (wait, lag) in [(1000, 1000), (9000, 10_000), (60_000, 70_000)] {
                rig.advance(wait);
                (0..3).for_each(|_| {
                    rig.take_census();
                    rig.settle();
                });
                assert_eq!(rig.core().gauges().max_lag_ms, lag);
            }
            rig.flush();
            rig.crash_for(0);
            let session = rig.request("session/get", json!({"clientId": "ann"}))["session"].take();
            match session["subscriptions"][0]["cursor"].as_u64() {
                Some(cursor) => assert_eq!(cursor, 4, "{filter}"),
                None => assert_eq!(rig.core().gauges().backlog, 1, "{filter}"),
            }
            let link = rig.come("ann");
            assert_eq!(rig.payloads(link), ["lasts"]);
        }
    }
}
