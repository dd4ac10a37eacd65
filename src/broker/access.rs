//! Whose a session is, and what it may do.

use std::sync::Arc;

use super::Core;
use super::connect::{Hello, NOT_LET_IN};
use super::keys::SessionKey;
use super::presence::Departure;
use super::publish::Refusal;
use crate::auth::{Identity, Policy, Rights};
use crate::mqtt::Reason;

impl Core {
    pub(super) fn check_claim(&self, hello: &Hello) -> Result<Rights, Refusal> {
        let existing = (self.clients.get(&hello.client_id)).map(|&key| &self.sessions[key]);
        if existing.is_some_and(|s| !self.policy.may_claim(&s.identity, &hello.identity)) {
            return Err(Refusal {
                reason: Reason::CLIENT_IDENTIFIER_NOT_VALID,
                why: "the client id belongs to another user's session",
            });
        }
        if hello.session_expiry > 0 && !existing.is_some_and(|s| s.is_durable) {
            self.check_space()?;
            if self.stats.durable_sessions >= self.limits.max_sessions {
                return Err(Refusal::quota("limits.max_sessions is reached"));
            }
        }
        (self.policy.rights(&hello.identity, Some(&hello.client_id))).ok_or(NOT_LET_IN)
    }

    pub(super) fn set_session_owner(
        &mut self,
        key: SessionKey,
        identity: Identity,
        rights: Option<Rights>,
    ) {
        let session = &mut self.sessions[key];
        if session.identity != identity {
            self.router.forget_rights();
        }
        (session.identity, session.rights) = (identity, rights);
    }

    /// Rights change at once, and a user who is no longer let in is disconnected.
    pub fn set_policy(&mut self, policy: Arc<Policy>) {
        self.door = policy.clone();
        if self.is_replica() {
            self.share_policy(policy);
        } else {
            self.policy = policy;
        }
        self.renew_rights();
    }

    pub(super) fn renew_rights(&mut self) {
        self.router.forget_rights();
        let mut removed = Vec::new();
        let is_one_policy = Arc::ptr_eq(&self.door, &self.policy);
        for session in self.sessions.values_mut() {
            session.rights = self
                .policy
                .session_rights(&session.identity, &session.client_id);
            let is_let_in = || is_one_policy || self.door.rights(&session.identity, None).is_some();
            removed.extend(
                session
                    .connection
                    .filter(|_| session.rights.is_none() || !is_let_in()),
            );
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
        // A group may have been waiting for a member who can now no longer read the message.
        for feed in self.feeds.keys() {
            self.wake_members(feed);
        }
        self.policy_changed();
    }
}
