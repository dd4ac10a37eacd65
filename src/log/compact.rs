//! Gives back the room of messages that are neither in history nor owed.

use std::collections::HashMap;

use std::sync::atomic::Ordering;

use super::catalog::Shared;

use super::entry::Record;
use super::error::Result;
use super::files::{Draft, Files};
use super::format::{HEADER_LEN, Name};
use super::frame::Key;
use super::needed::Needed;
use super::reader::{Blocks, Piece};
use super::segment::{Contents, Making, SegmentHeader, Summary};

const WRITE_BYTES: usize = 256 * 1024;

/// A segment that has lost under a quarter of its kept messages waits this long to be rewritten
/// again. It is rewritten at all because those few may have been the large ones.
const PATIENCE_MS: u64 = 60 * 60 * 1000;

/// Small segments are left until this many are next to each other.
const JOINED_AT_ONCE: usize = 8;

/// The circumstances in which a segment was last rewritten.
struct Rewrite {
    kept: u64,
    had_history: bool,
    time: u64,
}

pub struct Compactor {
    rewrites: HashMap<u64, Rewrite>,
    /// Earlier runs have had their turn at the segments before this one.
    first_new: u64,
}

impl Compactor {
    pub fn new(first_new: u64) -> Self {
        let rewrites = HashMap::new();
        Self {
            rewrites,
            first_new,
        }
    }

    pub fn remove(&mut self, shared: &Shared, number: u64) -> Result<()> {
        self.rewrites.remove(&number);
        let naming = shared.naming.lock();
        let _closed = shared.catalog.lock().replace(number, None);
        drop(naming);
        remove_files(&shared.files, number)
    }

    /// Joins small neighbours below the floor. Otherwise a session that is owed one message of every
    /// segment, and never returns, would leave two files for each. Returns how many files it wrote.
    pub fn join(&mut self, shared: &Shared, segments: &[Summary], needed: &Needed) -> Result<u64> {
        let enough = shared.room.segment_size / 4;
        let (mut start, mut len, mut written) = (0, 0, 0);
        let is_small = |it: &Summary| it.len < enough && !needed.has_history(it);
        for (at, segment) in segments.iter().enumerate() {
            if !is_small(segment) {
                (start, len) = (at + 1, 0);
                continue;
            }
            len += segment.len;
            let group = &segments[start..=at];
            if len >= enough || group.len() >= JOINED_AT_ONCE {
                if rewrite(shared, group, needed)? {
                    group
                        .iter()
                        .for_each(|it| _ = self.rewrites.remove(&it.number));
                    written += 1;
                }
                (start, len) = (at + 1, 0);
            }
        }
        Ok(written)
    }

    /// Rewrites a segment with only what is needed, if that is worth it. Returns whether it did.
    pub fn shrink(&mut self, shared: &Shared, segment: Summary, needed: &Needed) -> Result<bool> {
        let now = Rewrite {
            kept: needed.kept_in(&segment),
            had_history: needed.has_history(&segment),
            time: shared.now.load(Ordering::Relaxed),
        };
        let has_waste = if now.had_history {
            // Only a first pass tells a few large messages that are not kept from many small ones.
            let is_first_pass = segment.number >= self.first_new
                && !self.rewrites.contains_key(&segment.number)
                && now.kept < segment.messages;
            let kept = if is_first_pass {
                0
            } else {
                now.kept.min(segment.messages)
            };
            let needed_bytes = segment.history_bytes + segment.len * kept / segment.messages.max(1);
            segment.len > Summary::SLACK * needed_bytes
                && segment.len >= shared.room.segment_size / 16
        } else {
            now.kept < segment.messages || segment.row_bytes > segment.len / 4
        };
        let is_time = self.rewrites.get(&segment.number).is_none_or(|last| {
            let is_pressing = shared.is_tight() || now.time.abs_diff(last.time) >= PATIENCE_MS;
            now.had_history != last.had_history
                || now.kept < last.kept && (is_pressing || now.kept * 4 <= last.kept * 3)
        });
        if !has_waste || !is_time {
            return Ok(false);
        }
        let is_rewritten = rewrite(shared, &[segment], needed)?;
        self.rewrites.insert(segment.number, now);
        Ok(is_rewritten)
    }
}

