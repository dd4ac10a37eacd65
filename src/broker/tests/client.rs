//! The client's end of a `Rig`'s connections.

use serde_json::Value;

use super::rig::{Link, Rig};
use crate::auth::Identity;
use crate::log::Offset;
use crate::mqtt::client::{self, Incoming};
use crate::mqtt::properties::user_property;
use crate::mqtt::{
    self, Ack, AckKind, Connect, Disconnect, Packet, Publish, QoS, Reason, Subscribe, Version,
};

/// A packet from the broker.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Got {
    ConnAck { session_present: bool },
    Refused(Reason),
    Message(Received),
    Ack(AckKind, u16, Reason),
    SubAck(Vec<Reason>),
    UnsubAck,
    PingResp,
    Disconnect(Reason),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Received {
    pub topic: String,
    pub payload: String,
    pub qos: QoS,
    pub retain: bool,
    pub dup: bool,
    pub packet_id: u16,
    pub expiry: Option<u32>,
    pub subscription_ids: Vec<u32>,
    /// The three properties of a replay.
    pub offset: Option<Offset>,
    pub time: Option<String>,
    pub after_gap: bool,
    pub delivery_count: Option<u32>,
    /// A dead letter's reason, and the offset of its original.
    pub dead: Option<(String, Offset)>,
}

impl From<Incoming<'_>> for Got {
    fn from(packet: Incoming<'_>) -> Self {
        match packet {
            Incoming::Accepted(ack) => Self::ConnAck {
                session_present: ack.session_present,
            },
            Incoming::Refused { reason, .. } => Self::Refused(reason),
            Incoming::Publish {
                publish,
                subscription_ids,
            } => {
                let property = |name| user_property(&publish.properties, name);
                Self::Message(Received {
                    topic: publish.topic.into(),
                    payload: std::str::from_utf8(publish.payload).unwrap().into(),
                    qos: publish.qos,
                    retain: publish.retain,
                    dup: publish.dup,
                    packet_id: publish.packet_id,
                    expiry: publish.expiry,
                    subscription_ids,
                    offset: property("replay-offset").map(|text| text.parse().unwrap()),
                    time: property("replay-time").map(String::from),
                    after_gap: property("replay-gap") == Some("true"),
                    delivery_count: property("delivery-count").map(|text| text.parse().unwrap()),
                    dead: (property("dead-reason").zip(property("dead-offset")))
                        .map(|(reason, offset)| (reason.into(), offset.parse().unwrap())),
                })
            }
            Incoming::Ack { kind, ack, .. } => Self::Ack(kind, ack.packet_id, ack.reason),
            Incoming::SubAck(verdicts) => Self::SubAck(verdicts.reasons),
            Incoming::UnsubAck(_) => Self::UnsubAck,
            Incoming::PingResp => Self::PingResp,
            Incoming::Disconnect { reason, .. } => Self::Disconnect(reason),
        }
    }
}

pub fn qos(level: u8) -> QoS {
    QoS::from_level(level).unwrap()
}

pub fn clean(client_id: &str) -> Connect<'_> {
    Connect::new(Version::V5, client_id)
}

/// Resumes a session that never ends.
pub fn durable(client_id: &str) -> Connect<'_> {
    Connect {
        clean_start: false,
        session_expiry: u32::MAX,
        ..clean(client_id)
    }
}

pub fn message<'a>(topic: &'a str, payload: &'a str, level: u8) -> Publish<'a> {
    Publish {
        topic,
        payload: payload.as_bytes(),
        qos: qos(level),
        ..Publish::default()
    }
}

pub fn retained<'a>(topic: &'a str, payload: &'a str, level: u8) -> Publish<'a> {
    Publish {
        retain: true,
        ..message(topic, payload, level)
    }
}

pub fn subscription(filter: &str, level: u8) -> Subscribe<'_> {
    Subscribe {
        packet_id: 1,
        filters: vec![(filter, qos(level).into())],
        ..Subscribe::default()
    }
}

pub fn success(kind: AckKind, packet_id: u16) -> Got {
    Got::Ack(kind, packet_id, Reason::SUCCESS)
}

/// These only move bytes in and out of the socket.
impl Rig {
    pub fn put(&mut self, link: Link, packet: &Packet<'_>) {
        let socket = self.socket(link);
        client::encode(&mut socket.to_broker, socket.version, packet);
    }

    pub fn put_ack(&mut self, link: Link, kind: AckKind, packet_id: u16) {
        let reason = Reason::SUCCESS;
        let packet = match kind {
            AckKind::PubAck => Packet::PubAck,
            AckKind::PubRec => Packet::PubRec,
            AckKind::PubRel => Packet::PubRel,
            AckKind::PubComp => Packet::PubComp,
        };
        self.put(link, &packet(Ack { packet_id, reason }));
    }

    /// Gives the message the connection's next packet id, and returns that.
    pub fn put_publish(&mut self, link: Link, publish: Publish<'_>) -> u16 {
        let socket = self.socket(link);
        socket.last_packet_id = socket.last_packet_id % u16::MAX + 1;
        let packet_id = socket.last_packet_id;
        let publish = Publish {
            packet_id,
            ..publish
        };
        self.put(link, &Packet::Publish(publish));
        packet_id
    }

