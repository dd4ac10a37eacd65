//! Nodes of a cluster, in orders of events that the simulations seldom reach.

mod agreement;
mod detaching;
mod pieces;
mod returning;
mod settings;
mod upgrades;

use std::time::Duration;

use serde_json::json;

use super::client::{Got, clean, durable, message, retained, subscription};
use super::rig::Rig;
use super::stream::{advance_all, cluster, settle_all};
use crate::auth::Identity;
use crate::broker::order::ReplicaError;
use crate::log::sim::SimDisk;
use crate::mqtt::{Connect, Packet, Reason, Unsubscribe, Will};

pub fn started<const N: usize>() -> [Rig; N] {
    let mut rigs = cluster(N as u64, 0);
    for rig in &mut rigs {
        rig.config.history.max_size = 8 << 10;
        rig.start().unwrap();
    }
    settle_all(&mut rigs);
    rigs.try_into().ok().unwrap()
}

fn with_will(client_id: &str) -> Connect<'_> {
    let will = Will {
        topic: "wills",
        payload: b"gone",
        ..Will::default()
    };
    Connect {
        will: Some(will),
        ..clean(client_id)
    }
}

#[test]
fn a_node_that_is_cut_off_lets_its_clients_go_before_it_is_declared_dead() {
    let mut rigs = started::<2>();
    let watcher = rigs[0].subscriber(&clean("watcher"), "wills", 0);
    let link = rigs[1].connect(&with_will("a"));
    rigs[1].cut_off(true);
    rigs[1].put_publish(link, message("t", "x", 1));
    advance_all(&mut rigs, 15_000);
    assert_eq!(
        rigs[1].packets(link),
        [Got::Disconnect(Reason::SERVER_BUSY)]
    );
    assert!(!rigs[1].core().is_member());
    assert_eq!(rigs[0].core().cluster_status().unwrap().nodes.len(), 2);

    advance_all(&mut rigs, 3_000);
    assert_eq!(rigs[0].core().cluster_status().unwrap().nodes.len(), 1);
    advance_all(&mut rigs, 29_000);
    assert_eq!(rigs[0].packets(watcher), []);
    advance_all(&mut rigs, 1_000);
    rigs[1].cut_off(false);
    settle_all(&mut rigs);
    assert_eq!(rigs[0].payloads(watcher), ["gone"]);
    assert_eq!(rigs[1].look("$replay/earliest/#").len(), 1);
}

#[test]
fn clients_get_their_whole_grace_after_a_long_outage_of_the_stream() {
    let mut rigs = started::<2>();
    rigs[0].connect(&with_will("a"));
    rigs[1].connect(&with_will("b"));
    settle_all(&mut rigs);
    rigs.iter_mut().for_each(|rig| rig.cut_off(true));
    for _ in 0..120 {
        advance_all(&mut rigs, 1000);
        // The engine takes entries whether or not it can send them.
        rigs.iter_mut().for_each(|rig| _ = rig.core().next_entry());
    }
    rigs.iter_mut().for_each(|rig| rig.cut_off(false));
    advance_all(&mut rigs, 29_000);
    assert!(rigs.iter().all(|rig| rig.history.is_empty()));
    advance_all(&mut rigs, 2_000);
    assert!(rigs.iter().all(|rig| rig.history.len() == 2));
}

#[test]
fn a_node_that_returns_after_it_was_replaced_stops_and_its_replacement_goes_on() {
    let mut rigs = cluster(2, 0);
    rigs[1].seat.as_mut().unwrap().name = "node-0".into();
    // Its second start gives the replacement another process id.
    rigs[1].start().unwrap();
    rigs[1].kill();
    rigs[0].start().unwrap();
    rigs[0].settle();
    rigs[0].cut_off(true);
    advance_all(&mut rigs, 5_000);
    rigs[1].start().unwrap();
    advance_all(&mut rigs, 20_000);

    let [old, new] = &mut rigs[..] else {
        unreachable!()
    };
    let link = new.subscriber(&clean("stays"), "t", 1);
    old.cut_off(false);
    assert!(old.send_entry() && old.append_entry());
    new.publish(message("t", "x", 1));
    assert_eq!(new.payloads(link), ["x"]);

    let end = old.read_to_the_end();
    assert!(matches!(end, Err(ReplicaError::NameTaken(_))), "{end:?}");
}

