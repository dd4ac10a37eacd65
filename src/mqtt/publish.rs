//! Decoding PUBLISH.

use std::borrow::Cow;

use super::framing::first_byte;
use super::properties::{
    self, MESSAGE_EXPIRY, PropertyContext, SUBSCRIPTION_ID, TOPIC_ALIAS, Value,
};
use super::wire::PacketReader;
use super::{QoS, Reason, Version, Violation, topic};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Publish<'a> {
    /// The topic, which is empty only where `alias` stands for it.
    pub topic: &'a str,
    pub qos: QoS,
    pub retain: bool,
    pub dup: bool,
    /// The packet id, which is 0 at QoS 0.
    pub packet_id: u16,
    pub alias: Option<u16>,
    /// The message's lifetime in seconds.
    pub expiry: Option<u32>,
    /// The properties that reach subscribers unchanged, without their length. They are copied only
    /// where the alias or the expiry stands between two of them.
    pub properties: Cow<'a, [u8]>,
    pub payload: &'a [u8],
}

impl<'a> Publish<'a> {
    #[inline]
    pub(super) fn decode(
        flags: u8,
        mut body: PacketReader<'a>,
        version: Version,
        place: PropertyContext,
        mut subscription_id: impl FnMut(u32),
    ) -> Result<Self, Violation> {
        let qos = QoS::from_level((flags >> 1) & 3).ok_or(Violation::malformed("the QoS is 3"))?;
        let dup = flags & first_byte::DUP != 0;
        if dup && qos == QoS::AtMostOnce {
            return Err(Violation::malformed("a QoS 0 message has the DUP flag"));
        }
        let topic = body.utf8()?;
        let packet_id = match qos {
            QoS::AtMostOnce => 0,
            _ => body.packet_id()?,
        };

        let (mut alias, mut expiry) = (None, None);
        let mut forwarded = ForwardedRange::default();
        let list = properties::read(&mut body, version, place, |property| {
            match (property.id, property.value) {
                (TOPIC_ALIAS, Value::Number(number)) => alias = Some(number as u16),
                (MESSAGE_EXPIRY, Value::Number(seconds)) => expiry = Some(seconds),
                (SUBSCRIPTION_ID, Value::Number(id)) => subscription_id(id),
                _ => return forwarded.keep(property.raw.len()),
            }
            forwarded.skip(property.raw.len());
        })?;

        if !topic.is_empty() {
            topic::validate_name(topic)
                .map_err(|error| Violation::topic(Reason::TOPIC_NAME_INVALID, error))?;
        } else if alias.is_none() {
            return Err(Violation::protocol("the topic is empty and has no alias"));
        }
        Ok(Self {
            topic,
            qos,
            retain: flags & 1 != 0,
            dup,
            packet_id,
            alias,
            expiry,
            properties: forwarded.extract(list),
            payload: body.rest(),
        })
    }
}

/// Tracks which part of a list of properties is forwarded.
#[derive(Default)]
struct ForwardedRange {
    position: usize,
    start: usize,
    end: usize,
    has_holes: bool,
}

impl ForwardedRange {
    fn skip(&mut self, len: usize) {
        self.position += len;
    }

    fn keep(&mut self, len: usize) {
        if self.start == self.end {
            self.start = self.position;
        } else if self.end != self.position {
            self.has_holes = true;
        }
        self.position += len;
        self.end = self.position;
    }

    #[inline]
    fn extract<'a>(&self, list: &'a [u8]) -> Cow<'a, [u8]> {
        let span = &list[self.start..self.end];
        if self.has_holes {
            Cow::Owned(Self::close_holes(span))
        } else {
            Cow::Borrowed(span)
        }
    }

    fn close_holes(span: &[u8]) -> Vec<u8> {
        let mut kept = Vec::with_capacity(span.len());
        for property in properties::iter(span) {
            if !matches!(property.id, TOPIC_ALIAS | MESSAGE_EXPIRY | SUBSCRIPTION_ID) {
                kept.extend_from_slice(property.raw);
            }
        }
        kept
    }
}
