//! History as of one command, for the reads that run outside the core's lock.

use std::sync::Arc;

use super::Core;
use super::history::HistoryTopics;
use super::timeline::Timeline;
use crate::auth::Rights;
use crate::log::{self, Message, Offset, Reader};
use crate::mqtt::position::Position;

/// The value of `Core::trimmed_until` for a folder whose history was last trimmed in format 1.
pub const UNKNOWN_TIME: u64 = u64::MAX;

#[derive(Clone)]
pub struct HistoryView {
    pub floor: Offset,
    pub head: Offset,
    pub timeline: Arc<Timeline>,
    topics: HistoryTopics,
    trimmed_until: u64,
    clock: u64,
    time: u64,
}

/// A position that only the disk can turn into an offset.
#[derive(Clone, Copy)]
pub enum Lookup {
    /// The first message that shows this Unix time or a later one.
    Wall(u64),
    /// The first message from this time of the log on.
    Since(u64),
    Last {
        count: u64,
        below: Offset,
    },
}

/// Where a position lies. That may be below the offset from which the log can be read.
#[derive(Clone, Copy)]
pub struct Start {
    pub offset: Offset,
    /// Whether retention has removed messages that the position asks for.
    pub after_gap: bool,
}

impl Core {
    pub(super) fn view(&self) -> HistoryView {
        HistoryView {
            floor: self.journal.history_start(),
            head: self.journal.next_offset(),
            timeline: self.timeline.clone(),
            topics: self.router.history.clone(),
            trimmed_until: self.trimmed_until,
            clock: self.now.clock,
            time: self.log_time(),
        }
    }
}

impl HistoryView {
    /// Whether one of `readers` may be given a message now.
    pub fn is_deliverable(&self, message: &Message<'_>, readers: &[Rights]) -> bool {
        !self.timeline.has_expired(message, self.clock)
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

    /// Where a position lies for a reader who can start at `bound`, or else what to ask the disk.
    pub fn resolve(&self, position: Position, bound: Offset) -> Result<Start, Lookup> {
        let (offset, after_gap) = match position {
            Position::Earliest => (1, false),
            Position::Latest | Position::Last(0) => (self.head, false),
            Position::Offset(offset) => (
                offset,
                offset.max(1) < bound || self.timeline.is_forgotten(offset),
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

    /// Blocks on the disk. A count is of the messages that match `filter` and that `readers` may have.
    pub fn look_up(
        &self,
        reader: &Reader,
        lookup: Lookup,
        bound: Offset,
        filter: &str,
        readers: &[Rights],
    ) -> Result<Start, log::Error> {
        let (offset, reaches_trimmed) = match lookup {
            Lookup::Wall(unix_ms) => {
                let trimmed = self.timeline.wall(self.floor - 1, self.trimmed_until);
                (
                    self.timeline.locate(reader, unix_ms, 1)?,
                    unix_ms <= trimmed,
                )
            }
            Lookup::Since(time) => (reader.offset_at(time, 1)?, time <= self.trimmed_until),
            Lookup::Last { count, below } => {
                let counts =
                    |it: &Message<'_>| self.is_replayable(it) && self.is_deliverable(it, readers);
                let found = reader.offset_of_last(filter, count, bound..below, counts)?;
                let (offset, after_gap) = (found.unwrap_or(1), found.is_none() && bound > 1);
                return Ok(Start { offset, after_gap });
            }
        };
        let is_known = bound == self.floor && self.trimmed_until != UNKNOWN_TIME;
        Ok(Start {
            offset: offset.min(self.head),
            after_gap: bound > 1 && reaches_trimmed && (is_known || offset <= bound),
        })
    }
}
