//! Messages in the order of their topics, and searching them by filter.
//!
//! A search leaps from one value of a `+` level to the next. That is no help where such a level has
//! as many values as there are messages, so each block of messages also has a Bloom filter of its
//! topics' levels, by which a search passes it unread. That costs 4 to 8 bytes a message.

use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::hash::BuildHasher;
use std::ops::Bound::{self, Excluded, Included, Unbounded};

use smallvec::SmallVec;

use super::OwnedMessage;
use super::search::{SearchStep, TopicSearch};

/// A block is split when it reaches the first size, and joins the next when it falls to the second.
const MAX_BLOCK: usize = 256;
const MIN_BLOCK: usize = 32;
const BLOOM_WORDS: usize = 128;
/// Deeper levels are left out of the Bloom filter, which they would fill.
const BLOOM_LEVELS: usize = 12;
/// Passing this many blocks counts as looking at one message.
const BLOCKS_PER_STEP: usize = 16;
/// It sorts after all UTF-8.
const END: &[u8] = &[0xFF];

pub(super) struct TopicIndex {
    /// Each is under the highest topic that it may hold. The last one's is `END`.
    blocks: BTreeMap<Box<[u8]>, Box<TopicBlock>>,
}

struct TopicBlock {
    messages: Vec<OwnedMessage>,
    bloom: [u64; BLOOM_WORDS],
    /// How many messages are in the Bloom filter, though they have been removed.
    stale: usize,
}

/// The bits that a level at some depth sets. They are all in one word.
#[derive(Clone, Copy)]
struct LevelBits {
    word: usize,
    mask: u64,
}

impl LevelBits {
    fn new((depth, level): (usize, &[u8])) -> Self {
        let hash = foldhash::quality::FixedState::default().hash_one((depth, level));
        Self {
            word: (hash >> 48) as usize % BLOOM_WORDS,
            mask: (0..6).fold(0, |mask, bit| mask | 1 << (hash >> (6 * bit) & 63)),
        }
    }
}

fn levels(topic: &[u8]) -> impl Iterator<Item = (usize, &[u8])> {
    (topic.split(|&byte| byte == b'/').take(BLOOM_LEVELS)).enumerate()
}

impl TopicBlock {
    fn new(mut messages: Vec<OwnedMessage>) -> Box<Self> {
        messages.shrink_to_fit();
        let mut bloom = [0; BLOOM_WORDS];
        (messages.iter()).for_each(|it| add_to_bloom(&mut bloom, it.topic()));
        Box::new(Self {
            messages,
            bloom,
            stale: 0,
        })
    }

    /// Each step misses the cache. The standard library's search has no branches, so it waits for
    /// every miss in turn, while this one lets the processor guess and fetch ahead.
    fn find(&self, topic: &[u8]) -> Result<usize, usize> {
        let (mut low, mut high) = (0, self.messages.len());
        while low < high {
            let middle = low.midpoint(high);
            match self.messages[middle].topic().cmp(topic) {
                Ordering::Less => low = middle + 1,
                Ordering::Greater => high = middle,
                Ordering::Equal => return Ok(middle),
            }
        }
        Err(low)
    }

    fn may_have(&self, levels: &[LevelBits]) -> bool {
        (levels.iter()).all(|bits| self.bloom[bits.word] & bits.mask == bits.mask)
    }
}

fn add_to_bloom(bloom: &mut [u64; BLOOM_WORDS], topic: &[u8]) {
    for bits in levels(topic).map(LevelBits::new) {
        bloom[bits.word] |= bits.mask;
    }
}

/// The messages whose topics sort after `place`.
fn past<'a>(messages: &'a [OwnedMessage], place: &[u8]) -> &'a [OwnedMessage] {
    match messages.first() {
        Some(first) if first.topic() > place => messages,
        _ => &messages[messages.partition_point(|it| it.topic() <= place)..],
    }
}

impl Default for TopicIndex {
    fn default() -> Self {
        let blocks = BTreeMap::from([(END.into(), TopicBlock::new(Vec::new()))]);
        Self { blocks }
    }
}

