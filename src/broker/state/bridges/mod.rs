//! Bridges: consumers that are owed every matching message, and send them to a peer in order.
//!
//! A bridge is a [`Consumer`] with no members. What it has yet to send is its backlog, so
//! checkpoints, recovery and the census treat it as they do a group. It is either in the
//! configuration, or *served* to another broker whose bridge has connected to this one.

mod position;
mod receive;
mod rules;
mod served;
mod steps;
mod stored;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use foldhash::HashMap;

pub use position::{Refill, RefillStep};
pub use receive::{Fetched, FetchedMessage};
pub use rules::{BridgeRules, hash_of};
pub use served::LinkRequest;
pub use steps::{BridgeCommand, BridgeProgress, BridgeStep};

use super::{
    Consumer, ConsumerKey, Context, DeliveryOptions, Event, Route, RouteTarget, Session, State,
    rows,
};
use crate::log::{Message, Offset};
use crate::mqtt::bridge::{Bookmark, BridgePosition, BrokerId};

use receive::Sources;

/// This bit is set in the origin of a message that a bridge has brought. The rest is the number of that
/// bridge's consumer, or of the session that it came by.
const BRIDGED: u64 = 1 << 55;

#[derive(Default)]
pub struct Bridge {
    /// A served bridge has the number of the session that it belongs to.
    pub session: Option<u64>,
    pub filters: Vec<String>,
    /// Whether it is owed new messages. One that has left the configuration is not.
    pub is_active: bool,
    /// Hashes that name the present peer, and the one that it last connected to.
    peer: u64,
    last_peer: u64,
    /// The epoch of the messages in the backlog. It is odd, and retained messages have the one below.
    pub epoch: u64,
    /// The offset at which the epoch began.
    floor: Offset,
    /// The serials of the retained messages that it has yet to send, before all else.
    pub retained: Range<u64>,
    /// The indexes of the filters that those are for, if only some are new. Otherwise it is empty.
    pub new_filters: Vec<usize>,
    /// The end serial of the retained messages for `new_filters`, until their epoch has begun.
    added_below: Option<u64>,
    /// The last message of this epoch that the peer has taken.
    delivered: Option<BridgePosition>,
    pub refill: Option<Refill>,
    /// The secret that goes with its position at a Caddis peer. It is 0 until a node has run it.
    pub token: u64,
    /// The last message stored from each Caddis peer, the latest peer last.
    inbound: Vec<(BrokerId, Bookmark)>,
    /// The id of the node that runs it.
    pub runner: Option<u64>,
    pub status: BridgeStatus,
    pub counts: BridgeCounts,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct BridgeStatus {
    pub is_connected: bool,
    pub error: Option<Arc<str>>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct BridgeCounts {
    pub sent: u64,
    pub received: u64,
    pub dead: u64,
}

#[derive(Default)]
pub struct Bridges {
    /// It is made when a bridge first needs it, so copies of an unused folder do not share one.
    id: Option<BrokerId>,
    named: BTreeMap<Arc<str>, ConsumerKey>,
    /// The served bridges, by their sessions' numbers.
    served: HashMap<u64, ConsumerKey>,
    sources: Sources,
}

/// Whether a bridge has brought the message from another broker.
#[inline]
pub fn is_bridged(message: &Message<'_>) -> bool {
    message.origin & BRIDGED != 0
}

impl Bridge {
    /// Whether its present peer has ever told it a stored position.
    pub fn has_shaken_hands(&self) -> bool {
        self.last_peer == self.peer
    }

    /// The last message that has been stored from a Caddis peer.
    pub fn received_from(&self, peer: BrokerId) -> Option<Bookmark> {
        let known = self.inbound.iter().find(|it| it.0 == peer);
        known.map(|it| it.1)
    }
}

impl Consumer {
    /// It panics unless the consumer is a bridge.
    #[inline]
    pub fn as_bridge(&self) -> &Bridge {
        self.bridge.as_ref().expect("the consumer is a bridge")
    }

    #[inline]
    fn bridge_mut(&mut self) -> &mut Bridge {
        self.bridge.as_mut().expect("the consumer is a bridge")
    }

    /// Whether it is a bridge from the configuration, which no limit on sessions applies to.
    pub fn is_named_bridge(&self) -> bool {
        (self.bridge.as_ref()).is_some_and(|it| it.session.is_none())
    }

    /// The name of a bridge in the configuration, or the client id that one is served to.
    pub fn bridge_name(&self) -> &str {
        self.name.split_once('/').map_or("", |(_, name)| name)
    }

    /// The origin of the messages that have come from this bridge's peer, which it does not send back.
    pub fn echo_origin(&self) -> u64 {
        BRIDGED | self.as_bridge().session.unwrap_or(self.number)
    }
}

impl State {
    pub fn broker_id(&self) -> Option<BrokerId> {
        self.bridges.id
    }

    /// The bridges that are or were in the configuration, by name.
    pub fn named_bridges(&self) -> &BTreeMap<Arc<str>, ConsumerKey> {
        &self.bridges.named
    }

    /// The bridge that is served to the session with this number.
    pub fn served_bridge(&self, session: u64) -> Option<ConsumerKey> {
        self.bridges.served.get(&session).copied()
    }

    /// How many messages the bridge that is served to a session has yet to send.
    pub fn served_backlog(&self, session: &Session) -> u64 {
        (self.served_bridge(session.number)).map_or(0, |it| self.consumers[it].backlog.len())
    }

    /// Whether a session is owed nothing by its plain subscriptions, nor as another broker's bridge.
    pub fn is_owed_nothing(&self, session: &Session) -> bool {
        session.is_owed_nothing() && self.served_backlog(session) == 0
    }

    /// The session that a bridge is served to.
    #[inline]
    pub fn session_served(&self, bridge: &Bridge) -> Option<&Session> {
        Some(&self.sessions[self.session_numbered(bridge.session?)?])
    }

    /// Whether a consumer is a bridge that is owed a message that matches its filters.
    #[inline]
    pub(super) fn bridge_wants(&self, key: ConsumerKey, message: &Message<'_>) -> bool {
        let consumer = &self.consumers[key];
        consumer.bridge.as_ref().is_some_and(|bridge| {
            let may_read = |session: &Session| session.may_read(message.topic);
            message.origin != consumer.echo_origin()
                && (bridge.session.is_none() || self.session_served(bridge).is_some_and(may_read))
        })
    }

    #[inline]
    pub(super) fn any_bridge_wants(&self, route: &Route, message: &Message<'_>) -> bool {
        route.has_consumers
            && route.targets.iter().any(
                |(target, _)| matches!(*target, RouteTarget::Consumer(it) if self.bridge_wants(it, message)),
            )
    }

    pub(super) fn queue_for_bridge(
        &mut self,
        cx: &mut Context<'_>,
        key: ConsumerKey,
        message: &Message<'_>,
    ) {
        if !message.owed || !self.bridge_wants(key, message) {
            return;
        } else if !self.consumers[key].is_named_bridge() {
            // Another broker is a client here, and `sessions.max_backlog` holds for it.
            return self.queue_for_group(cx, key, message);
        }
        let backlog = &mut self.consumers[key].backlog;
        backlog.push(message.offset, message.size(), &DeliveryOptions::default());
        cx.emit(self, Event::ConsumerChanged(key));
    }

    /// Makes, changes and stops bridges, so that they are as the rules have them.
    pub(super) fn configure_bridges(&mut self, cx: &mut Context<'_>) {
        let configured = self.rules.bridges.clone();
        for (name, key) in self.bridges.named.clone() {
            let is_active = self.consumers[key].as_bridge().is_active;
            if is_active && configured.iter().all(|it| it.name != *name) {
                self.change_bridge(cx, key, |bridge| {
                    bridge.is_active = false;
                    bridge.release();
                });
            }
        }
        for rules in configured {
            let known = self.bridges.named.get(&*rules.name).copied();
            if known.is_some_and(|it| {
                self.consumers[it]
                    .as_bridge()
                    .follows(&rules.filters, rules.peer)
            }) {
                continue;
            }
            let key = known.unwrap_or_else(|| self.add_bridge(cx, &rules.name, None));
            self.change_bridge(cx, key, |bridge| bridge.follow(rules.filters, rules.peer));
            if known.is_none() {
                self.start_bridge(cx, key, rules.from);
            }
        }
    }

    fn add_bridge(
        &mut self,
        cx: &mut Context<'_>,
        name: &str,
        session: Option<u64>,
    ) -> ConsumerKey {
        let kind = session.map_or("$bridge", |_| "$bridge-to");
        let number = self.next_number(cx);
        let key = self.add_consumer(cx, number, format!("{kind}/{name}").into());
        self.consumers[key].is_stored = true;
        let bridge = Bridge {
            session,
            ..Bridge::default()
        };
        self.attach_bridge(key, bridge);
        key
    }

    /// Makes a consumer a bridge, or gives one that is another state.
    fn attach_bridge(&mut self, key: ConsumerKey, bridge: Bridge) {
        self.set_routed(key, false);
        let consumer = &mut self.consumers[key];
        match bridge.session {
            Some(session) => self.bridges.served.insert(session, key),
            None => (self.bridges.named).insert(consumer.bridge_name().into(), key),
        };
        if consumer.bridge.replace(bridge.into()).is_none() {
            // Every consumer starts with its name as its filter.
            self.router
                .remove(&consumer.filter, RouteTarget::Consumer(key));
        }
        self.set_routed(key, true);
    }

    /// Undoes `attach_bridge` for a consumer that is about to be removed.
    pub(super) fn detach_bridge(&mut self, cx: &mut Context<'_>, key: ConsumerKey) {
        self.set_routed(key, false);
        let consumer = &self.consumers[key];
        let Some(bridge) = &consumer.bridge else {
            return;
        };
        match bridge.session {
            Some(session) => self.bridges.served.remove(&session),
            None => self.bridges.named.remove(consumer.bridge_name()),
        };
        (cx.journal).delete(rows::BRIDGES, &rows::key(consumer.number, &[]));
        cx.emit(self, Event::BridgeChanged(key));
    }

    /// Puts a bridge's filters into the router and into the count of sessions' memory, or takes them out.
    fn set_routed(&mut self, key: ConsumerKey, is_routed: bool) {
        let Some(bridge) = &self.consumers[key].bridge else {
            return;
        };
        for filter in bridge.filters.iter().filter(|_| bridge.is_active) {
            match is_routed {
                true => self.router.add(filter, RouteTarget::Consumer(key), None),
                false => self.router.remove(filter, RouteTarget::Consumer(key)),
            }
        }
        match is_routed {
            true => self.session_memory += bridge.session_size(),
            false => self.session_memory -= bridge.session_size(),
        }
    }

    /// Makes a change that may be to a bridge's filters.
    fn change_bridge(
        &mut self,
        cx: &mut Context<'_>,
        key: ConsumerKey,
        change: impl FnOnce(&mut Bridge),
    ) {
        self.set_routed(key, false);
        let consumer = &mut self.consumers[key];
        change(consumer.bridge_mut());
        consumer.version += 1;
        self.set_routed(key, true);
        self.bridge_changed(cx, key);
    }

    /// Stores a change that must be on disk before the bridge sends more.
    fn bridge_changed(&mut self, cx: &mut Context<'_>, key: ConsumerKey) {
        self.store_bridge(cx, key);
        cx.emit(self, Event::BridgeChanged(key));
    }

    /// Frees the bridges that a node ran, or with `None` all, for another to take over.
    pub(super) fn release_bridges(&mut self, cx: &mut Context<'_>, node: Option<u64>) {
        for key in Vec::from_iter(self.bridges.named.values().copied()) {
            let bridge = self.consumers[key].bridge_mut();
            if bridge.runner.is_some() && (node.is_none() || bridge.runner == node) {
                bridge.release();
                self.bridge_changed(cx, key);
            }
        }
    }

    /// Whether a consumer is a bridge that lasts. After damage, a served one may lack its session.
    pub(super) fn is_lasting_bridge(&self, key: ConsumerKey) -> bool {
        (self.consumers[key].bridge.as_ref())
            .is_some_and(|it| it.session.is_none() || self.session_served(it).is_some())
    }

    fn identify(&mut self, cx: &mut Context<'_>, proposed: BrokerId) {
        if self.bridges.id.is_none() {
            self.bridges.id = Some(proposed);
            (cx.journal).put(rows::BROKER, rows::BROKER_ID, &proposed.0.to_be_bytes());
        }
    }
}

impl Bridge {
    fn follows(&self, filters: &[String], peer: u64) -> bool {
        self.is_active && self.filters == filters && self.peer == peer
    }

    fn follow(&mut self, filters: Vec<String>, peer: u64) {
        if let Some(refill) = self.refill.as_mut().filter(|_| self.filters != filters) {
            refill.start_again();
        }
        (self.filters, self.peer, self.is_active) = (filters, peer, true);
    }

    fn release(&mut self) {
        (self.runner, self.status) = Default::default();
    }
}
