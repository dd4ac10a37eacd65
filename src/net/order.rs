//! Keeps one client's connections in the order in which they were accepted.
//!
//! Handshakes run side by side, so a client's abandoned connection could reach the core after its
//! newer one, and take that over. So a connection that has logged in first waits for the older ones
//! to read what they have been sent, and then for those that turn out to be the same client's.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::hash::{BuildHasher, Hash, RandomState};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Poll, Waker};

use parking_lot::Mutex;

/// How many older connections with no CONNECT yet are asked to look for one. This bounds the work
/// that silent strangers cause.
const LOOK_BACK: usize = 16;

#[derive(Default)]
pub(super) struct AcceptOrder {
    next_serial: AtomicU64,
    hasher: RandomState,
    /// An entry for each MQTT connection that has yet to reach the core, by client and serial. The
    /// client is `None` until its CONNECT has been read.
    handshakes: Mutex<BTreeMap<(Option<u64>, u64), PendingConnect>>,
}

#[derive(Default)]
struct PendingConnect {
    /// The socket was found empty after all connections with a serial below this were accepted.
    read_up_to: u64,
    task: Option<Waker>,
    /// The newer connections that wait for this one.
    followers: Vec<Waker>,
}

/// A connection's place in the order. Dropping it lets newer ones pass.
pub(super) struct AcceptPosition {
    order: Arc<AcceptOrder>,
    client: Option<u64>,
    serial: u64,
}

impl AcceptOrder {
    pub(super) fn join(self: &Arc<Self>) -> AcceptPosition {
        let mut handshakes = self.handshakes.lock();
        let serial = self.next_serial.fetch_add(1, Ordering::SeqCst);
        handshakes.insert((None, serial), PendingConnect::default());
        AcceptPosition {
            order: Arc::clone(self),
            client: None,
            serial,
        }
    }
}

impl AcceptPosition {
    /// Runs a step of the handshake that is pending only when it waits for the client.
    pub(super) async fn read<F: Future>(&self, mut step: Pin<&mut F>) -> F::Output {
        poll_fn(|context| {
            let accepted = self.order.next_serial.load(Ordering::SeqCst);
            let polled = step.as_mut().poll(context);
            if polled.is_pending()
                && let Some(own) = self.order.handshakes.lock().get_mut(&(None, self.serial))
            {
                own.read_up_to = accepted;
                own.task = Some(context.waker().clone());
                own.followers.drain(..).for_each(Waker::wake);
            }
            polled
        })
        .await
    }

    /// Names the client. Include its credentials, or a guesser could keep the real client waiting.
    pub(super) fn name(&mut self, client: impl Hash) {
        let client = Some(self.order.hasher.hash_one(client));
        let mut handshakes = self.order.handshakes.lock();
        let unnamed = handshakes.remove(&(self.client, self.serial));
        handshakes.insert((client, self.serial), PendingConnect::default());
        drop(handshakes);
        self.client = client;
        wake_followers(unnamed);
    }

    /// Waits for older connections, but never for their bytes or for another client's login.
    pub(super) async fn wait_for_older(&self) {
        poll_fn(|context| {
            let mut handshakes = self.order.handshakes.lock();
            let unnamed = handshakes.range_mut(..(None, self.serial)).rev();
            let mut awaited = None;
            for (&key, older) in unnamed.take(LOOK_BACK) {
                if older.read_up_to <= self.serial {
                    older.task.take().into_iter().for_each(Waker::wake);
                    awaited = Some(key);
                }
            }
            let own = (self.client, 0)..(self.client, self.serial);
            let awaited = awaited.or_else(|| Some(*handshakes.range(own).next_back()?.0));
            let Some(older) = awaited.and_then(|key| handshakes.get_mut(&key)) else {
                return Poll::Ready(());
            };
            older.followers.push(context.waker().clone());
            Poll::Pending
        })
        .await;
    }
}

impl Drop for AcceptPosition {
    fn drop(&mut self) {
        let own = (self.order.handshakes.lock()).remove(&(self.client, self.serial));
        wake_followers(own);
    }
}

fn wake_followers(handshake: Option<PendingConnect>) {
    (handshake.into_iter().flat_map(|it| it.followers)).for_each(Waker::wake);
}

#[cfg(test)]
mod tests {
    use std::future::pending;
    use std::pin::pin;

    use futures_util::FutureExt;

    use super::*;

    fn may_pass(position: &AcceptPosition) -> bool {
        position.wait_for_older().now_or_never().is_some()
    }

    fn find_nothing(position: &AcceptPosition) {
        position.read(pin!(pending::<()>())).now_or_never();
    }

    #[test]
    fn a_silent_connection_is_passed_once_it_has_looked_again() {
        let order = Arc::<AcceptOrder>::default();
        let silent = order.join();
        find_nothing(&silent);
        let mut newer = order.join();
        newer.name("a");
        assert!(!may_pass(&newer));
        find_nothing(&silent);
        assert!(may_pass(&newer));
    }

    #[test]
    fn only_the_same_client_waits_for_a_login() {
        let order = Arc::<AcceptOrder>::default();
        let [older, other, newer] = ["a", "b", "a"].map(|client| {
            let mut position = order.join();
            position.name(client);
            position
        });
        assert!(may_pass(&older) && may_pass(&other) && !may_pass(&newer));
        drop(older);
        assert!(may_pass(&newer));
        drop((other, newer));
        assert!(order.handshakes.lock().is_empty());
    }
}
