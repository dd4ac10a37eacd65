//! A segment: one file of records, with what is known of its contents.

use std::ops::Range;
use std::sync::Arc;

use super::Offset;
use super::budget::{ShareCounter, Shares};
use super::catalog::SharedLog;
use super::codec::{Decoder, Encode, Malformed};
use super::damage::{Damage, Loss};
use super::entry::{Entry, Record};
use super::error::Result;
use super::files::{Files, Handle};
use super::format::{FileHeader, FileName, FileStart, HEADER_LEN};
use super::frame::{FRAME_HEADER_LEN, Footprint, Walk, WalkStep};
use super::index::Index;

#[derive(Clone, Copy, Debug)]
pub struct SegmentHeader {
    pub number: u64,
    pub first: Offset,
    pub origin: SegmentOrigin,
}

/// How a segment's file was made. A recorded length shows whether the file was cut short.
#[derive(Clone, Copy, Debug)]
pub enum SegmentOrigin {
    Appended {
        previous_len: u64,
    },
    /// The file is a rewrite of the segments from its own number to `last`.
    Rewritten {
        len: u64,
        last: u64,
    },
}

impl SegmentHeader {
    pub fn encode(self, salt: u64) -> Vec<u8> {
        let fields = match self.origin {
            SegmentOrigin::Appended { previous_len } => [self.number, self.first, 0, previous_len],
            SegmentOrigin::Rewritten { len, last } => [self.number, self.first, last, len],
        };
        FileHeader { salt, fields }.encode()
    }

    pub fn read(file: &Handle) -> Result<Option<Self>> {
        Ok(FileStart::read(file)?.header().and_then(|header| {
            let [number, first, last, len] = header.fields;
            let origin = match last {
                0 => SegmentOrigin::Appended { previous_len: len },
                _ => SegmentOrigin::Rewritten { len, last },
            };
            (*file.name() == FileName::Segment(number)).then_some(Self {
                number,
                first,
                origin,
            })
        }))
    }
}

/// All that stays in memory of a segment that nobody reads.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Summary {
    pub number: u64,
    pub first: Offset,
    /// The offset after the segment's last message.
    pub end: Offset,
    /// The time of the segment's last record.
    pub time: u64,
    pub len: u64,
    pub index_len: u64,
    pub messages: u64,
    /// The bytes of its messages in history. Damaged bytes count too, to be safe.
    pub history_bytes: u64,
    pub row_bytes: u64,
    /// Whether it has been compressed in the background, or that was found not to pay.
    pub is_compressed: bool,
}

impl Summary {
    /// A segment within history is rewritten once it is this many times what it must keep.
    pub const SLACK: u64 = 3;

    pub fn empty(number: u64, first: Offset, time: u64) -> Self {
        Self {
            number,
            first,
            end: first,
            time,
            len: HEADER_LEN,
            ..Self::default()
        }
    }

    /// The span of all of the segment's records.
    pub fn span(&self) -> Span {
        Span {
            bytes: HEADER_LEN..self.len,
            offsets: self.first..self.end,
        }
    }

    pub fn disk_bytes(&self) -> u64 {
        self.len + self.index_len
    }

    /// The bytes that the segment counts towards `history.max_size`. That is its whole size, unless
    /// it mostly holds other data, which must not push history out.
    pub fn history_size(&self, start_offset: Offset) -> u64 {
        let size = self.disk_bytes().min(Self::SLACK * self.history_bytes);
        if self.end > start_offset { size } else { 0 }
    }

    pub fn encode(&self, out: &mut Vec<u8>) {
        let fields = [
            self.number,
            self.first,
            self.end,
            self.time,
            self.len,
            self.messages,
            self.history_bytes,
            self.row_bytes,
        ];
        fields.into_iter().for_each(|field| out.put_varint(field));
    }

    pub fn decode(input: &mut Decoder) -> Result<Self, Malformed> {
        Ok(Self {
            number: input.varint()?,
            first: input.varint()?,
            end: input.varint()?,
            time: input.varint()?,
            len: input.varint()?,
            index_len: 0,
            messages: input.varint()?,
            history_bytes: input.varint()?,
            row_bytes: input.varint()?,
            is_compressed: false,
        })
    }
}

/// Where a block is, and the offsets that it covers.
pub struct Span {
    pub bytes: Range<u64>,
    pub offsets: Range<Offset>,
}

pub struct SegmentContents {
    pub summary: Summary,
    pub index: Index,
    /// This is set while the budgets' shares are being counted.
    pub counter: Option<ShareCounter>,
}

/// What a scan of a segment comes across.
pub enum ScanItem<'a> {
    Record(Record<&'a [u8]>, Range<u64>),
    Damage(Damage),
}

impl SegmentContents {
    pub fn new(salt: u64, summary: Summary) -> Self {
        Self {
            summary: Summary::empty(summary.number, summary.first, summary.time),
            index: Index::new(salt),
            counter: None,
        }
    }

    /// Does as `new` does, and counts shares by the budgets in force.
    pub fn counted(shared: &SharedLog, summary: Summary) -> Self {
        let budgets = shared.catalog.lock().budgets().clone();
        Self {
            counter: Some(ShareCounter::new(budgets, shared.trimmed())),
            ..Self::new(shared.salt, summary)
        }
    }

