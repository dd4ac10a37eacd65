//! Sending one message to one subscriber, and taking its acknowledgements.

use std::fmt::Write;

use super::Core;
use super::drops::DropCause;
use super::history::is_store_topic;
use super::keys::{ConnectionKey, SessionKey};
use super::output::Lane;
use super::terms::Terms;
use super::window::{InFlight, Source, Via};
use crate::log::{Message, Ticket};
use crate::mqtt::encode::{self, Delivery};
use crate::mqtt::position::format_time;
use crate::mqtt::properties::put_user_property;
use crate::mqtt::{Ack, AckKind, QoS, Reason, Version, Violation};

/// Messages that can wait in the log do so once a connection has this many bytes unsent.
pub const PACED_BYTES: usize = 128 << 10;

/// Builds the user properties of a replay delivery without allocating.
#[derive(Default)]
pub struct Stamper {
    properties: Vec<u8>,
    offset: String,
    /// Many messages in a row share one time.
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
pub(super) fn delivery<'a>(message: &Message<'a>, terms: &'a Terms, clock: u64) -> Delivery<'a> {
    let seconds_left = |at: u64| at.saturating_sub(clock).div_ceil(1000);
    Delivery {
        topic: message.topic,
        qos: terms.qos,
        retain: terms.retain,
        expiry: (message.expires_at).map(|at| u32::try_from(seconds_left(at)).unwrap_or(u32::MAX)),
        subscription_ids: &terms.ids,
        properties: message.properties,
        payload: message.payload,
        ..Delivery::default()
    }
}

impl Core {
    #[inline]
    pub(super) fn has_expired(&self, message: &Message<'_>) -> bool {
        self.timeline.has_expired(message, self.now.clock)
    }

    /// Whether a message that could also wait in the log may be sent now.
    #[inline]
    pub(super) fn has_room(&self, key: ConnectionKey, session: SessionKey, qos: QoS) -> bool {
        self.connections[key].output.len() < PACED_BYTES && self.window_has_room(key, session, qos)
    }

    #[inline]
    pub(super) fn window_has_room(
        &self,
        key: ConnectionKey,
        session: SessionKey,
        qos: QoS,
    ) -> bool {
        let connection = &self.connections[key];
        let outbox = self.sessions[session].outbox.as_ref();
        outbox.is_none_or(|outbox| match qos {
            QoS::AtMostOnce => !outbox.window.has_unsent(),
            _ => outbox.window.has_room(connection.receive_maximum),
        })
    }

    /// Starts a delivery, for which the caller has checked that there is room. False if the client
    /// cannot take a packet of its size.
    #[inline]
    pub(super) fn send(
        &mut self,
        key: ConnectionKey,
        session: SessionKey,
        message: &Message<'_>,
        entry: InFlight,
    ) -> bool {
        if entry.terms.qos == QoS::AtMostOnce {
            return self.transmit(key, session, message, &entry, 0, false);
        }
        self.touch_session(session);
        let packet_id = self.sessions[session].outbox().window.free_packet_id();
        let is_sent = self.transmit(key, session, message, &entry, packet_id, false);
        if is_sent {
            self.sessions[session].outbox().window.push(entry);
        }
        is_sent
    }

    #[inline]
    pub(super) fn transmit(
        &mut self,
        key: ConnectionKey,
        session: SessionKey,
        message: &Message<'_>,
        entry: &InFlight,
        packet_id: u16,
        dup: bool,
    ) -> bool {
        let peer = self.connections[key].peer;
        let stamp = match entry.via {
            Via::Replay { after_gap } if peer.version == Version::V5 && message.in_history => Some(
                self.stamper
                    .stamp(message, self.timeline.wall_of(message), after_gap),
            ),
            _ => None,
        };
        let delivery = Delivery {
            packet_id,
            dup,
            trailing_properties: stamp.as_deref().unwrap_or_default(),
            ..delivery(
                message,
                &entry.terms,
                self.timeline.clock_for(message.offset, self.now.clock),
            )
        };
        let fits = peer.accepts(delivery.len(peer.version));
        if fits {
            self.stats.messages_sent += 1;
            let ticket = self.ticket_for(session, message, entry);
            self.write(key, Lane::Delivery, ticket, |out, peer| {
                delivery.encode(peer.version, out)
            });
        } else {
            self.drop_for_session(session, DropCause::TooLarge);
        }
        if let Some(buffer) = stamp {
            self.stamper.properties = buffer;
        }
        fits
    }

