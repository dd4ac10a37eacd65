//! What follows the login: opening a link with another Caddis, or subscribing at any other broker.

use serde::Serialize;
use tokio::time::timeout;

use super::dialect::Negotiation;
use super::session::MqttSession;
use super::window::SendWindow;
use crate::bridge::PeerMemory;
use crate::client::mqtt::{LinkError, explain};
use crate::config::{BridgeRule, MqttConfig};
use crate::mqtt::bridge::{OPEN_TOPIC, OPENED_TOPIC, Opened, STORED_TOPIC};
use crate::mqtt::client::Incoming;
use crate::mqtt::encode::OutgoingPublish;
use crate::mqtt::{AckKind, Packet, QoS, Reason, RetainHandling, Version};
use crate::mqtt::{Subscribe, SubscribeOptions};

/// AWS IoT Core takes no more in one SUBSCRIBE.
const FILTERS_IN_A_PACKET: usize = 8;

#[derive(Debug, thiserror::Error)]
pub(super) enum HandshakeError {
    #[error(transparent)]
    Link(#[from] LinkError),
    #[error("it refused the bridge: {0}")]
    Bridge(String),
    #[error("it refused the subscription to {0:?}: {1}")]
    Subscription(String, String),
    #[error("it let us in, and then did not answer")]
    Unanswered,
}

impl MqttSession {
    /// Asks for what the `in` rules want, and learns what the peer remembers.
    pub(super) async fn shake_hands(
        &mut self,
        config: &MqttConfig,
        peer: &mut Negotiation,
    ) -> Result<PeerMemory, HandshakeError> {
        let patience = self.patience();
        let handshake = async {
            if self.caddis.is_some() {
                return self.open_link(config).await;
            }
            // Subscribing again is harmless in MQTT 5. Before it, every retained message comes again.
            if !peer.is_subscribed || self.connection.version() == Version::V5 {
                self.subscribe(&config.inward).await?;
                peer.is_subscribed = true;
            }
            Ok(PeerMemory::Nothing)
        };
        let memory = timeout(patience, handshake).await;
        memory.map_err(|_| HandshakeError::Unanswered)?
    }

    async fn open_link(&mut self, config: &MqttConfig) -> Result<PeerMemory, HandshakeError> {
        self.send_json(OPEN_TOPIC, QoS::AtLeastOnce, &self.inbound.inbox.open());
        let mut opened: Option<Opened> = None;
        let answer = self.await_answer(|packet| match packet {
            Incoming::Publish { publish, .. } if publish.topic == OPENED_TOPIC => {
                opened = serde_json::from_slice(publish.payload).ok();
                Awaited::Partial
            }
            Incoming::Ack { kind, ack, why } if *kind == AckKind::PubAck => {
                Awaited::Whole(ack.reason.is_failure().then(|| explain(ack.reason, *why)))
            }
            _ => Awaited::Unrelated,
        });
        if let Some(refusal) = answer.await? {
            return Err(HandshakeError::Bridge(refusal));
        }
        let opened = opened.ok_or(HandshakeError::Unanswered)?;
        let window = config.max_inflight.unwrap_or(u16::MAX).min(opened.window);
        self.window = SendWindow::new(window.max(1));
        let stored = self.inbound.inbox.opened(&opened);
        if !config.inward.is_empty() {
            self.send_json(STORED_TOPIC, QoS::AtMostOnce, &stored);
        }
        Ok(PeerMemory::Bookmark(opened.bookmark))
    }

    async fn subscribe(&mut self, rules: &[BridgeRule]) -> Result<(), HandshakeError> {
        let options = |rule: &BridgeRule| SubscribeOptions {
            qos: rule.qos,
            no_local: true,
            retain_as_published: true,
            retain_handling: RetainHandling::IfNew,
        };
        for rules in rules.chunks(FILTERS_IN_A_PACKET) {
            let filters = rules.iter().map(|it| (&*it.source_filter, options(it)));
            let subscribe = Subscribe {
                packet_id: self.connection.output.next_packet_id(),
                filters: filters.collect(),
                ..Subscribe::default()
            };
            self.connection.output.queue(&Packet::Subscribe(subscribe));
            let answer = self.await_answer(|packet| {
                let Incoming::SubAck(verdicts) = packet else {
                    return Awaited::Unrelated;
                };
                let mut reasons = rules.iter().zip(&verdicts.reasons);
                let refused = reasons.find(|(_, reason)| Reason::is_failure(**reason));
                Awaited::Whole(refused.map(|(rule, &reason)| {
                    let why = explain(reason, verdicts.why);
                    HandshakeError::Subscription(rule.source_filter.clone(), why)
                }))
            });
            answer.await?.map_or(Ok(()), Err)?;
        }
        Ok(())
    }

    /// Reads until `judge` has its answer. The messages that the session was owed may come first.
    async fn await_answer<T>(
        &mut self,
        mut judge: impl FnMut(&Incoming<'_>) -> Awaited<T>,
    ) -> Result<T, LinkError> {
        loop {
            while self.inbound.may_take(true)
                && let Some(packet) = self.connection.input.next()?
            {
                match judge(&packet) {
                    Awaited::Whole(answer) => return Ok(answer),
                    Awaited::Partial => {}
                    Awaited::Unrelated => self.inbound.take(packet, &mut self.connection.output)?,
                }
            }
            self.exchange(true).await?;
        }
    }

    pub(super) fn send_json(&mut self, topic: &str, qos: QoS, payload: &impl Serialize) {
        let output = &mut self.connection.output;
        let packet = OutgoingPublish {
            topic,
            qos,
            packet_id: output.next_packet_id(),
            payload: &serde_json::to_vec(payload).expect("the protocol's types are JSON"),
            ..OutgoingPublish::default()
        };
        output.publish(&packet);
    }
}

/// What a packet is to one who waits for an answer.
enum Awaited<T> {
    Unrelated,
    Partial,
    Whole(T),
}
