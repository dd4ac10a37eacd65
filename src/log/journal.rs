//! The head of the log, in memory: where commands are appended and recent messages are read.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use bytes::Bytes;

use super::budget::Trimmed;
use super::catalog::SharedTrimmed;
use super::entry::{Message, Note, Record, Row};
use super::erasure::{self, Erasure, Erasures, SharedErasures};
use super::live_set::Cursors;
use super::pinned::PinnedOffsets;
use super::query::{Found, Query, Search};
use super::{DiskPosition, Jump, Offset, Ticket};

/// A record ends with the first command that takes it to either limit. Reading one message costs
/// a pass over its record, and the topic index tells records apart, not messages.
const RECORD_BYTES: usize = 16 * 1024;
const RECORD_MESSAGES: u64 = 256;
/// A full record keeps its buffer, which has room for the message that takes it past the limit.
const OPEN_CAPACITY: usize = RECORD_BYTES + RECORD_BYTES / 4;

/// How much is kept after it is written, for subscribers that are slightly behind.
const WRITTEN_TAIL_BYTES: usize = 2 * 1024 * 1024;

/// How much one read looks through, since it runs under the core's lock.
const READ_EFFORT_BYTES: usize = 256 * 1024;

/// The memory that a record takes beside its body.
const RECORD_OVERHEAD: usize = 64;

type SharedRecord = Record<Bytes>;

/// Where the writer reports the place on disk that a checkpoint marks, and how many bytes it
/// had written by then.
pub(super) type Mark = Arc<OnceLock<(DiskPosition, u64)>>;

/// Collects commands into batches. [`Journal::seal`] and [`Journal::checkpoint`] may be called only
/// between commands.
#[derive(Debug)]
pub struct Journal {
    open: Record<Vec<u8>>,
    next_offset: Offset,
    /// Finished records: those written, then those sealed, then `unsealed.records`.
    tail: VecDeque<SharedRecord>,
    written_bytes: usize,
    unsealed: Batch,
    /// What has been trimmed, and where the other threads find the same.
    trimmed: Arc<Trimmed>,
    shared_trimmed: SharedTrimmed,
    pub(super) erasures: Arc<SharedErasures>,
    pub(super) jump: Option<(Jump, Offset)>,
    pub(super) max_unsealed: usize,
}

/// A new, empty log with no disk behind it.
impl Default for Journal {
    fn default() -> Self {
        Self::resume(1, 0, SharedTrimmed::default())
    }
}

impl Journal {
    pub(super) fn resume(next_offset: Offset, time: u64, shared_trimmed: SharedTrimmed) -> Self {
        let trimmed = shared_trimmed.lock().clone();
        Self {
            open: Record {
                first: next_offset,
                time,
                body: Vec::new(),
            },
            next_offset,
            tail: VecDeque::new(),
            written_bytes: 0,
            unsealed: Batch::new(Ticket(1)),
            trimmed,
            shared_trimmed,
            erasures: Arc::default(),
            jump: None,
            max_unsealed: 8 << 20,
        }
    }

    /// If the folder is a restored copy, the jump that offsets made at this start, and from where.
    /// Other counters must make the same jump in the first commit.
    pub fn jump(&self) -> Option<(Jump, Offset)> {
        self.jump
    }

    /// How many bytes may wait for the writer before publishers should be paused.
    #[inline]
    pub fn max_unsealed(&self) -> usize {
        self.max_unsealed
    }

    /// Starts a command. A crash keeps all that is added until the next call, or none of it.
    #[inline]
    pub fn begin(&mut self, time: u64) {
        if time > self.open.time
            || self.open.body.len() >= RECORD_BYTES
            || self.next_offset - self.open.first >= RECORD_MESSAGES
        {
            self.finish_record();
            self.open.time = self.open.time.max(time);
        }
    }

