//! A node's commands, from when they are proposed until they are read back from the stream.

use std::collections::VecDeque;

use bytes::Bytes;

use super::chain::KEPT_HASHES;
use super::entry::{ENVELOPE_BYTES, Header};
use super::pieces::MAX_COMMAND_BYTES;
use super::wire::{self, Control};
use crate::broker::state::turn_work;
use crate::store::Now;

/// An entry ends with the command before the one that takes it past this. It is applied under the
/// lock, and becomes one record of the log.
const ENTRY_BYTES: usize = 128 << 10;
/// It also ends before the command that takes it past this many turns' work.
const ENTRY_TURNS: usize = 4;
/// Every client's commands wait behind those on their way, so those are kept to this many turns.
const PENDING_TURNS: usize = 8;
/// This is more than a piece or a join takes beside its bytes.
const FRAMING_BYTES: usize = 128;
/// Clients are not read from while this many entries wait to be taken.
const MAX_UNSENT_ENTRIES: usize = 32;

#[derive(Default)]
pub struct Proposals {
    /// The most that a command may take and still be whole. It is 0 until NATS has said.
    max_command_bytes: usize,
    /// The commands of entries to come. The last is still growing.
    unsent: VecDeque<Vec<u8>>,
    /// How many commands the last of them has.
    pub waiting_commands: usize,
    unconfirmed: VecDeque<Bytes>,
    /// The work of each entry, the unconfirmed ones first, and its sum.
    work: VecDeque<usize>,
    total_work: usize,
    taken: u64,
}

impl Proposals {
    /// Returns false if the limit has fallen below an entry that is already made.
    pub fn set_max_entry_bytes(&mut self, bytes: usize) -> bool {
        let max = bytes.saturating_sub(ENVELOPE_BYTES).max(2 * FRAMING_BYTES);
        std::mem::replace(&mut self.max_command_bytes, max) <= max
            || (self.unsent.iter().all(|it| it.len() <= max)
                && self.unconfirmed.iter().all(|it| it.len() <= bytes))
    }

    /// Whether a join that holds this many bytes fits an entry.
    pub fn fits(&self, bytes: usize) -> bool {
        bytes + FRAMING_BYTES <= self.max_command_bytes
    }

    /// Forgets everything, for a new incarnation.
    pub fn reset(&mut self) {
        *self = Self {
            max_command_bytes: self.max_command_bytes,
            ..Self::default()
        };
    }

    /// Makes sure that there is an entry to take, though it may be empty.
    pub fn open_entry(&mut self) -> &mut Vec<u8> {
        if self.unsent.is_empty() {
            self.unsent.push_back(Vec::new());
            self.work.push_back(0);
        }
        self.unsent.back_mut().expect("one was just added")
    }

    /// Returns false, and queues nothing, if the command is over `MAX_COMMAND_BYTES`.
    #[inline]
    pub fn push(&mut self, work: usize, encode: impl FnOnce(&mut Vec<u8>)) -> bool {
        let max = self.max_command_bytes;
        let is_too_much =
            work > 0 && (self.work.back()).is_some_and(|it| it + work > ENTRY_TURNS * turn_work());
        let entry = self.open_entry();
        let start = entry.len();
        encode(entry);
        if entry.len() - start > max {
            let command = entry.split_off(start);
            return self.push_pieces(work, &command);
        }
        if start > 0 && (is_too_much || entry.len() > ENTRY_BYTES.min(max)) {
            let next = entry.split_off(start);
            self.unsent.push_back(next);
            self.work.push_back(0);
            self.waiting_commands = 0;
        }
        self.waiting_commands += 1;
        *self.work.back_mut().expect("an entry is open") += work;
        self.total_work += work;
        true
    }

    /// Pieces are no larger than other entries, so that those of other nodes pass between them.
    #[cold]
    fn push_pieces(&mut self, work: usize, command: &[u8]) -> bool {
        // Before NATS has said what fits, nothing that is queued would be sent.
        if command.len() > MAX_COMMAND_BYTES || self.max_command_bytes == 0 {
            return false;
        }
        // The open entry would keep the whole command's room.
        self.open_entry().shrink_to_fit();
        let size = self.max_command_bytes.min(ENTRY_BYTES) - FRAMING_BYTES;
        let mut pieces = command.chunks(size).peekable();
        while let Some(bytes) = pieces.next() {
            let is_last = pieces.peek().is_none();
            let piece = Control::Piece { bytes, is_last };
            self.push(if is_last { work } else { 0 }, |out| {
                wire::put_control(out, &piece)
            });
        }
        true
    }

    #[inline]
    pub fn has_unsent(&self) -> bool {
        !self.unsent.is_empty()
    }

    pub fn has_full_entry(&self) -> bool {
        self.unsent.len() > 1
    }

    pub fn is_idle(&self) -> bool {
        self.unsent.is_empty() && self.unconfirmed.is_empty()
    }

    #[inline]
    pub fn is_backed_up(&self) -> bool {
        self.unsent.len() >= MAX_UNSENT_ENTRIES
    }

    #[inline]
    pub fn is_busy(&self) -> bool {
        self.total_work >= PENDING_TURNS * turn_work()
    }

    /// Takes the next entry. `header` is given its number.
    pub fn cut<'a>(&mut self, header: impl FnOnce(u64) -> Header<'a>) -> Option<Bytes> {
        let commands = self.unsent.pop_front()?;
        if self.unsent.is_empty() {
            self.waiting_commands = 0;
        }
        self.taken += 1;
        let entry = Bytes::from(header(self.taken).encode(&commands));
        self.unconfirmed.push_back(entry.clone());
        Some(entry)
    }

    pub fn unconfirmed(&self) -> impl ExactSizeIterator<Item = Bytes> {
        self.unconfirmed.iter().cloned()
    }

    pub fn oldest_unconfirmed_number(&self) -> Option<u64> {
        let count = self.unconfirmed.len() as u64;
        (count > 0).then(|| self.taken - count + 1)
    }

    /// Gives the unconfirmed entries a later time. Whichever copy is ordered first counts.
    pub fn redate(&mut self, now: Now) {
        for entry in &mut self.unconfirmed {
            let (header, commands) = Header::decode(entry, 0).expect("`cut` encoded it");
            *entry = Header { now, ..header }.encode(commands).into();
        }
    }

    /// Moves entries that are too old to be judged onto the node's present past, which extends the
    /// one that they were written on.
    pub fn rebase(&mut self, applied: u64, hash: u64) {
        for entry in &mut self.unconfirmed {
            let (header, commands) = Header::decode(entry, 0).expect("`cut` encoded it");
            if applied - header.applied >= KEPT_HASHES / 2 {
                *entry = Header {
                    applied,
                    hash,
                    ..header
                }
                .encode(commands)
                .into();
            }
        }
    }

    /// The oldest unconfirmed entry has been applied.
    pub fn confirm(&mut self) {
        if self.unconfirmed.pop_front().is_some() {
            self.total_work -= self.work.pop_front().expect("each entry has its work");
        }
    }
}
