//! What a bridge is owed, and how seeks, reloads and restores move it.

use serde_json::{Value, json};

use super::{Sink, bridge_for, bridge_with, broker_with, history, listed, publish, reload};
use crate::broker::tests::client::{clean, message, retained};
use crate::broker::tests::plain::{SECRET_LEN, secrets_in};
use crate::broker::tests::rig::Rig;
use crate::broker::tests::stream::{advance_all, cluster, settle_all};
use crate::mqtt::Publish;

fn started(filters: &[&str]) -> (Rig, Sink) {
    let bridge = bridge_for(filters);
    (broker_with(&bridge), Sink::new(&bridge, true))
}

fn error_of(rig: &mut Rig, op: &str, mut fields: Value) -> Value {
    let link = rig.subscriber(&clean("asker"), "reply", 0);
    fields["replyTo"] = "reply".into();
    rig.put_publish(
        link,
        message(&format!("$request/{op}"), &fields.to_string(), 0),
    );
    serde_json::from_str::<Value>(&rig.payloads(link).concat()).unwrap()["error"]["code"].take()
}

#[test]
fn every_matching_message_is_owed_once_through_retention_and_a_power_cut() {
    let (mut rig, mut sink) = started(&["a/#", "+/unkept", "a/b"]);
    rig.config.history.max_size = 8 << 10;
    rig.config.sessions.max_backlog = Some(1);
    rig.crash_for(0);
    let sent = [
        ("a/b", 0),
        ("a/unkept", 0),
        ("b/unkept", 1),
        ("other", 1),
        ("a", 2),
    ];
    rig.publish_all(sent.map(|(topic, qos)| message(topic, topic, qos)));
    for _ in 0..3 {
        publish(&mut rig, "flood", &[&*"x".repeat(1000); 20]);
        rig.checkpoint();
    }
    assert_eq!(history(&mut rig, "a/#"), [""; 0]);
    rig.publish(message("a/unkept", "late", 0));
    rig.flush();
    rig.crash_for(5000);
    rig.take_census();
    let expected = json!({
        "name": "b", "connected": false, "pending": 5, "lag": 6, "sent": 0, "received": 0, "dead": 0
    });
    assert_eq!(listed(&mut rig), expected);

    sink.settle(&mut rig);
    assert_eq!(
        sink.payloads(),
        ["a/b", "a/unkept", "b/unkept", "a", "late"]
    );
    let after = listed(&mut rig);
    assert_eq!(
        [&after["pending"], &after["lag"], &after["sent"]],
        [0, 0, 5]
    );
}

#[test]
fn nothing_is_sent_until_it_is_on_disk_and_that_is_asked_for() {
    let (mut rig, mut sink) = started(&["t"]);
    sink.settle(&mut rig);
    rig.holds_syncs = true;
    let link = rig.connect(&clean("device"));
    rig.core().take_woken_bridges();
    rig.put_publish(link, message("t", "x", 0));
    rig.settle();
    assert!(rig.core().take_woken_bridges());
    sink.settle(&mut rig);
    assert!(sink.rows.is_empty() && !rig.core().take_woken_bridges());
    rig.holds_syncs = false;
    rig.settle();
    assert!(rig.core().take_woken_bridges());
    sink.settle(&mut rig);
    assert_eq!(sink.payloads(), ["x"]);
}

#[test]
fn a_new_bridge_first_sends_the_retained_messages_and_only_once() {
    let mut rig = Rig::new();
    let topics = ["r/c", "r/a", "r/replaced", "other", "r/b"];
    rig.publish_all(topics.map(|it| retained(it, it, 1)));
    let bridge = bridge_for(&["r/#", "r/+"]);
    reload(&mut rig, std::slice::from_ref(&bridge));
    rig.publish(retained("r/replaced", "new", 1));
    assert_eq!(listed(&mut rig)["pending"], 4);

    // Each is committed, and the broker dies before it hears of that.
    let mut sink = Sink::new(&bridge, true);
    sink.batch_size = 1;
    for count in 1..=4 {
        while sink.rows.len() < count {
            assert!(sink.step(0, &mut rig) || rig.settle());
        }
        rig.crash_for(0);
    }
    sink.settle(&mut rig);
    assert_eq!(sink.payloads(), ["r/c", "r/a", "r/b", "new"]);
    assert!(sink.rows.iter().all(|it| it.retain));
}

