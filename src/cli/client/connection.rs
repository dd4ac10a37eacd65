//! A command's MQTT 5 connection, as a series of events. Sending only queues, and
//! [`ClientConnection::next`] moves the bytes.

use super::connector::Connector;
use super::{Error, Result};
use crate::client::mqtt::{LinkError, MqttConnection, PacketOutput, explain};
use crate::mqtt::client::Incoming;
use crate::mqtt::encode::OutgoingPublish;
use crate::mqtt::{Ack, AckKind, Connect, Packet, Publish, QoS, Reason, Subscribe, Version};

pub(super) enum ClientEvent {
    Subscribed,
    /// A QoS 1 or 2 message has completed its exchange.
    Published,
    /// The broker refused a message or a subscription. The text explains the reason.
    Refused(Reason, String),
    /// A message has arrived. Its acknowledgement goes out at the next wait or disconnect.
    Message(ReceivedMessage),
    /// Everything queued has been written.
    Drained,
}

pub(super) struct ReceivedMessage {
    pub topic: String,
    pub qos: QoS,
    pub retain: bool,
    pub properties: Vec<u8>,
    pub payload: Vec<u8>,
}

pub(super) struct ClientConnection {
    address: String,
    link: MqttConnection,
    /// Acknowledgements of messages that the caller may not have dealt with yet.
    receipts: Vec<(AckKind, u16)>,
    in_flight: u16,
}

impl ClientConnection {
    /// Connects to the broker. A durable connection resumes its session, and leaves it behind.
    pub(super) async fn connect(connector: &Connector, is_durable: bool) -> Result<Self> {
        Self::connect_with_window(connector, is_durable, u16::MAX).await
    }

    /// Connects as a client that takes this many unacknowledged messages.
    pub(super) async fn connect_with_window(
        connector: &Connector,
        is_durable: bool,
        receive_maximum: u16,
    ) -> Result<Self> {
        let connect = Connect {
            receive_maximum,
            clean_start: !is_durable,
            session_expiry: if is_durable { u32::MAX } else { 0 },
            keep_alive: connector.keepalive,
            user_name: connector.user.as_deref(),
            password: connector.password.as_deref().map(str::as_bytes),
            ..Connect::new(Version::V5, &connector.client_id)
        };
        let address = connector.dialer.to_string();
        let link = MqttConnection::open(&connector.dialer, &connect).await;
        Ok(Self {
            link: link.map_err(|error| describe(&address, error))?,
            address,
            receipts: Vec::new(),
            in_flight: 0,
        })
    }

    pub(super) fn subscribe(&mut self, filter: &str, qos: QoS, from: Option<&str>) {
        let subscribe = Subscribe {
            packet_id: self.link.output.next_packet_id(),
            filters: vec![(filter, qos.into())],
            user_properties: from.map(|from| ("replay-from", from)).into_iter().collect(),
            ..Subscribe::default()
        };
        self.link.output.queue(&Packet::Subscribe(subscribe));
    }

    pub(super) fn publish(&mut self, publish: Publish<'_>) -> Result {
        let mut packet = OutgoingPublish {
            topic: publish.topic,
            qos: publish.qos,
            retain: publish.retain,
            expiry: publish.expiry,
            properties: &publish.properties,
            payload: publish.payload,
            ..OutgoingPublish::default()
        };
        let limit = self.link.terms.maximum_packet_size;
        if packet.len(Version::V5) > limit {
            return Err(Error::Failed(format!(
                "the message does not fit the broker's limit of {limit} bytes a packet"
            )));
        }
        if publish.qos != QoS::AtMostOnce {
            packet.packet_id = self.link.output.next_packet_id();
            self.in_flight += 1;
        }
        self.link.output.publish(&packet);
        Ok(())
    }

    /// Whether another message fits the broker's window and our own buffer.
    pub(super) fn has_room(&self) -> bool {
        self.in_flight < self.link.terms.receive_maximum && self.link.output.has_room()
    }

    /// Whether everything is written and acknowledged.
    pub(super) fn is_settled(&self) -> bool {
        self.in_flight == 0 && self.link.output.is_empty()
    }

    /// Waits for the next event. Cancelling the wait loses nothing.
    pub(super) async fn next(&mut self) -> Result<ClientEvent> {
        loop {
            if let Some(event) = self.next_received()? {
                return Ok(event);
            }
            self.send_receipts();
            let was_writing = !self.link.output.is_empty();
            let exchanged = self.link.exchange().await;
            exchanged.map_err(|error| describe(&self.address, error))?;
            if was_writing && self.link.output.is_empty() {
                return Ok(ClientEvent::Drained);
            }
        }
    }

