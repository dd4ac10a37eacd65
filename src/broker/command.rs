//! Commands: every change to what all clients share is proposed, put in order, and then applied.
//!
//! A lone broker's order is the order of proposal. A command's effects reach the log together, so a
//! crash keeps all of them or none, and recovery never evaluates a command again.

use std::sync::Arc;

use super::Core;
use super::connect::Hello;
use super::keys::SessionKey;
use super::presence::Departure;
use super::publish::Refusal;
use super::requests::CallId;
use crate::auth::Rights;
use crate::log::{Message, Offset};
use crate::mqtt::{Subscribe, Unsubscribe};

pub enum Command<'a> {
    Connect(Hello<'a>),
    Depart {
        session: SessionKey,
        departure: Departure,
    },
    SetExpiry {
        session: SessionKey,
        seconds: u32,
    },
    Publish {
        session: SessionKey,
        message: &'a Message<'a>,
        packet_id: u16,
        /// The proposer's decision on access and limits.
        refusal: Option<Refusal>,
    },
    /// PUBREL: a QoS 2 packet id is free again.
    Release {
        session: SessionKey,
        packet_id: u16,
    },
    Subscribe {
        session: SessionKey,
        request: &'a Subscribe<'a>,
    },
    Unsubscribe {
        session: SessionKey,
        request: &'a Unsubscribe<'a>,
    },
    /// A request from outside MQTT. One from inside is a `Publish`.
    Call {
        call: CallId,
        rights: Rights,
        op: &'a str,
        payload: &'a [u8],
    },
    /// A script has run outside the lock. If what it read has changed since, it runs again.
    #[cfg(feature = "scripts")]
    FinishScript(super::requests::Finished),
    /// A message of the broker's own.
    Announce(&'a Message<'a>),
    /// Each of these does nothing unless its deadline has passed.
    PublishWill(Arc<str>),
    ExpireSession(SessionKey),
    ExpireRetained,
    ExpireKeys,
    TrimHistory(Offset),
}

impl Core {
    #[inline]
    pub(super) fn propose(&mut self, command: Command<'_>) {
        self.journal.begin(self.now.wall);
        self.apply(command);
        if !self.overflowed.is_empty() {
            self.end_overflowed_sessions();
        }
    }

    #[inline(always)]
    fn apply(&mut self, command: Command<'_>) {
        match command {
            Command::Connect(hello) => self.apply_connect(hello),
            Command::Depart { session, departure } => self.depart(session, departure),
            Command::SetExpiry { session, seconds } => {
                self.sessions[session].expiry = seconds;
                self.set_session_end(session, None);
            }
            Command::Publish {
                session,
                message,
                packet_id,
                refusal,
            } => self.apply_publish(session, message, packet_id, refusal),
            Command::Release { session, packet_id } => self.apply_release(session, packet_id),
            Command::Subscribe { session, request } => self.apply_subscribe(session, request),
            Command::Unsubscribe { session, request } => self.apply_unsubscribe(session, request),
            Command::Call {
                call,
                rights,
                op,
                payload,
            } => self.apply_call(call, rights, op, payload),
            #[cfg(feature = "scripts")]
            Command::FinishScript(finished) => self.apply_finished_script(finished),
            Command::Announce(message) => drop(self.publish(message)),
            Command::PublishWill(client_id) => self.publish_will_if_due(&client_id),
            Command::ExpireSession(session) => self.end_session_if_due(session),
            Command::ExpireRetained => self.expire_retained(),
            Command::ExpireKeys => self.expire_keys(),
            Command::TrimHistory(floor) => self.journal.set_history_floor(floor),
        }
    }
}
