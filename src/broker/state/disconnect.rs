//! The end of a session's link, and what that sets off.
//!
//! A disconnect publishes a will, a will can be a request, and a request can disconnect another
//! client. None of these calls the next. Each leaves a [`FollowUp`], which one loop works through.

use std::sync::Arc;

use percent_encoding::percent_encode_byte;

use super::{Caller, Context, Event, Reveals, SessionKey, Shortage, State, Will, turn_work};
use crate::api::Reply;
use crate::log::Message;
use crate::mqtt::{Reason, topic};
use crate::store::Owner;

/// The reason code and reason string of the DISCONNECT that the broker sends, if it sends one.
pub type DisconnectReason<'a> = Option<(Reason, &'a str)>;

const DECLARED_DEAD: (Reason, &str) = (
    Reason::SERVER_BUSY,
    "the cluster has declared this node dead",
);

/// Why a connection ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DisconnectCause {
    /// The client sent DISCONNECT.
    Client {
        keeps_will: bool,
    },
    ConnectionLost,
    Keepalive,
    Takeover,
    ProtocolError,
    Kicked,
    /// Its user is no longer let in, which only the proposer knows.
    Removed,
}

impl DisconnectCause {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Client { .. } => "disconnect",
            Self::ConnectionLost => "connection-lost",
            Self::Keepalive => "keepalive",
            Self::Takeover => "takeover",
            Self::ProtocolError => "protocol-error",
            Self::Kicked | Self::Removed => "kicked",
        }
    }
}

/// Work that a command has put off until the step that it is in has ended.
pub(super) enum FollowUp {
    PublishWill(Arc<str>, Will),
    StartOwnersGrace(Owner),
    StartSessionExpiry(SessionKey),
    /// Replies to a request that ended a connection, with this member true.
    Answer(Box<(Caller, Reply)>),
}

impl State {
    /// Does all follow-ups in the order in which they arose. Those that one leaves come next.
    pub(super) fn follow_up(&mut self, cx: &mut Context<'_>) {
        self.follow_ups.reverse();
        while let Some(next) = self.follow_ups.pop() {
            let earlier = self.follow_ups.len();
            match next {
                FollowUp::PublishWill(client_id, will) => self.publish_will(cx, &client_id, &will),
                FollowUp::StartOwnersGrace(owner) => {
                    self.delete_keys(cx, turn_work(), |store, now, pace, journal| {
                        store.owner_disconnected(&owner, now, pace, journal)
                    });
                }
                // The will may have been a request that ended this very session.
                FollowUp::StartSessionExpiry(key) if !self.sessions.contains_key(key) => {}
                FollowUp::StartSessionExpiry(key) => self.start_session_expiry(cx, key),
                FollowUp::Answer(answer) => self.reply(cx, answer.0, answer.1, Reveals::Everything),
            }
            self.follow_ups[earlier..].reverse();
        }
    }

    /// Does nothing to a session that has no link.
    pub(super) fn disconnect(
        &mut self,
        cx: &mut Context<'_>,
        key: SessionKey,
        cause: DisconnectCause,
        reason: DisconnectReason<'_>,
    ) {
        let session = &self.sessions[key];
        if session.link.is_none() {
            return;
        }
        let (client_id, expiry, owner) =
            (session.client_id.clone(), session.expiry, session.owner());
        self.unlink(cx, key, cause, reason);
        if let Some(will) = self.take_will(cx, &client_id)
            && !matches!(
                cause,
                DisconnectCause::Client { keeps_will: false } | DisconnectCause::Removed
            )
        {
            self.trigger_will(cx, client_id, will, expiry);
        }
        self.follow_ups.push(FollowUp::StartOwnersGrace(owner));
        self.follow_ups.push(FollowUp::StartSessionExpiry(key));
    }

    /// Makes a session offline. Its will, its keys and its expiry are left to the caller.
    pub(super) fn unlink(
        &mut self,
        cx: &mut Context<'_>,
        key: SessionKey,
        cause: DisconnectCause,
        reason: DisconnectReason<'_>,
    ) {
        if self.mode.may_ask
            && let Some(report) = cx.with_events(self, |events, view| events.last_report(view, key))
        {
            self.accept_report(cx, key, &report);
        }
        self.update_rights(cx, key);
        self.set_link(key, None);
        cx.emit(self, Event::Disconnecting(key, cause, reason));
        self.requeue_assigned(cx, key);
        self.trim_backlog(cx, key);
        if self.mode.logs_links {
            self.set_session_end(cx, key, None);
        }
        let client_id = self.sessions[key].client_id.clone();
        tracing::debug!(client = ?client_id, reason = cause.as_str(), "disconnected");
        self.announce_presence(cx, &client_id, Some(cause));
    }

