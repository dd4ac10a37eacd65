//! A segment's index: where its blocks are, by offset and time, and which may hold a topic.
//!
//! Each block has a Bloom filter, stored sideways: one *slice* holds the same bit of every block.
//! A look-up reads a dozen short slices, and the size does not depend on how many topics there are.

mod signature;
mod stored;
mod topics;

use self::signature::BITS;
pub use self::stored::Loaded;
use self::stored::StoredSlices;
use self::topics::GrowingTopics;
pub use self::topics::{TopicTable, Tree, largest_trees};
use super::Offset;
use super::error::Result;

/// A block ends with the first frame that takes it to either limit. The first is of plain bytes, and
/// the second keeps its filter from filling up.
const BLOCK_BYTES: u64 = 12 * 1024;
const BLOCK_TOPICS: usize = 128;

const RECENT_TOPICS: usize = 512;

/// Consecutive records: the least that is read from disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Block {
    pub position: u64,
    pub first: Offset,
    /// The time of the block's first record.
    pub time: u64,
    pub has_rows: bool,
    /// Whether the block is damaged. It may have held any topic, so every look-up includes it.
    pub is_damaged: bool,
}

pub struct Index {
    salt: u64,
    blocks: Vec<Block>,
    slices: Slices,
}

enum Slices {
    Growing(Box<GrowingSlices>),
    Stored(Box<StoredSlices>),
}

struct GrowingSlices {
    /// Element `i` holds word `i` of every slice, which covers blocks `64 * i` and on.
    words: Vec<Box<[u64; BITS]>>,
    /// Hashes of topics that the last block has, which spare a repeated topic all other work.
    recent: Box<[u64; RECENT_TOPICS]>,
    /// The entries that those have in `topics`.
    recent_entries: Box<[u32; RECENT_TOPICS]>,
    topics_in_block: usize,
    bytes_in_block: u64,
    topics: GrowingTopics,
}

/// A set of a segment's blocks, with one bit for each.
pub struct Candidates(Vec<u64>);

impl Candidates {
    pub fn contains(&self, block: usize) -> bool {
        (self.0.get(block / 64)).is_none_or(|word| word >> (block % 64) & 1 == 1)
    }

    /// The first candidate at or after `block`. The result may be past the last block.
    pub fn first_from(&self, mut block: usize) -> usize {
        while let Some(word) = self.0.get(block / 64) {
            match word >> (block % 64) {
                0 => block = (block + 1).next_multiple_of(64),
                rest => return block + rest.trailing_zeros() as usize,
            }
        }
        block
    }

    /// Whether at most one in 32 of this many blocks is a candidate.
    pub fn is_sparse(&self, blocks: usize) -> bool {
        (0..blocks).filter(|&it| self.contains(it)).count() <= blocks / 32
    }

    pub fn union(&self, other: &Self) -> Self {
        // A block past the end of either is a candidate.
        Self((self.0.iter().zip(&other.0)).map(|(a, b)| a | b).collect())
    }

    pub fn all() -> Self {
        Self(Vec::new())
    }
}

impl Index {
    pub fn new(salt: u64) -> Self {
        Self {
            salt,
            blocks: Vec::new(),
            slices: Slices::Growing(Box::new(GrowingSlices {
                words: Vec::new(),
                recent: Box::new([0; RECENT_TOPICS]),
                recent_entries: Box::new([0; RECENT_TOPICS]),
                topics_in_block: 0,
                bytes_in_block: 0,
                topics: GrowingTopics::default(),
            })),
        }
    }

    pub fn blocks(&self) -> &[Block] {
        &self.blocks
    }

