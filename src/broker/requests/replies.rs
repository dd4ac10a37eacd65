//! A reply's way back: an acknowledgement, a message on the reply topic, or a call's result.
//!
//! A reply is never in the log. One that a connection cannot take yet waits in memory, and goes
//! with the connection.

use std::collections::VecDeque;
use std::sync::Arc;

use smallvec::SmallVec;

use super::asker::{Asker, CallId, Origin, ReplyTopic};
use super::pending::MAX_PENDING_BYTES;
use crate::api::{REQUEST_PREFIX, Reply};
use crate::broker::Core;
use crate::broker::deliver::PACED_BYTES;
use crate::broker::drops::DropCause;
use crate::broker::keys::{ConnectionKey, SessionKey};
use crate::broker::output::Lane;
use crate::broker::presence::Departure;
use crate::broker::publish::Refusal;
use crate::broker::route::terms_for;
use crate::broker::router::Target;
use crate::broker::terms::Terms;
use crate::broker::window::{InFlight, Source, Via};
use crate::log::{Message, Ticket};
use crate::mqtt::{QoS, Reason};
use crate::store::{Code, Error, Json};

// A queue at `limits.max_output_buffer` stops its connection's new requests. Answers to earlier ones,
// and to other connections' requests, still come, and these bounds are for them.

/// This far past the limit, a reply larger than `SMALL_REPLY` is replaced by an error.
const SHORTEN_PAST: usize = 16 << 20;
const SMALL_REPLY: usize = 1024;
/// This far past it, replies are dropped. That leaves room to answer all that may be pending.
const DROP_PAST: usize = SHORTEN_PAST + 3 * MAX_PENDING_BYTES;

/// A reply with its address. All who subscribe to the reply topic share it.
#[derive(Clone)]
pub(super) struct Letter {
    pub reply: Reply,
    pub request_id: Option<Json>,
    pub topic: ReplyTopic,
    /// What must be on disk before it leaves.
    pub ticket: Ticket,
}

impl Letter {
    pub fn withheld(&self, code: Code, why: &str) -> Self {
        Self {
            reply: self.reply.withheld(code, why),
            ..self.clone()
        }
    }
}

struct Queued {
    letter: Arc<Letter>,

    terms: Terms,
    size: usize,
}

/// Replies that wait for room in a connection's window or output. It is never empty.
#[derive(Default)]
pub struct ReplyQueue {
    queued: VecDeque<Queued>,
    bytes: usize,
}

impl Core {
    /// Acknowledges a request if that is still owed, and sends its reply once `ticket` is synced.
    pub(in crate::broker) fn reply(&mut self, mut asker: Asker, reply: Reply, ticket: Ticket) {
        self.account_for(&asker, reply.error());
        match reply.error() {
            Some(error) if asker.reply_to.is_none() => {
                self.reject(&mut asker, reply.mqtt_reason(), error)
            }
            _ => self.accept(&mut asker),
        }
        let request_id = asker.request_id.take();
        if let Origin::Call(call) = asker.origin {
            self.answer_call(call, reply, request_id, ticket);
        } else if let Some(topic) = asker.reply_to.take().filter(|_| !asker.is_remote()) {
            self.post(
                Letter {
                    reply,
                    request_id,
                    topic,
                    ticket,
                },
                &asker,
            );
        }
    }

    /// Answers with an error that reveals nothing that is stored.
    pub(in crate::broker) fn refuse(&mut self, asker: Asker, error: Error) {
        self.reply(asker, error.into(), Ticket::default());
    }

    /// Acknowledges a request as a success, unless that has been done.
    pub(in crate::broker) fn accept(&mut self, asker: &mut Asker) {
        if let Some(ack) = asker.ack.take() {
            self.acknowledge(ack.session, ack.qos, ack.packet_id, Reason::SUCCESS, None);
        }
    }

    fn reject(&mut self, asker: &mut Asker, reason: Reason, error: &Error) {
        let Some(ack) = asker.ack.take().filter(|ack| ack.qos > QoS::AtMostOnce) else {
            return;
        };
        // MQTT 3 cannot say no. As for a publish, a client that may try again later is disconnected.
        let link = self.sessions.get(ack.session).and_then(|it| it.link);
        if error.code == Code::Limit && link.is_some_and(|link| !link.is_v5) {
            return self.expel_client(ack.session, Departure::Kicked, None);
        }
        self.acknowledge(
            ack.session,
            ack.qos,
            ack.packet_id,
            reason,
            Some(&error.one_line()),
        );
    }