    /// Adds a message, whose own `offset` and `time` are ignored.
    #[inline]
    pub fn append(&mut self, message: &Message) -> Offset {
        let body = &mut self.open.body;
        if message.size() > body.len() / 4 && message.size() > body.capacity() - body.len() {
            // Doubling the buffer for a large message would only move it again when it is trimmed.
            body.reserve_exact(message.size() + RECORD_OVERHEAD);
        }
        message.encode(body);
        self.next_offset += 1;
        self.next_offset - 1
    }

    pub fn put(&mut self, table: u8, key: &[u8], value: &[u8]) {
        let value = Some(value);
        Row { table, key, value }.encode(&mut self.open.body);
    }

    pub fn delete(&mut self, table: u8, key: &[u8]) {
        let value = None;
        Row { table, key, value }.encode(&mut self.open.body);
    }

    #[inline]
    pub fn next_offset(&self) -> Offset {
        self.next_offset
    }

    /// The current command's time, which never goes backwards.
    #[inline]
    pub fn time(&self) -> u64 {
        self.open.time
    }

    /// The ticket whose sync puts everything added so far on disk.
    #[inline]
    pub fn ticket(&self) -> Ticket {
        Ticket(self.unsealed.ticket.0 - u64::from(self.unsealed_bytes() == 0))
    }

    #[inline]
    pub fn unsealed_bytes(&self) -> usize {
        self.unsealed.len + self.open.body.len()
    }

    /// Takes all that was added since the last call, for the writer.
    pub fn seal(&mut self) -> Option<Batch> {
        self.finish_record();
        let next = Batch::new(Ticket(self.unsealed.ticket.0 + 1));
        (self.unsealed.len > 0).then(|| std::mem::replace(&mut self.unsealed, next))
    }

    /// Frees the memory of a batch that has been written. Batches return in order.
    pub fn written(&mut self, batch: Batch) {
        self.written_bytes += batch.len;
        while self.written_bytes > WRITTEN_TAIL_BYTES
            && let Some(record) = self.tail.pop_front()
        {
            self.written_bytes -= record.body.len() + RECORD_OVERHEAD;
        }
    }

    /// Answers a query from memory. Returns `None` if the query starts on disk.
    pub fn read(&self, query: &Query) -> Option<Found> {
        let erasures = self.erasures();
        let mut search = Search::new(query, &self.trimmed, &erasures);
        let oldest = self.tail.front().map_or(self.open.first, |r| r.first);
        // A wipe does not reach the records in memory.
        if search
            .position()
            .is_some_and(|start| start < oldest.max(erasures.wiped_below))
        {
            return None;
        }
        let (mut unseen, mut effort) = (0, 0);
        while let Some(position) = search.position()
            && position < self.next_offset
            && effort < READ_EFFORT_BYTES
        {
            let at = if position >= self.open.first {
                self.tail.len()
            } else {
                unseen.max(self.tail.partition_point(|r| r.first <= position) - 1)
            };
            let record = match self.tail.get(at) {
                Some(record) => record.borrowed(),
                None => self.open.borrowed(),
            };
            search
                .examine(record)
                .expect("the journal encoded this record");
            effort += record.body.len() + RECORD_OVERHEAD;
            unseen = at + 1;
        }
        Some(search.finish())
    }

    /// The offset at which history starts.
    #[inline]
    pub fn history_start(&self) -> Offset {
        self.trimmed.start()
    }

    #[inline]
    pub fn trimmed(&self) -> &Arc<Trimmed> {
        &self.trimmed
    }

    /// Trims history, as part of the current command. The log itself stores only where history
    /// starts, so the caller stores the rest in a row, and gives it back after a start.
    pub fn set_trimmed(&mut self, trimmed: Trimmed) {
        if trimmed.start() > self.history_start() {
            Note::StartOffset(trimmed.start()).encode(&mut self.open.body);
        }
        self.trimmed = Arc::new(trimmed.starting_at(self.history_start()));
        *self.shared_trimmed.lock() = self.trimmed.clone();
    }

    pub fn erasures(&self) -> Arc<Erasures> {
        self.erasures.current()
    }

