//! A bridge between a cluster and a lone broker, while the node that carries it dies.

use super::*;

const RULES: &str = "out = [{ filter = 'up' }]\nin = [{ filter = 'down' }]";
const SECRET: &str = "a-password-that-is-not-shared";

fn payloads(broker: &Broker, filter: &str) -> Vec<Value> {
    let messages = history(broker, filter).into_iter();
    messages.map(|mut it| it["payload"].take()).collect()
}

/// Publishes at both ends, and returns once that is acknowledged there.
fn send(edge: &Broker, hub: &Broker, round: usize) {
    let payloads = || (0..200).map(|n| format!("{round}-{n}"));
    edge.client("device").publish_all("up", payloads(), 1);
    hub.client("service").publish_all("down", payloads(), 1);
}

#[track_caller]
fn await_both_ways(edge: &Broker, hub: &Broker, count: usize) {
    // A dead node is given up on only after its lease.
    eventually("the messages have crossed", || {
        (payloads(hub, "up").len() >= count && payloads(edge, "down").len() >= count).then_some(())
    });
    for topic in ["up", "down"] {
        assert_eq!(payloads(edge, topic), payloads(hub, topic));
    }
}

fn has_connected(node: &Broker) -> bool {
    node.log().contains("a bridge has connected")
}

#[test]
#[ignore = "needs nats-server"]
fn another_node_takes_over_a_bridge_and_each_message_crosses_once() {
    let (nats, hub) = (Nats::single().claimed(), Broker::start());
    let url = hub.url("mqtt");
    let bridge = format!(
        "[[bridge]]\nname = 'hub'\nurl = '{url}'\nuser = 'edge'\npassword = '{SECRET}'\n{RULES}"
    );
    let mut nodes = start_nodes(&nats, &bridge);
    let runner = eventually("a node runs the bridge", || {
        nodes.iter().position(has_connected)
    });
    nodes.swap(0, runner);
    let [runner, other, _] = &mut nodes;
    send(other, &hub, 0);
    assert!(!has_connected(other));
    runner.kill();
    send(other, &hub, 1);
    await_both_ways(other, &hub, 400);
    assert_eq!(
        metric(other, "caddis_bridge_connected{bridge=\"hub\"}"),
        1.0
    );

    let mut search = std::process::Command::new("grep");
    let folders = [nats.servers[0].store(), other.data_dir()];
    assert_eq!(
        search
            .args(["-rq", SECRET])
            .args(folders)
            .status()
            .unwrap()
            .code(),
        Some(1)
    );
}

#[test]
#[ignore = "needs nats-server"]
fn an_edge_goes_on_at_another_node_and_each_message_crosses_once() {
    let nats = Nats::single().claimed();
    let mut nodes = start_nodes(&nats, "");
    let urls = nodes.each_ref().map(|it| it.url("mqtt"));
    let edge = Broker::with_config(&format!(
        "[[bridge]]\nname = 'hub'\nurl = {urls:?}\n{RULES}"
    ));
    eventually("the edge connects", || has_connected(&edge).then_some(()));
    let [first, second, _] = &mut nodes;
    send(&edge, second, 0);
    first.kill();
    send(&edge, second, 1);
    await_both_ways(&edge, second, 400);
}
