//! Publishes from clients: who may, whether there is room, and the acknowledgement.

use std::sync::Arc;

use super::Core;
use super::command::Command;
use super::connection::TOPIC_ALIAS_MAXIMUM;
use super::keys::{ConnectionKey, SessionKey};
use super::output::Lane;
use super::presence::Departure;
use super::rows;
use super::terms::qos_of;
use super::will::may_publish;
use crate::api::REQUEST_PREFIX;
use crate::auth::{Identity, is_reserved};
use crate::config::SlowConsumer;
use crate::log::Message;
use crate::mqtt::{AckKind, Publish, QoS, Reason, Violation, encode};

pub const NOT_ALLOWED: Refusal = Refusal::forbidden("the user may not publish to this topic");
const RESERVED: Refusal =
    Refusal::forbidden("the topic is reserved for the broker, and no user may publish to it");
pub const BACKLOG_IS_FULL: Refusal =
    Refusal::quota("a subscriber has reached sessions.max_backlog");

/// A well-formed wish that is not granted. The connection can go on.
#[derive(Clone, Copy, Debug)]
pub struct Refusal<Why = &'static str> {
    pub reason: Reason,
    pub why: Why,
}

impl Refusal {
    pub const fn forbidden(why: &'static str) -> Self {
        let reason = Reason::NOT_AUTHORIZED;
        Self { reason, why }
    }

    pub const fn quota(why: &'static str) -> Self {
        let reason = Reason::QUOTA_EXCEEDED;
        Self { reason, why }
    }
}

/// A leaky bucket that holds one second of publishes.
#[derive(Default)]
pub struct RateMeter {
    /// In thousandths of a publish.
    level: u64,
    at: u64,
}

impl RateMeter {
    fn allows(&mut self, per_second: u32, clock: u64) -> bool {
        let leaked = (clock - self.at).saturating_mul(per_second.into());
        (self.level, self.at) = (self.level.saturating_sub(leaked), clock);
        let fits = self.level + 1000 <= u64::from(per_second) * 1000;
        self.level += if fits { 1000 } else { 0 };
        fits
    }
}

impl Core {
    #[inline]
    pub(super) fn on_publish(
        &mut self,
        key: ConnectionKey,
        session: SessionKey,
        publish: &Publish<'_>,
    ) -> Result<(), Violation> {
        let aliased;
        let topic = match publish.alias {
            Some(alias) => {
                aliased = self.resolve_alias(key, alias, publish.topic)?;
                &aliased
            }
            None => publish.topic,
        };
        self.stats.messages_received += 1;
        let message = Message {
            topic,
            qos: publish.qos as u8,
            retain: publish.retain,
            expires_at: publish.expiry.map(|seconds| self.seconds_from_now(seconds)),
            origin: self.sessions[session].number,
            properties: &publish.properties,
            payload: publish.payload,
            ..Message::default()
        };
        let refusal = self.vet_publish(key, session, &message).err();
        let fits = self.propose(Command::Publish {
            session,
            message: &message,
            packet_id: publish.packet_id,
            refusal,
        });
        let cause = "with its alias spelled out, the packet is too large";
        fits.then_some(())
            .ok_or(Violation::new(Reason::PACKET_TOO_LARGE, cause))
    }

    fn resolve_alias(
        &mut self,
        key: ConnectionKey,
        alias: u16,
        topic: &str,
    ) -> Result<Arc<str>, Violation> {
        if alias > TOPIC_ALIAS_MAXIMUM {
            let cause = "the topic alias is above the maximum in CONNACK";
            return Err(Violation::new(Reason::TOPIC_ALIAS_INVALID, cause));
        }
        let aliases = &mut self.connections[key].aliases;
        let index = usize::from(alias);
        if !topic.is_empty() {
            aliases.resize(aliases.len().max(index + 1), None);
            aliases[index] = Some(topic.into());
        }
        (aliases.get(index).cloned().flatten())
            .ok_or(Violation::protocol("the topic alias has not been set"))
    }

