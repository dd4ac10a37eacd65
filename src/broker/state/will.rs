//! Wills. They are stored whatever kind of session their client has, and so outlive the broker.

use std::sync::Arc;

use super::disconnect::FollowUp;
use super::expiry::{Deadline, seconds_after};
use super::rows::{
    self, decode_identity, decode_number, decode_optional, put_identity, put_optional,
};
use super::session_memory::will_size;
use super::{Context, Event, OwnedMessage, Refusal, State, check_publish_right};
use crate::api::REQUEST_PREFIX;
use crate::auth::Identity;
use crate::log::Message;
use crate::log::codec::{Decoder, Encode, Malformed};
use crate::mqtt;

#[derive(Clone)]
pub struct Will {
    pub identity: Identity,
    message: OwnedMessage,
    /// The message's lifetime in seconds, which starts when it is published.
    lifetime: Option<u32>,
    /// The delay in seconds. The session's expiry cuts it short, but may change until the client leaves.
    delay: u32,
    /// It is `None` while the client is connected.
    pub due: Option<u64>,
    /// Whether it is due only because its client's broker restarted, or its node died.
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

    pub(super) fn message_size(&self) -> usize {
        self.message.size()
    }

    pub(super) fn is_delayed(&self) -> bool {
        self.delay > 0
    }

    pub(super) fn topic(&self) -> &str {
        self.message.get().topic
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

impl State {
    pub(super) fn set_will(&mut self, cx: &mut Context<'_>, client_id: &Arc<str>, will: Will) {
        (cx.journal).put(rows::WILLS, client_id.as_bytes(), &will.encode());
        self.move_deadline(Deadline::Will(client_id.clone()), None, will.due);
        self.insert_will(client_id.clone(), will);
    }

    /// All wills come and go through this and `remove_will`, which count their memory.
    pub(super) fn insert_will(&mut self, client_id: Arc<str>, will: Will) {
        self.remove_will(&client_id);
        self.session_memory += will_size(&client_id, &will);
        self.wills.insert(client_id, will);
    }

    pub(super) fn remove_will(&mut self, client_id: &str) -> Option<(Arc<str>, Will)> {
        let (client_id, will) = self.wills.remove_entry(client_id)?;
        self.session_memory -= will_size(&client_id, &will);
        Some((client_id, will))
    }

    pub(super) fn take_will(&mut self, cx: &mut Context<'_>, client_id: &str) -> Option<Will> {
        let (client_id, will) = self.remove_will(client_id)?;
        cx.journal.delete(rows::WILLS, client_id.as_bytes());
        // A crash before this is synced would publish the will in error.
        cx.emit(self, Event::Urgent);
        self.move_deadline(Deadline::Will(client_id), will.due, None);
        Some(will)
    }

    /// Publishes the will of a client that has gone without withdrawing it, or starts its delay.
    pub(super) fn trigger_will(
        &mut self,
        cx: &mut Context<'_>,
        client_id: Arc<str>,
        mut will: Will,
        session_expiry: u32,
    ) {
        match will.delay.min(session_expiry) {
            0 => self.follow_ups.push(FollowUp::PublishWill(client_id, will)),
            delay => {
                will.due = Some(seconds_after(cx.now, delay));
                self.set_will(cx, &client_id, will);
            }
        }
    }

    pub(super) fn postpone_will(&mut self, cx: &mut Context<'_>, client_id: &Arc<str>, until: u64) {
        let Some(will) = self.wills.get_mut(client_id) else {
            return;
        };
        let before = will.due.replace(until);
        // A grace that is not logged is given whole again after another restart.
        if self.mode.logs_links || !will.awaits_return {
            (cx.journal).put(rows::WILLS, client_id.as_bytes(), &will.encode());
        }
        self.move_deadline(Deadline::Will(client_id.clone()), before, Some(until));
    }

    /// Cancels or publishes the will that an earlier connection has left under a client id.
    pub(super) fn end_earlier_will(
        &mut self,
        cx: &mut Context<'_>,
        client_id: &Arc<str>,
        identity: &Identity,
        resumes: bool,
    ) {
        if let Some(will) = self.take_will(cx, client_id) {
            let has_returned =
                will.awaits_return && self.rules.policy.may_claim(&will.identity, identity);
            if !resumes && !has_returned {
                self.follow_ups
                    .push(FollowUp::PublishWill(client_id.clone(), will));
            }
        }
    }

    pub(super) fn publish_will_of(&mut self, cx: &mut Context<'_>, client_id: &Arc<str>) {
        if let Some(will) = self.take_will(cx, client_id) {
            self.follow_ups
                .push(FollowUp::PublishWill(client_id.clone(), will));
        }
    }

    /// Only `follow_up` calls this, since a will may be a request that disconnects another client.
    pub(super) fn publish_will(&mut self, cx: &mut Context<'_>, client_id: &str, will: &Will) {
        let message = Message {
            expires_at: will.lifetime.map(|seconds| seconds_after(cx.now, seconds)),
            origin: self.session_of(client_id).map_or(0, |it| it.number),
            ..will.message.get()
        };
        let (identity, topic) = (&will.identity, message.topic);
        let rights = self.rights_of(identity, Some(client_id));
        let checked = match rights
            .filter(|rights| check_publish_right(topic, |it| rights.may_write(it)).is_ok())
        {
            None => Err(Refusal::NOT_ALLOWED),
            Some(rights) if topic.starts_with(REQUEST_PREFIX) => {
                return self.request_by_will(cx, client_id, rights, &message);
            }
            Some(_) => self.check_payload_size(&message),
        };
        if let Err(Refusal { why, .. }) = checked {
            return cx.emit(
                self,
                Event::WillRefused {
                    client_id,
                    identity,
                    topic,
                    why,
                },
            );
        }
        // A will is never refused for want of room, though it may then not be retained.
        let retain =
            message.retain && (self.retained.has_room_for([&message], &self.rules.limits)).is_ok();
        if message.retain && !retain {
            self.remove_outdated(cx, topic);
        }
        self.publish(cx, &Message { retain, ..message });
    }

    /// Gives clients whose connection went with their broker `grace_ms` to return.
    pub(super) fn start_wills_grace(&mut self, cx: &mut Context<'_>, grace_ms: u64) {
        for client_id in Vec::from_iter(self.wills.keys().cloned()) {
            self.start_will_grace(cx, &client_id, grace_ms);
        }
    }

    /// It does nothing if the client is connected, or its will is already due at some time.
    pub(super) fn start_will_grace(
        &mut self,
        cx: &mut Context<'_>,
        client_id: &Arc<str>,
        grace_ms: u64,
    ) {
        let session = self.clients.get(client_id).map(|&key| &self.sessions[key]);
        let is_awaited =
            |will: &&mut Will| will.due.is_none() && session.is_none_or(|it| it.link.is_none());
        let Some(will) = self.wills.get_mut(client_id).filter(is_awaited) else {
            return;
        };
        let delay = match self.rules.is_format_1 {
            true => will.delay,
            false => will.delay.min(session.map_or(0, |it| it.expiry)),
        };
        let due = (cx.now.clock).saturating_add(grace_ms.max(u64::from(delay) * 1000));
        (will.due, will.awaits_return) = (Some(due), true);
        self.deadlines
            .insert((due, Deadline::Will(client_id.clone())));
        if self.mode.logs_links {
            (cx.journal).put(rows::WILLS, client_id.as_bytes(), &will.encode());
        }
    }
}
