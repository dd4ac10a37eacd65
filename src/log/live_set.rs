//! The messages that compaction must keep: history, pinned offsets, and those ahead of cursors.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::Offset;
use super::budget::{Shares, Trimmed};
use super::catalog::SharedLog;
use super::codec::Malformed;
use super::entry::{Entry, Note, RawMessage, Record};
use super::error::Result;
use super::format::FileName;
use super::pinned::PinnedOffsets;
use super::reader::{Blocks, Piece};
use super::rewrite::{Keep, OnDamage};
use super::segment::{Span, Summary};

/// One checkpoint reads at most about this many bytes to learn what cursors hold.
const COUNTED_BYTES: u64 = 256 << 20;
/// While there is room, a segment is counted again no sooner than this.
const RECOUNT_AFTER_MS: u64 = 60 * 1000;

/// The readers that are owed all history which matches their filters, from where they are.
pub trait Cursors: Send {
    /// Whether one of the cursors has yet to read this message.
    fn hold(&self, offset: Offset, topic: &str) -> bool;
    /// A number that changes whenever the cursors' hold on these offsets may have changed. It is
    /// `None` if all cursors are past them.
    fn fingerprint(&self, offsets: Range<Offset>) -> Option<u64>;
}

/// How many trimmed messages cursors held in a segment when it was last read. That never grows once
/// the segment has no history left.
#[derive(Clone, Copy)]
pub struct HeldCount {
    messages: u64,
    fingerprint: u64,
    time: u64,
    end: Offset,
    had_history: bool,
}

/// The counts, by segment number.
pub type HeldCounts = HashMap<u64, HeldCount>;

pub struct LiveSet {
    shared: Arc<SharedLog>,
    trimmed: Arc<Trimmed>,
    /// The pinned offsets, as ranges that ascend and do not touch.
    pinned: Vec<Range<Offset>>,
    cursors: Option<Box<dyn Cursors>>,
    pub counts: HeldCounts,
}

impl LiveSet {
    pub fn new(
        shared: Arc<SharedLog>,
        trimmed: Arc<Trimmed>,
        pinned: PinnedOffsets,
        cursors: Option<Box<dyn Cursors>>,
        counts: HeldCounts,
    ) -> Self {
        Self {
            shared,
            trimmed,
            pinned: pinned.into_ranges(),
            cursors,
            counts,
        }
    }

    /// Brings the counts of trimmed segments up to date, and returns whether any is left stale.
    pub fn count(&mut self, segments: &[Summary]) -> Result<bool> {
        let shared = self.shared.clone();
        let (now, is_pressing) = (
            shared.now.load(Ordering::Relaxed),
            shared.headroom() < shared.disk_space.low(),
        );
        let (mut stale, mut counts) = (Vec::new(), HeldCounts::new());
        for segment in segments.iter().rev().filter(|it| self.has_trimmed(it)) {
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
            let messages = self.count_in(&shared, segment)?;
            let count = HeldCount {
                messages,
                fingerprint,
                time: now,
                end: segment.end,
                had_history: self.has_history(segment),
            };
            self.counts.insert(segment.number, count);
        }
        Ok(false)
    }

    /// Counts what cursors hold in a segment. Damage counts, so that a cursor still finds the hole.
    fn count_in(&self, shared: &SharedLog, segment: &Summary) -> Result<u64> {
        let (file, mut count) = (shared.files.open(FileName::Segment(segment.number))?, 0);
        Blocks::new(shared, &file).read(&segment.span(), |piece| {
            let Piece::Record(record, _) = piece else {
                count += 1;
                return Ok(());
            };
            let mut entries = record.entries();
            while let Some(entry) = entries.read().map_err(|_| file.unreadable())? {
                count +=
                    u64::from(matches!(entry, Entry::Message(it) if !self.is_history(&it) && self.is_ahead_of_cursor(&it)));
            }
            Ok(())
        })?;
        Ok(count)
    }

    /// The segment's last count, unless it has since been joined with its neighbours, or lost the
    /// last of its history.
    fn count_of(&self, segment: &Summary) -> Option<HeldCount> {
        let count = self.counts.get(&segment.number).copied();
        count.filter(|it| it.end == segment.end && it.had_history == self.has_history(segment))
    }