    pub fn take(&mut self, link: Link) -> Option<Got> {
        let socket = self.socket(link);
        let frame = mqtt::frame(&socket.to_client, usize::MAX).unwrap()?;
        let len = frame.len();
        let got = Incoming::decode(frame, socket.version).unwrap().into();
        socket.to_client.drain(..len);
        Some(got)
    }
}

/// These also let the broker come to rest.
impl Rig {
    /// All that has arrived, with nothing acknowledged.
    pub fn packets(&mut self, link: Link) -> Vec<Got> {
        self.settle();
        std::iter::from_fn(|| self.take(link)).collect()
    }

    /// Leaves what follows CONNACK unread. Also says whether the session was present.
    pub fn connect_as(&mut self, identity: Identity, connect: &Connect<'_>) -> (Link, bool) {
        let link = self.dial(connect, identity);
        self.settle();
        if self.core().order.replica().is_some() && self.socket(link).to_client.is_empty() {
            // It waits for a sign of life from the client's last node, which is not running.
            self.advance(1000);
        }
        match self.take(link) {
            Some(Got::ConnAck { session_present }) => (link, session_present),
            other => panic!("expected CONNACK, got {other:?}"),
        }
    }

    pub fn connect(&mut self, connect: &Connect<'_>) -> Link {
        self.connect_as(self.identity.clone(), connect).0
    }

    pub fn resume(&mut self, connect: &Connect<'_>) -> Link {
        let (link, is_present) = self.connect_as(self.identity.clone(), connect);
        assert!(is_present, "{} has no session", connect.client_id);
        link
    }

    pub fn disconnect(&mut self, link: Link) {
        self.put(link, &Packet::Disconnect(Disconnect::default()));
        self.settle();
    }

    /// Ends the connection without DISCONNECT.
    pub fn lose(&mut self, link: Link) {
        self.socket(link).is_shut_by_client = true;
        self.settle();
    }

    /// Leaves what follows SUBACK unread.
    pub fn subscribe(&mut self, link: Link, filter: &str, level: u8) {
        self.put(link, &Packet::Subscribe(subscription(filter, level)));
        self.settle();
        assert_eq!(self.take(link), Some(Got::SubAck(vec![qos(level).into()])));
    }

    /// Connects and subscribes.
    pub fn subscriber(&mut self, connect: &Connect<'_>, filter: &str, level: u8) -> Link {
        let link = self.connect(connect);
        self.subscribe(link, filter, level);
        link
    }

    /// Publishes from a client of its own, to the last acknowledgement.
    pub fn publish_all<'a>(&mut self, messages: impl IntoIterator<Item = Publish<'a>>) {
        let link = self.connect(&clean("publisher"));
        for publish in messages {
            let qos = publish.qos;
            let id = self.put_publish(link, publish);
            let expected = match qos {
                QoS::AtMostOnce => vec![],
                QoS::AtLeastOnce => vec![success(AckKind::PubAck, id)],
                QoS::ExactlyOnce => {
                    self.put_ack(link, AckKind::PubRel, id);
                    vec![success(AckKind::PubRec, id), success(AckKind::PubComp, id)]
                }
            };
            assert_eq!(self.packets(link), expected);
        }
        self.disconnect(link);
    }

    pub fn publish(&mut self, publish: Publish<'_>) {
        self.publish_all([publish]);
    }

    /// Reads and acknowledges until no more messages come.
    pub fn messages(&mut self, link: Link) -> Vec<Received> {
        let mut messages = Vec::new();
        while let packets = self.packets(link)
            && !packets.is_empty()
        {
            for packet in packets {
                match packet {
                    Got::Message(message) => {
                        let id = message.packet_id;
                        match message.qos {
                            QoS::AtMostOnce => {}
                            QoS::AtLeastOnce => self.put_ack(link, AckKind::PubAck, id),
                            QoS::ExactlyOnce => self.put_ack(link, AckKind::PubRec, id),
                        }
                        messages.push(message);
                    }
                    Got::Ack(AckKind::PubRel, id, _) => self.put_ack(link, AckKind::PubComp, id),
                    other => panic!("expected messages, got {other:?}"),
                }
            }
        }
        messages
    }

    pub fn payloads(&mut self, link: Link) -> Vec<String> {
        let messages = self.messages(link).into_iter();
        messages.map(|message| message.payload).collect()
    }

    /// What a new subscriber to `filter` is sent.
    pub fn look(&mut self, filter: &str) -> Vec<Received> {
        let link = self.subscriber(&clean("onlooker"), filter, 1);
        let messages = self.messages(link);
        self.disconnect(link);
        messages
    }

    /// Makes a request that must succeed, from a client of its own, and returns the reply.
    pub fn request(&mut self, op: &str, mut fields: Value) -> Value {
        let link = self.subscriber(&clean("asker"), "reply", 0);
        fields["replyTo"] = "reply".into();
        let (topic, payload) = (format!("$request/{op}"), fields.to_string());
        self.put_publish(link, message(&topic, &payload, 0));
        let reply: Value = serde_json::from_str(&self.payloads(link).concat()).unwrap();
        assert_eq!(reply["ok"], true, "{reply}");
        self.disconnect(link);
        reply
    }
}
