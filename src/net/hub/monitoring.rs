//! Taking readings, and keeping the `$SYS/broker/` topics fresh.

use std::sync::Arc;

use super::Hub;
use crate::net::monitor::Reading;
use crate::net::monitor::sys::{self, SysTopics};

impl Hub {
    /// `None` after shutdown.
    pub(in crate::net) fn reading(&self) -> Option<Reading> {
        let disk = self.reader().map(|it| it.usage()).unwrap_or_default();
        let state = self.lock();
        (!state.has_ended).then(|| Reading {
            stats: state.core.stats.clone(),
            gauges: state.core.gauges(),
            activity: state.activity.clone(),
            uptime: self.0.clock.uptime(),
            syncs: self.0.syncs.clone(),
            disk,
            cluster: state.core.cluster_status(),
            generation: state.generation,
        })
    }

    /// The first round is published before this returns, so the first client finds them all.
    pub(super) fn start_sys_topics(&self) {
        let mut topics = SysTopics::default();
        self.refresh(&mut topics);
        // Weak, so that a broker that has shut down is freed without waiting for this task.
        let shared = Arc::downgrade(&self.0);
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(sys::INTERVAL).await;
                match shared.upgrade() {
                    Some(shared) => Self(shared).refresh(&mut topics),
                    None => return,
                }
            }
        });
    }

    fn refresh(&self, topics: &mut SysTopics) {
        let Some(reading) = self.reading() else {
            return;
        };
        let changes = topics.update(&reading);
        let mut state = self.lock();
        if !state.is_stopping {
            for (topic, payload) in changes {
                state.core.announce(&topic, payload.as_bytes());
            }
        }
    }
}
