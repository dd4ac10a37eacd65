//! The codec against `rumqttc`'s, an independent one.
//!
//! Most cases make a round trip: `rumqttc` encodes a packet, we decode it and encode it again, and
//! `rumqttc` must read back what it wrote. Checks of the decoded fields catch a mistake that our
//! two directions would share.

use bytes::{Bytes, BytesMut};
use proptest::collection::vec;
use proptest::option;
use proptest::prelude::*;
use rumqttc::mqttbytes::v4;
use rumqttc::v5::mqttbytes::v5;

use crate::mqtt::Version::{self, V5, V311};
use crate::mqtt::client::{self, Incoming};
use crate::mqtt::encode::{self, ConnAck, OutgoingPublish, Peer};
use crate::mqtt::{AckKind, Connect, Packet, QoS, Reason, properties};
use crate::{seeded, whole, written};

fn write_v4(packet: &v4::Packet) -> Vec<u8> {
    let mut bytes = BytesMut::new();
    packet.write(&mut bytes, usize::MAX).unwrap();
    bytes.into()
}

fn write_v5(packet: &v5::Packet) -> Vec<u8> {
    let mut bytes = BytesMut::new();
    packet.write(&mut bytes, None).unwrap();
    bytes.into()
}

fn read_v4(write: impl FnOnce(&mut Vec<u8>)) -> v4::Packet {
    let bytes = written(write);
    whole(&bytes);
    v4::Packet::read(&mut bytes[..].into(), usize::MAX).unwrap()
}

fn read_v5(write: impl FnOnce(&mut Vec<u8>)) -> v5::Packet {
    let bytes = written(write);
    whole(&bytes);
    v5::Packet::read(&mut bytes[..].into(), None).unwrap()
}

fn qos_v4(level: u8) -> rumqttc::QoS {
    rumqttc::qos(level).unwrap()
}

fn qos_v5(level: u8) -> rumqttc::v5::mqttbytes::QoS {
    rumqttc::v5::mqttbytes::qos(level).unwrap()
}

fn text() -> impl Strategy<Value = String> + Clone {
    let letter = prop::sample::select(&['a', 'Z', ' ', '/', '$', 'é', '温', '𪛔']);
    vec(letter, 1..40).prop_map(String::from_iter)
}

fn filter() -> impl Strategy<Value = String> {
    let ending = prop::sample::select(&["", "/+", "/#", "/+/x/#"]);
    (text(), ending).prop_map(|(start, ending)| start + ending)
}

/// Sizes on both sides of where a length takes another byte.
fn binary() -> impl Strategy<Value = Bytes> {
    let len = prop_oneof![0..200usize, 16_200..16_500usize];
    (len, any::<u8>()).prop_map(|(len, byte)| vec![byte; len].into())
}

fn user_properties() -> impl Strategy<Value = Vec<(String, String)>> {
    vec((text(), text()), 0..3)
}

fn borrowed(pairs: &[(String, String)]) -> Vec<(&str, &str)> {
    pairs.iter().map(|(k, v)| (&**k, &**v)).collect()
}

prop_compose! {
    fn publish_v5()(
        (topic, payload) in (text(), binary()),
        (level, retain, dup, pkid) in (0..3u8, any::<bool>(), any::<bool>(), 1..=u16::MAX),
        payload_format_indicator in option::of(0..2u8),
        message_expiry_interval in any::<Option<u32>>(),
        topic_alias in option::of(1..=u16::MAX),
        response_topic in option::of(text()),
        correlation_data in option::of(binary()),
        content_type in option::of(text()),
        user_properties in user_properties(),
    ) -> v5::Publish {
        let properties = v5::PublishProperties {
            payload_format_indicator,
            message_expiry_interval,
            topic_alias,
            response_topic,
            correlation_data,
            user_properties,
            content_type,
            subscription_identifiers: Vec::new(),
        };
        v5::Publish {
            dup: dup && level > 0,
            qos: qos_v5(level),
            retain,
            topic: topic.into(),
            pkid: if level > 0 { pkid } else { 0 },
            payload,
            properties: (properties != v5::PublishProperties::default()).then_some(properties),
        }
    }
}

