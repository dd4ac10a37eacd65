//! Brokers with strict rules or old versions, played by a stand-in. No test reaches a real cloud.

use std::fs;
use std::time::{Duration, Instant};

use crate::ledger::Ledger;
use crate::stand_in::{ACCEPT, Reaction, Rules, StandIn};
use crate::support::*;
use crate::{await_error, await_status, bridge_to, make_certificates};

const AWS: &str = include_str!("../../config/bridges/aws-iot-core.toml");
const AZURE: &str = include_str!("../../config/bridges/azure-event-grid.toml");
const OUT: &str = "out = [{ filter = '#' }]";

/// Runs a sample configuration, with only its `url` changed, against a stand-in that demands TLS.
fn run_sample(sample: &str, rules: Rules) -> (Broker, StandIn) {
    let setup = Setup::new("");
    make_certificates(&setup.path(""));
    let cloud = StandIn::start(Rules {
        certificates: Some(setup.path("").into()),
        ..rules
    });
    let url = format!("url = 'mqtts://localhost:{}'", cloud.address.port());
    let lines = sample.lines().filter(|line| !line.starts_with('#'));
    let lines = lines.map(|line| if line.starts_with("url") { &url } else { line });
    let config = Vec::from_iter(lines).join("\n");
    assert_eq!(config.matches("://").count(), 1, "{config}");
    fs::write(setup.path("caddis.toml"), config).unwrap();
    let roots = setup.path("ca.crt").display().to_string();
    (setup.env("SSL_CERT_FILE", &roots).start(), cloud)
}

/// Both clouds take 100 messages a second. A busy machine can only make this slower.
fn assert_paced_and_whole(edge: &Broker, cloud: &StandIn) {
    let (mut ledger, started) = (Ledger::on("sensor/1"), Instant::now());
    ledger.write(&mut edge.client("sensor"), 150);
    let found = cloud.await_payload("149");
    assert!(started.elapsed() > Duration::from_secs(1));
    ledger.assert_exactly_once(&Vec::from_iter(found.iter().map(|it| it.parse().unwrap())));
    assert_eq!(cloud.seen().messages[0].0, "site-7/sensor/1");
    assert_eq!(cloud.seen().filters, ["site-7/cmd/#"]);
}

#[test]
fn the_aws_sample_keeps_its_rules_and_passes_what_it_hangs_up_on() {
    let rules = Rules {
        alpn: Some("x-amzn-mqtt-ca"),
        terms: &[0x24, 1],
        on_publish: |publish, _| match publish.topic {
            "site-7/sensor/forbidden" => Reaction::HangUp,
            _ if publish.payload.len() > 128 << 10 => Reaction::HangUp,
            _ => ACCEPT,
        },
        ..Rules::LENIENT
    };
    let (edge, cloud) = run_sample(AWS, rules);
    assert_paced_and_whole(&edge, &cloud);

    let mut sensor = edge.client("sensor");
    sensor.publish("sensor/forbidden", "x", 1);
    sensor.publish("sensor/1", "after the forbidden", 2);
    cloud.await_payload("after the forbidden");
    await_status(&edge, "dead", 1);
    sensor.publish("sensor/camera", bulky(0, 129 << 10), 1);
    sensor.publish("sensor/1", "after the large", 2);
    cloud.await_payload("after the large");
    await_status(&edge, "dead", 2);
}

#[test]
fn the_azure_sample_keeps_its_rules() {
    let rules = Rules {
        receive_maximum: 16,
        // QoS 1 at most, no RETAIN, and a keepalive of a second.
        terms: &[0x24, 1, 0x25, 0, 0x13, 0, 1],
        on_connect: |connect, _| match connect.user_name {
            Some("site-7") => ACCEPT,
            _ => Reaction::Answer(Reason::NOT_AUTHORIZED),
        },
        ..Rules::LENIENT
    };
    let (edge, cloud) = run_sample(AZURE, rules);
    assert_paced_and_whole(&edge, &cloud);
    edge.client("sensor").retain("sensor/mode", "eco");
    cloud.await_payload("eco");
    assert_eq!(cloud.seen().retained, 0);
    // The sample's own keepalive is far longer than a test's patience.
    eventually("it pings twice", || (cloud.seen().pings >= 2).then_some(()));
}

