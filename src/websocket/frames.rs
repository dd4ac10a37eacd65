//! WebSocket framing (RFC 6455, section 5), with no I/O.

use std::mem;

const FINAL: u8 = 0x80;
const RESERVED: u8 = 0x70;
const MASKED: u8 = 0x80;
const MAX_CONTROL_PAYLOAD: u64 = 125;

const CONTINUATION: u8 = 0x0;
const TEXT: u8 = 0x1;
pub(super) const BINARY: u8 = 0x2;
pub(super) const CLOSE: u8 = 0x8;
const PING: u8 = 0x9;
pub(super) const PONG: u8 = 0xA;

/// The header of a whole, unmasked frame.
pub(super) struct FrameHeader {
    bytes: [u8; 4],
    len: usize,
}

impl FrameHeader {
    pub(super) fn new(opcode: u8, payload_len: u16) -> Self {
        let (bytes, len) = match payload_len.to_be_bytes() {
            [0, short @ ..=125] => ([FINAL | opcode, short, 0, 0], 2),
            [high, low] => ([FINAL | opcode, 126, high, low], 4),
        };
        Self { bytes, len }
    }

    pub(super) fn as_bytes(&self) -> &[u8] {
        &self.bytes[..self.len]
    }

    /// Appends the frame as a client must send it.
    pub(super) fn put_masked(mut self, payload: &[u8], out: &mut Vec<u8>) {
        let mask = crate::random::bytes::<4>();
        self.bytes[1] |= MASKED;
        out.extend_from_slice(self.as_bytes());
        out.extend_from_slice(&mask);
        out.extend(payload.iter().zip(mask.iter().cycle()).map(|(a, b)| a ^ b));
    }
}

/// Why no more data will come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum End {
    Closed,
    Violation(&'static str),
}

/// Strips the framing from the peer's bytes as they come. It never holds a data frame, so a length
/// that is announced costs nothing.
#[derive(Default)]
pub(super) struct Deframer {
    /// Whether this end is the client, which gets frames with no mask.
    pub is_client: bool,
    header: [u8; 14],
    header_len: usize,
    /// This field and the next ones describe the frame whose payload is arriving.
    opcode: u8,
    remaining: u64,
    /// The mask, rotated so that its first byte always goes with the next byte of the payload.
    mask: [u8; 4],
    is_mid_message: bool,
    /// The payload of a Ping or a Close.
    control: Vec<u8>,
    /// Only the latest ping need be answered, which bounds what a flood of them can queue.
    pub unanswered_ping: Option<Vec<u8>>,
    pub end: Option<End>,
}

impl Deframer {
    /// Moves the data in `bytes` to its front, and returns the data's length.
    pub(super) fn deframe(&mut self, bytes: &mut [u8]) -> usize {
        let (mut read, mut kept) = (0, 0);
        while read < bytes.len() && self.end.is_none() {
            if self.remaining == 0 {
                self.push_header_byte(bytes[read]);
                read += 1;
                continue;
            }
            let wanted = usize::try_from(self.remaining).unwrap_or(usize::MAX);
            let piece = read..read + wanted.min(bytes.len() - read);
            self.unmask(&mut bytes[piece.clone()]);
            match self.opcode {
                BINARY | CONTINUATION => {
                    bytes.copy_within(piece.clone(), kept);
                    kept += piece.len();
                }
                PING | CLOSE => self.control.extend_from_slice(&bytes[piece.clone()]),
                _ => {}
            }
            read = piece.end;
            self.remaining -= piece.len() as u64;
            self.finish_frame_if_whole();
        }
        kept
    }

    fn push_header_byte(&mut self, byte: u8) {
        self.header[self.header_len] = byte;
        self.header_len += 1;
        let [first, second, ref rest @ ..] = self.header[..self.header_len] else {
            return;
        };
        if (second & MASKED != 0) == self.is_client {
            self.end = Some(End::Violation(match self.is_client {
                true => "a server's WebSocket frame is masked",
                false => "a WebSocket frame is not masked",
            }));
            return;
        }
        let (short, long_len) = match second & !MASKED {
            126 => (0, 2),
            127 => (0, 8),
            short => (short.into(), 0),
        };
        let (long, mask) = match rest.split_at_checked(long_len) {
            Some((long, [])) if self.is_client => (long, [0; 4]),
            Some((long, &[a, b, c, d])) => (long, [a, b, c, d]),
            _ => return,
        };
        let length = long.iter().fold(short, |sum, &b| sum << 8 | u64::from(b));
        self.header_len = 0;
        (self.opcode, self.remaining, self.mask) = (first & 0x0F, length, mask);
        match self.start_frame(first) {
            Ok(()) => self.finish_frame_if_whole(),
            Err(cause) => self.end = Some(End::Violation(cause)),
        }
    }

