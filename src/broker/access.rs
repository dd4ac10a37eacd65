//! Whose a session is, and what it may do.

use std::hash::BuildHasher;
use std::sync::Arc;

use super::Core;
use super::connect::{Hello, NOT_LET_IN};
use super::cursor::Oldest;
use super::feed::Feed;
use super::keys::SessionKey;
use super::presence::Departure;
use super::publish::Refusal;
use super::rows;
use super::session::Session;
use crate::auth::{Identity, Policy, Rights};
use crate::log::codec::Malformed;
use crate::mqtt::Reason;

/// A new user's right to the client id of one who is no longer let in. Only the client's own node
/// knows who is let in, so that one decides.
#[derive(Clone, Copy)]
pub struct Inheritance {
    /// The number of the session that has the client id.
    pub session: u64,
    /// Whether the session goes on. Otherwise it ends.
    pub keeps_session: bool,
}

impl Core {
    pub(super) fn inheritance(&self, client_id: &str, heir: &Identity) -> Option<Inheritance> {
        let key = *self.clients.get(client_id)?;
        let Session {
            identity,
            number,
            link,
            ..
        } = &self.sessions[key];
        if self.policy.may_claim(identity, heir)
            || link.is_some()
            || self.door.rights(identity, None).is_some()
        {
            return None;
        }
        let keeps_session = *identity == Identity::Anonymous;
        (keeps_session || self.is_owed_nothing(key)).then_some(Inheritance {
            session: *number,
            keeps_session,
        })
    }

    pub(super) fn check_claim(&self, hello: &Hello) -> Result<Rights, Refusal> {
        let existing = (self.clients.get(&hello.client_id)).map(|&key| &self.sessions[key]);
        let is_inherited = |session: &Session| {
            let is_spare = session
                .outbox
                .as_ref()
                .is_none_or(|it| it.oldest().is_none());
            hello.inheritance.is_some_and(|it| {
                it.session == session.number
                    && session.link.is_none()
                    && (it.keeps_session || is_spare)
            })
        };
        if existing.is_some_and(|s| {
            !self.policy.may_claim(&s.identity, &hello.identity) && !is_inherited(s)
        }) {
            return Err(Refusal {
                reason: Reason::CLIENT_IDENTIFIER_NOT_VALID,
                why: "the client id belongs to another user's session, which an admin can end with session/delete",
            });
        }
        if hello.session_expiry > 0 && !existing.is_some_and(|s| s.is_durable) {
            // It may be a worker that has come to drain a group.
            if self.groups.is_empty() {
                self.check_space()?;
            }
            if self.stats.durable_sessions >= self.limits.max_sessions {
                return Err(Refusal::quota("limits.max_sessions is reached"));
            }
        }
        (self.policy.rights(&hello.identity, Some(&hello.client_id))).ok_or(NOT_LET_IN)
    }

    /// Stores what a session may read, since that decides what it is owed from here on.
    pub(super) fn set_rights(&mut self, key: SessionKey, rights: Rights) {
        let session = &mut self.sessions[key];
        let row = rights.encode_reading();
        session.rights = rights;
        let hash = row.as_deref().map_or(0, hash_of);
        if std::mem::replace(&mut session.stored_rights, hash) == hash {
            return;
        }
        match row.filter(|_| session.is_stored) {
            Some(row) => self
                .journal
                .put(rows::RIGHTS, &rows::key(session.number, &[]), &row),
            None if session.is_stored => self
                .journal
                .delete(rows::RIGHTS, &rows::key(session.number, &[])),
            None => {}
        }
        self.rights_changed(key);
    }

    pub(super) fn restore_rights(
        &mut self,
        key: SessionKey,
        row: Option<&[u8]>,
    ) -> Result<(), Malformed> {
        let session = &mut self.sessions[key];
        let decode = |row| Rights::decode_reading(&session.identity, row).ok_or(Malformed);
        session.rights = row
            .map(decode)
            .transpose()?
            .unwrap_or(Rights::unrestricted());
        session.stored_rights = row.map_or(0, hash_of);
        self.rights_changed(key);
        Ok(())
    }

    fn rights_changed(&mut self, key: SessionKey) {
        if !self.sessions[key].subscriptions.is_empty() {
            self.router.forget_rights();
            self.rights_changes += 1;
        }
        for feed in self.sessions[key].feeds.clone() {
            self.readers_changed(feed);
            // A group may have been waiting for a member who can now no longer read the message.
            self.wake_members(feed);
        }
    }

    /// Whether ending the session would lose nothing.
    fn is_owed_nothing(&self, key: SessionKey) -> bool {
        let (session, head) = (&self.sessions[key], self.journal.next_offset());
        let is_spare = |feed: &Feed| {
            let has_unread = feed
                .cursor
                .as_ref()
                .is_some_and(|it| it.is_owed && it.oldest(head) != Oldest::None);
            let is_other_durable =
                |&(other, _): &(SessionKey, _)| other != key && self.sessions[other].is_durable;
            feed.oldest().is_none() && !has_unread || feed.members.iter().any(is_other_durable)
        };
        session
            .outbox
            .as_ref()
            .is_none_or(|it| it.oldest().is_none())
            && session
                .feeds
                .iter()
                .all(|&feed| is_spare(&self.feeds[feed]))
    }

    /// Rights change at once, and a user who is no longer let in is disconnected.
    pub fn set_policy(&mut self, policy: Arc<Policy>) {
        self.door = policy.clone();
        if self.is_replica() {
            self.share_policy(policy);
        } else {
            self.policy = policy;
            self.begin_command();
        }
        self.renew_rights();
    }

    /// Gives every session the rights and the limit on absence that are now in force.
    pub(super) fn renew_rights(&mut self) {
        let mut removed = Vec::new();
        let is_one_policy = Arc::ptr_eq(&self.door, &self.policy);
        for key in Vec::from_iter(self.clients.values().copied()) {
            let Session {
                identity,
                client_id,
                rights,
                link,
                connection,
                ..
            } = &self.sessions[key];
            let rights = match link {
                Some(_) => self.policy.rights(identity, Some(client_id)),
                None => self.policy.rights_while_away(identity, client_id, rights),
            };
            let is_let_in = || is_one_policy || self.door.rights(identity, None).is_some();
            removed.extend(connection.filter(|_| rights.is_none() || !is_let_in()));
            if let Some(rights) = rights {
                self.set_rights(key, rights);
            }
            self.arm_session_timer(key);
        }
        let departure = if is_one_policy {
            Departure::Kicked
        } else {
            Departure::Removed
        };
        for key in removed {
            let why = NOT_LET_IN.why;
            self.log_departure(key, why);
            self.close(key, departure, Some((Reason::NOT_AUTHORIZED, why)));
        }
        self.policy_changed();
    }
}

/// It is never 0, which stands for no row.
fn hash_of(row: &[u8]) -> u64 {
    foldhash::quality::FixedState::default().hash_one(row) | 1
}
