//! A plain NATS subject that every node hears. No stream listens to it, so nothing on it is stored.

use async_nats::{Subject, Subscriber};
use bytes::Bytes;
use futures_util::StreamExt;

use super::{Fault, Nats};

impl Nats {
    fn gossip_subject(&self) -> Subject {
        format!("{}.gossip", self.settings.stream).into()
    }

    /// Sends a message, which may be lost.
    pub async fn gossip(&self, message: Vec<u8>) {
        // What the client queued while it was away would be stale when it arrived.
        if self.is_connected() {
            let sent = self.client.publish(self.gossip_subject(), message.into());
            if let Err(error) = sent.await {
                tracing::debug!(cause = ?error.to_string(), "NATS did not take gossip");
            }
        }
    }

    pub async fn listen_to_gossip(&self) -> Result<GossipListener, Fault> {
        let subscriber = self.client.subscribe(self.gossip_subject()).await;
        subscriber.map(GossipListener).map_err(Fault::fatal)
    }
}

pub struct GossipListener(Subscriber);

impl GossipListener {
    /// The next message of any node, this one included.
    pub async fn next(&mut self) -> Result<Bytes, Fault> {
        let message = self.0.next().await.map(|it| it.payload);
        message.ok_or_else(|| Fault::fatal("the NATS client has closed"))
    }
}
