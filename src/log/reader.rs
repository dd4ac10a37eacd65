//! Reads messages from the files, through the indexes.

use std::ops::Range;
use std::sync::Arc;

use super::catalog::{DiskUsage, Segment, SharedLog};
use super::codec::Malformed;
use super::damage::{Damage, Loss};
use super::entry::{Entry, Record};
use super::error::Result;
use super::files::Handle;
use super::frame::{Walk, WalkStep};
use super::index::Candidates;
use super::query::{Found, Query, Search};
use super::segment::{Span, Summary};
use super::{Message, Offset};
use crate::mqtt::topic;

/// How many bytes one read looks through before it returns with what it has.
const READ_EFFORT: u64 = 8 * 1024 * 1024;
/// How many bytes of effort it counts as to consult a segment's index.
const LOOKUP_EFFORT: u64 = 32 * 1024;

/// Reads all that the writer has written. Its calls block on the disk, except [`Reader::usage`].
#[derive(Clone)]
pub struct Reader {
    shared: Arc<SharedLog>,
}

impl Reader {
    pub(super) fn new(shared: Arc<SharedLog>) -> Self {
        Self { shared }
    }

    pub fn usage(&self) -> DiskUsage {
        self.shared.usage()
    }

    pub fn read(&self, query: &Query) -> Result<Found> {
        let mut search = Search::new(query, self.shared.start_offset());
        let mut effort = 0;
        while let Some(position) = search.position()
            && effort < READ_EFFORT
        {
            let segment = self.shared.segment(|it| it.end <= position)?;
            // Retention may have overtaken the search, and removed the segment it needed.
            search.lose(query.start_offset(self.shared.start_offset()));
            let summary = segment.summary();
            search.pass(summary.first);
            if summary.end <= position {
                break;
            }
            effort += LOOKUP_EFFORT;
            self.search(&segment, &mut search, &mut effort)?;
        }
        Ok(search.finish())
    }

    fn search(&self, segment: &Segment, search: &mut Search, effort: &mut u64) -> Result<()> {
        // The active segment grows meanwhile, and the candidates know only what it has now.
        let end = segment.summary().end;
        let candidates = match search.filter() {
            Some(filter) => self.shared.candidates(segment, filter)?,
            None => Candidates::all(),
        };
        let mut blocks = Blocks::new(&self.shared, &segment.file);
        while let Some(position) = search.position()
            && position < end
        {
            let span = {
                let contents = segment.contents.read();
                let block = candidates.first_from(contents.block_of(position));
                contents.span(block)
            };
            let Some(span) = span.filter(|span| span.offsets.start < end) else {
                search.pass(end);
                break;
            };
            search.pass(span.offsets.start);
            blocks.read(&span, |piece| match piece {
                Piece::Record(record, _) => search
                    .examine(record)
                    .map_err(|_| segment.file.unreadable()),
                Piece::LostUntil(offset) => {
                    search.lose(offset);
                    Ok(())
                }
            })?;
            search.pass(span.offsets.end);
            *effort += span.bytes.end - span.bytes.start;
            if *effort >= READ_EFFORT {
                break;
            }
        }
        Ok(())
    }

    /// About how many messages the files hold from an offset on.
    pub fn messages_from(&self, offset: Offset) -> u64 {
        let catalog = self.shared.catalog.lock();
        let segments = catalog.finished().iter().copied().chain([catalog.active()]);
        let share = |it: Summary| {
            let later = it.end - offset.max(it.first);
            (u128::from(it.messages) * u128::from(later) / u128::from(it.end - it.first)) as u64
        };
        segments
            .filter(|it| it.end > offset.max(it.first))
            .map(share)
            .sum()
    }

    /// The time of the message at an offset, if the files have it.
    pub fn time_of(&self, offset: Offset) -> Result<Option<u64>> {
        let (offsets, max_bytes) = (vec![offset], 0);
        let found = self.read(&Query::Offsets { offsets, max_bytes })?;
        Ok(found.peek().map(|message| message.time))
    }

    /// The first offset from `start_offset` on from which all messages are at or after a time.
    pub fn offset_at(&self, time: u64, start_offset: Offset) -> Result<Offset> {
        let segment = (self.shared).segment(|it| it.time < time || it.end <= start_offset)?;
        let contents = segment.contents.read();
        let earlier = (contents.index.blocks()).partition_point(|block| block.time < time);
        let Some(span) = earlier.checked_sub(1).and_then(|last| contents.span(last)) else {
            return Ok(contents.summary.first.max(start_offset));
        };
        drop(contents);
        let mut found = span.offsets.end;
        Blocks::new(&self.shared, &segment.file).read(&span, |piece| {
            if let Piece::Record(record, _) = piece
                && record.time >= time
            {
                found = found.min(record.first);
            }
            Ok(())
        })?;
        Ok(found.max(start_offset))
    }

