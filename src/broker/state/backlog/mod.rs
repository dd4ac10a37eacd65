//! The messages owed to a session or a group and not yet sent, as a compact queue of offsets.
//!
//! Consecutive offsets with the same options make a *run*. Runs are delta coded into chunks, which are
//! also what a checkpoint stores. A run is a varint `gap << 2 | has_count << 1 | has_options`, then
//! those two where present. The gap counts from the end of the run before it, and absent options are
//! that run's; both start afresh in each chunk.

use std::collections::VecDeque;
use std::ops::Range;

use super::DeliveryOptions;
use super::rows::MEAN_SIZE;
use crate::log::Offset;
use crate::log::codec::{Decoder, Encode, Malformed};

/// A chunk takes no more runs once it has this many bytes.
const CHUNK_BYTES: usize = 1000;

#[derive(Clone, Default)]
pub struct Backlog {
    /// What is left of the run last decoded from the first chunk.
    head: Option<Run>,
    /// How far the first chunk has been decoded.
    decoded: Coder,
    chunks: VecDeque<BacklogChunk>,
    /// The end of the last chunk.
    encoded: Coder,
    /// The newest run, which may still grow.
    tail: Option<Run>,
    len: u64,
    /// About how many bytes its messages take. Those that leave are taken to be of the mean size.
    bytes: u64,
    /// The mean size of its messages when it was last known, which is what an empty one goes by.
    last_mean: u64,
    stored_size: Option<u64>,
    /// Offsets below this have been queued or passed over, and are not taken again.
    watermark: Offset,
    /// Stored chunks that are no longer in `chunks`.
    retired: Vec<Offset>,
}

#[derive(Clone)]
struct Run {
    offsets: Range<Offset>,
    options: DeliveryOptions,
}

#[derive(Clone)]
struct BacklogChunk {
    /// Its first offset.
    id: Offset,
    bytes: Vec<u8>,
    stored_len: usize,
}

/// A place in a chunk, and what the next run is coded against.
#[derive(Clone, Default)]
struct Coder {
    at: usize,
    end: Offset,
    options: DeliveryOptions,
}

impl Coder {
    fn encode(&mut self, run: Run, out: &mut Vec<u8>) {
        let count = run.offsets.end - run.offsets.start;
        let (has_count, has_options) = (count > 1, run.options != self.options);
        let gap = run.offsets.start - self.end;
        out.put_varint(gap << 2 | u64::from(has_count) << 1 | u64::from(has_options));
        if has_count {
            out.put_varint(count);
        }
        if has_options {
            run.options.encode(out);
        }
        (self.end, self.options) = (run.offsets.end, run.options);
    }

    fn decode(&mut self, chunk: &[u8]) -> Result<Option<Run>, Malformed> {
        let mut input = Decoder::new(&chunk[self.at..]);
        if input.is_empty() {
            return Ok(None);
        }
        let header = input.varint()?;
        let count = if header & 2 == 0 { 1 } else { input.varint()? };
        if header & 1 == 1 {
            self.options = DeliveryOptions::decode(&mut input)?;
        }
        let start = self.end.saturating_add(header >> 2);
        self.end = start.saturating_add(count);
        self.at = chunk.len() - input.rest().len();
        Ok(Some(Run {
            offsets: start..self.end,
            options: self.options.clone(),
        }))
    }

    fn next_run(&mut self, chunk: &BacklogChunk) -> Option<Run> {
        self.decode(&chunk.bytes).expect("we encoded this chunk")
    }
}