    /// Hides messages from every read that begins later, as part of the current command. The compactor
    /// then takes them out of the files, and with them all old values of rows.
    pub fn erase(&mut self, erasure: Erasure) {
        let row = erasure.encode();
        let serial = self.erasures.add(erasure).to_be_bytes();
        self.put(erasure::TABLE, &serial, &row);
        self.put(erasure::TABLE, &[], &serial);
    }

    /// Marks this position as one that recovery can start from.
    pub fn checkpoint(&mut self) -> Checkpoint {
        // Restating the start offset gives the mark a record to follow, even if nothing is new.
        let start_offset = self.history_start();
        Note::StartOffset(start_offset).encode(&mut self.open.body);
        self.finish_record();
        let mark = Mark::default();
        let records = self.unsealed.records.len();
        self.unsealed.marks.push((records, mark.clone()));
        Checkpoint {
            ticket: self.ticket(),
            mark,
            trimmed: self.trimmed.clone(),
            next_offset: self.next_offset,
            time: self.open.time,
            erasures: self.erasures(),
            pinned: PinnedOffsets::default(),
            cursors: None,
        }
    }

    fn finish_record(&mut self) {
        if self.open.body.is_empty() {
            return;
        }
        let body = match self.open.body.len() < RECORD_BYTES {
            true => Bytes::copy_from_slice(&self.open.body),
            false => std::mem::replace(&mut self.open.body, Vec::with_capacity(OPEN_CAPACITY))
                .into_boxed_slice()
                .into(),
        };
        let record = Record {
            first: self.open.first,
            time: self.open.time,
            body,
        };
        self.open.first = self.next_offset;
        self.open.body.clear();

        self.unsealed.len += record.body.len() + RECORD_OVERHEAD;
        self.unsealed.records.push(record.clone());
        self.tail.push_back(record);
    }
}

/// The records of one group commit.
#[derive(Debug)]
pub struct Batch {
    ticket: Ticket,
    len: usize,
    pub(super) records: Vec<SharedRecord>,
    /// The checkpoints' marks, each with the number of records that come before it.
    pub(super) marks: Vec<(usize, Mark)>,
    /// How many of the records have been written, so that a retry goes on from there.
    pub(super) records_written: usize,
}

impl Batch {
    fn new(ticket: Ticket) -> Self {
        Self {
            ticket,
            len: 0,
            records: Vec::new(),
            marks: Vec::new(),
            records_written: 0,
        }
    }

    /// The entries that recovery would read from this batch.
    #[cfg(test)]
    pub fn entries(&self) -> Vec<super::Recovered<'_>> {
        let mut all = Vec::new();
        for record in &self.records {
            let mut entries = record.borrowed().entries();
            while let Some(entry) = entries.read().unwrap() {
                all.extend(entry.recovered().unwrap());
            }
        }
        all
    }
}

/// A position in the log, with the messages that are still owed there.
pub struct Checkpoint {
    ticket: Ticket,
    pub(super) mark: Mark,
    pub(super) trimmed: Arc<Trimmed>,
    pub(super) next_offset: Offset,
    pub(super) time: u64,
    pub(super) erasures: Arc<Erasures>,
    pub(super) pinned: PinnedOffsets,
    pub(super) cursors: Option<Box<dyn Cursors>>,
}

impl Checkpoint {
    /// Pins messages that are still owed. Every checkpoint must pin them all, in any order and
    /// overlapping or not: whatever is neither pinned nor in history may be removed.
    pub fn pin(&mut self, offsets: Range<Offset>) {
        self.pinned.add(offsets);
    }

    /// Pins what these cursors have yet to read, even if history has been trimmed past them.
    pub fn pin_for(&mut self, cursors: impl Cursors + 'static) {
        self.cursors = Some(Box::new(cursors));
    }

    /// The ticket that must be synced before the checkpoint is given to the compactor.
    pub fn ticket(&self) -> Ticket {
        self.ticket
    }
}
