//! What each session may do under the rules in force.

use super::history::HistoryTopics;
use super::stored_rights::StoredRights;
use super::{Context, Event, Rules, Session, SessionKey, State};
use crate::auth::Rights;

impl State {
    /// Puts rules in force, and gives every session its rights and its limit on absence under them.
    pub fn set_rules(&mut self, cx: &mut Context<'_>, rules: Rules) {
        self.router.set_history(HistoryTopics::new(&rules.history));
        self.store.get_mut().set_limits(&rules.limits);
        self.rules = rules;
        for key in self.session_keys() {
            let Session {
                identity,
                client_id,
                rights,
                link,
                ..
            } = &self.sessions[key];
            let rights = match link {
                Some(_) => self.rules.policy.rights(identity, Some(client_id)),
                None => self
                    .rules
                    .policy
                    .rights_while_away(identity, client_id, rights),
            };
            if let Some(rights) = rights {
                self.set_rights(cx, key, rights);
            }
            self.update_session_deadline(key);
        }
        cx.emit(self, Event::RulesChanged);
    }

    /// Stores what a session may read, since that decides what it is owed from here on.
    pub(super) fn set_rights(&mut self, cx: &mut Context<'_>, key: SessionKey, rights: Rights) {
        let session = &mut self.sessions[key];
        let stored = StoredRights::of(&rights);
        // The same patterns grant another user other topics.
        let is_same = session.stored_rights == stored
            && (stored.is_none() || session.rights.user() == rights.user());
        let old = std::mem::replace(&mut session.stored_rights, stored);
        if session.is_stored && !is_same {
            (self.rule_sets).store(cx.journal, session.number, old, &rights);
        }
        session.rights = rights;
        if is_same {
            return;
        }
        if !session.subscriptions.is_empty() {
            self.router.forget_rights();
        }
        for consumer in self.sessions[key].consumers.clone() {
            self.readers_changed(cx, consumer, true);
        }
    }
}