    #[inline]
    fn vet_publish(
        &mut self,
        key: ConnectionKey,
        session: SessionKey,
        message: &Message<'_>,
    ) -> Result<(), Refusal> {
        let topic = message.topic;
        if let Some(rate) = self.limits.max_publish_rate
            && !self.connections[key].rate.allows(rate, self.now.clock)
        {
            return Err(Refusal::quota("limits.max_publish_rate is reached"));
        }
        self.check_levels(topic, Reason::TOPIC_NAME_INVALID)?;
        if !may_publish(&self.sessions[session].rights, topic) {
            return Err(if is_reserved(topic) {
                RESERVED
            } else {
                NOT_ALLOWED
            });
        }
        if !topic.starts_with(REQUEST_PREFIX) {
            self.check_payload_size(message)?;
        }
        if self.is_replica() {
            self.vet_locally(key, message)
        } else {
            Ok(())
        }
    }

    /// The client stays, as after a refusal by the ACL, since it would only send the message again.
    #[inline]
    pub(super) fn check_payload_size(&self, message: &Message<'_>) -> Result<(), Refusal> {
        match self.limits.max_payload_size {
            Some(most) if message.payload.len() as u64 > most => Err(Refusal::forbidden(
                "the payload is larger than limits.max_payload_size",
            )),
            _ => Ok(()),
        }
    }

    /// What `apply` checks in a lone broker, but cannot where nodes would not agree on it.
    fn vet_locally(&mut self, key: ConnectionKey, message: &Message<'_>) -> Result<(), Refusal> {
        if message.topic.starts_with(REQUEST_PREFIX) {
            self.check_reply_room(key)?;
            self.request_proposed(key, message.topic);
            return Ok(());
        }
        self.check_backpressure(message)
    }

    #[inline]
    fn check_backpressure(&mut self, message: &Message<'_>) -> Result<(), Refusal> {
        let is_refused = message.qos > 0
            && self.session_rules.overflow() == SlowConsumer::Backpressure
            && self.would_overflow(message, |_| 0);
        if is_refused {
            Err(BACKLOG_IS_FULL)
        } else {
            Ok(())
        }
    }

    #[inline]
    pub(super) fn check_levels(&self, topic: &str, reason: Reason) -> Result<(), Refusal> {
        let most = self.limits.max_topic_levels;
        if topic.len() >= most && topic.split('/').count() > most {
            let why = "the topic has more levels than limits.max_topic_levels";
            return Err(Refusal { reason, why });
        }
        Ok(())
    }

    #[inline]
    pub(super) fn apply_publish(
        &mut self,
        session: SessionKey,
        message: &Message<'_>,
        packet_id: u16,
        refusal: Option<Refusal<&str>>,
    ) {
        let qos = qos_of(message);
        let is_repeat =
            qos == QoS::ExactlyOnce && self.sessions[session].received.contains(&packet_id);
        if !is_repeat {
            if refusal.is_none() && message.topic.starts_with(REQUEST_PREFIX) {
                return self.request(session, message, packet_id);
            }
            if let Some(refusal) = refusal.or_else(|| self.admit(message).err()) {
                return self.refuse_publish(session, message, packet_id, refusal);
            }
            self.publish(message);
        }
        if qos > QoS::AtMostOnce {
            self.acknowledge(session, qos, packet_id, Reason::SUCCESS, None);
        }
    }

    /// Whether there is room for a message. `publish` itself refuses nothing.
    #[inline]
    pub(super) fn admit(&mut self, message: &Message<'_>) -> Result<(), Refusal> {
        if message.retain {
            self.retained.has_room_for([message], &self.limits)?;
        }
        self.admit_to_log(message)
    }

    /// As `admit`, but for the limits on retained messages.
    #[inline]
    pub(super) fn admit_to_log(&mut self, message: &Message<'_>) -> Result<(), Refusal> {
        let is_deletion = message.retain
            && message.payload.is_empty()
            && self.retained.get(message.topic.as_bytes()).is_some();
        if message.qos > 0 && !is_deletion {
            self.check_space()?;
            self.check_throttle(message)?;
        }
        if self.is_replica() {
            Ok(())
        } else {
            self.check_backpressure(message)
        }
    }