    fn fingerprint(&self, segment: &Summary) -> Option<u64> {
        let trimmed = segment.first..segment.end.min(self.trimmed.end());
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

    #[inline]
    fn is_history(&self, message: &RawMessage<'_>) -> bool {
        let is_trimmed = |topic| self.trimmed.hides(message.offset, topic);
        message.in_history
            && (message.offset >= self.trimmed.end()
                || !str::from_utf8(message.topic).is_ok_and(is_trimmed))
    }

    fn pinned_from(&self, offset: Offset) -> &[Range<Offset>] {
        &self.pinned[self.pinned.partition_point(|range| range.end <= offset)..]
    }

    fn is_pinned(&self, offset: Offset) -> bool {
        (self.pinned_from(offset).first()).is_some_and(|range| range.start <= offset)
    }

    /// An upper bound on how many of a segment's messages are owed.
    pub fn pinned_in(&self, segment: &Summary) -> u64 {
        let ranges = self.pinned_from(segment.first).iter();
        let named: u64 = ranges
            .take_while(|range| range.start < segment.end)
            .map(|range| range.end.min(segment.end) - range.start.max(segment.first))
            .sum();
        if !self.has_trimmed(segment) || self.fingerprint(segment).is_none() {
            return named;
        }
        let held = self
            .count_of(segment)
            .map_or(u64::MAX, |count| count.messages);
        named.saturating_add(held).min(segment.messages.max(1))
    }

    /// A segment's shares, unless they rest on a later trim, which a crash may yet undo.
    pub fn shares(&self, segment: &Summary) -> Option<Arc<Shares>> {
        let shares = self.shared.catalog.lock().shares(segment);
        shares.filter(|it| it.hold_under(&self.trimmed))
    }

    pub fn has_history(&self, segment: &Summary) -> bool {
        segment.history_size(self.trimmed.start()) > 0
            && self
                .shares(segment)
                .is_none_or(|it| it.has_history(&self.trimmed))
    }

    /// The bytes of a segment that budgets have trimmed.
    pub fn trimmed_bytes(&self, segment: &Summary) -> u64 {
        let all = segment.history_bytes;
        (self.shares(segment)).map_or(0, |it| all - it.kept_part(all, &self.trimmed))
    }

    fn has_trimmed(&self, segment: &Summary) -> bool {
        !self.has_history(segment) || self.trimmed_bytes(segment) > 0
    }

    /// Whether each budget could still be trimmed in small steps if these were one segment.
    pub fn fit_together(&self, segments: &[Summary]) -> bool {
        let budgets = self.shared.catalog.lock().budgets().clone();
        let shares = |it| self.shares(it).filter(|it| it.are_by(&budgets));
        let shares: Option<Vec<_>> = segments.iter().map(shares).collect();
        shares.is_some_and(|it| Shares::fit_together(&it, &budgets, &self.trimmed))
    }

    /// Whether a replay may yet pass through the segment.
    fn is_replayed(&self, segment: &Summary) -> bool {
        self.has_history(segment) || self.fingerprint(segment).is_some()
    }

    pub fn needs(&self, segment: &Summary) -> bool {
        self.has_history(segment) || self.pinned_in(segment) > 0
    }

    /// Whether acknowledgements could free much of a segment.
    pub fn is_held_by_subscribers(&self, segment: &Summary) -> bool {
        (segment.history_size(0) < segment.disk_bytes() || self.has_trimmed(segment))
            && self.pinned_in(segment) > 0
    }
}

impl Keep for LiveSet {
    /// After a flood little is left of a segment, and then only the blocks with that are read.
    fn spans(&self, shared: &SharedLog, segment: &Summary) -> Result<Vec<Span>> {
        let Some(shares) = self
            .shares(segment)
            .filter(|_| self.fingerprint(segment).is_none())
        else {
            return Ok(vec![segment.span()]);
        };
        let open = shared.segment(|it| it.number < segment.number)?;
        let (contents, mut spans) = (open.contents.read(), Vec::<Span>::new());
        for span in (0..).map_while(|block| contents.span(block)) {
            let pinned = self.pinned_from(span.offsets.start).first();
            let has_pinned = pinned.is_some_and(|it| it.start < span.offsets.end);
            match spans.last_mut() {
                _ if !has_pinned && !shares.may_keep(&span.bytes, &self.trimmed) => {}
                Some(last) if last.bytes.end == span.bytes.start => {
                    (last.bytes.end, last.offsets.end) = (span.bytes.end, span.offsets.end);
                }
                _ => spans.push(span),
            }
        }
        Ok(spans)
    }

    fn on_damage(&self, segment: &Summary) -> OnDamage {
        match self.is_replayed(segment) {
            true => OnDamage::GiveUp,
            false => OnDamage::Drop,
        }
    }

    fn copy(&self, record: Record<&[u8]>, out: &mut Vec<u8>) -> Result<Option<Offset>, Malformed> {
        let mut copied: Option<Range<Offset>> = None;
        let mut entries = record.entries();
        while let Some(entry) = entries.read()? {
            let Entry::Message(message) = entry else {
                continue;
            };
            let offset = message.offset;
            if self.is_history(&message)
                || self.is_pinned(offset)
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
