//! The client's side: encoding what a broker decodes, and decoding what it encodes.
//!
//! The encoders check nothing. Strings and binary fields must be within 65,535 bytes.

use super::connect::{BRIDGE, flag};
use super::encode::{ConnAck, OutgoingPublish, Peer, RETURN_CODES};
use super::framing::{first_byte, put_packet};
use super::properties::{self, PropertyContext, Value};
use super::wire::{PacketReader, Put};
use super::{
    Ack, AckKind, Connect, Disconnect, Frame, MAX_PACKET_SIZE, Packet, Publish, QoS, Reason,
    Subscribe, Version, Violation, Will,
};

/// Appends CONNECT. Before MQTT 5, `clean_start` alone decides whether the session lasts.
pub fn connect(out: &mut Vec<u8>, connect: &Connect) {
    let version = connect.version;
    put_packet(out, first_byte::CONNECT, |out| {
        out.put_prefixed(match version {
            Version::V31 => b"MQIsdp",
            Version::V311 | Version::V5 => b"MQTT",
        });
        out.push(version as u8 | bit(connect.is_bridge, BRIDGE));
        out.push(
            bit(connect.clean_start, flag::CLEAN_START)
                | connect.will.as_ref().map_or(0, will_flags)
                | bit(connect.password.is_some(), flag::PASSWORD)
                | bit(connect.user_name.is_some(), flag::USER_NAME),
        );
        out.put_u16(connect.keep_alive);
        properties::put_list(out, version, |out| put_connect_properties(out, connect));
        out.put_prefixed(connect.client_id.as_bytes());
        if let Some(will) = &connect.will {
            put_will(out, version, will);
        }
        let login = [connect.user_name.map(str::as_bytes), connect.password];
        for field in login.into_iter().flatten() {
            out.put_prefixed(field);
        }
    });
}

fn bit(is_set: bool, bit: u8) -> u8 {
    if is_set { bit } else { 0 }
}

fn will_flags(will: &Will) -> u8 {
    flag::WILL | ((will.qos as u8) << flag::WILL_QOS_SHIFT) | bit(will.retain, flag::WILL_RETAIN)
}

fn put_connect_properties(out: &mut Vec<u8>, connect: &Connect) {
    use properties::*;
    if connect.session_expiry != 0 {
        put_u32(out, SESSION_EXPIRY, connect.session_expiry);
    }
    if connect.receive_maximum != u16::MAX {
        put_u16(out, RECEIVE_MAXIMUM, connect.receive_maximum);
    }
    if connect.maximum_packet_size != u32::MAX {
        put_u32(out, MAXIMUM_PACKET_SIZE, connect.maximum_packet_size);
    }
    if !connect.wants_problem_information {
        out.extend_from_slice(&[REQUEST_PROBLEM_INFORMATION, 0]);
    }
    if connect.wants_response_information {
        out.extend_from_slice(&[REQUEST_RESPONSE_INFORMATION, 1]);
    }
    if let Some(method) = connect.authentication_method {
        put_bytes(out, AUTHENTICATION_METHOD, method.as_bytes());
    }
}

fn put_will(out: &mut Vec<u8>, version: Version, will: &Will) {
    properties::put_list(out, version, |out| {
        if will.delay != 0 {
            properties::put_u32(out, properties::WILL_DELAY, will.delay);
        }
        if let Some(seconds) = will.expiry {
            properties::put_u32(out, properties::MESSAGE_EXPIRY, seconds);
        }
        out.extend_from_slice(&will.properties);
    });
    out.put_prefixed(will.topic.as_bytes());
    out.put_prefixed(will.payload);
}

/// Appends any packet that may follow CONNECT.
#[inline]
pub fn encode(out: &mut Vec<u8>, version: Version, packet: &Packet) {
    let mut put_ack = |kind, ack: &Ack| {
        let peer = Peer::new(version);
        super::encode::ack(out, peer, kind, ack.packet_id, ack.reason, None);
    };
    match packet {
        Packet::PubAck(ack) => put_ack(AckKind::PubAck, ack),
        Packet::PubRec(ack) => put_ack(AckKind::PubRec, ack),
        Packet::PubRel(ack) => put_ack(AckKind::PubRel, ack),
        Packet::PubComp(ack) => put_ack(AckKind::PubComp, ack),
        Packet::Publish(publish) => put_publish(out, version, publish),
        Packet::Subscribe(subscribe) => put_subscribe(out, version, subscribe),
        Packet::Unsubscribe(unsubscribe) => put_packet(out, first_byte::UNSUBSCRIBE, |out| {
            out.put_u16(unsubscribe.packet_id);
            properties::put_list(out, version, |_| {});
            for filter in &unsubscribe.filters {
                out.put_prefixed(filter.as_bytes());
            }
        }),
        Packet::PingReq => out.extend_from_slice(&mqttbytes_core::ping::PINGREQ_FRAME),
        Packet::Disconnect(disconnect) => put_disconnect(out, version, disconnect),
    }
}

