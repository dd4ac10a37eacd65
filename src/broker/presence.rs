//! A client's coming and going, announced on `$SYS/clients/<client id>`.

use percent_encoding::percent_encode_byte;

use super::Core;

use crate::log::Message;
use crate::mqtt::topic;

/// Why a connection ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Departure {
    Disconnect {
        keeps_will: bool,
    },
    ConnectionLost,
    Keepalive,
    Takeover,
    ProtocolError,
    Kicked,
    /// Its user is no longer let in, which in a cluster only its own node knows.
    Removed,
}

impl Departure {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Disconnect { .. } => "disconnect",
            Self::ConnectionLost => "connection-lost",
            Self::Keepalive => "keepalive",
            Self::Takeover => "takeover",
            Self::ProtocolError => "protocol-error",
            Self::Kicked | Self::Removed => "kicked",
        }
    }
}

impl Core {
    /// Publishes a retained statistic under `$SYS/`. It is not stored, and in a cluster it is this
    /// node's own.
    pub fn announce(&mut self, topic: &str, payload: &[u8]) {
        let message = Message {
            topic,
            payload,
            retain: true,
            ..Message::default()
        };
        if self.is_replica() {
            return self.publish_locally(&message);
        }
        self.journal.begin(self.now.wall);
        self.publish(&message);
    }

    pub(super) fn announce_presence(&mut self, client_id: &str, departure: Option<Departure>) {
        with_presence(client_id, departure, |message| {
            if departure.is_some() {
                self.remove_retained(message.topic);
            }
            self.publish(message);
        });
    }

    /// For a client that is still connected to another node after this one's restart.
    pub(super) fn restore_presence(&mut self, client_id: &str) {
        with_presence(client_id, None, |message| self.retain(message));
    }
}

fn with_presence(client_id: &str, departure: Option<Departure>, then: impl FnOnce(&Message<'_>)) {
    let topic = presence_topic(client_id);
    let id = serde_json::Value::from(client_id);
    let payload = match departure.map(Departure::as_str) {
        None => format!(r#"{{"clientId":{id},"online":true}}"#),
        Some(reason) => format!(r#"{{"clientId":{id},"online":false,"reason":"{reason}"}}"#),
    };
    if topic.len() <= topic::MAX_LEN {
        then(&Message {
            topic: &topic,
            payload: payload.as_bytes(),
            retain: departure.is_none(),
            ..Message::default()
        });
    }
}

fn presence_topic(client_id: &str) -> String {
    let mut topic = String::from("$SYS/clients/");
    for c in client_id.chars() {
        match c {
            '%' | '/' | '+' | '#' => topic.push_str(percent_encode_byte(c as u8)),
            _ => topic.push(c),
        }
    }
    topic
}
