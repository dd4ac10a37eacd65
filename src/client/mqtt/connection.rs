//! One connection to a broker. Sending only queues, and [`MqttConnection::exchange`] moves the bytes.

use std::future::poll_fn;
use std::io::{self, ErrorKind::UnexpectedEof};
use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWrite};
use tokio::time::{Instant, Interval, MissedTickBehavior, timeout, timeout_at};

use super::Dialer;
use super::dialer::Socket;
use super::input::{PacketInput, READ_SIZE};
use crate::mqtt::client::{self, BrokerTerms};
use crate::mqtt::encode::OutgoingPublish;
use crate::mqtt::{self, Ack, AckKind, Connect, Disconnect, Packet, Reason, Version, Violation};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const DISCONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// There is no room for another message while this much is still to be written.
const MAX_QUEUED_BYTES: usize = 256 * 1024;
/// A buffer that a large packet has grown beyond this is given back once it is empty.
pub(super) const MAX_IDLE_CAPACITY: usize = 4 * MAX_QUEUED_BYTES;

/// Why there is no connection, or no longer one.
#[derive(Debug, thiserror::Error)]
pub(crate) enum LinkError {
    #[error("cannot connect: {0}")]
    Unreachable(io::Error),
    /// The socket opened, and no CONNACK came.
    #[error("no answer in {CONNECT_TIMEOUT:?}")]
    Unanswered,
    /// The broker's CONNACK refused. The text explains the reason.
    #[error("it refused the connection: {1}")]
    Refused(Reason, String),
    /// The broker sent DISCONNECT.
    #[error("it closed the connection: {1}")]
    Disconnected(Reason, String),
    /// The socket was closed or failed.
    #[error("lost the connection: {0}")]
    Lost(#[from] io::Error),
    #[error("it stopped answering")]
    Silent,
    #[error("it does not speak MQTT: {0}")]
    Garbled(#[from] Violation),
}

/// A reason code with its reason string, if there is one.
pub(crate) fn explain(reason: Reason, why: Option<&str>) -> String {
    why.map_or_else(|| reason.to_string(), |why| format!("{reason}: {why}"))
}

/// What is still to be written.
pub(crate) struct PacketOutput {
    version: Version,
    bytes: Vec<u8>,
    /// How much of `bytes` the socket has taken.
    written: usize,
    last_packet_id: u16,
}

impl PacketOutput {
    pub(crate) fn queue(&mut self, packet: &Packet<'_>) {
        client::encode(&mut self.bytes, self.version, packet);
    }

    #[inline]
    pub(crate) fn publish(&mut self, publish: &OutgoingPublish<'_>) {
        publish.encode(self.version, &mut self.bytes);
    }

    #[inline]
    pub(crate) fn acknowledge(&mut self, kind: AckKind, packet_id: u16) {
        let reason = Reason::SUCCESS;
        let ack = Ack { packet_id, reason };
        self.queue(&match kind {
            AckKind::PubAck => Packet::PubAck(ack),
            AckKind::PubRec => Packet::PubRec(ack),
            AckKind::PubRel => Packet::PubRel(ack),
            AckKind::PubComp => Packet::PubComp(ack),
        });
    }

    /// Packet ids go up by one, and from 65,535 back to 1.
    #[inline]
    pub(crate) fn next_packet_id(&mut self) -> u16 {
        self.last_packet_id = self.last_packet_id.checked_add(1).unwrap_or(1);
        self.last_packet_id
    }

    #[inline]
    pub(crate) fn has_room(&self) -> bool {
        self.bytes.len() < MAX_QUEUED_BYTES
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }
}

/// What has happened since the last ping.
#[derive(Default)]
struct SignsOfLife {
    has_read: bool,
    /// Whether the socket has taken more after it had been full, so that the broker is reading. On a
    /// slow link a ping may wait behind a large message for longer than the keepalive.
    has_unblocked: bool,
    /// Whether the socket has been full all the time.
    has_stayed_blocked: bool,
}

pub(crate) struct MqttConnection {
    pub input: PacketInput,
    pub output: PacketOutput,
    /// What the broker's CONNACK said.
    pub terms: BrokerTerms,
    socket: Box<dyn Socket>,
    pings: Interval,
    signs: SignsOfLife,
    is_blocked: bool,
    unblocked_at: Instant,
}

impl MqttConnection {
    /// Connects, and waits for the broker to accept. The keepalive must be at least 1.
    pub(crate) async fn open(dialer: &Dialer, connect: &Connect<'_>) -> Result<Self, LinkError> {
        let deadline = Instant::now() + CONNECT_TIMEOUT;
        let socket = timeout_at(deadline, dialer.dial()).await;
        let socket = socket.unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into()));
        let mut connection = Self::new(socket.map_err(LinkError::Unreachable)?, connect.version);
        client::connect(&mut connection.output.bytes, connect);
        let terms = timeout_at(deadline, connection.read_connack()).await;
        connection.terms = terms.map_err(|_| LinkError::Unanswered)??;
        // A broker that asks for no pings gets them anyway, since they find a half-open link.
        let asked = connection.terms.keep_alive.filter(|&seconds| seconds > 0);
        let seconds = connect.keep_alive.min(asked.unwrap_or(u16::MAX));
        connection.pings = every(Duration::from_secs(seconds.into()));
        Ok(connection)
    }