#[test]
fn an_entry_written_on_a_lost_past_counts_nowhere_though_it_is_its_nodes_next() {
    let mut rigs = started::<2>();
    let link = rigs[1].connect(&clean("stale"));
    settle_all(&mut rigs);
    let [sound, stale] = &mut rigs;
    let stream = sound.stream().unwrap();
    let (fork, before) = (
        stream.borrow().entries.len(),
        sound.core().cluster_status().unwrap().nodes.len(),
    );
    sound.dial(&clean("lost"), Identity::Open);
    assert!(sound.send_entry() && sound.append_entry() && stale.apply_entry());
    stream.borrow_mut().lose_tail(1);

    // The stream is first too short for the entry's past, and then has another in its place.
    stale.put_publish(link, retained("t", "x", 1));
    assert!(stale.step_connection(|_| 0) && stale.send_entry() && stale.append_entry());
    let entry = stream.borrow().entries[fork].clone();
    stream.borrow_mut().entries.push(entry);
    assert!(stale.has_lost_its_past());
    assert_eq!(sound.look("t").len(), 0);
    assert_eq!(
        (
            stream.borrow().discarded,
            sound.core().cluster_status().unwrap().nodes.len()
        ),
        (2, before)
    );
}

#[test]
fn what_the_requests_of_one_entry_write_is_bounded() {
    let [mut a] = started();
    let step = |name: usize| json!({"key": "k", "value": {name.to_string(): "x".repeat(6000)}});
    (0..60).for_each(|name| _ = a.request("kv/merge", step(name)));
    let link = a.subscriber(&clean("eager"), "r", 0);
    for n in 0..100 {
        let merge = json!({"key": "k", "value": {"n": n}}).to_string();
        a.put_publish(link, message("$request/kv/merge", &merge, 0));
    }
    let last = r#"{"key":"small","value":1,"replyTo":"r"}"#;
    a.put_publish(link, message("$request/kv/set", last, 0));
    assert!(a.payloads(link).concat().contains("32 MiB"));
    a.request("kv/set", json!({"key": "small", "value": 1}));
}

#[test]
fn one_node_counts_what_a_request_publishes() {
    let mut rigs = started::<2>();
    rigs[0].request("publish", json!({"topic": "t", "payload": "x"}));
    advance_all(&mut rigs, 1000);
    assert_eq!(rigs[1].history.len(), 1);
    assert_eq!(rigs[1].core().stats().messages_received, 0);
}

#[test]
fn a_node_that_starts_later_gives_messages_the_same_times() {
    let mut rigs = cluster(2, 0);
    rigs[0].start().unwrap();
    rigs[0].settle();
    rigs[0].publish(message("t", "x", 1));
    advance_all(&mut rigs, 60_000);
    rigs[1].start().unwrap();
    advance_all(&mut rigs, 1000);
    assert_eq!(rigs[0].history.len(), 1);
    assert_eq!(rigs[0].history, rigs[1].history);
}

#[test]
fn the_clients_of_a_lone_broker_that_seeds_a_cluster_get_one_grace_on_all_nodes() {
    let mut rigs = cluster(2, 0);
    let seat = rigs[0].seat.take();
    rigs[0].disk = SimDisk::new(0);
    rigs[0].start().unwrap();
    rigs[0].connect(&with_will("a"));
    rigs[0].stop();
    rigs[0].seat = seat;
    rigs[0].start().unwrap();
    while rigs[0].step_writer() {}
    let [first, second] = &mut rigs[..] else {
        unreachable!()
    };
    second.restore_from(first, 0);
    second.config.sessions.restart_grace = Duration::from_secs(5);
    first.settle();
    second.start().unwrap();
    advance_all(&mut rigs, 29_000);
    assert!(rigs.iter().all(|rig| rig.history.is_empty()));
    advance_all(&mut rigs, 2_000);
    assert!(rigs.iter().all(|rig| rig.history.len() == 1));
}

#[test]
fn retained_messages_are_owed_on_every_node_once_suback_has_left() {
    let [mut a, mut b] = started();
    a.publish(retained("t", "x", 1));
    let link = a.connect(&durable("a"));
    a.put(link, &Packet::Subscribe(subscription("t", 1)));
    while a.take(link).is_none() {
        assert!(a.step_connection(|_| 0) || a.step_engine());
    }
    a.kill();
    b.settle();
    let link = b.resume(&durable("a"));
    assert_eq!(b.payloads(link), ["x"]);
}

