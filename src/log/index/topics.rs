//! A segment's table of topics: where each has its last message, and which first levels take the
//! most room. It lets a search for every topic's newest message pass over a segment unread.

use std::cmp::Reverse;
use std::ops::{ControlFlow, Range};

use foldhash::HashMap;

use super::signature;
use crate::log::Offset;
use crate::log::codec::{Decoder, Encode, Malformed};
use crate::log::error::Result;
use crate::log::files::Handle;
use crate::log::format::{append_checksum, checked};

/// Past either limit, a segment's topics are not listed, and only its first levels are counted.
const MAX_TOPICS: usize = 1 << 17;
const MAX_NAME_BYTES: usize = 8 << 20;
/// Nor are they if the list would be more than this part of the messages, as it is when small
/// messages never repeat a topic.
const MAX_SHARE: u64 = 16;
/// This many of the largest first levels are kept, within a limit on their names.
const MAX_TREES: usize = 1024;
const MAX_TREE_BYTES: usize = 128 << 10;
const PAGE_BYTES: usize = 16 << 10;

/// A first level, and the bytes of its messages.
pub type Tree = (Box<[u8]>, u64);

#[derive(Clone)]
struct TopicEntry {
    name: Range<u32>,
    last: Offset,
    bytes: u64,
}

/// The names of a growing table.
#[derive(Clone, Default)]
pub struct TopicList {
    names: Vec<u8>,
    entries: Vec<TopicEntry>,
    /// Whether there were too many topics, so that the entries are first levels.
    is_folded: bool,
}

#[derive(Default)]
pub struct GrowingTopics {
    list: TopicList,
    /// A name's salted hash of 64 bits stands for it, as it does in the Bloom filters.
    by_hash: HashMap<u64, u32>,
}

impl GrowingTopics {
    pub fn list(&self) -> &TopicList {
        &self.list
    }

    pub fn is_full(&self) -> bool {
        self.list.entries.len() >= MAX_TOPICS || self.list.names.len() >= MAX_NAME_BYTES
    }

    /// Keeps only the largest first levels. All entries get new numbers.
    #[cold]
    pub fn fold(&mut self, salt: u64) {
        let trees = std::mem::take(self).list.trees();
        self.list.is_folded = true;
        for (name, bytes) in trees {
            let entry = self.entry(salt, &name, 0);
            self.count(entry, 0, bytes);
        }
    }

    /// The number of the entry for a topic that has this hash.
    #[inline]
    pub fn entry(&mut self, salt: u64, mut name: &[u8], mut hash: u64) -> u32 {
        let TopicList {
            names,
            entries,
            is_folded,
        } = &mut self.list;
        if *is_folded {
            name = first_level(name);
            hash = signature::hash(salt, name);
        }
        *self.by_hash.entry(hash).or_insert_with(|| {
            let start = names.len() as u32;
            names.extend_from_slice(name);
            entries.push(TopicEntry {
                name: start..names.len() as u32,
                last: 0,
                bytes: 0,
            });
            entries.len() as u32 - 1
        })
    }

    #[inline]
    pub fn count(&mut self, entry: u32, offset: Offset, bytes: u64) {
        let entry = &mut self.list.entries[entry as usize];
        (entry.last, entry.bytes) = (offset, entry.bytes + bytes);
    }
}

impl TopicList {
    fn name(&self, entry: &TopicEntry) -> &[u8] {
        &self.names[entry.name.start as usize..entry.name.end as usize]
    }

    /// The topics from `from` on, in order, with their last offsets.
    pub fn sorted(&self, from: &[u8]) -> Option<Vec<(&[u8], Offset)>> {
        (!self.is_folded).then(|| {
            let all = self.entries.iter().map(|it| (self.name(it), it.last));
            let mut topics = Vec::from_iter(all.filter(|&(name, _)| name >= from));
            topics.sort_unstable_by_key(|&(name, _)| name);
            topics
        })
    }

    pub fn trees(&self) -> Vec<Tree> {
        let mut trees = HashMap::<_, u64>::default();
        for entry in &self.entries {
            *trees.entry(first_level(self.name(entry))).or_default() += entry.bytes;
        }
        largest_trees(trees)
    }

    /// Appends the table as it is stored: the length of its directory, that, and its pages.
    pub fn encode(&self, out: &mut Vec<u8>) {
        let (topics, mut pages) = (self.sorted(b""), Vec::new());
        let (mut rest, mut starts) = (topics.as_deref().unwrap_or_default(), Vec::new());
        let base = rest.iter().map(|&(_, last)| last).min().unwrap_or(0);
        while let Some(&(first, _)) = rest.first() {
            let (start, mut previous) = (pages.len(), first);
            while pages.len() - start < PAGE_BYTES.max(first.len())
                && let Some(&(name, last)) = rest.split_off_first()
            {
                let shared = name
                    .iter()
                    .zip(previous)
                    .take_while(|(a, b)| a == b)
                    .count();
                pages.put_varint(shared as u64);
                pages.put_bytes(&name[shared..]);
                pages.put_varint(last - base);
                previous = name;
            }
            append_checksum(&mut pages, start, starts.len() as u32);
            starts.push((first, (pages.len() - start) as u64));
        }
        let message_bytes: u64 = self.entries.iter().map(|it| it.bytes).sum();
        let is_listed = topics.is_some() && pages.len() as u64 <= message_bytes / MAX_SHARE;
        if !is_listed {
            (pages, starts) = Default::default();
        }
        let mut directory = vec![u8::from(is_listed)];
        directory.put_varint(base);
        let trees = self.trees();
        for list in [
            Vec::from_iter(trees.iter().map(|it| (&*it.0, it.1))),
            starts,
        ] {
            directory.put_varint(list.len() as u64);
            for (name, number) in list {
                directory.put_bytes(name);
                directory.put_varint(number);
            }
        }
        append_checksum(&mut directory, 0, 0);
        out.extend((directory.len() as u32).to_le_bytes());
        out.extend(directory);
        out.extend(pages);
    }
}

