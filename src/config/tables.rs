//! The tables of the configuration file, with their defaults.

use std::time::Duration;

use bytesize::{KIB, MIB};
use serde::{Deserialize, Deserializer};
use tracing::level_filters::LevelFilter;

use super::value;

/// The largest packet that MQTT can frame: a five-byte header and 256 MiB less one byte.
const LARGEST_PACKET: u64 = 256 * MIB + 4;

/// `[storage]`: when the log is synced, and how large it may grow.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Storage {
    pub sync: SyncMode,
    #[serde(deserialize_with = "value::some_size::<_, { 8 * MIB }>")]
    pub max_size: Option<u64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum SyncMode {
    /// A write is acknowledged once it is synced.
    #[default]
    Always,
    /// A write is acknowledged once it is in the file, and the log is synced at this interval.
    Every(Duration),
}

impl<'de> Deserialize<'de> for SyncMode {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        value::parsed(input, |text| match (text, value::parse_duration(text)) {
            ("always", _) => Ok(Self::Always),
            (_, Ok(interval)) if !interval.is_zero() => Ok(Self::Every(interval)),
            _ => Err(format!(
                "{text:?} is neither \"always\" nor an interval such as \"1s\""
            )),
        })
    }
}

/// `[sessions]`: what is kept for a client that is slow or away.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Sessions {
    #[serde(deserialize_with = "value::some_count")]
    pub max_backlog: Option<u64>,
    pub slow_consumer: Option<SlowConsumer>,
    #[serde(deserialize_with = "value::some_positive_duration")]
    pub max_absence: Option<Duration>,
    #[serde(deserialize_with = "value::count")]
    pub max_inflight: u16,
    #[serde(deserialize_with = "value::duration")]
    pub restart_grace: Duration,
}

impl Sessions {
    /// How many messages one session or group may be owed.
    #[inline]
    pub(crate) fn backlog_limit(&self) -> u64 {
        self.max_backlog.unwrap_or(u64::MAX)
    }

    /// What happens when a backlog reaches its limit.
    #[inline]
    pub(crate) fn overflow(&self) -> SlowConsumer {
        self.slow_consumer.unwrap_or(SlowConsumer::Drop)
    }
}

impl Default for Sessions {
    fn default() -> Self {
        Self {
            max_backlog: None,
            slow_consumer: None,
            max_absence: None,
            max_inflight: 512,
            restart_grace: Duration::from_secs(30),
        }
    }
}

/// What happens to a session whose backlog is full.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SlowConsumer {
    Drop,
    Disconnect,
    Backpressure,
}

impl<'de> Deserialize<'de> for SlowConsumer {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let choices = [
            ("drop", Self::Drop),
            ("disconnect", Self::Disconnect),
            ("backpressure", Self::Backpressure),
        ];
        value::one_of(input, &choices)
    }
}

/// `[limits]`: the bounds on what clients can make the broker hold.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Limits {
    #[serde(deserialize_with = "value::count")]
    pub max_connections: usize,
    #[serde(deserialize_with = "value::count")]
    pub max_connections_per_address: usize,
    /// The time allowed for a TLS handshake, a CONNECT, or the headers of an HTTP request.
    #[serde(deserialize_with = "value::positive_duration")]
    pub connect_timeout: Duration,
    #[serde(deserialize_with = "value::size::<_, _, 64, LARGEST_PACKET>")]
    pub max_packet_size: usize,
    #[serde(deserialize_with = "value::some_size::<_, 1>")]
    pub max_payload_size: Option<u64>,
    /// The most bytes that may wait to be sent to one client.
    #[serde(deserialize_with = "value::size::<_, _, { 4 * KIB }, { u64::MAX }>")]
    pub max_output_buffer: usize,
    #[serde(deserialize_with = "value::some_size::<_, MIB>")]
    pub max_buffered: Option<u64>,
    #[serde(deserialize_with = "value::count")]
    pub max_topic_levels: usize,
    /// The most subscriptions that one session may have.
    #[serde(deserialize_with = "value::count")]
    pub max_subscriptions: usize,
    #[serde(deserialize_with = "value::count")]
    pub max_sessions: usize,
    /// The most memory that one session may take, apart from its backlog.
    #[serde(deserialize_with = "value::size::<_, _, { 4 * KIB }, { u64::MAX }>")]
    pub max_session_size: usize,
    /// The most memory that all sessions and wills may take, apart from backlogs.
    #[serde(deserialize_with = "value::size::<_, _, { 4 * KIB }, { u64::MAX }>")]
    pub max_session_memory: usize,
    #[serde(deserialize_with = "value::count")]
    pub max_retained: usize,
    #[serde(deserialize_with = "value::size::<_, _, 1, { u64::MAX }>")]
    pub max_retained_bytes: usize,
    #[serde(deserialize_with = "value::count")]
    pub max_keys: usize,
    #[serde(deserialize_with = "value::size::<_, _, 1, { u64::MAX }>")]
    pub max_key_bytes: usize,
    /// The most memory that the backlogs of all sessions and groups may take.
    #[serde(deserialize_with = "value::size::<_, _, { 4 * KIB }, { u64::MAX }>")]
    pub max_backlog_memory: usize,
    /// The most messages that one client may publish in a second.
    #[serde(deserialize_with = "value::some_count")]
    pub max_publish_rate: Option<u32>,
}

impl Limits {
    /// The most that all connections' input, output and pages may take together.
    pub(crate) fn max_buffered(&self) -> usize {
        let default = (256 * MIB).max(4 * self.max_packet_size as u64);
        usize::try_from(self.max_buffered.unwrap_or(default)).unwrap_or(usize::MAX)
    }
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            max_connections: 1_000_000,
            max_connections_per_address: 100_000,
            connect_timeout: Duration::from_secs(10),
            max_packet_size: 16 << 20,
            max_payload_size: None,
            max_output_buffer: 8 << 20,
            max_buffered: None,
            max_topic_levels: 256,
            max_subscriptions: 200_000,
            max_sessions: 1_000_000,
            max_session_size: 96 << 20,
            max_session_memory: 256 << 20,
            max_retained: 5_000_000,
            max_retained_bytes: 1 << 30,
            max_keys: 5_000_000,
            max_key_bytes: 1 << 30,
            max_backlog_memory: 256 << 20,
            max_publish_rate: None,
        }
    }
}

/// `[log]`: what the `caddis` command writes to standard error.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Log {
    #[serde(deserialize_with = "level")]
    pub level: LevelFilter,
    pub format: LogFormat,
}

impl Default for Log {
    fn default() -> Self {
        Self {
            level: LevelFilter::INFO,
            format: LogFormat::Text,
        }
    }
}

fn level<'de, D: Deserializer<'de>>(input: D) -> Result<LevelFilter, D::Error> {
    let choices = [
        ("off", LevelFilter::OFF),
        ("error", LevelFilter::ERROR),
        ("warn", LevelFilter::WARN),
        ("info", LevelFilter::INFO),
        ("debug", LevelFilter::DEBUG),
        ("trace", LevelFilter::TRACE),
    ];
    value::one_of(input, &choices)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LogFormat {
    Text,
    Json,
}

impl<'de> Deserialize<'de> for LogFormat {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        value::one_of(input, &[("text", Self::Text), ("json", Self::Json)])
    }
}
