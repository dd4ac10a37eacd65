//! A client's arrival and departure: takeover, resuming a session, and what a leaving sets off.

use std::hash::BuildHasher;
use std::net::SocketAddr;
use std::sync::Arc;

use super::Core;
use super::command::Command;
use super::connection::{Connection, TOPIC_ALIAS_MAXIMUM};
use super::keys::{ConnectionKey, SessionKey};
use super::output::Lane;
use super::presence::Departure;
use super::publish::Refusal;
use super::will::{Will, may_publish};
use crate::auth::{Identity, Policy, Rights};
use crate::log::Ticket;
use crate::mqtt::encode::{self, ConnAck};
use crate::mqtt::{Connect, Reason};
use crate::store::Owner;

/// The unacknowledged publishes that a client is told it may have. More only slows it down.
const RECEIVE_MAXIMUM: u16 = 1024;

/// A client that has been let in.
pub struct Hello<'a> {
    connection: ConnectionKey,
    connect: &'a Connect<'a>,
    client_id: Arc<str>,
    rights: Rights,
}

impl Core {
    /// Takes on a connection whose CONNECT has been read and whose login has been checked. The key
    /// is valid until `release`.
    pub fn connect(
        &mut self,
        connect: &Connect<'_>,
        identity: Identity,
        address: SocketAddr,
    ) -> ConnectionKey {
        let connection = (self.connections).insert(Connection::new(connect, address, self.now));
        self.stats.connects += 1;
        let client_id = match connect.client_id {
            "" => self.assign_client_id(),
            given => given.into(),
        };
        match self.vet(connect, &identity, &client_id) {
            Ok(rights) => self.propose(Command::Connect(Hello {
                connection,
                connect,
                client_id,
                rights,
            })),
            Err(refusal) => self.refuse_connect(connection, connect, &identity, refusal),
        }
        connection
    }

    fn assign_client_id(&self) -> Arc<str> {
        let hasher = foldhash::quality::FixedState::with_seed(self.seed);
        (0u64..)
            .map(|attempt| {
                format!(
                    "auto-{:016x}",
                    hasher.hash_one((self.stats.connects, attempt))
                )
            })
            .find(|id| !self.clients.contains_key(id.as_str()))
            .expect("not every id is taken")
            .into()
    }

    fn vet(&self, connect: &Connect<'_>, identity: &Identity, id: &str) -> Result<Rights, Refusal> {
        if self.is_stopping {
            return Err(Refusal {
                reason: Reason::SERVER_UNAVAILABLE,
                why: "the broker is shutting down",
            });
        }
        let rights = (self.policy.rights(identity, Some(id)))
            .ok_or(Refusal::forbidden("the user is no longer let in"))?;
        if let Some(will) = &connect.will {
            if !may_publish(&rights, will.topic) {
                return Err(Refusal::forbidden(
                    "the user may not publish to the will's topic",
                ));
            }
            self.check_levels(will.topic, Reason::TOPIC_NAME_INVALID)?;
        }
        Ok(rights)
    }

    fn refuse_connect(
        &mut self,
        key: ConnectionKey,
        connect: &Connect<'_>,
        identity: &Identity,
        refusal: Refusal,
    ) {
        if self.may_log() {
            tracing::warn!(
                client = ?connect.client_id,
                user = ?identity.user().unwrap_or_default(),
                address = %self.connections[key].address,
                will = connect.will.as_ref().map(|will| tracing::field::debug(will.topic)),
                "refused a connection: {}",
                refusal.why
            );
        }
        self.write(key, Lane::Barrier, Ticket::default(), |out, peer| {
            encode::refuse_connect(out, peer, refusal.reason, refusal.why);
        });
        self.hang_up(key, None);
    }

    fn check_claim(&self, hello: &Hello<'_>) -> Result<(), Refusal> {
        let existing = (self.clients.get(&hello.client_id)).map(|&key| &self.sessions[key]);
        if existing.is_some_and(|s| !self.policy.may_claim(&s.identity, hello.rights.identity())) {
            return Err(Refusal {
                reason: Reason::CLIENT_IDENTIFIER_NOT_VALID,
                why: "the client id belongs to another user's session",
            });
        }
        if hello.connect.session_expiry > 0 && !existing.is_some_and(|s| s.is_durable) {
            self.check_space()?;
            if self.stats.durable_sessions >= self.limits.max_sessions {
                return Err(Refusal::quota("limits.max_sessions is reached"));
            }
        }
        Ok(())
    }

