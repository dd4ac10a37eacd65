//! The fields of a command in an entry.
//!
//! In version 2 each field starts with a varint `tag << 1 | is_bytes`. Tags ascend, a 0 ends the
//! command, and a field that is 0 or empty is left out. So a reader passes over tags that it does not
//! know, and a new field needs no new version. Version 1 had the same fields in the same order, with
//! no tags, and so the same code reads both.

use crate::log::codec::{Decoder, Encode, Malformed};

/// Writes one command. Its fields must be given in the order of their tags.
pub struct FieldWriter<'a>(&'a mut Vec<u8>);

impl<'a> FieldWriter<'a> {
    #[inline]
    pub fn new(out: &'a mut Vec<u8>, kind: u8) -> Self {
        out.put_u8(kind);
        Self(out)
    }

    #[inline]
    pub fn number(&mut self, tag: u64, value: impl Into<u64>) -> &mut Self {
        if let value @ 1.. = value.into() {
            self.0.put_varints([tag << 1, value]);
        }
        self
    }

    #[inline]
    pub fn bytes(&mut self, tag: u64, value: impl AsRef<[u8]>) -> &mut Self {
        if !value.as_ref().is_empty() {
            self.0.put_varint(tag << 1 | 1);
            self.0.put_bytes(value.as_ref());
        }
        self
    }

    /// Writes a field that has a layout of its own.
    pub fn nested(&mut self, tag: u64, encode: impl FnOnce(&mut Vec<u8>)) -> &mut Self {
        let mut bytes = Vec::new();
        encode(&mut bytes);
        self.bytes(tag, bytes)
    }

    #[inline]
    pub fn end(&mut self) {
        self.0.put_u8(0);
    }
}

/// Reads commands. Their fields must be asked for in the order of their tags.
pub struct FieldReader<'a> {
    pub input: Decoder<'a>,
    pub has_tags: bool,
}

impl<'a> FieldReader<'a> {
    /// Passes over the fields before `key`, and returns whether that one is next.
    #[inline]
    fn find(&mut self, key: u64) -> Result<bool, Malformed> {
        while self.has_tags {
            let before = self.input;
            match self.input.varint()? {
                next if next == key => break,
                next if next == 0 || next > key => {
                    self.input = before;
                    return Ok(false);
                }
                next if next & 1 == 1 => _ = self.input.bytes()?,
                _ => _ = self.input.varint()?,
            }
        }
        Ok(true)
    }

    #[inline]
    pub fn number<T: TryFrom<u64>>(&mut self, tag: u64) -> Result<T, Malformed> {
        let value = if self.find(tag << 1)? {
            self.input.varint()?
        } else {
            0
        };
        T::try_from(value).map_err(|_| Malformed)
    }

    /// Reads a number that version 1 wrote as one byte.
    pub fn byte(&mut self, tag: u64) -> Result<u8, Malformed> {
        if self.has_tags {
            self.number(tag)
        } else {
            self.input.u8()
        }
    }

    /// Reads a number that version 1 did not have.
    pub fn added(&mut self, tag: u64) -> Result<u64, Malformed> {
        if self.has_tags {
            self.number(tag)
        } else {
            Ok(0)
        }
    }

    /// Reads a field that version 1 did not have, and that holds items one after another.
    pub fn added_items<T>(
        &mut self,
        tag: u64,
        decode: fn(&mut Decoder<'a>) -> Result<T, Malformed>,
    ) -> Result<Vec<T>, Malformed> {
        let mut input = Decoder::new(if self.has_tags { self.bytes(tag)? } else { &[] });
        std::iter::from_fn(|| (!input.is_empty()).then(|| decode(&mut input))).collect()
    }

    #[inline]
    pub fn bytes(&mut self, tag: u64) -> Result<&'a [u8], Malformed> {
        if self.find(tag << 1 | 1)? {
            self.input.bytes()
        } else {
            Ok(&[])
        }
    }

    #[inline]
    pub fn str(&mut self, tag: u64) -> Result<&'a str, Malformed> {
        str::from_utf8(self.bytes(tag)?).map_err(|_| Malformed)
    }

    pub fn nested<T>(
        &mut self,
        tag: u64,
        decode: impl FnOnce(&mut Decoder<'a>) -> Result<T, Malformed>,
    ) -> Result<T, Malformed> {
        match self.has_tags {
            true => decode(&mut Decoder::new(self.bytes(tag)?)),
            false => decode(&mut self.input),
        }
    }

    /// Passes over the rest of the command.
    #[inline]
    pub fn end(&mut self) -> Result<(), Malformed> {
        if self.has_tags && (self.find(u64::MAX)? || self.input.u8()? != 0) {
            return Err(Malformed);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reader_passes_over_fields_that_were_added_and_finds_absent_ones_empty() {
        let mut bytes = Vec::new();
        for kind in [7, 8] {
            let mut fields = FieldWriter::new(&mut bytes, kind);
            fields
                .number(1, 5_u8)
                .bytes(2, "new")
                .number(3, 0_u8)
                .number(4, 300_u16);
            fields
                .bytes(5, "text")
                .number(70, 1_u8)
                .bytes(71, [0; 3])
                .end();
        }
        let mut fields = FieldReader {
            input: Decoder::new(&bytes),
            has_tags: true,
        };
        for kind in [7, 8] {
            assert_eq!(fields.input.u8(), Ok(kind));
            assert_eq!((fields.number(1), fields.number(3)), (Ok(5), Ok(0)));
            assert_eq!(
                (fields.str(5), fields.str(6), fields.end()),
                (Ok("text"), Ok(""), Ok(()))
            );
        }
        assert!(fields.input.is_empty());
    }
}
