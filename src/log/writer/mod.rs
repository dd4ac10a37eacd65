//! Appends batches to the active segment, and starts the next one.

mod chunk;
mod file;
mod lz4_choice;
mod spool;
mod traffic;

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::sync::mpsc::SyncSender;
use std::time::Duration;

use self::lz4_choice::Lz4Choice;
pub use self::spool::Flusher;
use self::spool::{Lag, Spool};
use self::traffic::Traffic;
use super::catalog::{Segment, SharedLog};
use super::entry::{Note, Record};
use super::error::Result;
use super::files::Files;
use super::format::{FileName, HEADER_LEN};
use super::frame::{Footprint, FrameKey};
use super::journal::Batch;
use super::restore;
use super::segment::{SegmentContents, SegmentHeader, SegmentOrigin, Summary};
use super::space::{DiskSpace, Space};
use super::{DiskPosition, Offset};

/// The buffer for framing keeps no more than this from one tick to the next.
const FRAME_CAPACITY: usize = 64 * 1024;

/// This much is written in the background at once. Less waits for the sync, and shares its write.
const WORTH_WRITING: u64 = 256 * 1024;

/// A segment also ends when it holds this many times its size in compressed records, which bounds
/// the work of a start and the offsets that a crash can lose.
const MAX_EXPANSION: u64 = 4;

/// A segment also ends with a block for each of these bytes, to bound the index of tiny messages.
const BYTES_PER_BLOCK: u64 = 8 * 1024;

/// Neither for a full disk nor for a small budget is a segment ended early for less than this.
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
    /// The record that is being framed.
    frame: Vec<u8>,
    flusher: Option<SyncSender<Arc<Spool>>>,
    bypasses_cache: bool,
    lz4: Lz4Choice,
    unmeasured_bytes: u64,
    traffic: Traffic,
    /// The offset that writes wait to see reclaimed, and how many ticks they have waited.
    reclaiming: Option<(Offset, u8)>,
    /// Whether the folder is still marked as a copy.
    is_copy: bool,
}

/// The segment that is being written.
pub(super) struct Active {
    pub segment: Arc<Segment>,
    spool: Arc<Spool>,
    key: FrameKey,
    summary: Summary,
    blocks: usize,
    /// Whether one budget has as much here as it can give up at once.
    has_full_share: bool,
    /// What the segment's length would be without compression.
    plain_len: u64,
    /// The segment's length when it was last written, or the flusher was asked to.
    flushed: u64,
    synced: u64,
    /// Whether a later record says that the last command was synced.
    is_sync_recorded: bool,
    /// The time of the segment's first message.
    since: Option<u64>,
}

impl Active {
    /// Durably creates an empty segment.
    pub fn start(
        files: &Files,
        salt: u64,
        summary: Summary,
        previous_len: u64,
        disk_space: &DiskSpace,
    ) -> Result<Self> {
        let header = SegmentHeader {
            number: summary.number,
            first: summary.first,
            origin: SegmentOrigin::Appended { previous_len },
        };
        let header = header.encode(salt);
        let file = files.publish(FileName::Segment(summary.number), &header)?;
        files.sync()?;
        let key = FrameKey::new(salt, file.name());
        let spool = Arc::new(Spool::new(file.clone(), header, disk_space.segment_size));
        let contents = SegmentContents::new(salt, summary);
        Ok(Self {
            summary: contents.summary,
            segment: Segment::new(file.with_unwritten(spool.clone()), contents),
            spool,
            key,
            blocks: 0,
            has_full_share: false,
            plain_len: HEADER_LEN,
            flushed: HEADER_LEN,
            synced: HEADER_LEN,
            is_sync_recorded: true,
            since: None,
        })
    }
}

impl Writer {
    pub(super) fn new(shared: Arc<SharedLog>, active: Active, is_copy: bool) -> Self {
        Self {
            active,
            shared,
            frame: Vec::new(),
            flusher: None,
            bypasses_cache: false,
            lz4: Lz4Choice::default(),
            unmeasured_bytes: 0,
            traffic: Traffic::default(),
            reclaiming: None,
            is_copy,
        }
    }

    /// Writes by direct I/O from now on, where the file system has it. That suits a caller who
    /// waits for syncs, since a mere [`Writer::flush`] then waits for the disk too.
    pub fn bypass_cache(&mut self) {
        self.bypasses_cache = true;
        self.active.spool.file().bypass_cache();
    }

