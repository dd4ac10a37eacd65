//! Taking readings, and keeping the `$SYS/broker/` topics fresh.

use std::ops::ControlFlow;
use std::sync::Arc;

use super::Runtime;
use crate::broker::stats::BacklogCount;
use crate::monitor::Reading;
use crate::monitor::sys::{self, SysTopics};

impl Runtime {
    /// Takes a reading of the broker's figures, in turns. Returns `None` after shutdown.
    pub async fn reading(&self) -> Option<Reading> {
        let count = &mut BacklogCount::default();
        loop {
            match self.continue_reading(count) {
                ControlFlow::Break(reading) => return reading,
                ControlFlow::Continue(()) => tokio::task::yield_now().await,
            }
        }
    }

    fn continue_reading(&self, count: &mut BacklogCount) -> ControlFlow<Option<Reading>> {
        let disk = self.reader().map(|it| it.usage()).unwrap_or_default();
        let state = self.lock();
        let Some(gauges) = state.core.continue_gauges(count) else {
            return ControlFlow::Continue(());
        };
        ControlFlow::Break((!state.has_ended).then(|| Reading {
            stats: state.core.stats(),
            gauges,
            activity: state.activity.clone(),
            uptime: self.0.clock.uptime(),
            syncs: self.0.syncs.clone(),
            disk,
            cluster: state.core.cluster_status(),
            stream: self.0.health.read(),
            generation: state.generation,
        }))
    }

    /// Starts the `$SYS` task, and publishes at once so that the first client finds them.
    pub(super) fn start_sys_topics(&self) {
        let mut topics = SysTopics::default();
        let count = &mut BacklogCount::default();
        let mut turns = std::iter::repeat_with(|| self.continue_reading(count));
        self.refresh(
            &mut topics,
            turns.find_map(ControlFlow::break_value).flatten(),
        );
        // The task holds a weak reference, so that a broker that has shut down is freed at once.
        let shared = Arc::downgrade(&self.0);
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(sys::INTERVAL).await;
                let Some(runtime) = shared.upgrade().map(Self) else {
                    return;
                };
                let reading = runtime.reading().await;
                runtime.refresh(&mut topics, reading);
            }
        });
    }

    fn refresh(&self, topics: &mut SysTopics, reading: Option<Reading>) {
        let Some(reading) = reading else {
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
