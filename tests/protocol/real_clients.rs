//! Clients written by others: Mosquitto's tools and `rumqttc`.

use std::process::{Command, Stdio};

use crate::*;

/// Runs one of Mosquitto's tools to its end, and returns what it printed.
#[track_caller]
fn run(broker: &Broker, scheme: &str, command_line: &str) -> String {
    let mut words = command_line.split(' ');
    let program = words.next().unwrap();
    let mut command = Command::new(program);
    command.args([
        "-h",
        "127.0.0.1",
        "-p",
        &broker.address(scheme).port().to_string(),
    ]);
    if program != "mosquitto_pub" {
        command.args(["-W", &PATIENCE.as_secs().to_string()]);
    }
    command
        .args(words)
        .current_dir(broker.path(""))
        .stdin(Stdio::null());
    let output = command
        .output()
        .unwrap_or_else(|error| panic!("{program}: {error}"));
    assert!(
        output.status.success() && output.stderr.is_empty(),
        "{command_line}: {output:?}"
    );
    String::from_utf8(output.stdout).unwrap()
}

/// Publishes, kills the broker and reads everything back.
fn demonstrate(mut broker: Broker, scheme: &str, options: &str) {
    for (version, level) in [("31", 1), ("311", 2), ("5", 1)] {
        let publish =
            format!("mosquitto_pub{options} -V {version} -q {level} -t sensor/{version} -m é");
        run(&broker, scheme, &publish);
    }
    broker.restart();
    for version in ["31", "311", "5"] {
        let read = format!("mosquitto_sub{options} -V {version} -v -C 3 -t $replay/earliest/#");
        assert_eq!(
            run(&broker, scheme, &read),
            "sensor/31 é\nsensor/311 é\nsensor/5 é\n"
        );
    }
}

#[test]
#[ignore = "needs mosquitto_pub and mosquitto_sub"]
fn mosquitto_tools_replay_after_a_crash() {
    demonstrate(Broker::start(), "mqtt", "");
}

#[test]
#[ignore = "needs mosquitto_pub and mosquitto_sub"]
fn mosquitto_tools_replay_after_a_crash_over_tls() {
    let setup = Setup::new(
        r#"
        [[listener]]
        protocol = "mqtt"
        bind = "127.0.0.1:0"
        tls = { cert = "certs/server.crt", key = "certs/server.key", client_ca = "certs/ca.crt" }
        "#,
    );
    let made = caddis()
        .arg("cert")
        .current_dir(setup.path(""))
        .output()
        .unwrap();
    assert!(made.status.success(), "{made:?}");
    let options = " --cafile certs/ca.crt --cert certs/client.crt --key certs/client.key";
    demonstrate(setup.start(), "mqtts", options);
}

#[test]
#[ignore = "needs mosquitto_sub"]
fn mosquitto_sub_keeps_a_session_and_shows_replay_properties() {
    let broker = Broker::start();
    run(&broker, "mqtt", "mosquitto_sub -c -i keeper -q 1 -t t -E");
    broker
        .client("publisher")
        .publish_all("t", numbers(0..3), 1);
    assert_eq!(
        run(&broker, "mqtt", "mosquitto_sub -c -i keeper -q 1 -t t -C 3"),
        "0\n1\n2\n"
    );

    let last =
        "mosquitto_sub -V 5 -t t -C 1 -F %p,%P -D subscribe user-property replay-from last-1";
    let printed = run(&broker, "mqtt", last);
    assert!(
        printed.starts_with("2,replay-offset:3 replay-time:"),
        "{printed}"
    );
}

#[test]
#[ignore = "needs mosquitto_rr"]
fn mosquitto_rr_takes_the_first_message_as_the_reply() {
    let broker = Broker::start();
    let request = r#"mosquitto_rr -t $request/kv/set -e me/reply -m {"key":"k","value":124}"#;
    let reply: Value = serde_json::from_str(&run(&broker, "mqtt", request)).unwrap();
    assert_eq!((&reply["ok"], &reply["value"]), (&json!(true), &json!(124)));
}

#[test]
fn rumqttc_exchanges_messages_in_mqtt_3_1_1() {
    use rumqttc::{Event, MqttOptions, Packet};

    let broker = Broker::start();
    let options = MqttOptions::new("rumqttc", "127.0.0.1", broker.address("mqtt").port());
    let (client, mut connection) = rumqttc::Client::new(options, 10);
    client.subscribe("a/+", rumqttc::QoS::ExactlyOnce).unwrap();
    for level in 0..3 {
        client
            .publish("a/b", rumqttc::qos(level).unwrap(), false, [level])
            .unwrap();
    }
    let mut received = Vec::new();
    while received.len() < 3 {
        let event = connection.recv_timeout(PATIENCE).unwrap().unwrap();
        if let Event::Incoming(Packet::Publish(publish)) = event {
            received.push((publish.qos as u8, publish.payload[0]));
        }
    }
    assert_eq!(received, [(0, 0), (1, 1), (2, 2)]);
}

#[test]
fn rumqttc_replays_in_mqtt_5() {
    use rumqttc::v5::mqttbytes::QoS;
    use rumqttc::v5::mqttbytes::v5::{Packet, SubscribeProperties};
    use rumqttc::v5::{Event, MqttOptions};

    let broker = Broker::start();
    broker
        .client("publisher")
        .publish_all("t", numbers(0..300), 2);
    let options = MqttOptions::new("rumqttc", "127.0.0.1", broker.address("mqtt").port());
    let (client, mut connection) = rumqttc::v5::Client::new(options, 10);
    let properties = SubscribeProperties {
        id: None,
        user_properties: vec![("replay-from".into(), "earliest".into())],
    };
    client
        .subscribe_with_properties("t", QoS::ExactlyOnce, properties)
        .unwrap();
    let mut expected = numbers(0..300).peekable();
    while expected.peek().is_some() {
        let event = connection.recv_timeout(PATIENCE).unwrap().unwrap();
        if let Event::Incoming(Packet::Publish(publish)) = event {
            assert_eq!(publish.payload, expected.next().unwrap());
            assert_eq!(
                publish.properties.unwrap().user_properties[0].0,
                "replay-offset"
            );
        }
    }
}
