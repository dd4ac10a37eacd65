//! Requests: where the store meets sessions, wills and the log.
//!
//! A request comes in a PUBLISH, in a will, or in a call from HTTP. Each makes a [`Caller`] and
//! passes it to `State::handle`. That does what the request changes and acknowledges it. Sending the
//! reply, and all reading that only the reply needs, is left to the caller's node.

mod caller;
mod scripts;
mod sessions;
mod transactions;
mod users;

pub use caller::{CallId, Caller, Origin, ReplyTopic};
pub use scripts::{JobNumber, Receipt, ScriptEnd, ScriptOutcome, asks_for_lua};
pub use users::USER_DELETED;

use super::publish::Unacknowledged;
use super::{ConsumerKey, Context, Event, Refusal, Reveals, State, View};
use crate::api::{
    Action, BridgeOp, Created, Deleted, GroupOp, HistoryOp, HistoryQuery, REQUEST_PREFIX, Reply,
    Request, RetainedOp, ScriptOp, SessionOp, excerpt,
};
use crate::auth::{Identity, Rights};
use crate::log::Message;
use crate::mqtt::position::Position;
use crate::mqtt::{QoS, Reason, properties, topic};
use crate::store::{Code, Error, Result};

impl State {
    /// Handles a PUBLISH to `$request/`.
    pub(super) fn request(
        &mut self,
        cx: &mut Context<'_>,
        publish: Unacknowledged,
        message: &Message<'_>,
    ) {
        let (caller, action) = self.read_publish(publish, message);
        self.handle(cx, caller, action);
    }

    /// Answers a request that a quota has stopped. Returns false if it has no reply topic.
    pub(super) fn reply_with_limit(
        &mut self,
        cx: &mut Context<'_>,
        publish: Unacknowledged,
        message: &Message<'_>,
        why: &str,
    ) -> bool {
        let (caller, _) = self.read_publish(publish, message);
        let has_reply_topic = caller.reply_to.is_some();
        if has_reply_topic {
            self.reply(
                cx,
                caller,
                Code::Limit.because(why).into(),
                Reveals::Nothing,
            );
        }
        has_reply_topic
    }

    fn read_publish(
        &self,
        publish: Unacknowledged,
        message: &Message<'_>,
    ) -> (Caller, Result<Action>) {
        let session = &self.sessions[publish.session];
        let origin = Origin::Client(session.client_id.clone(), publish.session);
        let (mut caller, mut action) = self.read_request(origin, session.rights().clone(), message);
        // In a cluster, a request can be on its way while its user is shut out.
        if !self.rules.is_format_1
            && let Err(why) = self
                .rules
                .policy
                .admit(&session.identity, session.record.as_deref())
        {
            action = Err(Code::Forbidden.because(why));
        }
        caller.publish = Some(publish);
        caller.hears_reason_code =
            publish.qos > QoS::AtMostOnce && session.link.is_some_and(|it| it.is_v5);
        (caller, action)
    }

    /// Handles a will on `$request/`.
    pub(super) fn request_by_will(
        &mut self,
        cx: &mut Context<'_>,
        client_id: &str,
        rights: Rights,
        will: &Message<'_>,
    ) {
        if asks_for_lua(will.topic) {
            return self.owe_will_script(cx, client_id, &rights, will);
        }
        let (caller, action) = self.read_request(Origin::Will(client_id.into()), rights, will);
        self.handle(cx, caller, action);
    }

    /// Handles a request from outside MQTT.
    pub(super) fn call(
        &mut self,
        cx: &mut Context<'_>,
        call: CallId,
        identity: &Identity,
        op: &str,
        payload: &[u8],
    ) {
        let Request {
            spec,
            id,
            reply_to,
            summary,
            mut action,
        } = Request::parse(op, payload);
        if reply_to.is_some() {
            action = Err(Code::BadRequest
                .because("replyTo is for MQTT: over HTTP the reply is the response"));
        }
        let rights = self.rights_of(identity, None).unwrap_or_else(|| {
            action = Err(Refusal::NOT_LET_IN.into());
            Rights::unrestricted()
        });
        let mut caller = Caller::new(Origin::Call(call), rights, spec, id);
        caller.summary = summary;
        self.handle(cx, caller, action);
    }

    fn read_request(
        &self,
        origin: Origin,
        rights: Rights,
        message: &Message<'_>,
    ) -> (Caller, Result<Action>) {
        let request = Request::parse(&message.topic[REQUEST_PREFIX.len()..], message.payload);
        let mut caller = Caller::new(origin, rights, request.spec, request.id);
        caller.summary = request.summary;
        let response_topic =
            properties::response_topic(message.properties).map(|topic| Ok(topic.to_owned()));
        let Some(topic) = response_topic.or(request.reply_to) else {
            return (caller, request.action);
        };
        match topic.and_then(|topic| self.validate_reply_topic(&caller.rights, topic)) {
            Ok(topic) => caller.reply_to = Some(ReplyTopic::new(topic, message)),
            Err(refusal) => return (caller, Err(refusal)),
        }
        (caller, request.action)
    }

