//! A client's coming and going, announced on `$SYS/clients/<client id>`.

use percent_encoding::percent_encode_byte;

use super::Core;
use super::command::Command;
use crate::log::Message;
use crate::mqtt::topic;

/// Why a connection ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Departure {
    Disconnect { keeps_will: bool },
    ConnectionLost,
    Keepalive,
    Takeover,
    ProtocolError,
    Kicked,
}

impl Departure {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Disconnect { .. } => "disconnect",
            Self::ConnectionLost => "connection-lost",
            Self::Keepalive => "keepalive",
            Self::Takeover => "takeover",
            Self::ProtocolError => "protocol-error",
            Self::Kicked => "kicked",
        }
    }
}

impl Core {
    /// Publishes a retained statistic under `$SYS/`. It is not stored.
    pub fn announce(&mut self, topic: &str, payload: &[u8]) {
        self.propose(Command::Announce(&Message {
            topic,
            payload,
            retain: true,
            ..Message::default()
        }));
    }

    pub(super) fn announce_presence(&mut self, client_id: &str, departure: Option<Departure>) {
        let topic = presence_topic(client_id);
        if topic.len() > topic::MAX_LEN {
            return;
        }
        let id = serde_json::Value::from(client_id);
        let payload = match departure.map(Departure::as_str) {
            None => format!(r#"{{"clientId":{id},"online":true}}"#),
            Some(reason) => {
                self.remove_retained(topic.as_bytes());
                format!(r#"{{"clientId":{id},"online":false,"reason":"{reason}"}}"#)
            }
        };
        self.publish(&Message {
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
