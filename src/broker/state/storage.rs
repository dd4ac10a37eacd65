//! When rows that change often are written, and what a checkpoint must restate and keep.

use std::ops::Range;

use super::{
    Backlog, ConsumerKey, Context, InFlight, Pass, RouteTarget, Session, SessionKey, State, rows,
};
use crate::log::{Journal, Offset};

/// Session and consumer numbers are reserved in the log this many at a time.
const NUMBER_BLOCK: u64 = 4096;

/// A backlog of at most this many runs takes less memory as ranges than as a copy.
const FEW_RUNS: usize = 8;

/// What a checkpoint has to keep: ranges of offsets, and backlogs that are decoded outside the lock.
type Pins = (Vec<Range<Offset>>, Vec<Backlog>);

impl Backlog {
    pub fn add_to(&self, (ranges, backlogs): &mut Pins) {
        match self.ranges().nth(FEW_RUNS) {
            None => ranges.extend(self.ranges()),
            Some(_) => backlogs.push(self.clone()),
        }
    }
}

impl Session {
    fn add_to_draft(&mut self, pins: &mut Pins, journal: &mut Journal) {
        self.is_drafted = true;
        if let Some(outbox) = &mut self.outbox {
            if self.is_durable {
                rows::store_backlog(journal, self.number, &mut outbox.backlog);
            }
            outbox.backlog.add_to(pins);
            let in_flight = outbox.window.iter().filter_map(InFlight::offset);
            pins.0.extend(in_flight.map(|it| it..it + 1));
        }
    }
}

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
        self.sessions[key].is_drafted = false;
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

    /// Takes a turn at writing what recovery would otherwise work out from the messages since the
    /// last checkpoint. Once the pass is done, `complete_checkpoint` follows.
    pub fn prepare_checkpoint(&mut self, pass: &mut Pass, pins: &mut Pins, journal: &mut Journal) {
        let targets = pass.next_turn(self);
        for &target in &targets {
            if let RouteTarget::Consumer(key) = target
                && let consumer = &self.consumers[key]
                && (consumer.has_new_match
                    || (consumer.cursor.as_ref()).is_some_and(|it| it.position.is_live))
            {
                self.touch_consumer(key);
            }
        }
        self.store_progress(journal);
        for target in targets {
            match target {
                RouteTarget::Session(key) => self.sessions[key].add_to_draft(pins, journal),
                RouteTarget::Consumer(key) => self.consumers[key].store_backlog(journal),
            }
        }
    }

    /// Adds what has changed since its turn. The mark must follow at once.
    pub fn complete_checkpoint(&mut self, pins: &mut Pins, journal: &mut Journal) {
        if cfg!(debug_assertions) {
            self.assert_invariants(journal.next_offset());
        }
        let matched = self.consumers.iter().filter(|(_, it)| it.has_new_match);
        for key in Vec::from_iter(matched.map(|(key, _)| key)) {
            self.touch_consumer(key);
        }
        self.store_progress(journal);
        for session in self.sessions.values_mut().filter(|it| !it.is_drafted) {
            session.add_to_draft(pins, journal);
        }
        for consumer in self.consumers.values_mut() {
            consumer.store_backlog(journal);
            consumer.backlog.add_to(pins);
            pins.0
                .extend(consumer.unacknowledged().map(|it| it..it + 1));
        }
    }
}