impl TopicIndex {
    /// The blocks from the one where `topic` belongs on.
    fn blocks_from<'a>(&'a self, topic: &[u8]) -> impl Iterator<Item = &'a TopicBlock> + use<'a> {
        let blocks = self.blocks.range::<[u8], _>((Included(topic), Unbounded));
        blocks.map(|(_, block)| &**block)
    }

    fn block_mut(&mut self, topic: &[u8]) -> (&[u8], &mut Box<TopicBlock>) {
        let mut blocks = (self.blocks).range_mut::<[u8], _>((Included(topic), Unbounded));
        let (bound, block) = blocks.next().expect("the last block takes any topic");
        (bound, block)
    }

    pub fn get(&self, topic: &[u8]) -> Option<&OwnedMessage> {
        let block = self.blocks_from(topic).next()?;
        block.find(topic).ok().map(|at| &block.messages[at])
    }

    pub fn from<'a>(
        &'a self,
        start: Bound<&[u8]>,
    ) -> impl Iterator<Item = &'a OwnedMessage> + use<'a> {
        let (topic, is_included) = match start {
            Included(topic) => (topic, true),
            Excluded(topic) => (topic, false),
            Unbounded => (&[][..], true),
        };
        let mut blocks = self.blocks_from(topic);
        let first = blocks
            .next()
            .map_or(&[][..], |block| match block.find(topic) {
                Ok(at) if is_included => &block.messages[at..],
                _ => past(&block.messages, topic),
            });
        first.iter().chain(blocks.flat_map(|it| &it.messages))
    }

    /// Adds a message, and returns the one that it replaces.
    pub fn replace(&mut self, message: OwnedMessage) -> Option<OwnedMessage> {
        let (_, block) = self.block_mut(message.topic());
        match block.find(message.topic()) {
            Ok(at) => return Some(std::mem::replace(&mut block.messages[at], message)),
            Err(at) => {
                add_to_bloom(&mut block.bloom, message.topic());
                if block.messages.len() == block.messages.capacity() {
                    block.messages.reserve_exact(MIN_BLOCK);
                }
                block.messages.insert(at, message);
            }
        }
        if block.messages.len() >= MAX_BLOCK {
            let mut lower = std::mem::take(&mut block.messages);
            *block = TopicBlock::new(lower.split_off(lower.len() / 2));
            let bound = lower[lower.len() - 1].topic().into();
            self.blocks.insert(bound, TopicBlock::new(lower));
        }
        None
    }

    pub fn take(&mut self, topic: &[u8]) -> Option<OwnedMessage> {
        let (bound, block) = self.block_mut(topic);
        let taken = block.messages.remove(block.find(topic).ok()?);
        block.stale += 1;
        if block.messages.len() <= MIN_BLOCK && bound != END {
            let (bound, left) = (bound.to_vec(), std::mem::take(&mut block.messages));
            self.blocks.remove(&*bound);
            left.into_iter().for_each(|it| _ = self.replace(it));
        } else if block.stale >= MAX_BLOCK / 2 {
            *block = TopicBlock::new(std::mem::take(&mut block.messages));
        }
        Some(taken)
    }

    /// Finds the next message that matches and is wanted.
    ///
    /// Blocks differ between nodes, so where it pauses does too, unless `is_repeatable`.
    pub fn search(
        &self,
        search: &mut TopicSearch<'_>,
        is_repeatable: bool,
        is_wanted: impl Fn(&OwnedMessage) -> bool,
    ) -> SearchStep<&OwnedMessage> {
        let is_wildcard = |(_, level): &(usize, &[u8])| matches!(level, [b'+' | b'#']);
        // Leaping takes care of the levels before the first wildcard.
        let below = levels(search.filter.as_bytes()).skip_while(|it| !is_wildcard(it));
        let spelled = below.filter(|it| !is_wildcard(it) && !is_repeatable);
        let needed: SmallVec<[_; 4]> = spelled.map(LevelBits::new).collect();
        while let Some(mut messages) = self.candidates(search.after.as_bytes(), &needed) {
            while let [message, rest @ ..] = messages {
                if let Some(step) = search.visit(message.name(), || is_wanted(message)) {
                    return step.map(|()| message);
                }
                messages = past(rest, search.after.as_bytes());
            }
        }
        SearchStep::End
    }

    /// The rest of the block after `place`. If some blocks from there lack one of the `needed`
    /// levels, it is only their last message, from which the search leaps on.
    fn candidates(&self, place: &[u8], needed: &[LevelBits]) -> Option<&[OwnedMessage]> {
        let mut blocks = self.blocks_from(place).filter(|it| !it.messages.is_empty());
        let first = blocks.find(|it| it.messages[it.messages.len() - 1].topic() > place)?;
        if first.may_have(needed) {
            return Some(past(&first.messages, place));
        }
        let lacking = blocks.take_while(|it| !it.may_have(needed));
        let last = lacking.take(BLOCKS_PER_STEP).last().unwrap_or(first);
        last.messages.last().map(std::slice::from_ref)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::log::Message;
    use crate::mqtt::topic;

    fn add(index: &mut TopicIndex, topic: &str) -> bool {
        let message = Message {
            topic,
            ..Message::default()
        };
        index.replace(OwnedMessage::new(&message, 0)).is_none()
    }

    /// Searches to the end in turns of `turn`. Returns the matches, and the effort between them.
    fn find_all(index: &TopicIndex, filter: &str, turn: usize) -> (Vec<String>, usize) {
        let (mut found, mut spent, mut after) = (Vec::new(), 0, String::new());
        loop {
            let (after, effort) = (&mut after, &mut { turn });
            let step = index.search(
                &mut TopicSearch {
                    filter,
                    after,
                    effort,
                },
                false,
                |_| true,
            );
            spent += turn - *effort;
            match step {
                SearchStep::Found(message) => {
                    message.name().clone_into(after);
                    found.push(after.clone());
                }
                SearchStep::Pause => {}
                SearchStep::End => return (found, spent),
            }
        }
    }

    #[test]
    fn finds_what_matching_every_topic_finds() {
        // Some of these sort before `/`, and one follows the surrogates.
        let words = [
            "a", "a-", "a b", "ab", "", "$x", "é", "\u{E000}", "0", "+", "+", "+", "#",
        ];
        let rng = &mut fastrand::Rng::with_seed(1);
        let path = |rng: &mut fastrand::Rng, words: &[&str]| {
            let levels = (0..rng.usize(1..5)).map(|_| words[rng.usize(..words.len())]);
            Vec::from_iter(levels).join("/")
        };
        let (mut index, mut model) = (TopicIndex::default(), BTreeSet::<String>::new());
        let (mut most_blocks, mut matched) = (0, 0);
        for round in 0..600 {
            for _ in 0..25 {
                let name = path(rng, &words[..9]);
                if round >= 300 {
                    let old = model.range(name..).next().cloned().unwrap_or_default();
                    assert_eq!(index.take(old.as_bytes()).is_some(), model.remove(&old));
                } else if !name.is_empty() {
                    assert_eq!(add(&mut index, &name), model.insert(name));
                }
            }
            most_blocks = most_blocks.max(index.blocks.len());
            let start = path(rng, &words[..9]);
            let listed = index
                .from(Included(start.as_bytes()))
                .map(OwnedMessage::name);
            assert!(listed.eq(model.range(start..).map(String::as_str)));
            let filter = path(rng, &words);
            if topic::validate_filter(&filter).is_ok() {
                let expected = model.iter().filter(|it| topic::matches(&filter, it));
                let (found, _) = find_all(&index, &filter, rng.usize(1..5));
                assert!(found.iter().eq(expected), "{filter}");
                matched += found.len();
            }
        }
        assert!(matched > 1000 && most_blocks > 8 && index.blocks.len() < most_blocks / 2);
    }

    #[test]
    fn a_search_reads_few_of_the_messages_that_share_its_first_level() {
        for sites in [1, 20, 20_000] {
            let mut index = TopicIndex::default();
            for device in 0..20_000 {
                add(
                    &mut index,
                    &format!("site/{}/dev{device}/cmd", device % sites),
                );
            }
            for filter in ["site/+/dev7/cmd", "site/+/dev7/#", "+/+/dev7/+"] {
                let (found, effort) = find_all(&index, filter, 100);
                assert_eq!(found.len(), 1);
                assert!(effort < 600, "{filter} over {sites} sites took {effort}");
            }
        }
    }
}
