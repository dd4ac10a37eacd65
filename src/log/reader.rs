//! Reads messages from the files, through the indexes.

use std::sync::Arc;

use super::Offset;
use super::catalog::{DiskUsage, Segment, SharedLog};
use super::damage::{Damage, Loss};
use super::entry::Record;
use super::error::Result;
use super::files::Handle;
use super::frame::{FRAME_HEADER_LEN, Walk, WalkStep};
use super::index::Candidates;
use super::query::{Found, Query, Search};
use super::segment::{Span, Summary};
use super::visit::Effort;

/// Reads all that the writer has written. Its calls block on the disk, except [`Reader::usage`].
#[derive(Clone)]
pub struct Reader {
    pub(super) shared: Arc<SharedLog>,
    /// The effort of one turn.
    turn: u64,
}

impl Reader {
    pub(super) fn new(shared: Arc<SharedLog>) -> Self {
        Self {
            shared,
            turn: Effort::TURN,
        }
    }

    /// With short turns, a small log makes reads stop and go on as a large one does.
    #[cfg(test)]
    pub fn set_turn(&mut self, effort: u64) {
        self.turn = effort;
    }

    pub fn turn(&self) -> Effort {
        Effort(self.turn)
    }

    pub fn usage(&self) -> DiskUsage {
        self.shared.usage()
    }

    pub fn read(&self, query: &Query) -> Result<Found> {
        let erasures = self.shared.erasures.current();
        let mut search = Search::new(query, &self.shared.trimmed(), &erasures);
        let mut effort = self.turn();
        while let Some(position) = search.position()
            && !effort.is_spent()
        {
            let segment = self.shared.segment(|it| it.end <= position)?;
            // Retention may have overtaken the search, and removed the segment it needed.
            search.pass_trimmed(&self.shared.trimmed());
            let summary = segment.summary();
            search.pass(summary.first);
            if summary.end <= position {
                break;
            }
            effort.spend(Effort::LOOKUP);
            self.search(&segment, &mut search, &mut effort)?;
        }
        Ok(search.finish())
    }

    fn search(&self, segment: &Segment, search: &mut Search, effort: &mut Effort) -> Result<()> {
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
            blocks.read(&span, |piece| {
                effort.spend(piece.effort());
                match piece {
                    Piece::Record(record, _) => search
                        .examine(record)
                        .map_err(|_| segment.file.unreadable()),
                    Piece::LostUntil(offset) => {
                        search.lose(offset);
                        Ok(())
                    }
                }
            })?;
            search.pass(span.offsets.end);
            if effort.is_spent() {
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
}

pub(super) enum Piece<'a> {
    /// A record, with its position in the file.
    Record(Record<&'a [u8]>, u64),
    LostUntil(Offset),
}

impl Piece<'_> {
    pub fn effort(&self) -> u64 {
        match self {
            Self::Record(record, _) => (FRAME_HEADER_LEN + record.body.len()) as u64,
            Self::LostUntil(_) => Effort::LOOKUP,
        }
    }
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
