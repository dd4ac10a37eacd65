//! A reply's way back: a message on the reply topic, or a call's result.
//!
//! A reply is never in the log. One that a connection cannot take yet waits in memory, and goes
//! with the connection.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::Bytes;
use smallvec::SmallVec;

use super::Requester;
use super::pending::MAX_PENDING_BYTES;
use crate::api::{REQUEST_PREFIX, Reply, needs_lua};
use crate::broker::delivery::output::Lane;
use crate::broker::delivery::sharing::{Backing, MIN_SPLICED};
use crate::broker::delivery::{ConnectionKey, Delivery};
use crate::broker::memory::{Charge, Purpose};
use crate::broker::notice::{ForwardedReply, Notice};
use crate::broker::state::{
    CallId, Caller, DeliveryOptions, DropCause, InFlight, Origin, Refusal, ReplyTopic, Reveals,
    RouteTarget, SessionKey, Source, Via, View,
};
use crate::log::{Message, Ticket};
use crate::mqtt::QoS;
use crate::store::{Code, Error, Json};

// A queue at `limits.max_output_buffer` stops its connection's new requests. Answers to earlier ones,
// and to other connections' requests, still come, and these bounds are for them.

/// This far past the limit, a reply larger than `SMALL_REPLY` is replaced by an error.
const SHORTEN_PAST: usize = 16 << 20;
const SMALL_REPLY: usize = 1024;
/// This far past it, replies are dropped. That leaves room to answer all that may be pending.
const DROP_PAST: usize = SHORTEN_PAST + 3 * MAX_PENDING_BYTES;

const NO_ROOM: &str = "limits.max_buffered is reached";

/// A reply with its address. All who subscribe to the reply topic share it.
#[derive(Clone)]
struct AddressedReply {
    reply: Reply,
    request_id: Option<Json>,
    topic: ReplyTopic,
    /// What must be durable before it leaves.
    ticket: Ticket,
}

impl AddressedReply {
    fn payload(&self, reply: &Reply) -> Bytes {
        reply.encode(self.request_id.as_ref())
    }
}

/// The replies that wait for room in a connection's window or output. It is never empty.
pub struct ReplyQueue {
    queued: VecDeque<QueuedReply>,
    bytes: usize,
    /// When it was begun, or a reply last left it.
    moved_at: u64,
}

impl ReplyQueue {
    /// What it holds, if nothing has left it after `time`.
    pub fn bytes_if_still_since(&self, time: u64) -> usize {
        if self.moved_at <= time { self.bytes } else { 0 }
    }
}

struct QueuedReply {
    addressed: Arc<AddressedReply>,
    options: DeliveryOptions,
    /// What it counts for in its queue.
    size: usize,
    /// The part of that which nobody else holds.
    charge: Charge,
}

impl Delivery {
    /// Sends a reply once what it reveals is durable.
    pub(super) fn reply(
        &mut self,
        view: &View<'_>,
        requester: Requester,
        reply: Reply,
        reveals: Reveals,
    ) {
        let mut caller = requester.caller;
        // Every node runs a will and answers its own subscribers. Only one has a script's result.
        let is_everywhere = matches!(caller.origin, Origin::Will(_))
            && !caller.spec.is_some_and(|it| needs_lua(it.name));
        if self.role.is_first || !is_everywhere {
            self.count_request(view, &caller, reply.error());
        }
        let ticket = match reveals {
            Reveals::Nothing => Ticket::default(),
            Reveals::Store => self.requests.store_ticket,
            Reveals::Everything => view.ticket(),
        };
        let request_id = caller.request_id.take();
        if let Origin::Call(call) = caller.origin {
            return self.answer_call(call, reply, request_id, ticket);
        }
        let Some(topic) = caller.reply_to.take() else {
            return;
        };
        let (reply, mut elsewhere) = (
            Arc::new(AddressedReply {
                reply,
                request_id,
                topic,
                ticket,
            }),
            Vec::new(),
        );
        for (session, options) in recipients(view, &reply.topic, &caller) {
            let (number, link) = (
                view.sessions()[session].number,
                view.sessions()[session].link,
            );
            match link.is_some_and(|link| link.node == self.role.node) {
                true => self.send_or_queue_reply(view, session, &reply, options),
                false => elsewhere.push((number, options)),
            }
        }
        if !elsewhere.is_empty() && !is_everywhere {
            let forwarded = match reply.reply.holds_password() {
                true => &reply
                    .reply
                    .withheld(Code::Forbidden, "a password does not leave its node"),
                false => &reply.reply,
            };
            let why = "it is for another node, and larger than the cluster's stream allows";
            self.notify(Notice::Forward(Box::new(ForwardedReply {
                payload: reply.payload(forwarded),
                fallback: Some(reply.payload(&reply.reply.withheld(Code::TooLarge, why))),
                topic: reply.topic.name.clone(),
                properties: reply.topic.properties.clone(),
                recipients: elsewhere,
            })));
        }
    }

