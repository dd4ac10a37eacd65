//! The active segment's file: whole sectors for direct I/O, zeros ahead, and the system's cache.

use super::chunk::{Chunk, HUGE_PAGE};
use crate::log::disk::PAGE;
use crate::log::error::Result;
use crate::log::files::Handle;

/// A stream is synced in such steps. Otherwise a disk with a large cache would seem fast until the
/// segment ends, and then hold everything up while it empties that.
const SYNC_STEP: u64 = 4 * 1024 * 1024;

pub struct ActiveFile {
    file: Handle,
    /// The same file, opened for direct I/O, and the size of its disk's sectors.
    direct: Option<(Handle, u64)>,
    written: u64,
    /// The file's length, zeros included.
    allocated: u64,
    synced: u64,
    uncached: u64,
}

impl ActiveFile {
    /// Takes a file whose `len` bytes are synced.
    pub fn new(file: Handle, len: u64) -> Self {
        Self {
            file,
            direct: None,
            written: len,
            allocated: len,
            synced: len,
            uncached: 0,
        }
    }

    pub fn bypass_cache(&mut self) {
        self.direct = self.file.open_direct();
    }

    /// Writes what the file lacks of a padded chunk. After a failure, it may be written again.
    pub fn write(&mut self, chunk: &Chunk, is_streaming: bool) -> Result<()> {
        let end = chunk.range().end;
        let (file, unit) = match &self.direct {
            None => (&self.file, 1),
            // Part of a page costs the file system extra work, which only a small overwrite repays.
            Some((direct, sector)) if end - self.written < PAGE && end <= self.allocated => {
                (direct, *sector)
            }
            Some((direct, _)) => (direct, PAGE),
        };
        let range = self.written / unit * unit..end.next_multiple_of(unit);
        file.write(range.start, chunk.get(range.clone()))?;
        (self.written, self.allocated) = (end, self.allocated.max(range.end));

        if is_streaming && self.unsynced_len() >= SYNC_STEP {
            self.sync()?;
        }
        // A stream would soon push everything else out of the system's cache, and new pages cost more
        // than the rest of the writing. The last step is left for readers.
        let old = (self.synced / SYNC_STEP).saturating_sub(1) * SYNC_STEP;
        if is_streaming && self.direct.is_none() && old > self.uncached {
            self.uncache_below(old);
        }
        Ok(())
    }

    /// Takes a finished segment out of the system's cache, if it was a stream, or if readers may
    /// have cached pages before direct I/O had filled them.
    pub fn finish(&mut self, is_streaming: bool) {
        if is_streaming || self.direct.is_some() {
            self.uncache_below(self.written);
        }
    }

    fn uncache_below(&mut self, end: u64) {
        let start = std::mem::replace(&mut self.uncached, end);
        self.file.uncache(start..end);
    }

    /// Whether the zeros that were laid ahead are used up.
    pub fn needs_zeros(&self) -> bool {
        self.allocated <= self.written.next_multiple_of(PAGE)
    }

    /// Extends the file with `len` zeros and then to the end of the page, if the disk has room.
    pub fn lay_zeros(&mut self, len: u64) -> Result<()> {
        let start = self.written.next_multiple_of(PAGE);
        let end = (self.written + len).next_multiple_of(PAGE);
        if end == start {
            return Ok(());
        }
        let (file, piece) = match &self.direct {
            Some((direct, _)) => (direct, end - start),
            // The system may cache each write as one large page, which a commit would then dirty whole.
            None => (
                &self.file,
                self.unsynced_len().next_power_of_two().max(PAGE),
            ),
        };
        // A new chunk is all zeros, and takes no memory while it is only read.
        let zeros = Chunk::new(HUGE_PAGE.max(piece as usize));
        for position in (start..end).step_by(piece as usize) {
            match file.write(position, zeros.get(0..piece.min(end - position))) {
                Err(error) if error.is_full() => return self.cut(),
                written => written?,
            }
        }
        self.allocated = end;
        Ok(())
    }

    fn unsynced_len(&self) -> u64 {
        self.written - self.synced
    }

    pub fn sync(&mut self) -> Result<()> {
        self.file.sync()?;
        self.synced = self.written;
        Ok(())
    }

    /// Cuts off the zeros.
    pub fn cut(&mut self) -> Result<()> {
        self.file.set_len(self.written)?;
        self.allocated = self.written;
        Ok(())
    }
}
