//! Waits: reads that are put off until something changes.

use foldhash::HashMap;

use super::Requester;
use super::pending::Waiter;
use super::waitlist::{Change, WaitId};
use crate::api::Reply;
use crate::auth::{Policy, Rights};
use crate::broker::delivery::Delivery;
use crate::broker::delivery::inbound::TURN_BYTES;
use crate::broker::state::{Caller, Refusal, Reveals, View, turn_work, unwritable};
use crate::store::{Effect, Op, Watch};

/// The work of looking at a wait, and perhaps answering it.
const WAIT_WORK: usize = 8;
/// With this many changes waiting for a turn, the next is seen to at once, which slows its writer.
const MAX_CHANGES: usize = 1 << 16;
/// How long a list is put off when a sweep is in its way.
const SWEEP_PATIENCE_MS: u64 = 100;

fn waits_per_turn() -> usize {
    turn_work().div_ceil(WAIT_WORK)
}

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
        // A wait does not outlast its caller's login.
        let login_ends = requester.caller.rights.identity().expires_at();
        let timeout =
            login_ends.map_or(timeout, |at| timeout.min(at.saturating_sub(view.now.wall)));
        // The clock is rounded down, and a wait must not end early.
        let deadline = view.now.clock + timeout + u64::from(timeout > 0);
        (self.requests.pending).add_wait(watch, deadline, Waiter { requester, op });
    }

    pub fn count_waits(&self) -> usize {
        self.requests.pending.waits().len()
    }

    #[inline]
    pub(in crate::broker::delivery) fn waits_deadline(&self, clock: u64) -> Option<u64> {
        let pending = &self.requests.pending;
        match pending.changes.is_empty() && pending.unreviewed.is_none() {
            true => pending.waits().next_deadline(),
            false => Some(clock),
        }
    }

    /// Answers those who waited for what a transaction did, or as many as a turn allows.
    pub(in crate::broker::delivery) fn store_changed(
        &mut self,
        view: &View<'_>,
        effects: &[Effect],
        has_logged: bool,
    ) {
        if has_logged {
            self.requests.store_ticket = view.ticket();
        }
        let has_woken = |it: &Self| {
            it.requests
                .pending
                .waits()
                .woken(view.now.clock)
                .next()
                .is_some()
        };
        let (was_behind, mut left, mut on_keys) = (has_woken(self), waits_per_turn(), Vec::new());
        for effect in effects {
            let pending = &self.requests.pending;
            match effect {
                Effect::Publish(_) => self.stats.messages_received += u64::from(self.is_own(view)),
                Effect::Changed { .. } if pending.waits().len() == 0 => {}
                Effect::Changed { key, .. } => {
                    if pending.changes.len() >= MAX_CHANGES {
                        left = usize::MAX;
                    }
                    let change = pending.waits().change_of(key);
                    let unfinished = self.end_waits(view, change, &mut left, &mut on_keys);
                    self.requests.pending.changes.extend(unfinished);
                }
            }
        }
        // Turns that are under way are left to `tick`, or a run of writes would take one each.
        let starts_turns = !was_behind && has_woken(self);
        self.answer_on_keys(view, on_keys);
        if starts_turns {
            self.answer_woken_waits(view);
        }
    }

    /// Looks at as many waits as are `left` in this turn, and returns the change if there may be more.
    /// A list can be far larger than the change that ends the wait for it, so those are only woken.
    fn end_waits(
        &mut self,
        view: &View<'_>,
        mut change: Change,
        left: &mut usize,
        on_keys: &mut Vec<(WaitId, Waiter)>,
    ) -> Option<Change> {
        let ids = (self.requests.pending.waits()).concerned_by(&mut change, &view.store(), *left);
        *left -= ids.len();
        for id in ids {
            let pending = &mut self.requests.pending;
            let waiter = pending.waits().get(id).expect("it was just found");
            let (caller, topic) = (&waiter.requester.caller, change.key.topic());
            let may_see = || match pending.unreviewed {
                None => caller.rights.may_read(topic),
                Some(_) => rights_now(view, &self.login_policy, caller)
                    .is_some_and(|it| it.may_read(topic)),
            };
            if !waiter.wants_list() {
                on_keys.extend(pending.take_wait(id).map(|waiter| (id, waiter)));
            } else if may_see() {
                pending.wake(id, view.now.clock);
            }
        }
        (*left == 0).then_some(change)
    }

    fn answer_on_keys(&mut self, view: &View<'_>, mut waiters: Vec<(WaitId, Waiter)>) {
        waiters.sort_by_key(|(id, _)| *id);
        let mut shared = SharedAnswers::default();
        for (_, waiter) in waiters {
            self.answer_waiter(view, waiter, false, &mut shared);
        }
    }

    pub fn answer_due_waits(&mut self, view: &View<'_>) {
        self.continue_review_of_waits(view);
        let (mut left, mut on_keys) = (waits_per_turn(), Vec::new());
        while left > 0
            && let Some(change) = self.requests.pending.changes.pop_front()
        {
            if let Some(change) = self.end_waits(view, change, &mut left, &mut on_keys) {
                self.requests.pending.changes.push_front(change);
            }
            left = left.saturating_sub(1);
        }
        self.answer_on_keys(view, on_keys);
        self.answer_woken_waits(view);
        let due = self.requests.pending.waits().timed_out(view.now.clock);
        self.answer_for_a_turn(view, due.take(waits_per_turn()).collect(), true);
    }

    fn answer_woken_waits(&mut self, view: &View<'_>) {
        let woken = self.requests.pending.waits().woken(view.now.clock);
        self.answer_for_a_turn(view, woken.take(waits_per_turn()).collect(), false);
    }

    /// Starts to give waiters their new rights. One that is answered sooner gets them then.
    pub(in crate::broker::delivery) fn review_waits(&mut self, view: &View<'_>) {
        self.requests.pending.unreviewed = Some(WaitId::FIRST);
        self.continue_review_of_waits(view);
    }

    /// Does the same, but leaves even the first turn to the timer.
    pub(in crate::broker::delivery) fn review_waits_soon(&mut self) {
        if self.count_waits() > 0 {
            self.requests.pending.unreviewed = Some(WaitId::FIRST);
        }
    }

    /// Ends the waits that the new rights no longer allow.
    fn continue_review_of_waits(&mut self, view: &View<'_>) {
        let Some(from) = self.requests.pending.unreviewed else {
            return;
        };
        let (mut ended, mut waiters) = (Vec::new(), self.requests.pending.waiters_mut(from));
        for (id, watch, waiter) in waiters.by_ref().take(waits_per_turn()) {
            let caller = &mut waiter.requester.caller;
            if !renew_rights(view, &self.login_policy, caller)
                || watch
                    .key()
                    .is_some_and(|key| !caller.rights.may_read(key.topic()))
            {
                ended.push(id);
            }
        }
        let next = waiters.next().map(|(id, ..)| id);
        drop(waiters);
        for id in ended {
            let waiter = (self.requests.pending.take_wait(id)).expect("it was just seen");
            self.answer_waiter(view, waiter, false, &mut SharedAnswers::default());
        }
        self.requests.pending.unreviewed = next;
    }

    /// Once the turn's effort is spent, only those who can share an answer still get theirs.
    fn answer_for_a_turn(&mut self, view: &View<'_>, ids: Vec<WaitId>, has_timed_out: bool) {
        let (mut shared, effort_before) = (SharedAnswers::default(), self.effort(view));
        for id in ids {
            let is_spent = self.effort(view).wrapping_sub(effort_before) > TURN_BYTES;
            let pending = &mut self.requests.pending;
            let is_free = |it: &Waiter| it.may_share_answer() && shared.contains_key(&it.op);
            let awaits_sweep = |it: &Waiter| view.store().awaits_sweep(&it.op);
            if !is_spent && pending.waits().get(id).is_some_and(awaits_sweep) {
                pending.wake(id, view.now.clock + SWEEP_PATIENCE_MS);
                self.requests.effort = self.requests.effort.wrapping_add(TURN_BYTES / 8);
            } else if (!is_spent || pending.waits().get(id).is_some_and(is_free))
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
        let is_under_review = self.requests.pending.unreviewed.is_some();
        let may_share = waiter.may_share_answer() && !is_under_review;
        let Waiter { mut requester, op } = waiter;
        if is_under_review && !renew_rights(view, &self.login_policy, &mut requester.caller) {
            let error = (requester.caller.reply_to.take())
                .map_or(Refusal::NOT_LET_IN.into(), |it| unwritable(&it.name));
            return self.reply(view, requester, error.into(), Reveals::Nothing);
        }
        let query = |op: &Op| view.query(&requester.caller, op, has_timed_out);
        let reply = match may_share {
            true => shared.entry(op).or_insert_with_key(query).clone(),
            false => query(&op),
        };
        self.reply(view, requester, reply, Reveals::Store);
    }
}

/// A caller's rights under the rules in force, unless it is no longer let in.
fn rights_now(view: &View<'_>, login_policy: &Policy, caller: &Caller) -> Option<Rights> {
    let identity = caller.rights.identity();
    (view.rights_of(identity, caller.client_id())).filter(|_| login_policy.lets_in(identity))
}

/// Gives a caller its rights of now, and returns whether it may still be answered.
fn renew_rights(view: &View<'_>, login_policy: &Policy, caller: &mut Caller) -> bool {
    rights_now(view, login_policy, caller).is_some_and(|rights| {
        caller.rights = rights;
        (caller.reply_to.as_ref()).is_none_or(|it| caller.rights.may_write(&it.name))
    })
}
