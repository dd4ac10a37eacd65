//! What has lately happened to each client on this node: its connections, and what it was refused.
//!
//! An open connection is not kept here, since it knows its own start. So a fleet that stays
//! connected costs nothing.

use std::net::SocketAddr;
use std::sync::Arc;

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::{ConnectionKey, Delivery};
use crate::broker::state::{Session, View};

/// Each [`EventLog`] keeps this many entries for one client.
const EVENTS_PER_CLIENT: usize = 32;
/// The bytes of each generation of the log of connections, and of the two logs of refusals.
const CONNECTION_BYTES: usize = 6 << 20;
const REFUSAL_BYTES: usize = 1 << 20;
/// A client chooses its user name and its topics, so they are cut to this many bytes.
const MAX_TEXT_LEN: usize = 256;

/// A Unix time in milliseconds, and below it 16 bits that order the events of one millisecond.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct EventTime(u64);

impl EventTime {
    /// A takeover has one time on two nodes, and this puts its connect after its disconnect.
    const LATE: u64 = 1 << 15;

    pub fn wall(self) -> u64 {
        self.0 >> 16
    }
}

/// What a connection has done so far.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct ConnectionFacts {
    pub connected_at: EventTime,
    /// The protocol level.
    pub version: u8,
    pub keep_alive: u16,
    /// How many PUBLISH packets came from the client, and how many went to it.
    pub received: u64,
    pub sent: u64,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct EventRecord {
    pub time: EventTime,
    pub kind: EventKind,
    pub address: Option<SocketAddr>,
    pub user: Option<Box<str>>,
    /// It is empty for a connection that is open.
    pub reason: Box<str>,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum EventKind {
    Open(ConnectionFacts),
    /// The facts are lost if the connection's node went with it.
    Ended(Option<ConnectionFacts>),
    /// A login has no topic.
    Refused(Option<Box<str>>),
}

impl EventRecord {
    pub fn topic(&self) -> Option<&str> {
        match &self.kind {
            EventKind::Refused(topic) => topic.as_deref(),
            _ => None,
        }
    }

    fn size(&self) -> usize {
        let texts = [self.user.as_deref(), self.topic(), Some(&self.reason)];
        size_of::<Self>() + texts.into_iter().flatten().map(str::len).sum::<usize>()
    }
}

/// The last events of the clients that had any most recently.
///
/// A client with a new event moves to the young generation. Once that is full, the old one is
/// forgotten and the young one takes its place.
#[derive(Default)]
struct EventLog<const GENERATION_BYTES: usize> {
    young: HashMap<Arc<str>, Vec<EventRecord>>,
    old: HashMap<Arc<str>, Vec<EventRecord>>,
    young_bytes: usize,
}

impl<const GENERATION_BYTES: usize> EventLog<GENERATION_BYTES> {
    fn push(&mut self, client_id: &Arc<str>, event: EventRecord) {
        if self.young_bytes >= GENERATION_BYTES {
            (self.old, self.young_bytes) = (std::mem::take(&mut self.young), 0);
        }
        let events = self.young.entry(client_id.clone()).or_insert_with(|| {
            let earlier = self.old.remove(client_id).unwrap_or_default();
            // A hash table may be half empty.
            self.young_bytes += 2 * size_of::<(Arc<str>, Vec<EventRecord>)>() + client_id.len();
            self.young_bytes += earlier.iter().map(EventRecord::size).sum::<usize>();
            earlier
        });
        if events.len() == EVENTS_PER_CLIENT {
            self.young_bytes -= events.remove(0).size();
        }
        self.young_bytes += event.size();
        events.reserve_exact(1);
        events.push(event);
    }

    fn of(&self, client_id: &str) -> &[EventRecord] {
        let events = (self.young.get(client_id)).or_else(|| self.old.get(client_id));
        events.map_or(&[], Vec::as_slice)
    }
}

/// There are three logs, so that strangers who guess passwords push out nothing else, and a client
/// that is refused all day still shows why it was disconnected.
#[derive(Default)]
pub struct ClientEvents {
    connections: EventLog<CONNECTION_BYTES>,
    refused_logins: EventLog<REFUSAL_BYTES>,
    refused_topics: EventLog<REFUSAL_BYTES>,
    last_time: EventTime,
}

impl ClientEvents {
    fn next_time(&mut self, wall: u64, rank: u64) -> EventTime {
        let next = match self.last_time.wall() == wall {
            true => self.last_time.0 + 1,
            false => 0,
        };
        self.last_time = EventTime(next.max(wall << 16 | rank));
        self.last_time
    }
}

/// Whom an event or a line of a trace is about.
#[derive(Clone, Copy)]
pub struct ClientLabel<'a> {
    pub client_id: &'a Arc<str>,
    pub user: Option<&'a str>,
    pub address: Option<SocketAddr>,
}

