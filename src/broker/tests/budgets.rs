//! Budgets: what each keeps, and who is told of a gap.

use std::time::Duration;

use serde_json::{Value, json};

use super::client::{clean, durable, message};
use super::rig::Rig;
use super::stream::{advance_all, cluster, settle_all};
use crate::config::{History, HistoryRule};

const CURSORS: [&str; 2] = ["$replay/earliest/#", "$share/g/$replay/earliest/#"];

fn history(rules: &[(&str, u64)]) -> History {
    let rule = |&(filter, kib): &(&str, u64)| HistoryRule {
        topics: vec![filter.into()],
        max_size: Some(kib << 10),
        max_age: None,
    };
    History {
        max_size: 64 << 10,
        rules: rules.iter().map(rule).collect(),
        ..History::default()
    }
}

fn lone_and_node(history: &History) -> [Rig; 2] {
    [Rig::stopped(0), cluster(1, 0).remove(0)].map(|mut rig| {
        rig.config.history = history.clone();
        rig.start().unwrap();
        rig.settle();
        rig
    })
}

impl Rig {
    fn pour(&mut self, topic: &str, kib: usize) {
        let payload = "x".repeat(1000);
        for _ in 0..kib / 8 {
            self.publish_all((0..8).map(|_| message(topic, &payload, 1)));
            self.checkpoint();
        }
        self.checkpoint();
    }

    /// How many messages a read finds, and whether it reports a gap.
    fn count(&mut self, filter: &str, from: &str) -> (usize, Value) {
        let fields = json!({"filter": filter, "from": from, "limit": 1000});
        let reply = self.request("history/read", fields);
        (
            reply["messages"].as_array().unwrap().len(),
            reply["gap"].clone(),
        )
    }
}

#[test]
fn a_flood_costs_other_budgets_nothing_and_each_has_its_own_gap() {
    for mut rig in lone_and_node(&history(&[("camera/#", 24)])) {
        rig.pour("camera/1", 48);
        rig.publish(message("sensor/1", "20", 1));
        rig.request("kv/set", json!({"key": "a", "value": 1}));
        rig.pour("camera/1", 120);
        for _ in 0..2 {
            for from in ["1", "1h", "2020-01-01", "last-500"] {
                assert_eq!(rig.count("sensor/#", from), (1, json!(false)), "{from}");
                assert_eq!(rig.count("$kv/#", from), (1, json!(false)), "{from}");
                let (frames, gap) = rig.count("camera/#", from);
                assert!(
                    (8..=24).contains(&frames) && gap == true,
                    "{from}: {frames}"
                );
                assert_eq!(rig.count("#", from), (frames + 1, gap));
                for (filter, gap) in [("sensor/1", false), ("camera/+", true), ("+/1", true)] {
                    let replayed = rig.look(&format!("$replay/{from}/{filter}"));
                    assert_eq!(replayed[0].after_gap, gap, "{from} {filter}");
                    // The reading lies between two holes.
                    let told = replayed.iter().filter(|it| it.after_gap).count();
                    assert_eq!(told, usize::from(gap) + usize::from(filter == "+/1"));
                }
            }
            for filter in ["#", "camera/#"] {
                assert_eq!(rig.count(filter, "earliest").1, false);
                let replayed = rig.look(&format!("$replay/earliest/{filter}"));
                assert_eq!(replayed.len(), rig.count(filter, "earliest").0);
                assert!(replayed.iter().all(|it| !it.after_gap));
            }
            rig.crash_for(0);
        }
        rig.pour("other", 120);
        assert_eq!(rig.count("sensor/#", "1"), (0, json!(true)));
        assert_eq!(rig.count("$kv/#", "1"), (1, json!(false)));
        assert!(rig.count("camera/#", "earliest").0 >= 8);
    }
}

#[test]
fn each_budget_has_its_own_age() {
    let mut config = history(&[("brief/#", 64), ("lasting/#", 64)]);
    config.max_age = Duration::from_secs(100);
    config.rules[0].max_age = Some(Duration::from_secs(10));
    config.rules[1].max_age = Some(Duration::from_secs(1000));
    for mut rig in lone_and_node(&config) {
        let topics = ["brief/1", "other", "lasting/1"];
        rig.publish_all(topics.map(|it| message(it, "x", 1)));
        rig.checkpoint();
        for (seconds, kept) in [(5, [1, 1, 1]), (10, [0, 1, 1]), (100, [0, 0, 1])] {
            // A start ends the segment.
            rig.crash_for(seconds * 1000);
            rig.checkpoint();
            let expected = kept.map(|count| (count, json!(count == 0)));
            let is_node = rig.stream().is_some();
            assert_eq!(topics.map(|it| rig.count(it, "1h")), expected, "{is_node}");
        }
    }
}

#[test]
fn an_owed_cursor_gets_all_but_what_was_trimmed_before_it_began() {
    for filter in CURSORS {
        for mut rig in lone_and_node(&history(&[("camera/#", 16)])) {
            rig.publish(message("sensor/1", "first", 1));
            rig.pour("camera/1", 40);
            let kept = rig.count("#", "earliest").0;
            let slow = crate::mqtt::Connect {
                receive_maximum: 1,
                ..durable("a")
            };
            let link = rig.subscriber(&slow, filter, 1);
            rig.lose(link);
            rig.pour("camera/1", 80);
            rig.crash_for(0);
            rig.checkpoint();
            let link = rig.resume(&durable("a"));
            let messages = rig.messages(link);
            assert_eq!(messages.len(), kept + 80, "{filter}");
            assert!(messages.iter().all(|it| !it.after_gap));
        }
    }
}

