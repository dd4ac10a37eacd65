//! Messages as a target is given them.

use std::borrow::Cow;
use std::sync::Arc;

use crate::broker::{Excerpt, is_bridged};
use crate::config::BridgeRule;
use crate::mqtt::bridge::{Bookmark, BrokerId, Passage, Sequence, origin_time};

/// One or more messages to send, in order and all of one epoch.
pub struct Parcel {
    pub(super) messages: Excerpt,
    pub(super) rules: Arc<[BridgeRule]>,
    /// The index of the message in flight that the first of these follows.
    pub(super) after: Option<u64>,
    /// Whether it is one message that goes ahead of its turn, to learn whether other topics pass.
    pub(super) is_probe: bool,
}

pub struct ParcelMessage<'a> {
    #[cfg(test)]
    pub bookmark: Bookmark,
    /// What a Caddis peer is told of its position.
    pub sequence: Sequence,
    /// Only a retained message of format 1 has none.
    pub offset: Option<u64>,
    /// When it was published here, in Unix milliseconds.
    pub time: u64,
    /// What it is called at the peer.
    pub topic: Cow<'a, str>,
    pub qos: u8,
    pub retain: bool,
    /// The seconds that it has left.
    pub expiry: Option<u32>,
    pub properties: &'a [u8],
    pub payload: &'a [u8],
    /// Whether another bridge has brought it here.
    pub is_bridged: bool,
}

impl Parcel {
    pub fn len(&self) -> usize {
        self.messages.entries.len()
    }

    pub fn last_bookmark(&self) -> Option<Bookmark> {
        (self.messages.entries.last()).map(|it| it.bookmark(&self.messages.message(it)))
    }

    pub fn iter(&self) -> impl Iterator<Item = ParcelMessage<'_>> {
        let mut last = self.after;
        self.messages.entries.iter().map(move |entry| {
            let message = self.messages.message(entry);
            let (bookmark, after) = (entry.bookmark(&message), last.replace(entry.position.index));
            ParcelMessage {
                #[cfg(test)]
                bookmark,
                sequence: match self.is_probe {
                    true => Sequence::Probe,
                    false => Sequence::At { bookmark, after },
                },
                offset: entry.offset,
                time: entry.time,
                topic: BridgeRule::map_owed(&self.rules, message.topic)
                    .expect("the sender has checked"),
                qos: message.qos,
                retain: message.retain,
                expiry: entry.expiry,
                properties: message.properties,
                payload: message.payload,
                is_bridged: is_bridged(&message),
            }
        })
    }
}

impl ParcelMessage<'_> {
    /// When the first broker on its way took it, in Unix milliseconds.
    pub fn first_published(&self) -> u64 {
        let brought = || {
            let time: jiff::Timestamp = origin_time(self.properties)?.parse().ok()?;
            u64::try_from(time.as_millisecond()).ok()
        };
        self.is_bridged.then(brought).flatten().unwrap_or(self.time)
    }

    /// Appends its MQTT 5 properties for the peer. `broker` is this broker, if the peer is Caddis.
    pub fn put_properties(&self, broker: Option<BrokerId>, out: &mut Vec<u8>) {
        let passage = Passage {
            time: self.time,
            is_bridged: self.is_bridged,
            broker,
        };
        passage.put(self.properties, out);
        if broker.is_some() {
            self.sequence.put(out);
        }
    }
}
