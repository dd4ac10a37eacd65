//! Lets crowds of connections run a few at a time.
//!
//! Tokio runs ready tasks in order. A message for ten thousand subscribers would put them all in
//! front of the next client to speak, so they queue here, and sockets are polled between rounds.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::future::poll_fn;
use std::num::NonZeroU64;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Poll, Waker};

use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::Notify;

/// How many bytes one worker thread writes in a round, which takes about a millisecond.
const ROUND_BYTES: usize = 2 << 20;
/// A turn that writes little costs about as much as writing this many bytes.
pub const WAKE_COST: usize = 32 << 10;

pub struct Pacer {
    /// How many bytes this round may yet write.
    left: AtomicUsize,
    queue: Mutex<WakerQueue>,
    wake: Notify,
}

#[derive(Default)]
struct WakerQueue {
    /// A task is here at most once for each thing that it waits to do.
    waiting: VecDeque<(Waker, usize)>,
    /// How many have left it.
    served: u64,
}

/// A task's place in the queue.
#[derive(Clone, Copy)]
pub struct Place(NonZeroU64);

impl Default for Pacer {
    fn default() -> Self {
        Self {
            left: AtomicUsize::new(ROUND_BYTES),
            queue: Mutex::default(),
            wake: Notify::new(),
        }
    }
}

impl Pacer {
    /// Lets a task write `bytes` now, or else gives it a place, and wakes it when that is served.
    pub fn admit(&self, waker: &Waker, bytes: usize) -> Result<(), Place> {
        let spend = |left: usize| left.checked_sub(bytes);
        (self.left.try_update(Relaxed, Relaxed, spend).map(drop))
            .map_err(|_| self.enqueue([(waker.clone(), bytes)]))
    }

    pub fn is_served(&self, place: Place) -> bool {
        self.queue.lock().served >= place.0.get()
    }

    /// Waits until the task may do a little work.
    pub async fn turn(&self) {
        let mut has_waited = false;
        poll_fn(|context| {
            match std::mem::replace(&mut has_waited, true)
                || self.admit(context.waker(), WAKE_COST).is_ok()
            {
                true => Poll::Ready(()),
                false => Poll::Pending,
            }
        })
        .await;
    }

    /// Returns the place of the last of them.
    pub fn enqueue(&self, turns: impl IntoIterator<Item = (Waker, usize)>) -> Place {
        let mut queue = self.queue.lock();
        queue.waiting.extend(turns);
        self.wake.notify_one();
        Place(NonZeroU64::new(queue.served + queue.waiting.len() as u64).unwrap_or(NonZeroU64::MIN))
    }

    /// Wakes the first task, and returns how much it may write.
    fn serve_next(&self) -> Option<usize> {
        let mut queue = self.queue.lock();
        let (waker, bytes) = queue.waiting.pop_front()?;
        queue.served += 1;
        drop(queue);
        waker.wake();
        Some(bytes)
    }

    /// Lets everyone go on from now on, once there are no more rounds.
    pub fn release_all(&self) {
        self.left.store(usize::MAX, Relaxed);
        while self.serve_next().is_some() {}
    }

    /// Runs rounds for as long as anyone is queued.
    pub async fn run(&self) -> Infallible {
        let round = ROUND_BYTES * Handle::current().metrics().num_workers();
        loop {
            let mut left = round;
            while left > 0
                && let Some(bytes) = self.serve_next()
            {
                left = left.saturating_sub(bytes);
            }
            self.left.store(left, Relaxed);
            if left > 0 {
                self.wake.notified().await;
            }
            tokio::task::yield_now().await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_round_serves_only_its_share_of_the_queue_and_in_order() {
        let pacer = Pacer::default();
        assert!(pacer.admit(Waker::noop(), ROUND_BYTES).is_ok());
        let admit = |_| pacer.admit(Waker::noop(), ROUND_BYTES / 4).unwrap_err();
        let places = Vec::from_iter((0..10).map(admit));
        let mut rounds = std::pin::pin!(pacer.run());
        for served in [4, 8, 10] {
            poll_fn(|context| Poll::Ready(rounds.as_mut().poll(context).is_pending())).await;
            assert!((0..10).all(|it| pacer.is_served(places[it]) == (it < served)));
        }
        assert!(pacer.admit(Waker::noop(), ROUND_BYTES / 2).is_ok());
        assert!(pacer.admit(Waker::noop(), 1).is_err());
    }
}
