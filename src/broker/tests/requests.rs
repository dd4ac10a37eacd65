//! Requests, where it matters when the disk syncs, what time it is, or who runs next.

mod retained;

use serde_json::{Value, json};

use super::client::{Got, clean, message, subscription, success};
use super::rig::{Link, Rig};
use crate::auth::Identity;
use crate::broker::CallId;
use crate::config::SlowConsumer;
use crate::mqtt::{AckKind, Connect, Packet, Version, Will, topic};
use crate::store::Code;

impl Rig {
    fn put_request(&mut self, link: Link, op: &str, fields: &Value, level: u8) {
        self.put_publish(
            link,
            message(&format!("$request/{op}"), &fields.to_string(), level),
        );
    }

    /// Asks as HTTP does.
    fn call(&mut self, call: u64, op: &str, fields: &Value) {
        (self.core()).call(
            CallId(call),
            &Identity::Open,
            op,
            fields.to_string().as_bytes(),
            None,
        );
    }

    fn answers(&mut self) -> Vec<Value> {
        self.settle();
        let answers = std::iter::from_fn(|| self.core().next_answered_call());
        answers
            .map(|(_, reply, _)| serde_json::from_slice(&reply.encode(None)).unwrap())
            .collect()
    }

    fn replies(&mut self, link: Link) -> Vec<Value> {
        let payloads = self.payloads(link);
        payloads
            .iter()
            .map(|text| serde_json::from_str(text).unwrap())
            .collect()
    }
}

fn outcome(reply: &Value) -> &str {
    reply["error"]["code"].as_str().unwrap_or("ok")
}

#[test]
fn nothing_reveals_a_write_before_it_is_synced() {
    let mut rig = Rig::new();
    let links =
        ["writer", "reader", "waiter", "$kv/k"].map(|name| rig.subscriber(&clean(name), name, 1));
    let [writer, reader, waiter, _] = links;
    rig.put_request(
        waiter,
        "kv/get",
        &json!({"key": "k", "waitVersion": 0, "replyTo": "waiter"}),
        0,
    );
    rig.call(1, "kv/list", &json!({"waitRevision": 0}));
    rig.flush();

    rig.holds_syncs = true;
    rig.put_request(
        writer,
        "kv/set",
        &json!({"key": "k", "value": 1, "replyTo": "writer"}),
        1,
    );
    rig.settle();
    rig.put_request(
        reader,
        "kv/get",
        &json!({"key": "k", "replyTo": "reader"}),
        0,
    );
    rig.call(2, "kv/get", &json!({"key": "k"}));
    rig.call(
        3,
        "kv/set",
        &json!({"key": "k", "value": 2, "ifVersion": 0}),
    );
    rig.call(4, "history/read", &json!({"filter": "$kv/k"}));
    assert_eq!(links.map(|link| rig.packets(link).len()), [0; 4]);
    assert!(rig.answers().is_empty());

    rig.holds_syncs = false;
    assert_eq!(links.map(|link| rig.packets(link).len()), [2, 1, 1, 1]);
    assert_eq!(rig.answers().len(), 4);
}

#[test]
fn a_read_does_not_wait_for_other_messages_to_be_synced() {
    let mut rig = Rig::new();
    let link = rig.subscriber(&clean("client"), "me", 0);
    rig.request("kv/set", json!({"key": "k", "value": 1}));
    rig.holds_syncs = true;
    rig.put_publish(link, message("telemetry", "1", 0));
    rig.put_request(link, "kv/get", &json!({"key": "k", "replyTo": "me"}), 0);
    assert_eq!(rig.replies(link)[0]["value"], 1);
}

#[test]
fn a_wait_times_out_after_a_minute_and_not_before() {
    let mut rig = Rig::new();
    rig.call(1, "kv/get", &json!({"key": "k", "waitVersion": 0}));
    rig.advance(60_000);
    assert!(rig.answers().is_empty());
    rig.advance(1);
    assert_eq!(rig.answers()[0]["timedOut"], true);
    assert_eq!(rig.core().delivery.count_waits(), 0);
}

