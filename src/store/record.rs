//! One key's state, packed into one allocation whose tail is also its row in the log.
//!
//! A row's key is the topic. Its value is, in the log's varints and length-prefixed strings:
//!
//! ```text
//! revision  version  flags
//! [deadline  wall time]          if EXPIRES; for a deleted key, when it is forgotten
//! [client id  user  grace]       if OWNED
//! [topic]                        if HAS_PARENT
//! JSON to the end                nothing for a deleted key
//! ```

use std::borrow::Borrow;
use std::cmp::Ordering;

use schemars::JsonSchema;
use serde::Serialize;

use super::Now;
use super::encode::{Encoded, WallTime, write_json};
use super::key::{self, Key};
use crate::log::codec::{Decoder, Encode, Malformed};

const EXPIRES: u8 = 1;
const OWNED: u8 = 2;
const HAS_PARENT: u8 = 4;
const IS_SET: u8 = 8;

/// What, other than a request, deletes a key.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Lease {
    pub expiry: Option<Now>,
    pub ownership: Option<Ownership>,
    /// The key whose deletion also deletes this one, as a server's does its rooms.
    pub parent: Option<Key>,
}

/// The owner of an ephemeral key, and how long the key outlives the owner's connection.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ownership {
    pub owner: Owner,
    pub grace_ms: u64,
}

/// The client and user that must reconnect for ephemeral keys to stay.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Owner {
    client_id: Box<str>,
    user: Box<str>,
}

impl Owner {
    pub fn new(client_id: &str, user: Option<&str>) -> Self {
        Self {
            client_id: client_id.into(),
            user: user.unwrap_or_default().into(),
        }
    }

    pub fn client_id(&self) -> &str {
        &self.client_id
    }

    pub(super) fn encode(&self, out: &mut Vec<u8>) {
        out.put_str(&self.client_id);
        out.put_str(&self.user);
    }

    pub(super) fn decode(input: &mut Decoder<'_>) -> Result<Self, Malformed> {
        Ok(Self {
            client_id: input.str()?.into(),
            user: input.str()?.into(),
        })
    }
}

/// A key's state, unpacked.
#[derive(Clone, Debug, Default)]
pub struct KeyEntry<'a> {
    pub topic: &'a str,
    /// The revision of the store that last changed the key.
    pub revision: u64,
    pub version: u64,
    /// The value, or `None` for an absent key.
    pub value: Option<&'a [u8]>,
    /// Whether the key has members beside its value.
    pub is_set: bool,
    pub lease: Lease,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Entry")]
#[serde(rename_all = "camelCase")]
pub struct EntryJson<'a> {
    key: &'a str,
    exists: bool,
    version: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    value: Option<Encoded<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    expires_at: Option<WallTime>,
    /// The client id whose connection an ephemeral key ends with.
    #[serde(skip_serializing_if = "Option::is_none")]
    owner: Option<&'a str>,
}

impl<'a> KeyEntry<'a> {
    fn decode(topic: &'a str, row: &'a [u8]) -> Result<Self, Malformed> {
        let mut input = Decoder::new(row);
        let (revision, version, flags) = (input.varint()?, input.varint()?, input.u8()?);
        let mut lease = Lease::default();
        if flags & EXPIRES != 0 {
            lease.expiry = Some(Now {
                clock: input.varint()?,
                wall: input.varint()?,
            });
        }
        if flags & OWNED != 0 {
            lease.ownership = Some(Ownership {
                owner: Owner::decode(&mut input)?,
                grace_ms: input.varint()?,
            });
        }
        if flags & HAS_PARENT != 0 {
            lease.parent = Some(Key::stored(input.str()?));
        }
        let value = Some(input.rest()).filter(|value| !value.is_empty());
        Ok(Self {
            topic,
            revision,
            version,
            value,
            is_set: flags & IS_SET != 0,
            lease,
        })
    }

    /// Whether `ifVersion: expected` lets a write through.
    pub fn is_at(&self, expected: u64) -> bool {
        expected == self.version || (expected == 0 && self.value.is_none())
    }