#[test]
fn another_node_keeps_what_a_durable_replay_has_in_flight() {
    let mut rigs = started::<2>();
    let large = "x".repeat(1000);
    rigs[0].publish_all((0..3).map(|_| message("t", &large, 1)));
    rigs[0].publish_all((0..20).map(|_| message("flood", &large, 1)));
    rigs[0].publish(message("t", "kept", 1));
    advance_all(&mut rigs, 1000);
    let [a, b] = &mut rigs;
    let reader = Connect {
        receive_maximum: 3,
        ..durable("a")
    };
    let link = a.connect(&reader);
    a.put(
        link,
        &Packet::Subscribe(subscription("$replay/earliest/t", 1)),
    );
    assert!(a.step_connection(|_| 0) && a.send_entry() && a.append_entry() && a.apply_entry());
    a.cut_off(true);
    assert_eq!(a.packets(link).len(), 4);
    b.settle();
    for _ in 0..2 {
        b.checkpoint();
        b.advance(200);
    }
    a.cut_off(false);
    a.lose(link);
    let link = b.resume(&reader);
    let messages = b.messages(link);
    assert!(messages.len() == 4 && messages.iter().all(|it| !it.after_gap));
}

#[test]
fn a_group_is_told_when_retention_comes_between_an_assignment_and_its_entry() {
    let mut rigs = started::<2>();
    let large = "x".repeat(1000);
    rigs[0].publish_all((0..3).map(|_| message("t", &large, 1)));
    rigs[0].publish_all((0..20).map(|_| message("flood", &large, 1)));
    rigs[0].publish(message("t", "kept", 1));
    advance_all(&mut rigs, 1000);
    let [a, b] = &mut rigs;
    let link = b.connect(&clean("member"));
    b.put(
        link,
        &Packet::Subscribe(subscription("$share/g/$replay/earliest/t", 1)),
    );
    assert!(b.step_connection(|_| 0) && b.send_entry() && b.append_entry() && b.apply_entry());
    assert!(b.step_timers());
    a.settle();
    a.checkpoint();
    assert!(b.send_entry() && b.apply_entry());
    b.settle();
    assert!(matches!(b.take(link), Some(Got::SubAck(_))));
    let messages = b.messages(link).into_iter();
    assert!(
        messages
            .map(|it| (it.payload, it.after_gap))
            .eq([("kept".into(), true)])
    );
}

#[test]
fn a_session_that_recovery_changed_still_has_its_progress_reported() {
    let [mut a] = started();
    a.publish_all([retained("t/1", "1", 1), retained("t/2", "2", 1)]);
    let reader = Connect {
        receive_maximum: 1,
        ..durable("a")
    };
    let link = a.subscriber(&reader, "t/#", 1);
    let (packet_id, filters) = (1, vec!["t/#"]);
    a.put(
        link,
        &Packet::Unsubscribe(Unsubscribe { packet_id, filters }),
    );
    a.flush();
    a.crash_for(0);
    let link = a.resume(&reader);
    assert_eq!(a.payloads(link), ["1"]);
    a.subscribe(link, "u", 2);
    a.publish(message("u", "x", 2));
    assert_eq!(a.payloads(link), ["x"]);
}

#[test]
fn what_comes_while_a_sessions_node_is_silent_does_not_stay_past_max_backlog() {
    let mut rigs = cluster(2, 0);
    for rig in &mut rigs {
        rig.config.sessions.max_backlog = Some(2);
        rig.start().unwrap();
    }
    settle_all(&mut rigs);
    rigs[1].subscriber(&durable("a"), "t", 1);
    rigs[1].kill();
    rigs[0].publish_all(["1", "2", "3", "4"].map(|it| message("t", it, 1)));
    advance_all(&mut rigs, 20_000);
    let link = rigs[0].resume(&durable("a"));
    assert_eq!(rigs[0].payloads(link), ["3", "4"]);
}

#[test]
fn an_erasure_is_answered_once_every_living_node_has_applied_it() {
    let mut rigs = started::<3>();
    let admin = rigs[1].subscriber(&clean("admin"), "reply", 0);
    let request = || {
        message(
            "$request/history/erase",
            r#"{"filter":"t","replyTo":"reply"}"#,
            0,
        )
    };
    for returns in [true, false] {
        rigs[0].publish(message("t", "secret", 1));
        rigs[2].is_paused = true;
        rigs[1].put_publish(admin, request());
        advance_all(&mut rigs, 5_000);
        assert_eq!(rigs[1].packets(admin), []);
        rigs[2].is_paused = !returns;
        advance_all(&mut rigs, if returns { 0 } else { 15_000 });
        assert_eq!(
            rigs[1].payloads(admin),
            [r#"{"ok":true,"messages":1,"retained":0}"#]
        );
    }
}
