//! Requests: where the store meets sessions, wills and the log.
//!
//! A request comes through one of three doors: a PUBLISH, a will, or a call from HTTP. Each makes an
//! [`Asker`] and passes it to [`Core::handle`], inside a command. Sooner or later the asker is
//! given to [`Core::reply`], unless its client has gone by then.

mod asker;
mod describe;
mod forward;
mod history;
mod pending;
mod replies;
mod scripts;
mod sessions;

mod transactions;
mod waitlist;
mod waits;

use std::collections::VecDeque;

use foldhash::HashSet;

pub(super) use asker::Asker;
pub use asker::CallId;
pub(super) use describe::SessionRead;
pub(super) use forward::Forwarded;
pub(super) use history::HistoryRead;
pub(super) use replies::ReplyQueue;
pub(super) use scripts::Finish;

use super::Core;
use super::command::Command;
use super::keys::{ConnectionKey, SessionKey};
use super::publish::Refusal;
use super::terms::qos_of;
use crate::api::{Action, REQUEST_PREFIX, Reply, Request, excerpt};
use crate::auth::{Identity, Rights};
use crate::log::{Message, Ticket};
use crate::mqtt::{Reason, properties, topic};
use crate::store::{Code, Error, Json, Owner, Result};
use asker::{Ack, Origin, ReplyTopic};
use pending::Pending;

#[derive(Default)]
pub(super) struct Requests {
    pending: Pending,
    /// In a cluster: calls that have been proposed and not yet applied.
    unordered: HashSet<CallId>,
    /// Covers the store's last change. An answer from the store waits for this and not for the
    /// messages since.
    store_ticket: Ticket,
    /// Answered calls, which leave in order as their tickets are synced.
    answered: VecDeque<(Ticket, CallId, Reply, Option<Json>)>,
    /// Sessions that `session/delete` is to end. The first is being ended now.
    doomed: VecDeque<(SessionKey, Asker)>,
    scripts: scripts::Jobs,
}

impl Core {
    /// A client published to `$request/`. Runs inside its command.
    pub(super) fn request(&mut self, key: SessionKey, message: &Message<'_>, packet_id: u16) {
        let (asker, mut action) = self.read_publish(key, message, packet_id);
        // A node of a cluster has checked this before it proposed the request.
        if let Some(connection) = self.sessions[key].connection.filter(|_| !self.is_replica()) {
            action = self
                .check_reply_room(connection)
                .map_err(Error::from)
                .and(action);
        }
        self.handle(asker, action);
    }

    /// Answers a request that a quota has stopped. False if it has no reply topic to answer on.
    pub(super) fn reply_with_limit(
        &mut self,
        key: SessionKey,
        message: &Message<'_>,
        packet_id: u16,
        why: &str,
    ) -> bool {
        let (asker, _) = self.read_publish(key, message, packet_id);
        if asker.reply_to.is_none() {
            return false;
        }
        self.refuse(asker, Code::Limit.because(why));
        true
    }

    fn read_publish(
        &self,
        key: SessionKey,
        message: &Message<'_>,
        packet_id: u16,
    ) -> (Asker, Result<Action>) {
        let session = &self.sessions[key];
        let id = session.client_id.clone();
        let origin = match session.connection {
            Some(connection) => Origin::Client { id, connection },
            None => Origin::Remote { id: Some(id) },
        };
        let (mut asker, action) = self.read_request(origin, session.rights.clone(), message);
        asker.ack = Some(Ack {
            session: key,
            qos: qos_of(message),
            packet_id,
        });
        (asker, action)
    }

    /// A will on `$request/` is being published. Runs inside a command.
    pub(super) fn request_by_will(&mut self, client_id: &str, rights: Rights, will: &Message<'_>) {
        if self.owe_will(client_id, &rights, will) {
            return;
        }
        let (asker, action) = self.read_request(
            Origin::Will {
                id: client_id.into(),
            },
            rights,
            will,
        );
        self.handle(asker, action);
    }

    /// A request from outside MQTT. Its reply comes from [`Self::next_answered_call`].
    pub fn call(&mut self, call: CallId, identity: &Identity, op: &str, payload: &[u8]) {
        if self.is_replica() {
            self.requests.unordered.insert(call);
        }
        let error = if let Some(why) = self.why_unavailable() {
            Code::Unavailable.because(why)
        } else if self.door.rights(identity, None).is_none() {
            no_longer_let_in()
        } else if !self.propose(Command::Call {
            call,
            identity,
            op,
            payload,
        }) {
            Code::TooLarge.because("the request is larger than NATS's max_payload")
        } else {
            return;
        };
        self.requests.unordered.remove(&call);
        self.answer_call(call, error.into(), None, Ticket::default());
    }

    pub(super) fn apply_call(
        &mut self,
        call: CallId,
        identity: &Identity,
        op: &str,
        payload: &[u8],
    ) {
        let is_awaited =
            !self.is_replica() || (self.is_own_command() && self.requests.unordered.remove(&call));
        let origin = if is_awaited {
            Origin::Call(call)
        } else {
            Origin::Remote { id: None }
        };
        let Some(rights) = self.policy.rights(identity, None) else {
            if is_awaited {
                self.answer_call(call, no_longer_let_in().into(), None, Ticket::default());
            }
            return;
        };
        let Request {
            spec,
            id,
            reply_to,
            mut action,
        } = Request::parse(op, payload);
        if reply_to.is_some() {
            action = Err(Code::BadRequest
                .because("replyTo is for MQTT: over HTTP the reply is the response"));
        }
        self.handle(Asker::new(origin, rights, spec, id), action);
    }

