//! The codec's rules, on packets spelled byte by byte.

use std::borrow::Cow;

use proptest::prelude::*;

use crate::mqtt::Version::{self, V5, V31, V311};
use crate::mqtt::client::{self, Incoming};
use crate::mqtt::encode::{self, OutgoingPublish, Peer};
use crate::mqtt::{self, AckKind, Connect, Packet, Publish, QoS, Reason, Will, properties};
use crate::{seeded, whole, written};

const MALFORMED: Reason = Reason::MALFORMED_PACKET;
const PROTOCOL: Reason = Reason::PROTOCOL_ERROR;

fn packet(first_byte: u8, body: &[u8]) -> Vec<u8> {
    assert!(body.len() < 128);
    [&[first_byte, body.len() as u8], body].concat()
}

fn publish_with(properties: &[u8]) -> Vec<u8> {
    let len = [properties.len() as u8];
    packet(0x30, &[b"\0\x01t", &len[..], properties, b"hi"].concat())
}

#[track_caller]
fn decode_publish(bytes: &[u8]) -> Publish<'_> {
    match Packet::decode(whole(bytes), V5) {
        Ok(Packet::Publish(publish)) => publish,
        other => panic!("{other:?}"),
    }
}

fn verdict(bytes: &[u8], version: Version) -> Result<(), Reason> {
    let decoded = Packet::decode(whole(bytes), version);
    decoded.map(drop).map_err(|violation| violation.reason)
}

#[test]
fn a_frame_ends_exactly_where_its_length_says() {
    for payload_len in [0, 124, 125, 16_380, 16_381, 2_097_148, 2_097_149] {
        let delivery = OutgoingPublish {
            topic: "t",
            payload: &vec![7; payload_len],
            ..OutgoingPublish::default()
        };
        let mut bytes = written(|out| delivery.encode(V311, out));
        let len = bytes.len();
        assert_eq!(delivery.len(V311), len);
        for cut in (0..len.min(6)).chain([len - 1]) {
            assert!(mqtt::frame(&bytes[..cut], len).unwrap().is_none());
        }
        bytes.push(0xC0);
        assert_eq!(mqtt::frame(&bytes, len).unwrap().unwrap().len(), len);
    }
}

#[test]
fn a_bad_length_is_refused_from_the_header_alone() {
    let reason = |header: &[u8], limit| mqtt::frame(header, limit).unwrap_err().reason;
    assert_eq!(reason(b"\x30\x09", 10), Reason::PACKET_TOO_LARGE);
    let largest = b"\x30\xFF\xFF\xFF\x7F";
    assert_eq!(reason(largest, 1 << 24), Reason::PACKET_TOO_LARGE);
    assert_eq!(reason(b"\x30\x80\x80\x80\x80", usize::MAX), MALFORMED);
}

#[test]
fn only_mqtt_5_refuses_a_padded_length() {
    assert_eq!(verdict(b"\xC0\x80\0", V311), Ok(()));
    assert_eq!(verdict(b"\xC0\x80\0", V5), Err(MALFORMED));
}

#[test]
fn only_mqtt_3_1_may_set_the_flags_of_other_packets_as_it_likes() {
    let connect = |name: &[u8]| packet(0x12, &[name, b"\x02\0\0\0\x01c"].concat());
    assert!(Connect::decode(whole(&connect(b"\0\x06MQIsdp\x03"))).is_ok());
    assert!(Connect::decode(whole(&connect(b"\0\x04MQTT\x04"))).is_err());
    for bytes in [
        packet(0x42, b"\0\x01"),
        packet(0x52, b"\0\x01"),
        packet(0x60, b"\0\x01"),
        packet(0x72, b"\0\x01"),
        packet(0x80, b"\0\x01\0\x01t\0"),
        packet(0xA0, b"\0\x01\0\x01t"),
        packet(0xC2, b""),
        packet(0xE2, b""),
        packet(0x6A, b"\0\x01"),
        packet(0x8A, b"\0\x01\0\x01t\0"),
        packet(0xAA, b"\0\x01\0\x01t"),
    ] {
        assert_eq!(verdict(&bytes, V31), Ok(()));
        assert_eq!(verdict(&bytes, V311), Err(MALFORMED));
    }
}

