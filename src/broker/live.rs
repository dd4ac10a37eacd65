//! QoS 0 messages on plain subscriptions, which are sent now or never.

use super::Core;
use super::deliver::delivery;
use super::drops::DropCause;
use super::history::is_store_topic;
use super::keys::{ConnectionKey, SessionKey};
use super::output::Lane;
use super::terms::Terms;
use crate::log::{Message, Ticket};
use crate::mqtt::Version;
use crate::mqtt::encode::Delivery;

/// For fewer subscribers, or a larger message, encoding it ahead saves nothing.
const MIN_SHARERS: usize = 8;
const MAX_SHARED_BYTES: usize = 4 << 10;

/// A PUBLISH, for a client of any version.
pub trait LivePacket {
    fn len(&self, version: Version) -> usize;
    fn encode(&self, version: Version, out: &mut Vec<u8>);
}

impl LivePacket for Delivery<'_> {
    #[inline]
    fn len(&self, version: Version) -> usize {
        Delivery::len(self, version)
    }

    #[inline]
    fn encode(&self, version: Version, out: &mut Vec<u8>) {
        Delivery::encode(self, version, out);
    }
}

/// A message on the default [`Terms`], encoded once for all who get it on those.
#[derive(Default)]
pub struct SharedPacket {
    v3: Vec<u8>,
    v5: Vec<u8>,
}

impl SharedPacket {
    #[inline]
    pub fn pays_off(message: &Message<'_>, subscribers: usize) -> bool {
        subscribers >= MIN_SHARERS && message.size() <= MAX_SHARED_BYTES
    }

    pub fn fill(&mut self, message: &Message<'_>, clock: u64) {
        let terms = Terms::default();
        let delivery = delivery(message, &terms, clock);
        for (version, bytes) in [(Version::V311, &mut self.v3), (Version::V5, &mut self.v5)] {
            bytes.clear();
            delivery.encode(version, bytes);
        }
    }

    #[inline]
    fn bytes(&self, version: Version) -> &[u8] {
        match version {
            Version::V5 => &self.v5,
            Version::V31 | Version::V311 => &self.v3,
        }
    }
}

impl LivePacket for SharedPacket {
    #[inline]
    fn len(&self, version: Version) -> usize {
        self.bytes(version).len()
    }

    #[inline]
    fn encode(&self, version: Version, out: &mut Vec<u8>) {
        out.extend_from_slice(self.bytes(version));
    }
}

impl Core {
    #[inline]
    pub(super) fn send_live(
        &mut self,
        key: ConnectionKey,
        session: SessionKey,
        message: &Message<'_>,
        terms: &Terms,
    ) {
        let packet = delivery(message, terms, self.now.clock);
        self.send_live_packet(key, session, message.topic, &packet);
    }

    #[inline(always)]
    pub(super) fn send_live_packet(
        &mut self,
        key: ConnectionKey,
        session: SessionKey,
        topic: &str,
        packet: &impl LivePacket,
    ) {
        let connection = &mut self.connections[key];
        let (peer, output) = (connection.peer, &mut connection.output);
        if output.len() + output.deferred_len() >= self.limits.max_output_buffer {
            return self.drop_for_session(session, DropCause::BufferFull);
        } else if !peer.accepts(packet.len(peer.version)) {
            return self.drop_for_session(session, DropCause::TooLarge);
        }
        self.stats.messages_sent += 1;
        // A key's new value must not be seen before it is on disk.
        let (lane, ticket) = match is_store_topic(topic) {
            true => (Lane::Delivery, self.journal.ticket()),
            false => (Lane::Express, Ticket::default()),
        };
        let outbox = self.sessions[session].outbox.as_ref();
        if output.deferred_len() > 0 || outbox.is_some_and(|outbox| outbox.is_resuming()) {
            return packet.encode(peer.version, output.defer(ticket));
        }
        self.write(key, lane, ticket, |out, peer| {
            packet.encode(peer.version, out)
        });
    }
}
