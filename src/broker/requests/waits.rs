//! Waits: reads that are put off until something changes.

use foldhash::HashMap;

use super::asker::Asker;
use super::pending::Waiter;
use super::waitlist::WaitId;
use crate::api::Reply;
use crate::auth::Policy;
use crate::broker::Core;
use crate::broker::connection::TURN_BYTES;
use crate::store::{Effect, Op, Watch};

/// How many waits one turn looks at.
const WAITS_PER_TURN: usize = 1024;

/// Answers that other waiters may want too. It holds what one turn read, or one transaction wrote.
type Shared = HashMap<Op, Reply>;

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

    /// Answers those who waited for what a transaction did. A list can be far larger than the
    /// change that ends the wait for it, so lists are answered in turns.
    pub(super) fn wake_waiters(&mut self, effects: &[Effect]) {
        if self.count_waits() == 0 {
            return;
        }
        let pending = &mut self.requests.pending;
        let was_behind = pending.waits().has_woken();
        let mut on_keys = Vec::new();
        for effect in effects {
            let Effect::Changed { key, .. } = effect else {
                continue;
            };
            let may_see = |waiter: &Waiter| waiter.asker.rights.may_read(key.topic());
            for id in pending.waits().ended_by(key, &self.store, may_see) {
                if pending.waits().get(id).is_some_and(Waiter::wants_list) {
                    pending.wake(id);
                } else {
                    on_keys.extend(pending.take_wait(id).map(|waiter| (id, waiter)));
                }
            }
        }
        // Turns that are under way are left to `tick`, or a run of writes would take one each.
        let starts_turns = !was_behind && pending.waits().has_woken();
        on_keys.sort_by_key(|(id, _)| *id);
        let mut shared = Shared::default();
        for (_, waiter) in on_keys {
            self.answer_waiter(waiter, false, &mut shared);
        }
        if starts_turns {
            self.answer_woken_waits();
        }
    }

    pub(in crate::broker) fn answer_due_waits(&mut self) {
        self.answer_woken_waits();
        let due = self.requests.pending.waits().timed_out(self.now.clock);
        self.answer_for_a_turn(due.take(WAITS_PER_TURN).collect(), true);
    }

    fn answer_woken_waits(&mut self) {
        let woken = self.requests.pending.waits().woken();
        self.answer_for_a_turn(woken.take(WAITS_PER_TURN).collect(), false);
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

    /// Once the turn's effort is spent, only those who can share an answer still get theirs.
    fn answer_for_a_turn(&mut self, ids: Vec<WaitId>, has_timed_out: bool) {
        let (mut shared, effort_before) = (Shared::default(), self.store.effort());
        for id in ids {
            let pending = &mut self.requests.pending;
            let is_spent = self.store.effort().wrapping_sub(effort_before) > TURN_BYTES;
            let is_free = |it: &Waiter| it.may_share_answer() && shared.contains_key(&it.op);
            if (!is_spent || pending.waits().get(id).is_some_and(is_free))
                && let Some(waiter) = pending.take_wait(id)
            {
                self.answer_waiter(waiter, has_timed_out, &mut shared);
            }
        }
    }

    fn answer_waiter(&mut self, waiter: Waiter, has_timed_out: bool, shared: &mut Shared) {
        let may_share = waiter.may_share_answer();
        let Waiter { asker, op } = waiter;
        let reply = if may_share {
            let entry = shared.entry(op);
            entry
                .or_insert_with_key(|op| self.execute(&asker, op, has_timed_out))
                .clone()
        } else {
            self.execute(&asker, &op, has_timed_out)
        };
        self.reply(asker, reply, self.requests.store_ticket);
    }
}
