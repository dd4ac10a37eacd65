//! The pages that readers hold, so that those who catch up on the same messages share them.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Weak};

use crate::broker::memory::{Memory, Shared};
use crate::log::{Found, Messages, Offset};

/// How many pages that start at or before an offset are looked through for it.
const CANDIDATES: usize = 4;
const MAX_REFUSED: usize = 64;

/// It keeps no page in memory: one is here for as long as a reader or someone's output holds it.
#[derive(Default)]
pub struct SharedPages {
    by_first_offset: BTreeMap<Offset, WeakPage>,
    /// How many there were after those that nobody held were last taken out.
    swept_len: usize,
    /// The offsets and sizes of the last large messages that had no room, so that each of their
    /// readers need not read them to find that out.
    refused: VecDeque<(Offset, usize)>,
}

struct WeakPage {
    messages: Weak<Messages>,
    bytes: Weak<dyn AsRef<[u8]> + Send + Sync>,
}

struct PageBytes(Arc<Messages>);

impl AsRef<[u8]> for PageBytes {
    fn as_ref(&self) -> &[u8] {
        self.0.bytes()
    }
}

impl WeakPage {
    fn upgrade(&self) -> Option<(Arc<Messages>, Shared)> {
        self.messages.upgrade().zip(self.bytes.upgrade())
    }
}

impl SharedPages {
    /// Answers for the first of `offsets` from a page that is in memory, if that is a good part of
    /// the page or of the question. Also returns how many of them it answers for.
    pub fn find(&self, offsets: &[Offset]) -> Option<(Found, Shared, usize)> {
        let candidates = self.by_first_offset.range(..=*offsets.first()?).rev();
        candidates.take(CANDIDATES).find_map(|(_, page)| {
            let (messages, bytes) = page.upgrade()?;
            let count = messages.count_leading(offsets);
            (count == offsets.len() || 2 * count >= messages.len())
                .then(|| (Found::among(messages, &offsets[..count]), bytes, count))
        })
    }

    /// How many of `offsets` come before one that is a page by itself, and so need not be read again.
    pub fn count_unshared(&self, offsets: &[Offset]) -> usize {
        let [first, .., last] = *offsets else {
            return offsets.len();
        };
        let later = self
            .by_first_offset
            .range(first + 1..=last)
            .take(offsets.len());
        later
            .filter(|(_, page)| page.upgrade().is_some_and(|(it, _)| it.is_one_large()))
            .find_map(|(offset, _)| offsets.binary_search(offset).ok())
            .unwrap_or(offsets.len())
    }

    /// The size of the message at `offset`, if there is known to be no room for it.
    pub fn known_need(&self, offset: Offset, memory: &Memory) -> Option<usize> {
        let &(_, size) = self.refused.iter().find(|(it, _)| *it == offset)?;
        let is_held =
            (self.by_first_offset.get(&offset)).is_some_and(|it| it.bytes.strong_count() > 0);
        (!is_held && !memory.has_room_for_output(size)).then_some(size)
    }

    /// Takes in what has been read, or swaps it for the same that is already in memory. Returns
    /// `None` if there is no room for it.
    pub fn admit(&mut self, found: &mut Found, memory: &Arc<Memory>) -> Option<Shared> {
        let first = found.peek().map(|it| it.offset);
        if let Some((messages, bytes)) = first
            .and_then(|it| self.by_first_offset.get(&it))
            .and_then(WeakPage::upgrade)
            && found.swap_if_same(messages)
        {
            return Some(bytes);
        }
        let (messages, size) = (found.messages(), found.messages().size());
        if !memory.has_room_for_output(messages.content_len()) {
            self.refused.truncate(MAX_REFUSED - 1);
            if let Some(first) = first.filter(|_| messages.is_one_large()) {
                self.refused.push_front((first, messages.content_len()));
            }
            return None;
        }
        let bytes = memory.share(PageBytes(messages.clone()), size);
        let page = WeakPage {
            messages: Arc::downgrade(messages),
            bytes: Arc::downgrade(&bytes),
        };
        self.by_first_offset.extend(first.map(|it| (it, page)));
        if self.by_first_offset.len() > 2 * self.swept_len + 16 {
            (self.by_first_offset).retain(|_, page| page.bytes.strong_count() > 0);
            self.swept_len = self.by_first_offset.len();
        }
        Some(bytes)
    }
}