    fn account_for(&mut self, asker: &Asker, error: Option<&Error>) {
        // Every node of a cluster runs a will, and one counts it.
        let is_will = matches!(asker.origin, Origin::Will { .. });
        if asker.is_remote() || (is_will && self.rank().is_some_and(|rank| rank > 0)) {
            return;
        }
        let op = asker.spec.map_or("unknown", |spec| spec.name);
        let outcome = error.map_or("ok", |error| error.code.as_str());
        *self.stats.requests.entry((op, outcome)).or_default() += 1;

        let Some(error) = error else { return };
        let is_told = self.can_tell(asker);
        self.stats.refused += u64::from(!is_told);
        // Losing a race or finding nothing is an answer and not a refusal, if anyone hears it.
        let is_routine = is_told
            && asker.spec.is_some()
            && matches!(
                error.code,
                Code::Conflict | Code::NotFound | Code::Unavailable
            );
        if !is_routine && self.may_log() {
            tracing::warn!(
                client = asker.client_id().map(tracing::field::debug),
                user = ?asker.rights.user().unwrap_or_default(),
                topic = ?format!("{REQUEST_PREFIX}{op}"),
                "refused a request: {}", error.one_line()
            );
        }
    }

    /// Whether an error reaches the asker, in a reply or as an acknowledgement's reason code.
    fn can_tell(&self, asker: &Asker) -> bool {
        let ack = asker.ack.as_ref().filter(|ack| ack.qos > QoS::AtMostOnce);
        let link = ack.and_then(|ack| self.sessions.get(ack.session)?.link);
        asker.is_listening() || link.is_some_and(|link| link.is_v5)
    }

    pub(super) fn answer_call(
        &mut self,
        call: CallId,
        reply: Reply,
        request_id: Option<Json>,
        ticket: Ticket,
    ) {
        self.durability.needs(ticket);
        let answered = &mut self.requests.answered;
        let place = answered.partition_point(|(earlier, ..)| *earlier <= ticket);
        answered.insert(place, (ticket, call, reply, request_id));
    }

    #[inline]
    pub fn has_answered_calls(&self) -> bool {
        (self.requests.answered.front())
            .is_some_and(|(ticket, ..)| *ticket <= self.durability.released)
    }

    /// A call's reply that may leave now, and the `requestId` that goes with it.
    #[inline]
    pub fn next_answered_call(&mut self) -> Option<(CallId, Reply, Option<Json>)> {
        let (_, call, reply, request_id) = self
            .has_answered_calls()
            .then(|| self.requests.answered.pop_front())??;
        Some((call, reply, request_id))
    }

    fn post(&mut self, letter: Letter, asker: &Asker) {
        let letter = Arc::new(letter);
        let mut elsewhere = Vec::new();
        for (session, terms) in self.recipients(&letter.topic, asker) {
            match &self.sessions[session] {
                it if it.is_on_another_node() => elsewhere.push((it.number, terms)),
                _ => self.hand_over(session, &letter, terms),
            }
        }
        // Every node runs a will, and answers its own subscribers. Only one has a script's result.
        let is_answered_everywhere = matches!(asker.origin, Origin::Will { .. })
            && !asker
                .spec
                .is_some_and(|spec| crate::api::needs_lua(spec.name));
        if !elsewhere.is_empty() && !is_answered_everywhere {
            self.forward(&letter, elsewhere);
        }
    }

    /// Does nothing unless the session is connected here.
    pub(super) fn hand_over(&mut self, session: SessionKey, letter: &Arc<Letter>, terms: Terms) {
        let Some(connection) = self.sessions[session].connection else {
            return;
        };
        let is_clear = self.connections[connection].replies.is_none()
            && self.connections[connection].output.len() <= self.output_limit();
        if is_clear && self.window_has_room(connection, session, terms.qos) {
            self.send_reply(connection, session, letter, terms);
        } else {
            self.queue_reply(connection, session, letter.clone(), terms);
        }
    }

