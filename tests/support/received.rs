//! Owned copies of what a broker sends.

use std::fmt;

use super::mqtt::client::Incoming;
use super::mqtt::{AckKind, Reason, properties};

#[derive(Clone, PartialEq, Eq)]
pub struct Message {
    pub topic: String,
    pub payload: Vec<u8>,
    pub qos: u8,
    pub retain: bool,
    pub dup: bool,
    pub packet_id: u16,
    pub expiry: Option<u32>,
    pub subscription_ids: Vec<u32>,
    /// The other properties, raw.
    pub properties: Vec<u8>,
}

impl Message {
    #[track_caller]
    pub fn text(&self) -> &str {
        str::from_utf8(&self.payload).unwrap()
    }

    #[track_caller]
    pub fn json(&self) -> serde_json::Value {
        serde_json::from_slice(&self.payload).unwrap_or_else(|error| panic!("{error}: {self:?}"))
    }

    pub fn user_properties(&self) -> Vec<(&str, &str)> {
        properties::user_properties(&self.properties).collect()
    }

    pub fn user_property(&self, name: &str) -> Option<&str> {
        properties::user_property(&self.properties, name)
    }

    /// The `replay-offset` property.
    #[track_caller]
    pub fn offset(&self) -> u64 {
        let offset = self.user_property("replay-offset");
        let offset = offset.unwrap_or_else(|| panic!("no offset in {self:?}"));
        offset.parse().unwrap()
    }

    /// Whether it has `replay-gap=true`.
    pub fn follows_gap(&self) -> bool {
        self.user_property("replay-gap") == Some("true")
    }
}

impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let start = &self.payload[..self.payload.len().min(200)];
        f.debug_struct("Message")
            .field("topic", &self.topic)
            .field("payload", &String::from_utf8_lossy(start))
            .field("qos", &self.qos)
            .field("retain", &self.retain)
            .field("dup", &self.dup)
            .field("packet_id", &self.packet_id)
            .field("user_properties", &self.user_properties())
            .finish_non_exhaustive()
    }
}

/// A CONNACK that accepted the connection.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Accepted {
    pub session_present: bool,
    pub assigned_client_id: Option<String>,
    pub receive_maximum: u16,
    pub maximum_packet_size: u32,
    pub topic_alias_maximum: u16,
}

/// A reason code and its reason string.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Answer {
    pub reason: Reason,
    pub why: Option<String>,
}

impl Answer {
    fn new(reason: Reason, why: Option<&str>) -> Self {
        let why = why.map(String::from);
        Self { reason, why }
    }
}

/// Any packet from a broker. The numbers are packet identifiers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reply {
    Accepted(Accepted),
    Refused(Answer),
    Message(Message),
    Ack(AckKind, u16, Answer),
    SubAck(u16, Vec<Answer>),
    UnsubAck(u16, Vec<Answer>),
    PingResp,
    Disconnect(Answer),
}

impl From<Incoming<'_>> for Reply {
    fn from(incoming: Incoming) -> Self {
        let each = |reasons: Vec<Reason>, why| {
            let answers = reasons.into_iter().map(|reason| Answer::new(reason, why));
            answers.collect()
        };
        match incoming {
            Incoming::Accepted(ack) => Self::Accepted(Accepted {
                session_present: ack.session_present,
                assigned_client_id: ack.assigned_client_id.map(String::from),
                receive_maximum: ack.receive_maximum,
                maximum_packet_size: ack.maximum_packet_size,
                topic_alias_maximum: ack.topic_alias_maximum,
            }),
            Incoming::Refused { reason, why } => Self::Refused(Answer::new(reason, why)),
            Incoming::Publish {
                publish,
                subscription_ids,
            } => {
                assert_eq!(publish.alias, None, "test clients allow no topic alias");
                Self::Message(Message {
                    topic: publish.topic.into(),
                    payload: publish.payload.into(),
                    qos: publish.qos as u8,
                    retain: publish.retain,
                    dup: publish.dup,
                    packet_id: publish.packet_id,
                    expiry: publish.expiry,
                    subscription_ids,
                    properties: publish.properties.into_owned(),
                })
            }
            Incoming::Ack { kind, ack, why } => {
                Self::Ack(kind, ack.packet_id, Answer::new(ack.reason, why))
            }
            Incoming::SubAck(it) => Self::SubAck(it.packet_id, each(it.reasons, it.why)),
            Incoming::UnsubAck(it) => Self::UnsubAck(it.packet_id, each(it.reasons, it.why)),
            Incoming::PingResp => Self::PingResp,
            Incoming::Disconnect { reason, why } => Self::Disconnect(Answer::new(reason, why)),
        }
    }
}
