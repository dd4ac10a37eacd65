//! History as of one command, for the reads that run outside the lock.

use std::sync::Arc;

use super::history::HistoryTopics;
use super::locator::Lookup;
use super::timeline::Timeline;
use super::{Cursor, View};
use crate::auth::Rights;
use crate::log::{Erasures, Message, Offset, Trimmed, UNKNOWN_TIME};
use crate::mqtt::position::Position;

#[derive(Clone)]
pub struct HistoryView {
    pub start: Offset,
    pub head: Offset,
    pub timeline: Arc<Timeline>,
    topics: HistoryTopics,
    erasures: Arc<Erasures>,
    pub trimmed: Arc<Trimmed>,
    /// What the reader cannot see of that. It is less only for a cursor that is owed its messages.
    hidden: Arc<Trimmed>,
    clock: u64,
    time: u64,
}

/// Where a position lies. That may be below the offset from which the log can be read.
#[derive(Clone, Copy)]
pub struct Start {
    pub offset: Offset,
    /// Whether retention has removed messages that the position asks for.
    pub after_gap: bool,
}

impl View<'_> {
    pub fn history(&self) -> HistoryView {
        HistoryView {
            start: self.history_start(),
            head: self.head(),
            timeline: self.timeline.clone(),
            topics: self.router.history.clone(),
            erasures: self.erasures(),
            trimmed: self.trimmed().clone(),
            hidden: self.trimmed().clone(),
            clock: self.now.clock,
            time: self.log_time(self.now),
        }
    }

    /// History as a cursor sees it.
    pub fn history_for(&self, cursor: &Cursor) -> HistoryView {
        self.history().hiding(cursor.hidden_if_owed())
    }
}

impl HistoryView {
    /// This for a cursor, from which only `hidden` is hidden if it is owed its messages.
    pub fn hiding(self, hidden: Option<Arc<Trimmed>>) -> Self {
        Self {
            hidden: hidden.unwrap_or(self.hidden),
            ..self
        }
    }

    /// Where to start reading for a filter.
    pub fn start_of(&self, filter: &str) -> Offset {
        self.hidden.start_of(filter)
    }

    /// Whether a read of history shows a message to one of `readers`.
    #[inline]
    pub fn shows(&self, message: &Message<'_>, readers: &[Rights]) -> bool {
        self.is_replayable(message) && self.is_deliverable(message, readers)
    }

    /// Returns false if `shows` would for every message of a topic.
    pub fn may_show(&self, topic: &str, rights: &Rights) -> bool {
        self.topics.includes(topic) && rights.may_read(topic)
    }

    /// Returns false if `shows` would for every message that matches `filter`.
    pub fn may_show_some_of(&self, filter: &str, rights: &Rights) -> bool {
        self.topics.may_match(filter) && rights.may_read_some_of(filter)
    }

    /// Returns false if some topic that matches `filter` may be outside history.
    pub fn keeps_all_of(&self, filter: &str) -> bool {
        self.topics.covers(filter)
    }

    /// Whether a reply that was gathered under an earlier view may hold what must now be withheld.
    pub fn hides_more_than(&self, earlier: &Self, filter: &str) -> bool {
        self.topics != earlier.topics || self.erasures.add_to(&earlier.erasures, filter)
    }

    /// This view of the messages that an earlier one had, at the time of that one.
    pub fn at_time_of(self, earlier: &Self) -> Self {
        Self {
            head: earlier.head,
            timeline: earlier.timeline.clone(),
            clock: earlier.clock,
            time: earlier.time,
            ..self
        }
    }

    /// The Unix time that a message would show if it were published now.
    pub fn wall(&self) -> u64 {
        self.timeline.wall(self.head, self.time)
    }

    /// The offset from which the reader can have every message that matches a filter.
    fn complete_from(&self, filter: &str) -> Offset {
        self.hidden.reach(filter).start_offset
    }

    #[inline]
    pub fn is_erased(&self, message: &Message<'_>) -> bool {
        message.is_erased() || self.erasures.hide(message)
    }

    /// Whether one of `readers` may be given a message now.
    pub fn is_deliverable(&self, message: &Message<'_>, readers: &[Rights]) -> bool {
        !self.is_erased(message)
            && !self.timeline.has_expired(message, self.clock)
            && readers.iter().any(|rights| rights.may_read(message.topic))
    }

    /// The clock at which a message will expire, or `None` if it has. It is `u64::MAX` for never.
    pub fn expiry_of(&self, message: &Message<'_>) -> Option<u64> {
        let downtime = self.timeline.clock_for(message.offset, 0);
        Some(
            message
                .expires_at
                .map_or(u64::MAX, |at| at.saturating_sub(downtime)),
        )
        .filter(|&at| at > self.clock)
    }

    /// Whether a message may be read from history.
    pub fn is_replayable(&self, message: &Message<'_>) -> bool {
        self.was_kept(message) && !self.hidden.hides(message.offset, message.topic)
    }

    /// Whether a message may be read from history, unless it has been trimmed.
    pub fn was_kept(&self, message: &Message<'_>) -> bool {
        message.in_history && self.topics.includes(message.topic)
    }

    /// How many milliseconds ago the log had this time.
    pub fn age(&self, time: u64) -> u64 {
        self.timeline.age(self.time, time)
    }

    /// The log's time this many milliseconds ago.
    pub fn ago(&self, ms: u64) -> u64 {
        self.timeline.ago(self.time, ms)
    }

    /// Where a position lies, or else what to ask the disk.
    pub fn resolve(&self, filter: &str, position: Position) -> Result<Start, Lookup> {
        let (offset, after_gap) = match position {
            Position::Earliest => (1, false),
            Position::Latest | Position::Last(0) => (self.head, false),
            Position::Offset(offset) => (
                offset,
                offset.max(1) < self.complete_from(filter) || self.timeline.is_forgotten(offset),
            ),
            Position::Time(unix_ms) => return Err(Lookup::Wall(unix_ms)),
            Position::Ago(ms) => return Err(Lookup::Since(self.ago(ms))),
            Position::Last(count) => {
                return Err(Lookup::Last {
                    count,
                    below: self.head,
                });
            }
        };
        Ok(Start { offset, after_gap })
    }

    /// Whether retention has removed messages that a look-up asks for, given the offset that it found.
    pub fn is_trimmed_at(&self, filter: &str, lookup: Lookup, offset: Offset) -> bool {
        let (trim, complete_from) = (self.trimmed.reach(filter), self.complete_from(filter));
        let reaches_trimmed = match lookup {
            Lookup::Wall(unix_ms) => {
                unix_ms <= self.timeline.wall(trim.start_offset - 1, trim.time)
            }
            Lookup::Since(time) => time <= trim.time,
            Lookup::Last { .. } => return offset < complete_from,
        };
        let is_known = complete_from == trim.start_offset && trim.time != UNKNOWN_TIME;
        complete_from > 1 && reaches_trimmed && (is_known || offset <= complete_from)
    }
}
