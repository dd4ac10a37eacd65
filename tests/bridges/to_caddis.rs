//! Caddis at both ends.

use serde_json::json;

use crate::ledger::Ledger;
use crate::proxy::{Direction, Proxy};

use crate::support::mqtt::{SubscribeOptions, properties};
use crate::support::*;
use crate::{await_error, await_status, bridge_to, status};

const BOTH_WAYS: &str = "out = [{ filter = 'sensor/#', remote_prefix = 'site/' }]
                         in = [{ filter = 'cmd/#', remote_prefix = 'site/' }]";

/// An edge that reaches its hub through a proxy.
fn linked(keys: &str) -> (Broker, Proxy, Broker) {
    let hub = Broker::start();
    let proxy = Proxy::to(hub.address("mqtt"));
    let edge = Broker::with_config(&bridge_to(&proxy.url("mqtt"), keys));
    await_status(&edge, "connected", true);
    (edge, proxy, hub)
}

#[derive(Clone, Copy, Debug)]
enum Fault {
    Cut,
    HalfOpen,
    KillEdge,
    KillHub,
}

/// Before each fault the link loses one direction, so messages or their acknowledgements are lost.
fn keep_a_ledger_while_losing(direction: Direction) {
    let (mut edge, proxy, mut hub) = linked(&format!("keepalive = 1\n{BOTH_WAYS}"));
    let (mut up, mut down) = (Ledger::on("sensor/1"), Ledger::on("site/cmd/1"));
    let mut write = |edge: &Broker, hub: &Broker| {
        up.write(&mut edge.client("sensor"), 100);
        down.write(&mut hub.client("operator"), 100);
    };
    for fault in [Fault::Cut, Fault::HalfOpen, Fault::KillEdge, Fault::KillHub] {
        println!("{fault:?}");
        write(&edge, &hub);
        let connections = proxy.connections();
        proxy.lose(direction);
        write(&edge, &hub);
        proxy.await_loss();
        proxy.turn_away();
        match fault {
            Fault::Cut => proxy.cut(),
            Fault::HalfOpen => {
                proxy.lose(Direction::Up);
                proxy.lose(Direction::Down);
            }
            Fault::KillEdge => edge.restart(),
            Fault::KillHub => hub.restart(),
        }
        write(&edge, &hub);
        proxy.lead_to(hub.address("mqtt"));
        await_status(&edge, "pending", 0);
        assert!(proxy.connections() > connections);
    }
    write(&edge, &hub);
    up.assert_exactly_once(&up.replay(&hub, "site/sensor/1"));
    down.assert_exactly_once(&down.replay(&edge, "cmd/1"));
}

#[test]
fn each_message_crosses_once_though_what_goes_up_is_lost() {
    keep_a_ledger_while_losing(Direction::Up);
}

#[test]
fn each_message_crosses_once_though_what_comes_down_is_lost() {
    keep_a_ledger_while_losing(Direction::Down);
}

#[test]
fn hang_ups_do_not_make_the_edge_give_up_exactly_once() {
    let hub = Broker::start();
    let proxy = Proxy::to(hub.address("mqtt"));
    proxy.balance(&[true, false]);
    let mut edge = Broker::with_config(&bridge_to(&proxy.url("mqtt"), BOTH_WAYS));
    let (mut down, mut operator) = (Ledger::on("site/cmd/1"), hub.client("operator"));
    operator.subscribe("site/sensor/1", 1);
    let mut write = |edge: &Broker| {
        // Once this has crossed, the edge is connected.
        edge.client("device")
            .publish("sensor/1", down.written.to_string(), 1);
        while operator.receive().text() != down.written.to_string() {}
        down.write_at(&mut operator, 10, 1);
        down.assert_exactly_once(&down.replay(edge, "cmd/1"));
    };
    write(&edge);
    assert!(!edge.log().contains("lacks MQTT 5"));
    // A peer that has yet to be known as Caddis would be taken for an old one.
    proxy.balance(&[true, false, true, true, false]);
    edge.restart();
    write(&edge);
    proxy.lead_to(hub.address("mqtt"));
    proxy.cut_and_mend();
    write(&edge);
}

#[test]
fn retained_messages_cross_once_and_do_not_overwrite_newer_ones() {
    let (hub, mut edge) = (Broker::start(), Broker::start());
    edge.client("sensor").retain("sensor/mode", "eco");
    hub.client("operator").retain("site/cmd/limit", "10");
    let (mut at_hub, mut at_edge) = (hub.client("watcher"), edge.client("watcher"));
    at_hub.subscribe("site/sensor/#", 1);
    at_edge.subscribe("cmd/#", 1);
    let proxy = Proxy::to(hub.address("mqtt"));
    edge.set_config(&bridge_to(&proxy.url("mqtt"), BOTH_WAYS));
    edge.reload();
    at_hub.expect(["eco"]);
    at_edge.expect(["10"]);

    hub.client("operator").retain("site/sensor/mode", "boost");
    edge.client("sensor").retain("cmd/limit", "20");
    edge.restart();
    edge.client("sensor").publish("sensor/last", "up", 1);
    at_hub.expect(["boost", "up"]);
    let mut at_edge = edge.client("watcher");
    at_edge.subscribe("cmd/#", 1);
    hub.client("operator").publish("site/cmd/last", "down", 1);
    assert!(at_edge.expect(["20", "down"])[0].retain);
}

