//! Sending a message that has just been published to the sessions that are connected here.

use std::collections::BTreeMap;

use super::output::Lane;
use super::send::{PACED_BYTES, packet_for};
use super::{ConnectionKey, Delivery};
use crate::broker::state::{
    Command, ConsumerKey, DeliveryOptions, DropCause, InFlight, Matches, Outbox, OwnedMessage,
    Route, SessionKey, Source, Target, Via, View, is_store_topic,
};
use crate::config::SlowConsumer;
use crate::log::{Message, Ticket};
use crate::mqtt::encode::OutgoingPublish;
use crate::mqtt::{QoS, Version};

/// For fewer subscribers, or a larger message, encoding it ahead saves nothing.
const MIN_SHARERS: usize = 8;
const MAX_SHARED_BYTES: usize = 4 << 10;

/// A PUBLISH at QoS 0, for a client of any version.
trait LivePacket {
    fn len(&self, version: Version) -> usize;
    fn encode(&self, version: Version, out: &mut Vec<u8>);
}

impl LivePacket for OutgoingPublish<'_> {
    #[inline]
    fn len(&self, version: Version) -> usize {
        OutgoingPublish::len(self, version)
    }

    #[inline]
    fn encode(&self, version: Version, out: &mut Vec<u8>) {
        OutgoingPublish::encode(self, version, out);
    }
}

/// A message with the default [`DeliveryOptions`], encoded once for all who get it so: first for
/// MQTT 3, and then for MQTT 5.
#[derive(Default)]
pub struct SharedPacket([Vec<u8>; 2]);

impl LivePacket for SharedPacket {
    #[inline]
    fn len(&self, version: Version) -> usize {
        self.0[usize::from(version == Version::V5)].len()
    }

    #[inline]
    fn encode(&self, version: Version, out: &mut Vec<u8>) {
        out.extend_from_slice(&self.0[usize::from(version == Version::V5)]);
    }
}

impl Delivery {
    #[inline(always)]
    pub(super) fn route(&mut self, view: &View<'_>, route: &Route, message: &Message<'_>) {
        if message.owed {
            self.holders.queued += route.targets.len();
        }
        let all_may_read = route.all_may_read == Some(true);
        if all_may_read && route.targets.len() >= MIN_SHARERS && message.size() <= MAX_SHARED_BYTES
        {
            return self.fan_out(view, route, message);
        }
        for (target, matches) in route.by_target() {
            if let Target::Session(session) = target
                && let Some(&key) = self.attached.get(session)
                && (all_may_read || view.sessions()[session].may_read(message.topic))
            {
                match matches {
                    [(_, Some(options))] if options.has_default_options_for(message) => {
                        let defaults = DeliveryOptions::default();
                        self.send_live_packet(
                            view,
                            key,
                            message.topic,
                            &packet_for(message, &defaults, view.now.clock),
                        );
                    }
                    _ => self.route_to(view, key, session, matches, message),
                }
            }
        }
    }

    /// Routes a message that all may read, copying one packet to those who get it plainly at QoS 0.
    #[inline(never)]
    fn fan_out(&mut self, view: &View<'_>, route: &Route, message: &Message<'_>) {
        let (mut shared, defaults) = (
            std::mem::take(&mut self.shared_packet),
            DeliveryOptions::default(),
        );
        let packet = packet_for(message, &defaults, view.now.clock);
        for (version, bytes) in [Version::V311, Version::V5].into_iter().zip(&mut shared.0) {
            bytes.clear();
            packet.encode(version, bytes);
        }
        for (target, matches) in route.by_target() {
            if let Target::Session(session) = target
                && let Some(&key) = self.attached.get(session)
            {
                match matches {
                    [(_, Some(options))] if options.has_default_options_for(message) => {
                        self.send_live_packet(view, key, message.topic, &shared);
                    }
                    _ => self.route_to(view, key, session, matches, message),
                }
            }
        }
        self.shared_packet = shared;
    }

    /// Retains a statistic for this node's subscribers.
    pub fn retain_statistic(&mut self, message: &Message<'_>) {
        self.sys_retained.insert(OwnedMessage::new(message, 0));
    }

    /// Sends a QoS 0 message that no command has published to this node's plain subscriptions.
    pub fn route_locally(&mut self, view: &View<'_>, message: &Message<'_>) {
        self.route(view, &view.route_of(message.topic), message);
    }

    /// The caller has checked that the session may read the message.
    #[inline]
    fn route_to(
        &mut self,
        view: &View<'_>,
        key: ConnectionKey,
        session: SessionKey,
        matches: &Matches,
        message: &Message<'_>,
    ) {
        let Some(options) = view.sessions()[session].options_for(matches, message) else {
            return;
        };
        if options.qos == QoS::AtMostOnce {
            return self.send_live(view, key, message, &options);
        }
        let outgoing = self.connections[key].outgoing();
        let is_next =
            outgoing.is_idle() && outgoing.outbox.owed() < view.rules().sessions.backlog_limit();
        if is_next && self.has_room(key, options.qos) {
            self.send(
                view,
                key,
                message,
                InFlight::new(Source::Log(message.offset), options, Via::Plain),
            );
            return;
        }
        let outbox = &mut self.connections[key].outgoing().outbox;
        outbox
            .backlog
            .push(message.offset, message.size(), &options);
        if outbox.owed() <= view.backlog_limit() {
            return;
        } else if view.rules().sessions.overflow() == SlowConsumer::Disconnect {
            return self.propose_end_of_overflowed(session);
        }
        // Under backpressure this is reached only by what cannot be refused, such as a will.
        outbox.backlog.pop();
        self.count_drop_for(view, key, DropCause::BacklogFull);
        self.touch(key);
    }

