//! The spool: bytes of the active segment that have yet to be written to its file.
//!
//! The writer adds records at one end, and whoever needs them in the file writes from the other. That
//! is the writer itself for a small commit, and a [`Flusher`] for a stream, so that the disk works
//! while the next records are prepared. Readers are given from memory what the file lacks.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, SyncSender};

use parking_lot::{Mutex, MutexGuard};

use super::chunk::{Chunk, HUGE_PAGE};
use super::file::ActiveFile;
use crate::log::disk::PAGE;
use crate::log::error::{Error, Result};
use crate::log::files::{Handle, Unwritten};

/// A quiet log needs only one chunk of this size. Once that overflows, it takes large ones.
const SMALL_CHUNK: usize = 64 * 1024;

/// The writer is held up while this many large chunks wait, beside the one that is being written.
const MAX_WAITING: u64 = 3;

pub struct Spool {
    queue: Mutex<ChunkQueue>,
    /// This is held while a chunk is written, and is taken before `queue`.
    file: Mutex<ActiveFile>,
    large_chunk: usize,
}

#[derive(Default)]
struct ChunkQueue {
    /// The file has all bytes before this range, and the chunks have all in it.
    unwritten: Range<u64>,
    writing: Option<Arc<Chunk>>,
    waiting: VecDeque<Chunk>,
    /// The bytes of the last page, which is not full. Direct I/O writes them again with the next ones.
    last_page: Vec<u8>,
    spare: Vec<Chunk>,
    /// The capacity of a new chunk.
    capacity: usize,
    is_streaming: bool,
}

impl ChunkQueue {
    fn waiting_len(&self) -> u64 {
        let writing = self.writing.as_ref().map(|it| it.range().end);
        self.unwritten.end - writing.unwrap_or(self.unwritten.start)
    }

    fn start_chunk(&mut self) {
        let mut chunk = (self.spare.pop()).unwrap_or_else(|| Chunk::new(self.capacity));
        chunk.restart(self.unwritten.end, &self.last_page);
        self.waiting.push_back(chunk);
    }

    /// Adds as many of the bytes as the last chunk has room for, and returns how many.
    fn push(&mut self, bytes: &[u8]) -> usize {
        let len = self.waiting.back_mut().map_or(0, |it| it.push(bytes));
        self.unwritten.end += len as u64;
        let in_last_page = (self.unwritten.end % PAGE) as usize;
        if len >= in_last_page {
            self.last_page.clear();
        }
        (self.last_page).extend_from_slice(&bytes[len.saturating_sub(in_last_page)..len]);
        len
    }

    fn set_capacity(&mut self, capacity: usize) {
        if std::mem::replace(&mut self.capacity, capacity) != capacity {
            self.spare.clear();
        }
    }
}

impl Spool {
    /// Takes a segment's file, which holds only its header.
    pub fn new(file: Handle, header: Vec<u8>, segment_size: u64) -> Self {
        let len = header.len() as u64;
        let large_chunk = (segment_size / 4).next_multiple_of(PAGE) as usize;
        let large_chunk = large_chunk.min(HUGE_PAGE);
        Self {
            queue: Mutex::new(ChunkQueue {
                unwritten: len..len,
                last_page: header,
                capacity: large_chunk.min(SMALL_CHUNK),
                ..ChunkQueue::default()
            }),
            file: Mutex::new(ActiveFile::new(file, len)),
            large_chunk,
        }
    }

    /// Takes over the memory of the segment before.
    pub fn succeed(&self, previous: &Self) {
        let (mut queue, mut previous) = (self.queue.lock(), previous.queue.lock());
        queue.spare = std::mem::take(&mut previous.spare);
        (queue.capacity, queue.is_streaming) = (previous.capacity, previous.is_streaming);
    }

    /// Gives back the large chunks, for a log that has gone quiet.
    pub fn shrink(&self) {
        (self.queue.lock()).set_capacity(self.large_chunk.min(SMALL_CHUNK));
    }

    pub fn set_streaming(&self, is_streaming: bool) {
        self.queue.lock().is_streaming = is_streaming;
    }

    /// Waits until more may be added, and returns how far behind the disk then is.
    pub fn make_room(&self) -> Result<Lag> {
        let chunk = self.large_chunk as u64;
        let waiting_len = || self.queue.lock().waiting_len();
        loop {
            match waiting_len() {
                len if len < chunk / 2 => return Ok(Lag::None),
                len if len < chunk => return Ok(Lag::Some),
                len if len < MAX_WAITING * chunk => return Ok(Lag::Much),
                _ => drop(self.write_next(&mut self.file.lock())?),
            }
        }
    }

