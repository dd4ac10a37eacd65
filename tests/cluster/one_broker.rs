//! To clients, the nodes are one broker.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use serde_json::json;

use crate::nats::JETSTREAM;
use crate::support::{Connect, Reason, V5, V311, Will, bulky, caddis, durable};
use crate::{Nats, await_health, await_nodes, eventually, history, metric, ok, start_nodes};

#[test]
#[ignore = "needs nats-server"]
fn messages_and_sessions_span_nodes() {
    let nats = Nats::single().claimed();
    let nodes = start_nodes(&nats, "");
    let [a, b, c] = &nodes;
    let mut publisher = a.client("publisher");

    let (mut on_b, mut on_c) = (b.client("on-b"), c.connect(&Connect::new(V311, "on-c")));
    on_b.subscribe("t", 2);
    on_c.subscribe("t", 2);
    for level in [0, 1, 2] {
        publisher.publish("t", level.to_string(), level);
        on_b.expect([level.to_string()]);
        on_c.expect([level.to_string()]);
    }
    let histories = nodes.each_ref().map(|node| history(node, "t"));
    assert_eq!(histories[0].len(), 3);
    assert!(histories.iter().all(|it| *it == histories[0]));
    on_b.subscribe(&format!("$replay/{}/t", histories[0][1]["offset"]), 1);
    on_b.expect(["1", "2"]);

    publisher.retain("state", "on");
    on_c.subscribe("state", 1);
    assert!(on_c.expect(["on"])[0].retain);

    let mut first = b.connect(&durable(V5, "roamer"));
    first.subscribe("mail", 1);
    publisher.publish_all("mail", ["read", "unread"], 1);
    first.expect(["read"]);
    first.receive_unacked();
    first.ping();
    let mut second = c.connect(&durable(V5, "roamer"));
    assert!(second.accepted.session_present);
    first.expect_disconnect(Reason::SESSION_TAKEN_OVER);
    // An acknowledgement that its node had yet to report is as good as lost.
    while second.receive().text() != "unread" {}
    second.disconnect();
    publisher.publish("mail", "later", 1);
    a.connect(&durable(V5, "roamer")).expect(["later"]);

    // A node that gives no sign of life for a second is taken for lost, and then no will is due.
    let mut ids = (0..).map(|it| format!("mortal-{it}"));
    let (mut watcher, last) = eventually("a client moves within a second", || {
        let id = ids.next()?;
        let mut watcher = b.client(&format!("watcher-of-{id}"));
        watcher.subscribe(&id, 1);
        let mortal = Connect {
            will: Some(Will {
                topic: &id,
                payload: b"bye",
                ..Will::default()
            }),
            ..Connect::new(V5, &id)
        };
        let (_taken_over, start) = (a.connect(&mortal), Instant::now());
        let last = c.connect(&mortal);
        (start.elapsed() < Duration::from_secs(1)).then_some((watcher, last))
    });
    watcher.expect(["bye"]);
    drop(last);
    watcher.expect(["bye"]);
    watcher.expect_silence();
    on_b.expect_silence();
}

#[test]
#[ignore = "needs nats-server"]
fn the_largest_packet_passes_whatever_the_max_payload_of_nats_is() {
    let nats = Nats::configured(&format!("{JETSTREAM}max_payload: 64KB")).started();
    let [a, b, _c] = start_nodes(&nats, "[limits]\nmax_packet_size = '3MiB'");
    let (mut publisher, mut subscriber) = (a.client("publisher"), b.client("subscriber"));
    subscriber.subscribe("t", 1);
    assert_eq!(publisher.accepted.maximum_packet_size, 3 << 20);
    let payload = bulky(1, (3 << 20) - 16);
    publisher.publish("t", &payload, 1);
    assert!(subscriber.receive().text() == payload);

    let value = "v".repeat(900_000);
    ok(a.http()
        .request("kv/set", json!({"key": "k", "value": value})));
    assert!(subscriber.request("kv/get", json!({"key": "k"}))["value"] == value);
}

