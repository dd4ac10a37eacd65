//! Which messages a checkpoint needs: history, those that backlogs name, and those ahead of cursors.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::atomic::Ordering;

use super::Offset;
use super::catalog::Shared;
use super::codec::Malformed;
use super::entry::{Entry, Note, RawMessage, Record};
use super::error::Result;
use super::format::Name;
use super::kept::Kept;
use super::reader::{Blocks, Piece};
use super::segment::Summary;

/// One checkpoint reads about this much at most to learn what cursors hold.
const COUNTED_BYTES: u64 = 256 << 20;
/// While there is room, a segment is counted again no sooner than this.
const RECOUNT_AFTER_MS: u64 = 60 * 1000;

/// The readers that are owed all history which matches their filters, from where they are.
pub trait Cursors: Send {
    /// Whether one of them has yet to read this message.
    fn hold(&self, offset: Offset, topic: &str) -> bool;
    /// A number that changes if what they hold of these offsets may have, or `None` if all are past.
    fn fingerprint(&self, offsets: Range<Offset>) -> Option<u64>;
}

/// How many messages cursors held in a trimmed segment when it was last read. That never grows.
#[derive(Clone, Copy)]
pub struct Count {
    messages: u64,
    fingerprint: u64,
    time: u64,
    end: Offset,
}

/// The counts, by segment number.
pub type Counts = HashMap<u64, Count>;

pub struct Needed {
    floor: Offset,
    /// These ranges ascend and do not touch.
    kept: Vec<Range<Offset>>,
    cursors: Option<Box<dyn Cursors>>,
    pub counts: Counts,
}

impl Needed {
    pub fn new(
        floor: Offset,
        kept: Kept,
        cursors: Option<Box<dyn Cursors>>,
        counts: Counts,
    ) -> Self {
        Self {
            floor,
            kept: kept.into_ranges(),
            cursors,
            counts,
        }
    }

    /// Brings the counts of trimmed segments up to date, and returns whether any is left stale.
    pub fn count(&mut self, shared: &Shared, segments: &[Summary]) -> Result<bool> {
        let (now, is_pressing) = (
            shared.now.load(Ordering::Relaxed),
            shared.headroom() < shared.room.low(),
        );
        let (mut stale, mut counts) = (Vec::new(), Counts::new());
        for segment in segments.iter().rev().filter(|it| !self.has_history(it)) {
            let Some(fingerprint) = self.fingerprint(segment) else {
                continue;
            };
            let last = self.count_of(segment);
            counts.extend(last.map(|last| (segment.number, last)));
            if last.is_none_or(|last| last.fingerprint != fingerprint) {
                stale.push((last.map(|last| last.time), segment, fingerprint));
            }
        }
        self.counts = counts;
        stale.sort_by_key(|&(time, ..)| time);
        let mut budget = COUNTED_BYTES;
        for (last, segment, fingerprint) in stale {
            let is_early = last.is_some_and(|last| now < last + RECOUNT_AFTER_MS && !is_pressing);
            if budget == 0 || is_early {
                return Ok(true);
            }
            budget = budget.saturating_sub(segment.len);
            let messages = self.count_in(shared, segment)?;
            let count = Count {
                messages,
                fingerprint,
                time: now,
                end: segment.end,
            };
            self.counts.insert(segment.number, count);
        }
        Ok(false)
    }

    /// Damage counts as a message, so that a cursor still finds the hole.
    fn count_in(&self, shared: &Shared, segment: &Summary) -> Result<u64> {
        let (file, mut count) = (shared.files.open(Name::Segment(segment.number))?, 0);
        Blocks::new(shared, &file).read(&segment.span(), |piece| {
            let Piece::Record(record, _) = piece else {
                count += 1;
                return Ok(());
            };
            let mut entries = record.entries();
            while let Some(entry) = entries.read().map_err(|_| file.unreadable())? {
                count +=
                    u64::from(matches!(entry, Entry::Message(it) if self.is_ahead_of_cursor(&it)));
            }
            Ok(())
        })?;
        Ok(count)
    }

    /// A segment that has been joined with its neighbours is another than the one counted.
    fn count_of(&self, segment: &Summary) -> Option<Count> {
        (self.counts.get(&segment.number).copied()).filter(|count| count.end == segment.end)
    }

    fn fingerprint(&self, segment: &Summary) -> Option<u64> {
        let trimmed = segment.first..segment.end.min(self.floor);
        let cursors = self
            .cursors
            .as_ref()
            .filter(|_| segment.history_bytes > 0 && !trimmed.is_empty())?;
        cursors.fingerprint(trimmed)
    }

    fn is_ahead_of_cursor(&self, message: &RawMessage<'_>) -> bool {
        let is_held = |cursors: &dyn Cursors| {
            str::from_utf8(message.topic).is_ok_and(|topic| cursors.hold(message.offset, topic))
        };
        message.in_history && self.cursors.as_deref().is_some_and(is_held)
    }

    fn kept_from(&self, offset: Offset) -> &[Range<Offset>] {
        &self.kept[self.kept.partition_point(|range| range.end <= offset)..]
    }

    fn is_kept(&self, offset: Offset) -> bool {
        (self.kept_from(offset).first()).is_some_and(|range| range.start <= offset)
    }

    /// At most this many of a segment's messages are owed.
    pub fn kept_in(&self, segment: &Summary) -> u64 {
        let ranges = self.kept_from(segment.first).iter();
        let named: u64 = ranges
            .take_while(|range| range.start < segment.end)
            .map(|range| range.end.min(segment.end) - range.start.max(segment.first))
            .sum();
        if self.has_history(segment) || self.fingerprint(segment).is_none() {
            return named;
        }
        let held = self
            .count_of(segment)
            .map_or(u64::MAX, |count| count.messages);
        named.saturating_add(held).min(segment.messages.max(1))
    }

    pub fn has_history(&self, segment: &Summary) -> bool {
        segment.history_size(self.floor) > 0
    }

    /// Whether a replay may yet pass through the segment.
    pub fn is_replayed(&self, segment: &Summary) -> bool {
        self.has_history(segment) || self.fingerprint(segment).is_some()
    }

    pub fn needs(&self, segment: &Summary) -> bool {
        self.has_history(segment) || self.kept_in(segment) > 0
    }

    /// Whether acknowledgements could free much of a segment.
    pub fn is_held_by_subscribers(&self, segment: &Summary) -> bool {
        segment.history_size(self.floor) < segment.disk_bytes() && self.kept_in(segment) > 0
    }

    /// Copies what is needed of a record, and returns the offset of the first message copied.
    pub fn copy(
        &self,
        record: Record<&[u8]>,
        out: &mut Vec<u8>,
    ) -> Result<Option<Offset>, Malformed> {
        let mut copied: Option<Range<Offset>> = None;
        let mut entries = record.entries();
        while let Some(entry) = entries.read()? {
            let Entry::Message(message) = entry else {
                continue;
            };
            let offset = message.offset;
            if message.in_history && offset >= self.floor
                || self.is_kept(offset)
                || self.is_ahead_of_cursor(&message)
            {
                let copied = copied.get_or_insert(offset..offset);
                if offset > copied.end {
                    Note::Skip(offset - copied.end).encode(out);
                }
                message.encode(out);
                copied.end = offset + 1;
            }
        }
        Ok(copied.map(|copied| copied.start))
    }
}
