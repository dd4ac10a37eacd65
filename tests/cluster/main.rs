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
use support::{Broker, PATIENCE, Setup, eventually};

const NAMES: [&str; 3] = ["a", "b", "c"];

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
    // Founding takes several elections and many syncs, which a busy machine stretches.
    let deadline = Instant::now() + 4 * PATIENCE;
    while !is_healthy(node) {
        assert!(Instant::now() < deadline, "the node has not joined");
        thread::sleep(Duration::from_millis(50));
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
