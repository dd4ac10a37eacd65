//! Opening a link for another broker's bridge, and the bridge that this broker serves it in return.

use super::Bridge;
use crate::api::REQUEST_PREFIX;
use crate::broker::state::publish::Unacknowledged;
use crate::broker::state::session_memory::subscription_size;
use crate::broker::state::work::SUBSCRIPTION_WORK;
use crate::broker::state::{Context, Event, Refusal, SessionKey, State, turn_work};
use crate::mqtt::bridge::{BrokerId, OPEN_TOPIC, Opened};
use crate::mqtt::position::Position;
use crate::mqtt::{QoS, Reason};

/// Unacknowledged messages take no memory here, so a link's window can be wide enough for a slow path.
const WINDOW: u16 = 16_384;

/// A connection's wish to become a link.
pub struct LinkRequest {
    pub packet_id: u16,
    /// The key of the sender's position, and a hash of its user's name.
    pub source: u64,
    pub user: u64,
    /// They are valid and sorted, and each is here once.
    pub filters: Vec<String>,
    /// The id that this broker takes if it has none.
    pub broker: BrokerId,
}

fn size_of_filters(filters: &[String]) -> usize {
    filters.iter().map(|it| subscription_size(it, true)).sum()
}

impl Bridge {
    /// What it counts for towards `limits.max_session_memory`.
    pub(in crate::broker::state) fn session_size(&self) -> usize {
        self.session.map_or(0, |_| size_of_filters(&self.filters))
    }

    /// Whether the retained messages that it is owed are for the filter with this index.
    pub fn is_new_filter(&self, index: usize) -> bool {
        self.new_filters.is_empty() || self.new_filters.binary_search(&index).is_ok()
    }

    /// A filter that is added brings its retained messages, as a new subscription does.
    fn note_new_filters(&mut self, filters: &[String], serial: u64) {
        let is_unfinished = !self.retained.is_empty() || self.added_below.is_some();
        let is_new = |filter: &String| {
            let old = self.filters.binary_search(filter).ok();
            old.is_none_or(|index| is_unfinished && self.is_new_filter(index))
        };
        let new = Vec::from_iter((0..filters.len()).filter(|&index| is_new(&filters[index])));
        if new.is_empty() {
            (self.retained.start, self.added_below) = (self.retained.end, None);
        } else {
            self.added_below = Some(serial + 1);
        }
        self.new_filters = new;
    }
}

impl State {
    pub(in crate::broker::state) fn open_link(
        &mut self,
        cx: &mut Context<'_>,
        key: SessionKey,
        request: &LinkRequest,
    ) {
        let publish = Unacknowledged {
            session: key,
            qos: QoS::AtLeastOnce,
            packet_id: request.packet_id,
        };
        if let Err(Refusal { reason, why }) = self.authorize_link(cx, key, request) {
            cx.emit(self, Event::Refused("a bridge", key, OPEN_TOPIC, why));
            return self.acknowledge(cx, publish, reason, Some(why));
        }
        // A publisher could pass a message off as the link's own if one came by a subscription.
        let mut names = Vec::from_iter(self.sessions[key].subscriptions.keys().cloned());
        names.sort_unstable();
        (names.iter()).for_each(|name| _ = self.remove_subscription(cx, key, name));

        let number = self.sessions[key].number;
        self.identify(cx, request.broker);
        (self.bridges.sources).open(cx.journal, request.source, request.user, number);
        self.serve(cx, key, request);
        let opened = Opened {
            broker: self.bridges.id.unwrap_or(request.broker),
            bookmark: self.bridges.sources.bookmark(request.source),
            window: WINDOW,
        };
        cx.emit(self, Event::LinkOpened(key, opened));
        self.acknowledge(cx, publish, Reason::SUCCESS, None);
    }

    fn authorize_link(
        &self,
        cx: &Context<'_>,
        key: SessionKey,
        request: &LinkRequest,
    ) -> Result<(), Refusal> {
        let session = &self.sessions[key];
        if !session.is_durable {
            return Err(Refusal::forbidden("a bridge needs a durable session"));
        } else if session.subscriptions.len() * SUBSCRIPTION_WORK > turn_work().max(4096) {
            return Err(Refusal::quota("the session has too many subscriptions"));
        } else if request.filters.len() > self.rules.limits.max_subscriptions {
            return Err(Refusal::quota("limits.max_subscriptions is reached"));
        }
        for filter in &request.filters {
            self.check_levels(filter, Reason::TOPIC_NAME_INVALID)?;
            if filter.starts_with(REQUEST_PREFIX) || !session.rights().may_subscribe(filter) {
                return Err(Refusal::forbidden("the ACL denies the whole of a filter"));
            }
        }
        let served = self.served_bridge(session.number);
        let old_size = served.map_or(0, |it| self.consumers[it].as_bridge().session_size());
        // Opening a link again is how its backlog is drained, so it needs no room.
        if served.is_none() && !request.filters.is_empty() {
            cx.fullness.check()?;
        }
        let size = size_of_filters(&request.filters);
        self.check_room(session.size() + size, size.saturating_sub(old_size), true)
    }

    fn serve(&mut self, cx: &mut Context<'_>, session: SessionKey, request: &LinkRequest) {
        let (number, client_id) = (
            self.sessions[session].number,
            self.sessions[session].client_id.clone(),
        );
        let known = self.served_bridge(number);
        if request.filters.is_empty() {
            return known
                .into_iter()
                .for_each(|it| self.remove_consumer(cx, it));
        }
        let key = known.unwrap_or_else(|| self.add_bridge(cx, &client_id, Some(number)));
        if !self.consumers[key]
            .as_bridge()
            .follows(&request.filters, request.source)
        {
            let (filters, serial) = (request.filters.clone(), self.retained.serial);
            self.change_bridge(cx, key, |bridge| {
                if known.is_some() && bridge.filters != filters {
                    bridge.note_new_filters(&filters, serial);
                }
                bridge.follow(filters, request.source);
            });
        }
        if known.is_none() {
            self.start_bridge(cx, key, Position::Latest);
        }
    }

    /// Ends what a session that is ending has had as a link.
    pub(in crate::broker::state) fn end_link_of(&mut self, cx: &mut Context<'_>, session: u64) {
        self.bridges.sources.leave(cx.journal, session);
        if let Some(key) = self.served_bridge(session) {
            self.remove_consumer(cx, key);
        }
    }

    /// How many senders' positions this broker keeps.
    pub fn count_bridge_sources(&self) -> usize {
        self.bridges.sources.len()
    }
}