    /// Adds the next frame, or damaged bytes, and returns where to add its contents.
    pub fn add(
        &mut self,
        position: u64,
        plain_len: u64,
        first: Offset,
        time: u64,
    ) -> BlockBuilder<'_> {
        let Slices::Growing(slices) = &mut self.slices else {
            unreachable!("an index is stored only once its segment is complete");
        };
        // A large record gets its own block, so that its small neighbours stay cheap to read.
        let is_large = plain_len > 2 * BLOCK_BYTES;
        if self.blocks.last().is_none_or(|last| {
            is_large
                || last.is_damaged
                || slices.bytes_in_block >= BLOCK_BYTES
                || slices.topics_in_block >= BLOCK_TOPICS
        }) {
            if self.blocks.len().is_multiple_of(64) {
                slices.words.push(Box::new([0; BITS]));
            }
            slices.recent.fill(0);
            (slices.topics_in_block, slices.bytes_in_block) = (0, 0);
            self.blocks.push(Block {
                position,
                first,
                time,
                has_rows: false,
                is_damaged: false,
            });
        }
        slices.bytes_in_block += plain_len;
        self.last_block()
    }

    /// Where to add more of the contents of the last frame.
    pub fn last_block(&mut self) -> BlockBuilder<'_> {
        let Slices::Growing(slices) = &mut self.slices else {
            unreachable!("an index is stored only once its segment is complete");
        };
        let number = self.blocks.len() - 1;
        BlockBuilder {
            salt: self.salt,
            block: &mut self.blocks[number],
            words: &mut slices.words[number / 64],
            bit: 1 << (number % 64),
            recent: &mut slices.recent,
            recent_entries: &mut slices.recent_entries,
            topics_in_block: &mut slices.topics_in_block,
            topics: &mut slices.topics,
        }
    }

    /// The blocks that may hold a topic matching the filter, or `None` if the index is damaged.
    pub fn candidates(&self, filter: &str) -> Result<Option<Candidates>> {
        let mut found = vec![u64::MAX; self.blocks.len().div_ceil(64)];
        let mut buffer = Vec::new();
        for bit in signature::of_filter(self.salt, filter) {
            match &self.slices {
                Slices::Growing(slices) => {
                    let pairs = found.iter_mut().zip(&slices.words);
                    pairs.for_each(|(word, words)| *word &= words[bit]);
                }
                Slices::Stored(slices) => {
                    if !slices.intersect(bit, &mut found, &mut buffer)? {
                        return Ok(None);
                    }
                }
            }
            if found.iter().all(|&word| word == 0) {
                break;
            }
        }
        for (number, block) in self.blocks.iter().enumerate() {
            if block.is_damaged {
                found[number / 64] |= 1 << (number % 64);
            }
        }
        Ok(Some(Candidates(found)))
    }

    /// The table of topics, or `None` if it is damaged or the index is of format 1.
    pub fn topic_table(&self) -> Result<Option<TopicTable>> {
        Ok(match &self.slices {
            Slices::Growing(slices) => Some(TopicTable::Growing(slices.topics.list().clone())),
            Slices::Stored(slices) => slices.topics()?.map(TopicTable::Stored),
        })
    }
}

/// The last block of an index that is being built.
pub struct BlockBuilder<'a> {
    pub block: &'a mut Block,
    salt: u64,
    words: &'a mut [u64; BITS],
    bit: u64,
    recent: &'a mut [u64; RECENT_TOPICS],
    recent_entries: &'a mut [u32; RECENT_TOPICS],
    topics_in_block: &'a mut usize,
    topics: &'a mut GrowingTopics,
}

impl BlockBuilder<'_> {
    /// Adds a message in history, whose entry takes `len` bytes.
    #[inline]
    pub fn add_topic(&mut self, topic: &[u8], offset: Offset, len: u64) {
        let hash = signature::hash(self.salt, topic);
        let slot = hash as usize % RECENT_TOPICS;
        if self.recent[slot] != hash | 1 {
            if self.topics.is_full() {
                self.topics.fold(self.salt);
                self.recent.fill(0);
            }
            self.recent[slot] = hash | 1;
            self.recent_entries[slot] = self.topics.entry(self.salt, topic, hash);
            *self.topics_in_block += 1;
            signature::of_topic(self.salt, topic, hash, |bit| self.words[bit] |= self.bit);
        }
        self.topics.count(self.recent_entries[slot], offset, len);
    }
}