    #[cold]
    fn refuse_publish(
        &mut self,
        key: SessionKey,
        message: &Message<'_>,
        packet_id: u16,
        refusal: Refusal<&str>,
    ) {
        self.stats.refused += u64::from(self.is_own_command());
        if refusal.reason == Reason::QUOTA_EXCEEDED
            && message.topic.starts_with(REQUEST_PREFIX)
            && self.reply_with_limit(key, message, packet_id, refusal.why)
        {
            return;
        }
        self.log_session_refusal("a publish", key, message.topic, refusal);
        // MQTT 3 cannot say no. A client that may try again later is disconnected, so that it does.
        // One that lacks the right would try for ever, so as in Mosquitto its message is discarded.
        let is_v5 = self.sessions[key].link.is_some_and(|link| link.is_v5);
        if message.qos > 0 && !is_v5 && refusal.reason != Reason::NOT_AUTHORIZED {
            return self.expel_client(key, Departure::Kicked, None);
        }
        self.acknowledge(
            key,
            qos_of(message),
            packet_id,
            refusal.reason,
            Some(refusal.why),
        );
    }

    /// In a cluster, the client's node logs it.
    pub(super) fn log_session_refusal(
        &mut self,
        what: &str,
        key: SessionKey,
        topic: &str,
        refusal: Refusal<&str>,
    ) {
        if self.is_own_command() {
            let session = &self.sessions[key];
            let (client_id, identity) = (session.client_id.clone(), session.identity.clone());
            self.log_refusal(what, &client_id, &identity, topic, refusal);
        }
    }

    pub(super) fn log_refusal(
        &mut self,
        what: &str,
        client: &str,
        identity: &Identity,
        topic: &str,
        refusal: Refusal<&str>,
    ) {
        if self.may_log() {
            let user = identity.user().unwrap_or_default();
            tracing::warn!(?client, ?user, ?topic, "refused {what}: {}", refusal.why);
        }
    }

    /// Sends PUBACK or PUBREC once all that the log holds now is on disk. At QoS 2 a success also
    /// binds the packet id, as part of the current command.
    #[inline]
    pub(super) fn acknowledge(
        &mut self,
        key: SessionKey,
        qos: QoS,
        packet_id: u16,
        reason: Reason,
        why: Option<&str>,
    ) {
        let Some(session) = self.sessions.get_mut(key) else {
            return;
        };
        let kind = match qos {
            QoS::AtMostOnce => return,
            QoS::AtLeastOnce => AckKind::PubAck,
            QoS::ExactlyOnce => AckKind::PubRec,
        };
        if qos == QoS::ExactlyOnce
            && !reason.is_failure()
            && session.received.insert(packet_id)
            && session.is_stored
        {
            let row_key = rows::key(session.number, &packet_id.to_be_bytes());
            self.journal.put(rows::RECEIVED, &row_key, &[]);
        }
        if let Some(connection) = session.connection {
            self.write(
                connection,
                Lane::Answer,
                self.journal.ticket(),
                |out, peer| {
                    encode::ack(out, peer, kind, packet_id, reason, why);
                },
            );
        }
    }

    pub(super) fn apply_release(&mut self, key: SessionKey, packet_id: u16) {
        let session = &mut self.sessions[key];
        let was_bound = session.received.remove(&packet_id);
        if was_bound && session.is_stored {
            let row_key = rows::key(session.number, &packet_id.to_be_bytes());
            self.journal.delete(rows::RECEIVED, &row_key);
        }
        let reason = match was_bound {
            true => Reason::SUCCESS,
            false => Reason::PACKET_IDENTIFIER_NOT_FOUND,
        };
        self.answer(key, Lane::Answer, |out, peer| {
            encode::ack(out, peer, AckKind::PubComp, packet_id, reason, None);
        });
    }

    /// Sends a packet that, for a durable session, promises that what led to it is on disk.
    pub(super) fn answer(
        &mut self,
        key: SessionKey,
        lane: Lane,
        encode: impl FnOnce(&mut Vec<u8>, encode::Peer),
    ) {
        let session = &self.sessions[key];
        if let Some(connection) = session.connection {
            let ticket = session.is_durable.then(|| self.journal.ticket());
            self.write(connection, lane, ticket.unwrap_or_default(), encode);
        }
    }
}
