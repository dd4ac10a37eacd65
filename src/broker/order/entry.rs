//! The envelope of an entry in the stream.
//!
//! An entry is its format version in a byte, a CRC-32 of the rest, a header, and then commands.

use super::ReplicaError;
use crate::broker::state::Fullness;
use crate::log::codec::{Decoder, Encode, Malformed};
use crate::store::Now;

pub const VERSION: u8 = 2;
/// The header of this version has no `hash`, and its fields have no tags.
pub const FIRST_VERSION: u8 = 1;
/// This is more than an envelope takes, with a node name of 255 bytes.
pub const ENVELOPE_BYTES: usize = 512;

pub struct Header<'a> {
    /// The format that the entry was written in.
    pub version: u8,
    pub node: &'a str,
    pub process: u64,
    /// It grows each time that the node joins.
    pub incarnation: u64,
    /// It counts an incarnation's entries from 1, which is its join.
    pub number: u64,
    pub now: Now,
    /// How far the node had applied the stream.
    pub applied: u64,
    /// The node's running hash at `applied`.
    pub hash: u64,
    /// What was full on the node, whose writes are then refused everywhere.
    pub fullness: Fullness,
}

impl<'a> Header<'a> {
    /// Whether it is the first entry of an incarnation.
    pub fn is_join(&self) -> bool {
        self.number == 1
    }

    pub fn encode(&self, commands: &[u8]) -> Vec<u8> {
        let mut out = Vec::with_capacity(64 + self.node.len() + commands.len());
        out.extend_from_slice(&[self.version, 0, 0, 0, 0]);
        out.put_str(self.node);
        let Now { clock, wall } = self.now;
        out.put_varints([
            self.process,
            self.incarnation,
            self.number,
            clock,
            wall,
            self.applied,
        ]);
        if self.version != FIRST_VERSION {
            out.put_varint(self.hash);
        }
        out.put_u8(self.fullness as u8);
        out.extend_from_slice(commands);
        let checksum = crc32fast::hash(&out[5..]);
        out[1..5].copy_from_slice(&checksum.to_le_bytes());
        out
    }

    /// Also returns the commands. `sequence` is for the error.
    pub fn decode(entry: &'a [u8], sequence: u64) -> Result<(Self, &'a [u8]), ReplicaError> {
        let Some(([version, checksum @ ..], rest)) = entry.split_first_chunk::<5>() else {
            return Err(ReplicaError::Corrupt(sequence));
        };
        if crc32fast::hash(rest) != u32::from_le_bytes(*checksum) {
            return Err(ReplicaError::Corrupt(sequence));
        } else if !(FIRST_VERSION..=VERSION).contains(version) {
            return Err(ReplicaError::Newer(sequence));
        }
        Self::decode_fields(*version, &mut Decoder::new(rest))
            .map_err(|_| ReplicaError::Corrupt(sequence))
    }

    fn decode_fields(version: u8, input: &mut Decoder<'a>) -> Result<(Self, &'a [u8]), Malformed> {
        let header = Self {
            version,
            node: input.str()?,
            process: input.varint()?,
            incarnation: input.varint()?,
            number: input.varint()?,
            now: Now {
                clock: input.varint()?,
                wall: input.varint()?,
            },
            applied: input.varint()?,
            hash: match version {
                FIRST_VERSION => 0,
                _ => input.varint()?,
            },
            fullness: match input.u8()? {
                0 => Fullness::Nothing,
                1 => Fullness::Disk,
                _ => Fullness::BacklogMemory,
            },
        };
        Ok((header, input.rest()))
    }
}
