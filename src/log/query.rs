//! Asking for messages, and gathering the answer from records in memory or on disk.

use std::ops::Range;
use std::sync::Arc;

use super::Offset;
use super::budget::Trimmed;
use super::codec::Malformed;
use super::entry::{Entry, Message, RawMessage, Record};
use super::erasure::Erasures;
use crate::mqtt::topic;

/// A message of this size is an answer by itself, so that readers with different neighbours can share it.
const LARGE_BYTES: usize = 64 << 10;

/// Which messages to read. An answer goes past `max_bytes` only if it is a single message.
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

/// A message's fixed fields, and where its parts are in the buffers of [`Messages`].
#[derive(Debug)]
struct MessageHeader {
    offset: Offset,
    time: u64,
    expires_at: Option<u64>,
    origin: u64,
    topic: Range<u32>,
    /// Its properties start at the first of these, and its payload is between the other two.
    bounds: [u32; 3],
    qos: u8,
    retain: bool,
    in_history: bool,
    owed: bool,
}

/// Copies of messages, in order of offset. Several answers may share them.
#[derive(Debug, Default)]
pub struct Messages {
    headers: Vec<MessageHeader>,
    topics: String,
    bytes: Vec<u8>,
}

impl Messages {
    pub fn len(&self) -> usize {
        self.headers.len()
    }

    /// All their properties and payloads.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Their size as a query counts it. Headers count, so that it also bounds empty messages.
    #[inline]
    pub fn content_len(&self) -> usize {
        self.topics.len() + self.bytes.len() + self.len() * size_of::<MessageHeader>()
    }

    /// The memory that they take.
    pub fn size(&self) -> usize {
        let headers = self.headers.capacity() * size_of::<MessageHeader>();
        self.topics.capacity() + self.bytes.capacity() + headers
    }

    pub fn is_one_large(&self) -> bool {
        self.len() == 1 && self.content_len() >= LARGE_BYTES
    }

    /// How many of these ascending offsets are here, before one that is not.
    pub fn count_leading(&self, offsets: &[Offset]) -> usize {
        let start = offsets.first().map_or(0, |&first| self.index_of(first));
        let mut here = self.offsets().skip(start);
        let is_here = |&&wanted: &&Offset| here.find(|&it| it >= wanted) == Some(wanted);
        offsets.iter().take_while(is_here).count()
    }

    pub fn at(&self, offset: Offset) -> Option<Message<'_>> {
        let index = self.index_of(offset);
        (self.headers.get(index)?.offset == offset).then(|| self.get(index))
    }

    fn offsets(&self) -> impl Iterator<Item = Offset> {
        self.headers.iter().map(|it| it.offset)
    }

    fn index_of(&self, offset: Offset) -> usize {
        self.headers.partition_point(|it| it.offset < offset)
    }

    #[inline]
    fn get(&self, index: usize) -> Message<'_> {
        let header = &self.headers[index];
        let [properties, payload, end] = header.bounds.map(|it| it as usize);
        Message {
            offset: header.offset,
            time: header.time,
            topic: &self.topics[header.topic.start as usize..header.topic.end as usize],
            qos: header.qos,
            retain: header.retain,
            in_history: header.in_history,
            owed: header.owed,
            expires_at: header.expires_at,
            origin: header.origin,
            properties: &self.bytes[properties..payload],
            payload: &self.bytes[payload..end],
        }
    }

    #[inline]
    fn push(&mut self, message: &Message) {
        let (topic, properties) = (self.topics.len() as u32, self.bytes.len() as u32);
        let payload = properties + message.properties.len() as u32;
        self.topics.push_str(message.topic);
        self.bytes
            .reserve(message.properties.len() + message.payload.len());
        self.bytes.extend_from_slice(message.properties);
        self.bytes.extend_from_slice(message.payload);
        self.headers.push(MessageHeader {
            offset: message.offset,
            time: message.time,
            expires_at: message.expires_at,
            origin: message.origin,
            topic: topic..self.topics.len() as u32,
            bounds: [properties, payload, self.bytes.len() as u32],
            qos: message.qos,
            retain: message.retain,
            in_history: message.in_history,
            owed: message.owed,
        });
    }
}

/// The answer to a [`Query`]. It may be empty and still make progress: see [`Found::next`].
#[derive(Debug, Default)]
pub struct Found {
    messages: Arc<Messages>,
    unread: Range<usize>,
    next: Offset,
    lost: bool,
}

impl Found {
    /// An answer for ascending offsets that `messages` all has. It also gives those between them.
    pub fn among(messages: Arc<Messages>, offsets: &[Offset]) -> Self {
        let first = offsets.first().copied().unwrap_or(0);
        let next = offsets.last().map_or(first, |last| last + 1);
        Self {
            unread: messages.index_of(first)..messages.index_of(next),
            messages,
            next,
            lost: false,
        }
    }

    pub fn messages(&self) -> &Arc<Messages> {
        &self.messages
    }

