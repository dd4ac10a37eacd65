//! What two Caddis brokers add to MQTT 5 on a bridge. `docs/maintainers/bridge-protocol.md` describes it.

use std::fmt::{self, Write};

use serde::{Deserialize, Serialize};

use super::position::format_time;
use super::properties::{self, Value};

/// The newest version of the protocol, and so far the only one.
pub const VERSION: u32 = 1;
/// The value of [`VERSIONS`] in this release.
pub const SPOKEN: &str = "1";

/// The user property of a CONNACK that lists the versions that the broker speaks.
pub const VERSIONS: &str = "caddis-bridge";
/// The last user property of every message on a link. The receiver takes it off.
pub const POSITION: &str = "caddis-position";
/// The user property that lists the brokers that a message has passed.
pub const VIA: &str = "caddis-via";
/// The user property that says when a message was first published, in RFC 3339.
pub const ORIGIN_TIME: &str = "origin-time";

/// The connecting broker publishes an [`Open`] here, at QoS 1.
pub const OPEN_TOPIC: &str = "$request/bridge/open";
/// It is answered here with an [`Opened`], before the PUBACK.
pub const OPENED_TOPIC: &str = "$request/bridge/opened";
/// The connecting broker publishes a [`Stored`] here, at QoS 0.
pub const STORED_TOPIC: &str = "$request/bridge/stored";

/// A message's place in all that one bridge sends. Later messages have higher positions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct BridgePosition {
    /// A seek starts a higher one. It is even while retained messages are sent, and otherwise odd.
    pub epoch: u64,
    /// The message's offset, or in an even epoch the retained message's serial.
    pub index: u64,
}

impl BridgePosition {
    #[inline]
    pub fn is_retained(self) -> bool {
        self.epoch.is_multiple_of(2)
    }
}

/// Tells a message from another that had its offset, before the sender's folder went back to a copy.
///
/// It is the Unix time in milliseconds, above a checksum. That of a retained message's position is 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fingerprint(pub u64);

impl Fingerprint {
    const CHECKSUM_BITS: u32 = 20;
    /// The checksum covers the payload's length and this much of it, so a large one costs no more.
    const CHECKED_BYTES: usize = 256;

    #[inline]
    pub fn of(time: u64, topic: &str, payload: &[u8]) -> Self {
        let mut checksum = crc32fast::Hasher::new_with_initial(payload.len() as u32);
        checksum.update(topic.as_bytes());
        checksum.update(&payload[..payload.len().min(Self::CHECKED_BYTES)]);
        let checksum = checksum.finalize() >> (u32::BITS - Self::CHECKSUM_BITS);
        Self(time << Self::CHECKSUM_BITS | u64::from(checksum))
    }

    pub fn time(self) -> u64 {
        self.0 >> Self::CHECKSUM_BITS
    }
}

/// What a receiver stores with a message, and tells the sender at the next connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bookmark {
    pub position: BridgePosition,
    pub fingerprint: Fingerprint,
}

impl fmt::Display for Bookmark {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let BridgePosition { epoch, index } = self.position;
        write!(out, "{epoch}.{index}.{}", self.fingerprint.0)
    }
}

/// The name by which brokers know each other. It is made once, and stays with the data.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct BrokerId(pub u64);

impl fmt::Display for BrokerId {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{:016x}", self.0)
    }
}

impl From<BrokerId> for String {
    fn from(id: BrokerId) -> Self {
        id.to_string()
    }
}

impl TryFrom<String> for BrokerId {
    type Error = std::num::ParseIntError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        u64::from_str_radix(&text, 16).map(Self)
    }
}

/// Makes a connection a link.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Open {
    pub version: u32,
    pub broker: BrokerId,
    pub bridge: String,
    /// Only the sender knows it, so no other client of the same user can move its position.
    pub token: String,
    /// What the connecting broker wants to be sent.
    #[serde(default)]
    pub filters: Vec<String>,
    /// The largest packet that it takes. In its CONNECT, that would have other brokers drop messages
    /// without a word.
    #[serde(rename = "maxPacketSize")]
    pub max_packet_size: Option<u32>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Opened {
    pub broker: BrokerId,
    /// The last message that it has stored from this bridge.
    pub bookmark: Option<Bookmark>,
    /// How many messages the link may have unacknowledged, in place of Receive Maximum.
    pub window: u16,
}

/// The last message that the connecting broker has stored. The first on a link starts the sending.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Stored {
    pub bookmark: Option<Bookmark>,
}

