//! `history/erase`: what it names, who is spared what, and what is left in the files.

mod counted;

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::client::{Got, clean, durable, message, retained};
use super::plain::secrets_in;
use super::rig::Rig;
use crate::mqtt::position::format_time;
use crate::mqtt::{AckKind, Connect, Reason};

fn secret(number: usize) -> String {
    format!("5ec4e7{number:018}")
}

fn counts(rig: &mut Rig, fields: Value) -> [u64; 2] {
    let reply = rig.request("history/erase", fields);
    ["messages", "retained"].map(|name| reply[name].as_u64().unwrap())
}

/// Erases, after a dry run that must give the same counts.
fn erase(rig: &mut Rig, fields: Value) -> [u64; 2] {
    let mut dry_run = fields.clone();
    dry_run["dryRun"] = true.into();
    let expected = counts(rig, dry_run);
    assert_eq!(counts(rig, fields), expected);
    expected
}

fn payloads(rig: &mut Rig, filter: &str) -> Vec<String> {
    let messages = rig.look(filter);
    assert!(messages.iter().all(|it| !it.after_gap));
    messages.into_iter().map(|it| it.payload).collect()
}

/// The files that hold any of the first secrets.
fn holders(rig: &Rig, count: usize) -> Vec<String> {
    let secrets = BTreeSet::from_iter((0..count).map(secret));
    let files = rig.disk.files().into_iter();
    let holders = files.filter(|(_, bytes)| !secrets_in(bytes, &secrets).is_empty());
    holders.map(|(name, _)| name).collect()
}

fn assert_nothing_dropped(rig: &mut Rig) {
    assert_eq!(rig.core().stats().dropped.iter().sum::<u64>(), 0);
}

#[test]
fn positions_of_every_kind_bound_messages_and_retained_ones_alike() {
    let at = |seconds: u64| format_time(Rig::new().wall + 1000 * seconds).to_string();
    for (from, to, left) in [
        ("earliest", "latest", ""),
        ("2", "4", "0 3 4"),
        ("latest", "latest", "0 1 2 3 4"),
        ("4", "2", "0 1 2 3 4"),
        ("last-2", "latest", "0 1 2"),
        ("earliest", "last-2", "3 4"),
        ("last-9", "last-4", "1 2 3 4"),
        ("40s", "20s", "0 3 4"),
        (&at(10), &at(30), "0 3 4"),
        (&at(11), "5", "0 1 4"),
    ] {
        let mut rig = Rig::new();
        for number in 0..5 {
            rig.publish(retained(&format!("a/{number}"), &number.to_string(), 1));
            rig.advance(10_000);
        }
        let left = Vec::from_iter(left.split_whitespace());
        let count = 5 - left.len() as u64;
        let fields = json!({"filter": "a/#", "from": from, "to": to});
        assert_eq!(erase(&mut rig, fields), [count; 2], "{from} to {to}");
        for _ in 0..2 {
            assert_eq!(payloads(&mut rig, "$replay/1/#"), left, "{from} to {to}");
            assert_eq!(payloads(&mut rig, "#"), left, "{from} to {to}");
            rig.checkpoint();
        }
    }
}

#[test]
fn a_time_goes_by_what_each_message_shows_after_the_clock_has_stepped_back() {
    let mut rig = Rig::new();
    let start = rig.wall;
    for lap in ["first", "second"] {
        for second in 0..3 {
            rig.publish(message("a", &format!("{lap} {second}"), 1));
            rig.advance(1000);
        }
        rig.jump_wall(-3000);
    }
    let [from, to] = [1000, 2000].map(|ms| format_time(start + ms).to_string());
    assert_eq!(
        erase(&mut rig, json!({"filter": "a", "from": from, "to": to})),
        [2, 0]
    );
    let left = ["first 0", "first 2", "second 0", "second 2"];
    assert_eq!(payloads(&mut rig, "$replay/1/a"), left);
}

#[test]
fn a_count_that_history_falls_short_of_takes_nothing_older() {
    let mut rig = Rig::with(|config| config.history.exclude = vec!["a/raw".into()]);
    let away = rig.subscriber(&durable("away"), "a/#", 1);
    rig.disconnect(away);
    rig.publish(retained("a/raw", "kept", 1));
    let fields = json!({"filter": "a/#", "from": "last-2"});
    assert_eq!(erase(&mut rig, fields.clone()), [0, 0]);
    rig.publish(message("a/shown", "erased", 1));
    assert_eq!(erase(&mut rig, fields), [1, 0]);
    let away = rig.resume(&durable("away"));
    assert_eq!(rig.payloads(away), ["kept"]);
}

