//! Compressing finished segments, each once, with processor time that nothing else wants.
//!
//! The compactor starts and finishes a [`Compression`]. In between it takes no lock that a reader or
//! the writer needs, so it can run on a thread that the system is free to starve.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::replacement::Replacement;
use crate::log::MIB;
use crate::log::catalog::SharedLog;
use crate::log::error::Result;
use crate::log::files::Handle;
use crate::log::frame::FRAME_HEADER_LEN;
use crate::log::frame::compression::{BlockCompressor, Level, RecordBlock, pays};
use crate::log::reader::{Blocks, Piece};
use crate::log::segment::{Span, Summary};

/// A log that takes this many bytes a second is flooded. Its segments are then compressed only once
/// they have lasted this long, since retention is likely to remove them sooner.
const FLOOD_RATE: u64 = 8 * MIB;
const FLOOD_AGE_MS: u64 = 60_000;
const RATE_INTERVAL_MS: u64 = 1000;

/// This many blocks show whether a segment is worth compressing.
const SAMPLES: u64 = 16;
/// A file system gives no less room than this to a file.
const SMALLEST_FILE: u64 = 4096;
/// After the disk had no room for a compressed copy, the next is tried this much later.
const WHEN_FULL_MS: u64 = 60_000;

/// Decides which segment is compressed next, and when.
#[derive(Default)]
pub struct CompressionSchedule {
    /// When the rate of writing was last measured, and how much had been written by then.
    measured: Option<(u64, u64)>,
    is_calm: bool,
    not_before: u64,
}

impl CompressionSchedule {
    /// Starts on the newest segment that is due, of those that `is_ready` accepts.
    pub fn next(
        &mut self,
        shared: &Arc<SharedLog>,
        is_ready: impl Fn(&Summary) -> bool,
    ) -> Result<Option<Compression>> {
        let now = shared.now.load(Ordering::Relaxed);
        self.measure(shared);
        if now < self.not_before || shared.is_tight() {
            return Ok(None);
        }
        let smallest = SMALLEST_FILE.min(shared.disk_space.segment_size / 4);
        let is_due =
            |it: &&Summary| !it.is_compressed && it.len > smallest && self.is_lasting(it, now);
        let due = Vec::from_iter(
            shared
                .catalog
                .lock()
                .finished()
                .iter()
                .filter(is_due)
                .copied(),
        );
        let Some(segment) = due.into_iter().rfind(is_ready) else {
            return Ok(None);
        };
        self.unless_failed(shared, segment.number, Compression::new(shared, segment))
    }

    /// Puts what was made in its segment's place. Returns false if there is nothing to put there.
    pub fn finish(&mut self, compression: Compression) -> Result<bool> {
        let (shared, number) = (compression.shared.clone(), compression.old.number);
        Ok(self.unless_failed(&shared, number, compression.finish())? == Some(true))
    }

    /// Whether a segment is likely to stay for long enough to be worth working on.
    pub fn is_lasting(&self, segment: &Summary, now: u64) -> bool {
        self.is_calm || now.saturating_sub(segment.time) >= FLOOD_AGE_MS
    }

    /// Measures the rate of writing. Call it several times a second.
    pub fn measure(&mut self, shared: &SharedLog) {
        let [now, written] = [&shared.now, &shared.written].map(|it| it.load(Ordering::Relaxed));
        let (since, before) = *self.measured.get_or_insert((now, written));
        let (elapsed, bytes) = (now.saturating_sub(since), written - before);
        if elapsed >= RATE_INTERVAL_MS {
            self.is_calm = bytes.saturating_mul(1000) / elapsed < FLOOD_RATE;
            self.measured = Some((now, written));
        } else if bytes >= FLOOD_RATE {
            self.is_calm = false;
        }
    }

