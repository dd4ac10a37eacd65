//! When to compress records on their way in: only while the disk is the limit, and only where it pays.

use std::time::Duration;

use crate::log::frame::Footprint;

/// A disk that takes longer than this for a byte is several times slower than LZ4.
const SLOW_NS_PER_BYTE: u128 = 8;
/// The time of a smaller commit is mostly that of the sync, which compression does not shorten.
const LARGE_BATCH: usize = 256 * 1024;
/// While records do not shrink, only one is tried in this many.
const MAX_SKIPS: u32 = 64;

#[derive(Default)]
pub struct Lz4Choice {
    is_batch_large: bool,
    /// The bytes that the last sync covered.
    sync_len: u64,
    /// Whether the last large commit was slow. A stream shows that by what waits in the spool, but
    /// commits that are awaited never wait there.
    is_disk_slow: bool,
    /// How many records are yet to be passed over, and how many were after the last failure.
    skips_left: u32,
    skips: u32,
}

impl Lz4Choice {
    pub fn start_batch(&mut self, len: usize) {
        self.is_batch_large = len >= LARGE_BATCH;
    }

    pub fn syncing(&mut self, len: u64) {
        self.sync_len = len;
    }

    pub fn synced_in(&mut self, time: Duration) {
        let is_slow = time.as_nanos() > SLOW_NS_PER_BYTE * u128::from(self.sync_len);
        self.is_disk_slow = is_slow && self.is_batch_large;
    }

    pub fn should_try(&mut self, is_disk_behind: bool) -> bool {
        if !(is_disk_behind || self.is_disk_slow && self.is_batch_large) {
            return false;
        }
        let is_skipped = self.skips_left > 0;
        self.skips_left -= u32::from(is_skipped);
        !is_skipped
    }

    pub fn tried(&mut self, footprint: Footprint) {
        self.skips = match footprint.len < footprint.plain_len {
            true => 0,
            false => (2 * self.skips + 1).min(MAX_SKIPS - 1),
        };
        self.skips_left = self.skips;
    }
}
