//! A time limit for a client, which a stall of the broker does not use up.

use std::pin::Pin;
use std::time::Duration;

use tokio::time::{Instant, timeout};

/// The time is spent in this many slices, and however long one of them lasts, it counts once.
const SLICES: u32 = 8;

pub(super) struct TimeLimit {
    left: Duration,
    slice: Duration,
}

impl TimeLimit {
    pub(super) fn new(limit: Duration) -> Self {
        Self {
            left: limit,
            slice: (limit / SLICES).max(Duration::from_millis(1)),
        }
    }

    /// Runs a step, and returns `None` if the time runs out. What is left goes to the next step.
    pub(super) async fn run<F: Future>(&mut self, mut step: Pin<&mut F>) -> Option<F::Output> {
        loop {
            let (start, slice) = (Instant::now(), self.slice.min(self.left));
            // Tokio polls the step before the timer, so input that is waiting wins.
            if let Ok(output) = timeout(slice, step.as_mut()).await {
                self.left -= start.elapsed().min(slice);
                return Some(output);
            }
            self.left -= slice;
            if self.left.is_zero() {
                return None;
            }
        }
    }
}