/// The largest of these first levels, largest first.
pub fn largest_trees<Name: AsRef<[u8]>>(trees: impl IntoIterator<Item = (Name, u64)>) -> Vec<Tree> {
    let mut trees = Vec::from_iter(trees);
    trees.sort_unstable_by(|a, b| (Reverse(a.1), a.0.as_ref()).cmp(&(Reverse(b.1), b.0.as_ref())));
    let mut name_bytes = 0;
    let largest = trees.iter().take(MAX_TREES).take_while(|(name, _)| {
        name_bytes += name.as_ref().len();
        name_bytes <= MAX_TREE_BYTES
    });
    Vec::from_iter(largest.map(|(name, bytes)| (name.as_ref().into(), *bytes)))
}

fn first_level(topic: &[u8]) -> &[u8] {
    topic.split(|&byte| byte == b'/').next().unwrap_or(topic)
}

/// The directory of a stored table.
pub struct StoredTopics {
    file: Handle,
    pub is_listed: bool,
    pub trees: Vec<Tree>,
    /// Stored offsets count from this one.
    base: Offset,
    /// The first name and the length of each page.
    pages: Vec<(Box<[u8]>, u64)>,
    pages_start: u64,
}

impl StoredTopics {
    /// Reads the table that starts at a position of an index file, unless it is damaged.
    pub fn load(file: &Handle, position: u64) -> Result<Option<Self>> {
        let mut bytes = Vec::new();
        file.read(position, size_of::<u32>(), &mut bytes)?;
        let Some(len) = bytes.first_chunk().map(|it| u32::from_le_bytes(*it)) else {
            return Ok(None);
        };
        let start = position + size_of::<u32>() as u64;
        file.read(start, file.size()?.min(len.into()) as usize, &mut bytes)?;
        let decode = |directory| -> Result<Self, Malformed> {
            let input = &mut Decoder::new(directory);
            let list = |input: &mut Decoder<'_>| {
                let items =
                    (0..input.varint()?).map(|_| Ok((input.bytes()?.into(), input.varint()?)));
                items.collect::<Result<Vec<_>, Malformed>>()
            };
            Ok(Self {
                file: file.clone(),
                is_listed: input.u8()? != 0,
                base: input.varint()?,
                trees: list(input)?,
                pages: list(input)?,
                pages_start: start + u64::from(len),
            })
        };
        Ok(checked(&bytes, 0).and_then(|directory| decode(directory).ok()))
    }

    /// Visits the topics from `from` on, in order. Returns whether the pages were sound.
    pub fn visit(
        &self,
        from: &[u8],
        mut visit: impl FnMut(&[u8], Offset) -> ControlFlow<()>,
    ) -> Result<bool> {
        let earlier = self.pages.partition_point(|(first, _)| **first <= *from);
        let (mut end, mut bytes) = (self.pages_start, Vec::new());
        for (number, (first, len)) in self.pages.iter().enumerate() {
            end += len;
            if number + 1 < earlier {
                continue;
            }
            self.file.read(end - len, *len as usize, &mut bytes)?;
            let page = checked(&bytes, number as u32).ok_or(Malformed);
            let flow = page.and_then(|page| {
                let (mut input, mut name) = (Decoder::new(page), first.to_vec());
                while !input.is_empty() {
                    name.truncate(input.varint()? as usize);
                    name.extend_from_slice(input.bytes()?);
                    let last = self.base.saturating_add(input.varint()?);
                    if (number >= earlier || *name >= *from) && visit(&name, last).is_break() {
                        return Ok(ControlFlow::Break(()));
                    }
                }
                Ok(ControlFlow::Continue(()))
            });
            match flow {
                Ok(ControlFlow::Continue(())) => {}
                Ok(ControlFlow::Break(())) => break,
                Err(Malformed) => return Ok(false),
            }
        }
        Ok(true)
    }
}

/// A table as a reader has it, free of the segment's lock.
pub enum TopicTable {
    Growing(TopicList),
    Stored(StoredTopics),
}

#[cfg(test)]
mod tests {
    use crate::log::index::{Index, TopicTable};

    use super::*;

    #[test]
    fn topics_that_never_repeat_take_bounded_memory_and_are_still_counted_by_first_level() {
        let (mut index, count) = (Index::new(7), 3 * MAX_TOPICS as u64);
        for offset in 1..=count {
            // The first third have one first level, and the rest each have their own.
            let topic = match offset <= count / 3 {
                true => format!("job/{offset}"),
                false => format!("{offset}/job"),
            };
            let mut block = index.add(offset, 10, offset, 0);
            block.add_topic(topic.as_bytes(), offset, 10);
            block.add_topic(b"camera/1", offset, 100);
        }
        let Ok(Some(TopicTable::Growing(list))) = index.topic_table() else {
            panic!("the index is in memory");
        };
        assert!(list.entries.len() <= MAX_TOPICS && list.sorted(b"").is_none());
        let largest = [("camera", 100 * count), ("job", 10 * count / 3)];
        assert_eq!(
            list.trees()[..2],
            largest.map(|(name, bytes)| (name.as_bytes().into(), bytes))
        );
    }
}
