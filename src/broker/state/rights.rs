//! What each session may do under the rules in force.

use std::hash::BuildHasher;

use super::history::HistoryTopics;
use super::{Context, Event, Rules, Session, SessionKey, State, rows};
use crate::auth::Rights;
use crate::log::codec::Malformed;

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
        let row = rights.encode_reading();
        session.rights = rights;
        let hash = row.as_deref().map_or(0, hash_of);
        if std::mem::replace(&mut session.stored_rights, hash) == hash {
            return;
        }
        if session.is_stored {
            let row_key = rows::key(session.number, &[]);
            match row {
                Some(row) => cx.journal.put(rows::RIGHTS, &row_key, &row),
                None => cx.journal.delete(rows::RIGHTS, &row_key),
            }
        }
        if !session.subscriptions.is_empty() {
            self.router.forget_rights();
        }
        for consumer in self.sessions[key].consumers.clone() {
            self.readers_changed(cx, consumer, true);
        }
    }

    pub(super) fn restore_rights(
        &mut self,
        key: SessionKey,
        row: Option<&[u8]>,
    ) -> Result<(), Malformed> {
        let session = &mut self.sessions[key];
        let decode = |row| Rights::decode_reading(&session.identity, row).ok_or(Malformed);
        session.rights = (row.map(decode).transpose()?).unwrap_or(Rights::unrestricted());
        session.stored_rights = row.map_or(0, hash_of);
        self.router.forget_rights();
        Ok(())
    }
}

/// The hash is never 0, which stands for no row.
fn hash_of(row: &[u8]) -> u64 {
    foldhash::quality::FixedState::default().hash_one(row) | 1
}