#[test]
fn more_retained_messages_than_one_search_holds_are_all_sent() {
    let mut rig = Rig::new();
    let topics =
        Vec::from_iter((0..150).map(|n| format!("r/{}/{}", n * 37 % 150, "x".repeat(60_000))));
    rig.publish_all(topics.iter().map(|it| retained(it, "x", 0)));
    let bridge = bridge_for(&["r/#"]);
    reload(&mut rig, std::slice::from_ref(&bridge));
    let mut sink = Sink::new(&bridge, true);
    sink.settle(&mut rig);
    assert!(sink.rows.iter().map(|it| &it.topic).eq(&topics));
}

#[test]
fn from_counts_only_when_the_bridge_is_new() {
    for (from, expected) in [
        ("latest", &["2"][..]),
        ("earliest", &["1", "2", "3", "4"]),
        ("last-1", &["2", "3", "4"]),
        ("1s", &["2", "4"]),
    ] {
        let mut rig = Rig::new();
        rig.publish_all([
            message("a", "1", 1),
            retained("b", "2", 1),
            message("b", "3", 1),
        ]);
        rig.advance(5000);
        publish(&mut rig, "a", &["4"]);
        let out = json!([{"filter": "a"}, {"filter": "b"}]);
        let bridge = bridge_with(json!({"out": out, "from": from}));
        reload(&mut rig, std::slice::from_ref(&bridge));
        let mut sink = Sink::new(&bridge, true);
        sink.settle(&mut rig);
        rig.crash_for(0);
        sink.settle(&mut rig);
        assert_eq!(sink.payloads(), expected, "{from}");
    }
}

#[test]
fn a_seek_repeats_or_lets_go_and_what_it_finds_is_owed() {
    let (mut rig, mut sink) = started(&["t/#"]);
    publish(&mut rig, "t/1", &["1", "2"]);
    sink.settle(&mut rig);
    publish(&mut rig, "t/unkept", &["3"]);
    rig.request("bridge/seek", json!({"name": "b", "from": "2"}));
    assert_eq!(listed(&mut rig)["pending"], 2);
    rig.config.history.max_size = 8 << 10;
    rig.crash_for(0);
    for _ in 0..3 {
        publish(&mut rig, "flood", &[&*"x".repeat(1000); 20]);
        rig.checkpoint();
    }
    assert_eq!(history(&mut rig, "t/#"), [""; 0]);
    sink.settle(&mut rig);
    assert_eq!(sink.payloads(), ["1", "2", "2", "3"]);

    publish(&mut rig, "t/1", &["let go"]);
    rig.request("bridge/seek", json!({"name": "b", "from": "latest"}));
    publish(&mut rig, "t/1", &["4"]);
    sink.settle(&mut rig);
    assert_eq!(sink.payloads()[4..], ["4"]);
    assert!(sink.rows.is_sorted_by_key(|it| it.bookmark.position));
    for (fields, code) in [
        (json!({"name": "c", "from": "latest"}), "not-found"),
        (json!({"name": "b", "from": "999999999999"}), "bad-request"),
    ] {
        assert_eq!(error_of(&mut rig, "bridge/seek", fields), code);
    }
}

