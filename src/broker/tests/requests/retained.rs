//! Searching, listing and clearing many retained messages.

use std::sync::Arc;

use serde_json::{Value, json};

use crate::auth::{Identity, Policy};
use crate::broker::tests::client::{Got, clean, durable, message, retained, subscription};
use crate::broker::tests::cluster::started;
use crate::broker::tests::rig::Rig;
use crate::broker::tests::stream::{advance_all, settle_all};
use crate::mqtt::Packet;

/// Retains `site/<n>/cmd` for each number below `count`.
fn furnish(rig: &mut Rig, count: usize) {
    let link = rig.connect(&clean("publisher"));
    for number in 0..count {
        rig.put_publish(link, retained(&format!("site/{number}/cmd"), "x", 0));
    }
    rig.disconnect(link);
}

fn topics(reply: &Value) -> Vec<&str> {
    let messages = reply["messages"].as_array().unwrap().iter();
    messages.map(|it| it["topic"].as_str().unwrap()).collect()
}

#[test]
fn searches_that_find_little_share_one_budget_and_all_finish() {
    let mut rig = Rig::stopped(0);
    rig.policy = Arc::new(Policy::with_acl(
        "pattern write #\npattern read site/%c/#",
        &[],
    ));
    rig.identity = Identity::Anonymous;
    rig.start().unwrap();
    furnish(&mut rig, 1000);
    let links = Vec::from_iter((980..1000).map(|id| rig.connect(&clean(&id.to_string()))));
    for &link in &links {
        rig.put(link, &Packet::Subscribe(subscription("#", 0)));
    }
    while rig.step_connection(|_| 0) {}
    // Each has to pass nearly all the messages, and one budget is enough for only a few to.
    let mut packets = Vec::from_iter(
        links
            .iter()
            .map(|&it| Vec::from_iter(std::iter::from_fn(|| rig.take(it)))),
    );
    let served = packets.iter().filter(|it| it.len() == 2).count();
    assert!((1..=5).contains(&served), "{served}");
    for ((&link, packets), id) in links.iter().zip(&mut packets).zip(980..) {
        packets.extend(rig.packets(link));
        let topic = format!("site/{id}/cmd");
        assert!(matches!(&packets[..], [Got::SubAck(_), Got::Message(it)] if it.topic == topic));
    }
}

#[test]
fn a_large_retained_message_is_sent_again_only_while_it_is_still_retained() {
    let (mut rig, large) = (Rig::new(), "x".repeat(2000));
    rig.publish_all(["t/kept", "t/replaced"].map(|topic| retained(topic, &large, 1)));
    let link = rig.subscriber(&durable("reader"), "t/#", 1);
    assert_eq!(rig.packets(link).len(), 2);
    rig.lose(link);
    rig.publish(retained("t/replaced", "new", 1));
    let link = rig.resume(&durable("reader"));
    assert_eq!(rig.payloads(link), [&large, "new"]);
}

#[test]
fn a_list_has_what_a_subscriber_would_get_with_its_times_through_a_crash() {
    let mut rig = Rig::new();
    rig.publish(retained("a/early", "1", 1));
    rig.advance(5000);
    furnish(&mut rig, 3000);
    rig.publish(retained("a/late", "2", 1));
    rig.crash_for(60_000);

    let reply = rig.request("retained/list", json!({"filter": "a/+"}));
    let item =
        |time, topic, payload| json!({"time": time, "topic": topic, "qos": 1, "payload": payload});
    let expected = [
        item("2027-01-01T00:00:00.000Z", "a/early", "1"),
        item("2027-01-01T00:00:05.000Z", "a/late", "2"),
    ];
    assert_eq!(
        (&reply["messages"], &reply["more"]),
        (&json!(expected), &json!(false))
    );

    let (mut listed, mut has_more) = (Vec::<String>::new(), true);
    while has_more {
        let fields = json!({"filter": "+/+/cmd", "after": listed.last(), "limit": 1500});
        let page = rig.request("retained/list", fields);
        assert_eq!(topics(&page).len(), 1500);
        listed.extend(topics(&page).into_iter().map(String::from));
        has_more = page["more"] == true;
    }
    assert!(
        listed
            .into_iter()
            .eq(rig.look("+/+/cmd").into_iter().map(|it| it.topic))
    );

    rig.request("kv/set", json!({"key": "k/1", "value": 1}));
    rig.core().announce("$SYS/broker/uptime", b"1");
    assert_eq!(
        topics(&rig.request("retained/list", json!({"filter": "$kv/+/1"}))),
        ["$kv/k/1"]
    );
    let system = rig.request("retained/list", json!({"filter": "$SYS/#"}));
    assert_eq!(
        topics(&system),
        ["$SYS/broker/uptime", "$SYS/clients/asker"]
    );
}

#[test]
fn an_acknowledged_deletion_goes_on_after_a_crash_and_spares_what_came_later() {
    for turns in 0..3 {
        let mut rig = Rig::new();
        furnish(&mut rig, 1200);
        let away = rig.subscriber(&durable("away"), "site/999/#", 1);
        assert_eq!(rig.payloads(away), ["x"]);
        rig.disconnect(away);
        let admin = rig.connect(&clean("admin"));
        rig.put_publish(
            admin,
            message("$request/retained/delete", r#"{"filter":"site/#"}"#, 1),
        );
        rig.put_publish(admin, retained("site/998/cmd", "later", 1));
        while rig.step_connection(|_| 0) {}
        (0..turns).for_each(|_| assert!(rig.step_timers()));
        while rig.step_writer() || rig.step_connection(|_| 0) {}
        assert!(matches!(rig.take(admin), Some(Got::Ack(..))));
        let left = rig.core().state.retained().count;
        assert!(
            left + turns * 600 >= 1200 && left > 1,
            "a turn is bounded, yet {left} are left"
        );

        rig.crash_for(0);
        rig.settle();
        let left = rig.look("#");
        assert!(
            matches!(&left[..], [it] if it.payload == "later"),
            "{}",
            left.len()
        );
        let away = rig.resume(&durable("away"));
        assert_eq!(rig.payloads(away), [""]);
    }
}

#[test]
fn every_node_deletes_the_same_though_the_one_that_asked_dies() {
    let mut rigs = started::<3>();
    furnish(&mut rigs[0], 1500);
    let deletion = json!({"filter": "site/7/#"});
    assert_eq!(rigs[1].request("retained/delete", deletion)["deleted"], 1);
    settle_all(&mut rigs);
    // This node's blocks now end elsewhere than the others'.
    rigs[2].checkpoint();
    rigs[2].crash_for(0);
    settle_all(&mut rigs);

    let admin = rigs[0].connect(&clean("admin"));
    rigs[0].put_publish(
        admin,
        message("$request/retained/delete", r#"{"filter":"+/+/cmd"}"#, 1),
    );
    while rigs[0].step_connection(|_| 0) || rigs[0].step_engine() {}
    assert_eq!(rigs[0].core().state.retained().count, 1499);
    rigs[0].kill();
    advance_all(&mut rigs[1..], 1000);
    for rig in &mut rigs[1..] {
        assert_eq!(rig.core().state.retained().count, 0);
    }
}