    /// Returns a helper that writes in the background. Without one, the writer does all itself.
    pub fn flusher(&mut self) -> Flusher {
        let (flusher, caller) = Flusher::new();
        self.flusher = Some(caller);
        flusher
    }

    /// Puts a batch in the files: see [`Writer::spool`] and [`Writer::flush`].
    pub fn write(&mut self, batch: &mut Batch) -> Result<()> {
        self.spool(batch)?;
        self.flush()
    }

    /// Adds a batch to the log, where readers see it. If the disk is full, the same batch must be
    /// the next one tried.
    pub fn spool(&mut self, batch: &mut Batch) -> Result<()> {
        let shared = self.shared.clone();
        shared.files.check()?;
        self.active.spool.set_streaming(self.traffic.is_streaming());
        let unspooled = &batch.records[batch.records_written..];
        (self.lz4).start_batch(unspooled.iter().map(|it| it.borrowed().body.len()).sum());
        shared.disk_space.with_reserve(|| self.spool_rest(batch))
    }

    fn spool_rest(&mut self, batch: &mut Batch) -> Result<()> {
        while let Some(record) = batch.records.get(batch.records_written) {
            if self.is_segment_full() {
                self.roll()?;
            }
            let lag = self.active.spool.make_room()?;
            if lag > Lag::None {
                self.call_flusher();
            }
            // Without a flusher, what waits says nothing about the disk.
            let is_disk_behind = lag == Lag::Much && self.flusher.is_some();
            let compresses = self.lz4.should_try(is_disk_behind);
            let footprint = self.append(record.borrowed(), compresses);
            if compresses {
                self.lz4.tried(footprint);
            }
            batch.records_written += 1;

            let summary = &self.active.summary;
            if summary.messages > 0 {
                self.active.since.get_or_insert(record.time);
            }
            self.active.is_sync_recorded = false;
            self.unmeasured_bytes += footprint.len;
            self.traffic.add_bytes(footprint.len);
            let written = &self.shared.written;
            written.fetch_add(footprint.len, Ordering::Relaxed);
            let mut marks = batch.marks.iter();
            if let Some((_, mark)) = marks.find(|(records, _)| *records == batch.records_written) {
                let written = written.load(Ordering::Relaxed);
                // Only finished segments can be wiped.
                if self.shared.erasures.awaits_roll() {
                    unless_full(self.roll())?;
                }
                let Summary {
                    number: segment,
                    len: byte,
                    ..
                } = self.active.summary;
                mark.get_or_init(|| (DiskPosition { segment, byte }, written));
            }
        }
        Ok(())
    }

    /// Frames, spools and indexes a record.
    fn append(&mut self, record: Record<&[u8]>, compresses: bool) -> Footprint {
        let (active, frame) = (&mut self.active, &mut self.frame);
        let (synced, position) = (active.synced, active.summary.len);
        frame.clear();
        let footprint = match compresses {
            true => active.key.frame_lz4(record, synced, position, frame),
            false => active.key.frame(record, synced, position, frame),
        };
        active.spool.append(frame);
        active.plain_len += footprint.plain_len;

        let mut contents = active.segment.contents.write();
        let added = contents.add(record, footprint);
        added.expect("the journal encoded this record");
        let least = WORTH_FREEING.min(self.shared.disk_space.segment_size);
        active.has_full_share = contents
            .counter
            .as_ref()
            .is_some_and(|it| it.is_full(least));
        (active.summary, active.blocks) = (contents.summary, contents.index.blocks().len());
        footprint
    }

    /// Puts all that was spooled in the files, where it outlives the process.
    pub fn flush(&mut self) -> Result<()> {
        let spool = &self.active.spool;
        (self.shared.disk_space).with_reserve(|| spool.flush().map(drop))?;
        self.active.flushed = self.active.summary.len;
        Ok(())
    }

    /// Has the flusher start on what was spooled, if that is enough for a write of its own.
    pub fn flush_behind(&mut self) {
        if self.active.summary.len - self.active.flushed >= WORTH_WRITING {
            self.call_flusher();
        }
    }

    fn call_flusher(&mut self) {
        if let Some(flusher) = &self.flusher {
            // It may have a call already. What it leaves, the next flush writes.
            let _ = flusher.try_send(self.active.spool.clone());
            self.active.flushed = self.active.summary.len;
        }
    }

