//! What black-box tests share: the real binary, and small blocking clients for it.
//!
//! Every function panics on anything unexpected, and every wait ends after [`PATIENCE`].

#![allow(dead_code, unused_imports, reason = "each test binary uses a part")]

#[path = "../../src/mqtt/mod.rs"]
pub mod mqtt;

mod broker;
mod client;
mod clock;
mod exchanges;
mod http;
pub mod manual;
pub mod outside;
mod peer;
mod plain;
mod received;
pub mod secrets;
mod users;
mod websocket;

use std::thread;
use std::time::{Duration, Instant};

pub use broker::{Broker, Setup, binary, caddis};
pub use client::{Client, Stream, durable, message, qos};
pub use http::{Http, Response};
pub use mqtt::Version::{self, V5, V31, V311};
pub use mqtt::{AckKind, Connect, Packet, Publish, Reason, Will};
pub use peer::Peer;
pub use received::{Accepted, Answer, Message, Reply};
pub use users::{AUTH, PASSWORD};
pub use websocket::WebSocket;

/// How long a test waits for something that must happen, on a machine that may be very busy.
pub const PATIENCE: Duration = Duration::from_secs(30);

pub const VERSIONS: [Version; 3] = [V31, V311, V5];

/// Polls for a state whose arrival nothing announces, such as the size of a folder.
#[track_caller]
pub fn eventually<T>(what: &str, mut check: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        if let Some(value) = check() {
            return value;
        }
        assert!(Instant::now() < deadline, "timed out waiting until {what}");
        thread::sleep(Duration::from_millis(20));
    }
}

/// A payload of `len` bytes that starts with a number and a space. Compression does not shrink the
/// rest, so it takes its size on disk.
pub fn bulky(number: usize, len: usize) -> String {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(number as u64).fill(&mut bytes);
    bytes.iter_mut().for_each(|it| *it &= 0x7f);
    let start = format!("{number} ");
    let start = &start.as_bytes()[..start.len().min(len)];
    bytes[..start.len()].copy_from_slice(start);
    String::from_utf8(bytes).unwrap()
}
