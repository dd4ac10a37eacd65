//! Knowing early that the disk is filling up, and keeping some room for when it has.

use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;

use super::error::Result;
use super::files::Files;
use super::format::FileName;
use super::{MIB, Options};

/// Writes are refused with this much free, or an eighth of a small disk: enough for what was
/// already accepted, and for acknowledgements, deletions and checkpoints to go on.
const MARGIN: u64 = 64 * 1024 * 1024;

/// History is trimmed early when the headroom falls below this, or a quarter of a small limit.
const LOW_HEADROOM: u64 = 128 * MIB;
/// The most bytes that may wait for the writer before publishers are paused.
const MAX_UNSEALED: u64 = 8 * MIB;
/// On a small disk the reserve shrinks with the margin, down to this.
const MIN_RESERVE: u64 = 64 * 1024;

/// Which new writes should be accepted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Space {
    #[default]
    Enough,
    /// Old history is about to make room, and writes should wait for that.
    Reclaiming,
    /// Space is short even after trimming history, so whoever holds the most should get no more.
    Tight,
    /// The disk is nearly full, or `storage.max_size` is reached.
    Full,
}

/// Tracks free space. Another program can take it at any moment, so a file holds some in reserve.
pub(super) struct DiskSpace {
    files: Files,
    reserve_len: u64,
    has_reserve: Mutex<bool>,
    /// The free bytes above the margin when the disk was last measured, or 0 if it has run out since.
    headroom: AtomicU64,
    /// The lesser of `max_size` and the size of the disk when it was last measured.
    limit: AtomicU64,
    max_size: u64,
    /// The size of a segment, which is small beside every limit since it is freed whole.
    pub segment_size: u64,
}

impl DiskSpace {
    pub fn new(files: Files, options: &Options) -> Self {
        // Some network file systems give no size at all.
        let disk = files
            .capacity()
            .ok()
            .map(|disk| disk.total)
            .filter(|&total| total > 0);
        let (disk, max_size) = (
            disk.unwrap_or(u64::MAX),
            options.max_size.unwrap_or(u64::MAX),
        );
        let tightest = options.history_max_size.min(max_size).min(disk / 2);
        let segment_size = (tightest / 8).clamp(1024, 32 * MIB);
        Self {
            files,
            reserve_len: (segment_size / 4).min(4 * MIB),
            has_reserve: Mutex::new(false),
            headroom: AtomicU64::new(0),
            limit: AtomicU64::new(disk.min(max_size)),
            max_size,
            segment_size,
        }
    }

    /// The headroom below which history is trimmed early.
    pub fn low(&self) -> u64 {
        (self.limit.load(Ordering::Relaxed) / 4).min(LOW_HEADROOM)
    }

    /// The headroom below which the largest holder of messages is refused more.
    pub fn tight(&self) -> u64 {
        self.low() / 2
    }

    /// The fewest bytes that are worth a checkpoint, or making writes wait.
    pub fn worth_freeing(&self) -> u64 {
        self.tight() / 4
    }

    /// The largest batch. Two of this size cannot take the folder from enough space to none.
    pub fn max_unsealed(&self) -> usize {
        (self.tight() / 4).min(MAX_UNSEALED) as usize
    }

    pub fn headroom(&self) -> u64 {
        self.headroom.load(Ordering::Relaxed)
    }

    /// Whether the disk was short of room when last measured, or has run out since.
    pub fn is_short(&self) -> bool {
        self.headroom() == 0
    }

    /// Measures the disk, and takes the reserve back if it can.
    pub fn measure(&self) {
        let headroom = self.find_headroom().unwrap_or_else(|error| {
            // A failed measurement is no reason to refuse writes: a real fault will fail a write.
            tracing::debug!("{error}");
            if error.is_full() { 0 } else { u64::MAX }
        });
        self.headroom.store(headroom, Ordering::Relaxed);
    }

    /// Whether the disk has this much free, as far as is known.
    pub fn fits(&self, bytes: u64) -> bool {
        self.files.capacity().map_or(true, |disk| disk.has(bytes))
    }

    fn find_headroom(&self) -> Result<u64> {
        let mut has_reserve = self.has_reserve.lock();
        let mut disk = self.files.capacity()?;
        if disk.total > 0 {
            self.limit
                .store(disk.total.min(self.max_size), Ordering::Relaxed);
        }
        let margin = MARGIN.min(disk.total / 8);
        let reserve_len = self.reserve_len.min(margin.max(MIN_RESERVE));
        if !*has_reserve && disk.has(margin + reserve_len) {
            let reserve = self.files.create(FileName::Reserve)?;
            if let Err(error) = reserve.allocate(reserve_len) {
                self.files.remove(&FileName::Reserve)?;
                return Err(error);
            }
            *has_reserve = true;
            disk = self.files.capacity()?;
        }
        Ok(match (*has_reserve, disk.total) {
            (false, _) => 0,
            (true, 0) => u64::MAX,
            (true, _) => disk.free.saturating_sub(margin),
        })
    }

    /// Runs `write`, and if the disk is full, gives up the reserve and runs it again.
    pub fn with_reserve<T>(&self, mut write: impl FnMut() -> Result<T>) -> Result<T> {
        match write() {
            Err(error) if error.is_full() => {
                let mut has_reserve = self.has_reserve.lock();
                *has_reserve = false;
                self.headroom.store(0, Ordering::Relaxed);
                self.files.remove(&FileName::Reserve)?;
                drop(has_reserve);
                write()
            }
            result => result,
        }
    }
}