#[test]
fn many_filters_and_a_backlog_stay_within_the_peer_s_limits() {
    let cloud = StandIn::start(Rules {
        receive_maximum: 20,
        ..Rules::LENIENT
    });
    let rules = Vec::from_iter((0..20).map(|n| format!("{{ filter = 'cmd/{n}' }}")));
    let keys = format!("{OUT}\nin = [{}]", rules.join(", "));
    let edge = Broker::with_config(&bridge_to(&cloud.url(), &keys));
    Ledger::on("t").write(&mut edge.client("sensor"), 200);
    assert_eq!(cloud.await_payload("199").len(), 200);
    let mut device = edge.client("device");
    device.subscribe("$replay/earliest/cmd/#", 1);
    device.expect(["hello"; 20]);
}

#[test]
fn a_full_peer_is_tried_again_and_a_refused_message_is_not() {
    let cloud = StandIn::start(Rules {
        on_publish: |publish, seen| match publish.payload {
            _ if seen.publishes < 3 => Reaction::Answer(Reason::QUOTA_EXCEEDED),
            b"garbled" => Reaction::Answer(Reason::PAYLOAD_FORMAT_INVALID),
            _ => ACCEPT,
        },
        ..Rules::LENIENT
    });
    let edge = Broker::with_config(&bridge_to(&cloud.url(), OUT));
    let mut sensor = edge.client("sensor");
    sensor.subscribe("$dead/#", 1);
    sensor.publish("t", "first", 1);
    cloud.await_payload("first");
    sensor.publish_all("t", ["garbled", "last"], 1);
    assert_eq!(cloud.await_payload("last")[0], "first");
    let dead = sensor.expect(["garbled"]).remove(0);
    assert!(dead.user_property("dead-reason").unwrap().contains("0x99"));
}

#[test]
fn a_peer_that_answers_pings_but_not_messages_is_left() {
    let cloud = StandIn::start(Rules {
        on_publish: |_, seen| match seen.connects.len() {
            1 => Reaction::Ignore,
            _ => ACCEPT,
        },
        ..Rules::LENIENT
    });
    let edge = Broker::with_config(&bridge_to(&cloud.url(), &format!("keepalive = 2\n{OUT}")));
    edge.client("sensor").publish("t", "kept", 1);
    cloud.await_payload("kept");
    edge.wait_for_log(&["no acknowledgement"]);
}

#[test]
fn an_older_peer_gets_the_best_version_that_it_speaks() {
    const UNSUPPORTED: Reaction = Reaction::Answer(Reason::UNSUPPORTED_PROTOCOL_VERSION);
    let settled_on = |on_connect| {
        let peer = StandIn::start(Rules {
            on_connect,
            ..Rules::LENIENT
        });
        let edge = Broker::with_config(&bridge_to(&peer.url(), OUT));
        Ledger::on("t").write(&mut edge.client("sensor"), 150);
        peer.await_payload("149");
        peer.seen().connects.last().copied().unwrap()
    };
    let without_5 = settled_on(|connect, _| match connect.version {
        V5 => UNSUPPORTED,
        _ => ACCEPT,
    });
    assert_eq!(without_5, (V311, true));
    let without_the_bit = settled_on(|connect, _| match (connect.version, connect.is_bridge) {
        (V5, _) => Reaction::HangUp,
        (_, true) => UNSUPPORTED,
        (_, false) => ACCEPT,
    });
    assert_eq!(without_the_bit, (V311, false));
    let just_coming_back = settled_on(|_, seen| match seen.connects.len() {
        0 => Reaction::HangUp,
        _ => ACCEPT,
    });
    assert_eq!(just_coming_back, (V5, false));
}

#[test]
fn a_refused_login_does_not_lower_the_version() {
    let peer = StandIn::start(Rules {
        on_connect: |_, _| Reaction::Answer(Reason::BAD_USER_NAME_OR_PASSWORD),
        ..Rules::LENIENT
    });
    let edge = Broker::with_config(&bridge_to(&peer.url(), OUT));
    await_error(&edge, "bad user name or password");
    assert!(peer.seen().connects.iter().all(|it| it.0 == V5));
}
