//! A queue of logins for something scarce, in which addresses take turns.

use std::net::IpAddr;
use std::sync::Arc;

use dashmap::DashMap;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::LoginError;

pub(super) struct LoginQueue {
    /// One permit for each login that may be served at once.
    pub permits: Arc<Semaphore>,
    /// A queue for each address with a login waiting, ahead of the common queue. So a flood from
    /// one address delays the others by a few logins at most.
    pub by_address: DashMap<IpAddr, Arc<Semaphore>>,
    concurrency: usize,
}

impl LoginQueue {
    pub(super) fn new(concurrency: usize) -> Self {
        Self {
            permits: Arc::new(Semaphore::new(concurrency)),
            by_address: DashMap::new(),
            concurrency,
        }
    }

    /// Runs `work` in its turn, apart from the threads that do I/O.
    pub(super) async fn run_on_thread<T: Send + 'static>(
        &self,
        from: IpAddr,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, LoginError> {
        // The thread holds the permit, because its work goes on after the client has given up.
        let running = self.run(from, |permit| {
            tokio::task::spawn_blocking(|| (work(), permit).0)
        });
        (running.await).or(Err(LoginError::Unavailable("the login was cut short")))
    }

    /// Runs `serve` in its turn, with a permit to hold for as long as its work goes on.
    pub(super) async fn run<F: Future>(
        &self,
        from: IpAddr,
        serve: impl FnOnce(OwnedSemaphorePermit) -> F,
    ) -> F::Output {
        // This is dropped after `queue`, whose hold would keep the address's queue in the map.
        let _removal = QueueRemoval(self, from);
        let new_queue = || Arc::new(Semaphore::new(self.concurrency));
        let queue = Arc::clone(&self.by_address.entry(from).or_insert_with(new_queue));
        let _turn = queue.acquire().await;
        let permit = Arc::clone(&self.permits).acquire_owned().await;
        serve(permit.expect("it is never closed")).await
    }
}

/// Removes an address's queue with its last login.
struct QueueRemoval<'a>(&'a LoginQueue, IpAddr);

impl Drop for QueueRemoval<'_> {
    fn drop(&mut self) {
        (self.0.by_address).remove_if(&self.1, |_, queue| Arc::strong_count(queue) == 1);
    }
}
