//! Sending a message that has just been published to the sessions that are connected here.

use std::collections::BTreeMap;

use super::buffer::SendBuffer;
use super::output::Lane;
use super::send::packet_for;
use super::sharing::{Backing, MIN_SPLICED, Sharing, Verbatim};
use super::{ConnectionKey, Delivery};
use crate::broker::state::{
    Command, ConsumerKey, DeliveryOptions, DropCause, InFlight, Matches, Outbox, OwnedMessage,
    Route, RouteTarget, SessionKey, Source, Via, View, is_store_topic,
};
use crate::config::SlowConsumer;
use crate::log::{Message, Ticket};
use crate::mqtt::encode::OutgoingPublish;
use crate::mqtt::{QoS, Version};

/// For fewer subscribers, encoding a packet ahead saves nothing.
const MIN_SHARERS: usize = 8;

/// A small message with the default [`DeliveryOptions`], encoded once for all who get it so: first
/// for MQTT 3, and then for MQTT 5.
#[derive(Default)]
pub struct SharedPacket([Vec<u8>; 2]);

/// A message on its way to subscribers at QoS 0, with all that is the same for each of them.
struct Live<'a> {
    message: &'a Message<'a>,
    options: &'a DeliveryOptions,
    /// Where the packet that brought it is, if those options leave that as it is.
    verbatim: Option<Verbatim>,
    encoded: Option<&'a SharedPacket>,
    /// It is dropped for a connection that has this much unsent.
    share: usize,
    lane: Lane,
    ticket: Ticket,
    clock: u64,
}

impl Live<'_> {
    #[inline]
    fn packet(&self) -> OutgoingPublish<'_> {
        packet_for(self.message, self.options, self.clock)
    }

    #[inline(always)]
    fn put(&self, out: &mut SendBuffer, sharing: &mut Sharing, version: Version) {
        let is_v5 = version == Version::V5;
        match (&self.verbatim, self.encoded) {
            (Some(it), _) if it.is_v5 == is_v5 && sharing.forward(out, &it.bytes) => {}
            (_, Some(encoded)) => out.own().extend_from_slice(&encoded.0[usize::from(is_v5)]),
            _ => self.encode(out, sharing, version),
        }
    }

    #[inline(never)]
    fn encode(&self, out: &mut SendBuffer, sharing: &mut Sharing, version: Version) {
        sharing.put(out, &self.packet(), version, Backing::Routed);
    }
}

impl Delivery {
    #[inline(always)]
    pub(super) fn route(&mut self, view: &View<'_>, route: &Route, message: &Message<'_>) {
        self.sharing.begin_message();
        self.routed = self.routed.wrapping_add(route.targets.len());
        if message.owed {
            self.holders.queued += route.targets.len();
        }
        if route.targets.len() >= MIN_SHARERS && message.size() < MIN_SPLICED {
            self.fan_out(view, route, message);
        } else {
            self.route_to_sessions(view, route, message, None);
        }
    }

