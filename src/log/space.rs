//! Knowing early that the disk is filling up, and keeping some room for when it has.

use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;

use super::error::Result;
use super::files::Files;
use super::format::Name;

/// Writes are refused with this much free, or an eighth of a small disk: enough for what was
/// already accepted, and for acknowledgements, deletions and checkpoints to go on.
const MARGIN: u64 = 64 * 1024 * 1024;

/// On a small disk the reserve shrinks with the margin, down to this.
const MIN_RESERVE: u64 = 64 * 1024;

/// Whether new writes should be accepted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Space {
    Enough,
    /// The disk is nearly full, or `storage.max_size` is reached.
    Full,
}

/// Another program can take the margin at any moment, so some room is also held as a file.
pub(super) struct Room {
    files: Files,
    reserve_len: u64,
    has_reserve: Mutex<bool>,
    is_short: AtomicBool,
}

impl Room {
    pub fn new(files: Files, reserve_len: u64) -> Self {
        Self {
            files,
            reserve_len,
            has_reserve: Mutex::new(false),
            is_short: AtomicBool::new(true),
        }
    }

    /// Whether the disk was short of room when last measured, or has run out since.
    pub fn is_short(&self) -> bool {
        self.is_short.load(Ordering::Relaxed)
    }

    /// Measures the disk, and takes the reserve back if it can.
    pub fn measure(&self) {
        let has_room = self.has_room().unwrap_or_else(|error| {
            // Not knowing is no reason to refuse writes: a real fault will fail one of them.
            tracing::debug!("{error}");
            !error.is_full()
        });
        self.is_short.store(!has_room, Ordering::Relaxed);
    }

    /// Whether the disk has this much free, as far as is known.
    pub fn fits(&self, bytes: u64) -> bool {
        self.files.capacity().map_or(true, |disk| disk.has(bytes))
    }

    fn has_room(&self) -> Result<bool> {
        let mut has_reserve = self.has_reserve.lock();
        let disk = self.files.capacity()?;
        let margin = MARGIN.min(disk.total / 8);
        let reserve_len = self.reserve_len.min(margin.max(MIN_RESERVE));
        if !*has_reserve && disk.has(margin + reserve_len) {
            let reserve = self.files.create(Name::Reserve)?;
            if let Err(error) = reserve.allocate(reserve_len) {
                self.files.remove(&Name::Reserve)?;
                return Err(error);
            }
            *has_reserve = true;
        }
        Ok(*has_reserve && disk.has(margin))
    }

    /// Runs `write`, and if the disk is full, gives up the reserve and runs it again.
    pub fn with_reserve<T>(&self, mut write: impl FnMut() -> Result<T>) -> Result<T> {
        match write() {
            Err(error) if error.is_full() => {
                let mut has_reserve = self.has_reserve.lock();
                *has_reserve = false;
                self.is_short.store(true, Ordering::Relaxed);
                self.files.remove(&Name::Reserve)?;
                drop(has_reserve);
                write()
            }
            result => result,
        }
    }
}
