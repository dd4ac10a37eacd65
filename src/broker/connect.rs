//! A client's arrival: its client id, taking over from another connection, and resuming a session.

use std::hash::BuildHasher;
use std::net::SocketAddr;
use std::sync::Arc;

use super::Core;
use super::access::Inheritance;
use super::command::Command;
use super::connection::{Connection, TOPIC_ALIAS_MAXIMUM};
use super::keys::{ConnectionKey, SessionKey};
use super::output::Lane;
use super::presence::Departure;
use super::publish::Refusal;
use super::replica::Link;
use super::will::Will;
use crate::auth::Identity;
use crate::log::Ticket;
use crate::mqtt::encode::{self, ConnAck};
use crate::mqtt::{Connect, Reason};

/// The unacknowledged publishes that a client is told it may have. More only slows it down.
const RECEIVE_MAXIMUM: u16 = 1024;

/// A client that has been let in.
pub struct Hello {
    /// `None` on the other nodes of a cluster.
    pub connection: Option<ConnectionKey>,
    pub link: Link,
    pub client_id: Arc<str>,
    pub is_id_assigned: bool,
    pub identity: Identity,
    pub clean_start: bool,
    pub session_expiry: u32,
    pub will: Option<Will>,
    /// The node that had the client's last connection, if it gave no sign of life.
    pub silent_node: Option<u64>,
    pub inheritance: Option<Inheritance>,
}

pub const NOT_LET_IN: Refusal = Refusal::forbidden("the user is no longer let in");

impl Core {
    /// Takes on a connection whose CONNECT has been read and whose login has been checked. The key
    /// is valid until `release`.
    pub fn connect(
        &mut self,
        connect: &Connect<'_>,
        identity: Identity,
        address: SocketAddr,
    ) -> ConnectionKey {
        let connection =
            Connection::new(connect, address, self.session_rules.max_inflight, self.now);
        let connection = self.connections.insert(connection);
        self.stats.connects += 1;
        let client_id = match connect.client_id {
            "" => self.assign_client_id(),
            given => given.into(),
        };
        if let Err(refusal) = self.vet(connect, &identity, &client_id) {
            let will = connect.will.as_ref().map(|will| will.topic);
            self.refuse_connect(connection, connect.client_id, &identity, will, refusal);
            return connection;
        }
        let hello = Hello {
            connection: Some(connection),
            link: Link::default(),
            will: (connect.will.as_ref()).map(|it| Will::new(it, identity.clone())),
            is_id_assigned: connect.client_id.is_empty(),
            clean_start: connect.clean_start,
            silent_node: None,
            inheritance: self.inheritance(&client_id, &identity),
            client_id,
            identity,
            session_expiry: connect.session_expiry,
        };
        self.admit_in_turn(connection, hello);
        connection
    }

    pub(super) fn propose_connect(&mut self, mut hello: Hello) {
        hello.inheritance = self.inheritance(&hello.client_id, &hello.identity);
        let connection = hello.connection;
        if !self.propose(Command::Connect(hello))
            && let Some(key) = connection
        {
            self.turn_away(key, "the will is larger than the cluster's stream allows");
        }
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

    fn vet(&self, connect: &Connect<'_>, identity: &Identity, id: &str) -> Result<(), Refusal> {
        if let Some(why) = self.why_unavailable() {
            let reason = Reason::SERVER_UNAVAILABLE;
            return Err(Refusal { reason, why });
        }
        self.door.rights(identity, Some(id)).ok_or(NOT_LET_IN)?;
        // The right to publish a will is judged when it is due.
        if let Some(will) = &connect.will {
            self.check_levels(will.topic, Reason::TOPIC_NAME_INVALID)?;
        }
        Ok(())
    }

    pub(super) fn why_unavailable(&self) -> Option<&'static str> {
        if self.is_stopping {
            Some("the broker is shutting down")
        } else {
            (!self.is_member()).then_some("the node is not in touch with the cluster")
        }
    }

    fn refuse_connect(
        &mut self,
        key: ConnectionKey,
        client: &str,
        identity: &Identity,
        will: Option<&str>,
        refusal: Refusal,
    ) {
        if self.may_log() {
            tracing::warn!(
                ?client,
                user = ?identity.user().unwrap_or_default(),
                address = %self.connections[key].address,
                will = will.map(tracing::field::debug),
                "refused a connection: {}",
                refusal.why
            );
        }
        self.send_refusal(key, refusal.reason, refusal.why);
    }