#[test]
fn a_bridge_that_has_left_the_configuration_keeps_what_it_was_owed_until_it_is_deleted() {
    let (mut rig, _) = started(&["t/#"]);
    let state = |rig: &mut Rig| {
        Vec::from_iter(
            rig.look("$SYS/broker/connection/+/state")
                .into_iter()
                .map(|it| it.payload),
        )
    };
    publish(&mut rig, "t/unkept", &["owed"]);
    assert_eq!(
        error_of(&mut rig, "bridge/delete", json!({"name": "b"})),
        "conflict"
    );
    reload(&mut rig, &[]);
    publish(&mut rig, "t/1", &["not owed"]);
    rig.checkpoint();
    rig.crash_for(0);
    assert_eq!(
        (listed(&mut rig)["pending"].take(), state(&mut rig)),
        (json!(1), vec!["0".into()])
    );

    let changed = bridge_with(json!({"out": [{"filter": "u", "remote_prefix": "site/"}]}));
    reload(&mut rig, std::slice::from_ref(&changed));
    rig.publish_all([message("t/1", "not owed", 1), message("u", "new", 1)]);
    let mut sink = Sink::new(&changed, true);
    sink.settle(&mut rig);
    assert!(
        sink.rows
            .iter()
            .map(|it| &it.topic)
            .eq(["site/t/unkept", "site/u"])
    );
    assert_eq!(state(&mut rig), ["1"]);

    reload(&mut rig, &[]);
    for was_there in [true, false] {
        assert_eq!(
            rig.request("bridge/delete", json!({"name": "b"}))["deleted"],
            was_there
        );
        assert!(listed(&mut rig).is_null() && state(&mut rig).is_empty());
        rig.crash_for(0);
    }
}

#[test]
fn a_message_goes_with_the_expiry_that_it_has_left_or_not_at_all() {
    let (mut rig, mut sink) = started(&["t"]);
    rig.publish_all(
        [("short", 5), ("long", 60)].map(|(payload, seconds)| Publish {
            expiry: Some(seconds),
            ..message("t", payload, 1)
        }),
    );
    rig.advance(10_000);
    sink.settle(&mut rig);
    assert!(
        sink.rows
            .iter()
            .map(|it| (&*it.payload, it.expiry))
            .eq([("long", Some(50))])
    );
    assert_eq!(listed(&mut rig)["pending"], 0);
}

#[test]
fn a_million_pending_messages_take_a_few_megabytes() {
    let mut backlog = crate::broker::state::Backlog::default();
    // No two are neighbours in the log, which is the worst case.
    (0..1_000_000).for_each(|n| backlog.push(1 + n * 1000, 100, &Default::default()));
    assert!(backlog.memory() < 4 << 20, "{}", backlog.memory());
}

#[test]
fn a_restored_peer_gets_again_what_history_holds_and_another_peer_does_not() {
    let mut rig = Rig::new();
    rig.publish_all([message("t/1", "before", 1), retained("t/r", "retained", 1)]);
    let bridge = bridge_for(&["t/#"]);
    reload(&mut rig, std::slice::from_ref(&bridge));
    let mut sink = Sink::new(&bridge, true);
    publish(&mut rig, "t/1", &["1", "2", "3"]);
    sink.settle(&mut rig);
    let all = sink.rows.clone();
    assert_eq!(sink.payloads(), ["retained", "1", "2", "3"]);
    for kept in [2, 1, 0] {
        sink.rows.truncate(kept);
        sink.bookmark = sink.rows.last().map(|it| it.bookmark);
        sink.cut(0, &mut rig);
        sink.advance(&mut rig, 500);
        assert_eq!(sink.rows, all, "{kept}");
    }

    let moved = bridge_with(json!({"url": "mqtt://elsewhere", "out": [{"filter": "t/#"}]}));
    reload(&mut rig, std::slice::from_ref(&moved));
    publish(&mut rig, "t/1", &["4"]);
    let mut sink = Sink::new(&moved, true);
    sink.settle(&mut rig);
    assert_eq!(sink.payloads(), ["4"]);
}

#[test]
fn a_restored_sender_repeats_nothing_and_its_new_messages_count() {
    for has_sought in [false, true] {
        let (mut rig, mut sink) = started(&["t"]);
        sink.settle(&mut rig);
        publish(&mut rig, "t", &["1"]);
        let mut copy = Rig::stopped(1);
        copy.restore_from(&rig, 1);
        (copy.config, copy.starts) = (rig.config.clone(), 10);
        rig.advance(1000);
        if has_sought {
            rig.request("bridge/seek", json!({"name": "b", "from": "earliest"}));
        }
        publish(&mut rig, "t", &["2"]);
        sink.settle(&mut rig);

        copy.wall = rig.wall;
        copy.start().unwrap();
        publish(&mut copy, "t", &["3"]);
        sink.settle(&mut copy);
        assert_eq!(sink.payloads(), ["1", "2", "3"], "{has_sought}");
        assert!(sink.rows.is_sorted_by_key(|it| it.bookmark.position));
    }
}