prop_compose! {
    fn will_v5()(
        (topic, message, level, retain) in (text(), binary(), 0..3u8, any::<bool>()),
        delay in 1..=u32::MAX,
        message_expiry_interval in any::<Option<u32>>(),
        response_topic in option::of(text()),
        user_properties in user_properties(),
    ) -> v5::LastWill {
        let properties = Some(v5::LastWillProperties {
            delay_interval: Some(delay),
            payload_format_indicator: None,
            message_expiry_interval,
            content_type: None,
            response_topic,
            correlation_data: None,
            user_properties,
        });
        v5::LastWill { topic: topic.into(), message, qos: qos_v5(level), retain, properties }
    }
}

fn decode(bytes: &[u8], version: Version) -> Packet<'_> {
    Packet::decode(whole(bytes), version).unwrap()
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn publish_in_mqtt_5(theirs in publish_v5()) {
        let packet = v5::Packet::Publish(theirs.clone());
        let bytes = write_v5(&packet);
        let decoded = decode(&bytes, V5);
        prop_assert_eq!(read_v5(|out| client::encode(out, V5, &decoded)), packet);

        let Packet::Publish(ours) = decoded else { panic!("{decoded:?}") };
        prop_assert_eq!((ours.topic.as_bytes(), ours.payload), (&*theirs.topic, &*theirs.payload));
        prop_assert_eq!(
            (ours.qos as u8, ours.retain, ours.dup, ours.packet_id),
            (theirs.qos as u8, theirs.retain, theirs.dup, theirs.pkid)
        );
        let sent = theirs.properties.unwrap_or_default();
        let raw = &*ours.properties;
        prop_assert_eq!((ours.alias, ours.expiry), (sent.topic_alias, sent.message_expiry_interval));
        prop_assert_eq!(properties::response_topic(raw), sent.response_topic.as_deref());
        prop_assert_eq!(properties::correlation_data(raw), sent.correlation_data.as_deref());
        let found: Vec<_> = properties::user_properties(raw).collect();
        prop_assert_eq!(found, borrowed(&sent.user_properties));
    }

    /// `rumqttc` misreads several subscription identifiers, so `packets` covers those.
    #[test]
    fn a_message_is_forwarded_to_either_version(
        mut theirs in publish_v5(),
        id in option::of(1..=268_435_455u32),
    ) {
        let bytes = write_v5(&v5::Packet::Publish(theirs.clone()));
        let Packet::Publish(ours) = decode(&bytes, V5) else { panic!("not a PUBLISH") };
        let delivery = OutgoingPublish {
            topic: ours.topic,
            qos: ours.qos,
            retain: ours.retain,
            dup: ours.dup,
            packet_id: ours.packet_id,
            expiry: ours.expiry,
            subscription_ids: id.as_slice(),
            properties: &ours.properties,
            trailing_properties: &written(|out| properties::put_user_property(out, "k", "v")),
            payload: ours.payload,
        };
        for version in [V311, V5] {
            prop_assert_eq!(delivery.len(version), written(|out| delivery.encode(version, out)).len());
        }

        let older = v4::Packet::Publish(v4::Publish {
            dup: theirs.dup,
            qos: qos_v4(theirs.qos as u8),
            retain: theirs.retain,
            topic: String::from_utf8(theirs.topic.to_vec()).unwrap(),
            pkid: theirs.pkid,
            payload: theirs.payload.clone(),
        });
        let older_bytes = write_v4(&older);
        prop_assert_eq!(&written(|out| delivery.encode(V311, out)), &older_bytes);
        prop_assert_eq!(read_v4(|out| client::encode(out, V311, &decode(&older_bytes, V311))), older);

        let expected = theirs.properties.get_or_insert_default();
        expected.topic_alias = None;
        expected.subscription_identifiers.extend(id.map(|id| id as usize));
        expected.user_properties.push(("k".into(), "v".into()));
        prop_assert_eq!(read_v5(|out| delivery.encode(V5, out)), v5::Packet::Publish(theirs));
    }

    #[test]
    fn connect_in_mqtt_5(
        (client_id, clean_start, keep_alive) in (text(), any::<bool>(), any::<u16>()),
        (expiry, window, size) in (1..=u32::MAX, 1..u16::MAX, 1..u32::MAX),
        will in option::of(will_v5()),
        login in option::of((text(), text())),
    ) {
        let properties = Some(v5::ConnectProperties {
            session_expiry_interval: Some(expiry),
            receive_maximum: Some(window),
            max_packet_size: Some(size),
            request_problem_info: Some(0),
            ..v5::ConnectProperties::default()
        });
        let packet = v5::Packet::Connect(
            v5::Connect { keep_alive, client_id: client_id.clone(), clean_start, properties },
            will.clone(),
            login.clone().map(|(username, password)| v5::Login { username, password }),
        );
        let bytes = write_v5(&packet);
        let ours = Connect::decode(whole(&bytes)).unwrap();
        prop_assert_eq!(read_v5(|out| client::connect(out, &ours)), packet);

        let expected = Connect {
            clean_start,
            keep_alive,
            user_name: login.as_ref().map(|(name, _)| &**name),
            password: login.as_ref().map(|(_, password)| password.as_bytes()),
            will: ours.will.clone(),
            session_expiry: expiry,
            receive_maximum: window,
            maximum_packet_size: size,
            wants_problem_information: false,
            ..Connect::new(V5, &client_id)
        };
        prop_assert_eq!(&ours, &expected);
        prop_assert_eq!(
            ours.will.map(|it| (it.payload, it.qos as u8, it.retain, Some(it.delay))),
            will.as_ref().map(|it| {
                let delay = it.properties.as_ref().unwrap().delay_interval;
                (&*it.message, it.qos as u8, it.retain, delay)
            })
        );
    }

    #[test]
    fn connect_in_mqtt_3_1_1(
        (client_id, clean_session, keep_alive) in (text(), any::<bool>(), any::<u16>()),
        will in option::of((text(), binary(), 0..3u8, any::<bool>())),
        login in option::of((text(), text())),
    ) {
        let bytes = write_v4(&v4::Packet::Connect(v4::Connect {
            clean_session,
            keep_alive,
            last_will: will.map(|(topic, message, level, retain)| {
                v4::LastWill { topic, message, qos: qos_v4(level), retain }
            }),
            login: login.map(|(username, password)| v4::Login { username, password }),
            ..v4::Connect::new(&client_id)
        }));
        let ours = Connect::decode(whole(&bytes)).unwrap();
        prop_assert_eq!((ours.client_id, ours.clean_start), (&*client_id, clean_session));
        prop_assert_eq!(&written(|out| client::connect(out, &ours)), &bytes);
    }

    #[test]
    fn subscribe_and_unsubscribe(
        pkid in 1..=u16::MAX,
        id in 1..=268_435_455usize,
        user_properties in user_properties(),
        wanted in vec((filter(), 0..3u8, any::<bool>(), any::<bool>(), 0..3usize), 1..4),
    ) {
        use v5::RetainForwardRule::{Never, OnEverySubscribe, OnNewSubscribe};
        let filters = wanted.iter().cloned().map(|(path, level, nolocal, preserve_retain, rule)| {
            let retain_forward_rule = [OnEverySubscribe, OnNewSubscribe, Never][rule].clone();
            v5::Filter { path, qos: qos_v5(level), nolocal, preserve_retain, retain_forward_rule }
        });
        let bytes = write_v5(&v5::Packet::Subscribe(v5::Subscribe {
            pkid,
            filters: filters.collect(),
            properties: Some(v5::SubscribeProperties { id: Some(id), user_properties: user_properties.clone() }),
        }));
        let decoded = decode(&bytes, V5);
        prop_assert_eq!(&written(|out| client::encode(out, V5, &decoded)), &bytes);

        let older = wanted.iter().map(|it| v4::SubscribeFilter::new(it.0.clone(), qos_v4(it.1)));
        let older = v4::Packet::Subscribe(v4::Subscribe { pkid, filters: older.collect() });
        prop_assert_eq!(written(|out| client::encode(out, V311, &decoded)), write_v4(&older));

        let Packet::Subscribe(ours) = decoded else { panic!("{decoded:?}") };
        prop_assert_eq!((ours.packet_id, ours.identifier), (pkid, Some(id as u32)));
        prop_assert_eq!(ours.user_properties, borrowed(&user_properties));
        let found = ours.filters.iter().map(|&(filter, it)| {
            (filter.to_owned(), it.qos as u8, it.no_local, it.retain_as_published, it.retain_handling as usize)
        });
        prop_assert_eq!(&found.collect::<Vec<_>>(), &wanted);

        let topics: Vec<String> = wanted.into_iter().map(|it| it.0).collect();
        let newer = v5::Unsubscribe { pkid, filters: topics.clone(), properties: None };
        for (version, bytes) in [
            (V5, write_v5(&v5::Packet::Unsubscribe(newer))),
            (V311, write_v4(&v4::Packet::Unsubscribe(v4::Unsubscribe { pkid, topics }))),
        ] {
            prop_assert_eq!(&written(|out| client::encode(out, version, &decode(&bytes, version))), &bytes);
        }
    }

    #[test]
    fn acknowledgements(pkid in 1..=u16::MAX, why in text()) {
        for (kind, theirs) in [
            (AckKind::PubAck, v4::Packet::PubAck(v4::PubAck::new(pkid))),
            (AckKind::PubRec, v4::Packet::PubRec(v4::PubRec::new(pkid))),
            (AckKind::PubRel, v4::Packet::PubRel(v4::PubRel::new(pkid))),
            (AckKind::PubComp, v4::Packet::PubComp(v4::PubComp::new(pkid))),
        ] {
            let bytes = write_v4(&theirs);
            for version in [V311, V5] {
                let peer = Peer::new(version);
                prop_assert_eq!(&written(|out| encode::ack(out, peer, kind, pkid, Reason::SUCCESS, None)), &bytes);
                prop_assert_eq!(&written(|out| client::encode(out, version, &decode(&bytes, version))), &bytes);
            }
        }

        let (peer, reason) = (Peer::new(V5), Reason::NOT_AUTHORIZED);
        let reason_string = Some(why.clone());
        let refusal = v5::Packet::PubAck(v5::PubAck {
            pkid,
            reason: v5::PubAckReason::NotAuthorized,
            properties: Some(v5::PubAckProperties { reason_string: reason_string.clone(), user_properties: vec![] }),
        });
        prop_assert_eq!(read_v5(|out| encode::ack(out, peer, AckKind::PubAck, pkid, reason, Some(&why))), refusal);

        let reasons = [QoS::ExactlyOnce.into(), reason];
        let bytes = write_v5(&v5::Packet::SubAck(v5::SubAck {
            pkid,
            return_codes: vec![v5::SubscribeReasonCode::Success(qos_v5(2)), v5::SubscribeReasonCode::NotAuthorized],
            properties: Some(v5::SubAckProperties { reason_string, user_properties: vec![] }),
        }));
        prop_assert_eq!(&written(|out| encode::suback(out, peer, pkid, &reasons, Some(&why))), &bytes);
        let verdicts = client::Verdicts { packet_id: pkid, reasons: reasons.into(), why: Some(&why) };
        prop_assert_eq!(Incoming::decode(whole(&bytes), V5), Ok(Incoming::SubAck(verdicts)));

        let goodbye = read_v5(|out| encode::disconnect(out, peer, Reason::SESSION_TAKEN_OVER, &why));
        let v5::Packet::Disconnect(goodbye) = goodbye else { panic!("{goodbye:?}") };
        prop_assert_eq!(goodbye.reason_code, v5::DisconnectReasonCode::SessionTakenOver);
        prop_assert_eq!(goodbye.properties.unwrap().reason_string, Some(why));
    }

    #[test]
    fn connack(
        (session_present, id) in (any::<bool>(), option::of(text())),
        (window, size, aliases) in (1..u16::MAX, 1..1u32 << 28, 1..=u16::MAX),
    ) {
        let ours = ConnAck {
            session_present,
            assigned_client_id: id.as_deref(),
            receive_maximum: window,
            maximum_packet_size: size,
            topic_alias_maximum: aliases,
            bridge_versions: session_present.then_some("1"),
        };
        let older = v4::ConnAck::new(v4::ConnectReturnCode::Success, session_present);
        prop_assert_eq!(read_v4(|out| encode::connack(out, Peer::new(V311), &ours)), v4::Packet::ConnAck(older));

        let packet = read_v5(|out| encode::connack(out, Peer::new(V5), &ours));
        let bytes = write_v5(&packet);
        prop_assert_eq!(Incoming::decode(whole(&bytes), V5), Ok(Incoming::Accepted(ours)));
        let v5::Packet::ConnAck(v5::ConnAck { properties: Some(it), .. }) = packet else { panic!("{packet:?}") };
        prop_assert_eq!(
            (&it.assigned_client_identifier, it.receive_max, it.max_packet_size, it.topic_alias_max),
            (&id, Some(window), Some(size), Some(aliases))
        );
    }
}