#[inline]
fn put_publish(out: &mut Vec<u8>, version: Version, publish: &Publish) {
    let [high, low] = publish.alias.unwrap_or(0).to_be_bytes();
    let alias = [properties::TOPIC_ALIAS, high, low];
    OutgoingPublish {
        topic: publish.topic,
        qos: publish.qos,
        retain: publish.retain,
        dup: publish.dup,
        packet_id: publish.packet_id,
        expiry: publish.expiry,
        subscription_ids: &[],
        properties: &publish.properties,
        trailing_properties: publish.alias.map_or(&[], |_| &alias),
        payload: publish.payload,
    }
    .encode(version, out);
}

fn put_subscribe(out: &mut Vec<u8>, version: Version, subscribe: &Subscribe) {
    put_packet(out, first_byte::SUBSCRIBE, |out| {
        out.put_u16(subscribe.packet_id);
        properties::put_list(out, version, |out| {
            if let Some(id) = subscribe.identifier {
                properties::put_subscription_id(out, id);
            }
            for (name, value) in &subscribe.user_properties {
                properties::put_user_property(out, name, value);
            }
        });
        for (filter, options) in &subscribe.filters {
            out.put_prefixed(filter.as_bytes());
            out.push(match version {
                Version::V5 => options.to_byte(),
                Version::V31 | Version::V311 => options.qos as u8,
            });
        }
    });
}

fn put_disconnect(out: &mut Vec<u8>, version: Version, disconnect: &Disconnect) {
    put_packet(out, first_byte::DISCONNECT, |out| {
        if version == Version::V5 && *disconnect != Disconnect::default() {
            out.push(disconnect.reason.0);
            out.put_sized(|out| {
                if let Some(seconds) = disconnect.session_expiry {
                    properties::put_u32(out, properties::SESSION_EXPIRY, seconds);
                }
            });
        }
    });
}

