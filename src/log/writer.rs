//! Appends batches to the active segment, and starts the next one.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::catalog::{Segment, SharedLog};
use super::entry::{Note, Record};
use super::error::Result;
use super::files::Files;
use super::format::{FileName, HEADER_LEN};
use super::frame::FrameKey;
use super::journal::Batch;
use super::restore;
use super::segment::{SegmentContents, SegmentHeader, SegmentOrigin, Summary};
use super::space::Space;
use super::{DiskPosition, Offset};

/// A larger batch takes several writes, so that the copy stays in the processor's cache.
const WRITE_BYTES: usize = 512 * 1024;

/// A sync after an overwrite is much cheaper than after an append, which also commits the file's
/// length. So a small write that extends the file lays zeros ahead for the next ones. For large
/// writes, writing everything twice would cost more.
const SMALL_WRITE: usize = 128 * 1024;
const WRITES_AHEAD: u64 = 32;
const MIN_ZEROS: u64 = 256 * 1024;
const MAX_ZEROS: u64 = 1024 * 1024;
/// With less than this free, few zeros are written ahead, so that they do not fill the disk.
const AMPLE_ROOM: u64 = 256 * 1024 * 1024;

/// A log that takes this much between two ticks is streaming. It would soon push everything else out
/// of the system's cache, and new pages cost more than the rest of the writing, so it gives back its
/// own as they are synced. That is done in steps, and leaves the last step for readers.
const STREAMING_BYTES: u64 = 8 * 1024 * 1024;
const UNCACHE_STEP: u64 = 4 * 1024 * 1024;

/// A segment also ends with a block for each of these bytes, to bound the index of tiny messages.
const BYTES_PER_BLOCK: u64 = 8 * 1024;

/// On a full disk, a segment is not ended early for less than this.
const WORTH_FREEING: u64 = 256 * 1024;

/// Writes wait for history to make room for at most this many ticks without progress.
const RECLAIMING_TICKS: u8 = 5;
/// The disk is measured again after this much is written.
const MEASURE_EVERY: u64 = 1024 * 1024;

/// The log's appending end. After an error that is not [`is_full`](super::Error::is_full), every
/// call fails.
pub struct Writer {
    shared: Arc<SharedLog>,
    active: Active,
    buffer: Vec<u8>,
    unmeasured_bytes: u64,
    /// The bytes written since the last tick, and in the interval before it.
    recent_bytes: [u64; 2],
    /// The offset that writes wait to see reclaimed, and how many ticks they have waited.
    reclaiming: Option<(Offset, u8)>,
    /// Whether the folder is still marked as a copy.
    is_copy: bool,
}

struct Active {
    segment: Arc<Segment>,
    key: FrameKey,
    summary: Summary,
    /// The file's length, zeros included.
    allocated: u64,
    synced: u64,
    uncached: u64,
    /// Whether a later record says that the last command was synced.
    is_sync_recorded: bool,
    /// The time of the segment's first message.
    since: Option<u64>,
}

impl Active {
    fn new(segment: Arc<Segment>, salt: u64) -> Self {
        Self {
            key: FrameKey::new(salt, segment.file.name()),
            summary: segment.summary(),
            segment,
            allocated: HEADER_LEN,
            synced: HEADER_LEN,
            uncached: 0,
            is_sync_recorded: true,
            since: None,
        }
    }
}

/// Durably creates an empty segment.
pub(super) fn start_segment(
    files: &Files,
    salt: u64,
    summary: Summary,
    previous_len: u64,
) -> Result<Arc<Segment>> {
    let header = SegmentHeader {
        number: summary.number,
        first: summary.first,
        origin: SegmentOrigin::Appended { previous_len },
    };
    let file = files.publish(FileName::Segment(summary.number), &header.encode(salt))?;
    files.sync()?;
    Ok(Segment::new(file, SegmentContents::new(salt, summary)))
}

impl Writer {
    pub(super) fn new(shared: Arc<SharedLog>, active: Arc<Segment>, is_copy: bool) -> Self {
        Self {
            active: Active::new(active, shared.salt),
            shared,
            buffer: Vec::new(),
            unmeasured_bytes: 0,
            recent_bytes: [0; 2],
            reclaiming: None,
            is_copy,
        }
    }

    /// Puts a batch in the files, where it outlives the process and readers see it. If the disk is
    /// full, the same batch must be the next one tried.
    pub fn write(&mut self, batch: &mut Batch) -> Result<()> {
        let shared = self.shared.clone();
        shared.disk_space.with_reserve(|| self.write_rest(batch))
    }

