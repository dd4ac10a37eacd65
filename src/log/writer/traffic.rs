//! How much the log has lately taken, and what follows for its buffers and its file.

use crate::log::space::DiskSpace;

/// A log that takes this much between two ticks is streaming.
const STREAMING_BYTES: u64 = 8 * 1024 * 1024;
/// A log that takes less than this between two ticks gives back the memory of its buffers.
const QUIET_BYTES: u64 = 64 * 1024;

/// A sync after an overwrite is much cheaper than after an append, which also commits the file's
/// length. So a small commit that extends the file lays zeros ahead for the next ones. For large
/// ones, writing everything twice would cost more.
struct ZeroFill {
    largest_commit: u64,
    fewest_zeros: u64,
}

/// With more syncs than this between two ticks, somebody waits for them and their speed counts.
/// With fewer, what counts is the wear of the disk.
const FREQUENT_SYNCS: u64 = 16;
const FILL_FOR_SPEED: ZeroFill = ZeroFill {
    largest_commit: 64 * 1024,
    fewest_zeros: 256 * 1024,
};
const FILL_FOR_WEAR: ZeroFill = ZeroFill {
    largest_commit: 8 * 1024,
    fewest_zeros: 16 * 1024,
};
const COMMITS_AHEAD: u64 = 32;
const MAX_ZEROS: u64 = 1024 * 1024;
/// With less than this free, few zeros are written ahead, so that they do not fill the disk.
const AMPLE_ROOM: u64 = 256 * 1024 * 1024;

#[derive(Clone, Copy, Default)]
struct TrafficTally {
    bytes: u64,
    syncs: u64,
}

/// What was done since the last tick, and in the interval before it.
#[derive(Default)]
pub struct Traffic {
    current: TrafficTally,
    previous: TrafficTally,
}

impl Traffic {
    pub fn add_bytes(&mut self, len: u64) {
        self.current.bytes += len;
    }

    pub fn add_sync(&mut self) {
        self.current.syncs += 1;
    }

    pub fn tick(&mut self) {
        self.previous = std::mem::take(&mut self.current);
    }

    pub fn is_quiet(&self) -> bool {
        self.current.bytes < QUIET_BYTES
    }

    pub fn is_streaming(&self) -> bool {
        self.current.bytes.max(self.previous.bytes) >= STREAMING_BYTES
    }

    /// How many zeros to lay after a commit of this length, if any.
    pub fn zeros_after(&self, len: u64, disk_space: &DiskSpace) -> Option<u64> {
        let Self { current, previous } = self;
        let fill = match current.syncs.max(previous.syncs) > FREQUENT_SYNCS {
            true => FILL_FOR_SPEED,
            false => FILL_FOR_WEAR,
        };
        // One small commit among large ones says little about the next.
        let average = (current.bytes + previous.bytes) / (current.syncs + previous.syncs + 1);
        let len = len.max(average);
        (len < fill.largest_commit && !disk_space.is_short()).then(|| {
            let most = match disk_space.fits(AMPLE_ROOM) {
                true => MAX_ZEROS,
                false => fill.fewest_zeros,
            };
            let zeros = (len * COMMITS_AHEAD).clamp(fill.fewest_zeros, most);
            zeros.min(disk_space.segment_size / 16)
        })
    }
}