    /// The caller has gone, so its wait is over.
    pub fn abandon_call(&mut self, call: CallId) {
        self.requests.pending.forget(call.into());
        self.requests.unordered.remove(&call);
    }

    fn read_request(
        &self,
        origin: Origin,
        rights: Rights,
        message: &Message<'_>,
    ) -> (Asker, Result<Action>) {
        let request = Request::parse(&message.topic[REQUEST_PREFIX.len()..], message.payload);
        let mut asker = Asker::new(origin, rights, request.spec, request.id);
        let response_topic =
            properties::response_topic(message.properties).map(|topic| Ok(topic.to_owned()));
        let Some(topic) = response_topic.or(request.reply_to) else {
            return (asker, request.action);
        };
        match topic.and_then(|topic| self.vet_reply_topic(&asker.rights, topic)) {
            Ok(topic) => asker.reply_to = Some(ReplyTopic::new(topic, message)),
            Err(refusal) => return (asker, Err(refusal)),
        }
        (asker, request.action)
    }

    fn vet_reply_topic(&self, rights: &Rights, name: String) -> Result<String> {
        let invalid =
            |why: &str| Code::BadRequest.because(format!("the reply topic is refused: {why}"));
        topic::validate_name(&name).map_err(|why| invalid(why.as_str()))?;
        self.check_levels(&name, Reason::TOPIC_NAME_INVALID)
            .map_err(|refusal| invalid(refusal.why))?;
        if name.starts_with('$') {
            Err(invalid("it cannot start with $"))
        } else if !rights.may_write(&name) {
            Err(unwritable(&name))
        } else {
            Ok(name)
        }
    }

    /// Every request passes through here, inside a command.
    pub(super) fn handle(&mut self, mut asker: Asker, action: Result<Action>) {
        // What changes nothing matters to other nodes only if its outcome goes in the acknowledgement.
        if asker.is_remote()
            && (asker.reply_to.is_some() || asker.ack.is_none())
            && action.as_ref().is_ok_and(Action::only_reads)
        {
            return self.accept(&mut asker);
        }
        match asker.check_op().and(action) {
            Ok(Action::Store(op)) => self.run(asker, &op),
            Ok(Action::Wait { op, watch, timeout }) => self.wait(asker, op, watch, timeout),
            Ok(Action::History(op)) => self.ask_history(asker, op),
            Ok(Action::Session(op)) => self.ask_sessions(asker, op),
            Ok(Action::Script(op)) => self.ask_scripts(asker, op),
            Err(error) => self.refuse(asker, error),
        }
    }

    /// Runs inside the command, before CONNACK.
    pub(super) fn client_connected(&mut self, key: SessionKey) {
        let session = &self.sessions[key];
        let owner = Owner::new(&session.client_id, session.identity.user());
        self.change_store(|store, now, journal| store.owner_reconnected(&owner, now, journal));
    }

    /// Runs inside the command, after the will, which may have ended the session.
    pub(super) fn client_left(&mut self, owner: &Owner) {
        self.change_store(|store, now, journal| store.owner_disconnected(owner, now, journal));
    }

    /// A connection's waits and unsent replies end with it.
    pub(super) fn forget_requests(&mut self, connection: ConnectionKey) {
        self.requests.pending.forget(connection.into());
        self.connections[connection].replies = None;
    }

    /// Gives the owners of keys whose connections went with their broker `grace_ms` to return.
    pub(super) fn await_owners(&mut self, grace_ms: u64) {
        let is_online = |owner: &Owner| {
            let session = self
                .clients
                .get(owner.client_id())
                .map(|&key| &self.sessions[key]);
            session.is_some_and(|it| {
                it.link.is_some() && *owner == Owner::new(&it.client_id, it.identity.user())
            })
        };
        // A lone broker that restarts again gives them the whole time again.
        let journal = self.replica.is_some().then_some(&mut self.journal);
        self.store
            .start_grace_of_owners(self.now, grace_ms, is_online, journal);
    }

    /// Tells callers who still wait. MQTT clients are told by their DISCONNECT.
    pub(super) fn fail_requests(&mut self, why: &str) {
        self.fail_scripts(why);
        let error = || Code::Unavailable.because(why);
        for asker in self.requests.pending.take_all() {
            self.refuse(asker, error());
        }
        for call in std::mem::take(&mut self.requests.unordered) {
            self.answer_call(call, error().into(), None, Ticket::default());
        }
    }

    #[inline]
    pub(super) fn waits_deadline(&self) -> Option<u64> {
        let waits = self.requests.pending.waits();
        match waits.has_woken() {
            true => Some(self.now.clock),
            false => waits.next_deadline(),
        }
    }

    pub(super) fn count_waits(&self) -> usize {
        self.requests.pending.waits().len()
    }
}

fn unwritable(reply_topic: &str) -> Error {
    Code::Forbidden.because(format!(
        "no right to write the reply topic {:?}",
        excerpt(reply_topic)
    ))
}

fn no_longer_let_in() -> Error {
    super::connect::NOT_LET_IN.into()
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        let code = match refusal.reason {
            Reason::NOT_AUTHORIZED => Code::Forbidden,
            Reason::QUOTA_EXCEEDED => Code::Limit,
            _ => Code::BadRequest,
        };
        code.because(refusal.why)
    }
}