#[test]
fn each_fault_has_its_reason() {
    let cases: &[(u8, &[u8], Reason)] = &[
        (0x00, b"", MALFORMED),
        (0x10, b"", PROTOCOL),
        (0x20, b"\0\0\0", PROTOCOL),
        (0x36, b"\0\x01t\0\x01\0", MALFORMED),
        (0x38, b"\0\x01t\0", MALFORMED),
        (0x32, b"\0\x01t\0\0\0", PROTOCOL),
        (0x30, b"\0\x05t\0", MALFORMED),
        (0x30, b"\0\0\0", PROTOCOL),
        (0x30, b"\0\x01#\0", Reason::TOPIC_NAME_INVALID),
        (0x30, b"\0\x01\n\0", MALFORMED),
        (0x30, b"\0\x03\xED\xA0\x80\0", MALFORMED),
        (0x30, b"\0\x01t\x80\0", MALFORMED),
        (0x40, b"\0\x01\x92", PROTOCOL),
        (0x40, b"\0\x01\0\0\0", MALFORMED),
        (0x60, b"\0\x01", MALFORMED),
        (0x70, b"\0\x01\x80", PROTOCOL),
        (0x82, b"\0\x01\0", PROTOCOL),
        (0x82, b"\0\x01\0\0\x02a+\0", Reason::TOPIC_FILTER_INVALID),
        (0x82, b"\0\x01\0\0\x01t\x30", MALFORMED),
        (0x82, b"\0\x01\0\0\x01t\x40", MALFORMED),
        (0x82, b"\0\x01\0\0\x0A$share/g/t\x04", PROTOCOL),
        (0x82, b"\0\x01\x02\x0B\0\0\x01t\0", PROTOCOL),
        (0x82, b"\0\x01\x04\x0B\x01\x0B\x02\0\x01t\0", PROTOCOL),
        (0xA2, b"\0\x01\0", PROTOCOL),
        (0xC0, b"\0", MALFORMED),
        (0xE0, b"\x05", PROTOCOL),
        (0xF0, b"", PROTOCOL),
    ];
    for &(first_byte, body, reason) in cases {
        let bytes = packet(first_byte, body);
        assert_eq!(verdict(&bytes, V5), Err(reason), "{bytes:02X?}");
    }
}

#[test]
fn each_bad_property_has_its_reason() {
    let cases: &[(&[u8], Reason)] = &[
        (b"\x04\0", MALFORMED),
        (b"\x81\0\0", MALFORMED),
        (b"\x02\0\0", MALFORMED),
        (b"\x26\0\x01k\0\x01\n", MALFORMED),
        (b"\x01\x02", PROTOCOL),
        (b"\x01\0\x01\0", PROTOCOL),
        (b"\x08\0\x01+", PROTOCOL),
        (b"\x0B\x01", PROTOCOL),
        (b"\x11\0\0\0\0", PROTOCOL),
        (b"\x23\0\0", Reason::TOPIC_ALIAS_INVALID),
    ];
    for &(properties, reason) in cases {
        let found = verdict(&publish_with(properties), V5);
        assert_eq!(found, Err(reason), "{properties:02X?}");
    }
}

#[test]
fn forwarded_properties_are_copied_only_to_close_a_hole() {
    let (alias, expiry): (&[u8], &[u8]) = (b"\x23\0\x07", b"\x02\0\0\0\x09");
    let (reply, data): (&[u8], &[u8]) = (b"\x08\0\x01r", b"\x09\0\x01\xFF");
    for (order, is_copied) in [
        ([alias, expiry, reply, data], false),
        ([alias, reply, data, expiry], false),
        ([reply, data, expiry, alias], false),
        ([reply, alias, data, expiry], true),
    ] {
        let bytes = publish_with(&order.concat());
        let publish = decode_publish(&bytes);
        assert_eq!((publish.alias, publish.expiry), (Some(7), Some(9)));
        assert_eq!(publish.properties, [reply, data].concat());
        assert_eq!(matches!(publish.properties, Cow::Owned(_)), is_copied);
        assert_eq!(properties::response_topic(&publish.properties), Some("r"));
        let data = properties::correlation_data(&publish.properties);
        assert_eq!(data, Some(&[0xFF][..]));
    }
}

