//! The index file. Only its table of blocks is held in memory; slices are read when asked for.

use std::ops::ControlFlow;

use super::signature::BITS;
use super::topics::StoredTopics;
use super::{Block, Index, Slices};
use crate::log::error::Result;
use crate::log::files::Handle;
use crate::log::format::{FileHeader, FileStart, HEADER_LEN, append_checksum, checked, u64_at};

const BLOCK_LEN: usize = 25;
const CHECKSUM_LEN: usize = 4;

pub struct StoredSlices {
    file: Handle,
    /// Which slices have a bit set. Only those are stored, so few topics make a small file.
    present: [u64; BITS / 64],
    start: u64,
    /// Where the table of topics starts. It is 0 in format 1, which has none.
    topics_start: u64,
}

impl StoredSlices {
    pub fn topics(&self) -> Result<Option<StoredTopics>> {
        match self.topics_start {
            0 => Ok(None),
            start => StoredTopics::load(&self.file, start),
        }
    }

    /// Clears in `found` what a slice does not have. Returns whether the slice is sound.
    pub fn intersect(&self, bit: usize, found: &mut [u64], buffer: &mut Vec<u8>) -> Result<bool> {
        let (earlier, word) = (&self.present[..bit / 64], self.present[bit / 64]);
        if word >> (bit % 64) & 1 == 0 {
            found.fill(0);
            return Ok(true);
        }
        let rank = earlier.iter().map(|word| word.count_ones()).sum::<u32>()
            + (word & ((1 << (bit % 64)) - 1)).count_ones();
        let len = size_of_val(found) + CHECKSUM_LEN;
        let position = self.start + u64::from(rank) * len as u64;
        self.file.read(position, len, buffer)?;
        let Some(slice) = checked(buffer, bit as u32).filter(|_| buffer.len() == len) else {
            return Ok(false);
        };
        for (word, stored) in found.iter_mut().zip(slice.as_chunks().0) {
            *word &= u64::from_le_bytes(*stored);
        }
        Ok(true)
    }
}

/// The result of reading an index file.
pub enum Loaded {
    Sound(Index),
    /// There is no index file, or it describes the segment as it was before a rewrite.
    Absent,
    Damaged,
}

impl Index {
    /// Encodes the index file for a segment of this number and length.
    pub fn encode(&self, segment: u64, segment_len: u64) -> Vec<u8> {
        let Slices::Growing(slices) = &self.slices else {
            unreachable!("a stored index is not stored again");
        };
        let mut present = [0u64; BITS / 64];
        for words in &slices.words {
            for (bit, &word) in words.iter().enumerate() {
                present[bit / 64] |= u64::from(word != 0) << (bit % 64);
            }
        }
        let mut out = vec![0; HEADER_LEN as usize];
        for block in &self.blocks {
            let numbers = [block.position, block.first, block.time];
            out.extend(numbers.map(u64::to_le_bytes).as_flattened());
            out.push(u8::from(block.has_rows) | u8::from(block.is_damaged) << 1);
        }
        out.extend(present.map(u64::to_le_bytes).as_flattened());
        append_checksum(&mut out, HEADER_LEN as usize, 0);
        let count = present.iter().map(|word| word.count_ones()).sum::<u32>();
        out.reserve_exact(count as usize * (8 * slices.words.len() + CHECKSUM_LEN));
        for bit in (0..BITS).filter(|bit| present[bit / 64] >> (bit % 64) & 1 == 1) {
            let start = out.len();
            for words in &slices.words {
                out.extend_from_slice(&words[bit].to_le_bytes());
            }
            append_checksum(&mut out, start, bit as u32);
        }
        let (salt, count, topics_start) = (self.salt, self.blocks.len() as u64, out.len() as u64);
        let fields = [segment, segment_len, count, topics_start];
        out[..HEADER_LEN as usize].copy_from_slice(&FileHeader { salt, fields }.encode());
        slices.topics.list().encode(&mut out);
        out
    }

    pub fn load(file: Handle, salt: u64, segment: u64, segment_len: u64) -> Result<Loaded> {
        let (count, topics_start) = match FileStart::read(&file)?.header() {
            Some(header) if header.salt == salt && header.fields[..2] == [segment, segment_len] => {
                (header.fields[2] as usize, header.fields[3])
            }
            None if file.exists() => return Ok(Loaded::Damaged),
            _ => return Ok(Loaded::Absent),
        };
        let len = count * BLOCK_LEN + BITS / 8 + CHECKSUM_LEN;
        let mut bytes = Vec::new();
        file.read(HEADER_LEN, len, &mut bytes)?;
        let Some(table) = checked(&bytes, 0).filter(|_| bytes.len() == len) else {
            return Ok(Loaded::Damaged);
        };
        let (blocks, present) = table.split_at(count * BLOCK_LEN);
        let blocks = blocks.chunks(BLOCK_LEN).map(|block| Block {
            position: u64_at(block, 0),
            first: u64_at(block, 8),
            time: u64_at(block, 16),
            has_rows: block[24] & 1 != 0,
            is_damaged: block[24] & 2 != 0,
        });
        Ok(Loaded::Sound(Self {
            salt,
            blocks: blocks.collect(),
            slices: Slices::Stored(Box::new(StoredSlices {
                file,
                present: std::array::from_fn(|i| u64_at(present, 8 * i)),
                start: HEADER_LEN + len as u64,
                topics_start,
            })),
        }))
    }

    /// Whether the slices and the topics pass their checksums, which loading does not check.
    pub fn is_sound(&self) -> Result<bool> {
        let (mut found, mut buffer) = (vec![0; self.blocks.len().div_ceil(64)], Vec::new());
        if let Slices::Stored(slices) = &self.slices {
            for bit in 0..BITS {
                if !slices.intersect(bit, &mut found, &mut buffer)? {
                    return Ok(false);
                }
            }
            if slices.topics_start > 0 {
                let visit_all = |it: StoredTopics| it.visit(b"", |_, _| ControlFlow::Continue(()));
                return slices.topics()?.map_or(Ok(false), visit_all);
            }
        }
        Ok(true)
    }
}