    /// The connected subscribers of a reply topic who are the user that asked.
    fn recipients(
        &mut self,
        topic: &ReplyTopic,
        asker: &Asker,
    ) -> SmallVec<[(SessionKey, Terms); 1]> {
        let route = self.router.lend(&topic.name);
        let message = Message {
            topic: topic.name.as_str(),
            qos: topic.qos as u8,
            ..Message::default()
        };
        let recipient = |key: SessionKey, matches: &[_]| {
            let session = &self.sessions[key];
            session
                .link
                .filter(|_| session.identity.same_user(asker.rights.identity()))?;
            Some((key, terms_for(session, matches, &message)?))
        };
        let recipients = route
            .by_target()
            .filter_map(|(target, matches)| match target {
                Target::Session(key) => recipient(key, matches),
                // A replay delivers only what is in history.
                Target::Feed(key) if self.feeds[key].cursor.is_some() => None,
                // One member of a group gets it, and if the asker is a member, that one.
                Target::Feed(key) => (self.feeds[key].members.iter())
                    .filter_map(|&(member, wishes)| recipient(member, &[(target, Some(wishes))]))
                    .min_by_key(|(key, _)| {
                        Some(&*self.sessions[*key].client_id) != asker.client_id()
                    }),
            });
        let recipients = recipients.collect();
        self.router.give_back(route);
        recipients
    }

    fn send_reply(
        &mut self,
        key: ConnectionKey,
        session: SessionKey,
        letter: &Letter,
        terms: Terms,
    ) {
        // An empty delivery that waits for the ticket holds up the one behind it.
        if !self.is_synced(letter.ticket) {
            self.write(key, Lane::Delivery, letter.ticket, |_, _| {});
        }
        let mut send = |reply: &Reply| {
            let message = Message {
                topic: letter.topic.name.as_str(),
                properties: &letter.topic.properties,
                payload: &reply.encode(letter.request_id.as_ref()),
                ..Message::default()
            };
            self.send(
                key,
                session,
                &message,
                InFlight::new(Source::Gone, terms.clone(), Via::Plain, None),
            )
        };
        if !send(&letter.reply) {
            send(&letter.reply.withheld(
                Code::TooLarge,
                "it is larger than the client's Maximum Packet Size",
            ));
        }
    }

    pub(in crate::broker) fn check_reply_room(&self, key: ConnectionKey) -> Result<(), Refusal> {
        match &self.connections[key].replies {
            Some(queue) if queue.bytes >= self.limits.max_output_buffer => Err(Refusal::quota(
                "the connection's unsent replies have reached limits.max_output_buffer",
            )),
            _ => Ok(()),
        }
    }

    fn queue_reply(
        &mut self,
        key: ConnectionKey,
        session: SessionKey,
        mut letter: Arc<Letter>,
        terms: Terms,
    ) {
        let queue = self.connections[key].replies.get_or_insert_default();
        let excess = queue.bytes.saturating_sub(self.limits.max_output_buffer);
        if excess >= DROP_PAST {
            return self.drop_for_session(session, DropCause::BufferFull);
        }
        let is_shared = queue
            .queued
            .back()
            .is_some_and(|last| last.letter.reply.shares_memory_with(&letter.reply));
        let mut body = if is_shared { 0 } else { letter.reply.size() };
        if excess >= SHORTEN_PAST && body > SMALL_REPLY {
            letter = Arc::new(
                letter.withheld(Code::Limit, "the connection has too many unsent replies"),
            );
            body = letter.reply.size();
        }
        let id = letter
            .request_id
            .as_ref()
            .map_or(0, |id| id.as_bytes().len());
        let size = size_of::<Queued>() + size_of::<Letter>() + letter.topic.size() + id + body;
        queue.bytes += size;
        queue.queued.push_back(Queued {
            letter,
            terms,
            size,
        });
    }

    /// Sends the queued replies that there is room for.
    pub(in crate::broker) fn drain_replies(&mut self, key: ConnectionKey, session: SessionKey) {
        let Some(mut queue) = self.connections[key].replies.take() else {
            return;
        };
        while self.connections[key].output.len() < PACED_BYTES
            && let Some(next) = queue
                .queued
                .pop_front_if(|next| self.window_has_room(key, session, next.terms.qos))
        {
            queue.bytes -= next.size;
            self.send_reply(key, session, &next.letter, next.terms);
        }
        self.connections[key].replies = Some(queue).filter(|queue| !queue.queued.is_empty());
    }
}