#[test]
fn waiters_on_one_key_share_one_answer() {
    let mut rig = Rig::new();
    for call in 1..=3 {
        rig.call(
            call,
            "kv/get",
            &json!({"key": "k", "waitVersion": call % 2, "requestId": call}),
        );
    }
    let add = json!({"op": "kv/add", "key": "k", "by": 1});
    rig.request("txn", json!({"then": [add, add]}));
    let [first, second, third] = [(); 3].map(|()| rig.core().next_answered_call().unwrap().1);
    assert!(first.shares_memory_with(&second) && first.shares_memory_with(&third));
}

/// Six waits, for three different lists that each take more than half a turn.
fn rig_with_costly_list_waits() -> Rig {
    let mut rig = Rig::new();
    let big = json!({"key": "big", "value": "x".repeat(600_000)});
    rig.request("kv/set", big);
    for call in 0..6 {
        let wait = json!({"limit": 10 + call % 3, "waitRevision": 1, "waitTimeout": 1});
        rig.call(call, "kv/list", &wait);
    }
    rig
}

#[test]
fn woken_lists_are_answered_in_turns_and_keys_at_once() {
    let mut rig = rig_with_costly_list_waits();
    rig.call(6, "kv/get", &json!({"key": "k", "waitVersion": 0}));
    for call in [7, 8] {
        rig.call(call, "kv/add", &json!({"key": "k", "by": 1}));
        assert_eq!(rig.core().delivery.count_waits(), 2);
    }
    rig.core().abandon_call(CallId(2));
    rig.skip(2000);
    let answers = rig.answers();
    assert_eq!(answers.len(), 8);
    assert!(answers.iter().all(|reply| reply["timedOut"].is_null()));
}

#[test]
fn lists_time_out_in_turns() {
    let mut rig = rig_with_costly_list_waits();
    rig.skip(2000);
    for left in [2, 0] {
        assert!(rig.step_timers());
        assert_eq!(rig.core().delivery.count_waits(), left);
    }
    assert!(rig.answers().iter().all(|reply| reply["timedOut"] == true));
}

#[test]
fn a_full_disk_refuses_writes_but_not_reads_or_deletions() {
    let mut rig = Rig::new();
    rig.request("kv/set", json!({"key": "k", "value": 1}));
    rig.request(
        "publish",
        json!({"topic": "t", "payload": "kept", "retain": true}),
    );
    for (op, request, expected) in [
        ("kv/add", json!({"key": "k", "by": 1}), "limit"),
        (
            "publish",
            json!({"topic": "t", "payload": "", "qos": 0}),
            "limit",
        ),
        ("kv/get", json!({"key": "k"}), "ok"),
        ("kv/delete", json!({"key": "k", "ifVersion": 1}), "ok"),
        (
            "publish",
            json!({"topic": "t", "payload": "", "retain": true}),
            "ok",
        ),
    ] {
        rig.core().set_space(crate::log::Space::Full);
        rig.call(1, op, &request);
        assert_eq!(outcome(&rig.answers()[0]), expected, "{op} {request}");
    }
}

#[test]
fn an_mqtt_3_client_is_not_told_that_a_refused_write_is_on_disk() {
    let mut rig = Rig::with(|config| config.limits.max_keys = 1);
    rig.request("kv/set", json!({"key": "first", "value": 1}));
    let link = rig.connect(&Connect::new(Version::V311, "old"));
    rig.put_request(link, "kv/set", &json!({"key": "second", "value": 1}), 1);
    assert!(rig.packets(link).is_empty() && rig.socket(link).is_shut_by_broker);
}

#[test]
fn a_request_past_the_publish_rate_is_answered_and_does_not_run() {
    for (version, level) in [(Version::V5, 0), (Version::V5, 1), (Version::V311, 1)] {
        let mut rig = Rig::with(|config| config.limits.max_publish_rate = Some(1));
        let listener = rig.subscriber(&clean("listener"), "me", 0);
        let link = rig.connect(&Connect::new(version, "fast"));
        for id in 1..=2 {
            let add = json!({"key": "k", "by": 1, "replyTo": "me", "requestId": id});
            rig.put_request(link, "kv/add", &add, level);
        }
        let replies = rig.replies(listener);
        assert_eq!(Vec::from_iter(replies.iter().map(outcome)), ["ok", "limit"]);
        assert_eq!(replies[1]["requestId"], 2);
        let acks = (1..=2 * u16::from(level)).map(|id| success(AckKind::PubAck, id));
        assert_eq!(rig.packets(link), Vec::from_iter(acks));
        assert_eq!(rig.request("kv/get", json!({"key": "k"}))["value"], 1);
    }
}