#[test]
fn a_delivery_carries_any_number_of_subscription_identifiers() {
    let ids = [1, 127, 128, 16_384, 268_435_455];
    let delivery = OutgoingPublish {
        topic: "t",
        subscription_ids: &ids,
        payload: b"hi",
        ..OutgoingPublish::default()
    };
    let bytes = written(|out| delivery.encode(V5, out));
    let expected = b"\x0B\x01\x0B\x7F\x0B\x80\x01\x0B\x80\x80\x01\x0B\xFF\xFF\xFF\x7F";
    assert_eq!(bytes, publish_with(expected));
    assert_eq!(delivery.len(V5), bytes.len());
}

#[test]
fn connect_names_its_version_and_may_be_a_bridge() {
    let cases: &[(&[u8], Version, bool)] = &[
        (b"\0\x06MQIsdp\x03", V31, false),
        (b"\0\x06MQIsdp\x83", V31, true),
        (b"\0\x04MQTT\x04", V311, false),
        (b"\0\x04MQTT\x84", V311, true),
    ];
    for &(protocol, version, is_bridge) in cases {
        let bytes = packet(
            0x10,
            &[protocol, b"\xC0\0\x3C\0\x01c\0\x01u\0\x02\xFF\0"].concat(),
        );
        let expected = Connect {
            is_bridge,
            clean_start: false,
            session_expiry: u32::MAX,
            keep_alive: 60,
            user_name: Some("u"),
            password: Some(b"\xFF\0"),
            ..Connect::new(version, "c")
        };
        assert_eq!(Connect::decode(whole(&bytes)).as_ref(), Ok(&expected));
        assert_eq!(written(|out| client::connect(out, &expected)), bytes);
    }
}

#[test]
fn a_bad_connect_is_answered_only_where_its_version_has_a_code() {
    let cases: &[(&[u8], Option<u8>)] = &[
        (b"\0\x04HTTP\x04\x02\0\0\0\x01c", None),
        (b"\0\x04MQTT\x02\x02\0\0\0\x01c", Some(1)),
        (b"\0\x04MQTT\x06\x02\0\0\0\0\x01c", Some(0x84)),
        (b"\0\x06MQIsdp\x03\x02\0\0\0\0", Some(2)),
        (b"\0\x04MQTT\x04\0\0\0\0\0", Some(2)),
        (b"\0\x04MQTT\x04\x02\0\0\0\x01\x1B", Some(2)),
        (b"\0\x04MQTT\x04\x03\0\0\0\x01c", None),
        (b"\0\x04MQTT\x04\x42\0\0\0\x01c\0\x01p", None),
        (b"\0\x04MQTT\x05\x03\0\0\0\0\x01c", Some(0x81)),
        (b"\0\x04MQTT\x05\x22\0\0\0\0\x01c", Some(0x81)),
        (b"\0\x04MQTT\x05\x02\0\0\0\0\x01\x1B", Some(0x85)),
        (b"\0\x04MQTT\x05\x02\0\0\x03\x21\0\0\0\x01c", Some(0x82)),
        (b"\0\x04MQTT\x05\x02\0\0\x03\x16\0\0\0\x01c", Some(0x82)),
        (b"\0\x04MQTT\x05\x06\0\0\0\0\x01c\0\0\x01#\0\0", Some(0x90)),
    ];
    for &(body, code) in cases {
        let error = Connect::decode(whole(&packet(0x10, body))).unwrap_err();
        let answer = written(|out| error.encode(out));
        assert_eq!(answer.get(3).copied(), code, "{body:02X?}: {error}");
    }
}

#[test]
fn a_password_is_never_printed() {
    let connect = Connect {
        password: Some(&[201, 202]),
        ..Connect::new(V5, "c")
    };
    assert!(!format!("{connect:?}").contains("201"));
}