/// Replaces neighbouring segments with one file, named as the first, of only what is needed.
fn rewrite(shared: &Shared, old: &[Summary], needed: &Needed) -> Result<bool> {
    let Shared { files, salt, .. } = shared;
    let (first, last) = (old[0], old[old.len() - 1]);
    let name = Name::Segment(first.number);
    let mut copy = Replacement {
        key: Key::new(*salt, &name),
        draft: files.draft(name)?,
        contents: Contents::new(*salt, first),
        unwritten: vec![0; HEADER_LEN as usize],
    };
    for segment in old {
        // Replay must still find the hole that damage made in history.
        if !copy.take(shared, segment, needed)? && needed.is_replayed(segment) {
            return Ok(false);
        }
    }
    let Replacement {
        mut draft,
        contents,
        unwritten,
        ..
    } = copy;
    let len = contents.summary.len;
    // The length is what tells a start that the checkpoint describes the old file.
    if len == first.len {
        return Ok(false);
    }
    let header = SegmentHeader {
        number: first.number,
        first: first.first,
        making: Making::Rewritten {
            len,
            last: last.number,
        },
    };
    draft.append(&unwritten)?;
    draft.file().write(0, &header.encode(*salt))?;
    // Publishing syncs too, but readers should not wait for that.
    draft.file().sync()?;

    let naming = shared.naming.lock();
    files.remove(&Name::Index(first.number))?;
    draft.publish()?;
    let index_len = contents.store_index(files);
    let new = Summary {
        end: last.end,
        time: last.time,
        index_len: *index_len.as_ref().unwrap_or(&0),
        ..contents.summary
    };
    let mut catalog = shared.catalog.lock();
    let mut closed = vec![catalog.replace(first.number, Some(new))];
    closed.extend(old[1..].iter().map(|it| catalog.replace(it.number, None)));
    drop((catalog, naming));
    // Neither the removals nor the next checkpoint's record of the length may outlive the new file.
    files.sync()?;
    old[1..]
        .iter()
        .try_for_each(|it| remove_files(files, it.number))?;
    index_len.map(|_| true)
}

fn remove_files(files: &Files, segment: u64) -> Result<()> {
    files.remove(&Name::Index(segment))?;
    files.remove(&Name::Segment(segment))
}

/// A segment's replacement, as it is written.
struct Replacement {
    draft: Draft,
    key: Key,
    contents: Contents,
    unwritten: Vec<u8>,
}

impl Replacement {
    /// Adds what is needed of a segment, and returns whether that was free of damage.
    fn take(&mut self, shared: &Shared, segment: &Summary, needed: &Needed) -> Result<bool> {
        let source = shared.files.open(Name::Segment(segment.number))?;
        let mut blocks = Blocks::new(shared, &source);

        let (mut is_sound, mut body) = (true, Vec::new());
        blocks.read(&segment.span(), |piece| {
            let Piece::Record(record, _) = piece else {
                is_sound = false;
                return Ok(());
            };
            body.clear();
            let first = needed.copy(record, &mut body);
            if let Some(first) = first.map_err(|_| source.unreadable())? {
                let (time, body) = (record.time, &body[..]);
                self.add(Record { first, time, body })?;
            }
            Ok(())
        })?;
        Ok(is_sound)
    }

    fn add(&mut self, record: Record<&[u8]>) -> Result<()> {
        (self.key).frame(record, 0, self.draft.size(), &mut self.unwritten);
        (self.contents.add(record)).expect("this record was just encoded");
        if self.unwritten.len() >= WRITE_BYTES {
            self.draft.append(&self.unwritten)?;
            self.unwritten.clear();
        }
        Ok(())
    }
}
