//! `$SYS/trace/<client id>`: a line for each packet of one client, for the admins who subscribe.
//!
//! A line is no command. It goes straight to the admin's connection, or as gossip to the admin's
//! node, so it is never stored and its client never waits for it.

mod packets;

use std::net::SocketAddr;
use std::sync::Arc;

use foldhash::HashMap;

use super::client_events::{ClientLabel, EventKind, EventRecord};
use super::gossip::Gossip;
use super::output::Lane;
use super::send::packet_for;
use super::{ConnectionKey, Delivery, SendBuffer};
use crate::broker::state::{DeliveryOptions, TRACE_PREFIX, View, trace_topic};
use crate::log::{Message, Ticket};
use crate::mqtt::client::Incoming;
use crate::mqtt::{self, Connect, Packet, Reason};
use crate::store::{Object, WallTime};

/// Lines are made under the lock, so a trace gets at most this many in a second.
const LINES_A_SECOND: u32 = 2000;
/// Lines are dropped for an admin who has this many bytes unsent.
const MAX_UNSENT_BYTES: usize = 1 << 20;

/// There is at most one for each client id that was traced when the last was added.
pub(super) type TraceMeters = HashMap<Arc<str>, TraceMeter>;

#[derive(Default)]
pub(super) struct TraceMeter {
    /// It counts dropped lines too, so that a gap shows.
    seq: u64,
    second: u64,
    lines_in_second: u32,
}

impl Delivery {
    #[inline]
    pub fn is_traced(&self, view: &View<'_>, key: ConnectionKey) -> bool {
        view.has_traces() && is_wanted(view, &self.connections[key].client_id)
    }

    pub(super) fn trace_connect(
        &mut self,
        view: &View<'_>,
        client_id: &Arc<str>,
        address: SocketAddr,
        connect: &Connect<'_>,
    ) {
        self.trace(view, client_id, Some(address), |line| {
            packets::put_connect(line, connect)
        });
    }

    /// Notes and traces a login that was refused before the core saw its CONNECT. There is no
    /// `reason` if no CONNACK was sent.
    pub fn login_refused(
        &mut self,
        view: &View<'_>,
        connect: &Connect<'_>,
        user: Option<&str>,
        address: SocketAddr,
        (reason, why): (Option<Reason>, &str),
    ) {
        let client = ClientLabel {
            client_id: &connect.client_id.into(),
            user,
            address: Some(address),
        };
        self.trace_connect(view, client.client_id, address, connect);
        self.note_refused(view, client, None, why);
        if let Some(reason) = reason {
            let why = Some(why);
            self.trace(view, client.client_id, client.address, |line| {
                packets::put_sent(line, &Incoming::Refused { reason, why }, 0)
            });
        }
    }

    #[cold]
    pub fn trace_received(&mut self, view: &View<'_>, key: ConnectionKey, packet: &Packet<'_>) {
        let topic = match packet {
            Packet::Publish(publish) => self.topic_of(key, publish).map(String::from),
            _ => None,
        };
        self.trace_connection(view, key, |line| {
            packets::put_received(line, packet, topic.as_deref())
        });
    }

    /// Traces what a connection's driver has taken. Decoding that again shows what the client really
    /// gets, whichever way it came into the buffer.
    #[cold]
    pub(super) fn trace_sent(&mut self, view: &View<'_>, key: ConnectionKey, output: &SendBuffer) {
        let version = self.connections[key].peer.version;
        packets::for_each_head(output.pieces(), |head, cut| {
            let frame = mqtt::truncated_frame(head);
            match frame.and_then(|it| Incoming::decode(it, version).ok()) {
                // An admin who is traced would otherwise get lines about lines, without end.
                Some(Incoming::Publish { publish, .. }) if is_line(publish.topic) => {}
                Some(packet) => {
                    self.trace_connection(view, key, |line| packets::put_sent(line, &packet, cut))
                }
                None => self.trace_connection(view, key, packets::put_unread),
            }
        });
    }

