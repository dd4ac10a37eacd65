//! Looking at one client: its events, its connection and its trace, alone and across nodes.

use serde_json::{Value, json};

use super::client::{Got, clean, durable, message};
use super::cluster::started;
use super::rig::{Link, Rig};
use super::stream::{advance_all, settle_all};
use crate::mqtt::{Connect, Packet, Reason};

/// Asks on the first node, and lets `ms` pass for the others to answer in.
fn ask(rigs: &mut [Rig], op: &str, mut fields: Value, ms: u64) -> Value {
    let link = rigs[0].subscriber(&clean("asker"), "reply", 0);
    fields["replyTo"] = "reply".into();
    let (topic, payload) = (format!("$request/{op}"), fields.to_string());
    rigs[0].put_publish(link, message(&topic, &payload, 0));
    advance_all(rigs, ms);
    let reply = serde_json::from_str(&rigs[0].payloads(link).concat()).unwrap();
    rigs[0].disconnect(link);
    reply
}

/// Each event's name, or the first word of its reason, oldest first.
fn story(reply: &Value) -> Vec<&str> {
    let events = reply["events"].as_array().unwrap().iter().rev();
    let texts = events.map(|it| it["reason"].as_str().or(it["event"].as_str()).unwrap());
    texts.map(|it| it.split(':').next().unwrap()).collect()
}

fn lines(rig: &mut Rig, tracer: Link) -> Vec<Value> {
    let payloads = rig.payloads(tracer).into_iter();
    payloads
        .map(|it| serde_json::from_str(&it).unwrap())
        .collect()
}

fn packet_names(lines: &[Value]) -> String {
    let names = lines
        .iter()
        .map(|it| it["packet"].as_str().or(it["event"].as_str()).unwrap());
    Vec::from_iter(names).join(" ")
}

#[test]
fn events_tell_each_way_of_dropping_apart_on_whichever_node_it_happened() {
    let mut rigs = started::<3>();
    let connect = Connect {
        keep_alive: 2,
        ..clean("d")
    };
    let mut visit = |node: usize, end: fn(&mut Rig, Link)| {
        let link = rigs[node].dial(&connect, rigs[node].identity.clone());
        advance_all(&mut rigs, 10);
        end(&mut rigs[node], link);
        advance_all(&mut rigs, 10);
    };
    visit(1, Rig::disconnect);
    visit(2, Rig::lose);
    visit(0, |rig, link| rig.socket(link).to_broker.extend([0, 0]));
    visit(1, |_, _| {});
    visit(2, |_, _| {});
    advance_all(&mut rigs, 5000);
    let reply = ask(&mut rigs, "client/events", json!({"clientId": "d"}), 0);
    let causes = [
        "disconnect",
        "connection-lost",
        "protocol-error",
        "takeover",
        "keepalive",
    ];
    assert_eq!(story(&reply), causes.map(|it| ["connected", it]).concat());
    assert_eq!(reply["partial"], Value::Null);
}

#[test]
fn a_node_that_does_not_answer_delays_a_reply_only_so_long_and_its_death_is_an_event() {
    let mut rigs = started::<3>();
    rigs[2].connect(&durable("d"));
    rigs[2].kill();
    let fields = json!({"clientId": "d"});
    let reply = ask(&mut rigs, "client/events", fields.clone(), 2000);
    assert_eq!(reply, json!({"ok": true, "events": [], "partial": true}));
    advance_all(&mut rigs, 20_000);
    let reply = ask(&mut rigs, "client/events", fields.clone(), 0);
    assert_eq!(story(&reply), ["connection-lost"]);
    let session = &ask(&mut rigs, "session/get", fields, 0)["session"];
    assert_eq!(session["disconnectedAt"], reply["events"][0]["time"]);
}

#[test]
fn a_session_on_another_node_is_shown_and_disconnected() {
    let mut rigs = started::<2>();
    let connect = Connect {
        keep_alive: 60,
        ..durable("d")
    };
    let link = rigs[1].subscriber(&connect, "down", 1);
    for topic in ["up", "up", "down"] {
        rigs[1].put_publish(link, message(topic, "x", 0));
    }
    assert_eq!(rigs[1].payloads(link), ["x"]);
    let fields = json!({"clientId": "d"});
    for (is_online, since) in [(true, "connectedAt"), (false, "disconnectedAt")] {
        let session = &ask(&mut rigs, "session/get", fields.clone(), 0)["session"];
        let shown = ["online", "protocol", "keepalive", "received", "sent"].map(|it| &session[it]);
        assert_eq!(json!(shown), json!([is_online, "5", 60, 3, 1]));
        assert!(session[since].is_string() && session["address"].is_string());
        let reply = ask(&mut rigs, "session/disconnect", fields.clone(), 0);
        assert_eq!(reply["disconnected"], is_online);
    }
    let kicked = Got::Disconnect(Reason::ADMINISTRATIVE_ACTION);
    assert_eq!(rigs[1].packets(link), [kicked]);
    rigs[1].resume(&connect);
}

