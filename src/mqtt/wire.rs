//! The data types that packets are made of.

use mqttbytes_core::primitives::{self, len_len};

use super::{Violation, topic};

const TRUNCATED: Violation = Violation::malformed("a field runs past the end of the packet");

/// Reads fields from a whole packet, so running out of bytes is the peer's fault.
#[derive(Clone, Debug)]
pub(super) struct PacketReader<'a>(&'a [u8]);

impl<'a> PacketReader<'a> {
    #[inline]
    pub fn new(bytes: &'a [u8]) -> Self {
        Self(bytes)
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[inline]
    pub fn rest(&self) -> &'a [u8] {
        self.0
    }

    #[inline]
    pub fn finish(&self) -> Result<(), Violation> {
        if self.is_empty() {
            Ok(())
        } else {
            Err(Violation::malformed("bytes follow the packet's last field"))
        }
    }

    #[inline]
    pub fn take(&mut self, len: usize) -> Result<&'a [u8], Violation> {
        self.0.split_off(..len).ok_or(TRUNCATED)
    }

    #[inline]
    fn array<const N: usize>(&mut self) -> Result<[u8; N], Violation> {
        let (array, rest) = self.0.split_first_chunk().ok_or(TRUNCATED)?;
        self.0 = rest;
        Ok(*array)
    }

    #[inline]
    pub fn u8(&mut self) -> Result<u8, Violation> {
        self.array().map(u8::from_be_bytes)
    }

    #[inline]
    pub fn u16(&mut self) -> Result<u16, Violation> {
        self.array().map(u16::from_be_bytes)
    }

    pub fn u32(&mut self) -> Result<u32, Violation> {
        self.array().map(u32::from_be_bytes)
    }

    #[inline]
    pub fn varint(&mut self) -> Result<u32, Violation> {
        if let [short @ ..0x80, rest @ ..] = self.0 {
            self.0 = rest;
            return Ok(u32::from(*short));
        }
        match primitives::length(self.0.iter()) {
            Ok((len, value)) if len == len_len(value) => self.take(len).map(|_| value as u32),
            Err(primitives::Error::InsufficientBytes(_)) => Err(TRUNCATED),
            _ => Err(Violation::malformed(
                "a variable byte integer is padded or too long",
            )),
        }
    }

    #[inline]
    pub fn packet_id(&mut self) -> Result<u16, Violation> {
        match self.u16()? {
            0 => Err(Violation::protocol("the packet identifier is 0")),
            id => Ok(id),
        }
    }

    #[inline]
    pub fn binary(&mut self) -> Result<&'a [u8], Violation> {
        let len = self.u16()?;
        self.take(len.into())
    }

    /// Reads a string whose characters the caller goes on to check.
    #[inline]
    pub fn utf8(&mut self) -> Result<&'a str, Violation> {
        str::from_utf8(self.binary()?).map_err(|_| Violation::malformed("a string is not UTF-8"))
    }

    /// Reads a string that is safe to pass on: libmosquitto disconnects on receiving any other.
    pub fn text(&mut self) -> Result<&'a str, Violation> {
        let text = self.utf8()?;
        if topic::is_clean_text(text) {
            Ok(text)
        } else {
            Err(Violation::malformed(
                "a string holds a control character or a non-character",
            ))
        }
    }
}

/// Appends the fields of a packet to a buffer.
pub(super) trait Put {
    fn put_u16(&mut self, value: u16);
    fn put_varint(&mut self, value: usize);
    /// Appends a length and then binary data or a string, which must be within 65,535 bytes.
    fn put_prefixed(&mut self, bytes: &[u8]);
    /// Appends what `content` writes, after its length as a variable byte integer.
    fn put_sized(&mut self, content: impl FnOnce(&mut Self));
}

impl Put for Vec<u8> {
    #[inline]
    fn put_u16(&mut self, value: u16) {
        self.extend_from_slice(&value.to_be_bytes());
    }

    #[inline]
    fn put_varint(&mut self, mut value: usize) {
        while value >= 0x80 {
            self.push(value as u8 | 0x80);
            value >>= 7;
        }
        self.push(value as u8);
    }

    #[inline]
    fn put_prefixed(&mut self, bytes: &[u8]) {
        debug_assert!(bytes.len() <= usize::from(u16::MAX));
        self.put_u16(bytes.len() as u16);
        self.extend_from_slice(bytes);
    }

    fn put_sized(&mut self, content: impl FnOnce(&mut Self)) {
        let start = self.len();
        content(self);
        let end = self.len();
        self.put_varint(end - start);
        let prefix_len = self.len() - end;
        self[start..].rotate_right(prefix_len);
    }
}