    fn write_rest(&mut self, batch: &mut Batch) -> Result<()> {
        while batch.records_written < batch.records.len() {
            if self.is_segment_full() {
                self.roll()?;
            }
            let mut marks = batch.marks.iter();
            let mark = marks.find(|(records, _)| *records > batch.records_written);
            let until = mark.map_or(batch.records.len(), |(records, _)| *records);
            let before = self.active.summary;
            let records = &batch.records[batch.records_written..until];
            batch.records_written += self.append(records)?;

            let after = self.active.summary;
            if after.messages > 0 {
                self.active.since.get_or_insert(records[0].time);
            }
            self.active.is_sync_recorded = false;
            let len = after.len - before.len;
            self.unmeasured_bytes += len;
            self.recent_bytes[0] += len;
            self.shared.written.fetch_add(len, Ordering::Relaxed);
            if let Some((_, mark)) = mark.filter(|_| batch.records_written == until) {
                let position = DiskPosition {
                    segment: after.number,
                    byte: after.len,
                };
                mark.get_or_init(|| (position, self.shared.written.load(Ordering::Relaxed)));
            }
        }
        if self.is_streaming() && self.active.summary.len - self.active.synced >= UNCACHE_STEP {
            self.sync()?;
        }
        Ok(())
    }

    fn is_streaming(&self) -> bool {
        self.recent_bytes
            .iter()
            .any(|&bytes| bytes >= STREAMING_BYTES)
    }

    fn uncache_below(&mut self, end: u64) {
        if self.is_streaming() {
            let start = std::mem::replace(&mut self.active.uncached, end);
            self.active.segment.file.uncache(start..end);
        }
    }

    /// Writes and indexes the first of `records`, at least one, and returns how many.
    fn append(&mut self, records: &[Record<impl AsRef<[u8]>>]) -> Result<usize> {
        let (active, buffer) = (&mut self.active, &mut self.buffer);
        let segment_size = self.shared.disk_space.segment_size;
        let position = active.summary.len;
        let disk_space = (segment_size.saturating_sub(position) as usize).clamp(1, WRITE_BYTES);
        buffer.clear();
        let mut count = 0;
        while count < records.len() && buffer.len() < disk_space {
            let record = records[count].borrowed();
            active.key.frame(record, active.synced, position, buffer);
            count += 1;
        }
        if position + buffer.len() as u64 > active.allocated
            && buffer.len() < SMALL_WRITE
            && !self.shared.disk_space.is_short()
        {
            let wanted = (buffer.len() as u64 * WRITES_AHEAD).max(MIN_ZEROS);
            let most = if self.shared.disk_space.fits(AMPLE_ROOM) {
                MAX_ZEROS
            } else {
                MIN_ZEROS
            };
            let zeros = wanted.min(most).min(segment_size / 16);
            buffer.resize(buffer.len() + zeros as usize, 0);
        }

        let file = &active.segment.file;
        if let Err(error) = file.write(position, buffer) {
            if error.is_full() {
                // Whatever did get written must not be found after other records.
                file.set_len(position)?;
                active.allocated = position;
            }
            return Err(error);
        }
        active.allocated = active.allocated.max(position + buffer.len() as u64);
        if buffer.capacity() > 8 * WRITE_BYTES {
            *buffer = Vec::new();
        }

        let mut contents = active.segment.contents.write();
        for record in &records[..count] {
            let added = contents.add(record.borrowed());
            added.expect("the journal encoded this record");
        }
        active.summary = contents.summary;
        Ok(count)
    }

    /// Makes all that was written outlive a power cut.
    pub fn sync(&mut self) -> Result<()> {
        self.shared.files.check()?;
        if self.active.synced < self.active.summary.len {
            self.active.segment.file.sync()?;
            self.active.synced = self.active.summary.len;
            // After a restore, the first commit holds the jump of the other counters.
            if std::mem::take(&mut self.is_copy) {
                self.shared.files.remove(&FileName::Backup)?;
                self.shared.files.sync()?;
            }
        }
        let end = (self.active.synced / UNCACHE_STEP).saturating_sub(1) * UNCACHE_STEP;
        if end > self.active.uncached {
            self.uncache_below(end);
        }
        Ok(())
    }

    /// Makes a lone broker's next start treat the folder as a copy made at this time, or earlier.
    pub fn mark_as_copy(&self, wall_ms: u64) -> Result<()> {
        let SharedLog { files, salt, .. } = &*self.shared;
        let copied_at = restore::copied_at(files)?.map_or(wall_ms, |it| it.min(wall_ms));
        restore::mark_as_copy(files, *salt, copied_at)
    }

