//! The memory in which the active segment's bytes wait for the disk.

use std::ops::Range;

use memmap2::MmapMut;

use crate::log::disk::PAGE;

/// The size of a huge page on the common processors.
pub const HUGE_PAGE: usize = 2 * 1024 * 1024;

/// Consecutive bytes of a file from the start of a page, in memory that is aligned for direct I/O.
pub struct Chunk {
    memory: MmapMut,
    start: u64,
    len: usize,
}

impl Chunk {
    /// `capacity` is a number of whole pages, in bytes.
    pub fn new(capacity: usize) -> Self {
        let memory = MmapMut::map_anon(capacity).expect("there is memory for a buffer");
        // The disk then gets one piece of memory and not hundreds, which was measured to double a
        // virtual disk's speed.
        #[cfg(target_os = "linux")]
        if capacity >= HUGE_PAGE {
            let _only_advice = memory.advise(memmap2::Advice::HugePage);
        }
        Self {
            memory,
            start: 0,
            len: 0,
        }
    }

    /// Starts again at the page that holds `position`. `head` is that page's bytes before it.
    pub fn restart(&mut self, position: u64, head: &[u8]) {
        (self.start, self.len) = (position - head.len() as u64, 0);
        debug_assert!(self.start.is_multiple_of(PAGE));
        self.push(head);
    }

    pub fn capacity(&self) -> usize {
        self.memory.len()
    }

    pub fn room(&self) -> usize {
        self.capacity() - self.len
    }

    pub fn range(&self) -> Range<u64> {
        self.start..self.start + self.len as u64
    }

    /// Adds as many of the bytes as fit, and returns how many.
    pub fn push(&mut self, bytes: &[u8]) -> usize {
        let len = bytes.len().min(self.room());
        self.memory[self.len..][..len].copy_from_slice(&bytes[..len]);
        self.len += len;
        len
    }

    /// Fills the rest of the last page with zeros, so that no earlier contents are written with it.
    pub fn pad(&mut self) {
        self.memory[self.len..self.len.next_multiple_of(PAGE as usize)].fill(0);
    }

    /// The bytes at these positions of the file, which may reach into the padding.
    pub fn get(&self, range: Range<u64>) -> &[u8] {
        &self.memory[(range.start - self.start) as usize..(range.end - self.start) as usize]
    }
}