    fn validate_reply_topic(&self, rights: &Rights, name: String) -> Result<String> {
        let invalid =
            |why: &str| Code::BadRequest.because(format!("the reply topic is refused: {why}"));
        topic::validate_name(&name).map_err(|why| invalid(why.as_str()))?;
        (self.check_levels(&name, Reason::TOPIC_NAME_INVALID)).map_err(|it| invalid(it.why))?;
        if name.starts_with('$') {
            Err(invalid("it cannot start with $"))
        } else if !rights.may_write(&name) {
            Err(unwritable(&name))
        } else {
            Ok(name)
        }
    }

    /// Every request passes through here.
    fn handle(&mut self, cx: &mut Context<'_>, mut caller: Caller, action: Result<Action>) {
        if let Ok(action) = &action
            && caller.acts_as_admin(action)
        {
            let only_reads =
                action.only_reads() || matches!(action, Action::Script(ScriptOp::List));
            cx.emit(self, Event::AdminOp(&caller, only_reads));
        }
        let exists = caller.spec.map_or(Ok(()), |it| self.require_op(it.name));
        let (reply, reveals) = match exists.and(caller.check_op()).and(action) {
            Err(error) => (error.into(), Reveals::Nothing),
            Ok(action) if action.only_reads() && caller.is_listening() => {
                self.accept(cx, &mut caller);
                return cx.emit(self, Event::Read(caller, action));
            }
            // A read that has no reply topic is evaluated only as far as its acknowledgement shows.
            Ok(Action::Store(op) | Action::Wait { op, .. }) => {
                (self.execute(cx, &caller, &op), Reveals::Store)
            }
            Ok(Action::History(op)) => (
                reply_of(cx.view(self).validate_history(&caller, &op)),
                Reveals::Nothing,
            ),
            Ok(Action::Retained(RetainedOp::List { filter, .. })) => (
                reply_of(self.validate_filter(&caller, &filter)),
                Reveals::Nothing,
            ),
            Ok(Action::Status) => (reply_of(Ok(())), Reveals::Nothing),
            Ok(Action::Retained(RetainedOp::Delete { filter })) => {
                match self.start_clearing(cx, filter) {
                    Ok(number) => {
                        self.accept(cx, &mut caller);
                        return cx.emit(self, Event::Clearing(caller, number));
                    }
                    Err(error) => (error.into(), Reveals::Nothing),
                }
            }
            Ok(
                Action::Session(SessionOp::List(_) | SessionOp::Events { .. })
                | Action::ClusterStatus,
            ) => (reply_of(Ok(())), Reveals::Nothing),
            Ok(Action::Session(SessionOp::Get { client_id })) => (
                reply_of(self.session_named(&caller, client_id.as_deref())),
                Reveals::Nothing,
            ),
            Ok(Action::Session(SessionOp::Seek {
                client_id,
                filter,
                from,
                qos,
            })) => match self.seek_for(cx, &caller, client_id.as_deref(), &filter, &from, qos) {
                Ok((consumer, is_new)) => {
                    return self.reply_to_seek(cx, caller, Reply::done(), consumer, is_new);
                }
                Err(error) => (error.into(), Reveals::Everything),
            },
            Ok(Action::Session(SessionOp::Disconnect { client_id })) => {
                return self.disconnect_session(cx, caller, &client_id);
            }
            Ok(Action::Session(SessionOp::Delete { client_id })) => {
                return self.delete_session(cx, caller, &client_id);
            }
            Ok(Action::Group(GroupOp::Set {
                name,
                from,
                settings,
            })) => match self.set_group(cx, &name, &from, settings) {
                Ok((consumer, created)) => {
                    let reply = Reply::success(&Created { created });
                    return self.reply_to_seek(cx, caller, reply, consumer, false);
                }
                Err(error) => (error.into(), Reveals::Nothing),
            },
            Ok(Action::Group(GroupOp::List(_))) => (reply_of(Ok(())), Reveals::Nothing),
            Ok(Action::Group(GroupOp::Delete { name })) => {
                let was_there = self.delete_group(cx, &name);
                (
                    Reply::success(&Deleted { deleted: was_there }),
                    Reveals::Everything,
                )
            }
            Ok(Action::Erase(op)) if op.is_dry_run => (
                reply_of(cx.view(self).erasure_job(&op, &caller.rights)),
                Reveals::Nothing,
            ),
            Ok(Action::Erase(op)) => match self.begin_erasure(cx, &op, &caller.rights) {
                Ok(job) => {
                    self.accept(cx, &mut caller);
                    return cx.emit(self, Event::ErasureBegun(caller, job));
                }
                Err(error) => (error.into(), Reveals::Nothing),
            },
            Ok(Action::Bridge(BridgeOp::List)) => (reply_of(Ok(())), Reveals::Nothing),
            Ok(Action::Bridge(BridgeOp::Seek { name, from })) => {
                match self.seek_bridge(cx, &name, from) {
                    Ok(consumer) => {
                        return self.reply_to_seek(cx, caller, Reply::done(), consumer, false);
                    }
                    Err(error) => (error.into(), Reveals::Everything),
                }
            }
            Ok(Action::Bridge(BridgeOp::Delete { name })) => match self.delete_bridge(cx, &name) {
                Ok(was_there) => (
                    Reply::success(&Deleted { deleted: was_there }),
                    Reveals::Everything,
                ),
                Err(error) => (error.into(), Reveals::Everything),
            },
            Ok(Action::User(op)) => return self.handle_user_op(cx, caller, &op),
            Ok(Action::Script(op)) => return self.handle_script_op(cx, caller, op),
        };
        self.reply(cx, caller, reply, reveals);
    }