    pub(super) fn apply_connect(&mut self, hello: Hello<'_>) {
        let identity = hello.rights.identity().clone();
        if let Err(refusal) = self.check_claim(&hello) {
            return self.refuse_connect(hello.connection, hello.connect, &identity, refusal);
        }
        let Hello {
            connection,
            connect,
            client_id,
            rights,
        } = hello;
        let number = self.next_number();
        let logged_before = self.journal.unsealed_bytes();

        let resumed = self.take_over(&client_id, connect.clean_start);
        self.settle_will(&client_id, &identity, resumed.is_some());
        let is_durable = connect.session_expiry > 0;
        let key = resumed.unwrap_or_else(|| {
            self.add_session(number, client_id.clone(), identity.clone(), is_durable)
        });
        let session = &mut self.sessions[key];
        session.identity = identity.clone();
        session.rights = Some(rights);
        session.expiry = connect.session_expiry;
        self.set_session_end(key, None);
        if let Some(will) = &connect.will {
            self.set_will(
                &client_id,
                Will::new(will, identity, connect.session_expiry),
            );
        }
        self.client_connected(key);

        // A client that left nothing in the log does not wait for others' writes.
        let has_logged = self.journal.unsealed_bytes() != logged_before;
        let ticket = if has_logged {
            self.journal.ticket()
        } else {
            Ticket::default()
        };
        let accepted = ConnAck {
            session_present: resumed.is_some(),
            assigned_client_id: connect.client_id.is_empty().then_some(&client_id),
            receive_maximum: RECEIVE_MAXIMUM,
            maximum_packet_size: self.limits.max_packet_size as u32,
            topic_alias_maximum: TOPIC_ALIAS_MAXIMUM,
        };
        self.write(connection, Lane::Barrier, ticket, |out, peer| {
            encode::connack(out, peer, &accepted);
        });
        self.attach(connection, key);
        self.announce_presence(&client_id, None);
    }

    /// Closes the connection that has this client id, and returns the session if it is to go on.
    fn take_over(&mut self, client_id: &str, clean_start: bool) -> Option<SessionKey> {
        let key = *self.clients.get(client_id)?;
        if let Some(old) = self.sessions[key].connection {
            let why = "another connection took this client id";
            self.log_departure(old, why);
            self.hang_up(old, Some((Reason::SESSION_TAKEN_OVER, why)));
            self.depart(key, Departure::Takeover);
        }
        self.sessions.get(key)?;
        if clean_start {
            self.end_session(key);
        }
        (!clean_start).then_some(key)
    }

    fn attach(&mut self, connection: ConnectionKey, key: SessionKey) {
        let session = &mut self.sessions[key];
        session.connection = Some(connection);
        session.has_lagging_feed = !session.feeds.is_empty();
        if let Some(outbox) = &mut session.outbox {
            outbox.resume(self.journal.next_offset());
        }
        self.stats.connected += 1;
        self.stats.most_connected = self.stats.most_connected.max(self.stats.connected);
        self.connections[connection].session = Some(key);
        tracing::debug!(
            client = ?session.client_id,
            address = %self.connections[connection].address,
            "connected"
        );
        self.arm_keepalive(connection);
    }

    /// The session's connection has ended.
    pub(super) fn depart(&mut self, key: SessionKey, departure: Departure) {
        let session = &mut self.sessions[key];
        let Some(connection) = session.connection.take() else {
            return;
        };
        self.stats.connected -= 1;
        let (client_id, expiry) = (session.client_id.clone(), session.expiry);
        tracing::debug!(client = ?client_id, reason = departure.as_str(), "disconnected");
        let owner = Owner::new(&client_id, session.identity.user());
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
        self.announce_presence(&client_id, Some(departure));
        if departure == (Departure::Disconnect { keeps_will: false }) {
            self.take_will(&client_id);
        }
        self.trigger_will(&client_id, expiry);
        self.client_left(&owner, connection);
        // The will may have been a request that ended this very session.
        if self.sessions.get(key).is_some() {
            self.start_session_expiry(key);
        }
    }

    /// Rights change at once, and a user who is no longer let in is disconnected.
    pub fn set_policy(&mut self, policy: Arc<Policy>) {
        self.policy = policy;
        let mut removed = Vec::new();
        for session in self.sessions.values_mut() {
            session.rights = self
                .policy
                .session_rights(&session.identity, &session.client_id);
            session.has_lagging_feed = !session.feeds.is_empty();
            removed.extend(session.connection.filter(|_| session.rights.is_none()));
        }
        for key in removed {
            let why = "the user is no longer let in";
            self.log_departure(key, why);
            self.close(key, Departure::Kicked, Some((Reason::NOT_AUTHORIZED, why)));
        }
        // A group may have been waiting for a member who can now no longer read the message.
        for feed in self.feeds.keys() {
            self.wake_members(feed);
        }
        self.policy_changed();
    }

    /// Lets every client go as a crash would: its will and its keys wait for it after the restart.
    pub fn stop(&mut self) {
        self.is_stopping = true;
        for key in self.connections.keys() {
            if let Some(session) = self.connections[key].session {
                self.sessions[session].connection = None;
                self.hang_up(
                    key,
                    Some((Reason::SERVER_SHUTTING_DOWN, "the broker is shutting down")),
                );
            }
        }
        self.requests_stopping();
        self.close_report_interval();
        self.durability.hurry();
    }
}
