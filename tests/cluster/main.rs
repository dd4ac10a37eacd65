//! Several brokers as one, on real NATS servers that each test starts on loopback.

#[path = "../requests/model.rs"]
mod model;
#[path = "../support/mod.rs"]
mod support;

mod bridges;
mod erasure;
mod failures;
mod folders;
mod load;
mod lost_tail;
mod nats;
mod nats_faults;
#[cfg(target_os = "linux")]
mod network;
mod one_broker;
mod one_client;
mod owed;
mod proxy;
mod recovery;
mod settings;
mod snapshots;
mod starting;
mod syncing;
mod users;

use std::thread;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use nats::Nats;
use support::{Broker, Setup};

const NAMES: [&str; 3] = ["a", "b", "c"];
/// One wait may span elections, a node's 18 s of silence and a catch-up, on a busy machine.
const PATIENCE: Duration = Duration::from_secs(120);

/// Polls less often as the wait goes on, to leave the machine to the nodes.
#[track_caller]
fn eventually<T>(what: &str, mut check: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = check() {
            return value;
        }
        let waited = start.elapsed();
        assert!(waited < PATIENCE, "timed out waiting until {what}");
        thread::sleep((waited / 16).clamp(Duration::from_millis(20), Duration::from_millis(250)));
    }
}

/// A node's configuration. `more` goes on in the `[cluster]` table.
fn config(node: &str, nats: &Nats, more: &str) -> String {
    config_for(node, &nats.urls(), nats.urls().len(), more)
}

fn config_for(node: &str, urls: &[String], replicas: usize, more: &str) -> String {
    format!(
        "[cluster]\nnode = {node:?}\nservers = {urls:?}\nreplicas = {replicas}\n\
         trust_sync = true\n{more}"
    )
}

fn joined(setup: Setup) -> Broker {
    let node = setup.start();
    await_health(&node);
    node
}

/// Three nodes that have joined.
fn start_nodes(nats: &Nats, more: &str) -> [Broker; 3] {
    let nodes = NAMES.map(|name| Setup::new(&config(name, nats, more)).start());
    nodes.iter().for_each(await_health);
    nodes
}

fn is_healthy(node: &Broker) -> bool {
    node.http().get("/healthz").status == 200
}

#[track_caller]
fn await_health(node: &Broker) {
    eventually("the node has joined", || is_healthy(node).then_some(()));
}

/// Checks that the clients keep their connections through a fault of one server, unless NATS is slow
/// to get over it. Returns once every node serves.
fn expect_no_lost_connection(nodes: &[Broker; 3], fail_and_await_leaders: impl FnOnce()) {
    /// One round of an election takes 4 to 9 s. A split vote needs another, and no lease covers that.
    const ONE_ELECTION: Duration = Duration::from_secs(10);
    let mut bystanders = [0, 1, 2].map(|node| nodes[node].client(NAMES[node]));
    let failed_at = Instant::now();
    fail_and_await_leaders();
    match failed_at.elapsed() {
        took if took > ONE_ELECTION => eprintln!("NATS had no leader for {took:?}"),
        _ => (bystanders.iter_mut()).for_each(|it| it.publish("still/here", "", 1)),
    }
    await_service(nodes);
}

/// The load's clients move on from a node that has lost touch, but the checks ask every node.
fn await_service(nodes: &[Broker]) {
    for node in nodes {
        eventually("the node serves", || {
            let reply = node.http().request("kv/get", json!({"key": "any"}));
            (reply["ok"] == true).then_some(())
        });
    }
}

#[track_caller]
fn metric(node: &Broker, series: &str) -> f64 {
    let text = node.http().get("/metrics").body;
    let value = (text.lines()).find_map(|line| line.strip_prefix(series)?.strip_prefix(' '));
    let value = value.unwrap_or_else(|| panic!("no {series} in {text}"));
    value.parse().unwrap()
}

#[track_caller]
fn await_nodes(node: &Broker, count: u8) {
    eventually("the number of nodes is right", || {
        (metric(node, "caddis_cluster_nodes") == f64::from(count)).then_some(())
    });
}

#[track_caller]
fn ok(reply: Value) -> Value {
    assert_eq!(reply["ok"], true, "{reply}");
    reply
}

/// All of a node's history, with offsets and times.
#[track_caller]
fn history(node: &Broker, filter: &str) -> Vec<Value> {
    let (mut messages, mut from) = (Vec::new(), Value::from("earliest"));
    loop {
        let request = json!({"filter": filter, "from": from, "limit": 1000});
        let page = ok(node.http().request("history/read", request));
        messages.extend_from_slice(page["messages"].as_array().unwrap());
        if page["more"] != true {
            return messages;
        }
        from = page["next"].clone();
    }
}
