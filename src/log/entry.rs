//! What a record holds: messages, rows and the log's own notes, one after another.

use super::Offset;
use super::codec::{Decoder, Encode, Malformed};

// A message's tag is its QoS and these flags. A QoS of 3 marks the other kinds of entry.
const QOS: u8 = 0b11;
const RETAIN: u8 = 1 << 2;
const IN_HISTORY: u8 = 1 << 3;
const OWED: u8 = 1 << 4;
const HAS_EXPIRY: u8 = 1 << 5;
const HAS_ORIGIN: u8 = 1 << 6;
const HAS_PROPERTIES: u8 = 1 << 7;

const PUT: u8 = 0x03;
const DELETE: u8 = 0x07;
const START_OFFSET: u8 = 0x0b;
const SKIP: u8 = 0x0f;
const CLOSED: u8 = 0x13;

/// A published message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Message<'a, Topic = &'a str> {
    pub offset: Offset,
    /// The log's time when the message was appended.
    pub time: u64,
    pub topic: Topic,
    pub qos: u8,
    pub retain: bool,
    /// Whether the message is in history, and so can be replayed.
    pub in_history: bool,
    /// Whether a durable backlog holds the message.
    pub owed: bool,
    pub expires_at: Option<u64>,
    /// The publisher's session number, or 0. A dead letter has no publisher, and has its original's time here.
    pub origin: u64,
    pub properties: &'a [u8],
    pub payload: &'a [u8],
}

impl Message<'_> {
    #[inline]
    pub fn has_expired(&self, clock: u64) -> bool {
        self.expires_at.is_some_and(|at| at <= clock)
    }

    /// The size of the message's topic, properties and payload in bytes.
    #[inline]
    pub fn size(&self) -> usize {
        self.topic.len() + self.properties.len() + self.payload.len()
    }
}

/// A message whose topic is not yet known to be text, which most passes over a record never need.
pub(super) type RawMessage<'a> = Message<'a, &'a [u8]>;

impl<'a> RawMessage<'a> {
    #[inline]
    pub(super) fn checked(&self) -> Result<Message<'a>, Malformed> {
        Ok(Message {
            offset: self.offset,
            time: self.time,
            topic: str::from_utf8(self.topic).map_err(|_| Malformed)?,
            qos: self.qos,
            retain: self.retain,
            in_history: self.in_history,
            owed: self.owed,
            expires_at: self.expires_at,
            origin: self.origin,
            properties: self.properties,
            payload: self.payload,
        })
    }
}

impl<Topic: AsRef<[u8]>> Message<'_, Topic> {
    #[inline]
    pub(super) fn encode(&self, out: &mut Vec<u8>) {
        debug_assert!(self.qos < QOS);
        let flag = |is_set: bool, flag: u8| if is_set { flag } else { 0 };
        out.put_u8(
            self.qos
                | flag(self.retain, RETAIN)
                | flag(self.in_history, IN_HISTORY)
                | flag(self.owed, OWED)
                | flag(self.expires_at.is_some(), HAS_EXPIRY)
                | flag(self.origin != 0, HAS_ORIGIN)
                | flag(!self.properties.is_empty(), HAS_PROPERTIES),
        );
        if let Some(expires_at) = self.expires_at {
            out.put_varint(expires_at);
        }
        if self.origin != 0 {
            out.put_varint(self.origin);
        }
        if !self.properties.is_empty() {
            out.put_bytes(self.properties);
        }
        out.put_bytes(self.topic.as_ref());
        out.put_bytes(self.payload);
    }
}

/// A value put under a key, or with no value, the key's deletion.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Row<'a> {
    pub table: u8,
    pub key: &'a [u8],
    pub value: Option<&'a [u8]>,
}

impl<'a> Row<'a> {
    /// Reads the first of some rows, and gives its length. Any other entry is malformed there.
    #[inline]
    pub fn first_of(rows: &'a [u8]) -> Result<Option<(Self, usize)>, Malformed> {
        let (first, time, body) = (0, 0, rows);
        let mut entries = Record { first, time, body }.entries();
        match entries.read()? {
            Some(Entry::Row(row)) => Ok(Some((row, rows.len() - entries.unread_len()))),
            Some(_) => Err(Malformed),
            None => Ok(None),
        }
    }

    pub fn encode(&self, out: &mut Vec<u8>) {
        out.put_u8(if self.value.is_some() { PUT } else { DELETE });
        out.put_u8(self.table);
        out.put_bytes(self.key);
        if let Some(value) = self.value {
            out.put_bytes(value);
        }
    }
}

