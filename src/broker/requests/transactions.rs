//! Committing the store's transactions together with their messages.

use std::collections::BTreeMap;

use super::asker::Asker;
use crate::api::Reply;
use crate::broker::Core;
use crate::broker::publish::BACKLOG_IS_FULL;
use crate::broker::retained::store_message;
use crate::config::SlowConsumer;
use crate::log::{Journal, Message, Offset};
use crate::mqtt::Reason;
use crate::store::{Draft, Effect, Now, Op, Result, Store, Txn};

/// What came of a transaction.
pub struct Committed<T> {
    pub outcome: T,
    /// For each message that it published: its offset, if it is in history.
    pub offsets: Vec<Option<Offset>>,
    pub has_written: bool,
}

impl Core {
    pub(super) fn run(&mut self, asker: Asker, op: &Op) {
        let reply = self.execute(&asker, op, false);
        self.reply(asker, reply, self.requests.store_ticket);
    }

    pub(super) fn execute(&mut self, asker: &Asker, op: &Op, has_timed_out: bool) -> Reply {
        self.transact(asker, |txn| txn.run(op))
            .map_or_else(Reply::from, |done| {
                Reply::of(&done.outcome, &done.offsets, has_timed_out)
                    .after_writing(done.has_written)
            })
    }

    /// Runs `body` as a transaction within the current command.
    pub(in crate::broker) fn transact<T>(
        &mut self,
        asker: &Asker,
        body: impl FnOnce(&mut Txn<'_>) -> Result<T>,
    ) -> Result<Committed<T>> {
        let (outcome, draft) = self.store.transact(self.now, asker.as_caller(), body)?;
        if let Err(refusal) = self.admit_draft(&draft) {
            self.store.roll_back(draft);
            return Err(refusal);
        }
        let has_written = !draft.is_empty();
        let offsets = self.change_store(|store, _, journal| store.commit(draft, journal));
        Ok(Committed {
            outcome,
            offsets,
            has_written,
        })
    }

    pub(in crate::broker) fn expire_keys(&mut self) {
        self.change_store(Store::expire);
    }

    /// Publishes what a change to the store sends, and answers those who waited for it. Returns the
    /// offsets of `publish` steps.
    pub(super) fn change_store(
        &mut self,
        change: impl FnOnce(&mut Store, Now, &mut Journal) -> Vec<Effect>,
    ) -> Vec<Option<Offset>> {
        let logged_before = self.journal.unsealed_bytes();
        let effects = change(&mut self.store, self.now, &mut self.journal);
        let mut offsets = Vec::new();
        for effect in &effects {
            let message = message_of(effect);
            self.written_bytes = self.written_bytes.saturating_add(message.payload.len());
            let offset = self.publish(&message);
            if let Effect::Publish(_) = effect {
                self.stats.messages_received += u64::from(self.is_own_command());
                offsets.push(offset);
            }
        }
        if self.journal.unsealed_bytes() != logged_before {
            self.requests.store_ticket = self.journal.ticket();
        }
        self.wake_waiters(&effects);
        offsets
    }

    /// Whether there is room for all of it. There always is for deleting a key.
    fn admit_draft(&mut self, draft: &Draft) -> Result<()> {
        if draft.adds_data() {
            self.check_space()?;
            self.check_entry_has_room()?;
        }
        // The nodes of a cluster would not agree on how long a backlog is.
        let has_backpressure =
            self.session_rules.overflow() == SlowConsumer::Backpressure && !self.is_replica();
        let (mut queued, mut last_retained) = (BTreeMap::new(), BTreeMap::new());
        for effect in draft.effects() {
            let message = message_of(effect);
            match effect {
                Effect::Changed { payload, .. } if payload.is_empty() => continue,
                Effect::Changed { .. } => self.check_throttle(&message)?,
                Effect::Publish(_) => {
                    self.check_levels(message.topic, Reason::TOPIC_NAME_INVALID)?;
                    self.check_payload_size(&message)?;
                    self.admit_to_log(&message)?;
                    if message.retain {
                        last_retained.insert(message.topic, message);
                    }
                }
            }
            // Messages that each fit a backlog may not fit it together.
            let count_ahead = |target| {
                *queued
                    .entry(target)
                    .and_modify(|ahead| *ahead += 1)
                    .or_insert(0)
            };
            if has_backpressure && message.qos > 0 && self.would_overflow(&message, count_ahead) {
                return Err(BACKLOG_IS_FULL.into());
            }
        }
        Ok((self.retained).has_room_for(last_retained.values(), &self.limits)?)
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
