//! How the tasks that run bridges call the core, and wait for it.

use std::time::Duration;

use super::{FailOnPanic, Runtime};
use crate::broker::Core;

/// What a bridge has found when it has called the core.
pub enum Attempt<T> {
    Done(T),
    /// The core wakes it when there may be more.
    Wait,
    /// It tries again after this many milliseconds, or sooner if it is woken. With 0 it only yields.
    Retry(u64),
}

impl Runtime {
    /// Runs a bridge's task. If that panics the broker fails, or the bridge would stay claimed and dead.
    pub async fn guard(&self, task: impl Future<Output = ()>) {
        let _fails_on_panic = FailOnPanic(self);
        task.await;
    }

    /// Calls the core, unless the broker has failed or is stopping.
    pub fn with_core<T>(&self, call: impl FnOnce(&mut Core) -> T) -> Option<T> {
        let mut state = (!self.has_failed()).then(|| self.lock())?;
        (!state.is_stopping).then(|| call(&mut state.core))
    }

    /// Makes attempts until one is done. It is safe to cancel, since each is whole or not made.
    pub async fn attempt<T>(&self, mut attempt: impl FnMut(&mut Core) -> Attempt<T>) -> T {
        loop {
            let woken = self.0.wake_bridges.notified();
            match self.with_core(&mut attempt).unwrap_or(Attempt::Wait) {
                Attempt::Done(outcome) => return outcome,
                Attempt::Wait => woken.await,
                Attempt::Retry(0) => tokio::task::yield_now().await,
                Attempt::Retry(ms) => {
                    _ = tokio::time::timeout(Duration::from_millis(ms), woken).await
                }
            }
        }
    }
}
