//! A segment: one file of records, with what is known of its contents.

use std::ops::Range;

use super::Offset;
use super::codec::{Decoder, Encode, Malformed};
use super::damage::{Damage, Loss};
use super::entry::{Entry, Record};
use super::error::Result;
use super::files::{Files, Handle};
use super::format::{HEADER_LEN, Header, Name, Start};
use super::frame::{FRAME_HEADER_LEN, Step, Walk};
use super::index::Index;

#[derive(Clone, Copy, Debug)]
pub struct SegmentHeader {
    pub number: u64,
    pub first: Offset,
    pub making: Making,
}

/// How a segment's file came to be, with the length that shows a file that was cut short.
#[derive(Clone, Copy, Debug)]
pub enum Making {
    Appended {
        previous_len: u64,
    },
    /// It replaces the segments from its own number to `last`.
    Rewritten {
        len: u64,
        last: u64,
    },
}

impl SegmentHeader {
    pub fn encode(self, salt: u64) -> Vec<u8> {
        let fields = match self.making {
            Making::Appended { previous_len } => [self.number, self.first, 0, previous_len],
            Making::Rewritten { len, last } => [self.number, self.first, last, len],
        };
        Header { salt, fields }.encode()
    }

    pub fn read(file: &Handle) -> Result<Option<Self>> {
        Ok(Start::read(file)?.header().and_then(|header| {
            let [number, first, last, len] = header.fields;
            let making = match last {
                0 => Making::Appended { previous_len: len },
                _ => Making::Rewritten { len, last },
            };
            (*file.name() == Name::Segment(number)).then_some(Self {
                number,
                first,
                making,
            })
        }))
    }
}

/// All that stays in memory of a segment that nobody reads.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Summary {
    pub number: u64,
    pub first: Offset,
    /// The offset after its last.
    pub end: Offset,
    /// That of its last record.
    pub time: u64,
    pub len: u64,
    pub index_len: u64,
    pub messages: u64,
    /// What its messages in history take. Damaged bytes count, as they may have been such.
    pub history_bytes: u64,
    pub row_bytes: u64,
}

impl Summary {
    /// Above the floor, a segment is rewritten once it is this many times what it must keep.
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

    /// All of its records.
    pub fn span(&self) -> Span {
        Span {
            bytes: HEADER_LEN..self.len,
            offsets: self.first..self.end,
        }
    }

    pub fn disk_bytes(&self) -> u64 {
        self.len + self.index_len
    }

    /// What it counts towards `history.max_size`: all that it takes, unless it is mostly other
    /// things, which must not push history out.
    pub fn history_size(&self, floor: Offset) -> u64 {
        let size = self.disk_bytes().min(Self::SLACK * self.history_bytes);
        if self.end > floor { size } else { 0 }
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
        })
    }
}

/// Where a block is, and the offsets that it covers.
pub struct Span {
    pub bytes: Range<u64>,
    pub offsets: Range<Offset>,
}

pub struct Contents {
    pub summary: Summary,
    pub index: Index,
}

/// What a scan of a segment comes across.
pub enum Seen<'a> {
    Record(Record<&'a [u8]>, Range<u64>),
    Damage(Damage),
}

impl Contents {
    pub fn new(salt: u64, summary: Summary) -> Self {
        Self {
            summary: Summary::empty(summary.number, summary.first, summary.time),
            index: Index::new(salt),
        }
    }

    /// Reads the first `expected.len` bytes of a segment whose other figures may be unknown.
    pub fn scan(
        file: &Handle,
        salt: u64,
        expected: Summary,
        mut visit: impl FnMut(Seen) -> Result<()>,
    ) -> Result<Self> {
        let mut contents = Self::new(salt, expected);
        let mut walk = Walk::new(file, salt, HEADER_LEN..expected.len);
        while let Some(step) = walk.step()? {
            match step {
                Step::Record { record, bytes, .. } => {
                    contents.add(record).map_err(|_| file.unreadable())?;
                    visit(Seen::Record(record, bytes))?;
                }
                Step::Damage { bytes, resumes_at } => {
                    let from = contents.summary.end;
                    let until = resumes_at.or((expected.end > from).then_some(expected.end));
                    contents.add_damage(&bytes);
                    let loss = Loss::Commands(from, until);
                    visit(Seen::Damage(Damage::new(file, bytes, loss)))?;
                }
            }
        }
        contents.summary.end = contents.summary.end.max(expected.end);
        Ok(contents)
    }

    /// Accounts for the record that follows those it has.
    pub fn add(&mut self, record: Record<&[u8]>) -> Result<(), Malformed> {
        let summary = &mut self.summary;
        let bytes = summary.len..summary.len + (FRAME_HEADER_LEN + record.body.len()) as u64;
        let mut index = self.index.add(&bytes, record.first, record.time);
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
                        index.add_topic(message.topic);
                    }
                }
                Entry::Row(_) => row_bytes += len,
                Entry::Note(_) => {}
            }
        }
        index.block.has_rows |= row_bytes > 0;
        if history_bytes > 0 {
            summary.history_bytes += (FRAME_HEADER_LEN + history_bytes) as u64;
        }
        summary.row_bytes += row_bytes as u64;
        summary.messages += messages;
        summary.end = entries.next_offset();
        summary.time = record.time;
        summary.len = bytes.end;
        Ok(())
    }

    fn add_damage(&mut self, bytes: &Range<u64>) {
        let summary = &mut self.summary;
        let time = self.index.blocks().last().map_or(0, |_| summary.time);
        self.index.add(bytes, summary.end, time).block.is_damaged = true;
        summary.history_bytes += bytes.end - bytes.start;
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

    /// The block that has an offset, if any has.
    pub fn block_of(&self, offset: Offset) -> usize {
        let blocks = self.index.blocks();
        (blocks.partition_point(|block| block.first <= offset)).saturating_sub(1)
    }

    /// Writes the index file and returns its length. Without room for it, it is built again when
    /// it is needed.
    pub fn store_index(&self, files: &Files) -> Result<u64> {
        let bytes = self.index.encode(self.summary.number, self.summary.len);
        match files.publish(Name::Index(self.summary.number), &bytes) {
            Ok(_) => Ok(bytes.len() as u64),
            Err(error) if error.is_full() => Ok(0),
            Err(error) => Err(error),
        }
    }
}
