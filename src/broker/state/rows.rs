//! The broker's tables in the log. `docs/maintainers/format.md` gives each row's layout.
//!
//! A checkpoint is read back in table order, so a table comes after those that it refers to.

use std::ops::Range;

use super::backlog::Backlog;
use crate::log::codec::{Decoder, Encode, Malformed};
use crate::log::{Journal, Offset};

/// Single values, under the keys below.
pub const BROKER: u8 = 1;
/// Retained messages, by topic.
pub const RETAINED: u8 = 2;
/// Wills, by client id.
pub const WILLS: u8 = 3;
/// Sessions, by number.
pub const SESSIONS: u8 = 4;
/// Consumers, by number. Sessions and consumers draw on the same numbers.
pub const CONSUMERS: u8 = 5;
/// Subscriptions, by session number and name.
pub const SUBSCRIPTIONS: u8 = 6;
/// Outboxes, by session number.
pub const OUTBOXES: u8 = 7;
/// Chunks of backlogs, by session or consumer number and chunk id.
pub const BACKLOG_CHUNKS: u8 = 8;
/// QoS 2 publishes that await their PUBREL, by session number and packet id.
pub const RECEIVED: u8 = 9;
/// A cluster's nodes, by name.
pub const NODES: u8 = 10;
/// What a session may read, by its number. One that may read everything has no row.
pub const RIGHTS: u8 = 11;
/// A group's parked messages, by its number and their offset.
pub const PARKED: u8 = 12;
/// Offsets that a seek has taken out of a backlog, by session or consumer number. The row is deleted at
/// once: it is there for recovery, which would otherwise queue them again.
pub const RELEASES: u8 = 13;
/// Standing groups' settings and failed messages, by their consumers' numbers.
pub const GROUPS: u8 = 14;
/// In a cluster, the pieces of unfinished commands, by node's id and place.
pub const PIECES: u8 = 19;
/// Deletions of retained messages that are under way, by number.
pub const CLEARINGS: u8 = 20;
/// The erasures that have steps left, by number.
pub const ERASURES: u8 = 21;
/// What makes a consumer a bridge, by its number.
pub const BRIDGES: u8 = 24;
/// The positions of other brokers' bridges that send here, by a hash of who they are.
pub const BRIDGE_SOURCES: u8 = 25;
/// Offsets that a refill has put into a bridge's backlog. Like a release, the row is deleted at once.
pub const ADDITIONS: u8 = 26;
/// The tables from here up are the store's.
pub const FIRST_OF_STORE: u8 = 32;

pub const CLOCK_SKEW: &[u8] = b"skew";
pub const FIRST_DEAD_LETTER: &[u8] = b"dead";
pub const RESERVED_NUMBERS: &[u8] = b"numbers";
pub const BROKER_ID: &[u8] = b"id";
pub const TIMELINE: &[u8] = b"timeline";
pub const TRIMMED: &[u8] = b"trimmed";
pub const UNPINNED_BELOW: &[u8] = b"unkept";
/// The key of a rule set's row is this, and then its id.
pub const RULE_SET: &[u8] = b"rules";
/// The same goes for a list of rules.
pub const RULE_LIST: &[u8] = b"list";
/// These are followed by a name. They are in this table since sessions' rights depend on them.
pub const USER: &[u8] = b"user/";
pub const ROLE: &[u8] = b"role/";
/// The rest are written only in a cluster.
pub const AUDIT: &[u8] = b"audit";
pub const REVIEW: &[u8] = b"review";
pub const SHORTAGES: &[u8] = b"shortages";
pub const BINDING: &[u8] = b"binding";
pub const SETTINGS: &[u8] = b"settings";

/// The row with this chunk id holds the mean size of the backlog's messages. No offset is 0.
pub const MEAN_SIZE: Offset = 0;

/// The number is big-endian, so that keys sort as their numbers do.
pub fn key(number: u64, rest: &[u8]) -> Vec<u8> {
    [&number.to_be_bytes(), rest].concat()
}

pub fn split_key(key: &[u8]) -> Result<(u64, &[u8]), Malformed> {
    let (number, rest) = key.split_first_chunk().ok_or(Malformed)?;
    Ok((u64::from_be_bytes(*number), rest))
}

pub fn text(bytes: &[u8]) -> Result<&str, Malformed> {
    std::str::from_utf8(bytes).map_err(|_| Malformed)
}

pub fn decode_number<T: TryFrom<u64>>(input: &mut Decoder<'_>) -> Result<T, Malformed> {
    T::try_from(input.varint()?).map_err(|_| Malformed)
}

/// Appends a time or a number that is never 0.
pub fn put_optional(out: &mut Vec<u8>, value: Option<u64>) {
    out.put_varint(value.unwrap_or(0));
}

pub fn decode_optional(input: &mut Decoder<'_>) -> Result<Option<u64>, Malformed> {
    Ok(Some(input.varint()?).filter(|&value| value != 0))
}

pub fn put_identity(out: &mut Vec<u8>, identity: &crate::auth::Identity) {
    let mut bytes = Vec::new();
    identity.encode(&mut bytes);
    out.put_bytes(&bytes);
}

pub fn decode_identity(input: &mut Decoder<'_>) -> Result<crate::auth::Identity, Malformed> {
    crate::auth::Identity::decode(input.bytes()?).ok_or(Malformed)
}

/// Appends a number that may be negative.
pub fn put_signed(out: &mut Vec<u8>, value: i64) {
    out.put_varint((value << 1 ^ value >> 63).cast_unsigned());
}

pub fn decode_signed(input: &mut Decoder<'_>) -> Result<i64, Malformed> {
    let coded = input.varint()?;
    Ok((coded >> 1).cast_signed() ^ -(coded & 1).cast_signed())
}

pub fn put_ranges(out: &mut Vec<u8>, ranges: &[Range<Offset>]) {
    out.put_list(ranges, |out, it| {
        out.put_varints([it.start, it.end - it.start])
    });
}

pub fn decode_ranges(input: &mut Decoder<'_>) -> Result<Vec<Range<Offset>>, Malformed> {
    input.list(|input| {
        let start = input.varint()?;
        Ok(start..start.checked_add(input.varint()?).ok_or(Malformed)?)
    })
}

fn chunk_key(owner: u64, id: Offset) -> Vec<u8> {
    key(owner, &id.to_be_bytes())
}

pub fn store_backlog(journal: &mut Journal, owner: u64, backlog: &mut Backlog) {
    backlog.store(|id, chunk| match chunk {
        Some(chunk) => journal.put(BACKLOG_CHUNKS, &chunk_key(owner, id), chunk),
        None => journal.delete(BACKLOG_CHUNKS, &chunk_key(owner, id)),
    });
}

pub fn delete_backlog(journal: &mut Journal, owner: u64, backlog: &Backlog) {
    for id in backlog.stored_chunks() {
        journal.delete(BACKLOG_CHUNKS, &chunk_key(owner, id));
    }
}