    pub fn shares(&self, segment: &Summary) -> Option<Arc<Shares>> {
        Some(Arc::new(self.counter.as_ref()?.shares(segment)))
    }

    /// Reads the first `expected.len` bytes of a segment whose other figures may be unknown.
    pub fn scan(
        file: &Handle,
        salt: u64,
        expected: Summary,
        visit: impl FnMut(ScanItem) -> Result<()>,
    ) -> Result<Self> {
        Self::new(salt, expected).read(file, salt, expected, visit)
    }

    /// Does as `scan` does, into contents that are still empty.
    pub fn read(
        self,
        file: &Handle,
        salt: u64,
        expected: Summary,
        mut visit: impl FnMut(ScanItem) -> Result<()>,
    ) -> Result<Self> {
        let mut contents = self;
        let mut walk = Walk::new(file, salt, HEADER_LEN..expected.len);
        while let Some(step) = walk.step()? {
            match step {
                WalkStep::Record {
                    record,
                    bytes,
                    footprint,
                    ..
                } => {
                    contents
                        .add(record, footprint)
                        .map_err(|_| file.unreadable())?;
                    visit(ScanItem::Record(record, bytes))?;
                }
                WalkStep::Damage { bytes, resumes_at } => {
                    let from = contents.summary.end;
                    let until = resumes_at.or((expected.end > from).then_some(expected.end));
                    contents.add_damage(&bytes);
                    let loss = Loss::Commands(from, until);
                    visit(ScanItem::Damage(Damage::new(file, bytes, loss)))?;
                }
            }
        }
        contents.summary.end = contents.summary.end.max(expected.end);
        Ok(contents)
    }

    /// Adds the segment's next record to the summary and the index.
    pub fn add(&mut self, record: Record<&[u8]>, footprint: Footprint) -> Result<(), Malformed> {
        let summary = &mut self.summary;
        let mut index = if footprint.is_shared {
            self.index.last_block()
        } else {
            let position = summary.len;
            summary.len += footprint.len;
            (self.index).add(position, footprint.plain_len, record.first, record.time)
        };
        let (mut messages, mut history_bytes, mut row_bytes) = (0, 0, 0);
        let mut entries = record.entries();
        let mut unread = entries.unread_len();
        while let Some(entry) = entries.read()? {
            let len = std::mem::replace(&mut unread, entries.unread_len()) - unread;
            match entry {
                Entry::Message(message) => {
                    messages += 1;
                    if message.in_history {
                        history_bytes += len;
                        if let Some(counter) = &mut self.counter {
                            counter.add(message.topic, message.offset, len as u64, &footprint);
                        }
                        index.add_topic(message.topic, message.offset, footprint.share(len as u64));
                    }
                }
                Entry::Row(_) => row_bytes += len,
                Entry::Note(_) => {}
            }
        }
        index.block.has_rows |= row_bytes > 0;
        if let Some(counter) = &mut self.counter {
            counter.end_record(summary.len - footprint.len, record.time, &footprint);
        }
        if history_bytes > 0 {
            summary.history_bytes += footprint.share((FRAME_HEADER_LEN + history_bytes) as u64);
        }
        summary.row_bytes += footprint.share(row_bytes as u64);
        summary.is_compressed |= footprint.is_block;
        summary.messages += messages;
        summary.end = entries.next_offset();
        summary.time = record.time;
        Ok(())
    }

    pub fn add_damage(&mut self, bytes: &Range<u64>) {
        let summary = &mut self.summary;
        let time = self.index.blocks().last().map_or(0, |_| summary.time);
        let len = bytes.end - bytes.start;
        let index = self.index.add(bytes.start, len, summary.end, time);
        index.block.is_damaged = true;
        if let Some(counter) = &mut self.counter {
            counter.add_damage(len);
            counter.end_record(bytes.start, summary.time, &Footprint::default());
        }
        summary.history_bytes += len;
        summary.len = bytes.end;
    }

    pub fn span(&self, block: usize) -> Option<Span> {
        let blocks = self.index.blocks();
        let (this, next) = (blocks.get(block)?, blocks.get(block + 1));
        Some(Span {
            bytes: this.position..next.map_or(self.summary.len, |next| next.position),
            offsets: this.first..next.map_or(self.summary.end, |next| next.first),
        })
    }

    /// The block that holds an offset, if the segment has that offset.
    pub fn block_of(&self, offset: Offset) -> usize {
        let blocks = self.index.blocks();
        (blocks.partition_point(|block| block.first <= offset)).saturating_sub(1)
    }

    /// Writes the index file and returns its length. If the disk is full, the index is rebuilt when
    /// it is next needed.
    pub fn store_index(&self, files: &Files) -> Result<u64> {
        let bytes = self.index.encode(self.summary.number, self.summary.len);
        match files.publish(FileName::Index(self.summary.number), &bytes) {
            Ok(_) => Ok(bytes.len() as u64),
            Err(error) if error.is_full() => Ok(0),
            Err(error) => Err(error),
        }
    }
}
