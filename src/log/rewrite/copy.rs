//! Copying what is to be kept of a segment into its replacement.

use super::replacement::Replacement;
use crate::log::Offset;
use crate::log::catalog::SharedLog;
use crate::log::codec::Malformed;
use crate::log::entry::Record;
use crate::log::error::Result;
use crate::log::format::FileName;
use crate::log::frame::compression::{Level, RecordBlock};
use crate::log::frame::{Walk, WalkStep};
use crate::log::reader::Blocks;
use crate::log::segment::{Span, Summary};

/// Chooses what a rewrite keeps.
pub trait Keep {
    /// Copies what is needed of a record, and returns the offset of the first message copied.
    fn copy(&self, record: Record<&[u8]>, out: &mut Vec<u8>) -> Result<Option<Offset>, Malformed>;

    /// What to do about damage in a segment.
    fn on_damage(&self, segment: &Summary) -> OnDamage;

    /// The parts of a segment that may hold something to keep, in order.
    fn spans(&self, _shared: &SharedLog, segment: &Summary) -> Result<Vec<Span>> {
        Ok(vec![segment.span()])
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OnDamage {
    /// Nobody will read past it, so it is left out.
    Drop,
    /// It becomes zeros, in which a replay still finds the hole.
    Blank,
    /// The segment stays as it is.
    GiveUp,
}

/// Replaces neighbouring segments, which a checkpoint is past, with one file of what is to be kept.
/// It is named as the first, and each record is compressed as it was. Returns false if it gave up.
pub fn rewrite(shared: &SharedLog, old: &[Summary], keep: &impl Keep) -> Result<bool> {
    (old.iter()).try_for_each(|it| shared.cancel_compression(it.number))?;
    let mut new = Replacement::new(shared, old[0], Level::Fast)?;
    for segment in old {
        if !copy(shared, segment, keep, &mut new)? {
            return Ok(false);
        }
    }
    new.seal(shared, old)?;
    new.publish(shared, old, old.iter().all(|it| it.is_compressed))?;
    Ok(true)
}

fn copy(
    shared: &SharedLog,
    segment: &Summary,
    keep: &impl Keep,
    new: &mut Replacement,
) -> Result<bool> {
    let source = shared.files.open(FileName::Segment(segment.number))?;
    let mut walk = Walk::new(&source, shared.salt, 0..0);
    let (mut body, mut block, mut is_whole) = (Vec::new(), RecordBlock::default(), true);
    for span in keep.spans(shared, segment)? {
        walk.seek(span.bytes.clone());
        let mut is_reported = false;
        while let Some(step) = walk.step()? {
            let WalkStep::Record {
                record, footprint, ..
            } = step
            else {
                if !std::mem::replace(&mut is_reported, true) {
                    Blocks::new(shared, &source).read(&span, |_| Ok(()))?;
                }
                match keep.on_damage(segment) {
                    OnDamage::Drop => {}
                    OnDamage::Blank => new.add_hole()?,
                    OnDamage::GiveUp => return Ok(false),
                }
                continue;
            };
            body.clear();
            let first = (keep.copy(record, &mut body)).map_err(|_| source.unreadable())?;
            let (time, body) = (record.time, &body[..]);
            let kept = first.map(|first| Record { first, time, body });
            if !footprint.is_block {
                let in_lz4 = footprint.len < footprint.plain_len;
                kept.map_or(Ok(()), |kept| new.add(kept, in_lz4))?;
                continue;
            }
            is_whole &= first == Some(record.first) && body == record.body;
            kept.inspect(|&kept| block.push(kept));
            if let Some(stored) = walk.finished_frame() {
                match std::mem::replace(&mut is_whole, true) {
                    true => new.add_block(&block, stored)?,
                    false => block.records().try_for_each(|it| new.add_to_block(it))?,
                }
                block.clear();
            }
        }
    }
    Ok(true)
}
