//! Commands: every change to what all clients share is proposed, put in order, and then applied.
//!
//! A lone broker's order is the order of proposal. In a cluster it is the stream's, and `propose`
//! returns long before the command is applied. A command's effects reach the log together, so a
//! crash keeps all of them or none, and recovery never evaluates a command again.

use super::Core;
use super::arrivals::Extension;
use super::connect::Hello;
use super::keys::SessionKey;
use super::lapses::Lapse;
use super::presence::Departure;
use super::publish::Refusal;
use super::replica::Assignment;
use super::requests::CallId;
use super::seek::SeekStep;
use super::shortage::Shortage;
use crate::auth::Identity;
use crate::log::{Message, Trim};
use crate::mqtt::{Subscribe, Unsubscribe};

pub enum Command<'a> {
    Connect(Hello),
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
        refusal: Option<Refusal<&'a str>>,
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
        identity: &'a Identity,
        op: &'a str,
        payload: &'a [u8],
    },
    /// A script has run outside the lock. If what it read has changed since, it runs again.
    #[cfg(feature = "scripts")]
    FinishScript(&'a super::requests::Finish),
    /// Ends a session that is past its backlog limit.
    EndOverflowed(SessionKey),
    /// Does whatever is due: wills, sessions, retained messages and keys.
    Expire,
    TrimHistory(Trim),
    /// Lends a group's messages to its members.
    Assign(&'a Assignment),
    Seek(&'a SeekStep),
    Lapse(&'a Lapse),
    Shortage {
        node: u64,
        shortage: Shortage,
    },
    /// Puts off the deadlines of clients that wait for the broker.
    Extend(&'a Extension),
}

impl Core {
    /// False if the command is too large for the cluster's stream, and so will never be applied.
    #[inline(always)]
    pub(super) fn propose(&mut self, command: Command<'_>) -> bool {
        if self.is_replica() {
            return self.propose_to_cluster(command);
        }
        self.begin_command();
        self.written_bytes = 0;
        self.apply(command);
        while let Some(session) = self.overflowed.pop() {
            self.end_overflowed(session);
        }
        true
    }

    /// Out of line, so that a lone broker never has to build the command in memory.
    #[inline(never)]
    fn propose_to_cluster(&mut self, command: Command<'_>) -> bool {
        self.send_for_ordering(|core, out| core.encode_command(&command, out))
    }

    #[inline(always)]
    pub(super) fn apply(&mut self, command: Command<'_>) {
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
                identity,
                op,
                payload,
            } => self.apply_call(call, identity, op, payload),
            #[cfg(feature = "scripts")]
            Command::FinishScript(finish) => self.apply_finish(finish),
            Command::EndOverflowed(session) => self.end_overflowed(session),
            Command::Expire => self.apply_expire(),
            Command::Extend(extension) => self.apply_extension(extension),
            Command::TrimHistory(trim) => self.apply_trim(trim),
            Command::Assign(assignment) => self.apply_assignment(assignment),
            Command::Lapse(lapse) => self.apply_lapse(lapse),
            Command::Seek(step) => self.apply_seek_step(step),
            Command::Shortage { node, shortage } => self.set_shortage(node, shortage),
        }
    }
}