    /// Makes all that was spooled outlive a power cut. If the disk is full, it may be tried again.
    pub fn sync(&mut self) -> Result<()> {
        self.shared.files.check()?;
        let len = self.active.summary.len - self.active.synced;
        self.lz4.syncing(len);
        if len == 0 {
            return Ok(());
        }
        self.flush()?;
        let mut file = self.active.spool.file();
        if file.needs_zeros()
            && let Some(zeros) = self.traffic.zeros_after(len, &self.shared.disk_space)
        {
            file.lay_zeros(zeros)?;
        }
        file.sync()?;
        self.active.synced = self.active.summary.len;
        self.traffic.add_sync();
        // After a restore, the first commit holds the jump of the other counters.
        if std::mem::take(&mut self.is_copy) {
            self.shared.files.remove(&FileName::Backup)?;
            self.shared.files.sync()?;
        }
        Ok(())
    }

    /// Says how long the last [`Writer::sync`] took, since the log has no clock.
    pub fn note_sync_time(&mut self, time: Duration) {
        self.lz4.synced_in(time);
    }

    /// Writes an empty record which says that the last commit was synced, unless a record does.
    /// Without one, damage to that commit would pass for a torn write. It is for when no other
    /// commit has followed.
    pub fn record_sync(&mut self) -> Result<()> {
        if !self.active.is_sync_recorded && self.active.synced == self.active.summary.len {
            self.append_note(None);
            self.active.is_sync_recorded = true;
        }
        self.flush()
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
        if self.traffic.is_quiet() {
            self.active.spool.shrink();
        }
        self.frame.clear();
        self.frame.shrink_to(FRAME_CAPACITY);
        self.traffic.tick();
        let is_old = self.active.since.is_some_and(|since| {
            let counter = &self.active.segment.contents.read().counter;
            counter.as_ref().is_some_and(|it| it.is_old(since, now))
        });
        // Only a finished segment can be given back, and a full disk would never finish this one.
        let could_free_room = self.active.summary.len >= WORTH_FREEING;
        match is_old || could_free_room && self.shared.is_tight() {
            true => unless_full(self.roll()),
            false => Ok(()),
        }
    }

    /// Syncs, and notes the clean stop, so that offsets go on without a gap. Every batch must have
    /// been written, or else the writer is to be dropped instead.
    pub fn close(mut self) -> Result<()> {
        self.sync()?;
        self.append_note(Some(Note::Closed));
        self.flush()?;
        let shared = self.shared.clone();
        self.trim()?;
        let contents = self.active.segment.contents.read();
        contents.store_index(&shared.files)?;
        shared.files.sync()
    }

    fn append_note(&mut self, note: Option<Note>) {
        let mut record = Record {
            first: self.active.summary.end,
            time: self.active.summary.time,
            body: Vec::new(),
        };
        if let Some(note) = note {
            note.encode(&mut record.body);
        }
        self.append(record.borrowed(), false);
    }

    fn is_segment_full(&self) -> bool {
        let size = self.shared.disk_space.segment_size;
        let active = &self.active;
        active.summary.len >= size
            || active.has_full_share
            || active.blocks as u64 > size.div_ceil(BYTES_PER_BLOCK)
            || active.plain_len >= MAX_EXPANSION * size
    }

    /// Cuts off the zeros and syncs.
    fn trim(&mut self) -> Result<()> {
        let active = &mut self.active;
        let mut file = active.spool.flush()?;
        file.cut()?;
        file.sync()?;
        (active.flushed, active.synced) = (active.summary.len, active.summary.len);
        Ok(())
    }

    /// Starts the next segment after syncing this one, so only the last can have a torn tail.
    fn roll(&mut self) -> Result<()> {
        self.trim()?;
        self.active.spool.file().finish(self.traffic.is_streaming());
        let SharedLog { files, salt, .. } = &*self.shared;
        let mut finished = self.active.summary;
        let next = Summary::empty(finished.number + 1, finished.end, finished.time);
        let next = Active::start(files, *salt, next, finished.len, &self.shared.disk_space)?;
        next.spool.succeed(&self.active.spool);
        if self.bypasses_cache {
            next.spool.file().bypass_cache();
        }
        let index_len = self.active.segment.contents.read().store_index(files);
        finished.index_len = *index_len.as_ref().unwrap_or(&0);
        self.shared
            .catalog
            .lock()
            .roll(finished, next.segment.clone());
        self.active = next;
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