    fn start_frame(&mut self, first_byte: u8) -> Result<(), &'static str> {
        let is_final = first_byte & FINAL != 0;
        match self.opcode {
            _ if first_byte & RESERVED != 0 => Err("a WebSocket frame has a reserved bit set"),
            TEXT => Err("MQTT needs binary WebSocket frames, not text"),
            BINARY | CONTINUATION if self.is_mid_message == (self.opcode == CONTINUATION) => {
                self.is_mid_message = !is_final;
                Ok(())
            }
            BINARY | CONTINUATION => Err("a WebSocket fragment is out of place"),
            CLOSE | PING | PONG if is_final && self.remaining <= MAX_CONTROL_PAYLOAD => Ok(()),
            CLOSE | PING | PONG => Err("a WebSocket control frame is fragmented or too long"),
            _ => Err("a WebSocket frame has an unknown opcode"),
        }
    }

    fn finish_frame_if_whole(&mut self) {
        match (self.remaining, self.opcode) {
            (0, PING) => self.unanswered_ping = Some(mem::take(&mut self.control)),
            (0, CLOSE) if is_valid_close(&self.control) => self.end = Some(End::Closed),
            (0, CLOSE) => self.end = Some(End::Violation("a WebSocket Close frame is malformed")),
            _ => {}
        }
    }

    fn unmask(&mut self, payload: &mut [u8]) {
        let mask = u32::from_ne_bytes(self.mask);
        let (words, tail) = payload.as_chunks_mut();
        for word in words {
            *word = (u32::from_ne_bytes(*word) ^ mask).to_ne_bytes();
        }
        for (byte, mask) in tail.iter_mut().zip(self.mask) {
            *byte ^= mask;
        }
        self.mask.rotate_left(tail.len());
    }
}

/// A Close is empty, or has a status that may be sent and then text (sections 5.5.1 and 7.4).
fn is_valid_close(payload: &[u8]) -> bool {
    let Some((&status, reason)) = payload.split_first_chunk() else {
        return payload.is_empty();
    };
    matches!(u16::from_be_bytes(status), 1000..=1003 | 1007..=1014 | 3000..=4999)
        && str::from_utf8(reason).is_ok()
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    /// A frame as a client sends it.
    pub(in super::super) fn masked(first_byte: u8, payload: &[u8]) -> Vec<u8> {
        let mask = [0x37, 0xFA, 0x21, 0x3D];
        let mut frame = vec![first_byte];
        match payload.len() {
            len @ ..=125 => frame.push(MASKED | len as u8),
            len @ ..=0xFFFF => frame.extend([&[0xFE][..], &(len as u16).to_be_bytes()].concat()),
            len => frame.extend([&[0xFF][..], &(len as u64).to_be_bytes()].concat()),
        }
        frame.extend(mask);
        frame.extend(payload.iter().zip(mask.iter().cycle()).map(|(b, m)| b ^ m));
        frame
    }

    #[test]
    fn data_survives_any_framing_and_any_split() {
        let mut random = fastrand::Rng::with_seed(6455);
        for _ in 0..40 {
            let (mut wire, mut sent, mut last_ping) = (Vec::new(), Vec::new(), None);
            let mut opcode = BINARY;
            for _ in 0..8 {
                let len = random
                    .choice([0, 1, 3, 125, 126, 0xFFFF, 0x1_0000])
                    .unwrap();
                let mut data = vec![0; len];
                random.fill(&mut data);
                let last = if random.bool() { FINAL } else { 0 };
                wire.extend(masked(last | opcode, &data));
                opcode = if last == FINAL { BINARY } else { CONTINUATION };
                if len <= 125 {
                    wire.extend(masked(FINAL | PING, &data));
                    wire.extend(masked(FINAL | PONG, b"unasked"));
                    last_ping = Some(data.clone());
                }
                sent.extend(data);
            }

            let (mut deframer, mut received) = (Deframer::default(), Vec::new());
            let mut rest = &mut wire[..];
            while !rest.is_empty() {
                let len = random.choice([1, 2, 7, 5000]).unwrap().min(rest.len());
                let piece = rest.split_off_mut(..len).unwrap();
                let kept = deframer.deframe(piece);
                received.extend_from_slice(&piece[..kept]);
            }
            assert!(received == sent);
            assert_eq!((deframer.end, deframer.unanswered_ping), (None, last_ping));
        }
    }

    #[test]
    fn data_before_a_bad_frame_is_kept_and_nothing_after_it() {
        let cases = [
            (vec![FINAL | BINARY, 0], "not masked"),
            (masked(FINAL | TEXT, b"x"), "not text"),
            (masked(FINAL | 0x40 | BINARY, b"x"), "reserved bit"),
            (masked(FINAL | CONTINUATION, b"x"), "out of place"),
            (masked(BINARY, b""), "out of place"),
            (masked(PING, b"x"), "fragmented"),
            (masked(FINAL | PING, &[0; 126]), "too long"),
            (masked(FINAL | 0x3, b""), "unknown opcode"),
            (masked(FINAL | CLOSE, b"\x03"), "Close frame is malformed"),
            (
                masked(FINAL | CLOSE, &1005_u16.to_be_bytes()),
                "Close frame is malformed",
            ),
            (
                masked(FINAL | CLOSE, b"\x03\xE8\xFF"),
                "Close frame is malformed",
            ),
        ];
        for (bad, expected) in cases {
            let good = masked(FINAL | BINARY, b"ok");
            let mut wire = [&good[..], &bad, &good].concat();
            let mut deframer = Deframer::default();
            let kept = deframer.deframe(&mut wire);
            assert_eq!(&wire[..kept], b"ok");
            let end = deframer.end;
            assert!(matches!(end, Some(End::Violation(cause)) if cause.contains(expected)));
        }
    }
}