    /// Where the newest `count` messages start, of those in a range of history that match a filter
    /// and are wanted. Returns `None` if there are fewer.
    pub fn offset_of_last(
        &self,
        filter: &str,
        mut count: u64,
        mut unseen: Range<Offset>,
        is_wanted: impl Fn(&Message<'_>) -> bool,
    ) -> Result<Option<Offset>> {
        let mut oldest = unseen.end;
        let mut matches = Vec::new();
        while count > 0 && !unseen.is_empty() {
            let segment = self.shared.segment_below(unseen.end)?;
            let first = segment.summary().first;
            if first >= unseen.end {
                break;
            }
            let last_block = segment.contents.read().block_of(unseen.end - 1);
            let candidates = self.shared.candidates(&segment, filter)?;
            let mut blocks = Blocks::new(&self.shared, &segment.file);
            for block in (0..=last_block).rev().filter(|&it| candidates.contains(it)) {
                let span = segment.contents.read().span(block);
                let Some(span) = span.filter(|it| count > 0 && it.offsets.end > unseen.start)
                else {
                    break;
                };
                matches.clear();
                blocks.read(&span, |piece| match piece {
                    Piece::Record(record, _) => {
                        find_matches(record, filter, &is_wanted, &mut matches)
                            .map_err(|_| segment.file.unreadable())
                    }
                    Piece::LostUntil(_) => Ok(()),
                })?;
                for &offset in matches.iter().rev() {
                    if count > 0 && unseen.contains(&offset) {
                        (oldest, count) = (offset, count - 1);
                    }
                }
            }
            unseen.end = first;
        }
        Ok((count == 0).then_some(oldest))
    }
}

fn find_matches(
    record: Record<&[u8]>,
    filter: &str,
    is_wanted: impl Fn(&Message<'_>) -> bool,
    offsets: &mut Vec<Offset>,
) -> Result<(), Malformed> {
    let mut entries = record.entries();
    while let Some(entry) = entries.read()? {
        if let Entry::Message(message) = entry
            && message.in_history
            && let message = message.checked()?
            && topic::matches(filter, message.topic)
            && is_wanted(&message)
        {
            offsets.push(message.offset);
        }
    }
    Ok(())
}

pub(super) enum Piece<'a> {
    /// A record, with its position in the file.
    Record(Record<&'a [u8]>, u64),
    LostUntil(Offset),
}

/// Reads blocks of one segment, and reports the damage that it meets.
pub(super) struct Blocks<'a> {
    shared: &'a SharedLog,
    file: &'a Handle,
    walk: Walk,
}

impl<'a> Blocks<'a> {
    pub fn new(shared: &'a SharedLog, file: &'a Handle) -> Self {
        let walk = Walk::new(file, shared.salt, 0..0);
        Self { shared, file, walk }
    }

    pub fn read(&mut self, span: &Span, mut visit: impl FnMut(Piece) -> Result<()>) -> Result<()> {
        let file = self.file;
        self.walk.seek(span.bytes.clone());
        while let Some(step) = self.walk.step()? {
            let piece = match step {
                WalkStep::Record { record, bytes, .. } => Piece::Record(record, bytes.start),
                WalkStep::Damage { bytes, resumes_at } => {
                    let until = resumes_at.unwrap_or(span.offsets.end);
                    let from = self.end_of_records(span, bytes.start)?;
                    let damage = Damage::new(file, bytes, Loss::Commands(from, Some(until)));
                    self.shared.damage.report(file, &damage);
                    Piece::LostUntil(until)
                }
            };
            visit(piece)?;
        }
        Ok(())
    }

    /// The offset after the sound records of a block that come before a position.
    #[cold]
    fn end_of_records(&self, span: &Span, position: u64) -> Result<Offset> {
        let file = self.file;
        let mut walk = Walk::new(file, self.shared.salt, span.bytes.start..position);
        let mut end = span.offsets.start;
        while let Some(step) = walk.step()? {
            if let WalkStep::Record { record, .. } = step {
                let mut entries = record.entries();
                while let Ok(Some(_)) = entries.read() {}
                end = entries.next_offset();
            }
        }
        Ok(end)
    }
}
