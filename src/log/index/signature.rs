//! The bits that stand for a topic in a block's Bloom filter.
//!
//! A topic sets bits for its whole name, for each level and for each run of leading levels. A
//! filter asks for those of them that it spells out, so wildcards anywhere can use the index.

use crate::log::format::mix;

const BIT_WIDTH: u32 = 13;
pub const BITS: usize = 1 << BIT_WIDTH;

/// Deeper levels count only towards the whole name.
const LEVELS: usize = 8;

const NAME_BITS: u32 = 4;
const LEVEL_BITS: u32 = 3;
const PREFIX_BITS: u32 = 2;

#[inline]
pub fn hash(seed: u64, bytes: &[u8]) -> u64 {
    let (words, rest) = bytes.as_chunks();
    let state = mix(seed, bytes.len() as u64);
    let state = (words.iter()).fold(state, |state, word| mix(state, u64::from_le_bytes(*word)));
    let last = match bytes.last_chunk() {
        Some(word) => u64::from_le_bytes(*word),
        None => (rest.iter()).fold(0, |word, &byte| word << 8 | u64::from(byte)),
    };
    mix(mix(state, last), seed)
}

/// Gives the bits of a topic whose [`hash`] is `name`.
#[inline]
pub fn of_topic(seed: u64, topic: &[u8], name: u64, mut set: impl FnMut(usize)) {
    spread(name, NAME_BITS, &mut set);
    of_levels(seed, topic, &mut set);
}

/// The bits that every topic matching a filter has, the most telling first.
pub fn of_filter(seed: u64, filter: &str) -> Vec<usize> {
    let mut bits = Vec::new();
    let mut set = |bit| bits.push(bit);
    of_levels(seed, filter.as_bytes(), &mut set);
    if !filter.contains(['+', '#']) {
        spread(hash(seed, filter.as_bytes()), NAME_BITS, &mut set);
    }
    bits.reverse();
    bits
}

#[inline]
fn of_levels(seed: u64, text: &[u8], set: &mut impl FnMut(usize)) {
    let mut prefix = Some(seed);
    for (depth, level) in text.split(|&byte| byte == b'/').take(LEVELS).enumerate() {
        if let [b'+' | b'#'] = level {
            prefix = None;
            continue;
        }
        let level = hash(seed.wrapping_add(depth as u64 + 1), level);
        spread(level, LEVEL_BITS, set);
        prefix = prefix.map(|prefix| mix(prefix, level));
        if let Some(prefix) = prefix
            && depth > 0
        {
            spread(prefix, PREFIX_BITS, set);
        }
    }
}

#[inline]
fn spread(hash: u64, count: u32, set: &mut impl FnMut(usize)) {
    (0..count).for_each(|i| set((hash >> (i * BIT_WIDTH)) as usize % BITS));
}
