//! Bad input closes its own connection, with the right reason and one line in the log.

use crate::*;

/// A packet, the reason that it earns, and words from the cause.
const FAULTS: &[(&[u8], Reason, &str)] = &[
    (b"\0\0", Reason::MALFORMED_PACKET, "reserved"),
    (
        b"\x30\x80\x80\x80\x80\x01",
        Reason::MALFORMED_PACKET,
        "four bytes",
    ),
    (
        b"\x30\x04\0\x09t\0",
        Reason::MALFORMED_PACKET,
        "past the end",
    ),
    (
        b"\x36\x06\0\x01t\0\x01\0",
        Reason::MALFORMED_PACKET,
        "QoS is 3",
    ),
    (
        b"\x30\x04\0\x01\xFF\0",
        Reason::MALFORMED_PACKET,
        "not UTF-8",
    ),
    (
        b"\x30\x04\0\x01\x1B\0",
        Reason::MALFORMED_PACKET,
        "control character",
    ),
    (
        b"\x30\x06\0\x03\xEF\xBF\xBF\0",
        Reason::MALFORMED_PACKET,
        "non-character",
    ),
    (b"\x30\x04\0\x01#\0", Reason::TOPIC_NAME_INVALID, "+ or #"),
    (
        b"\x32\x06\0\x01t\0\0\0",
        Reason::PROTOCOL_ERROR,
        "identifier is 0",
    ),
    (b"\x10\0", Reason::PROTOCOL_ERROR, "second CONNECT"),
    (
        b"\x30\xFF\xFF\xFF\x7F",
        Reason::PACKET_TOO_LARGE,
        "maximum packet size",
    ),
];

#[test]
fn a_bad_packet_closes_only_its_connection_and_is_logged_once() {
    let mut broker = Broker::start();
    let mut bystander = subscriber(&broker, "bystander", "#", 1);
    let id = |version, index| format!("faulty-{version:?}-{index}.");
    let mut expected = Vec::new();
    for (index, &(bytes, reason, cause)) in FAULTS.iter().enumerate() {
        let version = if index % 4 == 3 { V311 } else { V5 };
        let mut client = broker.connect(&Connect::new(version, &id(version, index)));
        client.send_bytes(bytes);
        client.expect_disconnect(reason);
        expected.push((client.client_id, cause));
    }
    bystander.expect_silence();

    broker.stop();
    let log = broker.log();
    for (client_id, cause) in expected {
        let lines: Vec<_> = log.lines().filter(|it| it.contains(&client_id)).collect();
        assert!(
            matches!(lines[..], [line] if line.contains(cause)),
            "{client_id}: {lines:?}"
        );
    }
}

#[test]
fn what_came_before_a_bad_packet_counts_and_what_follows_does_not() {
    let broker = Broker::start();
    let mut watcher = subscriber(&broker, "watcher", "t", 1);
    let mut client = broker.client("c");
    client.send_bytes(b"\x30\x05\0\x01t\0a\0\0\x30\x05\0\x01t\0b");
    client.expect_disconnect(Reason::MALFORMED_PACKET);
    assert_eq!(texts(&watcher.drain()), ["a"]);
}

#[test]
fn a_packet_may_arrive_a_byte_at_a_time() {
    let broker = Broker::start();
    let mut watcher = subscriber(&broker, "watcher", "t", 1);
    let payload = bulky(1, 200);
    let mut bytes = Vec::new();
    mqtt::client::connect(&mut bytes, &Connect::new(V5, "trickle"));
    mqtt::client::encode(&mut bytes, V5, &Packet::Publish(message("t", &payload, 0)));
    let mut client = broker.dial();
    for byte in bytes {
        client.send_bytes(&[byte]);
        // A round trip gives the broker its chance to read the byte alone.
        watcher.ping();
    }
    watcher.expect([payload]);
}

#[test]
fn the_packet_size_limit_is_announced_and_exact() {
    let broker = Broker::with_config("limits.max_packet_size = \"2KiB\"");
    let mut client = broker.client("c");
    assert_eq!(client.accepted.maximum_packet_size, 2_048);
    // Nine bytes frame these.
    client.publish("t", bulky(0, 2_039), 1);
    send_publish(&mut client, 9, false, message("t", &bulky(0, 2_040), 1));
    client.expect_disconnect(Reason::PACKET_TOO_LARGE);
}

