//! Going through all that the files still hold, whether history shows it or not.

use std::ops::{ControlFlow, Range};

use super::entry::Entry;
use super::error::Result;
use super::index::Candidates;
use super::reader::{Blocks, Piece, Reader};
use super::visit::Effort;
use super::{Message, Offset};

impl Reader {
    /// Shows the messages in `unseen` that have not been erased, and takes them out of that range.
    /// With `hints`, it passes over blocks in which history has nothing that matches those filters.
    /// A visitor that breaks is still shown the rest of the block.
    pub fn visit_stored(
        &self,
        hints: Option<[&str; 2]>,
        unseen: &mut Range<Offset>,
        effort: &mut Effort,
        mut visit: impl FnMut(&Message<'_>) -> ControlFlow<()>,
    ) -> Result<()> {
        let (erasures, mut is_over) = (self.shared.erasures.current(), false);
        while !unseen.is_empty() && !effort.is_spent() && !is_over {
            effort.spend(Effort::LOOKUP);
            let segment = self.shared.segment(|it| it.end <= unseen.start)?;
            let end = match segment.summary().end {
                end if end > unseen.start => end.min(unseen.end),
                // After a crash, the files end short of the head.
                _ => unseen.end,
            };
            let candidates = match hints {
                Some([one, other]) => (self.shared.candidates(&segment, one)?)
                    .union(&self.shared.candidates(&segment, other)?),
                None => Candidates::all(),
            };
            let mut blocks = Blocks::new(&self.shared, &segment.file);
            let unreadable = |_| segment.file.unreadable();
            while unseen.start < end && !is_over {
                let contents = segment.contents.read();
                let span = contents.span(candidates.first_from(contents.block_of(unseen.start)));
                drop(contents);
                let Some(span) = span.filter(|it| it.offsets.end > unseen.start) else {
                    unseen.start = end;
                    break;
                };
                blocks.read(&span, |piece| {
                    effort.spend(piece.effort());
                    let Piece::Record(record, _) = piece else {
                        return Ok(());
                    };
                    let mut entries = record.entries();
                    while let Some(entry) = entries.read().map_err(unreadable)? {
                        if let Entry::Message(message) = entry
                            && unseen.contains(&message.offset)
                            && let message = message.checked().map_err(unreadable)?
                            && !message.is_erased()
                            && !erasures.hide(&message)
                        {
                            is_over |= visit(&message).is_break();
                        }
                    }
                    Ok(())
                })?;
                unseen.start = span.offsets.end.min(end);
                // This is checked after the block, so that the shortest turn makes progress.
                is_over |= effort.is_spent();
            }
        }
        Ok(())
    }
}
