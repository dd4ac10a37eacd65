//! As much of a WebSocket client (RFC 6455) as it takes to carry a byte stream.

use super::http;
use crate::Result;

const FINAL: u8 = 0x80;
const MASKED: u8 = 0x80;
const CONTINUATION: u8 = 0;
const BINARY: u8 = 2;
/// Fixed, as no proxy is in the way, but not zero, so that the server has to unmask.
const MASK: [u8; 4] = *b"mask";

pub struct WebSocket {
    /// The upgrade request, until it is sent.
    request: Vec<u8>,
    is_upgraded: bool,
    /// A response or a frame's header whose end has not arrived.
    pending: Vec<u8>,
    /// How much of the present frame's payload has yet to come.
    remaining: usize,
}

impl WebSocket {
    pub fn new(port: u16) -> Self {
        let request = format!(
            "GET /mqtt HTTP/1.1\r\nHost: 127.0.0.1:{port}\r\nConnection: Upgrade\r\n\
             Upgrade: websocket\r\nSec-WebSocket-Version: 13\r\nSec-WebSocket-Protocol: mqtt\r\n\
             Sec-WebSocket-Key: Y2FkZGlzIGJlbmNobWFyaw==\r\n\r\n"
        );
        Self {
            request: request.into_bytes(),
            is_upgraded: false,
            pending: Vec::new(),
            remaining: 0,
        }
    }

    pub fn wrap(&mut self, plain: &mut Vec<u8>, wire: &mut Vec<u8>) {
        wire.append(&mut self.request);
        if !self.is_upgraded || plain.is_empty() {
            return;
        }
        wire.push(FINAL | BINARY);
        match plain.len() {
            length @ ..126 => wire.push(MASKED | length as u8),
            length @ ..65536 => {
                wire.push(MASKED | 126);
                wire.extend((length as u16).to_be_bytes());
            }
            length => {
                wire.push(MASKED | 127);
                wire.extend((length as u64).to_be_bytes());
            }
        }
        wire.extend(MASK);
        let (words, rest) = plain.as_chunks_mut();
        for word in words {
            *word = (u32::from_ne_bytes(*word) ^ u32::from_ne_bytes(MASK)).to_ne_bytes();
        }
        for (byte, mask) in rest.iter_mut().zip(MASK) {
            *byte ^= mask;
        }
        wire.append(plain);
    }

    pub fn unwrap(&mut self, wire: &[u8], plain: &mut Vec<u8>) -> Result<()> {
        self.pending.extend_from_slice(wire);
        let mut rest = &self.pending[..];
        if !self.is_upgraded {
            let Some(response) = http::Response::parse(rest)? else {
                return Ok(());
            };
            response.expect_status(101)?;
            rest = &rest[response.length..];
            self.is_upgraded = true;
        }
        loop {
            let payload;
            (payload, rest) = rest.split_at(self.remaining.min(rest.len()));
            plain.extend_from_slice(payload);
            self.remaining -= payload.len();
            let Some((length, after)) = split_header(rest) else {
                break;
            };
            match rest[0] & 0x0f {
                BINARY | CONTINUATION => (self.remaining, rest) = (length, after),
                opcode => return Err(format!("unexpected WebSocket opcode {opcode}").into()),
            }
        }
        self.pending.drain(..self.pending.len() - rest.len());
        Ok(())
    }
}

/// The length of the first frame's payload, if its header is whole, and what follows the header.
fn split_header(bytes: &[u8]) -> Option<(usize, &[u8])> {
    match bytes {
        [_, 126, high, low, rest @ ..] => Some((u16::from_be_bytes([*high, *low]).into(), rest)),
        [_, 127, rest @ ..] => {
            let (length, rest) = rest.split_first_chunk()?;
            Some((u64::from_be_bytes(*length) as usize, rest))
        }
        [_, length @ ..=125, rest @ ..] => Some((usize::from(*length), rest)),
        _ => None,
    }
}
