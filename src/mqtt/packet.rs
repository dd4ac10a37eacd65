//! What a client may send after CONNECT.

use super::framing::first_byte::*;
use super::properties::{self, PropertyContext, REASON_STRING, SESSION_EXPIRY, Value};
use super::wire::PacketReader;
use super::{FilterWindow, Frame, Publish, Reason, Subscribe, Unsubscribe, Version, Violation};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Packet<'a> {
    Publish(Publish<'a>),
    PubAck(Ack),
    PubRec(Ack),
    PubRel(Ack),
    PubComp(Ack),
    Subscribe(Subscribe<'a>),
    Unsubscribe(Unsubscribe<'a>),
    PingReq,
    Disconnect(Disconnect),
}

impl<'a> Packet<'a> {
    #[cfg(any(test, fuzzing))]
    pub fn decode(frame: Frame<'a>, version: Version) -> Result<Self, Violation> {
        Self::decode_part(frame, version, &mut { FilterWindow::WHOLE })
    }

    /// Decodes the next part of a SUBSCRIBE or an UNSUBSCRIBE, or all of any other packet.
    #[inline]
    pub fn decode_part(
        frame: Frame<'a>,
        version: Version,
        window: &mut FilterWindow,
    ) -> Result<Self, Violation> {
        let body = frame.body(version)?;
        let ack = |kind, body| Ack::decode(kind, body, version).map(|(ack, _)| ack);
        match frame.kind(version) {
            flags @ PUBLISH..=PUBLISH_MAX => {
                Publish::decode(flags, body, version, PropertyContext::Publish, |_| {})
                    .map(Self::Publish)
            }
            PUBACK => ack(AckKind::PubAck, body).map(Self::PubAck),
            PUBREC => ack(AckKind::PubRec, body).map(Self::PubRec),
            PUBREL => ack(AckKind::PubRel, body).map(Self::PubRel),
            PUBCOMP => ack(AckKind::PubComp, body).map(Self::PubComp),
            other => Self::decode_rare(other, body, version, window),
        }
    }

    fn decode_rare(
        first: u8,
        body: PacketReader<'a>,
        version: Version,
        window: &mut FilterWindow,
    ) -> Result<Self, Violation> {
        match first {
            SUBSCRIBE => Subscribe::decode(body, version, window).map(Self::Subscribe),
            UNSUBSCRIBE => Unsubscribe::decode(body, version, window).map(Self::Unsubscribe),
            PINGREQ => body.finish().map(|()| Self::PingReq),
            DISCONNECT => Disconnect::decode(body, version).map(|(it, _)| Self::Disconnect(it)),
            CONNECT => Err(Violation::protocol("a second CONNECT arrived")),
            CONNACK | SUBACK | UNSUBACK | PINGRESP => {
                Err(Violation::protocol("only a broker may send this packet"))
            }
            AUTH if version == Version::V5 => Err(Violation::protocol(
                "AUTH arrived with no authentication method agreed",
            )),
            _ => Err(Violation::malformed(
                "the packet's type or flags are reserved",
            )),
        }
    }
}

/// The four packets that answer a PUBLISH. The discriminant is the packet's first byte.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
#[expect(clippy::enum_variant_names, reason = "the specification's names")]
pub enum AckKind {
    PubAck = PUBACK,
    PubRec = PUBREC,
    PubRel = PUBREL,
    PubComp = PUBCOMP,
}

impl AckKind {
    fn allows(self, reason: Reason) -> bool {
        match self {
            Self::PubAck | Self::PubRec => matches!(
                reason,
                Reason::SUCCESS
                    | Reason::NO_MATCHING_SUBSCRIBERS
                    | Reason::UNSPECIFIED_ERROR
                    | Reason::IMPLEMENTATION_SPECIFIC_ERROR
                    | Reason::NOT_AUTHORIZED
                    | Reason::TOPIC_NAME_INVALID
                    | Reason::PACKET_IDENTIFIER_IN_USE
                    | Reason::QUOTA_EXCEEDED
                    | Reason::PAYLOAD_FORMAT_INVALID
            ),
            Self::PubRel | Self::PubComp => matches!(
                reason,
                Reason::SUCCESS | Reason::PACKET_IDENTIFIER_NOT_FOUND
            ),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ack {
    pub packet_id: u16,
    pub reason: Reason,
}

impl Ack {
    /// Decodes an acknowledgement, and also returns its reason string.
    #[inline]
    pub(super) fn decode(
        kind: AckKind,
        mut body: PacketReader<'_>,
        version: Version,
    ) -> Result<(Self, Option<&str>), Violation> {
        let packet_id = body.packet_id()?;
        let mut ending = Trailer::default();
        if !body.is_empty() {
            ending = Trailer::decode(body, version, PropertyContext::Ack)?;
            if !kind.allows(ending.reason) {
                return Err(BAD_REASON);
            }
        }
        let reason = ending.reason;
        Ok((Self { packet_id, reason }, ending.why))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Disconnect {
    /// The reason code. Anything but success leaves the will to be published.
    pub reason: Reason,
    pub session_expiry: Option<u32>,
}

impl Disconnect {
    /// Decodes DISCONNECT, and also returns its reason string.
    pub(super) fn decode(
        body: PacketReader<'_>,
        version: Version,
    ) -> Result<(Self, Option<&str>), Violation> {
        let ending = Trailer::decode(body, version, PropertyContext::Disconnect)?;
        if !matches!(ending.reason.0, 0x00 | 0x04 | 0x80..=0xA2) {
            return Err(BAD_REASON);
        }
        let disconnect = Self {
            reason: ending.reason,
            session_expiry: ending.session_expiry,
        };
        Ok((disconnect, ending.why))
    }
}

const BAD_REASON: Violation = Violation::protocol("the reason code does not belong in this packet");

/// The reason code and properties that may end a packet in MQTT 5. Each can be left out.
#[derive(Default)]
struct Trailer<'a> {
    reason: Reason,
    why: Option<&'a str>,
    session_expiry: Option<u32>,
}

impl<'a> Trailer<'a> {
    fn decode(
        mut body: PacketReader<'a>,
        version: Version,
        place: PropertyContext,
    ) -> Result<Self, Violation> {
        let mut ending = Self::default();
        if version == Version::V5 && !body.is_empty() {
            ending.reason = Reason(body.u8()?);
        }
        if !body.is_empty() {
            properties::read(&mut body, version, place, |property| {
                match (property.id, property.value) {
                    (REASON_STRING, Value::Text(why)) => ending.why = Some(why),
                    (SESSION_EXPIRY, Value::Number(secs)) => ending.session_expiry = Some(secs),
                    _ => {}
                }
            })?;
        }
        body.finish()?;
        Ok(ending)
    }
}
