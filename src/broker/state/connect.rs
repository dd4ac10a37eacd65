//! A client's connect: its right to the client id, taking that over, and resuming a session.

use std::collections::btree_map::Entry;
use std::sync::Arc;

use super::rows::decode_number;
use super::{
    Context, DisconnectCause, Event, Fullness, Refusal, Session, SessionKey, State, Will, turn_work,
};
use crate::auth::{Identity, Rights};
use crate::log::codec::{Decoder, Encode, Malformed};
use crate::mqtt::Reason;

const TAKEN_OVER: (Reason, &str) = (
    Reason::SESSION_TAKEN_OVER,
    "another connection took this client id",
);

/// All that the state knows of a session's connection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Link {
    /// The id of the node that has the connection.
    pub node: u64,
    /// It counts that node's connections.
    pub epoch: u64,
    pub is_v5: bool,
    pub receive_maximum: u16,
}

impl Link {
    pub fn encode(self, out: &mut Vec<u8>) {
        out.put_varint(self.node);
        out.put_varint(self.epoch);
        out.put_u8(self.is_v5.into());
        out.put_varint(self.receive_maximum.into());
    }

    pub fn decode(input: &mut Decoder<'_>) -> Result<Self, Malformed> {
        Ok(Self {
            node: input.varint()?,
            epoch: input.varint()?,
            is_v5: input.u8()? != 0,
            receive_maximum: decode_number(input)?,
        })
    }
}

/// The CONNECT of a client that has been let in.
pub struct ConnectRequest {
    /// Its `node` is ignored, since that is always the proposer.
    pub link: Link,
    pub client_id: Arc<str>,
    pub is_id_assigned: bool,
    pub identity: Identity,
    pub clean_start: bool,
    pub session_expiry: u32,
    pub will: Option<Will>,
    /// The node that had the client's last connection, if it gave no sign of life.
    pub silent_node: Option<u64>,
    pub inheritance: Option<Inheritance>,
}

/// A new user's right to the client id of one who is no longer let in. Only the proposer knows who
/// is let in, so it decides.
#[derive(Clone, Copy)]
pub struct Inheritance {
    /// The number of the session that has the client id.
    pub session: u64,
    /// Whether the session goes on. Otherwise it ends.
    pub keeps_session: bool,
}

impl State {
    /// Returns the client's rights, if it may have its client id and its session.
    pub fn authorize_connect(
        &self,
        request: &ConnectRequest,
        fullness: Fullness,
    ) -> Result<Rights, Refusal> {
        let (existing, policy) = (self.session_of(&request.client_id), &self.rules.policy);
        let is_inherited = |session: &Session| {
            request.inheritance.is_some_and(|it| {
                it.session == session.number
                    && session.link.is_none()
                    && (it.keeps_session || self.is_owed_nothing(session))
            })
        };
        if existing.is_some_and(|it| {
            !policy.may_claim(&it.identity, &request.identity) && !is_inherited(it)
        }) {
            return Err(Refusal {
                reason: Reason::CLIENT_IDENTIFIER_NOT_VALID,
                why: "the client id belongs to another user's session, which an admin can end with session/delete",
            });
        }
        if request.session_expiry > 0 && !existing.is_some_and(|it| it.is_durable) {
            // If there are groups, this may be a worker that has come to drain one.
            if self.groups.is_empty() || self.rules.is_format_1 {
                fullness.check()?;
            }
            if self.durable_sessions >= self.rules.limits.max_sessions {
                return Err(Refusal::quota("limits.max_sessions is reached"));
            }
        }
        self.check_room_to_connect(request)?;
        self.admit_user(&request.identity)
            .map_err(Refusal::forbidden)?;
        (self.rights_of(&request.identity, Some(&request.client_id))).ok_or(Refusal::NOT_LET_IN)
    }

    pub(super) fn connect(&mut self, cx: &mut Context<'_>, request: &ConnectRequest) {
        let ConnectRequest {
            client_id,
            identity,
            ..
        } = request;
        if let Some(&key) = self.clients.get(client_id)
            && self.has_dead_link(key)
        {
            self.abandon(cx, key);
        }
        let rights = match self.authorize_connect(request, cx.fullness) {
            Ok(rights) => rights,
            Err(refusal) => return cx.emit(self, Event::ConnectRefused(request, refusal)),
        };
        let (number, logged_before) = (self.next_number(cx), cx.journal.unsealed_bytes());
        if let Some(node) = request.silent_node {
            self.leave_silent_node(cx, client_id, node);
        }
        let is_replaced = request.inheritance.is_some_and(|it| !it.keeps_session);
        let resumed = self.take_over(cx, client_id, request.clean_start || is_replaced);
        self.end_earlier_will(cx, client_id, identity, resumed.is_some());
        // What the old connection set off must not reach the new one.
        self.follow_up(cx);

        let is_durable = request.session_expiry > 0;
        let key = resumed.unwrap_or_else(|| {
            self.add_session(number, client_id.clone(), identity.clone(), is_durable)
        });
        self.set_identity(key, identity);
        let session = &mut self.sessions[key];
        debug_assert!(session.link.is_none(), "a session has one link at a time");
        session.expiry = request.session_expiry;
        let owner = session.owner();
        self.set_link(
            key,
            Some(Link {
                node: cx.proposer,
                ..request.link
            }),
        );
        self.set_session_end(cx, key, None);
        // The row of rights comes after the session's, which it refers to.
        self.set_rights(cx, key, rights);
        if let Some(will) = &request.will {
            self.set_will(cx, client_id, will.clone());
        }
        self.delete_keys(cx, turn_work(), |store, now, pace, journal| {
            store.owner_reconnected(&owner, now, pace, journal)
        });
        let (is_resumed, has_logged) = (
            resumed.is_some(),
            cx.journal.unsealed_bytes() != logged_before,
        );
        cx.emit(
            self,
            Event::Connected {
                session: key,
                request,
                is_resumed,
                has_logged,
            },
        );
        self.announce_presence(cx, client_id, None);
    }

    pub(super) fn set_link(&mut self, key: SessionKey, link: Option<Link>) {
        if let Some(old) = std::mem::replace(&mut self.sessions[key].link, link)
            && let Entry::Occupied(mut count) = self.links.entry(old.node)
        {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
            }
        }
        if let Some(link) = link {
            *self.links.entry(link.node).or_default() += 1;
        }
    }

    /// Disconnects whoever has this client id, and returns the session if it is to go on.
    fn take_over(
        &mut self,
        cx: &mut Context<'_>,
        client_id: &str,
        clean_start: bool,
    ) -> Option<SessionKey> {
        let key = *self.clients.get(client_id)?;
        self.disconnect(cx, key, DisconnectCause::Takeover, Some(TAKEN_OVER));
        self.follow_up(cx);
        // The session may have ended by now. What is left of one keeps its key, but not its client id.
        self.clients.get(client_id).filter(|&&it| it == key)?;
        if clean_start {
            self.end_session(cx, key);
        }
        (!clean_start).then_some(key)
    }

    /// Does for this one client what the death of its node would do.
    fn leave_silent_node(&mut self, cx: &mut Context<'_>, client_id: &str, node: u64) {
        if let Some(&key) = self.clients.get(client_id)
            && self.sessions[key]
                .link
                .is_some_and(|link| link.node == node)
        {
            self.unlink(cx, key, DisconnectCause::ConnectionLost, Some(TAKEN_OVER));
            self.take_will(cx, client_id);
            self.start_session_expiry(cx, key);
        }
    }
}
