//! Reading all that a connection has sent, before it is timed out or taken over.
//!
//! The core cannot see into a socket, so it asks the driver, and decides once the driver has found
//! the socket empty. Newer connections with the same client id wait for that, in order of arrival.

use std::collections::VecDeque;
use std::sync::Arc;

use super::{Extension, Successor};
use crate::broker::Core;
use crate::broker::command::Command;
use crate::broker::connect::Hello;
use crate::broker::connection::Connection;
use crate::broker::keys::ConnectionKey;
use crate::broker::timers::Timer;

/// A probe's time is counted in rounds, so that a stall of the broker costs it only one.
const ROUND_MS: u64 = 100;
/// A client that never stops sending is read for this many rounds.
const READING_ROUNDS: u16 = 20;
/// This bounds a probe whose connection waits for the disk, a script or the cluster.
const ALL_ROUNDS: u16 = 300;
pub const LONGEST_PROBE_MS: u64 = ALL_ROUNDS as u64 * ROUND_MS;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ProbeStage {
    Off,
    /// The driver does not know yet, so what it finds may be from before the question.
    Asked,
    Reading,
}

#[derive(Default)]
pub(super) struct Probe {
    /// The connection's own timer has run out, and waits for the result.
    is_timed_out: bool,
    /// Set if the connection is in `Arrivals::holders`.
    client_id: Option<Arc<str>>,
    /// Each of these is a connection of this broker, and each of `remote` one of another node.
    successors: VecDeque<Hello>,
    remote: Vec<Successor>,
    rounds: u16,
    reading_rounds: u16,
    timer_at: u64,
}

