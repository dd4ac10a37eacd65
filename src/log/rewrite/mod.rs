//! Choosing the segments to rewrite, to free the space of messages that are neither in history nor pinned.

mod compressor;
mod copy;
mod replacement;

use std::collections::HashMap;
use std::sync::atomic::Ordering;

pub use self::compressor::{Compression, CompressionSchedule};
pub use self::copy::{Keep, OnDamage, rewrite};
use self::replacement::remove_files;
use super::catalog::SharedLog;
use super::error::Result;
use super::live_set::LiveSet;
use super::segment::Summary;

/// A segment that has lost under a quarter of its pinned messages waits this long to be rewritten
/// again. It is rewritten at all because those few may have been the large ones.
const REWRITE_DELAY_MS: u64 = 60 * 60 * 1000;

/// Small segments are left until this many are next to each other.
const JOINED_AT_ONCE: usize = 8;

/// No more than this many are looked at to find some that are worth joining.
const MOST_JOINED: usize = 64;

/// A segment is rewritten when budgets have trimmed this part of it. During a flood the rest may
/// soon follow, so it then takes more.
const WORTH_FREEING: f64 = 0.125;
const WORTH_FREEING_IN_FLOOD: f64 = 0.5;

/// Whether a segment was rewritten.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Shrunk {
    Yes,
    No,
    Later,
}

/// The circumstances in which a segment was last rewritten.
struct Rewrite {
    pinned: u64,
    had_history: bool,
    /// The part of it that budgets had trimmed, and that stayed because it was owed.
    trimmed: f64,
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
        shared.cancel_compression(number)?;
        let naming = shared.naming.lock();
        let _closed = shared.catalog.lock().replace(number, None);
        drop(naming);
        remove_files(&shared.files, number)
    }

    /// Joins small neighbours, and returns how many files it wrote. Otherwise one message of each
    /// segment, owed or under another budget, could leave two files for each.
    pub fn join(
        &mut self,
        shared: &SharedLog,
        mut segments: &[Summary],
        live: &LiveSet,
    ) -> Result<u64> {
        let mut written = 0;
        while !segments.is_empty() {
            let count = joinable(shared, segments, live);
            let (group, rest) = segments.split_at(count.unwrap_or(1));
            if count.is_some() && rewrite(shared, group, live)? {
                (group.iter()).for_each(|it| _ = self.rewrites.remove(&it.number));
                written += 1;
            }
            segments = rest;
        }
        Ok(written)
    }

    /// Rewrites a segment with only what is needed, if that is worth it.
    pub fn shrink(
        &mut self,
        shared: &SharedLog,
        segment: Summary,
        live: &LiveSet,
        is_lasting: bool,
    ) -> Result<Shrunk> {
        let trimmed = |it: &Summary| live.trimmed_bytes(it) as f64 / it.len as f64;
        let mut now = Rewrite {
            trimmed: trimmed(&segment),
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
                || now.had_history && now.trimmed >= last.trimmed + WORTH_FREEING
                || now.pinned < last.pinned && (is_pressing || now.pinned * 4 <= last.pinned * 3)
        });
        let has_trimmed = now.had_history && now.trimmed >= WORTH_FREEING;
        if !is_time || !has_waste && !has_trimmed {
            return Ok(Shrunk::No);
        } else if !has_waste
            && now.trimmed < WORTH_FREEING_IN_FLOOD
            && !is_lasting
            && !shared.is_tight()
        {
            return Ok(Shrunk::Later);
        }
        let is_rewritten = rewrite(shared, &[segment], live)?;
        let new = shared.catalog.lock().summary(segment.number);
        now.trimmed = trimmed(&new.unwrap_or(segment));
        self.rewrites.insert(segment.number, now);
        Ok(if is_rewritten {
            Shrunk::Yes
        } else {
            Shrunk::No
        })
    }
}

/// How many of the first segments are worth joining. A join at least doubles the file that a message
/// is in, so no message is part of many.
fn joinable(shared: &SharedLog, segments: &[Summary], live: &LiveSet) -> Option<usize> {
    let has_history = live.has_history(&segments[0]);
    // A full segment of history is an eighth of its size once it is compressed, and is not small.
    let enough = shared.disk_space.segment_size / if has_history { 32 } else { 4 };
    let is_small = |it: &&Summary| it.len < enough && live.has_history(it) == has_history;
    let (mut len, mut largest) = (0, 0);
    let last = segments
        .iter()
        .take(MOST_JOINED)
        .take_while(is_small)
        .enumerate()
        .position(|(at, it)| {
            (len, largest) = (len + it.len, largest.max(it.len));
            (len >= enough || at + 1 >= JOINED_AT_ONCE) && len >= 2 * largest
        })?;
    (!has_history || live.fit_together(&segments[..=last])).then_some(last + 1)
}