#[test]
#[ignore = "needs nats-server"]
fn a_group_spans_nodes() {
    let nats = Nats::single().claimed();
    let nodes = start_nodes(&nats, "");
    let mut members = [0, 1, 2].map(|node| nodes[node].client(&format!("member-{node}")));
    for member in &mut members {
        member.subscribe("$share/g/jobs", 1);
    }
    let jobs = (0..90).map(|job| job.to_string());
    (nodes[0].client("boss")).publish_all("jobs", jobs.clone(), 1);
    let (mut done, mut busy) = (Vec::new(), BTreeSet::new());
    eventually("every job is done", || {
        for (index, member) in members.iter_mut().enumerate() {
            for message in member.drain() {
                done.push(message.text().parse::<u32>().unwrap());
                busy.insert(index);
            }
        }
        (done.len() >= 90).then_some(())
    });
    done.sort_unstable();
    assert_eq!(done, Vec::from_iter(0..90));
    assert_eq!(busy.len(), 3);
}

#[test]
#[ignore = "needs nats-server"]
fn requests_span_nodes() {
    let nats = Nats::single().claimed();
    let nodes = start_nodes(&nats, "");
    let [mut a, mut b, mut c] = [0, 1, 2].map(|node| nodes[node].client(&node.to_string()));

    c.send_request("kv/get", json!({"key": "k", "waitVersion": 0}));
    ok(a.request("kv/set", json!({"key": "k", "value": 0})));
    assert_eq!(c.response()["version"], 1);
    for value in 1..30 {
        ok(a.request("kv/add", json!({"key": "k", "by": 1})));
        let http = nodes[1 + value % 2].http();
        assert_eq!(http.request("kv/get", json!({"key": "k"}))["value"], value);
    }

    ok(b.request(
        "service/register",
        json!({"service": "chat", "instance": "1"}),
    ));
    let room = json!({"id": "r", "serial": "s", "service": "chat"});
    assert_eq!(ok(a.request("room/create", room))["room"]["server"], "1");
    c.send_request("room/get", json!({"id": "r", "waitActive": true}));
    ok(b.request("room/activate", json!({"id": "r", "serial": "s"})));
    assert_eq!(c.response()["room"]["state"], "active");
    b.disconnect();
    eventually("the room goes with its instance", || {
        (c.request("room/get", json!({"id": "r"}))["ok"] == false).then_some(())
    });

    if cfg!(feature = "scripts") {
        let source = json!({"source": "return redis.call('INCR', KEYS[1])"});
        let run = json!({"sha": ok(a.request("script/load", source))["sha"], "keys": ["n"]});
        std::thread::scope(|scope| {
            for http in nodes.iter().map(|node| node.http()) {
                let run = run.clone();
                scope.spawn(move || {
                    (0..20).for_each(|_| drop(ok(http.request("script/run", run.clone()))))
                });
            }
        });
        assert_eq!(ok(c.request("script/run", run))["result"], 61);
    }
}

#[test]
#[ignore = "needs nats-server"]
fn metrics_show_the_nodes_and_a_stopped_one_leaves_at_once() {
    let nats = Nats::single().claimed();
    let [mut a, b, _c] = start_nodes(&nats, "");
    await_nodes(&b, 3);
    let mut client = a.client("client");
    client.subscribe("$SYS/broker/version", 0);
    client.receive();
    ok(b.http().request("kv/get", json!({"key": "k"})));
    assert_eq!(metric(&b, "caddis_cluster_member"), 1.0);
    assert_eq!(metric(&b, r#"caddis_cluster_node_self{node="b"}"#), 1.0);
    assert_eq!(
        metric(&b, r#"caddis_cluster_node_connections{node="a"}"#),
        1.0
    );
    assert!(metric(&b, r#"caddis_cluster_node_lag_entries{node="c"}"#) < 10.0);

    let expected = format!("c {} ", env!("CARGO_PKG_VERSION"));
    eventually("the command shows that the nodes agree", || {
        let output = caddis()
            .args(["cluster", "status"])
            .env("CADDIS_URL", b.url("mqtt"))
            .output();
        let table = String::from_utf8(output.unwrap().stdout).unwrap();
        let row = Vec::from_iter(table.lines().nth(3).unwrap().split_whitespace()).join(" ");
        (row.starts_with(&expected) && row.ends_with(" same same")).then_some(())
    });

    a.stop();
    client.expect_disconnect(Reason::SERVER_SHUTTING_DOWN);
    ok(b.http().request("kv/get", json!({"key": "k"})));
    assert_eq!(metric(&b, "caddis_cluster_nodes"), 2.0);
    a.restart();
    await_health(&a);
    assert!(!a.log().contains("restoring"));
}