    /// The entry as users see it.
    pub fn to_json(&self) -> Vec<u8> {
        let mut out = Vec::with_capacity(self.topic.len() + self.value.map_or(0, <[u8]>::len) + 64);
        let lease = self.value.map(|_| &self.lease);
        let entry = EntryJson {
            key: key::text_of(self.topic),
            exists: self.value.is_some(),
            version: self.version,
            value: self.value.map(Encoded::new),
            expires_at: lease.and_then(|it| Some(WallTime(it.expiry?.wall))),
            owner: lease.and_then(|it| Some(it.ownership.as_ref()?.owner.client_id())),
        };
        write_json(&mut out, &entry);
        out
    }

    /// The payload of the key's retained topic: an entry, a room or an instance, or nothing.
    pub fn payload(&self) -> Vec<u8> {
        match self.value {
            Some(_) if self.topic.starts_with(key::KEYS) => self.to_json(),
            value => value.unwrap_or_default().to_vec(),
        }
    }
}

/// The topic's length in two bytes, the topic, and the row. Records compare by topic alone.
pub(super) struct KeyRecord(Box<[u8]>);

impl KeyRecord {
    pub fn new(entry: &KeyEntry<'_>) -> Self {
        let KeyEntry { lease, .. } = entry;
        let flag = |is_on: bool, flag: u8| if is_on { flag } else { 0 };
        let mut head = Vec::with_capacity(32);
        head.put_varint(entry.revision);
        head.put_varint(entry.version);
        head.put_u8(
            flag(lease.expiry.is_some(), EXPIRES)
                | flag(lease.ownership.is_some(), OWNED)
                | flag(lease.parent.is_some(), HAS_PARENT)
                | flag(entry.is_set, IS_SET),
        );
        if let Some(expiry) = lease.expiry {
            head.put_varint(expiry.clock);
            head.put_varint(expiry.wall);
        }
        if let Some(ownership) = &lease.ownership {
            ownership.owner.encode(&mut head);
            head.put_varint(ownership.grace_ms);
        }
        if let Some(parent) = &lease.parent {
            head.put_str(parent.topic());
        }
        Self::pack(entry.topic, &head, entry.value.unwrap_or_default())
    }

    pub fn from_row(key: &Key, row: &[u8]) -> Result<Self, Malformed> {
        KeyEntry::decode(key.topic(), row)?;
        Ok(Self::pack(key.topic(), row, &[]))
    }

    fn pack(topic: &str, head: &[u8], tail: &[u8]) -> Self {
        let len = u16::try_from(topic.len())
            .expect("keys are short")
            .to_le_bytes();
        Self([&len, topic.as_bytes(), head, tail].concat().into())
    }

    #[inline]
    fn split(&self) -> (&[u8], &[u8]) {
        let (len, rest) = self.0.split_at(2);
        rest.split_at(usize::from(u16::from_le_bytes([len[0], len[1]])))
    }

    pub fn topic(&self) -> &str {
        str::from_utf8(self.split().0).expect("packed from text")
    }

    pub fn row(&self) -> &[u8] {
        self.split().1
    }

    pub fn entry(&self) -> KeyEntry<'_> {
        KeyEntry::decode(self.topic(), self.row()).expect("checked when packed")
    }

    /// Reads only the revision, which is cheaper for scans than unpacking the entry.
    pub fn revision(&self) -> u64 {
        Decoder::new(self.row())
            .varint()
            .expect("checked when packed")
    }

    pub fn size(&self) -> usize {
        self.0.len()
    }
}

impl Borrow<[u8]> for KeyRecord {
    #[inline]
    fn borrow(&self) -> &[u8] {
        self.split().0
    }
}

impl Ord for KeyRecord {
    #[inline]
    fn cmp(&self, other: &Self) -> Ordering {
        self.split().0.cmp(other.split().0)
    }
}

impl PartialOrd for KeyRecord {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for KeyRecord {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for KeyRecord {}
