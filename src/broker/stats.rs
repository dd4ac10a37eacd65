//! Counts since the start, and the sizes of things now.

use std::collections::BTreeMap;

use super::Core;
pub use super::drops::DropCause;

#[derive(Clone, Default)]
pub struct Stats {
    pub messages_received: u64,
    pub messages_sent: u64,
    pub bytes_received: u64,
    pub bytes_sent: u64,
    pub connects: u64,
    /// Publishes that were refused.
    pub refused: u64,
    /// By `DropCause as usize`.
    pub dropped: [u64; DropCause::ALL.len()],
    /// By op and outcome, which is `ok` or an error's code.
    pub requests: BTreeMap<(&'static str, &'static str), u64>,
    pub connected: usize,
    pub most_connected: usize,
    pub durable_sessions: usize,
    pub subscriptions: usize,
}

pub struct Gauges {
    pub sessions: usize,
    pub retained: usize,
    /// Messages owed to sessions and groups, those in flight included.
    pub backlog: u64,
    /// The age in milliseconds of the oldest message that a subscriber has yet to acknowledge.
    pub max_lag_ms: u64,
    pub throttled: usize,
    pub keys: usize,
    pub waits: usize,
    pub is_storage_full: bool,
}

impl Core {
    /// Takes a pass over all sessions.
    pub fn gauges(&self) -> Gauges {
        let sessions = self.sessions.values().map(|session| session.backlog_len());
        let groups = self.feeds.values().map(|feed| feed.backlog_len());
        Gauges {
            sessions: self.sessions.len(),
            retained: self.retained.count,
            backlog: sessions.chain(groups).sum(),
            max_lag_ms: self
                .holders
                .oldest_time
                .map_or(0, |time| self.timeline.age(self.log_time(), time)),
            throttled: self.shortages.throttled.len(),
            keys: self.store.usage().keys,
            waits: self.count_waits(),
            is_storage_full: self.durability.is_full,
        }
    }
}