#[test]
fn what_is_published_after_the_request_stays() {
    let mut rig = Rig::new();
    rig.publish(retained("a/old", "old", 1));
    let admin = rig.connect(&clean("admin"));
    rig.holds_reads = true;
    rig.put_publish(
        admin,
        message("$request/history/erase", r#"{"filter":"a/#"}"#, 0),
    );
    rig.publish(retained("a/new", "new", 1));
    rig.holds_reads = false;
    assert_eq!(payloads(&mut rig, "#"), ["new"]);
    assert_eq!(payloads(&mut rig, "$replay/1/#"), ["new"]);
}

#[test]
fn subscribers_that_have_read_ahead_get_only_the_rest() {
    for filter in [
        "+/a",
        "$replay/1/+/a",
        "$share/g/+/a",
        "$share/g/$replay/1/+/a",
    ] {
        for is_wiped in [false, true] {
            let mut rig = Rig::new();
            let connect = Connect {
                receive_maximum: 1,
                ..durable("slow")
            };
            let slow = rig.subscriber(&connect, filter, 1);
            rig.disconnect(slow);
            let kept = Vec::from_iter((0..5).map(|it| format!("kept {it}")));
            for (number, kept) in kept.iter().enumerate() {
                rig.publish_all([message("y/a", kept, 1), message("x/a", &secret(number), 1)]);
            }
            let slow = rig.resume(&connect);
            let [Got::Message(first)] = &rig.packets(slow)[..] else {
                panic!("one message is in flight");
            };
            assert_eq!(erase(&mut rig, json!({"filter": "x/#"})), [5, 0]);
            if is_wiped {
                rig.checkpoint();
                assert_eq!(holders(&rig, 5), [""; 0]);
            }
            rig.put_ack(slow, AckKind::PubAck, first.packet_id);
            assert_eq!(rig.payloads(slow), kept[1..], "{filter}");
            assert_nothing_dropped(&mut rig);
        }
    }
}

#[test]
fn a_read_that_is_under_way_does_not_bring_them_back() {
    let mut rig = Rig::new();
    let away = rig.subscriber(&durable("away"), "+/a", 1);
    rig.disconnect(away);
    rig.publish_all([message("x/a", &secret(0), 1), message("y/a", "kept", 1)]);
    rig.crash_for(0);
    rig.holds_reads = true;
    let away = rig.resume(&durable("away"));
    let asker = rig.subscriber(&clean("reader"), "page", 0);
    let read = r##"{"filter":"#","replyTo":"page"}"##;
    rig.put_publish(asker, message("$request/history/read", read, 0));
    rig.settle();
    let reads = rig.run_reads_without_answering();
    assert_eq!(reads.len(), 2);
    rig.holds_reads = false;
    assert_eq!(erase(&mut rig, json!({"filter": "x/a"})), [1, 0]);
    for (read, answer) in reads {
        rig.core().finish_read(read, answer);
    }
    assert_eq!(rig.payloads(away), ["kept"]);
    let page = rig.payloads(asker).concat();
    assert!(
        page.contains("kept") && !page.contains(&secret(0)),
        "{page}"
    );
}

#[test]
fn a_window_is_sent_again_without_them_and_frees_their_packet_ids() {
    for restarts in [false, true] {
        let mut rig = Rig::new();
        rig.publish_all([retained("x/r", &secret(0), 1), retained("y/r", "kept", 1)]);
        rig.request("kv/set", json!({"key": "k", "value": secret(1)}));
        let client = rig.subscriber(&durable("client"), "$kv/#", 1);
        assert_eq!(rig.packets(client).len(), 1);
        rig.subscribe(client, "+/r", 2);
        rig.publish(message("x/r", &secret(2), 2));
        let Some(Got::Message(exactly_once)) = rig.packets(client).pop() else {
            panic!("it is in flight");
        };
        rig.lose(client);
        rig.request("kv/delete", json!({"key": "k"}));
        assert_eq!(erase(&mut rig, json!({"filter": "x/#"})), [2, 1]);
        assert_eq!(erase(&mut rig, json!({"filter": "$kv/k"})), [1, 0]);
        if restarts {
            rig.crash_for(0);
        }
        let client = rig.resume(&durable("client"));
        let [Got::Message(kept), release, Got::Message(deletion)] = &rig.packets(client)[..] else {
            panic!("only what is left is sent");
        };
        assert_eq!((&*kept.payload, &*deletion.payload), ("kept", ""));
        assert_eq!(
            *release,
            Got::Ack(AckKind::PubRel, exactly_once.packet_id, Reason::SUCCESS)
        );
        assert_nothing_dropped(&mut rig);
    }
}

#[test]
fn an_absent_subscriber_lets_go_of_them_and_loses_nothing() {
    let mut rig = Rig::new();
    let away = rig.subscriber(&durable("away"), "x", 1);
    rig.disconnect(away);
    rig.publish_all([message("x", "one", 1), message("x", "two", 1)]);
    rig.take_census();
    assert_eq!(erase(&mut rig, json!({"filter": "x"})), [2, 0]);
    rig.checkpoint();
    rig.take_census();
    let core = rig.core();
    assert_eq!(
        core.delivery
            .backlog_len(&core.view(), core.state.clients()["away"]),
        0
    );
    assert_nothing_dropped(&mut rig);
}

#[test]
fn keys_keep_their_present_values_however_many_they_are() {
    let mut rig = Rig::new();
    for value in [secret(0), "present".into()] {
        for batch in 0..24 {
            let set = |it| json!({"op": "kv/set", "key": format!("{batch}/{it}"), "value": value});
            rig.request("txn", json!({"then": Vec::from_iter((0..50).map(set))}));
        }
    }
    assert_eq!(erase(&mut rig, json!({"filter": "$kv/#"})), [1200, 0]);
    rig.checkpoint();
    assert_eq!(holders(&rig, 1), [""; 0]);
    for filter in ["$kv/#", "$replay/1/$kv/#"] {
        let values = payloads(&mut rig, filter);
        assert!(values.len() == 1200 && values.iter().all(|it| it.contains("present")));
    }
}

#[test]
fn an_old_value_is_not_taken_for_the_present_one_when_that_was_never_logged() {
    let mut rig = Rig::with(|config| config.history.exclude = vec!["$kv/#".into()]);
    let watcher = rig.subscriber(&durable("watcher"), "$kv/#", 1);
    rig.request("kv/set", json!({"key": "k", "value": secret(0)}));
    rig.disconnect(watcher);
    rig.request("session/delete", json!({"clientId": "watcher"}));
    rig.request("kv/set", json!({"key": "k", "value": "present"}));
    assert_eq!(erase(&mut rig, json!({"filter": "$kv/k"})), [1, 0]);
    rig.checkpoint();
    assert_eq!(holders(&rig, 1), [""; 0]);
}

#[test]
fn many_retained_messages_go_in_turns_that_a_crash_does_not_end() {
    let mut rig = Rig::new();
    let admin = rig.connect(&clean("admin"));
    for number in 0..3000 {
        rig.put_publish(admin, retained(&format!("x/{number}"), &secret(0), 0));
    }
    rig.publish(retained("y", "kept", 1));
    let dry_run = json!({"filter": "x/#", "dryRun": true});
    assert_eq!(counts(&mut rig, dry_run), [3000; 2]);
    rig.put_publish(
        admin,
        message("$request/history/erase", r#"{"filter":"x/#"}"#, 0),
    );
    while rig.core().state.retained().count == 3001 {
        assert!(
            rig.step_connection(|_| 0)
                || rig.step_timers()
                || rig.step_writer()
                || rig.step_reader()
        );
    }
    assert!(rig.core().state.retained().count > 1500);
    rig.core().delivery.sync_soon();
    while rig.step_writer() {}
    rig.crash_for(0);
    assert_eq!(payloads(&mut rig, "#"), ["kept"]);
    rig.checkpoint();
    assert_eq!(holders(&rig, 1), [""; 0]);
}

/// Secrets between other messages, in several segments and state files.
fn filled(seed: u64) -> (Rig, Vec<String>) {
    let (mut rig, mut rng) = (Rig::stopped(seed), fastrand::Rng::with_seed(seed));
    rig.config.history.max_size = 64 << 10;
    rig.start().unwrap();
    let kept =
        Vec::from_iter((0..20).map(|_| String::from_iter((0..900).map(|_| rng.lowercase()))));
    for (number, kept) in kept.iter().enumerate() {
        rig.publish_all([retained("x", &secret(number), 1), message("y", kept, 1)]);
        if number % 8 == 7 {
            rig.checkpoint();
        }
    }
    assert!(holders(&rig, 20).len() >= 4, "{:?}", holders(&rig, 20));
    (rig, kept)
}

#[test]
fn a_power_cut_at_any_write_of_a_wipe_loses_nothing_and_the_wipe_resumes() {
    for changes in 0.. {
        let (mut rig, kept) = filled(changes);
        assert_eq!(counts(&mut rig, json!({"filter": "x"})), [20, 1]);
        rig.disk.crash_after(changes);
        rig.checkpoint();
        let is_cut = rig.disk.has_crashed();
        rig.crash_for(0);
        assert_eq!(payloads(&mut rig, "$replay/1/#"), kept);
        rig.checkpoint();
        rig.crash_for(0);
        assert_eq!(holders(&rig, 20), [""; 0]);
        assert_eq!(payloads(&mut rig, "$replay/1/#"), kept);
        if !is_cut {
            return assert!(changes > 20);
        }
    }
}

#[test]
fn damage_is_wiped_and_is_still_a_gap() {
    let (mut rig, _) = filled(1);
    rig.stop();
    rig.disk.edit("0000000002.log", |bytes| {
        bytes[64..3000]
            .iter_mut()
            .step_by(500)
            .for_each(|it| *it ^= 1)
    });
    rig.start().unwrap();
    let gaps = |rig: &mut Rig| {
        let messages = rig.look("$replay/1/y").into_iter();
        Vec::from_iter(messages.map(|it| (it.offset, it.after_gap)))
    };
    let before = gaps(&mut rig);
    assert!(before.iter().any(|it| it.1));
    assert!(rig.disk.files().keys().any(|it| it.ends_with(".damaged")));
    erase(&mut rig, json!({"filter": "x"}));
    rig.checkpoint();
    rig.crash_for(0);
    assert_eq!(gaps(&mut rig), before);
    assert_eq!(holders(&rig, 20), [""; 0]);
    assert!(!rig.disk.files().keys().any(|it| it.ends_with(".damaged")));
}

#[test]
fn it_succeeds_while_all_other_writes_are_refused() {
    let (mut rig, mut kept) = filled(1);
    let away = rig.subscriber(&durable("away"), "$replay/1/y", 1);
    rig.disconnect(away);
    // A real disk has room for at least sixteen segments.
    let more = Vec::from_iter(kept.iter().cycle().take(200).cloned());
    rig.publish_all(more.iter().map(|it| message("y", it, 1)));
    kept.extend(more);
    // What is left is the margin, an eighth of the disk.
    rig.disk.set_capacity(rig.disk.used() * 8 / 7);
    for _ in 0..10 {
        rig.advance(1000);
        rig.take_census();
    }
    assert!(rig.core().delivery.fullness().check().is_err());
    assert_eq!(counts(&mut rig, json!({"filter": "x"})), [20, 1]);
    rig.checkpoint();
    assert_eq!(holders(&rig, 20), [""; 0]);
    let away = rig.resume(&durable("away"));
    assert_eq!(rig.payloads(away), kept);
}

#[test]
fn a_bad_request_names_its_field() {
    let mut rig = Rig::new();
    let admin = rig.subscriber(&clean("admin"), "reply", 0);
    for (mut fields, named) in [
        (json!({}), "filter"),
        (json!({"filter": "a/#/b"}), "filter"),
        (json!({"filter": "$share/g/a"}), "filter"),
        (json!({"filter": "a", "from": "yesterday"}), "from"),
        (json!({"filter": "a", "from": 99}), "from"),
        (json!({"filter": "a", "to": "soon"}), "to"),
        (json!({"filter": "a", "asOf": "now"}), "asOf"),
        (json!({"filter": "a", "asOf": 1}), "asOf"),
        (json!({"filter": "a", "asOf": "ff-0-0-0-0"}), "asOf"),
        (json!({"filter": "a", "dryRun": "yes"}), "dryRun"),
        (json!({"filter": "a", "dryrun": true}), "dryrun"),
    ] {
        fields["replyTo"] = "reply".into();
        rig.put_publish(
            admin,
            message("$request/history/erase", &fields.to_string(), 0),
        );
        let reply: Value = serde_json::from_str(&rig.payloads(admin).concat()).unwrap();
        assert_eq!(reply["error"]["code"], "bad-request", "{reply}");
        assert!(
            reply["error"]["message"].to_string().contains(named),
            "{reply}"
        );
    }
}
