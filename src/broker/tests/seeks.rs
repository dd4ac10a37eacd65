//! A seek sends nothing twice, lets go of what lies before it, and weakens no subscription.

use serde_json::{Value, json};

use super::client::{clean, durable, message, retained};
use super::rig::Rig;
use super::stream::cluster;
use crate::mqtt::Connect;

/// A lone broker and a node, whose client `a` has these subscriptions and is away.
fn with_absent(filters: &[&str]) -> [Rig; 2] {
    [Rig::stopped(0), cluster(1, 0).remove(0)].map(|mut rig| {
        rig.config.history.exclude = vec!["t/raw".into()];
        rig.config.history.max_size = 8 << 10;
        rig.start().unwrap();
        rig.settle();
        let link = rig.connect(&durable("a"));
        filters
            .iter()
            .for_each(|filter| rig.subscribe(link, filter, 1));
        rig.disconnect(link);
        rig
    })
}

impl Rig {
    fn seek(&mut self, filter: &str, from: &str) {
        self.request(
            "session/seek",
            json!({"clientId": "a", "filter": filter, "from": from}),
        );
    }

    fn publish_each(&mut self, messages: &[(&str, &str)]) {
        self.publish_all(
            messages
                .iter()
                .map(|(topic, payload)| message(topic, payload, 1)),
        );
    }

    fn subscription(&mut self) -> Value {
        self.request("session/get", json!({"clientId": "a"}))["session"]["subscriptions"][0].take()
    }

    /// What `a` gets after a crash, whatever the order between topics.
    fn after_crash(&mut self) -> Vec<String> {
        self.crash_for(0);
        let link = self.resume(&durable("a"));
        let mut payloads = self.payloads(link);
        payloads.sort();
        self.disconnect(link);
        payloads
    }
}

const MIXED: [(&str, &str); 6] = [
    ("t/1", "1"),
    ("t/raw", "2"),
    ("t/1", "3"),
    ("t/2", "4"),
    ("t/raw", "5"),
    ("t/1", "6"),
];

#[test]
fn a_plain_subscription_gets_each_message_from_the_position_once() {
    let positions = [
        ("15m", "123456"),
        ("earliest", "123456"),
        ("latest", ""),
        ("last-3", "3456"),
        ("5", "56"),
    ];
    for filter in ["t/#", "$share/g/t/#"] {
        for (from, expected) in positions {
            for mut rig in with_absent(&[filter]) {
                rig.publish_each(&MIXED);
                rig.seek(filter, from);
                assert_eq!(
                    rig.subscription()["pending"],
                    expected.len(),
                    "{filter} {from}"
                );
                assert_eq!(rig.after_crash().concat(), expected, "{filter} {from}");
                rig.publish_each(&MIXED[..2]);
                assert_eq!(rig.after_crash(), ["1", "2"], "{filter} {from}");
            }
        }
    }
}

#[test]
fn an_absent_clients_cursor_is_in_its_place_once_the_seek_has_replied() {
    for mut rig in with_absent(&["t/#"]) {
        rig.publish_each(&MIXED);
        rig.seek("t/#", "last-3");
        assert_eq!(rig.subscription()["cursor"], 3);
    }
}

#[test]
fn a_seek_leaves_what_other_subscriptions_are_owed() {
    for has_checkpoint in [false, true] {
        for mut rig in with_absent(&["t/#", "t/2", "u"]) {
            rig.publish_each(&MIXED);
            rig.publish_each(&[("u", "7"), ("t/1", "8")]);
            rig.checkpoint();
            rig.seek("t/#", "latest");
            if has_checkpoint {
                rig.checkpoint();
            }
            assert_eq!(rig.after_crash(), ["4", "7"]);
        }
    }
}

#[test]
fn a_seek_back_keeps_what_was_owed_below_the_start_of_history() {
    for filter in [
        "t/#",
        "$replay/latest/t/#",
        "$share/g/t/#",
        "$share/g/$replay/latest/t/#",
    ] {
        for mut rig in with_absent(&[filter]) {
            rig.publish_each(&[("t/1", "1")]);
            rig.flood();
            rig.publish_each(&[("t/1", "2")]);
            rig.seek(&filter.replace("$replay/latest/", ""), "1h");
            rig.checkpoint();
            assert_eq!(rig.after_crash(), ["1", "2"], "{filter}");
        }
    }
}

#[test]
fn a_seek_lets_go_of_what_was_sent_and_not_acknowledged() {
    for filter in [
        "t/#",
        "$replay/latest/t/#",
        "$share/g/t/#",
        "$share/g/$replay/latest/t/#",
    ] {
        for leaves_first in [false, true] {
            for mut rig in with_absent(&[filter]) {
                let link = rig.resume(&Connect {
                    receive_maximum: 1,
                    ..durable("a")
                });
                rig.publish_each(&[("t/1", "1"), ("t/1", "2"), ("t/1", "3")]);
                assert_eq!(rig.packets(link).len(), 1);
                if leaves_first {
                    rig.lose(link);
                }
                rig.seek(&filter.replace("$replay/latest/", ""), "last-1");
                rig.lose(link);
                assert_eq!(rig.after_crash(), ["3"], "{filter}");
            }
        }
    }
}

#[test]
fn a_long_backlog_is_let_go_in_steps_that_survive_a_crash() {
    let mut rig = with_absent(&["t/1", "t/2"]).into_iter().next().unwrap();
    rig.config.history.max_size = 1 << 20;
    rig.crash_for(0);
    let numbers = Vec::from_iter((0..1500).map(|it| format!("{it:04}")));
    rig.publish_all(
        numbers
            .iter()
            .flat_map(|it| [message("t/1", "x", 1), message("t/2", it, 1)]),
    );
    let link = rig.connect(&durable("admin"));
    let seek = json!({"clientId": "a", "filter": "t/1", "from": "latest"}).to_string();
    rig.put_publish(link, message("$request/session/seek", &seek, 1));
    assert!(rig.step_connection(|_| 0) && rig.step_timers());
    while rig.step_writer() {}
    assert!(
        rig.core()
            .state
            .consumers()
            .values()
            .any(|consumer| consumer.is_seeking())
    );
    assert_eq!(rig.after_crash(), numbers);
}

#[test]
fn a_clean_session_stays_owed_what_its_plain_subscription_was() {
    for mut rig in with_absent(&[]) {
        let link = rig.subscriber(
            &Connect {
                receive_maximum: 1,
                ..clean("a")
            },
            "t/#",
            1,
        );
        rig.publish_each(&[("t/1", "1"), ("t/1", "2"), ("t/1", "3")]);
        rig.seek("t/#", "2");
        rig.advance(1000);
        rig.flood();
        rig.flood();
        assert_eq!(rig.payloads(link), ["1", "2", "3"]);
        rig.flush();
        rig.flood();
        assert!(
            {
                let core = rig.core();
                core.delivery.owed_cursors(&core.view())
            }
            .is_none()
        );
    }
}

#[test]
fn a_subscription_outside_history_can_be_sought_and_keeps_its_retained_messages() {
    for mut rig in with_absent(&["t/raw", "u"]) {
        rig.publish_all([retained("t/raw", "1", 1), message("u", "2", 1)]);
        rig.seek("t/raw", "latest");
        assert_eq!(rig.after_crash(), ["2"]);
        let link = rig.subscriber(&durable("a"), "t/raw", 1);
        assert_eq!(rig.payloads(link), ["1"]);
    }
}
