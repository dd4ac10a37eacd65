//! One connection to a peer: a window of messages on their way out, and those on their way in.

use std::collections::VecDeque;
use std::io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
use std::time::Duration;

use tokio::time::{Instant, sleep_until};

use super::window::{SendWindow, blames_the_message};
use crate::bridge::{BridgeLink, Inbox, LinkFault, Parcel, Verdict};
use crate::client::mqtt::{Dialer, LinkError, MqttConnection, PacketOutput};
use crate::config::MqttConfig;
use crate::mqtt::bridge::{self, BrokerId, STORED_TOPIC, Stored};
use crate::mqtt::client::Incoming;
use crate::mqtt::encode::OutgoingPublish;
use crate::mqtt::{AckKind, QoS, Reason, Version, Violation, properties};

/// The window for a peer that cannot state its own, before MQTT 5. AWS IoT Core takes no more.
const UNSTATED_WINDOW: u16 = 100;
/// However short the keepalive, a peer has this long to acknowledge, since it may wait for a disk.
const LEAST_PATIENCE: Duration = Duration::from_secs(5);
const SKIPPED: &str = "reconnecting, to fetch again the messages that there was no room for";

pub(super) struct MqttSession {
    pub connection: MqttConnection,
    pub inbound: InboundMessages,
    pub window: SendWindow,
    /// This broker's id, if the peer is Caddis.
    pub caddis: Option<BrokerId>,
    qos: QoS,
    may_retain: bool,
    /// Whether a message in the window was not sent to a peer that takes them in sequence only.
    has_hole: bool,
    /// Since when the oldest message in the window has been the oldest.
    waiting_since: Instant,
}

/// The peer's messages, each acknowledged only once it is on our disk.
pub(super) struct InboundMessages {
    pub inbox: Inbox,
    /// How many messages have been put in the inbox, and how many of those it has stored.
    pushed: u64,
    stored: u64,
    /// The acknowledgements to come, each with the count of stored messages at which it is due.
    /// The inbox's room bounds them.
    receipts: VecDeque<(u64, AckKind, u16)>,
    /// Whether packets that have been read may be waiting for room in the inbox.
    is_paused: bool,
}

impl InboundMessages {
    /// It must be asked before each packet is taken.
    #[inline]
    pub(super) fn may_take(&mut self, awaits_answer: bool) -> bool {
        self.is_paused = !self.inbox.may_read(awaits_answer);
        !self.is_paused
    }

    #[inline]
    pub(super) fn take(
        &mut self,
        packet: Incoming<'_>,
        output: &mut PacketOutput,
    ) -> Result<(), Violation> {
        match packet {
            Incoming::Publish { publish, .. } if publish.alias.is_some() => {
                let cause = "it used a topic alias, and none is allowed";
                return Err(Violation::new(Reason::TOPIC_ALIAS_INVALID, cause));
            }
            Incoming::Publish { publish, .. } => {
                if !self.inbox.push(&publish) {
                    return Ok(());
                }
                self.pushed += 1;
                let kind = match publish.qos {
                    QoS::AtMostOnce => return Ok(()),
                    QoS::AtLeastOnce => AckKind::PubAck,
                    // A session that Mosquitto's bridge left behind may have subscriptions at QoS 2.
                    QoS::ExactlyOnce => AckKind::PubRec,
                };
                (self.receipts).push_back((self.pushed, kind, publish.packet_id));
            }
            Incoming::Ack {
                kind: AckKind::PubRel,
                ack,
                ..
            } => {
                output.acknowledge(AckKind::PubComp, ack.packet_id);
            }
            _ => {}
        }
        Ok(())
    }

    fn acknowledge(&mut self, count: usize, output: &mut PacketOutput) {
        self.stored += count as u64;
        while let Some((_, kind, id)) = self.receipts.pop_front_if(|it| it.0 <= self.stored) {
            output.acknowledge(kind, id);
        }
    }
}

impl MqttSession {
    pub(super) fn new(
        mut connection: MqttConnection,
        config: &MqttConfig,
        link: &BridgeLink,
    ) -> Self {
        // The inbox keeps only the topic of such a message, for its dead letter.
        connection.input.cut_messages_over(link.max_packet_size());
        let terms = &connection.terms;
        let versions = properties::user_property(&terms.properties, bridge::VERSIONS);
        let caddis = (versions.is_some_and(bridge::is_spoken)).then(|| link.broker());
        let window = config.max_inflight.unwrap_or(match connection.version() {
            Version::V5 => u16::MAX,
            Version::V311 | Version::V31 => UNSTATED_WINDOW,
        });
        Self {
            window: SendWindow::new(window.min(terms.receive_maximum)),
            qos: match caddis {
                Some(_) => QoS::AtLeastOnce,
                None => config.max_qos.min(terms.maximum_qos),
            },
            may_retain: config.retain && terms.is_retain_available,
            inbound: InboundMessages {
                inbox: link.inbox(),
                pushed: 0,
                stored: 0,
                receipts: VecDeque::new(),
                is_paused: false,
            },
            connection,
            caddis,
            has_hole: false,
            waiting_since: Instant::now(),
        }
    }

    /// How long the peer has to answer.
    pub(super) fn patience(&self) -> Duration {
        LEAST_PATIENCE.max(2 * self.connection.keepalive())
    }

