//! The primitives that every stored byte is made of.

/// The error for stored bytes that cannot be decoded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("malformed stored data")]
pub struct Malformed;

/// Appends values in the form that [`Decoder`] reads.
pub trait Encode {
    fn put_u8(&mut self, value: u8);
    /// Appends a number at seven bits a byte, lowest first.
    fn put_varint(&mut self, value: u64);
    /// Appends a length, and then the bytes.
    fn put_bytes(&mut self, bytes: &[u8]);

    #[inline]
    fn put_str(&mut self, text: &str) {
        self.put_bytes(text.as_bytes());
    }

    fn put_varints(&mut self, values: impl IntoIterator<Item = u64>) {
        values.into_iter().for_each(|value| self.put_varint(value));
    }

    /// Appends a count, and then each item.
    fn put_list<T>(
        &mut self,
        items: impl IntoIterator<Item = T, IntoIter: ExactSizeIterator>,
        mut put: impl FnMut(&mut Self, T),
    ) {
        let items = items.into_iter();
        self.put_varint(items.len() as u64);
        items.for_each(|item| put(self, item));
    }
}

impl Encode for Vec<u8> {
    #[inline]
    fn put_u8(&mut self, value: u8) {
        self.push(value);
    }

    #[inline]
    fn put_varint(&mut self, mut value: u64) {
        while value >= 0x80 {
            self.push(value as u8 | 0x80);
            value >>= 7;
        }
        self.push(value as u8);
    }

    #[inline]
    fn put_bytes(&mut self, bytes: &[u8]) {
        self.put_varint(bytes.len() as u64);
        self.extend_from_slice(bytes);
    }
}

/// Reads values from the front of a slice.
#[derive(Clone, Copy, Debug)]
pub struct Decoder<'a>(&'a [u8]);

impl<'a> Decoder<'a> {
    #[inline]
    pub fn new(bytes: &'a [u8]) -> Self {
        Self(bytes)
    }

    #[inline]
    pub fn u8(&mut self) -> Result<u8, Malformed> {
        self.0.split_off_first().copied().ok_or(Malformed)
    }

    #[inline]
    pub fn varint(&mut self) -> Result<u64, Malformed> {
        match self.u8()? {
            small @ ..0x80 => Ok(small.into()),
            first => self.long_varint(first),
        }
    }

    fn long_varint(&mut self, first: u8) -> Result<u64, Malformed> {
        let mut value = u64::from(first & 0x7f);
        for shift in (7..64).step_by(7) {
            let byte = self.u8()?;
            if shift == 63 && byte > 1 {
                break;
            }
            value |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok(value);
            }
        }
        Err(Malformed)
    }

    #[inline]
    pub fn bytes(&mut self) -> Result<&'a [u8], Malformed> {
        let len = usize::try_from(self.varint()?).map_err(|_| Malformed)?;
        self.0.split_off(..len).ok_or(Malformed)
    }

    #[inline]
    pub fn str(&mut self) -> Result<&'a str, Malformed> {
        str::from_utf8(self.bytes()?).map_err(|_| Malformed)
    }

    /// Reads what `Encode::put_list` wrote. Each item must take a byte at least.
    pub fn list<T>(
        &mut self,
        mut item: impl FnMut(&mut Self) -> Result<T, Malformed>,
    ) -> Result<Vec<T>, Malformed> {
        (0..self.varint()?).map(|_| item(self)).collect()
    }

    /// Takes all that is left.
    #[inline]
    pub fn rest(&mut self) -> &'a [u8] {
        std::mem::take(&mut self.0)
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn varints_of_every_width_round_trip_and_fail_when_cut_short() {
        for value in (0..64).flat_map(|bit| [1 << bit, u64::MAX >> bit]) {
            let mut bytes = Vec::new();
            bytes.put_varint(value);
            assert_eq!(Decoder::new(&bytes).varint(), Ok(value));
            bytes.pop();
            assert_eq!(Decoder::new(&bytes).varint(), Err(Malformed));
        }
    }

    #[test]
    fn overflow_overlong_lengths_and_bad_text_are_malformed() {
        assert_eq!(Decoder::new(&[0xff; 10]).varint(), Err(Malformed));
        assert_eq!(Decoder::new(&[3, 1, 2]).bytes(), Err(Malformed));
        assert_eq!(Decoder::new(&[1, 0xff]).str(), Err(Malformed));
    }
}
