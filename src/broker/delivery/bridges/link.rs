//! A connection from another broker's bridge: the packets of the link, and what is sent down it.

use std::collections::VecDeque;

use super::{Excerpt, Handshake};
use crate::broker::delivery::catch_up::SEARCH_EFFORT;
use crate::broker::delivery::inbound::Turn;
use crate::broker::delivery::output::Lane;
use crate::broker::delivery::sharing::Backing;
use crate::broker::delivery::{ConnectionKey, Delivery};
use crate::broker::state::{
    BridgeProgress, BridgeStep, ClientAction, ConsumerKey, DropCause, LinkRequest, Publication,
    SessionKey, View, hash_of, is_bridged,
};
use crate::log::Ticket;
use crate::mqtt::bridge::{
    Bookmark, BridgePosition, OPEN_TOPIC, OPENED_TOPIC, Open, Opened, Passage, STORED_TOPIC,
    Sequence, Stored, VERSION,
};
use crate::mqtt::encode::OutgoingPublish;
use crate::mqtt::{Publish, QoS, Version, Violation, topic};

/// A link is sent no more while it has this many bytes unacknowledged.
const WINDOW_BYTES: usize = 8 << 20;
/// What an excerpt counts for at least, which bounds how many are in flight.
const LEAST_EXCERPT_BYTES: usize = 1 << 10;
/// The largest payload of a packet that opens a link, which bounds the work on its filters.
const MAX_OPEN_BYTES: usize = 64 << 10;
const MAX_FILTERS: usize = 256;

/// What a PUBLISH on a link is.
pub enum LinkPacket<'p> {
    /// It is one that any client could send.
    Ordinary,
    /// It is part of the protocol, and has been dealt with.
    Taken,
    Relayed(Publication<'p>, Sequence),
}

/// The sending of a served bridge on one connection.
pub struct ServedLink {
    pub bridge: ConsumerKey,
    handshake: Handshake,
    passed: Option<BridgePosition>,
    in_flight: VecDeque<SentExcerpt>,
    bytes: usize,
}

struct SentExcerpt {
    /// Its last message that was sent, and the last position that goes with that.
    last: BridgePosition,
    passed: BridgePosition,
    count: u64,
    bytes: usize,
}

impl Delivery {
    #[inline]
    pub fn is_for_link(&self, key: ConnectionKey, topic: &str) -> bool {
        let connection = &self.connections[key];
        connection.is_link || topic == OPEN_TOPIC && connection.peer.version == Version::V5
    }

