//! Going through history in either direction, a bounded turn at a time, without copying messages.
//!
//! All that lasts from one turn to the next is a range of offsets, so segments may be rewritten or
//! removed in between.

use std::ops::{ControlFlow, Range};

use foldhash::HashMap;

use super::catalog::Segment;
use super::codec::Malformed;
use super::entry::{Entry, Record};
use super::error::Result;
use super::index::{Candidates, TopicTable, Tree, largest_trees};
use super::reader::{Blocks, Piece, Reader};
use super::segment::Span;
use super::{Message, Offset};
use crate::mqtt::topic;

/// What is left of a read's turn, counted in bytes of records.
pub struct Effort(pub(super) u64);

impl Effort {
    /// A turn takes a few milliseconds if the files are cached.
    pub const TURN: u64 = 2 << 20;
    /// What it counts as to consult a segment's index.
    pub const LOOKUP: u64 = 32 << 10;
    /// What a topic in a segment's table counts as, beside its name.
    const TOPIC: u64 = 16;

    pub fn spend(&mut self, bytes: u64) {
        self.0 = self.0.saturating_sub(bytes);
    }

    pub fn is_spent(&self) -> bool {
        self.0 == 0
    }
}

pub enum Visited<'a> {
    Message(&'a Message<'a>),
    /// Retention or damage has removed something here.
    Hole,
}

/// Is shown blocks from the newest to the oldest, and each block's messages in their own order.
pub trait BackwardVisitor {
    fn visit(&mut self, visited: Visited<'_>);

    /// All from `reached` on has been shown. Returns the offset below which to go on, 0 to stop.
    fn go_on_below(&mut self, reached: Offset) -> Offset;
}

/// What a segment's table of topics came to.
pub struct TopicListing {
    /// The segment's first offset.
    pub first: Offset,
    /// If not, the segment may hold topics that were not shown.
    pub is_complete: bool,
    /// Whether the segment is known to have lost messages below the offset that was asked for.
    pub has_hole: bool,
}

/// The bytes of messages by first level, over the segments that have been counted.
#[derive(Default)]
pub struct TreeSizes(Vec<Tree>);

impl TreeSizes {
    /// They come largest first.
    pub fn iter(&self) -> impl Iterator<Item = (&str, u64)> {
        (self.0.iter()).filter_map(|(name, bytes)| Some((str::from_utf8(name).ok()?, *bytes)))
    }
}

/// Picks the messages that a visit shows.
struct Matcher<'a> {
    filter: Option<&'a str>,
    /// Most other topics are told apart by this, before they are even checked to be text.
    prefix: &'a [u8],
}

impl<'a> Matcher<'a> {
    fn new(filter: Option<&'a str>) -> Self {
        let prefix = filter.map_or("", topic::literal_prefix).as_bytes();
        Self { filter, prefix }
    }