/// What a broker may send. Each `why` is the packet's reason string.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Incoming<'a> {
    /// A CONNACK that accepts the connection.
    Accepted(ConnAck<'a>),
    /// A CONNACK that refuses it. An older return code is given as its MQTT 5 reason.
    Refused {
        reason: Reason,
        why: Option<&'a str>,
    },
    Publish {
        publish: Publish<'a>,
        subscription_ids: Vec<u32>,
    },
    Ack {
        kind: AckKind,
        ack: Ack,
        why: Option<&'a str>,
    },
    SubAck(Verdicts<'a>),
    UnsubAck(Verdicts<'a>),
    PingResp,
    Disconnect {
        reason: Reason,
        why: Option<&'a str>,
    },
}

/// The content of SUBACK or UNSUBACK.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Verdicts<'a> {
    pub packet_id: u16,
    /// A reason for each filter, except that UNSUBACK has none before MQTT 5.
    pub reasons: Vec<Reason>,
    pub why: Option<&'a str>,
}

impl<'a> Incoming<'a> {
    #[inline]
    pub fn decode(frame: Frame<'a>, version: Version) -> Result<Self, Violation> {
        let body = frame.body(version)?;
        let ack = |kind, body| {
            Ack::decode(kind, body, version).map(|(ack, why)| Self::Ack { kind, ack, why })
        };
        match frame.first_byte {
            flags @ first_byte::PUBLISH..=first_byte::PUBLISH_MAX => {
                let mut subscription_ids = Vec::new();
                let note_id = |id| subscription_ids.push(id);
                let publish =
                    Publish::decode(flags, body, version, PropertyContext::Delivery, note_id)?;
                Ok(Self::Publish {
                    publish,
                    subscription_ids,
                })
            }
            first_byte::PUBACK => ack(AckKind::PubAck, body),
            first_byte::PUBREC => ack(AckKind::PubRec, body),
            first_byte::PUBREL => ack(AckKind::PubRel, body),
            first_byte::PUBCOMP => ack(AckKind::PubComp, body),
            first_byte::CONNACK => Self::decode_connack(body, version),
            first_byte::SUBACK => Verdicts::decode(body, version).map(Self::SubAck),
            first_byte::UNSUBACK => Verdicts::decode(body, version).map(Self::UnsubAck),
            first_byte::PINGRESP => body.finish().map(|()| Self::PingResp),
            first_byte::DISCONNECT if version == Version::V5 => {
                let (Disconnect { reason, .. }, why) = Disconnect::decode(body, version)?;
                Ok(Self::Disconnect { reason, why })
            }
            _ => Err(Violation::protocol("a broker may not send this packet")),
        }
    }

    fn decode_connack(mut body: PacketReader<'a>, version: Version) -> Result<Self, Violation> {
        let (flags, code) = (body.u8()?, body.u8()?);
        // A broker that lacks MQTT 5 refuses it in the older form.
        let version = if body.is_empty() {
            version.min(Version::V311)
        } else {
            version
        };
        let reason = match RETURN_CODES.iter().find(|&&(old, _)| old == code) {
            Some(&(_, reason)) => reason,
            None => Reason(code),
        };
        let mut why = None;
        let mut ack = ConnAck {
            session_present: flags & 1 != 0,
            assigned_client_id: None,
            receive_maximum: u16::MAX,
            maximum_packet_size: u32::MAX,
            topic_alias_maximum: 0,
            bridge_versions: None,
        };
        properties::read(&mut body, version, PropertyContext::ConnAck, |property| {
            use properties::*;
            match (property.id, property.value) {
                (REASON_STRING, Value::Text(text)) => why = Some(text),
                (ASSIGNED_CLIENT_ID, Value::Text(id)) => ack.assigned_client_id = Some(id),
                (RECEIVE_MAXIMUM, Value::Number(n)) => ack.receive_maximum = n as u16,
                (MAXIMUM_PACKET_SIZE, Value::Number(n)) => ack.maximum_packet_size = n,
                (TOPIC_ALIAS_MAXIMUM, Value::Number(n)) => ack.topic_alias_maximum = n as u16,
                (_, Value::Pair(super::bridge::VERSIONS, it)) => ack.bridge_versions = Some(it),
                _ => {}
            }
        })?;
        body.finish()?;
        Ok(match reason {
            Reason::SUCCESS => Self::Accepted(ack),
            _ => Self::Refused { reason, why },
        })
    }
}

/// What a broker's accepting CONNACK asks of its client. The default sets no limit.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BrokerTerms {
    pub session_present: bool,
    pub receive_maximum: u16,
    pub maximum_packet_size: usize,
    pub maximum_qos: QoS,
    pub is_retain_available: bool,
    /// The seconds that replace the client's keepalive.
    pub keep_alive: Option<u16>,
    /// All of the CONNACK's properties, without their length.
    pub properties: Vec<u8>,
}

impl Default for BrokerTerms {
    fn default() -> Self {
        Self {
            session_present: false,
            receive_maximum: u16::MAX,
            maximum_packet_size: MAX_PACKET_SIZE,
            maximum_qos: QoS::ExactlyOnce,
            is_retain_available: true,
            keep_alive: None,
            properties: Vec::new(),
        }
    }
}

impl BrokerTerms {
    pub fn decode(frame: Frame<'_>, version: Version) -> Result<Self, Violation> {
        let Incoming::Accepted(ack) = Incoming::decode(frame, version)? else {
            return Err(Violation::protocol("expected an accepting CONNACK"));
        };
        let mut terms = Self {
            session_present: ack.session_present,
            receive_maximum: ack.receive_maximum,
            maximum_packet_size: MAX_PACKET_SIZE.min(ack.maximum_packet_size as usize),
            ..Self::default()
        };
        let mut body = frame.body(version)?;
        body.take(2)?;
        let list = properties::read(&mut body, version, PropertyContext::ConnAck, |property| {
            use properties::*;
            match (property.id, property.value) {
                (MAXIMUM_QOS, Value::Number(0)) => terms.maximum_qos = QoS::AtMostOnce,
                (MAXIMUM_QOS, _) => terms.maximum_qos = QoS::AtLeastOnce,
                (RETAIN_AVAILABLE, Value::Number(flag)) => terms.is_retain_available = flag == 1,
                (SERVER_KEEP_ALIVE, Value::Number(n)) => terms.keep_alive = Some(n as u16),
                _ => {}
            }
        })?;
        terms.properties = list.to_owned();
        Ok(terms)
    }
}

impl<'a> Verdicts<'a> {
    fn decode(mut body: PacketReader<'a>, version: Version) -> Result<Self, Violation> {
        let packet_id = body.packet_id()?;
        let mut why = None;
        properties::read(&mut body, version, PropertyContext::Ack, |property| {
            if let (properties::REASON_STRING, Value::Text(text)) = (property.id, property.value) {
                why = Some(text);
            }
        })?;
        Ok(Self {
            packet_id,
            reasons: body.rest().iter().copied().map(Reason).collect(),
            why,
        })
    }
}