    #[cold]
    pub(super) fn propose_end_of_overflowed(&mut self, session: SessionKey) {
        if self.role.is_member && self.overflowed.insert(session) {
            self.propose(Command::EndOverflowed(session));
        }
    }

    pub(super) fn count_overflowed(&mut self, view: &View<'_>, session: SessionKey) {
        let (client, dropped) = (
            &view.sessions()[session].client_id,
            self.backlog_len(view, session),
        );
        tracing::warn!(
            ?client,
            dropped,
            "ending a session: the session has reached sessions.max_backlog"
        );
        self.stats.dropped[DropCause::BacklogFull as usize] += dropped;
    }

    /// A session's outbox as well as this node knows it.
    pub fn outbox_of<'a>(&'a self, view: &'a View<'_>, session: SessionKey) -> Option<&'a Outbox> {
        match self.attached.get(session) {
            Some(&key) => self.connections[key].outgoing.as_ref().map(|it| &it.outbox),
            None => view.sessions()[session].outbox.as_deref(),
        }
    }

    /// How many messages a session is owed on plain subscriptions, those in flight included.
    pub fn backlog_len(&self, view: &View<'_>, session: SessionKey) -> u64 {
        self.outbox_of(view, session).map_or(0, Outbox::owed)
    }

    /// Whether a session or a group has no room for its share of `messages`.
    pub(super) fn overflows_backlog(&self, view: &View<'_>, messages: &[Message<'_>]) -> bool {
        let mut queued = BTreeMap::<Target, u64>::new();
        messages.iter().filter(|it| it.qos > 0).any(|message| {
            let route = view.route_of(message.topic);
            let message = &Message {
                in_history: route.in_history,
                ..*message
            };
            let mut owed_it = route
                .by_target()
                .filter(|&(target, matches)| view.would_queue(target, matches, message));
            owed_it.any(|(target, _)| {
                let owed = queued.entry(target).or_insert_with(|| match target {
                    Target::Session(key) => self.backlog_len(view, key),
                    Target::Consumer(key) => view.consumers()[key].backlog_len(),
                });
                *owed += 1;
                *owed > view.rules().sessions.backlog_limit()
            })
        })
    }

    /// The node of the member whose turn it is sends the message. If that member has no room, one of
    /// the others here that has gets it instead.
    pub(super) fn send_live_to_group(
        &mut self,
        view: &View<'_>,
        consumer: ConsumerKey,
        member: usize,
        message: &Message<'_>,
    ) {
        let members = &view.consumers()[consumer].members;
        let here = |index: usize| Some((index, *self.attached.get(members[index].0)?));
        let has_room =
            |&(_, key): &(usize, ConnectionKey)| self.connections[key].output.len() < PACED_BYTES;
        let Some(mut chosen) = here(member) else {
            return;
        };
        if !has_room(&chosen) {
            let others = view.candidates(consumer, self.readers[consumer].spare_turn, message);
            chosen = (others.filter_map(|(index, _)| here(index)).find(has_room)).unwrap_or(chosen);
            self.readers[consumer].spare_turn = chosen.0 + 1;
        }
        self.send_live(
            view,
            chosen.1,
            message,
            &DeliveryOptions::of(message, members[chosen.0].1),
        );
    }

    /// Sends a message at QoS 0, which is now or never.
    #[inline]
    fn send_live(
        &mut self,
        view: &View<'_>,
        key: ConnectionKey,
        message: &Message<'_>,
        options: &DeliveryOptions,
    ) {
        let packet = packet_for(message, options, view.now.clock);
        self.send_live_packet(view, key, message.topic, &packet);
    }

    #[inline(always)]
    fn send_live_packet(
        &mut self,
        view: &View<'_>,
        key: ConnectionKey,
        topic: &str,
        packet: &impl LivePacket,
    ) {
        let connection = &mut self.connections[key];
        let (peer, output) = (connection.peer, &mut connection.output);
        if output.len() + output.deferred_len() >= self.limits.max_output_buffer {
            return self.count_drop_for(view, key, DropCause::BufferFull);
        } else if !peer.accepts(packet.len(peer.version)) {
            return self.count_drop_for(view, key, DropCause::TooLarge);
        }
        self.stats.messages_sent += 1;
        // A key's new value must not be seen before it is on disk.
        let (lane, ticket) = match is_store_topic(topic) {
            true => (Lane::Delivery, view.ticket()),
            false => (Lane::Express, Ticket::default()),
        };
        if output.deferred_len() > 0
            || connection
                .outgoing
                .as_ref()
                .is_some_and(|it| it.is_resuming())
        {
            return packet.encode(peer.version, output.defer(ticket));
        }
        self.write(key, lane, ticket, |out, peer| {
            packet.encode(peer.version, out)
        });
    }
}
