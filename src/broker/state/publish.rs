//! Publishes from clients: who may, whether there is room, and the acknowledgement.

use super::options::qos_of;
use super::{Context, DisconnectCause, Event, Publication, Refusal, SessionKey, State, rows};
use crate::api::REQUEST_PREFIX;
use crate::auth::is_reserved;
use crate::log::Message;
use crate::mqtt::{AckKind, QoS, Reason};

/// The PUBLISH that an acknowledgement is owed for.
#[derive(Clone, Copy)]
pub struct Unacknowledged {
    pub session: SessionKey,
    pub qos: QoS,
    pub packet_id: u16,
}

/// Checks that a client may publish to `topic`, by PUBLISH or by will. A request is judged later, by
/// what it does.
#[inline]
pub fn check_publish_right(
    topic: &str,
    may_write: impl FnOnce(&str) -> bool,
) -> Result<(), Refusal> {
    if topic.starts_with('$') {
        if topic.starts_with(REQUEST_PREFIX) {
            return Ok(());
        } else if is_reserved(topic) {
            return Err(Refusal::forbidden(
                "the topic is reserved for the broker, and no user may publish to it",
            ));
        }
    }
    match may_write(topic) {
        true => Ok(()),
        false => Err(Refusal::NOT_ALLOWED),
    }
}

impl Refusal {
    pub const NOT_ALLOWED: Self = Self::forbidden("the user may not publish to this topic");
}

impl State {
    /// The client stays, as after a refusal by the ACL, since it would only send the message again.
    #[inline]
    pub fn check_payload_size(&self, message: &Message<'_>) -> Result<(), Refusal> {
        match self.rules.limits.max_payload_size {
            Some(most) if message.payload.len() as u64 > most => Err(Refusal::forbidden(
                "the payload is larger than limits.max_payload_size",
            )),
            _ => Ok(()),
        }
    }

    #[inline]
    pub fn check_levels(&self, topic: &str, reason: Reason) -> Result<(), Refusal> {
        let most = self.rules.limits.max_topic_levels;
        if topic.len() >= most && topic.bytes().filter(|&byte| byte == b'/').count() >= most {
            let why = "the topic has more levels than limits.max_topic_levels";
            return Err(Refusal { reason, why });
        }
        Ok(())
    }

    #[inline]
    pub(super) fn publish_for(
        &mut self,
        cx: &mut Context<'_>,
        session: SessionKey,
        publication: &Publication<'_>,
    ) {
        let Publication {
            ref message,
            packet_id,
            refusal,
        } = *publication;
        let qos = qos_of(message);
        let publish = Unacknowledged {
            session,
            qos,
            packet_id,
        };
        let is_request = refusal.is_none() && message.topic.starts_with(REQUEST_PREFIX);
        if is_request {
            cx.emit(self, Event::RequestOrdered(session, message.topic));
        }
        let is_repeat =
            qos == QoS::ExactlyOnce && self.sessions[session].received.contains(&packet_id);
        if !is_repeat {
            if qos == QoS::ExactlyOnce
                && let Err(refusal) = self.check_room_for_packet_id(&self.sessions[session])
            {
                return self.refuse_packet_id(cx, publish, message, refusal);
            } else if is_request {
                return self.request(cx, publish, message);
            } else if let Some(refusal) = refusal.or_else(|| self.admit(cx, message).err()) {
                return self.refuse_publish(cx, publish, message, refusal);
            }
            self.publish(cx, message);
        }
        if qos > QoS::AtMostOnce {
            self.acknowledge(cx, publish, Reason::SUCCESS, None);
        }
    }

    /// Checks that there is room for a message. `publish` itself refuses nothing.
    #[inline]
    pub(super) fn admit(&mut self, cx: &Context<'_>, message: &Message<'_>) -> Result<(), Refusal> {
        if message.retain {
            self.retained.has_room_for([message], &self.rules.limits)?;
        }
        self.admit_to_log(cx, message)
    }

    /// Checks as `admit` does, apart from the limits on retained messages.
    #[inline]
    pub(super) fn admit_to_log(
        &mut self,
        cx: &Context<'_>,
        message: &Message<'_>,
    ) -> Result<(), Refusal> {
        let is_deletion = || {
            message.retain
                && message.payload.is_empty()
                && self.retained.get(message.topic.as_bytes()).is_some()
        };
        if message.qos > 0 && !is_deletion() {
            cx.fullness.check()?;
            self.check_throttle(message)?;
        }
        Ok(())
    }

