//! One MQTT 5 connection to a broker. Sending only queues; [`ClientConnection::next`] moves the bytes.

use std::fmt::Display;
use std::io;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt, ReadHalf, WriteHalf};
use tokio::time::{Instant, Interval, MissedTickBehavior, timeout};

use super::connector::{Address, Connector, Socket};
use super::{Error, Result};
use crate::mqtt::client::{self, Incoming};
use crate::mqtt::{
    self, Ack, AckKind, Connect, Disconnect, Packet, Publish, QoS, Reason, Subscribe, Version,
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const DISCONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const READ_SIZE: usize = 64 * 1024;
/// Publishing pauses while this much is still to be written.
const MAX_QUEUED_BYTES: usize = 256 * 1024;

pub(super) enum ClientEvent {
    Accepted,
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
    address: Address,
    reader: ReadHalf<Box<dyn Socket>>,
    writer: WriteHalf<Box<dyn Socket>>,
    input: Vec<u8>,
    /// How much of `input` has been handled.
    consumed: usize,
    output: Vec<u8>,
    /// How much of `output` the socket has taken.
    written: usize,
    /// Acknowledgements of messages that the caller may not have dealt with yet.
    receipts: Vec<u8>,
    pings: Interval,
    is_awaiting_sign_of_life: bool,
    last_packet_id: u16,
    in_flight: u16,
    receive_maximum: u16,
    maximum_packet_size: usize,
}

impl ClientConnection {
    /// Connects to the broker. A durable connection resumes its session, and leaves it behind.
    pub(super) async fn connect(connector: &Connector, is_durable: bool) -> Result<Self> {
        let unreachable = |why: &dyn Display| {
            Error::Unreachable(format!("cannot connect to {}: {why}", connector.address))
        };
        let handshake = async {
            let socket = connector
                .connect()
                .await
                .map_err(|error| unreachable(&error))?;
            let mut connection = Self::new(socket, connector);
            let connect = Connect {
                clean_start: !is_durable,
                session_expiry: if is_durable { u32::MAX } else { 0 },
                keep_alive: connector.keepalive,
                user_name: connector.user.as_deref(),
                password: connector.password.as_deref().map(str::as_bytes),
                ..Connect::new(Version::V5, &connector.client_id)
            };
            client::connect(&mut connection.output, &connect);
            while !matches!(connection.next().await?, ClientEvent::Accepted) {}
            Ok(connection)
        };
        let outcome = timeout(CONNECT_TIMEOUT, handshake).await;
        outcome.map_err(|_| unreachable(&format_args!("no answer in {CONNECT_TIMEOUT:?}")))?
    }

    fn new(socket: Box<dyn Socket>, connector: &Connector) -> Self {
        let (reader, writer) = tokio::io::split(socket);
        let period = Duration::from_secs(connector.keepalive.into());
        let mut pings = tokio::time::interval_at(Instant::now() + period, period);
        pings.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Self {
            address: connector.address.clone(),
            reader,
            writer,
            input: Vec::new(),
            consumed: 0,
            output: Vec::new(),
            written: 0,
            receipts: Vec::new(),
            pings,
            is_awaiting_sign_of_life: false,
            last_packet_id: 0,
            in_flight: 0,
            receive_maximum: u16::MAX,
            maximum_packet_size: mqtt::MAX_PACKET_SIZE,
        }
    }

    pub(super) fn subscribe(&mut self, filter: &str, qos: QoS, from: Option<&str>) {
        let subscribe = Subscribe {
            packet_id: self.next_packet_id(),
            filters: vec![(filter, qos.into())],
            user_properties: from.map(|from| ("replay-from", from)).into_iter().collect(),
            ..Subscribe::default()
        };
        self.queue(&Packet::Subscribe(subscribe));
    }

    pub(super) fn publish(&mut self, mut publish: Publish<'_>) -> Result {
        let limit = self.maximum_packet_size;
        let too_large = || {
            Error::Failed(format!(
                "the message does not fit the broker's limit of {limit} bytes a packet"
            ))
        };
        if publish.payload.len() + publish.topic.len() > limit {
            return Err(too_large());
        }
        if publish.qos != QoS::AtMostOnce {
            publish.packet_id = self.next_packet_id();
            self.in_flight += 1;
        }
        let start = self.output.len();
        self.queue(&Packet::Publish(publish));
        if self.output.len() - start > limit {
            return Err(too_large());
        }
        Ok(())
    }

    /// Whether another message fits the broker's window and our own buffer.
    pub(super) fn has_room(&self) -> bool {
        self.in_flight < self.receive_maximum && self.output.len() < MAX_QUEUED_BYTES
    }

    /// Whether everything is written and acknowledged.
    pub(super) fn is_settled(&self) -> bool {
        self.in_flight == 0 && self.output.is_empty()
    }

    /// Waits for the next event. Cancelling the wait loses nothing.
    pub(super) async fn next(&mut self) -> Result<ClientEvent> {
        loop {
            if let Some(event) = self.next_received()? {
                return Ok(event);
            }
            self.output.append(&mut self.receipts);
            let was_writing = !self.output.is_empty();
            if let Err(error) = self.exchange().await {
                return Err(Error::Unreachable(format!(
                    "lost the connection to {}: {error}",
                    self.address
                )));
            }
            if was_writing && self.output.is_empty() {
                return Ok(ClientEvent::Drained);
            }
        }
    }

    /// The next event among the bytes that have already arrived.
    pub(super) fn next_received(&mut self) -> Result<Option<ClientEvent>> {
        let input = std::mem::take(&mut self.input);
        let event = self.decode(&input);
        self.input = input;
        event
    }

    /// Runs `work` on another thread, and sends only pings meanwhile. A pager or a person may take
    /// longer than the keepalive. Cancelling it loses nothing.
    pub(super) async fn stay_alive_during<T: Send + 'static>(
        &mut self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> T {
        let pinging = async {
            loop {
                self.pings.tick().await;
                self.queue(&Packet::PingReq);
                // The next exchange meets the same failure, and reports it.
                let _ = flush(&mut self.writer, &mut self.output, &mut self.written).await;
            }
        };
        tokio::select! {
            outcome = tokio::task::spawn_blocking(work) => outcome.expect("the work does not panic"),
            never = pinging => never,
        }
    }

    /// Sends DISCONNECT, and waits for the broker to close, by when it has read everything.
    pub(super) async fn disconnect(mut self) {
        self.output.append(&mut self.receipts);
        self.queue(&Packet::Disconnect(Disconnect::default()));
        let until_closed = async {
            while self.exchange().await.is_ok() {
                self.consumed = self.input.len();
            }
        };
        // The work is done, so a broker that lingers is no failure.
        let _ = timeout(DISCONNECT_TIMEOUT, until_closed).await;
    }

    fn decode(&mut self, input: &[u8]) -> Result<Option<ClientEvent>> {
        let garbled = |address: &Address, why| {
            Error::Failed(format!("{address} does not speak MQTT 5: {why}"))
        };
        while let Some(frame) = mqtt::frame(&input[self.consumed..], mqtt::MAX_PACKET_SIZE)
            .map_err(|why| garbled(&self.address, why))?
        {
            self.consumed += frame.len();
            let packet =
                Incoming::decode(frame, Version::V5).map_err(|why| garbled(&self.address, why))?;
            if let Some(event) = self.handle(packet)? {
                return Ok(Some(event));
            }
        }
        Ok(None)
    }

    fn handle(&mut self, packet: Incoming<'_>) -> Result<Option<ClientEvent>> {
        Ok(match packet {
            Incoming::Accepted(limits) => {
                self.receive_maximum = limits.receive_maximum;
                self.maximum_packet_size =
                    mqtt::MAX_PACKET_SIZE.min(limits.maximum_packet_size as usize);
                Some(ClientEvent::Accepted)
            }
            Incoming::Refused { reason, why } => return Err(self.ended("refused", reason, why)),
            Incoming::Disconnect { reason, why } => return Err(self.ended("closed", reason, why)),
            Incoming::Publish { publish, .. } => Some(ClientEvent::Message(self.accept(publish))),
            Incoming::Ack { kind, ack, why } => self.acknowledged(kind, ack, why),
            Incoming::SubAck(verdicts) => Some(
                match verdicts.reasons.iter().find(|reason| reason.is_failure()) {
                    Some(&reason) => ClientEvent::Refused(reason, explain(reason, verdicts.why)),
                    None => ClientEvent::Subscribed,
                },
            ),
            Incoming::UnsubAck(_) | Incoming::PingResp => None,
        })
    }

    fn accept(&mut self, publish: Publish<'_>) -> ReceivedMessage {
        let ack = success(publish.packet_id);
        let mut hold = |packet| client::encode(&mut self.receipts, Version::V5, &packet);
        match publish.qos {
            QoS::AtMostOnce => {}
            QoS::AtLeastOnce => hold(Packet::PubAck(ack)),
            QoS::ExactlyOnce => hold(Packet::PubRec(ack)),
        }
        ReceivedMessage {
            topic: publish.topic.to_owned(),
            qos: publish.qos,
            retain: publish.retain,
            properties: publish.properties.into_owned(),
            payload: publish.payload.to_owned(),
        }
    }

    fn acknowledged(&mut self, kind: AckKind, ack: Ack, why: Option<&str>) -> Option<ClientEvent> {
        match kind {
            AckKind::PubRel => self.queue(&Packet::PubComp(success(ack.packet_id))),
            AckKind::PubRec if !ack.reason.is_failure() => {
                self.queue(&Packet::PubRel(success(ack.packet_id)))
            }
            AckKind::PubAck | AckKind::PubRec | AckKind::PubComp => {
                self.in_flight = self.in_flight.saturating_sub(1);
                return Some(if ack.reason.is_failure() {
                    ClientEvent::Refused(ack.reason, explain(ack.reason, why))
                } else {
                    ClientEvent::Published
                });
            }
        }
        None
    }

    fn ended(&self, verb: &str, reason: Reason, why: Option<&str>) -> Error {
        let message = format!(
            "{} {verb} the connection: {}",
            self.address,
            explain(reason, why)
        );
        match reason {
            Reason::SERVER_UNAVAILABLE
            | Reason::SERVER_BUSY
            | Reason::SERVER_SHUTTING_DOWN
            | Reason::KEEP_ALIVE_TIMEOUT => Error::Unreachable(message),
            _ => Error::Failed(message),
        }
    }

    /// Makes one step of progress: a read, a write or a ping.
    async fn exchange(&mut self) -> io::Result<()> {
        self.input.drain(..std::mem::take(&mut self.consumed));
        self.input.reserve(READ_SIZE);
        let is_writing = !self.output.is_empty();
        tokio::select! {
            result = flush(&mut self.writer, &mut self.output, &mut self.written), if is_writing => result?,
            count = self.reader.read_buf(&mut self.input) => {
                if count? == 0 {
                    return Err(io::Error::other("the other end closed it"));
                }
                self.is_awaiting_sign_of_life = false;
            }
            _ = self.pings.tick() => {
                if std::mem::replace(&mut self.is_awaiting_sign_of_life, true) {
                    return Err(io::Error::other("it stopped answering"));
                }
                self.queue(&Packet::PingReq);
            }
        }
        Ok(())
    }

    fn queue(&mut self, packet: &Packet<'_>) {
        client::encode(&mut self.output, Version::V5, packet);
    }

    fn next_packet_id(&mut self) -> u16 {
        self.last_packet_id = self.last_packet_id.checked_add(1).unwrap_or(1);
        self.last_packet_id
    }
}

async fn flush(
    writer: &mut WriteHalf<Box<dyn Socket>>,
    output: &mut Vec<u8>,
    written: &mut usize,
) -> io::Result<()> {
    while *written < output.len() {
        *written += writer.write(&output[*written..]).await?;
    }
    writer.flush().await?;
    output.clear();
    *written = 0;
    Ok(())
}

fn success(packet_id: u16) -> Ack {
    Ack {
        packet_id,
        reason: Reason::SUCCESS,
    }
}

fn explain(reason: Reason, why: Option<&str>) -> String {
    why.map_or_else(|| reason.to_string(), |why| format!("{reason}: {why}"))
}