/// An entry that the log writes for its own use.
#[derive(Clone, Copy, Debug)]
pub(super) enum Note {
    /// History now starts at this offset.
    StartOffset(Offset),
    /// This many offsets have no message here.
    Skip(u64),
    /// The broker stopped cleanly, so no later offset was handed out.
    Closed,
}

impl Note {
    pub fn encode(self, out: &mut Vec<u8>) {
        let (tag, number) = match self {
            Self::StartOffset(start_offset) => (START_OFFSET, start_offset),
            Self::Skip(count) => (SKIP, count),
            Self::Closed => return out.put_u8(CLOSED),
        };
        out.put_u8(tag);
        out.put_varint(number);
    }
}

pub(super) enum Entry<'a> {
    Message(RawMessage<'a>),
    Row(Row<'a>),
    Note(Note),
}

/// Whole commands that share one time, and on disk one checksum.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Record<Body> {
    /// The offset of the record's first message, or of the next message if it has none.
    pub first: Offset,
    pub time: u64,
    pub body: Body,
}

impl<Body: AsRef<[u8]>> Record<Body> {
    pub fn borrowed(&self) -> Record<&[u8]> {
        Record {
            first: self.first,
            time: self.time,
            body: self.body.as_ref(),
        }
    }
}

impl<'a> Record<&'a [u8]> {
    pub fn entries(self) -> Entries<'a> {
        Entries {
            input: Decoder::new(self.body),
            next_offset: self.first,
            time: self.time,
        }
    }
}

/// Reads a record's entries in order.
pub(super) struct Entries<'a> {
    input: Decoder<'a>,
    next_offset: Offset,
    time: u64,
}

impl<'a> Entries<'a> {
    pub fn next_offset(&self) -> Offset {
        self.next_offset
    }

    pub fn unread_len(&self) -> usize {
        { self.input }.rest().len()
    }

    // Reads the next entry. It is inlined, so that each caller decodes only the fields it uses.
    #[inline(always)]
    pub fn read(&mut self) -> Result<Option<Entry<'a>>, Malformed> {
        let Ok(tag) = self.input.u8() else {
            return Ok(None);
        };
        if tag & QOS == QOS {
            return self.read_other(tag).map(Some);
        }
        let has = |flag: u8| tag & flag != 0;
        let input = &mut self.input;
        let expires_at = has(HAS_EXPIRY).then(|| input.varint()).transpose()?;
        let origin = has(HAS_ORIGIN).then(|| input.varint()).transpose()?;
        let properties = has(HAS_PROPERTIES).then(|| input.bytes()).transpose()?;
        let offset = self.next_offset;
        self.next_offset += 1;
        Ok(Some(Entry::Message(Message {
            offset,
            time: self.time,
            qos: tag & QOS,
            retain: has(RETAIN),
            in_history: has(IN_HISTORY),
            owed: has(OWED),
            expires_at,
            origin: origin.unwrap_or(0),
            properties: properties.unwrap_or_default(),
            topic: input.bytes()?,
            payload: input.bytes()?,
        })))
    }

    #[inline(always)]
    fn read_other(&mut self, tag: u8) -> Result<Entry<'a>, Malformed> {
        let input = &mut self.input;
        Ok(match tag {
            PUT | DELETE => Entry::Row(Row {
                table: input.u8()?,
                key: input.bytes()?,
                value: (tag == PUT).then(|| input.bytes()).transpose()?,
            }),
            START_OFFSET => Entry::Note(Note::StartOffset(input.varint()?)),
            SKIP => {
                let count = input.varint()?;
                self.next_offset = self.next_offset.checked_add(count).ok_or(Malformed)?;
                Entry::Note(Note::Skip(count))
            }
            CLOSED => Entry::Note(Note::Closed),
            _ => return Err(Malformed),
        })
    }
}

/// What recovery hands over: the checkpoint's rows by table and key, then all later entries in
/// order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Recovered<'a> {
    /// A row, or its deletion if there is no value.
    Row {
        table: u8,
        key: &'a [u8],
        value: Option<&'a [u8]>,
    },
    Message(Message<'a>),
}

impl<'a> Entry<'a> {
    pub fn recovered(&self) -> Result<Option<Recovered<'a>>, Malformed> {
        Ok(match *self {
            Self::Message(message) => Some(Recovered::Message(message.checked()?)),
            Self::Row(Row { table, key, value }) => Some(Recovered::Row { table, key, value }),
            Self::Note(_) => None,
        })
    }
}

/// What recovery would hand over from a record with this body, up to the first fault.
#[cfg(any(test, fuzzing))]
pub fn sound_entries(body: &[u8]) -> impl Iterator<Item = Recovered<'_>> {
    let (first, time) = (1, 0);
    let mut entries = Record { first, time, body }.entries();
    std::iter::from_fn(move || entries.read().ok()??.recovered().ok()).flatten()
}