    pub fn take_link_packet<'p>(
        &mut self,
        view: &View<'_>,
        turn: &mut Turn,
        publish: &'p Publish<'_>,
        topic: &'p str,
    ) -> Result<LinkPacket<'p>, Violation> {
        let relayed = Sequence::split(&publish.properties);
        let relayed = relayed.filter(|it| !matches!(it.1, Sequence::TooLarge(_)));
        match (relayed, topic, publish.qos) {
            (Some((properties, sequence)), _, QoS::AtLeastOnce) => {
                let publication = self.take_relayed(view, turn, publish, topic, properties);
                return Ok(LinkPacket::Relayed(publication, sequence));
            }
            (_, OPEN_TOPIC, QoS::AtLeastOnce) => self.take_open(view, turn.key, publish)?,
            (_, STORED_TOPIC, QoS::AtMostOnce) => {
                let stored: Stored = serde_json::from_slice(publish.payload)
                    .map_err(|_| Violation::protocol("a bridge's position cannot be read"))?;
                self.take_stored(view, turn.key, stored.bookmark);
            }
            _ => return Ok(LinkPacket::Ordinary),
        }
        Ok(LinkPacket::Taken)
    }

    fn take_open(
        &mut self,
        view: &View<'_>,
        key: ConnectionKey,
        publish: &Publish<'_>,
    ) -> Result<(), Violation> {
        let open = (publish.payload.len() <= MAX_OPEN_BYTES)
            .then(|| serde_json::from_slice::<Open>(publish.payload).ok())
            .flatten();
        let mut open = open.ok_or(Violation::protocol("a bridge's opening cannot be read"))?;
        open.filters.sort_unstable();
        open.filters.dedup();
        let is_valid = |it: &String| topic::validate_filter(it).is_ok();
        if open.version != VERSION {
            return Err(Violation::protocol("a bridge speaks an unknown version"));
        } else if open.filters.len() > MAX_FILTERS || !open.filters.iter().all(is_valid) {
            return Err(Violation::protocol(
                "a bridge has a bad filter, or over 256",
            ));
        } else if std::mem::replace(&mut self.connections[key].is_link, true) {
            return Err(Violation::protocol("a bridge has opened its link twice"));
        }
        let limit = &mut self.connections[key].peer.maximum_packet_size;
        *limit = (*limit).min(open.max_packet_size.unwrap_or(u32::MAX));
        let user = self.session_of(view, key).identity.user();
        let user = user.unwrap_or_default().as_bytes();
        let (name, token) = (open.bridge.as_bytes(), open.token.as_bytes());
        let request = LinkRequest {
            packet_id: publish.packet_id,
            source: hash_of(&[user, &open.broker.0.to_be_bytes(), name, token]),
            user: hash_of(&[user]),
            filters: open.filters,
            broker: self.new_broker_id(),
        };
        self.propose(self.connections[key].command(ClientAction::OpenLink(request.into())));
        Ok(())
    }

    pub fn max_packet_size(&self) -> usize {
        self.limits.max_packet_size
    }

    pub(in crate::broker::delivery) fn link_opened(
        &mut self,
        view: &View<'_>,
        session: SessionKey,
        opened: Opened,
    ) {
        let Some(&key) = self.attached.get(session) else {
            return;
        };
        let payload = &serde_json::to_vec(&opened).expect("it is plain data");
        let packet = OutgoingPublish {
            topic: OPENED_TOPIC,
            payload,
            ..OutgoingPublish::default()
        };
        self.answer(view, session, Lane::Barrier, true, |out, peer| {
            packet.encode(peer.version, out)
        });
        if let Some(bridge) = view.served_bridge(view.sessions()[session].number) {
            self.connections[key].outgoing().link = Some(Box::new(ServedLink {
                bridge,
                handshake: Handshake::Untold,
                passed: None,
                in_flight: VecDeque::new(),
                bytes: 0,
            }));
        }
    }

    pub(in crate::broker::delivery) fn served_link(
        &mut self,
        key: ConnectionKey,
    ) -> Option<&mut ServedLink> {
        self.connections[key].outgoing.as_mut()?.link.as_deref_mut()
    }

    fn take_stored(&mut self, view: &View<'_>, key: ConnectionKey, stored: Option<Bookmark>) {
        let Some(link) = self.served_link(key) else {
            return;
        };
        let (bridge, mut progress) = (link.bridge, BridgeProgress::default());
        if matches!(link.handshake, Handshake::Untold) {
            link.handshake = Handshake::Told(stored);
            self.shake_hands(view, key);
            return;
        }
        let stored = stored.map(|it| it.position);
        while let Some(sent) = link.in_flight.pop_front_if(|it| Some(it.last) <= stored) {
            link.bytes -= sent.bytes;
            (progress.through, progress.delivered) = (Some(sent.passed), Some(sent.last));
            progress.sent += sent.count;
        }
        if progress.through.is_some() {
            self.propose_bridge_step(view, bridge, BridgeStep::Advance(progress));
        }
    }

    /// Takes a link's handshake as far as it can go now, and returns its step's serial once there is one.
    fn shake_hands(&mut self, view: &View<'_>, key: ConnectionKey) -> Option<u64> {
        let link = self.served_link(key)?;
        let (bridge, stored) = match link.handshake {
            Handshake::Untold => return None,
            Handshake::Told(stored) => (link.bridge, stored),
            Handshake::Proposed(serial) => return Some(serial),
        };
        let step = self.handshake_for(view, bridge, stored)?;
        let serial = self.propose_bridge_step(view, bridge, step);
        self.served_link(key)?.handshake = Handshake::Proposed(serial);
        Some(serial)
    }

    /// Sends an excerpt down a link, if it has room. Returns whether there may be more.
    pub(in crate::broker::delivery) fn drain_link(
        &mut self,
        view: &View<'_>,
        key: ConnectionKey,
    ) -> bool {
        let has_room = self.output_has_room(key);
        let link = self.served_link(key);
        let Some(link) = link.filter(|it| has_room && it.bytes < WINDOW_BYTES) else {
            return false;
        };
        let (bridge, after) = (link.bridge, link.passed);
        let handshake = self.shake_hands(view, key);
        if handshake.is_none_or(|serial| self.step_outcome(bridge, serial).is_none()) {
            return false;
        }
        let Some(excerpt) = self.take_excerpt(view, bridge, after, SEARCH_EFFORT) else {
            return false;
        };
        let sent = self.send_excerpt(view, key, &excerpt);
        let link = self.served_link(key).expect("it was just used");
        link.passed = Some(excerpt.passed);
        match (sent, link.in_flight.back_mut()) {
            (Some(sent), _) => {
                link.bytes += sent.bytes;
                link.in_flight.push_back(sent);
            }
            (None, Some(earlier)) => earlier.passed = excerpt.passed,
            (None, None) if after == link.passed => {}
            (None, None) => {
                let progress = BridgeProgress {
                    through: link.passed,
                    ..BridgeProgress::default()
                };
                self.propose_bridge_step(view, bridge, BridgeStep::Advance(progress));
            }
        }
        true
    }

    fn send_excerpt(
        &mut self,
        view: &View<'_>,
        key: ConnectionKey,
        excerpt: &Excerpt,
    ) -> Option<SentExcerpt> {
        let (peer, mut properties) = (self.connections[key].peer, Vec::new());
        let (mut last, mut count, mut bytes) = (None, 0, 0);
        for entry in &excerpt.entries {
            let message = excerpt.message(entry);
            let bookmark = entry.bookmark(&message);
            let passage = Passage {
                time: entry.time,
                is_bridged: is_bridged(&message),
                broker: view.broker_id(),
            };
            properties.clear();
            passage.put(message.properties, &mut properties);
            Sequence::At {
                bookmark,
                after: None,
            }
            .put(&mut properties);
            let mut packet = OutgoingPublish {
                topic: message.topic,
                retain: message.retain,
                expiry: entry.expiry,
                trailing_properties: &properties,
                payload: message.payload,
                ..OutgoingPublish::default()
            };
            let mut stub = Vec::new();
            if !peer.accepts(packet.len(peer.version)) {
                // The peer makes a dead letter of this, so that its operator learns what is missing.
                Sequence::TooLarge(bookmark).put(&mut stub);
                (packet.trailing_properties, packet.payload) = (&stub, &[]);
                self.count_drop_for(view, key, DropCause::TooLarge);
            }
            let len = packet.len(peer.version);
            if !peer.accepts(len) {
                continue;
            }
            let backing = excerpt.bytes().map_or(Backing::Nothing, Backing::Buffer);
            self.write_shared(key, Lane::Delivery, Ticket::default(), |out, sharing| {
                sharing.put(out, &packet, peer.version, backing)
            });
            (last, count, bytes) = (Some(entry.position), count + 1, bytes + len);
        }
        self.stats.messages_sent += count;
        Some(SentExcerpt {
            last: last?,
            passed: excerpt.passed,
            count,
            bytes: bytes.max(LEAST_EXCERPT_BYTES),
        })
    }
}