impl Core {
    /// The driver calls this last in each turn. While it returns true, the driver must ask the
    /// kernel itself before it calls a socket empty or full.
    ///
    /// `is_drained` says that this turn read until there was no more, and `is_blocked` that the
    /// socket takes no more output.
    #[inline]
    pub fn continue_probe(
        &mut self,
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
                self.finish_probe(key);
            }
            ProbeStage::Reading => {}
        }
        self.connections[key].probe != ProbeStage::Off
    }

    /// Starts a probe, or has the one under way cover what has arrived since it started.
    fn probe(&mut self, key: ConnectionKey) -> &mut Probe {
        if let Some(connection) = self.connections.get_mut(key) {
            connection.probe = ProbeStage::Asked;
            self.wake(key);
        }
        self.arrivals.probes.entry(key).or_insert_with(|| {
            let timer_at = self.now.clock + ROUND_MS;
            self.timers.insert((timer_at, Timer::Probe(key)));
            Probe {
                timer_at,
                ..Probe::default()
            }
        })
    }

    pub(in crate::broker) fn has_successor(&self, key: ConnectionKey) -> bool {
        let probe = self.arrivals.probes.get(&key);
        probe.is_some_and(|probe| !probe.successors.is_empty())
    }

    /// The connection's timer has run out, which counts only if nothing waits in its socket.
    pub(in crate::broker) fn probe_before_timeout(&mut self, key: ConnectionKey) {
        self.probe(key).is_timed_out = true;
    }

    /// The connection is ending. Its successors go on once its departure has been proposed.
    pub(in crate::broker) fn cut_probe_short(&mut self, key: ConnectionKey) {
        if self.connections[key].probe != ProbeStage::Off
            && let Some(probe) = self.arrivals.probes.get_mut(&key)
        {
            (probe.is_timed_out, probe.rounds) = (false, ALL_ROUNDS);
            let before = std::mem::replace(&mut probe.timer_at, self.now.clock);
            self.move_timer(Timer::Probe(key), Some(before), Some(self.now.clock));
        }
    }

    pub(in crate::broker) fn probe_timer(&mut self, key: ConnectionKey) {
        let Some(probe) = self.arrivals.probes.get_mut(&key) else {
            return;
        };
        let is_excused = (self.connections.get(key)).is_some_and(Connection::waits_for_broker);
        probe.rounds += 1;
        probe.reading_rounds += u16::from(!is_excused);
        if probe.rounds >= ALL_ROUNDS || probe.reading_rounds >= READING_ROUNDS {
            return self.finish_probe(key);
        }
        probe.timer_at = self.now.clock + ROUND_MS;
        self.timers.insert((probe.timer_at, Timer::Probe(key)));
    }

    #[cold]
    fn finish_probe(&mut self, key: ConnectionKey) {
        let Some(mut probe) = self.arrivals.probes.remove(&key) else {
            return;
        };
        self.move_timer(Timer::Probe(key), Some(probe.timer_at), None);
        if let Some(client_id) = &probe.client_id {
            self.arrivals.holders.remove(client_id);
        }
        if let Some(connection) = self.connections.get_mut(key) {
            connection.probe = ProbeStage::Off;
            if let Some(session) = connection.session.filter(|_| !probe.remote.is_empty()) {
                // Otherwise what the client has acknowledged would be sent again.
                self.report_session(session, true);
            }
            if probe.is_timed_out {
                self.time_out(key);
            }
            if !probe.successors.is_empty() {
                // It catches up again if none of them takes it over after all.
                self.wake(key);
            }
        }
        for successor in probe.remote {
            self.answer_other_node(successor);
        }
        while let Some(hello) = probe.successors.pop_front() {
            let is_opening = |key: &_| {
                self.connections
                    .get(*key)
                    .is_some_and(Connection::is_opening)
            };
            if let Some(next) = hello.connection.filter(is_opening) {
                return self.let_in(next, hello, probe.successors);
            }
        }
    }

    /// Lets a new connection in, once every older one with its client id has been read.
    pub(in crate::broker) fn admit_in_turn(&mut self, key: ConnectionKey, hello: Hello) {
        let holder = self.arrivals.holders.get(&hello.client_id).copied();
        let holder = holder.or_else(|| self.connection_of(&hello.client_id));
        // Whoever may not have the client id must not delay those who may.
        match holder.filter(|_| self.check_claim(&hello).is_ok()) {
            Some(holder) => (self.hold_client_id(holder, &hello.client_id)).push_back(hello),
            None => self.let_in(key, hello, VecDeque::new()),
        }
    }

    fn let_in(&mut self, key: ConnectionKey, mut hello: Hello, successors: VecDeque<Hello>) {
        // In a cluster the Connect takes a while, and no newer one may pass it meanwhile.
        let has_holder = self.arrivals.holders.contains_key(&hello.client_id);
        if !has_holder && (self.is_replica() || !successors.is_empty()) {
            *self.hold_client_id(key, &hello.client_id) = successors;
        }
        self.await_connect(&hello);
        hello.link = self.open_link(key);
        match self.is_replica() {
            true => self.connect_in_cluster(hello),
            false => self.propose_connect(hello),
        }
    }

    /// Probes a connection, and returns the queue of those that wait for its client id.
    fn hold_client_id(&mut self, key: ConnectionKey, id: &Arc<str>) -> &mut VecDeque<Hello> {
        self.arrivals.holders.insert(id.clone(), key);
        let probe = self.probe(key);
        probe.client_id = Some(id.clone());
        &mut probe.successors
    }

    fn connection_of(&self, client_id: &str) -> Option<ConnectionKey> {
        self.sessions[*self.clients.get(client_id)?].connection
    }

    pub(super) fn probe_for_other_node(&mut self, client_id: &str, successor: Successor) {
        match self.connection_of(client_id) {
            Some(key) => self.probe(key).remote.push(successor),
            None => self.answer_other_node(successor),
        }
    }

    fn answer_other_node(&mut self, successor: Successor) {
        if let Some(holder) = self.own_node() {
            self.propose(Command::Extend(&Extension::Probed { holder, successor }));
        }
    }
}
