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
        shared.cancel_compression(number)?;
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