#[test]
fn a_message_keeps_its_properties_and_gains_its_first_time() {
    let (edge, _proxy, hub) = linked(BOTH_WAYS);
    let mut watcher = hub.client("watcher");
    let options = SubscribeOptions {
        retain_as_published: true,
        ..qos(1).into()
    };
    watcher.subscribe_with("site/#", options);
    let mut list = Vec::new();
    properties::put_user_property(&mut list, "unit", "K");
    properties::put_correlation_data(&mut list, b"7");
    edge.client("sensor").publish_with(Publish {
        retain: true,
        expiry: Some(1000),
        properties: list.into(),
        ..message("sensor/1", "294", 1)
    });
    let got = watcher.receive();
    assert_eq!((&*got.topic, got.retain), ("site/sensor/1", true));
    assert_eq!(got.user_property("unit"), Some("K"));
    assert_eq!(properties::correlation_data(&got.properties).unwrap(), b"7");
    assert!((900..=1000).contains(&got.expiry.unwrap()));

    let first = |broker: &Broker| {
        let page = broker
            .http()
            .request("history/read", json!({"filter": "#"}));
        page["messages"][0].clone()
    };
    assert_eq!(first(&hub)["originTime"], first(&edge)["time"]);
}

/// Publishes at each broker in turn, twice, and checks that every broker has each message once.
fn assert_no_loop(brokers: &[&Broker]) {
    let mut watchers = Vec::from_iter(brokers.iter().map(|it| it.client("watcher")));
    watchers.iter_mut().for_each(|it| it.subscribe("t", 1));
    for (number, broker) in brokers.iter().chain(brokers).enumerate() {
        broker.client("source").publish("t", number.to_string(), 1);
        for watcher in &mut watchers {
            watcher.expect([number.to_string()]);
        }
    }
    for broker in brokers {
        eventually("the bridges are idle", || {
            let pending = &status(broker)["pending"];
            (pending.is_null() || pending == 0).then_some(())
        });
    }
    watchers.iter_mut().for_each(Client::expect_silence);
}

#[test]
fn a_link_both_ways_has_no_echo() {
    let (edge, _proxy, hub) = linked("out = [{ filter = 't' }]\nin = [{ filter = 't' }]");
    assert_no_loop(&[&edge, &hub]);
}

#[test]
fn a_ring_of_two_or_three_does_not_loop() {
    for size in [2, 3] {
        let ring = Vec::from_iter((0..size).map(|_| Broker::start()));
        for (broker, next) in ring.iter().zip(ring.iter().cycle().skip(1)) {
            broker.set_config(&bridge_to(&next.url("mqtt"), "out = [{ filter = 't' }]"));
            broker.reload();
            await_status(broker, "connected", true);
        }
        assert_no_loop(&Vec::from_iter(&ring));
    }
}

#[test]
fn the_receiver_s_acl_holds_both_ways() {
    let acl = "user site\ntopic write site/sensor/#\ntopic deny site/sensor/secret\n\
               topic read site/cmd/#\ntopic deny site/cmd/secret";
    let hub = Setup::new(AUTH).users(&["site"], acl).start();
    let login = format!("user = 'site'\npassword = '{PASSWORD}'");
    let edge = Broker::with_config(&bridge_to(
        &hub.url("mqtt"),
        &format!("{login}\n{BOTH_WAYS}"),
    ));
    await_status(&edge, "connected", true);
    let (mut operator, mut device) = (hub.log_in("ops"), edge.client("device"));
    operator.subscribe("site/sensor/#", 1);
    device.subscribe("cmd/#", 1);

    operator.publish("site/cmd/secret", "not for the site", 1);
    operator.publish("site/cmd/1", "for the site", 1);
    device.expect(["for the site"]);

    device.subscribe("$dead/bridge/link/#", 1);
    device.publish("sensor/1", "before", 1);
    device.publish("sensor/secret", "forbidden", 1);
    device.publish("sensor/1", "after", 1);
    operator.expect(["before", "after"]);
    let dead = device.expect(["forbidden"]).remove(0);
    assert_eq!(dead.topic, "$dead/bridge/link/sensor/secret");

    let greedy = format!("{login}\nin = [{{ filter = 'site/cmd/secret' }}]");
    edge.set_config(&bridge_to(&hub.url("mqtt"), &greedy));
    edge.reload();
    await_error(&edge, "not authorized");
}

#[test]
fn a_message_too_large_for_the_peer_is_a_dead_letter_and_order_holds() {
    let hub = Broker::with_config("[limits]\nmax_packet_size = '2KiB'");
    let edge = Broker::with_config(&bridge_to(&hub.url("mqtt"), BOTH_WAYS));
    let (mut sensor, mut ledger) = (edge.client("sensor"), Ledger::on("sensor/1"));
    let payloads = ["0", "1", &bulky(0, 3000), "2", "3"].map(String::from);
    sensor.publish_all("sensor/1", payloads, 1);
    ledger.written = 4;
    ledger.write(&mut sensor, 10);
    ledger.assert_exactly_once(&ledger.replay(&hub, "site/sensor/1"));
    await_status(&edge, "dead", 1);
}
