//! What messages carry.

use std::io::Write;
use std::sync::LazyLock;

/// Varied payloads are cut from this many bytes, which is more than a compressor looks back.
const SOURCE_SIZE: usize = 32 << 20;
/// The time of reading 0, in milliseconds. Each further one is [`READING_INTERVAL`] later.
const FIRST_TIME: u64 = 1_790_000_000_000;
const READING_INTERVAL: u64 = 13;

#[derive(Clone, Copy, PartialEq)]
pub enum Content {
    /// The alphabet, over and over.
    Letters,
    /// Sensors' readings.
    Json,
    /// What nothing can compress.
    Random,
}

impl Content {
    /// The bytes that payloads are cut from.
    pub fn source(self) -> &'static [u8] {
        static LETTERS: LazyLock<Vec<u8>> =
            LazyLock::new(|| (b'a'..=b'z').cycle().take(1 << 10).collect());
        static JSON: LazyLock<Vec<u8>> = LazyLock::new(|| {
            let (mut text, mut serial) = (Vec::new(), 0);
            while text.len() < SOURCE_SIZE {
                Reading(serial).write(scatter(!serial) % 500, &mut text);
                text.push(b',');
                serial += 1;
            }
            text
        });
        static RANDOM: LazyLock<Vec<u8>> = LazyLock::new(|| {
            let mut bytes = vec![0; SOURCE_SIZE];
            fastrand::Rng::with_seed(1).fill(&mut bytes);
            bytes
        });
        match self {
            Self::Letters => &LETTERS,
            Self::Json => &JSON,
            Self::Random => &RANDOM,
        }
    }
}

/// A sensor's reading, which follows from its serial number, so that it can be checked later.
#[derive(Clone, Copy)]
pub struct Reading(pub u64);

impl Reading {
    /// In hundredths of a degree.
    pub fn temperature(self) -> u64 {
        1800 + scatter(self.0) % 900
    }

    /// About 110 bytes of JSON. Its three values are drawn afresh each time, which makes it harder
    /// to compress than those of a real sensor.
    pub fn write(self, device: u64, out: &mut Vec<u8>) {
        let (time, bits) = (FIRST_TIME + self.0 * READING_INTERVAL, scatter(self.0));
        let (degrees, hundredths) = (self.temperature() / 100, self.temperature() % 100);
        let (humidity, link) = ((bits >> 25) % 100, (bits >> 40) % 256);
        write!(
            out,
            "{{\"ts\":{time},\"device\":\"sensor-{device}\",\"temperature\":{degrees}.{hundredths:02},\
             \"humidity\":{humidity},\"linkquality\":{link},\"state\":\"ON\"}}"
        )
        .expect("a vector takes every write");
    }
}

fn scatter(seed: u64) -> u64 {
    fastrand::Rng::with_seed(seed.wrapping_mul(0x9e37_79b9_7f4a_7c15)).u64(..)
}