    /// Shows a record's messages in `unseen`, and moves its start past those that were taken.
    #[inline]
    fn examine(
        &self,
        record: Record<&[u8]>,
        unseen: &mut Range<Offset>,
        visit: &mut impl FnMut(Visited<'_>) -> ControlFlow<()>,
    ) -> Result<ControlFlow<()>, Malformed> {
        let mut entries = record.entries();
        while let Some(entry) = entries.read()? {
            if let Entry::Message(message) = entry
                && message.in_history
                && (self.prefix.last())
                    .is_none_or(|last| message.topic.get(self.prefix.len() - 1) == Some(last))
                && message.topic.starts_with(self.prefix)
                && unseen.contains(&message.offset)
                && let message = message.checked()?
                && (self.filter).is_none_or(|filter| topic::matches(filter, message.topic))
                && visit(Visited::Message(&message)).is_break()
            {
                unseen.start = message.offset;
                return Ok(ControlFlow::Break(()));
            }
        }
        advance(unseen, entries.next_offset());
        Ok(ControlFlow::Continue(()))
    }

    fn examine_block(
        &self,
        (segment, blocks): (&Segment, &mut Blocks<'_>),
        span: &Span,
        unseen: &mut Range<Offset>,
        effort: &mut Effort,
        visit: &mut impl FnMut(Visited<'_>) -> ControlFlow<()>,
    ) -> Result<ControlFlow<()>> {
        let mut flow = ControlFlow::Continue(());
        advance(unseen, span.offsets.start);
        blocks.read(span, |piece| {
            effort.spend(piece.effort());
            flow = match piece {
                _ if flow.is_break() || unseen.is_empty() => flow,
                Piece::Record(record, _) => {
                    (self.examine(record, unseen, visit)).map_err(|_| segment.file.unreadable())?
                }
                Piece::LostUntil(offset) => pass_hole(unseen, offset, visit),
            };
            Ok(())
        })?;
        if flow.is_continue() {
            advance(unseen, span.offsets.end);
        }
        Ok(flow)
    }
}

fn advance(unseen: &mut Range<Offset>, offset: Offset) {
    unseen.start = unseen.start.max(offset.min(unseen.end));
}

fn pass_hole(
    unseen: &mut Range<Offset>,
    until: Offset,
    visit: &mut impl FnMut(Visited<'_>) -> ControlFlow<()>,
) -> ControlFlow<()> {
    if until > unseen.start {
        visit(Visited::Hole)?;
        advance(unseen, until);
    }
    ControlFlow::Continue(())
}

impl Reader {
    /// Shows the messages of history in `unseen` that match a filter, or all if there is none, and
    /// takes them out of that range. A visitor that breaks leaves what it was shown in the range.
    pub fn visit(
        &self,
        filter: Option<&str>,
        unseen: &mut Range<Offset>,
        effort: &mut Effort,
        mut visit: impl FnMut(Visited<'_>) -> ControlFlow<()>,
    ) -> Result<ControlFlow<()>> {
        let matcher = Matcher::new(filter);
        while !unseen.is_empty() && !effort.is_spent() {
            let segment = self.shared.segment(|it| it.end <= unseen.start)?;
            // Retention may have overtaken the visit, and removed the segment that it needed.
            let trimmed = self.shared.trimmed();
            let lost_below = filter.map_or(trimmed.start(), |it| trimmed.lost_below(it));
            if pass_hole(unseen, lost_below, &mut visit).is_break() {
                return Ok(ControlFlow::Break(()));
            }
            advance(unseen, trimmed.start());
            // The active segment grows meanwhile, and the candidates know only what it has now.
            let summary = segment.summary();
            if summary.end <= unseen.start {
                // After a crash, the files end short of the head.
                if self.shared.catalog.lock().active().end <= unseen.start {
                    advance(unseen, Offset::MAX);
                }
                continue;
            }
            let candidates = self.candidates_in(&segment, filter, effort)?;
            let mut blocks = Blocks::new(&self.shared, &segment.file);
            while unseen.start < summary.end.min(unseen.end) {
                let span = {
                    let contents = segment.contents.read();
                    contents.span(candidates.first_from(contents.block_of(unseen.start)))
                };
                let is_of_use =
                    |it: &Span| it.offsets.start < summary.end && summary.history_bytes > 0;
                let Some(span) = span.filter(is_of_use) else {
                    advance(unseen, summary.end);
                    break;
                };
                let flow = matcher.examine_block(
                    (&segment, &mut blocks),
                    &span,
                    unseen,
                    effort,
                    &mut visit,
                )?;
                if flow.is_break() || effort.is_spent() {
                    return Ok(flow);
                }
            }
        }
        Ok(ControlFlow::Continue(()))
    }

    /// Visits as [`Self::visit`] does, but from the end of `unseen`. History's start does not
    /// matter to it, so it also shows older messages that are owed.
    pub fn visit_back(
        &self,
        filter: &str,
        unseen: &mut Range<Offset>,
        effort: &mut Effort,
        visitor: &mut impl BackwardVisitor,
    ) -> Result<()> {
        let matcher = Matcher::new(Some(filter));
        unseen.end = unseen.end.min(visitor.go_on_below(unseen.end));
        while !unseen.is_empty() && !effort.is_spent() {
            let segment = self.shared.segment_below(unseen.end)?;
            let first = segment.summary().first;
            if first >= unseen.end {
                unseen.end = unseen.start;
                break;
            }
            let candidates = self.candidates_in(&segment, Some(filter), effort)?;
            let mut blocks = Blocks::new(&self.shared, &segment.file);
            while unseen.end > unseen.start.max(first) {
                let span = {
                    let contents = segment.contents.read();
                    let mut earlier = (0..=contents.block_of(unseen.end - 1)).rev();
                    (earlier.find(|&it| candidates.contains(it))).and_then(|it| contents.span(it))
                };
                let Some(span) = span.filter(|it| it.offsets.start < unseen.end) else {
                    unseen.end = first.min(visitor.go_on_below(first));
                    break;
                };
                let block = (&*segment, &mut blocks);
                _ = matcher.examine_block(
                    block,
                    &span,
                    &mut unseen.clone(),
                    effort,
                    &mut |visited| {
                        visitor.visit(visited);
                        ControlFlow::Continue(())
                    },
                )?;
                unseen.end = (span.offsets.start).min(visitor.go_on_below(span.offsets.start));
                if effort.is_spent() {
                    break;
                }
            }
        }
        Ok(())
    }

    fn candidates_in(
        &self,
        segment: &Segment,
        filter: Option<&str>,
        effort: &mut Effort,
    ) -> Result<Candidates> {
        effort.spend(Effort::LOOKUP);
        filter.map_or(Ok(Candidates::all()), |it| {
            self.shared.candidates(segment, it)
        })
    }

    /// Shows the topics from `from` on of the last segment that starts below an offset, in order,
    /// each with the offset of its last message there. It shows none if so few blocks may match
    /// `filter` that reading those is less work.
    pub fn list_topics(
        &self,
        filter: &str,
        below: Offset,
        from: &str,
        effort: &mut Effort,
        mut visit: impl FnMut(&[u8], Offset) -> ControlFlow<()>,
    ) -> Result<TopicListing> {
        let segment = self.shared.segment_below(below)?;
        let candidates = self.candidates_in(&segment, Some(filter), effort)?;
        let blocks = segment.contents.read().index.blocks().len();
        let table = match candidates.is_sparse(blocks) {
            true => None,
            false => self.topic_table(&segment, effort)?,
        };
        let mut visit = |name: &[u8], last| {
            effort.spend(Effort::TOPIC + name.len() as u64);
            visit(name, last)
        };
        let is_complete = match table {
            Some(TopicTable::Growing(list)) => (list.sorted(from.as_bytes()))
                .map(|topics| {
                    topics
                        .into_iter()
                        .try_for_each(|(name, last)| visit(name, last))
                })
                .is_some(),
            Some(TopicTable::Stored(table)) if table.is_listed => {
                let is_sound = table.visit(from.as_bytes(), visit)?;
                if !is_sound {
                    self.shared.discard_index(&segment)?;
                }
                is_sound
            }
            _ => false,
        };
        let contents = segment.contents.read();
        Ok(TopicListing {
            first: contents.summary.first,
            is_complete,
            has_hole: (contents.index.blocks().iter()).any(|it| it.is_damaged && it.first < below),
        })
    }

    /// Adds the segments of `unseen` to `sizes`, and takes them out of that range.
    pub fn count_trees(
        &self,
        unseen: &mut Range<Offset>,
        effort: &mut Effort,
        sizes: &mut TreeSizes,
    ) -> Result<()> {
        while !unseen.is_empty() && !effort.is_spent() {
            let segment = self.shared.segment(|it| it.end <= unseen.start)?;
            let trees = match self.topic_table(&segment, effort)? {
                _ if segment.summary().end <= unseen.start => {
                    advance(unseen, Offset::MAX);
                    break;
                }
                Some(TopicTable::Growing(list)) => list.trees(),
                Some(TopicTable::Stored(table)) => table.trees,
                None => Vec::new(),
            };
            effort.spend(16 * Effort::TOPIC * (sizes.0.len() + trees.len()) as u64);
            let mut sums = HashMap::from_iter(sizes.0.drain(..));
            for (name, bytes) in trees {
                *sums.entry(name).or_default() += bytes;
            }
            sizes.0 = largest_trees(sums);
            advance(unseen, segment.summary().end);
        }
        Ok(())
    }

    /// An index whose table is damaged, or that is of format 1 and has none, is built again.
    fn topic_table(&self, segment: &Segment, effort: &mut Effort) -> Result<Option<TopicTable>> {
        effort.spend(Effort::LOOKUP);
        let table = segment.contents.read().index.topic_table()?;
        if table.is_some() {
            return Ok(table);
        }
        effort.spend(Effort::TURN);
        self.shared.discard_index(segment)?;
        let number = segment.summary().number;
        let rebuilt = self.shared.segment(|it| it.number < number)?;
        let contents = rebuilt.contents.read();
        match contents.summary.number == number {
            true => contents.index.topic_table(),
            false => Ok(None),
        }
    }
}