    /// Gives up its own copy if `other` has the same messages. Returns whether it has.
    pub fn swap_if_same(&mut self, other: Arc<Messages>) -> bool {
        let is_same = self.messages.offsets().eq(other.offsets());
        if is_same {
            self.messages = other;
        }
        is_same
    }

    /// The first message that has not been advanced past.
    #[inline]
    pub fn peek(&self) -> Option<Message<'_>> {
        (!self.unread.is_empty()).then(|| self.messages.get(self.unread.start))
    }

    #[inline]
    pub fn advance(&mut self) {
        self.unread.next();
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
}

enum Wanted<'q> {
    /// The offsets that have not been found yet.
    Offsets(&'q [Offset]),
    Matching(&'q str),
}

/// Answers a query from the records that it is shown, which come in order.
pub(super) struct Search<'q> {
    wanted: Wanted<'q>,
    erasures: &'q Erasures,
    is_owed: bool,
    max_messages: usize,
    max_bytes: usize,
    messages: Messages,
    next: Offset,
    lost: bool,
    is_done: bool,
}

impl<'q> Search<'q> {
    pub fn new(query: &'q Query, trimmed: &Trimmed, erasures: &'q Erasures) -> Self {
        let next;
        let (wanted, max_messages, max_bytes) = match query {
            Query::Offsets { offsets, max_bytes } => {
                next = offsets.first().copied().unwrap_or(Offset::MAX);
                (Wanted::Offsets(offsets), offsets.len(), *max_bytes)
            }
            Query::Scan {
                filter,
                from,
                max_messages,
                max_bytes,
                ..
            } => {
                next = (*from).max(1);
                (Wanted::Matching(filter), *max_messages, *max_bytes)
            }
        };
        let mut search = Self {
            is_owed: !matches!(query, Query::Scan { is_owed: false, .. }),
            is_done: matches!(wanted, Wanted::Offsets([])),
            wanted,
            erasures,
            max_messages,
            max_bytes,
            messages: Messages::default(),
            next,
            lost: false,
        };
        search.pass_trimmed(trimmed);
        search
    }

    /// Moves past where retention has left nothing that is wanted. Where it has left some, because
    /// the filter spans budgets, the caller must ask [`Trimmed`] what is hidden and what is lost.
    pub fn pass_trimmed(&mut self, trimmed: &Trimmed) {
        if let Some(filter) = self
            .filter()
            .filter(|_| !self.is_owed && self.next < trimmed.end())
        {
            self.lose(trimmed.lost_below(filter));
            self.pass(trimmed.start());
        }
    }

    /// The lowest offset that may still be wanted, or `None` once the answer is complete.
    pub fn position(&self) -> Option<Offset> {
        (!self.is_done).then_some(self.next)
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
                && message.offset >= self.next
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
        if self.is_done || message.offset != self.next {
            return Ok(());
        }
        let mut message = message.checked()?;
        if self.erasures.hide(&message) {
            message = message.stub();
        }
        if let Wanted::Matching(filter) = self.wanted
            && !(message.in_history && topic::matches(filter, message.topic))
        {
            self.next += 1;
            return Ok(());
        }
        let size = message.size() + size_of::<MessageHeader>();
        let goes_alone = size >= LARGE_BYTES || size >= self.max_bytes;
        if self.messages.len() > 0
            && (goes_alone || self.messages.content_len() + size > self.max_bytes)
        {
            self.is_done = true;
            return Ok(());
        }
        self.messages.push(&message);
        self.next += 1;
        if let Wanted::Offsets(offsets) = &mut self.wanted {
            offsets.split_off_first();
            self.next = offsets.first().copied().unwrap_or(self.next);
        }
        self.is_done = goes_alone
            || self.messages.len() >= self.max_messages
            || matches!(self.wanted, Wanted::Offsets([]));
        Ok(())
    }

    /// Notes that every record below `offset` that could be of use has been shown.
    #[inline]
    pub fn pass(&mut self, offset: Offset) {
        if self.is_done || offset <= self.next {
            return;
        }
        match self.wanted {
            Wanted::Matching(_) => self.next = offset,
            Wanted::Offsets(_) => self.lose(offset),
        }
    }

    /// Notes that the messages from the last one shown up to `offset` are gone.
    #[cold]
    pub fn lose(&mut self, offset: Offset) {
        if self.is_done || offset <= self.next {
            return;
        }
        if self.messages.len() > 0 {
            self.is_done = true;
            return;
        }
        self.lost = true;
        self.next = offset;
        if let Wanted::Offsets(offsets) = &mut self.wanted {
            let (gone, rest) = offsets.split_at(offsets.partition_point(|&it| it < offset));
            let after_gone = gone.last().map_or(offset, |last| last + 1);
            self.next = rest.first().copied().unwrap_or(after_gone);
            self.is_done = rest.is_empty();
            *offsets = rest;
        }
    }

    pub fn finish(self) -> Found {
        Found {
            unread: 0..self.messages.len(),
            messages: Arc::new(self.messages),
            next: self.next,
            lost: self.lost,
        }
    }
}
