//! Waits: reads that are put off until something changes.

use foldhash::HashMap;

use super::Requester;
use super::pending::Waiter;
use super::waitlist::WaitId;
use crate::api::Reply;
use crate::auth::Policy;
use crate::broker::delivery::Delivery;
use crate::broker::delivery::inbound::TURN_BYTES;
use crate::broker::state::{Refusal, Reveals, View, unwritable};
use crate::store::{Effect, Op, Watch};

/// How many waits one turn looks at.
const WAITS_PER_TURN: usize = 1024;

/// Answers that other waiters may want too. It holds what one turn read, or one transaction wrote.
type SharedAnswers = HashMap<Op, Reply>;

impl Delivery {
    pub(super) fn query(&mut self, view: &View<'_>, requester: Requester, op: &Op) {
        let reply = view.query(&requester.caller, op, false);
        self.reply(view, requester, reply, Reveals::Store);
    }

    pub(super) fn wait(
        &mut self,
        view: &View<'_>,
        requester: Requester,
        op: Op,
        watch: Watch,
        timeout: u64,
    ) {
        if view.has_happened(&watch, &requester.caller.rights) {
            return self.query(view, requester, &op);
        } else if let Err(error) = self.requests.pending.check_room_for_wait(&requester) {
            return self.reply(view, requester, error.into(), Reveals::Nothing);
        }
        // The clock is rounded down, and a wait must not end early.
        let deadline = view.now.clock + timeout + u64::from(timeout > 0);
        (self.requests.pending).add_wait(watch, deadline, Waiter { requester, op });
    }

    pub fn count_waits(&self) -> usize {
        self.requests.pending.waits().len()
    }

    #[inline]
    pub(in crate::broker::delivery) fn waits_deadline(&self, clock: u64) -> Option<u64> {
        let waits = self.requests.pending.waits();
        if waits.has_woken() {
            Some(clock)
        } else {
            waits.next_deadline()
        }
    }

    /// Answers those who waited for what a transaction did. A list can be far larger than the
    /// change that ends the wait for it, so lists are answered in turns.
    pub(in crate::broker::delivery) fn store_changed(
        &mut self,
        view: &View<'_>,
        effects: &[Effect],
        has_logged: bool,
    ) {
        if has_logged {
            self.requests.store_ticket = view.ticket();
        }
        let (is_own, pending) = (self.is_own(view), &mut self.requests.pending);
        let (was_behind, mut on_keys) = (pending.waits().has_woken(), Vec::new());
        for effect in effects {
            match effect {
                Effect::Publish(_) => self.stats.messages_received += u64::from(is_own),
                Effect::Changed { .. } if pending.waits().len() == 0 => {}
                Effect::Changed { key, .. } => {
                    let may_see = |it: &Waiter| it.requester.caller.rights.may_read(key.topic());
                    for id in pending.waits().ended_by(key, &view.store(), may_see) {
                        if pending.waits().get(id).is_some_and(Waiter::wants_list) {
                            pending.wake(id);
                        } else {
                            on_keys.extend(pending.take_wait(id).map(|waiter| (id, waiter)));
                        }
                    }
                }
            }
        }
        // Turns that are under way are left to `tick`, or a run of writes would take one each.
        let starts_turns = !was_behind && pending.waits().has_woken();
        on_keys.sort_by_key(|(id, _)| *id);
        let mut shared = SharedAnswers::default();
        for (_, waiter) in on_keys {
            self.answer_waiter(view, waiter, false, &mut shared);
        }
        if starts_turns {
            self.answer_woken_waits(view);
        }
    }

    pub fn answer_due_waits(&mut self, view: &View<'_>) {
        self.answer_woken_waits(view);
        let due = self.requests.pending.waits().timed_out(view.now.clock);
        self.answer_for_a_turn(view, due.take(WAITS_PER_TURN).collect(), true);
    }

    fn answer_woken_waits(&mut self, view: &View<'_>) {
        let woken = self.requests.pending.waits().woken();
        self.answer_for_a_turn(view, woken.take(WAITS_PER_TURN).collect(), false);
    }

    /// Gives waiters their new rights, and ends the waits that those no longer allow.
    pub(in crate::broker::delivery) fn review_waits(&mut self, view: &View<'_>) {
        let mut ended = Vec::new();
        for (id, watch, waiter) in self.requests.pending.waiters_mut() {
            let caller = &mut waiter.requester.caller;
            let rights_under =
                |it: &Policy| it.rights(caller.rights.identity(), caller.client_id());
            let Some(rights) =
                rights_under(&self.login_policy).and(rights_under(&view.rules().policy))
            else {
                ended.push((id, false));
                continue;
            };
            let may_reply = (caller.reply_to.as_ref()).is_none_or(|it| rights.may_write(&it.name));
            if !may_reply || watch.key().is_some_and(|key| !rights.may_read(key.topic())) {
                ended.push((id, may_reply));
            }
            caller.rights = rights;
        }
        for (id, may_reply) in ended {
            let Waiter { mut requester, op } =
                (self.requests.pending.take_wait(id)).expect("it was just seen");
            if may_reply {
                self.query(view, requester, &op);
            } else {
                let error = (requester.caller.reply_to.take())
                    .map_or(Refusal::NOT_LET_IN.into(), |it| unwritable(&it.name));
                self.reply(view, requester, error.into(), Reveals::Nothing);
            }
        }
    }

    /// Once the turn's effort is spent, only those who can share an answer still get theirs.
    fn answer_for_a_turn(&mut self, view: &View<'_>, ids: Vec<WaitId>, has_timed_out: bool) {
        let (mut shared, effort_before) = (SharedAnswers::default(), self.effort(view));
        for id in ids {
            let is_spent = self.effort(view).wrapping_sub(effort_before) > TURN_BYTES;
            let pending = &mut self.requests.pending;
            let is_free = |it: &Waiter| it.may_share_answer() && shared.contains_key(&it.op);
            if (!is_spent || pending.waits().get(id).is_some_and(is_free))
                && let Some(waiter) = pending.take_wait(id)
            {
                self.answer_waiter(view, waiter, has_timed_out, &mut shared);
            }
        }
    }

    fn answer_waiter(
        &mut self,
        view: &View<'_>,
        waiter: Waiter,
        has_timed_out: bool,
        shared: &mut SharedAnswers,
    ) {
        let may_share = waiter.may_share_answer();
        let Waiter { requester, op } = waiter;
        let query = |op: &Op| view.query(&requester.caller, op, has_timed_out);
        let reply = match may_share {
            true => shared.entry(op).or_insert_with_key(query).clone(),
            false => query(&op),
        };
        self.reply(view, requester, reply, Reveals::Store);
    }
}
