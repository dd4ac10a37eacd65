//! Waits: reads that are put off until something changes.

use foldhash::HashMap;

use super::asker::Asker;
use super::pending::Waiter;
use super::waitlist::WaitId;
use crate::api::Reply;
use crate::auth::Policy;
use crate::broker::Core;
use crate::store::{Effect, Op, Watch};

/// How many waits one tick times out.
const TIMEOUTS_PER_TICK: usize = 1024;

impl Core {
    pub(super) fn wait(&mut self, mut asker: Asker, op: Op, watch: Watch, timeout: u64) {
        if !asker.is_listening() || self.store.has_happened(&watch, &asker.rights) {
            return self.run(asker, &op);
        }
        if let Err(error) = self.requests.pending.check_room_for_wait(&asker) {
            return self.refuse(asker, error);
        }
        self.accept(&mut asker);
        // The clock is rounded down, and a wait must not end early.
        let deadline = self.now.clock + timeout + u64::from(timeout > 0);
        self.requests
            .pending
            .add_wait(watch, deadline, Waiter { asker, op });
    }

    /// Answers those who waited for what a transaction did.
    pub(super) fn wake_waiters(&mut self, effects: &[Effect]) {
        if self.count_waits() == 0 {
            return;
        }
        let mut woken = Vec::new();
        for effect in effects {
            let Effect::Changed { key, .. } = effect else {
                continue;
            };
            let may_see = |waiter: &Waiter| waiter.asker.rights.may_read(key.topic());
            let ended = self
                .requests
                .pending
                .waits()
                .ended_by(key, &self.store, may_see);
            woken.extend(self.take_waiters(ended));
        }
        self.answer_waiters(woken, false);
    }

    pub(in crate::broker) fn time_out_waits(&mut self) {
        let due = self.requests.pending.waits().timed_out(self.now.clock);
        let waiters = self.take_waiters(due.take(TIMEOUTS_PER_TICK).collect());
        self.answer_waiters(waiters, true);
    }

    /// Gives waiters their new rights, and ends the waits that those no longer allow.
    pub(in crate::broker) fn policy_changed(&mut self) {
        #[cfg(feature = "scripts")]
        self.judge_scripts_again();
        let (mut locked_out, mut forbidden) = (Vec::new(), Vec::new());
        for (id, watch, Waiter { asker, .. }) in self.requests.pending.waiters_mut() {
            let rights_under =
                |policy: &Policy| policy.rights(asker.rights.identity(), asker.client_id());
            let Some(rights) = rights_under(&self.door).and_then(|_| rights_under(&self.policy))
            else {
                locked_out.push(id);
                continue;
            };
            let may_wait = watch.key().is_none_or(|key| rights.may_read(key.topic()));
            let may_reply = asker
                .reply_to
                .as_ref()
                .is_none_or(|topic| rights.may_write(&topic.name));
            asker.rights = rights;
            if !may_reply {
                locked_out.push(id);
            } else if !may_wait {
                forbidden.push(id);
            }
        }
        for (_, Waiter { mut asker, .. }) in self.take_waiters(locked_out) {
            let error = match asker.reply_to.take() {
                Some(topic) => super::unwritable(&topic.name),
                None => super::no_longer_let_in(),
            };
            self.refuse(asker, error);
        }
        for (_, Waiter { asker, op }) in self.take_waiters(forbidden) {
            self.run(asker, &op);
        }
    }

    fn take_waiters(&mut self, ids: Vec<WaitId>) -> Vec<(WaitId, Waiter)> {
        let pending = &mut self.requests.pending;
        ids.into_iter()
            .filter_map(|id| Some((id, pending.take_wait(id)?)))
            .collect()
    }

    /// Answers in order of arrival. All who asked the same thing share one answer, unless it is a
    /// list that their rights may shorten.
    fn answer_waiters(&mut self, mut waiters: Vec<(WaitId, Waiter)>, has_timed_out: bool) {
        waiters.sort_by_key(|(id, _)| *id);
        let mut shared: HashMap<Op, Reply> = HashMap::default();
        for (_, Waiter { asker, op }) in waiters {
            let is_list = matches!(op, Op::List { .. } | Op::ListInstances { .. });
            let reply = if is_list && !asker.rights.may_read_everything() {
                self.execute(&asker, &op, has_timed_out)
            } else {
                let entry = shared.entry(op);
                entry
                    .or_insert_with_key(|op| self.execute(&asker, op, has_timed_out))
                    .clone()
            };
            self.reply(asker, reply, self.requests.store_ticket);
        }
    }
}
