//! Reading all that a connection has sent, before it is timed out or taken over.
//!
//! The core cannot see into a socket, so it asks the driver, and decides once the driver has found
//! the socket empty. Newer connections with the same client id wait for that, in order of arrival.

use std::collections::VecDeque;
use std::sync::Arc;

use crate::broker::delivery::connection::Connection;
use crate::broker::delivery::timers::Timer;
use crate::broker::delivery::{ConnectionKey, Delivery};
use crate::broker::notice::{Durability, LONGEST_PROBE_MS, Notice, Proposal, Successor};
use crate::broker::state::{ConnectRequest, View};

/// A probe's time is counted in rounds, so that a stall of the broker costs it only one.
const ROUND_MS: u64 = 100;
/// A client that never stops sending is read for this many rounds.
const READING_ROUNDS: u16 = 20;
const ALL_ROUNDS: u16 = (LONGEST_PROBE_MS / ROUND_MS) as u16;

/// The connects that wait for one client id, in order of arrival.
type Waiting = VecDeque<(ConnectionKey, Box<ConnectRequest>)>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ProbeStage {
    Off,
    /// The driver does not know yet, so what it finds may be from before the question.
    Asked,
    Reading,
}

#[derive(Default)]
pub(super) struct Probe {
    /// Whether the connection's own timer has run out, and waits for the result.
    is_timed_out: bool,
    /// It is set if the connection is in `Arrivals::holders`.
    client_id: Option<Arc<str>>,
    successors: Waiting,
    /// The connections of other nodes that wait.
    remote: Vec<Successor>,
    rounds: u16,
    reading_rounds: u16,
    timer_at: u64,
}

impl Delivery {
    #[inline]
    pub fn continue_probe(
        &mut self,
        view: &View<'_>,
        key: ConnectionKey,
        is_drained: bool,
        is_blocked: bool,
    ) -> bool {
        let connection = &mut self.connections[key];
        match connection.probe {
            ProbeStage::Off => return false,
            ProbeStage::Asked => {
                connection.probe = ProbeStage::Reading;
                self.wake(key);
            }
            ProbeStage::Reading if connection.is_caught_up(is_drained, is_blocked) => {
                self.finish_probe(view, key)
            }
            ProbeStage::Reading => {}
        }
        self.connections[key].probe != ProbeStage::Off
    }

    /// Starts a probe, or has the one under way cover what has arrived since it started.
    fn probe(&mut self, key: ConnectionKey, clock: u64) -> &mut Probe {
        if let Some(connection) = self.connections.get_mut(key) {
            connection.probe = ProbeStage::Asked;
            self.wake(key);
        }
        self.arrivals.probes.entry(key).or_insert_with(|| {
            let timer_at = clock + ROUND_MS;
            self.timers.insert((timer_at, Timer::Probe(key)));
            Probe {
                timer_at,
                ..Probe::default()
            }
        })
    }

    pub(in crate::broker::delivery) fn has_successor(&self, key: ConnectionKey) -> bool {
        (self.arrivals.probes.get(&key)).is_some_and(|probe| !probe.successors.is_empty())
    }

    /// Whether a new connection, here or on another node, waits for this one's client id.
    pub(super) fn has_heir(&self, key: ConnectionKey) -> bool {
        (self.arrivals.probes.get(&key))
            .is_some_and(|it| !it.successors.is_empty() || !it.remote.is_empty())
    }

    /// The connection's timer has run out, which counts only if nothing waits in its socket.
    pub(in crate::broker::delivery) fn probe_before_timeout(
        &mut self,
        key: ConnectionKey,
        clock: u64,
    ) {
        self.probe(key, clock).is_timed_out = true;
    }

    /// The connection is ending. Its successors go on once its disconnect has been proposed.
    pub(in crate::broker::delivery) fn cut_probe_short(&mut self, key: ConnectionKey, clock: u64) {
        if self.connections[key].probe != ProbeStage::Off
            && let Some(probe) = self.arrivals.probes.get_mut(&key)
        {
            (probe.is_timed_out, probe.rounds) = (false, ALL_ROUNDS);
            let before = std::mem::replace(&mut probe.timer_at, clock);
            self.move_timer(Timer::Probe(key), Some(before), Some(clock));
        }
    }