    pub(in crate::broker::delivery) fn refuse_large_reply(
        &mut self,
        mut reply: Box<ForwardedReply>,
    ) {
        if let Some(fallback) = reply.fallback.take() {
            reply.payload = fallback;
            self.notify(Notice::Forward(reply));
        }
    }

    pub(in crate::broker::delivery) fn deliver_forwarded(
        &mut self,
        view: &View<'_>,
        forwarded: ForwardedReply,
    ) {
        let ForwardedReply {
            payload,
            topic,
            properties,
            recipients,
            ..
        } = forwarded;
        let reply = Arc::new(AddressedReply {
            reply: Reply::relayed(&payload),
            request_id: None,
            topic: ReplyTopic {
                name: topic,
                properties,
                qos: QoS::default(),
            },
            ticket: Ticket::default(),
        });
        for (number, options) in recipients {
            if let Some(session) = view.session_numbered(number) {
                self.send_or_queue_reply(view, session, &reply, options);
            }
        }
    }

    fn count_request(&mut self, view: &View<'_>, caller: &Caller, error: Option<&Error>) {
        let op = caller.spec.map_or("unknown", |spec| spec.name);
        let outcome = error.map_or("ok", |error| error.code.as_str());
        *self.stats.requests.entry((op, outcome)).or_default() += 1;
        let Some(error) = error else { return };
        let is_told = caller.is_listening() || caller.hears_reason_code;
        self.stats.refused += u64::from(!is_told);
        // Losing a race or finding nothing is an answer and not a refusal, if anyone hears it.
        let is_routine = is_told
            && caller.spec.is_some()
            && matches!(
                error.code,
                Code::Conflict | Code::NotFound | Code::Unavailable
            );
        if let (false, Origin::Client(client_id, _)) = (is_routine, &caller.origin) {
            let (user, topic) = (caller.rights.user(), format!("{REQUEST_PREFIX}{op}"));
            // A script's error may quote anything, and the code is enough to go on.
            let why = match error.code {
                Code::ScriptError => outcome,
                _ => &error.one_line(),
            };
            self.note_refused_topic(view, client_id, user, &topic, why);
        }
        if !is_routine && self.has_log_room(view.now.clock) {
            tracing::warn!(
                client = caller.client_id().map(tracing::field::debug),
                user = ?caller.rights.user().unwrap_or_default(),
                topic = ?format!("{REQUEST_PREFIX}{op}"),
                "refused a request: {}", error.one_line()
            );
        }
    }

    pub(super) fn answer_call(
        &mut self,
        call: CallId,
        reply: Reply,
        request_id: Option<Json>,
        ticket: Ticket,
    ) {
        self.storage.needs(ticket);
        let answered = &mut self.requests.answered;
        let place = answered.partition_point(|(earlier, ..)| *earlier <= ticket);
        answered.insert(place, (ticket, call, reply, request_id));
    }

    #[inline]
    pub fn has_answered_calls(&self) -> bool {
        (self.requests.answered.front())
            .is_some_and(|(ticket, ..)| *ticket <= self.storage.released)
    }

    #[inline]
    pub fn next_answered_call(&mut self) -> Option<(CallId, Reply, Option<Json>)> {
        let (_, call, reply, request_id) =
            (self.has_answered_calls()).then(|| self.requests.answered.pop_front())??;
        Some((call, reply, request_id))
    }

    /// Does nothing unless the session is connected here.
    fn send_or_queue_reply(
        &mut self,
        view: &View<'_>,
        session: SessionKey,
        reply: &Arc<AddressedReply>,
        options: DeliveryOptions,
    ) {
        let Some(&key) = self.attached.get(session) else {
            return;
        };
        let connection = &self.connections[key];
        if connection.replies.is_none()
            && connection.queued() < self.limits.max_output_buffer.min(self.output_share())
            && self.memory.has_room_for_output(reply.reply.size())
            && self.window_has_room(key, options.qos)
        {
            self.send_reply(view, key, reply, &options);
        } else {
            self.queue_reply(view, key, reply.clone(), options);
            self.wake(key);
        }
    }

    fn send_reply(
        &mut self,
        view: &View<'_>,
        key: ConnectionKey,
        addressed: &AddressedReply,
        options: &DeliveryOptions,
    ) {
        // An empty delivery that waits for the ticket holds up the one behind it.
        if self.storage.needs(addressed.ticket).is_some() {
            self.write(key, Lane::Delivery, addressed.ticket, |_, _| {});
        }
        let mut send = |reply: &Reply| {
            let payload = addressed.payload(reply);
            let shared = (payload.len() >= MIN_SPLICED)
                .then(|| self.memory.share(payload.clone(), payload.len()));
            let message = Message {
                topic: addressed.topic.name.as_str(),
                properties: &addressed.topic.properties,
                payload: &payload,
                ..Message::default()
            };
            self.send(
                view,
                key,
                &message,
                shared.as_ref().map_or(Backing::Nothing, Backing::Buffer),
                InFlight::new(Source::Gone, options.clone(), Via::Plain),
            )
        };
        if !send(&addressed.reply) {
            let why = "it is larger than the client's Maximum Packet Size";
            send(&addressed.reply.withheld(Code::TooLarge, why));
        }
    }

