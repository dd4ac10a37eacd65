//! Lets crowds of connections run a few at a time.
//!
//! Tokio runs ready tasks in order. A message for ten thousand subscribers would put them all in
//! front of the next client to speak, so they queue here, and sockets are polled between rounds.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;

use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::Notify;

/// How many bytes one worker thread writes in a round, which takes about a millisecond.
const ROUND_BYTES: usize = 2 << 20;
/// A turn that writes little costs about as much as writing this many bytes.
pub const WAKE_COST: usize = 32 << 10;

#[derive(Default)]
pub struct Pacer {
    /// How many bytes this round may yet write.
    left: AtomicUsize,
    /// A task is here at most twice: once woken by the core, and once of its own accord.
    queue: Mutex<VecDeque<(Waker, usize)>>,
    wake: Notify,
}

impl Pacer {
    /// Whether a task may write `bytes` now. If not, it is woken when it may.
    pub fn admit(&self, waker: &Waker, bytes: usize) -> bool {
        let spend = |left: usize| left.checked_sub(bytes);
        let is_admitted = self.left.try_update(Relaxed, Relaxed, spend).is_ok();
        if !is_admitted {
            self.enqueue([(waker.clone(), bytes)]);
        }
        is_admitted
    }

    pub fn enqueue(&self, turns: impl IntoIterator<Item = (Waker, usize)>) {
        self.queue.lock().extend(turns);
        self.wake.notify_one();
    }

    /// Lets everyone go on from now on, once there are no more rounds.
    pub fn release_all(&self) {
        self.left.store(usize::MAX, Relaxed);
        self.queue.lock().drain(..).for_each(|(it, _)| it.wake());
    }

    /// Runs rounds for as long as anyone is queued.
    pub async fn run(&self) -> Infallible {
        let round = ROUND_BYTES * Handle::current().metrics().num_workers();
        loop {
            let mut left = round;
            while left > 0
                && let Some((waker, bytes)) = { self.queue.lock().pop_front() }
            {
                left = left.saturating_sub(bytes);
                waker.wake();
            }
            self.left.store(left, Relaxed);
            if left > 0 {
                self.wake.notified().await;
            }
            tokio::task::yield_now().await;
        }
    }
}
