//! What operators are told of bridges: `bridge/list`, the metrics, and their states under `$SYS`.

use std::ops::Bound;
use std::sync::Arc;

use super::retained::count_owed;
use crate::api::{BridgeJson, BridgeList, Reply};
use crate::broker::delivery::Delivery;
use crate::broker::state::{BridgeCounts, BridgeStatus, View};

const STATE_PREFIX: &str = "$SYS/broker/connection/";
const UNCONFIGURED: &str = "it is not in the configuration";

pub struct BridgeReport {
    pub name: Arc<str>,
    pub is_configured: bool,
    pub status: BridgeStatus,
    pub pending: u64,
    /// The age in milliseconds of the oldest message that it has yet to send.
    pub lag_ms: u64,
    pub counts: BridgeCounts,
}

impl Delivery {
    pub fn bridge_reports(&self, view: &View<'_>) -> Vec<BridgeReport> {
        let age = |&time| view.timeline().age(view.log_time(view.now), time);
        let reports = view.named_bridges().iter().map(|(name, &key)| {
            let consumer = &view.consumers()[key];
            let oldest_time = self.bridging.oldest_times.get(&consumer.number);
            BridgeReport {
                name: name.clone(),
                is_configured: consumer.as_bridge().is_active,
                status: consumer.as_bridge().status.clone(),
                pending: consumer.backlog.len() + count_owed(view, consumer),
                lag_ms: (oldest_time.filter(|_| !consumer.backlog.is_empty())).map_or(0, age),
                counts: consumer.as_bridge().counts,
            }
        });
        reports.collect()
    }

    pub(in crate::broker::delivery) fn list_bridges(&self, view: &View<'_>) -> Reply {
        let reports = self.bridge_reports(view);
        let bridges = reports.iter().map(|it| BridgeJson {
            name: &it.name,
            connected: it.status.is_connected,
            pending: it.pending,
            lag: it.lag_ms.div_ceil(1000),
            sent: it.counts.sent,
            received: it.counts.received,
            dead: it.counts.dead,
            error: (!it.is_configured)
                .then_some(UNCONFIGURED)
                .or(it.status.error.as_deref()),
        });
        Reply::success(&BridgeList {
            bridges: bridges.collect(),
        })
    }

    #[inline]
    pub fn must_announce_bridges(&self) -> bool {
        !self.bridging.is_announced
    }

    /// Names each bridge once when it leaves the configuration, and again at every start.
    fn log_unconfigured(&mut self, view: &View<'_>) {
        let named = std::mem::take(&mut self.bridging.unconfigured);
        for (name, &key) in view.named_bridges() {
            let consumer = &view.consumers()[key];
            if !consumer.as_bridge().is_active
                && self.bridging.unconfigured.insert(key)
                && !named.contains(&key)
            {
                tracing::warn!(
                    bridge = ?name,
                    pending = consumer.backlog.len(),
                    "a bridge is not in the configuration, and keeps what it was owed on disk until bridge/delete"
                );
            }
        }
    }

    /// The states under `$SYS` that have changed, each with its new payload. A deleted bridge's is empty.
    pub fn bridge_announcements(&mut self, view: &View<'_>) -> Vec<(String, &'static str)> {
        self.bridging.is_announced = true;
        self.log_unconfigured(view);
        let mut states = Vec::from_iter(view.named_bridges().iter().map(|(name, &key)| {
            let is_connected = view.consumers()[key].as_bridge().status.is_connected;
            let payload = if is_connected { "1" } else { "0" };
            (format!("{STATE_PREFIX}{name}/state"), payload)
        }));
        let announced = self
            .sys_retained
            .from(Bound::Included(STATE_PREFIX.as_bytes()));
        for old in announced.take_while(|it| it.name().starts_with(STATE_PREFIX)) {
            match states.iter().position(|(topic, _)| topic == old.name()) {
                Some(at) if states[at].1.as_bytes() == old.get().payload => _ = states.remove(at),
                Some(_) => {}
                None => states.push((old.name().to_owned(), "")),
            }
        }
        states
    }
}