    /// Nothing depends on compression, so only a failed write or sync stops the broker.
    fn unless_failed<T>(
        &mut self,
        shared: &SharedLog,
        segment: u64,
        outcome: Result<T>,
    ) -> Result<Option<T>> {
        match outcome {
            Err(error) if error.is_full() => {
                self.not_before = shared.now.load(Ordering::Relaxed) + WHEN_FULL_MS;
                Ok(None)
            }
            Err(error) if shared.files.check().is_ok() => {
                tracing::error!("a segment is left uncompressed: {error}");
                shared.leave_uncompressed(segment);
                Ok(None)
            }
            other => other.map(Some),
        }
    }
}

/// The compression of one segment. It keeps every record, so it needs to know nothing of what is owed.
pub struct Compression {
    shared: Arc<SharedLog>,
    old: Summary,
    source: Handle,
    /// The segment's blocks.
    spans: Vec<Span>,
    new: Replacement,
    is_cancelled: Arc<AtomicBool>,
    /// Whether the new file is complete and worth having, once that is known.
    outcome: Option<Result<bool>>,
}

impl Compression {
    fn new(shared: &Arc<SharedLog>, old: Summary) -> Result<Self> {
        let segment = shared.segment(|it| it.number < old.number)?;
        let contents = segment.contents.read();
        Ok(Self {
            shared: shared.clone(),
            old,
            source: segment.file.clone(),
            spans: (0..).map_while(|block| contents.span(block)).collect(),
            new: Replacement::new(shared, old, Level::Strong)?,
            is_cancelled: shared.begin_compression(old.number),
            outcome: None,
        })
    }

    /// Does the work, which blocks for about a second on a full segment.
    pub fn run(&mut self) {
        self.outcome = Some(self.compress());
    }

    fn compress(&mut self) -> Result<bool> {
        if !self.is_promising()? {
            return Ok(false);
        }
        let (mut blocks, mut is_sound) = (Blocks::new(&self.shared, &self.source), true);
        for span in &self.spans {
            blocks.read(span, |piece| match piece {
                Piece::Record(record, _) if record.body.is_empty() => Ok(()),
                Piece::Record(record, _) => self.new.add_to_block(record),
                Piece::LostUntil(_) => {
                    is_sound = false;
                    Ok(())
                }
            })?;
            // Damage stays where it is, so that replays and `verify` go on finding it.
            if !is_sound || self.is_cancelled.load(Ordering::Relaxed) {
                return Ok(false);
            }
        }
        if !pays(self.old.len, self.new.finish_len()?) {
            return Ok(false);
        }
        self.new.seal(&self.shared, &[self.old]).map(|()| true)
    }

    /// Tries the blocks at evenly spaced bytes, so that each kind counts by the room that it takes.
    fn is_promising(&self) -> Result<bool> {
        const WHOLE: u64 = 1 << 16;
        if self.spans.len() as u64 <= SAMPLES {
            return Ok(true);
        }
        let mut blocks = Blocks::new(&self.shared, &self.source);
        let (mut compressor, mut block) =
            (BlockCompressor::new(Level::Strong), RecordBlock::default());
        let mut left = 0;
        for sample in 0..SAMPLES {
            let byte = self.old.len * (2 * sample + 1) / (2 * SAMPLES);
            let span = &self.spans[self.spans.partition_point(|it| it.bytes.end <= byte)];
            block.clear();
            blocks.read(span, |piece| {
                if let Piece::Record(record, _) = piece {
                    block.push(record);
                }
                Ok(())
            })?;
            let len = span.bytes.end - span.bytes.start;
            let stored = compressor
                .compress(&block)
                .map(|it| FRAME_HEADER_LEN + it.body.len());
            left += stored.map_or(WHOLE, |stored| stored as u64 * WHOLE / len);
        }
        Ok(pays(SAMPLES * WHOLE, left))
    }

    fn finish(self) -> Result<bool> {
        let (shared, old) = (&self.shared, self.old);
        let outcome = self
            .outcome
            .filter(|_| !self.is_cancelled.load(Ordering::Relaxed));
        let Some(is_smaller) = outcome.transpose()? else {
            return Ok(false);
        };
        match is_smaller {
            true => self.new.publish(shared, &[old], true)?,
            false => shared.leave_uncompressed(old.number),
        }
        Ok(is_smaller)
    }
}
