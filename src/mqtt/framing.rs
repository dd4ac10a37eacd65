//! The fixed header: what kind of packet comes next, and where it ends.

use mqttbytes_core::primitives::{self, len_len};

use super::wire::{PacketReader, Put};
use super::{Reason, Version, Violation};

/// The largest packet that MQTT can express, with its fixed header.
pub const MAX_PACKET_SIZE: usize = 5 + 268_435_455;

/// The first byte of each packet, with the flags that the specification fixes.
pub(super) mod first_byte {
    pub const CONNECT: u8 = 0x10;
    pub const CONNACK: u8 = 0x20;
    pub const PUBLISH: u8 = 0x30;
    /// PUBLISH alone has flags that vary.
    pub const PUBLISH_MAX: u8 = 0x3F;
    pub const PUBACK: u8 = 0x40;
    pub const PUBREC: u8 = 0x50;
    pub const PUBREL: u8 = 0x62;
    pub const PUBCOMP: u8 = 0x70;
    pub const SUBSCRIBE: u8 = 0x82;
    pub const SUBACK: u8 = 0x90;
    pub const UNSUBSCRIBE: u8 = 0xA2;
    pub const UNSUBACK: u8 = 0xB0;
    pub const PINGREQ: u8 = mqttbytes_core::ping::PINGREQ_FRAME[0];
    pub const PINGRESP: u8 = mqttbytes_core::ping::PINGRESP_FRAME[0];
    pub const DISCONNECT: u8 = 0xE0;
    pub const AUTH: u8 = 0xF0;

    pub const DUP: u8 = 0x08;
    /// The bits that say which packet it is.
    pub const TYPE: u8 = 0xF0;
}

/// One whole packet, not yet decoded.
#[derive(Clone, Copy, Debug)]
pub struct Frame<'a> {
    pub(super) first_byte: u8,
    header_len: u8,
    body: &'a [u8],
}

impl<'a> Frame<'a> {
    /// The bytes that the packet takes up in the input, fixed header included.
    #[inline]
    pub fn len(&self) -> usize {
        usize::from(self.header_len) + self.body.len()
    }

    /// The first byte as MQTT 3.1.1 would have it. Version 3.1 fixes no flags, and its clients set
    /// them in all manner of ways.
    #[inline]
    pub(super) fn kind(&self, version: Version) -> u8 {
        use first_byte::{PUBLISH, PUBREL, SUBSCRIBE, TYPE, UNSUBSCRIBE};
        let bare = self.first_byte & TYPE;
        if version != Version::V31 || bare == PUBLISH {
            return self.first_byte;
        }
        let mut flagged = [PUBREL, SUBSCRIBE, UNSUBSCRIBE].into_iter();
        flagged.find(|it| it & TYPE == bare).unwrap_or(bare)
    }

    /// Starts reading what follows the fixed header.
    #[inline]
    pub(super) fn body(&self, version: Version) -> Result<PacketReader<'a>, Violation> {
        // Only MQTT 5 forbids padding, and some older embedded clients always send two bytes.
        if version == Version::V5 && self.len() != packet_len(self.body.len()) {
            return Err(Violation::malformed("the remaining length is padded"));
        }
        Ok(self.unchecked_body())
    }

    pub(super) fn unchecked_body(&self) -> PacketReader<'a> {
        PacketReader::new(self.body)
    }
}

/// Finds the packet at the start of `input`, or `None` if more of it has yet to arrive.
///
/// A packet that is too large is refused from its header alone.
#[inline]
pub fn frame(input: &[u8], max_packet_size: usize) -> Result<Option<Frame<'_>>, Violation> {
    let (header_len, body_len) = match *input {
        [_, short @ ..0x80, ..] => (2, usize::from(short)),
        _ => match primitives::parse_fixed_header(input.iter()) {
            Ok(header) => (1 + header.remaining_len_len, header.remaining_len),
            Err(primitives::Error::InsufficientBytes(_)) => return Ok(None),
            Err(_) => {
                return Err(Violation::malformed(
                    "the remaining length takes more than four bytes",
                ));
            }
        },
    };
    let len = header_len + body_len;
    if len > max_packet_size {
        return Err(Violation::new(
            Reason::PACKET_TOO_LARGE,
            "the packet is larger than the maximum packet size (limits.max_packet_size)",
        ));
    }
    Ok(input.get(header_len..len).map(|body| Frame {
        first_byte: input[0],
        header_len: header_len as u8,
        body,
    }))
}

/// Takes the start of a packet for a whole one, whose last field ends early.
pub fn truncated_frame(head: &[u8]) -> Option<Frame<'_>> {
    let header = primitives::parse_fixed_header(head.iter()).ok()?;
    let body = &head[1 + header.remaining_len_len..];
    Some(Frame {
        first_byte: head[0],
        header_len: 1 + len_len(body.len()) as u8,
        body,
    })
}

/// The size of the packet that `input` starts with, once a sound fixed header has arrived.
#[inline]
pub fn announced_len(input: &[u8]) -> Option<usize> {
    let header = primitives::parse_fixed_header(input.iter()).ok()?;
    Some(1 + header.remaining_len_len + header.remaining_len)
}

#[inline]
pub fn starts_with_publish(input: &[u8]) -> bool {
    (input.first()).is_some_and(|it| it & first_byte::TYPE == first_byte::PUBLISH)
}

#[inline]
pub fn starts_with_subscribe(input: &[u8]) -> bool {
    input.first() == Some(&first_byte::SUBSCRIBE)
}

/// The size of a packet whose body has `body_len` bytes.
#[inline]
pub(super) const fn packet_len(body_len: usize) -> usize {
    1 + len_len(body_len) + body_len
}

/// Appends a packet whose size is not worked out beforehand.
pub(super) fn put_packet(out: &mut Vec<u8>, first_byte: u8, body: impl FnOnce(&mut Vec<u8>)) {
    out.push(first_byte);
    out.put_sized(body);
}