/// The value of a message's [`POSITION`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sequence {
    /// The message is stored unless the receiver has it, or lacks the one at index `after`.
    At {
        bookmark: Bookmark,
        after: Option<u64>,
    },
    /// The message is only judged, to learn whether its topic is allowed.
    Probe,
    /// The message stands for one that is larger than the receiver takes, and has only its topic.
    TooLarge(Bookmark),
}

impl Sequence {
    /// Appends it to a message's properties, as the last.
    pub fn put(self, out: &mut Vec<u8>) {
        let mut text = Digits::default();
        _ = match self {
            Self::At { bookmark, after } => match after {
                None => write!(text, "{bookmark}"),
                Some(after) => write!(text, "{bookmark}.{after}"),
            },
            Self::Probe => text.write_str("probe"),
            Self::TooLarge(bookmark) => write!(text, "{bookmark}.too-large"),
        };
        properties::put_user_property(out, POSITION, text.as_str());
    }

    /// Takes it off the end of a message's properties.
    pub fn split(list: &[u8]) -> Option<(&[u8], Self)> {
        let last = properties::iter(list).last()?;
        let Value::Pair(POSITION, text) = last.value else {
            return None;
        };
        let rest = &list[..list.len() - last.raw.len()];
        if text == "probe" {
            return Some((rest, Self::Probe));
        }
        let mut parts = text.splitn(4, '.');
        let position = BridgePosition {
            epoch: parts.next()?.parse().ok()?,
            index: parts.next()?.parse().ok()?,
        };
        let bookmark = Bookmark {
            position,
            fingerprint: Fingerprint(parts.next()?.parse().ok()?),
        };
        let after = match parts.next() {
            Some("too-large") => return Some((rest, Self::TooLarge(bookmark))),
            after => after.map(str::parse).transpose().ok()?,
        };
        Some((rest, Self::At { bookmark, after }))
    }
}

/// Room for four numbers or a time, so that writing those allocates nothing.
struct Digits([u8; 84], usize);

impl Default for Digits {
    fn default() -> Self {
        Self([0; 84], 0)
    }
}

impl Digits {
    fn as_str(&self) -> &str {
        str::from_utf8(&self.0[..self.1]).expect("only text was written")
    }
}

impl Write for Digits {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        let room = self.0.get_mut(self.1..self.1 + text.len());
        room.ok_or(fmt::Error)?.copy_from_slice(text.as_bytes());
        self.1 += text.len();
        Ok(())
    }
}

/// Whether a CONNACK's [`VERSIONS`] has ours.
pub fn is_spoken(versions: &str) -> bool {
    versions.split(',').any(|it| it.parse() == Ok(VERSION))
}

/// Whether a message's [`VIA`] lists a broker.
pub fn has_passed(list: &[u8], broker: BrokerId) -> bool {
    properties::user_property(list, VIA)
        .is_some_and(|via| (via.split(',')).any(|id| u64::from_str_radix(id, 16) == Ok(broker.0)))
}

/// When a message was first published, if a bridge has brought it.
pub fn origin_time(list: &[u8]) -> Option<&str> {
    properties::user_property(list, ORIGIN_TIME)
}

/// What a broker adds to a message that it sends over a bridge.
pub struct Passage {
    /// When the message was published here, in Unix milliseconds.
    pub time: u64,
    /// Whether a bridge brought the message. A client may only have copied these properties.
    pub is_bridged: bool,
    /// This broker, if the peer is Caddis.
    pub broker: Option<BrokerId>,
}

impl Passage {
    /// Appends a message's properties, with [`ORIGIN_TIME`] and [`VIA`] brought up to date.
    pub fn put(&self, list: &[u8], out: &mut Vec<u8>) {
        let (mut time, mut via) = (None, "");
        for property in properties::iter(list) {
            match property.value {
                Value::Pair(ORIGIN_TIME | VIA, _) if !self.is_bridged => {}
                Value::Pair(ORIGIN_TIME, text) => time = Some(text),
                Value::Pair(VIA, text) => via = text,
                _ => out.extend_from_slice(property.raw),
            }
        }
        let mut text = Digits::default();
        _ = write!(text, "{}", format_time(self.time));
        properties::put_user_property(out, ORIGIN_TIME, time.unwrap_or(text.as_str()));
        match self.broker {
            // No real path is this long, and a property has at most 65,535 bytes.
            Some(broker) if (1..4096).contains(&via.len()) => {
                properties::put_user_property(out, VIA, &format!("{via},{broker}"));
            }
            Some(broker) => {
                let mut text = Digits::default();
                _ = write!(text, "{broker}");
                properties::put_user_property(out, VIA, text.as_str());
            }
            None => {}
        }
    }
}
