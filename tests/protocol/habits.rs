//! What well-known clients do, whether or not the specification lets them.

use std::collections::BTreeSet;

use crate::*;

#[test]
fn mqtt_explorer_finds_its_statistics() {
    let broker = Broker::start();
    let mut explorer = broker.connect(&Connect::new(V311, "mqtt-explorer-1"));
    explorer.subscribe("#", 0);
    explorer.subscribe("$SYS/#", 0);
    let mut missing = BTreeSet::from([
        "version",
        "clients/total",
        "subscriptions/count",
        "messages/received",
        "messages/sent",
        "load/messages/received/5min",
        "load/messages/sent/5min",
        "heap/current",
        "heap/maximum",
    ]);
    while !missing.is_empty() {
        let message = explorer.receive();
        let name = message.topic.trim_start_matches("$SYS/broker/");
        if missing.remove(name) {
            let is_number = message.text().parse::<f64>().is_ok();
            let starts_with_digit = message.payload[0].is_ascii_digit();
            assert_eq!(
                [is_number, starts_with_digit],
                [name != "version"; 2],
                "{message:?}"
            );
        }
    }
}

#[test]
fn presence_topics_escape_the_client_id() {
    let broker = Broker::start();
    let topic = "$SYS/clients/a%2F%2B%23%25 é";
    let client = broker.client("a/+#% é");
    let mut watcher = subscriber(&broker, "watcher", "$SYS/clients/+", 1);
    let online = watcher.receive_on(topic);
    assert_eq!((online.retain, online.qos), (true, 0));
    assert_eq!(online.json()["online"], true);
    client.reset();
    let offline = json!({"clientId": "a/+#% é", "online": false, "reason": "connection-lost"});
    assert_eq!(watcher.receive_on(topic).json(), offline);
}

/// PubSubClient gives up when PINGRESP is late.
#[test]
fn pingresp_does_not_wait_for_a_backlog() {
    const BACKLOG: usize = 400;
    let broker = Broker::start();
    subscribe_and_leave(&broker, "arduino", "t", 1);
    let payloads = (0..BACKLOG).map(|number| bulky(number, 64 << 10));
    broker.client("publisher").publish_all("t", payloads, 1);

    let mut client = broker.connect(&durable(V311, "arduino"));
    client.send(&Packet::PingReq);
    let mut ahead = 0;
    while let Reply::Message(message) = client.read().unwrap() {
        client.acknowledge(&message);
        ahead += 1;
    }
    assert!(ahead < BACKLOG / 2, "PINGRESP came after {ahead} messages");
}

/// ESP-MQTT repeats what is unanswered after a second, on the same connection.
#[test]
fn publish_and_pubrel_may_be_repeated() {
    let broker = Broker::start();
    let mut watcher = subscriber(&broker, "watcher", "t", 2);
    let mut esp = broker.connect(&durable(V311, "esp"));
    for payload in ["first", "same id"] {
        for dup in [false, true, true, true] {
            send_publish(&mut esp, 5, dup, message("t", payload, 2));
        }
        for _ in 0..4 {
            esp.expect_ack(AckKind::PubRec, 5);
        }
        for _ in 0..3 {
            esp.send_ack(AckKind::PubRel, 5);
        }
        for _ in 0..3 {
            esp.expect_ack(AckKind::PubComp, 5);
        }
    }
    assert_eq!(texts(&watcher.drain()), ["first", "same id"]);
}

/// Paho Python and others ignore the broker's Receive Maximum.
#[test]
fn a_client_that_exceeds_receive_maximum_is_not_disconnected() {
    let broker = Broker::start();
    for (level, kind) in [(1, AckKind::PubAck), (2, AckKind::PubRec)] {
        let mut paho = broker.client("paho");
        let count = paho.accepted.receive_maximum.saturating_mul(3);
        let mut burst = Vec::new();
        for packet_id in 1..=count {
            let publish = Publish {
                packet_id,
                ..message("t", "x", level)
            };
            mqtt::client::encode(&mut burst, V5, &Packet::Publish(publish));
        }
        paho.send_bytes(&burst);
        for packet_id in 1..=count {
            assert!(!paho.expect_ack(kind, packet_id).reason.is_failure());
        }
        paho.ping();
    }
}

#[test]
fn a_mosquitto_bridge_gets_no_echo_and_retain_as_published() {
    let broker = Broker::start();
    for version in [V31, V311] {
        let topic = format!("{version:?}");
        let state = format!("$SYS/broker/connection/{topic}/state");
        let mut connect = with_will(version, "0", 0);
        (connect.is_bridge, connect.clean_start) = (true, true);
        connect.will.as_mut().unwrap().topic = &state;
        let mut bridge = broker.connect(&connect);
        bridge.retain(&state, "1");
        let mut local = subscriber(&broker, "local", &state, 1);
        local.expect(["1"]);

        bridge.subscribe(&topic, 1);
        bridge.publish(&topic, "from the bridge", 1);
        local.retain(&topic, "local");
        assert!(bridge.expect(["local"])[0].retain);
        drop(bridge);
        local.expect(["0"]);
    }
}