    /// Refuses a connection in a way that tells its client to try again.
    pub(super) fn turn_away(&mut self, key: ConnectionKey, why: &str) {
        self.send_refusal(key, Reason::SERVER_UNAVAILABLE, why);
    }

    fn send_refusal(&mut self, key: ConnectionKey, reason: Reason, why: &str) {
        self.write(key, Lane::Barrier, Ticket::default(), |out, peer| {
            encode::refuse_connect(out, peer, reason, why);
        });
        self.hang_up(key, None);
    }

    pub(super) fn apply_connect(&mut self, hello: Hello) {
        let is_waiting = |key: &_| {
            self.connections
                .get(*key)
                .is_some_and(Connection::is_opening)
        };
        let connection = hello.connection.filter(is_waiting);
        let claim = self.check_claim(&hello);
        let Hello {
            client_id,
            identity,
            ..
        } = hello;
        let rights = match (claim, connection) {
            (Ok(rights), _) => rights,
            (Err(refusal), Some(key)) => {
                return self.refuse_connect(key, &client_id, &identity, None, refusal);
            }
            (Err(_), None) => return,
        };
        let number = self.next_number();
        let logged_before = self.journal.unsealed_bytes();

        if let Some(node) = hello.silent_node {
            self.leave_silent_node(&client_id, node);
        }
        self.forget_allowance(&client_id);
        let is_replaced = hello.inheritance.is_some_and(|it| !it.keeps_session);
        let resumed = self.take_over(&client_id, hello.clean_start || is_replaced);
        self.settle_will(&client_id, &identity, resumed.is_some());
        let key = resumed.unwrap_or_else(|| {
            self.add_session(
                number,
                client_id.clone(),
                identity.clone(),
                hello.session_expiry > 0,
            )
        });
        let session = &mut self.sessions[key];
        session.identity = identity;
        session.link = Some(hello.link);
        session.expiry = hello.session_expiry;
        self.set_session_end(key, None);
        // Its row comes after the session's, which it refers to.
        self.set_rights(key, rights);
        if let Some(will) = hello.will {
            self.set_will(&client_id, will);
        }
        self.client_connected(key);

        if let Some(connection) = connection {
            // A client that left nothing in the log does not wait for others' writes.
            let has_logged = self.journal.unsealed_bytes() != logged_before;
            let ticket = has_logged.then(|| self.journal.ticket());
            let accepted = ConnAck {
                session_present: resumed.is_some(),
                assigned_client_id: hello.is_id_assigned.then_some(&client_id),
                receive_maximum: RECEIVE_MAXIMUM,
                maximum_packet_size: self.limits.max_packet_size as u32,
                topic_alias_maximum: TOPIC_ALIAS_MAXIMUM,
            };
            self.write(
                connection,
                Lane::Barrier,
                ticket.unwrap_or_default(),
                |out, peer| {
                    encode::connack(out, peer, &accepted);
                },
            );
            self.attach(connection, key);
        } else if hello.connection.is_some() {
            let departure = Departure::ConnectionLost;
            self.propose(Command::Depart {
                session: key,
                departure,
            });
        }
        self.offer_groups_room(key);
        self.announce_presence(&client_id, None);
    }

    /// Closes the connection that has this client id, and returns the session if it is to go on.
    fn take_over(&mut self, client_id: &str, clean_start: bool) -> Option<SessionKey> {
        let key = *self.clients.get(client_id)?;
        let why = "another connection took this client id";
        if let Some(old) = self.sessions[key].connection {
            self.log_departure(old, why);
        }
        self.expel_client(
            key,
            Departure::Takeover,
            Some((Reason::SESSION_TAKEN_OVER, why)),
        );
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
        self.connections[connection].open(key);
        tracing::debug!(
            client = ?session.client_id,
            address = %self.connections[connection].address,
            "connected"
        );
        self.arm_keepalive(connection);
        if self.is_replica() {
            self.start_working_copies(key);
        }
        self.refill_store_messages(key);
    }
}
