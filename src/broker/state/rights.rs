//! What each session may do under the rules in force.
//!
//! A reload changes all sessions' rights in one step, by starting a new [`Edition`] of the policy. A
//! session works out its rights under that when they are first asked for. The review then stores them.
//! A change to a user or a role gives its own sessions their rights at once, unless they are many.

use std::cell::OnceCell;
use std::sync::{Arc, OnceLock};

use super::history::HistoryTopics;
use super::review::RIGHTS_WORK;
use super::stored_rights::StoredRights;
use super::{
    Context, Event, Route, RouteTarget, Rules, Session, SessionKey, State, is_ended, turn_work,
};
use crate::auth::{Account, Policy, Rights, Roles};

/// A policy, and the one that has replaced it.
pub(super) struct Edition {
    policy: Arc<Policy>,
    /// These are always the present ones, which is all that the latest edition needs.
    roles: Arc<Roles>,
    next: OnceLock<Arc<Edition>>,
}

impl Edition {
    pub fn of(policy: &Arc<Policy>, roles: &Arc<Roles>) -> Arc<Self> {
        Arc::new(Self {
            policy: policy.clone(),
            roles: roles.clone(),
            next: OnceLock::new(),
        })
    }
}

/// A session's rights under the next edition, and under those after it.
#[derive(Default)]
pub(super) struct LaterRights {
    rights: OnceCell<Rights>,
    later: OnceCell<Box<LaterRights>>,
}

impl Session {
    #[inline]
    pub fn rights(&self) -> &Rights {
        match self.edition.next.get() {
            None => &self.rights,
            Some(next) => self.rights_from(next),
        }
    }

    #[cold]
    fn rights_from<'a>(&'a self, mut edition: &'a Edition) -> &'a Rights {
        let mut later = self.later_rights.get_or_init(Box::default);
        while let Some(next) = edition.next.get() {
            (edition, later) = (next, later.later.get_or_init(Box::default));
        }
        later.rights.get_or_init(|| self.rights_under(edition))
    }

    fn rights_under(&self, Edition { policy, roles, .. }: &Edition) -> Rights {
        let account = self.record.as_deref().map(|user| Account { user, roles });
        let (identity, id, last) = (&self.identity, &*self.client_id, &self.rights);
        let rights = match self.link {
            Some(_) => policy.rights_with(identity, Some(id), account),
            None => policy.rights_while_away(identity, id, account, last),
        };
        rights.unwrap_or_else(|| last.clone())
    }

    pub(super) fn give_rights(&mut self, rights: Rights, edition: &Arc<Edition>) {
        (self.rights, self.edition) = (rights, edition.clone());
        self.later_rights.take();
    }
}

impl State {
    /// Puts rules in force, for every session's rights and for its limit on absence.
    pub fn set_rules(&mut self, cx: &mut Context<'_>, rules: Rules) {
        self.router.set_history(HistoryTopics::new(&rules.history));
        (self.store.get_mut()).set_rules(&rules.limits, rules.is_format_1);
        // Neither comes from a reload, only from a node's start.
        let is_at_once = self.rules.is_format_1
            || rules.is_format_1
            || self.rules.sessions.max_absence != rules.sessions.max_absence;

        self.rules = rules;
        self.start_edition();
        if is_at_once {
            for key in self.session_keys() {
                self.update_rights(cx, key);
                self.update_session_deadline(key);
            }
        } else if !self.is_recovering {
            self.start_review(cx, |review| review.has_new_rules = true);
        }
        if !self.is_recovering {
            self.configure_bridges(cx);
        }
        cx.emit(self, Event::RulesChanged);
    }

    pub(super) fn start_edition(&mut self) {
        let next = Edition::of(&self.rules.policy, self.users.roles());
        self.edition = self.edition.next.get_or_init(|| next).clone();
        self.router.forget_rights();
    }

    /// Gives these sessions new rights, after a change to their user or to one of its roles.
    pub(super) fn renew_rights(&mut self, cx: &mut Context<'_>, keys: &[SessionKey]) {
        if keys.len() * RIGHTS_WORK > turn_work() {
            self.start_edition();
            return self.start_review(cx, |review| review.has_new_rules = true);
        }
        for &key in keys {
            self.set_rights(cx, key, self.sessions[key].rights_under(&self.edition));
        }
    }

    /// Stores a session's rights if the policy has changed since it was given them. What is left of
    /// an ended one keeps its last: its user may be gone, which only a restarted node would notice.
    pub(super) fn update_rights(&mut self, cx: &mut Context<'_>, key: SessionKey) {
        let session = &self.sessions[key];
        if session.edition.next.get().is_some() && !is_ended(&session.client_id) {
            self.set_rights(cx, key, session.rights().clone());
        }
    }

    /// Recovery queues a message by the stored rights, so any that would judge it wrongly are
    /// updated before it is logged.
    #[cold]
    pub(super) fn update_rights_for(&mut self, cx: &mut Context<'_>, route: &Route, topic: &str) {
        let mut outdated = Vec::new();
        let mut check = |key| {
            let session: &Session = &self.sessions[key];
            let is_old = session.is_stored && session.edition.next.get().is_some();
            if is_old && session.rights.may_read(topic) != session.may_read(topic) {
                outdated.push(key);
            }
        };
        for (target, _) in route.by_target() {
            match target {
                RouteTarget::Session(key) => check(key),
                RouteTarget::Consumer(key) => {
                    let consumer = &self.consumers[key];
                    let served = consumer
                        .bridge
                        .as_ref()
                        .and_then(|it| self.session_numbered(it.session?));
                    (consumer.members.iter().map(|it| it.0).chain(served)).for_each(&mut check);
                }
            }
        }
        outdated
            .into_iter()
            .for_each(|key| self.update_rights(cx, key));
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
            (self.stored_rules).store(cx.journal, session.number, old, &rights);
        }
        // Where no ACL applies, this alone decides who reads `$SYS/clients/`.
        if session.rights.is_admin() != rights.is_admin() && !session.subscriptions.is_empty() {
            self.router.forget_rights();
        }
        session.give_rights(rights, &self.edition);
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