    /// Checks a filter that a request reads by.
    pub fn validate_filter(&self, caller: &Caller, filter: &str) -> Result<()> {
        self.check_levels(filter, Reason::TOPIC_FILTER_INVALID)?;
        match caller.rights.may_subscribe(filter) {
            true => Ok(()),
            false => Err(Code::Forbidden.because("the ACL denies the whole filter")),
        }
    }

    /// Acknowledges a request, and has its reply sent.
    pub(super) fn reply(
        &mut self,
        cx: &mut Context<'_>,
        mut caller: Caller,
        reply: Reply,
        reveals: Reveals,
    ) {
        if let Some(publish) = caller.publish.take() {
            self.acknowledge_request(cx, publish, caller.reply_to.is_some(), &reply);
        }
        cx.emit(self, Event::Replied(caller, reply, reveals));
    }

    /// Acknowledges a request that has moved a consumer, and leaves the reply to the caller's node.
    fn reply_to_seek(
        &mut self,
        cx: &mut Context<'_>,
        mut caller: Caller,
        reply: Reply,
        consumer: ConsumerKey,
        is_new: bool,
    ) {
        self.accept(cx, &mut caller);
        let event = Event::Sought {
            caller,
            reply,
            consumer,
            is_new,
        };
        cx.emit(self, event);
    }

    /// The acknowledgement carries an error only if there is no reply topic to do so.
    fn acknowledge_request(
        &mut self,
        cx: &mut Context<'_>,
        publish: Unacknowledged,
        has_reply_topic: bool,
        reply: &Reply,
    ) {
        match reply.error().filter(|_| !has_reply_topic) {
            Some(error) => self.reject(
                cx,
                publish,
                reply.mqtt_reason(),
                &error.one_line(),
                error.code == Code::Limit,
            ),
            None => self.acknowledge(cx, publish, Reason::SUCCESS, None),
        }
    }

    /// Acknowledges a request as a success.
    fn accept(&mut self, cx: &mut Context<'_>, caller: &mut Caller) {
        if let Some(publish) = caller.publish.take() {
            self.acknowledge(cx, publish, Reason::SUCCESS, None);
        }
    }
}

impl View<'_> {
    pub fn validate_history(&self, caller: &Caller, op: &HistoryOp) -> Result<()> {
        let HistoryOp::Query(HistoryQuery { filter, from, .. }) = op else {
            return Ok(());
        };
        self.check_levels(filter, Reason::TOPIC_FILTER_INVALID)?;
        let head = self.head();
        if !caller.rights.may_subscribe(filter) {
            Err(Code::Forbidden.because("the ACL denies the whole filter"))
        } else if !self.router.history.may_match(filter) {
            Err(Code::BadRequest.because("filter matches no topic that history keeps"))
        } else if matches!(from, Position::Offset(offset) if *offset > head) {
            Err(Code::BadRequest.because(format!("from is beyond the next offset, {head}")))
        } else {
            Ok(())
        }
    }
}

/// A reply that says only whether the request succeeded.
fn reply_of<T>(outcome: Result<T>) -> Reply {
    outcome.map_or_else(Reply::from, |_| Reply::done())
}

pub fn unwritable(reply_topic: &str) -> Error {
    Code::Forbidden.because(format!(
        "no right to write the reply topic {:?}",
        excerpt(reply_topic)
    ))
}
