//! Taking readings, and keeping the `$SYS/broker/` topics fresh.

use std::sync::Arc;

use super::Runtime;
use crate::monitor::Reading;
use crate::monitor::sys::{self, SysTopics};

impl Runtime {
    /// Takes a reading of the broker's figures. Returns `None` after shutdown.
    pub fn reading(&self) -> Option<Reading> {
        let disk = self.reader().map(|it| it.usage()).unwrap_or_default();
        let state = self.lock();
        (!state.has_ended).then(|| Reading {
            stats: state.core.stats(),
            gauges: state.core.gauges(),
            activity: state.activity.clone(),
            uptime: self.0.clock.uptime(),
            syncs: self.0.syncs.clone(),
            disk,
            cluster: state.core.cluster_status(),
            generation: state.generation,
        })
    }

    /// Starts the `$SYS` task, and publishes at once so that the first client finds them.
    pub(super) fn start_sys_topics(&self) {
        let mut topics = SysTopics::default();
        self.refresh(&mut topics);
        // The task holds a weak reference, so that a broker that has shut down is freed at once.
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