    fn new(socket: Box<dyn Socket>, version: Version) -> Self {
        Self {
            input: PacketInput::new(version),
            output: PacketOutput {
                version,
                bytes: Vec::new(),
                written: 0,
                last_packet_id: 0,
            },
            terms: BrokerTerms::default(),
            socket,
            // No ping is due before the handshake has succeeded or timed out.
            pings: every(2 * CONNECT_TIMEOUT),
            signs: SignsOfLife::default(),
            is_blocked: false,
            unblocked_at: Instant::now(),
        }
    }

    async fn read_connack(&mut self) -> Result<BrokerTerms, LinkError> {
        loop {
            if let Some(frame) = mqtt::frame(&self.input.bytes, READ_SIZE)? {
                let terms = BrokerTerms::decode(frame, self.version());
                self.input.next()?;
                return Ok(terms?);
            }
            self.exchange().await?;
        }
    }

    pub(crate) fn version(&self) -> Version {
        self.output.version
    }

    pub(crate) fn keepalive(&self) -> Duration {
        self.pings.period()
    }

    /// When the socket last took more after it had been full.
    pub(crate) fn unblocked_at(&self) -> Instant {
        self.unblocked_at
    }

    /// Waits until more has been read, or the output has all been written. Cancelling it loses nothing.
    pub(crate) async fn exchange(&mut self) -> Result<(), LinkError> {
        self.input.make_room();
        poll_fn(|cx| {
            loop {
                let was_writing = !self.output.is_empty();
                let written = self.poll_write(cx);
                let has_read = self.poll_read(cx)?.is_ready();
                // A broker's last words say more than the write that failed, so they come first.
                let has_written = !has_read && written?.is_ready() && was_writing;
                if self.pings.poll_tick(cx).is_ready() {
                    self.check_signs_of_life()?;
                    self.ping();
                } else if !has_written && !has_read {
                    return Poll::Pending;
                }
                if has_written || has_read {
                    return Poll::Ready(Ok(()));
                }
            }
        })
        .await
    }

    /// Writes and pings but reads nothing, for a caller that cannot take more yet. It ends only if a
    /// write fails. Cancelling it loses nothing.
    pub(crate) async fn keep_alive(&mut self) -> LinkError {
        poll_fn(|cx| {
            while self.pings.poll_tick(cx).is_ready() {
                self.ping();
            }
            match self.poll_write(cx) {
                Poll::Ready(Err(error)) => Poll::Ready(error.into()),
                Poll::Ready(Ok(())) | Poll::Pending => Poll::Pending,
            }
        })
        .await
    }

    /// Sends DISCONNECT, and waits for the broker to close, by when it has read everything.
    pub(crate) async fn disconnect(mut self) {
        (self.output).queue(&Packet::Disconnect(Disconnect::default()));
        let until_closed = async {
            while self.exchange().await.is_ok() {
                self.input.discard();
            }
        };
        // The work is done, so a broker that lingers is no failure.
        let _ = timeout(DISCONNECT_TIMEOUT, until_closed).await;
    }

    fn check_signs_of_life(&self) -> Result<(), LinkError> {
        let signs = &self.signs;
        if signs.has_stayed_blocked || !(signs.has_read || signs.has_unblocked) {
            return Err(LinkError::Silent);
        }
        Ok(())
    }

    fn ping(&mut self) {
        self.output.queue(&Packet::PingReq);
        self.signs = SignsOfLife {
            has_stayed_blocked: self.is_blocked,
            ..SignsOfLife::default()
        };
    }

    fn poll_read(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let read = ready!(pin!(self.socket.read_buf(&mut self.input.bytes)).poll(cx));
        Poll::Ready(match read {
            Ok(1..) => {
                self.signs.has_read = true;
                Ok(())
            }
            Err(error) if error.kind() != UnexpectedEof => Err(error),
            // Many brokers end TLS without notice, which is no different to us.
            _ => Err(io::Error::new(UnexpectedEof, "the other end closed it")),
        })
    }

    /// Writes all of the output.
    fn poll_write(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while !self.output.is_empty() {
            let (socket, output) = (Pin::new(&mut self.socket), &mut self.output);
            let step = match &output.bytes[output.written..] {
                [] => socket.poll_flush(cx).map_ok(|()| {
                    output.bytes.clear();
                    output.bytes.shrink_to(MAX_IDLE_CAPACITY);
                    output.written = 0;
                }),
                rest => socket.poll_write(cx, rest).map_ok(|n| output.written += n),
            };
            let was_blocked = std::mem::replace(&mut self.is_blocked, step.is_pending());
            ready!(step)?;
            if was_blocked {
                (self.signs.has_unblocked, self.unblocked_at) = (true, Instant::now());
            }
            self.signs.has_stayed_blocked = false;
        }
        Poll::Ready(Ok(()))
    }
}

fn every(period: Duration) -> Interval {
    let mut ticks = tokio::time::interval_at(Instant::now() + period, period);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    ticks
}
