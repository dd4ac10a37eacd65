//! Gives back the room of messages that are neither in history nor owed.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::atomic::Ordering;

use super::Offset;
use super::catalog::Shared;
use super::codec::Malformed;
use super::entry::{Entry, Note, Record};
use super::error::Result;
use super::format::{HEADER_LEN, Name};
use super::frame::Key;
use super::kept::Kept;
use super::segment::{Contents, Seen, SegmentHeader, Summary};

const WRITE_BYTES: usize = 256 * 1024;

/// A segment that has lost under a quarter of its kept messages waits this long to be rewritten
/// again. It is rewritten at all because those few may have been the large ones.
const PATIENCE_MS: u64 = 60 * 60 * 1000;

/// The messages that a checkpoint needs.
pub struct Needed {
    floor: Offset,
    /// Ascending and apart.
    kept: Vec<Range<Offset>>,
}

impl Needed {
    pub fn new(floor: Offset, kept: Kept) -> Self {
        let kept = kept.into_ranges();
        Self { floor, kept }
    }

    fn kept_from(&self, offset: Offset) -> &[Range<Offset>] {
        &self.kept[self.kept.partition_point(|range| range.end <= offset)..]
    }

    fn is_kept(&self, offset: Offset) -> bool {
        (self.kept_from(offset).first()).is_some_and(|range| range.start <= offset)
    }

    fn kept_in(&self, segment: &Summary) -> u64 {
        let ranges = self.kept_from(segment.first).iter();
        ranges
            .take_while(|range| range.start < segment.end)
            .map(|range| range.end.min(segment.end) - range.start.max(segment.first))
            .sum()
    }

    fn has_history(&self, segment: &Summary) -> bool {
        segment.history_size(self.floor) > 0
    }

    pub fn needs(&self, segment: &Summary) -> bool {
        self.has_history(segment) || self.kept_in(segment) > 0
    }

    /// Whether acknowledgements could free much of a segment.
    pub fn is_held_by_backlogs(&self, segment: &Summary) -> bool {
        segment.history_size(self.floor) < segment.disk_bytes() && self.kept_in(segment) > 0
    }

    /// Copies what is needed of a record, and returns the offset of the first message copied.
    fn copy(&self, record: Record<&[u8]>, out: &mut Vec<u8>) -> Result<Option<Offset>, Malformed> {
        let mut copied: Option<Range<Offset>> = None;
        let mut entries = record.entries();
        while let Some(entry) = entries.read()? {
            let Entry::Message(message) = entry else {
                continue;
            };
            let offset = message.offset;
            if message.in_history && offset >= self.floor || self.is_kept(offset) {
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

/// The circumstances in which a segment was last rewritten.
struct Rewrite {
    kept: u64,
    had_history: bool,
    time: u64,
}

#[derive(Default)]
pub struct Compactor {
    rewrites: HashMap<u64, Rewrite>,
}

impl Compactor {
    pub fn remove(&mut self, shared: &Shared, number: u64) -> Result<()> {
        self.rewrites.remove(&number);
        let naming = shared.naming.lock();
        let _closed = shared.catalog.lock().replace(number, None);
        drop(naming);
        shared.files.remove(&Name::Index(number))?;
        shared.files.remove(&Name::Segment(number))
    }

    /// Rewrites a segment with only what is needed, if that is worth it. Returns whether it did.
    pub fn shrink(&mut self, shared: &Shared, segment: Summary, needed: &Needed) -> Result<bool> {
        let now = Rewrite {
            kept: needed.kept_in(&segment),
            had_history: needed.has_history(&segment),
            time: shared.now.load(Ordering::Relaxed),
        };
        let has_waste = if now.had_history {
            let kept_bytes = segment.len * now.kept.min(segment.messages) / segment.messages.max(1);
            let needed_bytes = segment.history_bytes + kept_bytes;
            segment.len > Summary::SLACK * needed_bytes
                && segment.len >= shared.options.segment_size() / 16
        } else {
            now.kept < segment.messages || segment.row_bytes > segment.len / 4
        };
        let is_time = self.rewrites.get(&segment.number).is_none_or(|last| {
            let is_pressing = shared.is_full() || now.time.abs_diff(last.time) >= PATIENCE_MS;
            now.had_history != last.had_history
                || now.kept < last.kept && (is_pressing || now.kept * 4 <= last.kept * 3)
        });
        if !has_waste || !is_time {
            return Ok(false);
        }
        let is_rewritten = rewrite(shared, segment, needed)?;
        self.rewrites.insert(segment.number, now);
        Ok(is_rewritten)
    }
}

fn rewrite(shared: &Shared, old: Summary, needed: &Needed) -> Result<bool> {
    let Shared { files, salt, .. } = shared;
    let name = Name::Segment(old.number);
    let (source, key) = (files.open(name.clone())?, Key::new(*salt, &name));
    let mut draft = files.draft(name)?;
    let mut contents = Contents::new(*salt, old);
    let (mut unwritten, mut body) = (vec![0; HEADER_LEN as usize], Vec::new());
    let mut is_damaged = false;
    Contents::scan(&source, *salt, old, |seen| {
        let record = match seen {
            Seen::Record(record, _) => record,
            Seen::Damage(damage) => {
                shared.damage.report(&source, &damage);
                is_damaged = true;
                return Ok(());
            }
        };
        body.clear();
        let first = needed.copy(record, &mut body);
        if let Some(first) = first.map_err(|_| source.unreadable())? {
            let (time, body) = (record.time, &body[..]);
            let record = Record { first, time, body };
            key.frame(record, 0, draft.size(), &mut unwritten);
            contents.add(record).map_err(|_| source.unreadable())?;
        }
        if unwritten.len() >= WRITE_BYTES {
            draft.append(&unwritten)?;
            unwritten.clear();
        }
        Ok(())
    })?;
    // The length is what tells the two apart, and replay must still find a hole in history.
    if contents.summary.len >= old.len || is_damaged && needed.has_history(&old) {
        return Ok(false);
    }
    let header = SegmentHeader {
        number: old.number,
        first: old.first,
        previous_len: 0,
        rewritten_len: contents.summary.len,
    };
    draft.append(&unwritten)?;
    draft.file().write(0, &header.encode(*salt))?;
    // Publishing syncs too, but readers should not wait for that.
    draft.file().sync()?;

    let _naming = shared.naming.lock();
    draft.publish()?;
    let index_len = contents.store_index(files);
    let new = Summary {
        end: old.end,
        time: old.time,
        index_len: *index_len.as_ref().unwrap_or(&0),
        ..contents.summary
    };
    let _closed = shared.catalog.lock().replace(old.number, Some(new));
    // The next checkpoint will record the new length, which must not outlive the new file.
    files.sync()?;
    index_len.map(|_| true)
}