#[test]
fn older_versions_get_older_codes() {
    let peer = Peer::new(V311);
    for (reason, code) in [
        (Reason::BAD_USER_NAME_OR_PASSWORD, 4),
        (Reason::NOT_AUTHORIZED, 5),
        (Reason::QUOTA_EXCEEDED, 3),
    ] {
        let bytes = written(|out| encode::refuse_connect(out, peer, reason, "why"));
        assert_eq!(bytes, [0x20, 2, 0, code]);
    }
    let reasons = [Reason::GRANTED_QOS_2, Reason::TOPIC_FILTER_INVALID];
    let bytes = written(|out| {
        encode::suback(out, peer, 1, &reasons, Some("why"));
        encode::unsuback(out, peer, 2, &reasons[1..], Some("why"));
        encode::disconnect(out, peer, Reason::SESSION_TAKEN_OVER, "why");
    });
    assert_eq!(bytes, b"\x90\x04\0\x01\x02\x80\xB0\x02\0\x02");
}

#[test]
fn a_reason_string_is_left_out_where_the_client_could_not_take_it() {
    let is_sent = |peer, why: &str| {
        let (kind, reason) = (AckKind::PubAck, Reason::QUOTA_EXCEEDED);
        let bytes = written(|out| encode::ack(out, peer, kind, 1, reason, Some(why)));
        match Incoming::decode(whole(&bytes), V5) {
            Ok(Incoming::Ack { ack, why, .. }) if ack.reason == reason => why.is_some(),
            other => panic!("{other:?}"),
        }
    };
    let small = Peer {
        maximum_packet_size: 13,
        ..Peer::new(V5)
    };
    let uninterested = Peer {
        wants_problem_information: false,
        ..Peer::new(V5)
    };
    assert!(is_sent(small, "full"));
    assert!(!is_sent(small, "full!"));
    assert!(!is_sent(uninterested, "full"));
    assert!(!is_sent(Peer::new(V5), "two\nlines"));
    assert!(!is_sent(Peer::new(V5), &"x".repeat(70_000)));
}

/// Valid packets with many kinds of field, for [`damage_never_panics`] to start from.
fn samples() -> Vec<Vec<u8>> {
    let connect = Connect {
        will: Some(Will {
            topic: "gone",
            qos: QoS::ExactlyOnce,
            delay: 3,
            properties: b"\x03\0\x01x".into(),
            ..Will::default()
        }),
        user_name: Some("u"),
        password: Some(b"p"),
        session_expiry: 9,
        ..Connect::new(V5, "c")
    };
    vec![
        written(|out| client::connect(out, &connect)),
        publish_with(b"\x08\0\x01r\x23\0\x07\x26\0\x01k\0\x01v\x02\0\0\0\x09\x01\x01"),
        packet(0x82, b"\0\x01\x03\x0B\x80\x01\0\x03a/#\x2D\0\x01+\0"),
        packet(0x50, b"\0\x01\x80\x04\x1F\0\x01x"),
        packet(0xE0, b"\x04\x05\x11\0\0\0\x01"),
        packet(0x20, b"\x01\0\x07\x12\0\x01c\x21\0\x09"),
    ]
}

proptest! {
    #![proptest_config(seeded(4_000))]

    /// What is still accepted must also mean the same once it is encoded again.
    #[test]
    fn damage_never_panics(
        mut bytes in prop::sample::select(samples()),
        changes in prop::collection::vec((any::<prop::sample::Index>(), 0..0x30u8, any::<u8>()), 1..4),
    ) {
        for (place, small, any) in changes {
            *place.get_mut(&mut bytes) = if any % 2 == 0 { small } else { any };
        }
        let Ok(Some(frame)) = mqtt::frame(&bytes, usize::MAX) else { return Ok(()) };
        if let Ok(connect) = Connect::decode(frame) {
            let again = written(|out| client::connect(out, &connect));
            prop_assert_eq!(Connect::decode(whole(&again)), Ok(connect));
        }
        for version in [V31, V311, V5] {
            let _ = Incoming::decode(frame, version);
            if let Ok(packet) = Packet::decode(frame, version) {
                let again = written(|out| client::encode(out, version, &packet));
                prop_assert_eq!(Packet::decode(whole(&again), version), Ok(packet));
            }
        }
    }
}
