//! Commands, which are how clients and timers change the state.
//!
//! A command's effects reach the log together, so a crash keeps all of them or none, and recovery
//! never evaluates a command again.

use super::{
    Assignment, BridgeCommand, CallId, ConnectRequest, Context, DisconnectCause, ErasureStep,
    Event, LinkRequest, Postponement, Purge, Refusal, Report, ScriptEnd, SeekStep, SessionKey,
    Shortage, State,
};
use crate::auth::Identity;
use crate::log::{Message, Trim, Trims};
use crate::mqtt::bridge::Sequence;
use crate::mqtt::{Subscribe, Unsubscribe};

pub enum Command<'a> {
    Connect(Box<ConnectRequest>),
    /// It is stale, and does nothing, unless the session still has the proposer's link of this epoch.
    Client {
        session: SessionKey,
        epoch: u64,
        command: ClientAction<'a>,
    },
    /// A request from outside MQTT. One from inside is a `Publish`.
    Call {
        call: CallId,
        identity: &'a Identity,
        op: &'a str,
        payload: &'a [u8],
    },
    /// Changes nothing. Once it is applied, its proposer has every change that came before it.
    Barrier(CallId),
    /// A script has run outside the lock. If what it read has changed since, it runs again.
    EndScript(Box<ScriptEnd>),
    /// Ends a session that is past its backlog limit.
    EndOverflowed(SessionKey),
    /// Does whatever is due to wills, sessions, retained messages and keys.
    Expire,
    Postpone(Postponement),
    Purge(Purge),
    TrimHistory(Trim),
    TrimBudgets(Box<Trims>),
    Assign(Box<Assignment>),
    Seek(SeekStep),
    Erase(Box<ErasureStep>),
    Bridge(Box<BridgeCommand>),
    /// Replaces what the proposer asks for while it is short of room.
    Shortage(Shortage),
}

/// A command that comes from a session's connection.
pub enum ClientAction<'a> {
    Publish(&'a Publication<'a>),
    /// Another broker's bridge has sent a message, with its position.
    Relay(&'a Publication<'a>, Sequence),
    OpenLink(Box<LinkRequest>),
    /// PUBREL has freed this packet id.
    Release(u16),
    Subscribe(&'a Subscribe<'a>),
    Unsubscribe(&'a Unsubscribe<'a>),
    Report(Box<Report>),
    /// DISCONNECT has set the session's expiry to this many seconds.
    SetExpiry(u32),
    Disconnect(DisconnectCause),
}

/// A client's PUBLISH.
pub struct Publication<'a> {
    pub message: Message<'a>,
    pub packet_id: u16,
    /// The proposer's decision on access and limits.
    pub refusal: Option<Refusal<&'a str>>,
}

impl State {
    /// It is always inlined, so that a caller who builds the command never has to match on it.
    #[inline(always)]
    pub fn apply(&mut self, cx: &mut Context<'_>, command: &Command<'_>) {
        debug_assert!(self.follow_ups.is_empty(), "commands do not nest");
        match *command {
            Command::Client {
                session,
                epoch,
                ref command,
            } => {
                let link = self.sessions.get(session).and_then(|it| it.link);
                if link.is_some_and(|link| (link.node, link.epoch) == (cx.proposer, epoch)) {
                    self.apply_for_client(cx, session, command);
                }
            }
            Command::Connect(ref request) => self.connect(cx, request),
            Command::Call {
                call,
                identity,
                op,
                payload,
            } => self.call(cx, call, identity, op, payload),
            Command::Barrier(call) => cx.emit(self, Event::BarrierPassed(call)),
            Command::EndScript(ref end) => self.end_script(cx, end),
            Command::EndOverflowed(session) => self.end_overflowed(cx, session),
            Command::Expire => self.expire(cx),
            Command::Postpone(ref postponement) => self.postpone(cx, postponement),
            Command::Purge(ref purge) => self.purge(cx, purge),
            Command::TrimHistory(trim) => self.trim_history(cx, trim),
            Command::TrimBudgets(ref trims) => self.trim_budgets(cx, trims),
            Command::Assign(ref assignment) => self.assign(cx, assignment),
            Command::Erase(ref step) => self.take_erasure_step(cx, step),
            Command::Bridge(ref command) => self.take_bridge_step(cx, command),
            Command::Seek(ref step) => self.take_seek_step(cx, step),
            Command::Shortage(ref shortage) => self.set_shortage(cx, cx.proposer, shortage.clone()),
        }
        if !self.follow_ups.is_empty() {
            self.follow_up(cx);
        }
    }

    #[inline(always)]
    fn apply_for_client(
        &mut self,
        cx: &mut Context<'_>,
        key: SessionKey,
        command: &ClientAction<'_>,
    ) {
        match *command {
            ClientAction::Publish(publication) => self.publish_for(cx, key, publication),
            ClientAction::Relay(publication, sequence) => {
                self.relay_for(cx, key, publication, sequence)
            }
            ClientAction::OpenLink(ref request) => self.open_link(cx, key, request),
            ClientAction::Release(packet_id) => self.release_packet_id(cx, key, packet_id),
            ClientAction::Subscribe(request) => self.subscribe(cx, key, request),
            ClientAction::Unsubscribe(request) => self.unsubscribe(cx, key, request),
            ClientAction::Report(ref report) => self.accept_report(cx, key, report),
            ClientAction::SetExpiry(seconds) => {
                self.sessions[key].expiry = seconds;
                self.set_session_end(cx, key, None);
            }
            ClientAction::Disconnect(cause) => self.disconnect(cx, key, cause, None),
        }
    }
}