#[test]
fn under_backpressure_a_transactions_messages_must_fit_together() {
    let mut rig = Rig::with(|config| {
        config.sessions.slow_consumer = Some(SlowConsumer::Backpressure);
        config.sessions.max_backlog = Some(2);
    });
    rig.subscriber(&clean("slow"), "slow", 1);
    for (topics, expected) in [
        (&["slow"; 3][..], "limit"),
        (&["other", "slow", "other", "slow"], "ok"),
    ] {
        let steps = topics
            .iter()
            .map(|topic| json!({"op": "publish", "topic": topic, "payload": ""}));
        rig.call(1, "txn", &json!({"then": Value::from_iter(steps)}));
        assert_eq!(outcome(&rig.answers()[0]), expected);
    }
}

#[test]
fn answers_that_a_client_does_not_take_become_errors_past_a_bound() {
    let mut rig = Rig::with(|config| config.limits.max_output_buffer = 4096);
    let stuck = rig.subscriber(
        &Connect {
            receive_maximum: 1,
            ..clean("stuck")
        },
        "me",
        1,
    );
    for limit in 1..=20 {
        rig.put_request(
            stuck,
            "kv/list",
            &json!({"limit": limit, "waitRevision": 0, "replyTo": "me"}),
            1,
        );
    }
    assert_eq!(rig.packets(stuck).len(), 20);
    rig.request(
        "kv/set",
        json!({"key": "k", "value": "x".repeat(1_000_000)}),
    );

    // One is in flight, and 17 take the queue 16 MiB past its limit.
    let replies = rig.payloads(stuck);
    assert_eq!(
        replies
            .iter()
            .filter(|reply| reply.len() > 1_000_000)
            .count(),
        18
    );
    assert!(replies.len() == 20 && replies[19].contains(r#""code":"limit""#));
}

#[test]
fn costly_requests_take_turns_with_other_clients() {
    let mut rig = Rig::new();
    rig.request(
        "kv/set",
        json!({"key": "big", "value": "x".repeat(600_000)}),
    );
    let [heavy, light] = ["heavy", "light"].map(|name| rig.subscriber(&clean(name), name, 0));
    let steps = json!([{"op": "kv/get", "key": "big"}, {"op": "kv/add", "key": "done", "by": 1}]);
    for _ in 0..10 {
        rig.put_request(heavy, "txn", &json!({"then": steps}), 0);
    }
    rig.put_request(
        light,
        "kv/get",
        &json!({"key": "done", "replyTo": "light"}),
        0,
    );
    rig.step_connection(|_| 0);
    rig.step_connection(|ready| ready - 1);
    assert_eq!(rig.replies(light)[0]["value"], 2);
    assert_eq!(rig.request("kv/get", json!({"key": "done"}))["value"], 10);
}

#[test]
fn a_subscription_finds_each_key_once_among_many_that_do_not_match() {
    let mut rig = Rig::new();
    for batch in 0..50 {
        let set = |n| json!({"op": "kv/set", "key": format!("c/{batch}-{n}/deep"), "value": 0});
        rig.request("txn", json!({"then": Value::from_iter((0..100).map(set))}));
    }
    rig.request("kv/set", json!({"key": "c/z", "value": "retained"}));
    let watcher = rig.connect(&clean("watcher"));
    rig.put(watcher, &Packet::Subscribe(subscription("$kv/c/+", 1)));
    rig.put_request(
        watcher,
        "kv/set",
        &json!({"key": "c/zz", "value": "live"}),
        0,
    );
    rig.settle();
    assert!(matches!(rig.take(watcher), Some(Got::SubAck(_))));
    let values: Vec<_> = rig
        .replies(watcher)
        .into_iter()
        .map(|entry| entry["value"].clone())
        .collect();
    assert_eq!(values, ["retained", "live"]);
}

#[test]
fn a_long_chain_of_wills_that_delete_sessions_runs_to_its_end() {
    let mut rig = Rig::new();
    for number in 0..3000 {
        let payload = json!({"clientId": number + 1}).to_string();
        let will = Will {
            topic: "$request/session/delete",
            payload: payload.as_bytes(),
            ..Will::default()
        };
        rig.dial(
            &Connect {
                will: Some(will),
                ..clean(&number.to_string())
            },
            Identity::Open,
        );
    }
    rig.call(1, "session/delete", &json!({"clientId": 0}));
    assert!(rig.core().state.clients().is_empty());
}

#[test]
fn a_transaction_is_judged_by_the_retained_messages_that_it_leaves() {
    let mut rig = Rig::with(|config| {
        config.limits.max_retained = 2;
        config.limits.max_retained_bytes = 1000;
    });
    let large = &*"x".repeat(600);
    let cases: [(&[_], _, &[_]); 6] = [
        (&[("a", "1"), ("b", "1"), ("c", "1")], "limit", &[]),
        (&[("a", large), ("b", large)], "limit", &[]),
        (&[("a", large), ("a", large), ("b", "1")], "ok", &["a", "b"]),
        (&[("c", large), ("a", "")], "ok", &["b", "c"]),
        (
            &[("b", ""), ("b", ""), ("d", "1"), ("e", "1")],
            "limit",
            &["b", "c"],
        ),
        (&[("d", "1"), ("d", "")], "ok", &["b", "c"]),
    ];
    for (call, (messages, expected, topics)) in (1..).zip(cases) {
        let steps = messages.iter().map(|(topic, payload)| {
            json!({"op": "publish", "topic": topic, "payload": payload, "retain": true})
        });
        rig.call(call, "txn", &json!({"then": Value::from_iter(steps)}));
        assert_eq!(outcome(&rig.answers()[0]), expected, "case {call}");
        let kept: Vec<_> = rig.look("#").into_iter().map(|it| it.topic).collect();
        assert_eq!(kept, topics, "case {call}");
    }
}

#[test]
fn a_list_starts_after_nothing_longer_than_its_longest_name() {
    let mut rig = Rig::new();
    let lists = [
        ("kv/list", 1024),
        ("room/list", 1024),
        ("service/list", 2049),
        ("session/list", 65_535),
    ];
    for (call, (op, longest)) in (1..).step_by(2).zip(lists) {
        rig.call(call, op, &json!({"after": "/".repeat(longest)}));
        rig.call(call + 1, op, &json!({"after": "/".repeat(longest + 1)}));
        let mut answers = rig.answers();
        answers.sort_by_key(|reply| reply["ok"] == false);
        let outcomes: Vec<_> = answers.iter().map(outcome).collect();
        assert_eq!(outcomes, ["ok", "bad-request"], "{op}");
    }
}

#[test]
fn seeking_a_group_that_is_not_there_says_so() {
    let mut rig = Rig::new();
    let fields = json!({"filter": "$share/typo/t", "from": "earliest"});
    rig.call(1, "session/seek", &fields);
    assert_eq!(outcome(&rig.answers()[0]), "not-found");
}

#[test]
fn any_error_makes_a_reason_string_and_one_line_of_the_log() {
    let plain = Code::Conflict.because(r#""é\n" isn't 1"#);
    assert_eq!(plain.one_line(), plain.to_string());
    for text in ["a\nWARN b", "\0", "\u{1B}[2J", "\u{85}", "\u{FFFF}", "é"] {
        let line = Code::ScriptError.because(text.repeat(70_000)).one_line();
        assert!(topic::is_clean_text(&line), "{text:?}");
        assert!(line.starts_with("script-error: ") && line.len() < 16_384);
    }
}

#[test]
fn wills_that_fall_due_together_write_a_bounded_amount_in_one_command() {
    let mut rig = Rig::new();
    let value = json!({"bulk": "x".repeat(900_000)});
    rig.request("kv/set", json!({"key": "k", "value": value}));
    for index in 0..15 {
        let merge = json!({"key": "k", "value": {"gone": index}}).to_string();
        let will = Will {
            topic: "$request/kv/merge",
            payload: merge.as_bytes(),
            ..Will::default()
        };
        rig.connect(&Connect {
            will: Some(will),
            ..clean(&index.to_string())
        });
    }
    rig.crash_for(0);
    rig.skip(60_000);
    rig.core().tick();
    assert_eq!(rig.core().state.store().revision(), 11);
    assert_eq!(rig.request("kv/get", json!({"key": "k"}))["version"], 16);
}
