//! Ending many connections at once, a turn at a time.
//!
//! A disconnect may publish a will, delete keys and end a session. Past a turn's work, a connection
//! is only cut off from its session. Its disconnect and the closing of its socket wait in a queue.

use std::collections::{BTreeMap, VecDeque};

use crate::broker::delivery::connection::Phase;
use crate::broker::delivery::{ConnectionKey, Delivery};
use crate::broker::state::{ClientAction, Command, DisconnectCause, SessionKey, View, turn_work};

/// A turn's work of disconnects may pass the queue in this time.
const PERIOD_MS: u64 = 10;

#[derive(Default)]
pub(super) struct Departures {
    waiting: BTreeMap<SessionKey, Departure>,
    /// The sessions of `waiting` in order of arrival, and any that were let through early.
    queue: VecDeque<SessionKey>,
    /// The work that has passed the queue in this period.
    work: usize,
    period_end: u64,
    /// The session and the epoch of the last disconnect that was proposed.
    last: Option<(SessionKey, u64)>,
}

struct Departure {
    connection: ConnectionKey,
    epoch: u64,
    cause: DisconnectCause,
}

impl Delivery {
    /// Proposes the disconnect of an open connection, or queues it and returns false.
    pub(in crate::broker::delivery) fn depart(
        &mut self,
        view: &View<'_>,
        key: ConnectionKey,
        session: SessionKey,
        cause: DisconnectCause,
    ) -> bool {
        let clock = view.now.clock;
        if clock >= self.arrivals.departures.period_end && !self.is_departure_under_way(view) {
            (
                self.arrivals.departures.work,
                self.arrivals.departures.period_end,
            ) = (0, clock + PERIOD_MS);
        }
        let departure = Departure {
            connection: key,
            epoch: self.connections[key].epoch,
            cause,
        };
        let may_pass = !self.has_departures() && self.arrivals.departures.work < turn_work();
        if may_pass || self.has_heir(key) {
            self.arrivals.departures.work += view.work_of_leaving(session);
            self.propose_disconnect(session, &departure);
            return true;
        }
        self.arrivals.departures.waiting.insert(session, departure);
        self.arrivals.departures.queue.push_back(session);
        false
    }

    #[inline]
    pub fn has_departures(&self) -> bool {
        !self.arrivals.departures.queue.is_empty()
    }

    #[inline]
    pub fn are_departures_due(&self, view: &View<'_>) -> bool {
        self.has_departures() && !self.is_departure_under_way(view)
    }

    /// Whether a disconnect has been proposed and not applied. In a cluster that paces the turns.
    fn is_departure_under_way(&self, view: &View<'_>) -> bool {
        self.arrivals
            .departures
            .last
            .is_some_and(|(session, epoch)| {
                let link = view.sessions().get(session).and_then(|it| it.link);
                link.is_some_and(|link| (link.node, link.epoch) == (self.role.node, epoch))
            })
    }

    pub fn continue_departures(&mut self, view: &View<'_>) {
        if self.are_departures_due(view) {
            self.release_departures(view, turn_work());
        }
    }

    /// Proposes the oldest disconnects, for at most `work`.
    pub(in crate::broker::delivery) fn release_departures(
        &mut self,
        view: &View<'_>,
        mut work: usize,
    ) {
        while work > 0
            && let Some(session) = self.arrivals.departures.queue.pop_front()
        {
            if view.sessions().contains_key(session) {
                work = work.saturating_sub(view.work_of_leaving(session));
            }
            self.let_depart(session);
        }
    }

    /// A client's disconnect must come before its next connect, which would count as a takeover.
    pub(in crate::broker::delivery) fn hasten_departure(
        &mut self,
        view: &View<'_>,
        client_id: &str,
    ) {
        if self.has_departures()
            && let Some(&session) = view.clients().get(client_id)
        {
            self.let_depart(session);
        }
    }

    fn let_depart(&mut self, session: SessionKey) {
        let Some(departure) = self.arrivals.departures.waiting.remove(&session) else {
            return;
        };
        self.propose_disconnect(session, &departure);
        if let Some(connection) = self.connections.get_mut(departure.connection)
            && connection.phase == Phase::Departing
        {
            connection.phase = Phase::Closing;
            self.wake(departure.connection);
        }
    }

    fn propose_disconnect(&mut self, session: SessionKey, departure: &Departure) {
        let (epoch, command) = (departure.epoch, ClientAction::Disconnect(departure.cause));
        self.arrivals.departures.last = Some((session, epoch));
        self.propose(Command::Client {
            session,
            epoch,
            command,
        });
    }
}
