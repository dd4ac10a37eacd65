//! Sending one message to one subscriber, and taking its acknowledgements.

use std::fmt::Write;

use super::output::Lane;
use super::sharing::Backing;
use super::{ConnectionKey, Delivery};
use crate::broker::memory::SMALL_BYTES;
use crate::broker::state::{
    DeliveryOptions, DropCause, InFlight, Source, Via, View, is_store_topic,
};
use crate::log::{Message, Ticket};
use crate::mqtt::encode::{self, OutgoingPublish};
use crate::mqtt::position::format_time;
use crate::mqtt::properties::put_user_property;
use crate::mqtt::{Ack, AckKind, QoS, Reason, Version, Violation};

/// Messages that can wait in the log do so once a connection has this many bytes unsent.
const PACED_BYTES: usize = 128 << 10;

/// The packet id that a delivery goes out with, and whether it has gone out before.
#[derive(Clone, Copy)]
pub enum Numbering {
    First(u16),
    Again(u16),
}

/// Builds the user properties of a replay delivery without allocating.
#[derive(Default)]
pub struct Stamper {
    properties: Vec<u8>,
    offset: String,
    /// The last time and its text, since many messages in a row share one.
    time: (u64, String),
}

impl Stamper {
    fn stamp(&mut self, message: &Message<'_>, wall: u64, after_gap: bool) -> Vec<u8> {
        if self.time.0 != wall || self.time.1.is_empty() {
            self.time = (wall, format_time(wall).to_string());
        }
        self.offset.clear();
        write!(self.offset, "{}", message.offset).expect("a String takes any text");
        let mut properties = std::mem::take(&mut self.properties);
        properties.clear();
        put_user_property(&mut properties, "replay-offset", &self.offset);
        put_user_property(&mut properties, "replay-time", &self.time.1);
        if after_gap {
            put_user_property(&mut properties, "replay-gap", "true");
        }
        properties
    }
}

#[inline]
pub fn packet_for<'a>(
    message: &Message<'a>,
    options: &'a DeliveryOptions,
    clock: u64,
) -> OutgoingPublish<'a> {
    let seconds_left = |at: u64| at.saturating_sub(clock).div_ceil(1000);
    OutgoingPublish {
        topic: message.topic,
        qos: options.qos,
        retain: options.retain,
        expiry: (message.expires_at).map(|at| u32::try_from(seconds_left(at)).unwrap_or(u32::MAX)),
        subscription_ids: &options.ids,
        properties: message.properties,
        payload: message.payload,
        ..OutgoingPublish::default()
    }
}

impl Delivery {
    /// Whether a message that could also wait in the log may be sent now.
    #[inline]
    pub(super) fn has_room(&self, key: ConnectionKey, qos: QoS) -> bool {
        self.output_has_room(key) && self.window_has_room(key, qos)
    }

    /// If not, the connection has output, and so its driver will come back for more.
    #[inline]
    pub(super) fn output_has_room(&self, key: ConnectionKey) -> bool {
        let connection = &self.connections[key];
        let len = connection.output.len();
        len < PACED_BYTES && len + self.pressure.weigh(connection.unsent) < self.output_share()
    }

    /// How much one connection may have unsent: as much as is still free. So those who are furthest
    /// behind are stopped first, and however many they are, they leave some room for the others.
    #[inline]
    pub(super) fn output_share(&self) -> usize {
        self.memory.output_room().max(SMALL_BYTES)
    }

    #[inline]
    pub(super) fn window_has_room(&self, key: ConnectionKey, qos: QoS) -> bool {
        let connection = &self.connections[key];
        connection.outgoing.as_ref().is_none_or(|it| match qos {
            QoS::AtMostOnce => !it.outbox.window.has_unsent(),
            _ => it.outbox.window.has_room(connection.receive_maximum),
        })
    }

    /// Starts a delivery, for which the caller has checked that there is room. Returns false if the
    /// client cannot take a packet of its size.
    #[inline]
    pub(super) fn send(
        &mut self,
        view: &View<'_>,
        key: ConnectionKey,
        message: &Message<'_>,
        backing: Backing<'_>,
        entry: InFlight,
    ) -> bool {
        debug_assert!(self.window_has_room(key, entry.options.qos));
        if entry.options.qos == QoS::AtMostOnce {
            return self.transmit(view, key, message, backing, &entry, Numbering::First(0));
        }
        self.touch(key);
        let packet_id = self.connections[key]
            .outgoing()
            .outbox
            .window
            .free_packet_id();
        let is_sent = self.transmit(
            view,
            key,
            message,
            backing,
            &entry,
            Numbering::First(packet_id),
        );
        if is_sent {
            self.connections[key].outgoing().outbox.window.push(entry);
        }
        is_sent
    }