    /// MQTT 3 has no packet for most refusals, nor any version for a lost connection.
    pub(super) fn trace_event(
        &mut self,
        view: &View<'_>,
        client_id: &Arc<str>,
        event: &EventRecord,
    ) {
        let name = match event.kind {
            EventKind::Refused(_) => "refused",
            EventKind::Ended(None) if !self.role.is_first => return,
            EventKind::Ended(_) => "disconnected",
            EventKind::Open(_) => "connected",
        };
        self.trace(view, client_id, event.address, |line| {
            line.put("event", name).put("reason", &event.reason);
            if let Some(topic) = event.topic() {
                line.put("topic", topic);
            }
        });
    }

    fn trace_connection(
        &mut self,
        view: &View<'_>,
        key: ConnectionKey,
        fill: impl FnOnce(&mut Object),
    ) {
        let connection = &self.connections[key];
        let (client_id, address) = (connection.client_id.clone(), connection.address);
        self.trace(view, &client_id, Some(address), fill);
    }

    fn trace(
        &mut self,
        view: &View<'_>,
        client_id: &Arc<str>,
        address: Option<SocketAddr>,
        fill: impl FnOnce(&mut Object),
    ) {
        if !view.has_traces() || !is_wanted(view, client_id) {
            return;
        }
        let Some(seq) = self.next_seq(view, client_id) else {
            return;
        };
        let line = Object::with(|line| {
            line.put("time", WallTime(view.now.wall)).put("seq", seq);
            fill(line.put("address", address));
        });
        self.send_trace_line(view, client_id, &line);
        let mut links = view.tracers_of(client_id).filter_map(|(_, it)| it.link);
        if links.any(|link| link.node != self.role.node) {
            self.gossip(&Gossip::TraceLine {
                client_id: client_id.to_string(),
                line: String::from_utf8_lossy(&line).into(),
            });
        }
    }

    /// Numbers the next line, or returns `None` if it is one too many for this second.
    fn next_seq(&mut self, view: &View<'_>, client_id: &Arc<str>) -> Option<u64> {
        if !self.trace_meters.contains_key(client_id) {
            self.trace_meters.retain(|id, _| is_wanted(view, id));
        }
        let meter = self.trace_meters.entry(client_id.clone()).or_default();
        let second = view.now.clock / 1000;
        if meter.second != second {
            (meter.second, meter.lines_in_second) = (second, 0);
        }
        meter.seq += 1;
        meter.lines_in_second += 1;
        (meter.lines_in_second <= LINES_A_SECOND).then_some(meter.seq)
    }

    /// Sends a line to the client's tracers on this node, at QoS 0.
    pub(super) fn send_trace_line(&mut self, view: &View<'_>, client_id: &str, line: &[u8]) {
        let topic = trace_topic(client_id);
        let message = Message {
            topic: topic.as_str(),
            payload: line,
            ..Message::default()
        };
        // A trace must not take the memory that its client's own messages need.
        let room = MAX_UNSENT_BYTES.min(self.memory.output_room() / 8);
        for (session_key, session) in view.tracers_of(client_id) {
            if let Some(&key) = self.attached.get(session_key)
                && let Some(subscription) = session.subscriptions.get(&*topic)
                && self.connections[key].queued() < room
            {
                let options = DeliveryOptions::of(&message, subscription.options);
                let packet = packet_for(&message, &options, view.now.clock);
                let peer = self.connections[key].peer;
                if peer.accepts(packet.len(peer.version)) {
                    self.write_shared(key, Lane::Express, Ticket::default(), |out, _| {
                        packet.encode(peer.version, out.own())
                    });
                }
            }
        }
    }
}

fn is_wanted(view: &View<'_>, client_id: &str) -> bool {
    view.tracers_of(client_id).next().is_some()
}

fn is_line(topic: &str) -> bool {
    topic.starts_with(TRACE_PREFIX)
}
