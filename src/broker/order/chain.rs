//! The hash chain that tells one past from another.
//!
//! A stream that loses its last entries hands their sequences out again, so a sequence alone does
//! not say what a node has applied. Each entry therefore extends a running hash. An entry carries
//! the hash that its node had reached, and counts only where that is the stream's own. A node
//! compares its `Fingerprint` with the stream before it trusts what it has applied.

use std::ops::RangeInclusive;

use aws_lc_rs::digest::{Context, SHA256};
use serde::{Deserialize, Serialize};

use super::entry::{self, ENVELOPE_BYTES, Header};
use crate::broker::state::rows;
use crate::log::codec::{Decoder, Encode, Malformed};
use crate::log::{Journal, Recovered};

/// How many of the latest hashes are kept. Whether an entry counts depends on this, so it is part
/// of the format.
pub const KEPT_HASHES: u64 = 1 << 16;
/// How many entries a fingerprint covers. One would not do, since an entry that was lost may be
/// sent again and get its old sequence.
const FINGERPRINT_ENTRIES: u64 = 16;
/// The hash before the first entry of version 2. Nodes that wrote version 1 kept none, and this
/// lets them agree wherever each of them was upgraded.
const UNCHAINED: u64 = 0;
/// Starts the key of a hash's row, in the table of nodes. No node's name has it.
const KEY_PREFIX: char = '#';

/// The hashes after the latest entries, as a ring of at most `KEPT_HASHES` slots.
#[derive(Default)]
pub struct Chain {
    slots: Vec<KeptHash>,
}

#[derive(Clone, Copy, Default)]
struct KeptHash {
    sequence: u64,
    hash: u64,
}

/// The past that an entry was written on, compared with that of the node that reads it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lineage {
    Same,
    /// Its node was too far behind to tell, and will send it again.
    Unknown,
    /// The two differ by this sequence, so the stream has lost one of them.
    Forked(u64),
}

/// The end of a past, to be compared with the stream.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fingerprint {
    /// The sequence of the last entry.
    pub sequence: u64,
    /// The hashes after the last entries, newest first.
    hashes: Vec<u64>,
}

/// The envelope names the entry and holds a checksum of the rest, so large entries cost no more.
fn next_hash(before: u64, entry: &[u8]) -> u64 {
    if before == UNCHAINED && entry.first() == Some(&entry::FIRST_VERSION) {
        return UNCHAINED;
    }
    let envelope = &entry[..entry.len().min(ENVELOPE_BYTES)];
    let len = entry.len() as u64;
    digest(&[&before.to_le_bytes(), &len.to_le_bytes(), envelope]).max(UNCHAINED + 1)
}

/// The first 64 bits of the parts' SHA-256.
pub fn digest(parts: &[&[u8]]) -> u64 {
    let mut context = Context::new(&SHA256);
    parts.iter().for_each(|part| context.update(part));
    let digest = context.finish();
    u64::from_le_bytes(*digest.as_ref().first_chunk().expect("it has 32 bytes"))
}

fn index_of(sequence: u64) -> usize {
    (sequence % KEPT_HASHES) as usize
}

fn key_of(sequence: u64) -> String {
    format!("{KEY_PREFIX}{}", index_of(sequence))
}

impl Chain {
    /// The hash after the entry with this sequence, which must be one of the latest.
    pub(super) fn hash_at(&self, sequence: u64) -> u64 {
        let slot = self.slots.get(index_of(sequence));
        (slot.filter(|slot| slot.sequence == sequence)).map_or(UNCHAINED, |slot| slot.hash)
    }

    /// Judges the entry that is about to be applied. Every node with this past says the same.
    pub(super) fn lineage(&self, header: &Header<'_>, sequence: u64) -> Lineage {
        let Header { applied, .. } = *header;
        if header.version == entry::FIRST_VERSION {
            Lineage::Same
        } else if applied >= sequence {
            Lineage::Forked(sequence - 1)
        } else if sequence - applied > KEPT_HASHES {
            Lineage::Unknown
        } else if self.hash_at(applied) == header.hash {
            Lineage::Same
        } else {
            Lineage::Forked(applied)
        }
    }

    /// Takes in the stream's next entry, whether or not it counts.
    pub(super) fn extend(&mut self, sequence: u64, entry: &[u8], journal: &mut Journal) {
        let hash = next_hash(self.hash_at(sequence - 1), entry);
        if hash != UNCHAINED {
            self.put(KeptHash { sequence, hash });
            let mut row = hash.to_be_bytes().to_vec();
            row.put_varint(sequence);
            journal.put(rows::NODES, key_of(sequence).as_bytes(), &row);
        }
    }

    fn put(&mut self, slot: KeptHash) {
        let index = index_of(slot.sequence);
        if self.slots.len() <= index {
            self.slots.resize(index + 1, KeptHash::default());
        }
        self.slots[index] = slot;
    }