    pub(in crate::broker::delivery) fn check_reply_room(
        &self,
        key: ConnectionKey,
    ) -> Result<(), Refusal> {
        match &self.connections[key].replies {
            Some(queue) if queue.bytes >= self.limits.max_output_buffer => Err(Refusal::quota(
                "the connection's unsent replies have reached limits.max_output_buffer",
            )),
            Some(queue) if queue.bytes >= self.output_share() => Err(Refusal::quota(
                "the connection has unsent replies, and limits.max_buffered is reached",
            )),
            _ => Ok(()),
        }
    }

    fn queue_reply(
        &mut self,
        view: &View<'_>,
        key: ConnectionKey,
        mut addressed: Arc<AddressedReply>,
        options: DeliveryOptions,
    ) {
        let queue = self.connections[key].replies.get_or_insert_with(|| {
            Box::new(ReplyQueue {
                queued: VecDeque::new(),
                bytes: 0,
                moved_at: view.now.clock,
            })
        });
        let excess = queue.bytes.saturating_sub(self.limits.max_output_buffer);
        if excess >= DROP_PAST {
            return self.count_drop_for(view, key, DropCause::BufferFull);
        }
        let is_shared = (queue.queued.back())
            .is_some_and(|last| last.addressed.reply.shares_memory_with(&addressed.reply));
        let mut body = if is_shared { 0 } else { addressed.reply.size() };
        // A reply that others hold too, such as a key's value, takes no more memory by waiting.
        let mut own = if addressed.reply.is_unique() { body } else { 0 };
        let why = match excess >= SHORTEN_PAST && body > SMALL_REPLY {
            true => Some("the connection has too many unsent replies"),
            false => (!self.memory.has_room_for_reply(own)).then_some(NO_ROOM),
        };
        if let Some(why) = why {
            let reply = addressed.reply.withheld(Code::Limit, why);
            (body, own) = (reply.size(), reply.size());
            Arc::make_mut(&mut addressed).reply = reply;
        }
        let id = (addressed.request_id.as_ref()).map_or(0, |id| id.as_bytes().len());
        let size = size_of::<(AddressedReply, QueuedReply)>() + addressed.topic.size() + id + body;
        queue.bytes += size;
        let charge = self.memory.charge(Purpose::Replies, size - body + own);
        queue.queued.push_back(QueuedReply {
            addressed,
            options,
            size,
            charge,
        });
    }

    /// Sends the queued replies that there is room for.
    pub(in crate::broker::delivery) fn drain_replies(
        &mut self,
        view: &View<'_>,
        key: ConnectionKey,
    ) {
        let Some(mut queue) = self.connections[key].replies.take() else {
            return;
        };
        while let Some(next) = queue.queued.front()
            && self.has_room(key, next.options.qos)
        {
            let more = next
                .addressed
                .reply
                .size()
                .saturating_sub(next.charge.bytes());
            if !self.memory.has_room_for_output(more) {
                self.await_output_room(key, more, view.now.clock);
                break;
            }
            self.send_reply(view, key, &next.addressed, &next.options);
            (queue.bytes, queue.moved_at) = (queue.bytes - next.size, view.now.clock);
            queue.queued.pop_front();
        }
        self.connections[key].replies = Some(queue).filter(|queue| !queue.queued.is_empty());
    }
}

/// The connected subscribers of a reply topic who are the user that asked.
fn recipients(
    view: &View<'_>,
    topic: &ReplyTopic,
    caller: &Caller,
) -> SmallVec<[(SessionKey, DeliveryOptions); 1]> {
    let message = Message {
        topic: topic.name.as_str(),
        qos: topic.qos as u8,
        ..Message::default()
    };
    let recipient = |key: SessionKey, matches: &[_]| {
        let session = &view.sessions()[key];
        let is_same_user = session.identity.same_user(caller.rights.identity());
        session
            .link
            .filter(|_| is_same_user && session.may_read(&topic.name))?;
        Some((key, session.options_for(matches, &message)?))
    };
    let route = view.route_of(&topic.name);
    let recipients = route
        .by_target()
        .filter_map(|(target, matches)| match target {
            RouteTarget::Session(key) => recipient(key, matches),
            // A replay delivers only what is in history.
            RouteTarget::Consumer(key) if view.consumers()[key].cursor.is_some() => None,
            // One member of a group gets it, and if the caller is a member, that one.
            RouteTarget::Consumer(key) => (view.consumers()[key].members.iter())
                .filter_map(|&(member, options)| recipient(member, &[(target, Some(options))]))
                .min_by_key(|(key, _)| {
                    Some(&*view.sessions()[*key].client_id) != caller.client_id()
                }),
        });
    recipients.collect()
}