#[test]
fn what_is_owed_stays_when_budgets_leave_its_segment_one_after_another() {
    for mut rig in lone_and_node(&history(&[("camera/#", 16)])) {
        for (name, filter) in [
            ("a", "$replay/latest/sensor/#"),
            ("b", "$replay/latest/+/rare"),
        ] {
            let link = rig.subscriber(&durable(name), filter, 1);
            rig.disconnect(link);
        }
        rig.publish(message("sensor/1", "owed", 1));
        rig.pour("camera/1", 8);
        rig.publish(message("camera/rare", "owed", 1));
        rig.pour("camera/1", 48);
        rig.pour("other", 96);
        assert_eq!(rig.count("sensor/#", "1"), (0, json!(true)));
        for name in ["a", "b"] {
            let link = rig.resume(&durable(name));
            assert_eq!(rig.payloads(link), ["owed"]);
        }
    }
}

#[test]
fn a_cursor_that_is_not_owed_is_told_after_each_hole_and_only_of_its_own() {
    for prefix in ["$replay/latest", "$share/g/$replay/latest"] {
        for mut rig in lone_and_node(&history(&[("camera/#", 16)])) {
            for (name, filter) in [("all", "#"), ("sensors", "sensor/#")] {
                let link = rig.subscriber(&durable(name), &format!("{prefix}/{filter}"), 0);
                rig.disconnect(link);
            }
            for payload in ["1", "2", "3"] {
                rig.pour("camera/1", 40);
                rig.publish(message("sensor/1", payload, 1));
            }
            let link = rig.resume(&durable("sensors"));
            let gaps = Vec::from_iter(rig.messages(link).iter().map(|it| it.after_gap));
            assert_eq!(gaps, [false; 3]);
            let link = rig.resume(&durable("all"));
            let mut next = 1;
            for message in rig.messages(link) {
                let offset = message.offset.unwrap();
                assert!(message.after_gap || offset == next, "{prefix}: {offset}");
                assert!(!message.after_gap || message.payload != "3");
                next = offset + 1;
            }
            assert_eq!(next, 124);
        }
    }
}

#[test]
fn whoever_pages_across_budgets_can_tell_new_trims_from_old() {
    let [mut rig, _] = lone_and_node(&history(&[("camera/#", 16)]));
    rig.publish_all(["1", "2"].map(|it| message("sensor/1", it, 1)));
    rig.pour("camera/1", 40);
    let first = rig.request("history/read", json!({"filter": "#", "limit": 1}));
    let next = json!({"filter": "#", "from": first["next"], "trims": first["trims"]});
    assert_eq!(rig.request("history/read", next.clone())["gap"], false);
    rig.pour("camera/1", 16);
    assert_eq!(rig.request("history/read", next)["gap"], true);
}

#[test]
fn a_reloaded_rule_applies_to_what_is_stored_on_every_node_and_is_never_undone() {
    let mut rigs = cluster(3, 0);
    for rig in &mut rigs {
        (rig.config.history, rig.config.apply_settings) = (history(&[]), false);
        rig.start().unwrap();
    }
    settle_all(&mut rigs);
    rigs[0].publish(message("sensor/1", "20", 1));
    rigs[0].pour("camera/1", 48);
    settle_all(&mut rigs);
    assert_eq!(rigs[2].count("camera/#", "1"), (48, json!(false)));
    let mut kept = Vec::new();
    for rules in [&[("camera/#", 16)][..], &[]] {
        rigs[1].core().set_history(history(rules));
        advance_all(&mut rigs, 1000);
        rigs[2].checkpoint();
        settle_all(&mut rigs);
        for rig in &mut rigs {
            kept.push(rig.count("camera/#", "1"));
            assert_eq!(rig.count("sensor/#", "1"), (1, json!(false)));
        }
    }
    // The open segment, of 8 KiB, is counted under the new rule only once it has ended.
    assert!(
        (1..=16 + 8).contains(&kept[0].0) && kept[0].1 == true,
        "{kept:?}"
    );
    assert!(kept.iter().all(|it| *it == kept[0]), "{kept:?}");
}

#[test]
fn what_a_reload_excludes_cannot_be_read_by_any_filter() {
    for mut rig in lone_and_node(&history(&[])) {
        rig.publish(message("home/wifi/config", "secret", 1));
        rig.request("kv/set", json!({"key": "secret/a", "value": 1}));
        rig.request("kv/delete", json!({"key": "secret/a"}));
        let filters = ["home/+/config", "$kv/+/a"];
        assert_eq!(filters.map(|it| rig.count(it, "1").0), [1, 2]);
        rig.core().set_history(History {
            exclude: vec!["home/wifi/#".into(), "$kv/secret/#".into()],
            ..history(&[])
        });
        rig.settle();
        for filter in filters {
            assert_eq!(rig.count(filter, "1"), (0, json!(false)));
            let link = rig.subscriber(&clean("a"), &format!("$replay/earliest/{filter}"), 1);
            assert!(rig.messages(link).is_empty());
        }
    }
}