#[test]
fn figures_that_only_another_node_knows_are_marked_as_partial() {
    let mut rigs = started::<2>();
    for (node, connect) in [(0, clean("a")), (1, clean("b")), (1, durable("c"))] {
        rigs[node].subscriber(&connect, "jobs", 1);
    }
    let list = ask(&mut rigs, "session/list", json!({}), 0);
    for (id, mark) in [("a", json!(null)), ("b", json!(true)), ("c", json!(null))] {
        let mut listed = list["sessions"].as_array().unwrap().iter();
        assert_eq!(
            listed.find(|it| it["clientId"] == id).unwrap()["partial"],
            mark
        );
        let reply = ask(&mut rigs, "session/get", json!({"clientId": id}), 0);
        assert_eq!(reply["session"]["clientId"], id);
        assert_eq!(reply["session"]["partial"], mark);
    }
}

#[test]
fn a_trace_follows_its_client_from_node_to_node_and_is_not_in_the_stream() {
    let mut rigs = started::<2>();
    let tracer = rigs[0].subscriber(&clean("ops"), "$SYS/trace/a%2Fb", 1);
    let onlooker = rigs[0].subscriber(&clean("onlooker"), "$SYS/trace/#", 1);
    for node in [1, 0] {
        settle_all(&mut rigs);
        let link = rigs[node].connect(&clean("a/b"));
        rigs[node].put_publish(link, message("t", "x", 1));
        rigs[node].settle();
        rigs[node].lose(link);
        settle_all(&mut rigs);
        let names = packet_names(&lines(&mut rigs[0], tracer));
        assert_eq!(names, "CONNECT CONNACK PUBLISH PUBACK disconnected");
    }
    assert_eq!(rigs[0].packets(onlooker), []);
    let stored = rigs[0].stream().unwrap().borrow().entries.concat();
    assert!(!String::from_utf8_lossy(&stored).contains("CONNACK"));

    rigs[0].disconnect(tracer);
    settle_all(&mut rigs);
    assert!(rigs.iter_mut().all(|rig| !rig.core().state.has_traces()));
}

#[test]
fn a_flood_loses_lines_visibly_and_its_client_loses_nothing() {
    let mut rig = Rig::new();
    let link = rig.subscriber(&clean("d"), "t", 0);
    let tracer = rig.subscriber(&clean("ops"), "$SYS/trace/d", 0);
    (0..3000).for_each(|_| _ = rig.put_publish(link, message("t", "x", 0)));
    assert_eq!(rig.messages(link).len(), 3000);
    assert_eq!(rig.messages(tracer).len(), 2000);
    rig.advance(1000);
    rig.put(link, &Packet::PingReq);
    assert_eq!(lines(&mut rig, tracer)[0]["seq"], 6001);
}

#[test]
fn an_admin_who_traces_itself_gets_no_lines_about_lines() {
    let mut rig = Rig::new();
    let tracer = rig.subscriber(&clean("ops"), "$SYS/trace/ops", 0);
    rig.put_publish(tracer, message("t", "x", 0));
    assert_eq!(packet_names(&lines(&mut rig, tracer)), "SUBACK PUBLISH");
}

#[test]
fn a_durable_trace_goes_on_after_a_restart_with_nothing_from_meanwhile() {
    let mut rig = Rig::new();
    let tracer = rig.subscriber(&durable("ops"), "$SYS/trace/d", 1);
    rig.disconnect(tracer);
    rig.connect(&clean("d"));
    rig.crash_for(0);
    let tracer = rig.resume(&durable("ops"));
    rig.connect(&clean("d"));
    assert_eq!(packet_names(&lines(&mut rig, tracer)), "CONNECT CONNACK");
}

#[test]
fn a_search_that_passes_many_sessions_takes_turns() {
    let mut rig = Rig::new();
    for number in 0..30 {
        rig.connect(&clean(&format!("{number:02}{}", "x".repeat(50_000))));
    }
    rig.connect(&clean("the Needle"));
    let link = rig.subscriber(&clean("asker"), "reply", 0);
    let request = r#"{"search":"nEEDLE","replyTo":"reply"}"#;
    rig.put_publish(link, message("$request/session/list", request, 0));
    assert_eq!(rig.packets(link), []);
    rig.advance(5);
    let reply: Value = serde_json::from_str(&rig.payloads(link).concat()).unwrap();
    let [session] = &reply["sessions"].as_array().unwrap()[..] else {
        panic!("{reply}")
    };
    assert_eq!(session["clientId"], "the Needle");
}