#[test]
fn erased_messages_reach_no_peer_and_stay_in_no_file() {
    let mut rig = Rig::with(|config| config.history.exclude = vec!["+/unkept".into()]);
    let secrets = ["1", "2", "3"].map(|it| format!("{it:7>SECRET_LEN$}"));
    rig.publish(retained("s/retained", &secrets[0], 1));
    let bridge = bridge_for(&["#"]);
    reload(&mut rig, std::slice::from_ref(&bridge));
    let mut sink = Sink::new(&bridge, true);
    sink.batch_size = 1;
    rig.publish_all([message("t", "first", 1), message("s/1", &secrets[1], 1)]);
    rig.publish_all([message("s/unkept", &secrets[2], 0), message("t", "last", 1)]);
    rig.request("history/erase", json!({"filter": "s/retained"}));
    // By now the bridge has read the others ahead.
    while sink.rows.is_empty() {
        assert!(sink.step(0, &mut rig) || rig.settle());
    }
    rig.request("history/erase", json!({"filter": "s/#"}));
    (0..2).for_each(|_| rig.checkpoint());
    for (name, bytes) in rig.disk.files() {
        assert!(
            secrets_in(&bytes, &secrets.clone().into()).is_empty(),
            "{name}"
        );
    }
    sink.settle(&mut rig);
    let sent = Vec::from_iter(sink.payloads().into_iter().filter(|it| !it.is_empty()));
    assert_eq!(sent, ["first", "last"]);
    assert_eq!(listed(&mut rig)["pending"], 0);
}

#[test]
fn max_rate_spreads_messages_evenly() {
    let (mut rig, mut sink) = started(&["t"]);
    sink.driver.max_rate = Some(100);
    publish(&mut rig, "t", &["x"; 150]);
    for ms in 0..1000 {
        sink.settle(&mut rig);
        assert!(sink.rows.len() <= 2 + ms / 10);
        rig.skip(1);
    }
    assert!(sink.rows.len() >= 99);
}

#[test]
fn a_cluster_moves_its_bridge_when_that_node_dies_but_not_to_a_node_that_differs() {
    let bridge = bridge_for(&["t"]);
    let other = bridge_with(json!({"url": "mqtt://stray", "out": [{"filter": "t"}]}));
    let mut rigs = cluster(3, 0);
    for (rig, config) in rigs.iter_mut().zip([&bridge, &other, &bridge]) {
        (rig.config.bridges, rig.config.apply_settings) = (vec![config.clone()], *config == bridge);
        rig.start().unwrap();
        rig.settle();
    }
    let (mut sink, mut stray) = (Sink::new(&bridge, true), Sink::new(&other, true));
    let mut run = |rigs: &mut [Rig], sink: &mut Sink, seconds, rows| {
        for _ in 0..seconds {
            while sink.rows.len() < rows
                && (stray.step(1, &mut rigs[1])
                    | sink.step(0, &mut rigs[0])
                    | sink.step(2, &mut rigs[2]))
            {
                settle_all(rigs);
            }
            advance_all(rigs, 1000);
        }
    };
    publish(&mut rigs[1], "t", &["1"]);
    run(&mut rigs, &mut sink, 4, 1);
    assert_eq!(
        (sink.payloads(), &listed(&mut rigs[1])["connected"]),
        (vec!["1"], &json!(true))
    );
    rigs[0].cut_power();
    publish(&mut rigs[1], "t", &["2"]);
    run(&mut rigs, &mut sink, 10, 9);
    assert_eq!(sink.payloads(), ["1"]);
    run(&mut rigs, &mut sink, 15, 9);
    assert_eq!(sink.payloads(), ["1", "2"]);
    assert!(stray.rows.is_empty() && rigs[1].core().cluster_status().unwrap().has_other_settings);
    assert_eq!(listed(&mut rigs[1])["sent"], 2);
}
