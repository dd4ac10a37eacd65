//! Carrying gossip between the core and the other nodes.

use std::convert::Infallible;

use super::Runtime;
use crate::cluster::{Fault, Nats};

impl Runtime {
    pub(super) async fn carry_gossip(&self, nats: &Nats) -> Result<Infallible, Fault> {
        let mut listener = nats.listen_to_gossip().await?;
        loop {
            tokio::select! {
                message = listener.next() => {
                    let message = message?;
                    self.lock().core.hear_gossip(&message);
                }
                () = self.0.wake_gossip.notified() => {
                    // Letting go of the lock notifies again while there is more.
                    let message = self.lock().core.next_gossip();
                    if let Some(message) = message {
                        nats.gossip(message).await;
                    }
                }
            }
            // The stream's entries are applied by the same task.
            tokio::task::yield_now().await;
        }
    }
}
