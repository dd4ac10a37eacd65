//! A connection's start: who is let in, proposing its connect, and attaching it to its session.

use std::hash::BuildHasher;
use std::net::SocketAddr;
use std::sync::Arc;

use super::aliases::TOPIC_ALIAS_MAXIMUM;
use super::client_events::ClientLabel;
use super::connection::{Connection, Phase};
use super::output::Lane;
use super::{ConnectionKey, Delivery};
use crate::api::REQUEST_PREFIX;
use crate::auth::{Identity, Policy};
use crate::broker::state::{
    ClientAction, Command, ConnectRequest, Consumer, DisconnectCause, Inheritance, Link, Refusal,
    SessionKey, View, Will,
};
use crate::log::Ticket;
use crate::mqtt::encode::{self, ConnAck};
use crate::mqtt::{self, Connect, Reason, Version, bridge};

/// The unacknowledged publishes that a client is told it may have. More only slows it down.
const RECEIVE_MAXIMUM: u16 = 1024;
/// A client that takes packets of this size has room for every property of a CONNACK.
const ROOMY_CONNACK_BYTES: usize = 256;

impl Delivery {
    pub fn connect(
        &mut self,
        view: &View<'_>,
        connect: &Connect<'_>,
        identity: Identity,
        address: SocketAddr,
    ) -> ConnectionKey {
        self.last_epoch += 1;
        self.stats.connects += 1;
        let client_id = match connect.client_id {
            "" => self.assign_client_id(view),
            given => given.into(),
        };
        self.trace_connect(view, &client_id, address, connect);
        let connection =
            Connection::new(connect, client_id.clone(), address, self.last_epoch, view);
        let link = Link {
            node: self.role.node,
            epoch: connection.epoch,
            is_v5: connection.peer.version == Version::V5,
            receive_maximum: connection.receive_maximum,
        };
        let key = self.connections.insert(connection);

        if let Err(refusal) = self.authorize_login(view, connect, &identity, &client_id) {
            let will = connect.will.as_ref().map(|will| will.topic);
            self.log_refused_connect(view, key, connect.client_id, &identity, will, refusal.why);
            self.refuse_connect(view, key, refusal.reason, refusal.why);
            return key;
        }
        self.opening.insert(link.epoch, key);
        let request = ConnectRequest {
            link,
            will: (connect.will.as_ref()).map(|it| self.will_to_store(it, &identity)),
            is_id_assigned: connect.client_id.is_empty(),
            clean_start: connect.clean_start,
            silent_node: None,
            inheritance: self.inheritance(view, &client_id, &identity),
            client_id,
            identity,
            session_expiry: connect.session_expiry,
        };
        self.admit_in_turn(view, key, request.into());
        key
    }

    /// A will is stored, so one that is a request keeps no password.
    fn will_to_store(&self, will: &mqtt::Will<'_>, identity: &Identity) -> Will {
        let op = will.topic.strip_prefix(REQUEST_PREFIX);
        match op.and_then(|op| self.scrub(identity, op, will.payload, None)) {
            Some(ref payload) => Will::new(
                &mqtt::Will {
                    payload,
                    ..will.clone()
                },
                identity.clone(),
            ),
            None => Will::new(will, identity.clone()),
        }
    }

    fn assign_client_id(&self, view: &View<'_>) -> Arc<str> {
        let hasher = foldhash::quality::FixedState::with_seed(self.seed);
        (0u64..)
            .map(|attempt| {
                format!(
                    "auto-{:016x}",
                    hasher.hash_one((self.stats.connects, attempt))
                )
            })
            .find(|id| view.session_of(id).is_none())
            .expect("not every id is taken")
            .into()
    }

    fn authorize_login(
        &self,
        view: &View<'_>,
        connect: &Connect<'_>,
        identity: &Identity,
        client_id: &str,
    ) -> Result<(), Refusal> {
        if let Some(why) = self.why_unavailable() {
            return Err(Refusal {
                reason: Reason::SERVER_UNAVAILABLE,
                why,
            });
        }
        self.admit_login(view, identity)
            .map_err(Refusal::forbidden)?;
        let assigned_id = connect.client_id.is_empty().then_some(client_id);
        if !encode::connack_fits(connect.peer(), assigned_id) {
            return Err(Refusal {
                reason: Reason::PACKET_TOO_LARGE,
                why: "the client's Maximum Packet Size has no room for a CONNACK",
            });
        }
        // The right to publish a will is judged when it is due.
        (connect.will.as_ref()).map_or(Ok(()), |will| {
            view.check_levels(will.topic, Reason::TOPIC_NAME_INVALID)
        })
    }

