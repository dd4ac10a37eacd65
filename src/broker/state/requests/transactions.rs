//! Committing the store's transactions together with their messages.

use std::collections::BTreeMap;

use super::Caller;
use crate::api::{Action, Reply, Request};
use crate::auth::Rights;
use crate::broker::state::scan::store_message;
use crate::broker::state::{Context, Event, Refusal, State, View};
use crate::config::SlowConsumer;
use crate::log::{Journal, Message, Offset};
use crate::mqtt::Reason;
use crate::store::{self, Draft, Effect, Now, Op, Result, Store, Txn, Watch};

/// What came of a transaction.
pub(super) struct Committed<T> {
    outcome: T,
    /// For each message that it published, this has the offset if the message is in history.
    offsets: Vec<Option<Offset>>,
    pub has_written: bool,
}

impl State {
    pub(super) fn execute(&mut self, cx: &mut Context<'_>, caller: &Caller, op: &Op) -> Reply {
        match self.transact(cx, caller.in_store(), |txn| txn.run(op)) {
            Ok(done) => {
                Reply::of(&done.outcome, &done.offsets, false).after_writing(done.has_written)
            }
            Err(error) => error.into(),
        }
    }

    /// Runs `body` as a transaction within the current command.
    pub(super) fn transact<T>(
        &mut self,
        cx: &mut Context<'_>,
        caller: store::Principal<'_>,
        body: impl FnOnce(&mut Txn<'_>) -> Result<T>,
    ) -> Result<Committed<T>> {
        let (outcome, draft) = self.store.get_mut().transact(cx.now, caller, body)?;
        if let Err(refusal) = self.admit_draft(cx, &draft) {
            self.store.get_mut().roll_back(draft);
            return Err(refusal.into());
        }
        let has_written = !draft.is_empty();
        let offsets = self.change_store(cx, |store, _, journal| store.commit(draft, journal));
        Ok(Committed {
            outcome,
            offsets,
            has_written,
        })
    }

    /// Changes the store, and publishes what that sends. Returns the offsets of `publish` steps.
    pub(in crate::broker::state) fn change_store(
        &mut self,
        cx: &mut Context<'_>,
        change: impl FnOnce(&mut Store, Now, &mut Journal) -> Vec<Effect>,
    ) -> Vec<Option<Offset>> {
        let logged_before = cx.journal.unsealed_bytes();
        let effects = change(self.store.get_mut(), cx.now, cx.journal);
        self.publish_effects(cx, &effects, logged_before)
    }

    /// `logged_before` is what the journal held unsealed before the store was changed.
    pub(in crate::broker::state) fn publish_effects(
        &mut self,
        cx: &mut Context<'_>,
        effects: &[Effect],
        logged_before: usize,
    ) -> Vec<Option<Offset>> {
        let mut offsets = Vec::new();
        for effect in effects {
            let message = message_of(effect);
            cx.written = cx.written.saturating_add(message.payload.len());
            let offset = self.publish(cx, &message);
            if let Effect::Publish(_) = effect {
                offsets.push(offset);
            }
        }
        let has_logged = cx.journal.unsealed_bytes() != logged_before;
        cx.emit(
            self,
            Event::StoreChanged {
                effects,
                has_logged,
            },
        );
        offsets
    }

    /// Checks that there is room for all of a transaction. There always is for deleting a key.
    fn admit_draft(
        &mut self,
        cx: &mut Context<'_>,
        draft: &Draft,
    ) -> std::result::Result<(), Refusal> {
        if draft.adds_data() {
            cx.fullness.check()?;
            if cx.written >= self.mode.max_written {
                return Err(Refusal::quota(
                    "the requests that reached the node with this one have written 32 MiB: try again",
                ));
            }
        }
        let has_backpressure =
            self.mode.may_ask && self.rules.sessions.overflow() == SlowConsumer::Backpressure;
        let (mut queued, mut last_retained) = (Vec::new(), BTreeMap::new());
        for effect in draft.effects() {
            let message = message_of(effect);
            match effect {
                Effect::Changed { payload, .. } if payload.is_empty() => continue,
                Effect::Changed { .. } => self.check_throttle(&message)?,
                Effect::Publish(_) => {
                    self.check_levels(message.topic, Reason::TOPIC_NAME_INVALID)?;
                    self.check_payload_size(&message)?;
                    self.admit_to_log(cx, &message)?;
                    if message.retain {
                        last_retained.insert(message.topic, message);
                    }
                }
            }
            queued.extend(has_backpressure.then_some(message));
        }
        if has_backpressure
            && cx.with_events(self, |events, view| events.would_overflow(view, &queued))
        {
            return Err(Refusal::BACKLOG_IS_FULL);
        }
        (self.retained).has_room_for(last_retained.values(), &self.rules.limits)
    }
}

impl View<'_> {
    /// Whether a request has a list that would pass over many lapsed keys, and had better wait.
    pub fn awaits_sweep(&self, op: &str, payload: &[u8]) -> bool {
        let store = self.store();
        store.is_sweeping()
            && matches!(Request::parse(op, payload).action, Ok(Action::Store(op) | Action::Wait { op, .. }) if store.awaits_sweep(&op))
    }

    /// Answers an op that only reads.
    pub fn query(&self, caller: &Caller, op: &Op, has_timed_out: bool) -> Reply {
        let mut store = self.store.borrow_mut();
        match store.transact(self.now, caller.in_store(), |txn| txn.run(op)) {
            Ok((outcome, draft)) => {
                assert!(draft.is_empty(), "only a command may write");
                Reply::of(&outcome, &[], has_timed_out)
            }
            Err(error) => error.into(),
        }
    }

    /// Whether a wait is over before it has begun.
    pub fn has_happened(&self, watch: &Watch, rights: &Rights) -> bool {
        self.store.borrow_mut().has_happened(watch, rights)
    }
}

fn message_of(effect: &Effect) -> Message<'_> {
    match effect {
        Effect::Changed { key, payload } => store_message(key.topic(), payload),
        Effect::Publish(message) => Message {
            topic: &message.topic,
            payload: &message.payload,
            qos: message.qos as u8,
            retain: message.retain,
            ..Message::default()
        },
    }
}
