//! Rewriting segments, to free the space of messages that are neither in history nor pinned.

use std::collections::HashMap;

use std::sync::atomic::Ordering;

use super::catalog::SharedLog;

use super::entry::Record;
use super::error::Result;
use super::files::{Files, TempFile};
use super::format::{FileName, HEADER_LEN};
use super::frame::FrameKey;
use super::live_set::LiveSet;
use super::reader::{Blocks, Piece};
use super::segment::{SegmentContents, SegmentHeader, SegmentOrigin, Summary};

const WRITE_BYTES: usize = 256 * 1024;

/// A segment that has lost under a quarter of its pinned messages waits this long to be rewritten
/// again. It is rewritten at all because those few may have been the large ones.
const REWRITE_DELAY_MS: u64 = 60 * 60 * 1000;

/// Small segments are left until this many are next to each other.
const JOINED_AT_ONCE: usize = 8;

/// The circumstances in which a segment was last rewritten.
struct Rewrite {
    pinned: u64,
    had_history: bool,
    time: u64,
}

pub struct SegmentRewriter {
    rewrites: HashMap<u64, Rewrite>,
    /// The first segment that no earlier run of the broker has considered rewriting.
    first_new: u64,
}

impl SegmentRewriter {
    pub fn new(first_new: u64) -> Self {
        let rewrites = HashMap::new();
        Self {
            rewrites,
            first_new,
        }
    }

    pub fn remove(&mut self, shared: &SharedLog, number: u64) -> Result<()> {
        self.rewrites.remove(&number);
        let naming = shared.naming.lock();
        let _closed = shared.catalog.lock().replace(number, None);
        drop(naming);
        remove_files(&shared.files, number)
    }

    /// Joins small neighbours below the start offset, and returns how many files it wrote.
    /// Otherwise a session owed one message of each segment could leave two files for each.
    pub fn join(
        &mut self,
        shared: &SharedLog,
        segments: &[Summary],
        live: &LiveSet,
    ) -> Result<u64> {
        let enough = shared.disk_space.segment_size / 4;
        let (mut start, mut len, mut written) = (0, 0, 0);
        let is_small = |it: &Summary| it.len < enough && !live.has_history(it);
        for (at, segment) in segments.iter().enumerate() {
            if !is_small(segment) {
                (start, len) = (at + 1, 0);
                continue;
            }
            len += segment.len;
            let group = &segments[start..=at];
            if len >= enough || group.len() >= JOINED_AT_ONCE {
                if rewrite(shared, group, live)? {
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
    pub fn shrink(&mut self, shared: &SharedLog, segment: Summary, live: &LiveSet) -> Result<bool> {
        let now = Rewrite {
            pinned: live.pinned_in(&segment),
            had_history: live.has_history(&segment),
            time: shared.now.load(Ordering::Relaxed),
        };
        let has_waste = if now.had_history {
            // Only a first pass can tell a few large dead messages from many small ones.
            let is_first_pass = segment.number >= self.first_new
                && !self.rewrites.contains_key(&segment.number)
                && now.pinned < segment.messages;
            let pinned = if is_first_pass {
                0
            } else {
                now.pinned.min(segment.messages)
            };
            let needed_bytes =
                segment.history_bytes + segment.len * pinned / segment.messages.max(1);
            segment.len > Summary::SLACK * needed_bytes
                && segment.len >= shared.disk_space.segment_size / 16
        } else {
            now.pinned < segment.messages || segment.row_bytes > segment.len / 4
        };
        let is_time = self.rewrites.get(&segment.number).is_none_or(|last| {
            let is_pressing = shared.is_tight() || now.time.abs_diff(last.time) >= REWRITE_DELAY_MS;
            now.had_history != last.had_history
                || now.pinned < last.pinned && (is_pressing || now.pinned * 4 <= last.pinned * 3)
        });
        if !has_waste || !is_time {
            return Ok(false);
        }
        let is_rewritten = rewrite(shared, &[segment], live)?;
        self.rewrites.insert(segment.number, now);
        Ok(is_rewritten)
    }
}

/// Replaces neighbouring segments with one file, named as the first, of only what is needed.
fn rewrite(shared: &SharedLog, old: &[Summary], live: &LiveSet) -> Result<bool> {
    let SharedLog { files, salt, .. } = shared;
    let (first, last) = (old[0], old[old.len() - 1]);
    let name = FileName::Segment(first.number);
    let mut copy = Replacement {
        key: FrameKey::new(*salt, &name),
        temp_file: files.temp_file(name)?,
        contents: SegmentContents::new(*salt, first),
        unwritten: vec![0; HEADER_LEN as usize],
    };
    for segment in old {
        // Replay must still find the hole that damage made in history.
        if !copy.take(shared, segment, live)? && live.is_replayed(segment) {
            return Ok(false);
        }
    }
    let Replacement {
        mut temp_file,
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
        origin: SegmentOrigin::Rewritten {
            len,
            last: last.number,
        },
    };
    temp_file.append(&unwritten)?;
    temp_file.file().write(0, &header.encode(*salt))?;
    // Publishing syncs too, but readers should not wait for that.
    temp_file.file().sync()?;

    let naming = shared.naming.lock();
    files.remove(&FileName::Index(first.number))?;
    temp_file.publish()?;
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
    files.remove(&FileName::Index(segment))?;
    files.remove(&FileName::Segment(segment))
}

/// A segment's replacement, as it is written.
struct Replacement {
    temp_file: TempFile,
    key: FrameKey,
    contents: SegmentContents,
    unwritten: Vec<u8>,
}

impl Replacement {
    /// Adds what is needed of a segment, and returns whether that was free of damage.
    fn take(&mut self, shared: &SharedLog, segment: &Summary, live: &LiveSet) -> Result<bool> {
        let source = shared.files.open(FileName::Segment(segment.number))?;
        let mut blocks = Blocks::new(shared, &source);

        let (mut is_sound, mut body) = (true, Vec::new());
        blocks.read(&segment.span(), |piece| {
            let Piece::Record(record, _) = piece else {
                is_sound = false;
                return Ok(());
            };
            body.clear();
            let first = live.copy(record, &mut body);
            if let Some(first) = first.map_err(|_| source.unreadable())? {
                let (time, body) = (record.time, &body[..]);
                self.add(Record { first, time, body })?;
            }
            Ok(())
        })?;
        Ok(is_sound)
    }

    fn add(&mut self, record: Record<&[u8]>) -> Result<()> {
        (self.key).frame(record, 0, self.temp_file.size(), &mut self.unwritten);
        (self.contents.add(record)).expect("this record was just encoded");
        if self.unwritten.len() >= WRITE_BYTES {
            self.temp_file.append(&self.unwritten)?;
            self.unwritten.clear();
        }
        Ok(())
    }
}
