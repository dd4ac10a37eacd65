//! A history of JSON readings, in which every message follows from its serial number.

use std::fmt::Write;

use serde_json::Value;

use crate::Result;
use crate::crowd::Crowd;
use crate::payloads::Reading;
use crate::server::Server;

pub const DEVICES: u64 = 10_000;
/// Device 0 sends the first three of every 25 messages, which is 600,000 among five million.
pub const BUSY_DEVICE: u64 = 0;
const BUSY_SHARE: u64 = 3;
const CYCLE: u64 = 25;

pub struct Telemetry {
    publisher: Crowd,
    /// A message is one reading, or an array of this many.
    readings: u64,
    pub published: u64,
    /// The size of all topics and payloads.
    pub bytes: u64,
}

impl Telemetry {
    pub fn new(server: &Server, readings: u64) -> Result<Self> {
        Ok(Self {
            publisher: Crowd::lone(&server.endpoint, "gateway", b"")?,
            readings,
            published: 0,
            bytes: 0,
        })
    }

    pub fn publish(&mut self, count: u64) -> Result<()> {
        let serials = self.published..self.published + count;
        self.published = serials.end;
        self.publisher
            .publish(serials, false, |serial, topic, out| {
                let device = device_of(serial);
                write_topic(device, topic);
                if self.readings == 1 {
                    Reading(serial).write(device, out);
                } else {
                    for index in 0..self.readings {
                        out.push(if index == 0 { b'[' } else { b',' });
                        Reading(serial * self.readings + index).write(device, out);
                    }
                    out.push(b']');
                }
                self.bytes += (topic.len() + out.len()) as u64;
            })
    }
}

/// The other devices take turns.
pub fn device_of(serial: u64) -> u64 {
    match (serial % CYCLE).checked_sub(BUSY_SHARE) {
        None => BUSY_DEVICE,
        Some(step) => 1 + (serial / CYCLE * (CYCLE - BUSY_SHARE) + step) % (DEVICES - 1),
    }
}

pub fn topic_of(device: u64) -> String {
    let mut topic = String::new();
    write_topic(device, &mut topic);
    topic
}

fn write_topic(device: u64, out: &mut String) {
    write!(out, "site/{}/sensor-{device}", device % 100).expect("a string takes every write");
}

/// Whether a message in a reply is the one with this serial number, and of one reading.
pub fn is_message(message: &Value, serial: u64) -> bool {
    let (device, mut payload) = (device_of(serial), Vec::new());
    Reading(serial).write(device, &mut payload);
    message["topic"] == topic_of(device)
        && message["payload"].as_str().map(str::as_bytes) == Some(&payload)
}
