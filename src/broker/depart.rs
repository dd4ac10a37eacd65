//! The end of a client's connection, and what that sets off.

use super::Core;
use super::command::Command;
use super::keys::{ConnectionKey, SessionKey};
use super::presence::Departure;

use crate::mqtt::Reason;
use crate::store::Owner;

/// The reason code and reason string of a DISCONNECT from the broker.
pub type Farewell<'a> = Option<(Reason, &'a str)>;

impl Core {
    /// Ends a connection from outside a command.
    pub(super) fn close(
        &mut self,
        key: ConnectionKey,
        departure: Departure,
        farewell: Farewell<'_>,
    ) {
        if let Some(session) = self.connections[key].session {
            self.hang_up(key, farewell);
            if self.is_replica() {
                self.report_session(session, true);
                self.let_go(session);
            }
            self.propose(Command::Depart { session, departure });
        }
    }

    /// Ends a session's connection, if it has one, from inside a command.
    pub(super) fn expel_client(
        &mut self,
        key: SessionKey,
        departure: Departure,
        farewell: Farewell<'_>,
    ) {
        if let Some(connection) = self.sessions[key].connection {
            self.hang_up(connection, farewell);
        }
        self.depart(key, departure);
    }

    pub(super) fn depart(&mut self, key: SessionKey, departure: Departure) {
        let session = &self.sessions[key];
        if session.link.is_none() {
            return;
        }
        let (client_id, expiry) = (session.client_id.clone(), session.expiry);
        let owner = Owner::new(&client_id, session.identity.user());
        self.unlink(key, departure);
        if matches!(
            departure,
            Departure::Disconnect { keeps_will: false } | Departure::Removed
        ) {
            self.take_will(&client_id);
        }
        self.trigger_will(&client_id, expiry);
        self.client_left(&owner);
        // The will may have been a request that ended this very session.
        if self.sessions.get(key).is_some() {
            self.start_session_expiry(key);
        }
    }

    /// Makes a session offline. Its will, its keys and its expiry are for the caller.
    pub(super) fn unlink(&mut self, key: SessionKey, departure: Departure) {
        self.let_go(key);
        self.sessions[key].link = None;
        if self.is_replica() {
            self.recall_loans(key);
            self.set_session_end(key, None);
        }
        let client_id = self.sessions[key].client_id.clone();
        tracing::debug!(client = ?client_id, reason = departure.as_str(), "disconnected");
        self.announce_presence(&client_id, Some(departure));
    }

    /// Stops delivering to a session, if it is connected here.
    pub(super) fn let_go(&mut self, key: SessionKey) {
        let Some(connection) = self.sessions[key].connection.take() else {
            return;
        };
        self.stats.connected -= 1;
        self.forget_requests(connection);
        if self.is_replica() {
            return self.drop_working_copies(key);
        }
        let session = &mut self.sessions[key];
        let lent = session.outbox.as_mut().map(|outbox| outbox.interrupt());
        if session.is_durable {
            self.durability.hurry();
        }
        for (feed, offset) in lent.into_iter().flatten() {
            self.give_back(feed, offset);
        }
        for index in 0..self.sessions[key].feeds.len() {
            self.rest_if_unattended(self.sessions[key].feeds[index]);
        }
    }

    /// Starts the clocks of all whose connections went with their broker, and so never departed.
    pub(super) fn await_absent_clients(&mut self) {
        for key in self.feeds.keys() {
            if self.feeds[key].members.is_empty() {
                self.remove_feed(key);
            }
        }
        let grace_ms = self.session_rules.restart_grace.as_millis() as u64;
        self.await_testators(grace_ms);
        self.await_owners(grace_ms);
        for key in Vec::from_iter(self.clients.values().copied()) {
            if (self.sessions.get(key)).is_some_and(|it| it.link.is_none() && it.ends_at.is_none())
            {
                self.start_session_expiry(key);
            }
        }
    }

    /// Lets every client go as a crash would: its will and its keys wait for it to return.
    pub fn stop(&mut self) {
        let why = "the broker is shutting down";
        self.is_stopping = true;
        self.drop_clients(Reason::SERVER_SHUTTING_DOWN, why);
        self.leave_cluster();
        self.close_report_interval();
        self.durability.hurry();
        self.durability.sync_soon();
    }

    /// Closes every connection, and leaves its session as it is.
    pub(super) fn drop_clients(&mut self, reason: Reason, why: &str) {
        for key in self.connections.keys() {
            if let Some(session) = self.connections[key].session {
                self.hang_up(key, Some((reason, why)));
                if self.is_replica() {
                    self.report_session(session, true);
                }
                self.let_go(session);
            } else if self.connections[key].is_opening() {
                self.turn_away(key, why);
            }
        }
        self.fail_requests(why);
    }
}