    pub(in crate::broker::delivery) fn end_probe_round(
        &mut self,
        view: &View<'_>,
        key: ConnectionKey,
    ) {
        let Some(probe) = self.arrivals.probes.get_mut(&key) else {
            return;
        };
        let is_excused = (self.connections.get(key)).is_some_and(Connection::waits_for_broker);
        probe.rounds += 1;
        probe.reading_rounds += u16::from(!is_excused);
        if probe.rounds >= ALL_ROUNDS || probe.reading_rounds >= READING_ROUNDS {
            return self.finish_probe(view, key);
        }
        probe.timer_at = view.now.clock + ROUND_MS;
        self.timers.insert((probe.timer_at, Timer::Probe(key)));
    }

    #[cold]
    fn finish_probe(&mut self, view: &View<'_>, key: ConnectionKey) {
        let Some(mut probe) = self.arrivals.probes.remove(&key) else {
            return;
        };
        self.move_timer(Timer::Probe(key), Some(probe.timer_at), None);
        if let Some(client_id) = &probe.client_id {
            self.arrivals.holders.remove(client_id);
        }
        if let Some(connection) = self.connections.get_mut(key) {
            connection.probe = ProbeStage::Off;
            if connection.session.is_some() && !probe.remote.is_empty() {
                // Otherwise what the client has acknowledged would be sent again.
                self.report(view, key, true);
            }
            if probe.is_timed_out {
                self.time_out(view, key);
            }
            if !probe.successors.is_empty() {
                // It catches up again if none of them takes it over after all.
                self.wake(key);
            }
        }
        for successor in probe.remote {
            self.answer_probe(successor);
        }
        while let Some((next, request)) = probe.successors.pop_front() {
            if self.is_opening(next) {
                return self.admit(view, next, request, probe.successors);
            }
        }
    }

    /// Lets a new connection in, once every older one with its client id has been read.
    pub(in crate::broker::delivery) fn admit_in_turn(
        &mut self,
        view: &View<'_>,
        key: ConnectionKey,
        request: Box<ConnectRequest>,
    ) {
        let holder = self.arrivals.holders.get(&request.client_id).copied();
        let holder = holder.or_else(|| self.connection_of(view, &request.client_id));
        // Whoever may not have the client id must not delay those who may.
        match holder.filter(|_| view.authorize_connect(&request, self.fullness()).is_ok()) {
            Some(holder) => {
                (self.hold_client_id(view, holder, &request.client_id)).push_back((key, request))
            }
            None => self.admit(view, key, request, Waiting::new()),
        }
    }

    fn admit(
        &mut self,
        view: &View<'_>,
        key: ConnectionKey,
        request: Box<ConnectRequest>,
        successors: Waiting,
    ) {
        // If the connect takes a while, no newer one may pass it meanwhile.
        let has_holder = self.arrivals.holders.contains_key(&request.client_id);
        if !has_holder && (self.durability == Durability::Order || !successors.is_empty()) {
            *self.hold_client_id(view, key, &request.client_id) = successors;
        }
        self.hasten_departure(view, &request.client_id);
        self.await_connect(view, &request);
        self.proposals.push_back(Proposal::Clear(request));
    }

    /// Probes a connection, and returns the queue of those that wait for its client id.
    fn hold_client_id(
        &mut self,
        view: &View<'_>,
        key: ConnectionKey,
        client_id: &Arc<str>,
    ) -> &mut Waiting {
        self.arrivals.holders.insert(client_id.clone(), key);
        let probe = self.probe(key, view.now.clock);
        probe.client_id = Some(client_id.clone());
        &mut probe.successors
    }

    /// Reads a client's connection to its end for one that waits on another node.
    pub(in crate::broker::delivery) fn probe_for(
        &mut self,
        view: &View<'_>,
        client_id: &str,
        successor: Successor,
    ) {
        self.hasten_departure(view, client_id);
        match self.connection_of(view, client_id) {
            Some(key) => self.probe(key, view.now.clock).remote.push(successor),
            None => self.answer_probe(successor),
        }
    }

    fn answer_probe(&mut self, successor: Successor) {
        if self.role.is_member {
            self.notify(Notice::Probed(successor));
        }
    }
}