    /// What must be on disk before a delivery leaves.
    #[inline]
    fn ticket_for(&mut self, key: SessionKey, message: &Message<'_>, entry: &InFlight) -> Ticket {
        let is_exactly_once = entry.terms.qos == QoS::ExactlyOnce;
        if is_exactly_once && self.sessions[key].is_durable {
            // Its packet id, or after a crash it would be sent again under another.
            return self.progress_ticket(key);
        }
        let reveals = is_exactly_once || entry.via != Via::Plain || is_store_topic(message.topic);
        match entry.source {
            // A crash must not take back the trimming, and then fill the gap out of order.
            _ if entry.via == (Via::Replay { after_gap: true }) => self.journal.ticket(),
            Source::Log(offset) if offset < self.durability.synced.next_offset => Ticket::default(),
            _ if reveals => self.journal.ticket(),
            _ => Ticket::default(),
        }
    }

    #[inline]
    pub(super) fn on_puback(&mut self, session: SessionKey, ack: Ack) -> Result<(), Violation> {
        match self.in_flight(session, ack.packet_id) {
            Some(entry) if entry.terms.qos == QoS::ExactlyOnce => {
                Err(Violation::protocol("PUBACK answers a QoS 2 message"))
            }
            _ => {
                self.complete(session, ack.packet_id);
                Ok(())
            }
        }
    }

    pub(super) fn on_pubrec(
        &mut self,
        key: ConnectionKey,
        session: SessionKey,
        ack: Ack,
    ) -> Result<(), Violation> {
        let reason = match self.in_flight(session, ack.packet_id) {
            Some(entry) if entry.terms.qos != QoS::ExactlyOnce => {
                return Err(Violation::protocol("PUBREC answers a QoS 1 message"));
            }
            _ if ack.reason.is_failure() => {
                self.complete(session, ack.packet_id);
                return Ok(());
            }
            Some(entry) => {
                entry.is_released = true;
                Reason::SUCCESS
            }
            None => Reason::PACKET_IDENTIFIER_NOT_FOUND,
        };
        self.send_pubrel(key, session, ack.packet_id, reason);
        Ok(())
    }

    /// The client forgets the packet id on PUBREL, so we must not forget having sent it.
    pub(super) fn send_pubrel(
        &mut self,
        key: ConnectionKey,
        session: SessionKey,
        packet_id: u16,
        reason: Reason,
    ) {
        let ticket = (self.sessions[session].is_durable).then(|| self.progress_ticket(session));
        self.write(
            key,
            Lane::Answer,
            ticket.unwrap_or_default(),
            |out, peer| {
                encode::ack(out, peer, AckKind::PubRel, packet_id, reason, None);
            },
        );
    }

    pub(super) fn on_pubcomp(&mut self, session: SessionKey, ack: Ack) -> Result<(), Violation> {
        match self.in_flight(session, ack.packet_id) {
            Some(entry) if !entry.is_released => {
                Err(Violation::protocol("PUBCOMP comes before PUBREC"))
            }
            _ => {
                self.complete(session, ack.packet_id);
                Ok(())
            }
        }
    }

    #[inline]
    pub(super) fn in_flight(&mut self, session: SessionKey, id: u16) -> Option<&mut InFlight> {
        self.sessions[session].outbox.as_mut()?.window.get_mut(id)
    }

    /// Ends a delivery. An acknowledgement of nothing is let pass, as clients repeat them.
    #[inline]
    pub(super) fn complete(&mut self, session: SessionKey, packet_id: u16) {
        let outbox = self.sessions[session].outbox.as_mut();
        if let Some(entry) = outbox.and_then(|outbox| outbox.window.remove(packet_id)) {
            self.touch_session(session);
            if let Some((feed, offset)) = entry.lender.zip(entry.offset()) {
                self.settle_loan(session, feed, offset);
            }
        }
    }
}
