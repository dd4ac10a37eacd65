//! When rows that change often are written, and what a checkpoint must restate and keep.

use super::{Backlog, ConsumerKey, Context, InFlight, SessionKey, State, rows};
use crate::log::{Journal, Offset};

/// Session and consumer numbers are reserved in the log this many at a time.
const NUMBER_BLOCK: u64 = 4096;

impl State {
    pub(super) fn next_number(&mut self, cx: &mut Context<'_>) -> u64 {
        self.last_number += 1;
        // Where links are logged, so is the last number itself.
        if self.last_number > self.reserved_numbers && !self.mode.logs_links {
            self.reserved_numbers = self.last_number + NUMBER_BLOCK;
            let reserved = self.reserved_numbers.to_be_bytes();
            (cx.journal).put(rows::BROKER, rows::RESERVED_NUMBERS, &reserved);
        }
        self.last_number
    }

    /// The last number of a session or a consumer, and the last serial of a retained message.
    pub fn counters(&self) -> [u64; 2] {
        [self.last_number, self.retained.serial]
    }

    /// Has the session's outbox stored by the next `store_progress`.
    #[inline]
    pub(super) fn touch_session(&mut self, key: SessionKey) {
        let session = &mut self.sessions[key];
        if session.is_durable && !std::mem::replace(&mut session.is_dirty, true) {
            self.dirty_sessions.push(key);
        }
    }

    /// Has the consumer stored by the next `store_consumers`.
    #[inline]
    pub(super) fn touch_consumer(&mut self, key: ConsumerKey) {
        let consumer = &mut self.consumers[key];
        if consumer.is_stored && !std::mem::replace(&mut consumer.is_dirty, true) {
            self.dirty_consumers.push(key);
        }
    }

    /// Where links are logged, a restart must find the outbox exactly as it is after each command.
    pub(super) fn outbox_changed(&mut self, cx: &mut Context<'_>, key: SessionKey) {
        match self.mode.logs_links {
            true => self.store_outbox(cx.journal, key),
            false => self.touch_session(key),
        }
    }

    fn store_outbox(&self, journal: &mut Journal, key: SessionKey) {
        let session = &self.sessions[key];
        if let Some(outbox) = session.outbox.as_ref().filter(|_| session.is_durable) {
            let mut row = Vec::new();
            outbox.progress(journal.next_offset()).encode(&mut row);
            journal.put(rows::OUTBOXES, &rows::key(session.number, &[]), &row);
        }
    }

    /// Stores a consumer in the command that has changed it, with whatever must be in step with it.
    pub(super) fn store_consumer_now(&mut self, cx: &mut Context<'_>, key: ConsumerKey) {
        self.touch_consumer(key);
        if self.mode.logs_links {
            self.store_consumers(cx.journal);
        } else if self.consumers[key].is_stored {
            self.store_progress(cx.journal);
        }
    }

    /// Stores all progress in one command: a message that has left a consumer must be in a window.
    pub fn store_progress(&mut self, journal: &mut Journal) {
        while let Some(key) = self.dirty_sessions.pop() {
            if let Some(session) = self.sessions.get_mut(key) {
                session.is_dirty = false;
                self.store_outbox(journal, key);
            }
        }
        self.store_consumers(journal);
    }

    pub fn store_consumers(&mut self, journal: &mut Journal) {
        while let Some(key) = self.dirty_consumers.pop() {
            if let Some(consumer) = self.consumers.get_mut(key) {
                consumer.store(journal, self.mode.logs_links);
            }
        }
    }

    /// Writes all that recovery would otherwise work out from the messages since the last checkpoint.
    /// Returns the backlogs and the single offsets that are still owed.
    pub fn prepare_checkpoint(&mut self, journal: &mut Journal) -> (Vec<Backlog>, Vec<Offset>) {
        if cfg!(debug_assertions) {
            self.assert_invariants(journal.next_offset());
        }
        for key in self.consumer_keys() {
            let consumer = &self.consumers[key];
            let is_live = consumer
                .cursor
                .as_ref()
                .is_some_and(|it| it.position.is_live);
            if is_live || consumer.has_new_match {
                self.touch_consumer(key);
            }
        }
        self.store_progress(journal);
        let (mut backlogs, mut offsets) = (Vec::new(), Vec::new());
        let mut keep = |number, is_stored, backlog: &mut Backlog| {
            if is_stored {
                rows::store_backlog(journal, number, backlog);
            }
            backlogs.extend((!backlog.is_empty()).then(|| backlog.clone()));
        };
        for session in self.sessions.values_mut() {
            if let Some(outbox) = &mut session.outbox {
                keep(session.number, session.is_durable, &mut outbox.backlog);
                offsets.extend(outbox.window.iter().filter_map(InFlight::offset));
            }
        }
        for consumer in self.consumers.values_mut() {
            keep(consumer.number, consumer.is_stored, &mut consumer.backlog);
            offsets.extend(consumer.unacknowledged());
        }
        (backlogs, offsets)
    }
}
