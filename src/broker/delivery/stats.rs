//! Counts since the start, and the sizes of things now.

use std::collections::BTreeMap;

use super::Delivery;
pub use super::bridges::BridgeReport;
pub use crate::broker::state::{DeadSource, DropCause};
use crate::broker::state::{Pass, RouteTarget, View, group_of, inner_of};

#[derive(Clone, Default)]
pub struct Stats {
    pub messages_received: u64,
    pub messages_sent: u64,
    pub bytes_received: u64,
    pub bytes_sent: u64,
    pub connects: u64,
    /// How many publishes were refused.
    pub refused: u64,
    /// The messages dropped, by `DropCause as usize`.
    pub dropped: [u64; DropCause::ALL.len()],
    /// The messages that this node has given up on, by `DeadSource as usize`.
    pub dead_letters: [u64; DeadSource::ALL.len()],
    /// The requests answered, by op and outcome, which is `ok` or an error's code.
    pub requests: BTreeMap<(&'static str, &'static str), u64>,
    pub connected: usize,
    pub most_connected: usize,

    pub subscriptions: usize,
}

pub struct Gauges {
    pub sessions: usize,
    pub retained: usize,
    /// Messages owed to sessions and groups, those in flight included.
    pub backlog: u64,
    /// The age in milliseconds of the oldest message that a subscriber has yet to acknowledge.
    pub max_lag_ms: u64,
    /// The same for the standing groups that are furthest behind, each with its name and filter.
    pub group_lags_ms: Vec<([String; 2], u64)>,
    pub throttled: usize,
    /// What counts towards `limits.max_buffered`.
    pub buffered: usize,
    /// What counts towards `limits.max_session_memory`.
    pub session_memory: usize,
    pub keys: usize,
    pub waits: usize,
    pub is_storage_full: bool,
    pub bridges: Vec<BridgeReport>,
}

/// `Gauges::backlog`, as far as it has been counted.
#[derive(Default)]
pub struct BacklogCount {
    pass: Pass,
    messages: u64,
}

impl Delivery {
    pub fn stats(&self, view: &View<'_>) -> Stats {
        Stats {
            connected: self.attached.len(),

            subscriptions: view.subscriptions(),
            ..self.stats.clone()
        }
    }

    pub fn continue_gauges(&self, view: &View<'_>, count: &mut BacklogCount) -> Option<Gauges> {
        for target in count.pass.next_turn(view) {
            count.messages += match target {
                RouteTarget::Session(key) => self.backlog_len(view, key),
                RouteTarget::Consumer(key) => view.consumers()[key].backlog_len(),
            };
        }
        count
            .pass
            .is_done()
            .then(|| self.gauges(view, count.messages))
    }

    pub(super) fn max_lag_ms(&self, view: &View<'_>) -> u64 {
        let age = |time| view.timeline().age(view.log_time(view.now), time);
        self.holders.oldest_time.map_or(0, age)
    }

    fn gauges(&self, view: &View<'_>, backlog: u64) -> Gauges {
        let age = |time| view.timeline().age(view.log_time(view.now), time);
        Gauges {
            sessions: view.sessions().len(),
            retained: view.retained().count,
            backlog,
            max_lag_ms: self.max_lag_ms(view),
            group_lags_ms: Vec::from_iter(self.holders.group_times.iter().map(|(name, time)| {
                (
                    [group_of(name), inner_of(name)].map(str::to_owned),
                    time.map_or(0, age),
                )
            })),
            throttled: view.throttled().len(),
            buffered: self.memory.used(),
            session_memory: view.session_memory(),
            keys: view.store().usage().keys,
            waits: self.count_waits(),
            bridges: self.bridge_reports(view),
            is_storage_full: self.fullness().check().is_err(),
        }
    }
}