    /// Does to a node's clients what a restart does to all: their wills and keys wait for them.
    pub fn forget_proposer(&mut self, cx: &mut Context<'_>, node: u64) {
        self.set_shortage(cx, node, Shortage::default());
        self.release_bridges(cx, Some(node));
        cx.emit(self, Event::ProposerGone(node));
        if self.rules.is_format_1 {
            for key in self.session_keys() {
                if self.sessions[key]
                    .link
                    .is_some_and(|link| link.node == node)
                {
                    self.unlink(
                        cx,
                        key,
                        DisconnectCause::ConnectionLost,
                        Some(DECLARED_DEAD),
                    );
                }
            }
            self.start_graces(cx);
        } else if self.count_links(node) > 0 {
            self.start_review(cx, |review| review.dead_nodes.push(node));
        }
    }

    /// Ends a session's link to a dead node, and starts the graces of its will and its keys.
    pub(super) fn abandon(&mut self, cx: &mut Context<'_>, key: SessionKey) {
        self.unlink(
            cx,
            key,
            DisconnectCause::ConnectionLost,
            Some(DECLARED_DEAD),
        );
        let grace_ms = self.rules.sessions.restart_grace.as_millis() as u64;
        let (client_id, owner) = (
            self.sessions[key].client_id.clone(),
            self.sessions[key].owner(),
        );
        self.start_will_grace(cx, &client_id, grace_ms);
        let until = cx.now.after(grace_ms).clock;
        (self.store.get_mut()).start_absence(&owner, cx.now.clock, until, Some(cx.journal));
        self.start_session_expiry(cx, key);
        self.follow_up(cx);
    }

    /// Starts the clocks of all whose connections went with their broker, and so never disconnected.
    pub fn start_graces(&mut self, cx: &mut Context<'_>) {
        for key in self.consumer_keys() {
            let consumer = &self.consumers[key];
            if consumer.members.is_empty()
                && consumer.standing.is_none()
                && !self.is_lasting_bridge(key)
            {
                self.remove_consumer(cx, key);
            }
        }
        let grace_ms = self.rules.sessions.restart_grace.as_millis() as u64;
        self.start_wills_grace(cx, grace_ms);
        let is_online = |owner: &Owner| {
            let session = self
                .clients
                .get(owner.client_id())
                .map(|&key| &self.sessions[key]);
            session.is_some_and(|it| it.link.is_some() && *owner == it.owner())
        };
        // A grace that is not logged is given whole again after another restart.
        let journal = self.mode.logs_links.then_some(&mut *cx.journal);
        (self.store.get_mut()).start_grace_of_owners(cx.now, grace_ms, is_online, journal);
        for key in self.session_keys() {
            if (self.sessions.get(key)).is_some_and(|it| it.link.is_none() && it.ends_at.is_none())
            {
                self.start_session_expiry(cx, key);
                self.follow_up(cx);
            }
        }
    }

    /// Publishes a client's coming, or with a `cause` its going, on `$SYS/clients/<client id>`.
    pub(super) fn announce_presence(
        &mut self,
        cx: &mut Context<'_>,
        client_id: &str,
        cause: Option<DisconnectCause>,
    ) {
        with_presence(client_id, cause, |message| {
            if cause.is_some() {
                self.remove_retained(cx, message.topic);
            }
            self.publish(cx, message);
        });
    }
}

pub(super) fn presence_topic(client_id: &str) -> String {
    client_topic("$SYS/clients/", client_id)
}

/// `prefix` and then a client id, made into one level.
pub(super) fn client_topic(prefix: &str, client_id: &str) -> String {
    let mut topic = String::from(prefix);
    for c in client_id.chars() {
        match c {
            '%' | '/' | '+' | '#' => topic.push_str(percent_encode_byte(c as u8)),
            _ => topic.push(c),
        }
    }
    topic
}

/// Calls `then` with a client's presence message, unless its topic would be too long.
pub(super) fn with_presence(
    client_id: &str,
    cause: Option<DisconnectCause>,
    then: impl FnOnce(&Message<'_>),
) {
    let topic = presence_topic(client_id);
    let id = serde_json::Value::from(client_id);
    let payload = match cause.map(DisconnectCause::as_str) {
        None => format!(r#"{{"clientId":{id},"online":true}}"#),
        Some(reason) => format!(r#"{{"clientId":{id},"online":false,"reason":"{reason}"}}"#),
    };
    if topic.len() <= topic::MAX_LEN {
        then(&Message {
            topic: &topic,
            payload: payload.as_bytes(),
            retain: cause.is_none(),
            ..Message::default()
        });
    }
}