    /// Carries messages both ways until the connection fails.
    pub(super) async fn carry(mut self, link: &mut BridgeLink, peer: &Dialer) -> LinkFault {
        let error = loop {
            let received = self.receive();
            self.settle(link);
            if let Err(error) = received {
                break error;
            }
            // Both sides' acknowledgements cross first, so that nothing is repeated.
            let must_reconnect = self.inbound.inbox.must_reconnect();
            if must_reconnect && self.window.len() == 0 {
                self.connection.disconnect().await;
                return LinkFault::new(format!("{peer}: {SKIPPED}"));
            }
            let (room, output) = (self.window.room(), &self.connection.output);
            let may_send = room > 0 && output.has_room() && !self.has_hole && !must_reconnect;
            // While there is output, it is the keepalive that notices a stall.
            let is_waiting = self.window.len() > 0 && output.is_empty();
            let was_idle = self.window.len() == 0;
            let patience = self.patience();
            // A large message on a slow link takes its time, which is not the peer's.
            let deadline = self.waiting_since.max(self.connection.unblocked_at()) + patience;
            tokio::select! {
                exchanged = self.exchange(!was_idle) => if let Err(error) = exchanged {
                    break error;
                },
                parcel = link.next(room), if may_send => self.send(&parcel),
                () = sleep_until(deadline), if is_waiting => {
                    return LinkFault::new(format!("{peer}: no acknowledgement in {patience:?}"));
                }
            }
            if was_idle {
                self.waiting_since = Instant::now();
            }
        };
        self.judge(&error, link, format!("{peer}: {error}"))
    }

    /// Moves bytes, or acknowledges what has reached our disk. Cancelling it loses nothing.
    pub(super) async fn exchange(&mut self, awaits_answer: bool) -> Result<(), LinkError> {
        let (connection, inbox) = (&mut self.connection, &self.inbound.inbox);
        let moving = async {
            if !self.inbound.is_paused {
                return connection.exchange().await;
            }
            tokio::select! {
                biased;
                error = connection.keep_alive() => Err(error),
                () = inbox.readable(awaits_answer) => Ok(()),
            }
        };
        let stored = tokio::select! {
            moved = moving => return moved,
            stored = inbox.stored() => stored,
        };
        (self.inbound).acknowledge(stored.count, &mut self.connection.output);
        if let bookmark @ Some(_) = stored.bookmark {
            self.send_json(STORED_TOPIC, QoS::AtMostOnce, &Stored { bookmark });
        }
        Ok(())
    }

    fn receive(&mut self) -> Result<(), LinkError> {
        while self.inbound.may_take(self.window.len() > 0)
            && let Some(packet) = self.connection.input.next()?
        {
            match packet {
                Incoming::Ack {
                    kind: AckKind::PubAck,
                    ack,
                    why,
                } => {
                    self.window.acknowledge(ack.packet_id, ack.reason, why);
                }
                other => self.inbound.take(other, &mut self.connection.output)?,
            }
        }
        Ok(())
    }

    fn settle(&mut self, link: &mut BridgeLink) {
        if self.qos == QoS::AtMostOnce && self.connection.output.is_empty() {
            self.window.accept_all();
        }
        while let Some((count, verdict)) = self.window.take_settled() {
            link.settle(count, verdict);
            self.waiting_since = Instant::now();
        }
        self.has_hole &= self.window.len() > 0;
    }

    fn send(&mut self, parcel: &Parcel) {
        let version = self.connection.version();
        let limit = self.connection.terms.maximum_packet_size;
        let mut properties = Vec::new();
        for message in parcel.iter() {
            if self.has_hole {
                let why = "an earlier message could not be sent";
                self.window.push(Some(Verdict::Busy(why.to_owned())));
                continue;
            }
            properties.clear();
            if version == Version::V5 {
                message.put_properties(self.caddis, &mut properties);
            }
            let mut packet = OutgoingPublish {
                topic: &message.topic,
                qos: self.qos,
                retain: message.retain && self.may_retain,
                expiry: message.expiry,
                properties: &properties,
                payload: message.payload,
                ..OutgoingPublish::default()
            };
            let len = packet.len(version);
            if len > limit {
                let why = format!("it takes {len} bytes, and the peer's limit is {limit}");
                self.window.push(Some(Verdict::Refused(why)));
                self.has_hole = self.caddis.is_some();
                continue;
            }
            packet.packet_id = self.window.push(None);
            self.connection.output.publish(&packet);
        }
    }

    /// Decides whether a message in flight may be what ended the connection.
    fn judge(&self, error: &LinkError, link: &mut BridgeLink, why: String) -> LinkFault {
        // At QoS 0 the culprit has left the window long before the peer reacts.
        if self.qos == QoS::AtMostOnce {
            return LinkFault::new(why);
        }
        match *error {
            LinkError::Disconnected(reason, _) if blames_the_message(reason) => {
                if self.window.len() > 0 {
                    link.settle(self.window.len(), Verdict::Refused(why.clone()));
                }
                LinkFault::new(why)
            }
            LinkError::Disconnected(
                Reason::UNSPECIFIED_ERROR
                | Reason::MALFORMED_PACKET
                | Reason::PROTOCOL_ERROR
                | Reason::IMPLEMENTATION_SPECIFIC_ERROR
                | Reason::NOT_AUTHORIZED
                | Reason::RETAIN_NOT_SUPPORTED,
                _,
            ) => LinkFault::hung_up(why),
            LinkError::Lost(ref error)
                if matches!(error.kind(), UnexpectedEof | ConnectionReset | BrokenPipe) =>
            {
                LinkFault::hung_up(why)
            }
            _ => LinkFault::new(why),
        }
    }
}