    /// Adds a record. It is split between chunks only if it is larger than one, so that killing the
    /// process between two writes seldom tears it.
    pub fn append(&self, mut bytes: &[u8]) {
        let mut queue = self.queue.lock();
        while !bytes.is_empty() {
            match queue.waiting.back().map(Chunk::room) {
                Some(room) if room >= bytes.len() => {}
                None if queue.last_page.len() + bytes.len() <= queue.capacity => {
                    queue.start_chunk();
                }
                _ => {
                    queue.set_capacity(self.large_chunk);
                    queue.start_chunk();
                }
            }
            bytes = &bytes[queue.push(bytes)..];
        }
    }

    /// Writes all that was added, and returns the file. If the disk is full, a later call goes on.
    pub fn flush(&self) -> Result<MutexGuard<'_, ActiveFile>> {
        let mut file = self.file.lock();
        while self.write_next(&mut file)? {}
        Ok(file)
    }

    /// The file as far as it is written.
    pub fn file(&self) -> MutexGuard<'_, ActiveFile> {
        self.file.lock()
    }

    /// Writes the oldest chunk, and returns whether there was one.
    fn write_next(&self, file: &mut ActiveFile) -> Result<bool> {
        let mut queue = self.queue.lock();
        let Some(mut chunk) = queue.waiting.pop_front() else {
            return Ok(false);
        };
        chunk.pad();
        let (chunk, is_streaming) = (Arc::new(chunk), queue.is_streaming);
        queue.writing = Some(chunk.clone());
        let written = MutexGuard::unlocked(&mut queue, || file.write(&chunk, is_streaming));
        queue.writing = None;
        let chunk = Arc::into_inner(chunk).expect("readers use it only under the lock");
        if let Err(error) = written {
            queue.waiting.push_front(chunk);
            return Err(error);
        }
        queue.unwritten.start = chunk.range().end;
        if chunk.capacity() == queue.capacity && queue.spare.len() as u64 <= MAX_WAITING {
            queue.spare.push(chunk);
        }
        Ok(true)
    }
}

/// How much waits for the disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Lag {
    None,
    /// It is enough for an efficient write.
    Some,
    /// The disk has work for some time to come, so it is the limit.
    Much,
}

impl Unwritten for Spool {
    fn copy(&self, position: u64, buffer: &mut [u8]) -> Option<Range<usize>> {
        let queue = self.queue.lock();
        let wanted = position..position + buffer.len() as u64;
        let within = |range: Range<u64>| {
            let (start, end) = (range.start.max(wanted.start), range.end.min(wanted.end));
            (start < end).then_some(start..end)
        };
        let in_buffer =
            |it: &Range<u64>| (it.start - position) as usize..(it.end - position) as usize;
        let unwritten = within(queue.unwritten.clone())?;
        for chunk in queue.writing.as_deref().into_iter().chain(&queue.waiting) {
            if let Some(range) = within(chunk.range()) {
                buffer[in_buffer(&range)].copy_from_slice(chunk.get(range));
            }
        }
        Some(in_buffer(&unwritten))
    }
}

/// Writes a spool's bytes while the writer does other things. It needs a thread of its own.
pub struct Flusher {
    calls: Receiver<Arc<Spool>>,
}

impl Flusher {
    /// Also returns the means to call it to a spool.
    pub(super) fn new() -> (Self, SyncSender<Arc<Spool>>) {
        let (caller, calls) = mpsc::sync_channel(1);
        (Self { calls }, caller)
    }

    /// Works until the writer is dropped. `fail` is told of a failure before the writer can notice
    /// it. A full disk is left for the writer to find.
    pub fn run(self, fail: impl Fn(Error)) {
        for spool in self.calls {
            loop {
                let mut file = spool.file.lock();
                match spool.write_next(&mut file) {
                    Ok(true) => MutexGuard::unlock_fair(file),
                    // The writer has failed first, and it has the cause.
                    Err(Error::Stopped(_)) => break,
                    Err(error) if !error.is_full() => return fail(error),
                    Ok(false) | Err(_) => break,
                }
            }
        }
    }

    /// Writes one chunk, if it has been called.
    #[cfg(test)]
    pub fn step(&self) -> Result<()> {
        let Ok(spool) = self.calls.try_recv() else {
            return Ok(());
        };
        match spool.write_next(&mut spool.file.lock()) {
            Err(error) if !error.is_full() => Err(error),
            _ => Ok(()),
        }
    }
}