    /// Returns false if this row of the table of nodes is not the chain's.
    pub(super) fn restore(&mut self, key: &str, row: &[u8]) -> Result<bool, Malformed> {
        if !key.starts_with(KEY_PREFIX) {
            return Ok(false);
        }
        let (hash, rest) = row.split_first_chunk().ok_or(Malformed)?;
        let (hash, sequence) = (u64::from_be_bytes(*hash), Decoder::new(rest).varint()?);
        self.put(KeptHash { sequence, hash });
        Ok(true)
    }

    /// Builds the chain from a log that is only being inspected.
    pub fn visit(&mut self, entry: &Recovered<'_>) -> Result<(), Malformed> {
        match *entry {
            Recovered::Row {
                table: rows::NODES,
                key,
                value: Some(row),
            } => self.restore(rows::text(key)?, row).map(drop),
            _ => Ok(()),
        }
    }

    pub(super) fn delete_rows(&self, journal: &mut Journal) {
        for slot in self.slots.iter().filter(|slot| slot.hash != UNCHAINED) {
            journal.delete(rows::NODES, key_of(slot.sequence).as_bytes());
        }
    }

    /// The fingerprint of the past up to `sequence`, as far as its hashes are still kept.
    pub fn fingerprint(&self, sequence: u64) -> Fingerprint {
        let is_kept =
            |at: &u64| (self.slots.get(index_of(*at))).is_none_or(|it| it.sequence <= *at);
        let covered = (sequence.saturating_sub(FINGERPRINT_ENTRIES)..=sequence).rev();
        let hashes = covered.take_while(is_kept).map(|at| self.hash_at(at));
        Fingerprint {
            sequence,
            hashes: hashes.collect(),
        }
    }
}

impl Fingerprint {
    /// The fingerprint of a past of which only the length is known.
    pub fn of_length(sequence: u64) -> Self {
        let hashes = Vec::new();
        Self { sequence, hashes }
    }

    /// Whether the past has an entry of version 2. Only its length is known of one that has none.
    pub fn is_chained(&self) -> bool {
        self.hashes.first().is_some_and(|&hash| hash != UNCHAINED)
    }

    /// The sequences of the entries that it covers.
    pub fn sequences(&self) -> RangeInclusive<u64> {
        let count = self.hashes.len().saturating_sub(1) as u64;
        self.sequence.saturating_sub(count) + 1..=self.sequence
    }

    /// Whether `entry` is what the past has at `sequence`, which is one of `sequences`.
    pub fn matches(&self, sequence: u64, entry: &[u8]) -> bool {
        let age = (self.sequence - sequence) as usize;
        next_hash(self.hashes[age + 1], entry) == self.hashes[age]
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::Now;

    fn header(applied: u64, hash: u64) -> Header<'static> {
        Header {
            version: entry::VERSION,
            node: "a",
            process: 1,
            incarnation: 1,
            number: 1,
            now: Now::default(),
            applied,
            hash,
            fullness: Default::default(),
        }
    }

    fn chain_of<'a>(entries: impl IntoIterator<Item = &'a [u8]>) -> Chain {
        let (mut chain, mut journal) = (Chain::default(), Journal::default());
        for (sequence, entry) in (1..).zip(entries) {
            chain.extend(sequence, entry, &mut journal);
        }
        chain
    }

    #[test]
    fn the_ring_is_bounded_and_judges_only_what_it_still_has() {
        let last = KEPT_HASHES + 5;
        let chain = chain_of((0..last).map(|_| &b"entry"[..]));
        assert_eq!(chain.slots.len() as u64, KEPT_HASHES);
        let judge = |applied, hash| chain.lineage(&header(applied, hash), last + 1);
        assert_eq!(judge(6, chain.hash_at(6)), Lineage::Same);
        assert_eq!(judge(6, 7), Lineage::Forked(6));
        assert_eq!(judge(5, UNCHAINED), Lineage::Unknown);
        assert_eq!(judge(last + 1, UNCHAINED), Lineage::Forked(last));
        assert_eq!(chain.fingerprint(8).sequences(), 7..=8);
    }

    #[test]
    fn the_chain_starts_at_the_first_entry_of_version_2_and_never_again() {
        let chain = chain_of([&b"\x01old"[..], b"\x02new", b"\x01late"]);
        assert!(!chain.fingerprint(1).is_chained());
        assert!(!chain.fingerprint(1).matches(1, b"\x02new"));
        let fingerprint = chain.fingerprint(3);
        assert_eq!(fingerprint.sequences(), 1..=3);
        assert!(fingerprint.matches(3, b"\x01late") && !fingerprint.matches(3, b"\x01other"));
    }
}
