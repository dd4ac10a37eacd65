//! NATS loses its last entries, which is done here by putting back an earlier copy of its store.

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::proxy::Proxy;
use crate::support::{Broker, Setup};
use crate::{Nats, await_health, config, config_for, is_healthy, metric, ok};

fn take_lock(node: &Broker, holder: &str) -> Value {
    let request = json!({"key": "lock", "value": holder, "ifVersion": 0});
    node.http().request("kv/set", request)
}

fn holder(node: &Broker) -> Value {
    node.http().request("kv/get", json!({"key": "lock"}))["value"].take()
}

fn grow_past(node: &Broker, sequence: f64) {
    let mut client = node.client("filler");
    while metric(node, "caddis_cluster_sequence") <= sequence + 20.0 {
        client.publish("filler", "", 1);
    }
}

#[track_caller]
fn expect_advice(log: &str) {
    let parts = [
        "has lost acknowledged writes",
        "caddis data detach",
        "empty folder",
    ];
    assert!(parts.iter().all(|part| log.contains(part)), "{log}");
}

#[test]
#[ignore = "needs nats-server"]
fn a_stream_that_has_gone_back_stops_its_nodes() {
    let mut nats = Nats::single().claimed();
    let mut node = Setup::new(&config("a", &nats, "")).start();
    await_health(&node);
    nats.servers[0].save_store();
    grow_past(&node, 100.0);
    nats.servers[0].put_store_back();
    assert!(!node.wait().success());
    expect_advice(&node.log());
}

#[test]
#[ignore = "needs nats-server"]
fn one_server_that_answers_from_an_old_state_is_not_believed() {
    let mut nats = Nats::single().claimed();
    let sound = &mut nats.servers[0];
    let mut node = Setup::new(&config_for(
        "a",
        &[format!("nats://{}", sound.address)],
        1,
        "",
    ))
    .start();
    await_health(&node);
    node.stop();
    sound.save_store();
    let mut stale = sound.stale_twin();
    let urls = [sound.address, stale.address].map(|it| format!("nats://{it}"));
    node.set_config(&config_for("a", &urls, 1, ""));
    node.restart();
    await_health(&node);
    ok(take_lock(&node, "first"));

    // The node wakes to a closed connection with both servers up, and tries the other one first.
    stale.start();
    node.signal(Signal::STOP);
    sound.kill();
    sound.start();
    node.signal(Signal::CONT);
    node.wait_for_log(&["leaving a NATS server", "ends at entry"]);
    await_health(&node);
    assert_eq!(holder(&node), "first");
}

#[test]
#[ignore = "needs nats-server"]
fn a_node_does_not_start_on_a_lost_past_though_the_stream_has_grown_past_it() {
    let mut nats = Nats::single().claimed();
    let mut stale = Setup::new(&config("a", &nats, "")).start();
    await_health(&stale);
    nats.servers[0].save_store();
    ok(take_lock(&stale, "first"));
    let sequence = metric(&stale, "caddis_cluster_sequence");
    stale.stop();
    nats.servers[0].put_store_back();

    let sound = Setup::new(&config("b", &nats, "")).start();
    await_health(&sound);
    grow_past(&sound, sequence);
    ok(take_lock(&sound, "second"));
    let said = stale.refusal();
    expect_advice(&said);
    assert!(!said.contains("joined the cluster"), "{said}");

    std::fs::remove_dir_all(stale.data_dir()).unwrap();
    stale.restart();
    await_health(&stale);
    assert_eq!(holder(&stale), "second");
}

#[test]
#[ignore = "needs nats-server"]
fn a_node_that_ran_through_the_loss_stops_and_leaves_the_others_alone() {
    let mut nats = Nats::single().claimed();
    let proxy = Proxy::to(nats.servers[0].address);
    let mut stale = Setup::new(&config_for("a", std::slice::from_ref(&proxy.url), 1, "")).start();
    await_health(&stale);
    nats.servers[0].save_store();
    ok(take_lock(&stale, "first"));
    let sequence = metric(&stale, "caddis_cluster_sequence");
    let mut client = stale.client("client");
    proxy.set_cut(true);
    client.publish("$request/kv/set", r#"{"key":"lock","value":"unsent"}"#, 0);
    nats.servers[0].put_store_back();

    let sound = Setup::new(&config("b", &nats, "")).start();
    await_health(&sound);
    grow_past(&sound, sequence);
    ok(take_lock(&sound, "second"));
    proxy.set_cut(false);
    assert!(!stale.wait().success());
    expect_advice(&stale.log());
    assert!(is_healthy(&sound));
    assert_eq!(holder(&sound), "second");
}

#[test]
#[ignore = "needs nats-server"]
fn a_snapshot_of_a_lost_past_is_never_restored_and_a_sound_node_replaces_it() {
    const MORE: &str = "stream_size = '1MiB'\n[history]\nexclude = ['noise']";
    let mut nats = Nats::single();
    let mut sound = Setup::new(&config("b", &nats, MORE)).start();
    await_health(&sound);
    sound.stop();
    nats.servers[0].save_store();
    let mut stale = Setup::new(&config("a", &nats, MORE)).start();
    await_health(&stale);
    ok(take_lock(&stale, "first"));
    let mut client = stale.client("noisy");
    (0..30).for_each(|_| client.publish("noise", [0; 50_000], 1));
    stale.wait_for_log(&["stored a snapshot"]);
    stale.kill();
    nats.servers[0].put_stream_back("caddis");

    let new = Setup::new(&config("c", &nats, MORE)).start();
    new.wait_for_log(&["does not go on from the snapshot"]);
    assert!(!new.log().contains("restoring"));
    sound.restart();
    await_health(&sound);
    ok(take_lock(&sound, "second"));
    await_health(&new);
    assert_eq!(holder(&new), "second");
}