impl<'a> ClientLabel<'a> {
    fn of(session: &'a Session, address: Option<SocketAddr>) -> Self {
        Self {
            client_id: &session.client_id,
            user: session.identity.user(),
            address,
        }
    }
}

pub fn shorten(text: &str) -> &str {
    &text[..text.floor_char_boundary(MAX_TEXT_LEN)]
}

impl Delivery {
    pub(super) fn note_connected(&mut self, view: &View<'_>, key: ConnectionKey) {
        let time = (self.client_events).next_time(view.now.wall, EventTime::LATE);
        self.connections[key].facts.connected_at = time;
    }

    /// Notes why a connection ends, unless it has no session or that has been noted already.
    pub(super) fn note_disconnected(
        &mut self,
        view: &View<'_>,
        key: ConnectionKey,
        cause: &str,
        why: &str,
    ) {
        let connection = &mut self.connections[key];
        if let Some(session) = connection.session
            && !std::mem::replace(&mut connection.has_noted_end, true)
        {
            let client = ClientLabel::of(&view.sessions()[session], Some(connection.address));
            let kind = EventKind::Ended(Some(connection.facts));
            self.note(view, client, kind, [cause, ": ", why].concat());
        }
    }

    /// Every node notes this, since the one that had the connection may never say.
    pub(super) fn note_node_lost(&mut self, view: &View<'_>, session: &Session) {
        let why = "connection-lost: its node stopped, or lost touch with the cluster";
        let kind = EventKind::Ended(None);
        self.note(view, ClientLabel::of(session, None), kind, why.into());
    }

    /// Notes that a login, or else something on `topic`, was refused.
    pub(super) fn note_refused(
        &mut self,
        view: &View<'_>,
        client: ClientLabel<'_>,
        topic: Option<&str>,
        why: &str,
    ) {
        if !client.client_id.is_empty() {
            let kind = EventKind::Refused(topic.map(|it| shorten(it).into()));
            self.note(view, client, kind, shorten(why).into());
        }
    }

    /// As `note_refused`, for a client that has been let in.
    pub(super) fn note_refused_topic(
        &mut self,
        view: &View<'_>,
        client_id: &str,
        user: Option<&str>,
        topic: &str,
        why: &str,
    ) {
        let connection = (self.connection_of(view, client_id)).map(|it| &self.connections[it]);
        let client = ClientLabel {
            client_id: &connection.map_or_else(|| client_id.into(), |it| it.client_id.clone()),
            user,
            address: connection.map(|it| it.address),
        };
        self.note_refused(view, client, Some(topic), why);
    }

    fn note(&mut self, view: &View<'_>, client: ClientLabel<'_>, kind: EventKind, reason: String) {
        let event = EventRecord {
            time: self.client_events.next_time(view.now.wall, 0),
            kind,
            address: client.address,
            user: client.user.map(|it| shorten(it).into()),
            reason: reason.into(),
        };
        self.trace_event(view, client.client_id, &event);
        let (logs, client_id) = (&mut self.client_events, client.client_id);
        match event.kind {
            EventKind::Refused(None) => logs.refused_logins.push(client_id, event),
            EventKind::Refused(Some(_)) => logs.refused_topics.push(client_id, event),
            _ => logs.connections.push(client_id, event),
        }
    }

    /// All that this node knows of a client, in no order.
    pub(super) fn events_of(&self, view: &View<'_>, client_id: &str) -> Vec<EventRecord> {
        let logs = &self.client_events;
        let mut events = [
            logs.connections.of(client_id),
            logs.refused_logins.of(client_id),
            logs.refused_topics.of(client_id),
        ]
        .concat();
        events.extend(self.connection_of(view, client_id).map(|key| {
            let connection = &self.connections[key];
            let user = self.session_of(view, key).identity.user();
            EventRecord {
                time: connection.facts.connected_at,
                kind: EventKind::Open(connection.facts),
                address: Some(connection.address),
                user: user.map(|it| shorten(it).into()),
                reason: "".into(),
            }
        }));
        events
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_log_keeps_its_bound_and_the_clients_that_were_heard_of_last() {
        const BYTES: usize = 64 << 10;
        let event = |number| EventRecord {
            time: EventTime(number),
            kind: EventKind::Refused(None),
            address: None,
            user: None,
            reason: "x".repeat(100).into(),
        };
        let mut log = EventLog::<BYTES>::default();
        for number in 0..10_000 {
            log.push(&number.to_string().into(), event(number));
            log.push(&"regular".into(), event(number));
            let events = log.young.values().chain(log.old.values()).flatten();
            assert!(events.map(EventRecord::size).sum::<usize>() <= 2 * BYTES);
        }
        assert_eq!((log.of("0").len(), log.of("9900").len()), (0, 1));
        let times = log.of("regular").iter().map(|it| it.time.0);
        assert!(times.eq(10_000 - EVENTS_PER_CLIENT as u64..10_000));
    }
}
