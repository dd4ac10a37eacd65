//! Asking for messages, and gathering the answer from records in memory or on disk.

use std::sync::Arc;

use super::Offset;
use super::codec::Malformed;
use super::entry::{Entry, Message, RawMessage, Record};
use crate::mqtt::topic;

/// Which messages to read. An answer stops at the first message that reaches a limit.
#[derive(Clone, Debug)]
pub enum Query {
    /// The messages at these ascending offsets, whether or not they are in history.
    Offsets {
        offsets: Vec<Offset>,
        max_bytes: usize,
    },
    /// The messages in history that match a filter.
    Scan {
        filter: Arc<str>,
        from: Offset,
        /// Whether checkpoints pin these messages, so that history's start offset does not matter.
        is_owed: bool,
        max_messages: usize,
        max_bytes: usize,
    },
}

impl Query {
    /// The offset below which the messages asked for may have been removed.
    pub(super) fn start_offset(&self, history_start: Offset) -> Offset {
        match self {
            Self::Scan { is_owed: false, .. } => history_start,
            _ => 1,
        }
    }
}

/// A message's fixed fields, and the lengths of its parts in a [`Found`]'s buffers.
#[derive(Debug)]
struct MessageHeader {
    offset: Offset,
    time: u64,
    expires_at: Option<u64>,
    origin: u64,
    topic: u32,
    properties: u32,
    payload: u32,
    qos: u8,
    retain: bool,
    in_history: bool,
    owed: bool,
}

/// The answer to a [`Query`]. It may be empty and still make progress: see [`Found::next`].
#[derive(Debug, Default)]
pub struct Found {
    slots: Vec<MessageHeader>,
    topics: String,
    bytes: Vec<u8>,
    slots_read: usize,
    topics_read: usize,
    bytes_read: usize,
    next: Offset,
    lost: bool,
}

impl Found {
    /// The first message that has not been advanced past.
    #[inline]
    pub fn peek(&self) -> Option<Message<'_>> {
        let slot = self.slots.get(self.slots_read)?;
        let (properties, rest) = self.bytes[self.bytes_read..].split_at(slot.properties as usize);
        Some(Message {
            offset: slot.offset,
            time: slot.time,
            topic: &self.topics[self.topics_read..self.topics_read + slot.topic as usize],
            qos: slot.qos,
            retain: slot.retain,
            in_history: slot.in_history,
            owed: slot.owed,
            expires_at: slot.expires_at,
            origin: slot.origin,
            properties,
            payload: &rest[..slot.payload as usize],
        })
    }

    #[inline]
    pub fn advance(&mut self) {
        if let Some(slot) = self.slots.get(self.slots_read) {
            self.slots_read += 1;
            self.topics_read += slot.topic as usize;
            self.bytes_read += slot.properties as usize + slot.payload as usize;
        }
    }

    /// Takes all the messages in turn.
    pub fn for_each(&mut self, mut visit: impl FnMut(&Message<'_>)) {
        while let Some(message) = self.peek() {
            visit(&message);
            self.advance();
        }
    }

    /// The offset to go on from. Everything asked for below it is either here or does not exist.
    pub fn next(&self) -> Offset {
        self.next
    }

    /// Whether retention or damage removed something between the start of the query and the first
    /// message here, or [`Found::next`] if there is none. An answer never spans such a hole.
    pub fn lost(&self) -> bool {
        self.lost
    }

    #[inline]
    fn push(&mut self, message: &Message) {
        self.topics.push_str(message.topic);
        self.bytes.extend_from_slice(message.properties);
        self.bytes.extend_from_slice(message.payload);
        self.slots.push(MessageHeader {
            offset: message.offset,
            time: message.time,
            expires_at: message.expires_at,
            origin: message.origin,
            topic: message.topic.len() as u32,
            properties: message.properties.len() as u32,
            payload: message.payload.len() as u32,
            qos: message.qos,
            retain: message.retain,
            in_history: message.in_history,
            owed: message.owed,
        });
    }

    /// The answer's size. Headers count, so that a byte limit also bounds empty messages.
    #[inline]
    fn size(&self) -> usize {
        self.topics.len() + self.bytes.len() + self.slots.len() * size_of::<MessageHeader>()
    }
}

