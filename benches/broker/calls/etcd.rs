//! etcd's `Put` over gRPC, as its JSON gateway would add work that its usual clients do not cause.
//!
//! This is just enough HTTP/2 (RFC 9113) for one small call at a time on a connection.

use super::{Protocol, Received, SetsKeys};
use crate::Result;

const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
const FRAME_HEADER: usize = 9;

const DATA: u8 = 0;
const HEADERS: u8 = 1;
const SETTINGS: u8 = 4;
const PING: u8 = 6;
const WINDOW_UPDATE: u8 = 8;

const ACK: u8 = 1;
const END_STREAM: u8 = 1;
const END_HEADERS: u8 = 4;

const PUT: [(&str, &str); 6] = [
    (":method", "POST"),
    (":scheme", "http"),
    (":path", "/etcdserverpb.KV/Put"),
    (":authority", "localhost"),
    ("content-type", "application/grpc"),
    ("te", "trailers"),
];

/// In HPACK (RFC 7541): a header that is spelled out and remembered, and one that is recalled.
const REMEMBER: u8 = 0x40;
const RECALL: u8 = 0x80;
const NEWEST_REMEMBERED: u8 = 62;

pub struct Etcd {
    calls: u32,
    /// A call that fails ends without a message, so its status need not be decoded.
    has_message: bool,
}

impl Protocol for Etcd {
    fn greet(_: &str, out: &mut Vec<u8>) -> Self {
        out.extend(PREFACE);
        put_frame(SETTINGS, 0, 0, &[], out);
        put_frame(WINDOW_UPDATE, 0, 0, &(1_u32 << 30).to_be_bytes(), out);
        Self {
            calls: 0,
            has_message: false,
        }
    }

    fn receive(&mut self, input: &mut &[u8], out: &mut Vec<u8>) -> Result<Received> {
        let Some((&[a, b, c, kind, flags, ..], rest)) = input.split_first_chunk::<FRAME_HEADER>()
        else {
            return Ok(Received::Nothing);
        };
        let length = u32::from_be_bytes([0, a, b, c]) as usize;
        let Some((payload, rest)) = rest.split_at_checked(length) else {
            return Ok(Received::Nothing);
        };
        *input = rest;
        match kind {
            SETTINGS if flags == ACK => return Ok(Received::Reply),
            SETTINGS => put_frame(SETTINGS, ACK, 0, &[], out),
            PING => put_frame(PING, ACK, 0, payload, out),
            DATA => self.has_message = true,
            HEADERS if flags & END_STREAM == 0 => {}
            HEADERS if std::mem::take(&mut self.has_message) => return Ok(Received::Reply),
            WINDOW_UPDATE => {}
            _ => return Err(format!("etcd ended a call with a frame of type {kind}").into()),
        }
        Ok(Received::Other)
    }
}

impl SetsKeys for Etcd {
    fn set(&mut self, key: &str, value: &str, out: &mut Vec<u8>) {
        let mut headers = Vec::new();
        for ((name, value), age) in PUT.into_iter().zip((0..PUT.len() as u8).rev()) {
            if self.calls == 0 {
                put_short(&[REMEMBER], name, &mut headers);
                put_short(&[], value, &mut headers);
            } else {
                headers.push(RECALL | (NEWEST_REMEMBERED + age));
            }
        }
        // A flag and a length, then the protocol buffer's fields 1 and 2.
        let mut message = vec![0];
        message.extend(((key.len() + value.len() + 4) as u32).to_be_bytes());
        put_short(&[0x0a], key, &mut message);
        put_short(&[0x12], value, &mut message);

        let stream = self.calls * 2 + 1;
        self.calls += 1;
        put_frame(HEADERS, END_HEADERS, stream, &headers, out);
        put_frame(DATA, END_STREAM, stream, &message, out);
    }
}

/// HPACK and protocol buffers both give a short string its length in one byte.
fn put_short(tag: &[u8], text: &str, out: &mut Vec<u8>) {
    assert!(text.len() < 127);
    out.extend(tag);
    out.push(text.len() as u8);
    out.extend(text.bytes());
}

fn put_frame(kind: u8, flags: u8, stream: u32, payload: &[u8], out: &mut Vec<u8>) {
    out.extend(&(payload.len() as u32).to_be_bytes()[1..]);
    out.extend([kind, flags]);
    out.extend(stream.to_be_bytes());
    out.extend(payload);
}