    pub(super) fn why_unavailable(&self) -> Option<&'static str> {
        if self.is_stopping {
            Some("the broker is shutting down")
        } else {
            (!self.role.is_member).then_some("the node is not in touch with the cluster")
        }
    }

    pub fn login_policy(&self) -> &Arc<Policy> {
        &self.login_policy
    }

    pub fn set_login_policy(&mut self, policy: Arc<Policy>) {
        self.login_policy = policy;
    }

    /// Whether a new user may have the client id of one who is no longer let in.
    fn inheritance(
        &self,
        view: &View<'_>,
        client_id: &str,
        heir: &Identity,
    ) -> Option<Inheritance> {
        let key = *view.clients().get(client_id)?;
        let session = &view.sessions()[key];
        let owner = &session.identity;
        let has_stored_password =
            (view.users().record_of(owner)).is_some_and(|it| it.password.is_some());
        let has_left = !self.login_policy.lets_in(owner);
        // A user of tokens or of the login service has been given a password.
        let has_moved_in = owner.is_external()
            && !heir.is_external()
            && owner.user() == heir.user()
            && (has_left || has_stored_password);
        if view.rules().policy.may_claim(owner, heir)
            || session.link.is_some()
            || !(has_moved_in || has_left && !has_stored_password)
        {
            return None;
        }
        let is_other_durable =
            |&(other, _): &(SessionKey, _)| other != key && view.sessions()[other].is_durable;
        let loses_nothing = |&consumer: &_| {
            let it: &Consumer = &view.consumers()[consumer];
            let is_owed = it.cursor.as_ref().is_some_and(|cursor| cursor.is_owed);
            let has_unread = is_owed && self.oldest_unread(view, consumer).offset().is_some();
            it.oldest().is_none() && !has_unread
                || it.standing.is_some()
                || it.members.iter().any(is_other_durable)
        };
        let keeps_session = *owner == Identity::Anonymous || has_moved_in;
        let is_spare =
            || view.is_owed_nothing(session) && session.consumers.iter().all(loses_nothing);
        (keeps_session || is_spare()).then_some(Inheritance {
            session: session.number,
            keeps_session,
        })
    }

    /// Proposes a connect that the order has cleared, unless its connection has ended since.
    pub(super) fn propose_connect(&mut self, view: &View<'_>, mut request: Box<ConnectRequest>) {
        self.refuse_if_removed(view, &request);
        if self.opening.contains_key(&request.link.epoch) {
            self.hasten_departure(view, &request.client_id);
            if let Some(old) = self.connection_of(view, &request.client_id) {
                // Otherwise what the old connection has acknowledged would be sent again.
                self.report(view, old, true);
            }
            request.inheritance = self.inheritance(view, &request.client_id, &request.identity);
            self.propose(Command::Connect(request));
        }
    }

    /// Refuses a connection whose user has been removed since its login, which the state cannot know.
    fn refuse_if_removed(&mut self, view: &View<'_>, request: &ConnectRequest) {
        let (client_id, identity) = (&request.client_id, &request.identity);
        if !self.login_policy.lets_in(identity)
            && let Some(&key) = self.opening.get(&request.link.epoch)
        {
            let Refusal { reason, why } = Refusal::NOT_LET_IN;
            self.log_refused_connect(view, key, client_id, identity, None, why);
            self.refuse_connect(view, key, reason, why);
        }
    }

    pub(super) fn connection_of(&self, view: &View<'_>, client_id: &str) -> Option<ConnectionKey> {
        self.attached.get(*view.clients().get(client_id)?).copied()
    }

    pub(super) fn refuse_large_connect(&mut self, view: &View<'_>, request: &ConnectRequest) {
        if let Some(&key) = self.opening.get(&request.link.epoch) {
            let why = "the will is larger than the cluster's stream allows";
            self.log_refused_connect(view, key, &request.client_id, &request.identity, None, why);
            self.refuse_connect(view, key, Reason::SERVER_UNAVAILABLE, why);
        }
    }

    pub(super) fn connect_refused(
        &mut self,
        view: &View<'_>,
        request: &ConnectRequest,
        refusal: Refusal,
    ) {
        if let Some(&key) = self
            .opening
            .get(&request.link.epoch)
            .filter(|_| self.is_own(view))
        {
            self.log_refused_connect(
                view,
                key,
                &request.client_id,
                &request.identity,
                None,
                refusal.why,
            );
            self.refuse_connect(view, key, refusal.reason, refusal.why);
        }
    }

    fn log_refused_connect(
        &mut self,
        view: &View<'_>,
        key: ConnectionKey,
        client: &str,
        identity: &Identity,
        will: Option<&str>,
        why: &str,
    ) {
        let label = ClientLabel {
            client_id: &client.into(),
            user: identity.user(),
            address: Some(self.connections[key].address),
        };
        self.note_refused(view, label, None, why);
        if self.has_log_room(view.now.clock) {
            tracing::warn!(
                ?client,
                user = ?identity.user().unwrap_or_default(),
                address = %self.connections[key].address,
                will = will.map(tracing::field::debug),
                "refused a connection: {why}",
            );
        }
    }

    pub(super) fn refuse_connect(
        &mut self,
        view: &View<'_>,
        key: ConnectionKey,
        reason: Reason,
        why: &str,
    ) {
        self.write(key, Lane::Barrier, Ticket::default(), |out, peer| {
            encode::refuse_connect(out, peer, reason, why);
        });
        self.close(view, key, None);
    }

    pub(super) fn connected(
        &mut self,
        view: &View<'_>,
        session: SessionKey,
        request: &ConnectRequest,
        is_resumed: bool,
        has_logged: bool,
    ) {
        self.forget_allowance(&request.client_id);
        let epoch = request.link.epoch;
        if self.is_own(view) {
            self.refuse_if_removed(view, request);
        }
        if !self.is_own(view) {
            // Another node has the connection.
        } else if let Some(key) = self.opening.remove(&epoch) {
            let accepted = ConnAck {
                session_present: is_resumed,
                assigned_client_id: request.is_id_assigned.then_some(&request.client_id),
                receive_maximum: RECEIVE_MAXIMUM,
                maximum_packet_size: self.limits.max_packet_size as u32,
                topic_alias_maximum: TOPIC_ALIAS_MAXIMUM,
                // Only a durable session can be a link, and a small device is spared the bytes.
                bridge_versions: (request.session_expiry == u32::MAX
                    && self.connections[key].peer.accepts(ROOMY_CONNACK_BYTES))
                .then_some(bridge::SPOKEN),
            };
            // A client that left nothing in the log does not wait for others' writes.
            let ticket = if has_logged {
                view.ticket()
            } else {
                Ticket::default()
            };
            self.write(key, Lane::Barrier, ticket, |out, peer| {
                encode::connack(out, peer, &accepted)
            });
            self.attach(view, key, session);
        } else {
            let command =
                ClientAction::Disconnect(match self.login_policy.lets_in(&request.identity) {
                    true => DisconnectCause::ConnectionLost,
                    false => DisconnectCause::Removed,
                });
            self.propose(Command::Client {
                session,
                epoch,
                command,
            });
        }
        for &consumer in &view.sessions()[session].consumers {
            // The session's own node has added these to its count of drops.
            self.readers[consumer].gaps = 0;
            self.wake_consumer(view, consumer);
        }
    }

    /// Gives a connection its session, with copies of the outbox and the cursors to work on.
    fn attach(&mut self, view: &View<'_>, key: ConnectionKey, session_key: SessionKey) {
        let (session, connection) = (&view.sessions()[session_key], &mut self.connections[key]);
        let earlier = self.attached.insert(session_key, key);
        debug_assert!(earlier.is_none(), "a session has one connection at a time");
        (connection.session, connection.phase) = (Some(session_key), Phase::Open);
        connection.is_durable = session.is_durable;
        // The two then share one copy.
        connection.client_id = session.client_id.clone();
        if let Some(outbox) = view.resume_outbox(session) {
            connection.outgoing().resume(outbox, view.head());
        }
        tracing::debug!(client = ?session.client_id, address = %connection.address, "connected");
        let silent_at = connection.silent_at();
        self.set_connection_timer(key, silent_at);
        self.start_login_timer(view, key, &session.identity);
        self.note_connected(view, key);
        self.stats.most_connected = self.stats.most_connected.max(self.attached.len());
        for &consumer in &session.consumers {
            self.attach_replay(view, key, consumer);
        }
    }
}
