//! A message that is held in memory, because it is retained or is a will.

use std::borrow::Borrow;
use std::cmp::Ordering;
use std::sync::Arc;

use super::rows::{self, decode_optional, put_optional};
use crate::log::codec::{Decoder, Encode, Malformed};
use crate::log::{Message, Offset};

const RETAIN: u8 = 4;
const HAS_STAMP: u8 = 8;
const UNLOGGED: u8 = 16;
/// A window holds a larger retained message only by reference.
const MAX_HELD_BYTES: usize = 1024;

/// When a retained message was published.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stamp {
    /// Its offset, or the head of the log at the time if it was not logged.
    pub offset: Offset,
    /// The time in Unix milliseconds.
    pub wall: u64,
    pub is_logged: bool,
}

impl Stamp {
    /// The last offset that had been used once it was published. One that was not logged lies
    /// before the message that took the next.
    pub fn last_offset(self) -> Offset {
        self.offset.saturating_sub(u64::from(!self.is_logged))
    }
}

/// It is one shared allocation: the topic's length in two bytes, the topic, then the stored form of the
/// rest. It compares by topic alone.
#[derive(Clone)]
pub struct OwnedMessage(Arc<[u8]>);

impl OwnedMessage {
    /// `serial` tells it from other messages on the same topic.
    pub fn new(message: &Message<'_>, serial: u64) -> Self {
        Self::stamped(message, serial, None)
    }

    pub fn stamped(message: &Message<'_>, serial: u64, stamp: Option<Stamp>) -> Self {
        let mut head = Vec::with_capacity(32 + message.properties.len());
        head.put_varint(serial);
        let flag = |is_set: bool, flag: u8| if is_set { flag } else { 0 };
        let of_stamp = stamp.map_or(0, |it| HAS_STAMP | flag(!it.is_logged, UNLOGGED));
        head.put_u8(message.qos | flag(message.retain, RETAIN) | of_stamp);
        if let Some(Stamp { offset, wall, .. }) = stamp {
            head.put_varints([offset, wall]);
        }
        put_optional(&mut head, message.expires_at);
        head.put_varint(message.origin);
        head.put_bytes(message.properties);
        let topic = message.topic.as_bytes();
        let len = u16::try_from(topic.len()).expect("topics are validated");
        Self(
            [&len.to_be_bytes(), topic, &head, message.payload]
                .concat()
                .into(),
        )
    }

    /// Stands for the retained message with this topic and serial. Unlike any that is, it has no payload.
    pub fn reference(topic: &[u8], serial: u64) -> Result<Self, Malformed> {
        Self::restore(topic, Self::new(&Message::default(), serial).stored())
    }

    /// What a window keeps of it. A subscriber that never acknowledges must not keep large messages
    /// in memory after they have been replaced.
    pub fn for_window(&self) -> Self {
        match self.stored().len() <= MAX_HELD_BYTES {
            true => self.clone(),
            false => Self::reference(self.topic(), self.serial()).expect("it was checked"),
        }
    }

    pub fn restore(topic: &[u8], stored: &[u8]) -> Result<Self, Malformed> {
        let len = u16::try_from(topic.len()).map_err(|_| Malformed)?;
        let restored = Self([&len.to_be_bytes(), topic, stored].concat().into());
        restored.decode()?;
        Ok(restored)
    }

    #[inline]
    fn parts(&self) -> (&[u8], &[u8]) {
        let len = u16::from_be_bytes([self.0[0], self.0[1]]);
        self.0[2..].split_at(len.into())
    }

    #[inline]
    pub fn topic(&self) -> &[u8] {
        self.parts().0
    }

    /// The topic as text.
    #[inline]
    pub fn name(&self) -> &str {
        str::from_utf8(self.topic()).expect("it was checked")
    }

    /// The stored form of all but the topic.
    pub fn stored(&self) -> &[u8] {
        self.parts().1
    }

    pub fn size(&self) -> usize {
        self.0.len()
    }

    pub fn serial(&self) -> u64 {
        Decoder::new(self.stored())
            .varint()
            .expect("it was checked")
    }

    pub fn get(&self) -> Message<'_> {
        self.decode().expect("it was checked").0
    }

    /// Only a retained message that was stored in format 2 has one.
    pub fn stamp(&self) -> Option<Stamp> {
        self.decode().expect("it was checked").1
    }

    fn decode(&self) -> Result<(Message<'_>, Option<Stamp>), Malformed> {
        let (topic, stored) = self.parts();
        let mut input = Decoder::new(stored);
        input.varint()?;
        let flags = input.u8()?;
        let stamp = match flags & HAS_STAMP {
            0 => None,
            _ => Some(Stamp {
                offset: input.varint()?,
                wall: input.varint()?,
                is_logged: flags & UNLOGGED == 0,
            }),
        };
        let message = Message {
            topic: rows::text(topic)?,
            qos: flags & 3,
            retain: flags & RETAIN != 0,
            expires_at: decode_optional(&mut input)?,
            origin: input.varint()?,
            properties: input.bytes()?,
            payload: input.rest(),
            ..Message::default()
        };
        Ok((message, stamp))
    }
}

/// The whole allocation, so that a buffer can share it.
impl AsRef<[u8]> for OwnedMessage {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Borrow<[u8]> for OwnedMessage {
    fn borrow(&self) -> &[u8] {
        self.topic()
    }
}

impl Ord for OwnedMessage {
    fn cmp(&self, other: &Self) -> Ordering {
        self.topic().cmp(other.topic())
    }
}

impl PartialOrd for OwnedMessage {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for OwnedMessage {
    fn eq(&self, other: &Self) -> bool {
        self.topic() == other.topic()
    }
}

impl Eq for OwnedMessage {}
