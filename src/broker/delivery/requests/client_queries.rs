//! `client/events`, and the part of `session/get` that is about a connection.
//!
//! Each node knows only its own connections. So in a cluster the caller's node asks the others, and
//! replies once all have answered or their time is up.

use std::cmp::Reverse;

use foldhash::HashMap;

use super::{Requester, SessionRead};
use crate::api::{ClientEventJson, ClientEventList, Reply};
use crate::broker::delivery::Delivery;
use crate::broker::delivery::client_events::{EventKind, EventRecord};
use crate::broker::delivery::gossip::Gossip;

use crate::broker::delivery::timers::Timer;
use crate::broker::state::{Reveals, View};
use crate::store::WallTime;

/// How long other nodes have to answer.
const PATIENCE_MS: u64 = 2000;

/// They are by the number of the pending request, and none outlasts `PATIENCE_MS`.
pub(super) type ClientQueries = HashMap<u64, ClientQuery>;

pub(super) struct ClientQuery {
    /// What `session/get` has of the session. `client/events` has none.
    session: Option<Box<SessionRead>>,
    events: Vec<EventRecord>,
    /// How many nodes have yet to answer.
    unanswered: usize,
    deadline: u64,
}

impl ClientQuery {
    fn is_complete(&self) -> bool {
        let is_open = |it: &EventRecord| matches!(it.kind, EventKind::Open(_));
        self.unanswered == 0 || self.session.is_some() && self.events.iter().any(is_open)
    }
}

impl Delivery {
    pub(super) fn query_client(
        &mut self,
        view: &View<'_>,
        requester: Requester,
        client_id: &str,
        session: Option<Box<SessionRead>>,
    ) {
        let query = ClientQuery {
            session,
            events: self.events_of(view, client_id),
            unanswered: self.role.other_nodes,
            deadline: view.now.clock + PATIENCE_MS,
        };
        let pending = &mut self.requests.pending;
        if query.is_complete() || pending.check_room_for_read(&requester).is_err() {
            return self.answer_client_query(view, requester, query);
        }
        let number = pending.add_read(requester);
        self.move_timer(Timer::ClientQuery(number), None, Some(query.deadline));
        self.requests.client_queries.insert(number, query);
        self.gossip(&Gossip::Ask {
            query: number,
            client_id: client_id.into(),
        });
    }

    /// Takes one node's answer.
    pub(in crate::broker::delivery) fn take_events(
        &mut self,
        view: &View<'_>,
        number: u64,
        events: Vec<EventRecord>,
    ) {
        if let Some(query) = self.requests.client_queries.get_mut(&number) {
            query.events.extend(events);
            query.unanswered -= 1;
            if query.is_complete() {
                self.end_client_query(view, number);
            }
        }
    }

    pub(in crate::broker::delivery) fn end_client_query(&mut self, view: &View<'_>, number: u64) {
        if let Some(query) = self.requests.client_queries.remove(&number) {
            self.move_timer(Timer::ClientQuery(number), Some(query.deadline), None);
            if let Some(requester) = self.requests.pending.take_read(number) {
                self.answer_client_query(view, requester, query);
            }
        }
    }

    fn answer_client_query(&mut self, view: &View<'_>, requester: Requester, query: ClientQuery) {
        if let Some(read) = query.session {
            return self.count_for(view, requester, read.with_events(query.events));
        }
        let reply = events_reply(&query.events, query.unanswered > 0);
        self.requests.effort = self.requests.effort.wrapping_add(reply.size());
        self.reply(view, requester, reply, Reveals::Everything);
    }
}

fn events_reply(events: &[EventRecord], is_partial: bool) -> Reply {
    // A connection that has ended is two events in the reply.
    let mut shown = Vec::new();
    for event in events {
        match event.kind {
            EventKind::Open(_) => shown.push((event.time, "connected", event)),
            EventKind::Refused(_) => shown.push((event.time, "refused", event)),
            EventKind::Ended(facts) => {
                shown.push((event.time, "disconnected", event));
                shown.extend(facts.map(|it| (it.connected_at, "connected", event)));
            }
        }
    }
    shown.sort_by_key(|&(time, ..)| Reverse(time));
    // Every node has noted the loss of another.
    shown.dedup_by(|(a_time, _, a), (b_time, _, b)| {
        let is_loss = |it: &EventRecord| matches!(it.kind, EventKind::Ended(None));
        a_time.wall() == b_time.wall() && is_loss(a) && is_loss(b)
    });
    let events = shown
        .into_iter()
        .map(|(time, name, event)| ClientEventJson {
            time: WallTime(time.wall()),
            event: name,
            reason: (name != "connected").then_some(&event.reason),
            topic: event.topic(),
            address: event.address,
            user: event.user.as_deref(),
        });
    Reply::success(&ClientEventList {
        events: events.collect(),
        partial: is_partial.then_some(true),
    })
}