    /// Routes a small message, copying one packet to those who get it plainly at QoS 0.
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
        self.route_to_sessions(view, route, message, Some(&shared));
        self.shared_packet = shared;
    }

    #[inline(always)]
    fn route_to_sessions(
        &mut self,
        view: &View<'_>,
        route: &Route,
        message: &Message<'_>,
        encoded: Option<&SharedPacket>,
    ) {
        let (all_may_read, defaults) =
            (route.all_may_read == Some(true), DeliveryOptions::default());
        let plain = Live {
            verbatim: self.sharing.verbatim.clone().filter(|it| it.is_of(message)),
            encoded,
            ..self.live(view, message, &defaults)
        };
        for (target, matches) in route.by_target() {
            if let RouteTarget::Session(session) = target
                && let Some(&key) = self.attached.get(session)
                && (all_may_read || view.sessions()[session].may_read(message.topic))
            {
                match matches {
                    [(_, Some(options))] if options.has_default_options_for(message) => {
                        self.send_live(view, key, &plain)
                    }
                    _ => self.route_to(view, key, session, matches, message),
                }
            }
        }
    }

    /// Retains a statistic for this node's subscribers.
    pub fn retain_statistic(&mut self, message: &Message<'_>) {
        match message.payload {
            [] => _ = self.sys_retained.remove(message.topic.as_bytes()),
            _ => self.sys_retained.insert(OwnedMessage::new(message, 0)),
        }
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
            return self.send_live_with(view, key, message, &options);
        }
        let outgoing = self.connections[key].outgoing();
        let is_next =
            outgoing.is_idle() && outgoing.outbox.owed() < view.rules().sessions.backlog_limit();
        if is_next && self.has_room(key, options.qos) {
            if self.sharing.has_room_for_routed(message) {
                let entry = InFlight::new(Source::Log(message.offset), options, Via::Plain);
                self.send(view, key, message, Backing::Routed, entry);
                return;
            }
            // It has no output or acknowledgement to come back for.
            self.wake(key);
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
        let mut queued = BTreeMap::<RouteTarget, u64>::new();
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
                    RouteTarget::Session(key) => self.backlog_len(view, key),
                    RouteTarget::Consumer(key) => view.consumers()[key].backlog_len(),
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
        let has_room = |&(_, key): &(usize, ConnectionKey)| self.output_has_room(key);
        let Some(mut chosen) = here(member) else {
            return;
        };
        if !has_room(&chosen) && view.consumers()[consumer].settings().order_by.is_none() {
            let others = view.candidates(consumer, self.readers[consumer].spare_turn, message);
            chosen = (others.filter_map(|(index, _)| here(index)).find(has_room)).unwrap_or(chosen);
            self.readers[consumer].spare_turn = chosen.0 + 1;
        }
        self.send_live_with(
            view,
            chosen.1,
            message,
            &DeliveryOptions::of(message, members[chosen.0].1),
        );
    }

    #[inline(always)]
    fn live<'a>(
        &self,
        view: &View<'_>,
        message: &'a Message<'a>,
        options: &'a DeliveryOptions,
    ) -> Live<'a> {
        // A key's new value must not be seen before it is on disk.
        let (lane, ticket) = match is_store_topic(message.topic) {
            true => (Lane::Delivery, view.ticket()),
            false => (Lane::Express, Ticket::default()),
        };
        Live {
            message,
            options,
            verbatim: None,
            encoded: None,
            share: match self.sharing.has_room_for_routed(message) {
                true => self.output_share(),
                false => 0,
            },
            lane,
            ticket,
            clock: view.now.clock,
        }
    }

    #[inline(never)]
    fn send_live_with(
        &mut self,
        view: &View<'_>,
        key: ConnectionKey,
        message: &Message<'_>,
        options: &DeliveryOptions,
    ) {
        self.send_live(view, key, &self.live(view, message, options));
    }

    /// Sends a message at QoS 0, which is now or never.
    #[inline(always)]
    fn send_live(&mut self, view: &View<'_>, key: ConnectionKey, live: &Live<'_>) {
        let connection = &mut self.connections[key];
        let (peer, deferred) = (connection.peer, connection.output.deferred_len());
        let waiting = connection.output.len() + deferred;
        if waiting >= self.limits.max_output_buffer
            || waiting + self.pressure.weigh(connection.unsent) >= live.share
        {
            return self.drop_live(view, key, waiting);
        } else if !peer.surely_accepts(live.message.size(), live.options.ids.len())
            && !peer.accepts(live.packet().len(peer.version))
        {
            return self.count_drop_for(view, key, DropCause::TooLarge);
        }
        self.stats.messages_sent += 1;
        connection.facts.sent += 1;
        let is_resuming = (connection.outgoing.as_ref()).is_some_and(|it| it.is_resuming());
        let out = if deferred > 0 || is_resuming {
            connection.output.defer(live.ticket, &mut self.pool)
        } else {
            connection.buffer(
                key,
                live.lane,
                live.ticket,
                &mut self.storage,
                &mut self.pool,
                &mut self.woken,
            )
        };
        out.fill(|out| live.put(out, &mut self.sharing, peer.version));
    }

    #[cold]
    fn drop_live(&mut self, view: &View<'_>, key: ConnectionKey, waiting: usize) {
        if waiting < self.limits.max_output_buffer {
            self.note_drop_for_room(view.now.clock);
        }
        self.count_drop_for(view, key, DropCause::BufferFull);
    }
}
