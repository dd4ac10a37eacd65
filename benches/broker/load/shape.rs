//! Who talks to whom, and how.

use crate::mqtt::{QoS, Version};
use crate::payloads::Content;

#[derive(Clone, Copy)]
pub struct Shape {
    /// Starts every client id, so that two loads can share a broker.
    pub name: &'static str,
    pub version: Version,
    /// Publisher and subscriber `n` log in as user `n`.
    pub logs_in: bool,

    pub publishers: usize,
    /// Topic `t` belongs to publisher `t % publishers`.
    pub topics: usize,
    pub topic: fn(usize) -> String,
    /// Every message goes to a new topic, one level below `topic`.
    pub fresh_topics: bool,
    pub qos: QoS,
    pub retain: bool,
    pub payload: usize,
    pub content: Content,
    /// For each publisher, the messages that may be sent but not yet delivered.
    pub window: u64,
    /// For each publisher, the messages that may be sent but not yet acknowledged.
    pub unacknowledged: u64,

    pub subscribers: usize,
    pub filters: fn(usize) -> Vec<String>,
    /// The subscribers that receive each message.
    pub copies: usize,
    pub subscriber_qos: QoS,
    /// Subscribers have durable sessions.
    pub durable: bool,
}

impl Shape {
    /// 50 publishers to 50 subscribers, on a topic each.
    pub const PAIRS: Self = Self {
        name: "load",
        version: Version::V311,
        logs_in: false,
        publishers: 50,
        topics: 50,
        topic: |n| format!("bench/device/{n}"),
        fresh_topics: false,
        qos: QoS::AtMostOnce,
        retain: false,
        payload: 64,
        content: Content::Letters,
        window: 256,
        unacknowledged: 20,
        subscribers: 50,
        filters: |n| vec![format!("bench/device/{n}")],
        copies: 1,
        subscriber_qos: QoS::AtMostOnce,
        durable: false,
    };

    /// 200 publishers on 10,000 topics to one subscriber.
    pub const FAN_IN: Self = Self {
        publishers: 200,
        topics: 10_000,
        topic: |n| format!("bench/{}/{n}/temp", n % 10),
        window: 32,
        subscribers: 1,
        filters: |_| vec!["bench/#".into()],
        ..Self::PAIRS
    };

    /// One publisher on one topic, to every subscriber.
    pub const fn fan_out(subscribers: usize) -> Self {
        Self {
            publishers: 1,
            topics: 1,
            subscribers,
            filters: |_| vec!["bench/device/0".into()],
            copies: subscribers,
            ..Self::PAIRS
        }
    }

    /// The same, with this QoS on both legs.
    pub const fn at(self, qos: QoS) -> Self {
        Self {
            qos,
            subscriber_qos: qos,
            ..self
        }
    }

    /// The same, with payloads of this many bytes of JSON.
    pub const fn json(self, size: usize) -> Self {
        self.carrying(Content::Json, size)
    }

    /// The same, with payloads of this many random bytes.
    pub const fn random(self, size: usize) -> Self {
        self.carrying(Content::Random, size)
    }

    const fn carrying(self, content: Content, payload: usize) -> Self {
        // Brokers drop QoS 0 messages when much more than this is in flight to one subscriber.
        let window = match ((256 << 10) / payload) as u64 {
            ..2 => 2,
            fitting if fitting < self.window => fitting,
            _ => self.window,
        };
        Self {
            content,
            payload,
            window,
            ..self
        }
    }

    pub const fn durable(self) -> Self {
        Self {
            durable: true,
            ..self.at(QoS::AtLeastOnce)
        }
    }
}