impl Backlog {
    #[inline]
    pub fn len(&self) -> u64 {
        self.len
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Queues a message of `size` bytes.
    #[inline]
    pub fn push(&mut self, offset: Offset, size: usize, options: &DeliveryOptions) {
        if offset >= self.watermark {
            self.bytes += size as u64;
        }
        self.push_run(offset..offset + 1, options);
    }

    pub fn mean_size(&self) -> u64 {
        self.bytes.checked_div(self.len).unwrap_or(self.last_mean)
    }

    /// The bytes of memory that it takes.
    pub fn memory(&self) -> usize {
        self.chunks
            .iter()
            .map(|chunk| size_of::<BacklogChunk>() + chunk.bytes.capacity())
            .sum()
    }

    /// Its first offset, or `next_offset` if it is empty.
    pub fn start(&self, next_offset: Offset) -> Offset {
        self.front().map_or(next_offset, |(offset, _)| offset)
    }

    /// Stored chunks do not say how large their messages are, so a row before them does.
    pub fn restore_mean_size(&mut self, size: u64) {
        (self.last_mean, self.stored_size) = (size, Some(size));
    }

    fn shorten_to(&mut self, len: u64) {
        if len < self.len {
            self.last_mean = self.mean_size();
            self.bytes = self.last_mean * len;
            self.len = len;
        }
    }

    #[inline]
    fn push_run(&mut self, offsets: Range<Offset>, options: &DeliveryOptions) {
        let offsets = offsets.start.max(self.watermark)..offsets.end;
        if offsets.is_empty() {
            return;
        }
        self.len += offsets.end - offsets.start;
        self.watermark = offsets.end;
        match &mut self.tail {
            Some(tail) if tail.offsets.end == offsets.start && tail.options == *options => {
                tail.offsets.end = offsets.end;
            }
            _ => {
                self.encode_tail();
                let options = options.clone();
                self.tail = Some(Run { offsets, options });
            }
        }
    }

    fn encode_tail(&mut self) {
        let Some(run) = self.tail.take() else { return };
        if (self.chunks.back()).is_none_or(|last| last.bytes.len() >= CHUNK_BYTES) {
            self.encoded = Coder::default();
            self.chunks.push_back(BacklogChunk {
                id: run.offsets.start,
                bytes: Vec::new(),
                stored_len: 0,
            });
        }
        let last = self.chunks.back_mut().expect("one was just added");
        self.encoded.encode(run, &mut last.bytes);
        if self.head.is_none() {
            self.decode_head();
        }
    }

    /// Leaves `head` empty only if there are no chunks.
    fn decode_head(&mut self) {
        self.head = None;
        while let Some(first) = self.chunks.front() {
            self.head = self.decoded.next_run(first);
            if self.head.is_some() {
                return;
            }
            if first.stored_len > 0 {
                self.retired.push(first.id);
            }
            self.chunks.pop_front();
            self.decoded = Coder::default();
        }
    }

    #[inline]
    pub fn front(&self) -> Option<(Offset, &DeliveryOptions)> {
        let run = self.head.as_ref().or(self.tail.as_ref())?;
        Some((run.offsets.start, &run.options))
    }

    pub fn pop(&mut self) {
        if let Some((offset, _)) = self.front() {
            self.discard_below(offset + 1);
        }
    }

    pub fn discard_below(&mut self, next: Offset) {
        self.watermark = self.watermark.max(next);
        let mut len = self.len;
        while let Some(run) = self.head.as_mut().or(self.tail.as_mut()) {
            let start = next.clamp(run.offsets.start, run.offsets.end);
            len -= start - run.offsets.start;
            run.offsets.start = start;
            if !run.offsets.is_empty() {
                break;
            } else if self.head.is_some() {
                self.decode_head();
            } else {
                self.tail = None;
            }
        }
        self.shorten_to(len);
    }

    /// Takes out the offsets in `ranges`, which ascend. Only the chunks that they reach are coded anew.
    pub fn remove(&mut self, ranges: &[Range<Offset>]) {
        let (Some(first), Some(last)) = (ranges.first(), ranges.last()) else {
            return;
        };
        self.encode_tail();
        let (mut len, chunks) = (self.len, self.chunks.len());
        let start = self
            .chunks
            .partition_point(|chunk| chunk.id <= first.start)
            .saturating_sub(1);
        let end = self.chunks.partition_point(|chunk| chunk.id < last.end);
        for index in start..end {
            let chunk = &mut self.chunks[index];
            let (head, mut decoder) = match index {
                0 => (self.head.take(), std::mem::take(&mut self.decoded)),
                _ => (None, Coder::default()),
            };
            let (mut encoder, mut bytes) = (Coder::default(), Vec::new());
            for run in head
                .into_iter()
                .chain(std::iter::from_fn(|| decoder.next_run(chunk)))
            {
                len -= run.offsets.end - run.offsets.start;
                for offsets in outside(run.offsets, ranges) {
                    len += offsets.end - offsets.start;
                    encoder.encode(
                        Run {
                            offsets,
                            options: run.options.clone(),
                        },
                        &mut bytes,
                    );
                }
            }
            // No length is this large, so a chunk that was stored is stored again.
            chunk.stored_len = if chunk.stored_len > 0 { usize::MAX } else { 0 };
            chunk.bytes = bytes;
            if index + 1 == chunks {
                self.encoded = encoder;
            }
        }
        self.chunks.retain(|chunk| {
            self.retired
                .extend((chunk.bytes.is_empty() && chunk.stored_len > 0).then_some(chunk.id));
            !chunk.bytes.is_empty()
        });
        if self.chunks.len() < chunks {
            self.encoded = Coder::default();
            while self
                .chunks
                .back()
                .and_then(|last| self.encoded.next_run(last))
                .is_some()
            {}
        }
        if self.head.is_none() {
            self.decode_head();
        }
        self.shorten_to(len);
    }

    /// Adds the ascending `ranges`, whose messages take `bytes`, wherever they belong. Only the chunks
    /// that they reach are coded anew.
    pub fn insert(&mut self, ranges: &[Range<Offset>], bytes: u64) {
        let (Some(first), Some(last)) = (ranges.first(), ranges.last()) else {
            return;
        };
        self.encode_tail();
        let after = |offset| self.chunks.partition_point(|chunk| chunk.id <= offset);
        // The first chunk holds offsets that have left, which must not come back behind new ones.
        let reached =
            after(first.start).saturating_sub(1)..after(last.end - 1).max(1).min(self.chunks.len());
        let end = self.chunks.get(reached.end).map_or(Offset::MAX, |it| it.id);
        let mut runs = Vec::from_iter(
            self.ranges_after(reached.start)
                .take_while(|it| it.start < end),
        );
        let old_len: u64 = runs.iter().map(|it| it.end - it.start).sum();
        runs.extend_from_slice(ranges);
        runs.sort_unstable_by_key(|it| it.start);
        let mut merged = Self::default();
        (runs.into_iter()).for_each(|it| merged.push_run(it, &DeliveryOptions::default()));
        merged.encode_tail();

        let later = self.chunks.split_off(reached.end);
        let replaced = self
            .chunks
            .drain(reached.start..)
            .filter(|it| it.stored_len > 0);
        self.retired.extend(replaced.map(|it| it.id));
        if reached.start == 0 {
            (self.head, self.decoded) = (merged.head, merged.decoded);
        }
        if later.is_empty() {
            self.encoded = merged.encoded;
        }
        self.chunks.extend(merged.chunks.into_iter().chain(later));
        let (added, offered) = (
            merged.len - old_len,
            ranges.iter().map(|it| it.end - it.start).sum(),
        );
        self.bytes += bytes.checked_div(offered).unwrap_or(0) * added;
        (self.len, self.watermark) = (self.len + added, self.watermark.max(last.end));
    }

    pub fn contains(&self, offset: Offset) -> bool {
        self.offsets_from(offset).next() == Some(offset)
    }

    /// The queued offsets, oldest first.
    pub fn ranges(&self) -> impl Iterator<Item = Range<Offset>> {
        self.ranges_after(0)
    }

    fn ranges_after(&self, chunks: usize) -> impl Iterator<Item = Range<Offset>> {
        let mut first = (chunks == 0).then(|| self.decoded.clone());
        let coded = self.chunks.range(chunks..).flat_map(move |chunk| {
            let mut coder = first.take().unwrap_or_default();
            std::iter::from_fn(move || coder.next_run(chunk))
        });
        (self.head.clone().filter(|_| chunks == 0).into_iter())
            .chain(coded)
            .chain(self.tail.clone())
            .map(|run| run.offsets)
    }

    /// The queued offsets from `start` on. It decodes none of the chunks before that.
    pub fn offsets_from(&self, start: Offset) -> impl Iterator<Item = Offset> {
        let skipped = self
            .chunks
            .partition_point(|chunk| chunk.id <= start)
            .saturating_sub(1);
        self.ranges_after(skipped)
            .flat_map(move |range| range.start.max(start)..range.end)
    }

    /// The last queued offset that is not above `end`.
    pub fn last_through(&self, end: Offset) -> Option<Offset> {
        // A chunk keeps its id when its first offsets are removed, so the one before it counts too.
        let begun = self.chunks.partition_point(|chunk| chunk.id <= end);
        let near = self.ranges_after(begun.saturating_sub(2));
        let last = near.take_while(|range| range.start <= end).last()?;
        Some(end.min(last.end - 1))
    }

    /// Reports the chunks that have gone (`None`) or changed since the last call.
    pub fn store(&mut self, mut write: impl FnMut(Offset, Option<&[u8]>)) {
        self.encode_tail();
        for id in std::mem::take(&mut self.retired) {
            write(id, None);
        }
        let size = (!self.chunks.is_empty()).then(|| self.mean_size());
        if std::mem::replace(&mut self.stored_size, size) != size {
            let mut row = Vec::new();
            write(
                MEAN_SIZE,
                size.map(|size| {
                    row.put_varint(size);
                    &row[..]
                }),
            );
        }
        for chunk in &mut self.chunks {
            if chunk.stored_len != chunk.bytes.len() {
                chunk.stored_len = chunk.bytes.len();
                write(chunk.id, Some(&chunk.bytes));
            }
        }
    }

    /// The ids of all that `store` has written and not yet taken back.
    pub fn stored_chunks(&self) -> impl Iterator<Item = Offset> {
        let present = self.chunks.iter().filter(|chunk| chunk.stored_len > 0);
        (self.stored_size.map(|_| MEAN_SIZE).into_iter())
            .chain(self.retired.iter().copied())
            .chain(present.map(|chunk| chunk.id))
    }

    /// Queues what a stored chunk holds beyond the watermark. It is coded anew, so the next `store`
    /// replaces the stored chunk.
    pub fn restore(&mut self, id: Offset, chunk: &[u8]) -> Result<(), Malformed> {
        self.retired.push(id);
        let (mut coder, len) = (Coder::default(), self.len);
        while let Some(run) = coder.decode(chunk)? {
            self.push_run(run.offsets, &run.options);
        }
        self.bytes = self
            .bytes
            .saturating_add(self.last_mean.saturating_mul(self.len - len));
        Ok(())
    }
}

/// The parts of `offsets` that none of the ascending `ranges` has.
fn outside(mut offsets: Range<Offset>, ranges: &[Range<Offset>]) -> Vec<Range<Offset>> {
    let mut parts = Vec::new();
    let reaching = &ranges[ranges.partition_point(|range| range.end <= offsets.start)..];
    for range in reaching
        .iter()
        .take_while(|range| range.start < offsets.end)
    {
        parts.push(offsets.start..range.start);
        offsets.start = range.end;
    }
    parts.push(offsets);
    parts.retain(|part| !part.is_empty());
    parts
}

#[cfg(test)]
mod tests;