    /// The next event among the bytes that have already arrived.
    pub(super) fn next_received(&mut self) -> Result<Option<ClientEvent>> {
        let MqttConnection { input, output, .. } = &mut self.link;
        while let Some(packet) = input.next().map_err(|it| describe(&self.address, it))? {
            let event = match packet {
                Incoming::Publish { publish, .. } => Some(accept(publish, &mut self.receipts)),
                Incoming::Ack { kind, ack, why } => acknowledged(kind, ack, why, output)
                    .inspect(|_| self.in_flight = self.in_flight.saturating_sub(1)),
                Incoming::SubAck(verdicts) => Some(
                    match verdicts.reasons.iter().find(|reason| reason.is_failure()) {
                        Some(&it) => ClientEvent::Refused(it, explain(it, verdicts.why)),
                        None => ClientEvent::Subscribed,
                    },
                ),
                _ => None,
            };
            if event.is_some() {
                return Ok(event);
            }
        }
        Ok(None)
    }

    /// Runs `work` on another thread, and sends only pings meanwhile. A pager or a person may take
    /// longer than the keepalive. Cancelling it loses nothing.
    pub(super) async fn stay_alive_during<T: Send + 'static>(
        &mut self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> T {
        let mut work = tokio::task::spawn_blocking(work);
        let outcome = tokio::select! {
            outcome = &mut work => outcome,
            // The next exchange meets the same failure, and reports it.
            _ = self.link.keep_alive() => work.await,
        };
        outcome.expect("the work does not panic")
    }

    /// Sends DISCONNECT, and waits for the broker to close, by when it has read everything.
    pub(super) async fn disconnect(mut self) {
        self.send_receipts();
        self.link.disconnect().await;
    }

    /// Leaves the last message unacknowledged, which came at this QoS.
    pub(super) fn withhold_receipt(&mut self, qos: QoS) {
        if qos > QoS::AtMostOnce {
            self.receipts.pop();
        }
    }

    fn send_receipts(&mut self) {
        for (kind, packet_id) in self.receipts.drain(..) {
            self.link.output.acknowledge(kind, packet_id);
        }
    }
}

fn accept(publish: Publish<'_>, receipts: &mut Vec<(AckKind, u16)>) -> ClientEvent {
    match publish.qos {
        QoS::AtMostOnce => {}
        QoS::AtLeastOnce => receipts.push((AckKind::PubAck, publish.packet_id)),
        QoS::ExactlyOnce => receipts.push((AckKind::PubRec, publish.packet_id)),
    }
    ClientEvent::Message(ReceivedMessage {
        topic: publish.topic.to_owned(),
        qos: publish.qos,
        retain: publish.retain,
        properties: publish.properties.into_owned(),
        payload: publish.payload.to_owned(),
    })
}

/// Answers a step of QoS 2, or gives the event for a message whose exchange has ended.
fn acknowledged(
    kind: AckKind,
    ack: Ack,
    why: Option<&str>,
    output: &mut PacketOutput,
) -> Option<ClientEvent> {
    match kind {
        AckKind::PubRel => output.acknowledge(AckKind::PubComp, ack.packet_id),
        _ if ack.reason.is_failure() => {
            return Some(ClientEvent::Refused(ack.reason, explain(ack.reason, why)));
        }
        AckKind::PubRec => output.acknowledge(AckKind::PubRel, ack.packet_id),
        AckKind::PubAck | AckKind::PubComp => return Some(ClientEvent::Published),
    }
    None
}

fn describe(address: &str, error: LinkError) -> Error {
    let ended = |verb, reason, why| {
        let message = format!("{address} {verb} the connection: {why}");
        match reason {
            Reason::SERVER_UNAVAILABLE
            | Reason::SERVER_BUSY
            | Reason::SERVER_SHUTTING_DOWN
            | Reason::KEEP_ALIVE_TIMEOUT => Error::Unreachable(message),
            _ => Error::Failed(message),
        }
    };
    let lost = |why: String| Error::Unreachable(format!("lost the connection to {address}: {why}"));
    match error {
        LinkError::Unreachable(why) => {
            Error::Unreachable(format!("cannot connect to {address}: {why}"))
        }
        LinkError::Unanswered => {
            Error::Unreachable(format!("cannot connect to {address}: {error}"))
        }
        LinkError::Refused(reason, why) => ended("refused", reason, why),
        LinkError::Disconnected(reason, why) => ended("closed", reason, why),
        LinkError::Lost(why) => lost(why.to_string()),
        LinkError::Silent => lost(error.to_string()),
        LinkError::Garbled(why) => Error::Failed(format!("{address} does not speak MQTT 5: {why}")),
    }
}