    /// Which new writes should be accepted. It is cheap enough to ask after every batch.
    pub fn space(&mut self) -> Space {
        let SharedLog {
            disk_space,
            reclaimed_until,
            ..
        } = &*self.shared;
        if disk_space.headroom() < disk_space.low() || self.unmeasured_bytes >= MEASURE_EVERY {
            self.unmeasured_bytes = 0;
            disk_space.measure();
        }
        let waited = self.reclaiming.take();
        let headroom = self.shared.headroom();
        if headroom >= disk_space.tight() {
            return Space::Enough;
        }
        let start_offset = reclaimed_until.load(Ordering::Relaxed);
        if self.shared.history_size(start_offset) >= disk_space.worth_freeing() {
            let (_, ticks) = *self.reclaiming.insert(
                waited
                    .filter(|it| it.0 == start_offset)
                    .unwrap_or((start_offset, 0)),
            );
            if ticks < RECLAIMING_TICKS {
                return Space::Reclaiming;
            }
        }
        if headroom > 0 {
            Space::Tight
        } else {
            Space::Full
        }
    }

    /// Ends the active segment if writes wait for its history, since only a finished one is trimmed.
    pub fn yield_history(&mut self) -> Result<()> {
        let is_awaited = self.reclaiming.is_some_and(|(start_offset, _)| {
            self.shared.history_size(start_offset) == self.active.summary.history_size(start_offset)
        });
        match is_awaited && self.active.summary.history_bytes > 0 {
            true => unless_full(self.roll()),
            false => Ok(()),
        }
    }

    /// Does what is due when little is written. Call it about once a second.
    pub fn tick(&mut self, now: u64) -> Result<()> {
        self.shared.now.store(now, Ordering::Relaxed);
        if let Some((_, ticks)) = &mut self.reclaiming {
            *ticks = ticks.saturating_add(1);
        }
        self.shared.disk_space.measure();
        self.recent_bytes = [0, self.recent_bytes[0]];
        let age = |since| now.saturating_sub(since);
        let max_age = self.shared.options.max_age_ms() / 8;
        let is_old = self.active.since.is_some_and(|it| age(it) > max_age);
        // Only a finished segment can be given back, and a full disk would never finish this one.
        let could_free_room = self.active.summary.len >= WORTH_FREEING;
        let done = if is_old || could_free_room && self.shared.is_tight() {
            self.roll()
        } else if !self.active.is_sync_recorded && self.active.synced == self.active.summary.len {
            // Without a record after it, damage to the last commit would pass for a torn write.
            let written = self.append_note(None);
            self.active.is_sync_recorded = written.is_ok();
            written
        } else {
            Ok(())
        };
        unless_full(done)
    }

    /// Syncs, and notes the clean stop, so that offsets go on without a gap. Every batch must have
    /// been written, or else the writer is to be dropped instead.
    pub fn close(mut self) -> Result<()> {
        self.sync()?;
        let shared = self.shared.clone();
        (shared.disk_space).with_reserve(|| self.append_note(Some(Note::Closed)))?;
        self.trim()?;
        let contents = self.active.segment.contents.read();
        contents.store_index(&shared.files)?;
        shared.files.sync()
    }

    fn append_note(&mut self, note: Option<Note>) -> Result<()> {
        let mut record = Record {
            first: self.active.summary.end,
            time: self.active.summary.time,
            body: Vec::new(),
        };
        if let Some(note) = note {
            note.encode(&mut record.body);
        }
        self.append(&[record]).map(drop)
    }

    fn is_segment_full(&self) -> bool {
        let size = self.shared.disk_space.segment_size;
        let blocks = self.active.segment.contents.read().index.blocks().len();
        self.active.summary.len >= size || blocks as u64 > size.div_ceil(BYTES_PER_BLOCK)
    }

    /// Cuts off the zeros and syncs.
    fn trim(&mut self) -> Result<()> {
        let active = &mut self.active;
        active.segment.file.set_len(active.summary.len)?;
        active.allocated = active.summary.len;
        active.segment.file.sync()?;
        active.synced = active.summary.len;
        Ok(())
    }

    /// Starts the next segment after syncing this one, so only the last can have a torn tail.
    fn roll(&mut self) -> Result<()> {
        self.trim()?;
        self.uncache_below(self.active.synced);
        let SharedLog { files, salt, .. } = &*self.shared;
        let mut finished = self.active.summary;
        let next = Summary::empty(finished.number + 1, finished.end, finished.time);
        let next = start_segment(files, *salt, next, finished.len)?;
        let index_len = self.active.segment.contents.read().store_index(files);
        finished.index_len = *index_len.as_ref().unwrap_or(&0);
        self.shared.catalog.lock().roll(finished, next.clone());
        self.active = Active::new(next, *salt);
        index_len.map(drop)
    }
}

/// Ignores a failure for lack of space, so that the work is tried again later.
fn unless_full(done: Result<()>) -> Result<()> {
    match done {
        Err(error) if error.is_full() => Ok(()),
        other => other,
    }
}
