//! Failures under load, with three NATS servers and three nodes.

use rustix::process::Signal;
use serde_json::json;

use crate::load::Load;
use crate::proxy::Proxy;
use crate::support::{Broker, Client, Connect, Packet, Reason, Setup, V5, Will, message, qos};
use crate::{
    NAMES, Nats, await_health, await_nodes, config, config_for, eventually,
    expect_no_lost_connection, history, is_healthy, ok, start_nodes,
};

const SHORT_GRACE: &str = "[sessions]\nrestart_grace = '1s'";

/// A client with a will, and an ephemeral key of its own name.
fn mortal(node: &Broker, id: &str) -> Client {
    let mut client = node.connect(&Connect {
        will: Some(Will {
            topic: "gone",
            payload: id.as_bytes(),
            qos: qos(1),
            ..Will::default()
        }),
        ..Connect::new(V5, id)
    });
    ok(client.request("kv/set", json!({"key": id, "value": 1, "ephemeral": true})));
    client
}

fn await_will(node: &Broker) {
    eventually("a will is published", || history(node, "gone").pop());
}

/// Checks that "stays" has neither ended nor lost its key, and that "goes" has, once.
fn expect_one_death(nodes: &[Broker]) {
    for node in nodes {
        let wills = history(node, "gone");
        assert_eq!(wills.len(), 1, "{wills:?}");
        assert_eq!(wills[0]["payload"], "goes");
        for (key, exists, version) in [("goes", false, 2), ("stays", true, 1)] {
            let entry = ok(node.http().request("kv/get", json!({"key": key})));
            assert_eq!(
                (&entry["exists"], &entry["version"]),
                (&exists.into(), &version.into())
            );
        }
    }
}

#[test]
#[ignore = "needs nats-server"]
fn a_killed_node_loses_nothing_and_its_absent_clients_end_once() {
    let nats = Nats::three().claimed();
    let mut nodes = start_nodes(&nats, SHORT_GRACE);
    let _clients = [mortal(&nodes[0], "goes"), mortal(&nodes[0], "stays")];
    let load = Load::start(&nodes);
    nodes[0].kill();
    let _moved = nodes[1].client("stays");
    load.await_progress();
    await_nodes(&nodes[1], 2);
    await_will(&nodes[2]);
    nodes[0].restart();
    await_health(&nodes[0]);
    load.follow(&nodes);
    load.check(&nodes);
    expect_one_death(&nodes);
}

#[test]
#[ignore = "needs nats-server"]
fn killing_the_streams_leader_costs_no_connection() {
    let mut nats = Nats::three().claimed();
    let nodes = start_nodes(&nats, "");
    let load = Load::start(&nodes);
    let leader = nats.leader_index();
    expect_no_lost_connection(&nodes, || {
        nats.servers[leader].kill();
        nats.servers[(leader + 1) % 3].await_leaders();
    });
    load.await_progress();
    // The server's return costs none either.
    let mut bystanders = [0, 1, 2].map(|node| nodes[node].client(NAMES[node]));
    nats.servers[leader].start();
    load.check(&nodes);
    for client in &mut bystanders {
        client.publish("still/here", "", 1);
    }
}

#[test]
#[ignore = "needs nats-server"]
fn a_paused_node_does_no_harm_when_it_wakes() {
    let nats = Nats::three().claimed();
    let nodes = start_nodes(&nats, SHORT_GRACE);
    let (mut goes, _stays) = (mortal(&nodes[0], "goes"), mortal(&nodes[1], "stays"));
    let load = Load::start(&nodes);
    nodes[0].signal(Signal::STOP);
    await_will(&nodes[1]);
    // It finds this waiting in its socket, from a client that the cluster has buried.
    let late = json!({"key": "goes", "value": 2}).to_string();
    let late = message("$request/kv/set", &late, 0);
    goes.send(&Packet::Publish(late));
    nodes[0].signal(Signal::CONT);
    goes.expect_disconnect(Reason::SERVER_BUSY);
    await_health(&nodes[0]);
    load.check(&nodes);
    expect_one_death(&nodes);
}

#[test]
#[ignore = "needs nats-server"]
fn a_node_that_is_cut_off_lets_its_clients_go_before_it_is_declared_dead() {
    let nats = Nats::three().claimed();
    let proxy = Proxy::to(nats.servers[0].address);
    let nodes = NAMES.map(|name| {
        Setup::new(&match name {
            "a" => config_for(name, std::slice::from_ref(&proxy.url), 3, SHORT_GRACE),
            _ => config(name, &nats, SHORT_GRACE),
        })
        .start()
    });
    nodes.iter().for_each(await_health);
    let (mut goes, _stays) = (mortal(&nodes[0], "goes"), mortal(&nodes[1], "stays"));
    let load = Load::start(&nodes);

    proxy.set_cut(true);
    let read = nodes[0].http().request("kv/get", json!({"key": "goes"}));
    assert_eq!(read["error"]["code"], "unavailable", "{read}");
    goes.expect_disconnect(Reason::SERVER_BUSY);
    assert!(!is_healthy(&nodes[0]));
    load.await_progress();
    await_will(&nodes[1]);
    // The lines start with their times, which hold however late this thread looks.
    let let_go = nodes[0].wait_for_log(&["lost touch"]);
    let declared = nodes[1].wait_for_log(&["declared dead", "node=\"a\""]);
    assert!(let_go < declared, "{let_go}\n{declared}");

    proxy.set_cut(false);
    await_health(&nodes[0]);
    load.check(&nodes);
    expect_one_death(&nodes);
}

#[test]
#[ignore = "needs nats-server"]
fn killing_everything_loses_nothing() {
    let mut nats = Nats::three();
    let mut nodes = start_nodes(&nats, "");
    let load = Load::start(&nodes);
    load.hold();
    nats.servers.iter_mut().for_each(|server| server.kill());
    nodes.iter_mut().for_each(Broker::kill);
    nodes.iter_mut().for_each(Broker::restart);
    let _nats = nats.started();
    load.follow(&nodes);
    nodes.iter().for_each(await_health);
    load.check(&nodes);
}