    #[cold]
    pub(super) fn refuse_publish(
        &mut self,
        cx: &mut Context<'_>,
        publish: Unacknowledged,
        message: &Message<'_>,
        refusal: Refusal<&str>,
    ) {
        let Refusal { reason, why } = refusal;
        cx.emit(self, Event::PublishRefused);
        if reason == Reason::QUOTA_EXCEEDED
            && message.topic.starts_with(REQUEST_PREFIX)
            && self.reply_with_limit(cx, publish, message, why)
        {
            return;
        }
        cx.emit(
            self,
            Event::Refused("a publish", publish.session, message.topic, why),
        );
        self.reject(cx, publish, reason, why, reason != Reason::NOT_AUTHORIZED);
    }

    /// Even a request is refused in its PUBREC, since a success would bind the packet id.
    #[cold]
    fn refuse_packet_id(
        &mut self,
        cx: &mut Context<'_>,
        publish: Unacknowledged,
        message: &Message<'_>,
        refusal: Refusal,
    ) {
        cx.emit(self, Event::PublishRefused);
        cx.emit(
            self,
            Event::Refused("a publish", publish.session, message.topic, refusal.why),
        );
        self.reject(cx, publish, refusal.reason, refusal.why, true);
    }

    /// Says no in an acknowledgement, which MQTT 3 cannot do. There a client that may succeed later
    /// is disconnected, so that it tries again. Any other would try for ever, so as in Mosquitto its
    /// message is discarded.
    pub(super) fn reject(
        &mut self,
        cx: &mut Context<'_>,
        publish: Unacknowledged,
        reason: Reason,
        why: &str,
        may_succeed_later: bool,
    ) {
        let link = self.sessions.get(publish.session).and_then(|it| it.link);
        if publish.qos > QoS::AtMostOnce && may_succeed_later && link.is_some_and(|it| !it.is_v5) {
            let reason = Some((reason, why));
            return self.disconnect(cx, publish.session, DisconnectCause::Kicked, reason);
        }
        self.acknowledge(cx, publish, reason, Some(why));
    }

    /// Has PUBACK or PUBREC sent. At QoS 2 a success also binds the packet id.
    #[inline]
    pub(super) fn acknowledge(
        &mut self,
        cx: &mut Context<'_>,
        publish: Unacknowledged,
        reason: Reason,
        why: Option<&str>,
    ) {
        let Unacknowledged {
            session,
            qos,
            packet_id,
        } = publish;
        let kind = match qos {
            QoS::AtMostOnce => return,
            QoS::AtLeastOnce => AckKind::PubAck,
            QoS::ExactlyOnce => AckKind::PubRec,
        };
        if qos == QoS::ExactlyOnce
            && !reason.is_failure()
            && self.sessions.contains_key(session)
            && self.bind_packet_id(session, packet_id, true)
            && let session = &self.sessions[session]
            && session.is_stored
        {
            let row_key = rows::key(session.number, &packet_id.to_be_bytes());
            cx.journal.put(rows::RECEIVED, &row_key, &[]);
        }
        cx.emit(
            self,
            Event::Ack {
                session,
                kind,
                packet_id,
                reason,
                why,
            },
        );
    }

    pub(super) fn release_packet_id(
        &mut self,
        cx: &mut Context<'_>,
        key: SessionKey,
        packet_id: u16,
    ) {
        let was_bound = self.bind_packet_id(key, packet_id, false);
        let session = &self.sessions[key];
        if was_bound && session.is_stored {
            let row_key = rows::key(session.number, &packet_id.to_be_bytes());
            cx.journal.delete(rows::RECEIVED, &row_key);
        }
        let reason = match was_bound {
            true => Reason::SUCCESS,
            false => Reason::PACKET_IDENTIFIER_NOT_FOUND,
        };
        cx.emit(
            self,
            Event::Ack {
                session: key,
                kind: AckKind::PubComp,
                packet_id,
                reason,
                why: None,
            },
        );
    }
}