enum Wanted<'q> {
    /// The offsets that have not been found yet.
    Offsets(&'q [Offset]),
    Matching(&'q str),
}

/// Answers a query from the records that it is shown, which come in order.
pub(super) struct Search<'q> {
    wanted: Wanted<'q>,
    max_messages: usize,
    max_bytes: usize,
    found: Found,
    is_done: bool,
}

impl<'q> Search<'q> {
    pub fn new(query: &'q Query, history_start: Offset) -> Self {
        let mut found = Found::default();
        let (wanted, max_messages, max_bytes) = match query {
            Query::Offsets { offsets, max_bytes } => {
                found.next = offsets.first().copied().unwrap_or(Offset::MAX);
                (Wanted::Offsets(offsets), offsets.len(), *max_bytes)
            }
            Query::Scan {
                filter,
                from,
                max_messages,
                max_bytes,
                ..
            } => {
                found.next = query.start_offset(history_start).max(*from);
                found.lost = found.next > (*from).max(1);
                (Wanted::Matching(filter), *max_messages, *max_bytes)
            }
        };
        Self {
            is_done: matches!(wanted, Wanted::Offsets([])),
            wanted,
            max_messages,
            max_bytes,
            found,
        }
    }

    /// The lowest offset that may still be wanted, or `None` once the answer is complete.
    pub fn position(&self) -> Option<Offset> {
        (!self.is_done).then_some(self.found.next)
    }

    pub fn filter(&self) -> Option<&'q str> {
        match self.wanted {
            Wanted::Matching(filter) => Some(filter),
            Wanted::Offsets(_) => None,
        }
    }

    pub fn examine(&mut self, record: Record<&[u8]>) -> Result<(), Malformed> {
        let mut entries = record.entries();
        while !self.is_done
            && let Some(entry) = entries.read()?
        {
            if let Entry::Message(message) = entry
                && message.offset >= self.found.next
            {
                self.consider(&message)?;
            }
        }
        self.pass(entries.next_offset());
        Ok(())
    }

    #[inline]
    fn consider(&mut self, message: &RawMessage) -> Result<(), Malformed> {
        self.pass(message.offset);
        if self.is_done || message.offset != self.found.next {
            return Ok(());
        }
        let message = message.checked()?;
        self.found.next = message.offset + 1;
        match &mut self.wanted {
            Wanted::Matching(filter) => {
                if !message.in_history || !topic::matches(filter, message.topic) {
                    return Ok(());
                }
            }
            Wanted::Offsets(offsets) => {
                offsets.split_off_first();
                match offsets.first() {
                    Some(&offset) => self.found.next = offset,
                    None => self.is_done = true,
                }
            }
        }
        self.found.push(&message);
        self.is_done |=
            self.found.slots.len() >= self.max_messages || self.found.size() >= self.max_bytes;
        Ok(())
    }

    /// Notes that every record below `offset` that could be of use has been shown.
    #[inline]
    pub fn pass(&mut self, offset: Offset) {
        if self.is_done || offset <= self.found.next {
            return;
        }
        match self.wanted {
            Wanted::Matching(_) => self.found.next = offset,
            Wanted::Offsets(_) => self.lose(offset),
        }
    }

    /// Notes that the messages from the last one shown up to `offset` are gone.
    #[cold]
    pub fn lose(&mut self, offset: Offset) {
        if self.is_done || offset <= self.found.next {
            return;
        }
        if !self.found.slots.is_empty() {
            self.is_done = true;
            return;
        }
        self.found.lost = true;
        self.found.next = offset;
        if let Wanted::Offsets(offsets) = &mut self.wanted {
            let (gone, rest) = offsets.split_at(offsets.partition_point(|&it| it < offset));
            let after_gone = gone.last().map_or(offset, |last| last + 1);
            self.found.next = rest.first().copied().unwrap_or(after_gone);
            self.is_done = rest.is_empty();
            *offsets = rest;
        }
    }

    pub fn finish(self) -> Found {
        self.found
    }
}