    #[inline]
    pub(super) fn transmit(
        &mut self,
        view: &View<'_>,
        key: ConnectionKey,
        message: &Message<'_>,
        backing: Backing<'_>,
        entry: &InFlight,
        numbering: Numbering,
    ) -> bool {
        let (Numbering::First(packet_id) | Numbering::Again(packet_id)) = numbering;
        let (peer, timeline) = (self.connections[key].peer, view.timeline());
        let stamp = match entry.via {
            Via::Replay { after_gap } if peer.version == Version::V5 && message.in_history => Some(
                self.stamper
                    .stamp(message, timeline.wall_of(message), after_gap),
            ),
            _ => None,
        };
        let stamp = match entry.deliveries {
            count @ 2.. if peer.version == Version::V5 => {
                let mut properties = stamp.unwrap_or_default();
                put_user_property(&mut properties, "delivery-count", &count.to_string());
                Some(properties)
            }
            _ => stamp,
        };
        let packet = OutgoingPublish {
            packet_id,
            dup: matches!(numbering, Numbering::Again(_)),
            trailing_properties: stamp.as_deref().unwrap_or_default(),
            ..packet_for(
                message,
                &entry.options,
                timeline.clock_for(message.offset, view.now.clock),
            )
        };
        let fits = peer.accepts(packet.len(peer.version));
        if fits {
            self.stats.messages_sent += 1;
            self.connections[key].facts.sent += 1;
            let ticket = self.ticket_for(view, key, message, entry);
            self.write_shared(key, Lane::Delivery, ticket, |out, sharing| {
                sharing.put(out, &packet, peer.version, backing)
            });
        } else if entry.deliveries == 0 {
            // A standing group makes it a dead letter instead.
            self.count_drop_for(view, key, DropCause::TooLarge);
        }
        if let Some(buffer) = stamp {
            self.stamper.properties = buffer;
        }
        fits
    }

    /// What must be durable before a delivery leaves.
    #[inline]
    fn ticket_for(
        &mut self,
        view: &View<'_>,
        key: ConnectionKey,
        message: &Message<'_>,
        entry: &InFlight,
    ) -> Ticket {
        let is_exactly_once = entry.options.qos == QoS::ExactlyOnce;
        if is_exactly_once && self.connections[key].is_durable {
            // Its packet id must be, or after a crash the message would be sent again under another.
            return self.report_ticket(key);
        }
        let reveals = is_exactly_once || entry.via != Via::Plain || is_store_topic(message.topic);
        match entry.source {
            // A crash must not take back the trimming, and then fill the gap out of order.
            _ if entry.via == (Via::Replay { after_gap: true }) => view.ticket(),
            Source::Log(offset) if offset < self.storage.synced.next_offset => Ticket::default(),
            _ if reveals => view.ticket(),
            _ => Ticket::default(),
        }
    }

    #[inline]
    pub(super) fn take_puback(
        &mut self,
        view: &View<'_>,
        key: ConnectionKey,
        ack: Ack,
    ) -> Result<(), Violation> {
        if (self.in_flight(key, ack.packet_id)).is_some_and(|it| it.options.qos == QoS::ExactlyOnce)
        {
            return Err(Violation::protocol("PUBACK answers a QoS 2 message"));
        }
        match ack.reason.is_failure() {
            true => self.take_refusal(view, key, ack),
            false => self.complete(key, ack.packet_id),
        }
        Ok(())
    }

    pub(super) fn take_pubrec(
        &mut self,
        view: &View<'_>,
        key: ConnectionKey,
        ack: Ack,
    ) -> Result<(), Violation> {
        match self.in_flight(key, ack.packet_id) {
            Some(entry) if entry.options.qos != QoS::ExactlyOnce => {
                return Err(Violation::protocol("PUBREC answers a QoS 1 message"));
            }
            _ if ack.reason.is_failure() => self.take_refusal(view, key, ack),
            Some(entry) => {
                entry.is_released = true;
                self.send_pubrel(key, ack.packet_id, Reason::SUCCESS);
            }
            None => self.send_pubrel(key, ack.packet_id, Reason::PACKET_IDENTIFIER_NOT_FOUND),
        }
        Ok(())
    }

    /// The client forgets the packet id on PUBREL, so we must not forget having sent it.
    pub(super) fn send_pubrel(&mut self, key: ConnectionKey, packet_id: u16, reason: Reason) {
        let ticket = (self.connections[key].is_durable).then(|| self.report_ticket(key));
        self.write(
            key,
            Lane::Answer,
            ticket.unwrap_or_default(),
            |out, peer| {
                encode::ack(out, peer, AckKind::PubRel, packet_id, reason, None);
            },
        );
    }

    pub(super) fn take_pubcomp(&mut self, key: ConnectionKey, ack: Ack) -> Result<(), Violation> {
        if (self.in_flight(key, ack.packet_id)).is_some_and(|it| !it.is_released) {
            return Err(Violation::protocol("PUBCOMP comes before PUBREC"));
        }
        self.complete(key, ack.packet_id);
        Ok(())
    }

    #[inline]
    pub(super) fn in_flight(
        &mut self,
        key: ConnectionKey,
        packet_id: u16,
    ) -> Option<&mut InFlight> {
        self.connections[key]
            .outgoing
            .as_mut()?
            .outbox
            .window
            .get_mut(packet_id)
    }

    /// Ends a delivery. An acknowledgement of nothing is let pass, as clients repeat them.
    #[inline]
    pub(super) fn complete(&mut self, key: ConnectionKey, packet_id: u16) {
        let outgoing = self.connections[key].outgoing.as_mut();
        if let Some(entry) = outgoing.and_then(|it| it.outbox.window.remove(packet_id)) {
            self.touch(key);
            if let Some(offset) = entry.offset().filter(|_| entry.is_assigned) {
                self.acknowledge_assigned(key, entry.consumer, offset);
            }
            if entry.is_assigned {
                self.release_held_back(key);
            }
        }
    }
}
