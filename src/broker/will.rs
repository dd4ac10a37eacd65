//! Wills. They are stored whatever kind of session their client has, and so outlive the broker.

use std::sync::Arc;

use super::Core;
use super::message::OwnedMessage;
use super::rows::{
    self, decode_identity, decode_number, decode_optional, put_identity, put_optional,
};
use super::timers::Timer;
use crate::api::REQUEST_PREFIX;
use crate::auth::{Identity, Rights, is_reserved};
use crate::log::Message;
use crate::log::codec::{Decoder, Encode, Malformed};
use crate::mqtt;

pub struct Will {
    pub identity: Identity,
    message: OwnedMessage,
    /// The message's lifetime in seconds, which starts when it is published.
    lifetime: Option<u32>,
    /// In seconds. The session's expiry cuts it short, but may change until the client leaves.
    delay: u32,
    /// `None` while the client is connected.
    pub due: Option<u64>,
    /// It is due only because its client's broker restarted, or its node died.
    pub(super) awaits_return: bool,
}

impl Will {
    pub fn new(will: &mqtt::Will<'_>, identity: Identity) -> Self {
        let message = Message {
            topic: will.topic,
            qos: will.qos as u8,
            retain: will.retain,
            properties: &will.properties,
            payload: will.payload,
            ..Message::default()
        };
        Self {
            identity,
            message: OwnedMessage::new(&message, 0),
            lifetime: will.expiry,
            delay: will.delay,
            due: None,
            awaits_return: false,
        }
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut out = Vec::new();
        put_identity(&mut out, &self.identity);
        put_optional(
            &mut out,
            self.lifetime.map(|seconds| u64::from(seconds) + 1),
        );
        out.put_varint(self.delay.into());
        put_optional(&mut out, self.due);
        out.put_u8(self.awaits_return.into());
        out.put_bytes(self.message.topic());
        out.extend_from_slice(self.message.stored());
        out
    }

    pub fn decode(row: &[u8]) -> Result<Self, Malformed> {
        let input = &mut Decoder::new(row);
        Ok(Self {
            identity: decode_identity(input)?,
            lifetime: decode_optional(input)?.map(|seconds| (seconds - 1) as u32),
            delay: decode_number(input)?,
            due: decode_optional(input)?,
            awaits_return: input.u8()? != 0,
            message: OwnedMessage::restore(input.bytes()?, input.rest())?,
        })
    }
}

/// Whether a client may publish to `topic`, by PUBLISH or by will. A request is judged by what it
/// does.
#[inline]
pub fn may_publish(rights: &Rights, topic: &str) -> bool {
    if topic.starts_with('$') {
        topic.starts_with(REQUEST_PREFIX) || (!is_reserved(topic) && rights.may_write(topic))
    } else {
        rights.may_write(topic)
    }
}

impl Core {
    pub(super) fn set_will(&mut self, client_id: &Arc<str>, will: Will) {
        (self.journal).put(rows::WILLS, client_id.as_bytes(), &will.encode());
        self.move_timer(Timer::Will(client_id.clone()), None, will.due);
        self.wills.insert(client_id.clone(), will);
    }

    pub(super) fn take_will(&mut self, client_id: &str) -> Option<Will> {
        let (client_id, will) = self.wills.remove_entry(client_id)?;
        self.journal.delete(rows::WILLS, client_id.as_bytes());
        // Nobody waits for this, but a crash before it is synced would publish the will in error.
        self.durability.hurry();
        self.move_timer(Timer::Will(client_id), will.due, None);
        Some(will)
    }

    /// The client has gone without withdrawing its will.
    pub(super) fn trigger_will(&mut self, client_id: &Arc<str>, session_expiry: u32) {
        let Some(mut will) = self.take_will(client_id) else {
            return;
        };
        match will.delay.min(session_expiry) {
            0 => self.publish_will(client_id, &will),
            delay => {
                will.due = Some(self.seconds_from_now(delay));
                self.set_will(client_id, will);
            }
        }
    }

    pub(super) fn postpone_will(&mut self, client_id: &Arc<str>, until: u64) {
        let Some(will) = self.wills.get_mut(client_id) else {
            return;
        };
        let before = will.due.replace(until);
        // A lone broker that restarts again gives the whole grace again.
        if self.replica.is_some() || !will.awaits_return {
            (self.journal).put(rows::WILLS, client_id.as_bytes(), &will.encode());
        }
        self.move_timer(Timer::Will(client_id.clone()), before, Some(until));
    }

    /// A client connects under an id that an earlier connection left a will for.
    pub(super) fn settle_will(&mut self, client_id: &str, identity: &Identity, resumes: bool) {
        if let Some(will) = self.take_will(client_id) {
            let has_returned =
                will.awaits_return && self.policy.may_claim(&will.identity, identity);
            if !resumes && !has_returned {
                self.publish_will(client_id, &will);
            }
        }
    }

    /// The end of a session cuts a will's delay short, but not the grace after a restart.
    pub(super) fn publish_delayed_will(&mut self, client_id: &str) {
        if self
            .wills
            .get(client_id)
            .is_some_and(|will| !will.awaits_return)
            && let Some(will) = self.take_will(client_id)
        {
            self.publish_will(client_id, &will);
        }
    }

    pub(super) fn publish_due_will(&mut self, client_id: &str) {
        if let Some(will) = self.take_will(client_id) {
            self.publish_will(client_id, &will);
        }
    }

    fn publish_will(&mut self, client_id: &str, will: &Will) {
        let message = Message {
            expires_at: will.lifetime.map(|seconds| self.seconds_from_now(seconds)),
            origin: (self.clients.get(client_id)).map_or(0, |&key| self.sessions[key].number),
            ..will.message.get()
        };
        let rights = self.policy.rights(&will.identity, Some(client_id));
        let Some(rights) = rights.filter(|rights| may_publish(rights, message.topic)) else {
            let refusal = super::publish::NOT_ALLOWED;
            return self.log_refusal("a will", client_id, &will.identity, message.topic, refusal);
        };
        if message.topic.starts_with(REQUEST_PREFIX) {
            return self.request_by_will(client_id, rights, &message);
        }
        if let Err(refusal) = self.check_payload_size(&message) {
            return self.log_refusal("a will", client_id, &will.identity, message.topic, refusal);
        }
        // A will is never refused for want of room, though it may then not be retained.
        let retain = message.retain && self.retained.has_room_for([&message], &self.limits).is_ok();
        if message.retain && !retain {
            // The one that it replaces must not pass for the newest.
            self.remove_retained(message.topic);
        }
        self.publish(&Message { retain, ..message });
    }

    /// Gives clients whose connection went with their broker `grace_ms` to return.
    pub(super) fn await_testators(&mut self, grace_ms: u64) {
        for (client_id, will) in &mut self.wills {
            let session = self.clients.get(client_id).map(|&key| &self.sessions[key]);
            if will.due.is_some() || session.is_some_and(|it| it.link.is_some()) {
                continue;
            }
            let delay = will.delay.min(session.map_or(0, |it| it.expiry));
            let due = (self.now.clock).saturating_add(grace_ms.max(u64::from(delay) * 1000));
            (will.due, will.awaits_return) = (Some(due), true);
            self.deadlines.insert((due, Timer::Will(client_id.clone())));
            // A lone broker that restarts again gives them the whole time again.
            if self.replica.is_some() {
                self.journal
                    .put(rows::WILLS, client_id.as_bytes(), &will.encode());
            }
        }
    }
}