#[test]
fn a_connection_must_begin_with_connect_and_soon() {
    let broker = Broker::with_config("limits.connect_timeout = \"1s\"");
    let openings: [&[u8]; 4] = [
        b"",
        b"\x10\x20\0\x04MQ",
        b"\xC0\0",
        b"GET / HTTP/1.1\r\n\r\n",
    ];
    let clients = openings.map(|opening| {
        let mut client = broker.dial();
        client.send_bytes(opening);
        client
    });
    for mut client in clients {
        assert_eq!(client.expect_close(), None);
    }
    broker.wait_for_log(&["127.0.0.1", "CONNECT"]);
}

#[test]
fn a_client_id_cannot_forge_a_log_line() {
    let mut broker = Broker::start();
    let forged = Connect::new(V5, "x\nFORGED \u{1B}[31m");
    let refusal = broker.dial().try_connect(&forged).unwrap_err();
    assert_eq!(refusal.reason, Reason::CLIENT_IDENTIFIER_NOT_VALID);
    broker.wait_for_log(&["client id holds a control character"]);
    broker.stop();
    assert!(!broker.log().contains("\nFORGED") && !broker.log().contains('\u{1B}'));
}

#[test]
fn the_longest_client_id_and_topic_work() {
    let mut broker = Broker::start();
    let _watcher = subscriber(&broker, "watcher", "$SYS/clients/#", 0);
    // Escaping makes this id three times too long for its presence topic.
    let (id, topic) = ("/".repeat(65_535), "t".repeat(65_535));
    subscribe_and_leave(&broker, &id, &topic, 1);
    broker.client("publisher").retain(&topic, "x");
    broker.restart();
    assert_eq!(resume(&broker, &id).receive().topic, topic);
}

#[test]
fn mqtt_3_1_connects_and_unsubscribes_whatever_its_header_flags() {
    let broker = Broker::start();
    let mut client = broker.dial();
    client.version = V31;
    client.send_bytes(b"\x12\x0f\0\x06MQIsdp\x03\x02\0\0\0\x01c");
    assert!(matches!(client.read(), Some(Reply::Accepted(_))));
    client.subscribe("t", 1);
    client.send_bytes(b"\xA0\x05\0\x09\0\x01t");
    client.reply();
    client.publish("t", "x", 1);
    client.expect_silence();
}

#[test]
fn no_connack_is_larger_than_the_client_takes() {
    use std::io::{Read, Write};

    let broker = Broker::start();
    // The reason is that of the CONNACK, if there is room for one.
    for (most, client_id, reason) in [
        (4, "c", None),
        (5, "c", Some(0)),
        (15, "c", Some(0)),
        (28, "", Some(0x95)),
        (29, "", Some(0)),
    ] {
        let (mut bytes, mut answer) = (Vec::new(), Vec::new());
        let connect = Connect {
            maximum_packet_size: most,
            ..Connect::new(V5, client_id)
        };
        mqtt::client::connect(&mut bytes, &connect);
        bytes.extend(b"\xE0\0");
        let mut socket = std::net::TcpStream::connect(broker.address("mqtt")).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket.write_all(&bytes).unwrap();
        socket.read_to_end(&mut answer).unwrap();
        assert!(answer.len() <= most as usize, "{most}: {answer:?}");
        assert_eq!(answer.get(3).copied(), reason, "{most}");
    }
}

#[test]
fn a_suback_that_the_client_cannot_take_is_discarded_and_the_connection_goes_on() {
    let broker = Broker::start();
    let mut client = broker.connect(&Connect {
        maximum_packet_size: 7,
        ..durable(V5, "c")
    });
    client.send_bytes(b"\x82\x0f\0\x09\0\0\x01a\0\0\x01b\0\0\x01c\0");
    // This would fail on meeting the first SUBACK, of 8 bytes.
    client.subscribe("d", 0);
    broker.client("publisher").publish("c", "x", 1);
    client.expect(["x"]);
}
